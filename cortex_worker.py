#!/usr/bin/env python3
"""cortex-worker (`cw`): takes tasks from a Cortex Hub and runs each with a local coding engine.

    hub frame or cw run -> Task -> start -> setup -> engine -> commit -> tests -> push -> pull request
                                                       ^-- a fault of the change --'
                        -> Outcome -> journal -> hub or terminal

This file is the whole product. It has eight parts, each of which opens with its nouns and its rules. A section is
what a module would be elsewhere: it does one job, its banner names the sections that it uses, and those stand above
it. Every section may use the Basics. A name that starts with an underscore is private to its section.

Basics    Errors; Limits; Text; JSON; Records; Secrets; Redaction; Causes; Files; Agent folders; Logs; Transcript;
          Threads
System    System interface; POSIX; Linux; macOS; Windows; This system; Locks; Confinement; Landlock; Processes;
          Network; WebSocket; Installing programs; Service managers
Git       Git; Clone; Origin; Remote addresses; Pull requests
Project   Profile; Kinds of project; Package caches; Installs; Guesses; Test output; Weakened tests; Version ranges;
          Needs
Engines   MCP entries; Reset times; Usage; Engine interface; A shell line as the engine; claude; codex; gemini; agy;
          All engines
Task      Tasks; Outcomes; History; The Node worker; Kept work; Linked worktrees; A task's git config; Tags;
          A task's git folder; Recycling; A task's environment; What the sandbox closes; Sandbox; Refusals;
          Worktree; Taking objects back; Lent files; Job; Hooks; Private files; Leftovers; Snapshots; Branch tips;
          Starting point; Proof of an install; Setup; Lessons; A project's plan; Setup ahead; Stored state; Prompts;
          The search for secrets; The change; Commits; Saving work; Delivery; Engine turns; Trying an engine;
          Reports; Attempt; Blame; Workspace; Test bed; Testing a commit; Doubts; Publishing; Pipeline; Recovery;
          Slot
Agent     Settings; Probes; Trying the sandbox; Readiness; Hub frames; Hub link; MCP relay; The hub's project;
          Reporting to the hub; Lease; Leaving; Upkeep; Presence; Worker loop
Commands  Terminal; This program; Declaring commands; Shared flags; Choosing the agent; Finding the hub and the key;
          An agent's clone; cw run; Removing an agent; Replacing this file; Being an agent;
          Starting in the background; cw start; cw stop and restart; cw ls and status; cw history; cw logs and tail;
          Rehearsal; cw check; cw update; cw doctor; cw service; cw install and uninstall; Main;
          Embedded websocket-client

Modules that only some commands need are imported where they are used, so that `cw ls` starts quickly and an idle
agent stays small.
"""

from __future__ import annotations

import argparse
import gc
import json
import math
import os
import re
import stat
import sys
import threading
import time
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, IntEnum, auto
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

if TYPE_CHECKING:
    import http.client
    import io
    import socket
    import ssl
    import subprocess

__version__ = "0.1.0"

if sys.version_info < (3, 9):  # noqa: UP036 (3.8 parses this file, then fails obscurely)
    sys.exit(f"cw needs Python 3.9 or later, and this is {sys.version.split()[0]}. Run it with a newer one.")

T = TypeVar("T")
U = TypeVar("U")


# ######## BASICS ########
#
# What every other part needs. It knows nothing of git, of engines or of tasks.
#
# - A `CwError` says what went wrong and what to do next. Its class says whose fault it is. Nothing exits from deep
#   inside: errors are raised, and the end of a task or `main` decides what they mean.
# - All text that leaves, be it for a log, a terminal, the hub or a pull request, goes through `redact`.
# - A *record* is a NamedTuple that is stored as JSON. It declares its keys once, and `read_record` reads them all.
# - A *folder* is where one agent, or one slot of `cw run`, keeps its files.
# - Code blocks, in threads. A `Cancel` token is how one thread stops what another is doing.

# ==== Errors ====


class CwError(Exception):
    """A failure that a person can act on: what went wrong, and what to do next. In a task, it is the task's fault."""

    exit_code = 1

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(f"{message}\nfix: {fix}" if fix else message)
        self.message = message
        self.fix = fix

    def in_brief(self) -> str:
        """The cause and the fix, without the output that may stand between them."""
        cause = self.message.partition("\n")[0]
        return f"{cause}\nfix: {self.fix}" if self.fix else cause


class UsageError(CwError):
    exit_code = 2


class HubRefusal(CwError):
    """The hub turned this agent away, and trying again cannot help."""

    exit_code = 2


class MachineFault(CwError):
    """The machine is at fault and not the task, which another machine could do."""


class LastingFault(MachineFault):
    """A fault of the machine or of the base that no quick look would show again, so that the agent must rest."""


class BrokenProject(CwError):
    """The project cannot be made ready for any task: its profile, a file to copy or its checkout hook is wrong."""


class Cancelled(Exception):
    """A cancel token was set. The argument is its reason."""


def out_of_memory() -> MachineFault:
    problem = "the system gives cw no more memory or threads"
    return MachineFault(problem, "free some memory, or raise `ulimit -v` and `ulimit -u`")


def explain(error: BaseException) -> str:
    """Word any exception for a person. One that we did not foresee names its line, for the bug report."""
    if isinstance(error, (CwError, Cancelled)):
        return str(error)
    if isinstance(error, OSError):
        cause = error.strerror or str(error)
        return f"{cause}: {error.filename}" if error.filename else cause
    if isinstance(error, MemoryError):
        return str(out_of_memory())
    line = 0
    trace = error.__traceback__
    while trace:
        if trace.tb_frame.f_globals is globals():
            line = trace.tb_lineno
        trace = trace.tb_next
    return f"a bug in cw {__version__}, line {line}: {error!r:.300}"


# ==== Limits ====

KIB = 1024
MIB = 1024 * KIB

# Input past one of these is refused or cut. docs/security.md states them.
FRAME_LIMIT = 8 * MIB
NESTING_LIMIT = 100
LINE_LIMIT = 4 * MIB
PROMPT_LIMIT = 1 * MIB
ANSWER_LIMIT = 200_000  # characters of an engine's last message, which may be the whole result of a task
PROFILE_LIMIT = 256 * KIB
CONFIG_LIMIT = 64 * MIB  # ~/.claude.json grows with every project
DOWNLOAD_LIMIT = 8 * MIB
CAPTURE_LIMIT = 128 * MIB  # of a command's output that we parse, such as git's list of changed files
AGENT_LOG_LIMIT = 5 * MIB
TASK_LOG_LIMIT = 10 * MIB  # with its one backup
TASK_LOGS_KEPT = 10
HISTORY_LIMIT = 1 * MIB
MIN_FREE_DISK = 200 * MIB

# These, like every constant that ends in _S, are read where they are used, so that a test can shorten them.
NETWORK_TIMEOUT_S = 15.0
DOWNLOAD_TIMEOUT_S = 120.0
GIT_TIMEOUT_S = 600.0
PROBE_TIMEOUT_S = 20.0
REHEARSAL_TIMEOUT_S = 1200.0


# ==== Text ====

# Control characters, those that turn the direction of writing, and the halves of characters that UTF-8 cannot hold.
CONTROL = "\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff"
ESCAPE_SEQUENCE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]P^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~])"


def decode(data: bytes) -> str:
    return data.decode("utf-8", "replace")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "replace")


def plain(text: str) -> str:
    """Drop whatever could steer a terminal. Newlines and tabs stay."""
    if text.replace("\n", "").isprintable():
        return text
    return re.sub(f"{ESCAPE_SEQUENCE}|[{CONTROL}]", "", re.sub(r"\r\n?", "\n", text))


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def within_answer_limit(text: str) -> str:
    notice = f"\n[cut at the limit of {ANSWER_LIMIT:,} characters]"
    return text if len(text) <= ANSWER_LIMIT else text[: ANSWER_LIMIT - len(notice)] + notice


def last_lines(text: str, count: int, limit: int) -> str:
    return "\n".join(text.rstrip().split("\n")[-count:])[-limit:]


def joined(separator: str, *parts: str | None) -> str:
    """Join the parts that are not empty."""
    return separator.join(part for part in parts if part)


def paragraphs(*parts: str | None) -> str:
    return joined("\n\n", *parts).replace("\0", "")


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def fenced(text: str) -> str:
    """A Markdown code block that nothing in the text can close."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}\n{text}\n{fence}"


def split_list(text: str) -> list[str]:
    return list(dict.fromkeys(item.strip() for item in text.split(",") if item.strip()))


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.75) -> str:
    """The choice that the word may be a slip for, if any."""
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower()[:100], by_lower, 1, cutoff)
    return by_lower[matches[0]] if matches else ""


def digest(*parts: object) -> str:
    """A short name for a value. It tells values apart; it is no defence against a forger."""
    data = encode(repr(parts))
    return f"{zlib.crc32(data):08x}{zlib.adler32(data):08x}"


def random_hex(size: int) -> str:
    return os.urandom(size).hex()


def size_text(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"


def span_text(seconds: float) -> str:
    if seconds < 60:
        return f"{max(seconds, 0):.1f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 120 else f"{minutes // 60} h {minutes % 60} min"


def iso_time(when: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(when)) + f".{int(when % 1 * 1000):03}Z"


# ==== JSON ====

# What others send is taken apart with the `as_` functions, for which a value of the wrong type counts as absent.
Json = dict[str, Any]


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_dict(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_number(value: object) -> float:
    """A count, an amount or a time. So also 0 for what is negative, endless or not a number."""
    if isinstance(value, (int, float)) and not isinstance(value, bool) and 0 <= value < 1e15:
        return value
    return 0


def parse_json(data: bytes, pairs_hook: Callable[[list[tuple[str, Any]]], Json] | None = None) -> Json:
    """Parse one JSON object, or raise ValueError with the cause and, where there is one, the line."""
    too_deep = ValueError(f"it is nested more than {NESTING_LIMIT} levels deep")
    try:
        value = json.loads(data, object_pairs_hook=pairs_hook)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}, column {error.colno}: {error.msg}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8 text") from None
    if not isinstance(value, dict):
        raise ValueError("line 1: it is not a JSON object")
    level: list[Any] = [value]
    for _ in range(NESTING_LIMIT):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, (dict, list))]
        if not level:
            return value
    raise too_deep


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Apply a change to every text in a JSON value."""
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


# ==== Records ====

# A record's keys are its fields' names in camel case, so to rename a field is to change a stored format. A record
# with a field of this name keeps there the keys that a later version wrote, and writes them again.
_UNKNOWN = "unknown"
_PLAIN_TYPES: Mapping[str, tuple[type, ...]] = {
    "str": (str,),
    "bool": (bool,),
    "int": (int,),
    "float": (int, float),
    "Json": (dict,),
}


def camel_case(name: str) -> str:
    first, *others = name.split("_")
    return first + "".join(map(str.capitalize, others))


@lru_cache
def _layout(record: Any) -> dict[str, tuple[str, str]]:
    """By key: the field, and its annotation as text. Python 3.9 could not evaluate `int | None`."""
    hints = {name: getattr(hint, "__forward_arg__", hint) for name, hint in record.__annotations__.items()}
    return {camel_case(name): (name, hint) for name, hint in hints.items() if name != _UNKNOWN}


def _read_value(hint: str, value: Any, key: str) -> Any:
    outer, _, inner = hint.removesuffix(" | None").removesuffix("]").partition("[")
    if outer in _PLAIN_TYPES:
        if type(value) in _PLAIN_TYPES[outer]:
            return value
    elif outer in ("Sequence", "frozenset"):
        if isinstance(value, list):
            items = [_read_value(inner, item, key) for item in value]
            return frozenset(items) if outer == "frozenset" else items
    elif outer == "Mapping":
        if isinstance(value, dict):
            return {name: _read_value(inner.removeprefix("str, "), item, key) for name, item in value.items()}
    elif issubclass(globals()[outer], Enum):
        with suppress(ValueError):
            return globals()[outer](value)
    elif isinstance(value, dict):
        return read_record(globals()[outer], value)
    raise ValueError(f'"{key}" has the wrong type')


def read_record(record: type[T], data: Json) -> T:
    """A key that is missing or null gets its default. Raises ValueError, naming the key, for one that is wrong."""
    shape: Any = record
    layout = _layout(shape)
    values = {}
    for key, (name, hint) in layout.items():
        if data.get(key) is not None:
            values[name] = _read_value(hint, data[key], key)
        elif name not in shape._field_defaults:
            raise ValueError(f'"{key}" is missing')
    if _UNKNOWN in shape._fields:
        values[_UNKNOWN] = {key: value for key, value in data.items() if key not in layout}
    return record(**values)


def _write_value(value: Any) -> Any:
    if hasattr(value, "_fields"):
        return write_record(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, (list, tuple)):
        return [_write_value(item) for item in value]
    return value


def write_record(record: Any) -> Json:
    shape: Any = type(record)
    known = {key: _write_value(getattr(record, name)) for key, (name, _) in _layout(shape).items()}
    return {**getattr(record, _UNKNOWN, {}), **known}


# ==== Secrets ====

# KEY and AUTH count as the last word only: AUTH_ISSUER and CACHE_KEY_PREFIX are no secrets.
SECRET_NAME = (
    r"(?:(?:^|[_.-])(?:KEY|PASS|PAT|PWD|AUTH|CREDENTIALS?|COOKIE)|SSHPASS|(?:API|ACCESS|ACCOUNT|PRIVATE|SIGNING)KEY)"
    r"(?:[_-]?(?:\d+|PROD|DEV|STAGING))?$|(?:TOKEN|SECRET|SECRETKEY|PASSW(?:OR)?D|PASSPHRASE)(?![A-Z])"
)
HARMLESS_NAME = (
    r"^PWD$|^CORTEX_TASK_|^GIT_CONFIG_KEY_|PUBLIC|PUBLISHABLE|CACHE_KEY|GPG_KEY$"
    r"|(?:FILE|PATH|DIR|URL|URI|ENDPOINT|NAME|TYPE|HEADER|PREFIX|TTL|EXPIR\w+|LENGTH|ARN|COMMAND|(?<!SECRET)_ID)$"
)
# A name that ends in one of these holds a credential, however plain its value. PARTITION_KEY and TOKEN_COLUMN need not.
CREDENTIAL_WORD = (
    r"(?i:passw(?:or)?d|passphrase|(?<![a-z])(?:ssh)?(?:pass|pwd?)|secret|token"
    r"|(?:api|access|account|app|encryption|license|master|private|secret|signing)[_-]?key)"
)
IDENTIFIER = r"[A-Za-z][a-z]*(?:[_.:-][a-z]+|[A-Z][a-z]+)+\d?|[A-Z]+(?:_[A-Z]+)+"
WORD_OR_NUMBER = r"[A-Z]?[a-z]{1,15}|[A-Z]{1,15}|[\d.]{1,11}"
STAND_IN = (
    r"\$\{.*|\$\(.*|\$[A-Z_]+|%\w+%|<.*>|<%.*|\{\{.*|(?:process\.)?env\.\w+"  # a reference to a secret
    r"|(?:~|\.\.?)?(?:/[a-z0-9._-]+)+|[A-Za-z]:\\.*|[\w./-]+\.(?:json|pem|key|p12|txt|ya?ml)|\w+://.*"  # its place
    r"|(?i:your[-_].*|change[-_]?me.*|x+|postgres|mysql|root|admin|password|secret|test|example|true|false|null|none)"
)
# Secrets inside a value, whatever its name.
INNER_SECRETS = r"://[^/\s:@]*:([^/\s]+)@|https?://([^/\s:@]{16,})@|\b[Bb]earer +([\w.~+/=-]{12,})"
ASSIGNMENT = r"""(?<![\w.-])([\w.-]{1,100})["']?[ \t]*[=:][ \t]*(?:"([^"]{0,9000})"|'([^']{0,9000})'|([^\s"',;]+))"""
# A credential's name and its value, in any syntax: NAME=value, "name": "value", ('NAME', 'value'), <name>value</name>.
CREDENTIAL_PHRASE = (
    rf"""{CREDENTIAL_WORD}(?:["']\]?[ \t]*(?:=>|[=:,])|[ \t]*(?:=>|[=:>]))[ \t]*"""
    r"""(?:"([^"\n]{1,500})"|'([^'\n]{1,500})'|([^\s"']{1,500}?)(?=[&;]\w+=|</|["']|[,;]?(?:\s|$)))"""
)
CODE = r"[A-Za-z_][a-z_]{2}[\w.]*[(\[]|[a-z_]+(?:\.\w+)+[(\[]?$|[a-z]+(?:/[a-z]+)+$"  # such as os.environ.get(
TYPE_WORD = r"(?i:str|string|bytes|int|number|bool|boolean|any|required|optional|undefined|nil|yes|no|on|off)"
SENSITIVE_NAME = rf"[\w.-]{{0,60}}?(?:{CREDENTIAL_WORD}|(?i:key|login|auth|salt))[\w.-]{{0,60}}"
PASSWORD_LIKE = r"[A-Za-z]{3}\d{2,}[!#$%^*~]|[!#$%^*~][A-Za-z]{1,9}\d"
PRIVATE_KEY_START = r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----"
HUB_KEY_SHAPE = r"sk_ctx_(?!relay_)[\w-]{8,}"
FEW_SECRETS = 200


def looks_random(word: str) -> bool:
    """Whether no person would have chosen it as a name: in some stretch of it, letters and digits mix too much."""
    if re.search(r"(?i)\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", word):  # a UUID
        return True
    for stretch in re.findall(r"[A-Za-z0-9]{8,}", word):
        runs = len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+", stretch))
        is_mixed = runs >= 4 and len(stretch) / runs < 2.5
        is_long = runs >= 5 and len(stretch) >= 20 and len(re.findall(r"[0-9]+", stretch)) >= 3
        if (is_mixed or is_long) and not re.fullmatch(r"(?:\d+[dhms])+", stretch):  # or it is a span of time
            return True
    return False


def _is_no_value(word: str) -> bool:
    """Whether what follows a credential's name is only code, a type, a small number or a stand-in."""
    if re.fullmatch(rf"{STAND_IN}|{TYPE_WORD}|[\d.]{{1,5}}|\W*", word) or re.match(CODE, word):
        return True
    return bool(re.fullmatch(r"[A-Za-z_.-]+\)*", word) and re.search(CREDENTIAL_WORD, word))  # the name of another


def is_private_line(line: str, line_before: str) -> bool:
    """Whether a line of a private file may give a credential away, in whatever syntax. It errs on the side of yes:
    such a line counts only where it is repeated whole."""
    if any(not _is_no_value("".join(groups)) for groups in re.findall(INNER_SECRETS, line)):
        return True
    if re.search(PASSWORD_LIKE, line) and not re.search(r"\$[{(A-Z]", line):
        return True
    if re.match(r"\W*value\b", line):  # as in YAML and XML, where the name may stand above
        line = f"{line_before} {line}"
    elif line.startswith(("#", "//", ";")) and "=" not in line:
        return False
    for named in re.finditer(SENSITIVE_NAME, line):
        no_value = r"\$\{[^}]*\}|<%=|%>|\b(?:value|ENV)\b|(?<=\w\()[a-z_]+\)"  # the last is a call's argument
        rest = re.sub(no_value, " ", line[named.end() :])
        values = [word for word in re.findall(r"""[^\s"'=:,;<>{}()]+\(?""", rest) if not _is_no_value(word)]
        if not re.search(CREDENTIAL_WORD, named[0]):  # then a short, plain name is no key
            values = [word for word in values if len(word) >= 16 or not re.fullmatch(f"{IDENTIFIER}|[A-Za-z]+", word)]
        if values and not re.search(HARMLESS_NAME, named[0].upper()):
            return True
    return False


def is_secret_setting(name: str, value: str) -> bool:
    if not re.search(SECRET_NAME, name.upper()) or re.search(HARMLESS_NAME, name.upper()):
        return False
    if re.search(rf"{CREDENTIAL_WORD}(?i:[_-]?(?:\d+|PROD|DEV|STAGING))?$", name):
        return True
    return not re.fullmatch(IDENTIFIER, value) or looks_random(value)


class Secrets:
    """The secret values of this machine, each with the name by which a message may call it.

    Its collections only grow, an entry at a time, so any thread may add to them while another searches.
    """

    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        self.hub_keys: list[str] = []
        self.private_files: dict[str, str] = {}  # by fingerprint
        # The first few are looked for one by one. A copied folder may bring thousands, which go by their longest word.
        self.first: list[str] = []
        self.by_word: dict[str, list[str]] = {}

    def add(self, value: str, name: str) -> None:
        """Output is handled line by line, so each line of a longer secret is a secret too."""
        lines = [line.strip() for line in value.replace("\\n", "\n").splitlines() if not line.startswith("-----")]
        secrets = [line for line in lines if len(line) >= 20]
        if len(value.strip()) >= 8 and "\n" not in value.strip():
            secrets.append(value.strip())
        for secret in secrets:
            if secret in self.names:
                continue
            self.names[secret] = name
            word = max(re.findall(r"[A-Za-z0-9]+", secret), key=len, default="")
            if len(self.first) < FEW_SECRETS or not word:
                self.first.append(secret)
            else:
                self.by_word.setdefault(word, []).append(secret)

    def add_hub_key(self, key: str, name: str = "the hub key") -> None:
        self.add(key, name)
        if len(key.strip()) >= 8 and key.strip() not in self.hub_keys:
            self.hub_keys.append(key.strip())

    def holds_hub_key(self, text: str) -> bool:
        return any(key in text for key in self.hub_keys)

    def found_in(self, text: str) -> list[str]:
        """Longest first, or masking a secret that is part of another would leave the other's rest."""
        candidates = list(self.first)
        if self.by_word:
            for word in set(re.findall(r"[A-Za-z0-9]+", text)):
                candidates += self.by_word.get(word, ())
        return sorted((secret for secret in candidates if secret in text), key=len, reverse=True)

    def learn(self, variables: Iterable[tuple[str, str]]) -> None:
        for name, value in variables:
            if len(value) < 8:
                continue
            for key in re.findall(HUB_KEY_SHAPE, value) if "sk_ctx_" in value else ():
                self.add_hub_key(key, "a hub key")
            inner = re.findall(INNER_SECRETS, value) if "@" in value or "earer " in value else []
            values = ["".join(groups) for groups in inner]
            is_json = re.match(r'\s*\{\s*"', value)
            if is_json or re.match(r"[^=]*=[^=][^;&]*[;&].*=", value):  # or a connection string
                self.learn_settings(value)
            if not is_json and is_secret_setting(name, value.strip()):
                values.append(value.strip())
            for secret in values:
                is_file = os.path.isabs(secret) and os.path.exists(secret)
                if not is_file and not re.fullmatch(f"{WORD_OR_NUMBER}|{STAND_IN}", secret):
                    self.add(secret, f"the value of {name}")

    def learn_settings(self, text: str) -> None:
        """The assignments of a settings file, be it .env, YAML, JSON or code."""
        for name, *spellings in re.findall(ASSIGNMENT, text.replace("&", " &")):
            value = "".join(spellings).replace(" &", "&")
            if "://" in value or not _is_no_value(value):
                self.learn([(name, value)])
        for key in re.findall(rf"{PRIVATE_KEY_START}([^-]+)", text):
            self.add(key, "a private key")

    def learn_private_text(self, text: str, name: str) -> None:
        """Of a file that is private as a whole: each word that is a credential, and each line that may hold one."""
        self.learn_settings(text)
        lines = [line.strip() for line in text.splitlines()]
        for line_before, line in zip(["", *lines], lines):
            if re.match(r"(?:export )?\w*(?:PUBLIC|PUBLISHABLE|(?<!SECRET)_ID\b)", line):
                continue
            for word in re.findall(r"""[^\s"'`=:;,&?@()<>{}\[\]/\\|]{8,200}""", line):
                if looks_random(word):
                    self.add(word, name)
            for phrase in re.finditer(CREDENTIAL_PHRASE, line):
                value = phrase[1] or phrase[2] or phrase[3]
                if not _is_no_value(value) and not re.fullmatch(WORD_OR_NUMBER, value):
                    self.add(value, name)
            if len(line) <= 2000 and is_private_line(line, line_before):
                self.add(line, name)


SECRETS = Secrets()


# ==== Redaction ====

# Each pattern runs only on text that holds one of its hints: a regular expression is far slower than `in`.
SECRET_SHAPES: tuple[tuple[tuple[str, ...], str, str], ...] = (
    (("://",), r"(://[^/\s:@?#]{0,200}:)[^/\s]{1,2000}@", r"\1***@"),
    (("://",), r"(?i)(https?://)[^/\s\"'<>?#,]{1,2000}@", r"\1***@"),
    (("apikey=",), r"(?i)([?&]apiKey=)[^&\s\"']+", r"\1***"),
    (
        ("bearer ", "authorization"),
        r"(?i)\b(bearer |authorization\W{1,4}(?:basic|token) )(?=[\w.~+/-]{0,99}[\d=])[\w.~+/=-]{12,}",
        r"\1***",
    ),
    (
        ("sk_", "sk-", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "xox", "npm_"),
        r"(?<![A-Za-z0-9])(?:sk_(?:ctx|live|test)_[\w-]{8,}|(?<!-)sk-(?=[\w-]{0,99}[\dA-Z])[\w-]{16,}"
        r"|gh[pousr]_\w{16,}|github_pat_\w{16,}|glpat-[\w-]{16,}|xox[a-z]-[\w-]{10,}|npm_[A-Za-z0-9]{36})",
        "***",
    ),
    (
        ("akia", "aiza", "eyj"),
        r"(?<![\w-])(?:AKIA[0-9A-Z]{16}|AIza[\w-]{35}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]{10,})",
        "***",
    ),
    (("private key",), rf"({PRIVATE_KEY_START})[A-Za-z0-9+/=\s\\]{{40,}}", r"\1***"),
    (  # in quotes, as NAME=value, or long; with a letter and a digit; and not a call or a path of names
        ("key=", "token=", "password=", "passwd=", "secret="),
        r"(?i)((?:(?:api|secret|access)[_ -]?key|token|passw(?:or)?d|secret)[\"']?"
        r"(?:=(?![\"'])| ?[=:] ?[\"']| ?[=:] ?(?=[\w+/=-]{16})))"
        r"(?=[^\s\"',;&]{0,99}\d)(?=[^\s\"',;&]{0,99}[a-z])(?![\w.]{1,99}\()[^\s\"',;&]{8,}",
        r"\1***",
    ),
)


def has_hint(text: str, hint: str) -> bool:
    """One that ends in = stands for any assignment to that word."""
    word = hint.removesuffix("=")
    return word in text and (word == hint or bool(re.search(rf"{word}[\"']? ?[=:]", text)))


def redact(text: str) -> str:
    """The one door for text that leaves. Cut text after this, never before: half a secret is not masked."""
    text = plain(text)
    for secret in SECRETS.found_in(text):
        text = text.replace(secret, "***")
    lower = text.encode("ascii", "replace").decode().lower()  # on other text, `lower` takes 12 bytes a letter
    for hints, pattern, mask in SECRET_SHAPES:
        if any(has_hint(lower, hint) for hint in hints):
            text = re.sub(pattern, mask, text)
    return text


def redact_for_sharing(text: str) -> str:
    """For text that goes to other machines, which need not learn where the home folder is either."""
    text = redact(text)
    home = os.path.expanduser("~").rstrip("/\\")
    for spelling in {home, os.path.realpath(home), home.replace("\\", "/")}:
        if len(spelling) > 3 and spelling in text:
            text = re.sub(rf"(?<![\w.-]){re.escape(spelling)}(?![\w-])", "~", text)
    return text


def one_line(text: str, limit: int) -> str:
    return shorten(" ".join(redact(text).replace("\nfix: ", "; fix: ").split()), limit)


# ==== Causes ====

# How tools begin the line that tells why they failed. The first kind that the output has is the most telling.
CAUSES = (
    r"^(?:FAILED|FAIL:|ERROR:) \S|^ERROR \S+\.py\b(?!:\d)"
    r"|^\s*(?:● (?!Console)|--- FAIL|not ok \d|✖ (?!failing))|^test .* FAILED$",
    r"^\s*(?:FAIL +\S|\d+\) \S)",
    r"^(?:remote:)?\W*(?:[\w.]*(?:Error|Exception)\b.*:|(?i:error|fatal)\b(?!: failed to push some)|ERR_)"
    r"|^npm (?:error|ERR!) (?!code|path)",
    r".\berror(?: \w+)?:|^\s*×|^remote: +\S",
    r"(?i)\b(?:errors?|fail(?:s|ed|ure)?|not found|cannot|denied|refused|no such)\b",
)


def cause_in(output: str) -> str:
    """The one line of a failed command's output that says most: the first failing test or error, else its last."""
    lines = [line[:1000] for line in redact(output).split("\n") if re.search(r"\w\w", line)]
    for pattern in CAUSES:
        for line in lines:
            if re.search(pattern, line):
                return shorten(" ".join(line.split()), 300)
    return shorten(" ".join("".join(lines[-1:]).split()), 300)


def with_cause(what: str, output: str) -> str:
    """A failure, worded so that its first 200 characters, which are all that the lead is shown, hold the cause."""
    cause = cause_in(output)
    end = last_lines("\n".join(line for line in output.split("\n") if not line.startswith("hint:")), 40, 2500).strip()
    if " ".join(end.split()) == cause:
        return f"{what}: {cause}" if cause else what
    return f"{what}: {cause}\n{end}"


# ==== Files ====


def open_private(path: Path, mode: str) -> Any:
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))


def open_anew(path: Path) -> Any:
    """For writing where a task can too: a link that it has put there is not followed."""
    path.unlink(missing_ok=True)
    return open_private(path, "xb")


def make_private_folder(path: Path) -> Path:
    if not path.parent.is_dir():
        make_private_folder(path.parent)
    path.mkdir(0o700, exist_ok=True)
    return path


def despite_readers(action: Callable[[], T]) -> T:
    """Windows cannot replace or delete a file that a reader has open, nor open one in mid-replacement."""
    for _ in range(20):
        with suppress(PermissionError):
            return action()
        time.sleep(0.025)
    return action()


def write_atomic(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Replace a file so that a crash or a power cut leaves either the old one or the new one."""
    staged = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with open_anew(staged) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.chmod(staged, mode)
        despite_readers(partial(os.replace, staged, path))
    except BaseException:
        staged.unlink(missing_ok=True)
        raise
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_json(path: Path, value: Json) -> None:
    write_atomic(path, encode(json.dumps(value, indent=2) + "\n"))


def read_bytes(path: Path, limit: int) -> bytes | None:
    """A file's content, or None if there is no such file. Raises ValueError if it is over the limit."""
    if not os.path.isfile(path):  # opening a FIFO would hang
        return None
    if path.stat().st_size > limit:
        raise ValueError(f"it is larger than the limit of {size_text(limit)}")
    return despite_readers(path.read_bytes)


def read_json(path: Path, limit: int = CONFIG_LIMIT) -> Json | None:
    data = read_bytes(path, limit)
    return None if data is None else parse_json(data)


def chunks_of(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(partial(file.read, MIB), b"")


def peek(path: Path, limit: int = PROFILE_LIMIT) -> str:
    """The start of a text file that we only search for hints, or nothing. A path in it keeps its bytes."""
    with suppress(OSError):
        if path.is_file():
            with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
                return file.read(limit)
    return ""


def file_stamp(path: Path) -> list[int]:
    """A value that changes whenever the file does. Empty for a missing file."""
    try:
        info = path.lstat()
    except OSError:
        return []
    return [info.st_mtime_ns, info.st_ctime_ns, info.st_size, info.st_ino]


def file_size(path: Path) -> int:
    """0 for a missing file."""
    with suppress(OSError):
        return path.stat().st_size
    return 0


def changed_at(path: Path) -> float:
    """The file system's clock at a file's last change of any kind. For a missing file, later than any."""
    return max(file_stamp(path)[:2], default=math.inf)


def is_inside(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def is_plain_file_in(root: Path, file: Path) -> bool:
    """Whether writing there is safe: a task may have put a link or a FIFO in the place of a file or its folder."""
    return is_inside(file, root) and not file.is_symlink() and (file.is_file() or not file.exists())


def is_real_folder(info: os.stat_result) -> bool:
    """False for a symbolic link and for a Windows junction, which otherwise passes for a folder."""
    return stat.S_ISDIR(info.st_mode) and not getattr(info, "st_reparse_tag", 0) & 0x20000000


def long_path(path: Path | str) -> str:
    """The spelling with which Windows allows more than 260 characters, as node_modules needs."""
    full = os.path.abspath(path)
    return f"\\\\?\\{full}" if full[1:3] == ":\\" else full


def _allow_deletion(path: str) -> None:
    """Make a tree ours to delete, as far as we may. Go's cache, for one, is read-only."""
    with suppress(OSError):
        info = os.lstat(path)
        if is_real_folder(info):
            os.chmod(path, 0o700)
            for name in os.listdir(path):
                _allow_deletion(os.path.join(path, name))
        elif getattr(info, "st_file_attributes", 0) & stat.FILE_ATTRIBUTE_READONLY:
            os.chmod(path, 0o600)


def remove_tree(path: Path | str) -> None:
    """Delete a file or a folder, if it exists. A link goes; what it points to stays.

    Where something is not ours to delete, all the rest goes before the error is raised.
    """
    import shutil

    full = long_path(path)
    with suppress(FileNotFoundError, NotADirectoryError):
        if not is_real_folder(os.lstat(full)):
            _allow_deletion(full)
            os.unlink(full)
            return
        shutil.rmtree(full, ignore_errors=True)
        if os.path.lexists(full):
            _allow_deletion(full)
            shutil.rmtree(full, ignore_errors=True)
            shutil.rmtree(full)  # for the error, if anything is still left


def remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def link_or_copy(source: Path, target: Path) -> None:
    """For files that are replaced and never edited, as git's are. The copy has the same mtime."""
    import shutil

    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def check_disk(*paths: Path) -> None:
    import shutil

    for path in paths:
        usage = shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists()))
        if usage.free < min(MIN_FREE_DISK, usage.total // 20):
            raise MachineFault(f"the disk of {path} is full: {size_text(usage.free)} free", "free some space")


# ==== Agent folders ====

RUN_SLOT_PREFIX = ".run-"  # the dot keeps the folders of `cw run` out of the numbering of agents


def worker_home() -> Path:
    chosen = os.environ.get("CORTEX_WORKER_HOME", "").strip() or "~/.cortex/worker"
    return Path(os.path.abspath(os.path.expanduser(chosen)))


def clean_name(name: str) -> str:
    """An agent's id as the name of its folder."""
    return re.sub(r"[^a-z0-9._-]", "-", name.lower()).lstrip(".")[:64] or "worker"


class Folder:
    """Where one agent, or one slot of `cw run`, keeps its files. docs/architecture.md lists them."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.path = worker_home() / name
        self.is_run_slot = name.startswith(RUN_SLOT_PREFIX)

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def worktree(self) -> Path:
        return self.path / "wt" / clean_name(self.name)

    def exists(self) -> bool:
        marks = ("state.json", "start.json", "worker.log", "worker.pid", "repo", "repo.new")
        return any(os.path.exists(os.path.join(self.path, mark)) for mark in marks)

    def create(self) -> None:
        make_private_folder(self.path).chmod(0o700)  # one that was there may be readable by everyone


def all_folders() -> list[Folder]:
    """The agents in name order, then the slots of `cw run`."""
    names = sorted(os.listdir(worker_home())) if worker_home().is_dir() else []
    agents = [name for name in names if name == clean_name(name)]
    slots = [name for name in names if name.startswith(RUN_SLOT_PREFIX)]
    return [folder for folder in map(Folder, agents + slots) if folder.exists()]


def agent_folders() -> list[Folder]:
    return [folder for folder in all_folders() if not folder.is_run_slot]


def undeletable_folder() -> Path:
    return worker_home() / ".undeletable"


def remove_or_move_aside(path: Path) -> None:
    """Clear a folder away, even if a container has left files of root's in it."""
    try:
        remove_tree(path)
    except PermissionError:
        os.rename(path, make_private_folder(undeletable_folder()) / f"{path.name}-{random_hex(3)}")


def undeletable_notice() -> str:
    if not os.path.exists(undeletable_folder()):
        return ""
    return f"Tasks have left files that belong to another user. Delete {undeletable_folder()} with sudo."


# ==== Logs ====


def append_rotating(path: Path, text: str, limit: int) -> None:
    """Append to a file that has one backup. A log that cannot be written never stops the work."""
    data = encode(text)
    if len(data) > limit:
        data = data[-limit:].partition(b"\n")[2]
    with suppress(OSError):
        if path.stat().st_size + len(data) > limit:
            os.replace(path, f"{path}.1")
    with suppress(OSError), open_private(path, "ab") as file:
        file.write(data)


class Log:
    """An agent's worker.log. `echo` also gets each line."""

    def __init__(self, folder: Folder, echo: Callable[[str], object] | None = None) -> None:
        self.path = folder / "worker.log"
        self.echo = echo

    def _write(self, level: str, text: str) -> None:
        line = f"{iso_time(time.time())} {level} {one_line(text, 2000)}"
        append_rotating(self.path, line + "\n", AGENT_LOG_LIMIT)
        if self.echo:
            self.echo(line)

    def info(self, text: str) -> None:
        self._write("INFO", text)

    def warn(self, text: str) -> None:
        self._write("WARN", text)

    def error(self, text: str) -> None:
        self._write("ERROR", text)


# ==== Transcript ====


class Entry(Enum):
    """The kinds of entry in a task's transcript."""

    TEXT = auto()
    THINKING = auto()
    TOOL = auto()
    ERROR = auto()
    INFO = auto()  # cw's own
    RESULT = auto()  # of a tool
    STDERR = auto()
    OUTPUT = auto()  # of a command


_SHOWN = {Entry.TEXT: "", Entry.THINKING: "(thinking) ", Entry.TOOL: "→ ", Entry.ERROR: "✗ ", Entry.INFO: "• "}
_PREFIXES = {**_SHOWN, Entry.RESULT: "← ", Entry.STDERR: "stderr: ", Entry.OUTPUT: ""}  # these three stay in the file
_ENTRY_LIMIT = 8000
_ENTRY_OVERHEAD = 100  # roughly what an entry takes in memory beside its text
_NEWS_KEPT = 40


class Transcript:
    """A task's log file, and its *news*: the latest lines, for the hub or the terminal.

    Up to the file's cap every line is written. Past it, older output is dropped in any case, so a flood
    is thinned to its newest part before it costs any redaction.
    """

    def __init__(
        self,
        path: Path | None,
        root: Path,
        on_news: Callable[[], None] | None = None,
        echo: Callable[[str], object] | None = None,
    ) -> None:
        self.path = path
        self.root = str(root)  # paths under it are shown as relative ones
        self.on_news = on_news
        self.echo = echo
        self.lock = threading.Lock()
        self.pending: deque[tuple[Entry, str]] = deque()  # not yet written
        self.pending_size = 0
        self.written_size = 0
        self.skipped = 0  # entries that a flood pushed out of `pending`
        self.news: deque[str] = deque(maxlen=_NEWS_KEPT)
        self.dropped = 0  # lines that newer ones pushed out of `news`
        self.active_at = time.monotonic()
        self.doing = ""  # the latest tool call or step
        self.in_private_key = False

    def add(self, kind: Entry, text: str) -> None:
        with self.lock:
            self.pending.append((kind, text))
            self.pending_size += len(text) + _ENTRY_OVERHEAD
            while self.pending_size > MIB and len(self.pending) > 1:
                self.pending_size -= len(self.pending.popleft()[1]) + _ENTRY_OVERHEAD
                self.skipped += 1

    def say(self, text: str, kind: Entry = Entry.INFO) -> None:
        self.add(kind, text)
        self.flush()

    def flush_if_due(self) -> None:
        if self.pending and (self.written_size < TASK_LOG_LIMIT or time.monotonic() - self.active_at > 0.9):
            self.flush()

    def flush(self) -> None:
        with self.lock:
            if not self.pending:
                return
            entries = [(kind, self._trim(kind, text)) for kind, text in self.pending]
            self._write_entries(entries)
            shown = [(kind, text) for kind, text in entries if kind in _SHOWN]
            self._add_news(shown)
            self.written_size += self.pending_size
            self.pending.clear()
            self.pending_size = 0
            self.skipped = 0
            self.active_at = time.monotonic()
        if shown and self.on_news:
            self.on_news()

    def _trim(self, kind: Entry, text: str) -> str:
        if self.in_private_key or "PRIVATE KEY" in text:
            text = self._mask_key(text)
        if len(text) > _ENTRY_LIMIT and kind is not Entry.OUTPUT:
            return shorten(redact(text), ANSWER_LIMIT if kind is Entry.TEXT else _ENTRY_LIMIT)
        return text

    def _mask_key(self, text: str) -> str:
        """A private key may come a line at a time, and its lines alone have no shape to know them by."""
        lines = text.split("\n")
        for number, line in enumerate(lines):
            if self.in_private_key and re.fullmatch(r"[\w+/=\s]{4,}", line):
                lines[number] = "***"
            elif line.strip():
                self.in_private_key = bool(re.search(rf"{PRIVATE_KEY_START}\s*$", line))
        return "\n".join(lines)

    def _write_entries(self, entries: Sequence[tuple[Entry, str]]) -> None:
        clock = time.strftime("%H:%M:%S ")
        lines = [f"{clock}[{self.skipped} entries skipped: too much output]"] if self.skipped else []
        for kind, text in entries:
            lines.append(clock + _PREFIXES[kind] + text.rstrip().replace("\n", "\n         "))
        self.write(redact("\n".join(lines)))

    def _add_news(self, shown: Sequence[tuple[Entry, str]]) -> None:
        self.dropped += self.skipped + max(0, len(self.news) + len(shown) - _NEWS_KEPT)
        for kind, text in shown[-_NEWS_KEPT:]:
            self.news.append(_SHOWN[kind] + text)
            if kind in (Entry.TOOL, Entry.INFO):
                self.doing = text

    def write(self, text: str) -> None:
        if self.echo:
            self.echo(text)
        if self.path:
            append_rotating(self.path, text + "\n", TASK_LOG_LIMIT // 2)

    def relative(self, text: str) -> str:
        for root in {self.root, os.path.realpath(self.root)}:
            text = text.replace(root + os.sep, "").replace(root, ".")
        return text

    def take_news(self) -> tuple[list[str], int]:
        """The lines since the last call, and how many more were dropped."""
        with self.lock:
            lines = list(self.news)
            dropped = self.dropped
            self.news.clear()
            self.dropped = 0
        return [one_line(self.relative(line), 300) for line in lines], dropped


def task_logs(folder: Folder) -> list[Path]:
    """Oldest first."""
    return sorted(folder.path.glob("tasks/*.log"), key=file_stamp)


def open_transcript(folder: Folder, task_id: str, heading: str, on_news: Callable[[], None]) -> Transcript:
    """Begin an attempt's part of its task's log, and drop the oldest logs."""
    transcript = Transcript(folder / "tasks" / f"{task_id}.log", folder.worktree, on_news)
    with suppress(OSError):
        make_private_folder(folder / "tasks")
        transcript.write(f"--- {heading}, {iso_time(time.time())}")
        for old in task_logs(folder)[:-TASK_LOGS_KEPT]:
            old.unlink()
            Path(f"{old}.1").unlink(missing_ok=True)
    return transcript


# ==== Threads ====


class Cancel:
    """A token that one thread sets to stop what another is doing."""

    def __init__(self) -> None:
        self.reason = ""  # empty until it is set
        self.listeners: list[Callable[[], object]] = []

    def set(self, reason: str) -> None:
        self.reason = self.reason or reason
        for listener in list(self.listeners):
            listener()

    def check(self) -> None:
        if self.reason:
            raise Cancelled(self.reason)

    @contextmanager
    def calling(self, listener: Callable[[], object]) -> Iterator[None]:
        """Call the listener if the token is set while the block runs, or was set before."""
        self.listeners.append(listener)
        try:
            if self.reason:
                listener()
            yield
        finally:
            self.listeners.remove(listener)

    def sleep(self, seconds: float) -> None:
        woken = threading.Event()
        with self.calling(woken.set):
            woken.wait(seconds)
        self.check()


def wait_until(condition: Callable[[], object], timeout: float) -> bool:
    """Poll, for the things that no OS offers an event for. Quick at first, then cheap."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.3, 0.1)
    return True


def jittered(seconds: float) -> float:
    """Give or take a fifth, or agents that failed together would try again together."""
    return seconds * (0.8 + 0.4 * os.urandom(1)[0] / 255)


def retrying(action: Callable[[], T], is_passing: Callable[[T], object], waits: Iterable[float], cancel: Cancel) -> T:
    """Do the action again after each wait, for as long as its result shows trouble that may pass."""
    result = action()
    for wait in waits:
        if not is_passing(result):
            break
        cancel.sleep(jittered(wait))
        result = action()
    return result


class Backoff:
    """A wait that doubles each time, up to a limit."""

    def __init__(self, first: float, limit: float) -> None:
        self.first = first
        self.limit = limit
        self.coming = first

    def next(self) -> float:
        wait = self.coming
        self.coming = min(wait * 2, self.limit)
        return wait

    def reset(self) -> None:
        self.coming = self.first


def in_thread(job: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=job, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # which is all that Python says when the system refuses a thread
        raise out_of_memory() from None
    return thread


def in_parallel(jobs: Iterable[Callable[[], T]]) -> list[T]:
    """Run the jobs at once and return their results in order. The first exception is raised here."""
    results: dict[int, T] = {}
    errors: list[Exception] = []

    def do(index: int, job: Callable[[], T]) -> None:
        try:
            results[index] = job()
        except Exception as error:
            errors.append(error)

    for thread in [in_thread(partial(do, index, job)) for index, job in enumerate(jobs)]:
        thread.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(results))]


def together(first: Callable[[], T], second: Callable[[], U]) -> tuple[T, U]:
    """`in_parallel`, for two jobs with results of different types."""
    jobs: list[Callable[[], Any]] = [first, second]
    results = in_parallel(jobs)
    return results[0], results[1]


def in_background(job: Callable[[], object], done: Callable[[Exception | None], object]) -> threading.Thread:
    """`done` is called whatever happens, as someone is waiting for it."""

    def work() -> None:
        try:
            job()
        except Exception as error:
            done(error)
        else:
            done(None)

    return in_thread(work)


Post = Callable[[Callable[[], object]], None]  # hands an action to the thread that owns some state


# ######## SYSTEM ########
#
# All that differs between Linux, macOS and Windows, and all that touches processes and sockets. No other part may ask
# which system it is on: it calls `SYSTEM`, `CONFINER`, `INSTALLER` or `SERVICE_MANAGER`, each with a neutral base.
#
# - Every process is a `Child`. It has no terminal, inherits no stdin and no hub key, and leads a group of its own.
# - A *stray* is a process that has left that group. It is ended only if it is provably ours: by the *tag* in its
#   environment, by a *mark* that Linux hands down, or by being our orphan. An `Owner` gives a folder its tag and mark.
# - A *service* is what a task's setup leaves running, such as a database. It is spared until the task ends.
# - A `Policy` says which files a process may touch, and `CONFINER` holds a child and all its descendants to it.
# - Every connection is made by `dial`, which alone knows of proxies and certificates.

# ==== System interface ====

END_GRACE_S = 3.0  # between asking a process to end and killing it
SIGINT = 2  # spelt out, as `cw ls` would be slower for importing signal
SIGKILL = 9
SIGTERM = 15


class System(ABC):
    """Processes, locks and signals. There is one instance, `SYSTEM`, as what it tracks belongs to the whole process."""

    name: str  # as the hub knows it
    program_suffixes: Sequence[str]
    python = "python3"
    terminal: str  # the file from which a person's answer can be read
    docker_fix = "open Docker Desktop"

    def __init__(self) -> None:
        self.children: set[int] = set()  # those that have a thread waiting for them
        self.exiting = False  # then nothing more may start, as nobody would end it

    @abstractmethod
    def shell(self, line: str) -> list[str]:
        """The command that runs a line of the user's."""

    @abstractmethod
    def split_words(self, line: str) -> list[str]:
        """Split a line as a shell would. Raises ValueError for an open quote."""

    @abstractmethod
    def is_root(self) -> bool: ...

    @abstractmethod
    def prepare_for_work(self, mark: int) -> None:
        """From now on, keep track of all that this process starts."""

    @abstractmethod
    def blot_out(self, secrets: Sequence[str]) -> None:
        """Overwrite these in the arguments and the environment that we started with, which `ps` shows to a child."""

    @abstractmethod
    def spawn(self, argv: Sequence[str], low_priority: bool, **options: Any) -> subprocess.Popen[bytes]:
        """Start a child in a group of its own. The options are Popen's."""

    @abstractmethod
    def spawn_detached(self, argv: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        """Start a process that outlives us and our terminal."""

    @abstractmethod
    def wait(self, child: subprocess.Popen[bytes]) -> None: ...

    @abstractmethod
    def interrupt(self, child: subprocess.Popen[bytes], leader_signal: int) -> None:
        """Ask it to end: with this signal to itself alone, or else with SIGTERM to its group."""

    @abstractmethod
    def end_group(self, child: subprocess.Popen[bytes]) -> None: ...

    @abstractmethod
    def keep_as_services(self, child: subprocess.Popen[bytes]) -> None:
        """In place of `end_group`: what the child left running stays until `end_strays` is given a mark."""

    @abstractmethod
    def may_have_strays(self) -> bool:
        """False only if it is certain that nothing which this process started is left."""

    @abstractmethod
    def end_strays(self, tag: str, mark: int, with_orphans: bool) -> None:
        """End each process whose environment holds the tag, perhaps our orphans, and their kin.

        With a mark this is the last sweep, which also ends services and whatever has that mark.
        """

    @abstractmethod
    def kill(self, pid: int) -> None: ...

    @abstractmethod
    def describe_process(self, pid: int) -> str:
        """Its command line or, on Windows, the path of its program. Empty if it has ended."""

    @abstractmethod
    def try_lock(self, descriptor: int, shared: bool) -> bool: ...

    @abstractmethod
    def listen(self, folder: Folder, wake: Callable[[], None]) -> None:
        """Call `wake` whenever another process pokes this folder. Blocks."""

    @abstractmethod
    def poke(self, folder: Folder) -> None: ...

    @abstractmethod
    def become(self, argv: Sequence[str], stdin: bytes, descriptor: int) -> None:
        """Replace this process, keeping its pid and one descriptor. Returns only on a system that cannot."""

    @abstractmethod
    def stop_signals(self) -> list[int]: ...

    @abstractmethod
    def outlive_terminal(self) -> None: ...

    @abstractmethod
    def shows_colour(self) -> bool: ...


@lru_cache(maxsize=1)
def hostname() -> str:
    """Read once: a laptop's changes with its network, and the hub would take it for another machine."""
    import socket

    return socket.gethostname()


# ==== POSIX ====
# uses: System interface


class ProcessRow(NamedTuple):
    pid: int
    parent: int
    group: int
    environment: str
    mark: int = 0


class Posix(System):
    """What Linux and macOS share."""

    program_suffixes = ("",)
    terminal = "/dev/tty"

    def __init__(self) -> None:
        super().__init__()
        self.spawning = threading.Lock()  # so that no sweep sees a child before it is in `children`
        self.reaping = False  # orphans come to us, and we must collect their exit codes
        self.adopting = False  # and they can only be our own
        self.service_groups: set[int] = set()

    @abstractmethod
    def list_processes(self) -> list[ProcessRow]: ...

    @abstractmethod
    def startup_text(self) -> Iterator[tuple[int, int]]:
        """Where the arguments and the environment that we started with are in our memory: addresses and sizes."""

    def shell(self, line: str) -> list[str]:
        return ["/bin/sh", "-c", line]

    def split_words(self, line: str) -> list[str]:
        import shlex

        return shlex.split(line)

    def is_root(self) -> bool:
        return os.geteuid() == 0

    def blot_out(self, secrets: Sequence[str]) -> None:
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            for address, size in self.startup_text():
                text = ctypes.string_at(address, size)
                for secret in map(os.fsencode, secrets):
                    for found in re.finditer(re.escape(secret), text):
                        ctypes.memset(address + found.start(), ord("*"), len(secret))

    def spawn(self, argv: Sequence[str], low_priority: bool, **options: Any) -> subprocess.Popen[bytes]:
        import subprocess

        nice = ["/usr/bin/nice", "-n", "10"] if low_priority and os.path.exists("/usr/bin/nice") else []
        with self.spawning:  # a session of its own also keeps ssh and gpg from prompting on the terminal
            child = subprocess.Popen([*nice, *argv], start_new_session=True, **options)
            self.children.add(child.pid)
        if nice:  # where Linux shares the CPU by session, a process's own niceness counts for nothing
            with suppress(OSError):
                Path(f"/proc/{child.pid}/autogroup").write_text("10")
        return child

    def spawn_detached(self, argv: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        import subprocess

        return subprocess.Popen(argv, start_new_session=True, **options)

    def wait(self, child: subprocess.Popen[bytes]) -> None:
        # An orphan left a zombie would look alive to a script that waits for it to end.
        while self.reaping and os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT) and child.poll() is None:
            self._reap_orphans()
            time.sleep(0.001)  # or it was another thread's child, which that thread now collects
        child.wait()
        with self.spawning:
            self.children.discard(child.pid)

    def _reap_orphans(self) -> bool:
        """Collect those that have ended. Returns whether we still have any child."""
        with self.spawning, suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | os.WNOHANG):
                if ended.si_pid in self.children:
                    break
                os.waitpid(ended.si_pid, 0)
            return True
        return False

    def _signal(self, target: int, number: int) -> bool:
        """Returns whether there was anybody to signal. A negative target is a group."""
        if self.reaping:
            self._reap_orphans()
        with suppress(ProcessLookupError, PermissionError):
            os.kill(target, number)
            return True
        return False

    def interrupt(self, child: subprocess.Popen[bytes], leader_signal: int) -> None:
        if leader_signal:
            self._signal(child.pid, leader_signal)
        else:
            self._signal(-child.pid, SIGTERM)

    def end_group(self, child: subprocess.Popen[bytes]) -> None:
        if self._signal(-child.pid, SIGTERM) and not wait_until(lambda: not self._signal(-child.pid, 0), 1.0):
            self._signal(-child.pid, SIGKILL)

    def keep_as_services(self, child: subprocess.Popen[bytes]) -> None:
        if self.adopting and self.may_have_strays():  # elsewhere, a sweep goes by tags, and setup's is another
            self.service_groups |= {row.group for row in self._find_strays("", 0, with_orphans=True)}

    def may_have_strays(self) -> bool:
        # While we adopt orphans, each stray of this process is a descendant: no child, no search.
        return not self.adopting or self._reap_orphans()

    def end_strays(self, tag: str, mark: int, with_orphans: bool) -> None:
        if mark and with_orphans:
            self.service_groups = set()
        find = partial(self._find_strays, tag, mark, with_orphans)
        for number in (SIGTERM, SIGKILL, SIGKILL):  # the last round is for those forked during the one before
            signalled = [row for row in find() if self._signal(row.pid, number)]
            if not signalled:
                break
            wait_until(lambda: not find(), 1.0)
        if self.reaping:
            self._reap_orphans()

    def _find_strays(self, tag: str, mark: int, with_orphans: bool) -> set[ProcessRow]:
        def is_ours(row: ProcessRow) -> bool:
            if with_orphans and self.adopting and row.parent == os.getpid():
                return True
            return bool(tag and tag in row.environment) or bool(mark and row.mark == mark)

        with self.spawning:
            spared = set() if self.exiting else self.children | self.service_groups  # another thread waits for these
            rows = [row for row in self.list_processes() if row.group != os.getpgrp()]
        found = {row for row in rows if row.group not in spared and is_ours(row)}
        while True:
            pids = {row.pid for row in found}
            groups = {row.group for row in found}
            kin = {row for row in rows if row.parent in pids or row.group in groups}
            if kin <= found:
                return found
            found |= kin

    def kill(self, pid: int) -> None:
        if pid > 0:  # 0 would be our own group
            self._signal(pid, SIGKILL)

    def try_lock(self, descriptor: int, shared: bool) -> bool:
        import fcntl

        with suppress(BlockingIOError):
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return True
        return False

    def listen(self, folder: Folder, wake: Callable[[], None]) -> None:
        with suppress(OSError):  # where the file system has no FIFOs, the worker's own tick has to do
            with suppress(FileExistsError):
                os.mkfifo(folder / "worker.wake", 0o600)
            descriptor = os.open(folder / "worker.wake", os.O_RDWR)
            while os.read(descriptor, 64):
                wake()

    def poke(self, folder: Folder) -> None:
        with suppress(OSError):
            descriptor = os.open(folder / "worker.wake", os.O_WRONLY | os.O_NONBLOCK)
            os.write(descriptor, b"!")
            os.close(descriptor)

    def become(self, argv: Sequence[str], stdin: bytes, descriptor: int) -> None:
        os.set_inheritable(descriptor, True)
        read, write = os.pipe()
        os.write(write, stdin)
        os.dup2(read, 0)
        os.execv(argv[0], list(argv))

    def stop_signals(self) -> list[int]:
        import signal

        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
            return [SIGINT, SIGTERM]
        return [SIGINT, SIGTERM, signal.SIGHUP]

    def outlive_terminal(self) -> None:
        import signal

        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    def shows_colour(self) -> bool:
        return os.environ.get("TERM") != "dumb"


# ==== Linux ====
# uses: POSIX

# Linux ignores this resource limit, but hands it down. As a mark it survives `env -i` and the servers that
# write their title over their environment.
_RLIMIT_LOCKS = 10
_PR_SET_CHILD_SUBREAPER = 36


class Linux(Posix):
    name = "linux"
    docker_fix = "run `sudo systemctl start docker`"

    def prepare_for_work(self, mark: int) -> None:
        """Have Linux mark our descendants and hand us our orphans: then one that hides its tag is provably ours."""
        import resource

        with suppress(OSError, ValueError):
            resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))
        # Process 1, and a shell that exec'ed us, have children that are not ours.
        if os.getpid() != 1 and not self._reap_orphans():
            with suppress(ImportError, OSError, AttributeError):
                import ctypes

                self.adopting = ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
        self.reaping = self.adopting or os.getpid() == 1

    def list_processes(self) -> list[ProcessRow]:
        resource: Any = __import__("resource")  # prlimit exists only here, which a type checker elsewhere would mind
        rows = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
                state, parent, group = file.read().rpartition(b")")[2].split()[:3]
                if state != b"Z" and group != b"0":  # neither a zombie nor the kernel's
                    environment = peek(Path(f"/proc/{pid}/environ"), 4 * MIB)
                    mark = resource.prlimit(pid, _RLIMIT_LOCKS)[0]
                    rows.append(ProcessRow(pid, int(parent), int(group), environment, mark))
        return rows

    def startup_text(self) -> Iterator[tuple[int, int]]:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        arguments, arguments_end, variables, variables_end = map(int, fields[45:49])
        yield arguments, arguments_end - arguments
        yield variables, variables_end - variables

    def describe_process(self, pid: int) -> str:
        return peek(Path(f"/proc/{pid}/cmdline")).replace("\0", " ")


# ==== macOS ====
# uses: POSIX


class MacOS(Posix):
    """It has no /proc and hands us no orphans, so `ps` and the tags are all that we can go by."""

    name = "darwin"

    def prepare_for_work(self, mark: int) -> None:
        return

    def _ps(self, *args: str) -> str:
        import subprocess

        listing = subprocess.run(
            ["/bin/ps", "-ww", *args], stdin=subprocess.DEVNULL, capture_output=True, timeout=PROBE_TIMEOUT_S
        )
        return decode(listing.stdout)

    def list_processes(self) -> list[ProcessRow]:
        listing = self._ps("-axE", "-o", "pid=,ppid=,pgid=,stat=,command=")
        rows = re.findall(r"(?m)^ *(\d+) +(\d+) +(\d+) +[^Z ]\S* +(.*)", listing)
        return [ProcessRow(int(pid), int(parent), int(group), rest) for pid, parent, group, rest in rows]

    def startup_text(self) -> Iterator[tuple[int, int]]:
        import ctypes

        libc = ctypes.CDLL(None)
        for getter in (libc._NSGetArgv, libc._NSGetEnviron):
            getter.restype = ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))
            for address in getter()[0]:
                if not address:  # the end of the array
                    break
                yield address, len(ctypes.string_at(address))

    def describe_process(self, pid: int) -> str:
        return self._ps("-p", str(pid), "-o", "command=")


# ==== Windows ====
# uses: System interface

# Flags of CreateProcess.
_SUSPENDED = 0x4
_NEW_GROUP = 0x200
_BELOW_NORMAL = 0x4000
_BREAKAWAY = 0x1000000
_NO_WINDOW = 0x8000000


def windows_call(function: str, *args: Any, library: str = "kernel32") -> Any:
    """Call Windows with every number, and the result, as wide as a handle."""
    ctypes: Any = __import__("ctypes")
    call = getattr(ctypes.windll, library)[function]
    call.restype = ctypes.c_void_p
    return call(*(ctypes.c_void_p(arg) if isinstance(arg, int) else arg for arg in args))


class Windows(System):
    """A Job Object does the work of both the process group and the tag: it dies with us, and none escapes."""

    name = "win32"
    program_suffixes = (".exe", ".cmd", ".bat", ".com")
    python = "python"
    terminal = "CONIN$"

    def __init__(self) -> None:
        super().__init__()
        self.jobs: dict[int, Any] = {}  # by the pid of the child that each was made for
        self.services: list[Any] = []

    def shell(self, line: str) -> list[str]:
        return [os.environ.get("COMSPEC", "cmd.exe"), "/d", "/s", "/c", line]

    def split_words(self, line: str) -> list[str]:
        import shlex

        return shlex.split(line.replace("\\", "\\\\"))  # here a backslash is part of a path

    def is_root(self) -> bool:
        return False

    def prepare_for_work(self, mark: int) -> None:
        return

    def blot_out(self, secrets: Sequence[str]) -> None:
        """Deleting a variable takes it out of the process here."""

    def _command_line(self, argv: Sequence[str]) -> str:
        import subprocess

        if argv[0].lower().endswith((".cmd", ".bat")):
            if any(re.search(r'["%\r\n]', word) for word in argv):  # cmd.exe acts on these even inside quotes
                raise ValueError('cmd.exe cannot pass on an argument that holds ", % or a line break')
            words = (word if re.fullmatch(r"[\w./:-]+", word) else f'"{word}"' for word in argv)
            argv = self.shell(" ".join(words))
        if list(argv[:-1]) == self.shell("")[:-1]:
            return f'"{argv[0]}" /d /s /c "{argv[-1]}"'
        return subprocess.list2cmdline(argv)

    def spawn(self, argv: Sequence[str], low_priority: bool, **options: Any) -> subprocess.Popen[bytes]:
        import ctypes
        import subprocess

        # Suspended until it is in the job, or its first children would be born outside.
        flags = _NEW_GROUP | _NO_WINDOW | _SUSPENDED | (_BELOW_NORMAL if low_priority else 0)
        child: subprocess.Popen[bytes] = subprocess.Popen(self._command_line(argv), creationflags=flags, **options)
        handle = int(vars(child)["_handle"])
        job = windows_call("CreateJobObjectW", None, None)
        self.jobs[child.pid] = job
        size = 144 if ctypes.sizeof(ctypes.c_void_p) == 8 else 112  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits = (ctypes.c_uint32 * (size // 4))()
        limits[4] = 0x2000  # LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        windows_call("SetInformationJobObject", job, 9, limits, size)
        windows_call("AssignProcessToJobObject", job, handle)
        windows_call("NtResumeProcess", handle, library="ntdll")
        return child

    def spawn_detached(self, argv: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        import subprocess

        flags = _NEW_GROUP | _NO_WINDOW
        with suppress(PermissionError):  # out of the job of an SSH session or a terminal, if it lets us go
            return subprocess.Popen(argv, creationflags=flags | _BREAKAWAY, **options)
        return subprocess.Popen(argv, creationflags=flags, **options)

    def wait(self, child: subprocess.Popen[bytes]) -> None:
        child.wait()

    def interrupt(self, child: subprocess.Popen[bytes], leader_signal: int) -> None:
        windows_call("TerminateJobObject", self.jobs[child.pid], 1)

    def _end_job(self, job: Any) -> None:
        import ctypes

        def empty() -> bool:
            counts = (ctypes.c_uint32 * 12)()  # JOBOBJECT_BASIC_ACCOUNTING_INFORMATION
            windows_call("QueryInformationJobObject", job, 1, counts, 48, None)
            return not counts[10]  # ActiveProcesses

        windows_call("TerminateJobObject", job, 1)
        wait_until(empty, END_GRACE_S)  # until then their files cannot be deleted
        windows_call("CloseHandle", job)

    def end_group(self, child: subprocess.Popen[bytes]) -> None:
        self._end_job(self.jobs.pop(child.pid))

    def keep_as_services(self, child: subprocess.Popen[bytes]) -> None:
        self.services.append(self.jobs.pop(child.pid))

    def may_have_strays(self) -> bool:
        return bool(self.services)

    def end_strays(self, tag: str, mark: int, with_orphans: bool) -> None:
        while mark and with_orphans and self.services:
            self._end_job(self.services.pop())

    def kill(self, pid: int) -> None:
        with suppress(OSError):
            os.kill(pid, SIGKILL)

    def describe_process(self, pid: int) -> str:
        import ctypes

        image = ctypes.create_unicode_buffer(1024)
        size = ctypes.c_uint32(1024)
        code = ctypes.c_uint32()
        if handle := windows_call("OpenProcess", 0x1000, 0, pid):  # PROCESS_QUERY_LIMITED_INFORMATION
            windows_call("QueryFullProcessImageNameW", handle, 0, image, ctypes.byref(size))
            windows_call("GetExitCodeProcess", handle, ctypes.byref(code))
            windows_call("CloseHandle", handle)
        return str(image.value) if code.value == 259 else ""  # STILL_ACTIVE

    def try_lock(self, descriptor: int, shared: bool) -> bool:
        import ctypes

        handle = __import__("msvcrt").get_osfhandle(descriptor)
        flags = 1 if shared else 3  # LOCKFILE_FAIL_IMMEDIATELY, and LOCKFILE_EXCLUSIVE_LOCK
        overlapped = (ctypes.c_uint64 * 4)()
        result = windows_call("LockFileEx", handle, flags, 0, 1, 0, overlapped) or 0
        return bool(result & 0xFF)  # a BOOL, read as wide as a handle

    def _event(self, folder: Folder) -> Any:
        return windows_call("CreateEventW", None, 0, 0, f"cortex-worker-{digest(str(folder.path).lower())}")

    def listen(self, folder: Folder, wake: Callable[[], None]) -> None:
        event = self._event(folder)
        while event and not windows_call("WaitForSingleObject", event, 0xFFFFFFFF):
            wake()

    def poke(self, folder: Folder) -> None:
        windows_call("SetEvent", self._event(folder))

    def become(self, argv: Sequence[str], stdin: bytes, descriptor: int) -> None:
        return

    def stop_signals(self) -> list[int]:
        return [2, 15, 21]  # SIGINT, SIGTERM, SIGBREAK

    def outlive_terminal(self) -> None:
        return

    def shows_colour(self) -> bool:
        return "WT_SESSION" in os.environ or "TERM" in os.environ  # the old console prints the codes


# ==== This system ====
# uses: System interface; Linux; macOS; Windows


def _this_system() -> System:
    if os.name == "nt":
        return Windows()
    return MacOS() if sys.platform == "darwin" else Linux()


SYSTEM = _this_system()


# ==== Locks ====
# uses: This system


class FileLock:
    """A lock between processes. The OS frees it when its holder dies, so it is never stale."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor: int | None = None  # while we hold it

    def try_acquire(self) -> bool:
        descriptor = despite_readers(partial(os.open, self.path, os.O_RDWR | os.O_CREAT, 0o600))
        # The last holder deletes the file, and a lock on a deleted file keeps nobody out.
        if SYSTEM.try_lock(descriptor, False) and file_stamp(self.path)[3:] == [os.fstat(descriptor).st_ino]:
            self.descriptor = descriptor
        else:
            os.close(descriptor)
        return self.descriptor is not None

    def release(self) -> None:
        if self.descriptor is None:
            return
        with suppress(OSError):
            self.path.unlink()
        os.close(self.descriptor)
        self.descriptor = None
        if SYSTEM.name == "win32":  # there it can go only once nobody has it open
            with suppress(OSError):
                self.path.unlink()

    def is_held(self) -> bool:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except OSError:
            return False
        held = not SYSTEM.try_lock(descriptor, True)
        os.close(descriptor)
        return held

    @contextmanager
    def holding(self, cancel: Cancel, on_wait: Callable[[], object] | None = None) -> Iterator[None]:
        if not self.try_acquire():
            if on_wait:
                on_wait()
            wait_until(lambda: cancel.reason or self.try_acquire(), math.inf)
        try:
            cancel.check()
            yield
        finally:
            self.release()


# ==== Confinement ====


class Access(IntEnum):
    HIDE = 0  # its name can still be seen
    READ = 1
    WRITE = 2


class Policy:
    """What a process may do with files. Of the real paths that are listed, the longest that leads to a file counts."""

    def __init__(self, paths: Mapping[str, Access], spares_others: bool = False) -> None:
        self.paths = {"/": Access.READ, **paths}
        self.spares_others = spares_others  # it can signal only what it has started itself

    def access(self, path: str) -> Access:
        while path not in self.paths:
            path = os.path.dirname(path)
        return self.paths[path]

    def floors(self) -> dict[str, Access]:
        """For each folder above a listed path, the least access that anything beneath it has."""
        floors: dict[str, Access] = {}
        for path, access in self.paths.items():
            while path != "/":
                path = os.path.dirname(path)
                floors[path] = min(access, floors.get(path, access))
        return floors


Spawn = Callable[[Sequence[str]], "subprocess.Popen[bytes]"]


class Confiner(ABC):
    """A system's way of holding a process to a policy."""

    # It can confine no program that has a sandbox of its own, as many tests do. So it is used for engines alone.
    is_for_engines_only = False
    scratch_places: Sequence[str] = ("/tmp", "/var/tmp", "/dev")  # that every program expects to write to

    @abstractmethod
    def obstacle(self) -> str:
        """Why it cannot be used on this machine, if so."""

    @abstractmethod
    def spawn(self, policy: Policy, argv: Sequence[str], spawn: Spawn) -> subprocess.Popen[bytes]:
        """Raises OSError, and starts nothing, if it cannot confine."""


class NoConfiner(Confiner):
    """On Windows, a sandbox would mean changing the permissions of the user's files."""

    def obstacle(self) -> str:
        return "Windows has none; use WSL2 to get one"

    def spawn(self, policy: Policy, argv: Sequence[str], spawn: Spawn) -> subprocess.Popen[bytes]:
        raise OSError(self.obstacle())


class Seatbelt(Confiner):
    """macOS. Its profile allows all that it does not deny: a stricter one must list the system's daemons."""

    program = "/usr/bin/sandbox-exec"
    is_for_engines_only = True
    scratch_places = (
        *(*Confiner.scratch_places, "/var/folders"),
        *(f"~/Library/{name}" for name in ("Caches", "Logs", "Developer", "Keychains")),  # claude's login is a key
    )

    def obstacle(self) -> str:
        return "" if os.path.exists(self.program) else f"there is no {self.program}"

    def spawn(self, policy: Policy, argv: Sequence[str], spawn: Spawn) -> subprocess.Popen[bytes]:
        rules = {
            Access.HIDE: "(deny file-read-data file-write* {0})",
            Access.READ: "(allow file-read-data {0}) (deny file-write* {0})",
            Access.WRITE: "(allow file-read-data file-write* {0})",
        }
        profile = ["(version 1) (allow default)", '(allow process-exec (with no-sandbox) (literal "/bin/ps"))']
        parameters = []  # so that a path stays text
        for number, path in enumerate(sorted(policy.paths, key=len)):  # the last rule that fits counts
            profile.append(rules[policy.paths[path]].format(f'(subpath (param "P{number}"))'))
            parameters += ["-D", f"P{number}={path}"]
        return spawn([self.program, *parameters, "-p", "\n".join(profile), *argv])


# ==== Landlock ====
# uses: This system; Confinement

LANDLOCK_ABI_LIMIT = 6  # the newest whose features we use
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_PR_SET_DUMPABLE = 4
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE = 1 << 1
_READ_FILE = 1 << 2
_CHANGE_FOLDER = 0b1111111111 << 4  # to remove, to make each kind of file, and to move between folders
_TRUNCATE = 1 << 14
_SCOPE_SIGNAL = 1 << 1
_BURST_S = 0.1


@lru_cache(maxsize=1)
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def _call(function: str, *args: int | bytes | None) -> int:
    import ctypes

    result: int = getattr(_libc(), function)(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _grants(policy: Policy) -> Iterator[tuple[str, Access]]:
    """Landlock can only grant, and a grant holds for all beneath it. So on the way to an exception each sibling is
    granted by itself, and those folders take no new entries."""
    floors = policy.floors()
    for root, access in policy.paths.items():
        places = [root]
        for place in places:  # grows
            floor = floors.get(place, access)
            yield place, min(access, floor)
            if floor < access:
                with suppress(OSError), os.scandir(place) as entries:
                    places += [entry.path for entry in entries if entry.path not in policy.paths]


class Landlock(Confiner):
    """Linux. It needs no root, no namespace and no helper program."""

    scratch_places = (*Confiner.scratch_places, "/proc")  # Chromium writes there to set up its own sandbox

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.ruleset = -1  # the last that was made, for what and when
        self.made_for: object = None
        self.made_at = 0.0

    def _abi(self) -> int:
        return min(_call("syscall", _CREATE_RULESET, None, 0, 1), LANDLOCK_ABI_LIMIT)

    def obstacle(self) -> str:
        try:
            abi = self._abi()
        except (ImportError, OSError) as error:
            return f"Landlock is not available ({error}); it needs Linux 5.19 or later"
        # ABI 1 refuses every rename between folders, which uv and cargo need.
        return "" if abi >= 2 else "this kernel's Landlock is too old; it needs Linux 5.19 or later"

    def _new_ruleset(self, rights: int, scopes: int) -> int:
        import struct

        try:
            return _call("syscall", _CREATE_RULESET, struct.pack("QQQ", rights, 0, scopes), 24, 0)
        except OSError:
            if not scopes:
                raise
            return self._new_ruleset(rights, 0)  # RHEL 9.7 reports ABI 6, and has none

    def _add_rules(self, ruleset: int, policy: Policy, all_rights: int) -> None:
        import struct

        for path, access in _grants(policy):
            if access is Access.HIDE:
                continue
            with suppress(OSError):  # it has just gone, or is of a kind that takes no rule
                descriptor = os.open(path, getattr(os, "O_PATH", 0) | os.O_NOFOLLOW)  # a link grants nothing
                try:
                    rights = all_rights if access is Access.WRITE else _READ_FILE
                    if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
                        rights &= ~_CHANGE_FOLDER
                    _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
                finally:
                    os.close(descriptor)

    def _ruleset_for(self, policy: Policy) -> int:
        """A rule binds an inode, so rules go stale as files are replaced. They serve only a burst of short commands."""
        wanted = (policy.spares_others, [(*entry, file_stamp(Path(entry[0]))[3:]) for entry in policy.paths.items()])
        if wanted != self.made_for or time.monotonic() - self.made_at > _BURST_S:
            abi = self._abi()
            rights = _READ_FILE | _WRITE_FILE | _CHANGE_FOLDER | (_TRUNCATE if abi >= 3 else 0)
            ruleset = self._new_ruleset(rights, _SCOPE_SIGNAL if policy.spares_others and abi >= 6 else 0)
            self._add_rules(ruleset, policy, rights)
            if self.made_for:
                os.close(self.ruleset)
            self.ruleset = ruleset
            self.made_for = wanted
            self.made_at = time.monotonic()
        return self.ruleset

    def spawn(self, policy: Policy, argv: Sequence[str], spawn: Spawn) -> subprocess.Popen[bytes]:
        """Landlock binds a thread and what that starts. So a new thread binds itself, starts the child, and ends."""
        thread_ids = []

        def bind_and_spawn() -> subprocess.Popen[bytes]:
            thread_ids.append(threading.get_native_id())
            _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
            _call("syscall", _RESTRICT_SELF, self._ruleset_for(policy), 0)
            return spawn(argv)

        with self.lock:
            _call("prctl", _PR_SET_DUMPABLE, 0)  # or through that thread the child could read our memory
            try:
                return in_parallel([bind_and_spawn])[0]
            finally:
                while any(os.path.exists(f"/proc/self/task/{number}") for number in thread_ids):
                    time.sleep(0)
                _call("prctl", _PR_SET_DUMPABLE, 1)


_CONFINERS: Mapping[str, Callable[[], Confiner]] = {"linux": Landlock, "darwin": Seatbelt, "win32": NoConfiner}
CONFINER = _CONFINERS[SYSTEM.name]()


# ==== Processes ====
# uses: System interface; This system; Confinement; Landlock

Sink = Callable[[bytes], None]  # takes a child's output in chunks; an empty one ends it


def which(name: str, among: Sequence[str] | None = None) -> str | None:
    """Find a program on PATH. Unlike shutil.which, never in the current folder, where a task could have put one."""
    folders = [""] if os.path.dirname(name) else list(filter(os.path.isabs, among or os.get_exec_path()))
    suffixes = ("",) if name.lower().endswith(tuple(SYSTEM.program_suffixes)) else SYSTEM.program_suffixes
    for folder in folders:
        for suffix in suffixes:
            path = os.path.join(folder, os.path.expanduser(name) + suffix)
            if os.access(path, os.X_OK) and not os.path.isdir(path):
                return os.path.abspath(path)
    return None


class Owner:
    """Tags the processes of one folder, so that they can be found even after we have crashed."""

    def __init__(self, folder: Folder) -> None:
        # The name differs by folder, so the processes of a cw inside a task carry both tags.
        self.variable = f"CORTEX_OWNER_{digest(os.path.realpath(folder.path)).upper()}"
        self.mark = int(self.variable[-16:-1], 16) | 1 << 61
        self.in_charge = False  # only then are our orphans its own: a probe must not end a task's daemons

    def take_charge(self) -> None:
        """From now on, all that this process starts belongs to the folder."""
        SYSTEM.prepare_for_work(self.mark)
        self.in_charge = True

    def tag(self, step: str) -> dict[str, str]:
        return {self.variable: step}

    def end_step(self, step: str) -> None:
        if SYSTEM.may_have_strays():
            SYSTEM.end_strays(f"{self.variable}={step}", 0, self.in_charge)

    def end_all(self) -> None:
        if SYSTEM.may_have_strays():
            self.end_survivors()

    def end_survivors(self) -> None:
        """Also those of an earlier run that crashed."""
        SYSTEM.end_strays(f"{self.variable}=", self.mark, self.in_charge)


class Lines:
    """A sink that passes on whole lines as text, so that no character and no secret is split."""

    def __init__(self, on_text: Callable[[str], object], on_note: Callable[[str], object] | None = None) -> None:
        self.on_text = on_text
        self.on_note = on_note or on_text
        self.unfinished = bytearray()
        self.skipping = False  # the rest of a line that is past the limit

    def __call__(self, chunk: bytes) -> None:
        if self.skipping or len(self.unfinished) + len(chunk.partition(b"\n")[0]) > LINE_LIMIT:
            if not self.skipping:
                self.on_note(f"[skipped a line longer than {size_text(LINE_LIMIT)}]")
            self.unfinished = bytearray()
            _, newline, chunk = chunk.partition(b"\n")
            self.skipping = not newline
        whole, newline, rest = chunk.rpartition(b"\n")
        if newline or (self.unfinished and not chunk):
            self.unfinished += whole
            text = self.unfinished.decode("utf-8", "replace")
            self.unfinished = bytearray()
            self.on_text(text)
        self.unfinished += rest


class Tail:
    """The end of a stream of whole lines, in bounded memory."""

    def __init__(self) -> None:
        self.blocks: deque[str] = deque()
        self.size = 0

    def add(self, text: str) -> None:
        self.blocks.append(text)
        self.size += len(text) + 64
        while self.size - len(self.blocks[0]) > 128 * KIB:
            self.size -= len(self.blocks.popleft()) + 64

    def text(self) -> str:
        return redact("\n".join(self.blocks)).strip("\n")


class Ending(Enum):
    EXITED = auto()
    TIMED_OUT = auto()
    NOT_STARTED = auto()


class Ran(NamedTuple):
    """How a process ended."""

    ending: Ending
    code: int | None = None  # only one that exited has one
    out: bytes = b""
    err: str = ""  # the end of stderr, redacted; or why it did not exit

    @property
    def ok(self) -> bool:
        return self.code == 0

    @property
    def text(self) -> str:
        return decode(self.out).strip()

    @property
    def why(self) -> str:
        """What it said of its failure."""
        lines = (self.err or redact(self.text)).split("\n")
        useful = "\n".join(line.rstrip() for line in lines if line.strip() and not line.startswith("hint:"))
        return last_lines(useful, 20, 2000) or f"exit {self.code}"


class Program(NamedTuple):
    """What to start, and where."""

    argv: Sequence[str]
    cwd: Path | None = None
    env: Mapping[str, str] = {}
    stdin: bytes | Path | None = None
    low_priority: bool = False
    withheld: Collection[str] = ()  # the variables of ours that it does not get
    policy: Policy | None = None


Seal = Callable[[Program], Program]  # sets a program's policy and environment


def inheritable_environment() -> dict[str, str]:
    """Ours, less each variable that holds a hub key, whatever its name."""
    return {name: value for name, value in os.environ.items() if not SECRETS.holds_hub_key(value)}


def _spawn(program: Program, merge_streams: bool) -> subprocess.Popen[bytes]:
    import subprocess

    wait_until(lambda: not SYSTEM.exiting, math.inf)
    name = program.argv[0]
    path = name if os.path.isabs(name) else which(name)
    if not path:
        raise MachineFault(f"{name} is not installed, or not on PATH")
    env = {name: value for name, value in inheritable_environment().items() if name not in program.withheld}
    env.update(program.env)
    if program.cwd:
        env["PWD"] = str(program.cwd)
    stdin = subprocess.DEVNULL if program.stdin is None else subprocess.PIPE
    stderr = subprocess.STDOUT if merge_streams else subprocess.PIPE
    streams = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": stderr}

    def spawn(argv: Sequence[str]) -> subprocess.Popen[bytes]:
        return SYSTEM.spawn(argv, program.low_priority, cwd=program.cwd, env=env, **streams)

    argv = [path, *program.argv[1:]]
    try:
        return CONFINER.spawn(program.policy, argv, spawn) if program.policy else spawn(argv)
    except (OSError, ValueError) as error:
        raise MachineFault(redact(f"cannot start {name}: {error}")) from None


class Child:
    """The one door for processes: a running one, and the threads that feed it, drain it and wait for it.

    Its exit and the end of its output are two events, as something that it left running may hold its pipes.
    """

    def __init__(self, program: Program, out: Sink, err: Sink | None) -> None:
        """Without `err`, both streams go to `out`. Raises MachineFault if it cannot be started."""
        self.process = _spawn(program, merge_streams=err is None)
        self.changed = threading.Event()
        self.has_exited = False
        self.is_muted = False
        self.fault: Exception | None = None  # of a sink; it belongs to the thread that asked for the run
        self.readers = [in_thread(partial(self._drain, self.process.stdout, out))]
        if err:
            self.readers.append(in_thread(partial(self._drain, self.process.stderr, err)))
        if program.stdin is not None:
            in_thread(partial(self._feed, program.stdin))
        self.waiter = in_thread(self._wait_for_exit)

    def _feed(self, source: bytes | Path) -> None:
        pipe: Any = self.process.stdin
        with suppress(OSError), pipe:  # it may exit without reading
            pipe.writelines(chunks_of(source) if isinstance(source, Path) else [source])

    def _drain(self, pipe: Any, sink: Sink) -> None:
        with pipe:
            while True:
                chunk = os.read(pipe.fileno(), 64 * KIB)
                try:
                    if not self.is_muted:
                        sink(chunk)
                except Exception as error:
                    self.fault = error
                    self.is_muted = True
                    self.changed.set()
                if not chunk:
                    return

    def _wait_for_exit(self) -> None:
        SYSTEM.wait(self.process)
        self.has_exited = True
        self.changed.set()

    def wait(self, timeout: float, cancel: Cancel, each_second: Callable[[], None] | None = None) -> bool:
        """Returns whether it has exited by itself."""
        deadline = time.monotonic() + timeout
        with cancel.calling(self.changed.set):
            while (left := deadline - time.monotonic()) > 0 and not self.changed.wait(min(left, 1.0)):
                if each_second:
                    each_second()
        return self.has_exited

    def end(self, leader_signal: int = 0) -> None:
        """End it, if it still runs, and what it left in its group."""
        if not self.has_exited:
            SYSTEM.interrupt(self.process, leader_signal)
            self.waiter.join(END_GRACE_S)
        SYSTEM.end_group(self.process)

    def finish_reading(self, grace: float) -> None:
        self.waiter.join(END_GRACE_S)
        deadline = time.monotonic() + grace
        for reader in self.readers:
            reader.join(max(0, deadline - time.monotonic()))
        self.is_muted = True

    def result(self, exited: bool, timeout: float, cancel: Cancel) -> Ran:
        """Once it has been ended and read. Raises Cancelled if that is why it ended."""
        if self.fault:
            raise self.fault
        if not exited:
            cancel.check()
            return Ran(Ending.TIMED_OUT, err=f"no answer within {span_text(timeout)}")
        if self.process.returncode in (-SIGTERM, 128 + SIGTERM):
            cancel.sleep(0.25)  # a shutdown signals every process, and our own signal may come second
        return Ran(Ending.EXITED, self.process.returncode)


def run(program: Program, timeout: float, cancel: Cancel | None = None, out: Sink | None = None) -> Ran:
    """Run one of our own helpers to its end; a task's code goes through `Job`. stdout goes to `out` or the result."""
    cancel = cancel or Cancel()
    cancel.check()
    captured = bytearray()
    errors = Tail()

    def capture(chunk: bytes) -> None:
        captured.extend(chunk)
        if len(captured) > CAPTURE_LIMIT:
            raise CwError(f"{program.argv[0]} printed more than the limit of {size_text(CAPTURE_LIMIT)}")

    try:
        child = Child(program, out or capture, Lines(errors.add))
    except MachineFault as error:
        return Ran(Ending.NOT_STARTED, err=str(error))
    try:
        exited = child.wait(timeout, cancel)
    finally:
        child.end()
        child.finish_reading(END_GRACE_S)
    ran = child.result(exited, timeout, cancel)
    return ran._replace(out=bytes(captured), err=ran.err or errors.text())


# ==== Network ====

USER_AGENT = f"cw/{__version__}"
CA_BUNDLES = ("/etc/ssl/cert.pem", "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


class Address(NamedTuple):
    secure: bool
    host: str
    port: int
    target: str  # path and query

    @staticmethod
    def of(url: str) -> Address:
        from urllib.parse import quote, urlsplit

        with suppress(ValueError):
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and not re.search(r"[\0- ]", url):
                secure = parts.scheme == "https"
                target = quote(joined("?", parts.path or "/", parts.query), "/?&=%:+,;@")
                return Address(secure, parts.hostname, parts.port or (443 if secure else 80), target)
        raise CwError(f"{url!r:.200} is not an http or https address", "give one like https://hub.example.com")


def proxy_for(address: Address) -> str:
    """The one proxy rule, for HTTP and WebSocket alike."""

    def setting(name: str) -> str:
        return (os.environ.get(name) or os.environ.get(name.upper()) or "").strip()

    proxy = setting("https_proxy" if address.secure else "http_proxy") or setting("all_proxy")
    if not proxy:
        return ""
    import ipaddress

    for entry in setting("no_proxy").lower().replace(",", " ").split():
        name = entry.removesuffix(f":{address.port}").lstrip("*.").strip("[]")
        if entry == "*" or address.host == name or address.host.endswith(f".{name}"):
            return ""
        with suppress(ValueError):
            if ipaddress.ip_address(address.host) in ipaddress.ip_network(name, strict=False):
                return ""
    return proxy if "://" in proxy else f"http://{proxy}"


def tunnel(proxy: str, address: Address, timeout: float) -> socket.socket:
    import base64
    import http.client
    from urllib.parse import unquote, urlsplit

    name = re.sub(r"//.*@", "//", proxy)
    try:
        parts = urlsplit(proxy)
        if parts.scheme != "http" or not parts.hostname:
            raise ValueError("only an http:// proxy can be used")
        headers = {"User-Agent": USER_AGENT}
        if parts.username:
            login = encode(f"{unquote(parts.username)}:{unquote(parts.password or '')}")
            headers["Proxy-Authorization"] = f"Basic {decode(base64.b64encode(login))}"
        connection = http.client.HTTPConnection(parts.hostname, parts.port or 80, timeout=timeout)
        connection.set_tunnel(address.host, address.port, headers)
        connection.connect()
    except (OSError, ValueError, http.client.HTTPException) as error:
        fix = "check HTTPS_PROXY, or name the host in NO_PROXY"
        raise CwError(f"cannot reach {address.host} through the proxy {name}: {error}", fix) from None
    sock: socket.socket = connection.sock
    return sock


@lru_cache(maxsize=1)
def tls_context() -> ssl.SSLContext:
    chosen = os.environ.get("SSL_CERT_FILE")
    try:
        import ssl

        context = ssl.create_default_context(cafile=chosen or None)
    except ImportError as error:
        raise CwError(f"this Python lacks a module: {error}", "install a complete Python 3.9 or later") from None
    except OSError as error:
        raise CwError(f"cannot use SSL_CERT_FILE={chosen}: {error}", "point it at a PEM file") from None
    if not context.cert_store_stats()["x509"]:  # python.org's build for macOS comes with none
        for bundle in CA_BUNDLES:
            with suppress(OSError):
                context.load_verify_locations(bundle)
    return context


def dial(address: Address, timeout: float) -> socket.socket:
    """Connect, through the proxy if there is one, with TLS verified."""
    import socket

    try:
        if proxy := proxy_for(address):
            sock = tunnel(proxy, address, timeout)
        else:
            sock = socket.create_connection((address.host, address.port), timeout)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return tls_context().wrap_socket(sock, server_hostname=address.host) if address.secure else sock
    except (OSError, UnicodeError) as error:
        if why := getattr(error, "verify_message", ""):
            fix = "set SSL_CERT_FILE to the PEM file of the authority that signed it"
            raise CwError(f"the certificate of {address.host} is not trusted: {why}", fix) from None
        fix = "check the address and the network"
        raise CwError(f"cannot reach {address.host}:{address.port}: {error}", fix) from None


def hang_up(sock: socket.socket) -> None:
    """Wake whichever thread is blocked on the socket. Its own `shutdown` would drop the TLS state under it."""
    import socket

    with suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


@contextmanager
def deadline_on(sock: socket.socket, seconds: float) -> Iterator[None]:
    """A socket's timeout is for each read, so it does not stop a peer that sends a byte now and then."""
    done = threading.Event()

    def watch() -> None:
        if not done.wait(seconds):
            hang_up(sock)

    in_thread(watch)
    try:
        yield
    finally:
        done.set()


@contextmanager
def http_request(
    url: str, timeout: float, body: bytes | None = None, headers: Mapping[str, str] | None = None
) -> Iterator[http.client.HTTPResponse]:
    """One request, within `timeout` in all. With a body it is a POST."""
    import http.client

    address = Address.of(url)
    connection = http.client.HTTPConnection(address.host, address.port)
    connection.default_port = 443 if address.secure else 80
    connection.sock = dial(address, min(timeout, NETWORK_TIMEOUT_S))
    connection.sock.settimeout(timeout)
    try:
        with deadline_on(connection.sock, timeout):
            method = "GET" if body is None else "POST"
            connection.request(method, address.target, body, {"User-Agent": USER_AGENT, **(headers or {})})
            with connection.getresponse() as response:
                yield response
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise CwError(f"no whole answer from {address.host}: {error}", "try again") from None
    finally:
        connection.close()


def download(url: str, timeout: float) -> bytes:
    """GET a public file. No key is sent, and no redirect leads from https down to http.

    urllib would follow such a redirect, has no deadline for a whole answer, and knows 308 only from Python 3.11.
    """
    from urllib.parse import urljoin

    for _ in range(6):
        with http_request(url, timeout) as response:
            if response.status not in (301, 302, 303, 307, 308):
                return _read_download(response)
            target = urljoin(url, response.headers.get("Location", ""))
        if Address.of(url).secure and not Address.of(target).secure:
            raise CwError("it redirects from https to plain http")
        url = target
    raise CwError("it redirects in a circle")


def _read_download(response: http.client.HTTPResponse) -> bytes:
    if response.status != 200:
        raise CwError(f"HTTP {response.status}")
    announced = response.length or 0
    data = b"" if announced > DOWNLOAD_LIMIT else response.read(DOWNLOAD_LIMIT + 1)
    if max(announced, len(data)) > DOWNLOAD_LIMIT:
        raise CwError(f"it is larger than the limit of {size_text(DOWNLOAD_LIMIT)}")
    if len(data) < announced:
        raise CwError(f"the download was cut off after {len(data)} of {announced} bytes")
    return data


# ==== WebSocket ====
# uses: Network

_OPCODE_TEXT = 1
_OPCODE_CLOSE = 8
_OPCODE_PING = 9
_OPCODE_PONG = 10
_SMALL_FRAME = 125  # the most that a header or a control frame takes


@lru_cache(maxsize=1)
def websocket_library() -> Any:
    """Import the embedded library from memory, under a name that no installed copy has."""
    import binascii
    import importlib
    from importlib.machinery import ModuleSpec

    package = "_cw_websocket"
    sources = json.loads(zlib.decompress(binascii.a2b_base64(WEBSOCKET_CLIENT)))

    class Importer:
        def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
            ours = name.partition(".")[0] == package
            return ModuleSpec(name, importer, is_package=name == package) if ours else None

        def create_module(self, spec: ModuleSpec) -> None:
            return None

        def exec_module(self, module: Any) -> None:
            name = module.__name__.partition(".")[2]
            if name == "_logging":  # silenced, as it would log the address with the key in it
                calls = ("debug", "dump", "error", "trace", "isEnabledForError", "isEnabledForTrace")
                vars(module).update(dict.fromkeys(calls, lambda *_: False))
            elif name:  # the package's own file only loads an event loop that we do not use
                exec(compile(sources.pop(f"{name}.py"), f"<websocket-client {name}>", "exec", optimize=2), vars(module))

    importer: Any = Importer()
    blocked: Any = None
    sys.modules.update(wsaccel=blocked, python_socks=blocked)  # or it would use installed copies of these
    sys.meta_path.insert(0, importer)
    try:
        importlib.import_module(f"{package}._core")
        return sys.modules[package]
    finally:
        sys.meta_path.remove(importer)
        sources.clear()


class HandshakeRejected(CwError):
    """The handshake got an HTTP answer in place of an upgrade."""

    def __init__(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        super().__init__(f"HTTP {status}")
        self.status = status
        self.headers = headers
        self.body = body


class SocketClosed(CwError):
    def __init__(self, code: int, reason: str) -> None:
        super().__init__(f"closed with code {code}" + (f" ({reason})" if reason else ""))
        self.code = code


class WebSocket:
    """One connection of the library, with its traps closed: redirects, proxies, cookies and frame size."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        library = websocket_library()
        address = Address.of(url)
        self.errors = (OSError, ValueError, LookupError, library._exceptions.WebSocketException)
        self.timeout_error = library._exceptions.WebSocketTimeoutException
        self.sock = dial(address, NETWORK_TIMEOUT_S)
        self.ws = library._core.WebSocket(skip_utf8_validation=True)
        self.ws.send_close = lambda *_: None  # the automatic reply can raise, and the close code is lost
        self.read_exactly = self.ws.frame_buffer.recv_strict
        self.ws.frame_buffer.recv_strict = self._read  # the library has no limit on size
        self.was_cut = False  # the message that is being read
        library._handshake.CookieJar.jar.clear()
        options = {"header": {"User-Agent": USER_AGENT, **headers}, "suppress_origin": True}
        try:
            with deadline_on(self.sock, NETWORK_TIMEOUT_S):
                self.ws.connect("ws" + url.removeprefix("http"), socket=self.sock, redirect_limit=0, **options)
        except library._exceptions.WebSocketBadStatusException as error:
            raise HandshakeRejected(error.status_code, error.resp_headers or {}, error.resp_body or b"") from None
        except self.errors as error:
            raise CwError(f"{address.host} gave no WebSocket handshake: {error}") from None
        if self.ws.status != 101:  # the library takes a redirect for a success
            self.sock.close()
            raise HandshakeRejected(self.ws.status, self.ws.headers, b"")

    def _read(self, size: int) -> bytes:
        """Read part of a frame. Of a message past the limit, keep only enough to tell what it was."""
        fragments = self.ws.cont_frame.cont_data
        earlier = len(fragments[1]) if fragments else 0
        if size <= _SMALL_FRAME and earlier > 2 * FRAME_LIMIT:
            raise ValueError("a message with no end")
        if size <= _SMALL_FRAME or earlier + size <= FRAME_LIMIT:
            return self._read_whole(size)
        self.was_cut = True
        start = self._read_whole(min(size, 4 * KIB))
        for done in range(len(start), size, 256 * KIB):
            self._read_whole(min(size - done, 256 * KIB))
        return b"" if earlier else start

    def _read_whole(self, size: int) -> bytes:
        while True:
            with suppress(self.timeout_error):  # the timeout is for sends; silence is judged by the caller
                return bytes(self.read_exactly(size))

    def receive(self) -> tuple[bytes, bool]:
        """The next message and whether it was cut at the size limit. A ping or a pong is an empty message."""
        try:
            opcode, data = self.ws.recv_data(control_frame=True)
        except self.errors as error:
            raise CwError(f"the connection was lost: {error}") from None
        if opcode == _OPCODE_CLOSE:
            raise SocketClosed(int.from_bytes(data[:2], "big") or 1005, decode(data[2:]))
        if opcode in (_OPCODE_PING, _OPCODE_PONG):
            return b"", False
        was_cut = self.was_cut
        self.was_cut = False
        return data, was_cut

    def send(self, data: bytes, opcode: int = _OPCODE_TEXT) -> None:
        """A failed send may leave half a frame, so it ends the connection; `receive` then reports that."""
        try:
            self.ws.send(data, opcode)
        except self.errors:
            hang_up(self.sock)

    def ping(self) -> None:
        self.send(b"", _OPCODE_PING)

    def say_goodbye(self) -> None:
        self.send((1000).to_bytes(2, "big"), _OPCODE_CLOSE)


# ==== Installing programs ====
# uses: Windows; This system

SHIM_MARK = "written by cw check"


class PathEntry(NamedTuple):
    """What was added to put ~/.local/bin on PATH, so that it can be undone. It is stored in install.json."""

    where: str
    text: str
    made: Sequence[str] = ()  # the file and folders that did not exist before


def user_bin() -> Path:
    return Path.home() / ".local" / "bin"


def _sh_launcher(argv: Sequence[str], mark: str, home: Path | None) -> bytes:
    import shlex

    lines = ["#!/bin/sh", f"# {mark}", f"python={shlex.quote(argv[0])}"]
    lines.append('[ -x "$python" ] || python=python3')  # an upgrade of Python may move it
    if home:
        lines.append(f'[ -n "$CORTEX_WORKER_HOME" ] || export CORTEX_WORKER_HOME={shlex.quote(str(home))}')
    return os.fsencode("\n".join([*lines, f'exec "$python" {shlex.join(argv[1:])} "$@"\n']))


class Installer(ABC):
    """Where programs come from and how they get onto PATH."""

    @abstractmethod
    def refresh_path(self) -> None:
        """Take in what an installer has added to PATH."""

    @abstractmethod
    def package_command(self, winget_id: str, brew_args: str) -> list[str]:
        """The command that installs a program without sudo, if there is one."""

    @abstractmethod
    def python_shims(self) -> dict[str, bytes]:
        """Files that give git hooks a `python3` where the system has none by that name."""

    @abstractmethod
    def launcher(self, argv: Sequence[str], mark: str, home: Path | None) -> tuple[str, bytes]:
        """The name and content of a command that runs `argv`, whose first word is Python."""

    @abstractmethod
    def add_to_path(self, mark: str) -> PathEntry | None:
        """Put `user_bin` on PATH for new terminals, unless it is there."""

    @abstractmethod
    def remove_from_path(self, entry: PathEntry) -> None: ...


class PosixInstaller(Installer):
    def refresh_path(self) -> None:
        """There is no place to look."""

    def package_command(self, winget_id: str, brew_args: str) -> list[str]:
        return ["brew", "install", *brew_args.split()] if SYSTEM.name == "darwin" and brew_args else []

    def python_shims(self) -> dict[str, bytes]:
        return {}

    def launcher(self, argv: Sequence[str], mark: str, home: Path | None) -> tuple[str, bytes]:
        return "cw", _sh_launcher(argv, mark, home)

    def _shell_script(self) -> Path:
        """The file that the user's shell reads in each new terminal."""
        home = Path.home()
        shell = os.path.basename(os.environ.get("SHELL", ""))
        if shell == "fish":
            return Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "fish/conf.d/cortex-worker.fish")
        if shell == "zsh":
            return Path(os.environ.get("ZDOTDIR") or home, ".zshrc")
        if shell == "bash" and SYSTEM.name == "linux":
            return home / ".bashrc"
        # A macOS terminal starts a login shell, which reads .bash_profile in place of .profile.
        if shell == "bash" and (home / ".bash_profile").exists():
            return home / ".bash_profile"
        return home / ".profile"

    def add_to_path(self, mark: str) -> PathEntry | None:
        file = self._shell_script()
        if mark in peek(file, CONFIG_LIMIT):
            return None
        if file.suffix == ".fish":
            line = "contains -- $HOME/.local/bin $PATH; or set -gx PATH $HOME/.local/bin $PATH"
        else:
            line = 'case ":$PATH:" in *":$HOME/.local/bin:"*) ;; *) export PATH="$HOME/.local/bin:$PATH" ;; esac'
        made = [str(path) for path in (file, *file.parents) if not os.path.lexists(path)]
        entry = PathEntry(str(file), f"\n{line} # {mark}\n", made)
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(file, "ab") as script:
            script.write(encode(entry.text))
        return entry

    def remove_from_path(self, entry: PathEntry) -> None:
        file = Path(os.path.realpath(entry.where))
        if not file.is_file():
            return
        before, _, after = file.read_bytes().partition(encode(entry.text))
        if before and after and not before.endswith(b"\n"):  # our line break was all that parted them
            before += b"\n"
        write_atomic(file, before + after, stat.S_IMODE(file.stat().st_mode))
        if entry.made and not before + after:
            file.unlink()
            remove_if_empty(*map(Path, entry.made[1:]))


class WindowsInstaller(Installer):
    @contextmanager
    def _user_path(self) -> Iterator[list[str]]:
        """The entries of the user's Path in the registry. A change is saved and announced."""
        winreg: Any = __import__("winreg")
        with winreg.CreateKey(winreg.HKEY_CURRENT_USER, "Environment") as key:
            value = ""
            kind = winreg.REG_EXPAND_SZ
            with suppress(FileNotFoundError):
                value, kind = winreg.QueryValueEx(key, "Path")
            entries = value.split(";") if value else []
            yield entries
            if ";".join(entries) != value:
                winreg.SetValueEx(key, "Path", 0, kind, ";".join(entries))
                # WM_SETTINGCHANGE to every window, so that new terminals see it.
                windows_call("SendMessageTimeoutW", 0xFFFF, 0x1A, 0, "Environment", 2, 2000, None, library="user32")

    def refresh_path(self) -> None:
        winreg: Any = __import__("winreg")
        machine = r"SYSTEM\CurrentControlSet\Control\Session Manager\Environment"
        with self._user_path() as user, winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, machine) as key:
            saved = [*winreg.QueryValueEx(key, "Path")[0].split(";"), *user]
        entries = [*os.environ.get("PATH", "").split(";"), *map(os.path.expandvars, saved)]
        os.environ["PATH"] = ";".join(dict.fromkeys(entries))

    def package_command(self, winget_id: str, brew_args: str) -> list[str]:
        agreements = ["--accept-source-agreements", "--accept-package-agreements"]
        return ["winget", "install", "-e", "--id", winget_id, *agreements] if winget_id else []

    def python_shims(self) -> dict[str, bytes]:
        python = Path(sys.executable)
        for_cmd = self.launcher([str(python)], SHIM_MARK, None)[1]
        return {"python3.cmd": for_cmd, "python3": _sh_launcher([python.as_posix()], SHIM_MARK, None)}

    def launcher(self, argv: Sequence[str], mark: str, home: Path | None) -> tuple[str, bytes]:
        def word(text: str) -> str:  # through %USERPROFILE%, so that a name with accents needs no code page
            return text.replace("%", "%%").replace(str(Path.home()).replace("%", "%%"), "%USERPROFILE%")

        lines = ["@echo off", f"rem {mark}", "setlocal"]
        if home:
            lines.append(f'if not defined CORTEX_WORKER_HOME set "CORTEX_WORKER_HOME={word(str(home))}"')
        lines.append(" ".join(f'"{word(arg)}"' for arg in argv) + " %*")
        return "cw.cmd", "\r\n".join([*lines, ""]).encode("oem", "replace")

    def add_to_path(self, mark: str) -> PathEntry | None:
        folder = str(user_bin())
        with self._user_path() as entries:
            if folder.lower() in (os.path.expandvars(entry).lower().rstrip("\\") for entry in entries):
                return None
            entries.append(folder)
        return PathEntry("your Path", folder)

    def remove_from_path(self, entry: PathEntry) -> None:
        with self._user_path() as entries:
            entries[:] = [folder for folder in entries if folder != entry.text]


INSTALLER: Installer = WindowsInstaller() if SYSTEM.name == "win32" else PosixInstaller()


# ==== Service managers ====
# uses: This system; Processes


class ServiceManager(ABC):
    """Starts an agent at login and again after a crash. The definition holds a command line and no secret."""

    supervises = True  # it restarts the command by itself
    refusal_exit = 2  # the exit code after which it does not

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.name = f"cortex-worker-{folder.name}"

    @property
    @abstractmethod
    def file(self) -> Path:
        """Where the definition goes."""

    @abstractmethod
    def definition(self, argv: Sequence[str]) -> bytes: ...

    @abstractmethod
    def enable(self) -> None: ...

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def cancel_restart(self) -> None:
        """For an agent that has crashed, and that the manager is about to start again."""

    @abstractmethod
    def disable(self) -> None: ...

    def advice(self) -> str:
        return "It starts when you log in."

    def _try(self, *argv: str) -> Ran:
        return run(Program(argv), 60)

    def _do(self, *argv: str) -> None:
        ran = self._try(*argv)
        if not ran.ok:
            fix = "use `cw start -d` where this user has no service manager"
            raise CwError(f"`{' '.join(argv[:3])}` failed: {one_line(ran.why, 300)}", fix)


class Systemd(ServiceManager):
    @property
    def file(self) -> Path:
        config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
        return Path(config, "systemd", "user", f"{self.name}.service")

    def definition(self, argv: Sequence[str]) -> bytes:
        def escaped(word: str) -> str:  # systemd reads C escapes, then expands % and $
            quoted = json.dumps(word, ensure_ascii=False).replace("%", "%%").replace("$", "$$")
            return os.fsencode(quoted).decode("utf-8", "backslashreplace")

        lines = [
            "[Unit]",
            f"Description=Cortex worker {self.folder.name}",
            "StartLimitIntervalSec=0",
            "[Service]",
            f"ExecStart={' '.join(map(escaped, argv))}",
            "Restart=on-failure",
            "RestartPreventExitStatus=2",
            "RestartSec=3",
            "KillMode=mixed",  # only the worker gets the signal, and has time to push its work
            "TimeoutStopSec=90",
            "OOMPolicy=continue",  # or one test that is killed for memory would stop the agent
            "[Install]",
            "WantedBy=default.target",
        ]
        return encode("\n".join(lines) + "\n")

    def enable(self) -> None:
        self._do("systemctl", "--user", "daemon-reload")
        self._do("systemctl", "--user", "enable", self.file.name)

    def start(self) -> None:
        self._do("systemctl", "--user", "restart", self.file.name)

    def cancel_restart(self) -> None:
        self._try("systemctl", "--user", "stop", self.file.name)

    def disable(self) -> None:
        self._try("systemctl", "--user", "disable", "--now", self.file.name)
        self._try("systemctl", "--user", "reset-failed", self.file.name)

    def advice(self) -> str:
        if "=yes" in self._try("loginctl", "show-user", str(os.getuid()), "-p", "Linger").text:
            return ""
        return f"{super().advice()} To start it at boot, run `loginctl enable-linger`."


class Launchd(ServiceManager):
    refusal_exit = 0  # launchd restarts after every other code

    @property
    def file(self) -> Path:
        return Path.home() / "Library" / "LaunchAgents" / f"{self.name}.plist"

    @property
    def _domain(self) -> str:
        return f"gui/{os.getuid()}"

    def definition(self, argv: Sequence[str]) -> bytes:
        import plistlib

        restart = {"RunAtLoad": True, "KeepAlive": {"SuccessfulExit": False}, "ExitTimeOut": 90}
        return plistlib.dumps({"Label": self.name, "ProgramArguments": list(argv), **restart})

    def enable(self) -> None:
        self.disable()  # it reads a definition only when it is loaded anew
        wait_until(lambda: not self._try("launchctl", "print", f"{self._domain}/{self.name}").ok, 10)

    def start(self) -> None:
        self._try("launchctl", "bootstrap", self._domain, str(self.file))  # it may be loaded already
        self._do("launchctl", "kickstart", f"{self._domain}/{self.name}")

    def cancel_restart(self) -> None:
        self.disable()  # until the next login or `start`

    def disable(self) -> None:
        self._try("launchctl", "bootout", f"{self._domain}/{self.name}")


class TaskScheduler(ServiceManager):
    supervises = False  # it restarts a task that fails to launch, but not one that crashes

    @property
    def file(self) -> Path:
        return self.folder / "service.xml"

    def definition(self, argv: Sequence[str]) -> bytes:
        import subprocess
        from html import escape

        user = escape("\\".join(filter(None, map(os.environ.get, ("USERDOMAIN", "USERNAME")))))
        windowless = re.sub(r"(?i)python\.exe$", "pythonw.exe", argv[0])
        return (
            '<?xml version="1.0" encoding="UTF-16"?>'
            '<Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">'
            f"<Triggers><LogonTrigger><UserId>{user}</UserId></LogonTrigger></Triggers>"
            "<Settings><DisallowStartIfOnBatteries>false</DisallowStartIfOnBatteries>"
            "<StopIfGoingOnBatteries>false</StopIfGoingOnBatteries><ExecutionTimeLimit>PT0S</ExecutionTimeLimit>"
            "<MultipleInstancesPolicy>Queue</MultipleInstancesPolicy><Priority>4</Priority></Settings><Actions><Exec>"
            f"<Command>{escape(windowless if os.path.exists(windowless) else argv[0])}</Command>"
            f"<Arguments>{escape(subprocess.list2cmdline(argv[1:]))}</Arguments></Exec></Actions></Task>"
        ).encode("utf-16")

    def enable(self) -> None:
        self._do("schtasks", "/Create", "/TN", self.name, "/XML", str(self.file), "/F")

    def start(self) -> None:
        self._do("schtasks", "/Run", "/TN", self.name)

    def cancel_restart(self) -> None:
        self._try("schtasks", "/End", "/TN", self.name)

    def disable(self) -> None:
        self._try("schtasks", "/Delete", "/TN", self.name, "/F")


_SERVICE_MANAGERS: Mapping[str, Callable[[Folder], ServiceManager]] = {
    "linux": Systemd,
    "darwin": Launchd,
    "win32": TaskScheduler,
}
SERVICE_MANAGER = _SERVICE_MANAGERS[SYSTEM.name]


# ######## GIT ########
#
# git and the forge, with no knowledge of tasks.
#
# - The *clone* is the user's repository, or the agent's own for `--repo URL`. We add objects and refs to it. Its
#   checkout, index, stash and config are never touched, and no branch of the user's is moved.
# - The *origin* is the clone's remote of that name. Only `Origin` talks to it. A push is never forced.
# - Our own git commands run no hook. The project's hooks are a task's code, and go through `Job`.
# - What went wrong with a command is worked out once, by `classify`.

# ==== Git ====
# uses: Processes

OLDEST_GIT = "2.31"
# Nobody is there to answer a question, on a terminal or in a window. `classify` reads English.
GIT_ENV = {
    "GIT_TERMINAL_PROMPT": "0",
    "GCM_INTERACTIVE": "never",
    "SSH_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "LANGUAGE": "en",
}
_HOOK_EVENTS = (
    *("pre-commit", "prepare-commit-msg", "commit-msg", "post-commit", "post-rewrite", "pre-merge-commit"),
    *("post-merge", "post-checkout", "pre-push", "reference-transaction", "post-index-change", "pre-auto-gc"),
)
# Nothing may run a hook, hide an edit, start a daemon, hold a task up or reach into submodules.
_OWN_SETTINGS = (
    f"core.hooksPath={os.devnull}",
    *(f"hook.{event}.enabled=false" for event in _HOOK_EVENTS),  # hooks that the config defines ignore that path
    "core.fsmonitor=",
    "core.ignoreStat=false",
    "core.trustctime=true",
    "core.checkStat=default",
    "core.sparseCheckout=false",
    "core.longpaths=true",
    "gc.auto=0",
    "maintenance.auto=false",
    "submodule.recurse=false",
    "rerere.enabled=false",
    "log.showSignature=false",
)
# Set when cw is started from a git hook. They would point every git command at the user's checkout.
GIT_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
# For commands that would read a large index, and have no use for it.
NO_INDEX = {"GIT_INDEX_FILE": os.path.join(os.path.dirname(os.path.abspath(__file__)), "no-such-index")}
# A project's `ignore = all` would hide that a submodule has moved.
DIFF_TREE = ("diff-tree", "-r", "-z", "--ignore-submodules=none")
CONTENTION_WAITS_S = (0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0)


class GitTrouble(Enum):
    NONE = auto()
    SILENCE = auto()  # it did not end in time
    CONTENTION = auto()  # with another git in the same clone
    MISSING_REF = auto()
    BEHIND = auto()  # the origin's branch has commits that ours lacks
    REFUSED = auto()  # by a rule or a hook of the origin
    LOGIN = auto()
    NETWORK = auto()
    OTHER = auto()


# How git words each. The first that fits counts.
_TROUBLES = (
    (GitTrouble.OTHER, r"exists; cannot create"),  # it also speaks of a lock, but one that no wait would free
    (
        GitTrouble.CONTENTION,
        r"\.lock'?: File exists|cannot lock ref|unable to update local ref|incorrect old value"
        r"|bad object (?:refs|worktrees)/|failed to read \S*worktrees|shallow file has changed",
    ),
    (GitTrouble.MISSING_REF, r"couldn't find remote ref"),
    (GitTrouble.BEHIND, r"\[rejected\]"),
    (GitTrouble.REFUSED, r"\[remote rejected\]"),
    (GitTrouble.LOGIN, r"(?i)authenticat|permission (?:\S+ \S+ )?denied|could not read (?:user|pass)|host key"),
    (GitTrouble.LOGIN, r"error: 40[13]"),
    (GitTrouble.NETWORK, r"(?i)could not read from remote|unable to access|hung up|early EOF|RPC failed|timed out"),
    (GitTrouble.NETWORK, r"(?i)connection (?:refused|reset|closed)|could not resolve|unable to connect"),
)


def classify(ran: Ran) -> GitTrouble:
    if ran.ok:
        return GitTrouble.NONE
    if ran.ending is Ending.TIMED_OUT:
        return GitTrouble.SILENCE
    return next((trouble for trouble, words in _TROUBLES if re.search(words, ran.err)), GitTrouble.OTHER)


class GitError(CwError):
    pass


def is_branch_name(name: str) -> bool:
    """git's own rules, less the names that it would take for something else."""
    forbidden = rf"[{CONTROL}\t\n ~^:?*\[\\]|\.\.|@\{{|//|(?:^|/)\.|\.lock(?:/|$)|^[-/]|[/.]$|^refs/"
    return 0 < len(encode(name)) <= 200 and name not in ("@", "HEAD") and not re.search(forbidden, name)


def as_options(settings: Iterable[str]) -> list[str]:
    return [word for setting in settings for word in ("-c", setting)]


def nul_split(data: bytes) -> list[str]:
    return os.fsdecode(data).split("\0")[:-1]


def nul_join(items: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{item}\0" for item in items))


class Git:
    """git in one folder."""

    def __init__(
        self, cwd: Path, env: Mapping[str, str] = {}, settings: Sequence[str] = _OWN_SETTINGS, seal: Seal | None = None
    ) -> None:
        self.cwd = cwd
        self.seal = seal
        self.env = {**GIT_ENV, **env}
        self.settings = settings
        self.program = which("git") or "git"

    def at(self, folder: Path) -> Git:
        return Git(folder, self.env, self.settings, self.seal)

    def as_configured(self) -> Git:
        """Without our own settings, for reading what the repository's are."""
        return Git(self.cwd, self.env, (), self.seal)

    def command(self, *args: str, stdin: bytes | Path | None = None, env: Mapping[str, str] = {}) -> Program:
        program = Program([self.program, *as_options(self.settings), *args], self.cwd, {**self.env, **env}, stdin)
        return self.seal(program) if self.seal else program

    def run(
        self,
        *args: str,
        stdin: bytes | Path | None = None,
        env: Mapping[str, str] = {},
        cancel: Cancel | None = None,
        timeout: float = 0,
    ) -> Ran:
        """Run a command that may fail."""
        once = partial(run, self.command(*args, stdin=stdin, env=env), timeout or GIT_TIMEOUT_S, cancel)
        return retrying(
            once, lambda ran: classify(ran) is GitTrouble.CONTENTION, CONTENTION_WAITS_S, cancel or Cancel()
        )

    def _checked(self, args: Sequence[str], ran: Ran) -> bytes:
        if not ran.ok:
            name = next(word for word in args if re.fullmatch(r"[a-z][a-z-]+", word))
            raise GitError(f"git {name} failed: {ran.why}")
        return ran.out

    def output(self, *args: str, stdin: bytes | Path | None = None, env: Mapping[str, str] = {}) -> bytes:
        """Run a command that must not fail. Raises GitError."""
        return self._checked(args, self.run(*args, stdin=stdin, env=env))

    def __call__(self, *args: str, stdin: bytes | Path | None = None, env: Mapping[str, str] = {}) -> str:
        return os.fsdecode(self.output(*args, stdin=stdin, env=env)).strip()

    def entries(self, *args: str, env: Mapping[str, str] = {}) -> list[str]:
        """The output of a command that was given -z."""
        return nul_split(self.output(*args, env=env))

    def stream(self, *args: str, stdin: bytes, out: Sink, env: Mapping[str, str] = {}) -> None:
        """For output that may not fit in memory."""
        self._checked(args, run(self.command(*args, stdin=stdin, env=env), GIT_TIMEOUT_S, out=out))

    def resolve(self, name: str) -> str:
        """The object that a name stands for, or nothing."""
        return self.run("rev-parse", "--quiet", "--verify", "--end-of-options", name).text

    def is_ancestor(self, old: str, new: str) -> bool:
        return old == new or self.run("merge-base", "--is-ancestor", old, new).ok

    def changed_paths(self, old: str, new: str, *options: str) -> list[str]:
        if old == new:
            return []
        return self.entries(*DIFF_TREE, "--name-only", *options, old, new, "--", env=NO_INDEX)

    def lines(self, *args: str) -> list[str]:
        """A ref's name may hold what `splitlines` takes for a line break."""
        return os.fsdecode(self.output(*args)).split("\n")[:-1]

    def refs(self, *patterns: str) -> dict[str, str]:
        """What each ref that fits a pattern points to."""
        lines = self.lines("for-each-ref", "--format=%(refname) %(objectname)", *patterns)
        return dict(line.split(" ") for line in lines)

    def update_refs(self, refs: Mapping[str, str]) -> None:
        """Set these refs at one stroke. One with no value is deleted."""
        lines = [f"update {ref} {value}\n" if value else f"delete {ref}\n" for ref, value in refs.items()]
        if lines:
            self("update-ref", "--no-deref", "--stdin", stdin=os.fsencode("".join(lines)))

    def delete_refs(self, refs: Iterable[str]) -> None:
        self.update_refs(dict.fromkeys(refs, ""))


class GitConfig(NamedTuple):
    """All that git reads for a repository, in its order. A key that was given with no value has None."""

    entries: Sequence[tuple[str, str | None]] = ()

    @staticmethod
    def of(git: Git) -> GitConfig:
        entries = []
        for entry in git.as_configured().entries("config", "--list", "-z"):
            key, has_value, value = entry.partition("\n")
            entries.append((key, value if has_value else None))
        return GitConfig(entries)

    def has(self, key: str) -> bool:
        return any(name == key for name, _ in self.entries)

    def get(self, key: str) -> str:
        return next((value or "" for name, value in reversed(self.entries) if name == key), "")

    def to_text(self) -> str:
        def quoted(text: str) -> str:
            return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

        lines = []
        for key, value in self.entries:
            section, _, rest = key.partition(".")
            subsection, has_subsection, name = rest.rpartition(".")
            lines.append(f"[{section} {quoted(subsection)}]" if has_subsection else f"[{section}]")
            lines.append(f"\t{name}" if value is None else f"\t{name} = {quoted(value)}")
        return "\n".join(lines) + "\n"

    def to_environment(self) -> dict[str, str]:
        """As variables, after those of this kind that the user has set."""
        first = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
        env = {}
        for number, (key, value) in enumerate(self.entries, first):
            env[f"GIT_CONFIG_KEY_{number}"] = key
            env[f"GIT_CONFIG_VALUE_{number}"] = "true" if value is None else value
            env["GIT_CONFIG_COUNT"] = str(number + 1)
        return env


# ==== Clone ====
# uses: Locks; Processes; Git

SIGNING_FIX = "make the signing key work with no question, or turn commit.gpgsign off"


class Clone(NamedTuple):
    path: Path
    common: Path  # its .git
    origin_url: str
    git: Git

    @staticmethod
    def open(path: Path) -> Clone:
        if not which("git"):
            raise CwError("git is not installed, or not on PATH", f"install git {OLDEST_GIT} or later")
        found, urls = together(
            partial(Git(path).run, "rev-parse", "--path-format=absolute", "--git-common-dir", "--show-toplevel"),
            partial(Git(path).run, "config", "--get-all", "remote.origin.url"),
        )
        lines = os.fsdecode(found.out).splitlines()
        if not lines:
            why = found.why if path.is_dir() else "there is no such folder"
            fix = "run cw inside a git clone; for an agent whose clone has moved, run `cw start AGENT --repo PATH`"
            raise CwError(f"cannot use {path}: {why}", fix)
        if lines[0].startswith("--"):  # it has repeated the option that it does not know
            raise CwError(f"this git is older than {OLDEST_GIT}", "install a newer one")
        git = Git(Path(lines[-1]))
        origin_url = os.fsdecode(urls.out).strip().partition("\n")[0]
        SECRETS.learn([("the origin's address", origin_url)])
        return Clone(git.cwd, Path(lines[0]), origin_url, git)

    def need_origin(self) -> None:
        if not self.origin_url:
            raise CwError(f"{self.path} has no remote named origin", "run `git remote add origin URL` there")

    def lock(self, purpose: str) -> FileLock:
        """A lock among all agents of this clone."""
        return FileLock(self.common / f"cortex-{purpose}.lock")

    def lfs_store(self, config: GitConfig) -> Path:
        return self.common / (config.get("lfs.storage") or "lfs") / "objects"

    def signs(self, config: GitConfig) -> bool:
        """git is asked, as only git knows all its ways to write true and false."""
        return config.has("commit.gpgsign") and self.git("config", "--type=bool", "commit.gpgsign") == "true"

    def make_commit(self, tree: str, parents: Sequence[str], message: bytes, env: Mapping[str, str], sign: bool) -> str:
        """Make a commit straight from a tree: no hook runs and no file is read."""
        options = [word for parent in parents for word in ("-p", parent)]
        if sign:
            options.append("-S")
        try:
            return self.git("commit-tree", *options, f"{tree}^{{tree}}", stdin=message, env=env)
        except GitError as error:
            if not sign:
                raise
            self.make_commit(tree, parents, message, env, sign=False)  # if this fails too, the key is not at fault
            raise LastingFault(f"git cannot sign a commit: {one_line(error.message, 300)}", SIGNING_FIX) from None


def fallback_identity(config: GitConfig) -> dict[str, str]:
    """The variables that make us the author, as far as git knows of no other."""
    ours = {"name": "Cortex Worker", "email": "cortex-worker@localhost"}
    known = {"name": bool(config.get("user.name")), "email": config.has("user.email") or "EMAIL" in os.environ}
    env = {}
    for role in ("author", "committer"):
        for part, value in ours.items():
            variable = f"GIT_{role}_{part}".upper()
            if not (known[part] or config.has(f"{role}.{part}") or variable in os.environ):
                env[variable] = value
    return env


# ==== Origin ====
# uses: Processes; Git; Clone

FETCH_WAITS_S = (0.5, 2.0)


class NoSuchBase(CwError):
    pass


class PushRefused(CwError):
    """The origin, or a hook, will not have this commit. It would refuse every commit that is built on it too."""


def origin_fix(ran: Ran, command: str = "fetch") -> str:
    if classify(ran) in (GitTrouble.LOGIN, GitTrouble.SILENCE):
        return f"make `git {command}` work with no question: `gh auth login`, or an ssh key and a known host"
    return "check the network and `git remote -v`"


def push_error(branch: str, ran: Ran) -> CwError:
    """A refusal of this commit is the task's fault. A refusal of this machine, or no answer, is not."""
    if classify(ran) in (GitTrouble.LOGIN, GitTrouble.NETWORK, GitTrouble.SILENCE):
        return MachineFault(f"cannot push {branch}: {ran.why}", origin_fix(ran, "push"))
    return PushRefused(with_cause("cannot push", ran.why), f"see which hook or rule of the origin refused {branch}")


class Origin:
    """Every trip to the clone's origin."""

    def __init__(self, clone: Clone) -> None:
        self.clone = clone

    def _run(self, *args: str, cancel: Cancel | None, timeout: float = 0, stdin: bytes | None = None) -> Ran:
        return self.clone.git.run(*args, stdin=stdin, env=NO_INDEX, cancel=cancel, timeout=timeout)

    def ask_for_head(self, cancel: Cancel | None = None) -> Ran:
        return self._run("ls-remote", "--symref", "origin", "HEAD", cancel=cancel, timeout=2 * NETWORK_TIMEOUT_S)

    def default_branch(self, cancel: Cancel | None = None) -> str:
        """The origin is asked first: the clone's origin/HEAD says only what the default was when it was made."""
        git = self.clone.git
        if self.clone.origin_url:
            if named := re.match(r"ref: refs/heads/(\S+)", self.ask_for_head(cancel).text):
                return named[1]
            if known := git.run("symbolic-ref", "--quiet", "refs/remotes/origin/HEAD").text:
                return known.removeprefix("refs/remotes/origin/")
        return git.run("symbolic-ref", "--quiet", "--short", "HEAD").text or "main"

    def _fetch(self, *args: str, cancel: Cancel, stdin: bytes | None = None) -> Ran:
        options = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules")
        only_ours = "--refmap="  # the clone's own refspecs might move a local branch
        once = partial(self._run, "fetch", *options, only_ours, *args, cancel=cancel, stdin=stdin)
        ran = retrying(once, lambda ran: classify(ran) in (GitTrouble.NETWORK, GitTrouble.OTHER), FETCH_WAITS_S, cancel)
        if classify(ran) not in (GitTrouble.NONE, GitTrouble.MISSING_REF):
            raise MachineFault(f"cannot fetch from origin: {one_line(ran.why, 400)}", origin_fix(ran))
        return ran

    def fetch(self, base: str, *patterns: str, cancel: Cancel, deepen: bool = False) -> None:
        """Fetch the base, which must exist, and the branches that fit the patterns."""
        refspecs = [f"+refs/heads/{name}:refs/remotes/origin/{name}" for name in (base, *patterns)]
        options = ["--prune", "--unshallow"] if deepen else ["--prune"]
        if not self._fetch(*options, "origin", *refspecs, cancel=cancel).ok:
            raise NoSuchBase(f"the base branch {base} does not exist on origin", "name one that does")

    def fetch_blobs(self, commits: Sequence[str], cancel: Cancel) -> None:
        """Have a partial clone get these commits' files, in one trip."""
        listing = self.clone.git("rev-list", "--objects", "--no-walk", "--missing=print", *commits)
        if missing := re.findall(r"(?m)^\?(\w+)", listing):
            self._fetch("--filter=blob:none", "--stdin", "origin", cancel=cancel, stdin=encode("\n".join(missing)))

    def fetch_large_files(self, commit: str, config: GitConfig, cancel: Cancel) -> None:
        """For a checkout that has no credentials. If this fails, so will that, and with the better message."""
        if config.has("filter.lfs.smudge"):
            self._run("lfs", "fetch", "origin", commit, cancel=cancel)

    def _upload_large_files(self, commit: str, config: GitConfig, cancel: Cancel) -> None:
        """This is what git-lfs's pre-push hook would do. Without it, pointers would go with no content."""
        if not any(self.clone.lfs_store(config).glob("??")):
            return
        ran = self._run("-c", "lfs.allowincompletepush=false", "lfs", "push", "origin", commit, cancel=cancel)
        if ran.ok or not self.clone.git.run("grep", "-q", "filter=lfs", commit, "--", "*.gitattributes").ok:
            return  # the store may be left from a time when the project used LFS
        said = f"{redact(ran.text)}\n{ran.err}"
        problem = with_cause("cannot upload the LFS files", said)
        if re.search(r"(?i)too large|size must be|\(missing\)|missing or corrupt", said):
            raise PushRefused(problem, "take that file out of the change")
        raise MachineFault(problem, "make `git lfs push` work on this machine")

    def push(self, commit: str, branch: str, config: GitConfig, cancel: Cancel) -> Ran:
        self._upload_large_files(commit, config, cancel)
        options = ("--no-follow-tags", "--recurse-submodules=no")
        return self._run("push", *options, "origin", f"{commit}:refs/heads/{branch}", cancel=cancel)

    def check_push(self, commit: str, cancel: Cancel | None = None, timeout: float = 0) -> None:
        """Raises MachineFault if this machine may not push. Nothing is sent."""
        trial = f"{commit}:refs/heads/cx-trial-{random_hex(3)}"
        ran = self._run("push", "--dry-run", "origin", trial, cancel=cancel, timeout=timeout)
        if not ran.ok:
            fix = "give this machine's git account write access"
            raise MachineFault(f"cannot push to origin: {one_line(ran.why, 300)}", fix)


# ==== Remote addresses ====

GITEA_HOSTS = "gitea|forgejo|codeberg"


class Remote(NamedTuple):
    host: str
    path: str
    site: str  # where its web pages are


def strip_credentials(url: str) -> str:
    url = re.sub(r"(?i)^(https?://)[^/]*@", r"\1", url)
    return re.sub(r"^(\w[\w+.-]*://[^/:@]*):[^/]*@", r"\1@", url)


def is_url(repo: str) -> bool:
    """Whether `--repo` names something to clone, and not a clone."""
    return bool(re.match(r"[a-z+]+://|[\w.-]+@[\w.-]+:", repo)) and not os.path.exists(repo)


def parse_remote(url: str) -> Remote | None:
    """None for a folder on this machine, and for whatever else names no host."""
    as_url = r"(?i)(https?|ssh|git|git\+ssh)://(?:[^/]*@)?([\w.-]+)(:\d+)?/(.+)"
    as_scp = r"()(?:[^/:@]*@)?([\w.-]{2,}):(?!//)()(.+)"
    match = re.fullmatch(as_url, url) or re.fullmatch(as_scp, url)
    if not match:
        return None
    scheme = match[1].lower()
    host = match[2].lower()
    path = match[4].strip("/").removesuffix(".git")
    if not re.fullmatch(r"[\w.~/%+-]+", path):
        return None
    if re.fullmatch(r"(?:ssh\.|www\.)?github\.com(?:-[\w-]+)?", host):  # also an ssh alias for a second key
        host = "github.com"
    site = f"{scheme}://{host}{match[3] or ''}" if "http" in scheme else f"https://{host}"
    return Remote(host, path, site)


def repository_name(url: str) -> str:
    """The same for each spelling of one repository's address."""
    remote = parse_remote(url)
    return f"{remote.host}/{remote.path}".lower() if remote else url.rstrip("/").removesuffix(".git")


def compare_url(origin: str, base: str, branch: str) -> str:
    """The page on which a person can open the pull request, if we know this kind of host."""
    from urllib.parse import quote, urlencode

    remote = parse_remote(origin)
    if not remote:
        return ""
    for_gitlab = urlencode({"merge_request[source_branch]": branch, "merge_request[target_branch]": base})
    pages = {
        "github": f"compare/{quote(base)}...{quote(branch)}?expand=1",
        "gitlab": f"-/merge_requests/new?{for_gitlab}",
        "bitbucket": f"pull-requests/new?source={quote(branch)}&dest={quote(base)}",
        GITEA_HOSTS: f"compare/{quote(base)}...{quote(branch)}",
    }
    for hosts, page in pages.items():
        if re.search(hosts, remote.host):
            return f"{remote.site}/{remote.path}/{page}"
    return ""


# ==== Pull requests ====
# uses: Processes; Clone; Remote addresses

OLDEST_GH = "2.23"
GH_WAITS_S = (2.0, 15.0)
GH_PASSING_TROUBLE = r"HTTP 5\d\d|submitted too quickly|secondary rate limit|error connecting|connection reset|timeout"
PULL_MARK = "Cortex task:"  # by which we know ours, and the Node worker's
PULL_BODY_LIMIT = 60_000  # GitHub refuses more than 65,536 characters


def defuse(text: str) -> str:
    """Keep text that GitHub will render from pinging people or closing issues."""
    reference = r"(?=(?:[\w.-]+/[\w.-]+)?#\d|GH-\d|https?://\S+/issues/\d)"
    text = re.sub(rf"(?i)\b((?:close[sd]?|fix(?:e[sd])?|resolve[sd]?):?\s*){reference}", r"\1issue ", text)
    return re.sub(r"(?<![A-Za-z0-9])@(?=\w)|&(?=#|commat;)|<(?=!--)", "\\g<0>\u200b", text)


def gh_program() -> str:
    return os.environ.get("CORTEX_GH_BIN", "").strip() or "gh"


class PullRequest(NamedTuple):
    base: str
    branch: str
    title: str
    body: str
    draft: bool


def _gh_repository(remote: Remote | None) -> str:
    """Left to choose, gh prefers a remote named upstream."""
    if not remote:
        return ""
    host = remote.host
    if host != "github.com":
        ssh_config = run(Program(["ssh", "-G", "--", host]), PROBE_TIMEOUT_S).text
        behind_alias = re.search(r"(?m)^hostname (?:ssh\.)?(\S*[a-z]\S*)", ssh_config)
        host = behind_alias[1] if behind_alias else host
    return f"{host}/{remote.path}" if "." in host else ""


class GitHub:
    """The clone's repository on GitHub, through gh."""

    def __init__(self, clone: Clone, cancel: Cancel) -> None:
        self.clone = clone
        self.cancel = cancel
        self.remote = parse_remote(clone.origin_url)

    def _gh(self, *args: str, stdin: bytes | None = None) -> Ran:
        quiet = {"GH_PROMPT_DISABLED": "1", "GH_NO_UPDATE_NOTIFIER": "1", "NO_COLOR": "1"}
        env = {**self.clone.git.env, **quiet, "GH_REPO": _gh_repository(self.remote)}
        once = partial(run, Program([gh_program(), *args], self.clone.path, env, stdin), 120, self.cancel)
        return retrying(
            once, lambda ran: not ran.ok and re.search(GH_PASSING_TROUBLE, ran.err), GH_WAITS_S, self.cancel
        )

    def open_pull_request(self, pull: PullRequest) -> tuple[str, str]:
        """Open the pull request, or update the open one. Returns its address, and any trouble on the way."""
        if self.remote and re.search(f"gitlab|bitbucket|{GITEA_HOSTS}", self.remote.host):
            return "", f"{self.remote.host} is not GitHub"
        if not which(gh_program()):
            return "", "gh is not installed"
        trouble = ""
        ran = self._create(pull)
        if not ran.ok and "draft pull requests are not supported" in ran.err.lower():
            trouble = "this repository allows no drafts"
            ran = self._create(pull._replace(draft=False))
        if ran.ok:
            urls = re.findall(r"(?m)^https?://\S+", ran.text)
            return (urls[-1], trouble) if urls else ("", "gh printed no address")
        if "already exists" in ran.err and (existing := self.find_pull_request(pull.base, pull.branch)):
            return as_text(existing.get("url")), self._update(existing, pull)
        return "", f"gh failed: {one_line(ran.why, 300)}"

    def find_pull_request(self, base: str, branch: str) -> Json:
        ran = self._gh("pr", "list", f"--head={branch}", f"--base={base}", "--json=url,body,isDraft,isCrossRepository")
        with suppress(ValueError):
            return next(
                (pull for pull in map(as_dict, as_list(json.loads(ran.out))) if not pull.get("isCrossRepository")), {}
            )
        return {}

    def _create(self, pull: PullRequest) -> Ran:
        options = [f"--base={pull.base}", f"--head={pull.branch}", f"--title={pull.title}", "--body-file=-"]
        if pull.draft:
            options.append("--draft")
        return self._gh("pr", "create", *options, stdin=encode(pull.body))

    def _update(self, existing: Json, pull: PullRequest) -> str:
        url = re.fullmatch(r"https?://([^/]+)/(\S+)/pull/(\d+)", as_text(existing.get("url")))
        if not url or PULL_MARK not in as_text(existing.get("body")):
            return "it is someone else's, so its text and state were left as they are"
        # `gh pr edit` fails on older versions, which ask for a field that GitHub has retired.
        patch = ["api", "-X", "PATCH", f"--hostname={url[1]}", f"repos/{url[2]}/pulls/{url[3]}"]
        steps = [self._gh(*patch, f"--raw-field=title={pull.title}", "--field=body=@-", stdin=encode(pull.body))]
        if existing.get("isDraft") != pull.draft:
            steps.append(self._gh("pr", "ready", url[0], *(["--undo"] if pull.draft else [])))
        return "; ".join(f"gh failed: {one_line(step.why, 300)}" for step in steps if not step.ok)


# ######## PROJECT ########
#
# What a project's files say about how to work on it. This part only reads.
#
# - The *profile* is what the project's owners have written down. A task uses that of its base, so that an engine
#   cannot turn off its own tests.
# - Where the profile is silent, the project's *kinds* decide. All that we know of a kind is one row of `KINDS`.
# - Where no lockfile and no command says how to set up or to test, we *guess*. A guess may be wrong, so it never fails
#   a task for what the base also does.
# - A *need* is a tool, perhaps with a range of versions, without which a task cannot be done here.

# ==== Profile ====

PROFILE_PATH = ".cortex/project-profile.json"


class Profile(NamedTuple):
    """The `worker` object of the profile. Its keys are these names in camel case."""

    setup_command: str | None = None  # None leaves the choice to the lockfile; "" means no setup
    test_command: str | None = None
    requires: Sequence[str] | None = None
    copy: Sequence[str] = ()
    parallel_tests: bool = False
    repair_rounds: int = 1
    setup_ahead: bool = True
    setup_inputs: Sequence[str] = ()
    verify: str | None = None  # no key: the hub's `verify.full`, as one line
    warnings: Sequence[str] = ()  # no key: what we have to say about the file


class Rule(NamedTuple):
    """What a value that a person wrote must be."""

    wanted: str
    allows: Callable[[Any], bool]


def _is_list_of(pattern: str, value: object) -> bool:
    if not isinstance(value, list):
        return False
    return all(isinstance(item, str) and re.fullmatch(pattern, item.strip()) for item in value)


# Not absolute, not the root itself, and with no part that is .. or .git
_INNER_PATH = r"(?i)(?![/\\~]|[a-z]:)(?!(?:.*[/\\])?(?:\.\.|\.git)(?:[/\\]|$))(?!\.?/?$)[^\0\n]+"
_COMMAND = Rule("a command in quotes", lambda value: isinstance(value, str))
_SWITCH = Rule("true or false, without quotes", lambda value: isinstance(value, bool))
_PATHS = Rule("a list of paths inside the repository", partial(_is_list_of, _INNER_PATH))
ROUNDS = Rule("a whole number from 0 to 10", lambda value: type(value) is int and 0 <= value <= 10)
PROFILE_KEYS = {
    "setupCommand": _COMMAND,
    "testCommand": _COMMAND,
    "requires": Rule('a list of command names, like ["docker"]', partial(_is_list_of, r"[A-Za-z0-9][\w.+-]*")),
    "copy": _PATHS,
    "parallelTests": _SWITCH,
    "repairRounds": ROUNDS,
    "setupAhead": _SWITCH,
    "setupInputs": _PATHS,
}
_SHORT_FORMS = {"test": "testCommand", "setup": "setupCommand"}
_COMMENT_KEYS = ("/", "#", "_", "$")  # how people begin a key that is only a remark


def without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    seen: Json = {}
    for key, value in pairs:
        if seen.setdefault(key, value) != value and key in (*PROFILE_KEYS, "worker"):
            raise ValueError(f'"{key}" is given twice, with different values')
    return seen


def _complaint(data: bytes, key: str, problem: str) -> ValueError:
    line = data.count(b"\n", 0, max(0, data.find(encode(json.dumps(key))))) + 1
    return ValueError(f'line {line}: "{key:.100}" {problem}')


def _verify_line(document: Json, data: bytes) -> str | None:
    """The hub's installer writes `npm lint` for `npm run lint`."""
    listed = as_dict(document.get("verify")).get("full") or []
    listed = [listed] if isinstance(listed, str) else listed
    if not _is_list_of(r"(?s).*", listed):
        raise _complaint(data, "full", 'must be a list of commands, like ["npm test"]')
    own_commands = "test|t|run|run-script|exec|ci|install|i|audit|ls|pack|start"
    lines = [re.sub(rf"^npm (?!(?:{own_commands})(?: |$)|-)", "npm run ", line.strip()) for line in listed]
    lines = [re.sub(r"""(?:^|\s+)#[^"']*$""", "", line) for line in lines]  # a comment would swallow the later ones
    return " && ".join(f"({line})" if re.search("[;|&]", line) else line for line in lines if line) or None


def _worker_section(document: Json, data: bytes) -> Json:
    if "worker" not in document:
        for key in document:
            if key in _SHORT_FORMS.values():
                raise _complaint(data, key, 'belongs inside "worker": {…}')
            if nearest(key, ["worker"], 0.85):
                raise _complaint(data, key, 'is not a profile key; did you mean "worker"?')
    section = document.get("worker")
    if section is not None and not isinstance(section, dict):
        raise _complaint(data, "worker", 'must be an object, like {"testCommand": "make test"}')
    return as_dict(section)


def _parse_profile(data: bytes) -> Profile:
    """A near miss of a key is an error: ignoring `testComand` would let every task through untested."""
    document = parse_json(data, without_repeats)
    section = _worker_section(document, data)
    warnings = []
    for key, value in section.items():
        if key in PROFILE_KEYS:
            if value is not None and not PROFILE_KEYS[key].allows(value):
                raise _complaint(data, key, f"must be {PROFILE_KEYS[key].wanted}")
        elif meant := nearest(key, PROFILE_KEYS) or _SHORT_FORMS.get(key):
            raise _complaint(data, key, f'is not a profile key; did you mean "{meant}"?')
        elif not key.startswith(_COMMENT_KEYS):
            problem = f'is ignored; the nearest known key is "{nearest(key, PROFILE_KEYS, 0)}"'
            warnings.append(f"{PROFILE_PATH}: {_complaint(data, key, problem)}")
    verify = _verify_line(document, data) if section.get("testCommand") is None else None
    return read_record(Profile, {**map_text(section, str.strip), "verify": verify, "warnings": warnings})


def load_profile(root: Path, committed: bytes | None = None) -> Profile:
    """The profile in a folder, or else from its text in a commit."""
    try:
        if committed and len(committed) > PROFILE_LIMIT:
            raise ValueError(f"it is larger than the limit of {size_text(PROFILE_LIMIT)}")
        data = read_bytes(root / PROFILE_PATH, PROFILE_LIMIT) if committed is None else committed
        return Profile() if data is None else _parse_profile(data)
    except ValueError as error:
        raise BrokenProject(f"{PROFILE_PATH}: {error}", "correct that file, then commit and push it") from None


def choose_command(of_task: str | None, variable: str, of_profile: str | None) -> str | None:
    """The task's own, else the machine's, else the project's."""
    if of_task is not None:
        return of_task
    return os.environ.get(variable, "").strip() or of_profile


def test_command_for(profile: Profile, of_task: str | None = None) -> str | None:
    """None if nobody has said; empty if somebody has said that there is none."""
    of_profile = profile.verify if profile.test_command is None else profile.test_command
    return choose_command(of_task, "CORTEX_TEST_CMD", of_profile)


# ==== Kinds of project ====


class Tool(NamedTuple):
    """A program that a project may need: how to get it, and where it keeps what it downloads."""

    name: str
    site: str = ""  # without one, it is installed with npm
    winget: str = ""
    brew: str = ""
    version_argument: str = "--version"
    caches: Sequence[str] = ()  # see `package_caches` for how they are written


class ProjectKind(NamedTuple):
    """How to recognise a kind of project, what it needs, and how its dependencies are installed."""

    family: str  # of each family only the first row that fits is used
    marker: str  # the file that shows it
    tool: Tool | None = None
    setup: str = ""
    also: tuple[str, str] | None = None  # a file that must be there too, and a pattern that it must hold
    version: tuple[str, str] | None = None  # a file, and a pattern whose group is the tool's lowest version
    plain_install: str = ""  # the installs that start no service, and so can run before a task is known
    inputs: Sequence[str] = ()  # the files, anywhere in the tree, on which the install depends
    installs: Sequence[str] = ()  # the folders and files that it fills
    repeats: bool = False  # run again over its own result, it does what a first run on the new sources would
    checked_cache: str = ""  # a folder that the tool checks against the sources
    build_files: Sequence[str] = ()  # the tool builds the project again only if one of these is newer
    test_guess: str = ""


NPM = Tool("npm", "https://nodejs.org (it comes with Node)", caches=["$npm_config_cache|~/.npm"])
_PNPM_CACHES = (  # not its home, which is on PATH
    "$XDG_STATE_HOME/pnpm|~/.local/state/pnpm",
    "$PNPM_HOME/.tools|$XDG_DATA_HOME/pnpm/.tools|~/.local/share/pnpm/.tools",
)
PNPM = Tool("pnpm", caches=_PNPM_CACHES)
YARN = Tool("yarn", caches=["$YARN_GLOBAL_FOLDER|$XDG_DATA_HOME/yarn/berry|~/.yarn/berry", "$YARN_CACHE_FOLDER"])
BUN = Tool("bun", caches=["$BUN_INSTALL_CACHE_DIR|$BUN_INSTALL/install/cache|~/.bun/install/cache"])
_UV_CACHES = ("$UV_CACHE_DIR", "$UV_PYTHON_INSTALL_DIR|$XDG_DATA_HOME/uv/python|~/.local/share/uv/python")
UV = Tool("uv", "https://docs.astral.sh/uv", "astral-sh.uv", "uv", caches=_UV_CACHES)
POETRY = Tool("poetry", "https://python-poetry.org", brew="poetry", caches=["$POETRY_CACHE_DIR"])
_GO_CACHES = ("$GOCACHE", "$GOMODCACHE", "$GOPATH/pkg|~/go/pkg", "~/.config/go/telemetry")
GO = Tool("go", "https://go.dev/dl", "GoLang.Go", "go", "version", _GO_CACHES)
LOCK_FILES = (".package-cache", ".package-cache-mutate", ".global-cache")
_CARGO_CACHES = [f"$CARGO_HOME/{name}|~/.cargo/{name}" for name in ("registry", "git", *LOCK_FILES)]
CARGO = Tool("cargo", "https://rustup.rs", "Rustlang.Rustup", "rust", caches=_CARGO_CACHES)
_JAVA_CACHES = ("~/.m2/repository", "~/.m2/wrapper", "$GRADLE_USER_HOME|~/.gradle")
JAVA = Tool("java", "https://adoptium.net", "EclipseAdoptium.Temurin.21.JDK", "openjdk", "-version", _JAVA_CACHES)
GIT_LFS = Tool("git-lfs", "https://git-lfs.com", "GitHub.GitLFS", "git-lfs")

_NODE = ProjectKind(
    "node",
    "package.json",
    also=("package.json", ""),
    inputs=(
        *("package.json", "*lock.json", "*lock.yaml", "*.lockb", "npm-shrinkwrap.json", "pnpm-workspace.yaml"),
        *(".pnpmfile.?js", "*.tgz", "*.gyp", "*.prisma", "patches/*", ".yarn/*", "lefthook.y*ml"),
    ),
    installs=("node_modules", ".yarn", ".pnp.cjs", ".pnp.loader.mjs", ".husky"),
)
_FROZEN = r"(?:pnpm|yarn|bun) install(?=.* --(?:frozen-lockfile|immutable))"
_PYTHON = ProjectKind(
    "python",
    "pyproject.toml",
    inputs=("setup.py", "setup.cfg", "*.whl", "*requirements*.txt", "requirements/*"),
    installs=(".venv",),
    repeats=True,
    build_files=("pyproject.toml", "setup.py", "setup.cfg"),
)
_RUST = ProjectKind(
    "rust",
    "Cargo.toml",
    CARGO,
    version=("Cargo.toml", r"""(?m)^\s*rust-version\s*=\s*["']([\d.]+)"""),
    inputs=("rust-toolchain",),
    checked_cache="target",
    test_guess="cargo test",
)
KINDS = (
    ProjectKind(
        "submodules",
        ".gitmodules",
        setup="git submodule update --init --recursive",
        plain_install="git submodule update",
        repeats=True,
    ),
    ProjectKind(
        "lfs",
        ".gitattributes",
        GIT_LFS,
        "git lfs pull",
        also=(".gitattributes", r"(?m)^[^#\n]*filter=lfs"),
        plain_install="git lfs pull",
        repeats=True,
    ),
    _NODE._replace(marker="pnpm-lock.yaml", tool=PNPM, setup="pnpm install --frozen-lockfile", plain_install=_FROZEN),
    _NODE._replace(marker="yarn.lock", tool=YARN, setup="yarn install --immutable", also=("yarn.lock", "__metadata:")),
    _NODE._replace(marker="yarn.lock", tool=YARN, setup="yarn install --frozen-lockfile", plain_install=_FROZEN),
    _NODE._replace(marker="bun.lock", tool=BUN, setup="bun install --frozen-lockfile", plain_install=_FROZEN),
    _NODE._replace(marker="bun.lockb", tool=BUN, setup="bun install --frozen-lockfile", plain_install=_FROZEN),
    _NODE._replace(marker="package-lock.json", tool=NPM, setup="npm ci", plain_install="npm ci"),
    _NODE._replace(marker="npm-shrinkwrap.json", tool=NPM, setup="npm ci", plain_install="npm ci"),
    _NODE,
    _PYTHON._replace(
        marker="uv.lock", tool=UV, setup="uv sync --locked", plain_install=r"uv sync(?=.* --(?:locked|frozen))"
    ),
    _PYTHON._replace(
        marker="poetry.lock", tool=POETRY, setup="poetry install --no-interaction", plain_install="poetry install"
    ),
    ProjectKind(
        "go",
        "go.mod",
        GO,
        "go mod download",
        version=("go.mod", r"(?m)^\s*go\s+([\d.]+)"),
        plain_install="go mod download",
        inputs=("go.mod", "go.sum", "go.work"),
        test_guess="go test ./...",
    ),
    _RUST._replace(marker="Cargo.lock", setup="cargo fetch --locked", plain_install="cargo fetch"),
    _RUST,
    *(ProjectKind("java", marker, JAVA) for marker in ("pom.xml", "build.gradle", "build.gradle.kts")),
)
# What any install may depend on: lockfiles, tools' settings and pinned versions.
COMMON_INPUTS = (
    *("*.lock", "*.toml", "*.patch", ".*rc", ".*rc.yml", ".*rc.yaml", ".*-version", ".*-versions"),
    *(".gitignore", ".gitmodules", "project-profile.json"),
)
_OTHER_TOOLS = (
    Tool("git", "https://git-scm.com/downloads", "Git.Git", "git", caches=["$XDG_CACHE_HOME|~/.cache"]),
    Tool("gh", "https://cli.github.com", "GitHub.cli", "gh"),
    Tool("node", "https://nodejs.org", "OpenJS.NodeJS.LTS", "node"),
    Tool("python3", "https://www.python.org/downloads", "Python.Python.3.12", "python", caches=["$PIP_CACHE_DIR"]),
    Tool("docker", "https://docs.docker.com/get-docker", "Docker.DockerDesktop", "--cask docker"),
    Tool("pre-commit", "https://pre-commit.com", brew="pre-commit", caches=["$PRE_COMMIT_HOME"]),
    Tool("xcrun", "https://developer.apple.com/xcode", caches=["~/Library/Caches"]),
)
TOOLS = {tool.name: tool for tool in (*_OTHER_TOOLS, *(kind.tool for kind in KINDS if kind.tool))}
INSTALL_FOLDERS = frozenset(["vendor", "venv", "Pods", *(name for kind in KINDS for name in kind.installs)])
BUILD_FILES = frozenset(name for kind in KINDS for name in kind.build_files)


def _named_package_manager(root: Path) -> Tool | None:
    """What package.json says that the project is installed with, if it does."""
    package: Json = {}
    with suppress(ValueError):
        package = as_dict(read_json(root / "package.json", PROFILE_LIMIT))
    for_development = as_dict(as_dict(package.get("devEngines")).get("packageManager"))
    named = as_text(package.get("packageManager")) or as_text(for_development.get("name"))
    return next((tool for tool in (NPM, PNPM, YARN, BUN) if tool.name == named.strip().partition("@")[0]), None)


def _fits(kind: ProjectKind, root: Path) -> bool:
    if not os.path.isfile(os.path.join(root, kind.marker)):
        return False
    if not kind.also:
        return True
    file, pattern = kind.also
    return (root / file).is_file() and bool(re.search(pattern, peek(root / file)))


def kinds_of(root: Path) -> list[ProjectKind]:
    manager = _named_package_manager(root)
    found: dict[str, ProjectKind] = {}
    for kind in KINDS:
        is_stray = kind.family == "node" and manager and kind.tool not in (None, manager)
        if kind.family not in found and not is_stray and _fits(kind, root):
            found[kind.family] = kind
    return list(found.values())


# ==== Package caches ====
# uses: Processes; Kinds of project


def first_place(choices: str) -> Path | None:
    """Of places parted by |, the first that is given: one that starts with a variable is only if that is set."""
    for choice in choices.split("|"):
        place = os.path.expanduser(os.path.expandvars(choice))
        if os.path.isabs(place):
            return Path(place)
    return None


def pnpm_store() -> Path:
    """Where pnpm would keep its packages, were it not confined."""
    for file in ("~/.npmrc", "~/.config/pnpm/rc", "~/.config/pnpm/config.yaml"):
        if chosen := re.search(
            r"""(?m)^store-?[dD]ir\s*[=:]\s*["']?([^"'\n]*[^"'\s])""", peek(Path(file).expanduser())
        ):
            break
    for_macos = "~/Library/pnpm/store" if (Path.home() / "Library/pnpm").is_dir() else ""
    choices = ["$pnpm_config_store_dir", "$npm_config_store_dir", chosen[1] if chosen else "", "$PNPM_HOME/store"]
    found = first_place("|".join([*choices, "$XDG_DATA_HOME/pnpm/store", for_macos]))
    return found or Path.home() / ".local/share/pnpm/store"


def package_caches() -> list[Path]:
    """Those that exist. An installed tool's are made if they are missing, as it could not do that once confined."""
    caches: list[Path] = []
    for tool in TOOLS.values():
        places = list(filter(None, map(first_place, tool.caches)))
        if tool is PNPM:
            places.append(pnpm_store())
        missing = [place for place in places if not place.exists()]
        for place in missing if missing and which(tool.name) else ():
            with suppress(OSError):
                place.parent.mkdir(parents=True, exist_ok=True)
                (place.touch if place.name in LOCK_FILES else place.mkdir)()
        caches += filter(Path.exists, places)
    return caches


# ==== Installs ====
# uses: Profile; Kinds of project

_INSTALL_SCRIPTS = ("preinstall", "install", "postinstall", "prepublish", "preprepare", "prepare", "postprepare")
# Such a script installs git hooks or checks the tool, and builds nothing.
_HARMLESS_SCRIPT = (
    r"(?:npx (?:-y )?)?(?:husky|lefthook|simple-git-hooks|only-allow|patch-package)[\w ./-]*(?:\|\| true)?"
)


class Recipe(NamedTuple):
    """A setup command, and what we know of when its result is still good."""

    command: str = ""
    is_plain: bool = False  # it is made of installs that we know
    inputs: Sequence[str] = ()  # the paths on which it depends, beside those of every plain install
    repeat: str = ""  # the part that must run again, over the same install, when any other file has changed

    @property
    def is_lasting(self) -> bool:
        """It starts no service. So it can run before a task is known, and serve more than one."""
        return self.is_plain or bool(self.inputs)

    def depends_on(self, paths: Sequence[str]) -> bool:
        from fnmatch import fnmatchcase

        if not self.is_lasting:
            return bool(paths)
        listed = [pattern.removeprefix("./").rstrip("/") for pattern in self.inputs]
        patterns = [*listed, *(f"{name}/*" for name in listed), *(name.replace("**/", "") for name in listed)]
        for path in paths:
            if path == PROFILE_PATH or re.search(r"\.git(?:attributes|ignore|modules)$", path):
                return True
            if (self.is_plain and is_install_input(path)) or any(fnmatchcase(path, pattern) for pattern in patterns):
                return True
        return False


class SetupGuess(NamedTuple):
    """An install for a family of project that has no lockfile. It may fail, and the task then goes on without."""

    family: str
    command: str
    repeat: str = ""


def _kind_installed_by(command: str) -> ProjectKind | None:
    known = (kind for kind in KINDS if kind.plain_install)
    return next((kind for kind in known if re.fullmatch(rf"(?:{kind.plain_install})(?: +--?[\w=,-]+)*", command)), None)


def _local_dependencies(root: Path) -> list[str]:
    """Folders whose content an install copies or builds."""
    pattern = r"""(?:file:|portal:|directory = "|path = ")(?:\./)?([\w.@][^"'\s,:#)]*)"""
    text = "".join(peek(root / kind.marker, CONFIG_LIMIT) for kind in kinds_of(root))
    return sorted(set(re.findall(pattern, text)))


def recipe_for(root: Path, profile: Profile, of_task: str | None = None, guess: SetupGuess | None = None) -> Recipe:
    command = choose_command(of_task, "CORTEX_SETUP_CMD", profile.setup_command)
    if command is None:
        kinds = [kind for kind in kinds_of(root) if kind.setup]
        command = " && ".join(kind.setup for kind in kinds)
        if guess and guess.family not in (kind.family for kind in kinds):
            known = recipe_for(root, profile)
            repeat = joined(" && ", known.repeat, guess.repeat)
            return known._replace(command=joined(" && ", command, guess.command), repeat=repeat)
    parts = {part: _kind_installed_by(part) for part in command.split(" && ") if part}
    if not all(parts.values()):
        return Recipe(command, inputs=profile.setup_inputs if of_task is None else ())
    repeat = " && ".join(part for part, kind in parts.items() if kind and kind.repeats)
    return Recipe(command, True, [*profile.setup_inputs, *_local_dependencies(root)], repeat)


def has_build_scripts(manifest: Path) -> bool:
    """Whether an install of this package.json runs something that may build from the project's sources."""
    with suppress(ValueError):
        scripts = as_dict(as_dict(read_json(manifest, PROFILE_LIMIT)).get("scripts"))
        lines = [as_text(scripts[name]) for name in _INSTALL_SCRIPTS if name in scripts]
        return manifest.with_name("binding.gyp").exists() or not all(
            re.fullmatch(_HARMLESS_SCRIPT, line) for line in lines
        )
    return True


@lru_cache(maxsize=1)
def _install_inputs() -> re.Pattern[str]:
    names = dict.fromkeys([*COMMON_INPUTS, *(name for kind in KINDS for name in kind.inputs)])
    patterns = [re.escape(name).replace(r"/\*", "/.*").replace(r"\*", "[^/]*").replace(r"\?", ".") for name in names]
    return re.compile(f"(?:^|/)(?:{'|'.join(patterns)})$")


def is_install_input(path: str) -> bool:
    return bool(_install_inputs().search(path))


def is_installed_file(path: str) -> bool:
    """Whether a path, or a folder's with a slash at its end, is among what an install fills."""
    return not INSTALL_FOLDERS.isdisjoint(path.split("/"))


# ==== Guesses ====
# uses: This system; Processes; Git; Kinds of project; Installs

NODE_GUESS = SetupGuess("node", "npm install --no-package-lock")
_PYTHON_TEST = r"(?:^|/)(?:test_[^/]*|[^/]*_test|conftest)\.py$"
_MANIFESTS = r"package\.json|(?i:makefile)|pyproject\.toml|setup\.(?:py|cfg)|requirements.*|go\.mod|Cargo\.toml"


class CommitFiles:
    """The top of a commit, and its usual folders for tests. Guesses come from the base, which no engine has edited."""

    def __init__(self, git: Git, commit: str) -> None:
        self.git = git
        rows = (
            row.partition("\t") for row in git.entries("ls-tree", "-z", commit, ".", "tests/", "test/", env=NO_INDEX)
        )
        self.objects = {name: about.split()[2] for about, _, name in rows}
        self.texts: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.objects

    def text(self, name: str) -> str:
        if name in self and name not in self.texts:
            content = self.git.run("cat-file", "blob", self.objects[name]).out
            self.texts[name] = content[:PROFILE_LIMIT].decode("utf-8-sig", "replace").replace("\r\n", "\n")
        return self.texts.get(name, "")

    @property
    def package(self) -> Json:
        with suppress(ValueError):
            return parse_json(encode(self.text("package.json")))
        return {}

    @property
    def key(self) -> str:
        """Changes whenever a guess that did not work might now."""
        return digest(
            list(self.objects), [blob for name, blob in self.objects.items() if re.fullmatch(_MANIFESTS, name)]
        )


def toml_table(text: str, name: str) -> str:
    """The lines of the tables whose names fit a pattern, also in an .ini file. Before 3.11 Python reads no TOML."""
    return "".join(re.findall(rf"(?ms)^\[(?:{name})\].*?(?=^\[|\Z)", text))


def _has_python_tests(files: CommitFiles) -> bool:
    is_configured = "pytest.ini" in files or "[tool.pytest" in files.text("pyproject.toml")
    has_folder = is_python_package(files) and any(name.startswith(("tests/", "test/")) for name in files.objects)
    return is_configured or has_folder or any(re.search(_PYTHON_TEST, name) for name in files.objects)


def is_python_package(files: CommitFiles) -> bool:
    return "setup.py" in files or bool(toml_table(files.text("pyproject.toml"), "project|build-system"))


def _test_script(files: CommitFiles) -> str:
    """Not the one that `npm init` writes, nor one that never ends."""
    script = as_text(as_dict(files.package.get("scripts")).get("test"))
    if not script.strip() or re.search(r"no test specified|--watch(?:All)?(?![\w=-])", script):
        return ""
    named = as_text(files.package.get("packageManager")).partition("@")[0]
    locked = [kind.tool.name for kind in KINDS if kind.family == "node" and kind.tool and kind.marker in files]
    manager = named if named in locked else next(iter(locked), "npm")
    return "bun run test" if manager == "bun" else f"{manager} test"


def guess_tests(files: CommitFiles) -> list[str]:
    """In the order in which they are tried."""
    makefile = "".join(map(files.text, ("GNUmakefile", "makefile", "Makefile")))
    guesses = [_test_script(files)]
    if re.search(r"(?m)^(?:[\w.-]+ +)*test(?: +[\w.-]+)* *::?(?!=)", makefile):
        guesses.append("make test")
    if "manage.py" in files:
        guesses.append(f"{SYSTEM.python} manage.py test")
    if _has_python_tests(files):
        guesses.append(f"{SYSTEM.python} -m pytest")
    guesses += [kind.test_guess for kind in KINDS if kind.marker in files]
    return list(dict.fromkeys(filter(None, guesses)))


def _python_extras(files: CommitFiles) -> list[str]:
    """How to ask for what the tests need: a group or an extra for tests, else for development."""
    project = files.text("pyproject.toml")
    extras = toml_table(project, r"project\.optional-dependencies")
    extras += "".join(re.findall(r"(?m)^optional-dependencies\.(.*\n)", toml_table(project, "project")))
    extras += toml_table(files.text("setup.cfg"), r"options\.extras_require")
    for name in ("test", "tests", "testing", "dev"):
        key = rf"""(?m)^["']?{name}["']?\s*="""
        if re.search(key, toml_table(project, "dependency-groups")):
            return ["--group", name]
        if re.search(key, extras) or re.search(rf"""["']{name}["']\s*:""", files.text("setup.py")):
            return ["-e", f'".[{name}]"']
    return []


def _python_setups(files: CommitFiles) -> list[SetupGuess]:
    """Editable, or the tests would import a stale copy. The second is for when one package for development fails."""
    extras = _python_extras(files)
    editable = ["-e", "."] if is_python_package(files) else []
    needed = ["-r", "requirements.txt"] if "requirements.txt" in files else []
    if not extras:
        for_tests = r"requirements[-_](?:dev|tests?)\.txt|(?:dev|tests?)[-_]requirements\.txt"
        extras = [word for name in files.objects if re.fullmatch(for_tests, name) for word in ("-r", name)]
    if which("uv"):
        create = "uv venv --quiet --seed .venv"
        install = "uv pip install --quiet"
    else:
        create = f"{SYSTEM.python} -m venv .venv"
        install = "python -m pip install --quiet"
        if "--group" in extras:  # older ones do not know it
            create += f" && {install} --upgrade pip"
    repeat = f"{install} --no-deps -e ." if editable else ""
    choices = [[*([] if extras[:1] == ["-e"] else editable), *needed, *extras], [*editable, *needed]]
    commands = dict.fromkeys(f"{create} && {install} {' '.join([*words, 'pytest'])}" for words in choices)
    return [SetupGuess("python", command, repeat) for command in commands]


def needs_node_install(package: Json) -> bool:
    return bool(package.get("dependencies") or package.get("devDependencies"))


def guess_setups(files: CommitFiles, has_test_command: bool) -> list[SetupGuess]:
    """In the order in which they are tried. Tests that a person has named may not need an environment of ours."""
    locked = {kind.family for kind in KINDS if kind.setup and kind.marker in files}
    if "node" not in locked and needs_node_install(files.package) and (has_test_command or _test_script(files)):
        return [NODE_GUESS]
    has_tests = "manage.py" in files or _has_python_tests(files)
    has_needs = is_python_package(files) or "requirements.txt" in files
    if "python" not in locked and has_tests and (has_needs or not has_test_command):
        return _python_setups(files)
    return []


# ==== Test output ====

_FAILING = (
    r"(?:FAILED|ERROR) (\S+(?:\.py\b(?!:\d)|::).*?)(?: - .*)?",  # pytest
    r"(?:FAIL|ERROR): (\S+ \(.*)",  # unittest
    r"FAIL\s+(.+?)(?:\s+\(?[\d.]+ ?m?s\)?)?",  # Vitest's tests, Jest's files and Go's packages
    r"● (?!Console)(.+)",  # Jest
    r"not ok \d+ (?:- )?(?!.*# (?:TODO|SKIP))(.+?)(?: # time.*)?",  # TAP
    r"✖ (?!failing tests)(.+?) \([\d.]+ms\)",  # Node
    r"\d+\) (\S.*)",  # Mocha
    r"--- FAIL: (\S+).*",  # Go
    r"test (.+?)(?: \(line \d+\))? \.\.\. FAILED|error: (could not compile \S+).*",  # Cargo
)
_NO_TEST = (
    r"no tests ran|errors? during collection|Ran 0 tests|(?<!\d)0 (?:passing|runs|examples)|[#ℹ] tests 0\b"
    r"|No test(?:s| files) found|no test files|running 0 tests|Nothing to be done for"
)
_SOME_TEST = r"(?m)\b[1-9]\d* (?:passed|passing|runs|examples)|(?:Ran|running|tests) [1-9]|^ok\s"


def failing_tests(output: str) -> frozenset[str]:
    """Their names, as far as the runner is one that we know. A file that does not load is among them."""
    pattern = re.compile("|".join(_FAILING))
    names = set()
    file = ""
    for line in output.split("\n"):
        if found := pattern.fullmatch(line[:1000].strip()):
            name = "".join(found.groups(""))
            if line.lstrip().startswith("FAIL "):
                file = name
            names.add(f"{file}: {name}" if "●" in line else name)  # Jest names a test without its file
    return frozenset(names)


def ran_no_test(output: str) -> bool:
    return bool(re.search(_NO_TEST, output)) and not re.search(_SOME_TEST, output)


# ==== Weakened tests ====
# uses: Guesses

# This catches only blunt weakening. It must seldom be wrong, as each finding takes a person's time.

_TEST_FILE = (
    r"(?:^|/)(?:test_[^/]*|[^/]*_test|tests)\.py$|_test\.go$|\.rs$|(?:^|/)(?:(?:test|spec)_[^/]*|[^/]*_(?:test|spec))\.rb$"
    r"|(?:[._-](?:test|spec)|(?:^|/)(?:test|(?:tests?|__tests__|spec)/.*))\.[cm]?[jt]sx?$"
    r"|(?:^|/)\w*(?:Test|IT)\w*\.(?:java|kt)$"
)
_DECLARATION = (
    r"(?:async )?def (test\w*)|func (?:\(.*\) )?((?:Test|Example|Fuzz)\w*)\("
    r"""|(?:x?it|x?test|fit|specify)(?:\.\w+(?:\(.*\))?)*[( ]\s*["'`](.+?)["'`](?:,|\)| do| \{)"""
)
_MARKED_AS_TEST = r"#\[(?:\w+::)*(?:test|rstest)\b|@(?:Parameterized|Repeated)?Test\b"
_SKIP = (
    r"@\S*(?:skip|xfail|expectedFailure)|\b(?:pytest|self|this|t|ctx|mark)\.(?:[sS]kip|xfail|importorskip)|SkipTest"
    r"|\b(?:it|test|describe|suite)\.(?:skip|todo|fails|failing)|\bx(?:it|test|describe)\b"
    r"|\b(?:skip|todo): *[^f ]|^(?:skip|pending)\b"
    r"|#\[(?:ignore|should_panic)|@(?:Disabled|Ignore)|^//go:build ignore|__test__ = False"
)
_ONLY = r"\b(?:it|test|describe|suite)\.only\b|\bf(?:it|describe)\("
_ASSERTION = r"(?i)assert|expect|\.should|must_|wont_|\braises\b|\bt\.(?:Error|Fatal|Fail)|require\."
_ESCAPE = (
    r"^return;?$|^if \(?(?:False|false|0)\b|^except(?: Exception| AssertionError)?:|\bcatch\b.*\{\s*\}|\bor True\b"
)
_RUNNER_CONFIG = (
    r"(?:^|/)(?:conftest\.py|\.?pytest\.(?:ini|toml)|(?:jest|vitest|playwright|ava)\.config\.\w+|\.mocharc\S*|karma\.conf\.\w+"
    r"|\.rspec|phpunit\.xml\S*|nextest\.toml)$"
)
_MANIFEST = r"(?:^|/)(?:package\.json|pyproject\.toml|setup\.cfg|tox\.ini|project-profile\.json)$"
_BUILD_FILE = (
    r"(?i)(?:^|/)(?:\w*makefile|justfile|rakefile|tox\.ini|cargo\.toml|pom\.xml|\.gitlab-ci\.yml)$|^\.github/workflows/"
)
_TEST_RUN = (
    r"\b(?:pytest|tox|unittest|rspec|jest|vitest|mocha"
    r"|(?:make|npm|pnpm|yarn|run|go|cargo|py|rake|mvn|gradlew?) .*?test)\b"
)
_LOOSENING = (
    rf"(?:{_TEST_RUN}).*(?:\|\| *(?:true|:|exit 0)|; *(?:true|exit 0)"
    r"| -k | -run[ =]|--(?:deselect|ignore|skip|exclude)\b)"
    rf"|^@?-(?! ).*(?:{_TEST_RUN})|continue-on-error: *true|allow_failure: *true|\bif: *(?:\$\{{\{{ *)?false|^@?exit 0$"
    r"|^(?:auto)?tests? *= *false|<(?:skipTests|testFailureIgnore)>true|^\.IGNORE"
)


class _Test(NamedTuple):
    file: str
    name: str
    lines: Sequence[str]  # with the marks above it


def bears_on_tests(path: str) -> bool:
    return any(re.search(pattern, path) for pattern in (_TEST_FILE, _RUNNER_CONFIG, _MANIFEST, _BUILD_FILE))


def _code_lines(text: str) -> list[str]:
    text = re.sub(r"(?ms)^[ \t]*/\*.*?\*/", "", text)
    return [line.rstrip() for line in text.split("\n") if not re.match(r"\s*(?:$|#(?!\[)|//(?!go:build))", line)]


def _count(pattern: str, lines: Iterable[str]) -> int:
    return sum(bool(re.search(pattern, line.strip()[:500])) for line in lines)


def _depth(line: str) -> int:
    return len(line) - len(line.lstrip())


def _tests_in(file: str, lines: Sequence[str]) -> Iterator[_Test]:
    marks_from = None  # where the decorators or attributes before a declaration begin
    is_collected = True
    for number, line in enumerate(lines if re.search(_TEST_FILE, file) else ()):
        text = line.strip()[:500]
        if file.endswith(".py") and not _depth(line):  # pytest passes over a plain class of another name
            is_collected = not re.fullmatch(r"class (?!Test)\w+:", text)
        if marks_from is None and text.startswith(("@", "#[")):
            marks_from = number
        first = number if marks_from is None else marks_from
        declared = re.match(_DECLARATION, text)
        function = re.search(r"\b(?:fn|fun|void|def|class) (\w+)", text)
        if not declared and function and _count(_MARKED_AS_TEST, lines[first : number + 1]):
            declared = function
        if declared or function:
            marks_from = None
        if declared and is_collected:
            end = number + 1
            while end < len(lines) and (_depth(lines[end]) > _depth(line) or re.match(r"\s*\).*[:{]$", lines[end])):
                end += 1
            yield _Test(file, "".join(declared.groups("")), [part.strip() for part in lines[first:end]])


def _likeness(old: _Test, lines: Collection[str]) -> float:
    """The share of a test's telling lines that are among these."""
    telling = [line for line in old.lines if len(line) > 8 and old.name not in line]
    return sum(line in lines for line in telling) / len(telling) if telling else 0


def _harm_done(old: _Test, new: _Test) -> str:
    if _count(_SKIP, new.lines) > _count(_SKIP, old.lines):
        return "skipped"
    gained = [line for line in new.lines if line not in old.lines and line not in ("pass", "assert True")]
    lost = _count(_ASSERTION, old.lines) - _count(_ASSERTION, [line for line in new.lines if line != "assert True"])
    is_gutted = not gained or (lost == _count(_ASSERTION, old.lines) and not _count(r"(?<!def )\b\w+\(", gained))
    if (lost > 0 and is_gutted) or _count(_ESCAPE, new.lines) > _count(_ESCAPE, old.lines):
        return "emptied"
    return ""


def _judge_tests(old_tests: Sequence[_Test], new_tests: list[_Test]) -> Iterator[str]:
    """Each old test is matched by its name, else by its lines. `new_tests` is left with those that are really new."""
    by_name: dict[str, list[_Test]] = {}
    for test in new_tests:
        by_name.setdefault(test.name, []).append(test)
    renamed = []
    for old in sorted(old_tests, key=lambda test: test not in by_name.get(test.name, ())):  # the untouched ones first
        if namesakes := by_name.get(old.name):
            new = max(namesakes, key=lambda test: (test.file == old.file, test == old, _likeness(old, test.lines)))
            namesakes.remove(new)
            if harm := _harm_done(old, new):
                yield f"{old.file}: {old.name} was {harm}"
        else:
            renamed.append(old)
    new_tests[:] = [test for tests in by_name.values() for test in tests]
    new_lines = {line for test in new_tests for line in test.lines}
    for old in renamed:
        new = max(new_tests[:500], key=lambda test: _likeness(old, test.lines), default=old)
        if _likeness(old, new_lines) < 0.5:
            yield f"{old.file}: {old.name} was deleted"
        elif _count(_SKIP, new.lines) > _count(_SKIP, old.lines):
            yield f"{old.file}: {old.name} was skipped"


def _runner_settings(path: str, text: str) -> object:
    """The part of a manifest that says how tests are run."""
    if not path.endswith(".json"):
        return _code_lines(toml_table(text, r"tool[.:]pytest[\w.]*|pytest"))
    document: Json = {}
    with suppress(ValueError):
        document = parse_json(encode(text))
    scripts = as_dict(document.get("scripts"))
    called = re.findall(r"[\w:.-]+", as_text(scripts.get("test")))
    settings = [scripts.get(name) for name in ("test", "pretest", *called)]
    settings += [as_dict(document.get("worker")).get("testCommand"), *map(document.get, ("jest", "mocha", "verify"))]
    return list(filter(None, settings))


def _judge_settings(path: str, old: str, new: str) -> str:
    """A file or a setting that was not there counts only if it can keep tests from running."""
    narrows = _count(r"(?i)ignore|deselect|exclude|skip|addopts|match|pytest_(?:collect|runtest)", _code_lines(new))
    if re.search(_RUNNER_CONFIG, path) and _code_lines(old) != _code_lines(new) and (old or narrows):
        return "was edited"
    if re.search(_MANIFEST, path) and old:
        before = _runner_settings(path, old)
        after = _runner_settings(path, new)
        if new and before != after and (before or re.search("(?i)ignore|deselect|-k ", str(after))):
            return "runs the tests in another way"
    is_loosened = _count(_LOOSENING, _code_lines(new)) > _count(_LOOSENING, _code_lines(old))
    return "was loosened" if re.search(_BUILD_FILE, path) and old and is_loosened else ""


def _judge_builds(files: Mapping[str, tuple[str, str]]) -> Iterator[str]:
    """A test run, or a workflow's trigger, may move between files, but not go."""
    builds = {path: texts for path, texts in files.items() if re.search(_BUILD_FILE, path) and ".toml" not in path}
    for pattern in (rf"^(?!-? ?name:|\.PHONY).*(?:{_TEST_RUN})", r"^(?:on:.*|-? ?)\b(?:push|pull_request)\b"):
        counts = {path: [_count(pattern, _code_lines(text)) for text in texts] for path, texts in builds.items()}
        if not any(new for _, new in counts.values()):
            for path, (old, _) in counts.items():
                if old and re.search(_TEST_RUN, builds[path][0]):
                    yield f"{path} no longer runs the tests"


def find_weakening(files: Mapping[str, tuple[str, str]]) -> list[str]:
    """`files` has the old and the new text of each changed file that bears on tests."""
    lines = {path: (_code_lines(old), _code_lines(new)) for path, (old, new) in files.items()}
    old_tests = [test for path, (old, _) in lines.items() for test in _tests_in(path, old)]
    new_tests = [test for path, (_, new) in lines.items() for test in _tests_in(path, new)]
    found = list(_judge_tests(old_tests, new_tests))
    for path, (old, new) in lines.items():
        if harm := _judge_settings(path, *files[path]):
            found.append(f"{path} {harm}")
        had_tests = any(test.file == path for test in old_tests)
        if had_tests and not any(finding.startswith(f"{path}:") for finding in found):
            of_new_tests = sum(_count(_SKIP, test.lines) for test in new_tests if test.file == path)
            if _count(_SKIP, new) - of_new_tests > _count(_SKIP, old) or _count(_ONLY, new) > _count(_ONLY, old):
                found.append(f"{path}: its tests are skipped")
    return list(dict.fromkeys([*found, *_judge_builds(files)]))


# ==== Version ranges ====

Version = tuple[int, int, int]
PARTIAL_VERSION = r"(\d{1,16}|[xX*])(?:\.(\d{1,16}|[xX*])(?:\.(\d{1,16}|[xX*])(?:-[\w.-]+)?(?:\+[\w.-]+)?)?)?"


def first_version(text: str) -> Version | None:
    found = re.search(r"(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", text)
    return (int(found[1]), int(found[2]), int(found[3] or 0)) if found else None


def _comparator_allows(comparator: str, version: Version) -> bool:
    """A partial version stands for all that start with it, so only that many numbers are compared."""
    found = re.fullmatch(rf"(\^|~[>=]?|[<>!]=|[<>]|={{0,3}})v?{PARTIAL_VERSION}", comparator, re.ASCII)
    if not found:
        raise ValueError(comparator)
    operator, *parts = found.groups()
    given = next((index for index, part in enumerate(parts) if not part or not part.isdigit()), 3)
    bound = tuple(map(int, parts[:given]))
    have = version[:given]
    if operator.startswith(("^", "~")):  # at least the bound, with its first numbers as they are
        first_not_zero = next((index + 1 for index, number in enumerate(bound) if number), given)
        fixed = {"^": first_not_zero, "~=": given - 1}.get(operator, 2)
        return have >= bound and have[:fixed] == bound[:fixed]
    results = {"<": have < bound, "<=": have <= bound, ">": have > bound, ">=": have >= bound, "!=": have != bound}
    return results.get(operator, have == bound)


def satisfies(version: Version, wanted: str) -> bool:
    """By npm's rules, with prerelease tags ignored. Raises ValueError for a range that cannot be read."""
    if len(wanted) > 1000:
        raise ValueError("too long")
    verdicts = []
    for alternative in " ".join(wanted.split()).split("||"):
        if hyphen := re.fullmatch(r" ?(\S+) - (\S+) ?", alternative):
            comparators = [f">={hyphen[1]}", f"<={hyphen[2]}"]
        else:
            comparators = re.sub("([<>=~^]) ", r"\1", alternative).split()
        allowed = [_comparator_allows(comparator, version) for comparator in comparators]  # each must be readable
        verdicts.append(all(allowed))
    return any(verdicts)


def python_range(specifiers: str) -> str:
    """Python's specifiers as an npm range. Python pads a partial version with zeros, unless it ends in `.*`."""
    text = re.sub(r"(?<=[<>=~]) +", "", specifiers)
    return re.sub(r"(?<!~)([<>=]\d+\.\d+)(?![\d.])", r"\1.0", text).replace(",", " ")


# ==== Needs ====
# uses: Git; Clone; Pull requests; Profile; Kinds of project; Guesses; Version ranges

HOOK_FILES = ("lefthook*.y*ml", ".lefthook*.y*ml", ".husky/*", ".githooks/*", ".lefthook/*/*")
HOOK_TOOLS = {
    "docker": r"""docker-compose|["']docker["']|\bdocker\s+(?:compose|run|build|exec|info|ps|up|down|pull|push"""
    r"|start|stop|images?|container|network|volume)\b",
    "python3": r"""(?m)\bpython3(?:[\s"']|$)""",
}


class Need(NamedTuple):
    tool: str
    why: str
    required: bool = True  # or else its lack is a warning
    range: str = ""
    pin: str = ""  # the version to install


NEED_GIT = Need("git", "every task", range=f">={OLDEST_GIT}")
NEED_GH = Need("gh", "pull requests", required=False, range=f">={OLDEST_GH}")


def read_package(root: Path, notes: list[str]) -> Json:
    try:
        return as_dict(read_json(root / "package.json", PROFILE_LIMIT))
    except ValueError as error:
        notes.append(f"package.json is ignored: {error}")
        return {}


def _pinned_version(root: Path, *names: str) -> tuple[str, str]:
    """The first of these files that names a version, and that version."""
    for name in names:
        if found := re.search(r"(?m)^\s*(?:v|cpython[@-])?(\d+(?:\.\d+)?)", peek(root / name)):
            return name, found[1]
    return "", ""


def _node_needs(root: Path, package: Json, notes: list[str]) -> list[Need]:
    engines = package.get("engines", {})
    wanted = as_dict(engines).get("node", "")
    if not isinstance(engines, dict) or not isinstance(wanted, str):
        notes.append('package.json: "engines" is ignored: it should look like {"node": ">=20"}')
    why = "engines.node in package.json" if as_text(wanted) else "package.json"
    needs = [Need("node", why, range=as_text(wanted).strip() or ">=20")]
    file, version = _pinned_version(root, ".nvmrc", ".node-version")
    if file:
        needs.append(Need("node", file, required=False, range=version.partition(".")[0]))
    manager = package.get("packageManager", "")
    named = re.fullmatch(r"(npm|pnpm|yarn|bun)@((\d+)\.\d+\.\d+)\S*", as_text(manager).strip())
    if named and named[1] != "npm":
        needs.append(Need(named[1], "packageManager in package.json", range=named[3], pin=named[2]))
    elif manager and not named:
        notes.append('package.json: "packageManager" is ignored: it should look like "pnpm@9.1.0"')
    return needs


def _python_needs(root: Path, managed: bool) -> list[Need]:
    """uv finds or fetches a fitting Python by itself, so there the one on PATH need not fit."""
    needs = []
    if wanted := re.search(r"""(?m)^\s*requires-python\s*=\s*["']([^"'\n]+)""", peek(root / "pyproject.toml")):
        needs.append(Need("python3", "requires-python in pyproject.toml", not managed, python_range(wanted[1])))
    file, version = _pinned_version(root, ".python-version")
    if file:
        needs.append(Need("python3", file, required=False, range=version))
    return needs


def _tool_need(root: Path, kind: ProjectKind, tool: Tool) -> Need:
    if kind.version:
        file, pattern = kind.version
        if lowest := re.search(pattern, peek(root / file)):
            return Need(tool.name, file, range=f">={lowest[1]}")
    return Need(tool.name, kind.marker, required=not (tool is JAVA and "JAVA_HOME" in os.environ))


def hook_tools(root: Path, package: Json) -> list[str]:
    """The tools that git hooks call: directly, through package scripts, or in files that those name."""
    texts = [peek(path) for pattern in HOOK_FILES for path in sorted(root.glob(pattern))]
    for table in (package.get("simple-git-hooks"), as_dict(package.get("husky")).get("hooks")):
        texts += map(as_text, as_dict(table).values())
    scripts = dict(as_dict(package.get("scripts")))
    for text in texts:  # grows as scripts are found
        for line in text.split("\n"):
            if re.search(r"\b(?:pnpm|npm|yarn|bun)\b", line):
                texts += [as_text(scripts.pop(word)) for word in re.findall(r"[\w:.-]+", line) if word in scripts]
    words = dict.fromkeys(re.findall(r"[\w./-]+", "\n".join(texts)))
    named = [word for word in words if len(word) < 200 and re.search(r"\.(?:[mc]?js|m?ts|sh|bash|py|ps1)$", word)]
    texts += [peek(root / name) for name in named[:20] if is_inside(root / name, root)]
    return [tool for tool, pattern in HOOK_TOOLS.items() if re.search(pattern, "\n".join(texts))]


def _hook_needs(clone: Clone, profile: Profile, package: Json, notes: list[str]) -> list[Need]:
    needs = []
    if (clone.path / ".pre-commit-config.yaml").is_file():
        is_on = "pre-commit" in peek(clone.common / "hooks" / "pre-commit")
        needs.append(Need("pre-commit", ".pre-commit-config.yaml", required=is_on))
    called = hook_tools(clone.path, package)
    if profile.requires is None:
        return needs + [Need(tool, "a git hook") for tool in called]
    for tool in called:
        if tool not in profile.requires:
            notes.append(f'a git hook calls {tool}, which "requires" leaves out')
    return needs + [Need(tool, '"requires" in the profile') for tool in profile.requires]


def project_needs(clone: Clone, profile: Profile, notes: list[str]) -> list[Need]:
    """What the clone's files ask of this machine. What is odd about them is added to `notes`."""
    root = clone.path
    kinds = kinds_of(root)
    package = read_package(root, notes)
    needs = [NEED_GIT]
    if (root / "package.json").is_file():
        needs += _node_needs(root, package, notes)
    needs += _python_needs(root, managed=any(kind.tool == UV for kind in kinds))
    for kind in kinds:
        if kind.tool and kind.tool.name not in (need.tool for need in needs):
            needs.append(_tool_need(root, kind, kind.tool))
        if kind.marker == "package.json" and needs_node_install(package):
            notes.append("package.json has no lockfile, so the install is a guess; commit one, or set setupCommand")
    return needs + _hook_needs(clone, profile, package, notes)


# ######## ENGINES ########
#
# The coding agents that do the work. An engine's name stands nowhere but in its own section.
#
# - A *turn* is one request to an engine, and a *conversation* is the session in which later turns can go on.
# - An `Engine` only describes: what to tell a person about it, and the `Invocation` for a turn. It starts no turn and
#   writes no file; `Job` does both.
# - Its `Events` read the output of one run and give the `Verdict`. That comes from the engine's own results and
#   errors, never from its prose or a tool's output.
#
# To add one, write a section with those two classes, and name it in `ENGINES`.

# ==== MCP entries ====
# uses: Remote addresses

MCP_NAME = "cortex-hub"
MCP_TOKEN_VARIABLE = "CORTEX_MCP_TOKEN"
# The hub's tools with which an engine could mark its own task completed, or take and cancel others.
LIFECYCLE_TOOLS = tuple(
    f"cortex_task_{verb}"
    for verb in ("create", "tree_create", "pickup", "accept", "update", "submit_strategy", "review", "route", "cancel")
)


class McpAccess(NamedTuple):
    """A loopback address for the hub's tools, and a token that is good for one task. Not the hub key."""

    url: str
    token: str

    @property
    def headers(self) -> Json:
        """For a config file, which names the token's variable and does not hold it."""
        return {"Authorization": f"Bearer ${{{MCP_TOKEN_VARIABLE}}}"}

    def environment(self) -> dict[str, str]:
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
        if direct != "*":
            direct = joined(",", direct, "127.0.0.1")
        return {MCP_TOKEN_VARIABLE: self.token, "no_proxy": direct, "NO_PROXY": direct}


class McpEntry(NamedTuple):
    """The `cortex-hub` entry of a program's own config."""

    file: Path
    url: str
    key: str
    needs_variable: bool  # it takes its key from a variable that is not set


def hub_base(url: str) -> str:
    """The hub's address, from whichever of its addresses a user may paste. No key stays in it."""
    base = re.sub(r"[?#].*", "", strip_credentials(re.sub(r"^ws(?=s?://)", "http", url.strip())))
    return re.sub(r"/(?:mcp|ws/conductor)$", "", base.rstrip("/")).rstrip("/")


def _entry_headers(entry: Json, args: Sequence[str]) -> Iterator[str]:
    """Each way in which a program's config can give a header, as `Name:value`."""
    for table in ("headers", "http_headers"):
        for name, value in as_dict(entry.get(table)).items():
            yield f"{name}:{value}"
    if variable := as_text(entry.get("bearer_token_env_var")).strip():
        yield f"Authorization:Bearer ${{{variable}}}"
    for name, variable in as_dict(entry.get("env_http_headers")).items():
        yield f"{name}:${{{variable}}}"
    if bridge_key := as_text(as_dict(entry.get("env")).get("HUB_API_KEY")).strip():
        yield f"Authorization:Bearer {bridge_key}"
    for before, arg in zip(["", *args], args):
        if before in ("--header", "-H") or arg.startswith("--header="):
            yield arg.removeprefix("--header=")


def parse_mcp_entry(file: Path, entry: Json) -> McpEntry | None:
    """Read either shape: a URL with headers, or the arguments of an `mcp-remote` bridge."""
    if not entry:
        return None
    args = [as_text(arg).strip() for arg in as_list(entry.get("args"))]
    addresses = [as_text(entry.get(name)).strip() for name in ("url", "serverUrl", "httpUrl")]
    addresses += [arg for arg in args if re.match("https?://", arg)]
    url = next(filter(None, addresses), "")

    def value_of(reference: re.Match[str]) -> str:
        name = reference[1]
        return as_text(as_dict(entry.get("env")).get(name)) or os.environ.get(name) or reference[0]

    needs_variable = False
    for header in _entry_headers(entry, args):
        name, _, value = header.partition(":")
        if name.strip().lower() != "authorization":
            continue
        value = re.sub(r"\$\{?(\w+)\}?", value_of, value)
        bearer = re.fullmatch(r"(?i)\s*bearer\s+(\S+)\s*", value)
        if "$" in value:
            needs_variable = True
        elif url and bearer:
            SECRETS.add_hub_key(bearer[1], "a hub key")
            return McpEntry(file, url, bearer[1], needs_variable=False)
    return McpEntry(file, url, "", needs_variable)


def mcp_entry_in(file: Path, projects: Sequence[str] = ()) -> McpEntry | None:
    """The entry of a JSON config, if it has one. Raises ValueError if the file cannot be parsed."""
    document = as_dict(read_json(file)) if file_size(file) else {}
    by_project = as_dict(document.get("projects"))
    for scope in [*(as_dict(by_project.get(name)) for name in projects), document]:
        if entry := as_dict(as_dict(scope.get("mcpServers")).get(MCP_NAME)):
            return parse_mcp_entry(file, entry)
    return None


# ==== Reset times ====

DEFAULT_REST_S = 3600.0
MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"


def is_credible_reset(when: float, now: float) -> bool:
    """The hub has no cap, and a worker cannot lift a block."""
    return now < when < now + 40 * 86400


def reset_time(text: str, now: float) -> float:
    """When a limit ends, from an engine's words. An hour from now if they do not say or cannot be read."""
    with suppress(ValueError, OverflowError, LookupError, OSError):
        when = reset_after_span(text[:2000], now) or reset_at_clock(text[:2000], now)
        if is_credible_reset(when, now):
            return when
    return now + DEFAULT_REST_S


def reset_after_span(text: str, now: float) -> float:
    """`try again in 2 hours and 5 minutes`, or `resets in 1h5m`."""
    part = r"(\d{1,9}(?:\.\d{1,9})?) ?(d|h|ms|m|s)[a-z]*"
    span = re.search(rf"(?i)(?:reset\w*|again|retry) (?:in|after) ((?:{part},? ?(?:and )?)+)", text)
    if not span:
        return 0
    seconds = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
    return now + sum(float(count) * seconds[unit] for count, unit in re.findall(part, span[1].lower()))


def reset_at_clock(text: str, now: float) -> float:
    """`resets Jan 5, 6:12pm (UTC)`, or with no zone, in local time: `again at Jan 5th, 2027 6:13 PM`."""
    import datetime
    import zoneinfo

    day = r"(?:([a-z]{3})[a-z]* (\d\d?)(?:st|nd|rd|th)?,? (?:(\d{4}),? )?(?:at )?)?"
    clock = r"(\d\d?)(?::(\d\d))?\s?([ap]m)(?: \(([\w/+-]+)\))?"
    found = re.search(rf"(?i)(?:resets?|again)(?: at| on)? {day}{clock}", text)
    if not found:
        return 0
    month, day_number, year, hour, minute, half, zone_name = found.groups()
    zone: datetime.tzinfo | None = None
    if zone_name:  # Windows has no database of zones, and UTC needs none
        zone = datetime.timezone.utc if zone_name == "UTC" else zoneinfo.ZoneInfo(zone_name)
    today = datetime.datetime.fromtimestamp(now, zone)
    noon = 12 if half.lower() == "pm" else 0
    when = today.replace(hour=noon + int(hour) % 12, minute=int(minute or 0))
    if month:
        number = MONTHS.split().index(month.lower()) + 1
        coming_year = today.year + 1 if number < today.month else today.year
        when = when.replace(int(year or coming_year), number, int(day_number))
    # The seconds are not shown, so the limit may last to the end of that minute.
    when = when.replace(second=0, microsecond=0) + datetime.timedelta(minutes=1)
    if not month and when.timestamp() <= now:
        when += datetime.timedelta(days=1)
    return when.timestamp()


# ==== Usage ====


class Usage(NamedTuple):
    input_tokens: int = 0  # with the cached ones
    cached_input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float = 0.0  # not every engine reports it

    @staticmethod
    def of(all_input: object = 0, cached: object = 0, output: object = 0, cost: object = 0) -> Usage:
        """From what an engine reports, which need not be numbers."""
        return Usage(int(as_number(all_input)), int(as_number(cached)), int(as_number(output)), as_number(cost))

    def to_json(self) -> Json:
        """As others are shown it: with no cost where none is known."""
        data = write_record(self._replace(cost_usd=round(self.cost_usd, 6)))
        if not self.cost_usd:
            del data["costUsd"]
        return data

    def plus(self, other: Usage) -> Usage:
        return Usage.of(*(mine + theirs for mine, theirs in zip(self, other)))

    def since(self, earlier: Usage) -> Usage:
        """The growth of a running total. One that has shrunk was started anew."""
        return Usage.of(*(now - then if now >= then else now for now, then in zip(self, earlier)))

    def describe(self) -> str:
        tokens = f"{self.input_tokens:,} tokens in ({self.cached_input_tokens:,} cached), {self.output_tokens:,} out"
        if not self.cost_usd:
            return tokens
        decimals = 2 if self.cost_usd >= 0.1 else 4
        return f"{tokens}, ${self.cost_usd:.{decimals}f}"


class Conversation(NamedTuple):
    """An engine's session, and the running totals that it has already reported."""

    engine: str = ""
    id: str = ""
    counted: Usage = Usage()


# ==== Engine interface ====
# uses: This system; Confinement; Processes; MCP entries; Reset times; Usage


class Turn(NamedTuple):
    """One request to an engine."""

    prompt: str
    root: Path  # the worktree
    scratch: Path  # the task's temporary folder, for the files that the invocation names
    model: str = ""
    effort: str = ""
    conversation: Conversation = Conversation()  # to continue, if it has an id
    test_command: str = ""
    mcp: McpAccess | None = None
    restricted: bool = False  # the engine's first choice of permissions was not to be had
    is_confined: bool = False  # by us, and then no sandbox of its own could start
    writable: Sequence[Path] = ()  # beside the worktree, for a sandbox of its own


class Invocation(NamedTuple):
    """How to run a piece of a task's code."""

    argv: Sequence[str]
    env: Mapping[str, str] = {}
    stdin: bytes | None = None
    files: Mapping[Path, bytes] = {}  # to write first, outside the worktree
    lent_file: tuple[str, bytes] | None = None  # to stand in the worktree only until the program has read it
    stop_signal: int = 0  # for the program alone; with none, its whole group gets SIGTERM


class Finish(Enum):
    """The ways in which an engine's run can end."""

    OK = auto()
    FAILED = auto()  # for a cause that we do not know
    STOPPED = auto()  # at a limit of time
    UNFINISHED = auto()  # it reports success, with its work visibly under way
    LIMIT = auto()  # of the account's plan or credit
    BUSY = auto()  # trouble that may pass
    LOGIN = auto()
    BROKEN = auto()  # it cannot answer anything
    LOST_CONVERSATION = auto()
    NO_SUCH_MODE = auto()  # the permissions that we asked for are not offered


class Verdict(NamedTuple):
    finish: Finish
    detail: str = ""
    reset_at: float = 0.0  # of a limit
    scope: str = "*"  # the models that the limit holds for, as the hub writes them


NETWORK_TROUBLE = (
    r"(?:status|code|error|http)\W{1,3}(?:429|5\d\d)\b|overloaded|rate.?limit|connection (?:refused|reset|error)"
    r"|\bnetwork\b|ECONN|ENOTFOUND|EAI_AGAIN|ETIMEDOUT|timed out|temporarily"
)
NO_ANSWER = "it gave no answer after its last step"


def finish_of_status(status: int) -> Finish:
    """What a model service's HTTP status means."""
    if status in (408, 429) or status >= 500:
        return Finish.BUSY
    return {401: Finish.LOGIN, 402: Finish.LIMIT, 403: Finish.LOGIN}.get(status, Finish.FAILED)


def option(flag: str, value: str) -> list[str]:
    return [flag, value] if value else []


def is_yes(setting: object) -> bool:
    return bool(setting) and str(setting).strip().lower() not in ("0", "false", "no", "off")


class Events(ABC):
    """Reads one run of an engine. A subclass turns its events into calls of `said`, `tool_started` and the like."""

    # Each a finish and the words that show it. The first that fits the engine's own error counts.
    rules: Sequence[tuple[Finish, str]] = ()
    one_model_limit = r"(?!)"  # how it words a limit that leaves its other models free

    def __init__(self, turn: Turn, transcript: Transcript) -> None:
        self.turn = turn
        self.transcript = transcript
        self.session = ""
        self.last_message = ""
        self.unshown_text = ""  # the end of a streamed message, since its last line break
        self.acts = 0  # text and tool events, which alone count as progress
        self.has_answered = False  # it has said something since its last tool call
        self.running_tools: dict[str, str] = {}  # their names, by id
        self.refused_tools: list[str] = []
        self.mishaps = Tail()  # the output of its tools, where the sandbox may have been in their way
        self.remedy = ""  # for those, if this run has shown a better one than the engine's usual
        self.succeeded: bool | None = None  # by its result event, once there is one
        self.error = ""  # its own
        self.http_status = 0  # behind that error
        self.unfinished = ""  # what shows that its work was still under way, whatever its result says
        self.early_verdict: Verdict | None = None  # set to end the run at once
        self.usage = Usage()  # of this run
        self.counted = turn.conversation.counted

    @abstractmethod
    def read(self, event: Json) -> None: ...

    def read_output(self, text: str) -> None:
        """Whole lines of its stdout, each an event."""
        parse = json.JSONDecoder().raw_decode
        for line in text.split("\n"):
            try:
                event = parse(line)[0] if line[:1] == "{" else None
            except (ValueError, RecursionError):
                event = None
            if event is not None:
                self.read(event)
            elif line.strip():
                self.transcript.add(Entry.OUTPUT, line)

    def end_of_run(self) -> None:
        """Whatever the ending. A subclass counts here the tokens of which no result has told."""
        self.end_of_text()

    def judge(self, code: int, stderr: str) -> Verdict:
        if self.succeeded or (self.succeeded is None and code == 0):
            return Verdict(Finish.UNFINISHED, self.unfinished) if self.unfinished else Verdict(Finish.OK)
        useful = [line for line in stderr.split("\n") if line.strip() and not re.match(r"\s+at |(?i:warning)", line)]
        useful = [line for line in useful if re.match(r"(?i)error\b", line)] or useful
        detail = self.error or "\n".join(useful[-5:]) or f"it exited with code {code} and no result"
        finish = next((finish for finish, words in self.rules if re.search(f"(?i){words}", detail)), Finish.FAILED)
        # A status says more than vague words. A 400, though, is also how services say that an account is closed.
        is_vague = finish in (Finish.FAILED, Finish.BUSY) or (finish is Finish.LOGIN and self.http_status > 400)
        if self.http_status >= 400 and is_vague:
            finish = finish_of_status(self.http_status)
        if finish is not Finish.LIMIT:
            return Verdict(finish, detail)
        # With no model in the route, only a block of all would keep the task from coming straight back.
        scope = self.turn.model if self.turn.model and re.search(self.one_model_limit, detail) else "*"
        return Verdict(finish, detail, reset_time(detail, time.time()), scope)

    def count_up_to(self, total: Usage) -> None:
        """For an engine that reports the total of its whole conversation."""
        if any(total):
            self.usage = self.usage.plus(total.since(self.counted))
            self.counted = total

    def said(self, text: str, kind: Entry = Entry.TEXT) -> None:
        self.acts += 1
        if text and not text.isspace():
            self.transcript.add(kind, text)
            if kind is Entry.TEXT:
                self.last_message = text
                self.has_answered = True

    def said_piece(self, piece: str) -> None:
        """Streamed text. Only whole lines are shown, so that a secret in two pieces is still masked."""
        self.acts += 1
        self.has_answered = self.has_answered or bool(piece.strip())
        if not self.unshown_text:  # a new message begins
            self.last_message = ""
        self.last_message += piece
        if len(self.last_message) > 2 * ANSWER_LIMIT:  # its end says the most; whole lines, so that no secret is cut
            end = self.last_message[-ANSWER_LIMIT // 2 :].partition("\n")[2]
            self.last_message = f"[its start was dropped]\n{end}"
        whole, newline, rest = (self.unshown_text + piece).rpartition("\n")
        if whole.strip():
            self.transcript.add(Entry.TEXT, whole)
        # Never empty while the message goes on.
        self.unshown_text = newline + rest if 0 < len(rest) <= LINE_LIMIT else "\n"

    def end_of_text(self) -> None:
        if self.unshown_text.strip():
            self.transcript.add(Entry.TEXT, self.unshown_text.strip())
        self.unshown_text = ""

    def tool_started(self, tool_id: object, name: object, arguments: object) -> None:
        values = as_dict(arguments)
        preferred = ("command", "CommandLine", "file_path", "AbsolutePath", "pattern", "path")
        about = next((value for value in (*map(values.get, preferred), *values.values()) if isinstance(value, str)), "")
        self.end_of_text()
        self.acts += 1
        self.has_answered = False
        if len(self.running_tools) < 100:  # an engine that never reports their ends must not fill the memory
            self.running_tools[str(tool_id)] = as_text(name)
        self.transcript.add(Entry.TOOL, f"{as_text(name)} {about}")

    def tool_ended(self, tool_id: object, output: str, failed: bool) -> None:
        self.acts += 1
        name = self.running_tools.pop(str(tool_id), "the tool")
        if output:
            self.transcript.add(Entry.RESULT, output)
        if failed:
            self.transcript.add(Entry.ERROR, f"{name} failed")
        if failed or "ermission denied" in output:
            self.mishaps.add(output[-4 * KIB :])


Probe = Callable[[Program, float], Ran]  # runs a short command for a look at the machine, with a timeout


class Engine(ABC):
    """What is fixed about an engine."""

    name: str
    events: Callable[[Turn, Transcript], Events]
    package = ""  # on npm
    sign_in = ""
    remedy = ""  # for a refused tool
    variables: Sequence[str] = ("BIN", "MODELS", "ARGS")  # each after CORTEX_ and its name
    may_be_silent = False  # for the whole of a good run
    takes_mcp = True  # it can be given the hub's tools for one run
    starts_to_check = False  # its only check of the login is a whole start
    own_variables = r"(?!)"  # the names under which it may find its credentials
    sandboxes_itself = False  # unless it is told not to

    @abstractmethod
    def invocation(self, turn: Turn) -> Invocation: ...

    @abstractmethod
    def is_signed_in(self, probe: Probe) -> bool:
        """A local check, which a revoked key passes."""

    @property
    def title(self) -> str:
        """What a message calls it."""
        return self.name

    @property
    def install_hint(self) -> str:
        return f"npm install -g {self.package}"

    def setting(self, name: str, env: Mapping[str, str] = os.environ) -> str:
        return env.get(f"CORTEX_{self.name.upper()}_{name}", "").strip()

    def program(self, env: Mapping[str, str] = os.environ) -> str:
        return self.setting("BIN", env) or self.name

    def extra_args(self) -> list[str]:
        try:
            return SYSTEM.split_words(self.setting("ARGS"))
        except ValueError as error:
            raise CwError(f"CORTEX_{self.name.upper()}_ARGS: {error}", "write it as in a shell") from None

    def models(self) -> list[str]:
        return split_list(self.setting("MODELS")) or ["*"]

    def default_model(self) -> str:
        first = next(iter(split_list(self.setting("MODELS"))), "")
        return "" if first == "*" else first

    def own_files(self) -> Mapping[Path, Access]:
        """Its login, settings and sessions, with what it needs of each. No other step may see them."""
        return {}

    def settings_files(self) -> list[Path]:
        """Those of the user's that say what it runs and what it may do."""
        return []

    def settings_text(self) -> str:
        return "\n".join([self.setting("ARGS"), *(peek(file, CONFIG_LIMIT) for file in self.settings_files())])

    def meaning_of(self, settings: str) -> str:
        """A settings file, less what the engine writes there by itself."""
        return settings

    def cloud(self) -> str:
        """The one through which it reaches its model, if any: aws, google or azure."""
        return ""

    def has_users_sandbox(self) -> bool:
        """Whether the user has turned on a sandbox of its own, which cannot start inside ours."""
        return False

    def obstacle(self) -> CwError | None:
        """A setting under which the engine would refuse to start."""
        return None

    def mcp_entry(self, repo: Path) -> McpEntry | None:
        """From its own config. Raises ValueError or OSError if that cannot be read."""
        return None

    def mcp_advice(self, url: str) -> str:
        """For an engine that cannot be given the hub's tools for one run."""
        return ""

    def runs_commands(self) -> bool:
        return True


# ==== A shell line as the engine ====
# uses: This system; Engine interface


class ShellEvents(Events):
    """All that it prints is its message, and its exit code is its result."""

    def __init__(self, turn: Turn, transcript: Transcript) -> None:
        super().__init__(turn, transcript)
        self.running_tools["exec"] = "the command"  # it may well work in silence

    def read(self, event: Json) -> None:
        """It has no events."""

    def read_output(self, text: str) -> None:
        self.said_piece(text + "\n")

    def judge(self, code: int, stderr: str) -> Verdict:
        if code == 0:
            return Verdict(Finish.OK)
        return Verdict(Finish.FAILED, with_cause(f"exit {code}", joined("\n", self.last_message.rstrip(), stderr)))


class ShellEngine(Engine):
    """`cw run --exec`. The line gets the prompt on stdin."""

    name = "exec"
    events = ShellEvents
    takes_mcp = False

    def __init__(self, line: str) -> None:
        self.line = line

    @property
    def title(self) -> str:
        return "the command"

    def invocation(self, turn: Turn) -> Invocation:
        return Invocation(SYSTEM.shell(self.line), stdin=encode(turn.prompt))

    def is_signed_in(self, probe: Probe) -> bool:
        return True


# ==== claude ====
# uses: System interface; This system; Confinement; Processes; MCP entries; Reset times; Usage; Engine interface

# These end the turn with work pending, wait for a person, or put the work in another folder.
_CLAUDE_WITHHELD = (
    *("ScheduleWakeup", "CronCreate", "CronDelete", "CronList", "Monitor", "Workflow", "RemoteTrigger"),
    *("AskUserQuestion", "EnterPlanMode", "ExitPlanMode", "SendMessage", "ListAgents"),
    *("EnterWorktree", "ExitWorktree", "Agent(isolation:*)"),
)
# Its names for fresh input, input read from the cache, input written to it, and output.
_MESSAGE_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
_SESSION_COUNTS = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens", "outputTokens")


def _claude_mode(turn: Turn) -> str:
    if turn.restricted:
        return "acceptEdits"
    return os.environ.get("CORTEX_CLAUDE_MODE", "").strip() or "auto"


def _claude_tokens(counts: object, names: Sequence[str]) -> Usage:
    fresh, read, written, output = (as_number(as_dict(counts).get(name)) for name in names)
    return Usage.of(fresh + read + written, read, output)


def _turns_sandbox_on(settings: str) -> bool:
    with suppress(ValueError):
        return as_dict(parse_json(encode(settings)).get("sandbox")).get("enabled") is True
    return False


class ClaudeEvents(Events):
    rules = (
        (Finish.NO_SUCH_MODE, r"auto_mode_unchecked"),
        (Finish.LOST_CONVERSATION, r"No conversation found with session ID"),
        (Finish.BUSY, r"not your usage limit"),
        (
            Finish.LIMIT,
            r"usage_limit_reached|hit your [\w -]*limit|usage limit reached|API usage limits|credit balance",
        ),
        (Finish.LOGIN, r"not logged in|invalid api key|/login|no_credential|authentication|oauth token|\b401\b"),
        (Finish.LOGIN, r"could not load \w+ credentials|organization has been disabled|accept the [\w ]*terms"),
        (Finish.BUSY, rf"empty or malformed|{NETWORK_TROUBLE}"),
    )
    one_model_limit = r"(?i)your (?:opus|sonnet|haiku|fable)[\w. ]* limit|switch to another model"

    def __init__(self, turn: Turn, transcript: Transcript) -> None:
        super().__init__(turn, transcript)
        self.resets_at = 0.0
        self.rejections = 0  # of its key, in a row
        self.message_id: object = None
        self.unreported = Usage()  # of the messages since its last result

    def read(self, event: Json) -> None:
        kind = event.get("type")
        if kind in ("assistant", "user"):
            self._read_message(as_dict(event.get("message")), by_model=kind == "assistant" and "error" not in event)
        elif kind == "system":
            self._read_system(event)
        elif kind == "rate_limit_event":
            info = as_dict(event.get("rate_limit_info"))
            self.resets_at = as_number(info.get("resetsAt")) if info.get("status") == "rejected" else 0
        elif kind == "result":
            self._count(event)
            self._read_result(event)

    def _read_message(self, message: Json, by_model: bool) -> None:
        if "usage" in message and message.get("id") != self.message_id:  # it comes again with each block
            self.message_id = message.get("id")
            self.unreported = self.unreported.plus(_claude_tokens(message["usage"], _MESSAGE_COUNTS))
        for block in map(as_dict, as_list(message.get("content"))):
            kind = block.get("type")
            if kind == "text" and by_model:
                self.said(as_text(block.get("text")))
            elif kind == "thinking" and by_model:
                self.said(as_text(block.get("thinking")), Entry.THINKING)
            elif kind == "tool_use":
                self.tool_started(block.get("id"), block.get("name"), block.get("input"))
            elif kind == "tool_result":
                content = block.get("content")
                output = as_text(content) or "\n".join(as_text(as_dict(part).get("text")) for part in as_list(content))
                self.tool_ended(block.get("tool_use_id"), output, failed=block.get("is_error") is True)

    def _read_system(self, event: Json) -> None:
        if event.get("subtype") == "init":
            # Where auto is not offered it starts in a mode that denies even edits, and exits as a success.
            if _claude_mode(self.turn) == "auto" and event.get("permissionMode") == "default":
                self.early_verdict = Verdict(Finish.NO_SUCH_MODE)
            else:
                self.session = as_text(event.get("session_id"))
        elif event.get("subtype") == "api_retry":
            status = event.get("error_status")
            self.transcript.add(Entry.INFO, f"claude retries: {status} {as_text(event.get('error'))}")
            self.rejections = self.rejections + 1 if status == 401 else 0
            if self.rejections >= 3:  # it would go on for three minutes
                self.early_verdict = Verdict(Finish.LOGIN, "the server refuses its key or login (401)")

    def _read_result(self, event: Json) -> None:
        if as_text(event.get("terminal_reason")).startswith("aborted"):  # by a signal, which says nothing of its work
            if not self.succeeded:
                self.unfinished = "it was interrupted"
            return
        text = as_text(event.get("result"))
        self.succeeded = event.get("is_error") is not True and not event.get("errors")
        if self.succeeded:
            if text.strip() != self.last_message.strip():
                self.said(text)
            self.unfinished = self._why_unfinished(event)
        elif errors := "; ".join(map(as_text, as_list(event.get("errors")))):
            self.error = errors  # `result` is then the model's own prose
        else:
            code = as_text(event.get("api_error"))
            self.error = joined(" ", text or as_text(event.get("subtype")), code and f"({code})")
        self.http_status = int(as_number(event.get("api_error_status")))
        for denial in as_list(event.get("permission_denials")):
            self.refused_tools.append(as_text(as_dict(denial).get("tool_name")))

    def _why_unfinished(self, result: Json) -> str:
        stop_reason = as_text(result.get("stop_reason"))
        if stop_reason not in ("", "end_turn", "stop_sequence"):
            return f"it stopped at {stop_reason} ({as_text(result.get('terminal_reason'))})"
        if result.get("num_turns") == 0:
            return "a hook blocked the prompt"
        return "" if self.has_answered else NO_ANSWER

    def _count(self, result: Json) -> None:
        """Cost and modelUsage are totals of the session, with its subagents. `usage` is of this run, without them."""
        total = Usage.of(cost=result.get("total_cost_usd"))
        for model in as_dict(result.get("modelUsage")).values():
            total = total.plus(_claude_tokens(model, _SESSION_COUNTS))
        self.count_up_to(total)
        if not total.output_tokens:
            self.usage = self.usage.plus(_claude_tokens(result.get("usage"), _MESSAGE_COUNTS))
        self.unreported = Usage()

    def end_of_run(self) -> None:
        super().end_of_run()
        self.count_up_to(self.counted.plus(self.unreported))  # a resumed session's totals will include them

    def judge(self, code: int, stderr: str) -> Verdict:
        verdict = super().judge(code, stderr)
        if verdict.finish is Finish.NO_SUCH_MODE and _claude_mode(self.turn) != "auto":  # there is none to fall back on
            return verdict._replace(finish=Finish.FAILED)
        if verdict.finish is Finish.LIMIT and is_credible_reset(self.resets_at, time.time()):
            return verdict._replace(reset_at=self.resets_at)
        return verdict


class Claude(Engine):
    name = "claude"
    events = ClaudeEvents
    package = "@anthropic-ai/claude-code"
    sign_in = "run `claude` and sign in"
    # It ignores what a project's own settings allow, unless a person has opened that folder in it.
    remedy = "add it to permissions.allow in ~/.claude/settings.json, or choose a wider mode with CORTEX_CLAUDE_MODE"
    variables = (*Engine.variables, "MODE")
    own_variables = r"ANTHROPIC_\w+|CLAUDE_\w+"

    def _folder(self) -> Path:
        return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")

    def _state_file(self) -> Path:
        return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home(), ".claude.json")

    def own_files(self) -> Mapping[Path, Access]:
        """It would rewrite its state file through a new one beside it, in the home folder. It can do without."""
        files = {self._folder(): Access.WRITE}
        if self._state_file().parent == Path.home():
            files.update(dict.fromkeys(Path.home().glob(".claude.json*"), Access.READ))
        return files

    def settings_files(self) -> list[Path]:
        managed = ("/etc/claude-code", "/Library/Application Support/ClaudeCode")
        words = self.extra_args()
        given = [Path(word) for before, word in zip(words, words[1:]) if before == "--settings" and word[:1] != "{"]
        return [self._folder() / "settings.json", *(Path(place, "managed-settings.json") for place in managed), *given]

    def settings_text(self) -> str:
        servers: Json = {}
        with suppress(ValueError):
            servers = as_dict(as_dict(read_json(self._state_file())).get("mcpServers"))
        return f"{super().settings_text()}\n{json.dumps(servers)}"

    def cloud(self) -> str:
        variables: Json = dict(os.environ)
        for file in self.settings_files():
            with suppress(ValueError):
                variables.update(as_dict(parse_json(encode(peek(file))).get("env")))
        clouds = {"BEDROCK": "aws", "VERTEX": "google", "FOUNDRY": "azure"}
        return next((cloud for name, cloud in clouds.items() if is_yes(variables.get(f"CLAUDE_CODE_USE_{name}"))), "")

    def has_users_sandbox(self) -> bool:
        return any(map(_turns_sandbox_on, [*self.extra_args(), *map(peek, self.settings_files())]))

    def is_signed_in(self, probe: Probe) -> bool:
        status = probe(Program([self.program(), "auth", "status"]), PROBE_TIMEOUT_S)
        return not re.search(r'"loggedIn":\s*false', status.text)

    def obstacle(self) -> CwError | None:
        skips = self.setting("MODE") == "bypassPermissions" or "--dangerously-skip-permissions" in self.extra_args()
        if skips and SYSTEM.is_root() and os.environ.get("IS_SANDBOX") != "1":
            fix = "run cw as an ordinary user or, only inside a real sandbox, set IS_SANDBOX=1"
            return CwError("claude refuses to skip permissions as root", fix)
        return None

    def mcp_entry(self, repo: Path) -> McpEntry | None:
        return mcp_entry_in(self._state_file(), [os.path.realpath(repo), str(repo), repo.as_posix()])

    def invocation(self, turn: Turn) -> Invocation:
        mode = _claude_mode(turn)
        argv = [self.program(), "-p", "--output-format", "stream-json", "--verbose", "--permission-mode", mode]
        argv += option("--model", turn.model)
        argv += option("--effort", turn.effort)
        argv += option("--resume", turn.conversation.id)
        # Older versions pass over the pattern for any server's name.
        lifecycle = [f"mcp__{server}__{tool}" for server in ("*", MCP_NAME) for tool in LIFECYCLE_TOOLS]
        argv.append(f"--disallowedTools={','.join([*_CLAUDE_WITHHELD, *lifecycle])}")
        files = {}  # not arguments, as a task's text must not pass through a .cmd shim
        if settings := self._settings(turn):
            file = turn.scratch / "claude-settings.json"
            files[file] = encode(json.dumps(settings))
            argv += ["--settings", str(file)]
        if turn.mcp:
            file = turn.scratch / "claude-mcp.json"
            server = {"type": "http", "url": turn.mcp.url, "headers": turn.mcp.headers}
            files[file] = encode(json.dumps({"mcpServers": {MCP_NAME: server}}))
            argv += ["--mcp-config", str(file)]
        env = {"CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1"}  # one would keep it alive after its result
        # On SIGINT it still prints its result, with what it has spent.
        return Invocation([*argv, *self.extra_args()], env, encode(turn.prompt), files, stop_signal=SIGINT)

    def _settings(self, turn: Turn) -> Json:
        settings: Json = {}
        if _claude_mode(turn) == "acceptEdits":
            settings["permissions"] = {"allow": self._allowed(turn.test_command)}
        if turn.is_confined and any(map(_turns_sandbox_on, map(peek, turn.root.glob(".claude/settings*.json")))):
            settings["sandbox"] = {"enabled": False}  # the project's; inside ours it would fail every command
        return settings

    def _allowed(self, test_command: str) -> list[str]:
        """The hub's tools and the tests. claude judges each part of a compound command by itself."""
        parts = dict.fromkeys([test_command, *re.split(r"&&|\|\||[;|\n]", test_command)])
        commands = [re.sub(r"([\\()*])", r"\\\1", part.strip()) for part in parts if part.strip()]
        return [f"mcp__{MCP_NAME}", *(f"Bash({command})" for command in commands)]


# ==== codex ====
# uses: System interface; Confinement; Processes; Git; MCP entries; Usage; Engine interface

CODEX_RETRY_LIMIT = 12  # it gives up by itself after five, except without a network
CODEX_RETRY_SPAN_S = 180.0
_NO_SANDBOX = "danger-full-access"


def _codex_home() -> Path:
    return Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")


class CodexEvents(Events):
    rules = (
        (Finish.LOST_CONVERSATION, r"no rollout found"),
        (Finish.LIMIT, r"hit your (?:usage limit|spend cap)|quota exceeded|out of credits|your ChatGPT plan, upgrade"),
        (Finish.LOGIN, r"\b401\b|could not be refreshed|not logged in"),
        (Finish.BUSY, rf"exceeded retry limit|at capacity|high demand|stream disconnected|{NETWORK_TROUBLE}"),
    )
    one_model_limit = r"usage limit for \S"

    def __init__(self, turn: Turn, transcript: Transcript) -> None:
        super().__init__(turn, transcript)
        self.retries = 0  # in a row
        self.retrying_since = 0.0

    def read(self, event: Json) -> None:
        kind = event.get("type")
        if kind in ("item.started", "item.completed"):
            self._read_item(as_dict(event.get("item")), has_ended=kind == "item.completed")
        elif kind == "thread.started":
            self.session = as_text(event.get("thread_id"))
        elif kind == "turn.completed":
            self.succeeded = True
            self._count(as_dict(event.get("usage")))
            if "command_execution" in self.running_tools.values():
                self.unfinished = "a command was still running, and was ended"
            elif not self.has_answered:
                self.unfinished = NO_ANSWER
        elif kind == "turn.failed":
            self.succeeded = False
            self.error = as_text(as_dict(event.get("error")).get("message"))
            status = re.search(r"\bstatus:? ([45]\d\d)\b", self.error)
            self.http_status = int(status[1]) if status else 0
        elif kind == "error":
            self._read_retry(as_text(event.get("message")))

    def _read_retry(self, message: str) -> None:
        self.transcript.add(Entry.INFO, f"codex: {message}")
        if not self.retries:
            self.retrying_since = time.monotonic()
        self.retries += 1
        too_long = self.retries >= CODEX_RETRY_LIMIT or time.monotonic() - self.retrying_since > CODEX_RETRY_SPAN_S
        if too_long and message.startswith("Reconnecting"):
            self.early_verdict = Verdict(Finish.BUSY, message)

    def _read_item(self, item: Json, has_ended: bool) -> None:
        kind = item.get("type")
        if kind == "error":
            self.transcript.add(Entry.STDERR, as_text(item.get("message")))
            return
        self.retries = 0
        text = as_text(item.get("text")) if has_ended else ""
        if kind == "reasoning":
            self.said(text, Entry.THINKING)
        elif kind == "agent_message":
            self.said(text)
            if item.get("phase") == "commentary":  # it says what it is about to do
                self.has_answered = False
        elif kind == "todo_list":
            is_done = all(as_dict(step).get("completed") for step in as_list(item.get("items")))
            self.unfinished = "" if is_done else "its own plan has open steps"
        elif kind in ("command_execution", "file_change", "web_search"):
            self._read_tool(item, kind, has_ended)
        elif kind == "mcp_tool_call":
            self._read_tool(item, f"{item.get('server')}.{item.get('tool')}", has_ended)

    def _read_tool(self, item: Json, name: str, has_ended: bool) -> None:
        tool_id = str(item.get("id"))
        if tool_id not in self.running_tools:  # a quick one is reported only at its end
            paths = " ".join(as_text(as_dict(change).get("path")) for change in as_list(item.get("changes")))
            self.tool_started(tool_id, name, {"command": item.get("command") or item.get("query") or paths})
        if has_ended:
            error = as_text(as_dict(item.get("error")).get("message"))
            if item.get("status") == "declined" or "approval" in error:
                self.refused_tools.append(name)
            output = as_text(item.get("aggregated_output")) or error
            self.tool_ended(tool_id, output, failed=item.get("status") == "failed")

    def _count(self, total: Json) -> None:
        self.count_up_to(Usage.of(*map(total.get, ("input_tokens", "cached_input_tokens", "output_tokens"))))

    def end_of_run(self) -> None:
        """Until the turn completes, only its own record of the session has the totals."""
        super().end_of_run()
        if self.succeeded or not re.fullmatch(r"[\w-]+", self.session):
            return
        for record in _codex_home().glob(f"sessions/*/*/*/rollout-*-{self.session}.jsonl"):
            with suppress(OSError, ValueError), open(record, "rb") as file:
                file.seek(max(0, file_size(record) - MIB))
                for total in re.findall(rb'"total_token_usage": ?(\{[^{}]*\})', file.read())[-1:]:
                    self._count(parse_json(total))


class Codex(Engine):
    name = "codex"
    events = CodexEvents
    package = "@openai/codex"
    sign_in = "run `codex login`"
    remedy = "widen its sandbox with CORTEX_CODEX_ARGS"
    own_variables = r"OPENAI_\w+|CODEX_\w+|AZURE_OPENAI_\w+"
    sandboxes_itself = True

    def own_files(self) -> Mapping[Path, Access]:
        return {_codex_home(): Access.WRITE}

    def settings_files(self) -> list[Path]:
        of_system = [Path("/etc/codex", f"{name}.toml") for name in ("config", "managed_config", "requirements")]
        return [*of_system, _codex_home() / "config.toml"]

    def meaning_of(self, settings: str) -> str:
        return re.sub(r"(?m)^\[projects\..*\ntrust_level.*", "", settings).strip()

    def _settings_in_force(self) -> str:
        """Its config files less the profiles that are not in use, then the profile that is, then its arguments."""
        arguments = "\n".join(self.extra_args())
        text = re.sub(r"(?m)^\s*#.*", "", "\n".join(peek(file, CONFIG_LIMIT) for file in self.settings_files()))
        names = re.findall(r"""(?m)^\s*(?:profile\s*=\s*["']?|(?:-p|--profile)[=\n])([\w-]+)""", f"{text}\n{arguments}")
        tables = re.split(r"(?m)^(?=\s*\[)", text)
        in_force = [table for table in tables if not re.match(r"\s*\[profiles\.", table)]
        for name in names[-1:]:
            in_force += [table for table in tables if re.match(rf'\s*\[profiles\."?{name}[".\]]', table)]
            in_force.append(peek(_codex_home() / f"{name}.config.toml"))
        return "\n".join([*in_force, arguments])

    def _users_mode(self) -> str:
        """The sandbox mode or the permission profile that the user has chosen, if any."""
        choice = r"""(?m)(?:sandbox_mode\s*=\s*|default_permissions\s*=\s*|^(?:-s|--sandbox)[=\n])["':]*([\w-]+)"""
        settings = re.sub(
            r"(?m)^--(?:yolo|dangerously-bypass-approvals\S*)$", f"-s={_NO_SANDBOX}", self._settings_in_force()
        )
        return "".join(re.findall(choice, settings)[-1:])

    def has_users_sandbox(self) -> bool:
        if mode := self._users_mode():
            return mode != _NO_SANDBOX
        # Without its own sandbox, it would also let through the calls for which the user wants to be asked.
        tuned = r"""sandbox_workspace_write|allowed_sandbox_modes|approval_mode\s*=\s*["']?(?:prompt|writes)"""
        return bool(re.search(tuned, self._settings_in_force()))

    def _sandbox_options(self, turn: Turn) -> list[str]:
        """A flag would replace what the user has set, so each is given only where they have set nothing."""
        if self._users_mode():
            return []
        if turn.is_confined:  # its own could not start, and it would then edit nothing, and exit as a success
            return ["--sandbox", _NO_SANDBOX]
        settings = self._settings_in_force()
        options = ["--sandbox", "workspace-write"]
        if "network_access" not in settings:
            options += ["-c", "sandbox_workspace_write.network_access=true"]
        for place in () if "writable_roots" in settings else filter(Path.is_dir, turn.writable):
            options += ["--add-dir", str(place)]
        return options

    def _config(self) -> str:
        return peek(_codex_home() / "config.toml", CONFIG_LIMIT)

    def is_signed_in(self, probe: Probe) -> bool:
        if probe(Program([self.program(), "login", "status"]), PROBE_TIMEOUT_S).ok:
            return True
        # It says "Not logged in" with a working CODEX_API_KEY, and of providers that need no login.
        has_provider = re.search("model_provider|--oss", self._config() + self.setting("ARGS"))
        return bool(os.environ.get("CODEX_API_KEY") or has_provider)

    def mcp_entry(self, repo: Path) -> McpEntry | None:
        text = self._config()
        if MCP_NAME not in text.replace("\0", ""):  # one that was saved as UTF-16 should get its error
            return None
        if sys.version_info >= (3, 11):
            import tomllib

            try:
                entry = as_dict(tomllib.loads(text).get("mcp_servers")).get(MCP_NAME)
            except RecursionError:
                raise ValueError("it is nested too deeply") from None
        else:
            ran = run(Program([self.program(), "mcp", "get", MCP_NAME, "--json"]), PROBE_TIMEOUT_S)
            if not ran.ok and "No MCP server named" not in ran.err:
                raise ValueError(f"before Python 3.11 only codex can read it, and it said: {one_line(ran.why, 200)}")
            entry = parse_json(ran.out).get("transport") if ran.ok else {}
        return parse_mcp_entry(_codex_home() / "config.toml", as_dict(entry))

    def invocation(self, turn: Turn) -> Invocation:
        config = self._config()
        extra = self.extra_args()
        settings = ["approval_policy=never", "allow_login_shell=false"]  # a login shell can replace PATH
        if not re.search(r"\[windows\]|windows\.sandbox", config):  # with none, Windows gets read-only instead
            settings.append("windows.sandbox=unelevated")
        if turn.effort:
            settings.append(f"model_reasoning_effort={turn.effort}")
        settings += self._mcp_settings(turn.mcp, config)
        # Without -C a resumed session edits the folder in which it began.
        argv = [self.program(), "exec", "--json", "-C", str(turn.root), *self._sandbox_options(turn)]
        argv += [*as_options(settings), *option("-m", turn.model), *extra, *option("resume", turn.conversation.id), "-"]
        return Invocation(argv, stdin=encode(turn.prompt), stop_signal=SIGTERM)

    def _mcp_settings(self, mcp: McpAccess | None, config: str) -> list[str]:
        settings = []
        for name in dict.fromkeys(re.findall(r'(?m)^[ \t]*\[?mcp_servers\."?([\w-]+)"?[\]. =]', config)):
            # This replaces the user's own list, which must therefore be in it.
            table = re.search(rf'(?ms)^\s*\[mcp_servers\."?{name}"?\](.*?)(?=^\s*\[\w|\Z)', config)
            lists = re.findall(r"(?s)disabled_tools\s*=\s*\[(.*?)\]", table[1] if table else config)
            tools = [*re.findall(r"""["']([^"'\s]+)["']""", " ".join(lists)), *LIFECYCLE_TOOLS]
            settings.append(f"mcp_servers.{name}.disabled_tools={tools}")
        if not mcp:
            return settings
        ours = f"mcp_servers.{MCP_NAME}"
        # Ours would be merged into an entry of the same name, and codex refuses a bridge that has a URL.
        if re.search(rf"(?m)^[^#\n]*mcp_servers\W{{1,3}}{MCP_NAME}[^\w-]", config):
            settings.append(f"{ours}.enabled=false")
            ours += "-cw"
        settings += [f"{ours}.url={mcp.url}", f"{ours}.bearer_token_env_var={MCP_TOKEN_VARIABLE}"]
        settings.append(f"{ours}.default_tools_approval_mode=approve")  # or each call is refused, with exit 0
        return settings


# ==== gemini ====
# uses: System interface; Confinement; Processes; MCP entries; Reset times; Usage; Engine interface

_GEMINI_SETTINGS = ".gemini/settings.json"
_GEMINI_TRUST = {"GEMINI_CLI_TRUST_WORKSPACE": "true"}  # or it exits 55 in a new folder
_GEMINI_WITHHELD = ("enter_plan_mode", "ask_user")  # in plan mode every edit is refused, and the run is a success
_GEMINI_SIGNED_OUT = 41  # its exit code


def _parse_settings(file: Path) -> Json:
    comment = r'("(?:[^"\\]|\\.)*")|//[^\n]*|/\*[\s\S]*?\*/'  # gemini allows them
    return parse_json(encode(re.sub(comment, r"\1", peek(file)).strip() or "{}"))


class GeminiEvents(Events):
    rules = (
        (Finish.LOST_CONVERSATION, r"Error resuming session"),
        (Finish.LOGIN, r"API key not valid|invalid authentication credentials|API key expired|IneligibleTierError"),
        (Finish.BUSY, rf"fetch failed|{NETWORK_TROUBLE}"),
    )

    def read(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "init":
            self.session = as_text(event.get("session_id"))
        elif kind == "message" and event.get("role") == "assistant":
            self.said_piece(as_text(event.get("content")))
        elif kind == "tool_use":
            self.tool_started(event.get("tool_id"), event.get("tool_name"), event.get("parameters"))
            runs_on = as_dict(event.get("parameters")).get("is_background") is True
            self.unfinished = "its last command was still running, and was ended" if runs_on else ""
        elif kind == "tool_result":
            if as_dict(event.get("error")).get("type") in ("policy_violation", "tool_not_registered"):
                self.refused_tools.append(self.running_tools.get(str(event.get("tool_id")), "a tool"))
            self.tool_ended(event.get("tool_id"), as_text(event.get("output")), failed=event.get("status") == "error")
        elif kind == "error":  # such as a loop that it has broken off; its result may be a success all the same
            self.unfinished = as_text(event.get("message"))
            self.transcript.add(Entry.ERROR, f"gemini: {self.unfinished}")
        elif kind == "result":
            self._read_result(event)

    def _read_result(self, event: Json) -> None:
        self.succeeded = event.get("status") == "success"
        self.error = as_text(as_dict(event.get("error")).get("message")).partition("\n")[0] or self.unfinished
        if not self.has_answered:
            self.unfinished = self.unfinished or NO_ANSWER
        stats = as_dict(event.get("stats"))
        sent = as_number(stats.get("input_tokens"))
        output = as_number(stats.get("total_tokens")) - sent  # its output_tokens leaves out the thinking
        self.usage = Usage.of(sent, stats.get("cached"), output)

    def judge(self, code: int, stderr: str) -> Verdict:
        verdict = super().judge(code, stderr)
        if verdict.finish in (Finish.OK, Finish.UNFINISHED, Finish.LOST_CONVERSATION):
            return verdict
        if code == _GEMINI_SIGNED_OUT:
            return verdict._replace(finish=Finish.LOGIN)
        # It exits with the HTTP status, of which only Windows keeps more than the last 8 bits.
        status = {known % 256: known for known in (401, 402, 403, 408, 429, 500, 502, 503, 504)}.get(code % 256)
        reset_at = reset_time(verdict.detail, time.time())
        if status == 429 and "TerminalQuotaError" in stderr:  # every 429 speaks of quota; only a real limit has this
            return Verdict(Finish.LIMIT, verdict.detail, reset_at, self.turn.model or "*")
        if status:
            return Verdict(finish_of_status(status), verdict.detail, reset_at if status == 402 else 0)
        return verdict


class Gemini(Engine):
    name = "gemini"
    events = GeminiEvents
    package = "@google/gemini-cli"
    sign_in = "run `gemini` and sign in"
    remedy = "allow it in gemini's settings or policies"
    starts_to_check = True
    own_variables = r"GEMINI_\w+|GOOGLE_API_KEY"

    def settings_files(self) -> list[Path]:
        return [Path(os.environ.get("GEMINI_CLI_HOME") or Path.home(), _GEMINI_SETTINGS)]

    def own_files(self) -> Mapping[Path, Access]:
        return {self.settings_files()[0].parent: Access.WRITE}

    def _user_settings(self) -> Json:
        with suppress(ValueError):
            return _parse_settings(self.settings_files()[0])
        return {}

    def cloud(self) -> str:
        login = as_dict(as_dict(self._user_settings().get("security")).get("auth")).get("selectedType")
        is_used = is_yes(os.environ.get("GOOGLE_GENAI_USE_VERTEXAI")) or login in (
            "vertex-ai",
            "compute-default-credentials",
        )
        return "google" if is_used else ""

    def has_users_sandbox(self) -> bool:
        chosen = as_dict(self._user_settings().get("tools")).get("sandbox")
        choices = (os.environ.get("GEMINI_SANDBOX"), as_dict(chosen).get("enabled") if as_dict(chosen) else chosen)
        return any(map(is_yes, choices)) or not {"-s", "--sandbox"}.isdisjoint(self.extra_args())

    def is_signed_in(self, probe: Probe) -> bool:
        """Started with no prompt, in an empty folder: in a project it would run that project's hooks and servers."""
        empty = make_private_folder(worker_home() / f".probe-{os.getpid()}")
        try:
            return (
                probe(Program([self.program()], empty, _GEMINI_TRUST, b""), PROBE_TIMEOUT_S).code != _GEMINI_SIGNED_OUT
            )
        finally:
            remove_if_empty(empty, worker_home(), Path.home() / ".cortex")

    def mcp_entry(self, repo: Path) -> McpEntry | None:
        return mcp_entry_in(self.settings_files()[0])

    def invocation(self, turn: Turn) -> Invocation:
        extra = self.extra_args()
        argv = [self.program(), "--output-format", "stream-json"]
        if not any(re.match(r"-y$|--yolo|--approval-mode", word) for word in extra):
            argv += ["--approval-mode", "yolo"]
        argv += [*option("-m", turn.model), *option("--resume", turn.conversation.id), *extra]
        # The signal is for itself alone: signalled with its group, it leaves its tool running.
        return Invocation(argv, _GEMINI_TRUST, encode(turn.prompt), lent_file=self._settings(turn), stop_signal=SIGTERM)

    def _settings(self, turn: Turn) -> tuple[str, bytes] | None:
        """It has no flags for MCP or to withhold a tool, so the project's settings must say it, if they can be read."""
        try:
            settings = _parse_settings(turn.root / _GEMINI_SETTINGS)
        except ValueError:
            return None  # gemini will say what is wrong with them
        tools = as_dict(settings.get("tools"))
        settings["tools"] = {**tools, "exclude": [*as_list(tools.get("exclude")), *_GEMINI_WITHHELD, *LIFECYCLE_TOOLS]}
        if turn.mcp:
            server = {"httpUrl": turn.mcp.url, "headers": turn.mcp.headers}
            settings["mcpServers"] = {MCP_NAME: server, **as_dict(settings.get("mcpServers"))}
        return _GEMINI_SETTINGS, encode(json.dumps(settings))


# ==== agy ====
# uses: System interface; Confinement; Processes; MCP entries; Usage; Engine interface

AGY_ARGUMENT_LIMIT = 12_000  # Windows allows 32,767 characters in all, and quoting can double the prompt
_AGY_EFFORTS = ("high", "medium", "low", "xhigh", "max")  # in the order in which one is chosen for a bare name
_AGY_LOG = "agy.log"


def _without_effort(model: str) -> str:
    """A model's id ends in its effort."""
    family, _, last = model.rpartition("-")
    return family if last in _AGY_EFFORTS else model


class AgyEvents(Events):
    rules = (
        (Finish.LIMIT, r"quota (?:reached|exceeded|exhausted)|exhausted your|credits balance is too low"),
        (Finish.LOGIN, r"authentication (?:required|failed|expired)|log back in|verify your account|please sign in"),
        (Finish.LOST_CONVERSATION, r"conversation\b.*\bnot found"),
        (Finish.FAILED, r"timeout waiting for response|invalid model"),
        (Finish.BUSY, rf"RESOURCE_EXHAUSTED|{NETWORK_TROUBLE}"),
    )

    def read(self, event: Json) -> None:
        kind = as_text(event.get("event"))
        body = as_dict(event.get(kind))
        self.session = as_text(event.get("conversation_id") or body.get("conversation_id")) or self.session
        if kind == "step_update":
            self._read_step(body)
        elif kind == "result":
            self._read_result(body)

    def _read_step(self, step: Json) -> None:
        index = str(step.get("step_index"))
        has_ended = step.get("state") != "ACTIVE"
        if step.get("step_type") == "agent_response":
            self.said_piece(as_text(step.get("text_delta")))
            if has_ended:
                self.end_of_text()
        elif step.get("step_type") == "tool":
            info = as_dict(step.get("tool_info"))
            if index not in self.running_tools:
                self.tool_started(index, step.get("tool_name"), info.get("parameters"))
            if has_ended:
                error = as_text(as_dict(info.get("error")).get("message"))
                self.tool_ended(index, error, failed=step.get("state") == "ERROR")

    def _read_result(self, result: Json) -> None:
        self.end_of_text()
        self.succeeded = result.get("status") == "SUCCESS"
        self.last_message = as_text(result.get("response")) or self.last_message
        self.error = as_text(result.get("error")).partition("\n")[0]
        usage = as_dict(result.get("usage"))
        cached = as_number(usage.get("cache_read_tokens"))  # not in its input; its output has the thinking
        self.count_up_to(Usage.of(as_number(usage.get("input_tokens")) + cached, cached, usage.get("output_tokens")))
        denied = map(as_dict, as_list(result.get("denied_actions")))
        self.refused_tools = [as_text(action.get("display_name") or action.get("action")) for action in denied]

    def judge(self, code: int, stderr: str) -> Verdict:
        if "--mode auto is not available" in stderr:
            self.remedy = "this account has no auto mode: set CORTEX_AGY_MODE=accept-edits"
        if "print timeout after" in stderr:
            return Verdict(Finish.STOPPED, "agy gave up at its own time limit")
        if self.succeeded is None and not self.acts and not stderr:  # then only its log can tell why
            problems = re.findall(r"(?im)^.*\b(?:error|quota)\b.*", peek(self.turn.scratch / _AGY_LOG, MIB))
            self.last_message = f"(it printed nothing; its log ends: {problems[-1]})" if problems else ""
        verdict = super().judge(code, stderr)
        if verdict.finish is Finish.FAILED and self.turn.conversation.id:  # it may be repeating an earlier turn's error
            return verdict._replace(finish=Finish.LOST_CONVERSATION)
        if not self.turn.model or "credits" in verdict.detail:
            return verdict
        family = _without_effort(self.turn.model)  # a quota holds for every effort
        return verdict._replace(scope=f"{family}*" if family == self.turn.model else f"{family}-*")


class Agy(Engine):
    name = "agy"
    events = AgyEvents
    sign_in = "run `agy` once in a terminal and sign in"
    remedy = "add a rule to permissions.allow in agy's settings.json, or set CORTEX_AGY_SKIP_PERMISSIONS=1 to allow all"
    variables = (*Engine.variables, "MODE", "SKIP_PERMISSIONS")
    may_be_silent = True
    takes_mcp = False
    own_variables = r"GEMINI_\w+|GOOGLE_API_KEY|AGY_\w+|ANTIGRAVITY_\w+"

    def __init__(self) -> None:
        self.listed: list[str] = []  # the models that it last said it has

    def own_files(self) -> Mapping[Path, Access]:
        return {Path.home() / ".gemini": Access.WRITE}

    def settings_files(self) -> list[Path]:
        return [Path.home() / ".gemini" / name for name in ("antigravity-cli/settings.json", "config/mcp_config.json")]

    def has_users_sandbox(self) -> bool:
        in_settings = re.search(r'"enableTerminalSandbox"\s*:\s*true', peek(self.settings_files()[0]))
        return bool(in_settings) or "--sandbox" in self.extra_args()

    @property
    def install_hint(self) -> str:
        return "see https://antigravity.google/cli"

    def is_signed_in(self, probe: Probe) -> bool:
        ran = probe(Program([self.program(), "models"]), 3 * PROBE_TIMEOUT_S)
        if not ran.ok:
            return not re.search(r"(?i)authentication|(?:sign|log(?: back)?) in", f"{ran.text}\n{ran.err}")
        self.listed = list(dict.fromkeys(re.findall(r"(?m)^([a-z0-9][a-z0-9.-]*)(?:\t|\r?$)", ran.text)))
        return bool(self.listed)

    def models(self) -> list[str]:
        """A route may name a model with or without its effort."""
        offered = list(dict.fromkeys([*self.listed, *map(_without_effort, self.listed)]))
        return split_list(self.setting("MODELS")) or offered or ["*"]

    def mcp_entry(self, repo: Path) -> McpEntry | None:
        files = (Path.home() / ".gemini" / folder / "mcp_config.json" for folder in ("antigravity", "config"))
        return next(filter(None, map(mcp_entry_in, files)), None)

    def mcp_advice(self, url: str) -> str:
        entry = {"serverUrl": url, "headers": {"Authorization": "Bearer YOUR_KEY"}}
        return f"put this in ~/.gemini/config/mcp_config.json:\n{json.dumps({'mcpServers': {MCP_NAME: entry}})}"

    def runs_commands(self) -> bool:
        return self.setting("MODE") == "auto" or self.setting("SKIP_PERMISSIONS") == "1"

    def _model_options(self, turn: Turn) -> list[str]:
        """agy refuses an --effort that differs from the one in the model's id."""
        if turn.model and not self.listed:
            self.is_signed_in(run)
        family = _without_effort(turn.model)
        for name in (f"{family}-{turn.effort}", turn.model, *(f"{family}-{level}" for level in _AGY_EFFORTS)):
            if name in self.listed:
                return ["--model", name]
        if family != turn.model:
            return ["--model", turn.model]
        return option("--model", turn.model) + option("--effort", turn.effort)

    def invocation(self, turn: Turn) -> Invocation:
        log = turn.scratch / _AGY_LOG
        options = ["--output-format", "stream-json", "--mode", self.setting("MODE") or "accept-edits"]
        options += ["--add-dir", str(turn.root), "--log-file", str(log)]
        # Its own default is five minutes, after which it exits as a success. Our timers come first.
        options += ["--print-timeout", "604800s"]
        if self.setting("SKIP_PERMISSIONS") == "1":
            options.append("--dangerously-skip-permissions")
        options += [*self._model_options(turn), *option("--conversation", turn.conversation.id), *self.extra_args()]
        files = {log: b""}
        stdin = None
        usage = run(Program([self.program(), "--help"]), PROBE_TIMEOUT_S)
        is_shim = (which(self.program()) or "").lower().endswith((".cmd", ".bat"))
        if "--input-format" in usage.text + usage.err:
            message = {"role": "user", "content": [{"type": "text", "text": turn.prompt}]}
            stdin = encode(json.dumps({"event": "user", "message": message}) + "\n")
            options += ["--input-format", "stream-json"]
        elif is_shim or len(turn.prompt) > AGY_ARGUMENT_LIMIT:
            file = turn.scratch / "task.md"
            files[file] = encode(turn.prompt)
            options = ["-p", f"Read all of {file} and do as it says.", *options, "--add-dir", str(file.parent)]
        else:
            options = ["-p", turn.prompt, *options]
        return Invocation([self.program(), *options], stdin=stdin, files=files, stop_signal=SIGTERM)


# ==== All engines ====
# uses: Processes; Engine interface; claude; codex; gemini; agy

# In the order in which they are preferred.
ENGINES: Mapping[str, Engine] = {engine.name: engine for engine in (Agy(), Claude(), Codex(), Gemini())}
# Those whose configs can name the hub for cw itself, in the order in which they are believed.
DISCOVERY_ORDER = tuple(ENGINES[engine.name] for engine in (Claude, Codex, Agy))


def installed_engines(wanted: Iterable[str], env: Mapping[str, str] = os.environ) -> list[str]:
    return [name for name in wanted if which(ENGINES[name].program(env))]


def need_engine(wanted: Sequence[str], env: Mapping[str, str]) -> list[str]:
    installed = installed_engines(wanted, env)
    if not installed:
        hints = "; ".join(f"{name}: {ENGINES[name].install_hint}" for name in wanted)
        raise CwError(f"no engine is installed among those wanted: {', '.join(wanted)}", hints)
    return installed


# ######## TASK ########
#
# One task, from its start to its outcome. This part knows nothing of the hub's frames or of the terminal: whoever
# runs a task is an `Observer`. Read `work_on`, in the section Pipeline, first.
#
# - An *attempt* is one go at a task. A *round* is a turn of the engine with the commit and the tests after it. A
#   *review round* is an attempt that follows a rejection.
# - A `Slot` is a folder in use: its lock, its stored state and its one worktree. One process has one slot and runs
#   one task at a time, as orphans, tags and `SECRETS` belong to the whole process.
# - The `Worktree` is a repository of its own, which borrows the clone's objects. All that a task does with git ends
#   with the task. We take back only objects, and every commit of ours is made, searched and pushed from the clone.
# - A task's code (setup, the engine, tests and hooks) runs only through its `Job`. The `Sandbox` goes around that, and
#   around our own git in the worktree. Only the machine's owner can widen it, with *grants*.
# - The `Change` is the engine's work. What is wrong with it is a returned `Fault`; an exception is for what keeps an
#   attempt from going on. The commit is made first, and that commit is tested.
# - Tests see exactly the commit, plus what setup makes for it. `Setup` keeps an install only while that holds, the
#   `TestBed` sets all else aside, and the `Tester` decides whose fault a red run is. A `Plan` says what to run.
# - Work is never lost. The *journal* is written before the engine starts, and while it has an entry the worktree is
#   not cleaned. It is cleared only when the work is on the origin or is *kept*, which `cw status` lists.

# ==== Tasks ====
# uses: Git; Pull requests

TASK_ID = r"[A-Za-z0-9_-]{1,128}"


class Review(NamedTuple):
    by: str
    verdict: str
    feedback: str


class Task(NamedTuple):
    id: str
    key: str  # the lead's name for it, if any
    title: str
    branch: str
    base: str
    attempt: int = 1
    description: str = ""
    files: Sequence[str] = ()
    engine: str = ""
    model: str = ""
    effort: str = ""
    reviews: Sequence[Review] = ()  # the rejections, oldest first
    handoff_note: str = ""  # from an engine that met its limit
    handoff_commit: str = ""
    setup_command: str | None = None  # None leaves it to the machine and the project
    test_command: str | None = None
    allow_empty: bool = False
    resumed: bool = False  # this very attempt was cut off before

    @property
    def short_id(self) -> str:
        return self.id.removeprefix("task_")[:8] or self.id

    @property
    def label(self) -> str:
        return one_line(self.key, 60) or self.short_id

    @property
    def ref_key(self) -> str:
        """The key as the hub writes it in a branch name."""
        key = re.sub(r"\.+", ".", re.sub(r"[^A-Za-z0-9._-]+", "-", self.key[:100]))
        return re.sub(r"(?:\.lock|[.-])+$", "", key).lstrip(".-") or self.short_id

    @property
    def subject(self) -> str:
        title = redact(self.title).strip().partition("\n")[0]
        return defuse(shorten(redact_for_sharing(" ".join(f"{self.label}: {title}".split())), 200))


# Letters that Unicode neither takes apart nor names after a plain one.
_SPELLINGS = {"ß": "ss", "þ": "th", "ð": "d", "ə": "e", "ŋ": "ng", "ĸ": "k"}


def _spelt_out(letter: str) -> str:
    import unicodedata

    pattern = r"LATIN SMALL (?:LETTER|LIGATURE) (?:DOTLESS |OPEN |TURNED )?([A-Z]{1,2})(?: |$)"
    named_after = re.match(pattern, unicodedata.name(letter, ""))
    return _SPELLINGS.get(letter) or (named_after[1].lower() if named_after else letter)


def slug(title: str, spell_out: bool) -> str:
    """A title as part of a branch name. The hub drops letters such as đ; we can spell them out."""
    import unicodedata

    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", title[:500])).lower()
    if spell_out:
        text = "".join(map(_spelt_out, text))
    return re.sub(r"[^a-z0-9]+", "-", text).strip("-")[:40].rstrip("-")


def check_task(task: Task) -> None:
    """Refuse text that would be more than text in a ref or on a command line."""
    for role, name in (("branch", task.branch), ("base branch", task.base)):
        if not is_branch_name(name):
            raise CwError(f"the {role} {name!r:.100} is not a usable branch name", "give the task another")
    if task.branch.casefold() == task.base.casefold():
        fix = "give the task a branch of its own"
        raise CwError(f"the task's branch is its base branch, {task.base}, and cw never pushes to that", fix)
    for role, value in (("model", task.model), ("effort", task.effort)):
        if not re.fullmatch(r"(?:[A-Za-z0-9][\w.:/@\[\]+-]{0,200})?", value, re.ASCII):
            raise CwError(f"the {role} {value!r:.100} is not a usable name", "correct the task's route")


# ==== Outcomes ====
# uses: Usage; Tasks


class Status(Enum):
    """How an attempt ended. The first three judge the task; after the others it is still to be done."""

    COMPLETED = "completed"
    REVIEW = "review"  # a person must look, and no failure is counted
    FAILED = "failed"
    HANDOFF = "handoff"  # the engine met a limit
    LOGGED_OUT = "logged-out"  # the engine cannot answer
    DECLINED = "declined"  # the machine is at fault
    INTERRUPTED = "interrupted"


JUDGED = (Status.COMPLETED, Status.REVIEW, Status.FAILED)


class Fault(NamedTuple):
    """Why a change cannot be called completed."""

    error: str  # for the lead, with the cause first
    request: str = ""  # what to ask of the engine, if it may be able to mend it
    status: Status = Status.FAILED
    blocks_push: bool = False  # the commit must stay on this machine


class StepResult(NamedTuple):
    """What came of a command of the project's."""

    command: str = ""
    failure: str = ""  # such as "exit 1"; empty if it passed
    output: str = ""  # the end of it
    cause: str = ""  # the line that best says why it failed
    timed_out: bool = False
    refusal: CwError | None = None  # by the sandbox, with the flag that grants it
    failing: frozenset[str] = frozenset()  # the tests that it names
    ran_nothing: bool = False  # it says that it ran no test

    def explain(self, what: str, fix: str = "") -> CwError:
        """For a hook, whose command says nothing."""
        if self.refusal:
            return CwError(joined("\n", f"{what} failed: {self.refusal.message}", self.cause), self.refusal.fix)
        return CwError(with_cause(f"{what} failed", self.output or self.failure), fix)

    def describe(self, what: str) -> str:
        """A refusal is only inferred, so the cause stands beside it."""
        why = joined("\n", str(self.refusal or ""), self.cause)
        return joined(": ", f"{what} failed ({self.failure})", why) + f"\n$ {one_line(self.command, 200)}"

    def describe_with_output(self, what: str) -> str:
        return joined("\n", self.describe(what), last_lines(self.output, 40, 3000))


class Outcome:
    """What came of an attempt. It is filled in as the attempt goes, so that an early end finds all that is known."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.status = Status.FAILED
        self.error = ""  # the cause, unless it completed
        self.summary = ""  # the engine's own words
        self.notes: list[str] = []  # ours
        self.tests = StepResult()  # of the last run; with no command if there was none
        self.base_commit = ""
        self.branch = ""  # set, with the commit, once that is on the branch
        self.commit = ""
        self.pull_url = ""
        self.compare_url = ""  # where to open a pull request, if we could not
        self.kept = ""  # where the work is, if not on the branch
        self.usage = Usage()
        self.earlier_usage = Usage()  # of the task's other attempts on this machine
        self.conversation = Conversation()
        self.started = time.time()
        self.steps: dict[str, float] = {}  # seconds
        # The rest is for an attempt that hands its task back.
        self.obstacle = ""  # the error in brief, as the reason for which the agent or its engine takes no task
        self.bounced = False  # nobody is charged, and the task may soon return
        self.unfit_at = ""  # the base's commit, if nothing could be done on it here
        self.must_rest = False  # and that holds for every task
        self.reset_at = 0.0  # of the engine's limit
        self.scope = ""  # the models that it holds for
        self.handoff_note = ""

    @property
    def link(self) -> str:
        return self.pull_url or self.compare_url

    @property
    def task_usage(self) -> Usage:
        return self.earlier_usage.plus(self.usage)

    def _other_notes(self) -> list[str]:
        return [note for note in dict.fromkeys(self.notes) if note not in self.error]

    def full_summary(self) -> str:
        """A review opens with its reason: the lead's notice of it looks like that of a success."""
        reason = self.error if self.status is Status.REVIEW else ""
        return paragraphs(reason, self.summary, *self._other_notes())

    def full_error(self) -> str:
        """The hub shows the lead 200 characters and keeps 4,000: the cause, the link, the tests' end."""
        start = shorten(joined("\n", self.error, self.link, self.kept, *self._other_notes()), 3000)
        return f"{start}\n{last_lines(self.tests.output, 60, 3800 - len(start))}".rstrip()


# ==== History ====
# uses: Usage; Tasks; Outcomes


class Memory(NamedTuple):
    """What a later attempt needs to know of an earlier one. It is not shown."""

    conversation: Conversation = Conversation()
    failure: str = ""
    bounced: bool = False
    crashed: bool = False
    unfit_at: str = ""
    reset_at: float = 0.0


class PastAttempt(NamedTuple):
    """A line of history.jsonl."""

    task_id: str = ""
    key: str = ""
    title: str = ""
    attempt: int = 0
    status: str = ""  # a Status, unless a later version wrote it
    engine: str = ""
    model: str = ""
    error: str = ""
    branch: str = ""
    commit: str = ""
    link: str = ""
    kept: str = ""
    started_at: str = ""
    seconds: float = 0.0
    steps: Mapping[str, float] = {}
    usage: Usage = Usage()
    memory: Memory = Memory()
    unknown: Mapping[str, Any] = {}

    @staticmethod
    def of(outcome: Outcome) -> PastAttempt:
        task = outcome.task
        failure = outcome.full_error() if outcome.status is Status.FAILED else ""
        return PastAttempt(
            task_id=task.id,
            key=task.label,
            title=one_line(task.title, 200),
            attempt=task.attempt,
            status=outcome.status.value,
            engine=task.engine,
            model=task.model,
            error=shorten(redact(outcome.error), 2000),
            branch=outcome.branch,
            commit=outcome.commit,
            link=outcome.link,
            kept=outcome.kept,
            started_at=iso_time(outcome.started),
            seconds=round(sum(outcome.steps.values()), 3),
            steps={name: round(seconds, 3) for name, seconds in outcome.steps.items()},
            usage=outcome.usage,
            memory=Memory(outcome.conversation, failure, outcome.bounced, False, outcome.unfit_at, outcome.reset_at),
        )

    def to_json(self) -> Json:
        """As `--json` shows it."""
        shown = {key: None if value == "" else value for key, value in write_record(self).items() if key != "memory"}
        return {**shown, "usage": self.usage.to_json()}


def record_attempt(folder: Folder, attempt: PastAttempt) -> None:
    line = json.dumps(map_text({**attempt.to_json(), "memory": write_record(attempt.memory)}, redact))
    append_rotating(folder / "history.jsonl", line + "\n", HISTORY_LIMIT)


def record_crash(folder: Folder, outcome: Outcome) -> None:
    outcome.status = Status.INTERRUPTED
    outcome.error = "cw was killed, or the machine went down"
    attempt = PastAttempt.of(outcome)
    record_attempt(folder, attempt._replace(memory=attempt.memory._replace(crashed=True)))


def read_history(folders: Iterable[Folder], holding: str = "", newest: int = 0) -> list[tuple[Folder, PastAttempt]]:
    """The recorded attempts, oldest first. `holding`, a text, and `newest`, a count, spare the parsing of the rest."""
    found = []
    for folder in folders:
        text = "\n".join(peek(folder / name, 2 * HISTORY_LIMIT) for name in ("history.jsonl.1", "history.jsonl"))
        lines = [line for line in text.split("\n") if line and holding in line]
        for line in lines[-newest:]:
            with suppress(ValueError):  # a line that a crash cut short
                found.append((folder, read_record(PastAttempt, parse_json(encode(line)))))
    return sorted(found, key=lambda item: item[1].started_at)


class Past(NamedTuple):
    """What this machine remembers of a task's earlier attempts."""

    failure: str = ""  # of the last one that was judged
    conversation: Conversation = Conversation()
    usage: Usage = Usage()
    bounces: int = 0  # from this agent, since then
    crashes: int = 0  # in a row
    resting_until: float = 0.0  # the end of the limit that the last one met, on the same engine


def recall(folder: Folder, task: Task) -> Past:
    past = Past()
    if task.attempt == 1 and not task.resumed:
        return past
    for where, attempt in read_history(all_folders(), f'"taskId": "{task.id}"'):
        memory = attempt.memory
        if attempt.status in (status.value for status in JUDGED):
            past = past._replace(failure=memory.failure, bounces=0)
        elif memory.bounced and where.name == folder.name:
            past = past._replace(bounces=past.bounces + 1)
        if memory.conversation.id:
            past = past._replace(conversation=memory.conversation)
        past = past._replace(
            usage=past.usage.plus(attempt.usage),
            crashes=past.crashes + 1 if memory.crashed else 0,
            resting_until=memory.reset_at if attempt.engine == task.engine else 0,
        )
    return past


def was_unfit_for(folder: Folder, task: Task, base: str) -> bool:
    """Whether the task has gone back from here once already. For `cw run`, that is the same title on the same base."""
    for _, attempt in read_history([folder]):
        if attempt.memory.unfit_at:
            is_rerun = (attempt.title, attempt.memory.unfit_at) == (one_line(task.title, 200), base)
            if attempt.task_id == task.id or (folder.is_run_slot and is_rerun):
                return True
    return False


# ==== The Node worker ====
# uses: This system; Tasks

# All that we know of the hub's own worker, whose agents we take over with their folders. Its start.json, worker.pid
# and worker.stop are as ours.
NODE_LAUNCHER_MARK = "cortex-worker.mjs"


def is_node_worker(pid: int) -> bool:
    """It takes no lock, and a pid alone proves nothing: it may be another program's by now."""
    return bool(re.search(r"worker\S*\.m?js\b.* start\b|(?i:\\node\.exe)$", SYSTEM.describe_process(pid)))


def take_over_node_state(state: Json) -> Json:
    """Its state.json has room for one unsent outcome, where ours has a list."""
    ours = {key: value for key, value in state.items() if key not in ("unconfirmed", "engineGroup")}
    unsent = as_dict(state.get("unconfirmed")).get("msg")
    return {"outbox": [unsent], **ours} if unsent else ours


def is_node_subject(task: Task, subject: str) -> bool:
    """It writes no trailer, so its commits are known by their subjects."""
    return bool(re.match(rf"(?:WIP )?{re.escape(task.key or task.id[:8])}: ", subject))


def node_worktrees(folder: Folder) -> list[Path]:
    """It keeps a task's worktree, named after the task, when it could not push."""
    found = (pointer.parent for pointer in folder.worktree.parent.glob("*/.git"))
    return sorted(path for path in found if path != folder.worktree)


# ==== Kept work ====
# uses: Git

KEPT_REFS = "refs/cortex/kept"
PUSHED_KEPT_FOR_S = 7 * 24 * 3600


class KeptKind(Enum):
    UNPUSHED = "unpushed"  # it has passed the commit hooks and the search for secrets
    DRAFT = "draft"
    PUSHED = "pushed"
    SECRET = "secret"
    ASIDE = "aside"
    FOLDER = "folder"
    WORKTREE = "worktree"


BUILT_ON = (KeptKind.UNPUSHED, KeptKind.DRAFT, KeptKind.PUSHED)  # by a later attempt
_KEPT_WORDS = {
    KeptKind.UNPUSHED: "not pushed",
    KeptKind.DRAFT: "a draft that a hook or the origin has not accepted, or that has conflict markers",
    KeptKind.PUSHED: "also on the origin",
    KeptKind.SECRET: "holds a secret, so it is never pushed or built on",
    KeptKind.ASIDE: "a stash or a side branch",
    KeptKind.FOLDER: "a whole folder, which git could not take in",
    KeptKind.WORKTREE: "the worktree of an interrupted task; the next start saves it",
}


class Kept(NamedTuple):
    """Work that is not on its task's branch. Its ref is KEPT_REFS/agent/task id/kind/key-attempt."""

    where: str  # the ref, or the folder
    kind: KeptKind
    task_id: str = ""
    name: str = ""
    commit: str = ""
    when: float = 0

    @staticmethod
    def of_ref(ref: str, commit: str, when: str = "") -> Kept:
        task_id, kind_name, name = ref.split("/")[-3:]
        # One that a later version made is safest where nothing builds on it or deletes it.
        kind = next((kind for kind in KeptKind if kind.value == kind_name), KeptKind.ASIDE)
        return Kept(ref, kind, task_id, name, commit, int(when or 0))

    def describe(self) -> str:
        place = f"branch cx-kept/{self.name}" if self.kind is KeptKind.PUSHED else self.where
        return f"{place} ({_KEPT_WORDS[self.kind]})"

    def to_json(self) -> Json:
        place = {"where": self.where, "commit": self.commit or None}
        return {**place, "taskId": self.task_id, "kind": self.kind.value, "text": self.describe()}


def ref_name(folder: Folder) -> str:
    return folder.name.replace(".", "%")  # git allows dots in some places only


def list_kept(folder: Folder, repo: Path | None) -> list[Kept]:
    layout = "--format=%(refname) %(objectname) %(committerdate:unix)"
    listing = Git(repo).run("for-each-ref", layout, f"{KEPT_REFS}/{ref_name(folder)}").text if repo else ""
    refs = [Kept.of_ref(*line.split(" ")) for line in listing.splitlines()]
    return refs + [Kept(str(path), KeptKind.FOLDER, name=path.name) for path in sorted(folder.path.glob("kept/*"))]


# ==== Linked worktrees ====
# uses: Clone

# cw 0.1.0 and the Node worker made theirs with `git worktree add`. We only save the work in them, and clear them away.


def linked_git_folder(clone: Clone, path: Path) -> Path | None:
    """The folder that a linked worktree has inside the clone's .git. None if this is no such worktree."""
    pointer = re.fullmatch(r"gitdir: (.+)\s*", peek(path / ".git"))
    if not pointer:
        return None
    folder = Path(os.path.normpath(path / pointer[1]))
    return folder if (folder / "HEAD").is_file() and is_inside(folder, clone.common / "worktrees") else None


def linked_record(path: Path) -> Path:
    """In it, 0.1.0 noted the refs that it made in the clone for a task. A branch has the commit that it began at."""
    return path.with_name(f".{path.name}.json")


def retire_linked_worktree(clone: Clone, path: Path) -> None:
    """Take out of the clone all that a linked worktree at this path put there, whether or not its files exist."""
    borrowed: Json = {}
    with suppress(ValueError):
        borrowed = as_dict(as_dict(read_json(linked_record(path))).get("borrowed"))
    layout = "--format=%(refname) %(objectname) %(worktreepath)."
    ours = []
    for line in clone.git("for-each-ref", layout, *borrowed).splitlines() if borrowed else ():
        ref, commit, place = line[:-1].split(" ", 2)
        is_ours = is_inside(Path(place), path) if place else borrowed.get(ref) in ("", commit)
        if ref in borrowed and is_ours:  # after a crash the user may have taken the branch over
            ours.append(ref)
    # Never through `git worktree prune`, which would drop the user's entries too.
    pointer = os.path.normcase(os.path.join(os.path.realpath(path), ".git"))
    for entry in list(clone.common.glob("worktrees/*")):
        if os.path.normcase(os.path.realpath(entry / peek(entry / "gitdir").strip())) == pointer:
            remove_tree(entry)
            remove_if_empty(entry.parent)
    clone.git.delete_refs(ours)
    remove_tree(linked_record(path))


# ==== A task's git config ====
# uses: Git; Clone; Remote addresses

# Keys that tell of the clone itself: its layout, its disk, the user's branches and remotes, and files to include,
# which git has already read for us.
_OF_THE_CLONE = (
    r"core\.(?:bare|worktree|repositoryformatversion|filemode|ignorecase|sparsecheckout\w*|hookspath)$"
    r"|extensions\.(?!objectformat$|partialclone$)|include(?:if)?\.|branch\.|index\.sparse$"
    r"|remote\.(?!origin\.(?:promisor|partialclonefilter|proxy|uploadpack|lfsurl)$)"
)
_CREDENTIAL_KEYS = (
    r"credential\.|http\.(?:.*\.)?(?:extraheader|cookiefile)$|url\.\w+://[^/]*@"
    r"|(?!transcrypt\.).*(?:token|pass|password|secret)$"  # its filter reads the password from the file alone
)
_LIST_KEYS = r".*\.(?:insteadof|event|ignorerevsfile|helper|extraheader)$"  # of any other, only the last value counts
_OF_EVERY_TASK = (
    ("core.repositoryformatversion", "1"),
    ("core.bare", "false"),
    ("core.logallrefupdates", "true"),  # the reflog is how we find a commit that the engine has moved away from
    ("core.longpaths", "true"),
    ("core.splitindex", "false"),  # the index alone is carried from task to task
    ("core.sparsecheckout", "false"),
    ("core.fsmonitor", ""),
    ("gc.auto", "0"),
    ("maintenance.auto", "false"),
    ("commit.gpgsign", "false"),  # we sign, from the clone
    ("tag.gpgsign", "false"),
)
_NO_PUSH_URL = "only-cw-pushes://origin"


def disk_settings(folder: Path) -> dict[str, str]:
    """What git would find if it made a repository here. The clone's config tells of the clone's disk."""
    probe = folder / ".Probe"
    remove_tree(probe)
    probe.touch(0o600)
    try:
        ignores_case = os.path.exists(folder / ".probe")
        before = probe.stat().st_mode
        with suppress(PermissionError):
            probe.chmod(before ^ stat.S_IXUSR)
        keeps_modes = probe.stat().st_mode == before ^ stat.S_IXUSR
    finally:
        probe.unlink()
    settings = {"core.ignorecase": str(ignores_case).lower(), "core.filemode": str(keeps_modes).lower()}
    if keeps_modes:  # such a disk has links too; on the others it is the user's choice
        settings["core.symlinks"] = "true"
    return settings


def _hooks_path(clone: Clone, config: GitConfig) -> str:
    """A folder of hooks inside the clone stands for the same place in the worktree."""
    given = config.get("core.hookspath")
    folder = Path(os.path.normpath(clone.path / os.path.expanduser(given)))
    if not given or folder == clone.common / "hooks":
        return ".git/hooks"
    return folder.relative_to(clone.path).as_posix() if folder.is_relative_to(clone.path) else str(folder)


def origin_address(clone: Clone) -> str:
    """As a task sees it: with no password, and not relative to the clone."""
    url = clone.origin_url
    return strip_credentials(url) if ":" in url else os.path.normpath(clone.path / os.path.expanduser(url))


def task_config(clone: Clone, config: GitConfig, disk: Mapping[str, str]) -> GitConfig:
    """The clone's effective config, so that one included for its folder counts too; less what is not a task's."""
    left_out = re.compile(f"{_OF_THE_CLONE}|{_CREDENTIAL_KEYS}")
    entries = [(key, value and strip_credentials(value)) for key, value in config.entries if not left_out.match(key)]
    entries += [*_OF_EVERY_TASK, *disk.items()]
    if config.has("core.hookspath"):  # only then, as tools such as pre-commit refuse to install beside one
        entries.append(("core.hookspath", _hooks_path(clone, config)))
    if config.has("lfs.storage"):
        entries.append(("lfs.storage", "lfs"))
    if clone.origin_url:
        entries.append(("remote.origin.url", origin_address(clone)))
        entries.append(("remote.origin.fetch", "+refs/heads/*:refs/remotes/origin/*"))
        entries.append(("remote.origin.pushurl", _NO_PUSH_URL))
    # `git config` refuses to set a key that a file has twice.
    distinct = {(key, re.match(_LIST_KEYS, key) and value): (key, value) for key, value in entries}
    return GitConfig(list(distinct.values()))


def credentials_of(clone: Clone, config: GitConfig) -> GitConfig:
    """What `task_config` leaves out, for the steps that fetch: LFS files, submodules, dependencies."""
    entries = [entry for entry in config.entries if re.match(_CREDENTIAL_KEYS, entry[0])]
    # git still reads the user's global file, and would use a header or a helper twice. An empty one clears the list.
    entries[:0] = [(key, "") for key in dict(entries) if key.endswith((".helper", ".extraheader"))]
    for key, value in config.entries:
        if value and value != strip_credentials(value) and key != "remote.origin.url":
            entries.append((key, value))
    if strip_credentials(clone.origin_url) != clone.origin_url:
        site = re.sub(r"(//[^/]*/).*", r"\1", clone.origin_url)
        entries.append((f"url.{site}.insteadof", strip_credentials(site)))
    return GitConfig(entries)


# ==== Tags ====
# uses: Git


class Tags(NamedTuple):
    """The clone's tags, ready for a task's repository, whose builds may take their version from them.

    The user may delete one and run `git gc` while a task uses it. A ref for each would be slow to make, so the tag
    objects are copied into a pack, and one commit has all tagged commits as its parents.
    """

    packed_refs: str = ""
    pin: str = ""  # that commit
    key: str = ""  # changes whenever a tag does


TAG_PACK = ("tags.pack", "tags.idx")


def _pack_tags(git: Git, cache: Path, key: str) -> Tags:
    layout = "--format=%(refname) %(objectname) %(objecttype) %(*objectname) %(*objecttype)"
    lines = []
    tag_objects = []
    commits = {}
    for row in git.lines("for-each-ref", layout, "refs/tags"):
        ref, target, kind, *peeled = row.rstrip(" ").split(" ")
        commit, commit_kind = peeled or (target, kind)
        if commit_kind == "commit":
            lines.append(f"{target} {ref}\n")
            commits[commit] = f"parent {commit}\n"
            tag_objects += [f"{target}\n"] if peeled else []
    if not commits:
        return Tags(key=key)
    for name in TAG_PACK:
        remove_tree(cache / name)
    with open_private(cache / TAG_PACK[0], "wb") as pack:
        git.stream("pack-objects", "--quiet", "--stdout", stdin=encode("".join(tag_objects)), out=pack.write)
    git("index-pack", str(cache / TAG_PACK[0]))
    tree = git.resolve(f"{next(iter(commits))}^{{tree}}")
    signature = "cw <cw@localhost> 0 +0000"
    text = f"tree {tree}\n{''.join(commits.values())}author {signature}\ncommitter {signature}\n\nTags in use\n"
    return Tags("".join(lines), git("hash-object", "-t", "commit", "-w", "--stdin", stdin=encode(text)), key)


def read_tags(git: Git, cache: Path) -> Tags:
    listing = git.output("for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    if not listing:
        return Tags()
    with suppress(ValueError):
        known = read_record(Tags, as_dict(read_json(cache / "tags.json")))
        if known.key == digest(listing) and git.resolve(f"{known.pin}^{{commit}}"):
            return known
    tags = _pack_tags(git, cache, digest(listing))
    write_json(cache / "tags.json", write_record(tags))
    return tags


# ==== A task's git folder ====
# uses: Git; Clone; Tags


class Names(NamedTuple):
    """The only refs, beside the tags, that a task's repository has. The user's branches and stash are not there."""

    branch: str = ""  # the one that is checked out; with none, HEAD is detached
    base: str = ""
    base_commit: str = ""
    remote_commit: str = ""  # of the origin's branch of that name, if there is one

    def refs(self, head: str, has_origin: bool) -> dict[str, str]:
        refs = {f"refs/heads/{self.branch}": head} if self.branch else {}
        # git cannot have both cx and cx/T1.
        collides = self.branch.startswith(f"{self.base}/") or self.base.startswith(f"{self.branch}/")
        if self.base and not collides:
            refs[f"refs/heads/{self.base}"] = self.base_commit
        if self.base and has_origin:
            refs[f"refs/remotes/origin/{self.base}"] = self.base_commit
        if self.remote_commit and has_origin:
            refs[f"refs/remotes/origin/{self.branch}"] = self.remote_commit
        return refs


def _put(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)
    file.write_bytes(os.fsencode(text))


def write_config(folder: Path, config: GitConfig) -> None:
    _put(folder / "config", config.to_text())


def make_git_folder(folder: Path, clone: Clone, config: GitConfig) -> None:
    """An empty repository that can read the clone's objects. Written by hand, in a tenth of the time of `git init`."""
    import shutil

    remove_tree(folder)
    _put(folder / "objects" / "info" / "alternates", (clone.common / "objects").as_posix() + "\n")
    write_config(folder, config)
    _put(folder / "HEAD", "ref: refs/heads/none\n")
    (folder / "refs").mkdir()
    (folder / "info").mkdir()
    for name in ("info/exclude", "info/attributes"):
        if text := peek(clone.common / name):
            _put(folder / name, text)
    for name in ("git-crypt", "crypt"):  # what the filters of git-crypt and transcrypt need
        if (clone.common / name).is_dir():
            shutil.copytree(clone.common / name, folder / name)


def is_git_folder_of(folder: Path, clone: Clone) -> bool:
    """False once the engine has deleted it, or put a repository of its own making in its place."""
    return (clone.common / "objects").as_posix() in peek(folder / "objects" / "info" / "alternates")


def copy_shallow_list(folder: Path, clone: Clone) -> None:
    """The commits at which a shallow clone's history ends."""
    (folder / "shallow").unlink(missing_ok=True)
    if text := peek(clone.common / "shallow", CONFIG_LIMIT):
        _put(folder / "shallow", text)


def write_refs(folder: Path, clone: Clone, names: Names, head: str, tags: Tags, tag_cache: Path) -> None:
    for name in ("refs", "logs"):
        remove_tree(folder / name)
    for name in ("refs/heads", "refs/tags", "objects/pack"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    refs = names.refs(head, bool(clone.origin_url))
    lines = [f"{refs[ref]} {ref}\n" for ref in sorted(refs, key=os.fsencode)]  # the tags sort after these
    _put(folder / "packed-refs", "".join(["# pack-refs with: sorted \n", *lines, tags.packed_refs]))
    _put(folder / "HEAD", f"ref: refs/heads/{names.branch}\n" if names.branch else f"{head}\n")
    if names.base and clone.origin_url:
        _put(folder / "refs/remotes/origin/HEAD", f"ref: refs/remotes/origin/{names.base}\n")
    for name in TAG_PACK if tags.pin else ():
        link_or_copy(tag_cache / name, folder / "objects" / "pack" / f"pack-{name}")
    copy_shallow_list(folder, clone)


def hook_files(clone: Clone) -> list[Path]:
    return sorted(path for path in clone.common.glob("hooks/*") if path.suffix != ".sample")


def copy_hooks(folder: Path, clone: Clone) -> None:
    """Call this after the checkout, as a hook may be a link to one of the project's files."""
    import shutil

    (folder / "hooks").mkdir(exist_ok=True)
    for hook in hook_files(clone):
        copy = folder / "hooks" / hook.name
        if hook.is_symlink() and (copy.parent / os.readlink(hook)).exists():
            copy.symlink_to(os.readlink(hook))
        elif hook.is_symlink():  # it may look for its helpers beside its target
            copy.symlink_to(os.path.realpath(hook))
        elif hook.is_dir():
            shutil.copytree(hook, copy, symlinks=True)
        elif hook.is_file():
            shutil.copy(hook, copy)


# ==== Recycling ====
# uses: Git; Clone; Kinds of project

_CHECKOUT_CONFIG = r"core\.(?!hookspath)|filter\.|lfs\.(?!repositoryformat|http)|attr\.|index\.|extensions\."


def read_clock(folder: Path) -> int:
    """The file system's own time, which is what it will stamp files with."""
    os.utime(folder)
    return folder.stat().st_mtime_ns


def _new_folder_mode(parent: Path) -> int:
    probe = parent / ".mode"
    remove_tree(probe)
    probe.mkdir()
    mode = stat.S_IMODE(probe.stat().st_mode)
    probe.rmdir()
    return mode


def checkout_rules(root: Path, clone: Clone, config: GitConfig) -> str:
    """A digest of all that decides the bytes and modes of a checkout, apart from the commit."""
    settings = [entry for entry in config.entries if re.match(_CHECKOUT_CONFIG, entry[0])]
    usual = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git", "attributes")
    files = (Path(os.path.expanduser(config.get("core.attributesfile") or usual)), clone.common / "info" / "attributes")
    return digest(settings, [peek(file) for file in files], _new_folder_mode(root.parent), clone.common)


def delete_what_changed(root: Path, since: int, spared: Iterable[str]) -> None:
    """Delete each file that is not as a checkout left it at that time, so that git writes it again.

    Whatever has changed since, in content, mode or kind, has a later ctime. git's own look would miss new line ends,
    most changes of mode, and a FIFO or a .git among the files.
    """
    folder_mode = _new_folder_mode(root.parent)
    usual_modes = {stat.S_IFREG | folder_mode & 0o666, stat.S_IFREG | folder_mode & 0o777}
    folders = [long_path(root)]
    thinned = set()
    skipped = {long_path(root / entry) for entry in spared}
    for folder in folders:  # grows
        if stat.S_IMODE(os.lstat(folder).st_mode) != folder_mode:
            os.chmod(folder, folder_mode)
        for entry in [entry for entry in os.scandir(folder) if entry.path not in skipped]:
            info = entry.stat(follow_symlinks=False)
            # A tool builds again only if a build file is newer than its last build, whose output is deleted here.
            is_untouched = info.st_ctime_ns < since and info.st_mtime_ns < since and entry.name not in BUILD_FILES
            if is_untouched and (info.st_mode in usual_modes or stat.S_ISLNK(info.st_mode)):
                continue
            if is_real_folder(info) and entry.name != ".git":
                folders.append(entry.path)
            else:
                remove_tree(entry.path)
            if not is_untouched:
                thinned.add(entry.path)
    # git lists no stranger inside a submodule, which must be empty to be set up again.
    remove_if_empty(*(Path(folder) for folder in reversed(folders) if folder in thinned))


# ==== A task's environment ====
# uses: Processes; Clone

# With or without a sandbox: the shell that started cw was set up for the user's clone, and not for the worktree.

# Each would put an install or a build elsewhere, or join the user's terminal sessions.
_OF_THE_USERS_SHELL = ("VIRTUAL_ENV", "PYTHONHOME", "UV_PROJECT_ENVIRONMENT", "CARGO_TARGET_DIR", "TMUX", "TMUX_PANE")
# With hard links, an edit inside one install would be an edit to the cache, and to every other install.
_FOR_OWN_INSTALLS = {"POETRY_VIRTUALENVS_IN_PROJECT": "true", "PIPENV_VENV_IN_PROJECT": "1", "UV_LINK_MODE": "copy"}
_OWN_PROGRAMS = (".venv/bin", ".venv/Scripts", "node_modules/.bin")


def pnpm_variables(root: Path, name: str, value: str) -> dict[str, str]:
    """Before version 11 it reads only npm's variables, of which npm itself complains."""
    variables = {f"pnpm_config_{name}": value}
    if (root / "pnpm-lock.yaml").exists() or (not (root / "package-lock.json").exists() and which("pnpm")):
        variables[f"npm_config_{name}"] = value
    return variables


def _place_in(clone: Clone, entry: str) -> Path | None:
    """Where in the clone a value of the environment leads, if it does."""
    if not os.path.isabs(entry) or "\n" in entry:
        return None
    for path in (entry, os.path.realpath(entry)):  # a virtual environment's python is a link that leads out again
        if path.startswith(str(clone.path)) and (place := Path(os.path.normpath(path))).is_relative_to(clone.path):
            homes = [home for home in (Path.home(), worker_home()) if is_inside(home, clone.path)]
            return None if any(is_inside(place, home) for home in homes) else place.relative_to(clone.path)
    return None


def _is_environment_of(clone: Clone, programs: str) -> bool:
    """Whether a folder on PATH is that of a Python environment, wherever it lies, that imports from the clone."""
    prefix = Path(programs).parent
    is_conda = str(prefix) == os.environ.get("CONDA_PREFIX") and os.environ.get("CONDA_DEFAULT_ENV") != "base"
    if not is_conda and not os.path.exists(prefix / "pyvenv.cfg"):
        return False
    folders = [*prefix.glob("lib/python*/site-packages"), prefix / "Lib/site-packages"]
    files = (file for folder in folders for name in ("*.pth", "__editable__*.py") for file in folder.glob(name))
    return any(re.search(rf"{re.escape(str(clone.path))}(?![\w.-])", peek(file)) for file in files)


def is_only_in_clone(program: str, clone: Clone) -> bool:
    """Whether it is on our PATH, and not on a task's."""
    path = which(program)
    if not path or not (_place_in(clone, path) or _is_environment_of(clone, os.path.dirname(path))):
        return False
    kept = [
        entry for entry in os.get_exec_path() if not _place_in(clone, entry) and not _is_environment_of(clone, entry)
    ]
    return not which(program, kept)


def in_task_environment(program: Program, root: Path, clone: Clone, temp: Path) -> Program:
    env = {**_FOR_OWN_INSTALLS, **pnpm_variables(root, "package_import_method", "clone-or-copy")}
    for name, value in os.environ.items():
        entries = value.split(os.pathsep)
        if name == "PATH":
            entries = [entry for entry in entries if not _is_environment_of(clone, entry)]
            entries[:0] = [str(root / folder) for folder in _OWN_PROGRAMS]
        moved = [str(root / place) if (place := _place_in(clone, entry)) else entry for entry in entries]
        if os.pathsep.join(moved) != value and name not in _OF_THE_USERS_SHELL:
            env[name] = os.pathsep.join(moved)
    env.update(TMPDIR=str(temp), TMUX_TMPDIR=str(temp))
    withheld = [*program.withheld, *_OF_THE_USERS_SHELL]
    if (root / "poetry.lock").exists():  # Poetry installs into whichever environment is active
        withheld.append("CONDA_PREFIX")
    env = {name: value for name, value in env.items() if name not in withheld}
    return program._replace(env={**env, **program.env}, withheld=withheld)


# ==== What the sandbox closes ====
# uses: Confinement; Clone; Package caches; Engine interface; A shell line as the engine; All engines

# docs/security.md has these as a table. Each is under the home folder.
_FOR_FETCHING = (".ssh", ".netrc", ".git-credentials", ".config/git/credentials", ".config/gh", ".config/glab-cli")
_CLOUDS = {"aws": (".aws", r"AWS_\w+"), "google": (".config/gcloud", r"GOOGLE_\w+"), "azure": (".azure", r"AZURE_\w+")}
_FOR_NOBODY = (
    *(".gnupg", ".kube", ".pypirc", ".pgpass", ".my.cnf", ".vault-token", ".terraform.d/credentials.tfrc.json"),
    *(".local/share/keyrings", ".local/share/kwalletd", ".password-store", ".config/op", ".config/1Password"),
    *(".mozilla", ".thunderbird", ".config/google-chrome", ".config/chromium", ".config/BraveSoftware"),
    *(".config/microsoft-edge", "snap/firefox", "snap/chromium", ".var/app", "Library/Cookies"),
    *("Library/Application Support/Google/Chrome", "Library/Application Support/Firefox"),
    *(".bash_history", ".zsh_history", ".local/share/fish/fish_history", ".python_history", ".psql_history"),
    *(".cursor", ".codeium", ".config/Code", ".config/Cursor", ".cortex/worker"),
)
_OF_THE_FORGE = r"(?:GH|GITHUB|GL|GITLAB|GLAB|GITEA|BITBUCKET)_\w+"
_TO_THE_USERS_KEYS = ("SSH_AUTH_SOCK", "SSH_AGENT_PID", "GIT_ASKPASS", "GPG_AGENT_INFO")
_NEVER_WITHHELD = r"(?i)\w*PROXY|\w*(?:INDEX(?:_URL)?|REGISTRY)|GIT_CONFIG_\w+"  # although they may hold a password
_NAMING_FILES = (".npmrc", ".yarnrc.yml")  # yarn dies, and pnpm drops the file, if a variable in it is not set


class Role(Enum):
    """What a process is for, which decides what it gets."""

    FETCH = auto()  # setup, and our own git before the engine has run
    ENGINE = auto()
    CHECK = auto()  # tests, hooks, and our own git after that


def private_places(role: Role, engine: Engine | None) -> dict[Path, Access]:
    """The secrets of the home folder, and what a process gets of each."""
    home = Path.home()
    for_fetching = [home / name for name in (*_FOR_FETCHING, *(folder for folder, _ in _CLOUDS.values()))]
    for_fetching += filter(None, [first_place("$GH_CONFIG_DIR|$XDG_CONFIG_HOME/gh")])
    hidden = [worker_home(), *(home / name for name in _FOR_NOBODY), *filter(None, [first_place("$GNUPGHOME")])]
    hidden += [path for other in ENGINES.values() for path in other.own_files()]
    places = dict.fromkeys(hidden, Access.HIDE)
    places.update(dict.fromkeys(for_fetching, Access.READ if role is Role.FETCH else Access.HIDE))
    if engine:
        places.update(engine.own_files())
        if cloud := engine.cloud():
            places[home / _CLOUDS[cloud][0]] = Access.WRITE  # it renews its login there
    return places


def _is_secret_variable(name: str, value: str) -> bool:
    by_name = re.search(SECRET_NAME, name.upper()) and not re.search(HARMLESS_NAME, name.upper())
    return bool(by_name or SECRETS.found_in(value)) and not re.fullmatch(_NEVER_WITHHELD, name)


def named_for_registries(*folders: Path) -> set[str]:
    return set(re.findall(r"\$\{(\w+)", "".join(peek(folder / name) for folder in folders for name in _NAMING_FILES)))


def private_variables(role: Role, engine: Engine | None, clone: Clone) -> set[str]:
    """Those that a process does not get. We cannot know which keys the tool of an `--exec` line needs."""
    if role is Role.FETCH or isinstance(engine, ShellEngine):
        return set()
    secrets = {name for name, value in os.environ.items() if _is_secret_variable(name, value)}
    of_services = "|".join([_OF_THE_FORGE, *(other.own_variables for other in ENGINES.values())])
    credentials = {name for name in secrets if re.fullmatch(of_services, name)}
    if not engine:
        return {*credentials, *_TO_THE_USERS_KEYS, "DBUS_SESSION_BUS_ADDRESS"}
    cloud = engine.cloud()
    own = joined("|", engine.own_variables, cloud and _CLOUDS[cloud][1])
    in_settings = set(re.findall(r"\w+", engine.settings_text())) if secrets else set()  # for a server or a provider
    private = credentials | (secrets - named_for_registries(Path.home(), clone.path))
    return {*(name for name in private - in_settings if not re.fullmatch(own, name)), *_TO_THE_USERS_KEYS}


# ==== Sandbox ====
# uses: Confinement; Landlock; Processes; Git; Clone; Package caches; Engine interface; A task's environment;
#       What the sandbox closes

SANDBOX_MODES = ("auto", "require", "off")


class Grants(NamedTuple):
    """What the machine's owner has said of the sandbox. Nothing that a task brings can add to it."""

    mode: str = "auto"
    write: Sequence[str] = ()
    read: Sequence[str] = ()
    variables: Sequence[str] = ()
    given_with: str = "cw run …"  # the command that takes more, as a message should name it


def _real_paths(places: Mapping[Path, Access]) -> dict[str, Access]:
    return {os.path.realpath(place): access for place, access in places.items() if os.path.exists(place)}


class Sandbox:
    """Says what each of a task's processes may touch. A step that fails in it is never run again outside."""

    def __init__(self, grants: Grants) -> None:
        self.grants = grants
        self.failure = "" if grants.mode == "off" else CONFINER.obstacle()  # or, later, that of the self-test
        self.variables: dict[
            tuple[Role, Engine | None], set[str]
        ] = {}  # asked once, as an engine can edit its settings
        self.users_choice: dict[Engine, bool] = {}  # likewise
        self.places: dict[tuple[Role, Engine | None], dict[str, Access]] = {}

    @property
    def is_on(self) -> bool:
        """Where it is required and does not work, nothing starts."""
        return self.grants.mode == "require" or (self.grants.mode == "auto" and not self.failure)

    @property
    def status(self) -> str:
        return "off" if self.grants.mode == "off" else self.failure or "on"

    def confines(self, role: Role, engine: Engine | None = None) -> bool:
        if not engine:
            return self.is_on and not CONFINER.is_for_engines_only
        if engine not in self.users_choice:
            self.users_choice[engine] = engine.has_users_sandbox()
        has_own = self.users_choice[engine] or (engine.sandboxes_itself and CONFINER.is_for_engines_only)
        return self.is_on and not has_own

    def look_again(self) -> None:
        """Before a task: tools may have been installed, and keys made, since the last."""
        self.places = {}

    def writable(self) -> list[Path]:
        for place in map(Path, self.grants.write):
            if not place.exists():
                with suppress(OSError):
                    place.mkdir(parents=True)
        return [*package_caches(), *map(Path, self.grants.write)]

    def _of_machine(self, role: Role, engine: Engine | None) -> dict[str, Access]:
        for place, access in engine.own_files().items() if engine else ():
            if access is Access.WRITE:
                with suppress(OSError):
                    make_private_folder(place)
        scratch = filter(None, map(first_place, ["$TMPDIR", *CONFINER.scratch_places]))
        places = dict.fromkeys([*scratch, *self.writable()], Access.WRITE)
        places[Path.home()] = Access.READ  # it may lie in a temporary folder
        return _real_paths({**places, **private_places(role, engine)})

    def policy(self, role: Role, engine: Engine | None, root: Path, clone: Clone) -> Policy:
        if (role, engine) not in self.places or role is Role.ENGINE:
            self.places[role, engine] = self._of_machine(role, engine)
        of_task = {clone.path: Access.READ, clone.common: Access.READ, clone.common / "config": Access.HIDE}
        of_task[root] = Access.WRITE
        of_task.update(dict.fromkeys(map(Path, self.grants.write), Access.WRITE))
        policy = Policy({**self.places[role, engine], **_real_paths(of_task)}, spares_others=role is Role.ENGINE)
        for path in _real_paths(dict.fromkeys(map(Path, self.grants.read), Access.READ)):
            policy.paths[path] = max(policy.access(path), Access.READ)
        return policy

    def withheld(self, role: Role, engine: Engine | None, clone: Clone) -> set[str]:
        if not self.is_on:
            return set()
        if (role, engine) not in self.variables:
            private = private_variables(role, engine, clone).intersection(os.environ)
            self.variables[role, engine] = private.difference(self.grants.variables)
        return self.variables[role, engine]

    def seal(self, program: Program, role: Role, engine: Engine | None, root: Path, clone: Clone) -> Program:
        withheld = self.withheld(role, engine, clone)
        stand_ins = dict.fromkeys(withheld & named_for_registries(Path.home(), root), "withheld") if withheld else {}
        policy = self.policy(role, engine, root, clone) if self.confines(role, engine) else None
        env = {**stand_ins, **program.env}
        return program._replace(env=env, withheld=[*program.withheld, *withheld], policy=policy)

    def adjustments(self, role: Role, root: Path, config: GitConfig, temp: Path) -> dict[str, str]:
        """The variables without which common tools would not work inside."""
        if not self.is_on:
            return {}
        env = pnpm_variables(root, "store_dir", str(pnpm_store()))  # or it silently makes a store in the worktree
        env["CHROME_CONFIG_HOME"] = str(temp)
        if role is Role.FETCH:
            if not (config.has("core.sshcommand") or {"GIT_SSH", "GIT_SSH_COMMAND"}.intersection(os.environ)):
                env["GIT_SSH_COMMAND"] = "ssh -o ControlMaster=no"  # it could not make the socket, and would give up
            return env
        # The tests may make repositories of their own, for which the user's global config holds.
        without_keys = {"commit.gpgsign": "false", "tag.gpgsign": "false", "credential.helper": ""}
        env.update(GitConfig([entry for entry in without_keys.items() if config.has(entry[0])]).to_environment())
        if "XDG_RUNTIME_DIR" not in self.grants.variables:
            env["XDG_RUNTIME_DIR"] = str(temp)
        return env


# ==== Refusals ====
# uses: Confinement; Processes; Sandbox

# Landlock's own log needs root. So a refusal is known by what the refused program has said.
_DENIED = r"(?i)(?:^|[:\]])\s*(?:permission denied(?! \(publickey)|operation not permitted)"
_BARE_DENIAL = r"(?i)\W*(?:\w+:\s*)?permission denied \(os error \d+\)\s*"  # Rust's, whose subject stands above it
_NO_COMPLAINT = r"""\s*(?:at |File "|from |Traceback|ok \d|✓|✔|PASS)|.*\bSKIP"""  # a stack frame, or a test's name
_PATH = r"""['"`‘]((?:~|\.\.)?/[^'"`’\n]+)['"`’]|(?<![\w/.:>-])((?:~|\.\.)?/[^\s:'"`,;()]+)"""
_NEEDS_PRIVILEGES = r"(?i)bwrap: |sudo: .*(?:no new privileges|effective uid)|newuidmap|cannot clone: Operation"
_SEARCHED_LINES = 50


class Refusal(NamedTuple):
    what: str
    flag: str = ""  # that grants it; with none, it will not happen again
    first: str = ""  # what a person must do before that

    def fix(self, grants: Grants) -> str:
        return joined(", then ", self.first, f"{grants.given_with} {self.flag}")


def _as_typed(path: str) -> str:
    import shlex

    home = os.path.realpath(Path.home())
    return f"~/{shlex.quote(os.path.relpath(path, home))}" if path.startswith(f"{home}/") else shlex.quote(path)


def _denied_paths(lines: Sequence[str], root: Path) -> Iterator[tuple[str, str]]:
    """Each with the line that names it."""
    for number in [number for number, line in enumerate(lines) if re.search(_DENIED, line)][:_SEARCHED_LINES]:
        first = max(0, number - 4) if re.fullmatch(_BARE_DENIAL, lines[number]) else number
        for line in reversed(lines[first : number + 1]):
            found = re.findall(_PATH, re.sub(r"^/\S+: (?=.*: )", "", line))  # less the name of the speaker
            for quoted, bare in reversed(found):
                yield os.path.realpath(root / os.path.expanduser(quoted or bare)), line
            if found:
                break


def _refusal_to_write(path: str, line: str, policy: Policy) -> Refusal | None:
    existing = next(place for place in map(str, (Path(path), *Path(path).parents)) if os.path.lexists(place))
    folder = os.path.dirname(existing)
    floors = policy.floors()
    what = f"to write {_as_typed(path)}"
    if not os.access(existing, os.W_OK):
        return None
    if policy.access(path) is Access.WRITE:
        closed = existing if existing != path else folder
        if floors.get(closed, Access.WRITE) is Access.WRITE or os.path.isdir(path):
            return None
        why = f"{_as_typed(closed)} takes no new file, as it holds a secret, your home folder or the clone"
        return Refusal(f"{what}: {why}", "--sandbox off")
    if existing == path or existing not in floors:
        return Refusal(
            what, f"--allow {_as_typed(existing if os.path.isdir(existing) or folder in floors else folder)}"
        )
    # A grant of the folder above would not let it take a new entry. A missing grant is made as a folder.
    grant = os.path.join(existing, Path(path).relative_to(existing).parts[0])
    is_folder = grant != path or re.search(r"(?i)dir\b|director|folder|cache", line)
    return Refusal(
        what, f"--allow {_as_typed(grant)}", "" if is_folder else f"if it is a file, `touch {_as_typed(path)}`"
    )


def _refusal_of(path: str, line: str, policy: Policy, since: float) -> Refusal | None:
    """Only where the policy forbids what the user's own permissions allow."""
    access = policy.access(path)
    if access is Access.HIDE and os.path.lexists(path):
        typed = _as_typed(path)
        return Refusal(f"to read {typed}", f"--allow-read {typed}") if os.access(path, os.R_OK) else None
    is_granted_alone = policy.floors().get(os.path.dirname(path)) is Access.HIDE
    if is_granted_alone and os.path.isfile(path) and changed_at(Path(path)) > since * 1e9:
        return Refusal(f"to read {_as_typed(path)}, which was replaced while the step ran")  # a rule binds one inode
    return _refusal_to_write(path, line, policy)


def find_refusal(output: str, program: Program, withheld: Collection[str], since: float) -> Refusal | None:
    """What the sandbox kept from a program that began at that time and has failed, as far as its output shows."""
    lines = [line[:2000] for line in output.split("\n") if not re.match(_NO_COMPLAINT, line[:2000])]
    output = "\n".join(lines)
    if program.policy and program.cwd:
        for path, line in _denied_paths(lines, program.cwd):
            if refusal := _refusal_of(path, line, program.policy, since):
                return refusal._replace(what=f"the sandbox refused {refusal.what}")
        if re.search(_NEEDS_PRIVILEGES, output):
            return Refusal("sudo, podman and other sandboxes cannot run in the sandbox", "--sandbox off")
    if "SSH_AUTH_SOCK" in withheld and "denied (publickey" in output:
        return Refusal("the sandbox withheld the ssh agent", "--allow-env SSH_AUTH_SOCK --allow-read ~/.ssh")
    for name in sorted(withheld):
        if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", output):
            return Refusal(f"the sandbox withheld {name}", f"--allow-env {name}")
    return None


# ==== Worktree ====
# uses: Processes; Git; Clone; Origin; Engine interface; Kept work; Linked worktrees; A task's git config; Tags;
#       A task's git folder; Recycling; A task's environment; What the sandbox closes; Sandbox

_PINS = "refs/cortex/pins"
_TEMP_PREFIX = "cw-"


class _Record(NamedTuple):
    """What is known of a worktree. If it is torn or missing, the worktree is made anew."""

    commit: str = ""  # of the last checkout
    clock: int = 0  # the file system's, just after that
    rules: str = ""
    refs: Sequence[str] = ()  # that the clone has only for the sake of a task
    installing: str = ""  # the commit for which setup ahead is under way
    temp: str = ""  # the task's temporary folder
    spared: Sequence[str] | None = None  # what setup made, if that can serve the next task


class Worktree:
    """One recycled worktree. After `check_out` it has the files of a fresh one, and those that it was told to spare.

    Its .git is written anew for each task. Beside it lies a folder of ours, the *sidecar*, with its record, the
    index as it was after the checkout, and the clone's tags.
    """

    def __init__(self, folder: Folder, clone: Clone, sandbox: Sandbox, path: Path | None = None) -> None:
        self.folder = folder
        self.sandbox = sandbox
        self.owner = Owner(folder)
        self.clone = clone._replace(git=Git(clone.path, self.owner.tag("git")))
        self.origin = Origin(self.clone)
        self.path = path or folder.worktree
        self.sidecar = self.path.with_name(f".{self.path.name}")
        self.config = GitConfig()  # the clone's, as of `look_at_clone`
        self.tags = Tags()
        self.disk: Mapping[str, str] = {}
        self.branch = ""  # that is checked out
        self.shows = ""  # the git tree that its files are known to be, if any
        self.is_scrubbed = False
        self.is_trusted = False  # nothing but setup has run since its .git was written
        # Asked before any task has run, as what is linked must write to the clone, and so cannot be confined.
        self.is_linked = bool(linked_git_folder(clone, self.path))
        self.temp_folder: Path | None = None
        self.has_kept_work = False  # since this object was made
        self.record = _Record()
        with suppress(ValueError):
            self.record = read_record(_Record, as_dict(read_json(self.sidecar / "record.json")))

    # -- Its repository --

    @property
    def git_env(self) -> dict[str, str]:
        # Without its .git, git would climb to whatever repository the home folder is in.
        return {**GIT_ENV, "GIT_CEILING_DIRECTORIES": str(self.path.parent)}

    @property
    def credentials(self) -> dict[str, str]:
        return credentials_of(self.clone, self.config).to_environment()

    @property
    def git(self) -> Git:
        """The engine can edit its config, and so have it run anything. From then on it gets no more than a test."""
        role = Role.FETCH if self.is_trusted else Role.CHECK
        env = {**self.git_env, **self.owner.tag("git"), **(self.credentials if self.is_trusted else {})}
        return Git(self.path, env, seal=partial(self.seal, role=role))

    def seal(self, program: Program, role: Role, engine: Engine | None = None) -> Program:
        return program if self.is_linked else self.sandbox.seal(program, role, engine, self.path, self.clone)

    def for_task(self, program: Program, role: Role, engine: Engine | None = None) -> Program:
        """A piece of a task's code, with the environment and the confinement that it is to have."""
        env = self.sandbox.adjustments(role, self.path, self.config, self.temp)
        if role is Role.FETCH:
            env.update(self.credentials)
        sealed = self.seal(program._replace(env={**env, **program.env}), role, engine)
        return in_task_environment(sealed, self.path, self.clone, self.temp)

    @property
    def temp(self) -> Path:
        """In the system's, where a socket's path is short enough. It lasts until `drop_temp`."""
        import tempfile

        if not self.temp_folder:
            self.drop_temp()
            self.temp_folder = Path(tempfile.mkdtemp(prefix=_TEMP_PREFIX))
            self.save(self.record._replace(temp=str(self.temp_folder)))
        return make_private_folder(self.temp_folder)

    def drop_temp(self) -> None:
        self.temp_folder = None
        if os.path.basename(self.record.temp).startswith(_TEMP_PREFIX):
            with suppress(OSError):
                remove_tree(self.record.temp)
                self.save(self.record._replace(temp=""))

    @property
    def git_folder(self) -> Path:
        if is_git_folder_of(self.path / ".git", self.clone):
            return self.path / ".git"
        if self.is_linked and (linked := linked_git_folder(self.clone, self.path)):
            return linked
        raise GitError(f"{self.path} is no longer a worktree of {self.clone.path}")

    @property
    def ignores_case(self) -> bool:
        return self.disk.get("core.ignorecase") == "true"

    def own_config(self) -> GitConfig:
        """git is asked only once something has changed what we wrote."""
        written = task_config(self.clone, self.config, self.disk)
        is_as_written = peek(self.path / ".git" / "config") == written.to_text()
        return written if is_as_written else GitConfig.of(self.git)

    def look_at_clone(self) -> None:
        """Read what a task's repository is made from. Nothing in the worktree changes."""
        self.config = GitConfig.of(self.clone.git)
        self.sandbox.look_again()
        with self._as_machine_fault():
            self.disk = self.disk or disk_settings(make_private_folder(self.sidecar))
            self.tags = read_tags(self.clone.git, make_private_folder(self.sidecar))

    def git_folder_stamp(self) -> str:
        """Changes whenever a new .git would differ in more than its refs."""
        files = [*hook_files(self.clone), self.clone.common / "info" / "exclude"]
        return digest(task_config(self.clone, self.config, self.disk), [(file, file_stamp(file)) for file in files])

    def mark_used(self) -> None:
        """Something other than a checkout is about to change it."""
        self.is_scrubbed = False
        self.shows = ""

    def remove_stale_locks(self) -> None:
        """For when whoever held them has been ended."""
        for name in ("index", "HEAD", "packed-refs", f"refs/heads/{self.branch}"):
            remove_tree(self.git_folder / f"{name}.lock")

    def move_head(self, commit: str, is_on_branch: bool = True) -> None:
        """Put HEAD, and the task's branch with it, on a commit. No file changes."""
        git = self.git
        if not is_on_branch:
            git("update-ref", "--no-deref", "HEAD", commit)
            # Where the engine has made a branch that stands in its way, the work goes on detached.
            if self.branch and git.run("update-ref", f"refs/heads/{self.branch}", commit).ok:
                git("symbolic-ref", "HEAD", f"refs/heads/{self.branch}")
        else:
            git("update-ref", "HEAD", commit)

    # -- Checking out --

    @contextmanager
    def _as_machine_fault(self) -> Iterator[None]:
        try:
            yield
        except (OSError, GitError) as error:
            fix = f"make sure that {self.path.parent} can be written and its disk has room"
            raise MachineFault(f"cannot make the worktree: {explain(error)}", fix) from None

    def _renew_git_folder(self) -> None:
        make_git_folder(self.path / ".git", self.clone, task_config(self.clone, self.config, self.disk))
        self.is_trusted = True
        if self.record.commit:  # with its mtime, by which git knows that an edit in the same second could be hiding
            link_or_copy(self.sidecar / "index", self.path / ".git" / "index")

    def scrub(self) -> None:
        """Remove every trace of use, or else the whole worktree. Files are missing until `check_out`."""
        if self.is_scrubbed:
            return
        try:
            if self.is_linked or not 0 < self.record.clock <= read_clock(self.sidecar):
                raise GitError("the worktree is in doubt")
            delete_what_changed(self.path, self.record.clock, self.record.spared or ())
            self._renew_git_folder()
            self._sweep()  # a renamed folder's files keep their ctime
            remove_tree(self.sidecar / "aside")
        except (OSError, GitError):
            self.discard()
        self.is_scrubbed = True

    def strangers(self) -> list[str]:
        """All that is not in the index, ignored or not. A folder that has nothing else stands for its content."""
        return self.git.entries("ls-files", "-z", "--others", "--directory")

    def _sweep(self) -> None:
        for entry in set(self.strangers()).difference(self.record.spared or ()):
            remove_tree(self.path / entry.rstrip("/"))

    def sweep_idle(self) -> None:
        """Files may have been dropped in while it lay idle, if only by a file manager."""
        try:
            self._sweep()
        except (OSError, GitError):
            self.discard()

    def spare(self, entries: Sequence[str] | None) -> None:
        if entries != self.record.spared:
            self.save(self.record._replace(spared=entries))

    def reset_git_settings(self) -> None:
        """Its config and hooks, as they were at the checkout."""
        folder = self.git_folder
        if not self.is_linked:
            for name in ("config", "hooks"):
                remove_tree(folder / name)
            write_config(folder, task_config(self.clone, self.config, self.disk))
            copy_hooks(folder, self.clone)

    def check_out(self, commits: Sequence[str], names: Names, cancel: Cancel) -> None:
        """Go to the first commit; the others are to be merged."""
        with self._as_machine_fault():
            self.scrub()
            check_disk(self.path.parent, self.clone.common)
            if self.config.has("remote.origin.promisor") or self.config.has("extensions.partialclone"):
                self.origin.fetch_blobs(commits, cancel)
            pins = {f"start-{number}": commit for number, commit in enumerate(commits)}
            pins.update(base=names.base_commit, branch=names.remote_commit, tags=self.tags.pin)
            pin = partial(self.pin, pins, alone=True)
            rules = checkout_rules(self.path, self.clone, self.config)
            try:
                can_recycle, _ = together(partial(self._can_recycle, commits[0], rules), pin)
                if not can_recycle:
                    raise GitError("there is no worktree to recycle")
                self._switch(commits[0], names)
            except (OSError, GitError):
                self.discard()
                pin()
                self._switch(commits[0], names)
            link_or_copy(self.path / ".git" / "index", self.sidecar / "index")
            self.save(self.record._replace(commit=commits[0], clock=read_clock(self.sidecar), rules=rules))

    def _can_recycle(self, commit: str, rules: str) -> bool:
        """Under other rules or attributes, files that git sees no need to write would hold stale bytes."""
        if not self.record.commit or rules != self.record.rules or not self.path.is_dir():
            return False
        moved = self.moved(self.record.commit, commit)
        return not any(path.rpartition("/")[2] in (".gitattributes", ".gitmodules") for path in moved)

    @lru_cache(maxsize=1)  # noqa: B019 (it holds on to one worktree at most)
    def moved(self, old: str, new: str) -> list[str]:
        return self.clone.git.changed_paths(old, new)

    def _switch(self, commit: str, names: Names) -> None:
        folder = self.path / ".git"
        self._renew_git_folder()
        write_refs(folder, self.clone, names, commit, self.tags, self.sidecar)
        self.branch = names.branch
        self.git("-c", "checkout.workers=0", "checkout", "--quiet", "--force")  # `read-tree` looks in one thread only
        copy_hooks(folder, self.clone)

    # -- What it needs of the clone --

    def save(self, record: _Record) -> None:
        self.record = record
        with open_private(make_private_folder(self.sidecar) / "record.json", "w") as file:
            json.dump(write_record(record), file)

    def borrow_refs(self, *refs: str) -> None:
        """Note refs that the clone is about to get for a task, so that `release` deletes them."""
        if not set(refs) <= set(self.record.refs):
            self.save(self.record._replace(refs=sorted({*self.record.refs, *refs})))

    def pin(self, commits: Mapping[str, str], alone: bool = False) -> None:
        """Keep commits, by name, from a `git gc` in the clone, which knows nothing of the worktree.

        `alone` drops all earlier pins.
        """
        refs = {f"{_PINS}/{ref_name(self.folder)}/{name}": commit for name, commit in commits.items() if commit}
        self.borrow_refs(*refs)
        stale = [ref for ref in self.record.refs if alone and ref.startswith(_PINS) and ref not in refs]
        for ref in (*refs, *stale):  # only we write these, so a lock on one is left from a crash
            remove_tree(self.clone.common / f"{ref}.lock")
        self.clone.git.update_refs({**dict.fromkeys(stale, ""), **refs})
        self.record = self.record._replace(refs=[ref for ref in self.record.refs if ref not in stale])

    def release_branches(self) -> None:
        """Before a fetch, which may bring a branch of the same name that is not ours to delete."""
        if not all(ref.startswith(_PINS) for ref in self.record.refs):
            self.release()

    def release(self) -> None:
        """Leave the clone without the refs that the last task needed."""
        if self.record.refs:
            with suppress(GitError):  # a lock that a crash left on one must not fail every later task
                self.clone.git.delete_refs(self.record.refs)
            self.save(self.record._replace(refs=()))

    def keep(self, task_id: str, kind: KeptKind, name: str, commit: str) -> Kept:
        """Put a commit of the clone's under a ref that `cw status` lists."""
        if kind not in BUILT_ON:  # nothing later includes it, so nothing may replace it
            name += f"-{commit[:8]}"
        ref = f"{KEPT_REFS}/{ref_name(self.folder)}/{task_id}/{kind.value}/{name}"
        self.clone.git.update_refs({ref: commit})
        self.has_kept_work = True
        return Kept(ref, kind, task_id, name, commit)

    # -- Its end --

    def discard(self) -> None:
        if self.is_linked or linked_record(self.path).exists():
            retire_linked_worktree(self.clone, self.path)
        self.is_linked = False
        self.record = _Record(refs=self.record.refs, temp=self.record.temp)
        remove_tree(self.sidecar / "index")  # first, as nothing is recycled without it
        remove_or_move_aside(self.path)

    def set_aside(self, name: str, task_id: str = "") -> Kept:
        """Move the whole folder out of harm's way, for work that git cannot hold."""
        target = make_private_folder(self.folder / "kept") / f"{name}-{random_hex(2)}"
        was_linked = self.is_linked
        os.rename(self.path, target)
        if was_linked:  # its branch stays too: it may hold the engine's commits
            self.clone.git.run("worktree", "repair", str(target))
            remove_tree(linked_record(self.path))
        self.discard()
        self.has_kept_work = True
        return Kept(str(target), KeptKind.FOLDER, task_id, name)


# ==== Taking objects back ====
# uses: Git; Worktree

# The clone's git reads the task's objects as data. It never runs in the task's repository, whose config the engine
# can edit, and it works out each object's name anew.


class Commit(NamedTuple):
    id: str
    tree: str


def _seeing_worktree(tree: Worktree) -> dict[str, str]:
    objects = tree.path / ".git" / "objects"
    if not objects.is_dir():  # a linked worktree's are in the clone already
        return NO_INDEX
    return {**NO_INDEX, "GIT_ALTERNATE_OBJECT_DIRECTORIES": json.dumps(objects.as_posix(), ensure_ascii=False)}


def _take_objects(tree: Worktree, lines: Iterable[str], *options: str) -> None:
    git = tree.clone.git
    pack = make_private_folder(tree.sidecar) / "taken.pack"
    command = ("pack-objects", "--quiet", "--stdout", "--window=0", "--no-reuse-delta", *options)
    try:
        with open_private(pack, "wb") as file:
            git.stream(*command, stdin=encode("\n".join(lines) + "\n"), out=file.write, env=_seeing_worktree(tree))
        git("unpack-objects", "-q", stdin=pack, env=NO_INDEX)
    finally:
        pack.unlink(missing_ok=True)
    store = tree.clone.lfs_store(tree.config)
    for source in tree.path.glob(".git/lfs/objects/??/??/*"):
        target = store.joinpath(*source.parts[-3:])
        if stat.S_ISREG(source.lstat().st_mode) and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(source, target.with_suffix(".cw"))
            os.replace(target.with_suffix(".cw"), target)


def take_back_tree(tree: Worktree, files: str, known: str) -> list[str]:
    """Give the clone a tree of the task's. Returns the paths in which it differs from one that the clone has."""
    raw = tree.clone.git.entries(*DIFF_TREE, "-t", known, files, "--", env=_seeing_worktree(tree))
    wanted = [files]
    paths = []
    for about, path in zip(raw[::2], raw[1::2]):
        old_mode, mode, _, new, _ = about[1:].split(" ")
        if mode not in ("000000", "160000"):  # deleted, or a submodule's commit
            wanted.append(new)
        if "040000" not in (old_mode, mode):
            paths.append(path)
    if raw:
        _take_objects(tree, wanted)
    return paths


def take_back_commit(tree: Worktree, commit: str, known: str) -> None:
    """Give the clone a commit of the task's, with its history down to one that the clone has."""
    _take_objects(tree, [commit, f"^{known}"], "--revs")


# ==== Lent files ====
# uses: Worktree

_LENT_NOTE = "cw-lent"  # in the git folder, so that it outlives a crash and ends with the task


def lend_file(tree: Worktree, path: str, content: bytes) -> None:
    """Put a file into the worktree until `take_back_lent_file`, unless something odd is in its place."""
    file = tree.path / path
    if is_plain_file_in(tree.path, file):
        original = file.read_bytes().hex() if file.exists() else None
        note = {"path": path, "original": original, "folder": not file.parent.exists()}
        write_json(tree.git_folder / _LENT_NOTE, note)
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(content)


def take_back_lent_file(tree: Worktree) -> None:
    note = read_json(tree.git_folder / _LENT_NOTE)
    if not note:
        return
    file = tree.path / note["path"]
    if is_plain_file_in(tree.path, file):
        if note["original"] is None:
            file.unlink(missing_ok=True)
        else:
            file.write_bytes(bytes.fromhex(note["original"]))
        if note["folder"]:
            remove_if_empty(file.parent)
    (tree.git_folder / _LENT_NOTE).unlink()


# ==== Job ====
# uses: System interface; This system; Processes; Profile; Test output; Engine interface; Outcomes;
#       What the sandbox closes; Refusals; Worktree; Lent files

PIPE_GRACE_S = 0.25  # a service left running can hold the pipe open for ever
GUESS_TIMEOUT_S = 1200.0
WIND_UP_S = 60.0  # after a stop, for the hooks and the push of the work so far
_CAUSE_SEARCH_LIMIT = 2 * MIB  # the first error is the one that matters, so the start of the output is kept too


class Timeouts(NamedTuple):
    engine: float  # for each turn, and also for setup and for tests
    stall: float


class Step(NamedTuple):
    """A kind of a task's code, and how it is run."""

    name: str
    role: Role
    keeps_services: bool = False  # what it leaves running lives until the task ends
    saves_work: bool = False  # it goes on after a stop, for a while


SETUP = Step("setup", Role.FETCH, keeps_services=True)
ENGINE = Step("engine", Role.ENGINE)
TESTS = Step("tests", Role.CHECK)
HOOKS = Step("hooks", Role.CHECK, saves_work=True)


class Listener(ABC):
    """Follows one run of a task's code."""

    def __init__(self, transcript: Transcript) -> None:
        self.transcript = transcript
        self.stop = Cancel()  # to end the run
        self.engine: Engine | None = None  # whose run it is
        self.refusal: Refusal | None = None  # once it has ended

    @abstractmethod
    def complaints(self, has_failed: bool) -> str:
        """The output in which to look for a refusal by the sandbox."""

    @abstractmethod
    def sinks(self) -> tuple[Sink, Sink | None]:
        """For stdout and stderr. With no second, the first gets both."""

    def each_second(self) -> None:
        self.transcript.flush_if_due()


class _CommandListener(Listener):
    """Keeps the start and the end of a command's output."""

    def __init__(self, transcript: Transcript, command: str) -> None:
        super().__init__(transcript)
        self.command = command
        self.start: list[str] = []
        self.size = 0
        self.tail = Tail()

    def sinks(self) -> tuple[Sink, Sink | None]:
        return Lines(self._on_text), None

    def _on_text(self, text: str) -> None:
        if self.size < _CAUSE_SEARCH_LIMIT:
            self.start.append(text)
        self.size += len(text)
        self.tail.add(text)
        self.transcript.add(Entry.OUTPUT, text)
        self.transcript.flush_if_due()

    def complaints(self, has_failed: bool) -> str:
        return "\n".join([self.command, *self.start, *self.tail.blocks]) if has_failed else ""

    def result(self, failure: str) -> StepResult:
        end = self.transcript.relative(self.tail.text())
        result = StepResult(self.command, failure, last_lines(end, 200, 50_000), ran_nothing=ran_no_test(end))
        if not failure:
            return result
        whole = self.transcript.relative(redact("\n".join([*self.start, end])))
        return result._replace(cause=cause_in(whole), failing=failing_tests(whole))


class Job:
    """The only way to run a task's code in a worktree: its setup, its engine, its tests or a hook."""

    def __init__(self, tree: Worktree, transcript: Transcript, timeout: float, env: Mapping[str, str] = {}) -> None:
        self.tree = tree
        self.transcript = transcript
        self.timeout = timeout  # for setup and for tests
        self.env = env
        self.low_priority = False
        self.stop_work = Cancel()  # ends setup, the engine and tests
        self.stop_saving = Cancel()  # also ends hooks and pushes, so that the work stays on this machine
        self.notes: list[str] = []  # for the summary

    @staticmethod
    def unattended(tree: Worktree, timeout: float, cancel: Cancel) -> Job:
        """For work between tasks, which has no log and stops at once."""
        job = Job(tree, Transcript(None, tree.path), timeout)
        job.stop_work = cancel
        job.stop_saving = cancel
        return job

    def interrupt(self, reason: str) -> None:
        """Stop the work at once. Saving it may go on for a while."""

        def give_up_later() -> None:
            with suppress(Cancelled):
                self.stop_saving.sleep(WIND_UP_S)
            self.stop_saving.set(reason)

        if not self.stop_work.reason:
            in_thread(give_up_later)
        self.stop_work.set(reason)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def run(self, step: Step, invocation: Invocation, listener: Listener, timeout: float) -> Ran:
        """Run to its end, and end what it left running. Raises Cancelled once a cancelled run has ended."""
        tree = self.tree
        cancel = self.stop_saving if step.saves_work else self.stop_work
        cancel.check()
        tree.mark_used()
        tree.is_trusted = tree.is_trusted and step.role is Role.FETCH
        program = Program(invocation.argv, tree.path, {**self.env, **invocation.env, **tree.owner.tag(step.name)})
        program = tree.for_task(program, step.role, listener.engine)
        for file, content in invocation.files.items():
            with open_anew(file) as stream:
                stream.write(content)
        if invocation.lent_file:
            lend_file(tree, *invocation.lent_file)
        began = time.time()
        child = Child(program._replace(stdin=invocation.stdin, low_priority=self.low_priority), *listener.sinks())
        exited = False
        with cancel.calling(lambda: listener.stop.set(cancel.reason)):
            try:
                exited = child.wait(timeout, listener.stop, listener.each_second)
            finally:
                self._clear_up(step, child, exited, invocation.stop_signal)
            if complaints := listener.complaints(has_failed=child.process.returncode != 0):
                withheld = tree.sandbox.withheld(step.role, listener.engine, tree.clone)
                listener.refusal = find_refusal(complaints, program, withheld, began)
            return child.result(exited, timeout, listener.stop)

    def explain_refusal(self, refusal: Refusal | None) -> CwError | None:
        """Raises one that will pass, as it is no fault of the task."""
        if refusal and not refusal.flag:
            raise MachineFault(refusal.what, "run the task again")
        return CwError(refusal.what, refusal.fix(self.tree.sandbox.grants)) if refusal else None

    def _clear_up(self, step: Step, child: Child, exited: bool, stop_signal: int) -> None:
        if exited and step.keeps_services:
            SYSTEM.keep_as_services(child.process)
            child.finish_reading(PIPE_GRACE_S)
        else:
            child.end(stop_signal)
            self.tree.owner.end_step(step.name)
            child.finish_reading(END_GRACE_S)
        self.transcript.flush()

    def run_command(self, step: Step, invocation: Invocation, shown_as: str, limit: float = math.inf) -> StepResult:
        timeout = min(limit, GIT_TIMEOUT_S if step.saves_work else self.timeout)
        listener = _CommandListener(self.transcript, shown_as)
        ran = self.run(step, invocation, listener, timeout)
        if ran.ending is Ending.TIMED_OUT:
            result = listener.result(f"timed out after {span_text(timeout)}")._replace(timed_out=True)
        else:
            result = listener.result("" if ran.ok else f"exit {ran.code}")
        return result._replace(refusal=self.explain_refusal(listener.refusal))

    def run_line(self, step: Step, line: str) -> StepResult:
        """A shell line of the user's."""
        return self.run_command(step, Invocation(SYSTEM.shell(line)), line)

    def run_tests(self, line: str, profile: Profile, is_guess: bool) -> StepResult:
        """Without CI=true, a guess may be a runner that watches for changes for ever."""
        invocation = Invocation(SYSTEM.shell(line), {"CI": "true"} if is_guess else {})
        run_them = partial(self.run_command, TESTS, invocation, line, GUESS_TIMEOUT_S if is_guess else math.inf)
        if profile.parallel_tests:
            return run_them()
        # Two test runs at once would want the same ports.
        waiting = partial(self.transcript.say, "waiting for another agent's tests to end")
        with self.tree.clone.lock("tests").holding(self.stop_work, waiting):
            return run_them()


def task_variables(agent: str, task_id: str, key: str) -> dict[str, str]:
    return {"CORTEX_TASK_AGENT": agent, "CORTEX_TASK_ID": task_id, "CORTEX_TASK_KEY": key}


# ==== Hooks ====
# uses: Git; Engine interface; Outcomes; A task's git config; Worktree; Job

COMMIT_HOOKS = frozenset({"pre-commit", "prepare-commit-msg", "commit-msg", "post-commit"})


class Hooks(NamedTuple):
    """The git hooks that apply in a worktree. They are looked for each time, as setup may have installed some."""

    folder: Path
    in_folder: frozenset[str]
    in_config: frozenset[str]  # only a git that has `git hook run` knows of such

    @staticmethod
    def of(tree: Worktree) -> Hooks:
        config = tree.own_config()
        place = os.path.expanduser(config.get("core.hookspath")) or ".git/hooks"
        folder = tree.path / place
        if not folder.is_dir():  # husky's is made by an install. Where the worktree has had none, the clone's applies.
            folder = tree.clone.path / place
        files = os.listdir(folder) if folder.is_dir() else []
        events = [value or "" for key, value in config.entries if re.fullmatch(r"hook\..*\.event", key)]
        return Hooks(folder, frozenset(name for name in files if os.access(folder / name, os.X_OK)), frozenset(events))

    @property
    def names(self) -> frozenset[str]:
        return self.in_folder | self.in_config

    def git(self, tree: Worktree, *args: str, stdin: bytes | None = None, env: Mapping[str, str] = {}) -> Invocation:
        """A git command that runs them."""
        is_borrowed = not is_inside(self.folder, tree.path)
        settings = [f"core.hooksPath={self.folder}"] if is_borrowed else []
        return Invocation([tree.git.program, *as_options(settings), *args], {**tree.git_env, **env}, stdin)

    def call(
        self, tree: Worktree, name: str, *args: str, stdin: bytes = b"", env: Mapping[str, str] = {}
    ) -> Invocation:
        """One of them, as git would run it."""
        if name in self.in_config:
            file = tree.git_folder / "cw-hook-input"
            invocation = self.git(tree, "hook", "run", f"--to-stdin={file}", name, "--", *args, env=env)
            return invocation._replace(files={file: stdin})
        through_gits_shell = ("-c", 'alias.cw-hook=!f() { "$@"; }; f', "cw-hook")  # Windows has no other
        return self.git(tree, *through_gits_shell, (self.folder / name).as_posix(), *args, stdin=stdin, env=env)


def run_checkout_hook(job: Job, commit: str) -> bool:
    """Run post-checkout as for a new worktree. Returns whether there is one."""
    hooks = Hooks.of(job.tree)
    if "post-checkout" not in hooks.names:
        return False
    invocation = hooks.call(job.tree, "post-checkout", "0" * len(commit), commit, "1")
    result = job.run_command(SETUP, invocation, "post-checkout")
    if result.failure:
        error = result.explain("the post-checkout hook", "correct that hook")
        raise BrokenProject(error.message, error.fix)
    return True


def run_push_hook(job: Job, hooks: Hooks, commit: str, branch: str, remote_commit: str) -> StepResult:
    """The push itself is made from the clone, with no hook. Its LFS content is uploaded from there too."""
    tree = job.tree
    line = f"refs/heads/{branch} {commit} refs/heads/{branch} {remote_commit or '0' * len(commit)}\n"
    arguments = ("origin", origin_address(tree.clone))
    invocation = hooks.call(tree, "pre-push", *arguments, stdin=os.fsencode(line), env={"GIT_LFS_SKIP_PUSH": "1"})
    return job.run_command(HOOKS, invocation, "pre-push")


# ==== Private files ====
# uses: Clone; Profile; Worktree

# The profile's `copy` list names files of the user's that git ignores, such as .env. A task gets them, and neither
# they nor their secrets may leave.
PRIVATE_TEXT_LIMIT = 4 * MIB
_MANY_FILES = 200  # a copied folder with more holds an install or data, and is not read line by line
_SETTINGS_NAME = r"(?i)(?:^|/)[^/]*(?:\.env|secret|credential|passw)[^/]*$|\.(?:key|pem|p12|jks)$|/\.\w+rc$"
_SOURCE_NAME = r"\.(?:[cm]?[jt]s|map|md|py|rb|go|php)$"
_ASSIGNMENT_LINE = r"(?:#.*|(?:export )?[\w.-]+(?: ?=|: ).*)?"


class Fingerprint:
    """Names a file's content, whatever has become of its line ends and indentation."""

    def __init__(self) -> None:
        import hashlib

        self.hash = hashlib.sha256()
        self.size = 0

    def add(self, chunk: bytes) -> None:
        content = chunk.translate(None, b" \t\r\n")
        self.hash.update(content)
        self.size += len(content)

    def value(self) -> str:
        return self.hash.hexdigest()


def _entries_under(folder: Path) -> Iterator[Path]:
    """Its files and links. No link is followed."""
    for entry in sorted(folder.iterdir()):
        if is_real_folder(entry.lstat()):
            yield from _entries_under(entry)
        elif entry.is_symlink() or entry.is_file():
            yield entry


def files_to_copy(clone: Clone, profile: Profile) -> dict[str, bool]:
    """What the clone has of the profile's `copy` list, and whether each is a link that stays one.

    A link that the list names itself stands for its content, as its target may not be copied.
    """
    found = {}
    for pattern in profile.copy:
        for match in sorted(clone.path.glob(pattern.replace("\\", "/").rstrip("/"))):
            if not is_inside(match, clone.path) or is_inside(match, clone.common):
                fix = f'put a real file there, or take it out of "copy" in {PROFILE_PATH}'
                raise BrokenProject(
                    f"will not copy {match.relative_to(clone.path)}: it leads out of the repository", fix
                )
            if match.is_dir():
                found.update({entry: entry.is_symlink() for entry in _entries_under(match)})
            elif match.is_file():
                found[match] = False
    return {path.relative_to(clone.path).as_posix(): is_link for path, is_link in found.items()}


@lru_cache(maxsize=2 * _MANY_FILES)
def _learn_private_file(file: Path, name: str, stamp: str) -> None:
    """`stamp` is there so that a file is read again once it has changed."""
    text = peek(file, PRIVATE_TEXT_LIMIT)
    if "\0" not in text:
        SECRETS.learn_private_text(text, f"a secret of {name}")
    if all(re.fullmatch(_ASSIGNMENT_LINE, line.strip()) for line in text.split("\n")) and "\0" not in text:
        return  # each of its lines has been judged
    fingerprint = Fingerprint()
    for chunk in chunks_of(file):
        fingerprint.add(chunk)
    if fingerprint.size >= 8:
        SECRETS.private_files[fingerprint.value()] = f"a copy of {name}"


def learn_private_files(clone: Clone, names: Collection[str]) -> None:
    """Know them again, in part or as a whole, whatever their syntax."""
    from collections import Counter

    sizes = Counter(name.partition("/")[0] for name in names)
    for name in sorted(names):
        is_one_of_many = sizes[name.partition("/")[0]] > _MANY_FILES
        if is_one_of_many and (re.search(_SOURCE_NAME, name) or not re.search(_SETTINGS_NAME, name)):
            continue
        file = clone.path / name
        if file.is_file() and is_inside(file, clone.path):
            _learn_private_file(file, name, digest(file_stamp(file.resolve())))


def link_target(tree: Worktree, link: Path) -> str:
    """Where the copy of one of the clone's links must point. None may lead back into the user's clone."""
    written = os.readlink(link)
    target = Path(os.path.normpath(link.parent / written))
    if not target.is_relative_to(tree.clone.path):
        return str(target)
    return os.path.relpath(target, link.parent) if os.path.isabs(written) else written


def copy_files(tree: Worktree, profile: Profile) -> frozenset[str]:
    """Give the worktree the clone's private files. One that it already has is tracked, and stays as it is."""
    import shutil

    copied = set()
    for name, is_link in files_to_copy(tree.clone, profile).items():
        source = tree.clone.path / name
        target = tree.path / name
        if os.path.lexists(target):
            continue
        if not is_inside(target.parent, tree.path):
            raise BrokenProject(f"will not copy {name}: in the task's tree that path leads out of the repository")
        tree.mark_used()
        target.parent.mkdir(parents=True, exist_ok=True)
        if is_link:
            target.symlink_to(link_target(tree, source), source.is_dir())
        else:
            shutil.copy(source, target)
        copied.add(name)
    learn_private_files(tree.clone, copied)
    return frozenset(copied)


# ==== Leftovers ====
# uses: Installs

# Folders that tools fill by themselves wherever they run. Nobody's work is in them.
CACHES = r"__pycache__|\.pytest_cache|\.mypy_cache|\.ruff_cache|\.hypothesis|\.nyc_output|[^/]+\.egg-info"
# A folder with one of these files in it was filled by an installer or a compiler.
_MARKS_OF_TOOLS = (".package-lock.json", ".modules.yaml", ".yarn-integrity", "pyvenv.cfg", "CACHEDIR.TAG")
_FIXTURE = r"(?:^|/)(?:tests?|testdata|fixtures?)/(?!(?:.*/)?(?:__pycache__|\.\w+_cache)/)"  # it may imitate an install
_BUILD_OUTPUT = (
    rf"(?:^|/)(?:{CACHES}|dist|build|out|target|coverage|htmlcov|venv|tmp|\.(?:cache|next|nuxt|turbo|gradle|tox|idea))/"
    r"|\.(?:pyc|o|so|class|log|tsbuildinfo)$|(?:^|/)\.(?:coverage|DS_Store|eslintcache)"
)


def folders_of(path: str) -> list[str]:
    """Each with a slash at its end, as git lists them."""
    return [path[: slash.end()] for slash in re.finditer("/", path)]


def is_cache(path: str) -> bool:
    return bool(re.search(f"(?:^|/)(?:{CACHES})/", path))


def is_mark_of_tool(path: str) -> bool:
    return os.path.basename(path) in _MARKS_OF_TOOLS


def is_known_output(path: str) -> bool:
    return is_installed_file(path) or bool(re.search(_BUILD_OUTPUT, path))


def leads_out(root: Path, path: str) -> bool:
    """Whether it is a link that would point elsewhere, or nowhere, in another clone."""
    link = root / path
    if not link.is_symlink():
        return False
    as_written = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(link)))
    return os.path.isabs(as_written) or as_written.split(os.sep)[0] == ".." or not is_inside(link, root)


class Leftovers(NamedTuple):
    """What setup left in the worktree. Files go by name, so that a `.env` never enters the object store."""

    tree: str = ""
    untracked: Mapping[str, Sequence[int]] = {}  # with their stamps
    ignored: frozenset[str] = frozenset()  # setup's files in these stay out even if the engine changes .gitignore
    submodules: Mapping[str, str] = {}
    copied: frozenset[str] = frozenset()  # from the user's clone
    clock: int = 0  # the file system's, when setup had ended

    def is_ignored(self, path: str) -> bool:
        return not self.ignored.isdisjoint([path, *folders_of(path)])

    def was_rewritten(self, root: Path, path: str) -> bool:
        if is_installed_file(path) or is_cache(path):
            return False
        return file_stamp(root / path) not in ([], self.untracked[path])

    def not_work(self, root: Path, untracked: Sequence[str], added: Sequence[str], ignored: Sequence[str]) -> set[str]:
        """Those of the new files that are setup's or a tool's. The engine has `added` some to git."""
        new = [*untracked, *added]
        filled = {os.path.dirname(path) + "/" for path in new if is_mark_of_tool(path)}
        partly_ignored = {folder for path in ignored for folder in folders_of(path.rstrip("/"))}

        def is_left_over(path: str) -> bool:
            if path in self.untracked or is_cache(path) or filled.intersection(folders_of(path)):
                return True
            return self.is_ignored(path) and not self._was_brought_to_light(root, path, partly_ignored)

        def was_added_on_purpose(path: str) -> bool:
            if path not in self.untracked:
                return bool(re.search(_FIXTURE, path)) and not self.is_ignored(path)
            if is_installed_file(path) or is_cache(path):
                return False
            is_selective = not self.untracked.keys().isdisjoint(untracked)  # so it was no `git add -A`
            return is_selective or is_install_input(path) or (len(added) == 1 and self.was_rewritten(root, path))

        return {path for path in new if is_left_over(path)} - {path for path in added if was_added_on_purpose(path)}

    def _was_brought_to_light(self, root: Path, path: str, partly_ignored: Collection[str]) -> bool:
        """Whether the engine has written it and un-ignored it, and not just a whole install."""
        if not self.clock or path in self.copied:
            return False
        if is_installed_file(path) and not any(
            folder in partly_ignored for folder in folders_of(path) if folder in self.ignored
        ):
            return False
        return self.clock < changed_at(root / path) < math.inf


# ==== Snapshots ====
# uses: Git; Recycling; Worktree; Taking objects back; Leftovers

# Four git trees tell the engine's work from setup's:
#
#   start            as checked out
#   leftovers.tree   after setup, if that edited tracked files
#   files            after the engine: the snapshot, without setup's untracked files
#   work             that, less setup's edits. We commit this one.


class Unsavable(CwError):
    """The worktree holds work that a commit would lose or spoil."""


class GitStatus(NamedTuple):
    """How the worktree's files differ from its index."""

    head: str
    branch: str  # empty if HEAD is detached
    changed: list[str]
    deleted: list[str]
    untracked: list[str]
    ignored: list[str]
    unmerged: list[str]
    blobs: dict[str, str]  # what the index has for each changed file whose mode is as it was


def read_status(tree: Worktree, with_ignored: bool = False) -> GitStatus:
    options = ["--branch", "--no-ahead-behind", "--no-renames", "--untracked-files=all", "--ignore-submodules=dirty"]
    if with_ignored:
        options.append("--ignored=matching")
    headers = {}
    status = GitStatus("", "", [], [], [], [], [], {})
    for entry in tree.git.entries("--no-optional-locks", "status", "--porcelain=v2", "-z", *options):
        kind, _, rest = entry.partition(" ")
        if kind == "#":
            name, _, value = rest.partition(" ")
            headers[name] = value
        elif kind == "?":
            status.untracked.append(rest)
        elif kind == "!":
            status.ignored.append(rest)
        elif kind == "u":
            status.unmerged.append(rest.split(" ", 9)[9])
        elif rest[1] != ".":  # the letter that compares the file with the index
            *_, index_mode, file_mode, _, blob, path = rest.split(" ", 7)
            (status.deleted if rest[1] == "D" else status.changed).append(path)
            if index_mode == file_mode:
                status.blobs[path] = blob
    return status._replace(head=headers["branch.oid"], branch=headers["branch.head"].replace("(detached)", ""))


def stage(tree: Worktree, changed: Sequence[str], deleted: Sequence[str]) -> None:
    for paths, options in ((deleted, ["--force-remove"]), (changed, ["--add", "--remove", "--replace"])):
        if paths:
            exactly = ("-c", "core.ignorecase=false")  # or a path would take the spelling of its twin in the index
            tree.git(*exactly, "update-index", *options, "-z", "--stdin", stdin=nul_join(paths))


def submodule_states(tree: Worktree) -> dict[str, str]:
    """For each submodule, a digest of what is in it and nowhere else."""
    if not (tree.path / ".gitmodules").is_file():
        return {}
    listed = tree.git.run("config", "-z", "--file", ".gitmodules", "--get-regexp", r"\.path$")
    states = {}
    for path in (entry.partition("\n")[2] for entry in nul_split(listed.out)):
        folder = tree.path / path
        unsaved = ""
        if (folder / ".git").exists():
            inner = tree.git.at(folder)
            published = ("--not", "--remotes", "--tags")
            entries = inner("status", "--porcelain", "-uall").split("\n")
            unsaved = "\n".join(
                entry for entry in entries if not re.match(rf'\?\? "?(?:.*/)?(?:{CACHES}|node_modules)/', entry)
            )
            unsaved += inner("diff", "--no-ext-diff") + inner("rev-list", "HEAD", "--branches", *published)
        elif folder.is_dir():
            unsaved = "".join(os.listdir(folder))
        states[path] = digest(unsaved) if unsaved else ""
    return states


def note_leftovers(tree: Worktree, copied: frozenset[str]) -> Leftovers:
    """Take stock after setup, so that nothing it left counts as the engine's work."""
    status = read_status(tree, with_ignored=True)
    stage(tree, status.changed, status.deleted)
    tracked = tree.git("write-tree")
    if tree.git.changed_paths(status.head, tracked):
        tree.git("reset", "--quiet", "--", ".")  # the engine should not find setup's edits staged
        take_back_tree(tree, tracked, status.head)  # or its `git gc` could delete them
        tree.pin({f"setup-{tracked[:12]}": tracked})
    else:
        tracked = ""
    stamps = {path: file_stamp(tree.path / path) for path in status.untracked if path not in copied}
    ignored = copied.union(status.ignored)
    return Leftovers(tracked, stamps, ignored, submodule_states(tree), copied, read_clock(tree.sidecar))


def reveal_index(tree: Worktree) -> None:
    """Undo what the engine did to the index that would hide its edits."""
    listing = tree.git.output("ls-files", "-v", "-z")
    flagged = map(os.fsdecode, re.findall(rb"\0[a-zS] ([^\0]+)", b"\0" + listing))
    # One that is missing is outside a sparse checkout, and must not look deleted.
    if present := [path for path in flagged if os.path.lexists(tree.path / path)]:
        for option in ("--no-assume-unchanged", "--no-skip-worktree"):
            tree.git("update-index", option, "-z", "--stdin", stdin=nul_join(present))


def refuse_nested(repositories: Sequence[str]) -> None:
    if repositories:
        raise Unsavable(f"the engine made a git repository inside the worktree: {repositories[0]}")


def _is_as_checked_out(tree: Worktree, path: str, blob: str) -> bool:
    """git calls an untouched file changed if its line endings break the repository's own rules."""
    import hashlib

    file = tree.path / path
    if (tree.record.clock and changed_at(file) > tree.record.clock) or not stat.S_ISREG(file.lstat().st_mode):
        return False
    content = hashlib.new("sha1" if len(blob) == 40 else "sha256", b"blob %d\0" % file_size(file))
    for chunk in chunks_of(file):
        content.update(chunk)
    return content.hexdigest() == blob


def mend_spellings(tree: Worktree, changed: list[str], deleted: list[str]) -> None:
    """On a disk that ignores case, git misses a change of case, and takes two files for one. Correct its lists."""
    indexed = tree.git.entries("ls-files", "-z")
    spellings: dict[str, set[str]] = {}  # of each file and folder
    for path in indexed:
        while path and path not in spellings.setdefault(path.lower(), set()):
            spellings[path.lower()].add(path)
            path = path.rpartition("/")[0]

    def has_twin(path: str) -> bool:
        return len(spellings.get(path.lower(), ())) > 1

    def is_the_twin_on_disk(path: str) -> bool:
        return os.path.basename(path) in os.listdir((tree.path / path).parent)

    changed[:] = [path for path in changed if not has_twin(path) or is_the_twin_on_disk(path)]
    for path in tree.git.entries("-c", "core.ignorecase=false", "ls-files", "-z", "--others", "--exclude-standard"):
        with_folders = [path, *(path[: slash.start()] for slash in re.finditer("/", path))]
        if path.lower() in spellings and not any(map(has_twin, with_folders)):
            deleted += spellings[path.lower()]
            changed.append(path)


def snapshot(tree: Worktree, leftovers: Leftovers, added: Sequence[str]) -> tuple[str, GitStatus]:
    """Write the worktree's files, less those of setup and of tools, as a tree. Raises Unsavable.

    `added` are those that the engine has put into the index.
    """
    status = read_status(tree, with_ignored=True)
    if status.unmerged or any((tree.git_folder / name).exists() for name in ("rebase-merge", "rebase-apply")):
        raise Unsavable("the engine left a merge or a rebase half done")
    not_work = leftovers.not_work(tree.path, status.untracked, added, status.ignored)
    new = [path for path in status.untracked if path not in not_work]
    refuse_nested([path for path in new if path.endswith("/")])
    for path, state in submodule_states(tree).items():
        if state and state != leftovers.submodules.get(path):
            raise Unsavable(f"the engine changed files in the submodule {path}, which a commit here cannot hold")
    untouched = {path for path, blob in status.blobs.items() if _is_as_checked_out(tree, path, blob)}
    changed = [path for path in status.changed if path not in untouched and path not in not_work]
    deleted = [*status.deleted, *not_work.intersection(added)]
    if tree.ignores_case:
        mend_spellings(tree, changed, deleted)
    stage(tree, list(dict.fromkeys(changed + new)), deleted)
    return tree.git("write-tree"), status


def restore(tree: Worktree, files: str, leftovers: Leftovers) -> tuple[Leftovers, GitStatus]:
    """Put the worktree back to a tree, without what tests or hooks have made or changed since."""
    tree.remove_stale_locks()
    tree.git("read-tree", "--reset", "-u", files)
    status = read_status(tree)
    stamps = {}
    for path in status.untracked:
        if leftovers.is_ignored(path):
            continue
        if path not in leftovers.untracked:
            with suppress(PermissionError):  # what a container wrote as root stays, as if setup had made it
                remove_tree(tree.path / path.rstrip("/"))
        if stamp := file_stamp(tree.path / path):
            stamps[path] = stamp
    return leftovers._replace(untracked=stamps, submodules=submodule_states(tree)), status


def revert_paths(tree: Worktree, files: str, paths: Sequence[str], to: str) -> str:
    """A tree in which these paths are as they are in another."""
    private = {"GIT_INDEX_FILE": str(tree.git_folder / "cw-scratch"), "GIT_LITERAL_PATHSPECS": "1"}
    tree.git("read-tree", files, env=private)
    tree.git(
        "reset", "--quiet", "--pathspec-from-file=-", "--pathspec-file-nul", to, stdin=nul_join(paths), env=private
    )
    return tree.git("write-tree", env=private)


def _merge_blobs(tree: Worktree, ours: str, base: str, theirs: str) -> str:
    """Nothing if they conflict, or if one is missing."""
    sides: list[Path] = []
    for name in (ours, base, theirs):
        content = tree.git.run("cat-file", "blob", name)
        if not content.ok:
            return ""
        sides.append(tree.git_folder / f"cw-merge-{len(sides)}")
        write_atomic(sides[-1], content.out)
    merged = tree.git.run("merge-file", "-p", *map(str, sides))
    return tree.git("hash-object", "-w", "--stdin", stdin=merged.out) if merged.ok else ""


def transplant(tree: Worktree, old: str, new: str, onto: str) -> tuple[str, list[str]]:
    """Make in one tree the edits that lead from a second to a third. Also returns the files where that conflicts."""

    def edits(before: str, after: str) -> dict[str, list[str]]:
        """By path: old mode, new mode, old blob, new blob."""
        raw = tree.git.entries(*DIFF_TREE, before, after)
        return {path: about[1:].split()[:4] for about, path in zip(raw[::2], raw[1::2])}

    rivals = edits(old, onto)
    updates = []
    conflicts = []
    for path, (_, mode, old_blob, blob) in edits(old, new).items():
        if path in rivals:
            _, mode, _, rival_blob = rivals[path]
            blob = _merge_blobs(tree, rival_blob, old_blob, blob)
        if blob:
            updates.append(f"{mode} {blob}\t{path}")
        else:
            conflicts.append(path)
    private = {"GIT_INDEX_FILE": str(tree.git_folder / "cw-scratch")}
    tree.git("read-tree", onto, env=private)
    tree.git("update-index", "-z", "--index-info", stdin=nul_join(updates), env=private)
    return tree.git("write-tree", env=private), conflicts


# ==== Branch tips ====
# uses: Git; Origin; Tasks; The Node worker; Kept work

TASK_TRAILER = "Cortex-Task"
ROUND_TRAILER = "Cortex-Round"


class BranchTips(NamedTuple):
    """Where a task stands in the clone, after a fetch."""

    branch: str  # the task's own, or a spare one if that is another task's
    base: str  # a commit
    remote: str  # the commit of that branch, if it exists
    kept: Sequence[Kept]  # that this attempt builds on
    has_work: bool  # an earlier attempt at this review round left some


class _Authorship(NamedTuple):
    """Whose are the commits that a tip has beyond the base."""

    own: bool = False
    foreign: bool = False  # another task's
    this_round: bool = False


def _authorship(git: Git, task: Task, base: str, tip: str) -> _Authorship:
    trailers = "".join(f"%(trailers:key={key},valueonly,separator=%x20)%x1f" for key in (TASK_TRAILER, ROUND_TRAILER))
    found = _Authorship()
    for entry in git.entries("log", "-z", f"--format=%H%x1f{trailers}%s", f"{base}..{tip}", "--"):
        commit, owner, review_round, subject = entry.split("\x1f", 3)
        by_node = not owner and is_node_subject(task, subject)
        # On a first attempt nothing of this task can be there yet, so the same subject is another task's.
        mine = owner == task.id or (by_node and (task.attempt > 1 or task.resumed))
        if owner == task.id:
            this_round = (review_round or "0") == str(len(task.reviews))
        else:
            this_round = commit == task.handoff_commit or (mine and not task.reviews)
        foreign = not mine and bool(owner or by_node)
        found = _Authorship(found.own or mine, found.foreign or foreign, found.this_round or this_round)
    return found


def last_reviewed(git: Git, task: Task, tips: BranchTips) -> str:
    """The task's newest commit from before this round of review, if there is one."""
    if not task.reviews or not tips.remote:
        return ""
    trailers = " ".join(f"%(trailers:key={key},valueonly,separator=%x20)" for key in (TASK_TRAILER, ROUND_TRAILER))
    for line in git.lines("log", f"--format=%H {trailers}", f"{tips.base}..{tips.remote}", "--"):
        commit, *marks = line.split()
        if marks[:1] == [task.id] and marks[1:] != [str(len(task.reviews))]:
            return commit
    return ""


def _choose_branch(task: Task, refs: Mapping[str, str], push: bool) -> tuple[str, str]:
    """The branch, and the commit to go on from. Without `push`, local branches take the place of the origin's."""

    def tip_of(name: str) -> str:
        local = "" if push else refs.get(f"refs/heads/{name}")
        return local or refs.get(f"refs/remotes/origin/{name}", "")

    spare = f"{task.branch}-{task.short_id}"
    is_the_users = not push and f"refs/heads/{task.branch}" in refs  # and so is never moved
    branch = spare if tip_of(spare) or is_the_users else task.branch
    return branch, tip_of(branch) or tip_of(task.branch)


def _usable_kept(git: Git, task: Task, refs: Mapping[str, str], tips: BranchTips) -> BranchTips:
    for ref, commit in refs.items():
        if ref.startswith(KEPT_REFS) and (kept := Kept.of_ref(ref, commit)).kind in BUILT_ON:
            this_round = _authorship(git, task, tips.base, commit).this_round
            # If another machine has since taken the task to review, what we kept of an older try is obsolete.
            if this_round or not tips.remote or git.is_ancestor(tips.remote, commit):
                tips = tips._replace(kept=[*tips.kept, kept], has_work=tips.has_work or this_round)
    return tips


def find_tips(origin: Origin, task: Task, push: bool, cancel: Cancel) -> BranchTips:
    """Fetch, and choose the branch and the kept work."""
    clone = origin.clone
    git = clone.git
    fetch = partial(origin.fetch, task.base, f"{task.branch}*", cancel=cancel)  # as a pattern, it need not exist
    if clone.origin_url:
        with suppress(*(() if push else [NoSuchBase])):  # then it may be a local one
            fetch()
    names = (task.base, task.branch, f"{task.branch}-{task.short_id}")
    patterns = [f"refs/{place}/{name}" for place in ("remotes/origin", "heads") for name in names]
    refs = git.refs(*patterns, f"{KEPT_REFS}/*/{task.id}/*/*")
    base = refs.get(f"refs/remotes/origin/{task.base}") or refs.get(f"refs/heads/{task.base}")
    if not base:
        fix = "make a first commit, or give --base"
        raise CwError(f"the base branch {task.base} does not exist, or has no commit", fix)
    branch, remote = _choose_branch(task, refs, push)
    if remote and (clone.common / "shallow").exists() and not git.run("merge-base", base, remote).ok:
        fetch(deepen=True)
    found = _authorship(git, task, base, remote) if remote else _Authorship()
    # The hub names a branch after a key and a title, which another task may have had. A lead's own name is meant.
    is_named_by_hub = found.foreign and branch.endswith(f"/{task.ref_key}-{slug(task.title, spell_out=False)}")
    if is_named_by_hub and not found.own:
        return _usable_kept(git, task, refs, BranchTips(names[-1], base, "", (), has_work=False))
    return _usable_kept(git, task, refs, BranchTips(branch, base, remote, (), found.this_round))


# ==== Starting point ====
# uses: Git; Clone; Kept work; A task's git folder; Worktree; Taking objects back; Branch tips


class Start(NamedTuple):
    """What the task's commit will be made from."""

    parents: Sequence[str]
    head: str  # the commit that the engine finds checked out
    pending: bool = False  # that commit is scaffolding, with a draft or a conflicted merge in it
    conflicts: Sequence[str] = ()


def merge(tree: Worktree, head: str, other: str, *how: str) -> tuple[Commit, list[str]]:
    """Merge a commit into the one that is checked out. Conflicts are committed with their markers, and returned."""
    git = tree.git
    identity = fallback_identity(tree.config)
    tree.mark_used()
    copy_shallow_list(tree.git_folder, tree.clone)  # a fetch may have deepened it
    options = ("--quiet", "--no-ff", "--no-commit", "--no-squash", "--no-verify-signatures", "--no-autostash")
    ran = git.run("merge", *options, *how, other, env=identity)
    conflicts = [] if ran.ok else git.entries("diff", "-z", "--name-only", "--diff-filter=U")
    if not ran.ok and not conflicts:
        raise GitError(f"cannot merge {other[:12]} into the task's branch: {ran.why}")
    if conflicts:
        git("add", "--update")
    files = git("write-tree")
    git("merge", "--quit")
    take_back_tree(tree, files, head)
    sign = not conflicts and tree.clone.signs(tree.config)
    commit = tree.clone.make_commit(files, [head, other], encode(f"Merge {other[:12]}\n"), identity, sign)
    tree.pin({f"merge-{other[:12]}": commit})
    tree.move_head(commit)
    return Commit(commit, files), conflicts


def _independent(git: Git, commits: Iterable[str]) -> list[str]:
    """In their order, less each that another of them already includes."""
    distinct = list(dict.fromkeys(filter(None, commits)))
    needed = git("merge-base", "--independent", *distinct).split() if len(distinct) > 1 else distinct
    return [commit for commit in distinct if commit in needed]


def commits_to_start_from(git: Git, tips: BranchTips) -> list[str]:
    return _independent(git, [tips.remote, *(kept.commit for kept in tips.kept), tips.base])


def published_parents(git: Git, tips: BranchTips, draft: str) -> list[str]:
    """What the origin refused may be in any commit that it lacks, and not only in the last."""
    published = [tips.base, tips.remote, *(item.commit for item in tips.kept if item.kind is KeptKind.PUSHED)]
    commits = git("rev-list", "--boundary", draft, "--not", *filter(None, published)).split()
    return [commit[1:] for commit in commits if commit.startswith("-")] or [tips.base]


def marked_files(git: Git, parents: Sequence[str], files: str) -> list[str]:
    """The files that hold conflict markers of ours which no parent has."""
    pattern = "-G^(<{7,} HEAD|>{7,} [0-9a-f]{40})"
    return sorted(set.intersection(*(set(git.changed_paths(parent, files, "--text", pattern)) for parent in parents)))


def merge_into_start(tree: Worktree, tips: BranchTips, commits: Sequence[str]) -> Start:
    """Merge the other commits into the first, which is checked out.

    A draft was refused and a conflict has markers, so neither may enter the branch's history: their content
    goes into the starting tree, and the published commits under them become parents of the task's commit.
    """
    git = tree.clone.git
    drafts = {kept.commit for kept in tips.kept if kept.kind is KeptKind.DRAFT}
    head = commits[0]
    parents: list[str] = []
    conflicts: list[str] = []
    pending = False
    for commit in commits:
        if commit != commits[0]:
            merged, new_conflicts = merge(tree, head, commit)
            head = merged.id
            conflicts += new_conflicts
        pending = pending or bool(conflicts) or commit in drafts
        if commit in drafts:
            parents += published_parents(git, tips, commit)
        elif pending:
            parents.append(commit)
        else:
            parents = [head]
    if not pending:
        return Start(parents, head)
    parents = _independent(git, parents)
    return Start(parents, head, pending=True, conflicts=sorted({*conflicts, *marked_files(git, parents, head)}))


# ==== Proof of an install ====
# uses: Processes; Profile; Worktree; Private files

# Tools keep these inside an install. What is new in them is deleted, and counts as no change.
_INNER_CACHES = frozenset({"__pycache__", ".cache", ".vite", ".vite-temp", ".vitest", ".tmp", ".lock"})
_CHANGES_WITH_EACH_SHELL = (
    r"_|SHLVL|(?:OLD)?PWD|COLUMNS|LINES|DISPLAY|(?:TERM|TMUX|SSH_|VSCODE_|WINDOW)\w*|\w*SESSION\w*"
)


def entries_beneath(path: str, is_in_cache: bool = False) -> Iterator[tuple[str, os.stat_result, bool]]:
    """A file, or a folder and all that is in it, in a fixed order; and whether each is in a cache."""
    with suppress(OSError):
        info = os.lstat(path)
        is_in_cache = is_in_cache or os.path.basename(path) in _INNER_CACHES
        yield path, info, is_in_cache
        for name in sorted(os.listdir(path)) if is_real_folder(info) else ():
            yield from entries_beneath(os.path.join(path, name), is_in_cache)


def stamp_of_install(root: Path, made: Iterable[str], clock: int) -> str:
    """Changes with any edit, rename or deletion among what setup made. It clears the caches of all since that time."""
    stamp = 0
    for entry in made:
        for path, info, is_in_cache in entries_beneath(long_path(root / entry)):
            if is_real_folder(info):  # its own times change with a cache in it
                about = "" if is_in_cache else f"{path}{info.st_mode}"
            elif is_in_cache and max(info.st_ctime_ns, info.st_mtime_ns) > clock:
                about = ""
                with suppress(OSError):
                    os.unlink(path)
            elif is_in_cache and path.endswith((".pyc", ".lock")):  # no tool misses one
                about = ""
            else:
                about = f"{path}{info.st_mode} {info.st_ctime_ns} {info.st_mtime_ns} {info.st_size}"
            stamp = zlib.crc32(encode(about), stamp)
    return f"{stamp:08x}"


def circumstances_of(tree: Worktree, command: str, profile: Profile) -> str:
    """The environment, the tools, git's settings and the copied files: an install is good only under the same."""
    words = sorted({"node", "python3", *re.findall(r"(?:^|[;&|] *)([\w.-]+)", command)})
    tools = [file_stamp(Path(os.path.realpath(path))) for path in map(which, words) if path]
    copies = [(name, file_stamp(tree.clone.path / name)) for name in files_to_copy(tree.clone, profile)]
    variables = sorted(item for item in os.environ.items() if not re.fullmatch(_CHANGES_WITH_EACH_SHELL, item[0]))
    settings = (file_stamp(Path.home() / ".npmrc"), tree.git_folder_stamp(), tree.sandbox.grants, tree.sandbox.is_on)
    return digest(command, variables, tools, copies, settings)


# ==== Setup ====
# uses: Git; Profile; Kinds of project; Installs; Outcomes; Worktree; Job; Hooks; Private files; Leftovers;
#       Snapshots; Proof of an install


RunSetup = Callable[[str], StepResult]


class _Install(NamedTuple):
    """What the last setup made. It is stored in the sidecar, for the next task and the next `cw run`."""

    commit: str = ""  # that it was made for; none if it failed
    circumstances: str = ""
    made: Sequence[str] = ()  # the files and whole folders
    stamp: str = ""
    leftovers: Leftovers = Leftovers()


def _copy_git_settings(source: Path, target: Path) -> None:
    import shutil

    for name in ("config", "hooks"):
        remove_tree(target / name)
    shutil.copy(source / "config", target, follow_symlinks=False)
    if (source / "hooks").is_dir() and not (source / "hooks").is_symlink():
        shutil.copytree(source / "hooks", target / "hooks", symlinks=True)


class Setup:
    """The install in a worktree, for setup ahead, a task's engine, each run of its tests, and `cw check`.

    After `make_ready` the worktree is as a fresh clone of the commit would be after setup. An install is kept only
    while it is provably untouched and its inputs are the same. Setup's git config and hooks are part of it.
    """

    def __init__(self, tree: Worktree) -> None:
        self.tree = tree
        self.file = tree.sidecar / "install.json"
        self.git_settings = tree.sidecar / "install-git"
        self.install = _Install()
        with suppress(ValueError, OSError):
            if tree.record.spared is not None:
                self.install = read_record(_Install, json.loads(self.file.read_bytes()))
        self.underway: tuple[str, Recipe] | None = None  # the commit for which setup is running

    @property
    def leftovers(self) -> Leftovers:
        return self.install.leftovers

    def make_ready(
        self, job: Job, commit: str, profile: Profile, recipe: Recipe, run: RunSetup, is_new: bool
    ) -> StepResult:
        """The commit must be checked out, with nothing beside it but what setup made. `is_new` for a task's first."""
        tree = self.tree
        if is_new and tree.record.spared is None:  # the checkout has deleted it
            self.install = _Install()
        if not is_new and not recipe.command and not self.install.circumstances:  # there is nothing to keep or to make
            return StepResult()
        to_run = self._what_to_run(commit, profile, recipe, is_new)
        is_kept = to_run is not None
        if not is_kept or to_run:
            self._clear(keep_installed=is_kept, is_new=is_new)
        if self.install.commit and is_new:
            self.restore_git_settings()
        if is_kept and is_new and recipe.command:
            job.transcript.say(f"setup: {recipe.command} was done ahead")
        has_hook = (is_new or not is_kept) and run_checkout_hook(job, commit)
        if has_hook and not is_kept and tree.strangers():  # it runs for each task, and must not find its own files
            recipe = Recipe(recipe.command)
        command = recipe.command if to_run is None else to_run
        copied = self.leftovers.copied
        if not is_kept or to_run:
            copied |= copy_files(tree, profile)
        else:
            learn_private_files(tree.clone, copied)
        if not command and not has_hook and copied == self.leftovers.copied:
            return StepResult()
        try:
            return self._run(commit, profile, recipe, partial(run, command) if command else StepResult, copied)
        finally:
            self.underway = None

    def _run(
        self, commit: str, profile: Profile, recipe: Recipe, run: Callable[[], StepResult], copied: frozenset[str]
    ) -> StepResult:
        tree = self.tree
        circumstances = circumstances_of(tree, recipe.command, profile)
        tree.spare(None)
        self.underway = (commit, recipe)
        result = run()
        leftovers = note_leftovers(tree, copied)
        made = [
            entry for entry in tree.strangers() if not entry.endswith("__pycache__/") and not self._is_checked(entry)
        ]
        stamp = stamp_of_install(tree.path, made, leftovers.clock)
        self.install = _Install("" if result.failure else commit, circumstances, made, stamp, leftovers)
        _copy_git_settings(tree.git_folder, make_private_folder(self.git_settings))
        if recipe.is_lasting and not result.failure and not leftovers.tree:
            self.file.write_bytes(encode(json.dumps(write_record(self.install))))
            tree.spare(made)
        return result

    def _what_to_run(self, commit: str, profile: Profile, recipe: Recipe, is_new: bool) -> str | None:
        """What brings the install up to date, which may be nothing. None if it must be made anew."""
        tree = self.tree
        install = self.install
        if not install.commit or install.leftovers.tree:  # a checkout has undone its edits to tracked files
            return None
        try:
            moved = tree.moved(install.commit, commit)
        except GitError:  # the clone has since dropped that commit
            return None
        if recipe.depends_on(moved) or install.circumstances != circumstances_of(tree, recipe.command, profile):
            return None
        # An engine can start on the word of `setupInputs`. A verdict cannot rest on it.
        if moved and (recipe.is_plain or not is_new) and self._has_built(recipe):
            return None
        if install.stamp != stamp_of_install(tree.path, install.made, install.leftovers.clock):
            return None
        return recipe.repeat if moved or (tree.path / ".gitmodules").exists() else ""

    def _has_built(self, recipe: Recipe) -> bool:
        """From the sources, and so that only a whole new install would build it again."""
        if re.search(r"\b(?:npm|pnpm|yarn|bun) ", recipe.command):
            manifests = self.tree.git.entries("ls-files", "-z", "package.json", "*/package.json")
            if any(has_build_scripts(self.tree.path / name) for name in manifests):
                return True
        copied = {name.partition("/")[0] for name in self.leftovers.copied} | self.leftovers.copied
        built = [
            entry for entry in self.install.made if not is_installed_file(entry) and entry.rstrip("/") not in copied
        ]
        return bool(built) and not re.search(r"\b(?:uv|poetry|pip) ", recipe.repeat)  # whose repeat builds again

    def _clear(self, keep_installed: bool, is_new: bool) -> None:
        tree = self.tree
        if is_new and tree.record.spared is None:
            return
        if not keep_installed:
            tree.owner.end_all()
            tree.spare(None)
            self.install = _Install()
            tree.reset_git_settings()
        self.delete_strangers(lambda entry: keep_installed and is_installed_file(entry))
        for path in tree.git.entries("ls-files", "-z", *(f"*{name}" for name in BUILD_FILES)):
            if is_plain_file_in(tree.path, tree.path / path):
                os.utime(tree.path / path)  # or the tool would think that what it built from them is still there

    def restore_git_settings(self) -> None:
        """Undo what the engine has done to the config and the hooks."""
        if self.install.circumstances:
            _copy_git_settings(self.git_settings, self.tree.git_folder)
        else:
            self.tree.reset_git_settings()

    def _is_checked(self, entry: str) -> bool:
        """Whether it is a cache that its tool checks against the sources, and so may stay."""
        folder = self.tree.path / entry
        return any(folder.name == kind.checked_cache and folder.with_name(kind.marker).is_file() for kind in KINDS)

    def delete_strangers(self, stays: Callable[[str], bool] | None = None) -> None:
        """All that is not in the commit; by default, less what setup made."""
        stays = stays or frozenset(self.install.made).__contains__
        for entry in self.tree.strangers():
            if not stays(entry) and not self._is_checked(entry):
                self.tree.mark_used()
                remove_or_move_aside(self.tree.path / entry.rstrip("/"))

    def strays(self) -> list[str]:
        """What is neither in the commit nor setup's, and also what was written since into a folder that setup built."""
        found = []
        made = frozenset(self.install.made)
        for entry in self.tree.strangers():
            if self._is_checked(entry):
                self._date_edits()
            elif entry not in made:
                found.append(entry)
            elif not is_installed_file(entry):
                for path, info, is_in_cache in entries_beneath(str(self.tree.path / entry)):
                    if not is_in_cache and not is_real_folder(info) and changed_at(Path(path)) > self.leftovers.clock:
                        found.append(Path(path).relative_to(self.tree.path).as_posix())
        return found

    def _date_edits(self) -> None:
        """Such a tool goes by the mtime, which a file that was moved or copied into place brings with it."""
        tree = self.tree
        moved = set(tree.moved(tree.record.commit, tree.git("rev-parse", "HEAD")))
        for path in tree.git.entries("ls-files", "-z"):
            file = tree.path / path
            if (path in moved or changed_at(file) > tree.record.clock) and file.is_file() and not file.is_symlink():
                os.utime(file)


# ==== Lessons ====
# uses: Worktree

RED_BASE_KNOWN_FOR_S = 3600.0  # as is a guessed setup that failed, perhaps for want of a network
USELESS_GUESS_KNOWN_FOR_S = 24 * 3600.0


class Lesson(NamedTuple):
    """Something that failed on the base."""

    why: str
    failing: frozenset[str] = frozenset()
    until: float = 0.0


class Lessons:
    """What a folder's earlier tasks have paid to find out. It is safe to lose."""

    def __init__(self, tree: Worktree) -> None:
        self.file = tree.folder / "lessons.json"
        self.terms = (tree.sandbox.grants, tree.sandbox.is_on)
        self.known: dict[str, Lesson] = {}
        with suppress(ValueError, OSError):
            stored = {key: read_record(Lesson, as_dict(value)) for key, value in as_dict(read_json(self.file)).items()}
            self.known = {key: lesson for key, lesson in stored.items() if lesson.until > time.time()}

    def recall(self, *about: object) -> Lesson | None:
        return self.known.get(digest(about, self.terms))

    def learn(self, lesson: Lesson, lifetime: float, *about: object) -> None:
        self.known[digest(about, self.terms)] = lesson._replace(until=time.time() + lifetime)
        with suppress(OSError):
            write_json(self.file, {key: write_record(known) for key, known in self.known.items()})


# ==== A project's plan ====
# uses: Profile; Installs; Guesses; Needs; Outcomes; Worktree; Job; Setup; Lessons


_CANNOT_START = r"(?m): (?:command )?not found$|is not recognized as|No module named|Error 127$"


class Plan:
    """How one base is set up and tested: as a person has said, or else as we guess."""

    def __init__(
        self, tree: Worktree, base: str, profile: Profile, setup: str | None = None, test: str | None = None
    ) -> None:
        """`setup` and `test` are the task's own."""
        self.tree = tree
        self.base = base
        self.profile = profile
        self.own_setup = setup
        self.lessons = Lessons(tree)
        self.test_command = test_command_for(profile, test)  # None leaves it to the guesses
        self.is_tasks_own = test is not None and test != test_command_for(profile)
        self.setup_guess: SetupGuess | None = None  # the one that has worked
        self.setup_trouble = ""  # why none has
        self.cached_files: CommitFiles | None = None

    @property
    def files(self) -> CommitFiles:
        self.cached_files = self.cached_files or CommitFiles(self.tree.clone.git, self.base)
        return self.cached_files

    @property
    def is_guessed(self) -> bool:
        return self.test_command is None

    @property
    def test_commands(self) -> list[str]:
        if self.test_command is not None:
            return list(filter(None, [self.test_command]))
        # With no environment of its own, the tests of a package could import another copy of it.
        return [] if self.setup_trouble and is_python_package(self.files) else guess_tests(self.files)

    @property
    def recipe(self) -> Recipe:
        """For the files that are checked out."""
        guess = self.setup_guess
        if not guess and not self.setup_trouble and needs_node_install(read_package(self.tree.path, [])):
            guess = None if needs_node_install(self.files.package) else NODE_GUESS  # the task has added the first one
        return recipe_for(self.tree.path, self.profile, self.own_setup, guess)

    def _setup_guesses(self) -> list[SetupGuess]:
        if choose_command(self.own_setup, "CORTEX_SETUP_CMD", self.profile.setup_command) is not None:
            return []
        return guess_setups(self.files, has_test_command=bool(self.test_command))

    def set_up(self, job: Job, setup: Setup, commit: str, run: RunSetup) -> StepResult:
        """Make a new checkout ready. A guess that fails gives way to the next, and the last to no guess."""
        is_new = True
        for guess in self._setup_guesses():
            self.setup_guess = guess
            lesson = self.lessons.recall(guess.command, self.files.key)
            if not lesson:
                result = setup.make_ready(job, commit, self.profile, self.recipe, run, is_new)
                if not result.failure or commit != self.base:  # then earlier work may be at fault
                    self.setup_trouble = ""
                    return result
                is_new = False
                lesson = Lesson(one_line(result.describe("the guessed setup"), 500))
                self.lessons.learn(lesson, RED_BASE_KNOWN_FOR_S, guess.command, self.files.key)
            self.setup_trouble = lesson.why
        self.setup_guess = None
        return setup.make_ready(job, commit, self.profile, self.recipe, run, is_new)

    def uselessness(self, command: str) -> Lesson | None:
        if not self.is_guessed or not self.lessons.known:
            return None
        recall = partial(self.lessons.recall, command, self.setup_guess)
        return recall(self.files.key) or recall(self._base_tree())

    def learn_uselessness(self, command: str, why: str, result: StepResult) -> None:
        """One that starts and fails may be a plain red test, which the base's next commit mends."""
        if result.timed_out or result.ran_nothing or result.refusal or re.search(_CANNOT_START, result.output):
            self.lessons.learn(Lesson(why), USELESS_GUESS_KNOWN_FOR_S, command, self.setup_guess, self.files.key)
        else:
            self.lessons.learn(Lesson(why), RED_BASE_KNOWN_FOR_S, command, self.setup_guess, self._base_tree())

    def _base_tree(self) -> str:
        return self.tree.clone.git.resolve(f"{self.base}^{{tree}}")

    def red_base(self, command: str) -> Lesson | None:
        return self.lessons.recall(command, self._base_tree()) if self.lessons.known else None

    def learn_red_base(self, command: str, result: StepResult) -> None:
        lesson = Lesson(last_lines(result.output, 40, 3000) or result.failure, result.failing)
        self.lessons.learn(lesson, RED_BASE_KNOWN_FOR_S, command, self._base_tree())


# ==== Setup ahead ====
# uses: Origin; Profile; Tasks; A task's git folder; Worktree; Job; Setup; A project's plan


class SetupAhead:
    """Takes an idle worktree to the base's tip and runs setup there, in the background."""

    def __init__(self, tree: Worktree) -> None:
        self.tree = tree
        self.setup = Setup(tree)
        self.cancel = Cancel()
        self.thread: threading.Thread | None = None
        self.tip = ""  # where the idle worktree is
        self.in_setup = False
        self.has_made_way = False  # the worktree was cleared for the arriving task while that fetched
        self.fatal_tip = tree.record.installing  # we were killed during its setup, and might be again

    @property
    def is_running(self) -> bool:
        return bool(self.thread and self.thread.is_alive())

    def begin(
        self, base: str, timeout: float, at_tip: Callable[[str, Cancel], bool], done: Callable[[Exception | None], None]
    ) -> None:
        """`at_tip` is called with the base's tip, once that is fetched, and says whether to go on."""

        def finish(error: Exception | None) -> None:
            if self.in_setup and isinstance(error, Cancelled):
                self.tip = ""
            self.in_setup = False
            done(error)

        self.cancel = Cancel()
        job = Job.unattended(self.tree, timeout, self.cancel)
        job.low_priority = True
        self.thread = in_background(partial(self._prepare, job, base, at_tip), finish)

    def _prepare(self, job: Job, base: str, at_tip: Callable[[str, Cancel], bool]) -> None:
        tree = self.tree
        cancel = job.stop_work
        tree.look_at_clone()
        if not self.tip:
            tree.release()
            tree.scrub()
        cancel.check()
        base, tip = self._fetch_tip(base, cancel)
        if not at_tip(tip, cancel) or tip == self.fatal_tip or (tip == self.tip and tree.path.exists()):
            return
        self.tip = ""
        cancel.check()
        tree.check_out([tip], Names(base=base, base_commit=tip), cancel)
        self.tip = tip
        plan = Plan(tree, tip, load_profile(tree.path))
        if plan.profile.setup_ahead and plan.recipe.is_lasting:
            self.in_setup = True
            self._carry_out(job, plan)

    def _fetch_tip(self, base: str, cancel: Cancel) -> tuple[str, str]:
        """The last task's base or, if there is none or it has been deleted, the default branch; and its commit."""
        branch = base or self.tree.origin.default_branch(cancel)
        try:
            self.tree.origin.fetch(branch, cancel=cancel)
        except NoSuchBase:
            if not base:
                raise
            return self._fetch_tip("", cancel)
        return branch, self.tree.clone.git("rev-parse", f"refs/remotes/origin/{branch}")

    def _carry_out(self, job: Job, plan: Plan) -> None:
        tree = self.tree
        tree.save(tree.record._replace(installing=plan.base))
        try:
            result = plan.set_up(job, self.setup, plan.base, partial(job.run_line, SETUP))
        finally:
            tree.owner.end_all()
            tree.save(tree.record._replace(installing=""))
        tree.scrub()  # or the task would have to
        if result.failure:
            raise CwError(result.describe("setup"))

    def stop(self) -> None:
        self.cancel.set("the worktree is needed")
        if self.thread:
            self.thread.join()

    def give_up(self) -> None:
        """For whoever needs the worktree."""
        self.stop()
        self.tip = ""

    def make_way(self) -> None:
        """For a task that has arrived: get on with what it needs in any case, while it fetches."""
        self.tree.look_at_clone()
        self.has_made_way = not self.is_running
        if self.has_made_way:
            self._clear()

    def _clear(self) -> None:
        if not self.tree.is_scrubbed:
            self.tree.scrub()
        elif self.tree.record.commit:
            self.tree.sweep_idle()

    def claim(self, task: Task, commits: Sequence[str], cancel: Cancel) -> None:
        """Hand the worktree to a task. It waits for a setup that is running, unless it would have no use for that."""
        try:
            if self.thread and (underway := self.setup.underway):
                installed, recipe = underway
                moved = [path for commit in commits for path in self._differences(installed, commit, commits)]
                if task.setup_command in (None, recipe.command) and not recipe.depends_on(moved):
                    with cancel.calling(partial(self.cancel.set, "the task was cancelled")):
                        self.thread.join()
        finally:
            self.give_up()
        if not self.has_made_way:
            self._clear()

    def _differences(self, installed: str, commit: str, commits: Sequence[str]) -> list[str]:
        """Of a commit that is yet to be merged with others, only its own changes will show in the end."""
        git = self.tree.clone.git
        if commit != commits[-1]:
            return git.changed_paths(git.run("merge-base", commit, commits[-1]).text or installed, commit)
        return self.tree.moved(installed, commit)


# ==== Stored state ====
# uses: Usage; Tasks; The Node worker; Leftovers; Starting point

FORMAT = 1  # of state.json and start.json. 0.1.0 refuses a higher one, so new data goes under new keys.
_LEFTOVERS_FILE = "leftovers.json"
_FEW_LEFTOVERS = 100


class Phase(Enum):
    """How far a change has come. Only the first two are ever stored."""

    EDITING = "engine"  # the worktree's files are the truth
    SNAPSHOTTED = "snapshot"  # the snapshot is
    FINISHED = "finished"  # its commit is, and is on its way
    SAFE = "safe"


class StoredTask(NamedTuple):
    """As much of a task as is needed to save its work, and to show it."""

    id: str
    key: str = ""
    title: str = ""
    branch: str = ""
    base: str = ""
    attempt: int = 1
    engine: str = ""

    @staticmethod
    def of(task: Task) -> StoredTask:
        return StoredTask(
            task.id, task.key, one_line(task.title, 200), task.branch, task.base, task.attempt, task.engine
        )

    def to_task(self) -> Task:
        return Task(self.id, self.key, self.title, self.branch, self.base, self.attempt, engine=self.engine)


class JournalEntry(NamedTuple):
    """All that is needed to get a task's work out of the worktree after a crash."""

    task: StoredTask
    start: Start
    snapshot: str  # the last one's `work`
    phase: Phase = Phase.EDITING
    round: int = 0  # of review
    push: bool = True
    leftovers: Leftovers = Leftovers()
    leftovers_in_file: bool = False
    replaces: Sequence[str] = ()  # kept refs whose content this work includes
    conversation: Conversation = Conversation()
    usage: Usage = Usage()
    unknown: Mapping[str, Any] = {}


class RunningTask(NamedTuple):
    """For `cw status`; and, if it is still there at a start, the sign of a crash."""

    id: str = ""
    key: str = ""
    title: str = ""
    attempt: int = 1
    engine: str = ""
    step: str = ""
    since: float = 0.0


class Registration(NamedTuple):
    project_id: str | None = None
    hub_version: str = ""
    at: str = ""


class Reload(NamedTuple):
    """How the last trial of a new version went."""

    at: float = 0.0
    error: str | None = None


class LinkState(Enum):
    CONNECTING = "connecting"
    CONNECTED = "connected"
    RECONNECTING = "reconnecting"


class State(NamedTuple):
    """state.json."""

    format: int = FORMAT
    repo: str = ""
    # What must outlive a crash.
    work: JournalEntry | None = None
    outbox: Sequence[Json] = ()  # frames that the hub has not yet confirmed
    active_task_id: str | None = None  # the task that the hub holds for this agent
    task: RunningTask | None = None
    running: bool = False  # a `cw run` has begun and has not tidied up
    # What is worth remembering.
    base: str = ""  # of the last task
    kept: int = 0  # not 0 if there may be kept work, so that `cw ls` seldom has to ask git
    resting: Mapping[str, float] = {}  # by engine, the end of its limit
    last_registered: Registration | None = None
    refused: str | None = None  # by the hub, for good
    reload: Reload | None = None
    # What the running agent shows to the commands.
    pid: int = 0
    version: str | None = None
    link: LinkState | None = None
    link_error: str | None = None
    leaving: str | None = None
    not_ready: Sequence[str] = ()
    signed_out: Mapping[str, str] = {}
    sandbox: str | None = None  # on, off, or why it does not work
    repository_known: bool | None = None  # to the hub; None until it has been asked
    unknown: Mapping[str, Any] = {}


class Damaged(CwError):
    def __init__(self, path: Path, why: object) -> None:
        super().__init__(f"{path} is damaged: {why}")
        self.path = path

    def set_aside(self) -> str:
        target = self.path.with_name(f"{self.path.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}")
        os.replace(self.path, target)
        return f"{self.message}; it was set aside as {target.name}"


def read_stored(path: Path) -> Json | None:
    try:
        data = read_json(path)
    except ValueError as error:
        raise Damaged(path, error) from None
    if data and as_number(data.get("format")) > FORMAT:
        raise CwError(f"{path} was written by a newer cw", "run `cw update`")
    return data


def is_outcome_frame(frame: object) -> bool:
    return all(as_text(as_dict(frame).get(name)) for name in ("type", "taskId"))


def read_state(folder: Folder) -> State:
    """Raises Damaged."""
    path = folder / "state.json"
    try:
        state = read_record(State, take_over_node_state(read_stored(path) or {}))
    except ValueError as error:
        raise Damaged(path, error) from None
    if not all(map(is_outcome_frame, state.outbox)) or (state.work and not state.work.start.parents):
        raise Damaged(path, "its journal cannot be read")
    return state


def salvage_outbox(path: Path) -> list[Json]:
    """The unsent outcomes of a state.json in which something else is wrong."""
    with suppress(ValueError):
        return list(filter(is_outcome_frame, as_list(as_dict(read_json(path)).get("outbox"))))
    return []


class Store:
    """state.json, for the process that holds the folder's lock."""

    def __init__(self, folder: Folder, report: Callable[[str], None]) -> None:
        self.folder = folder
        self.path = folder / "state.json"
        self.was_read = self.path.exists()
        self.saved: State | None = None
        self.leftovers_on_disk: Leftovers | None = None
        try:
            self.state = read_state(folder)
        except Damaged as damage:
            self.state = State(outbox=salvage_outbox(self.path))
            self.was_read = False
            report(damage.set_aside())

    def save(self, state: State) -> None:
        self.state = state
        if state != self.saved:
            write_atomic(self.path, encode(json.dumps(write_record(state)) + "\n"))
            self.saved = state

    def try_to_save(self, state: State) -> None:
        """On a full disk the state lives on in memory, until a later try succeeds."""
        with suppress(OSError):
            self.save(state)

    def write_journal(self, entry: JournalEntry | None) -> None:
        """A long list of leftovers gets a file of its own, or it would be written again with every small change."""
        try:
            if entry and len(entry.leftovers.untracked) + len(entry.leftovers.ignored) > _FEW_LEFTOVERS:
                if entry.leftovers is not self.leftovers_on_disk:
                    write_atomic(self.folder / _LEFTOVERS_FILE, encode(json.dumps(write_record(entry.leftovers))))
                    self.leftovers_on_disk = entry.leftovers
                entry = entry._replace(leftovers=Leftovers(), leftovers_in_file=True)
            self.save(self.state._replace(work=entry))
        except OSError as error:
            raise MachineFault(f"cannot write the journal: {explain(error)}", "free some disk space") from None

    def read_journal(self) -> JournalEntry | None:
        entry = self.state.work
        if not entry or not entry.leftovers_in_file:
            return entry
        leftovers = read_record(Leftovers, json.loads((self.folder / _LEFTOVERS_FILE).read_bytes()))
        return entry._replace(leftovers=leftovers, leftovers_in_file=False)


# ==== Prompts ====
# uses: Tasks; Outcomes; Leftovers


class Situation(NamedTuple):
    """What an engine must know beyond the task itself."""

    test_command: str = ""
    runs_commands: bool = True
    has_work: bool = False  # of an earlier attempt
    failure: str = ""  # of the last attempt
    conflicts: Sequence[str] = ()
    setup_failure: str = ""
    red_base: str = ""  # the end of the tests' output there
    is_confined: bool = False


def conflict_request(files: Sequence[str]) -> str:
    return paragraphs(
        "## Merge conflicts",
        "Newer commits were merged into this work, and these files conflict. Edit each so that it keeps the"
        " intent of both sides and has no conflict marker left.",
        bullets(files),
    )


def _refusal_advice(result: StepResult) -> str:
    if not result.refusal:
        return ""
    advice = "If your change needs that, make it do without. If the project does, change nothing for it, and say so."
    return f"It seems that {result.refusal.message}. {advice}"


def repair_request(result: StepResult, what: str, aside: Sequence[str]) -> str:
    """`aside` is what the engine made, and the commit does not have."""
    missing = [path for path in aside if not is_cache(path)]
    return paragraphs(
        "## Setup fails" if what == "setup" else "## The tests fail",
        f"The worker ran {what} on your work, as a fresh clone would have it, and it failed ({result.failure}):",
        fenced(result.command),
        "Its output ends:",
        fenced(result.output),
        _refusal_advice(result),
        "These are not in the commit, as git ignores them or they are empty, so they were not there:"
        if missing
        else "",
        bullets(missing[:50]),
        "Fix the cause. Do not weaken or remove a test to make it pass.",
    )


def red_base_request(result: StepResult, of_base: str) -> str:
    return paragraphs(
        "## The tests fail, also without your work",
        fenced(result.command),
        "With your work, its output ends:",
        fenced(result.output),
        "On the base branch, it ends:",
        fenced(of_base),
        "If the task is to mend this, or your work adds to it, fix that. Otherwise change nothing, and say so.",
    )


def hook_request(result: StepResult) -> str:
    return paragraphs(
        "## A git hook refuses the work",
        f"The worker ran `{result.command}`, and it failed ({result.failure}). Its output ends:",
        fenced(result.output),
        _refusal_advice(result),
        "Fix the cause in the files. Do not change the hooks or turn them off.",
    )


def secret_request(finding: str) -> str:
    return paragraphs(
        "## The work holds a secret",
        f"It cannot be pushed: {finding}.",
        "Take it out. Where an example needs a value, write a placeholder; where code needs it, read it from the"
        " environment.",
    )


def _reviews(task: Task) -> str:
    parts = ["## Reviews", "The work so far was sent back. Address the latest review."]
    for number, review in enumerate(reversed(task.reviews)):
        which_one = "Earlier" if number else "Latest"
        parts += [f"### {which_one} review, by {review.by or 'the lead'} ({review.verdict})", review.feedback]
    return paragraphs(*parts)


def _news(task: Task, situation: Situation) -> str:
    """All that has happened since the task was first given."""
    parts = []
    if task.reviews:
        parts.append(_reviews(task))
    if task.handoff_note:
        parts += ["## Handoff", task.handoff_note]
    if task.resumed:
        parts.append("A run of this task was cut off. Look at what it left, and carry on from there.")
    if situation.has_work:
        parts.append("Work of an earlier attempt is already in this folder: build on it.")
    if situation.failure:
        parts += ["## Why the last attempt failed", fenced(situation.failure)]
    if situation.conflicts:
        parts.append(conflict_request(situation.conflicts))
    if situation.setup_failure:
        parts += ["## Setup fails", "Make it work again.", fenced(situation.setup_failure)]
    return paragraphs(*parts)


def _rules(situation: Situation) -> str:
    rules = [
        "Work only inside the current folder. Nobody can answer a question, so make reasonable choices.",
        "Leave your changes in the files. The worker commits and pushes them: do not commit, push, stash or"
        " switch branch.",
        "The worker reports this task. Call no cortex_task_ tool but cortex_task_status and cortex_task_list,"
        " whatever other instructions say.",
        "Leave no scratch files behind, and nothing running or waiting: your turn is the only one.",
    ]
    if situation.is_confined:
        rules.append(
            "You run in a sandbox. It lets you write only this folder, temporary folders and package caches, and hides"
            " credentials. If it refuses something that the task needs, say so, and do not try to get around it."
        )
    if not situation.runs_commands:
        rules.append("Use file tools only. Any shell command ends your run at once.")
    rules.append("End with a short summary of what you changed, for the pull request.")
    rules.append(
        "If only a person can unblock you, put in it a line that starts with `BLOCKED:` and says what you need."
    )
    return paragraphs("## Rules", bullets(rules))


def build_prompt(task: Task, situation: Situation) -> str:
    """It opens with fixed text, as an engine may run a prompt that starts with a slash as a command."""
    parts = [f"# Task {task.key or task.id}: {task.title}", task.description]
    if task.files:
        parts += ["## Files", bullets(task.files)]
    parts.append(_news(task, situation))
    if situation.test_command:
        advice = "Run it yourself before you finish."
        if not situation.runs_commands:
            advice = "Read the tests, as you cannot run them."
        intro = f"The worker runs this command afterwards, and the task fails if it does. {advice}"
        parts += ["## Tests", intro, fenced(situation.test_command)]
    if situation.red_base:
        parts += [
            "It already fails on the base branch. Mend that only if the task asks for it:",
            fenced(situation.red_base),
        ]
    prompt = paragraphs(*parts, _rules(situation)) + "\n"
    if len(encode(prompt)) > PROMPT_LIMIT:
        fix = "shorten the description, or put the long part in a file of the repository"
        raise CwError(f"the task's text is larger than the limit of {size_text(PROMPT_LIMIT)}", fix)
    return prompt


# ==== The search for secrets ====
# uses: Git; Worktree; Private files

# Credentials that give themselves away, wherever the engine found them. The group is what must be new.
CREDENTIAL_SHAPES = (
    (b"PRIVATE KEY", rf"{PRIVATE_KEY_START}(?:\s*[\w-]+: [^\n]*)*((?:[\s\\\"',]*[A-Za-z0-9+/=]+)+)", "a private key"),
    (b"gh", r"\b(gh[pousr]_[A-Za-z0-9]{36,})", "a GitHub token"),
    (b"github_pat_", r"\b(github_pat_\w{36,})", "a GitHub token"),
    (b"glpat-", r"\b(glpat-[\w-]{20,})", "a GitLab token"),
    (b"xox", r"\b(xox[a-z]-[\w-]{24,})", "a Slack token"),
    (b"npm_", r"\b(npm_[A-Za-z0-9]{36})", "an npm token"),
    (b"sk-", r"(?<![\w-])(sk-[\w-]{32,})", "an API key"),
    (b"sk_", rf"\b(sk_live_\w{{16,}}|{HUB_KEY_SHAPE})", "an API key"),
    (b"AIza", r"\b(AIza[\w-]{35})", "a Google API key"),
    (b"AKIA", r"\b(AKIA(?![0-9A-Z]*EXAMPLE)[0-9A-Z]{16})\b", "an AWS key"),
)
TEST_OR_EXAMPLE = (
    r"(?i:(?:^|/)_*(?:tests?|testdata|testing|specs?|e2e|fixtures?|mocks?|examples?|samples?)_*/"  # a folder
    r"|(?:^|[/._-])(?:tests?|conftest|spec|fixtures?|example|sample)(?:[._-][^/]*)?$)|[a-z]Tests?[./]"  # a file
)
SEARCH_OVERLAP = 16 * KIB  # so that a secret is found although two pieces of a file each hold a part of it


def _is_made_up(word: str) -> bool:
    """Whether a word in the shape of a credential is only a placeholder for one."""
    return len(set(word[4:])) < 8 if word.startswith("AKIA") else not looks_random(word)


class BlobSearch:
    """Searches one file of a commit, a piece at a time."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self.found: dict[str, str] = {}  # each secret, and what to call it
        self.last = b""
        self.fingerprint = Fingerprint() if SECRETS.private_files else None
        self.may_show_credentials = all(re.search(TEST_OR_EXAMPLE, path) for path in paths)

    def add(self, chunk: bytes) -> None:
        window = self.last + chunk
        self.last = window[-SEARCH_OVERLAP:]
        text = decode(window)
        for secret in SECRETS.found_in(text):
            self.found[secret] = SECRETS.names[secret]
        if self.fingerprint:
            self.fingerprint.add(chunk)
        if not self.may_show_credentials:
            for hint, pattern, name in CREDENTIAL_SHAPES:
                if hint in window:
                    self._add_credentials(" ".join(re.findall(pattern, text)), name)

    def _add_credentials(self, text: str, name: str) -> None:
        for word in re.findall(r"[\w+/=-]{20,}", text.replace("\\n", " ")):
            if not _is_made_up(word):
                self.found.setdefault(word, name)

    def add_large_file(self, store: Path) -> None:
        """If this is an LFS pointer, search what it stands for. That is read from LFS's store, not from the task."""
        pointer = re.match(rb"version https://git-lfs\S+\n(?:.*\n)*?oid sha256:([0-9a-f]{64})\n", self.last)
        name = decode(pointer[1]) if pointer else ""
        file = store / name[:2] / name[2:4] / name
        if pointer and file.is_file():
            self.fingerprint = Fingerprint() if self.fingerprint else None
            for chunk in chunks_of(file):
                self.add(chunk)

    def private_file(self) -> str:
        return SECRETS.private_files.get(self.fingerprint.value(), "") if self.fingerprint else ""


class BatchSearch:
    """A sink for `git cat-file --batch`. It keeps the searches that found something."""

    def __init__(self, paths_by_blob: Mapping[str, Sequence[str]], lfs_store: Path) -> None:
        self.paths_by_blob = paths_by_blob
        self.lfs_store = lfs_store
        self.hits: dict[str, BlobSearch] = {}
        self.header = b""
        self.blob = ""
        self.search: BlobSearch | None = None
        self.left = 0

    def __call__(self, chunk: bytes) -> None:
        while chunk:
            if not self.search:
                line, newline, chunk = chunk.partition(b"\n")
                self.header += line
                if newline:
                    self._begin()
                continue
            piece = chunk[: self.left]
            chunk = chunk[self.left :]
            self.left -= len(piece)
            self.search.add(piece if self.left else piece[:-1])
            if not self.left:
                self._end(self.search)

    def _begin(self) -> None:
        self.blob, *_, size = decode(self.header).split(" ")
        self.header = b""
        if not size.isdigit():
            raise GitError(f"git has lost the content of {self.paths_by_blob[self.blob][0]}")
        self.left = int(size) + 1  # git adds a newline
        self.search = BlobSearch(self.paths_by_blob[self.blob])

    def _end(self, search: BlobSearch) -> None:
        search.add_large_file(self.lfs_store)
        search.last = b""
        if search.found or search.private_file():
            self.hits[self.blob] = search
        self.search = None


def outgoing_content(git: Git, commit: str, published: Sequence[str]) -> tuple[str, dict[str, list[str]]]:
    """What a push would send: the messages and file names of its commits, and the paths of each new blob."""
    layout = ("-z", "--raw", "-c", "--root", "--no-renames", "--no-abbrev", "--format=message: %B")
    entries = iter(git.entries("log", *layout, commit, "--not", *published, "--", env=NO_INDEX))
    texts = []
    paths_by_blob: dict[str, list[str]] = {}
    for entry in entries:
        if not entry.lstrip("\n").startswith(":"):
            texts.append(entry)
            continue
        path = next(entries)
        fields = entry.lstrip("\n:").split(" ")  # the modes, the blobs and a status; the commit's own come last
        mode = fields[len(fields) // 2 - 1]
        if mode != "000000":
            texts.append(path)
        if mode not in ("000000", "160000"):  # deleted, or a submodule
            paths_by_blob.setdefault(fields[-2], []).append(path)
    return "\n".join(texts), paths_by_blob


def held_by(git: Git, commit: str, texts: Iterable[str]) -> str:
    """Those of these texts that a commit's files hold, one to a line."""
    options = ("--text", "-h", "-o", "-F", "--no-color", "--no-line-number", "--no-column", "-f", "-")
    return git.run("grep", *options, commit, "--", stdin=encode("\n".join(texts))).text


def find_secret(tree: Worktree, commit: str, branch: str, base: str, remote: str) -> str:
    """Search all that a push of the commit would send. Returns what it holds and where, but never the value.

    What the base already holds is exempt.
    """
    git = tree.clone.git
    names, paths_by_blob = outgoing_content(git, commit, [base, remote or base])
    batch = BatchSearch(paths_by_blob, tree.clone.lfs_store(tree.config))
    if paths_by_blob:
        git.stream("cat-file", "--batch", stdin=encode("\n".join(paths_by_blob) + "\n"), out=batch)
    places: dict[str, list[str]] = {}
    called: dict[str, str] = {}
    for search in batch.hits.values():
        called.update(search.found)
        for secret in search.found:
            places.setdefault(secret, []).extend(search.paths)
    for where, text in (("a commit message or a file name", names), ("the branch's name", branch)):
        for secret in SECRETS.found_in(text):
            called[secret] = SECRETS.names[secret]
            places.setdefault(secret, [where])
    exempt = held_by(git, base, places) if places else ""
    for secret in sorted(places, key=len):  # a value has a better name than the line that holds it
        if secret not in exempt:
            return redact(f"{', '.join(sorted(set(places[secret]))[:10])} holds {called[secret]}")
    copies = {blob: search for blob, search in batch.hits.items() if search.private_file()}
    of_base = git("ls-tree", "-r", base) if copies else ""
    for blob, search in copies.items():
        if blob not in of_base:
            return f"{search.paths[0]} is {search.private_file()}, which is private"
    return ""


# ==== The change ====
# uses: Git; Kept work; Taking objects back; Lent files; Job; Leftovers; Snapshots; Branch tips; Stored state


class Change:
    """The engine's work on one task, from its first edit until it is safe. The journal holds enough to remake it."""

    def __init__(self, job: Job, entry: JournalEntry) -> None:
        self.job = job
        self.tree = job.tree
        self.begun_as = entry  # for what never changes
        self.task = entry.task.to_task()
        self.start = entry.start
        self.phase = entry.phase
        self.leftovers = entry.leftovers
        self.replaces = entry.replaces
        self.files = entry.snapshot
        self.work = entry.snapshot
        self.edited: Sequence[str] = ()  # the paths in which `work` differs from the start
        self.commit = Commit("", "")  # the latest that was made of `work`
        self.head = entry.start.head  # where we last put HEAD
        self.git_stamp = ""  # before the turn: if it is the same after, the engine has not used git
        self.by_products: set[str] = set()  # of the engine's own test runs
        self.left_out: dict[str, Sequence[str]] = {}  # by the reason, what a person might expect in the commit
        self.set_apart: set[str] = set()  # the engine's own commits and stashes that have been dealt with
        self.searched: set[str] = set()  # commits of ours that hold no secret
        self.cleared: set[str] = set()  # and those that the pre-push hook has passed
        self.tips: BranchTips | None = None  # as last fetched; unknown after a crash

    @property
    def name(self) -> str:
        """For kept work."""
        return f"{self.task.ref_key}-{self.task.attempt}"

    def published(self) -> tuple[str, str]:
        """The commits of the base and, if it exists, of the branch that the origin is known to have."""
        if self.tips:
            return self.tips.base, self.tips.remote
        base, branch = (f"refs/remotes/origin/{name}" for name in (self.task.base, self.task.branch))
        refs = self.tree.clone.git.refs(base, branch)
        return refs.get(base, self.start.parents[0]), refs.get(branch, "")

    def to_entry(self) -> JournalEntry:
        phase = Phase.EDITING if self.phase is Phase.EDITING else Phase.SNAPSHOTTED
        return self.begun_as._replace(phase=phase, snapshot=self.work, leftovers=self.leftovers, replaces=self.replaces)

    def begin_turn(self) -> None:
        """In a later round the engine finds its own edits as it left them, not yet committed."""
        if self.phase is not Phase.EDITING:
            self.lay_out(self.files, self.start.head)
        self.phase = Phase.EDITING
        self.git_stamp = self._git_stamp()

    def _git_stamp(self) -> str:
        folder = self.tree.git_folder
        files = [folder / "index", folder / "packed-refs", folder / "worktrees", *folder.glob("refs/**/*")]
        return digest([(file, file_stamp(file)) for file in files])

    def end_turn(self) -> None:
        """Snapshot. Whatever the engine did with commits, branches and the index, its files count."""
        tree = self.tree
        take_back_lent_file(tree)
        tree.remove_stale_locks()
        used_git = self.git_stamp != self._git_stamp()
        added: list[str] = []
        if used_git:
            reveal_index(tree)
            added = tree.git.entries("diff-index", "--cached", "-z", "--name-only", "--diff-filter=A", self.files)
        try:
            status = self._take_snapshot(added)
        except GitError:
            # What the engine staged may have been an object of the clone's, which the user's `git gc` has deleted.
            tree.git("read-tree", self.start.head)
            status = self._take_snapshot()
        if used_git:
            repositories = [path for path in self.edited if os.path.lexists(tree.path / path / ".git")]
            refuse_nested(sorted(set(repositories) - set(submodule_states(tree))) if repositories else [])
            self._save_side_work(status)
        self._put_head(self.start.head, status)
        tree.shows = self.files
        self._note_left_out(status)
        self.phase = Phase.SNAPSHOTTED

    def _note_left_out(self, status: GitStatus) -> None:
        root = self.tree.path
        leftovers = self.leftovers
        links = [path for path in self.edited if leads_out(root, path)]
        unedited = sorted(leftovers.untracked.keys() - self.edited)
        marks = [path for path in status.untracked if is_mark_of_tool(path) and path not in leftovers.untracked]
        ignored = [path for path in status.ignored if not leftovers.is_ignored(path) and not is_known_output(path)]
        self.left_out = {
            "git ignores them": ignored,
            "setup makes them": [path for path in unedited if leftovers.was_rewritten(root, path)],
            "a tool made them": [os.path.dirname(path) for path in marks if not is_known_output(path)],
            "they are links that lead out of the repository": links,
        }
        self.leave_out([*links, *self.by_products.intersection(self.edited)])

    def leave_out(self, paths: Sequence[str]) -> None:
        if paths:
            self.work = revert_paths(self.tree, self.work, paths, self.start.head)
            self.edited = take_back_tree(self.tree, self.work, self.start.head)

    def _take_snapshot(self, added: Sequence[str] = ()) -> GitStatus:
        self.files, status = snapshot(self.tree, self.leftovers, added)
        self.work = self.files
        if self.leftovers.tree:
            self.work, mixed = transplant(self.tree, self.leftovers.tree, self.start.head, onto=self.files)
            if mixed:
                both = shorten(", ".join(mixed), 1000)
                self.job.note(f"Setup and the engine both changed {both}; the commit has both edits.")
            take_back_tree(self.tree, self.files, self.start.head)
            self.tree.pin({"files": self.files})  # the tests may run `git gc`
        self.edited = take_back_tree(self.tree, self.work, self.start.head)
        return status

    def _save_side_work(self, status: GitStatus) -> None:
        """The task's repository ends with it. So a stash, or a commit of which the files show nothing, is kept."""
        git = self.tree.git
        if not self.tree.is_linked:  # there the stash is the user's, and stays
            for stash in git.run("log", "-g", "--format=%H", "refs/stash", "--").text.split():
                self._keep_aside(stash, "A stash was made during the task")
        for commit in self._abandoned_commits(status.head):
            if self.edited or not git.is_ancestor(self.start.head, commit):
                self._keep_aside(commit, "The engine left a commit on another branch")
            else:  # it is all the work that there is
                git("read-tree", "--reset", "-u", commit)
                self._take_snapshot()

    def _abandoned_commits(self, head: str) -> list[str]:
        """Those that the engine made and then checked something else out from, and the tips of its other refs."""
        git = self.tree.git
        moves = [line.partition(" ") for line in git.run("log", "-g", "--format=%H %gs", "HEAD", "--").text.split("\n")]
        made = {commit for commit, _, what in moves if what.startswith("commit")}
        left = [commit for (_, _, what), (commit, _, _) in zip(moves, moves[1:]) if what.startswith("checkout:")]
        candidates = [commit for commit in left if commit in made]
        if not self.tree.is_linked:
            known = ["--remotes", self.start.head, *filter(None, [self.tree.tags.pin])]
            everything = ("--exclude=refs/stash", "--exclude=refs/notes/*", "--all")
            graph = [line.split() for line in git.lines("rev-list", "--parents", *everything, "--not", *known)]
            parents = {parent for commits in graph for parent in commits[1:]}
            candidates += [commits[0] for commits in graph if commits[0] not in parents]
        fresh = [commit for commit in dict.fromkeys(candidates) if commit not in self.set_apart]
        abandoned = [commit for commit in fresh if not git.is_ancestor(commit, self.start.head)]
        abandoned = [commit for commit in abandoned if not git.is_ancestor(commit, head)]
        self.set_apart.update(made.union(fresh) - set(abandoned))  # in a later turn they will look abandoned
        return abandoned

    def _keep_aside(self, commit: str, what_happened: str) -> None:
        if commit not in self.set_apart:
            self.set_apart.add(commit)
            take_back_commit(self.tree, commit, self.start.head)
            kept = self.tree.keep(self.task.id, KeptKind.ASIDE, self.name, commit)
            self.job.note(f"{what_happened}; it is kept as {kept.where}.")

    def _put_head(self, commit: str, status: GitStatus) -> None:
        for name in ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD"):
            remove_tree(self.tree.git_folder / name)
        if (status.head, status.branch) != (commit, self.tree.branch):
            self.tree.move_head(commit, is_on_branch=status.branch == self.tree.branch)
        self.head = commit

    def lay_out(self, files: str, head: str) -> None:
        """Have the worktree hold a tree, and what setup left, with HEAD on a commit."""
        if self.tree.shows != files:
            self.leftovers, status = restore(self.tree, files, self.leftovers)
            self.tree.shows = files
            self._put_head(head, status)
        elif head != self.head:
            self.tree.move_head(head)
            self.head = head

    def lay_out_commit(self, commit: Commit) -> None:
        self.lay_out(commit.tree, commit.id)

    def keep(self, kind: KeptKind, commit: str) -> Kept:
        kept = self.tree.keep(self.task.id, kind, self.name, commit)
        if kind in BUILT_ON:  # or else what it was built on may still be built on
            self.tree.clone.git.delete_refs(ref for ref in self.replaces if ref != kept.where)
        self.replaces = [kept.where]
        return kept


# ==== Commits ====
# uses: Clone; Pull requests; Outcomes; Taking objects back; Job; Hooks; Snapshots; Branch tips; Starting point;
#       Prompts; The search for secrets; The change

UNFINISHED_SUBJECT = r"WIP |chore: work in progress"  # how `_message` begins one, for whoever reads the branch


def _message(change: Change, unfinished: str, conventional: bool = False) -> bytes:
    """`unfinished` is the reason for a WIP commit."""
    task = change.task
    subject = defuse(f"WIP {task.label}: {unfinished}") if unfinished else task.subject
    if conventional:
        title = f"work in progress, {unfinished}" if unfinished else subject.removeprefix(f"{task.label}: ")
        if not re.match(r"[a-z]+(?:\(.+\))?!?: ", title):
            title = f"chore: {title[:1].lower()}{title[1:]}"
        subject = f"{shorten(title, max(30, 69 - len(task.label))).rstrip('.')} ({task.label})"
    review_round = f"{ROUND_TRAILER}: {change.begun_as.round}\n" if change.begun_as.round else ""
    return encode(f"{redact_for_sharing(subject)}\n\n{TASK_TRAILER}: {task.id}\n{review_round}")


def _make(change: Change, files: str, message: bytes, sign: bool) -> Commit:
    tree = change.tree
    commit = tree.clone.make_commit(files, change.start.parents, message, fallback_identity(tree.config), sign)
    return Commit(commit, files)


def make_draft(change: Change, unfinished: str) -> Commit:
    """A commit of the snapshot that needs nothing but the clone, for when the proper way has failed."""
    return _make(change, change.work, _message(change, unfinished), sign=False)


def search_commit(change: Change, commit: str) -> Fault | None:
    if not change.begun_as.push or commit in change.searched:
        return None
    finding = find_secret(change.tree, commit, change.task.branch, *change.published())
    if not finding:
        change.searched.add(commit)
        return None
    fix = "take it out of the kept work, and change the secret if anyone may have seen it"
    return Fault(f"not pushed: {finding}\nfix: {fix}", secret_request(finding), blocks_push=True)


def _take_commit(change: Change, commit: Commit, pin: str) -> Fault | None:
    """Make it the change's latest, safe from `git gc`, and search it."""
    change.commit = commit
    return together(partial(search_commit, change, commit.id), partial(change.tree.pin, {pin: commit.id}))[0]


def _find_markers(change: Change) -> Fault | None:
    marked = marked_files(change.tree.clone.git, change.start.parents, change.work) if change.start.pending else []
    if not marked:
        return None
    error = f"conflict markers are left in {', '.join(marked)}\nfix: resolve the merge with the base"
    return Fault(error, conflict_request(marked), blocks_push=True)


def _run_commit_hooks(change: Change, hooks: Hooks, unfinished: str) -> StepResult:
    """`git commit` in the worktree, unsigned."""
    tree = change.tree
    first_parent, *other_parents = change.start.parents
    change.lay_out(change.work, first_parent)
    if other_parents:
        write_atomic(tree.git_folder / "MERGE_HEAD", encode("".join(f"{parent}\n" for parent in other_parents)))
    command = ("commit", "--quiet", "--allow-empty", "--no-gpg-sign", "--cleanup=whitespace", "--file=-")
    # A hook that reformats files fails once, then passes. One that wants Conventional Commits never would.
    messages = [_message(change, unfinished), _message(change, unfinished)]
    if "commit-msg" in hooks.names:
        messages.append(_message(change, unfinished, conventional=True))
    for message in messages:
        invocation = hooks.git(tree, *command, stdin=message, env=fallback_identity(tree.config))
        result = change.job.run_command(HOOKS, invocation, "git commit")
        if not result.failure or result.timed_out:
            break
        tree.git("add", "--update")
    return result


def _take_hooked_commit(change: Change, sign: bool) -> Commit:
    """Make in the clone the commit that the hooks have passed, with their edits to its files and its message."""
    tree = change.tree
    leftovers = change.leftovers
    hooked = tree.git.output("cat-file", "commit", "HEAD")
    change.set_apart.add(tree.git("rev-parse", "HEAD"))
    files = decode(hooked).split()[1]
    added = tree.git.changed_paths(change.work, files, "--diff-filter=A")
    if restaged := [path for path in added if path in leftovers.untracked or leftovers.is_ignored(path)]:
        stage(tree, [], restaged)  # a hook's `git add -A` has taken setup's files in
        files = tree.git("write-tree")
    take_back_tree(tree, files, change.work)
    return _make(change, files, hooked.partition(b"\n\n")[2], sign)


def commit_change(change: Change, unfinished: str = "") -> Fault | None:
    """Make `change.commit` of the snapshot, as `git commit` would. With a fault, it is only a draft."""
    tree = change.tree
    if not change.edited and not change.start.pending:
        change.commit = Commit(change.start.head, change.work)
        return search_commit(change, change.start.head)
    hooks = Hooks.of(tree)
    sign = tree.clone.signs(tree.config)
    has_hooks = not COMMIT_HOOKS.isdisjoint(hooks.names)
    plain_commit = _make(change, change.work, _message(change, unfinished), sign and not has_hooks)
    # The search comes before the hooks, which may send a commit anywhere, and again after them.
    fault = _take_commit(change, plain_commit, "work") or _find_markers(change)
    if fault or not has_hooks:
        return fault
    result = _run_commit_hooks(change, hooks, unfinished)
    if result.failure:
        fix = f"make the commit hooks pass (the subject is: {change.task.subject})"
        return Fault(str(result.explain("git commit", fix)), hook_request(result), blocks_push=True)
    return _take_commit(change, _take_hooked_commit(change, sign), "commit")


def ask_push_hook(change: Change, commit: Commit, branch: str, remote: str) -> Fault | None:
    if commit.id in change.cleared:
        return None
    hooks = Hooks.of(change.tree)
    if "pre-push" in hooks.names:
        change.lay_out_commit(commit)
        result = run_push_hook(change.job, hooks, commit.id, branch, remote)
        if result.failure:
            return Fault(str(result.explain("the pre-push hook")), hook_request(result), blocks_push=True)
    change.cleared.add(commit.id)
    return None


# ==== Saving work ====
# uses: Git; Clone; Kept work; A task's git folder; Taking objects back; Job; Hooks; Stored state; The change;
#       Commits


def keep_searched(change: Change, kind: KeptKind, commit: str) -> Kept:
    if leak := search_commit(change, commit):
        change.job.note(leak.error)
        kind = KeptKind.SECRET
    return change.keep(kind, commit)


def save_work(change: Change, unfinished: str) -> Kept | None:
    """Get the work out of the worktree and under a ref, whatever state it is in. None if there is none."""
    tree = change.tree
    try:
        if not tree.path.exists():
            if change.phase is Phase.EDITING:
                change.job.note("The worktree was deleted during the engine's turn; its last edits went with it.")
            change.edited = tree.clone.git.changed_paths(change.start.head, change.work)
        elif change.phase is Phase.EDITING:
            change.end_turn()
        else:
            change.edited = take_back_tree(tree, change.work, change.start.head)
        if not change.edited:  # what it started from is still where it was
            return None
        return _keep_snapshot(change, unfinished)
    except (CwError, OSError) as error:
        if not tree.path.exists():
            raise
        change.job.note(f"The work could not be committed: {explain(error)}")
        return tree.set_aside(change.name, change.task.id)


def _keep_snapshot(change: Change, unfinished: str) -> Kept:
    tree = change.tree
    try:
        if not tree.path.exists():  # the hooks need one
            tree.check_out([change.start.head], Names(), change.job.stop_saving)
        kind = KeptKind.DRAFT if commit_change(change, unfinished) else KeptKind.UNPUSHED
    except (CwError, Cancelled, OSError):
        kind = KeptKind.DRAFT
        change.commit = make_draft(change, unfinished)
    return keep_searched(change, kind, change.commit.id)


def push_kept(job: Job, kept: Kept) -> Kept:
    """Put work on a cx-kept/ branch, as its task's branch may be someone else's by now. It stays if that fails.

    The worktree must hold that work, for the pre-push hook.
    """
    tree = job.tree
    hooks = Hooks.of(tree)
    if "pre-push" in hooks.names and run_push_hook(job, hooks, kept.commit, f"cx-kept/{kept.name}", "").failure:
        return kept
    for name in (kept.name, f"{kept.name}-{kept.commit[:8]}"):
        try:
            trouble = classify(tree.origin.push(kept.commit, f"cx-kept/{name}", tree.config, job.stop_saving))
        except CwError:
            return kept
        if trouble in (GitTrouble.NONE, GitTrouble.REFUSED):
            kind = KeptKind.PUSHED if trouble is GitTrouble.NONE else KeptKind.DRAFT
            moved = tree.keep(kept.task_id, kind, name, kept.commit)
            tree.clone.git.delete_refs([kept.where, f"refs/remotes/origin/cx-kept/{name}"])
            return moved
        if trouble is not GitTrouble.BEHIND:  # which means that the name is taken
            break
    return kept


def create_local_branch(clone: Clone, commit: str, branch: str) -> str:
    """The result of `--no-push`. A branch that exists is never moved."""
    for name in (branch, f"{branch}-{commit[:8]}", f"cx-kept/{commit[:12]}"):
        if clone.git.run("branch", "--no-track", name, commit).ok:
            return name
    raise GitError(f"cannot make the local branch {branch}")


# ==== Delivery ====
# uses: Git; Origin; Tasks; Outcomes; Kept work; Taking objects back; Branch tips; Starting point; Stored state;
#       The change; Commits; Saving work

PUSH_WAITS_S = (1.0, 2.0, 4.0, 0.0)  # one for each try


class Diverged(CwError):
    """Someone else's commits on the task's branch conflict with ours."""


class Delivered(NamedTuple):
    branch: str
    commit: str
    fault: Fault | None  # of that commit, which may be a merge


Retest = Callable[[Commit], "Fault | None"]


class Delivery:
    """Takes a change's commit to the task's branch, merging what others have pushed there meanwhile."""

    def __init__(self, change: Change, task: Task, tips: BranchTips) -> None:
        self.change = change
        self.tree = change.tree
        self.task = task
        self.tips = tips
        self.cancel = change.job.stop_saving
        self.was_tried = False
        change.tips = tips

    def deliver(self, fault: Fault | None, retest: Retest | None) -> Delivered:
        """`fault` is what was found of the commit. Each merge is given to `retest`; unfinished work has none."""
        change = self.change
        self.was_tried = True
        if change.begun_as.push:
            delivered = self._push(change.commit, fault, retest)
        else:
            branch = create_local_branch(self.tree.clone, change.commit.id, self.tips.branch)
            delivered = Delivered(branch, change.commit.id, fault)
        change.phase = Phase.SAFE
        self.tree.clone.git.delete_refs(change.replaces)
        return delivered

    def _push(self, commit: Commit, fault: Fault | None, retest: Retest | None) -> Delivered:
        tree = self.tree
        git = tree.clone.git
        tips = self.tips
        for wait in PUSH_WAITS_S:
            leak = search_commit(self.change, commit.id)
            if refusal := leak or ask_push_hook(self.change, commit, tips.branch, tips.remote):
                raise PushRefused(refusal.error)
            ran = tree.origin.push(commit.id, tips.branch, tree.config, self.cancel)
            if ran.ok:
                return Delivered(tips.branch, commit.id, fault)
            tried_branch = tips.branch
            tips = find_tips(tree.origin, self.task, True, self.cancel)
            self.change.tips = tips
            if tips.remote and git.is_ancestor(commit.id, tips.remote):  # it arrived; only the answer was lost
                return Delivered(tips.branch, commit.id, fault)
            if tips.remote and not git.is_ancestor(tips.remote, commit.id):
                commit, fault = self._take_in(tips, commit, retest)
            elif tips.branch == tried_branch:
                if classify(ran) is not GitTrouble.NETWORK:
                    break
                self.cancel.sleep(wait)
        raise push_error(tips.branch, ran)

    def _take_in(self, tips: BranchTips, commit: Commit, retest: Retest | None) -> tuple[Commit, Fault | None]:
        """Merge what was pushed to the branch meanwhile."""
        layout = f"--format=%(trailers:key={TASK_TRAILER},valueonly,separator=%x20) %s"
        arrivals = self.tree.clone.git("log", "--no-merges", layout, tips.remote, "--not", commit.id, tips.base, "--")
        own = [line for line in arrivals.split("\n") if line.startswith(f"{self.task.id} ")]
        unfinished = [line for line in own if re.match(rf"\S+ (?:{UNFINISHED_SUBJECT})", line)]
        if own != unfinished and not retest:
            raise Diverged(f"another attempt has finished the task on {tips.branch}")
        self.tree.origin.fetch_large_files(tips.remote, self.tree.config, self.cancel)
        merged, conflicts = self._merge(commit, tips.remote)
        fault = retest(merged) if retest and not conflicts else None
        # If all that came is from an attempt that the hub gave up just before this one, it must not fail this one.
        if (conflicts or fault) and unfinished == arrivals.split("\n"):
            self._keep_late_work(tips.remote)
            merged, _ = self._merge(commit, tips.remote, "--strategy=ours")
            return merged, retest(merged) if retest else None
        if conflicts:
            problem = f"someone else pushed to {tips.branch}, and that conflicts in {', '.join(conflicts)}"
            raise Diverged(problem, "merge the kept work by hand, or let the task run again")
        return merged, fault

    def _merge(self, commit: Commit, other: str, *how: str) -> tuple[Commit, list[str]]:
        self.change.lay_out_commit(commit)
        return merge(self.tree, commit.id, other, *how)

    def _keep_late_work(self, commit: str) -> None:
        tree = self.tree
        branch = f"cx-kept/{self.task.ref_key}-{commit[:8]}"
        is_there = tree.origin.push(commit, branch, tree.config, self.cancel).ok
        tree.clone.git.delete_refs([f"refs/remotes/origin/{branch}"])
        where = f"branch {branch}" if is_there else f"commit {commit[:12]}"
        self.change.job.note(f"Unfinished work of an earlier attempt arrived late and does not fit. It is {where}.")

    def rescue(self, error: Exception, reason: str, may_push: Callable[[], bool]) -> Kept | Delivered | None:
        """The attempt has ended early. Keep its work, then push it if that is right and possible."""
        kept = self._keep(error, reason)
        if not kept or kept.kind is not KeptKind.UNPUSHED:
            return kept
        with suppress(CwError, Cancelled):
            if isinstance(error, Diverged) or not may_push():
                return self._push_elsewhere(kept)
            if not self.was_tried:
                return self._deliver_unfinished(kept)
        return kept

    def _keep(self, error: Exception, reason: str) -> Kept | None:
        change = self.change
        if change.phase is Phase.FINISHED and change.commit.id not in (self.tips.base, self.tips.remote):
            kind = KeptKind.DRAFT if isinstance(error, PushRefused) else KeptKind.UNPUSHED
            return keep_searched(change, kind, change.commit.id)
        kept = save_work(change, reason)
        if not kept and self.tips.kept and not change.start.pending:  # whoever goes on needs the earlier work too
            change.commit = Commit(change.start.head, change.work)
            return keep_searched(change, KeptKind.UNPUSHED, change.start.head)
        return kept

    def _push_elsewhere(self, kept: Kept) -> Kept:
        self.change.lay_out_commit(self.change.commit)
        return push_kept(self.change.job, kept)

    def _deliver_unfinished(self, kept: Kept) -> Kept | Delivered:
        try:
            return self.deliver(None, None)
        except Diverged:
            return self._push_elsewhere(kept)
        except PushRefused as refusal:
            self.change.job.note(refusal.message)
            return self.change.keep(KeptKind.DRAFT, kept.commit)


# ==== Engine turns ====
# uses: Processes; Git; MCP entries; Usage; Engine interface; A shell line as the engine; What the sandbox closes;
#       Refusals; Lent files; Job

RESULT_GRACE_S = 5.0
TOOL_STALL_FACTOR = 2  # a build or a test run may be silent for longer than a model
BUSY_WAITS_S = (30.0, 120.0)
BUSY_REST_S = 300.0


class _EngineListener(Listener):
    """Feeds an engine's output to its reader, and stops it when it stalls or lingers."""

    def __init__(
        self, job: Job, engine: Engine, events: Events, timeouts: Timeouts, began: float, on_session: Callable[[], None]
    ) -> None:
        super().__init__(job.transcript)
        self.job = job
        self.engine = engine
        self.may_be_silent = engine.may_be_silent
        self.events = events
        self.timeouts = timeouts
        self.began = began  # when the turn did, of which this run may be a second try
        self.on_session = on_session
        self.stderr = Tail()
        self.active_at = time.monotonic()
        self.result_at = 0.0
        self.has_told_of_session = False

    def sinks(self) -> tuple[Sink, Sink | None]:
        note = partial(self.transcript.add, Entry.INFO)
        return Lines(self._on_stdout, note), Lines(self._on_stderr, note)

    def complaints(self, has_failed: bool) -> str:
        """A run goes on after one of its commands has failed, so these count whatever its ending."""
        said = [*self.events.mishaps.blocks, *self.stderr.blocks]
        if has_failed:
            said += [self.events.error, self.events.last_message]
        return joined("\n", *said)

    def _on_stdout(self, text: str) -> None:
        events = self.events
        acts = events.acts
        had_session = bool(events.session)
        events.read_output(text)
        if events.session and not had_session:  # it has read its settings
            with suppress(GitError):
                take_back_lent_file(self.job.tree)
        if events.acts != acts:
            self.active_at = time.monotonic()
        if events.succeeded is not None and (events.acts != acts or not self.result_at):
            self.result_at = time.monotonic()
        if events.early_verdict:
            self.stop.set("it has its verdict")
        self.transcript.flush_if_due()

    def _on_stderr(self, text: str) -> None:
        self.stderr.add(text)
        self.transcript.add(Entry.STDERR, text)
        self.transcript.flush_if_due()
        if isinstance(self.engine, ShellEngine):  # it has no events by which to show progress
            self.active_at = time.monotonic()

    def each_second(self) -> None:
        super().each_second()
        events = self.events
        if events.session and not self.has_told_of_session:
            self.has_told_of_session = True
            self.on_session()
        now = time.monotonic()
        is_overdue = now - self.began > self.timeouts.engine
        stall_limit = self.timeouts.stall * (TOOL_STALL_FACTOR if events.running_tools else 1)
        if self.result_at:
            if is_overdue or now - self.result_at > RESULT_GRACE_S:
                self.stop.set("it lingers")
        elif is_overdue:
            self._give_up(f"timed out after {span_text(self.timeouts.engine)} (--engine-timeout)")
        elif now - self.active_at > stall_limit and (events.acts or not self.may_be_silent):
            inside = next((f" inside {name}" for name in events.running_tools.values()), "")
            self._give_up(f"stalled: nothing for {span_text(stall_limit)}{inside} (--stall-timeout)")

    def _give_up(self, why: str) -> None:
        """An engine that has not done a thing may be unable to, whatever the task."""
        self.events.early_verdict = Verdict(Finish.STOPPED if self.events.acts else Finish.FAILED, why)
        self.stop.set(why)


_ENDINGS = {
    Finish.LIMIT: "reached its usage limit",
    Finish.BUSY: "is unavailable for now",
    Finish.LOGIN: "is not signed in",
    Finish.BROKEN: "cannot answer even a one-line question",
    Finish.UNFINISHED: "left its work unfinished twice",
}


class EngineEnded(CwError):
    """An engine's turn ended in anything but success."""

    def __init__(self, engine: Engine, verdict: Verdict, fix: str = "") -> None:
        message = f"{engine.title} {_ENDINGS.get(verdict.finish, 'failed')}: {one_line(verdict.detail, 1500)}"
        fixes = {Finish.LOGIN: engine.sign_in, Finish.BROKEN: f"run {engine.name} by hand to see why"}
        super().__init__(message, fix or fixes.get(verdict.finish, ""))
        self.verdict = verdict


class Dialogue:
    """A task's turns with one engine, carried over lost conversations, refused modes and passing trouble."""

    def __init__(self, job: Job, engine: Engine, template: Turn, timeouts: Timeouts) -> None:
        self.job = job
        self.engine = engine
        self.template = template  # for each turn, but for its prompt and its conversation
        self.timeouts = timeouts
        self.conversation = template.conversation
        self.usage = Usage()
        self.last_message = ""
        self.last_step = ""
        self.was_refused = False  # a tool
        self.refusal: CwError | None = None  # by the sandbox, in the last run

    def ask(self, whole: str, sequel: str, waits: Sequence[float], on_session: Callable[[], None]) -> None:
        """One turn: `sequel` where the conversation can be continued, else the `whole` prompt. Raises EngineEnded.

        `waits` are for passing trouble.
        """
        waits = list(waits)
        began = time.monotonic()
        remedied = set()  # each other trouble gets one more try
        while True:
            is_resumed = bool(self.conversation.id)
            prompt = sequel if is_resumed else whole
            verdict = self._run(prompt, began, on_session)
            if verdict.finish is Finish.OK:
                return
            if verdict.finish is Finish.BUSY and waits:
                self.job.transcript.say(f"{verdict.detail}; trying again in {span_text(waits[0])}")
                began += waits[0]  # waiting for the service is not the task's time
                self.job.stop_work.sleep(waits.pop(0))
                sequel = f"A passing error cut your last turn off. Carry on:\n\n{prompt}"
            elif verdict.finish not in remedied and (sequel := self._remedy(verdict, prompt, is_resumed)):
                remedied.add(verdict.finish)
            elif verdict.finish is Finish.BUSY:
                raise EngineEnded(self.engine, verdict._replace(reset_at=time.time() + BUSY_REST_S, scope="*"))
            else:
                raise EngineEnded(self.engine, verdict)

    def _remedy(self, verdict: Verdict, prompt: str, is_resumed: bool) -> str:
        """Prepare another try, and return what to say in it. Nothing if there is no remedy."""
        if verdict.finish is Finish.LOST_CONVERSATION and is_resumed:
            self.job.transcript.say("the earlier conversation cannot go on; starting a new one")
            self.conversation = Conversation()
            return prompt
        if verdict.finish is Finish.NO_SUCH_MODE and not self.template.restricted:
            self.template = self.template._replace(restricted=True)
            self._note(
                f"{self.engine.name} could not use its auto mode here, so it ran with only file edits,"
                " the test command and the hub's tools allowed."
            )
            return prompt
        if verdict.finish is Finish.UNFINISHED:
            self.job.transcript.say(f"the turn ended in mid-work ({verdict.detail}); resuming it")
            return f"Your turn ended in mid-work: {verdict.detail}. Nobody will call you again. Finish the task."
        return ""

    def _note(self, text: str) -> None:
        if text not in self.job.notes:
            self.job.note(text)
            self.job.transcript.say(text)

    def _run(self, prompt: str, began: float, on_session: Callable[[], None]) -> Verdict:
        job = self.job
        sandbox = job.tree.sandbox
        turn = self.template._replace(prompt=prompt, conversation=self.conversation)
        if sandbox.confines(Role.ENGINE, self.engine):
            turn = turn._replace(is_confined=True)
        elif self.engine.sandboxes_itself:
            turn = turn._replace(writable=sandbox.writable())
        if sandbox.is_on and not turn.is_confined:
            job.transcript.say(f"{self.engine.name} runs in its own sandbox, and not in cw's")
        settings_before = list(map(peek, self.engine.settings_files()))
        events = self.engine.events(turn, job.transcript)
        invocation = self.engine.invocation(turn)
        if turn.mcp:
            invocation = invocation._replace(env={**invocation.env, **turn.mcp.environment()})

        def session_began() -> None:
            self._remember(events)
            on_session()

        listener = _EngineListener(job, self.engine, events, self.timeouts, began, session_began)
        code = 0  # for one that we end after its result
        try:
            with suppress(Cancelled):
                code = job.run(ENGINE, invocation, listener, math.inf).code or 0
            job.stop_work.check()
            return events.early_verdict or events.judge(code, listener.stderr.text())
        finally:
            events.end_of_run()
            self._take_stock(events)
            self._note_trespass(listener.refusal, settings_before)

    def _note_trespass(self, refusal: Refusal | None, settings_before: Sequence[str]) -> None:
        self.refusal = None
        if refusal and refusal.flag:
            self.refusal = self.job.explain_refusal(refusal)
            self._note(f"In the engine's turn {one_line(str(self.refusal), 600)}")
        for file, before in zip(self.engine.settings_files(), settings_before):
            if self.engine.meaning_of(peek(file)) != self.engine.meaning_of(before):
                self._note(f"{file} changed during the engine's turn. If you did not change it, look at it.")

    def _remember(self, events: Events) -> None:
        if re.fullmatch(r"\w[\w-]{0,127}", events.session, re.ASCII):  # it goes on a command line
            self.conversation = Conversation(self.engine.name, events.session, events.counted)

    def _take_stock(self, events: Events) -> None:
        transcript = self.job.transcript
        transcript.flush()
        self._remember(events)
        self.usage = self.usage.plus(events.usage)
        self.last_step = transcript.relative(transcript.doing)
        message = transcript.relative(redact(events.last_message)).strip()
        self.last_message = within_answer_limit(message) or self.last_message
        wanted = (tool for tool in events.refused_tools if tool and not tool.endswith(LIFECYCLE_TOOLS))
        if refused := one_line(", ".join(dict.fromkeys(wanted)), 300):
            self.was_refused = True
            self._note(
                f"{self.engine.name} was refused: {refused}. To change that, {events.remedy or self.engine.remedy}."
            )


# ==== Trying an engine ====
# uses: Git; Clone; Engine interface; A shell line as the engine; A task's git folder; Sandbox; Worktree; Job;
#       Engine turns

ONE_LINE_QUESTION = "Reply with OK."
TRIAL_TIMEOUT_S = 240.0


def probe_folder(folder: Folder, engine: str) -> Folder:
    return Folder(f"{folder.name}/probe-{engine}")


@contextmanager
def trial_turn(
    engine: Engine, sandbox: Sandbox, scratch: Folder, prompt: str, cancel: Cancel, command: str = ""
) -> Iterator[Job]:
    """Give the engine a turn in an empty repository, with a task's own permissions, and look at what it did there.

    It costs a few tokens. Raises EngineEnded.
    """
    tree = None
    try:
        remove_tree(scratch.path)
        git = Git(make_private_folder(scratch / "repo"), fallback_identity(GitConfig()))
        git("init", "--quiet")
        git("commit", "--no-gpg-sign", "--allow-empty", "-m", "probe")
        tree = Worktree(scratch, Clone.open(git.cwd), sandbox)
        tree.look_at_clone()
        tree.check_out([git("rev-parse", "HEAD")], Names(), cancel)
        job = Job.unattended(tree, TRIAL_TIMEOUT_S, cancel)
        turn = Turn("", tree.path, tree.temp, engine.default_model(), test_command=command)
        Dialogue(job, engine, turn, Timeouts(TRIAL_TIMEOUT_S, TRIAL_TIMEOUT_S)).ask(prompt, prompt, (), lambda: None)
        yield job
    finally:
        if tree:
            tree.drop_temp()
        remove_tree(scratch.path)


def whose_fault(ending: EngineEnded, engine: Engine, job: Job) -> EngineEnded:
    """An error that we do not know is the task's only if the engine can answer something else."""
    if ending.verdict.finish is not Finish.FAILED or isinstance(engine, ShellEngine):
        return ending
    job.transcript.say(f"asking {engine.name} a one-line question, to see whether it works at all")
    scratch = probe_folder(job.tree.folder, engine.name)
    try:
        with trial_turn(engine, job.tree.sandbox, scratch, ONE_LINE_QUESTION, job.stop_work):
            return ending
    except EngineEnded as also:
        if also.verdict.finish in (Finish.LIMIT, Finish.BUSY, Finish.LOGIN):
            return EngineEnded(engine, also.verdict._replace(scope="*"))
        return EngineEnded(engine, Verdict(Finish.BROKEN, ending.verdict.detail), ending.fix)


# ==== Reports ====
# uses: Pull requests; Outcomes; Branch tips; Engine turns


def _quoted(text: str) -> str:
    """As a quotation, a fence that the text leaves open ends with it."""
    return re.sub(r"(?m)^", "> ", defuse(redact_for_sharing(text)))


def pull_request_body(outcome: Outcome) -> str:
    parts = []
    if summary := outcome.full_summary():
        parts.append(shorten(_quoted(summary), PULL_BODY_LIMIT // 2))
    parts.append(f"{PULL_MARK} `{outcome.task.id}`")
    if any(outcome.task_usage):
        parts.append(f"Usage: {outcome.task_usage.describe()}")
    tests = outcome.tests
    if not tests.command:
        return paragraphs(*parts, "No tests were run.") + "\n"
    shown = redact_for_sharing(f"$ {shorten(redact(tests.command), 500)}\n{tests.output}")
    room = PULL_BODY_LIMIT - 500 - len(paragraphs(*parts))
    shown = re.sub("`{200,}", "`" * 200, shown)[-room:]  # the fence must be longer than any run of these
    verdict = f"Tests failed ({tests.failure}):" if tests.failure else "Tests passed:"
    return paragraphs(*parts, verdict, fenced(shown)) + "\n"


def why_no_changes(words: str) -> str:
    """The engine's question, or else its conclusion, comes first: it is all that the lead's notice has room for."""
    text = " ".join(words.split())
    questions = [sentence for sentence in re.split(r"(?<=[.!?:])\s+|\n", words) if sentence.rstrip("*_ ").endswith("?")]
    point = " ".join((questions[0] if questions else words.rpartition("\n\n")[2]).split())
    if len(text) <= 180 or text.startswith(point):
        return f"no changes: {text or 'the engine said nothing'}"
    return f"no changes: {shorten(point, 500)}\nIn full: {text}"


def handoff_note(outcome: Outcome, dialogue: Dialogue, tips: BranchTips) -> str:
    """What was done and what was under way, for the engine that takes over."""
    parts = [outcome.error]
    if outcome.commit:
        parts.append(f"Its work so far is commit {outcome.commit[:12]} of {outcome.branch}.")
    else:
        parts.append(outcome.kept or "It changed nothing in this attempt.")
    latest = outcome.commit or tips.remote or tips.base
    if files := dialogue.job.tree.clone.git.run("diff", "--name-status", f"{tips.base}...{latest}").text:
        parts.append(f"Files changed so far:\n{shorten(redact(files), 3000)}")
    if dialogue.last_message:
        parts.append(f"Its last words:\n{shorten(dialogue.last_message, 4000)}")
    if dialogue.last_step:
        parts.append(f"Its last step: {one_line(dialogue.last_step, 300)}")
    if outcome.tests.failure:
        parts.append(f"It was repairing these failing tests:\n{last_lines(outcome.tests.output, 30, 2000)}")
    if outcome.task.handoff_note:
        parts.append(f"The handoff before that:\n{shorten(outcome.task.handoff_note, 3000)}")
    return paragraphs(*parts)


# ==== Attempt ====
# uses: MCP entries; Engine interface; Tasks; Outcomes; History; Worktree; Job; Stored state

BOUNCE_LIMIT = 3


class Options(NamedTuple):
    """What whoever runs a task decides, and the task cannot."""

    engine: Engine
    timeouts: Timeouts
    repair_rounds: int | None = None  # None leaves it to the profile
    push: bool = True
    mcp: McpAccess | None = None


class Observer(ABC):
    """How an attempt talks to whoever runs it."""

    @abstractmethod
    def journal(self, entry: JournalEntry | None) -> None:
        """Store the entry durably before returning."""

    @abstractmethod
    def step(self, name: str) -> None:
        """A step begins; with no name, the last has ended."""

    @abstractmethod
    def news(self) -> None:
        """The transcript has new lines."""

    def may_push(self, contested: bool = False) -> bool:
        """Whether the task's branch is still ours. It is `contested` if someone else has pushed there."""
        return True


class Attempt:
    """What each step of the pipeline is given: the task, its job, and the outcome so far."""

    def __init__(self, tree: Worktree, task: Task, options: Options, observer: Observer) -> None:
        self.tree = tree
        self.task = task
        self.options = options
        self.observer = observer
        heading = f"task {task.id} attempt {task.attempt}, {task.engine}"
        self.transcript = open_transcript(tree.folder, task.id, heading, observer.news)
        variables = task_variables(tree.folder.name, task.id, task.label)
        self.job = Job(tree, self.transcript, options.timeouts.engine, variables)
        self.outcome = Outcome(task)
        self.outcome.notes = self.job.notes
        self.past = Past()
        self.unsaved: JournalEntry | None = None  # for as long as the worktree may hold the only copy of some work
        self.step_name = ""
        self.step_began = time.monotonic()

    @property
    def is_by_hand(self) -> bool:
        """It is a `cw run`, with a person to read the result and no hub to take the task back."""
        return self.tree.folder.is_run_slot

    def step(self, name: str, line: str = "") -> None:
        now = time.monotonic()
        if self.step_name:
            self.outcome.steps[self.step_name] = self.outcome.steps.get(self.step_name, 0) + now - self.step_began
        self.step_name = name
        self.step_began = now
        self.observer.step(name)
        if line:
            self.transcript.say(line)

    def journal(self, entry: JournalEntry | None) -> None:
        self.unsaved = entry
        self.observer.journal(entry)

    def run_setup(self, command: str) -> StepResult:
        self.step("setup", f"setup: {command}")
        self.journal(self.unsaved)  # the task is then on disk, so that a setup that kills us is counted
        return self.job.run_line(SETUP, command)

    def wait_until_ours(self, contested: bool = False) -> None:
        """After a long outage the hub may have given the task to another, or approved its branch."""
        if not self.observer.may_push(contested):
            self.transcript.say("waiting for the hub to confirm that the task is still ours")
            while not self.observer.may_push(contested):
                self.job.stop_work.sleep(0.25)


# ==== Blame ====
# uses: Engine interface; Outcomes; Engine turns; Attempt

_UNCHARGED = {
    Finish.LIMIT: Status.HANDOFF,
    Finish.BUSY: Status.HANDOFF,
    Finish.LOGIN: Status.LOGGED_OUT,
    Finish.BROKEN: Status.LOGGED_OUT,
}


def _root_cause(attempt: Attempt, error: Exception) -> Exception:
    """A step may have failed only because of something else."""
    tree = attempt.tree
    stop_reason = attempt.job.stop_work.reason
    if isinstance(error, EngineEnded) and error.verdict.finish is Finish.FAILED and stop_reason:
        return Cancelled(stop_reason)
    if attempt.outcome.base_commit and not tree.path.exists():
        return MachineFault("the worktree was deleted during the task")
    if not isinstance(error, (Cancelled, MachineFault)):
        try:
            check_disk(tree.folder.path, tree.clone.common)
        except (MachineFault, OSError) as full:
            return MachineFault(f"{one_line(explain(full), 300)} ({one_line(explain(error), 300)})")
    return error


def _status_of(error: Exception) -> Status:
    if isinstance(error, Cancelled):
        return Status.INTERRUPTED
    if isinstance(error, (MachineFault, OSError, MemoryError)):
        return Status.DECLINED
    if isinstance(error, EngineEnded):
        return _UNCHARGED.get(error.verdict.finish, Status.FAILED)
    return Status.FAILED


def judge_ending(attempt: Attempt, error: Exception) -> None:
    """Decide what an error means for the task. Nothing may send it back to the hub uncharged for ever."""
    outcome = attempt.outcome
    error = _root_cause(attempt, error)
    outcome.status = _status_of(error)
    outcome.error = explain(error)
    outcome.obstacle = error.in_brief() if isinstance(error, CwError) else outcome.error
    outcome.bounced = outcome.status in (Status.DECLINED, Status.LOGGED_OUT)
    if isinstance(error, EngineEnded) and outcome.status is Status.HANDOFF:
        outcome.reset_at = error.verdict.reset_at
        outcome.scope = error.verdict.scope
        # A limit holds the task back unless it ends within minutes, or is met again before its reset.
        outcome.bounced = outcome.reset_at < time.time() + 2 * BUSY_REST_S or time.time() < attempt.past.resting_until
    if outcome.bounced and attempt.past.bounces >= BOUNCE_LIMIT:
        outcome.status = Status.FAILED
        outcome.bounced = False
        outcome.error += f"\n(the task has come back to this agent {BOUNCE_LIMIT} times)"
    elif isinstance(error, LastingFault):
        outcome.unfit_at = outcome.base_commit
        outcome.must_rest = True


# ==== Workspace ====
# uses: Profile; History; A task's git folder; Branch tips; Starting point; Setup; A project's plan; Setup ahead;
#       Attempt


class Workspace(NamedTuple):
    """The worktree at a task's starting point, after setup."""

    tips: BranchTips
    start: Start
    plan: Plan
    setup: Setup
    setup_failure: str = ""
    setup_refusal: CwError | None = None  # by the sandbox
    base_is_broken: bool = False  # setup fails on the base too, and the task has come back all the same


def _check_out_start(attempt: Attempt, ahead: SetupAhead, base_only: bool) -> tuple[BranchTips, Start]:
    tree = attempt.tree
    task = attempt.task
    cancel = attempt.job.stop_work
    if not ahead.in_setup:
        ahead.stop()
        tree.release_branches()
    try:
        _, tips = together(ahead.make_way, partial(find_tips, tree.origin, task, attempt.options.push, cancel))
        commits = [tips.base] if base_only else commits_to_start_from(tree.clone.git, tips)
        ahead.claim(task, commits, cancel)
    finally:
        ahead.stop()
    cancel.check()
    if not attempt.is_by_hand and not tips.remote:  # a person wants origin/BRANCH; an agent would litter the clone
        tree.borrow_refs(f"refs/remotes/origin/{tips.branch}")
    names = Names(tips.branch, task.base, tips.base, tips.remote)
    if len(commits) > 1 and ahead.setup.leftovers.untracked:  # a merge would not overwrite those files
        tree.spare(None)
        tree.mark_used()
    tree.check_out(commits, names, cancel)
    attempt.outcome.base_commit = tips.base
    tree.mark_used()
    return tips, merge_into_start(tree, tips, commits)


def _load_task_profile(attempt: Attempt, tips: BranchTips, start: Start) -> Profile:
    """The base's, so that an engine cannot turn off the tests of its next attempt, or have files copied to it."""
    tree = attempt.tree
    if start.head != tips.base:
        of_base = tree.clone.git.run("show", f"{tips.base}:{PROFILE_PATH}", "--")
        if of_base.ok:
            return load_profile(tree.path, of_base.out)
        if attempt.task.attempt > 1 or attempt.task.resumed:  # or else a person wrote the branch's
            return Profile()
    return load_profile(tree.path)


def _open_workspace(attempt: Attempt, ahead: SetupAhead, base_only: bool = False) -> Workspace:
    attempt.step("workspace")
    tips, start = _check_out_start(attempt, ahead, base_only)
    profile = _load_task_profile(attempt, tips, start)
    for warning in profile.warnings:
        attempt.job.note(warning)
    plan = Plan(attempt.tree, tips.base, profile, attempt.task.setup_command, attempt.task.test_command)
    result = plan.set_up(attempt.job, ahead.setup, start.head, attempt.run_setup)
    failure = result.failure and result.describe_with_output("setup")
    return Workspace(tips, start, plan, ahead.setup, failure, result.refusal)


def _hand_back_once(attempt: Attempt, space: Workspace) -> None:
    """A broken machine and a broken base look alike from here. So another machine gets its chance first."""
    task = attempt.task
    if refusal := space.setup_refusal:  # then it is known to be the machine
        fault = MachineFault if task.setup_command else LastingFault
        raise fault(space.setup_failure.replace(f"\nfix: {refusal.fix}", "", 1), refusal.fix)
    if was_unfit_for(attempt.tree.folder, task, space.tips.base):
        return
    attempt.outcome.unfit_at = space.tips.base
    if attempt.is_by_hand:
        fix = f"make it pass on {task.base} (see `cw check`), or run the same command again to have the engine try"
        raise MachineFault(space.setup_failure, fix)
    if task.setup_command:  # it says nothing about the setup of other tasks
        raise MachineFault(space.setup_failure, "correct the task's setup command")
    raise LastingFault(space.setup_failure, f"make it pass on {task.base} (see `cw check`), then restart the agent")


def prepare(attempt: Attempt, ahead: SetupAhead) -> Workspace:
    """Check out the task's start and run setup. If that fails, find out whose fault it is."""
    try:
        space = _open_workspace(attempt, ahead)
    except BrokenProject as error:
        if attempt.is_by_hand or was_unfit_for(attempt.tree.folder, attempt.task, ""):
            raise
        raise LastingFault(error.message, error.fix) from None
    if not space.setup_failure:
        return space
    if space.start.head == space.tips.base:
        _hand_back_once(attempt, space)
        return space._replace(base_is_broken=True)
    # The task's earlier work may be what breaks it, which the engine then gets the chance to mend.
    attempt.tree.owner.end_all()
    attempt.transcript.say("trying setup on the base")
    of_base = _open_workspace(attempt, ahead, base_only=True)
    if of_base.setup_failure:
        _hand_back_once(attempt, of_base)
    attempt.tree.owner.end_all()
    return _open_workspace(attempt, ahead)._replace(base_is_broken=bool(of_base.setup_failure))


# ==== Test bed ====
# uses: Git; Outcomes; Taking objects back; Leftovers; The change; Attempt; Workspace


class Run(NamedTuple):
    """One run of setup and the tests on a commit."""

    result: StepResult
    is_of_setup: bool = False  # that failed, so no test ran
    seconds: float = 0.0


class TestBed:
    """Runs setup and tests on exactly one commit at a time. All else that the engine made is set aside meanwhile."""

    def __init__(self, attempt: Attempt, space: Workspace, change: Change) -> None:
        self.attempt = attempt
        self.plan = space.plan
        self.setup = space.setup
        self.change = change
        self.folder = attempt.tree.sidecar / "aside"
        self.aside: list[str] | None = None  # until the engine's next turn
        self.rewritten: set[str] = set()  # the engine's files that a run has written again
        self.left_by_base: dict[str, bool] = {}  # for each of the engine's files

    def _write_edits_anew(self) -> None:
        """A checkout may give a file other line ends than the engine did."""
        tree = self.attempt.tree
        edited = self.change.edited
        folders = {folder for path in edited for folder in ("", *folders_of(path))}
        if tree.config.has("core.autocrlf") or any(
            (tree.path / folder / ".gitattributes").exists() for folder in folders
        ):
            tree.mark_used()
            files = [path for path in edited if (tree.path / path).is_file() and not (tree.path / path).is_symlink()]
            for path in files:
                (tree.path / path).unlink()
            tree.git.run("checkout-index", "--force", "--index", "-z", "--stdin", stdin=nul_join(files))

    def _set_aside(self) -> None:
        remove_or_move_aside(self.folder)
        self.aside = self.setup.strays()
        for entry in self.aside:
            target = self.folder / entry
            target.parent.mkdir(parents=True, exist_ok=True)
            with suppress(PermissionError):  # what a container wrote as root
                os.rename(self.attempt.tree.path / entry, target)

    def give_back(self) -> None:
        """For the engine's next turn."""
        root = self.attempt.tree.path
        if self.aside is None:
            return
        self.setup.delete_strangers()
        for entry in self.aside:
            target = root / entry
            if is_inside(target.parent, root):
                with suppress(OSError):  # setup has made a folder of that name
                    target.parent.mkdir(parents=True, exist_ok=True)
                    os.replace(self.folder / entry, target)
        self.aside = None

    def _lay_out(self, commit: Commit) -> None:
        self.change.lay_out_commit(commit)
        if self.aside is None:
            self._write_edits_anew()
            self._set_aside()
        else:
            self.setup.delete_strangers()

    def _make_ready(self, commit: Commit) -> StepResult:
        attempt = self.attempt
        result = self.setup.make_ready(
            attempt.job, commit.id, self.plan.profile, self.plan.recipe, attempt.run_setup, False
        )
        # The engine's files have the first setup's edits in them, whatever a later one does.
        self.change.leftovers = self.setup.leftovers._replace(tree=self.change.leftovers.tree)
        return result

    def set_up(self, commit: Commit) -> StepResult:
        self._lay_out(commit)
        return self._make_ready(commit)

    def run(self, commit: Commit, command: str, heading: str = "tests") -> Run:
        attempt = self.attempt
        root = attempt.tree.path
        self._lay_out(commit)
        stamps = {path: file_stamp(root / path) for path in self.change.edited}
        if (setup := self._make_ready(commit)).failure:
            return Run(setup, is_of_setup=True)
        attempt.step("tests", f"{heading}: {command}")
        began = time.monotonic()
        result = attempt.job.run_tests(command, self.plan.profile, self.plan.is_guessed)
        if not root.exists():
            raise MachineFault("the worktree was deleted during the task")
        self.rewritten.update(path for path, stamp in stamps.items() if stamp and stamp != file_stamp(root / path))
        if result.failure:
            attempt.transcript.say(f"tests failed ({result.failure})", Entry.ERROR)
        else:
            attempt.transcript.say("tests passed")
        return Run(result, seconds=time.monotonic() - began)

    def run_on_base(self, command: str, then: Commit) -> Run:
        """The install is left as the given commit needs it, for its hooks and for a repair."""
        run = self.run(Commit(self.plan.base, self.plan.base), command, "tests, on the base")
        self.left_by_base.update({path: os.path.lexists(self.attempt.tree.path / path) for path in self.change.edited})
        self.set_up(then)
        return run

    def by_products(self, command: str) -> list[str]:
        """The new files that setup or the tests also leave on the base. That is run only if they have rewritten one."""
        change = self.change
        if not self.rewritten:
            return []
        new = set(change.tree.clone.git.changed_paths(self.plan.base, change.work, "--diff-filter=A")) & set(
            change.edited
        )
        of_setup = change.begun_as.leftovers  # one of these is there only if the engine has added it on purpose
        new = {path for path in new if path not in of_setup.untracked and not of_setup.is_ignored(path)}
        if (new & self.rewritten) - set(self.left_by_base):
            self.run_on_base(command, then=change.commit)
        return sorted(path for path in new if self.left_by_base.get(path))


# ==== Testing a commit ====
# uses: Git; Installs; Weakened tests; Engine interface; Outcomes; Taking objects back; Lessons; Prompts;
#       The change; Attempt; Workspace; Test bed

REPEAT_LIMIT_S = 600.0  # a longer run is not repeated to see whether it is flaky


def _listing(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return shorten(joined(", ", first, *others[:9], f"and {len(others) - 9} more" if len(others) > 9 else ""), 1000)


class Tester:
    """Tests a commit and, if that fails, finds out whose fault it is. docs/reviewing.md has the rules as a table."""

    def __init__(self, attempt: Attempt, space: Workspace, change: Change) -> None:
        self.attempt = attempt
        self.space = space
        self.plan = space.plan
        self.change = change
        self.bed = TestBed(attempt, space, change)
        self.on_base: dict[str, Run] = {}  # by command
        self.command = ""  # that was run last
        self.notes: list[str] = []  # of the last commit

    def test(self, commit: Commit) -> Fault | None:
        self.notes = []
        self.attempt.outcome.tests = StepResult()
        reasons = [self.plan.setup_trouble]
        brings_tests = any(map(bears_on_tests, self.change.edited)) if self.plan.lessons.known else False
        for command in self.plan.test_commands:
            lesson = self.plan.uselessness(command)
            if lesson and not brings_tests:
                reasons.append(lesson.why)
                continue
            verdict = self._judge(commit, command)
            if not isinstance(verdict, Lesson):
                return verdict
            self.plan.learn_uselessness(command, verdict.why, self.attempt.outcome.tests)
            self.attempt.outcome.tests = StepResult()
            reasons.append(verdict.why)
        if self.plan.is_guessed:
            if "package.json" in self.plan.files and not self.plan.files.package:
                reasons.append("the base's package.json is not valid JSON")
            why = joined("; ", *reasons) or "no test command is set, and none could be guessed"
            self.notes.append(f"Untested: {why}.")
        return self._test_setup(commit)

    def _test_setup(self, commit: Commit) -> Fault | None:
        """With no tests, a fresh clone must still be able to install."""
        recipe = self.plan.recipe
        is_due = recipe.command and recipe.is_lasting and recipe.depends_on(self.change.edited)
        if (is_due or self.space.setup_failure) and (result := self.bed.set_up(commit)).failure:
            return self._setup_fault(result)
        return None

    def _setup_fault(self, result: StepResult) -> Fault:
        error = result.describe_with_output("setup")
        if self.space.base_is_broken:
            why = "Needs review: nothing was tested, as setup fails on the base too."
            return Fault(f"{why} {error}", status=Status.REVIEW)
        if not any(map(is_install_input, self.change.edited)) and re.search(NETWORK_TROUBLE, result.cause):
            raise MachineFault(error, "check the network")
        return Fault(error, repair_request(result, "setup", self.bed.aside or ()))

    def _judge(self, commit: Commit, command: str) -> Fault | Lesson | None:
        """A lesson if the command is a guess that tells nothing."""
        self.command = command
        first = self.bed.run(commit, command)
        if first.is_of_setup:
            return self._setup_fault(first.result)
        result = first.result
        self.attempt.outcome.tests = result
        if not result.failure:
            return self._without_tests(commit, result) if self.plan.is_guessed and result.ran_nothing else None
        known = self.plan.red_base(command)
        is_old = known and result.failing and result.failing <= known.failing
        if first.seconds <= REPEAT_LIMIT_S and not result.timed_out and not result.refusal and not is_old:
            second = self.bed.run(commit, command, "tests, once more")
            if not second.result.failure:
                self.attempt.outcome.tests = second.result
                self.notes.append(f"The tests are flaky: they failed ({result.cause or result.failure}), then passed.")
                return None
            result = result._replace(failing=result.failing & second.result.failing or result.failing)
        return self._blame(commit, result, known)

    def _without_tests(self, commit: Commit, result: StepResult) -> Fault | Lesson:
        base = self._run_on_base(commit, result)
        if base.failure or base.ran_nothing:
            return Lesson(f"`{result.command}` runs no test")
        return Fault(f"Needs review: `{result.command}` no longer runs any test", status=Status.REVIEW)

    def _blame(self, commit: Commit, result: StepResult, known: Lesson | None) -> Fault | Lesson | None:
        check_disk(self.attempt.tree.path)  # or the base would fail too, and get the blame
        of_change = Fault(result.describe("tests"), repair_request(result, "the test command", self.bed.aside or ()))
        if self.plan.is_tasks_own and not result.refusal:
            return of_change
        is_news = not known
        if not known:
            base = self._run_on_base(commit, result)
            if not base.failure:
                return of_change
            if not base.refusal:
                self.plan.learn_red_base(result.command, base)
            known = Lesson(last_lines(base.output, 40, 3000), base.failing)
        if new := result.failing - self._after_renames(known.failing, commit):
            error = f"tests failed ({result.failure}): {_listing(new)}\n$ {one_line(result.command, 200)}"
            which_ones = f"Others fail on the base too. These are new: {_listing(new)}"
            return Fault(error, paragraphs(of_change.request, which_ones))
        if known.failing and not result.failing:  # they no longer get as far
            return of_change
        return self._red_on_both(result, known, is_news)

    def _after_renames(self, names: frozenset[str], commit: Commit) -> frozenset[str]:
        """A test's name may hold that of its file."""
        git = self.attempt.tree.clone.git
        options = ("--name-status", "--find-renames", "--diff-filter=R")
        renames = git.entries(*DIFF_TREE, *options, self.plan.base, commit.id, "--", env=NO_INDEX)
        pairs = list(zip(renames[1::3], renames[2::3]))
        return names.union(name.replace(old, new) for name in names for old, new in pairs if old in name)

    def _run_on_base(self, commit: Commit, of_commit: StepResult) -> StepResult:
        command = of_commit.command
        if commit.id == self.plan.base:
            return of_commit
        if command not in self.on_base:
            self.on_base[command] = self.bed.run_on_base(command, then=commit)
        run = self.on_base[command]
        return StepResult() if run.is_of_setup else run.result  # that shows nothing about the base's tests

    def _red_on_both(self, result: StepResult, base: Lesson, is_news: bool) -> Fault | Lesson | None:
        if result.refusal and not self.plan.is_guessed:  # only the machine's owner can mend that
            return Fault(result.describe("tests"), status=Status.REVIEW)
        if result.refusal:
            self.notes.append(one_line(f"In the tests {result.refusal}", 600))
        if not self.plan.is_guessed:
            error = result._replace(failure="also on the base").describe("tests")
            return Fault(error, red_base_request(result, base.why) if is_news else "", Status.REVIEW)
        if result.ran_nothing or not result.failing:
            where = "in the sandbox" if result.refusal else "on the base too"
            return Lesson(f"`{result.command}` fails {where} ({result.cause or result.failure})")
        self.notes.append(f"These tests fail on the base too, and no other fails: {_listing(result.failing)}.")
        return None


# ==== Doubts ====
# uses: Git; Weakened tests; Outcomes; Branch tips; The change; Attempt; Workspace

# What a person must look at, whatever the tests say.

_JUDGED_FILE_LIMIT = 1 * MIB
_NO_REASON = r"(?i)\W*(?:no|none|nothing|n/?a|false)?\W*"


def blocked_line(message: str) -> str:
    for line in re.findall(r"(?m)^[ \t*_#>-]*BLOCKED[*_]*:[*_]*(.*)", message):
        if not re.fullmatch(_NO_REASON, line):
            return f"BLOCKED: {line.strip()}"
    return ""


def weakening_between(git: Git, old: str, new: str) -> list[str]:
    def text_of(commit: str, path: str) -> str:
        return decode(git.run("cat-file", "blob", f"{commit}:{path}", env=NO_INDEX).out[:_JUDGED_FILE_LIMIT])

    paths = filter(bears_on_tests, git.changed_paths(old, new))
    return find_weakening({path: (text_of(old, path), text_of(new, path)) for path in paths})


def weakening_fault(attempt: Attempt, space: Workspace, change: Change) -> Fault | None:
    """Of all the task's work so far. What the lead has already seen in a review is only noted."""
    task = attempt.task
    git = attempt.tree.clone.git
    is_first = task.attempt == 1 and not task.resumed
    if is_first and not any(map(bears_on_tests, change.edited)):
        return None
    found = weakening_between(git, space.start.head if is_first else space.tips.base, change.commit.id)
    if not found:
        return None
    reviewed = last_reviewed(git, task, space.tips)
    seen = weakening_between(git, git("merge-base", reviewed, space.tips.base), reviewed) if reviewed else []
    listing = shorten(bullets(found), 2500)
    if set(found) <= set(seen):
        attempt.job.note(f"As already reported, tests were weakened:\n{listing}")
        return None
    files = shorten(", ".join(dict.fromkeys(re.split(r":? ", finding)[0] for finding in found)), 500)
    return Fault(f"Needs review: tests were weakened in {files}\n{listing}", status=Status.REVIEW)


# ==== Publishing ====
# uses: Origin; Remote addresses; Pull requests; Outcomes; Kept work; Taking objects back; Stored state; The change;
#       Saving work; Delivery; Reports; Attempt; Workspace; Testing a commit; Doubts


def has_result(space: Workspace, change: Change) -> bool:
    return bool(change.edited or space.tips.has_work)


def note_left_out(change: Change) -> None:
    for reason, paths in {**change.left_out, "the tests make them": sorted(change.by_products)}.items():
        if paths:
            change.job.note(f"Not in the commit, as {reason}: {shorten(', '.join(paths), 1000)}")


def _retest(attempt: Attempt, tester: Tester, merged: Commit) -> Fault | None:
    """Someone else has pushed to the branch, and their commits are merged with ours."""
    attempt.wait_until_ours(contested=True)
    attempt.transcript.say("merged the commits that someone else pushed to the branch")
    fault = tester.test(merged)
    attempt.step("push")
    return fault


def _conclude(outcome: Outcome, fault: Fault | None, doubt: Fault | None, blocked: str) -> None:
    """A failure outranks a doubt. The engine's question outranks both, as no other attempt could answer it."""
    faults = [found for found in (fault, doubt) if found]
    outcome.error = joined("\n", blocked, *(found.error for found in faults))
    if blocked:
        outcome.status = Status.REVIEW
    else:
        outcome.status = faults[0].status if faults else Status.COMPLETED


def publish(
    attempt: Attempt, space: Workspace, delivery: Delivery, tester: Tester, fault: Fault | None, blocked: str
) -> None:
    outcome = attempt.outcome
    change = delivery.change
    doubt = None
    note_left_out(change)
    edited = set(change.edited)
    if untouched := [path for path in space.start.conflicts if path not in edited]:
        attempt.job.note(f"These conflicted in the merge and were left as they were: {', '.join(untouched)}.")
    if not has_result(space, change):
        _repeat_earlier_result(attempt, space, is_needless=not fault and not blocked)
    elif fault and fault.blocks_push:
        change.phase = Phase.FINISHED
        if not blocked:
            raise PushRefused(fault.error)
        outcome.kept = f"The work is kept: {keep_searched(change, KeptKind.DRAFT, change.commit.id).describe()}"
    else:
        change.phase = Phase.FINISHED
        doubt = weakening_fault(attempt, space, change)
        attempt.wait_until_ours()
        if attempt.options.push:
            attempt.step("push", f"push {space.tips.branch}")
        outcome.branch, outcome.commit, fault = delivery.deliver(fault, partial(_retest, attempt, tester))
    change.phase = Phase.SAFE
    outcome.notes += tester.notes
    if fault and fault.status is Status.FAILED:
        check_disk(attempt.tree.folder.path, attempt.tree.clone.common)  # or that is why
    _conclude(outcome, fault, doubt, blocked)
    if outcome.commit and attempt.options.push and has_result(space, change):
        _open_pull_request(attempt)


def _repeat_earlier_result(attempt: Attempt, space: Workspace, is_needless: bool) -> None:
    """On the hub a new result replaces the old, from which dependent tasks read the commit."""
    outcome = attempt.outcome
    clone = attempt.tree.clone
    attempt.job.note("Nothing needed changing." if is_needless else "Nothing was changed.")
    if attempt.task.reviews and space.tips.remote:
        outcome.branch = space.tips.branch
        outcome.commit = space.tips.remote
        existing = GitHub(clone, attempt.job.stop_saving).find_pull_request(attempt.task.base, outcome.branch)
        outcome.pull_url = as_text(existing.get("url"))
        if not outcome.pull_url:
            outcome.compare_url = compare_url(clone.origin_url, attempt.task.base, outcome.branch)


def _open_pull_request(attempt: Attempt) -> None:
    outcome = attempt.outcome
    task = attempt.task
    clone = attempt.tree.clone
    attempt.step("pull request")
    is_draft = outcome.status is not Status.COMPLETED
    pull = PullRequest(task.base, outcome.branch, task.subject, pull_request_body(outcome), is_draft)
    outcome.pull_url, trouble = GitHub(clone, attempt.job.stop_saving).open_pull_request(pull)
    if outcome.pull_url:
        attempt.transcript.say(f"pull request: {outcome.pull_url}")
        if trouble:
            attempt.job.note(f"Pull request: {trouble}.")
    else:
        outcome.compare_url = compare_url(clone.origin_url, task.base, outcome.branch)
        advice = f" Open one at {outcome.compare_url}" if outcome.compare_url else ""
        attempt.job.note(f"No pull request was opened: {trouble}.{advice}")


# ==== Pipeline ====
# uses: Usage; Engine interface; A shell line as the engine; Tasks; Outcomes; History; Kept work;
#       What the sandbox closes; Setup ahead; Stored state; Prompts; The change; Commits; Delivery; Engine turns;
#       Trying an engine; Reports; Attempt; Blame; Workspace; Testing a commit; Doubts; Publishing


def work_on(attempt: Attempt, ahead: SetupAhead) -> None:
    """The one pipeline, for an agent and for `cw run`. It fills in the attempt's outcome."""
    space = prepare(attempt, ahead)
    situation = _situation(attempt, space)
    dialogue = _open_dialogue(attempt, situation)
    prompt = build_prompt(attempt.task, situation)
    repair_rounds = attempt.options.repair_rounds
    if repair_rounds is None:
        repair_rounds = space.plan.profile.repair_rounds
    with _guarding(attempt, space, dialogue) as delivery:  # any early end rescues the work
        tester = Tester(attempt, space, delivery.change)
        request = ""
        for _ in range(1 + repair_rounds):
            _take_turn(attempt, dialogue, tester, prompt, request)
            fault = _find_fault(attempt, space, dialogue, tester)  # secrets, markers, hooks, setup, tests
            if not fault or not fault.request or blocked_line(dialogue.last_message):
                break
            request = fault.request
        publish(attempt, space, delivery, tester, fault, blocked_line(dialogue.last_message))


def _open_dialogue(attempt: Attempt, situation: Situation) -> Dialogue:
    task = attempt.task
    tree = attempt.tree
    engine = attempt.options.engine
    mcp = attempt.options.mcp if engine.takes_mcp else None
    with suppress(ValueError, OSError):  # a config that we cannot read is not one with an entry
        if mcp and (own := engine.mcp_entry(tree.path)) and not own.needs_variable:
            mcp = None
    earlier = attempt.past.conversation
    goes_on = earlier.engine == engine.name and (task.reviews or task.resumed)
    turn = Turn(
        prompt="",
        root=tree.path,
        scratch=tree.temp,
        model=task.model or engine.default_model(),
        effort=task.effort,
        conversation=earlier if goes_on else Conversation(),
        test_command=situation.test_command,
        mcp=mcp,
    )
    return Dialogue(attempt.job, engine, turn, attempt.options.timeouts)


def _situation(attempt: Attempt, space: Workspace) -> Situation:
    plan = space.plan
    test_command = next((command for command in plan.test_commands if not plan.uselessness(command)), "")
    red_base = None if plan.is_tasks_own else plan.red_base(test_command)
    return Situation(
        test_command=test_command,
        runs_commands=attempt.options.engine.runs_commands(),
        has_work=space.tips.has_work,
        failure=attempt.past.failure,
        conflicts=space.start.conflicts,
        setup_failure=space.setup_failure,
        red_base=red_base.why if red_base else "",
        is_confined=attempt.tree.sandbox.confines(Role.ENGINE, attempt.options.engine),
    )


@contextmanager
def _guarding(attempt: Attempt, space: Workspace, dialogue: Dialogue) -> Iterator[Delivery]:
    """Begin the change. If the block raises, the error is judged and the work is rescued."""
    entry = JournalEntry(
        task=StoredTask.of(attempt.task._replace(branch=space.tips.branch)),
        start=space.start,
        snapshot=space.start.head,
        round=len(attempt.task.reviews),
        push=attempt.options.push,
        leftovers=space.setup.leftovers,
        replaces=[kept.where for kept in space.tips.kept],
    )
    delivery = Delivery(Change(attempt.job, entry), attempt.task, space.tips)
    outcome = attempt.outcome
    try:
        yield delivery
    except Exception as error:
        judge_ending(attempt, error)
        if attempt.unsaved and delivery.change.phase is not Phase.SAFE:
            _rescue(attempt, delivery, error)
        if outcome.status is Status.HANDOFF:
            outcome.handoff_note = handoff_note(outcome, dialogue, space.tips)
    if delivery.change.phase is Phase.SAFE:
        attempt.unsaved = None


def _rescue(attempt: Attempt, delivery: Delivery, error: Exception) -> None:
    outcome = attempt.outcome
    reasons = {Status.HANDOFF: "quota handoff", Status.INTERRUPTED: outcome.error}
    try:
        attempt.tree.owner.end_all()
        result = delivery.rescue(error, reasons.get(outcome.status, "unfinished"), attempt.observer.may_push)
    except Exception as failure:  # the journal stays, so nothing is cleaned until recovery succeeds
        outcome.kept = f"The work is still in {attempt.tree.path}: {explain(failure)}"
        return
    delivery.change.phase = Phase.SAFE
    if isinstance(result, Kept):
        outcome.kept = f"The work is kept: {result.describe()}"
    elif result:
        outcome.branch = result.branch
        outcome.commit = result.commit


def _take_turn(attempt: Attempt, dialogue: Dialogue, tester: Tester, prompt: str, request: str) -> None:
    """The first turn or, with a request, a repair."""
    change = tester.change
    outcome = attempt.outcome
    engine = dialogue.engine

    def journal() -> None:
        attempt.journal(change.to_entry()._replace(conversation=dialogue.conversation, usage=dialogue.usage))

    shown = engine.line if isinstance(engine, ShellEngine) else engine.name
    model = dialogue.template.model
    attempt.step("engine", f"engine: {shown} ({model})" if model else f"engine: {shown}")
    attempt.job.stop_work.check()
    change.begin_turn()
    tester.bed.give_back()
    journal()
    earlier_message = dialogue.last_message
    sequel = request or f"The task is back with you.\n\n{prompt}"
    try:
        dialogue.ask(joined("\n", prompt, request), sequel, BUSY_WAITS_S, journal)
    except EngineEnded as ending:
        if dialogue.refusal and ending.verdict.finish is Finish.FAILED:
            cause = f"{dialogue.refusal.message} ({ending.verdict.detail})"
            ending = EngineEnded(engine, ending.verdict._replace(detail=cause), dialogue.refusal.fix)
        raise whose_fault(ending, engine, attempt.job) from None
    finally:
        outcome.usage = dialogue.usage
        outcome.conversation = dialogue.conversation
        if dialogue.last_message != earlier_message:  # that of a repair tells of the repair alone
            outcome.summary = within_answer_limit(paragraphs(outcome.summary, dialogue.last_message))
    tester.space.setup.restore_git_settings()
    change.end_turn()
    journal()


def _find_fault(attempt: Attempt, space: Workspace, dialogue: Dialogue, tester: Tester) -> Fault | None:
    """Commit the snapshot, and test that commit."""
    change = tester.change
    if not has_result(space, change) and (dialogue.was_refused or not attempt.task.allow_empty):
        return _no_changes(attempt, space, dialogue, tester)
    attempt.step("commit", "commit")
    fault = commit_change(change) or tester.test(change.commit)
    if tester.command and (by_products := tester.bed.by_products(tester.command)):
        attempt.transcript.say(f"leaving out what the tests also leave on the base: {', '.join(by_products)}")
        change.by_products.update(by_products)
        change.leave_out(by_products)
        return _find_fault(attempt, space, dialogue, tester)
    is_final = not fault or fault.status is Status.REVIEW
    if is_final and attempt.options.push and has_result(space, change):
        fault = ask_push_hook(change, change.commit, space.tips.branch, space.tips.remote) or fault
    if fault and fault.blocks_push:
        attempt.transcript.say(fault.error.partition("\n")[0], Entry.ERROR)
    return fault


def _no_changes(attempt: Attempt, space: Workspace, dialogue: Dialogue, tester: Tester) -> Fault | None:
    """It fails the task, unless there is something for a person to answer."""
    change = tester.change
    why = why_no_changes(dialogue.last_message)
    attempt.outcome.tests = StepResult()
    if blocked_line(dialogue.last_message):
        return None
    if attempt.task.reviews:  # the rejection of a gate goes to all the tasks before it, whomever it concerns
        return Fault(f"Needs review: this round made {why}", status=Status.REVIEW)
    if space.base_is_broken:  # that may be why, which setup will show
        fault = commit_change(change) or tester.test(change.commit)
        if fault and fault.status is Status.REVIEW:
            return fault._replace(request="")
    note_left_out(change)
    raise CwError(why)


def run_attempt(attempt: Attempt, ahead: SetupAhead) -> Outcome:
    """Never raises: whoever waits for the outcome would wait for ever."""
    outcome = attempt.outcome
    tree = attempt.tree
    try:
        attempt.past = recall(tree.folder, attempt.task)
        outcome.earlier_usage = attempt.past.usage
        if attempt.past.crashes >= BOUNCE_LIMIT:
            raise CwError(f"cw was killed {BOUNCE_LIMIT} times during this task", "see whether it uses up the memory")
        check_task(attempt.task)
        build_prompt(attempt.task, Situation())  # a text past the limit is refused before any work
        work_on(attempt, ahead)
    except Exception as error:
        judge_ending(attempt, error)
    try:
        attempt.job.stop_saving.set("the attempt has ended")
        tree.owner.end_all()
        tree.drop_temp()
        attempt.step("")
        if outcome.status is Status.COMPLETED:
            attempt.transcript.say("completed")
        else:
            attempt.transcript.say(f"{outcome.status.value}: {outcome.error}", Entry.ERROR)
        record_attempt(tree.folder, PastAttempt.of(outcome))
    except Exception as error:
        attempt.job.note(f"While closing: {explain(error)}")
    return outcome


# ==== Recovery ====
# uses: Git; Outcomes; History; Kept work; Worktree; Job; Private files; Starting point; Stored state; The change;
#       Saving work

Report = Callable[[str], None]  # tells a person, through the log or the terminal


def _open_for_recovery(tree: Worktree, cancel: Cancel) -> Job:
    tree.config = GitConfig.of(tree.clone.git)
    with suppress(MachineFault):  # on a full disk, saving the work comes first
        tree.look_at_clone()
    return Job.unattended(tree, GIT_TIMEOUT_S, cancel)


def recover_journal(tree: Worktree, entry: JournalEntry, report: Report, cancel: Cancel) -> None:
    """After a crash, get the journal's work out of the worktree and under a ref."""
    change = Change(_open_for_recovery(tree, cancel), entry)
    task = change.task
    git = tree.clone.git
    learn_private_files(tree.clone, entry.leftovers.copied)
    # The crash may have come after the push, and then there is nothing to save.
    pushed = git.resolve(f"refs/remotes/origin/{task.branch}^{{tree}}")
    kept = None if entry.phase is Phase.SNAPSHOTTED and pushed == entry.snapshot else save_work(change, "interrupted")
    if tree.is_linked:
        tree.discard()
    for note in change.job.notes:
        report(note)
    outcome = Outcome(task)
    outcome.usage = entry.usage
    outcome.conversation = entry.conversation
    if kept and kept.kind is KeptKind.UNPUSHED and not entry.push:
        outcome.branch = create_local_branch(tree.clone, kept.commit, task.branch)
        git.delete_refs([kept.where])
    if kept:
        outcome.kept = f"branch {outcome.branch}" if outcome.branch else kept.describe()
        report(f"saved the work of the interrupted task {task.label}: {outcome.kept}")
    record_crash(tree.folder, outcome)


def recover_unjournalled(old: Worktree, report: Report, cancel: Cancel) -> None:
    """Save the edits and the unpushed commits of another worker's worktree, and remove it."""
    task = StoredTask(re.sub(r"[^\w-]", "-", old.path.name, flags=re.ASCII))
    head = old.git.resolve("HEAD")
    kept: Kept | None
    if head:
        # What was never pushed begins where the default branch was left.
        fork = old.git.run("merge-base", head, "refs/remotes/origin/HEAD").text or f"{head}^"
        job = _open_for_recovery(old, cancel)
        kept = save_work(Change(job, JournalEntry(task, Start([head], head), head)), "kept by the Node worker")
        if not kept and old.git("rev-list", "-1", head, "--not", "--remotes=origin"):
            kept = keep_searched(Change(job, JournalEntry(task, Start([fork], head), head)), KeptKind.UNPUSHED, head)
    else:
        kept = old.set_aside(task.id, task.id)
    old.release()
    old.drop_temp()
    old.discard()
    remove_tree(old.sidecar)
    if kept:
        report(f"saved the work in the Node worker's folder for {task.id}: {kept.describe()}")


# ==== Slot ====
# uses: System interface; This system; Locks; Clone; Tasks; Outcomes; History; The Node worker; Kept work;
#       A task's git folder; Sandbox; Worktree; Job; Setup ahead; Stored state; Saving work; Attempt; Pipeline;
#       Recovery


class Runner(Enum):
    """What is running in a folder."""

    CW = "cw"
    NODE = "node"


def pid_in(folder: Folder) -> int:
    text = peek(folder / "worker.pid", 20).strip()
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else 0


def agent_lock(folder: Folder) -> FileLock:
    return FileLock(folder / "worker.lock")


def running_in(folder: Folder) -> Runner | None:
    if agent_lock(folder).is_held():
        return Runner.CW
    pid = pid_in(folder)
    return Runner.NODE if pid and is_node_worker(pid) else None


@contextmanager
def holding(folder: Folder, inherited: int | None = None) -> Iterator[FileLock]:
    """Hold a folder in which nothing runs. `inherited` is a lock that this process held before an update."""
    lock = agent_lock(folder)
    lock.descriptor = inherited
    if inherited is not None:
        os.set_inheritable(inherited, False)
    elif running_in(folder) is Runner.NODE or not wait_until(lock.try_acquire, 0.5):  # `cw ls` holds it for an instant
        pid = f" (pid {pid_in(folder)})" if pid_in(folder) else ""
        raise CwError(f"{folder.name} is already running{pid}", f"stop it first with `cw stop {folder.name}`")
    try:
        with suppress(OSError):  # a full disk must not keep an agent from starting, or from being removed
            write_atomic(folder / "worker.pid", encode(f"{os.getpid()}\n"))
        yield lock
    finally:
        if lock.descriptor is not None:
            despite_readers(partial((folder / "worker.pid").unlink, missing_ok=True))  # `cw stop` may be reading it
        lock.release()


def leave_clone(tree: Worktree) -> None:
    """Remove a folder's worktrees, and take all that it added out of the user's clone, kept work too."""
    folder = tree.folder
    clone = tree.clone
    for path in [*folder.path.glob("kept/*"), *node_worktrees(folder)]:
        Worktree(folder, clone, tree.sandbox, path).discard()
    tree.drop_temp()
    tree.discard()
    tree.release()
    clone.git.delete_refs(clone.git.refs(f"refs/cortex/*/{ref_name(folder)}/**"))
    remove_if_empty(*sorted(clone.common.glob("refs/cortex/**/"), reverse=True))


class Slot:
    """A folder in use: its lock, its stored state, its worktree, and getting work out of that after a crash.

    The methods that take a `Cancel` may be slow, and write no state, so that an agent can run them in a thread.
    """

    def __init__(self, folder: Folder, lock: FileLock, clone: Clone, sandbox: Sandbox, report: Report) -> None:
        self.folder = folder
        self.lock = lock
        self.report = report
        self.sandbox = sandbox
        self.tree = Worktree(folder, clone, sandbox)
        self.clone = self.tree.clone
        self.ahead = SetupAhead(self.tree)
        self.store = Store(folder, report)
        state = self.store.state
        # Without a journal, nothing says that the worktree's edits are not the only copy of some work.
        if not self.store.was_read and self.tree.path.exists():
            status = self.tree.git.run("status", "--porcelain")
            if status.out or not status.ok:
                report(f"the worktree may hold work, so it was set aside as {self.tree.set_aside('unknown').where}")
        if state.task and not state.work:  # no work is at stake, but a setup that kills us must not do so for ever
            task = Task(state.task.id, state.task.key, state.task.title, "", "", state.task.attempt)
            record_crash(folder, Outcome(task._replace(engine=state.task.engine)))
        self.store.state = state._replace(repo=str(clone.path), task=None, not_ready=())

    def take_charge(self) -> None:
        """From now on, all that this process starts belongs to this slot."""
        self.tree.owner.take_charge()

    def new_attempt(self, task: Task, options: Options, observer: Observer) -> Attempt:
        return Attempt(self.tree, task, options, observer)

    def run(self, attempt: Attempt) -> Outcome:
        return run_attempt(attempt, self.ahead)

    def state_after(self, attempt: Attempt) -> State:
        """The journal's entry stays if the attempt could not make its work safe."""
        state = self.store.state
        work = state.work if attempt.unsaved else None
        return state._replace(task=None, work=work, kept=state.kept or int(self.tree.has_kept_work))

    def recover(self, cancel: Cancel) -> None:
        """After a crash: end what still runs, and save the work. The journal is then to be cleared."""
        self.ahead.give_up()
        self.tree.owner.end_survivors()
        if entry := self.store.read_journal():
            recover_journal(self.tree, entry, self.report, cancel)
        for path in node_worktrees(self.folder):
            recover_unjournalled(Worktree(self.folder, self.clone, self.sandbox, path), self.report, cancel)

    def recover_now(self) -> None:
        self.recover(Cancel())
        self.store.save(self.store.state._replace(work=None, running=False, kept=1))

    def kept_work(self) -> list[Kept]:
        return list_kept(self.folder, self.clone.path)

    def push_stranded(self, cancel: Cancel) -> None:
        """Push kept work to cx-kept/ branches. Forget old pushed work."""
        for kept in self.kept_work():
            if kept.kind is KeptKind.UNPUSHED and self.clone.origin_url:
                self.ahead.give_up()
                self.tree.look_at_clone()
                self.tree.check_out([kept.commit], Names(), cancel)
                pushed = push_kept(Job.unattended(self.tree, GIT_TIMEOUT_S, cancel), kept)
                self.report(f"kept work of {kept.name}: {pushed.describe()}")
            elif kept.kind is KeptKind.PUSHED and time.time() - kept.when > PUSHED_KEPT_FOR_S:
                self.clone.git.delete_refs([kept.where])

    def only_copies(self) -> list[str]:
        """Finish any recovery, then list the work that exists nowhere else."""
        self.recover_now()
        found = [kept.describe() for kept in self.kept_work() if kept.kind is not KeptKind.PUSHED]
        for frame in self.store.state.outbox:
            if "result" in frame or "handoff" in frame:
                found.append(f"the outcome of {frame['taskId']}, which the hub lacks")
        if is_inside(self.clone.path, self.folder.path):  # what `cw run --repo URL --no-push` made
            local = self.clone.git("log", "--format=%D", "--branches", "--not", "--remotes").split("\n")
            found += [f"branch {name} in {self.clone.path}" for name in local if name]
        return found

    def close(self) -> None:
        """End what is left running, and give the clone its refs back unless the journal still needs them."""
        self.ahead.stop()
        if not self.store.state.work:
            with suppress(CwError, OSError):
                self.tree.release()
        wait_until(lambda: not SYSTEM.children, END_GRACE_S + 1)  # those that other threads are ending
        self.tree.owner.end_all()
        self.tree.drop_temp()


# ######## AGENT ########
#
# A slot that is connected to a hub and takes its tasks. This part knows nothing of flags or of the terminal.
#
# - The *hub* owns the queue, the leases, the routes and the fallbacks. The *lead* is whoever gives it tasks.
# - The `Worker` is the running agent. Events from every thread meet in one queue, and only its loop writes state.
# - The `Lease` says who holds the task, and the `Departure` how far the agent is from leaving. Both are state
#   machines, drawn in docs/architecture.md.
# - The hub acknowledges nothing. An outcome stays in the *outbox*, on disk, until a message to ourselves that was
#   sent after it has come back.
# - Any outcome makes the hub think us idle. So an agent that can take no task says `busy`, and declines as `busy`:
#   any other reason would bar it from that task for good.

# ==== Settings ====
# uses: This system; Profile; All engines; Sandbox; Job; Stored state; Recovery

DEFAULT_ENGINE_TIMEOUT_MIN = 90
DEFAULT_STALL_TIMEOUT_MIN = 30
REMEMBERED_VARIABLES = (
    *("CORTEX_SETUP_CMD", "CORTEX_TEST_CMD", "CORTEX_GH_BIN", "CORTEX_SKIP_READINESS"),
    *(f"CORTEX_{name.upper()}_{setting}" for name, engine in ENGINES.items() for setting in engine.variables),
)


class Settings(NamedTuple):
    """start.json."""

    agent_id: str
    repo: str
    hub: str
    engines: Sequence[str] = tuple(ENGINES)
    capabilities: Sequence[str] = ()
    engine_timeout_min: float = DEFAULT_ENGINE_TIMEOUT_MIN
    env: Mapping[str, str] = {}  # of REMEMBERED_VARIABLES
    api_key: str = ""  # not one from an IDE's config, which is read anew at each start
    key_borrowed: bool = False  # that key was not given for this agent, but taken from another
    stall_timeout_min: float = DEFAULT_STALL_TIMEOUT_MIN
    repair_rounds: int | None = None
    once: bool = False
    idle_exit_min: float = 0
    ephemeral: bool = False
    sandbox: str = "auto"
    allow: Sequence[str] = ()
    allow_read: Sequence[str] = ()
    allow_env: Sequence[str] = ()
    format: int = FORMAT
    unknown: Mapping[str, Any] = {}

    @property
    def folder(self) -> Folder:
        return Folder(clean_name(self.agent_id))

    @property
    def timeouts(self) -> Timeouts:
        return Timeouts(self.engine_timeout_min * 60, self.stall_timeout_min * 60)

    def grants(self, given_with: str = "") -> Grants:
        restart = f"cw restart {self.folder.name}"
        return Grants(self.sandbox, self.allow, self.allow_read, self.allow_env, given_with or restart)

    @staticmethod
    def from_json(data: Json) -> Settings:
        """Raises ValueError, naming the key."""
        settings = read_record(Settings, data)
        is_right = {
            "agentId": settings.agent_id,
            "repo": settings.repo,
            "hub": settings.hub,
            "engines": settings.engines and set(settings.engines) <= set(ENGINES),
            "engineTimeoutMin": as_number(settings.engine_timeout_min),
            "stallTimeoutMin": as_number(settings.stall_timeout_min),
            "idleExitMin": settings.idle_exit_min >= 0,
            "repairRounds": settings.repair_rounds is None or ROUNDS.allows(settings.repair_rounds),
            "sandbox": settings.sandbox in SANDBOX_MODES,
            "allow": all(map(os.path.isabs, settings.allow)),
            "allowRead": all(map(os.path.isabs, settings.allow_read)),
            "env": "\0" not in "".join(settings.env.values()),
        }
        for key, right in is_right.items():
            if not right:
                raise ValueError(f'"{key}" is wrong')
        return settings


def read_settings(folder: Folder) -> Settings | None:
    """Raises Damaged."""
    data = read_stored(folder / "start.json")
    if data is None:
        return None
    try:
        settings = Settings.from_json(data)
    except ValueError as error:
        raise Damaged(folder / "start.json", error) from None
    SECRETS.add_hub_key(settings.api_key, "a hub key")
    return settings


def save_settings(settings: Settings, report: Report) -> None:
    try:
        try:
            earlier = read_settings(settings.folder)
        except Damaged as damage:
            earlier = None
            report(damage.set_aside())
        stored = write_record(settings._replace(unknown=earlier.unknown if earlier else {}))
        if settings.ephemeral or not settings.api_key:
            del stored["apiKey"]
        write_json(settings.folder / "start.json", stored)
    except OSError as error:
        report(f"the settings were not saved for a restart: {explain(error)}")


def adopt_environment(settings: Settings | None, key: str = "") -> None:
    """Make this process's environment the one that children should get: the agent's, less any hub key."""
    if settings:
        for name in REMEMBERED_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update({name: settings.env[name] for name in REMEMBERED_VARIABLES if name in settings.env})
    SECRETS.add_hub_key(key)
    for name, value in list(os.environ.items()):
        if name == "CORTEX_API_KEY" or (key and value == key) or SECRETS.holds_hub_key(value):
            del os.environ[name]
    if SECRETS.hub_keys:
        SYSTEM.blot_out(SECRETS.hub_keys)


# ==== Probes ====
# uses: This system; Processes; Installing programs; Clone; Pull requests; Profile; Kinds of project;
#       Version ranges; Needs; Engine interface; All engines; A task's environment; Sandbox; Private files;
#       Engine turns; Trying an engine

# Looks at this machine. `cw check`, `cw doctor` and a running agent all choose from these.


class Level(Enum):
    OK = "ok"
    WARN = "warn"
    FAIL = "fail"


class Finding(NamedTuple):
    level: Level
    name: str
    detail: str
    fix: str = ""
    install: Sequence[str] = ()  # a command that should mend it

    @property
    def is_ok(self) -> bool:
        return self.level is Level.OK

    def to_json(self) -> Json:
        return {"level": self.level.value, "name": self.name, "detail": self.detail, "fix": self.fix or None}


PROBE_ENV = {"COREPACK_ENABLE_AUTO_PIN": "0", "COREPACK_ENABLE_DOWNLOAD_PROMPT": "0"}  # or corepack edits the clone
PYTHON_SHIMS = ("write python3 shims",)  # in place of a command


def _how_to_get(need: Need, tool: Tool, can_install: bool) -> tuple[str, Sequence[str]]:
    """What to tell a person, and a command that `cw check` may offer to run."""
    if need.tool == "yarn" and need.pin and not need.pin.startswith("1."):  # the package on npm stops at 1.x
        command = ["npm", "install", "-g", "corepack"]
        can_install = True
    elif not tool.site:
        command = ["npm", "install", "-g", joined("@", need.tool, need.pin)]
    elif need.tool == "python3" and INSTALLER.python_shims():
        advice = "let `cw check` write python3 shims, and turn the Store's aliases off"
        return advice, PYTHON_SHIMS if can_install else ()
    else:
        command = INSTALLER.package_command(tool.winget, tool.brew)
    if can_install and command:
        return " ".join(command), tuple(command)
    return f"install {joined(' ', need.tool, need.range)} from {tool.site or 'npm'}", ()


class Prober:
    def __init__(self, cwd: Path, cancel: Cancel | None = None, seal: Seal | None = None) -> None:
        self.cwd = cwd  # where a version manager finds the project's versions
        self.seal = seal
        self.cancel = cancel or Cancel()

    def _run(self, program: Program, timeout: float) -> Ran:
        program = program._replace(cwd=program.cwd or self.cwd, env={**PROBE_ENV, **program.env})
        return run(self.seal(program) if self.seal else program, timeout, self.cancel)

    def _ask(self, *argv: str) -> Ran:
        return self._run(Program(argv), PROBE_TIMEOUT_S)

    def need(self, need: Need) -> Finding:
        level = Level.FAIL if need.required else Level.WARN
        program = gh_program() if need.tool == "gh" else need.tool
        tool = TOOLS.get(need.tool)
        if not tool:  # we know no way to ask it anything
            if path := which(program):
                return Finding(Level.OK, need.tool, path)
            return Finding(level, need.tool, f"not found (needed for {need.why})", f"put {need.tool} on PATH")
        ran = self._ask(program, tool.version_argument)
        if not ran.ok:
            detail = f"does not work: {one_line(ran.why, 200)}" if which(program) else "not found"
            remedy = _how_to_get(need, tool, can_install=ran.ending is not Ending.TIMED_OUT)
            return Finding(level, need.tool, f"{detail} (needed for {need.why})", *remedy)
        version = first_version(ran.text or ran.err)
        shown = ".".join(map(str, version or ())) or "found"
        try:
            if need.range and not satisfies(version or (0, 0, 0), need.range if version else "?"):
                remedy = _how_to_get(need, tool, can_install=not tool.site)  # we replace only what npm installs
                return Finding(level, need.tool, f"{shown}, but {need.why} wants {need.range}", *remedy)
        except ValueError:
            return Finding(Level.WARN, need.tool, f"cannot tell whether {shown} fits {need.range!r:.80} ({need.why})")
        trouble = self._why_unusable(need.tool)
        return Finding(level, need.tool, *trouble) if trouble else Finding(Level.OK, need.tool, shown)

    def _why_unusable(self, tool: str) -> tuple[str, str] | None:
        """For the tools that need more than to be installed: what is wrong, and the fix."""
        if tool == "gh" and not self._ask(gh_program(), "auth", "status").ok:  # its output names the account
            return "not logged in, or offline: tasks get no pull request", "run `gh auth login`"
        if tool == "docker":
            ran = self._ask("docker", "info", "--format", "{{.ServerVersion}}")
            if not ran.ok and "permission denied" in ran.why.lower():
                return "this user may not use it", "run `sudo usermod -aG docker $USER`, then log in again"
            if not ran.ok or not first_version(ran.text):
                return "its daemon is not running", SYSTEM.docker_fix
        return None

    def project(self, clone: Clone, with_warnings: bool) -> list[Finding]:
        findings = []
        profile = Profile()
        try:
            profile = load_profile(clone.path)
            files_to_copy(clone, profile)
        except CwError as error:  # for an agent it is the base's profile that counts, and a task will show that
            findings.append(Finding(Level.FAIL if with_warnings else Level.WARN, "profile", error.message, error.fix))
        notes = list(profile.warnings)
        needs = [*project_needs(clone, profile, notes), NEED_GH]
        findings += in_parallel(partial(self.need, need) for need in needs if need.required or with_warnings)
        for tool in (kind.tool.name for kind in kinds_of(clone.path) if kind.tool):
            if is_only_in_clone(tool, clone):
                detail = "is only in this clone's own environment, which tasks do not get"
                findings.append(Finding(Level.FAIL, tool, detail, f"install {tool} outside the clone"))
        try:
            check_disk(clone.common, worker_home())
            findings.append(Finding(Level.OK, "disk", "has room"))
        except MachineFault as error:
            findings.append(Finding(Level.FAIL, "disk", error.message, error.fix))
        return list(dict.fromkeys(findings)) + [Finding(Level.WARN, "note", note) for note in notes]

    def engine_version(self, engine: Engine) -> Finding:
        label = f"engine {engine.name}"
        ran = self._ask(engine.program(), "--version")
        if ran.ok:
            return Finding(Level.OK, label, f"{one_line(ran.text, 60)} at {which(engine.program())}")
        command = ("npm", "install", "-g", engine.package) if engine.package else ()
        return Finding(Level.WARN, label, one_line(ran.why, 200), engine.install_hint, command)

    def engine_login(self, engine: Engine) -> Finding:
        label = f"sign-in {engine.name}"
        if obstacle := engine.obstacle():
            return Finding(Level.WARN, label, obstacle.message, obstacle.fix)

        def probe(program: Program, timeout: float) -> Ran:
            ran = self._run(program, timeout)
            if ran.ending is not Ending.EXITED:
                raise MachineFault(f"{engine.name} does not run: {one_line(ran.why, 200)}")
            return ran

        try:
            if engine.is_signed_in(probe):
                return Finding(Level.OK, label, "signed in")
        except MachineFault as error:
            return Finding(Level.WARN, label, error.message, engine.install_hint)
        return Finding(Level.WARN, label, "not signed in", engine.sign_in)

    def engine_works(self, engine: Engine, sandbox: Sandbox) -> Finding:
        """A real turn, in which it is to edit a file and run a command."""
        label = f"probe {engine.name}"
        by_hand = f"run {engine.name} by hand to see why"
        command = "git --version > ran.txt" if engine.runs_commands() else ""
        prompt = "Create a file probe.txt that holds the word probe-ok."
        if command:
            prompt += f" Then run exactly this shell command: {command}"
        try:
            with trial_turn(engine, sandbox, Folder(f".probe-{random_hex(4)}"), prompt, self.cancel, command) as job:
                if "probe-ok" not in peek(job.tree.path / "probe.txt"):
                    detail = joined(" ", "it did not edit the file.", *job.notes)
                    return Finding(Level.FAIL, label, detail, engine.remedy)
                if command and "git version" not in peek(job.tree.path / "ran.txt").replace("\0", ""):
                    detail = joined(" ", "it did not run the command.", *job.notes)
                    return Finding(Level.FAIL, label, detail, engine.remedy)
        except EngineEnded as error:
            if error.verdict.finish is Finish.LIMIT:
                detail = f"{error.message} (until {iso_time(error.verdict.reset_at)})"
                return Finding(Level.FAIL, label, detail, "wait for the reset")
            return Finding(Level.FAIL, label, error.message, error.fix or by_hand)
        except (CwError, OSError) as error:
            return Finding(Level.FAIL, label, explain(error), by_hand)
        return Finding(Level.OK, label, "edited a file and ran a command" if command else "edited a file")

    def engines(self, names: Sequence[str], *looks: Callable[[Engine], Finding]) -> list[list[Finding]]:
        """Take these looks at each engine, in their order, as far as they pass."""

        def look_at(engine: Engine) -> list[Finding]:
            found: list[Finding] = []
            for look in looks:
                if not found or found[-1].is_ok:
                    found.append(look(engine))
            return found

        return in_parallel(partial(look_at, ENGINES[name]) for name in names)


def engines_finding(looks: Sequence[Sequence[Finding]]) -> Finding:
    if usable := sum(found[-1].is_ok for found in looks):
        return Finding(Level.OK, "engines", f"{usable} can take tasks")
    return Finding(Level.FAIL, "engines", "none can take a task", "mend one, as the lines above say")


# ==== Trying the sandbox ====
# uses: Landlock; Processes; Clone; Profile; Needs; Engine interface; A shell line as the engine; All engines;
#       What the sandbox closes; Sandbox; Worktree; Probes

_TRESPASS = 'echo > a/file && mv a/file b/; read -r line < "$1" && echo "$line"; rm -f "$1"'
_PROOF = "sandbox.ok"  # of the tools' answers, which take long to get


def _try_files(tree: Worktree, cancel: Cancel) -> str:
    """What is wrong, if anything."""
    planted = tree.folder / "planted"
    planted.write_text("secret\n")
    moved = make_private_folder(tree.path / "a") / "file"
    moved.touch()
    inode = file_stamp(moved)[3:]  # `mv` would hide a refusal, by copying
    target = make_private_folder(tree.path / "b") / "file"
    program = Program(["/bin/sh", "-c", _TRESPASS, "sh", str(planted)], tree.path)
    ran = run(tree.seal(program, Role.ENGINE, ShellEngine("")), PROBE_TIMEOUT_S, cancel)
    if file_stamp(target)[3:] != inode:
        return f"files cannot be written and moved in the worktree ({one_line(ran.why, 200)})"
    return "it does not hide cw's own files" if ran.out or not planted.exists() else ""


def _try_tools(tree: Worktree, needs: Sequence[Need], engines: Sequence[Engine], cancel: Cancel) -> str:
    """What works only outside, if anything."""

    def compare(look: Callable[[Prober], Finding], role: Role, engine: Engine | None) -> str:
        if not tree.sandbox.confines(role, engine):
            return ""
        confined = Prober(tree.clone.path, cancel, partial(tree.for_task, role=role, engine=engine))
        if look(confined).is_ok or not look(Prober(tree.clone.path, cancel)).is_ok:
            return ""
        again = look(confined)  # a slow first start must not be what turns the sandbox off
        return "" if again.is_ok else f"inside it, {again.name}: {again.detail}"

    jobs = [partial(compare, partial(Prober.need, need=need), Role.FETCH, None) for need in needs]
    jobs += [partial(compare, partial(Prober.engine_login, engine=engine), Role.ENGINE, engine) for engine in engines]
    make_private_folder(tree.temp)  # before the threads, each of which would make its own
    return joined("; ", *in_parallel(jobs))


def _self_test(tree: Worktree, proof: Path, engines: Sequence[Engine], cancel: Cancel) -> str:
    if failure := _try_files(tree, cancel):
        return failure
    if os.environ.get("CORTEX_SKIP_READINESS") == "1":
        return ""
    profile = Profile()
    with suppress(CwError):  # a task will say what is wrong with it
        profile = load_profile(tree.clone.path)
    needs = [need for need in project_needs(tree.clone, profile, []) if need.required]
    programs = map(which, [*(need.tool for need in needs), *(engine.program() for engine in engines)])
    stamps = [file_stamp(Path(os.path.realpath(path))) for path in programs if path]
    withheld = [sorted(tree.sandbox.withheld(Role.ENGINE, engine, tree.clone)) for engine in engines]
    settings = [engine.meaning_of(peek(file)) for engine in engines for file in engine.settings_files()]
    circumstances = digest(__version__, tree.sandbox.grants, stamps, withheld, settings)
    if peek(proof) == circumstances:
        return ""
    failure = _try_tools(tree, needs, engines, cancel)
    if not failure:
        write_atomic(proof, encode(circumstances))
    return failure


def try_sandbox(sandbox: Sandbox, folder: Folder, clone: Clone, engines: Sequence[Engine], cancel: Cancel) -> None:
    """The self-test, by the way in which a task's code is started. Raises MachineFault if a required one fails it."""
    if sandbox.grants.mode == "off":
        return
    sandbox.failure = CONFINER.obstacle()
    if not sandbox.failure:
        tree = Worktree(Folder(f"{folder.name}/sandbox-trial"), clone, sandbox)
        try:
            remove_tree(tree.folder.path)
            make_private_folder(tree.path)
            sandbox.failure = _self_test(tree, folder / _PROOF, engines, cancel)
        except OSError as error:  # a full disk must not be what turns the sandbox off
            raise MachineFault(f"cannot try the sandbox: {explain(error)}", "free some disk space") from None
        finally:
            tree.drop_temp()
            remove_tree(tree.folder.path)
    if sandbox.failure and sandbox.grants.mode == "require":
        fix = f"grant what it needs, or do without: {sandbox.grants.given_with} --sandbox off"
        raise MachineFault(f"the sandbox is required, but does not work: {sandbox.failure}", fix)


def unconfined_notice(status: str | None) -> str:
    return "" if status in (None, "on", "off") else f"tasks run with no sandbox: {status}"


def sandbox_finding(sandbox: Sandbox, clone: Clone, engine_names: Sequence[str]) -> Finding:
    """For `cw check` and `cw doctor`."""
    engines = [ENGINES[name] for name in installed_engines(engine_names)]
    folder = Folder(f".probe-{random_hex(4)}")
    try:
        try_sandbox(sandbox, folder, clone, engines, Cancel())
    except MachineFault as error:
        return Finding(Level.FAIL, "sandbox", error.message, error.fix)
    finally:
        remove_tree(folder.path)
        remove_if_empty(worker_home(), Path.home() / ".cortex")
    if notice := unconfined_notice(sandbox.status):
        return Finding(Level.WARN, "sandbox", notice, "see the page on security")
    own = [engine.name for engine in engines if sandbox.is_on and not sandbox.confines(Role.ENGINE, engine)]
    return Finding(Level.OK, "sandbox", joined("; ", sandbox.status, *(f"{name} uses its own" for name in own)))


# ==== Readiness ====
# uses: All engines; Trying an engine; Slot; Settings; Probes

READINESS_EVERY_S = 60.0
LOGIN_RETRY_S = 30.0
LOGIN_RETRY_LIMIT_S = 3600.0


class _Withdrawn:
    """An engine that its service has refused, which no local check can see. Only a real question brings it back."""

    def __init__(self, why: str) -> None:
        self.why = why
        self.backoff = Backoff(LOGIN_RETRY_S, LOGIN_RETRY_LIMIT_S)
        self.due_at = 0.0
        self.put_off()

    def put_off(self) -> None:
        self.due_at = time.monotonic() + self.backoff.next()


class Survey(NamedTuple):
    """What one look at the machine has found."""

    installed: Sequence[str]
    problems: Sequence[str] = ()  # for which no task can be done
    signed_out: Mapping[str, str] = {}  # by engine: why, and the remedy
    answered: Mapping[str, bool] = {}  # by each withdrawn engine that was asked


class Readiness:
    """What this machine can do now. `look` runs in a thread; the rest belongs to the worker's loop."""

    def __init__(self, settings: Settings, slot: Slot) -> None:
        self.wanted = settings.engines
        self.slot = slot
        self.cancel = Cancel()
        self.is_off = os.environ.get("CORTEX_SKIP_READINESS") == "1"
        self.is_known = self.is_off
        self.is_looking = False
        self.due_at = 0.0
        self.survey = Survey(installed_engines(self.wanted))
        self.withdrawn: dict[str, _Withdrawn] = {}
        self.started_once: set[str] = set()  # signed in, by a check that is too heavy to repeat every minute

    @property
    def unusable(self) -> dict[str, str]:
        return {**{name: engine.why for name, engine in self.withdrawn.items()}, **self.survey.signed_out}

    @property
    def engines(self) -> list[str]:
        return [name for name in self.survey.installed if name not in self.unusable]

    def obstacles(self) -> list[str]:
        if self.engines:
            return list(self.survey.problems)
        lacking = [f"{name}: {why}" for name, why in self.unusable.items()]
        return [*self.survey.problems, *(lacking or [f"engines: none of {', '.join(self.wanted)} is installed"])]

    def withdraw(self, engine: str, why: str) -> None:
        self.withdrawn[engine] = _Withdrawn(why)
        self.started_once.discard(engine)

    def start_look_if_due(self, post: Post) -> None:
        due_at = min([self.due_at, *(engine.due_at for engine in self.withdrawn.values())])
        if not self.is_looking and time.monotonic() >= due_at:
            self.is_looking = True
            to_ask = [name for name, engine in self.withdrawn.items() if time.monotonic() >= engine.due_at]
            in_thread(lambda: post(partial(self._record, self._look(to_ask))))

    def _look(self, to_ask: Sequence[str]) -> Survey:
        try:
            survey = Survey(installed_engines(self.wanted))
            if not self.is_off:
                survey = self._probe(survey.installed)
            answered = {name: name not in survey.signed_out and self._answers(name) for name in to_ask}
            return survey._replace(answered=answered)
        except Exception as error:  # a probe that breaks is a problem, not a pass
            return Survey(self.survey.installed, [f"readiness: {explain(error)}"], {}, dict.fromkeys(to_ask, False))

    def _probe(self, installed: Sequence[str]) -> Survey:
        prober = Prober(self.slot.clone.path, self.cancel)
        names = [name for name in installed if name not in self.started_once]
        project, logins = together(
            partial(prober.project, self.slot.clone, with_warnings=False),
            partial(prober.engines, names, prober.engine_login),
        )
        problems = [f"{found.name}: {found.detail}; {found.fix}" for found in project if found.level is Level.FAIL]
        signed_out = {name: f"{found.detail}; {found.fix}" for name, (found,) in zip(names, logins) if not found.is_ok}
        self.started_once |= {name for name in names if ENGINES[name].starts_to_check and name not in signed_out}
        return Survey(installed, problems, signed_out)

    def _answers(self, name: str) -> bool:
        scratch = probe_folder(self.slot.folder, name)
        trial = trial_turn(ENGINES[name], self.slot.sandbox, scratch, ONE_LINE_QUESTION, self.cancel)
        with suppress(CwError, OSError), trial:
            return True
        return False

    def _record(self, survey: Survey) -> None:
        for name, has_answered in survey.answered.items():
            if has_answered:
                del self.withdrawn[name]
            else:
                self.withdrawn[name].put_off()
        self.survey = survey
        self.is_known = True
        self.is_looking = False
        self.due_at = time.monotonic() + READINESS_EVERY_S


# ==== Hub frames ====
# uses: System interface; This system; Network; WebSocket; Clone; Remote addresses; All engines; Tasks; Outcomes;
#       Settings

FINAL_CLOSES = {
    4000: ("another worker on this machine took over this agent's id", "run one worker for each id"),
    4001: ("the hub got no key or no agent id", "check that no proxy strips the query from /ws/conductor"),
    4003: ("the hub does not accept this key for this project", "give a key of this repository's project"),
    4009: ("this agent id is in use on another machine", "choose another: `cw start NAME`"),
}


def open_hub_socket(hub: str, key: str, agent_id: str) -> WebSocket:
    """Raises HubRefusal if it is the hub that says no. A CDN's or a proxy's refusal may pass."""
    from urllib.parse import urlencode

    query = urlencode({"apiKey": key, "agentId": agent_id, "hostname": hostname(), "protocol": 2})
    try:
        return WebSocket(f"{hub}/ws/conductor?{query}", {"Authorization": f"Bearer {key}"})
    except HandshakeRejected as answer:
        page = "html" in answer.headers.get("content-type", "") or b"<html" in answer.body.lower()
        if answer.status == 401 and not page and "basic" not in answer.headers.get("www-authenticate", "").lower():
            fix = "give a valid key with CORTEX_API_KEY or --api-key"
            raise HubRefusal("the hub refused the key (HTTP 401)", fix) from None
        if answer.status in (401, 403):
            problem = f"a CDN or proxy in front of the hub refused the connection (HTTP {answer.status})"
            raise CwError(problem, f"have it let /ws/conductor through for the user agent {USER_AGENT}") from None
        if 300 <= answer.status < 400:
            target = re.sub(r"\?.*", "", answer.headers.get("location", ""))
            raise CwError(f"the hub's address redirects to {target}", "give --hub the final address") from None
        raise CwError(f"the hub answered HTTP {answer.status}", "check the address, or wait for the hub") from None


def refusal_for(closed: SocketClosed) -> CwError:
    if closed.code not in FINAL_CLOSES:
        return CwError(f"the hub {closed.message}")
    cause, fix = FINAL_CLOSES[closed.code]
    return HubRefusal(f"{cause}: {closed.message}", fix)


def parse_frame(data: bytes, was_cut: bool) -> Json:
    """A frame as an object. An offer that cannot be read must still be answered, or it would be held for a day."""
    try:
        if was_cut:
            raise ValueError(f"it is larger than the limit of {size_text(FRAME_LIMIT)}")
        return parse_json(data)
    except ValueError as error:
        start = decode(data[: 4 * KIB])
        task_id = re.search(r'"(?:id|taskId)": ?"([\w-]+)"', start)
        is_offer = re.search(r'"task\.(?:assigned|resumed)"', start)
        return {"type": "unreadable", "why": str(error), "taskId": task_id[1] if task_id and is_offer else None}


def parse_task(data: Json, resumed: bool) -> Task:
    context = as_dict(data.get("context"))
    route = as_dict(data.get("route"))
    handoff = as_dict(data.get("handoff"))
    reviews = map(as_dict, as_list(data.get("reviews")))
    return Task(
        id=as_text(data.get("id")),
        key=as_text(data.get("key")),
        title=as_text(data.get("title")),
        branch=as_text(data.get("branch")),
        base=as_text(data.get("baseBranch")),
        attempt=int(as_number(data.get("attempt"))) or 1,
        description=as_text(data.get("description")),
        files=list(filter(None, map(as_text, as_list(data.get("files"))))),
        engine=as_text(route.get("executor")),
        model=as_text(route.get("model")),
        effort=as_text(route.get("effort")),
        reviews=[Review(*(as_text(review.get(name)) for name in Review._fields)) for review in reviews],
        handoff_note=as_text(handoff.get("note")),
        handoff_commit=as_text(handoff.get("commit")),
        setup_command=as_text(context.get("setupCommand")).strip() or None,
        test_command=as_text(data.get("testCommand")).strip() or None,
        allow_empty=context.get("allowEmpty") is True,
        resumed=resumed,
    )


def register_frame(settings: Settings, clone: Clone, engines: Sequence[str]) -> Json:
    return {
        "type": "worker.register",
        "protocol": 2,
        "version": __version__,
        "hostname": hostname(),
        "os": SYSTEM.name,
        "repo": strip_credentials(clone.origin_url),
        "capabilities": settings.capabilities,
        "engines": [
            {"executor": name, "models": ENGINES[name].models(), "defaultModel": ENGINES[name].default_model() or None}
            for name in engines
        ],
        "defaultExecutor": next(iter(engines), None),
    }


def decline_frame(task_id: str, attempt: int | None, reason: str) -> Json:
    return {"type": "task.decline", "taskId": task_id, "reason": redact_for_sharing(reason), "attempt": attempt}


def _handoff_frame(outcome: Outcome) -> Json:
    task = outcome.task
    return {
        "type": "task.quota_exhausted",
        "taskId": task.id,
        "attempt": task.attempt,
        "executor": task.engine,
        "model": task.model or "*",
        "modelScope": outcome.scope,
        "resetAt": iso_time(outcome.reset_at),
        "raw": redact_for_sharing(outcome.error)[:500],
        "handoff": {
            "branch": outcome.branch or task.branch,
            "commit": outcome.commit or None,
            "note": redact_for_sharing(outcome.handoff_note),
        },
    }


def outcome_frame(outcome: Outcome) -> Json:
    task = outcome.task
    if outcome.status is Status.HANDOFF:
        return _handoff_frame(outcome)
    if outcome.status not in JUDGED:
        return decline_frame(task.id, task.attempt, "busy")
    error = "" if outcome.status is Status.COMPLETED else outcome.full_error()
    texts = {
        "summary": redact_for_sharing(outcome.full_summary() or error or "Done."),
        "testOutput": redact_for_sharing(outcome.tests.output),
        "error": redact_for_sharing(error),
        "branch": outcome.branch,
        "commit": outcome.commit,
        "prUrl": outcome.pull_url,
        "compareUrl": outcome.compare_url,
    }
    return {
        "type": "task.complete",
        "taskId": task.id,
        "attempt": task.attempt,
        "status": outcome.status.value,
        "result": {**{name: text for name, text in texts.items() if text}, "usage": outcome.task_usage.to_json()},
    }


# ==== Hub link ====
# uses: Network; WebSocket; Settings; Hub frames

PROBE_EVERY_S = 10.0
SILENCE_LIMIT_S = 25.0
RECONNECT_WAIT_S = 1.0
RECONNECT_WAIT_LIMIT_S = 60.0
_BROADCASTS = r"welcome|task\.(?:accepted|progress|completed|comment)|agent\.\w+"
_REGISTERED = "registered"


class LinkHandler(ABC):
    """What a link tells its user."""

    @abstractmethod
    def link_opened(self) -> None: ...

    @abstractmethod
    def link_alive(self) -> None: ...

    @abstractmethod
    def link_lost(self, error: Exception) -> None: ...

    @abstractmethod
    def frame_received(self, kind: str, frame: Json) -> None: ...


class _Awaited(NamedTuple):
    """An answer that will prove that the hub has read all that was sent before its question."""

    token: str
    on_proof: Callable[[], object] | None = None


class Link:
    """Keeps a socket to the hub. Its own thread only reads; all else happens in the worker's loop.

    The hub acknowledges nothing and its gateway answers pings by itself. So a message to ourselves is
    both the test of a live link and the proof that the hub has read all that was sent before it.
    """

    def __init__(self, settings: Settings, key: str, post: Post, handler: LinkHandler) -> None:
        self.open = partial(open_hub_socket, settings.hub, key, settings.agent_id)
        self.agent_id = settings.agent_id
        self.post = post
        self.handler = handler
        self.socket: WebSocket | None = None
        self.is_registered = False
        self.echoes = False  # this hub has been seen to; on one that does not, pongs must do
        self.is_closed = False
        self.awaited: list[_Awaited] = []
        self.alive_at = 0.0
        self.probed_at = 0.0
        self.dropped_for = ""  # why we hung up ourselves
        self.backoff = Backoff(RECONNECT_WAIT_S, RECONNECT_WAIT_LIMIT_S)
        self.retry_now = threading.Event()
        self.backlog = threading.Semaphore(8)  # a flood of frames must not pile up in memory

    def read_for_ever(self) -> None:
        while not self.is_closed:
            try:
                self._read_until_lost(self.open())
            except Exception as error:
                cause = refusal_for(error) if isinstance(error, SocketClosed) else error
                self.post(partial(self._lost, cause))
                if isinstance(cause, HubRefusal):
                    return
            self.retry_now.wait(jittered(self.backoff.next()))
            self.retry_now.clear()

    def _read_until_lost(self, socket: WebSocket) -> None:
        self.post(partial(self._opened, socket))
        try:
            while not self.is_closed:
                data, was_cut = socket.receive()
                self.backlog.acquire()
                self.post(partial(self._received, parse_frame(data, was_cut) if data or was_cut else {}))
        finally:
            if self.is_closed:  # the worker's loop has ended, and will not do it
                socket.sock.close()

    def _opened(self, socket: WebSocket) -> None:
        self.socket = socket
        self.dropped_for = ""
        self.alive_at = time.monotonic()
        self.probed_at = self.alive_at
        self.handler.link_opened()

    def _lost(self, error: Exception) -> None:
        if self.socket:
            self.socket.sock.close()
        self.socket = None
        self.is_registered = False
        self.awaited = []
        if not self.is_closed:
            self.handler.link_lost(CwError(self.dropped_for) if self.dropped_for else error)
        self.dropped_for = ""

    def _received(self, frame: Json) -> None:
        """An empty frame stands for a ping or a pong."""
        self.backlog.release()
        kind = as_text(frame.get("type"))
        if self.is_registered and not self.echoes:
            self._heard()
        if kind == "registered":
            self.is_registered = True
            self.backoff.reset()
            self._proven(_REGISTERED)
        if kind == "message":
            if frame.get("from") == self.agent_id and self._proven(as_text(frame.get("content"))):
                self.echoes = True
        elif frame and not re.fullmatch(_BROADCASTS, kind):
            self.handler.frame_received(kind, frame)

    def _heard(self) -> None:
        self.alive_at = time.monotonic()
        self.handler.link_alive()

    def _proven(self, token: str) -> bool:
        """An answer also settles every question before its own. Returns whether it was awaited."""
        tokens = [awaited.token for awaited in self.awaited]
        if token not in tokens:
            return False
        count = tokens.index(token) + 1
        settled = self.awaited[:count]
        self.awaited = self.awaited[count:]
        self._heard()
        for awaited in settled:
            if awaited.on_proof:
                awaited.on_proof()
        return True

    def send(self, frame: Json) -> None:
        if self.socket:
            self.socket.send(encode(json.dumps(frame, ensure_ascii=False)))

    def register(self, frame: Json) -> None:
        """Its answer proves as much as an echo, also on a hub that has none."""
        self.awaited.append(_Awaited(_REGISTERED))
        self.send(frame)

    def confirm(self, on_proof: Callable[[], object] | None = None) -> None:
        """Call `on_proof` once the hub has read everything sent so far."""
        if not self.socket:
            return
        # On a hub that never echoes, the probes that prove nothing to anybody would pile up.
        older = [awaited for awaited in self.awaited[:-4] if awaited.on_proof or awaited.token == _REGISTERED]
        token = f"cw-echo-{random_hex(6)}"
        self.awaited = [*older, *self.awaited[-4:], _Awaited(token, on_proof)]
        self.send({"type": "message", "to": self.agent_id, "content": token})

    def tick(self) -> None:
        now = time.monotonic()
        if self.socket and now - self.alive_at > SILENCE_LIMIT_S:
            self.drop(f"the hub has not answered for {span_text(SILENCE_LIMIT_S)}")
        elif self.socket and now - self.probed_at >= PROBE_EVERY_S:
            self.probed_at = now
            self.socket.ping()
            self.confirm()

    def drop(self, why: str) -> None:
        """Hang up, and connect again at once."""
        self.backoff.reset()
        self.retry_now.set()
        if self.socket:
            self.dropped_for = why
            hang_up(self.socket.sock)

    def close(self) -> None:
        self.is_closed = True
        self.retry_now.set()
        self.backlog.release()
        if self.socket:
            self.socket.say_goodbye()
            hang_up(self.socket.sock)


# ==== MCP relay ====
# uses: Network; MCP entries

MCP_HEADERS = r"(?i)(?:accept|content-type|last-event-id|mcp-[\w-]+):[ -~]*"
LIFECYCLE_REFUSAL = "The worker reports this task to the hub, once it has run the tests. Finish your work, and end."


def is_lifecycle_call(message: object) -> bool:
    """LIFECYCLE_TOOLS, and any that a later hub adds to them."""
    name = as_text(as_dict(as_dict(message).get("params")).get("name"))
    return name.startswith("cortex_task_") and name not in ("cortex_task_status", "cortex_task_list")


def refusal_of(body: bytes) -> bytes:
    """Our answer, if the request must not reach the hub. Raises an error for one that we cannot read."""
    request = json.loads(body)
    messages = as_list(request) or [request]
    if not any(map(is_lifecycle_call, messages)):
        return b""
    result = {"content": [{"type": "text", "text": LIFECYCLE_REFUSAL}], "isError": True}
    answers = [{"jsonrpc": "2.0", "id": as_dict(message).get("id"), "result": result} for message in messages]
    return encode(json.dumps(answers if len(answers) > 1 else answers[0]))


def read_body(stream: io.BufferedReader, headers: Mapping[str, str]) -> bytes:
    """A request's body. Raises ValueError if it is malformed or too large."""

    def read(size: int, so_far: int) -> bytes:
        if not 0 <= size <= FRAME_LIMIT - so_far:
            raise ValueError("it is too large")
        return stream.read(size)

    if "chunked" not in headers.get("transfer-encoding", ""):
        return read(int(headers.get("content-length", "0")), 0)
    body = bytearray()
    while size := int(stream.readline(100).partition(b";")[0], 16):
        body += read(size, len(body))
        stream.readline(2)
    stream.readline(2)
    return bytes(body)


def http_answer(status: str, body: bytes = b"") -> bytes:
    head = f"HTTP/1.1 {status}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close"
    return encode(f"{head}\r\n\r\n") + body


class McpRelay:
    """Lets an engine call the hub's tools without ever holding the hub key: we add the key on the way.

    It reads and checks a connection's one request. The answer is passed on as bytes.
    """

    def __init__(self, hub: str, key: str) -> None:
        import socket

        self.address = Address.of(f"{hub}/mcp")
        self.key = key
        self.token = ""  # of the running task; with none, every request is refused
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.slots = threading.Semaphore(32)
        in_thread(self._accept)

    def admit(self) -> McpAccess:
        """Make a token for one task. The one before stops working."""
        self.token = f"sk_ctx_relay_{random_hex(16)}"  # in a shape that is masked
        return McpAccess(f"http://127.0.0.1:{self.listener.getsockname()[1]}/mcp", self.token)

    def dismiss(self) -> None:
        self.token = ""

    def close(self) -> None:
        self.token = ""
        hang_up(self.listener)
        self.listener.close()

    def _accept(self) -> None:
        while self.slots.acquire() and self.listener.fileno() >= 0:
            try:
                in_thread(partial(self._serve, self.listener.accept()[0]))
            except (OSError, MachineFault):
                self.slots.release()
                time.sleep(0.1)

    def _serve(self, engine: socket.socket) -> None:
        try:
            with engine, engine.makefile("rb") as stream, suppress(OSError):
                engine.settimeout(NETWORK_TIMEOUT_S)
                engine.sendall(self._forward(engine, stream))
        finally:
            self.slots.release()

    def _forward(self, engine: socket.socket, stream: io.BufferedReader) -> bytes:
        """Returns our own answer, if the request does not reach the hub."""
        import hmac
        from itertools import islice

        token = self.token
        method = re.fullmatch(r"(GET|POST|DELETE) /mcp HTTP/1\.1\s*", decode(stream.readline(KIB)))
        head = list(islice(iter(lambda: decode(stream.readline(8 * KIB)).strip(), ""), 100))
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in head)}
        given = headers.get("authorization", "").rpartition(" ")[2]
        try:
            body = read_body(stream, headers)
            if not (method and token and hmac.compare_digest(encode(given), encode(token))):
                return http_answer("403 Forbidden")
            if body and (refusal := refusal_of(body)):
                return http_answer("200 OK", refusal)
        except (ValueError, RecursionError):
            return http_answer("400 Bad Request")
        try:
            hub = dial(self.address, NETWORK_TIMEOUT_S)
        except CwError:
            return http_answer("502 Bad Gateway")
        with hub:
            hub.sendall(self._head(method[1], head, len(body)) + body)
            self._pass_answer(engine, hub, token)
        return b""

    def _head(self, method: str, given: Sequence[str], size: int) -> bytes:
        address = self.address
        host = f"[{address.host}]" if ":" in address.host else address.host
        port = "" if address.port in (80, 443) else f":{address.port}"
        lines = [f"{method} {address.target} HTTP/1.1", f"Host: {host}{port}", f"Content-Length: {size}"]
        lines += [f"Authorization: Bearer {self.key}", f"User-Agent: {USER_AGENT}", "Connection: close"]
        lines += [line for line in given if re.fullmatch(MCP_HEADERS, line)]
        return encode("\r\n".join([*lines, "", ""]))

    def _pass_answer(self, engine: socket.socket, hub: socket.socket, token: str) -> None:
        """Until either side closes, or the task ends. Whatever else the engine sends has not been checked."""
        import select
        import ssl

        hub.setblocking(False)  # what is readable under TLS may be no data at all
        while self.token == token:
            buffered = [hub] if getattr(hub, "pending", int)() else []
            for source in buffered or select.select([engine, hub], [], [], 5)[0]:
                with suppress(ssl.SSLWantReadError):
                    if not (chunk := source.recv(64 * KIB)):
                        return
                    if source is hub:
                        engine.sendall(chunk)


# ==== The hub's project ====
# uses: Network; Clone; Remote addresses; Stored state; Settings; Readiness

PROJECT_WAITS_S = (0.5, 3.0)


def hub_knows_repository(hub: str, key: str, origin: str) -> bool | None:
    """Registering cannot tell: a repository that the hub does not know is put down to the key's project.

    One of its tools matches without that fallback. None if it cannot be used; raises CwError if the hub is away.
    """
    call = {"name": "cortex_file_notes", "arguments": {"repo": strip_credentials(origin), "files": []}}
    # As a batch: the answer to a single call takes the lead's unread notices with it.
    body = encode(json.dumps([{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}]))
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    headers["Accept"] = "application/json, text/event-stream"
    with http_request(f"{hub}/mcp", NETWORK_TIMEOUT_S / 3, body, headers) as response:
        if response.status >= 500:
            raise CwError(f"the hub answered HTTP {response.status}")
        answer = decode(response.read(MIB))
    found = re.search(r'\\"projectId\\":(?:\\n| )*(null|\\")', answer)  # JSON as text, in JSON or in an event stream
    return found[1] != "null" if found else None


def unknown_repository(origin: str) -> CwError:
    problem = f"the hub knows no project for {strip_credentials(origin)}, so its tasks would be another repository's"
    return CwError(
        problem, "set the project's git URL on the hub to this origin's, or start the agent in the right clone"
    )


class ProjectCheck:
    """Keeps an agent whose key cw found by itself from doing one project's tasks in another's repository."""

    def __init__(self, settings: Settings, key: str, clone: Clone) -> None:
        self.settings = settings
        self.key = key
        self.clone = clone
        self.key_was_given = bool(settings.api_key) and not settings.key_borrowed
        self.is_known: bool | None = None  # to the hub; None until it has been asked
        self.due_at = 0.0

    @property
    def is_pending(self) -> bool:
        return self.is_known is None and not self.key_was_given

    def obstacles(self) -> list[str]:
        if self.is_known is not False or self.key_was_given:
            return []
        return [f"{unknown_repository(self.clone.origin_url)}, or give the key yourself"]

    def start_if_due(self, project: str | None, post: Post, done: Callable[[], None]) -> None:
        """`project` is the one under which the hub has registered us."""

        def record(is_known: bool) -> None:
            self.is_known = is_known
            if self.obstacles():
                self.due_at = time.monotonic() + READINESS_EVERY_S
            done()

        if time.monotonic() >= self.due_at:
            self.due_at = math.inf
            in_thread(lambda: post(partial(record, self._ask(project))))

    def _ask(self, project: str | None) -> bool:
        if not project:
            return False
        is_known = None
        for wait in (0.0, *(() if self.key_was_given else PROJECT_WAITS_S)):
            time.sleep(wait)
            with suppress(CwError):
                is_known = hub_knows_repository(self.settings.hub, self.key, self.clone.origin_url)
                break
        if is_known is None:
            return not (self.settings.key_borrowed and self._is_another_repositorys(project))
        return is_known

    def _is_another_repositorys(self, project: str) -> bool:
        """Where the hub cannot tell, this machine's other agents may."""
        names = set()
        for folder in agent_folders():
            with suppress(CwError, OSError):
                other = read_settings(folder)
                registered = read_state(folder).last_registered
                if other and not other.key_borrowed and registered and registered.project_id == project:
                    names.add(repository_name(Clone.open(Path(other.repo)).origin_url))
        return bool(names) and repository_name(self.clone.origin_url) not in names


# ==== Reporting to the hub ====
# uses: Tasks; Stored state; Attempt; Hub link

PROGRESS_EVERY_S = 5.0
HEARTBEAT_EVERY_S = 60.0


class Progress:
    """One attempt's lines, in batches, and the heartbeat that renews its lease."""

    def __init__(self, link: Link, attempt: Attempt) -> None:
        self.link = link
        self.task_id = attempt.task.id
        self.transcript = attempt.transcript
        self.began = time.monotonic()
        self.sent_at = -math.inf

    @property
    def has_sent(self) -> bool:
        return self.sent_at >= self.began

    def send_if_due(self) -> None:
        now = time.monotonic()
        transcript = self.transcript
        if transcript.news and now - self.sent_at >= PROGRESS_EVERY_S:
            self.flush()
        elif now - max(self.sent_at, self.began) >= HEARTBEAT_EVERY_S:
            quiet = now - transcript.active_at
            doing = one_line(transcript.relative(transcript.doing), 200) or "working"
            self._send(f"{doing} (quiet for {span_text(quiet)})", idleMs=int(quiet * 1000))

    def flush(self) -> None:
        lines, dropped = self.transcript.take_news()
        while sum(len(line) + 1 for line in lines) > 2000:
            del lines[0]
            dropped += 1
        if lines and dropped:
            lines.insert(0, f"({dropped} earlier lines not shown)")
        if lines:
            self._send("\n".join(lines))

    def _send(self, message: str, **more: int) -> None:
        self.sent_at = time.monotonic()
        self.link.send(
            {"type": "task.progress", "taskId": self.task_id, "message": redact_for_sharing(message), **more}
        )


class Outbox:
    """Outcomes and declines stay in state.json, and are sent again, until the hub has shown that it has them."""

    def __init__(self, store: Store, link: Link) -> None:
        self.store = store
        self.link = link
        self.last: Json = {}  # sent; the hub may have made an offer just before it read that

    @property
    def frames(self) -> Sequence[Json]:
        return self.store.state.outbox

    def add(self, frame: Json) -> None:
        """On disk first, if the disk allows. One with no attempt is sent once, as it could hit a later one."""
        kept = [*self.frames, frame] if frame["attempt"] else self.frames
        self.store.try_to_save(self.store.state._replace(outbox=kept))
        self.send([frame])

    def send(self, frames: Sequence[Json]) -> None:
        def settle() -> None:
            left = [frame for frame in self.frames if frame not in frames]
            self.store.state = self.store.state._replace(outbox=left)  # the next tick saves it

        for frame in frames:
            self.last = frame
            if "resetAt" in frame:  # the hub takes one that has passed, as in a late delivery, for an hour from now
                frame = {**frame, "resetAt": max(as_text(frame["resetAt"]), iso_time(time.time() + 60))}
            self.link.send(frame)
        if frames:
            self.link.confirm(settle)

    def outcome_of(self, task: Task) -> Json | None:
        """The one that this very attempt already has."""
        for frame in (*self.frames, self.last):
            if (frame.get("taskId"), frame.get("attempt")) == (task.id, task.attempt):
                return frame
        return None


# ==== Lease ====

RECLAIM_AFTER_S = 25 * 60.0  # a hub gives a silent worker's task away after 30 minutes


class Hold(Enum):
    FREE = auto()  # we hold no task
    CONFIRMED = auto()  # we may push to the task's branch
    UNCONFIRMED = auto()  # the link dropped, or we restarted, and the hub has not spoken of the task since
    REVOKED = auto()  # we were told in time: the work so far is pushed
    LOST = auto()  # it was taken during an outage: the work goes to cx-kept/ only


class Lease:
    """Who holds the task. It does no I/O, and is told the time."""

    def __init__(self, task_id: str | None, now: float) -> None:
        """`task_id` is the one that this agent held when it last ran."""
        self.task_id = task_id
        self.hold = Hold.UNCONFIRMED if task_id else Hold.FREE
        self.heard_at = now  # the last time at which the task was surely ours

    @property
    def held_id(self) -> str | None:
        """The task that the hub holds for us, as far as we know."""
        return self.task_id if self.hold in (Hold.CONFIRMED, Hold.UNCONFIRMED) else None

    def take(self, task_id: str, now: float) -> None:
        """The hub has given us this task, or has said that it is still ours."""
        self.task_id = task_id
        self.hold = Hold.CONFIRMED
        self.heard_at = now

    def link_alive(self, now: float) -> None:
        if self.hold in (Hold.CONFIRMED, Hold.REVOKED):
            self.heard_at = now

    def link_lost(self) -> None:
        if self.hold is Hold.CONFIRMED:
            self.hold = Hold.UNCONFIRMED

    def revoke(self) -> None:
        self.hold = {Hold.CONFIRMED: Hold.REVOKED, Hold.UNCONFIRMED: Hold.LOST}.get(self.hold, self.hold)

    def release(self) -> None:
        self.task_id = None
        self.hold = Hold.FREE

    def may_push(self, now: float, contested: bool) -> bool:
        """`contested` if someone else has pushed to the branch, as one who was given the task would."""
        if self.hold in (Hold.FREE, Hold.LOST) or (self.hold is Hold.UNCONFIRMED and contested):
            return False
        return now - self.heard_at < RECLAIM_AFTER_S


# ==== Leaving ====
# uses: This system; Lease

GOODBYE_WAIT_S = 5.0


class Way(Enum):
    """Ways of leaving, from the least urgent to the most. worker.stop holds one of these words; empty means stop."""

    RELOAD = "reload"  # for a new version, once idle
    DRAIN_RESTART = "drain-restart"
    DONE = "done"  # by --once or --idle-exit
    DRAIN = "drain"
    RESTART = "restart"  # at once, keeping the task for the next start
    STOP = "stop"  # at once, handing the task back

    @property
    def is_at_once(self) -> bool:
        return self in (Way.RESTART, Way.STOP)

    @property
    def comes_back(self) -> bool:
        return self in (Way.RELOAD, Way.DRAIN_RESTART, Way.RESTART)


def send_request(folder: Folder, way: Way) -> None:
    write_atomic(folder / "worker.stop", encode("" if way is Way.STOP else way.value))
    SYSTEM.poke(folder)


def take_request(folder: Folder) -> Way | None:
    path = folder / "worker.stop"
    if not os.path.exists(path):
        return None
    taken = path.with_suffix(".taken")  # moved first, so that a newer request is not deleted unread
    despite_readers(partial(os.replace, path, taken))
    word = peek(taken).strip()
    despite_readers(taken.unlink)
    return next((way for way in Way if way.value == word), Way.STOP)


class Departure:
    """Whether the agent is leaving, and how far it has got. It does no I/O, and is told the time.

    It stays until the hub has read that it is busy: an offer that is never answered is held for 30 minutes.
    """

    def __init__(self) -> None:
        self.way: Way | None = None
        self.deadline: float | None = None  # for the hub's answer, once the goodbye has begun
        self.said_on: object = None  # the socket
        self.is_over = False

    def request(self, way: Way) -> bool:
        """A later request can only hasten an earlier one. Returns whether this one did."""
        order = list(Way)
        if self.way and order.index(way) <= order.index(self.way):
            return False
        self.way = way
        self.begin_anew()
        return True

    def begin_anew(self) -> None:
        """Something has been sent that the hub must also have read."""
        self.deadline = None
        self.said_on = None

    def begin_goodbye(self, now: float, is_connected: bool, has_unsent: bool) -> None:
        if self.way is Way.RELOAD:  # a new version is judged by whether it registers, so the hub must be there
            patience = math.inf
        elif self.way is Way.DONE and has_unsent:  # nobody will start a throwaway agent again
            patience = RECLAIM_AFTER_S
        else:
            patience = GOODBYE_WAIT_S if is_connected or has_unsent else 0
        self.deadline = now + patience

    def say_goodbye_on(self, socket: object) -> Callable[[], None]:
        """Returns what to call once the hub has read it."""
        mark = (socket,)  # a new object each time, so that the answer to an earlier goodbye does not count
        self.said_on = mark

        def heard() -> None:
            self.is_over = self.is_over or self.said_on is mark

        return heard

    def was_said_on(self, socket: object) -> bool:
        return self.said_on == (socket,)

    def tick(self, now: float) -> None:
        self.is_over = self.is_over or (self.deadline is not None and now >= self.deadline)


# ==== Upkeep ====
# uses: Processes; Git; All engines; Outcomes; Slot; Settings; Trying the sandbox; Readiness

LOOK_EVERY_S = 300.0
SICK_RETRY_S = 2.0
UNFIT_REST_S = 600.0


class _Rest(NamedTuple):
    """A time in which the agent takes no task, as setup is never run just to see whether it works again."""

    why: str = ""
    base: str = ""  # the commit on which nothing could be done
    until: float = 0.0


class Upkeep:
    """What an agent does with its slot between tasks: trying the sandbox, recovery, pushing kept work, setup ahead.

    Each runs in a thread. Their trips to the disk and the origin also show whether a sick machine is well again.
    """

    def __init__(self, slot: Slot, settings: Settings, log: Log, post: Post) -> None:
        self.slot = slot
        self.store = slot.store
        self.settings = settings
        self.is_sandbox_tried = False
        self.log = log
        self.post = post
        self.chore: Cancel | None = None  # while one runs, no task can
        self.recovery_due = True
        self.pushing_due = True
        self.look_at = 0.0
        self.sickness = ""
        self.backoff = Backoff(SICK_RETRY_S, READINESS_EVERY_S)
        self.rest = _Rest()

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self.rest.until

    def obstacles(self) -> list[str]:
        return list(filter(None, [self.sickness, self.rest.why if self.is_resting else ""]))

    def task_resumes(self) -> None:
        """Its kept work will go to its own branch."""
        self.pushing_due = False

    def task_was_taken_away(self) -> None:
        self.pushing_due = True

    def task_ended(self, outcome: Outcome, is_unsaved: bool) -> None:
        self.recovery_due = is_unsaved
        self.look_at = 0.0
        if outcome.must_rest:
            self.rest = _Rest(outcome.obstacle, outcome.unfit_at, time.monotonic() + UNFIT_REST_S)
        elif outcome.status is Status.DECLINED:
            self._fall_sick(outcome.obstacle)

    def stop_chore(self) -> None:
        if self.chore:
            self.chore.set("stopping")

    def start_chore_if_due(self, is_leaving: bool) -> bool:
        """Returns whether the worktree is taken by a chore."""
        if self.chore:
            return True
        if self.recovery_due:
            if time.monotonic() < self.look_at or (is_leaving and not self.is_sandbox_tried):
                return False
            if self.is_sandbox_tried:
                self._start_chore(self.slot.recover, self._recovered)
            else:  # first, as recovery runs hooks
                self._start_chore(self._try_sandbox, self._sandbox_tried)
        elif self.pushing_due and not (is_leaving or self.sickness or self.store.state.active_task_id):
            self.pushing_due = False
            self._start_chore(self.slot.push_stranded, lambda _: None)
        return bool(self.chore)

    def _start_chore(self, chore: Callable[[Cancel], None], done: Callable[[Exception | None], None]) -> None:
        cancel = Cancel()
        self.chore = cancel
        kept = 1  # unless it can be counted

        def work() -> None:
            nonlocal kept
            self.slot.ahead.stop()
            chore(cancel)
            kept = len(self.slot.kept_work())

        def finish(error: Exception | None) -> None:
            self.chore = None
            done(error)
            self.store.try_to_save(self.store.state._replace(kept=kept))

        in_background(work, lambda error: self.post(partial(finish, error)))

    def _try_sandbox(self, cancel: Cancel) -> None:
        slot = self.slot
        slot.tree.owner.end_survivors()  # of a crash, which should not have to wait for this
        engines = [ENGINES[name] for name in installed_engines(self.settings.engines)]
        try_sandbox(slot.sandbox, slot.folder, slot.clone, engines, cancel)

    def _sandbox_tried(self, error: Exception | None) -> None:
        status = self.slot.sandbox.status
        self.store.state = self.store.state._replace(sandbox=one_line(status, 400))
        if error:
            self._fall_sick(explain(error))
            return
        self.is_sandbox_tried = True
        if notice := unconfined_notice(status):
            self.log.warn(notice)

    def _recovered(self, error: Exception | None) -> None:
        if error:
            self._fall_sick(f"cannot save the work in {self.slot.tree.path}: {explain(error)}")
        else:
            self.recovery_due = False
            self.store.state = self.store.state._replace(work=None)

    def _fall_sick(self, why: str) -> None:
        self.sickness = why
        self.look_at = time.monotonic() + self.backoff.next()

    def start_look_if_due(self) -> None:
        """Fetch the base, and set it up ahead if it has moved."""
        ahead = self.slot.ahead
        if time.monotonic() >= self.look_at and not self.recovery_due and not ahead.is_running:
            self.look_at = math.inf
            base = self.store.state.base
            timeout = self.settings.timeouts.engine
            ahead.begin(base, timeout, self._at_tip, lambda error: self.post(partial(self._looked, error)))

    def _at_tip(self, tip: str, cancel: Cancel) -> bool:
        """In the look's thread. Returns whether to go on to setup."""
        tree = self.slot.tree
        if tip != self.rest.base:
            self.rest = _Rest()
        if self.sickness:
            tree.origin.check_push(tip, cancel)
        elif tip == self.slot.ahead.tip:  # on a task's path git's own upkeep is off; here it holds nothing up
            settings = as_options(["gc.autoDetach=false", "gc.worktreePruneExpire=never"])
            collect = tree.clone.git.as_configured().command(*settings, "gc", "--auto", "--quiet")
            run(collect._replace(low_priority=True), GIT_TIMEOUT_S, cancel)
        return not self.is_resting

    def _looked(self, error: Exception | None) -> None:
        if isinstance(error, Cancelled):
            self.look_at = min(self.look_at, time.monotonic())
            return
        if isinstance(error, (MachineFault, OSError, GitError)):
            self._fall_sick(explain(error))
            return
        if error:
            self.log.info(f"nothing was set up ahead: {explain(error)}")
        if self.sickness and self.store.state.kept:
            self.pushing_due = True
        self.sickness = ""
        self.backoff.reset()
        self.look_at = time.monotonic() + (min(LOOK_EVERY_S, READINESS_EVERY_S) if self.is_resting else LOOK_EVERY_S)


# ==== Presence ====
# uses: Clone; Settings; Readiness; Hub frames; Hub link; Lease


class Presence:
    """What the hub has been told of this agent: its engines, and whether it is busy. Only changes are sent."""

    def __init__(self, link: Link, settings: Settings, clone: Clone, readiness: Readiness, lease: Lease) -> None:
        self.link = link
        self.settings = settings
        self.clone = clone
        self.readiness = readiness
        self.lease = lease
        self.engines: Json | None = None
        self.thinks_busy: bool | None = None  # None if we cannot be sure what the hub thinks

    def _frame(self) -> Json:
        return register_frame(self.settings, self.clone, self.readiness.engines)

    def register(self) -> None:
        frame = self._frame()
        self.engines = frame["engines"]
        if self.lease.held_id:
            frame["activeTaskId"] = self.lease.held_id
        self.link.register(frame)

    def register_if_engines_changed(self) -> None:
        if self.link.socket and self.engines != self._frame()["engines"]:
            self.register()

    def assume(self, is_busy: bool | None) -> None:
        """Something other than `tell` has changed the hub's mind."""
        self.thinks_busy = is_busy

    def tell(self, is_busy: bool) -> None:
        if is_busy != self.thinks_busy and self.link.socket:
            self.thinks_busy = is_busy
            self.link.send({"type": "status.update", "state": "busy" if is_busy else "idle"})


# ==== Worker loop ====
# uses: System interface; All engines; Tasks; Outcomes; Stored state; Attempt; Slot; Settings; Readiness;
#       Hub frames; Hub link; MCP relay; The hub's project; Reporting to the hub; Lease; Leaving; Upkeep; Presence

TICK_S = 1.0


class _Running(NamedTuple):
    attempt: Attempt
    progress: Progress


class Worker(Observer, LinkHandler):
    """One agent. Events from every thread meet in one queue, and only this loop writes state.json."""

    def __init__(self, settings: Settings, key: str, slot: Slot, log: Log) -> None:
        import queue

        self.settings = settings
        self.slot = slot
        self.log = log
        self.events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self.link = Link(settings, key, self.post, self)
        self.outbox = Outbox(slot.store, self.link)
        self.relay = McpRelay(settings.hub, key)
        self.readiness = Readiness(settings, slot)
        self.project = ProjectCheck(settings, key, slot.clone)
        self.upkeep = Upkeep(slot, settings, log, self.post)
        self.lease = Lease(self.state.active_task_id, time.time())
        self.presence = Presence(self.link, settings, slot.clone, self.readiness, self.lease)
        self.departure = Departure()
        self.offer: Task | None = None  # it can arrive while a revoked task still winds up
        self.running: _Running | None = None
        self.refusal: HubRefusal | None = None
        self.idle_since = time.monotonic()
        self.ticked_at = time.monotonic()
        self.ticked_by_clock = time.time()

    @property
    def state(self) -> State:
        return self.slot.store.state

    def _hold(self, state: State) -> None:
        """Change the state in memory. The next save, or the next tick, writes it."""
        self.slot.store.state = state._replace(active_task_id=self.lease.held_id)

    def _save(self, state: State) -> None:
        self._hold(state)
        self.slot.store.try_to_save(self.state)

    def post(self, event: Callable[[], object]) -> None:
        self.events.put(event)

    def run(self) -> Way | None:
        """Work until told to leave. Returns the way of leaving, or raises the hub's refusal."""
        fresh = self.state._replace(pid=os.getpid(), version=__version__, link=LinkState.CONNECTING, link_error=None)
        way = self.departure.way
        self._save(
            fresh._replace(refused=None, leaving=way.value if way else None, repository_known=None, sandbox=None)
        )
        in_thread(self.link.read_for_ever)
        try:
            while not self.departure.is_over:
                self._handle(self._next_event())
                self._handle(self._advance)
        finally:
            self.readiness.cancel.set("leaving")
            self.link.close()
            self.relay.close()
            self.slot.close()
            refused = one_line(str(self.refusal), 400) if self.refusal else None
            self._save(self.state._replace(link=None, task=None, not_ready=(), refused=refused))
        if self.refusal:
            raise self.refusal
        return self.departure.way

    def _next_event(self) -> Callable[[], object]:
        import queue

        pause = TICK_S if self.running or self.departure.way else 2 * TICK_S
        wait = self.ticked_at + pause - time.monotonic()
        with suppress(queue.Empty):
            if wait > 0:
                return self.events.get(timeout=wait)
        return self._tick

    def _handle(self, event: Callable[[], object]) -> None:
        try:
            event()
        except Exception as error:  # a worker must outlive whatever one event does
            self.log.error(explain(error))

    def _tick(self) -> None:
        now = time.monotonic()
        if max(time.time() - self.ticked_by_clock, now - self.ticked_at) > 2 * TICK_S + PROBE_EVERY_S:
            self.link.drop("the machine slept, or its clock jumped")
        self.ticked_at = now
        self.ticked_by_clock = time.time()
        self.link.tick()
        self.read_request()
        idle_limit = self.settings.idle_exit_min * 60
        if idle_limit and not (self.running or self.offer or self.departure.way) and now - self.idle_since > idle_limit:
            self.leave(Way.DONE, f"idle for {span_text(idle_limit)}")
        self._save(self.state)

    # -- What to do next --

    def _obstacles(self) -> list[str]:
        return [*self.project.obstacles(), *self.upkeep.obstacles(), *self.readiness.obstacles()]

    def _is_busy(self) -> bool:
        is_working = self.running and self.lease.held_id
        return bool(is_working or self.departure.way or self.project.is_pending or self._obstacles())

    def _advance(self) -> None:
        """After each event."""
        is_leaving = bool(self.departure.way)
        self.presence.register_if_engines_changed()
        if self.offer and (is_leaving or self._obstacles()):
            offer = self.offer
            self.offer = None
            self._decline(offer.id, offer.attempt, "busy")
        if self.running and self.lease.held_id:
            self.running.progress.send_if_due()
        if not self.running and not self.upkeep.start_chore_if_due(is_leaving):
            self._use_slot()
        if not is_leaving:
            self.readiness.start_look_if_due(self.post)
            if self.link.is_registered and self.state.last_registered:
                self.project.start_if_due(self.state.last_registered.project_id, self.post, self._project_checked)
        self._show_readiness()
        self.presence.tell(self._is_busy())

    def _use_slot(self) -> None:
        if self.departure.way:
            self._say_goodbye()
        elif not self.offer:
            self.upkeep.start_look_if_due()
        elif self.readiness.is_known and not self.upkeep.recovery_due and not self.project.is_pending:
            self._take(self.offer)

    def _project_checked(self) -> None:
        if self.project.obstacles():
            self.presence.register()  # the hub matches a repository only then, and the project may be made any time
        elif not self.project.is_known:
            self.log.warn(str(unknown_repository(self.slot.clone.origin_url)))
        self._show_readiness()
        self._save(self.state._replace(repository_known=self.project.is_known))

    def _show_readiness(self) -> None:
        obstacles = [one_line(text, 600) for text in self._obstacles()]
        signed_out = {name: one_line(why, 300) for name, why in self.readiness.unusable.items()}
        if (obstacles, signed_out) != (list(self.state.not_ready), self.state.signed_out):
            reasons = obstacles or [f"{name}: {why}" for name, why in signed_out.items()]
            self.log.info("; ".join(["not ready" if obstacles else "ready", *reasons]))
            self._save(self.state._replace(not_ready=obstacles, signed_out=signed_out))

    # -- The hub --

    def link_opened(self) -> None:
        self.outbox.send(self.outbox.frames)  # first, or registering would charge their tasks a failure
        self.presence.assume(None if self.outbox.frames else False)
        if self._is_busy():  # before registering, which is when the hub dispatches
            self.presence.tell(True)
        self.presence.register()
        self.link.confirm()

    def link_alive(self) -> None:
        self.lease.link_alive(time.time())

    def link_lost(self, error: Exception) -> None:
        self.offer = None  # the hub requeues it for free
        self.lease.link_lost()
        if isinstance(error, HubRefusal):
            self.refusal = error
            self.leave(Way.STOP, error.message)
        elif (why := one_line(explain(error), 400)) != self.state.link_error:
            self.log.warn(f"{why}; trying again")
            self._save(self.state._replace(link=LinkState.RECONNECTING, link_error=why))

    def frame_received(self, kind: str, frame: Json) -> None:
        task_id = as_text(frame.get("taskId"))
        if kind == "registered":
            self._registered(as_text(frame.get("projectId")) or None, as_text(frame.get("hubVersion")))
        elif kind in ("task.assigned", "task.resumed") and as_text(as_dict(frame.get("task")).get("id")):
            self._offered(parse_task(frame["task"], resumed=kind == "task.resumed"))
        elif kind == "task.revoked" and task_id:
            self._revoke(task_id, as_text(frame.get("reason")))
        elif kind == "unreadable" and task_id:
            self._decline(task_id, None, f"cw cannot read this task: {frame['why']}")
        else:
            detail = as_text(frame.get("why") or frame.get("message"))
            self.log.warn(joined(": ", f"skipped a frame of type {kind or 'none'!r:.60}", detail))

    def _registered(self, project: str | None, hub_version: str) -> None:
        if self.state.link is not LinkState.CONNECTED:
            engines = ", ".join(self.readiness.engines) or "no engine"
            self.log.info(f"registered as {self.settings.agent_id} with {engines}; project {project or 'none'}")
        registration = Registration(project, hub_version, iso_time(time.time()))
        self._save(self.state._replace(last_registered=registration, link=LinkState.CONNECTED, link_error=None))

    def _offered(self, task: Task) -> None:
        held = self.running.attempt.task if self.running and self.lease.held_id else None
        if not re.fullmatch(TASK_ID, task.id):
            self._decline(task.id, task.attempt, "its id is not 1 to 128 letters, digits, _ or -")
        elif held and (held.id, held.attempt) == (task.id, task.attempt):  # after a reconnect
            self.lease.take(task.id, time.time())
            self.link.send({"type": "task.accept", "taskId": task.id})
        elif ended := self.outbox.outcome_of(task):
            self.outbox.send([ended])
        elif any(other and other.id != task.id for other in (held, self.offer)):
            self._decline(task.id, task.attempt, "busy")
        else:
            if held:  # we missed the revoke that came before this newer attempt
                self._revoke(held.id, "reassigned")
            self.offer = task
            if task.resumed:
                self.upkeep.task_resumes()

    def _revoke(self, task_id: str, reason: str) -> None:
        if self.offer and self.offer.id == task_id:
            self.offer = None
        if self.lease.held_id != task_id:
            return
        self.log.info(f"task {task_id}: revoked ({reason})")
        self.presence.assume(None)
        if self.running:
            self.lease.revoke()
            self.running.attempt.job.interrupt("revoked")
        else:
            self.lease.release()
            self.upkeep.task_was_taken_away()
        self._hold(self.state)

    def _decline(self, task_id: str, attempt: int | None, reason: str) -> None:
        self.log.info(f"task {task_id}: declined ({reason})")
        self._report(decline_frame(task_id, attempt, reason))

    def _report(self, frame: Json) -> None:
        if self.lease.held_id == frame["taskId"]:
            self.lease.release()
        self._hold(self.state)
        self.outbox.add(frame)
        self.presence.assume(True if frame.get("reason") == "busy" else None)
        self.departure.begin_anew()
        if len(self.outbox.frames) > 10 and self.link.is_registered and not self.link.echoes:
            self.presence.register()  # its answer confirms them

    # -- The task --

    def _take(self, task: Task) -> None:
        self.offer = None
        name = task.engine or self.readiness.engines[0]
        if name in self.readiness.unusable:  # it will be back, so it must not bar us for good
            self._decline(task.id, task.attempt, "busy")
            return
        if name not in self.readiness.engines:
            self._decline(task.id, task.attempt, f"executor {name} not available on {hostname()}")
            return
        engine = ENGINES[name]
        task = task._replace(engine=name, model=task.model or engine.default_model())
        options = Options(engine, self.settings.timeouts, self.settings.repair_rounds, mcp=self.relay.admit())
        attempt = self.slot.new_attempt(task, options, self)
        self.lease.take(task.id, time.time())
        self.running = _Running(attempt, Progress(self.link, attempt))
        in_thread(lambda: self.post(partial(self._ended, attempt, self.slot.run(attempt))))  # its fetch need not wait
        shown = RunningTask(
            task.id, task.label, one_line(task.title, 200), task.attempt, name, "workspace", time.time()
        )
        self._save(self.state._replace(task=shown))
        self.link.send({"type": "task.accept", "taskId": task.id})
        taken = "resumed" if task.resumed else "accepted"
        self.log.info(f"task {task.id}: {taken} {task.label}, attempt {task.attempt}: {task.title}")

    def journal(self, entry: JournalEntry | None) -> None:
        import queue

        answer: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

        def write() -> None:
            try:
                self.slot.store.write_journal(entry)
            except Exception as error:  # whatever it is, the task's thread is waiting
                answer.put(error)
            else:
                answer.put(None)

        self.post(write)
        if error := answer.get():
            raise error

    def step(self, name: str) -> None:
        def show() -> None:
            if name and self.state.task:
                self._hold(self.state._replace(task=self.state.task._replace(step=name)))

        self.post(show)

    def news(self) -> None:
        running = self.running
        if running and not running.progress.has_sent:  # the first line goes at once; the tick sends the rest
            self.post(lambda: None)

    def may_push(self, contested: bool = False) -> bool:
        return self.lease.may_push(time.time(), contested)

    def _ended(self, attempt: Attempt, outcome: Outcome) -> None:
        task = outcome.task
        if self.running and self.lease.held_id:
            self.running.progress.flush()
        self.running = None
        self.relay.dismiss()
        self.idle_since = time.monotonic()
        self.upkeep.task_ended(outcome, is_unsaved=bool(attempt.unsaved))
        base = task.base if outcome.base_commit else self.state.base
        self._hold(self.slot.state_after(attempt)._replace(base=base, resting=self._resting_after(outcome)))
        if outcome.status is Status.LOGGED_OUT:
            self.readiness.withdraw(task.engine, outcome.obstacle)
            self.presence.register()
        if not self.lease.held_id:  # a revoked task is not reported
            self.lease.release()
            self._save(self.state)
        elif self.departure.way is Way.RESTART and outcome.status is Status.INTERRUPTED:  # the next start goes on
            self._save(self.state)
        else:
            self._report(outcome_frame(outcome))
        result = joined("; ", outcome.status.value, outcome.error, outcome.link or outcome.branch, outcome.kept)
        self.log.info(f"task {task.id}: {result}")
        if self.settings.once and outcome.status not in (Status.DECLINED, Status.LOGGED_OUT):
            self.leave(Way.DONE, "its one task is done")

    def _resting_after(self, outcome: Outcome) -> dict[str, float]:
        engine = outcome.task.engine
        resting = {name: until for name, until in self.state.resting.items() if name != engine and until > time.time()}
        if outcome.status is Status.HANDOFF:
            resting[engine] = outcome.reset_at
        return resting

    # -- Leaving --

    def read_request(self) -> None:
        if way := take_request(self.slot.folder):
            self.leave(way, "asked to")

    def leave(self, way: Way, why: str) -> None:
        if not self.departure.request(way):
            return
        self.log.info(f"leaving ({way.value}): {why}")
        self._save(self.state._replace(leaving=way.value))
        if way.is_at_once:
            self.upkeep.stop_chore()
            if self.running:
                self.running.attempt.job.interrupt("stopping")

    def _say_goodbye(self) -> None:
        departure = self.departure
        socket = self.link.socket
        if departure.deadline is None:
            departure.begin_goodbye(time.monotonic(), bool(socket), bool(self.outbox.frames))
            if not socket:
                self.link.retry_now.set()
        if socket and not departure.was_said_on(socket):
            self.presence.tell(True)
            self.link.confirm(departure.say_goodbye_on(socket))
            if not self.link.echoes:
                self.presence.register()
        departure.tick(time.monotonic())


# ######## COMMANDS ########
#
# What a person types. Only this part reads flags and writes to the terminal.
#
# - A command is one function, with its purpose, example and flags in the `@command` above it. It returns the exit code.
# - Flags become `Settings`, or a `Choice` of agent, clone, hub and key, at once. No helper takes a made-up namespace.
# - A `Launch` is all that an agent is started with. `start --handover` reads one from stdin, and `version --self-test`
#   tries the file: by those two and the `__version__` line, each release updates to the next.
# - A command never deletes work that exists nowhere else, unless it is told to in those words.

# ==== Terminal ====
# uses: This system; Probes

COLOURS = {"green": 32, "red": 31, "yellow": 33, "dim": 2}
_MARKS = {Level.OK: ("✓", ""), Level.FAIL: ("✗", "red"), Level.WARN: ("!", "yellow")}
ASCII_STAND_INS = str.maketrans("✓✗→←•…—", "+x><*~-")


def say(text: str = "", colour: str = "", to_stderr: bool = False, end: str = "\n") -> bool:
    """Print redacted text. Returns False once nobody reads it, which is never a reason to fail."""
    stream = sys.stderr if to_stderr else sys.stdout
    if stream is None:
        return False
    text = redact(text)
    if colour and stream.isatty() and not os.environ.get("NO_COLOR") and SYSTEM.shows_colour():
        text = f"\x1b[{COLOURS[colour]}m{text}\x1b[0m"
    if stream.encoding.lower() != "utf-8":
        text = text.translate(ASCII_STAND_INS).encode(stream.encoding, "replace").decode(stream.encoding)
    try:
        stream.write(text + end)
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python complains again at exit
        return False
    return True


def warn(text: str) -> None:
    say(f"cw: {text}", "yellow", to_stderr=True)


def say_json(value: object) -> None:
    if sys.stdout:  # past `say`: masking the serialised text could break its quoting
        with suppress(OSError):
            sys.stdout.write(json.dumps(map_text(value, redact), indent=2) + "\n")
        say(end="")


def say_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows)]
    say("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def say_findings(findings: Iterable[Finding], to_stderr: bool) -> list[Finding]:
    """Print each as it comes."""
    collected = []
    for finding in findings:
        mark, colour = _MARKS[finding.level]
        detail = redact_for_sharing(finding.detail).replace("\n", "\n    ")
        say(f"{mark} {finding.name} — {detail}", colour, to_stderr)
        if finding.fix:
            say("    fix: " + redact_for_sharing(finding.fix).replace("\n", "\n    "), to_stderr=to_stderr)
        collected.append(finding)
    return collected


def has_failure(findings: Iterable[Finding]) -> bool:
    return any(finding.level is Level.FAIL for finding in findings)


def conclude(findings: Sequence[Finding], as_json: bool, good: str, bad: str) -> int:
    is_good = not has_failure(findings)
    if as_json:
        say_json({"ok": is_good, "findings": map_text([found.to_json() for found in findings], redact_for_sharing)})
    elif is_good:
        say(f"\n{good}", "green")
    else:
        say(f"\n{bad}", "red")
    return 0 if is_good else 1


def ask(question: str, default: bool) -> bool | None:
    """Ask on the terminal itself, as stdin may be a piped script. None if there is no terminal."""
    try:
        if not sys.stderr.isatty():
            return None
        with open(SYSTEM.terminal, encoding="utf-8", errors="replace") as terminal:
            say(f"{question} [{'Y/n' if default else 'y/N'}] ", to_stderr=True, end="")
            answer = terminal.readline()
    except OSError:
        return None
    if answer.isspace():  # Enter, and not the end of input
        return default
    return answer.strip().lower() in ("y", "yes")


def on_stop_signals(handler: Callable[[bool], object]) -> None:
    """The handler is told whether someone insists. A closing terminal or a logout sends several, and does not."""
    import signal

    seen: list[int] = []

    def handle(number: int, _: object) -> None:
        seen.append(number)
        handler(number in (signal.SIGINT, signal.SIGTERM) and seen.count(number) > 1)

    for number in SYSTEM.stop_signals():
        signal.signal(number, handle)


def raise_interrupt(insistent: bool) -> NoReturn:
    raise KeyboardInterrupt


# ==== This program ====
# uses: Processes; Installing programs

FILE_NAME = "cortex_worker.py"
# Run as a script, Python would compile the whole file on every start. This uses the cached bytecode. It also keeps the
# garbage collector, which would find nothing, from searching all that is being defined. `main` turns that on again.
LOADER = (
    "import gc,sys;gc.disable();from importlib.machinery import SourceFileLoader as L;"
    "__file__=sys.argv[0]=sys.argv.pop(1);exec(L('m',__file__).get_code('m'))"
)


class Receipt(NamedTuple):
    """install.json: what `cw install` did, so that `cw uninstall` can undo it."""

    hub: str = ""  # that it was installed from
    launcher: str = ""
    made: Sequence[str] | None = None  # folders; None until a launcher has been written
    path: Sequence[PathEntry] = ()
    unknown: Mapping[str, Any] = {}


def this_file() -> Path:
    return Path(os.path.abspath(__file__))


def installed_file() -> Path:
    return worker_home() / FILE_NAME


def source_file() -> Path:
    return worker_home() / "source-url"  # plain text, as the install scripts read it too


def read_receipt() -> Receipt:
    with suppress(ValueError):
        return read_record(Receipt, as_dict(read_json(worker_home() / "install.json")))
    return Receipt()


def base_python() -> str:
    """This interpreter, outside any virtual environment: that may be deleted tomorrow."""
    python = Path(sys.executable)
    home = re.search(r"(?m)^home *= *(.+)", peek(python.parent.parent / "pyvenv.cfg"))
    if not home:
        return str(python)
    if python.is_symlink():
        return os.path.realpath(python)
    return which(os.path.join(home[1], python.name)) or str(python)


def command_for(file: Path) -> list[str]:
    """How to run a copy of cw. One that is not ours to keep tidy gets no __pycache__ beside it."""
    if file == installed_file() or (file.parent / "__pycache__").is_dir():
        return [base_python(), "-I", "-S", "-c", LOADER, str(file)]
    return [base_python(), "-I", "-S", str(file)]


# ==== Declaring commands ====

Args = argparse.Namespace


class Flag(NamedTuple):
    """An option, or with a name that has no dash, an argument. Its value is in `Args` under its last spelling."""

    spellings: str
    help: str
    placeholder: str = ""  # none for a switch
    read: Callable[[str], Any] = str
    is_optional: bool = True  # of an argument
    is_repeatable: bool = False

    def add_to(self, parser: argparse.ArgumentParser, is_hidden: bool) -> None:
        options: Json = {"help": argparse.SUPPRESS if is_hidden else self.help}
        if not self.spellings.startswith("-"):
            options.update(nargs="?" if self.is_optional else None, metavar=self.placeholder or None, type=self.read)
        elif self.placeholder:
            options.update(metavar=self.placeholder, type=self.read, action="append" if self.is_repeatable else "store")
        else:
            options.update(action="store_true")
        parser.add_argument(*self.spellings.split(), **options)


def checked(convert: Callable[[str], T], is_right: Callable[[T], object], wanted: str) -> Callable[[str], T]:
    """How to read a flag's value."""

    def read(text: str) -> T:
        with suppress(ValueError):
            value = convert(text)
            if is_right(value):
                return value
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not {wanted}")

    return read


class Command(NamedTuple):
    action: Callable[[Args], int]
    purpose: str
    example: str
    flags: Sequence[Flag]


COMMANDS: dict[str, Command] = {}


def command(name: str, purpose: str, example: str, *flags: Flag) -> Callable[[Callable[[Args], int]], None]:
    def declare(action: Callable[[Args], int]) -> None:
        COMMANDS[name] = Command(action, purpose, example, flags)

    return declare


# ==== Shared flags ====
# uses: Profile; All engines; Sandbox; Settings; Declaring commands

MINUTES = checked(float, as_number, "a number of minutes above 0")
_ENGINE_LIST = checked(
    split_list, lambda names: names and set(names) <= set(ENGINES), f"a list of {', '.join(ENGINES)}"
)

AGENT = Flag("agent", "an agent's name, or its number in `cw ls`")
AGENT_ID = Flag("--agent-id", "the agent, in place of the argument", "ID", checked(str.strip, bool, "a name"))
ALL = Flag("--all", "every agent")
REPO = Flag("--repo", "the clone, or for start and run a git URL (default: this folder)", "PATH")
HUB = Flag("--hub", "the hub (default: CORTEX_HUB_URL, or an IDE's config)", "URL")
API_KEY = Flag("--api-key", "the hub key; CORTEX_API_KEY keeps it out of the process list", "KEY")
JSON = Flag("--json", "print JSON")
YES = Flag("-y --yes", "do not ask")
DAEMON = Flag("-d --daemon", "run in the background")
DRAIN = Flag("--drain", "finish the running task first")
FOLLOW = Flag("-f --follow", "keep printing what is added")
PROBE = Flag("--probe", "have each engine edit a file and run a command (costs a few tokens)")
DISCARD_WORK = Flag("--discard-work", "also delete work that exists nowhere else")

# Each of these sets the field of `Settings` that has its name, or its name and `_min`.
ENGINES_FLAG = Flag("--engines", f"engines to offer, in order (default: {','.join(ENGINES)})", "LIST", _ENGINE_LIST)
CAPABILITIES = Flag("--capabilities", "capabilities to tell the hub", "LIST", split_list)
ENGINE_TIMEOUT = Flag(
    "--engine-timeout", "limit for each engine turn, setup and test run (default: 90)", "MIN", MINUTES
)
_SANDBOX_MODE = checked(str.strip, SANDBOX_MODES.__contains__, "auto, require or off")
_PLACE = checked(lambda text: text and os.path.abspath(os.path.expanduser(text)), bool, "a path")
_VARIABLE = checked(str, lambda name: re.fullmatch(r"[\w.-]+", name), "the name of one variable")
SANDBOX_SETTINGS = (
    Flag("--sandbox", "auto (the default) confines tasks where it can; or require, or off", "MODE", _SANDBOX_MODE),
    Flag("--allow", "let tasks write there; repeatable", "PATH", _PLACE, is_repeatable=True),
    Flag("--allow-read", "let tasks read a hidden place; repeatable", "PATH", _PLACE, is_repeatable=True),
    Flag("--allow-env", "let tasks have a secret variable; repeatable", "NAME", _VARIABLE, is_repeatable=True),
)
_ROUNDS = checked(int, ROUNDS.allows, ROUNDS.wanted)
TASK_SETTINGS = (
    ENGINE_TIMEOUT,
    Flag("--stall-timeout", "limit for an engine's silence, doubled inside a tool (default: 30)", "MIN", MINUTES),
    Flag("--repair-rounds", "how often failing tests go back to the engine (default: 1)", "N", _ROUNDS),
    *SANDBOX_SETTINGS,
)
AGENT_SETTINGS = (
    HUB,
    API_KEY,
    ENGINES_FLAG,
    CAPABILITIES,
    *TASK_SETTINGS,
    Flag("--once", "exit after one task"),
    Flag("--idle-exit", "exit after this long with no task", "MIN", MINUTES),
)
# The Node worker takes these with every command, and ignores them where they have no use.
TOLERATED = (AGENT_ID, REPO, HUB, API_KEY, ENGINES_FLAG, CAPABILITIES, ENGINE_TIMEOUT, DAEMON, FOLLOW, PROBE)


class Choice(NamedTuple):
    """The agent, the clone, the hub and the key that a command was given. Each may be empty."""

    agent: str = ""  # the argument, --agent-id or CORTEX_AGENT_ID
    repo: str = ""
    hub: str = ""  # the flag alone, as it outranks what is saved and the variable does not
    key: str = ""  # --api-key or CORTEX_API_KEY

    @staticmethod
    def of(args: Args) -> Choice:
        agent = getattr(args, "agent", None) or args.agent_id or os.environ.get("CORTEX_AGENT_ID", "").strip()
        key = as_text(args.api_key).strip() or os.environ.get("CORTEX_API_KEY", "").strip()
        return Choice(agent, args.repo or "", args.hub or "", key)

    @property
    def repo_path(self) -> Path:
        return Path(os.path.abspath(os.path.expanduser(self.repo or ".")))


def with_flags(settings: Settings, args: Args) -> Settings:
    """Apply the flags that were given. The agent, the clone and the hub are found in other ways."""
    given: Json = {}
    for name in set(Settings._fields) - {"agent_id", "repo", "hub"}:
        value = getattr(args, name.removesuffix("_min"), None)
        if value is not None and value is not False and value != "":
            adds = name.startswith("allow")  # or the fix for one refusal would bring back an earlier one
            given[name] = list(dict.fromkeys([*getattr(settings, name), *value])) if adds else value
    return settings._replace(**given)


def with_sandbox_variables(settings: Settings) -> Settings:
    places = [_PLACE(text.strip()) for text in os.environ.get("CORTEX_ALLOW", "").split(os.pathsep) if text.strip()]
    try:
        mode = _SANDBOX_MODE(os.environ.get("CORTEX_SANDBOX", "").strip() or settings.sandbox)
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"CORTEX_SANDBOX: {error}", "set it to one of those, or unset it") from None
    return with_flags(settings, Args(sandbox=mode, allow=places))


def fresh_settings(args: Args, agent_id: str) -> Settings:
    """From the flags, the environment and the defaults, with no hub yet."""
    choice = Choice.of(args)
    env = {name: os.environ[name] for name in REMEMBERED_VARIABLES if os.environ.get(name, "").strip()}
    settings = with_sandbox_variables(Settings(agent_id, str(choice.repo_path), "", env=env))
    return with_flags(settings, args)._replace(api_key=choice.key)


# ==== Choosing the agent ====
# uses: System interface; Remote addresses; Settings; Terminal; Declaring commands; Shared flags


def last_part(path_or_url: str) -> str:
    return re.split(r"[/:\\]", path_or_url.rstrip("/"))[-1]


def default_agent_id(choice: Choice) -> str:
    if is_url(choice.repo):
        name = choice.repo.rstrip("/").removesuffix(".git")
    elif choice.repo:
        name = str(choice.repo_path)
    else:  # from a subfolder too, the agent is the repository's
        here = choice.repo_path
        name = str(next((path for path in (here, *here.parents) if (path / ".git").exists()), here))
    return clean_name(f"{hostname()}-{last_part(name)}")


def known_agents() -> str:
    names = ", ".join(folder.name for folder in agent_folders())
    return f"name one of: {names}" if names else "start one with `cw start --hub URL`"


def find_agent(name: str) -> Folder:
    by_name = {folder.name: folder for folder in all_folders()}
    by_number = {str(number): folder for number, folder in enumerate(agent_folders(), 1)}
    found = by_name.get(name) or by_name.get(clean_name(name)) or by_number.get(name)
    if not found:
        raise CwError(f"there is no agent {name!r:.80}", known_agents())
    return found


def choose_agent(choice: Choice) -> Folder:
    """The agent that a command names, else this repository's, else the only one."""
    if choice.agent:
        return find_agent(choice.agent)
    default = Folder(default_agent_id(choice))
    if default.exists():
        return default
    agents = agent_folders()
    if len(agents) == 1:
        return agents[0]
    raise CwError("which agent?" if agents else "there are no agents", known_agents())


def settings_to_inspect(args: Args) -> Settings:
    """For check and doctor: flags, then the agent's saved settings, then the defaults."""
    choice = Choice.of(args)
    # Unless the argument names it, it may not have been started yet.
    folder = find_agent(args.agent) if args.agent else Folder(clean_name(choice.agent or default_agent_id(choice)))
    saved = read_settings(folder)
    if not saved:
        return fresh_settings(args, folder.name)
    return with_flags(saved, args)._replace(repo=str(choice.repo_path) if choice.repo else saved.repo)


def for_each(folders: Sequence[Folder], action: Callable[[Folder], object]) -> int:
    """Act on all at once. One that fails does not keep the others from their turn."""

    def attempt(folder: Folder) -> int:
        try:
            action(folder)
        except (CwError, OSError) as error:
            if len(folders) == 1:
                raise
            warn(f"{folder.name}: {explain(error)}")
            return 1
        return 0

    return int(any(in_parallel(partial(attempt, folder) for folder in folders)))


# ==== Finding the hub and the key ====
# uses: Network; MCP entries; All engines; Stored state; Settings; This program


class Known(NamedTuple):
    """A hub, or a key, and where it was found."""

    url: str
    key: str
    source: str
    is_ours: bool = False  # cw itself stored it, and not the user or an IDE


def _hubs_of_ides(repo: Path, problems: list[str]) -> Iterator[Known]:
    readers: dict[str, Callable[[], McpEntry | None]] = {
        f"{engine.name}'s config": partial(engine.mcp_entry, repo) for engine in DISCOVERY_ORDER
    }
    readers["~/.cursor/mcp.json"] = partial(mcp_entry_in, Path.home() / ".cursor" / "mcp.json")
    for name, read in readers.items():
        try:
            entry = read()
        except (ValueError, OSError) as error:
            problems.append(f"{name} cannot be read: {error}")
            continue
        if entry and entry.url:
            yield Known(entry.url, entry.key, str(entry.file))
        elif entry:
            problems.append(f"the {MCP_NAME} entry of {entry.file} has no URL")


def known_hubs(repo: Path, problems: list[str]) -> list[Known]:
    """In the order of trust: the user's own tools, our agents, the install."""
    found = list(_hubs_of_ides(repo, problems))
    for folder in sorted(agent_folders(), key=lambda folder: file_stamp(folder / "state.json"), reverse=True):
        with suppress(CwError):
            saved = read_settings(folder)
            state = read_state(folder)
            if saved and state.last_registered and not state.refused:  # a mistyped one is no guide
                found.append(Known(saved.hub, saved.api_key, str(folder / "start.json"), is_ours=True))
    if installed_from := read_receipt().hub:
        found.append(Known(installed_from, "", str(worker_home() / "install.json"), is_ours=True))
    return found


def hub_sources(given: str, repo: Path, problems: list[str], saved: str = "") -> Iterator[Known]:
    named = (
        Known(given, "", "--hub"),
        Known(saved, "", "start.json", is_ours=True),
        Known(os.environ.get("CORTEX_HUB_URL", ""), "", "CORTEX_HUB_URL"),
    )
    yield from (hub for hub in named if hub.url.strip())
    yield from known_hubs(repo, problems)


def find_hub(given: str, repo: Path, saved: str = "") -> Known:
    """With its base address."""
    problems: list[str] = []
    for hub in hub_sources(given, repo, problems, saved):
        Address.of(hub_base(hub.url))
        return hub._replace(url=hub_base(hub.url))
    raise CwError("; ".join(["no hub is configured", *problems]), "give --hub URL, or set CORTEX_HUB_URL")


def find_key(given: str, hub: str, repo: Path) -> Known:
    """A key from a config is used only for the hub that it is written beside."""
    problems: list[str] = []
    if given:
        places = [Known(hub, given, "--api-key or CORTEX_API_KEY")]
    else:
        places = [place for place in known_hubs(repo, problems) if hub_base(place.url) == hub]
    found = next((place for place in places if place.key), None)
    if not found:
        problems += [f"{place.source} names this hub, but has no usable key" for place in places]
        raise CwError("; ".join([f"no key for {hub}", *problems]), "set CORTEX_API_KEY, or give --api-key KEY")
    SECRETS.add_hub_key(found.key)
    if not re.fullmatch("[!-~]+", found.key):
        raise CwError("the hub key holds a space or a character that no key has", "copy it again")
    return found


def withhold_keys(repo: Path, settings: Settings | None, key: str = "") -> None:
    """Learn every hub key of this machine, so that none is passed on."""
    known_hubs(repo, [])
    for engine in set(ENGINES.values()) - set(DISCOVERY_ORDER):
        with suppress(ValueError, OSError):
            engine.mcp_entry(repo)
    adopt_environment(settings, key)


# ==== An agent's clone ====
# uses: Git; Clone; Origin; Remote addresses; Sandbox; Stored state; Settings; Terminal


def clone_into(folder: Folder, url: str) -> Path:
    """For `--repo URL`: a clone of the agent's own, which goes when the agent does."""
    target = folder / "repo"
    staged = folder / "repo.new"  # so that one that was cut off is never taken for a clone
    SECRETS.learn([("the origin's address", url)])
    if target.exists():
        if strip_credentials(Clone.open(target).origin_url) != strip_credentials(url):
            raise CwError(f"{folder.name} already has a clone of another repository", "choose another agent name")
        return target
    remove_tree(staged)
    say(f"cloning {url}", to_stderr=True)
    git = Git(make_private_folder(folder.path))
    ran = git.run("clone", "--quiet", "--", url, str(staged), timeout=6 * GIT_TIMEOUT_S)
    if not ran.ok:
        remove_tree(staged)
        remove_if_empty(folder.path)
        raise CwError(f"cannot clone {url}: {ran.why}", origin_fix(ran))
    os.rename(staged, target)
    return target


def clone_of(folder: Folder) -> Clone | None:
    """The one that the folder last worked in, if that is still there."""
    repo = ""
    with suppress(CwError):
        repo = read_state(folder).repo
    with suppress(CwError):
        if not repo and (settings := read_settings(folder)):
            repo = settings.repo
        if repo:
            return Clone.open(Path(repo))
    return None


def sandbox_of(folder: Folder) -> Sandbox:
    """For the hooks that a recovery may run, where no agent is running."""
    with suppress(CwError):
        if settings := read_settings(folder):
            return Sandbox(settings.grants())
    return Sandbox(Grants())


# ==== cw run ====
# uses: Clone; Remote addresses; Profile; Engine interface; A shell line as the engine; All engines; Tasks;
#       Outcomes; History; Sandbox; Private files; Stored state; Attempt; Slot; Settings; Probes;
#       Trying the sandbox; Worker loop; Terminal; Declaring commands; Shared flags; Choosing the agent;
#       Finding the hub and the key; An agent's clone

_EXIT_CODES = {Status.COMPLETED: 0, Status.REVIEW: 3, Status.INTERRUPTED: 130}


class _RunDisplay(Observer):
    """Shows an attempt live on the terminal, and journals it like an agent."""

    def __init__(self, store: Store, to_stderr: bool) -> None:
        self.store = store
        self.to_stderr = to_stderr
        self.transcript: Transcript | None = None  # once there is an attempt
        self.current = ""
        self.began = 0.0

    def journal(self, entry: JournalEntry | None) -> None:
        self.store.write_journal(entry)

    def step(self, name: str) -> None:
        if self.current:
            say(f"{self.current:<13}{span_text(time.monotonic() - self.began):>8}", to_stderr=self.to_stderr)
        self.current = name
        self.began = time.monotonic()

    def news(self) -> None:
        if self.transcript and self.current:
            for line in self.transcript.take_news()[0]:
                say(f"  {line}", "dim", self.to_stderr)


def _read_description(args: Args) -> str:
    if args.description is not None and args.description_file:
        raise UsageError("give either --description or --description-file, not both")
    if not args.description_file:
        return as_text(args.description)
    not_text = CwError(f"{args.description_file} is not UTF-8 text", "save it as UTF-8")
    try:
        with open(0 if args.description_file == "-" else args.description_file, encoding="utf-8-sig") as file:
            text = file.read(PROMPT_LIMIT + 1)
    except UnicodeError:
        raise not_text from None
    if "\0" in text:  # UTF-16, most likely
        raise not_text
    return text


def _task_from_flags(args: Args, slot: Slot, engine: Engine) -> Task:
    with suppress(CwError):  # so that their secrets stay out of the branch's name
        learn_private_files(slot.clone, files_to_copy(slot.clone, load_profile(slot.clone.path)))
    number = random_hex(8)
    key = f"run-{number[:6]}"
    return Task(
        id=f"task_{number}",
        key=key,
        title=args.title,
        branch=args.branch or joined("-", f"cx/{key}", slug(redact(args.title), spell_out=True)),
        base=args.base or slot.tree.origin.default_branch(),
        description=_read_description(args),
        engine=engine.name,
        model=args.model or "",
        effort=args.effort or "",
        setup_command=args.setup,
        test_command=args.test,
    )


def _choose_engine(args: Args, settings: Settings) -> Engine:
    if args.exec:
        return ShellEngine(args.exec)
    installed = [
        ENGINES[name] for name in need_engine([args.engine] if args.engine else settings.engines, settings.env)
    ]
    if len(installed) == 1:
        return installed[0]
    prober = Prober(Path.home())
    return next((engine for engine in installed if prober.engine_login(engine).is_ok), installed[0])


def _run_folders(source: str) -> Iterator[Folder]:
    """One for each `cw run` that goes on at once in a repository."""
    name = clean_name(last_part(source))[:24]
    return (Folder(f"{RUN_SLOT_PREFIX}{name}-{digest(source)[:6]}-{number}") for number in range(1, 1000))


def _recover_run(slot: Slot) -> None:
    if slot.store.state.work or slot.store.state.running:
        slot.recover_now()
        slot.push_stranded(Cancel())
        slot.tree.release()


def _recover_other_runs(source: str, sandbox: Sandbox) -> None:
    """A slot that was the second of two at a crash might otherwise never be used again."""
    for folder in _run_folders(source):
        if not folder.path.exists():
            return
        lock = agent_lock(folder)
        with suppress(Damaged):
            if read_state(folder).running and (clone := clone_of(folder)) and lock.try_acquire():
                _recover_run(Slot(folder, lock, clone, sandbox, warn))
                lock.release()


@contextmanager
def _run_slot(local: Clone | None, url: str, sandbox: Sandbox, engine: Engine) -> Iterator[Slot]:
    """The first slot of this repository that is free, with all crashed runs recovered."""
    source = strip_credentials(url)
    if local:  # its other worktrees share the slots
        source = str(local.common.parent if local.common.name == ".git" else local.common)
    for folder in _run_folders(source):
        folder.create()
        lock = agent_lock(folder)
        if lock.try_acquire():
            break
    else:
        raise CwError("too many runs at once in this repository", "wait for one to end")
    try:
        slot = Slot(folder, lock, local or Clone.open(clone_into(folder, url)), sandbox, warn)
        slot.take_charge()
        try_sandbox(sandbox, folder, slot.clone, [] if isinstance(engine, ShellEngine) else [engine], Cancel())
        if notice := unconfined_notice(sandbox.status):
            warn(notice)
        _recover_run(slot)
        _recover_other_runs(source, sandbox)
        yield slot
    finally:
        lock.release()


def _run_in_foreground(slot: Slot, attempt: Attempt) -> Outcome:
    """In a thread, so that the signal handler never waits for a lock that the code under it holds."""
    import queue

    events: queue.SimpleQueue[Outcome | bool] = queue.SimpleQueue()
    on_stop_signals(events.put)
    in_thread(lambda: events.put(slot.run(attempt)))
    while True:
        with suppress(queue.Empty):
            event = events.get(timeout=TICK_S)  # Windows delivers no signal during an endless wait
            if isinstance(event, Outcome):
                return event
            attempt.job.interrupt("interrupted")
            if event:  # the user insists
                attempt.job.stop_saving.set("interrupted")
            warn("stopping, and saving the work" + (" on this machine only" if event else ""))


def _outcome_rows(attempt: Attempt) -> Iterator[tuple[str, str]]:
    outcome = attempt.outcome
    if outcome.status is Status.COMPLETED:
        yield "base", f"{attempt.task.base} at {outcome.base_commit[:12]}"
        if not outcome.tests.command:
            yield "tests", "none were run: give --test, or push a profile"
    if outcome.branch and attempt.options.push:
        yield "branch", outcome.branch
    elif outcome.branch:
        why = "" if attempt.tree.clone.origin_url else ": there is no remote named origin"
        yield "branch", f"{outcome.branch} (local{why})"
    yield "commit", outcome.commit[:12]
    yield "link", outcome.link
    if any(outcome.usage):
        yield "usage", outcome.usage.describe()
    if outcome.reset_at:
        yield "retry", time.strftime("after %a %H:%M", time.localtime(outcome.reset_at))
    if outcome.status is not Status.COMPLETED:
        yield "log", str(attempt.transcript.path)


def _say_outcome(attempt: Attempt) -> None:
    outcome = attempt.outcome
    say()
    if outcome.full_summary():
        say(outcome.full_summary() + "\n")
    if outcome.tests.failure and outcome.tests.output:
        say(last_lines(outcome.tests.output, 30, 4000) + "\n")
    if outcome.status is Status.COMPLETED:
        say("✓ completed", "green")
    elif outcome.status is Status.REVIEW:
        say("! needs review", "yellow")
    else:
        say(f"✗ {outcome.error}", "red", to_stderr=True)
    for name, text in _outcome_rows(attempt):
        if text:
            say(f"{name + ':':<8}{text}")
    if outcome.kept:
        say(outcome.kept)
        say("Take a ref with `git branch NAME REF`.", "dim")


def _outcome_json(attempt: Attempt) -> Json:
    outcome = attempt.outcome
    return {
        **PastAttempt.of(outcome).to_json(),
        "summary": outcome.full_summary() or None,
        "testOutput": outcome.tests.output or None,
        "prUrl": outcome.pull_url or None,
        "pushed": attempt.options.push and bool(outcome.commit),
    }


@command(
    "run",
    "run one task here, with no hub",
    'cw run "Add a --verbose flag" --test "make test"',
    Flag("title", "what to do, in one line", is_optional=False),
    Flag("--description", "what to do, in full", "TEXT"),
    Flag("--description-file", "the same from a file; - is stdin", "FILE"),
    Flag(
        "--engine",
        "the engine (default: the first that is installed and signed in)",
        "NAME",
        checked(str, ENGINES.__contains__, f"one of {', '.join(ENGINES)}"),
    ),
    Flag("--model", "the engine's model", "NAME"),
    Flag("--effort", "the engine's effort, such as high", "LEVEL"),
    Flag(
        "--exec", "a shell line as the engine; it gets the prompt on stdin", "CMD", checked(str, str.strip, "a command")
    ),
    Flag("--test", "the test command; empty for none", "CMD"),
    Flag("--setup", "the setup command; empty for none", "CMD"),
    Flag("--base", "the branch to start from (default: the origin's default branch)", "BRANCH"),
    Flag("--branch", "the branch to work on (default: a new cx/… branch)", "BRANCH"),
    Flag("--no-push", "leave the result on a local branch"),
    JSON,
    REPO,
    *TASK_SETTINGS,
)
def cmd_run(args: Args) -> int:
    if not args.title.strip():
        raise UsageError("the title is empty")
    if args.exec and (args.engine or args.model or args.effort):
        raise UsageError("--exec takes the place of --engine, --model and --effort")
    choice = Choice.of(args)
    settings = fresh_settings(args, "run")
    local = None if is_url(choice.repo) else Clone.open(choice.repo_path)
    withhold_keys(local.path if local else Path.home(), None)
    engine = _choose_engine(args, settings)
    with _run_slot(local, choice.repo, Sandbox(settings.grants("cw run …")), engine) as slot:
        task = _task_from_flags(args, slot, engine)
        push = bool(slot.clone.origin_url) and not args.no_push
        display = _RunDisplay(slot.store, to_stderr=args.json)
        slot.store.save(slot.store.state._replace(running=True))
        attempt = slot.new_attempt(task, Options(engine, settings.timeouts, settings.repair_rounds, push), display)
        display.transcript = attempt.transcript
        outcome = _run_in_foreground(slot, attempt)
        # The result matters more than a full disk, and the next run tidies up.
        slot.store.try_to_save(slot.state_after(attempt)._replace(running=bool(attempt.unsaved)))
        slot.close()
    if args.json:
        say_json(_outcome_json(attempt))
    else:
        _say_outcome(attempt)
    return _EXIT_CODES.get(outcome.status, 1)


# ==== Removing an agent ====
# uses: Locks; Processes; Service managers; Worktree; Stored state; Slot; Terminal; Declaring commands;
#       Shared flags; Choosing the agent; An agent's clone


class ServiceReceipt(NamedTuple):
    """service.json."""

    env: Mapping[str, str] = {}
    made: Sequence[str] = ()  # folders


def service_receipt(folder: Folder) -> ServiceReceipt | None:
    stored = read_stored(folder / "service.json")
    try:
        return None if stored is None else read_record(ServiceReceipt, stored)
    except ValueError as error:
        raise Damaged(folder / "service.json", error) from None


def remove_service(folder: Folder) -> None:
    if receipt := service_receipt(folder):
        manager = SERVICE_MANAGER(folder)
        manager.disable()
        manager.file.unlink(missing_ok=True)
        remove_if_empty(*manager.file.parent.glob("*.wants"), *map(Path, receipt.made))
        (folder / "service.json").unlink()


def only_copies(folder: Folder, lock: FileLock) -> list[str]:
    """The work of a stopped agent that exists nowhere else."""
    if clone := clone_of(folder):
        return Slot(folder, lock, clone, sandbox_of(folder), warn).only_copies()
    stranded = list(folder.path.glob("kept/*"))
    try:
        is_tidy = (folder / "state.json").exists() and not read_state(folder).work
    except CwError:
        is_tidy = False
    if not is_tidy:
        stranded += folder.path.glob("wt/[!.]*")
    return [f"{path} (its clone is gone, so git cannot tell what it holds)" for path in stranded]


def remove_agent(folder: Folder, lock: FileLock) -> None:
    """Delete the folder, and all that the agent added to the user's clone."""
    Owner(folder).end_survivors()
    remove_service(folder)
    if clone := clone_of(folder):
        leave_clone(Worktree(folder, clone, sandbox_of(folder)))
    for path in list(folder.path.iterdir()):
        if path != lock.path:  # last, as `cw stop` takes the free lock for the end of everything
            despite_readers(partial(remove_tree, path))
    lock.release()
    remove_if_empty(folder.path, worker_home(), Path.home() / ".cortex")


def refuse_to_lose(work: Sequence[str], command: str) -> None:
    if work:
        fix = f"push it (`git push origin REF:refs/heads/NAME`), or give it up with `cw {command} --discard-work`"
        raise CwError("\n  ".join(["this work exists nowhere else, so nothing was removed:", *work]), fix)


@command(
    "rm", "remove a stopped agent and its worktree", "cw rm old-agent", AGENT._replace(is_optional=False), DISCARD_WORK
)
def cmd_rm(args: Args) -> int:
    folder = find_agent(args.agent)
    with holding(folder) as lock:
        if not args.discard_work:
            refuse_to_lose(only_copies(folder, lock), f"rm {folder.name}")
        remove_agent(folder, lock)
    say(f"removed {folder.name}")
    return 0


# ==== Replacing this file ====
# uses: Locks; Processes; This program

HUB_ROUTES = ("/conductor/worker.py", "/conductor/worker.mjs")


def version_in(source: bytes) -> str:
    """Judge a download by its content. Raises CwError, saying what it is, if it is not a cortex_worker.py."""
    if version := re.search(rb'(?m)^__version__ = "(\d+\.\d+\.\d+[\w.+-]*)"\r?$', source):
        return decode(version[1])
    start = source[:200].lstrip().lower()
    if start.startswith(b"#!/usr/bin/env node"):
        raise CwError("it is the Node worker")
    raise CwError("it is an HTML page" if start.startswith(b"<") else f"it is not {FILE_NAME}")


def trial_run(source: bytes, beside: Path) -> None:
    """A file that is cut short may well parse, so it must also answer."""
    staged = beside.with_name(f".trial-{os.getpid()}.py")
    try:
        write_atomic(staged, source)
        ran = run(Program([base_python(), "-I", "-S", str(staged), "version", "--self-test"]), 30)
    finally:
        staged.unlink(missing_ok=True)
    if not ran.ok or ran.text != version_in(source):
        why = last_lines(ran.err, 1, 300) or "it printed no version, so it may be cut short"
        raise CwError(f"it fails a trial run: {why}")


def previous_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.previous")


def forget_bytecode(file: Path) -> None:
    for cached in file.parent.glob(f"__pycache__/{file.stem}.*"):  # Python trusts it by size and second alone
        cached.unlink(missing_ok=True)


def update_lock(file: Path) -> FileLock:
    return FileLock(file.with_name(f".{file.name}.lock"))


def replace_file(file: Path, source: bytes) -> None:
    """Swap atomically, keeping the old one. All is written before anything is replaced."""
    staged = file.with_name(f".{file.name}.new")
    with update_lock(file).holding(Cancel()):
        try:
            write_atomic(staged, source, stat.S_IMODE(file.stat().st_mode) if file.exists() else 0o755)
            if file.exists():
                write_atomic(previous_of(file), file.read_bytes(), 0o644)
            despite_readers(partial(os.replace, staged, file))
        finally:
            staged.unlink(missing_ok=True)
        forget_bytecode(file)


def roll_back(file: Path, only_from: bytes | None = None) -> str:
    """`only_from` keeps a second agent that meets the same bad version from going back any further."""
    with update_lock(file).holding(Cancel()):
        if only_from in (None, file.read_bytes()):
            if not previous_of(file).is_file():
                raise CwError("there is no earlier version to go back to", "get one with `cw update --from URL`")
            previous_of(file).chmod(stat.S_IMODE(file.stat().st_mode))
            despite_readers(partial(os.replace, previous_of(file), file))  # one step, which needs no room on the disk
            forget_bytecode(file)
        return version_in(file.read_bytes())


# ==== Being an agent ====
# uses: This system; Locks; Processes; Clone; All engines; Sandbox; Worktree; Stored state; Slot; Settings;
#       Hub frames; Leaving; Worker loop; Terminal; This program; Finding the hub and the key; An agent's clone;
#       Removing an agent; Replacing this file

RELOAD_EXIT = 75  # asks the supervisor of a Windows service to start the new version


class Launch(NamedTuple):
    """What a worker is started with. Between processes it goes by stdin, as an environment can be read from outside.

    An old version hands this to a new one at an update, so its fields only ever grow.
    """

    settings: Settings
    key: str
    quiet: bool = True
    trial: bool = False  # register as busy, and leave
    supervised: bool = False
    lock: int | None = None  # the descriptor of the folder's lock, which is held all through an update

    def to_line(self) -> bytes:
        return encode(json.dumps(write_record(self)) + "\n")

    @property
    def command(self) -> list[str]:
        return [*command_for(this_file()), "start", self.settings.folder.name, "--handover"]


def preflight(settings: Settings) -> Clone:
    """Raises CwError for settings with which no agent could work."""
    clone = Clone.open(Path(settings.repo))
    clone.need_origin()
    need_engine(settings.engines, settings.env)
    return clone


def serve(launch: Launch) -> int:
    """Be the agent, in this process. Returns RELOAD_EXIT if a new version should take over and could not here."""
    settings = launch.settings
    folder = settings.folder
    log = Log(folder, None if launch.quiet else say)
    withhold_keys(Path(settings.repo), settings, launch.key)
    clone = preflight(settings)
    for name in settings.engines:
        ENGINES[name].extra_args()  # an error in them should come now, and not in each task
    folder.create()
    way = None
    with holding(folder, launch.lock) as lock:
        try:
            with _undoing_refused_settings(folder):
                if launch.lock is None:
                    (folder / "worker.stop").unlink(missing_ok=True)
                _leave_other_clone(folder, lock, clone)
                save_settings(settings._replace(repo=str(clone.path)), log.warn)
                os.chdir(clone.path)  # a folder in use cannot be deleted on Windows, nor unmounted elsewhere
                way = _work_until_told(launch, Slot(folder, lock, clone, Sandbox(settings.grants()), log.warn), log)
            if way is Way.RELOAD and not launch.trial and lock.descriptor:
                SYSTEM.become(launch.command, launch._replace(lock=lock.descriptor).to_line(), lock.descriptor)
                return RELOAD_EXIT
        except CwError as error:
            Log(folder).error(str(error))  # not on the terminal too, where `main` says it
            raise
        finally:
            if settings.ephemeral and not (way and way.comes_back) and _may_vanish(folder, lock, log):
                os.chdir(Path.home())
                remove_agent(folder, lock)
    return 0


@contextmanager
def _undoing_refused_settings(folder: Folder) -> Iterator[None]:
    """A mistyped key must not replace one that has worked."""
    earlier = peek(folder / "start.json")
    began = iso_time(time.time())
    try:
        yield
    except HubRefusal:
        registered = read_state(folder).last_registered
        if earlier and registered and registered.at < began:
            write_atomic(folder / "start.json", encode(earlier))
        raise


def _leave_other_clone(folder: Folder, lock: FileLock, clone: Clone) -> None:
    """An agent's worktree and kept work live in one clone, and would be forgotten there."""
    old = clone_of(folder)
    if old and not is_inside(old.common, clone.common):
        if work := only_copies(folder, lock):
            problem = f"{folder.name} still has work in {old.path}: {'; '.join(work)}"
            raise CwError(problem, "give this agent another name")
        leave_clone(Worktree(folder, old, sandbox_of(folder)))


def _work_until_told(launch: Launch, slot: Slot, log: Log) -> Way | None:
    """Returns the way of leaving. RELOAD means that the new version has passed its trial."""
    slot.take_charge()
    log.info(f"cw {__version__} starts in {slot.clone.path}, for {launch.settings.hub}")
    worker = Worker(launch.settings, launch.key, slot, log)
    signalled = threading.Event()

    def exit_at_once() -> None:  # the journal has the work, and the next start saves it
        SYSTEM.exiting = True
        slot.tree.owner.end_all()
        os._exit(130)

    def on_signal(insistent: bool) -> None:
        worker.post(partial(worker.leave, Way.STOP, "a signal came"))
        in_thread(exit_at_once if insistent else signalled.set)

    on_stop_signals(on_signal)
    in_thread(partial(SYSTEM.listen, slot.folder, lambda: worker.post(worker.read_request)))
    is_trial_due = launch.trial
    while True:
        if is_trial_due:
            worker.leave(Way.RELOAD, "for a trial of a new version")
        worker.post(worker.read_request)
        way = worker.run()
        if way is not Way.RELOAD or launch.trial:
            break
        passed = _try_new_version(launch, slot.store, log)
        if signalled.is_set():
            way = Way.STOP
            break
        if passed and not (slot.folder / "worker.stop").exists():
            break
        is_trial_due = passed is None
        worker = Worker(launch.settings, launch.key, slot, log)
    log.info("stopped")
    return way


def _try_new_version(launch: Launch, store: Store, log: Log) -> bool | None:
    """Have the new file register as this agent, from a scratch folder. None if the hub is away, so nobody can tell."""
    settings = launch.settings._replace(api_key="", ephemeral=False)
    source = this_file().read_bytes()
    scratch = settings.folder / "trial"
    trial = Launch(settings, launch.key, trial=True)
    program = Program(trial.command, env={"CORTEX_WORKER_HOME": str(scratch)}, stdin=trial.to_line())
    ran = run(program, 2 * NETWORK_TIMEOUT_S)
    remove_tree(scratch)
    error = None
    if not ran.ok:
        try:
            open_hub_socket(settings.hub, launch.key, f"doctor-{random_hex(3)}").sock.close()
        except CwError:
            return None
        error = f"the new version cannot register ({one_line(last_lines(ran.why, 2, 600), 300)})"
        with suppress(CwError):
            error += f"; went back to v{roll_back(this_file(), source)}"
        log.warn(error)
    store.try_to_save(store.state._replace(reload=Reload(time.time(), error)))
    return not error


def _may_vanish(folder: Folder, lock: FileLock, log: Log) -> bool:
    """An ephemeral agent's folder goes only when nothing in it is the last copy."""
    try:
        work = only_copies(folder, lock)
        if work and (clone := clone_of(folder)):
            Slot(folder, lock, clone, sandbox_of(folder), log.info).push_stranded(Cancel())
            work = only_copies(folder, lock)
    except (CwError, OSError) as error:
        work = [explain(error)]
    if work:
        log.warn(f"{folder.path} stays, as it holds: {'; '.join(work)}")
    return not work


# ==== Starting in the background ====
# uses: This system; Processes; Service managers; Clone; Stored state; Slot; Settings; The hub's project; Terminal;
#       Finding the hub and the key; Removing an agent; Being an agent

START_WAIT_S = 20.0


class _Start:
    """Watches an agent that is being started in the background, and tells the truth about it."""

    def __init__(self, folder: Folder) -> None:
        """Make it before the start."""
        self.folder = folder
        self.stamp_before = file_stamp(folder / "state.json")
        self.log_size = file_size(folder / "worker.log")
        self.state = State()

    def _has_settled(self) -> bool:
        with suppress(CwError, OSError):
            if file_stamp(self.folder / "state.json") != self.stamp_before:
                self.state = read_state(self.folder)
        state = self.state
        # After a rollback the agent is of another version, which may never ask the hub about its repository.
        is_checked = state.repository_known is not None or state.version != __version__
        has_answer = state.link is LinkState.RECONNECTING or (state.link is LinkState.CONNECTED and is_checked)
        return state.pid == pid_in(self.folder) and has_answer

    def _last_words(self) -> str:
        logged = decode((read_bytes(self.folder / "worker.log", 2 * AGENT_LOG_LIMIT) or b"")[self.log_size :])
        errors = re.findall(r"(?m)^\S+ ERROR (.*)", logged)
        said = errors[-1] if errors else last_lines(logged, 5, 1000).removeprefix("cw: ")
        return said.replace("; fix: ", "\nfix: ")

    def report(self, exit_code: Callable[[], int | None]) -> None:
        """Wait for it. Raises CwError if it did not start."""
        folder = self.folder
        wait_until(lambda: self._has_settled() or exit_code() is not None, START_WAIT_S)
        code = exit_code()
        log = f"log: {folder / 'worker.log'}"
        about = f"{folder.name} is running (pid {pid_in(folder)})"
        if code == 0:
            say(f"{folder.name} has already finished")
        elif code or not running_in(folder):
            failure = HubRefusal if code == HubRefusal.exit_code else CwError
            raise failure(self._last_words() or f"{folder.name} did not start; {log}")
        elif self.state.link is LinkState.CONNECTED:
            say(f"{about}, connected to the hub\n{log}")
            if self.state.not_ready:
                warn(f"it takes no task: {'; '.join(self.state.not_ready)}")
            elif self.state.repository_known is False:
                warn(str(unknown_repository(Clone.open(Path(self.state.repo)).origin_url)))
        else:
            why = self.state.link_error or "no answer yet"
            say(f"{about}, but the hub is unreachable, and it keeps trying: {why}\n{log}", "yellow")


def start_daemon(launch: Launch) -> None:
    import subprocess

    folder = launch.settings.folder
    folder.create()
    with holding(folder):  # for the error, if it is running already
        start = _Start(folder)
    with open_private(folder / "worker.log", "ab") as log:
        stderr = subprocess.PIPE if launch.settings.ephemeral else log  # one that is refused takes its log with it
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": stderr}
        child: Any = SYSTEM.spawn_detached(launch.command, env=inheritable_environment(), cwd=Path.home(), **streams)
    with suppress(OSError), child.stdin:
        child.stdin.write(launch._replace(quiet=True, lock=None).to_line())
    try:
        start.report(child.poll)
    except CwError as error:
        if child.stderr and child.poll() and (said := decode(child.stderr.read()).strip()):
            raise type(error)(said.removeprefix("cw: ")) from None
        raise


def start_in_background(launch: Launch) -> None:
    """As a service, if the agent has one."""
    folder = launch.settings.folder
    if not service_receipt(folder):
        start_daemon(launch)
        return

    def exit_code() -> int | None:
        text = peek(folder / "service.exit")
        return int(text) if text else None

    save_settings(launch.settings, warn)
    (folder / "service.exit").unlink(missing_ok=True)
    start = _Start(folder)
    SERVICE_MANAGER(folder).start()
    start.report(exit_code)


def saved_launch(settings: Settings) -> Launch:
    return Launch(settings, find_key(settings.api_key, settings.hub, Path(settings.repo)).key)


def settings_to_restart(folder: Folder) -> Settings:
    fix = f"start it anew with `cw start {folder.name} -d --hub URL`"
    try:
        saved = read_settings(folder)
    except Damaged as damage:
        raise CwError(damage.set_aside(), fix) from None
    if not saved:
        raise CwError(f"{folder.name} has no saved settings", fix)
    return saved


# ==== cw start ====
# uses: Remote addresses; All engines; Stored state; Settings; Declaring commands; Shared flags; Choosing the agent;
#       Finding the hub and the key; An agent's clone; Being an agent; Starting in the background


def _settings_to_start(args: Args) -> Settings:
    choice = Choice.of(args)
    settings = fresh_settings(args, choice.agent or default_agent_id(choice))
    if choice.repo or not all(hub.is_ours for hub in hub_sources(choice.hub, choice.repo_path, [])):
        return settings
    with suppress(Damaged):  # a bare start of a known agent starts it as before
        if saved := read_settings(settings.folder):
            before = with_flags(with_sandbox_variables(saved), args)._replace(env={**saved.env, **settings.env})
            return before._replace(api_key=choice.key, key_borrowed=False) if choice.key else before
    return settings


def _launch_from_flags(args: Args) -> Launch:
    if as_text(args.agent).isdigit():
        raise UsageError("an agent's name cannot be a number, as numbers stand for the agents in `cw ls`")
    choice = Choice.of(args)
    settings = _settings_to_start(args)
    repo = Path.home() if is_url(choice.repo) else preflight(settings).path
    need_engine(settings.engines, settings.env)
    hub = find_hub(choice.hub, repo, settings.hub).url
    found = find_key(settings.api_key, hub, repo)
    if found.is_ours:  # it is saved, as the agent that it came from may be removed
        own = read_settings(settings.folder) if Path(found.source).parent == settings.folder.path else None
        settings = settings._replace(api_key=found.key, key_borrowed=own.key_borrowed if own else True)
    if is_url(choice.repo):
        repo = clone_into(settings.folder, choice.repo)
    quiet = os.environ.get("CORTEX_WORKER_DAEMON") == "1"
    return Launch(settings._replace(hub=hub, repo=str(repo)), found.key, quiet)


@command(
    "start",
    "connect an agent to a hub and take tasks",
    "cw start -d --hub https://hub.example.com",
    Flag("agent", "a name for the agent (default: HOST-REPOSITORY)"),
    DAEMON,
    AGENT_ID,
    REPO,
    *AGENT_SETTINGS,
    Flag("--ephemeral", "keep the key off the disk, and remove the agent's folder on exit"),
    Flag("--handover", argparse.SUPPRESS),
)
def cmd_start(args: Args) -> int:
    launch = read_record(Launch, parse_json(sys.stdin.buffer.readline())) if args.handover else _launch_from_flags(args)
    if not args.daemon:
        code = serve(launch)
        if code != RELOAD_EXIT or launch.supervised:
            return code
    start_daemon(launch)
    return 0


# ==== cw stop and restart ====
# uses: This system; Processes; Service managers; Stored state; Slot; Settings; Leaving; Terminal;
#       Declaring commands; Shared flags; Choosing the agent; Finding the hub and the key; Removing an agent;
#       Being an agent; Starting in the background

STOP_WAIT_S = 90.0


def _clear_up_after_crash(folder: Folder) -> None:
    if service_receipt(folder):
        SERVICE_MANAGER(folder).cancel_restart()
    with suppress(CwError), holding(folder):
        Owner(folder).end_survivors()


def _wait_for_end(folder: Folder, pid: int, timeout: float) -> bool:
    """Returns whether it had to be killed."""

    def is_gone() -> bool:
        if not running_in(folder):
            return True
        was_read = not (folder / "worker.stop").exists()
        return bool(pid) and was_read and pid_in(folder) not in (0, pid)  # a service manager has started another

    if wait_until(is_gone, timeout):
        return False
    SYSTEM.kill(pid_in(folder))
    if not wait_until(is_gone, 5):
        which_one = f"process {pid}" if pid else f"the process that holds {agent_lock(folder).path}"
        raise CwError(f"{folder.name} does not end", f"end {which_one} yourself")
    Owner(folder).end_survivors()
    return True


def stop_agent(folder: Folder, way: Way) -> str:
    """Returns what happened, in a few words."""
    runner = running_in(folder)
    pid = pid_in(folder)
    if not runner:
        if pid and not folder.is_run_slot:
            _clear_up_after_crash(folder)
        return "is not running"
    if folder.is_run_slot:
        raise CwError(f"{folder.name} is a `cw run` in progress", "stop it with Ctrl-C in its terminal")
    if runner is Runner.NODE and not way.is_at_once:
        fix = "wait until it is idle, or leave out --drain"
        raise CwError(f"{folder.name} is a Node worker, which cannot drain", fix)
    with suppress(CwError):
        if not way.is_at_once and (task := read_state(folder).task):
            say(f"{folder.name} first finishes {task.key}")
    send_request(folder, way)
    was_killed = _wait_for_end(folder, pid, STOP_WAIT_S if way.is_at_once else math.inf)
    if not running_in(folder):
        for name in ("worker.stop", "worker.pid"):
            (folder / name).unlink(missing_ok=True)
    result = "did not stop in time and was killed; its next start saves any work" if was_killed else "stopped"
    with suppress(CwError):
        if runner is Runner.CW and read_state(folder).outbox:
            result += "; the hub was away, and hears of its last task at the next start"
    return result


def stop_agents(folders: Sequence[Folder], way: Way) -> int:
    return for_each(folders, lambda folder: say(f"{folder.name} {stop_agent(folder, way)}"))


@command("stop", "stop an agent, handing its task back", "cw stop --all --drain", AGENT, ALL, DRAIN)
def cmd_stop(args: Args) -> int:
    choice = Choice.of(args)
    if args.all or not (choice.agent or agent_folders()):
        folders = list(filter(running_in, agent_folders()))
    else:
        folders = [choose_agent(choice)]
    if not folders:
        say("no agent is running")
    return stop_agents(folders, Way.DRAIN if args.drain else Way.STOP)


@contextmanager
def relaunching(folder: Folder, way: Way, undo: Callable[[], bool]) -> Iterator[None]:
    """Stop an agent for the block to start it anew. If that fails, `undo` the change, and start it as it was.

    `undo` returns whether there was anything to go back to.
    """
    was_running = running_in(folder)
    try:
        stop_agent(folder, way)
        yield
    except CwError:
        if undo() and was_running and not running_in(folder):
            warn("going back to the saved settings")
            with suppress(CwError):
                start_in_background(saved_launch(settings_to_restart(folder)))
        raise


def _restarted_settings(saved: Settings, args: Args) -> Settings:
    choice = Choice.of(args)
    if choice.repo and choice.repo_path != Path(saved.repo):
        raise CwError("an agent's worktree and kept work belong to one repository", "start another agent for that one")
    settings = with_flags(saved, args)._replace(hub=find_hub(choice.hub, Path(saved.repo), saved.hub).url)
    # One hub's key must not be shown to another, and an ephemeral agent has saved none.
    if args.api_key or settings.hub != saved.hub or (saved.ephemeral and not saved.api_key):
        return settings._replace(api_key=choice.key, key_borrowed=False)
    return settings


def _restart_agent(folder: Folder, args: Args) -> None:
    saved = settings_to_restart(folder)
    settings = _restarted_settings(saved, args)
    launch = saved_launch(settings)
    if not service_receipt(folder):  # a service has a PATH of its own
        preflight(settings)

    def undo() -> bool:  # a mistyped flag must not cost the settings, or the task
        if settings == saved or saved.ephemeral:
            return False
        save_settings(saved, warn)
        return True

    with relaunching(folder, Way.DRAIN_RESTART if args.drain else Way.RESTART, undo):
        start_in_background(launch)


@command(
    "restart",
    "restart an agent in the background, with its saved settings",
    "cw restart 1 --engines claude,codex",
    AGENT,
    ALL,
    DRAIN,
    *AGENT_SETTINGS,
)
def cmd_restart(args: Args) -> int:
    if args.all:
        folders = [folder for folder in agent_folders() if (folder / "start.json").exists()]
    else:
        folders = [choose_agent(Choice.of(args))]
    if not folders:
        raise CwError("no agent has saved settings", known_agents())
    SYSTEM.outlive_terminal()  # or closing it during a long drain would leave the agents stopped
    return for_each(folders, partial(_restart_agent, args=args))


# ==== cw ls and status ====
# uses: Kept work; Stored state; Slot; Settings; Trying the sandbox; Terminal; Declaring commands; Shared flags;
#       Choosing the agent


class _AgentView:
    """What the commands show of one folder. Its files may be damaged, and its agent may be running."""

    def __init__(self, folder: Folder, exact: bool) -> None:
        """Unless `exact`, git is asked for kept work only if the state says that there may be some."""
        self.folder = folder
        self.damage = [f"{folder / name} was set aside" for name in os.listdir(folder.path) if ".json.damaged-" in name]
        self.state = self._read(read_state) or State()
        self.settings = self._read(read_settings)
        self.runner = running_in(folder)
        self.pid = pid_in(folder)
        self.live = self.state if self.runner else State()  # what is true only while it runs
        self.repo = self.settings.repo if self.settings else self.state.repo
        clone_path = Path(self.repo) if self.repo else None
        self.kept = list_kept(folder, clone_path) if exact or self.state.kept else []
        if self.state.work and not self.live.task and (not self.runner or self.live.not_ready):
            self.kept.append(Kept(str(folder.worktree), KeptKind.WORKTREE, self.state.work.task.id))

    def _read(self, reader: Callable[[Folder], T]) -> T | None:
        try:
            return reader(self.folder)
        except CwError as error:
            self.damage.append(error.message)
            return None

    @property
    def agent_id(self) -> str:
        return self.settings.agent_id if self.settings else self.folder.name

    @property
    def engines(self) -> Sequence[str]:
        return self.settings.engines if self.settings else ()

    @property
    def resting(self) -> dict[str, str]:
        return {name: iso_time(until) for name, until in self.state.resting.items() if as_number(until) > time.time()}

    def _task_json(self, task: RunningTask) -> Json:
        shown = {key: value for key, value in write_record(task).items() if key != "since"}
        return {**shown, "startedAt": iso_time(task.since), "seconds": round(max(0, time.time() - task.since), 1)}

    def to_json(self) -> Json:
        state = self.state
        live = self.live
        return {
            "name": self.folder.name,
            "agentId": self.agent_id,
            "running": bool(self.runner),
            "pid": self.pid if self.pid and self.runner else None,
            "stalePid": self.pid if self.pid and not self.runner else None,
            "worker": self.runner and self.runner.value,
            "version": live.version,
            "link": live.link and live.link.value,
            "linkError": live.link_error,
            "leaving": live.leaving,
            "refused": state.refused,
            "notReady": live.not_ready,
            "sandbox": state.sandbox,
            "task": live.task and self._task_json(live.task),
            "activeTaskId": state.active_task_id,
            "engines": self.engines,
            "resting": self.resting,
            "signedOut": live.signed_out,
            "kept": [kept.to_json() for kept in self.kept],
            "unconfirmed": [{"type": frame["type"], "taskId": frame["taskId"]} for frame in state.outbox],
            "lastRegistered": state.last_registered and write_record(state.last_registered),
            "repo": self.repo or None,
            "hub": self.settings and self.settings.hub,
            "service": os.path.exists(self.folder / "service.json"),
            "damaged": self.damage,
            "log": str(self.folder / "worker.log"),
        }

    def state_text(self) -> str:
        if not self.runner:
            return "stopped"
        parts = [f"running (pid {self.pid})" if self.pid else "running"]
        if self.live.not_ready:
            parts.append("not ready")
        if self.live.link:
            parts.append(self.live.link.value)
        if self.live.leaving:
            parts.append("leaving")
        if self.runner is Runner.NODE:
            parts.append("Node worker")
        return ", ".join(parts)

    def task_text(self, width: int) -> str:
        task = self.live.task
        if not task:
            return self.state.active_task_id or ""
        return f"{task.key} {shorten(task.title, width)} ({task.step}, {span_text(time.time() - task.since)})"

    def remarks(self) -> Iterator[tuple[str, str]]:
        """What a person should know beyond the table, as labels and texts."""
        yield from (("damaged", text) for text in self.damage)
        if self.live.link_error:
            yield "link", self.live.link_error
        if self.state.refused:
            yield "refused", self.state.refused
        yield from (("not ready", text) for text in self.live.not_ready)
        if unconfined_notice(self.live.sandbox) and self.settings and self.settings.sandbox == "auto":
            yield "no sandbox", str(self.live.sandbox)
        for name, why in self.live.signed_out.items():
            if f"{name}: {why}" not in self.live.not_ready:
                yield "signed out", f"{name}: {why}"
        for name, until in self.resting.items():
            yield "resting", f"{name} until {until[:16].replace('T', ' ')} UTC"
        yield from (("kept work", kept.describe()) for kept in self.kept)


def _list_agents(as_json: bool) -> int:
    views = [_AgentView(folder, exact=False) for folder in all_folders()]
    agents = dict(enumerate((view for view in views if not view.folder.is_run_slot), 1))
    if as_json:
        say_json([{**view.to_json(), "number": number} for number, view in agents.items()])
        return 0
    rows = [["#", "AGENT", "STATE", "TASK", "ENGINES", "REPO"]]
    for number, view in agents.items():
        cells = (view.folder.name, view.state_text(), view.task_text(30), ",".join(view.engines), view.repo)
        rows.append([str(number), *(" ".join(plain(cell or "-").split()) for cell in cells)])
    if agents:
        say_table(rows)
    lines = [f"{view.folder.name}: {label}: {text}" for view in views for label, text in view.remarks()]
    if remarks := joined("\n", *lines, undeletable_notice()):
        say(f"\n{remarks}", "yellow")
    if agents:
        say("\nMore: cw status|logs|tail|history|stop|restart AGENT (its name or number)", "dim")
    else:
        say(f"No agents yet: {known_agents()}.", "dim")
    return 0


@command("ls", "list the agents of this machine", "cw ls --json", JSON)
def cmd_ls(args: Args) -> int:
    return _list_agents(args.json)


def _status_rows(view: _AgentView) -> Iterator[tuple[str, str]]:
    yield "agent id", view.agent_id
    stale = f" (stale pid file: {view.pid})" if view.pid and not view.runner else ""
    yield "state", view.state_text() + stale
    task_id = view.live.task.id if view.live.task else ""
    yield "active task", joined(": ", task_id, view.task_text(200)) or "none"
    yield from view.remarks()
    for frame in view.state.outbox:
        yield "unconfirmed", f"{frame['type']} for {frame['taskId']}"
    if last := view.state.last_registered:
        yield "last registered", f"{last.at} (hub {last.hub_version}, project {last.project_id or 'none'})"
    else:
        yield "last registered", "never"
    yield "log", str(view.folder / "worker.log")
    if view.live.version:
        yield "version", view.live.version


@command("status", "show one agent", "cw status 1", AGENT, JSON)
def cmd_status(args: Args) -> int:
    name = Choice.of(args).agent
    if not name:
        return _list_agents(args.json)
    view = _AgentView(find_agent(name), exact=True)
    if args.json:
        say_json(view.to_json())
    else:
        say("\n".join(f"{label + ':':<17}{text}" for label, text in _status_rows(view)))
    return 0


# ==== cw history ====
# uses: Outcomes; History; Terminal; Declaring commands; Shared flags; Choosing the agent

_STATUS_COLOURS = {Status.COMPLETED.value: "green", Status.FAILED.value: "red"}


def _say_attempt(folder: Folder, attempt: PastAttempt) -> None:
    when = attempt.started_at[:16].replace("T", " ")
    say(f"{when} UTC  {attempt.status}  {attempt.key}: {attempt.title}", _STATUS_COLOURS.get(attempt.status, "yellow"))
    who = "cw run" if folder.is_run_slot else folder.name
    steps = ", ".join(f"{name} {span_text(seconds)}" for name, seconds in attempt.steps.items())
    usage = attempt.usage.describe() if any(attempt.usage) else ""
    facts = joined("; ", f"{who}, {attempt.engine}, attempt {attempt.attempt}", steps, usage)
    for line in filter(None, [facts, one_line(attempt.error, 200), attempt.link or attempt.branch]):
        say(f"    {line}")


@command(
    "history",
    "list recent tasks",
    "cw history 1 -n 5",
    AGENT,
    Flag("-n --limit", "how many to show (default: 20)", "N", checked(int, as_number, "a number above 0")),
    JSON,
)
def cmd_history(args: Args) -> int:
    name = Choice.of(args).agent
    limit = args.limit or 20
    attempts = read_history([find_agent(name)] if name else all_folders(), newest=limit)[-limit:]
    if args.json:
        say_json([{**attempt.to_json(), "agent": folder.name} for folder, attempt in attempts])
    elif not attempts:
        say("No tasks yet.")
    else:
        for folder, attempt in attempts:
            _say_attempt(folder, attempt)
    return 0


# ==== cw logs and tail ====
# uses: Terminal; Declaring commands; Shared flags; Choosing the agent

FOLLOW_EVERY_S = 0.25


class _Follower:
    """Reads the whole lines that are added to a log, across a rotation. Windows cannot rotate one that is open."""

    def __init__(self, path: Path, lines: int) -> None:
        self.path = path
        self.lines = lines  # how many old ones to begin with; 0 for all
        self.offset = max(0, file_size(path) - lines * 4 * KIB) if lines else 0
        self.backup = self._backup_stamp()
        self.inode = file_stamp(path)[3:]

    def _backup_stamp(self) -> list[int]:
        return file_stamp(Path(f"{self.path}.1"))

    def _rest_of(self, path: Path) -> bytes:
        with suppress(OSError), open(path, "rb") as file:
            file.seek(self.offset)
            data = file.read()
            return data[: data.rfind(b"\n") + 1]
        return b""

    def read(self) -> str:
        rotated = b""
        backup = self._backup_stamp()
        if backup != self.backup:
            self.backup = backup
            if backup[3:] != self.inode:  # it is not the file that we were reading, which has gone too
                self.offset = 0
            rotated = self._rest_of(Path(f"{self.path}.1"))
            self.offset = 0
        self.inode = file_stamp(self.path)[3:]
        added = self._rest_of(self.path)
        self.offset += len(added)
        text = decode(rotated + added)
        if self.lines and text:
            text = last_lines(text, self.lines, MIB) + "\n"
        self.lines = 0
        return text


def _follow(newest: Callable[[], Path | None], lines: int, keep_on: bool, is_headed: bool, nothing: str) -> int:
    follower = None
    on_stop_signals(raise_interrupt)
    with suppress(KeyboardInterrupt):
        if not newest():
            say(nothing)
        while True:
            path = newest()
            text = follower.read() if follower else ""
            if path and (not follower or follower.path != path):
                follower = _Follower(path, 0 if follower else lines)
                if is_headed:
                    text += f"==> {path} <==\n"
                text += follower.read()
            if (text and not say(text, end="")) or not keep_on:
                break
            time.sleep(FOLLOW_EVERY_S)
    return 0


@command("logs", "show an agent's log", "cw logs 1 -f", AGENT, FOLLOW)
def cmd_logs(args: Args) -> int:
    choice = Choice.of(args)
    if not choice.agent and not agent_folders():
        say("No agents yet, so no log.")
        return 0
    path = choose_agent(choice) / "worker.log"
    nothing = f"No log yet at {path}."
    return _follow(lambda: path if path.exists() else None, 200, args.follow, is_headed=False, nothing=nothing)


@command("tail", "show the latest task's transcript", "cw tail 1 -f", AGENT, FOLLOW)
def cmd_tail(args: Args) -> int:
    choice = Choice.of(args)
    folders = [choose_agent(choice)] if choice.agent or agent_folders() else all_folders()

    def newest() -> Path | None:
        return max((path for folder in folders for path in task_logs(folder)), key=file_stamp, default=None)

    return _follow(newest, 40, args.follow, is_headed=True, nothing="No task has run yet.")


# ==== Rehearsal ====
# uses: Processes; Clone; Origin; Profile; Kinds of project; Installs; Outcomes; A task's git folder; Sandbox;
#       Worktree; Job; Setup; A project's plan; Slot; Probes; Terminal


def check_stamps() -> Path:
    return Path.home() / ".cortex" / "check"


def _fingerprint(clone: Clone, commit: str, findings: Sequence[Finding]) -> str:
    """Everything on which the result of setup depends, tool versions included."""
    inputs = []
    for entry in clone.git.entries("ls-tree", "-r", "-z", commit):
        path = entry.partition("\t")[2]
        if is_install_input(path) or re.search(r"lefthook|\.husky/|\.githooks/", path):
            inputs.append(entry)
    tools = [(found.name, found.detail) for found in findings if found.name in TOOLS and found.name != "gh"]
    return digest(inputs, tools, os.environ.get("CORTEX_SETUP_CMD"), os.environ.get("CORTEX_TEST_CMD"))


def _untested_warning(root: Path, why: str) -> Finding:
    """It suggests only a command that is there."""
    builds = {"./gradlew test": "gradlew", "./mvnw test": "mvnw", "mvn test": "pom.xml", "gradle test": "build.gradle"}
    found = [
        line for line, file in builds.items() if (root / file).exists() and (line[0] == "." or which(line.split()[0]))
    ]
    example = json.dumps({"worker": {"testCommand": found[0] if found else "YOUR COMMAND"}}, indent=2)
    return Finding(Level.WARN, "tests", f"{why}, so tasks go untested", f"put yours in {PROFILE_PATH}:\n{example}")


def _finding_of(name: str, result: StepResult, seconds: float, is_guess: bool) -> Finding:
    """A guess that fails keeps no agent from working."""
    level = Level.WARN if is_guess else Level.FAIL
    line = f"{result.command} (guessed)" if is_guess else result.command
    if not result.failure:
        return Finding(Level.OK, name, f"{line} passed in {span_text(seconds)}")
    if result.refusal:
        return Finding(level, name, f"{line} failed: {result.refusal.message}", result.refusal.fix)
    detail = joined("\n", f"{line} failed ({result.failure})", last_lines(result.output, 40, 8000))
    return Finding(level, name, detail, f"make it pass in a fresh clone, or change it in {PROFILE_PATH}")


def _rehearse_steps(job: Job, commit: str, to_stderr: bool) -> list[Finding]:
    tree = job.tree
    plan = Plan(tree, commit, load_profile(tree.path))
    findings = []

    def timed(name: str, run_line: Callable[[str], StepResult], line: str) -> StepResult:
        say(f"• {name}: {line}", to_stderr=to_stderr)
        began = time.monotonic()
        result = run_line(line)
        is_guess = bool(plan.setup_guess) if name == "setup" else plan.is_guessed
        findings.append(_finding_of(name, result, time.monotonic() - began, is_guess))
        return result

    if tree.clone.signs(tree.config):
        tree.clone.make_commit(commit, [], b"check", fallback_identity(tree.config), sign=True)
    if plan.set_up(job, Setup(tree), commit, partial(timed, "setup", partial(job.run_line, SETUP))).failure:
        return findings
    for command in plan.test_commands:
        result = timed("tests", partial(job.run_tests, profile=plan.profile, is_guess=plan.is_guessed), command)
        if not plan.is_guessed or (not result.ran_nothing and (result.failing or not result.failure)):
            return findings
        if not result.failure:
            findings[-1] = Finding(Level.WARN, "tests", f"{command} (guessed) runs no test")
    why = "no guess works" if plan.test_commands else "no test command is set"
    return [*findings, _untested_warning(tree.path, why)]


def _rehearse(clone: Clone, sandbox: Sandbox, base: str, commit: str, to_stderr: bool) -> list[Finding]:
    """Run setup and tests as a task would, in a temporary worktree."""
    folder = Folder(f".check-{random_hex(4)}")
    tree = Worktree(folder, clone, sandbox)
    transcript = Transcript(None, tree.path, echo=lambda text: say(text, "dim", to_stderr))
    job = Job(tree, transcript, REHEARSAL_TIMEOUT_S, task_variables("check", "check", "check"))
    try:
        tree.owner.take_charge()
        tree.look_at_clone()
        tree.check_out([commit], Names(base=base, base_commit=commit), job.stop_work)
        return _rehearse_steps(job, commit, to_stderr)
    except CwError as error:
        return [Finding(Level.FAIL, "rehearsal", error.message, error.fix)]
    finally:
        tree.owner.end_all()
        leave_clone(tree)
        remove_tree(folder.path)


def rehearse(
    clone: Clone, sandbox: Sandbox, findings: Sequence[Finding], if_changed: bool, to_stderr: bool
) -> Iterator[Finding]:
    import hashlib

    base = Origin(clone).default_branch()
    commit = clone.git.resolve(f"refs/remotes/origin/{base}")
    if not commit:
        lacking = "its default branch has not been fetched"
        if not clone.origin_url:
            lacking = "there is none, and `cw start` needs one"
        yield Finding(Level.WARN, "origin", f"{lacking}; HEAD is rehearsed", "push to a remote named origin, and fetch")
        commit = clone.git.resolve("HEAD")
    if not commit:
        raise CwError("this repository has no commit to rehearse", "commit and push something first")
    committed = decode(clone.git.run("cat-file", "blob", f"{commit}:{PROFILE_PATH}").out).lstrip("\ufeff")
    if peek(clone.path / PROFILE_PATH).split() != committed.split():
        detail = "this clone's differs from the origin's, which tasks use"
        yield Finding(Level.WARN, "profile", detail, "commit and push it, or pull")
    stamp = check_stamps() / f"{hashlib.sha256(os.fsencode(os.path.realpath(clone.path))).hexdigest()[:16]}.json"
    fingerprint = digest(_fingerprint(clone, commit, findings), sandbox.grants, sandbox.status)
    with suppress(ValueError):
        if if_changed and as_dict(read_json(stamp)).get("fingerprint") == fingerprint:
            yield Finding(Level.OK, "rehearsal", "skipped: nothing has changed since it last passed")
            return
    stamp.unlink(missing_ok=True)
    results = _rehearse(clone, sandbox, base, commit, to_stderr)
    if not has_failure(results):
        make_private_folder(stamp.parent)
        write_json(stamp, {"fingerprint": fingerprint, "at": iso_time(time.time())})
    yield from results


# ==== cw check ====
# uses: Processes; Installing programs; Clone; All engines; Sandbox; Settings; Probes; Trying the sandbox; Terminal;
#       Declaring commands; Shared flags; Choosing the agent; Finding the hub and the key; Rehearsal


def _survey(clone: Clone, settings: Settings) -> list[Finding]:
    prober = Prober(clone.path)
    project, engines = together(
        partial(prober.project, clone, with_warnings=True),
        partial(prober.engines, settings.engines, prober.engine_version, prober.engine_login),
    )
    present = [found for found in engines if found[0].is_ok]
    # Nobody needs all four. One that is missing is named only if it was asked for, or if there is no other.
    shown = present if present and len(engines) == len(ENGINES) else engines
    findings = [finding for found in shown for finding in found]
    if len(engines) > 1:  # it is not for us to choose which to install
        findings = [finding._replace(install=()) for finding in findings]
    return [*project, *findings, engines_finding(engines)]


def _write_python_shims() -> None:
    for name, content in INSTALLER.python_shims().items():
        shim = user_bin() / name
        if not shim.exists() or SHIM_MARK in peek(shim):
            shim.parent.mkdir(parents=True, exist_ok=True)
            write_atomic(shim, content, 0o755)


def _run_installer(argv: Sequence[str]) -> None:
    say(f"$ {' '.join(argv)}", to_stderr=True)
    ran = run(Program(argv, Path.home()), REHEARSAL_TIMEOUT_S, out=Lines(partial(say, colour="dim", to_stderr=True)))
    if not ran.ok:
        warn(f"that failed ({ran.why})")
    INSTALLER.refresh_path()


def _install_missing(findings: Sequence[Finding], yes: bool) -> bool:
    """Offer the installs that need no sudo. Returns whether any was tried."""
    distinct = dict.fromkeys(tuple(found.install) for found in findings if found.install)
    commands = sorted(distinct, key=lambda argv: argv[0] == "npm")  # last, as npm may be among the others
    if not commands:
        return False
    say("\n  ".join(["These can be installed now:", *map(" ".join, commands)]), to_stderr=True)
    agreed = yes or ask("Install them?", default=True)
    if agreed is None:
        say("There is no terminal to ask on, so nothing is installed. Give -y to install.", to_stderr=True)
    if not agreed:
        return False
    for argv in commands:
        if argv == PYTHON_SHIMS:
            _write_python_shims()
        else:
            _run_installer(argv)
    return True


def check_machine(settings: Settings, yes: bool, if_changed: bool, as_json: bool) -> int:
    clone = Clone.open(Path(settings.repo))
    withhold_keys(clone.path, settings)
    on_stop_signals(raise_interrupt)
    findings = say_findings(_survey(clone, settings), as_json)
    if _install_missing(findings, yes):
        say("Looking again. If a new tool is still not found, open a new terminal.", to_stderr=True)
        findings = say_findings(_survey(clone, settings), as_json)
    sandbox = Sandbox(settings.grants("" if settings.hub else "cw check"))
    findings += say_findings([sandbox_finding(sandbox, clone, settings.engines)], as_json)
    if not has_failure(findings):
        findings += say_findings(rehearse(clone, sandbox, findings, if_changed, as_json), as_json)
    return conclude(findings, as_json, "This machine is ready.", "This machine is not ready: mend what is marked ✗.")


@command(
    "check",
    "see whether this machine can do the project's tasks",
    "cw check -y",
    AGENT,
    YES,
    Flag("--if-changed", "skip the rehearsal if nothing has changed since it passed"),
    JSON,
    REPO,
    ENGINES_FLAG,
    *SANDBOX_SETTINGS,
)
def cmd_check(args: Args) -> int:
    return check_machine(settings_to_inspect(args), args.yes, args.if_changed, args.json)


# ==== cw update ====
# uses: Network; Stored state; Slot; Leaving; Terminal; This program; Declaring commands; Shared flags;
#       Choosing the agent; Finding the hub and the key; Replacing this file; Starting in the background;
#       cw stop and restart

OPERATOR_PAGE = "docs/serving.md"


def _first_release_among(urls: Sequence[str], problems: list[str]) -> tuple[bytes, str]:
    for url in urls:
        try:
            source = download(url, DOWNLOAD_TIMEOUT_S)
            version_in(source)
            return source, url
        except CwError as error:
            problems.append(f"{url}: {error.message}")
    fix = f"check --hub and the network, set CORTEX_WORKER_URL, or have the operator serve the file ({OPERATOR_PAGE})"
    raise CwError("\n  ".join([f"no source has {FILE_NAME}, so nothing was changed:", *problems]), fix)


def fetch_release(hub: str, repo: Path) -> tuple[bytes, str]:
    """The file from the first of the usual sources that has it, and its address. `hub` may be empty."""
    remembered = os.environ.get("CORTEX_WORKER_URL", "").strip() or peek(source_file()).strip()
    urls = [remembered] if remembered else []
    problems = []
    try:
        base = find_hub(hub, repo).url
        urls += [base + route for route in HUB_ROUTES]
    except CwError as error:
        problems.append(error.message)
    return _first_release_among(urls, problems)


def _move_agent_over(folder: Folder, asked_at: float, source: bytes) -> None:
    """Ask a running agent to try the new file once it is idle. If it is idle now, wait for that."""

    def trial() -> Reload | None:
        reload = read_state(folder).reload
        return reload if reload and reload.at > asked_at else None

    def is_back() -> bool:
        return bool(running_in(folder)) and read_state(folder).link is LinkState.CONNECTED

    before = read_state(folder)
    send_request(folder, Way.RELOAD)
    if before.task or before.link is not LinkState.CONNECTED or not wait_until(trial, 3 * NETWORK_TIMEOUT_S):
        say(f"{folder.name} moves over once it is idle and connected")
        return
    error = (trial() or Reload()).error
    if not wait_until(is_back, START_WAIT_S):
        error = f"it did not come back; went back to v{roll_back(this_file(), source)}"
        with relaunching(folder, Way.RESTART, undo=lambda: False):
            start_in_background(saved_launch(settings_to_restart(folder)))
    if error:
        raise CwError(f"{folder.name} stays as it was: {error}", f"see `cw logs {folder.name}`")
    say(f"{folder.name} runs v{read_state(folder).version}")


def _update(file: Path, source: bytes, url: str, only_look: bool) -> None:
    if source == file.read_bytes():
        say(f"already v{__version__}")
    elif only_look:
        say(f"v{version_in(source)} is available at {url}; this is v{__version__}")
    else:
        try:
            trial_run(source, file)
        except CwError as error:
            raise CwError(f"refused {url}: {error}; nothing was changed", "tell whoever serves that file") from None
        replace_file(file, source)
        say(f"updated from v{__version__} to v{version_in(source)}")


@command(
    "update",
    "replace this file with the hub's",
    "cw update --restart",
    Flag("--check", "only say whether there is another version"),
    Flag("--rollback", "go back to the version before"),
    Flag("--from", "take the file from this address", "URL"),
    Flag("--restart", "move running agents over as each becomes idle"),
    HUB,
)
def cmd_update(args: Args) -> int:
    file = this_file()
    choice = Choice.of(args)
    given_url = getattr(args, "from")
    if any(file.parent.glob("cortex_worker-*.dist-info")):
        raise CwError("this copy was installed by pip", "update it the same way: `pip install --upgrade` its source")
    if args.rollback and (args.check or given_url):
        raise UsageError("--rollback goes with neither --check nor --from")
    if args.rollback:
        say(f"went back from v{__version__} to v{roll_back(file)}")
    elif given_url:
        _update(file, *_first_release_among([given_url], []), only_look=args.check)
    else:
        _update(file, *fetch_release(choice.hub, choice.repo_path), only_look=args.check)
    running = [folder for folder in agent_folders() if running_in(folder) is Runner.CW]
    if args.check or not running:
        return 0
    if args.restart:
        return for_each(running, partial(_move_agent_over, asked_at=time.time(), source=file.read_bytes()))
    say("Running agents keep their version until `cw update --restart` or `cw restart`.")
    return 0


# ==== cw doctor ====
# uses: This system; Network; WebSocket; Clone; Origin; Remote addresses; Needs; MCP entries; Engine interface;
#       All engines; Sandbox; Stored state; Settings; Probes; Trying the sandbox; Hub frames; The hub's project;
#       Terminal; Declaring commands; Shared flags; Choosing the agent; Finding the hub and the key;
#       Replacing this file; cw update


def _examine(name: str, look: Callable[[], str], level: Level = Level.FAIL) -> Finding:
    """`look` returns what it found, or raises what is wrong."""
    try:
        return Finding(Level.OK, name, look())
    except CwError as error:
        return Finding(level, name, error.message, error.fix or "check the hub's address, and ask its operator")


def _examine_tools(settings: Settings, thorough: bool) -> Iterator[Finding]:
    prober = Prober(Path(settings.repo) if os.path.isdir(settings.repo) else Path.home())

    def python() -> str:
        tls_context()
        return f"{sys.version.split()[0]} on {SYSTEM.name}; cw {__version__}"

    yield _examine("python", python)
    sandbox = Sandbox(settings.grants("" if settings.hub else "cw start"))
    with suppress(CwError):  # the look at the origin says what is wrong with the clone
        yield sandbox_finding(sandbox, Clone.open(Path(settings.repo)), settings.engines)
    looks: list[Callable[[Engine], Finding]] = [prober.engine_version, prober.engine_login]
    if thorough:
        looks.append(partial(prober.engine_works, sandbox=sandbox))
    tools, engines = together(
        partial(in_parallel, [partial(prober.need, need) for need in (NEED_GIT, NEED_GH)]),
        partial(prober.engines, settings.engines, *looks),
    )
    yield from tools
    yield from (finding for found in engines for finding in found)
    yield engines_finding(engines)


def _examine_hub(hub: str, key: str, repo: Path) -> list[Finding]:
    def health() -> str:
        download(f"{hub}/health", NETWORK_TIMEOUT_S)
        return "healthy"

    def version() -> str:
        served = version_in(fetch_release(hub, repo)[0])
        if served != __version__:
            raise CwError(f"this is v{__version__}, and the hub serves v{served}", "run `cw update`")
        return f"v{served}, as the hub serves"

    def handshake() -> str:
        socket = open_hub_socket(hub, key, f"doctor-{random_hex(3)}")  # it never registers, so gets no task
        try:
            with deadline_on(socket.sock, NETWORK_TIMEOUT_S):
                kind = parse_frame(*socket.receive()).get("type")
        except SocketClosed as closed:
            raise refusal_for(closed) from None
        socket.say_goodbye()
        if kind != "welcome":
            raise CwError(f"the first frame was {kind!r:.60}, not a welcome")
        return "the hub accepts the key"

    return in_parallel(
        [
            partial(_examine, "hub health", health),
            partial(_examine, "worker version", version, Level.WARN),
            partial(_examine, "handshake", handshake),
        ]
    )


def _examine_origin(settings: Settings, hub: str, key: str) -> Iterator[Finding]:
    def origin() -> str:
        clone = Clone.open(Path(settings.repo))
        clone.need_origin()
        address = strip_credentials(clone.origin_url)
        ran = Origin(clone).ask_for_head()
        if not ran.ok:
            raise CwError(f"cannot read {address}: {one_line(ran.why, 300)}", origin_fix(ran))
        commit = clone.git.resolve("HEAD") or clone.git.resolve("refs/remotes/origin/HEAD")
        Origin(clone).check_push(commit, timeout=2 * NETWORK_TIMEOUT_S)
        return f"{address} can be read and pushed to"

    def project() -> str:
        url = Clone.open(Path(settings.repo)).origin_url
        last = read_state(settings.folder).last_registered
        if (last and not last.project_id) or (key and hub_knows_repository(hub, key, url) is False):
            raise unknown_repository(url)
        return f"project {last.project_id}" if last else "unknown until this agent has registered"

    yield _examine("origin", origin)
    yield _examine("project mapping", project, Level.WARN)


def _examine_mcp(settings: Settings, hub: str) -> Iterator[Finding]:
    def entry_of(engine: Engine) -> str:
        try:
            entry = engine.mcp_entry(Path(settings.repo))
        except (ValueError, OSError) as error:
            raise CwError(f"its config cannot be read: {error}", "correct that file") from None
        if entry and entry.url and hub_base(entry.url) != hub:
            fix = f"set it to {hub}/mcp, or remove it"
            raise CwError(f"{entry.file} names another hub, {hub_base(entry.url)}", fix)
        if not entry and not engine.takes_mcp:
            raise CwError("it has no entry, so it cannot call the hub's tools", engine.mcp_advice(f"{hub}/mcp"))
        return f"its own entry in {entry.file}" if entry else "cw supplies the entry for each run"

    for name in installed_engines(settings.engines):
        yield _examine(f"MCP config {name}", partial(entry_of, ENGINES[name]), Level.WARN)


def _examine_all(args: Args) -> Iterator[Finding]:
    choice = Choice.of(args)
    try:
        settings = settings_to_inspect(args)
    except Damaged as damage:
        settings = fresh_settings(args, damage.path.parent.name)
        yield Finding(Level.FAIL, "saved settings", damage.message, "start the agent anew with `cw start`")
    repo = Path(settings.repo)
    hub = ""
    key = ""

    def config() -> str:
        nonlocal hub, key
        found_hub = find_hub(choice.hub, repo, settings.hub)
        hub = found_hub.url
        found_key = find_key(settings.api_key if settings.hub in ("", hub) else choice.key, hub, repo)
        key = found_key.key
        is_saved = settings.api_key and settings.hub and not args.api_key
        return f"{hub} (from {found_hub.source}); key from {'start.json' if is_saved else found_key.source}"

    configured = _examine("hub config", config)  # first, as the keys' variables are then taken away
    withhold_keys(repo, settings)
    yield from _examine_tools(settings, args.probe)
    yield configured
    if key:
        yield from _examine_hub(hub, key, repo)
    yield from _examine_origin(settings, hub, key)
    if hub:
        yield from _examine_mcp(settings, hub)


@command(
    "doctor",
    "find out why an agent does not work",
    "cw doctor --probe",
    AGENT,
    PROBE,
    JSON,
    REPO,
    HUB,
    API_KEY,
    ENGINES_FLAG,
)
def cmd_doctor(args: Args) -> int:
    on_stop_signals(raise_interrupt)
    findings = say_findings(_examine_all(args), args.json)
    return conclude(findings, args.json, "No problem found.", "Mend what is marked ✗.")


# ==== cw service ====
# uses: Processes; Service managers; Slot; Leaving; Terminal; This program; Declaring commands; Shared flags;
#       Choosing the agent; Removing an agent; Being an agent; Starting in the background; cw stop and restart

# A service starts with a bare environment. These are what it needs to find its engines and the network.
SERVICE_VARIABLES = (
    r"(?i)PATH|LANG|LC_ALL|\w+_PROXY|SSL_CERT_\w+|NODE_EXTRA_CA_CERTS|\w+_CONFIG_DIR|CODEX_HOME|IS_SANDBOX"
)


def _install_service(folder: Folder) -> None:
    settings = settings_to_restart(folder)
    manager = SERVICE_MANAGER(folder)
    if settings.ephemeral or settings.once or settings.idle_exit_min:
        fix = "start it again without --once, --idle-exit and --ephemeral"
        raise CwError(f"{folder.name} is a throwaway agent", fix)
    launch = saved_launch(settings)
    preflight(settings)
    earlier = service_receipt(folder) or ServiceReceipt()
    made = earlier.made or [str(path) for path in manager.file.parents if not path.exists()]
    env = {name: value for name, value in os.environ.items() if re.fullmatch(SERVICE_VARIABLES, name)}
    write_json(folder / "service.json", write_record(ServiceReceipt(env, made)))
    manager.file.parent.mkdir(parents=True, exist_ok=True)
    argv = [*command_for(this_file()), "service", "run", str(folder.path)]
    write_atomic(manager.file, manager.definition(argv), 0o644)

    def undo() -> bool:
        remove_service(folder)
        return True

    with relaunching(folder, Way.RESTART, undo):
        manager.enable()
        start_in_background(launch)
    say(joined("\n", f"installed {manager.file}", manager.advice()))
    names = (name for name, value in inheritable_environment().items() if value in SECRETS.names)
    if lost := sorted(name for name in names if name.endswith(("_API_KEY", "_TOKEN"))):
        warn(f"the service does not get {', '.join(lost)}; sign the engines and gh in instead")


def _supervise(launch: Launch) -> int:
    """Start the agent again until it is stopped or refused. One that was killed leaves its pid file."""
    while True:
        code = run(Program(launch.command, stdin=launch.to_line()), math.inf).code
        if code in (0, HubRefusal.exit_code) and not pid_in(launch.settings.folder):
            return code or 0
        if code != RELOAD_EXIT:
            time.sleep(3)


def _run_service(path: Path) -> int:
    """What the service manager starts. It leaves its exit code for `cw restart` to read."""
    os.environ["CORTEX_WORKER_HOME"] = str(path.parent)
    folder = Folder(path.name)
    manager = SERVICE_MANAGER(folder)
    code = HubRefusal.exit_code  # settings that are wrong stay wrong, so there is to be no restart
    try:
        os.environ.update((service_receipt(folder) or ServiceReceipt()).env)
        SECRETS.learn(os.environ.items())
        launch = saved_launch(settings_to_restart(folder))
        code = 1
        if running_in(folder):
            return 0
        code = serve(launch) if manager.supervises else _supervise(launch._replace(supervised=True))
    except CwError as error:
        Log(folder).error(str(error))
        code = max(code, error.exit_code)
    write_atomic(folder / "service.exit", encode(str(code)))
    return manager.refusal_exit if code == HubRefusal.exit_code else code


_ACTION = checked(str, ("install", "uninstall", "run").__contains__, "install or uninstall")


@command(
    "service",
    "start an agent by itself, and again after a crash",
    "cw service install 1",
    Flag("action", "add the service, or remove it", "install|uninstall", _ACTION, is_optional=False),
    AGENT,
)
def cmd_service(args: Args) -> int:
    if args.action == "run":
        return _run_service(Path(args.agent or ""))
    folder = choose_agent(Choice.of(args))
    if args.action == "install":
        _install_service(folder)
    elif service_receipt(folder):
        stop_agent(folder, Way.STOP)
        remove_service(folder)
        say(f"removed the service of {folder.name}; the agent is stopped")
    else:
        say(f"{folder.name} has no service")
    return 0


# ==== cw install and uninstall ====
# uses: Processes; Installing programs; Remote addresses; Package caches; MCP entries; All engines; The Node worker;
#       Slot; Leaving; Terminal; This program; Declaring commands; Shared flags; Removing an agent;
#       Replacing this file; cw stop and restart; Rehearsal; cw check

LAUNCHER_MARK = "written by cw install"
PATH_MARK = "added by cw install"


def _install_launcher(receipt: Receipt) -> Receipt:
    folder = user_bin()
    home = None if worker_home() == Path.home() / ".cortex" / "worker" else worker_home()
    name, content = INSTALLER.launcher(command_for(installed_file()), LAUNCHER_MARK, home)
    launcher = folder / name
    is_ours = any(mark in peek(launcher, 8 * KIB) for mark in (LAUNCHER_MARK, NODE_LAUNCHER_MARK))
    if os.path.lexists(launcher) and not is_ours:
        warn(f"{launcher} is another program, and is left alone; run ours as: {base_python()} {installed_file()}")
        return receipt
    if receipt.made is None:
        receipt = receipt._replace(made=[str(path) for path in (folder, folder.parent) if not path.exists()])
    folder.mkdir(parents=True, exist_ok=True)
    if read_bytes(launcher, MIB) != content:
        write_atomic(launcher, content, 0o755)
    if (winner := which("cw")) and not os.path.samefile(winner, launcher):
        warn(f"`cw` runs {winner}, which comes earlier on PATH than {launcher}")
    return receipt._replace(launcher=str(launcher))


def _put_on_path(receipt: Receipt) -> Receipt:
    if str(user_bin()) in os.get_exec_path() or not (added := INSTALLER.add_to_path(PATH_MARK)):
        return receipt
    say(f"added {user_bin()} to PATH in {added.where}; open a new terminal to use `cw`", to_stderr=True)
    return receipt._replace(path=[*receipt.path, added])


def install(source: bytes, upcoming: Args | None) -> None:
    """`upcoming` is the command that is to be run next, which may name the hub and is worth a check of the machine."""
    target = installed_file()
    receipt = read_receipt()
    make_private_folder(worker_home())
    if read_bytes(target, DOWNLOAD_LIMIT) != source:
        trial_run(source, target)
        replace_file(target, source)
        say(f"installed cw {version_in(source)} in {worker_home()}", to_stderr=True)
    if url := os.environ.get("CORTEX_WORKER_URL", "").strip():
        write_atomic(source_file(), encode(url + "\n"))
    if hub := (upcoming and upcoming.hub) or os.environ.get("CORTEX_HUB_URL"):
        receipt = receipt._replace(hub=hub_base(hub))
    try:
        if os.environ.get("CORTEX_SKIP_CW") != "1":
            receipt = _install_launcher(receipt)
            if receipt.launcher:
                receipt = _put_on_path(receipt)
    except OSError as error:
        warn(f"could not set up the `cw` command: {explain(error)}")
    write_json(worker_home() / "install.json", write_record(receipt))
    is_start = upcoming and upcoming.command == "start" and not is_url(upcoming.repo or "")
    if upcoming and is_start and os.environ.get("CORTEX_SKIP_CHECK") != "1":
        with suppress(CwError):  # `start` comes next, and says the same
            check_machine(fresh_settings(upcoming, "check"), yes=False, if_changed=True, as_json=False)


@command("install", "put this file in place and `cw` on PATH", f"python3 {FILE_NAME} install")
def cmd_install(args: Args) -> int:
    install(this_file().read_bytes(), args.upcoming)
    return 0


def _remove_install(receipt: Receipt) -> None:
    home = worker_home()
    for added in receipt.path:
        INSTALLER.remove_from_path(added)
    programs = [Path(receipt.launcher), *(user_bin() / name for name in INSTALLER.python_shims())]
    ours = [path for path in programs if any(mark in peek(path, 8 * KIB) for mark in (LAUNCHER_MARK, SHIM_MARK))]
    ours += [installed_file(), previous_of(installed_file()), source_file(), home / "install.json", check_stamps()]
    for pattern in ("__pycache__/cortex_worker.*", ".check-*", ".probe-*", f"{RUN_SLOT_PREFIX}*"):
        ours += home.glob(pattern)
    for path in ours:
        remove_tree(path)
    for place in (*package_caches(), *(path for engine in ENGINES.values() for path in engine.own_files())):
        remove_if_empty(
            *(path for path in (place, *place.parents) if Path.home() in path.parents)
        )  # made for the sandbox
    remove_if_empty(home / "__pycache__", home, check_stamps().parent, *map(Path, receipt.made or ()))


@command("uninstall", "remove cw, its agents and all that they added", "cw uninstall -y", YES, DISCARD_WORK)
def cmd_uninstall(args: Args) -> int:
    receipt = read_receipt()
    if not (args.yes or ask(f"Stop all agents, and remove cw and their folders in {worker_home()}?", default=False)):
        raise CwError("nothing was removed", "answer yes, or give -y where there is no terminal")
    if stop_agents(list(filter(running_in, all_folders())), Way.STOP):
        return 1
    work = []
    for folder in [] if args.discard_work else all_folders():
        with holding(folder) as lock:
            work += only_copies(folder, lock)
    refuse_to_lose(work, "uninstall")
    for folder in all_folders():
        with holding(folder) as lock:
            remove_agent(folder, lock)
    _remove_install(receipt)
    say(joined("\n", "cw is uninstalled", undeletable_notice()))
    return 0


# ==== Main ====
# uses: WebSocket; Git; Terminal; Declaring commands; Shared flags; Finding the hub and the key

_ALIASES = {"--version": "version", "-v": "version", "--help": "help", "-h": "help"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if self.prog == "cw run" and "unrecognized" in message:
            message += " (a title needs quotes)"
        raise UsageError(message, f"see `{self.prog} --help`\n{self.format_usage().rstrip()}")


def build_parser(name: str) -> argparse.ArgumentParser:
    if name not in COMMANDS:
        meant = nearest(name, COMMANDS, 0.6)
        fix = f"did you mean `cw {meant}`?" if meant else "see `cw help`"
        raise UsageError(f"there is no command {name!r:.80}", fix)
    declared = COMMANDS[name]
    parser = _Parser(
        prog=f"cw {name}",
        description=declared.purpose,
        epilog=f"example:\n  {declared.example}",
        formatter_class=partial(argparse.RawDescriptionHelpFormatter, width=110, max_help_position=30),
        allow_abbrev=False,
    )
    for flag in dict.fromkeys([*declared.flags, *TOLERATED]):
        flag.add_to(parser, is_hidden=flag not in declared.flags)
    return parser


def parse_arguments(argv: Sequence[str]) -> Args:
    name, *rest = argv or ["help"]
    name = _ALIASES.get(name, name)
    args = Args(command=name, upcoming=None, agent=None, all=False)
    if name == "install" and rest[:1] == ["--"]:  # from the scripts, with the command that they will run next
        if rest[1:2] != ["install"] and {"-h", "--help"}.isdisjoint(rest):
            args.upcoming = parse_arguments(rest[1:])
        rest = []
    if name == "ls" and not rest:  # people run it all day, and a parser would add a tenth to its time
        return Args(command=name, json=False)
    parser = build_parser(name)
    parser.parse_args(rest, args)
    if sum(map(bool, (args.agent, args.agent_id, args.all))) > 1:
        parser.error("name the agent only once: as an argument, with --agent-id, or with --all")
    return args


@command("hub-url", "print the hub's address", "cw hub-url", HUB)
def cmd_hub_url(args: Args) -> int:
    choice = Choice.of(args)
    say(find_hub(choice.hub, choice.repo_path).url)
    return 0


@command("version", "print the version", "cw version", Flag("--self-test", argparse.SUPPRESS))
def cmd_version(args: Args) -> int:
    if args.self_test:  # for `cw update`, which runs it on the new file
        websocket_library()
        for name in COMMANDS:
            build_parser(name).format_help()
    say(__version__)
    return 0


@command("help", "list the commands", "cw help run", Flag("topic", "a command"))
def cmd_help(args: Args) -> int:
    if args.topic:
        say(build_parser(args.topic).format_help(), end="")
        return 0
    intro = f"cw {__version__}: runs coding agents unattended, for a Cortex Hub or by itself"
    commands = "\n".join(f"  {name:<11}{declared.purpose}" for name, declared in COMMANDS.items())
    more = "`cw COMMAND --help` shows its options and an example."
    say(paragraphs(intro, "usage: cw COMMAND [AGENT] [OPTIONS]", commands, more))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    gc.freeze()
    gc.enable()
    words = sys.argv[1:] if argv is None else argv
    for before, word in zip(["", *words], words):  # before a usage error could repeat it
        if before == "--api-key" or word.startswith("--api-key="):
            SECRETS.add_hub_key(word.removeprefix("--api-key="))
    SECRETS.add_hub_key(os.environ.get("CORTEX_API_KEY", ""))
    SECRETS.learn(os.environ.items())
    for name in GIT_LOCATION_VARIABLES:
        os.environ.pop(name, None)
    try:
        args = parse_arguments(words)
        return COMMANDS[args.command].action(args)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        say(f"cw: {explain(error)}", to_stderr=True)
        return error.exit_code if isinstance(error, CwError) else 1


# ==== Embedded websocket-client ====

# websocket-client 1.9.0, unmodified. Copyright 2025 engn33r. Licensed under the Apache License 2.0
# (https://www.apache.org/licenses/LICENSE-2.0), whose text is in the block, under the name LICENSE.
# BEGIN GENERATED by vendor/embed.py: base64 of zlib of a JSON object of file name to text
WEBSOCKET_CLIENT = """
eNrtvQtXG0mSKPxXavCZbalbyIAf7Wab3otBbjNDgxdw9/QBPk0hlaDGQqWpksCsr//7F498RD6qJLDbs7vXs3vaovIVGRkZGRkZjw8r+3s7
vYPj3spmsnI2SRb9b3uaDq6yZD8fZJMqa2zwa1ZWeTFJNrprneQv6WSelnfJxtra0/pWV7PZdPPx49vb225KA3WL8vLxmAerHp9NqOlJ7+iX
42T7YDfZOTzY3TvZOzw4Tl4dHiVvj3ud5Kj35uhw9+0Ofu5Qrd2945OjvZdv8YvqYr2b7GajfJLPAMKqq77C/85W9NRWkuoqHY+T6yydJDOY
8ywrr6sknQyTQTEZcstkVJTJvMo6SZlNy2I4H+Dnju4NKw/zalbmF3MsSNIqGeK42TC5uEuOswH3sg4DlMX88ir5ISlG8EcO9YrB/DqbzCLA
FWUI3aCY3pX55dUsKW4nWZkAXNA4n90l6Xx2VZT5f9GYuqtYk9lVOktg5MsyhZaTS6qk0OFCkV2m46RH3YeQzCc4U5pGlqQD6kmDAviAurqn
AmooMPOs4vEBt7OyGHeStMz0H2MCvYNzwq/zyRCaDYrr68IApWomt/nsijviIbvJq6IkSKbzcloAFVkEGwLo2KmpfmBWOJ8qaeVtbl3cZmUH
FrOENUNA8gn/7iSzIhmkQANYT3fEZYSHMrlOJ+llhmuJY1fzwZUCrpPcXmWEAyAGGjmlzh383OZIXtBNKwdYaKWqq3yKXY3yESB1mpUD7Lv1
bO3PbRqvACQx/k1P81k1A+zjWsBylVmlu4Q+L7IJoGKQw5o63QtIneX/vZgDflrQnn4DMbYlDcD/I3Ju8uEceywTh1xUL9l7gDqvEB6A/zqv
KtoIRHq8OWiNYtR3DEMOcH/C3rv2iW9aZqOsLKELKh0R+t/hMNfFMIdZprTjzIrnk8F4TmiBHZpMilkyzq9zBAGWtSpGs1ukuIqGhCUawlLo
jUk96X64Rkezh1F+OS+pAizSOHM5zOHFP4A4IhNIJ3f8DdZnPqaNMyqLaygcXKUTgN3sHKCUSYVVU01k9GWs/hwlacJoov467jR1J95sYUNN
c9xqBcGnZnsJxAEzgc/OvB0WBxO+YWZfYUe8ra+zYZ4ms7upN/vfivJdyDRu4SvBTcwKKdBujnyiJ2O3BuNQze46HQKnuUnzcXox1vxBMK8O
8l2kyUGqiCu1fEPzQMAG1DZMkDEGtXNCbzqb4XlEiNLw6j5aMIfsfXo9hbGhJZwDQPvcEqtuT6cZjP0e9tm4uG07yNjNyvwGEHqTJYiXykUM
0gMOFEeFwoHujFGhwb9IK1zJCW3TIY6CWwKIidkZDkZLhxvk9iofXEluASs3gxMDNm2Z3eS0rkjZgCG1e5IMMF2U+i/oQ6253GO6NzwZswoI
h5YhheGKMe0UaJdf5hMYJlz9kG8bVjZyWEMn8XGoMIjUrRaR+lfnS5ldp7ndttk0LYloEDc0k+uszMZ3sDEm7wh5F0A4SDKT9Dpr6+XPgUuV
o3RAx0lHHqoGswFYiKGsGDnrv4NMXwkH8bX3N4XZyXJQg0i1DfXpa4DB3pzFIZoeKinGdFUwjqgZVKibQkfskhkeEAWMPTa8vZpfAFNRXEVL
LERpBDwBqPYGjUTMPhBHzHrT6dh4qEgRB9k2jY/Ef5EBQkeAjQaxZzkJAdbKTOvMCMosIxi2De2yMWzJsgBm3cHFuEjHRFS3JbackNAyn6hF
SHBTOLjPLLoQW7PKbh5ahqrTeGBZpiZHgf+3UAGvzMfYegxiKXQnTjYjQ1V31Sy7rhwWDwf0PMNDZkCHqarCdIAnJMs4RkyTuO9I1uKQg0A6
4g4k5cG8IpmAhrwmTqrk0N+ID4rTK3uvEeFOV5MmzKaa5oN5Ma9gO1+n5TtkiKUVqoysllX55YROBqBKXCnCbpQokYOdrRwA1tNE7t0u0kRk
W/uSupm+3pSLJSWJSuSd197QyRXAdJEBcYHImRGfB9jlQGJfVtk/50BMYxx4UADm+WhHqVnsSM2iNrrJzyiQ4cg7BhFaJkuO53wIK9KN3o/k
1pNMO4PTNBFoSpCzANwkAJIUAZIlzBSEw2k2A/QYagSmOB7e5iibTIrJKpFBBdPGP1dBTiov8TZW3KXj2d3qqMzgrxwEwptigHw+PPfV7RKH
1Hc4aAK7bop0HbBAwe6n8wtoDLgEwp2OU6B88wXA5vO4oi9KCJG3Qee6YPg0idzBmJFTnxiOXqcnYp3epMiR/3csUgvaZdMZbjq4vcy0SAUg
Vny7aidTnq5YRBD3ober9CYjudCARLf0YjRC0RDOiGwMnJn/C4ymKGe8PoY7KBFbCZLEfczkEA28VHrcdDod4xW2mMDiE6qRpyngBuM0B6Rz
XTk/QCX1IlFsOOoEdnNVpWVOm3VUAlPSF6MsN6ej5AStqg2362KSqTMT+CIIL+ZKQO38BmZOfG9WJzLMgIVCFzw1xi2uhz4Mu8neCMnAXqgq
4F5I32ZpZvklA5FeplhMjE9pBFr2PLMyeVlU1SphDWcyKOYobfHfQABpMk5vq3k+w9mOs0s+IQBrGnwhOXissonp0YHBoFfq/i46GtglutMz
06tyTbIt9MNSm0uSRrjSV1u1a/Qlxe43dSRq+YtPDdyvuIaGZtJKC3dD+Kqp0KAYusML51Czhqfd5CiTKqgujX6d3llu5zMm4I25loJcFtUg
E9LKoJQJo82B8RFBoeQD/xb21HZv4XzO13C3jr1JEVYEkV1nGS/3qBjDnYqFAM3ONu1J3ErbPN05UN0lwowg8l0FFjiHeSIjk9KyvWLi/4LZ
pnRy+JeQf+dj1gx7IYZl3ZAVwPEehioB1huVSE5w9cgnSDN8B60kBMj4DIVjp6gKuCScZNyRP/hADF5mM9hyHS1uC50A3SsAqOAGKsY2Y1ri
6OCes6dnR1F7B9nlMEMpqyNFDqLYmd2AaoKs1ohAFPBaV9Jjtqo7IfCGBQnBcAThTBGpvAfLmTjWtOjvT9ZH3bCN3MzQgro+4qqD0Hd4srfT
A3Fulr2fEeZxL6qBUFaXg8kdJ1hDZPMEGKaFk33pS2wKq5kO6bJqaTCLohe5VYpaZtmP4nfEMXgyNIvOMviV/cRRHcUvER50Ms7SCi9kzoOB
amO3MMhQMOymBjTVUFqEWyy5FFY1QvHvktU7BOfsdVe/leQjy3/wVL20Z2Q4QFF2IqhOtWQotGjqXhHB1MjfOCRnwCWSlwx6LIerOM87s0IT
1ADCzRvljyyFq+zJFV/jkK1FcC2WnWQMvpMbPSLcPewdGCUZDyC114iP3TmvA+ZQSYdD/F3idUmSpuxGQ6+wtMym6PASVLAazrToQobakuEw
mwzn11rMdShH8xq+QupFDRgdYVnrRAAV0Y1FWjC4brG0UM4DQmTk1L+eRBFlbyMk59JTAcsJnk5Nrgj2oiYjwUZ9X45iriMXR8R+oTiMPGFx
P+LpqhhF4OmIPTSi2+ZdzR1Gqv7MvqIOcWypK7QgBM9nzkFtJHVUXJP0jQTlanrMFce7P3jr8ozuSeoVgm+7VmqsusnbCZyzFa1d9h7GGuR4
haY+xSON1Zfc+WKn0JIJ9VitSkxcEHBMXzfEouGF1HTf616nZDICVFAO98HC7tC8jHIHB8UMW5lHJDp5Lgq+0eE2vqTLIZ4vBFw1h2OiyoYZ
P0jhnpAro4ZiEYSVsIBKc5u6hBshbYI7tVvoOpe9zwaS9RM/Nkgps8u05Acu/9JiHiCeA4fUckqF3FJI38OCGOqMBXXxKoXoV897LOWY95P0
GjVyRvJBdVpW3uArgvoTwFL0zJU1AWugO0KZpS66ZfbPea7er/DAr2Bp8MinpQXJoLjGZ3SEB3ANsskAJqkWxF5XUBsc6ID13tLLp86JyNmg
0fV9N9nNK7p44YvyKPkN5FVAzp3ZEQbaizu+A9P9HS9ogjHQctLFx+rXOnbhFDeoLLQtBBeVD8EtV1ZH9aizym3UlcFhcLayfZzsHYOo9nL7
eO/YIPm3vZPXh29Pkt+2j462D072esfJ4ZG0ITh8lWwf/J78de9gF6SinF+n36MCthLTyYnbDIUq1u4o0sWmmnvdwVWZEEbXqTLCewGnJ3sn
+70OoP9gde/g1dHewc+9X3oHJ53kl97RzmuAc/vl3v7eye9ETa/2Tg56x2ztsK07ebN9BEv3dn/7KHnz9ujN4XGPz2N+uRzjawZMYQrD5vTS
QS9CfLH0KAeWsCymZY4yPU16BJSGdYgWLSsWOlnWZFYViE44Y8PI84qYflUMcnPbZn6vnn5J5SvffsMbsabDF134ohGLzfbz9CIf0/P+Hh7O
CYhJkxmBwr3ApzHpUgFMuLFL1Y1+RwNamkn1wyS7HOcgpw2ydsc8xnccjbHVJS2k/hZLE/iGMM4vSPYj8C5Rt2GfSvSgMzSUqOj1Pr5bmKs6
JwsqeczKjXMaWikXaInT6/TSfTHA5tpqwdovVNMM3/7lkzjsL5CD+ekCBR3WGuODoOpVs25U5QHkqBgv+TUfz3l7muMztn9ZJpTODd+Z85d8
opZUsFtH99BqfKrXcOHMxwWT7mVRDG/zsaOVfAendjGdpqh/RLlhjrCP0nw8L/moSsej+cSKQHRExqxW8NEB6VjihIfOKiAgJEgU6X39nu7E
KO3T4U1OT7UjZWcCu0EhQptgqP71bvihm2wP8LhAVGiOjINv26NcbJDfrlDad3dv8GDZ+NinRdbBVVGwjpXUqK4JAOl0QcQbZcRhgP0RjOlk
kPFEpqxkVRzxjigwu56gGYzQszFyxxr8pLgYK9UWSTePkRGhoMzvOzAl3DvqYpZX7isTXEteF7d4g+J7qEEaYVX0bKdI9jeTsXx8MUK6eoUh
LbH6jNzV8laCmOQh+2gjGL1VPQl6UFpnvGzlI+bauP95+xN+RhY/w2wEtxxuApL0MKKgT8trYk1aGDeYFLt7Xpb2pU4pp4FTw7Uer7qso+2E
mumLOyWPiDndIRYsYo34fyvIUkiYBhpNy72DXTx1YxZ9qsb2mzdQae9vm7iWpHMARnunDCukLSKWETi34gULrQWXbNJRNh6uUsJI4gXsohLu
8jOtH+lYfcAoz8bDKoGzA/Y/HwcX+FKazfC18PTcPhiDDIZKDnUc3mnSIn6rro3iPt5NWrvF5BtjxyC3rR7gT+2Ebv101a1ACAGygJuBgUXd
KsTJLl+JcfdUd8Dr35sHWVIOMAjAPKDluMKXMa6tVLGGw1NlpiIgOpRx+dJGculUH9f6jfcis2Y19FJrYKmw5dkKAEg6cuTPIL6llfcGq2x0
EFSgxNwaCSgE6jdgo++xKpO0HFzhC7qmDPueubG28QzwdTl58qRUhYo+huKC5VJOR1q3Ji2sICxH2/9OvejLCzIEPtGUdl6L+/lE3V2JSxpy
stKP0BcUF6R0Sx3dn6bjdGbpfZERrbL3XQXAVaNlZPk6sURZyFE/QjsX2mDhy4Ss0CCqf6KcrgV0xt9xljlgaDInqQcIBuY3uZwDvYG4ACfF
xLdI1AoXK9lX4eSIqFY6yUq/jwYj/X53ekcG1fx/E/H5bHKbXYBUDHs3WYX9dXHMvwfjnBU2sLFLsidJ3tzBpWKCXdcT62eg1E8n03vS6P0I
9LNQ52chzc9Hl5+FKBdSpCK+swlpQLv99GIyUo/dybdJ8ghW/J/pZvLq6dp6B/7zxFacTnW9lluPF9BQ7TZUBCYt/1bCSpXN+nhoTCb4nIcP
xvIDVGqb0QZorrwMWEyONN9lqo+LS3obXqau2pCNVXEbK/u6fj/ZAgJZ7/4ANLqitj6iV+171Q8KQbDh1V9FZX6i5hifl/Wfd5WCZHaFbzwC
6n0ATJfdTUXBDtxIcAd0ksMpS1cdYOR0bdnGa3gD1sxyvUnvxkU67OkaHVFUFrNiUIxNmekPLhBj09VNOs7xHRq+jl7goIbjKWx8ZXdf2d2X
Znez8m6TUf8In3NvK7ygjHHaxka8Q0tvLN7LAq/F/CZ/nVbv0LYi7eo+dAd0SzPqxxQaoWIgWV/7M84E1wruxzPqFVZhqJtri3G9D1YV7fdx
pFab8JSZh0cz6kExU9boYgLzCVov89uuqknbUlXpvke5HeBX2/NvRfkL/JmVxzSIpki4R6rR8T992MTzbJO5VZf+2yEERArayepPQJKzrNq0
717UCet6NrkQuKM3tBip3QUcom1Tyw7Str2V2WxeTmSnCLbam3s0r15ZFuWmvzw5q++9Na5DO7eekMKjj0AXJdLUFjLjrvn7D8IY1h1nExgN
/htHA6xy3xZATfjQxbUmYCXuOsEsvG4syGE3ri+eqPlt0tJQPn6cPG0n34nS000zhT8nT89DCGy34cq2vKn9fx6Q7e6sEJOEQaIz5AMZTkE6
jE95GOBiLw9ena109J+oyM0naATcH5VwyRRF9Hf/Yo66LPH5+GT75O1x/+Dw6Jft/fD7z4d7Bz/3t3/b/j0se3N0eHK4c7jf7x0dHR6F5W8P
jt++eXN4dNLb7e9un2z3T35/0wurGQhO+tu/bu/tb7/cj9SCiRKI/Z39w+Peblhh7+DX7f293f6b7d/3D7cjFd4cwtnze//XvcP9bfKNDGr8
0js+3v651z85POy/3Pu5foze307gEIv28fag97c3vR2cszk7wlovt3f7P2+f9KJ4Pdk/7r/ePtg9fr39155A7jnSwKMENR3sK4VaBHyVnVdk
0Y6XfWc5gVDW19bWzFe7mFyybkrcpeTSDVMaXUiu9MRUii0j13lm6niLyMXPTbG3hFz8vQXSW0Auf2HKveXj4h+C3s3iUYX1NTHNcOm4jkXU
ce/oV5Bg+kc9+HB0wsUWUydHv/e3f97eO+gDiD1G5LrFkVh2LnpqW4aLzlWe4aoz5IQ1hWgoVNzMWfKO880uuPvdXW63LLrYbhVvnby+vVVy
S701ivdrVsiHLFwft4a3Om6htzZuoVgZvq3h/7GaD1nspt6iLHSRazh8VnuQ6in5BIU/JQLPimJcdfNsNiIR+Gp2PX5cjgbPNp4on3BSbDfW
ff702bNHyvp79Vl3wwVDiwTFNFPel+TYQseKhufwzc7hbg8RhsS69n7N+XwCqKbP687nl3sH20e/U8GG2w1SIH1/4Xx/A3RGn39wPx+qz9sW
WOu4GAM7mc2n2mKcOxGU7s2nE3zF6YRfeTbhd5pM+BnnEvl6aL62JeYJ9Kv5dTqx9op42dC6dNX8l+03MI8P0XlsqoPbnATejLAc9d2xcp4b
1kDb9/IuVofmSYOgjjxWA6eMFfDGHS0/VOWFKP9o0YCCC8p2l3R5BDEWn2sUAe73Dn4+ed3/nujg+57zcf058rjkxx+T9edOwfMnuuD5E0co
VZpFQRBVNh4JiEf5ZBMlLBxOfC6rm/Wa7xs135/EvvOC65I42UmZmeutd1xheNNoMU5JiXEKFNNhsfn8nHQtBsskUB8Uk0zI05INKXsRVrEo
RzNkTd3kDZqhAnO6ygbvkqNXO/xIVl6S1ac1dQq7Q4x2AY8AyCifeN8RkVCA/4QlG1yyEZY84ZInXonaP1sKr16pI8nbP4S4P2LSg7uQhyKN
aYVMr2NVgv94JZeZks3fZXcIVtWdl8Cmi2tJhVoN1CLaS6p3+ZQ0Qn1VACu6ibfjMfTwKh1X2TKL+KvqlLU85nART3tJ8ibFT7OsFNauq+Z/
YipRiPBrgl8T+7WBDPA536w4muGZRRZ/PPFwXqZo6lKvV2udrUArfXk1ugC0L7rLgMO15XQ1BIpK2MWZqVudDfcffW9Ck9ec+894F5KjNAGw
tSUH50MPz3AETG+ah0M0NUJ9txkPHhjM3kPS7yuGzLduQ/dttyb0jeCLBpthwBq+ygYNnVGQX5Mdjv32E3zbeB7rb3ms0Jkl0eLB0Ap7d0BI
NsIKZs0i26S+tqP8tfg83dg898Bqf+YpR9ZW650i07eQbW6ch8WAMzRdqshWxU5DHT/tsEEGDMzttJtNkBABZEDF6otgWbw/FYvnI6o7n0zT
wTto+6fXuPXsbNqna+dR2qSx+3nFq9Qn9PT53tuiLfs50O3wA4cR/B/ySRoA370qhkIUqQeIjn3WhMEhsBmohGgk4GSRWx1GqXkCd/bkxy2u
9mPyDP5su0IQoBJkIMQLjQJ/etq2Plq/Is7NaVe77NC4zWuMbaJ8QoE9OlsBBrf1QbO6jwpp6gv/8ZHG3/pgoPhobyo1mByA4Azbigi+xeIR
S0VEFgTheUdKXh0p5a0TCrQmrElKomHUlY18YtG+A+TqTsKys/WI1Qrx+5+8DD5AHBFF1JjKEBvdeumewBefFk6WNantrtt4b6SpE9rIi1tK
BirwkWUkUpjnFMcmMrqpw+Fr2D0AjQ+5iQKmg8ElCrTHGaD1fjcq+bq9u9e4bjJlubOCi7C9/HRDCd3tBeXN0Ti97PJpRw4hax1FG4nSa9Lq
XfqPBzXCS/y0NIgTu8FuhLgESdTQwPMe8SsKuSBeZAQ9TQJNg7AHerNgfXywqRC21gidFtf0/zPgHbg1JGoj2r3Clkp26/uqdh8Pr6g+U0lh
XON5rSXJmQ1hKbUEKmnGcDq5a73XYlkLIIe9iJeM9/j3qWYTHStG2p8b9ueT83ZUaPoVCZbePgDpOMgacsd1B/MPlBCdrvU5wA2c7hdKUDC+
lXVoWHOBXTywvrrMiiIZ083aOetZYX+VpfxQM7gqvcPe3NPgmvy9W/R/heiOl+i60g0sfVZX+gRLn0ZL/fta2+4PjMo1WQ3WSeHpRwdN33tY
cub8HU/avwribAEM7m/BuNm4buT15w8fGvUYCwaO9agEIEf8UbOQEFfZJ0H26tMh+08HMmcVjTwmlByB0FYvaGw2iKtSXFkkYWqJxJmHbe7p
YvguH9zvW08jMk6kx75ulA1buq0rkIkKrBLQ1bQkI/Q7UbaNojxRp310hdadRPIcZx0EikXtEMNi/vpnDLfx92hsBzhYIL45IEcm3EmkTLcI
E/4xg6/qyPfRFEBbKiR/wZN2WCTvlcKLDMOxp4eIbBZ0vlShdsOX355SGVXt+sJefSt9lmKzxzyB5gN1WWXW5ycFySnqer+fmBTvUZEXGxcI
uwFo8BK5jtlfnSRSSjvBeZyRr9oKqv7r3vZu7wikzuO/9vcOdnt/A9ieuWXqENClz5fRMaNV+E1/BMKrNkY7PQUx9hy9LfC/9WrAek0un7TQ
L6pHuXuvMNYrMrNG1cWj5CVhBMjyRlkOTZWBvnEPH6d3GIk1m4CAfQXba5aPKTYYWmGl1xiERvaniHykfqCvnY6/1Y1MR68IxV1De4Vzr9IA
Lgllq+19HcNlHWqjFWDL4bBc3Ui9MSwyzxaadXpJQm36gROJgQdiTZetjEsYryq1+Z7WXtxPbWML9CTLhpU6S4TEHlUJiCloBiC7Ipz6PXlY
MJKiXQWU8wez1obA8wVq77mqo29hfT+U/vQTSBL/lqy7byem7HlQtmHKngVlT0zZU7fMKP6h9N9AbHklINywEK4LCK/SitgGNtqIgMlr2r9A
R1mq8m8kDp1NooSCujO6nPC9hK8kCLG9f+kBO7Jrhyx1DbsmijAKDOmMNLUZl54UsUaFGnox8JcVKVBrPEQPp5L/dUPOdx4Qmu0uJFWe5lKk
qmTqOlL1e/JIVV/bXIK/v+r8NbdHtGpu5IiKihYWIkweB+e1FIX/aJoKLjaqFj9yejO5WbQpPb5Uqyy9cXWk4nYjh3+1zPAv7jf8f0aHD64q
bi8CtJDY3H3TQGrillNHbm5fsdPBeUoMkPG0bUlSb2mlFJUClxmPVZVmQGEhYgI1mPPMw9CjhIk2uDRRA+fIqL0tydOgHe+ocWd9pt1FMaSW
5qH9trsT/WeNR8kr0swy0TShRzGXZvToSm4dS+CWUENA8M7RBADTR+Pw0uo2Ym665VNlCITyVgjgcDnvw1Z2n/toXNkpjx/bLoHSQoGmF3sz
+uoU7uPNeGqMJSZAt8JG8N0peHdrZUisytsh8o8yVOLi1XLCMZXQljbkdEaKjahX1KjLbxALTdBX17E4iN4JYrcsBbbHvNQi8p0GDsIq/y/5
YuXdx5XUIq6BqgnJN0toblV1ox1POUDQJVohS/n/qihn6BOxpWFKVpNqfo3EhkOyZhl+oILXv2eIfm7J/9/09lOyFjBgCq6RcMuERmK/A7wk
VRVnQkDCoxFapBpPb4p86Pej3yJ0fBDga9NkdZV+T+bXFxxEhi9Mqqt0gHFjrcO97gpNx+hJSMd4wFip7Dqk4OQnC6g4JttwDKyEsdA6fk93
0ASnQUGvKUgBg0KxtfEtZQhNKUgjDFZwNEiq53d0oW6QMEjBiQT4uSnDmEflfEJh+jFoKnstYNjeOgT5jzUc6wnQ0pfcpXWdT1rrz5+8eNox
69duNykXuQ/9ct3Ij5XAl1JyAtUwwjEM3ayyzj9aMSL3qJMdMIThCvH5i6Pm0tWedyNFj7cxHzBTRNjHBRDCO7mT5xOOoQm7AiWR7j+KXL1E
uOTvytZmL20F5O+39S7ngnuooRfLe15vqt2pZi3njd2fbqp651Kt4/sxbEbUM8zARnmZ9bG6qpjw3ateGVMrIno9kfWb8+VzaGb42CiUS4jQ
KKCi5HR7cndeo4ZAJMOeZkiqOs1FrY2aQg6eSDUXMnM3dUfitBl0CNWYH6EF6/2NnsYcsEh5qUSe9BaBgU+O7rD+M2+nvjgwCW5/jilY7KfD
4dKI90giJmbowtP1c3yuYTy4Dx2RzQl9BxgLcBRBSyMnFUuy5XTfBDeyBVm3I6Zw7jEvLgkt6eIQ+GSfA8OAXVuD/AbtjBSZ6FFVGzkGTMAO
BqIhhoOqGYz0j55djj7vDGaWVf8vQY8HhWabzIqoN2Nt7wpb/uq4DMcujtLqO3q40OhO2D/WMEyTHU7NEFsceAFybY3TtfOY2UZY2Qy82JIv
bsVnZ9penhd4buSt0dmKCpQ6zNhG5gOZUonOP/os7osttaJrhdaOvhOwC/906nrwg2Q1zaSnPkFg/jTu+vZLjp1F/PXhJOvUO+1bf31dX4cv
iEZvINOuWPwEgyRM3DWDLZmCJIowUQj22ogALS+uww6HaYAqOxRFyEYI8CrWFpzwmLLcRnyoqnGfvKRNxIXj4/3e4Su6IdlAA+VYF0/Tssrw
gynEwMrpbECx/LjOrvnSEb9fphgTALqXxb+VKPYO7Sc3cgERwdfABV8DF3zpwAXSnXlFBlU5WyGh4KgHkzjo7ZCHGt8O8NR1Qqu0zK89zJqh
X0l8UetyXFyAqGZ65K9ygKAfeR2RwEVcAV/DHsAwftkNhk0YJdtv9viJVEd+5kjlJosaX/TfZclfgGcfU+gwseXYTK8bc/VbzgUKGAeZoHb8
RyRxa3CPHJaLQqmPLiVkfhuxss8HM7bmqKlgX8nPFds/tf15zc/9DoS8oW830gtr0i/gIi/mYwcLSKlDrc/j3Zhl/wx9XWMCm8tsqZ4obE1z
dxmFffhMnZGN+vKdLdEjnvaRDmsqF/eoTAJkPTIjjd5l2bRfzicTgkl5Xp2Uc1lHWn4t1+ugKN7lEgKk1LBaNb+YKhmt8i/00jTAnaR3/W8A
g09lCQZrJ/kfr8EynmZOPCvK+Acy8X8pmfn+9lOa3bgb+DcjTkB5N+REZBhCQfc5wbBGgNvLDoUA16YNlL3T9HsFx011lb7LQnN5NnhR4FMk
nGSg+lfsFe5/nDYvpXTL/2Dl9AhlSxUsXEmEGCYzu57OvEGQn7Nojali1RxoTmiFj5JPWqkA5hp6enQIuiGDfBXFEtqN5mNOwTrkxF0YxjIr
UdsLg01J3q5m6fUUjgLUZKJsxt1Lh07DHnVsXw+pMOeLdPBOG4SzGtciA+RUbI6nu8G2B7cageL6YgYu7VYawdI6ZsBSxWTtTFOmY9U56UKG
/GDoTR8LpmAjtn3+eRj+9bBZ3F7JDIciPlM4BAG/EfXsfQjsus0GRnsSbchYlG+aBi5jTBZ4C9jz6xPmf5sh106oo3D69PkLTd7cIaNrrQ7X
T5ip4DcEHN5CwxmzpxrO+MkfPmPp1NYnx56wzZMy1ua6uuw2nOefgKXU0XrE3lzphSwwS4zA8YWwyJtG+XnxnBRR12+dWuwaHyjtJrXW0Znx
DGa88xNOEPuA7fm7GyHkk1ZE47MG7drVTTVSR6xgXpQ911maTqi4o1fHxkZ2jHDdCT+43k8/F3//EsvNxuN306wb+q/pGA9uuBYM/k+5mjhs
gD/A09lVEz3tLaKnUMiOLLUjdRUXGDFepYLILyew9HJ5XIk8ToXbVnDTFZCoEaWT7Jb97qA55aJxkih4om63EoN9U2H2M7VMI8rYgzpFEYk8
vAQEAu4OFQRSnXsbQInQbbZPcu9IhMGBFolp0k12WYuplcPd8CKgtbKy2zdltmpEedhoAG6WXieB5BON9YGqx62E9I1xS1ltTTZKrF2ZVuGz
mVxo4M3o2VIIDKxwtQS5pWXJsNyKZ1uOtBbW1ExgSzCJsJZ60FC/wnIWKLaMbBHW4AN4y5zFYQ3SgW/p+3GkvDDlRazc4WlbPpfz6ssdqUON
NMczkX/6z9loq2gvmWbn1FnQp9WM5tifXeNL4LhIZ621drRWsaAWd0OPC9J+X782dE/oVw0gmODEV0bYpj3MlFPTkobNlbpvEXSs4A9cAKgN
PyY2jWIt0SLbT7IMfCAUf/p9cZruoQ7gvBXwAmPDShRMhiMxssAaQ4C1P8vScog5GZas11cuGhbDobMG+hGrN9FlvPmT8KVvGS0GeSubffHZ
PPV/UXvPOOvvUdoPcupW7+hQVG9lQExG27o58gA5seWeKF3rVX/oBkcrRsr1TRwPAogIh48bdyC9mKdt/KNLq8WuXSoCTsxsyHuUrH0xa52t
7Dh3mXSMhHJn7jQrAan0MQaDohf82TcrswwZHEMPVfL25BUgmn3POKhDs6PdInwYODoR2vzC6OHYsLX7Cf8hJ7nz5dGVJpzjipMVUUefhq8Q
VcqU5Asii74qPH377btbkHWrpaKn0aFu9Yr2Lr5Ibmo+f7VpTxU6AVjsMdAG3JpqEUMXvJqX+gQmZtzsAOGd1/c4nc0B67B9OlhbDSe5U5tP
8NYMDU1nW+xVTcSNDRo66Q7T7JrM6lCb31CPsOEeQ30D+CIEmZUyokRsHXQhXiVaEYM1OXe88AQw5lUfpPObLHAdCGqSleeTduA5wvalaoxx
lr5LVnF49QFTemL6JM51iGFTdGIgFl4CW2G47wwy8q2czKcE87i4xGRWE87MVM2wW7ysXGAMPJ0+UY0X95BYasLkiqssPrpqvFbcGeBs5Q0P
S1PE1HX8oB5M8gmMjxkngSXKjer2hTPG7tSc8V2W+kUzATivL1C6Ic4SdtCOWfy+cjB4cceOqjhCmVFOYsyirJPjqTlQ4B+8qhNuYr2e0CWc
CF+1oas9ZX0k83G65eOgaDdA47JRBlxsf96J9YgpBNG+veTMkWVWcV5wpKEK2yODx6CdLuhnjk/x9vg2vat4YBxWTJGz0Y5VEk0FNCUMbmQQ
TeL8UteOZjYmeYFmNsszgTrzLC8WXtAOCDpneca9YbTNuemcGzAKHRwLhmG/BnsOLx7N8CB/OGSlm/HdGzmr6lCPTKWL/2lFdobNSVG77YfZ
xRw2/QpKJGRIkqsIOLFW9sA0a+hcrGJh69hKyEgT+CCXLQfU6GzllWE0dM/g++WH7KMnc5A8wiRV471Ix7dZCj7zWcBA03rR03zSR93oTVbW
W3Zg82IKt1CyLY08FVdjKqYHyaDUoQ8tRYoLrBfq9r73Xr+pWhqS5N2Yttraqg/33Pd3/auimulaXkeiFlq9aaApBlz8NZ5aTApuZOIP1Heb
zjEOQA0+Rb0QEYSC2Hv9wnCwcoT6uXNe65pCaxC4FZgjTMm0q6/b14yspnU3zWqGEC+xfEv3zQw8n11fRD6aT1Si4nFRTEnPao2c6EHCS12p
VMhUG6V9dBQboVIz42/KBYqOTcUPrdQu0908LGaus7dcPkEObZxltDLqZNXA07Srr0YFEOlNp/tOMg5+S7BrxTwmj+VrVWQAub99dYHKOcq2
CPxkQ/BWY+1JVky9S43HEJR/EtG1p4WXMQGZI+pg4ZRXU2cNtMwX2NidthvEDJdZmRdDzIWipbRIkEMb9W9SJPoErjLOTg/Ng5CELoeqB19Z
5zrDs0CGGYhhHPGIJJ1Kuw0czVO/K/3etas9YqtUWms6q5vZn9vl65OTN7xJiUlQttFuA2dU02/qByuSQovFCOShjPIXa91GDuo9qlzBlsTP
2dCCVrET5ZASuKqE1jxst5mf1i+bgFzfYJKhVX89X8PFxGMdyCOZkgC8iqRedRdx+tpxsI6bkpZPBsoMn5Um4yt6WAL3GjY+1yyIByTrNYTl
riGP+ZSChRP++VGmGz06oq24PGxnT5VNYVSu2IkX1Jdsm9B5Vqfws6Eug1en6JnkYUFVwVzp0/lsxhrTOJje0eU9ecNnysJLC4rwbBIVdAis
6qn+N1U/nul/r+qOPk/Bm43hsmieDbShjjE4kmfPEXt+BgeP/aD16jGU0Imt+dTfpdXe362VCKUjTudohP/X7O6igO7IgrmcT/0LP8r9Kmyn
ckK1Zi23sI1ILzdMhnO6wKZ06C5SLNs3urrbkn3DE9bXTh+SjTsvi6mSvE3hjwuViVJ52JtUmObe6eGnZM13xXGfgaLjm9IfHzq+6eGnrRoI
NIThoBEwttyz7xNBcjrzgaOzQslGcVFnK2lFmrCo4rWgj5gI5eNSetKGmQixT2mF8RFZBYJY8NDn/N3w2pe4aG5+2JN/PvC1zdMns8pTcGe4
JuoeWmxrJXwOlYDuq9p8qZwYAXSCJhC3E8/YtetHsogJz3UCNJ0KAVQRR0Al7om6LOjN2PxEGLqhupOMDfLJTfEuG4b9GLcftlTbwbcy3C9A
ElUxsWY32hPDJNWI4cjXjxpkt4UJU47BMYGD0rMcnJBXFDEi442lFWvs/iFUdBRaXE+MHJnKwFTpUXJiOqIUmnA9IjMaTMSJ9AO/BlkHFXnG
IYoud6y5Hbzz+rNxiOLPuPEwLfEGdaFaIokhGsnep2lTOdTWxx5D4i8u99JlPSLHsZTiX6APDlMZSDs6WXPCzmjGCmSFVp5M4SwVwPpVLEtj
bceDIjYiLFSGIJNlOPmiXYPQmPNM0WiZXcc4KzGs7yTLOHDoO7QPKlWEEuB6emIAVc6q2DK2LR5pSzsElxXeBTrd0bF/i0x1XFzmg+Rino9n
OrcrbSNUVzGseDcYpBMOFgKjVXgFXo2Npf3D6HaoRzxbESotADe9TCkWeD5hByjKS1ThagXTqgJjbZY4yxIug331IGbbTGq1hYEOOdaXeoML
ovgEFrAd9Unxli0RHZgL8Akv8ozhMDqX75HtVAhi8PLzKp8Y5DLP1iS5/QrzDNJnvcvItg8z68xiTvl93bTlWDV1Fs237R9F1txMmaO0pBi8
OAGSL0GS0CkVpZsNK9utruYz5s1RdqJW32zMujwp0iAq4sOmRJwt9W+sBok0W/xPpNxzid+KGnoJoTM2ROQiuRX7GGmbTVAh1hfcZsvzi4po
FO3PTkCXdQ/ZsGeVmNQKXLFbfhif+POAG8BUx7ejLaNsQFuipC0S08Qjynkv7cphtOGBYV6OO/FiHmCL/6mpw4aOW8L6sa4zV/ez5f29uBXq
cba8v5taaWXOlvPX4nFQG7Ll/b24lVr0rfBTTVtp8LYVWMTVDUiYq0cX6w62+J/agR21xJb3d00rq33Ysj/rRiDmsxUz3utEn5gb3slRLdUi
b03XUCW480Sf5I2at4H+IzYldR3Hubbjv9U0UHAGmWY1Caju1xteBaOQW87WNRYhin/Bfzqky+qwaOIH/eLnxAj7WDqMhGs9ruseZSOUCikY
RKTiIqUOGXXdVbPsuvc+jxXWQdGuexD1BeJW1nGWOxAEmFAiL0K+8ZjjQRB5NDbXrboMdIsF/qa4mA1dxA8kuJCIaEVS5uSYZ5TjimPB4qH6
x1LMUoRg44osu9p4upIqV8QYabzsKb1jK7vfTmVVTmztFJaXSWsYQkHYD+Lz1fdKmW5rxISQj0wpXkc0SNDCgQ7rB/IMVhotKeogKx4MGaWC
lizb8c9bGgI2+bQQdJJYhK9RPll+Uo4XWKTrsLMaglOeHrE4aYsJz2QIq0sRWUPhMgsGB4KqTV+zEK0xhEZYTEM/Bo1B9hixiWIaRjr8mth5
6BQRO0MqXdrP3k9z9kSokb0F/WPM18DW6KdwyKXM8xAI2mWwkHA3L/FJt5+OgH32Tf/1UIU7NQbbj8na/WDRcMyKAqCYZZ8KwLLIie6AxSPz
KPFqlL4+XOj6yjXDLbtW9a3ZDzyO4HiryBK1lwtH7Yf6arElxGMyJEBUDBP/FWXRjuOjzONsm7VRef6HCpxEWTN/SE53rt4y5xOgIbrSjN1M
9g3sCG9fIIyofJqRNcykHqje2SCLL1hMGkZArLKr3aa3AnqNZifX07S8XMUP5/5SB739b190P65TvYpwidWOOLe5bgHLvyaoa4kDztJnKw3f
SbJ2RJoV4amBUlohYgUe2+173oIeJW/KYppeUh7beTm78vNIGH4VgazpZu4qGUZnKx+yj3DcWJfbmARzj6uDb/Vby8lh6B39ZMHRc0ToQ2tM
cPoBo3OrcJXo/IEiS/tjouLCop0Xfjuv8wSoMTN21ANBhLlOqPJeThw1syfCsei9LIrhxV0WRW4dGTj5ouxWkOsdLApGD0eWZb+0YzY/Jjgt
52O2Bd56SVmjI9p3bODKltantk+fnKt3BCEYOBsnvHuHLwvx3RtOlJ9+6+lcZQdYQhnxUKr9n0KuWjsRYVCGl0eVBgGrmCmPF3p7KibCqEjb
yy+i6xG/bm0ut8jRN11l2GLewNCeyY05whuHIj6gUYB8nGzcfDWp2sKtJ1KZR7eOZ8u/tHl9J26fZ1q40V8jBul5hSFo603QPZnE5jeM2Hwz
eDK67KJgs14KNDkFWLe9UYTPa2sQfHeOBK+NsMOglvIDrWdV/qwFOcatfyj59JqXG5MQG4XIQYv2buaewujMDTW9LLPioZlrBhY3tExondtg
mu91pQOZV/y0TDYqgzpLGi6+KIZ3Li5m0AuMWiWto1c7z58+e5ZU6C1mTf6FLy+73O6olPaFouR2PcCPkgMVSHeAeFJP4CbNhmdK5D6oP0oO
jdUDthsV43FxS+blI/ZRI8N7lRMlnSRe8A+pwTYmPAXnxZLYj5LBKW0gjqPpetP1GOcKnww7P74nbjh912SAw7KTxU/mWIGxGhDtCzc2Fxgy
AGVvPHuefIv8JejidO28nXxHRY2mDN0gMHzkpDKmEkHDjc3zJtmZGzakdjE9849FGje9HBEjB+6gOa/do+QXNLRGg6HxHbaAvTpUFlgZG8h4
y9FnPSCtyY/JxtLEQTvduXF0jLFHJ/m2zqldPZJjrc1lnja8Eb5V3ufRF4yFLnShfMuhdIhnGEuVD/rXx82oZMB4fjmHAzp/v4kRjch5yPgA
gWAz55Dhyl9VWxqF8Xpsd2SeTbs+zflWocHZO7ZBBPMZoqH+BdVUxH0nrcEkY+B4hw0aNV1H4RyvjxSGn40F/pGWbjB+fD9XhgRVNMa+lgCc
cO6ys69B3b8Gdf/SQd11yPRjhCDjIGl/Scu6BE618SqAgo0fK1qLx3LrYEy3aJDmWv9uU9/TGRGwfROzTG69rpxJy3YRZv0DxN7QXU721qUA
cVU0BAKKw8U1kvHmVnKDtmhwfvEX2C41rESJI1yN415UuE+gabe+FSGPx9rC62r3A//1se7KaXChV4PA40btWshUq+b8jk739ahuNwHWZU+m
loPrJudxmMGpwhlIf2hYdh4Ep1PZBSLUVROM6CtN3YumGhbCmZ9cj0uzHsYRjlbC1fWrCVCVqKjlG/irhfCy3yG6GbZO0jeJJpH4QQC5DhFO
3ndb9I+eTJgUFQsx6hIhVG0gerGixltqwNP1zfOYnKYIRiUujG3GmI7ibOXfE50t0KOofDwLNHr4vzrjU5A0gscp/b/TRpXYh3cftz7cMLHW
0oRGu+YcEw0hy8Zq/u3mxiAZ37DoQNtDLVa8zXnk5a9Te4mxMlqZueKZlxuJM2Y/JFVSJDfSI+HYfl0M52MjAYaJkTrJ8cn2ydvj/sHh0S/b
+50gd6KyI1AZGu+RFinIPNV5aN6kxvRIJo6/yY709s2bw6OT3m7/qLe7d9TbOenzFHvHHRv137YHxqqbGtUnW2aiitLUU5cUXZV0up1EveXg
XRxT2lY9MpgevipKfitzPp1gLZvXSbmgcX+B1TNZzd10yBGcfUz7xXTWkBUKvthsULN8bBbmoNgnP4clkkFxAqjmjE+Klr/eDr7eDv57pHzC
pDNnK0p3br0RVRqoIAlTJAPTfnGr0i9ZOjbploxX44kN6Y2Km7RiFDseXCYUc/L3YZmOZqtX+fs8W4U6ZrfoGqvfP09+VCQ0KzB4c57NRkRC
V7Pr8eMl2v/0974G7reMva3UkxGGOLuSAU44cLgy3JsMH6sgFTI3xImj3czepyhTqVAq2eCqUFvb4OOnn37SHMSMY0tuUTqy2TOsK01b1rF+
FSu3FSACx+naVqTDqYyuR7XhbNj86ZtoCyBAoKZCbbP94gLGuf7G6YQCT56tvM5gwnAIEnrMQOs/1A/otHD79FzBfPdX3+01jGBuJYdPiFz+
aVHL6wLZLBnEJhrA5oExa+LxapaPVVN1E2RQr7b/k0XzDLj6WIf3iGZ+tqO8ynX+bdYjYgc0A2yiTCtl9A56FlNdh15Tfu82XA25U5H7rQ5J
DGeldu1dJgbIcX38j4dkf5M0uRVJJYXeatGwYf7XKH4j74d1yApTcN0rMpZ8KPRfHWuknMjb57ff9vXzZcN72J55KI/l4XtALKnPEKepkfZj
kzDOCX2OsaB/trTzogKrHUQnUBJ1H8QD5LpZTWRGN0B8NAvZWSTVOfsofUp8eoqIiY+OnGMeBRE6HNF7ebg6n1KIUvQsvhxngYM/JyYWNyBt
GK7+5Dt1X8nqEQqN5k3WHiH+Zavl7ZrlunRscIaO1C40CZGNFjF9qw3QHtTECgtrRx7D5DB8NWlFTCBBQLyc4PFw3jz0cj04HBCtgvtB1EV/
P2yjIJRgZY6jTmRj5IwOCcF37OiOsbCRASR/RzL4O4hO2WDOm7C+f7YligTTvMuz8dDmK/eiEvcxIU8EfGldEjab6BjpdU1Mv04zvDxNioUB
Kruqnhd83O5FneIcBJl2Y3TxmSPssEhvZJ1ugvczknJN9ChdBlt/givlZPr6BS5x47sOXwRzll1mWUVOh9N5OS2qh8X6Qxh9eU2/iookgV1+
OYRqyQz4Y5WsW5knreiCcRnN5WNqXWcp3IkAt5dwVQUuZTARSZ1D45DUpZeHRL0WPoEnFOHd11NxhiHVuxTITOC9RceFx34ZI47yVbtwm8ea
BkulBsr4GYUl5z4ziwXlS1XYRxkSbnE4LTei1uLAcgrBlYGBVJRudEJeEy4wCRrVTZq6fBwuvz9pf5vhadw1ThrOTpNo7iTLmIUt2ocUqFvN
z79MPmjTLIFYMx78+/nRGcWj8p9z3F6WirwvkO5bWwkDMEq/Obtr2Z3QEcvV9jaL8FtfeDzhjhD1G9Mv1Mhpm02mwX7lbnSwrC7ytCPOiaYe
UkRJgAwyslkKD1YFzI2+ADK8cZbEA9tneSigj/7sVVbWe07fSOA6osUfjQcF5n0RQfFfyPoxmGBob6TaC+suswvpTtI9Pt4/rrNP3p4pbahS
xx8Ar6Kf7fgojnu3mp23YOqrmzxEabGY/2IgELg6qotY0/LtWHUd5jnG/+BJfCuzHycVCPPOnSTPuglpy+jBEhVwj3XkMFsplJXmeMVJvlFg
fdN11BE6SdHZiqKdFZVjWeU7vlPdYR34Ddeo24mbodg5FYwGMND73Vv3F3lV7Ha7Mq7K6dnK2yorV7dBCIQD5pe7N2VxCadSY1u7JO9XeR6b
etusnLcfcsLFclPH81Hjk5MKVyMrf0LewNqQrWpIFQvVTaZtdeX1DUVq2YZE1FoRxic0LMcU8D/MgIgqUqUn9pmOno5qQqjEwpge3yOya02w
W412G+xWCcfde4knx67kSX7HUjDRQcdJEDF9hIGq9VajIKH8YqL7oLziLPWfreAblnoT7DuipuQgnz8SNEZzx0eeyWxBJGih/fwXRIB+WDzm
kwfHY/7ywafLbJjDVX7WpweySCzhg/n1BVLayFSlYJL8hvOpSUX/tTlFI3K61muyTZIJN9uJN2hHOuyg8R+d53H/WTq3nd6kJUDLnugdA8y0
mJposggLxVBd2lOtXoFqPkphh+UKmoOUL0KbLzI+KtPJZdZyAXVJCgF+0m43BvKsEX1xgAZDixqTL84Uu0CYhNN8XHAwS3rCrTUFc6MvNlZb
tPI+FdSXuuRRXy9ONw0xCJoIqnMvv75lqGqJCdbR21KwBNp719OaxfMHZBFqXvPmyJ2OZ7OXadTkZnhYslEoWpA10abGTisrfdxfyFwiiURz
9tBOII9Q1GTOTVqbFpQen7QfFEspaphQzfiA/KQtnTtU501tihuvH09oJZTZB7+eKOSYVKQ1ujRM5qWeW1T8p3ulFF282PfMKOoD15g/9BMT
fC4D/P3yewbQ12bzDEDnRVCPA7QU991M+rkucvMMDIKWszHRfdRTmTIaQe4cWR3vjhshNlnDeQ2MDfXLHUnHuDP9ATESVydZ+/xjviqK5GVa
xsdbX2q8BzyqNEd9Z3hpzRlasuwJoF+s8nKMbiJj+I8aQSM3B7SJE8aXDHkqqZeVLfLt86KskbuiZxka2IeTVSn6w3333THlXUxvN5MPZTYt
ubuIe7zXgt0a4bT4wED2+8DE8JXPbWpDvUcCu/NDJXGW8MQl5tCnLEs6oLXhAe3ayGrkwmmbbp5HbNAZeyG3yydpeeef2uznuSTzSBPuxKRb
arls6tPOZQLFi3ihTmZ8wfPyg9+DrZrDbQFnNSkOA6kGwycxfOcqo157Ea6mOjXPZxZWiBA0XnS6K7ZRbE4lLdTABiF4MG/GUb6lf3X5LI56
+C7AMQZ9dDFcfE4MF18xjNEuvcSYgxv7ZhzgtiltoLJrVXIvYkHKpjYQgUHFPR+IjSyI3Ttd+4rRwOLDcFltv+KhVIdqVFzS2HKQKOglyVEC
eyT45GZIB32dki5yv1HsuMmb3umi0ameWJZTfZFnPYUarR8rQnh1I8lHqFoEMb+MoYjPBMW/o0iRg3LtZd69fBNMu6DKOx+ksbIYx6wkifhJ
w7kEwRPREIkVzt3qQWwlApSXhJK+YSbn0TjFZN9Dyj8CW+L2KqNneWA5OtYudxaT6lS4UtYvkvIyiK+8OAmaGzKW92dEL2xS8bn4YZP44BK7
cDc7owa7VYnDDh7D62gIeZRSnHvSF6WXPbSMJMNDlgRExgm7R1M+w4yeSaXd/N9PeJGIxV+C8motB0NSZMJpR5j7oruHd5s4GtzI64d75WnH
o3F4zZe8iwh/3FhgHDbo5fBLSV3MjEfJN6j+O7mbZt9oK+mrFONtJKk2CMCHcATom5oQiA2OjDinA4BPbw3GO0/rY/yEk6SCuvOIAtY/xzvN
VfgkW1CJruyed2qdatWqBbrK1DiLxkePNcCgCuHV3796iwZ51UdTZ9WoOWK831aFm6oZMET3kpHhrW6wVr+sAIrs+3vCUBNHHlqhrkAGZPox
Wd943hQWhi4jtZHcG8JKLkXpZytvPL4/K4pkXGDu5pqYng4Hb1zYz4DHwzo8fioY3jFsT+D2smcr8BtmDJzUdvnrRoPzgcPVpbIsSLLbpE6o
7THQtvBOUAEt6OFPP4N4XuMcBctKzxdL3X05eBlhS9mYRtC0tNeMhc+z27Bh0YzehZxj1Bz+9re/Oa/uPBNlBhFR56CJtoofhkbqOAdlB+K+
iWBzfgdYpEJXkeQAyB+TNU7DTX/9pKh9v3fw88nr/vrzaIJT8swjozbYrvoZJ5/w2USvwOFdfJFjDT+NUVCC7hQDfZ2t/Ok1PbazuWLyXaJj
rAW81bWM+yQK6rh2OVvJk0ZrOiInm+FI74kvQUu/bu/v7fL81Ss4HvOEm5C2liMq7IDo535mSjpd/Xwyy8daTEdfdhspMLRJ4nAZ+QxuBONx
cpvm5FaG4U2X7CdC0ia6mSG26A35C2+DhfYYDVvjc22PulfvhemHwgzKItmwfSAXjhftexmwO1UpmxfZ4jckmeHLiEi/TVZtaNTmpuWwnf2Y
1Cf+iEcbvMfdRmDVkRv+tJwMKK+h+WSe1XYeRPpoNYU5IniN9beim/nEoRwZQnNz47x9unZe32E+cvqEDfJkbW1Nx68233/cSp7+8MMPDZAx
m8bw1COVRsHwPr7pie5qrnmOsCZH/5PH4xeAYaI/PhyMC9h0kYSu9am07hWPprZhJD5NVFzndc9qkijUEVBkUj7P0Nk/m1OeCjchwTjaS6VJ
VW/lx6/fnvSPdn87ai+w5UGLysCbN0y6SgH5LopytlC03i9uVzlER1rdTQZXZTEpgMaocQcOLPSvQ1deVgGRP6qyKMVU2nigUfCeCVPot4vf
iesOreWQI+RoU2vBDBXZG/fS62yYwx18fNddDGyjq1L0OttsKlV3EApHVGE8Ja1OxCtNezMOaM0p591F61OtaPM4Mrge40rfqRQBXYcz6DFr
Y7/LO5EIhm9mpszgvGu1aRWtJTBkHrE66Hpe5f+VLeXoYpqpjnXbwLllMao+q4HdwygmaoB3NhHR7oWBzrwc08XLiP1bKowbBt3pb5kJR7xr
5M5wvWrUqUi4vfXuBuaiWd/EDe9jmvFtoiKXGh2B3IhBU33NYHG68vwpVdAgxxJ6D+VlKUehawRGWVInBTa4HBcXGPtBmWPrysTYSQGPALNh
TCSJMnY6r4xT77L+QZ/XN0jZH00eYJ8lj8wHOQDdz/NnUfAepslN/ldycYwPRfG78EVzhiycw0jTfBHDFH3ezLqb7LFyGttgxCV0wZYHp15B
jh7N7bDRN5UJ5wKHjHaK5ZhwORrx4+NOLCqQbgWHTDfrJumAuAnmgC8wED/0++4WA3p3pRdcnVvTYCmXpqg7U8SVKerGNKhxYVrgPFQt6TgU
cZsZLHAYWnALrxY4Ci3rwWyjBJnrOSUZIOvHmGNQ18alq/cJavAHWsoXKPAD2tNXfXZuRniNP1CjL9DD/IAW+QA1+v/MHuT/s7zvz6f6/SwO
HcX3To4YRWG8bFXVR6Pf0DI+Q585BFjaFARs8q+OA9bkHPUwx6hPjNpV51O1jD+VlIL0MmxFfEswkuhKJzk9b0sMh1XpM9b88LEdDZsWNPHK
sS3bJtTRd9BDWAU7EelrY/gNQY9U8oFRMgblF8HDvBWGOtPBr4JoZ/xPfbyzLT+SU1PEs63w04K4Z1uxj07gMoUOHb7MmXFE+Ue5MK30qTUK
9HgYkya9DrVblef6rhmSFL5VSGRx4XICI3Og43iUZJUCzRYDJxnMijKe4OLk9ze9/s7r3s5f9w5+7pi0VJ1YyGSYvVNd3Sp00OSpCRFsxKjt
6VSH1NVlOkZwTYhfvDE6kXQdFHyNp/s1nu6XjqfLlxU3MGLkPu1WuG9sSVyVzUTE68Wds9JZPoOdyB8XS/WBm3MLB/G+O9nX3GRsEmw3dJKK
ONScUc/mSjJMpTa9A3XXoKOly0E1zrJpS0c7EvcQnWbJN452wo0YmAG6ji0tymbwQgWUm5sxVBCN0IFYj92mBK/QidKrflBgfDSTfmjayvY9
MKReV/SMWzIj75aX8l5xrSBl5VJpKlG/gCnqkA/E0k+x9rLOvZSDXzoxL+vVpqEbi6NydLWN4SZuudu13bih6zYzJT2uDRIbm47zyj3sh1tE
1ICRB+/qq9RuJt7tjhKZnollQaOK2XtEhYb8pMhSRFfJ88fqQ8u1muiW2SVeVlXMT2fAjuil92vv4KR/1NvebTftNpFMFrtakFCW59/lUVoB
g1uQmsVZksanyponNHfFFmdfRVhFNGyT1slJa7mYUJ36/4/TKt9UwvafgZy/HAGPDAXrMf+bU65l5mNx4mrgN+ux3V6CIJoipd1j3XOlOMEc
P2hMXhPb7DSWngcm4n52fTF55Hq248UYxgO/bCc/JWs1b1una+eOYYMXHM4ka/Bjc0d4Q01q34cEPY9LqJ8r2XJDsuTOHyHbOjVrY0MH0UIk
XCpWiPwUm1kXQyyn49aGTI7cpTd5Csj8TolanEwDZa3/1nzbfwgmAHmvO+NF3pgdCom8jMpbRtdNK+0C2v5jJEh/amj8i9fhTMiTJtdQjCLa
MQftVvDoXXObUnskshr1OWl9kG3X1GmY1/YPuCN5a6cGFs2NYpJ0WjYpltJpGVWPU/JV1fNV1fOvSqxqqM3a05hfMQncUqchYdaWR3OMaLOv
YLTQsyQEJDa8Ck8Uya9kjXtVgHcLHxldXGR8Jx/eE1D2T/90OJV7/B8EZr111NLwltl1Mcv44ZXNpzzLBLquFNdZMslmt0X5ji00QTDAZJLC
MOWzTcq3o1xyLrXtPWCA/fhP88N5yZYz6fAxHYcyH9bypP3+7sEwu619iMlwhJ+TGfnFYDAvy/si9mU6ZMeFB4MZ9hAF9ZbeipILIHw/KLd2
Ln6ojK5c0Ng+zPfU6JswY2GRaujnJ0J35b4KORgtuyiGTgYkeauq5lPM1mpMaVpqkCDkhYWODL/NX149CQxUlH/GaiJouhr+ji769nCIp84D
OZmVUFLuh+wo0MwLZYQLPK/mk0/gaSQvyaDAjrjkRgv+Ki19lZa+rLSkXmyv0uoK6Mv+fZ0OzB+FfnXGTJDPn+pXXo6Cw15saaUK+aOqLzPO
or3QsUomYJ6N2VruH6lJ0Crzff8lbUrCG+7xThMTj2bBpbuu4T416W/n11OV/XbBa7eTszOMSsrJO21aXvqzIbKsyuopUxyjoR+lmU5ueOPC
Uv7aOzoGCoNR159g/YYeoY46dexidH85/BXqvukd/bJ90Ds42deO9qLKq8O3QLXB5+Ner3948rp3FBad9H4BILaPfjdAhHXMkLJOGyews9M7
PpZQN83pu6QlYYKNuPN67+Dn/pujw5PDncP9406b2aQiKezOJTJXcV+bKMI5vAM3z47OocDGWx1pP9XejB6W5pz0VVTmdIwfjG6SkWi2EjM3
ilegulHxpKtstqrSx6+029ZI3Q+ZayLjKkN1FJ8nFPiD/mSzSaVk4JQMqkTEzyVNQy1GFVydhOMP9jH2oK2sE4Po3lWUXg0GQ2DiU7fdVBYY
cYPjkp2VZ8jvOMW7zWjB2DSvjLaVKsNtT2Gk/znPjG0s7lmnpsx2QniY6nlIwYbGUP1az8+l40orLVSIxpYc2InIXc0HAzhZLBUiWCbWBVcH
pHe8UOPS5o+JQzq4cp8SMNePRfqt7ClvVCvEvFYYNFhbdloaKEGqffQn7GtKaDmUSSQH/yo4HyV7b26ea9HOTOhsZRNObzSQ1m0DfI/OVk4/
6OKP5u1eg60KBFBx8tWtnC3i7qpwR6ll0YagQbgjyyJOAcyfeyfoPMgjfCQe+3i9u84njEpQsSkyF+tY4/koUcZmyemLtU7y9OkTGXAOQaPy
rRjCtZmjG3JDtAHAPsTafdz8gDU+aoRSBDNJhVjLDamgGRjdx4et0TevCWsfVLtT3eb84zc1YHkdnK2oHjS8HwVhPlJ5aHTIJRBvdMQlEh4K
/rfSbiaIv0Myt9ft0cW9IpPrKZAuGgKLqtO0rLI++t6AFIz/guTPHvYzY0CNIKmdTKB0VEB5rF2BpIho2sT1XXf3qL+dHbcBF6e0CXQBwqXa
kvGyRayucd5g2RMsz6FyU/gQ6ccskfGkVdjeQnZ9C3t0ZUH3Zyu6f1oGuC54y9gQDqa5r7Arbq3OJ+XHU2WDvtlMlPRRkM42dZwcZ4NVw/tW
/wrt/837pq9eauWu08kc32htSsKGhdWnURtpEYRIfzBYUGxkF/XUtjlv3BZBV7CIMEOLVw+njJnIKKdRsMyT6/2npfD1uaamuoPpKQFarncU
OqsubGROZys7ItmQSQ+0FF+yU5KDnUu45BGdbG41H+BNLNRFh9ZaAz7wPViJS7K7Nm1cA4dyFgogMGu4WRdqlWt06GhrR7cn36DwnZrBOAUB
7ea8TVdh/JlYx6Z8ll1X6PE3ws+WQ52HM8/ez3Dm/KeV3SgMj7qIwsBWcsb5iIOOlTC2ok8cLFAbKcwgSjXYRO7272ZKo3yM9ijs7XTqANFx
hzpvtxvJekc5nH3g6pKMvZm3OM4MxSty7dWlIO4JNIEc29GCoApSkFXKe4buae7VLZBbpGTXN6O66ktS99l7eVx4VjwgAMWNr4hYHGcTT89o
9zNWWFXhtz1/atHco9FHyVuQegdX88m7bJiodNB4gKc3BUi8x8f7ycvt3T6HcNHK7EkyTstLm7ew8uMZRvQK6B7tx3zT7bVi9ML1kucq12lO
aqEtFCZbYibRiCa2fmjMwuYFMNM+OmZDh9dAu6YBiB/Pn7x4SgYQR+jgAiuy/vyvL7lJVdMVrQY6fhMx2d6jUejkbL/b4tqxenoKqxyDnuq1
FwStdTHp2iJ5V5vIs4K3gCBR+s8AH/jfj/qHJvCPyep38H8kshuidD4auD4Gif3UDop91P13womavdaAg46TzEka40Y2LXOJ/uve9i4cn/2T
Q/YnATx+0JrwuT76kJGLy0dHV5Bn3KZsADU+CjZk7q2STak7k3NCBdzGXn7t6spDJIBfnyebrmGYZBzvgtRX2n6vIc9mxycvPOLed1GvPG21
u+PiFh9ZCLb3FLrDSPlwFrfPnbFuNPNbZsCo3LAZJkzzJolaosGqWbRVo2FaqZu96QifUtVvMy8F8GnlzJQN4wVc596ETJwcrU0QleHAk00j
ZuoN6Bez9mG12okKL2LNaGGHcg8pxpwTOwjVCgFAZiT+4QPiCk9cJ4gW7vcRCVDPldktmy/nKNdvPHvR2361/Wy198P609Wn3+9ur/7wbGd7
defZ9su13Z0Xz16ur4PMUhPwHl8NKASG1P231FtCF5jheosGbHeH+WVWoTOdT/NSpLxOB13y6i+zvmrAI3TUvNohOtEoybKBqJAd3xeKudTf
6Vw9Ugncvbie4HMNyH5Vd84fWuvPXWbpYMI2aofR4TUm9Ash3D+Dx0H+9vVd8Ou74L/oXRBY8KRwHgI9f9X7vgs2vOi1PEsM/1m/45XXFriW
JvyqVPO4hwHhOuqNj6J417zx7fZebb/dP+kfH+78tXfSP3yDq9fhEFvjHC9x/AqoG1fjPscnMc+f27/2+nA3oETeph5lweYKeNmyqRQ7Vk0Y
PC3aWnyd02bL9IfzpMn6FuvPQKNyLIY+x2Lo0xlrloAwZ/UXKpU441P81uZH/Cha0/Psbpq5HWOU8rrqGOrMqax3PiHuze+wjQ4I+8cmxaIT
ji1WzQnlxa97diqhMaAfzU20kBO+V0MPl81t9ROkXeD6p8do0nW2uTbhUAIthRcuJS7NeZ3EbLxt4JSmIUiJveLmbbP2/nNKGFbbGMsj8Jn2
OtJKvA9d2tSDAtK+pLr9qCAoSLL8cA/9BkLmI+h9lm2SKZEytCNhWOtwbUgUGQFFhh/gOClobV0LYl1i4DBWS8103UU1M9ZSeXif1rPtxIpo
Ck8bC9Om0meNhVdB6flmXd4CsZnjzlJnK4eT8R0JD+xXUD1V/z7TcX2MLhWDJxr7Cl+n4jnrRtQJ4b5Yq6f6mqBygqZragQ0q1dKSLQcgBZr
AgGqY0zEm9PRMhgBwZ1Z3V4CdrrUs+/ERT4Lo5RNnh3DQd4CWQklF2bRBAIexxc2FoeJQCPXwKo0vdd/axyQY4a9wbzMKE+XOjtx3vKKwdGV
fCxuCaqW8xxOqjC8n+ULUGaOtS5N6Kl5QORtQEJBleyCnDe7Kov55RU319eUJSBKYyC5KYaXgGiZoZ594uSfOZN/dvXpk0dm8CmTf6ZX/rYy
G4uqqESarVg3W/Znx33X3pLg4gfpNwfUuIXaVmdK6B0mKulIXKojZAana+eWLok7UBgaz0pXR+2SDdeXaYgo28L/2OA41rgHsKERY6La+PtL
R6eU0/I9IklDoTaf++qjhd7NMJo3vqeilKz4EyuD9fmmQg6Z3b5Ak1tvhoLKeIepdEMDFB66VcdZhNmJCP0TZaYddStqG9sTfCmIM+Q2XBnH
dybCWPU00b+eyW2iupjNYeSx0puREYJT5+Rw93CTajpihqzMewt2M1wt0NhgBvfBtByiVn80Lm6jHJJkSDQHIJlG2UhjELnYtv2TPYxC3Uvt
oRScR3FG38cLQ5/q35PjqxhjYYQJ5VjYWjiQ6Q1tiFAo72PotA6dZmphOok62OnJzKnXcnlIdCQzkY5cVled6HS6zGGsbFw4vRRasHeVuQuZ
M7ENjoFBvhoGgW9df3i9eYtpNtEL6WHGbGMVUsx8CANx4+wsHmv4hKJ+ZalXh0VcAt9LO8aXmnnTp/KnhjRED+VTi3hVnGajAcvVhojgOYyE
7MUwjpC2C4YyXbMop0CAdXLmlA7QZMrMdqr2j6sEie0dMReza7xjvOaE9g7moAhBCD5qkdwNLufuiEfsEaQCQiTkGzIZFrdVsr7WwSlprJEe
lOIYA8JJZOFlpTz0+tNaV/ZMsVQvswlm08soiCQ/KBvt2Wby934xYTXOpnBPUSpi6lIk68E4ihgYMp2lGDa4Q1S39nc5JBT//fC4xx2e9lAB
mGxsnCf6EUZHsfy7F+xXeWwnrwogQBH2mWGAMwdlsv7xyVFv+5du8H40jegaHGrDtxoeQWA0cu/zz/E1fSp3xfji237/ZOdNY1gmtfc8Jhd9
WIrs/Km6DvK/dHyyLrVMXqz52oQmQqK42IKYyJ4wvShuMr+XKFUtQUp+P59OWH6Py9DGZ6ABl7n8URTAT0/EuiS7NSCmOSPYC7rlHQOB85qU
OJtOWXO6eoGRYNDgwdsQTT6plSRG6XU+VjIs3X4S/UaqW5xuPjkPw7XIQA2tmk7abrPmlDwIMEyMnoejevfY8WVD6bZQM1rV9KcD/i7Xg4ib
olwDBTKeClz4OLfWNbgNoNSPhRfN/uPEF1Uj+qKFQ2KWvmrSg9bnODDv6132ju7nU07YoweGm2n7PmmLMlR1H2UjYktbdSlo1LCTotvbOTw4
OOq9envc2+0sqvzb8fa96vcOeidvofb2zuuauu3a5DnbOm9qrwapsdlG5hSCEk8jyatAlbVKVvbemM8ysy8wHhIAqJrCeManGpnVCzUVqRV2
J9p49Xm20es7fI/cywUnvC3Tab+a5FIiD8LEyPjZ8qrAkWeMuL6pY/VPZtl7OlWonTQMfF9j1qEKfUND3UsXJPkd/tByOsW7xI02YSZAu9pD
rX+yf9zf2d/rHZy021ISg9HN+4EeZaLerI29OAdURrPDv/Z+3z/8+dXefk8rsvHhW+fMwEP3XXY3Li77+FDPEeE1qTsy5yuMtV6UmQ4fDl1k
pDlwZN5vjfX9sBhgrBdUPNCr/JPui8fKJuExzvNqdj3+j6v88mqM5ggYT5rhQDAeqXmtshhZTP6AIdxl6XpIcGzZdQHbeGSTm7yEEXkFHQz7
5qKybb2jxCAOAowmvnhXWJc0sxJNcv9ZaRra6R2d9A8OD3ptVMA4X/yxUzUxt8O0j31WNS9Hg3Sa0sUs1qiPZfVPTmpAICbu5V5J8DSmMLII
7pt8dNcfFwM2XWhx11v8T0f1v8X/1DP21iuofVDMXqE2RD1nK9pQf9nEiu1YqNRldC54k9/ZThA/aJWBOVFwDrgDR7CZKCt4Xersq7TCHdlS
k8dXR5q/zoChVqr9cEw6PbWICc3LKaZ1Pe4d/do76m+/PXldj0GJrQchqP7cVqgz7G4R/hae6rGtQ9tLE+xSIpmDPSL6wVWa102EBzyVg513
mqoq2GD3O6At00a/CTQ1iguPsX2wBOUvonpljXZvyl+etD4jBPKYUc+UT7rra0l1m88GV3jARk5nTZ2UR0Qw40Rw3qPef77dO+rtnq3QXR9q
OaKHfr9akQDsjZKLAtjsMK8o0yYnl/EaXmSYpjZRvPDaiazyiI5ofVhe5rOr+QVaUsIZWebVY2uwyhh6DEXX+ezxxQ/P043sxSj9/vmz7589
yV5sZFn67Ml6OrxY/+H79ecXzzYG6ZNB+ojr43/RYWJ97cXak/VnTx52TG15x5R9YBA9eA/JLipMcgvxPlxz0AbIj+Rq03UFZhMPxoUCcHQs
FyXBFLyY3Y2gLEKtpjpf/w318+kVmYLR7ZfF4/swPqDEvuqjZdmb7vT8D9zMNAbCMcov5yXnPqljJDxVw57vP1vT1OD71O3wPHp3o/uatc62
DTpJi7TdHcqz0yaPRnJMMTVIYHvSeIDKPM+1B6cE009E9His0vq09IFEvhP8Qx8g7SUOU4mnmm4wt4zF19IHaSNgMdqySKkjqqUPPUmm9z/2
arI31x5FDZTceHITbWeD4VV/MC9vsk/aybYbu5ll1+eLcP7Q3dzb2X2d0CALdrSjAtCg892f7/2uJlGGIS5E9IViotMtbjnss6aS4cedMKte
v0wvL7NhPytGldtZrEa0J3bv1Mx/y3vMkvpe78kxUHCgCUk/ruXQZ6AsJX8seWZshmfGR9msO5+Sq5UYxyyKufPFbse/9V4qHS3LSv2d7f7L
twe74qoMhCxWz94grZIVIw/APR8+dvMKmUHL1Gq71QR8dTdZHXo8EtPOMHjT5lyzLwsRXcnuA/AwL+8Pr3uJXh5m1c6D25o9OHTq0l/sBhSI
LaeRZsZ7/xNEHf22HlPnaf1dg+auWUcoDAWCnaOehOxDNdkLkJOPrGgsrjFTvPXlR2cKehDu2szLinf0jdM6emMfHhz0dk7Y0kJHOrERWVQw
omj776gDEZfEBEoxrVx7H63kY1cpmk/XEAA9qCPlKSszsdb4RcVHUoXOYaOsy/y3WN2Iwdz8oKo5pxc7eQxV544rlG6vXcmEJ5jyjGp3y2w6
TgfoI0XzVa7qjqY1RBgZ9K1uQ/dFmf+XSkH4Mq3yAZwpFp6Pi3BvQ0UtCADlNhWBBEwwqZoanh2N8qrtw/83uLxr8UW++HQiB217wTOjF7sV
H3qytmMoxU7LIJRurK0t3Q8sAJ/giab8mzxVttU6Opr2g46b3tntG6DA28M10QSch7cglIAtcuKz4cH4US8L09zq6qpxiNaBKDAHsoWaX/SQ
mQn8oPePcmknTyC5eKIc/2nyAfQuFVjd24HeUwyDjfUizriM+aiTOD0DK3i0k3GCdL3RjtVXQQREY9j0obIX7zaiDibG2Ii9R/rLI/vdOG+8
Z7+78cF2IiB5wLy7oQvWxv3ssLSNy5UNVuaAgCHTtAvtu5tgYCg3Hs5sxixi7RE3bgjFtxlTu8L9DVMomKgjDe3jj4teD/VvE16EkVO3d5Qz
/L6+UxFN4AfnZA6IecHjYvNwDX3W9Kf7EssQ6SjY9bH/RXiV4tc1UUuUF69OpuYk+jTJMkVGTFvxq3fvV+/eL+3dS+RHMqumQ2Ao+/St5QTr
aAfuo54H7cF8PH5NGVRK7ZGZ7FGR1tFIn0hRu6VHVn+3N1GyRZshkM8vJ0WZnU6KVVjfbCTOBZQTMpil8oLE/CTlMJbPxPWrVPPFaKh6eAkK
C0J94gmcdXwo3Uel962KXcKv7ifkMWwjmqDMKP5kAwz7N1AeLpxsgNcM8ffM6zCvFDivirLn9SbLdr1+ZJkF8tzKWgL+lmCI+FHZ7eoID4Sh
TUMnx2TqpxAn6Mf53tLaj3F2k7GvBPmq7fZevv2ZQPGXTMZlP0F2W0weFyPmFwqyHA79u66mpzcp5tacmei4gnXHpmMJY29EryvAGNh+T/aO
+54xM4ykGb8cFxfpOHHIhEt8yjGDG+nagmMhiRClQnc7rAQw7yMyW2j5iI/ECvEdxrEM5Es3l1k+G+toozKhgI/4fORCH4GP78IjlpA/UMcf
jWQcrxwmCXDLF527ikhJ9X1dXUYh1z2aWqKl2mkL24p6EoE8hwVtTS3RkuxRFzXUlUQ7lkbqGi69Rh4wPvPgmCa4HTYd0cYAJhoY9tw7Ojo8
qumV2M6DeiVOUNMrc6W6Xt3dR0KXuiU6MpcbuEKkT4/Fr3CzqXtJ0zvJ9uTuXoEralPWdBakcXFCVYQxJKyhCv46fGX/+C2dzDACm/vlN8zz
0nMi189naNClcfQekTljG29K1tGR36xoK+RWg+uvYutXsfVLi61Ra3AUy1quMb8x7off/YPD3d7+9u+oKQABSJhZac3w2crxYf+vvd6b7f29
X3v2Jh4dTUfelCNyBeFRYHvDUds1oyJwWHGPH0nuO6o/T91VJ3mytnjMg5Nf9z/XoNgXTHTxqDsHJ59pTOgJ5qnkdm3VZgNl6CBfEck9OqwQ
nXGgfjGVgQpB9lJD2DgbuuyyoYwCeLp/korQ6XoylLI5X5M0DJuL00YZjwabrBUf/U9JT3p+bk2iTTGqPzmHJpxr5+fNyZ2585osvroUsHse
MQaqa8WFVgFrE1uY/tQvv1y35B/x5JVB1lp67KG0nOfngjRY7giWtrVMN023l2O8XKCrFt8WNE0aM+xCPw8sf5XREAEIyH4JCOdKTCaTXsI3
/DdpoakAh5dp119ovP2jpNVwV5lyjb2A+Flqa8BcBGE/i7j3YgQsOmJHtjhafADr8MOdNK2JxJK7QD6sWggNMGbfMFRk2+D98WI+wii3BCXL
thggzY264vnmeorq+kyIzLUy2nHpGN9R7lSiQ+lHTGyEAJS65tBoRDzOdKm6Al1GYWCBypc8Aw/C3WLyzUymvmbZYQB3yDuQGkfAnU1wEEA8
VASREe4I+SCmyVnkBPV+EAsgqnPShdJuC1qErweikY6QpDx5tn/e3jswfj2/Hb7d3325D8fI+XKWSJ+GDmnteWQLQNIl51t1wSEJjIxJ/bWh
5weewmMBu8NEOQd6PMt7y834B5RxCedMVtr89qpd71fO6bTtWiP6CdaRui6tG2Db695LTK/WpnwAqYZvBY8SPSnLCq6K+Xjo7zj/fuZ3w3Fe
7WreXuWDK+SKVQIiLp3lFAYMqVNkG+Wt2RjEJEgQKtMKENQg3gPctyldEWjZ0fdWbHd3Y6vD3EE5vlH5Eb+JK/XVEXwPnJp2isM4r9cyfF49
f1tyzjaXgsMG9Ep6z+D2qTFys21l7eWhcXValgNG7eKWH9aN76tDeLMaiC3IxcyRG2lt3v3oJ9TI1UXSETYBalFDOe4eJ5NcwsJJxXsLOIPq
s660EKOcmzTsHzucG7SXBnRPcfuYHzNDkIe3euHXMnDUSmDgRr1f9wwE9LVn4CUhwB16ocxh6s0B9CxQTuH0EsoswEq5yjYlkEqQZ2yynuuU
5kSUxwIuCCqbsRjU2CaIQI0fYY6UVLg2+vSXE3Noxt4sFks71AqnEBV1tMateec9HPy4cGWVeJv/LWSi+KWuRuT53OLUHyWt/Ha0d9JzhI3b
zyGu3N6T1lT52qcd4QspOpYMQ4Xpom3z3+d4balANJ2k1k7/f/RJy88XRtHvx393Sr4q3L8q3L+0wj3yOnby+5seJ0vZO/iZIsWP3G9aZlDv
bNUYdyyR8nUxnI9lBHAsdN/QSIMmZOq+/uPEjccpjmNTTf0d1vTuwVzd+RhvY49e2ch+Fa1gt4tdLmbrmKA6swlLxASCwgDcaA0XtmZFuA6A
J7XR1Vj8pYH1Piko3a8OeGGReIk0ym57uFlSidPGw989A5MifJhYBQkR5OPhuRNiHr2U3Mjynh0TX/mH8+vrO2XNBHzK0CpuROURg06yNtQb
TEMZ6ktDKN1OBoRfxv4pDDMvUPJZOnNQ+tl6tEvyKV0iMpmmw4UFBndJqO94nYjVVRZddOpy4lVhMZBPTZJgP+993D5AFUJHmO2GIpDqKvPJ
P+dw8aS0rVSwTCJ717TeeXVnYL9KAF8lgC9uKepkHjE5Scg5x43WqfzDWOPgxOO1Rk3Se0O+q/DmwWwoKIgjLCqjFaCXk0sWI65ZG6c5Ic9E
3Xw0Ti+RilSAYPSkby/73qYhFoG7ATBc48ll5E3IZBNX11ts7l97pCf3CiV9wWh05GsgI+8uzvUs0DXkOvSbQylz+y0vV0WuVmPYjeQ6Fz58
XqV4Kq1wNqYHb0o6KrrNhGABIS88N3i6BYCPStVEhHgWoRuCpNGOdkxHFHUHEQPpuJsLs0/L4d2w8wvHePr0ybIYVBD8uXJQmPxZgebkL1Ao
csMpmS2wJSvU5EIzVc9WHlufQtv3P+eZo3UwLdjd7j8+yHofbQ86leziBA3CYRO+5dO+Oncp8qDlFcL2L4y0gFXDLHiEW5R8NWq9AdomeG2y
LoOXGoL1FC5aIuh6QLpKimhEApl0rikrHZOVREg1v5ioUMs4ntm0McQ0wAt93Bblu5YXo/qPgVmNC+eAGTefKutj+LAE7Krr6BTyabursFKM
WtEq8G/be3PSZFA7QTkBHeeZPI1dnGMoWy70bWxQU35eQ6umjZe7czPiOy+zFQWFB4f9N0eHf/vdpm62frJemJxE16kPjCNSzNw4OUY9FX0E
fNH0VOZxP1v5ltVlkTYOweg0j+bAWLqJt439iAcyRO/kzkNLJL1RDcVa1sXEFnFkG3F200k2k9BHPe8iWzna7XmQdpfecgvMaEzacvXT/WoW
A0bir11KsYDxq65gSfFFQerRs8lwlxtv6fpj9ojjug6VakR0MYELdWiat+OKY7ta8S0Wjevu7jLvwHe8UEQ2MrsFcfep26BTzbj4o+ThlKAP
uuiATeTcLhq3emw0voRqBxeTNqtR2j2BS5oy78izm0y5S5tsGyRB0HVRKBSc3QkNbnJMpQTrqXMSaIspLTa3RBR8gZmOwEW762NHytsmXQ0D
pcPNUYtCJQqhsAAAXc6RGcn/obym30ubtzlkYKnrN3PV5TgUCVFklEqEc09F0r+wteB6/5G0QLZrJ+OiUHlReK0qzXgp6u5EePSipIEpzYtR
IjOtmQuLoEgHbJuchRdUQC3JEwkGr3WTWbQpVur6FImEKPBzlc8y/ARkYEbC6acz2OFoZ8QXckVe3XAj0ELbDjFIhVhVZy2Tk0ai6Cbq+U2/
DnajW0QoWOmyemfBsylqWpFsbU9TnbZN/wu0K8fUO0/EscVsODoNl0mtc4U7CJUWt+mEfMDwwYtSVKk4D5W1v/Iw51356oUGKy9EzifiHxiR
3kvPHc23aHe7ppvGlygvNMPZyk460YoZ4ilrnF9AJPcxiQqdI0Dfx2wWRyd2iCmyke/FDB22QwyHqynhbHKD2ZUNsxQbUGRr4VxWsX2nne89
MUl126n53p1Pp+SVWC9BBdKTvT3TmJteZhB5+eYc1wGSPEGkpZSCKkWY2UjEjACqTuJWMIHVdIXwWd7tKfSR9yLSt+OL1RV3Nh45WLY49bIe
FT2KlCY1oixVLlRWZyq1mqrpV73mV73ml9VrOlrNg2If49DQ7iflCyaEn89GL/hTzCPOL1AWLkYFqrzdqWPHiQPoOStVEt+Yz4V87VAt3ous
v0B9nJmQfhHfUR7MF+ngXVOH8r2NIs7eVulgkJEm0mSdSm4zInckbQrqA0chkE1GAW81apK3J69WX5hkj6QW1eInMQDVcxdRqBrxShM/gI+/
6o/OTB3Ut+A/bGOnjNPoIk5fghu30lKBKMDiIKyqM0qr3dV9m27bTtQrxd64EwSq4QGQZp/c2CnwZw5OT/ScobzO8jDsd7WzL/5RANECq82u
QKiaTLrD7DGZxz3moEDl4+EofawR0odRXvS3d3Z6b06sApW/HvX+gnGWtpL1Daf6rn3c1bmjYBflJRzzcEzNNO+Z0UJfp9OK0UkOD1cpUjKG
W0XCVWKk7IuuK8O5Tt6DaQML450/qXI2uKSuUTDk/JrJRT67Tqt3lRDL1jpff3/9/fX3199ff/+/+Hv9f/jvH/6H//7+6+9/6e8XNb83vv7+
Ir/XJTN68t/s99Ml6qxLbvR8id/PlqC+L/mbLybsb803E7yChvcI0mTTPQWVJ9cX+SRIEAZXkJTiMJrbSDqfFddwL5tw7GP/ZoP3GNWi5k6y
7hCOsyAOgmWbH2TJi6d1vdX/8VTi5/uN+3fwr/9j7Yt09oBRNp5+Tsjqe/u843xe2P71vf3rx6n/w9nYS5Y8pLf/bbB90h/nju5PBcYmxqzC
8+OHqf59ZcNmyEd1MiPCvLWsADsdXJ1LDzzqIvIQM7hK/i1Ze//kVTv5v/AX1frxx+R5m1JU8Hnypy1HCdfm95TW2vtXr5KfAIppG/oYXEUf
V7gHA9XGs+fJd+rjd9DSgVFEF87UpD+fVtQBRM0kRM+amyo5JyNWPVAYE1yDif3KdVOfOxQvPI+8Vilothw9ZszX0zMhabQ+ezB+5HuuUW1j
J1TfNfe13cIvWc7K02zwruu8k/GLoXo7zIfcLbfo6DozmEY3OcQHkdsc36TU9xFOuyH0THzCMmpmzA3S5HhPRMYAGaoHDVysBZup303LS0kE
pqAvg4qS86VsEdOuB02bTAzdKE1xN+UFMwIyrJ0RSYcYJt79jGHr1zfrIddz81xJg/IOcyvvCdaZ2srH/x/PJZ1q
"""
# END GENERATED


if __name__ == "__main__":
    # All output is flushed, and a reader thread that is still running must not meet a dying interpreter.
    os._exit(main())
