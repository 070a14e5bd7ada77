#!/usr/bin/env python3
"""cortex-worker (`cw`): takes tasks from a Cortex Hub and runs each with a local coding engine.

    hub frame or cw run -> Task -> workspace -> setup -> engine <-> tests -> publish -> Outcome
                        -> journal -> hub or terminal

This file is the whole product. Each section does one job and uses only the sections above it.

Ground   1. Errors; 2. Limits; 3. Text; 4. Secrets; 5. Redaction; 6. Files; 7. Agent folders; 8. Logs;
         9. Threads
Machine  10. POSIX; 11. Windows; 12. Cancelling and locks; 13. Processes; 14. Network;
         15. Embedded websocket-client; 16. WebSocket; 17. Git; 18. Pull requests; 19. Installing programs;
         20. Service managers
Work     21. Tasks and outcomes; 22. History; 23. Project profile; 24. Kinds of project; 25. Worktree;
         26. Kept work; 27. Snapshots; 28. Starting point; 29. The search for secrets; 30. The change;
         31. Pushing; 32. Saving work locally; 33. Transcript; 34. Setup and tests; 35. Setup ahead;
         36. MCP entries; 37. Reset times; 38. Engine interface; 39. claude; 40. codex; 41. gemini; 42. agy;
         43. Engine runs; 44. Trying an engine; 45. Prompt; 46. A task's workspace; 47. Delivery;
         48. Reports; 49. Pipeline; 50. Recovery; 51. Version ranges; 52. Requirements; 53. Probes
Fleet    54. Stored state; 55. Settings; 56. Hub frames; 57. Hub link; 58. MCP relay; 59. The hub's project;
         60. Readiness; 61. Reporting to the hub; 62. Upkeep; 63. Worker loop
Person   64. Terminal; 65. This program; 66. Choosing the agent; 67. Finding the hub and the key;
         68. Settings from flags; 69. cw run; 70. Removing an agent; 71. Replacing this file;
         72. Being an agent; 73. cw start; 74. cw stop and restart; 75. cw ls, status and history;
         76. cw logs and tail; 77. cw check; 78. cw update; 79. cw doctor; 80. cw service;
         81. cw install and uninstall; 82. Command table; 83. Main

Modules that only some commands need are imported where they are used, so that `cw ls` starts quickly
and an idle agent stays small.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import stat
import sys
import threading
import time
import zlib
from collections import deque, namedtuple
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path

TYPE_CHECKING = False
if TYPE_CHECKING:
    import http.client
    import io
    import queue
    import socket
    import ssl
    import subprocess
    from typing import Any, ClassVar, NamedTuple, NoReturn
else:  # loading typing, and its checks of our records, would be a fifth of `cw ls`
    Any = object

    class RecordType(type):
        def __new__(cls, name, bases, body):
            fields = list(body["__annotations__"])
            record = namedtuple(name, fields, defaults=[body.pop(field) for field in fields if field in body])
            return type(name, (record,), {**body, "__slots__": ()})

    NamedTuple = type.__new__(RecordType, "NamedTuple", (), {})

__version__ = "0.1.0"

if sys.version_info < (3, 9):  # noqa: UP036 (3.8 parses this file, then fails obscurely)
    sys.exit(f"cw needs Python 3.9 or later, and this is {sys.version.split()[0]}. Run it with a newer one.")


# ==== 1. Errors ====


class CwError(Exception):
    """A failure that a person can act on: what went wrong, and what to do next."""

    exit_code = 1

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(f"{message}\nfix: {fix}" if fix else message)
        self.message, self.fix = message, fix


class UsageError(CwError):
    exit_code = 2


class Refused(CwError):
    """The hub turned this agent away, and trying again cannot help."""

    exit_code = 2


class Sick(CwError):
    """The machine is at fault and not the task, which another machine could do."""


class Unfit(Sick):
    """A fault of the machine or of the base that no quick look would show again, so that the agent must rest."""


class Unusable(CwError):
    """The project cannot be made ready for any task: its profile, a file to copy or its checkout hook is wrong."""


class Cancelled(Exception):
    """A cancel token was set. The argument is its reason."""


def out_of_memory() -> Sick:
    problem = "the system gives cw no more memory or threads"
    return Sick(problem, "free some memory, or raise `ulimit -v` and `ulimit -u`")


def explain(error: BaseException) -> str:
    """Word any exception for a person. One that we did not foresee names its line, for the bug report."""
    if isinstance(error, (CwError, Cancelled)):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.strerror or error}" + (f": {error.filename}" if error.filename else "")
    if isinstance(error, MemoryError):
        return str(out_of_memory())
    line, trace = 0, error.__traceback__
    while trace:
        line = trace.tb_lineno if trace.tb_frame.f_globals is globals() else line
        trace = trace.tb_next
    return f"a bug in cw {__version__}, line {line}: {error!r:.300}"


# ==== 2. Limits ====

KIB, MIB = 1024, 1024 * 1024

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
TASK_LOG_LIMIT = 10 * MIB
TASK_LOGS_KEPT = 10
HISTORY_LIMIT = 1 * MIB
MIN_FREE_DISK = 200 * MIB

NETWORK_TIMEOUT_S = 15.0
DOWNLOAD_TIMEOUT_S = 120.0
GIT_TIMEOUT_S = 600.0
PROBE_TIMEOUT_S = 20.0
REHEARSAL_TIMEOUT_S = 1200.0


# ==== 3. Text ====

Json = dict[str, Any]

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


def split_list(text: str) -> list[str]:
    return list(dict.fromkeys(item.strip() for item in text.split(",") if item.strip()))


def digest(*parts: object) -> str:
    """A short name for a value. It tells values apart; it is no defence against a forger."""
    data = encode(repr(parts))
    return f"{zlib.crc32(data):08x}{zlib.adler32(data):08x}"


def size_text(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"


def span_text(seconds: float) -> str:
    if seconds < 60:
        return f"{max(seconds, 0):.1f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 120 else f"{minutes // 60} h {minutes % 60} min"


def iso_time(when: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(when)) + f".{int(when % 1 * 1000):03}Z"


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_dict(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_number(value: object) -> float:
    sane = isinstance(value, (int, float)) and not isinstance(value, bool) and 0 <= value < 1e15
    return value if sane else 0  # type: ignore[return-value]


def known_fields(names: Sequence[str], data: Json) -> Json:
    """A stored record may have fields that a later version added."""
    return {name: data[name] for name in names if name in data}


def parse_json(data: bytes, **options: Any) -> Json:
    """Parse one JSON object, or raise ValueError with the cause and, where there is one, the line."""
    too_deep = ValueError(f"it is nested more than {NESTING_LIMIT} levels deep")
    try:
        value = json.loads(data, **options)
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


# ==== 4. Secrets ====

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
CODE = r"[a-z_.]+[(\[]"  # such as os.environ.get(
PRIVATE_KEY_START = r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----"
HUB_KEY_SHAPE = r"sk_ctx_(?!relay_)[\w-]{8,}"
FEW_SECRETS = 200


def looks_random(word: str) -> bool:
    """Whether no person would have chosen it as a name: letters, capitals and digits change places too often."""
    runs = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+", word)
    changes = len(runs) - len(re.findall(r"[A-Za-z0-9]+", word))
    if changes < 3:
        return False
    mean_length = sum(map(len, runs)) / len(runs)
    if re.search(r"[0-9]", word):
        return mean_length < 3.5
    return changes >= 5 and mean_length < 2.8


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
            if not re.match(CODE, spellings[-1]):
                self.learn([(name, "".join(spellings).replace(" &", "&"))])
        for key in re.findall(rf"{PRIVATE_KEY_START}([^-]+)", text):
            self.add(key, "a private key")

    def learn_private_text(self, text: str, name: str) -> None:
        """Of a file that is private as a whole, all that is a credential by its look or by the word before it."""
        self.learn_settings(text)
        for line in text.splitlines():
            if re.match(r"(?:export )?\w*(?:PUBLIC|PUBLISHABLE|(?<!SECRET)_ID\b)", line):
                continue
            for word in re.findall(r"""[^\s"'`=:;,&?@()<>{}\[\]/\\|]{8,200}""", line):
                if looks_random(word):
                    self.add(word, name)
            for phrase in re.finditer(CREDENTIAL_PHRASE, line):
                value = phrase[1] or phrase[2] or phrase[3]
                is_code = phrase[3] and re.match(rf"{CODE}|[a-z]+\.[a-z]|[{{\[|>]$", value)
                if is_code or re.fullmatch(STAND_IN, value):
                    continue
                if len(value) >= 8 and not re.fullmatch(WORD_OR_NUMBER, value):
                    self.add(value, name)
                elif not line.lstrip().startswith(("#", "//", ";")):
                    self.add(phrase[0], name)  # a plain word gives itself away only beside its name


SECRETS = Secrets()


# ==== 5. Redaction ====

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


def public(text: str) -> str:
    """Redact text that goes to other machines, which need not learn where the home folder is."""
    text, home = redact(text), os.path.expanduser("~").rstrip("/\\")
    for spelling in {home, os.path.realpath(home), home.replace("\\", "/")}:
        if len(spelling) > 3 and spelling in text:
            text = re.sub(rf"(?<![\w.-]){re.escape(spelling)}(?![\w-])", "~", text)
    return text


# How tools begin the line that tells why they failed. The first kind that the output has is the most telling.
CAUSES = (
    r"^(?:FAILED|ERROR|FAIL:|ERROR:) +\S|^\s*(?:● (?!Console)|--- FAIL|not ok \d|✖ (?!failing))|^test .* FAILED$",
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


def shorten_middle(error: str) -> str:
    """An error's cause and its fix, without the output between them."""
    lines = error.split("\n")
    return "\n".join([lines[0], *(line for line in lines[1:][-1:] if line.startswith("fix: "))])


def one_line(text: str, limit: int) -> str:
    return shorten(" ".join(redact(text).replace("\nfix: ", "; fix: ").split()), limit)


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


# ==== 6. Files ====


def open_private(path: Path, mode: str) -> Any:
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))


def make_private_folder(path: Path) -> Path:
    if not path.parent.is_dir():
        make_private_folder(path.parent)
    path.mkdir(0o700, exist_ok=True)
    return path


def patiently(action: Callable[[], Any]) -> Any:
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
        with open_private(staged, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.chmod(staged, mode)
        patiently(partial(os.replace, staged, path))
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
    data: bytes = patiently(path.read_bytes)
    return data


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


def is_inside(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def is_real_folder(info: os.stat_result) -> bool:
    """False for a symbolic link and for a Windows junction, which otherwise passes for a folder."""
    return stat.S_ISDIR(info.st_mode) and not getattr(info, "st_reparse_tag", 0) & 0x20000000


def long_path(path: Path | str) -> str:
    """The spelling with which Windows allows more than 260 characters, as node_modules needs."""
    full = os.path.abspath(path)
    return f"\\\\?\\{full}" if full[1:3] == ":\\" else full


def remove_tree(path: Path | str) -> None:
    """Delete a file or a folder, read-only ones too. A link goes; what it points to stays.

    Where something is not ours to delete, all the rest goes before the error is raised.
    """
    pending = [long_path(path)]
    folders = []
    refusals = []
    while pending:
        current = pending.pop()
        try:
            info = os.lstat(current)
            if is_real_folder(info):
                if info.st_mode & 0o700 != 0o700:
                    os.chmod(current, 0o700)
                folders.append(current)
                pending += [os.path.join(current, name) for name in os.listdir(current)]
                continue
            if getattr(info, "st_file_attributes", 0) & stat.FILE_ATTRIBUTE_READONLY:
                os.chmod(current, 0o600)
            os.unlink(current)
        except FileNotFoundError:
            continue
        except PermissionError as error:
            refusals.append(error)
    if refusals:
        remove_if_empty(*map(Path, reversed(folders)))
        raise refusals[0]
    for folder in reversed(folders):
        os.rmdir(folder)


def remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


# ==== 7. Agent folders ====

RUN_SLOT_PREFIX = ".run-"  # the dot keeps the folders of `cw run` out of the numbering of agents


def worker_home() -> Path:
    chosen = os.environ.get("CORTEX_WORKER_HOME", "").strip() or "~/.cortex/worker"
    return Path(os.path.abspath(os.path.expanduser(chosen)))


def clean_name(name: str) -> str:
    return re.sub(r"[^a-z0-9._-]", "-", name.lower()).lstrip(".")[:64] or "worker"


class Folder:
    """Where one agent, or one slot of `cw run`, keeps its files."""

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
        make_private_folder(self.path).chmod(0o700)  # the Node worker left it readable by everyone


def all_folders() -> list[Folder]:
    """The agents in name order, then the slots of `cw run`."""
    names = sorted(os.listdir(worker_home())) if worker_home().is_dir() else []
    agents = [name for name in names if name == clean_name(name)]
    slots = [name for name in names if name.startswith(RUN_SLOT_PREFIX)]
    return [folder for folder in map(Folder, agents + slots) if folder.exists()]


def undeletable_folder() -> Path:
    return worker_home() / ".undeletable"


def remove_or_move_aside(path: Path) -> None:
    """Clear a folder away, even if a container has left files of root's in it."""
    try:
        remove_tree(path)
    except PermissionError:
        os.rename(path, make_private_folder(undeletable_folder()) / f"{path.name}-{os.urandom(3).hex()}")


def undeletable_notice() -> str:
    if not os.path.exists(undeletable_folder()):
        return ""
    return f"Tasks have left files that belong to another user. Delete {undeletable_folder()} with sudo."


# ==== 8. Logs ====


def append_rotating(path: Path, text: str, limit: int) -> None:
    """Append to a file that has one backup. A log that cannot be written never stops the work."""
    data = encode(text)
    with suppress(OSError):
        if path.stat().st_size + len(data) > limit:
            os.replace(path, f"{path}.1")
    with suppress(OSError), open_private(path, "ab") as file:
        file.write(data)


class Log:
    """An agent's worker.log."""

    def __init__(self, folder: Folder, echo: Callable[[str], object] | None = None) -> None:
        self.path, self.echo = folder / "worker.log", echo

    def write(self, level: str, text: str) -> None:
        line = f"{iso_time(time.time())} {level} {one_line(text, 2000)}"
        append_rotating(self.path, line + "\n", AGENT_LOG_LIMIT)
        if self.echo:
            self.echo(line)

    def info(self, text: str) -> None:
        self.write("INFO", text)

    def warn(self, text: str) -> None:
        self.write("WARN", text)


# ==== 9. Threads ====


def wait_until(condition: Callable[[], object], timeout: float) -> bool:
    """Poll, for the things that no OS offers an event for. Quick at first, then cheap."""
    deadline, pause = time.monotonic() + timeout, 0.002
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.3, 0.1)
    return True


def in_thread(job: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=job, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # which is all that Python says when the system refuses a thread
        raise out_of_memory() from None
    return thread


def in_parallel(jobs: Iterable[Callable[[], Any]]) -> list[Any]:
    """Run the jobs at once and return their results in order. The first exception is raised here."""
    results: dict[int, Any] = {}

    def do(index: int, job: Callable[[], Any]) -> None:
        try:
            results[index] = job()
        except Exception as error:
            results[index] = error

    for thread in [in_thread(partial(do, index, job)) for index, job in enumerate(jobs)]:
        thread.join()
    for result in results.values():
        if isinstance(result, Exception):
            raise result
    return [results[index] for index in range(len(results))]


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


# ==== 10. POSIX ====

# Linux ignores this resource limit, but hands it down. As a mark it survives `env -i` and the servers that
# write their title over their environment.
RLIMIT_LOCKS = 10
END_GRACE_S = 3.0  # between asking a process to end and killing it


class ProcessRow(NamedTuple):
    pid: int
    parent: int
    group: int
    environment: str
    mark: int = 0


class Posix:
    """Linux and macOS. Processes, locks and signals, behind methods that Windows has too."""

    name = "darwin" if sys.platform == "darwin" else "linux"
    suffixes: Sequence[str] = ("",)
    terminal = "/dev/tty"
    docker_fix = "open Docker Desktop" if name == "darwin" else "run `sudo systemctl start docker`"

    def __init__(self) -> None:
        self.children: set[int] = set()  # those that have a thread waiting for them
        self.spawning = threading.Lock()
        self.reaping = self.adopting = False  # orphans come to us; and they can only be our own
        self.service_groups: set[int] = set()  # what setup left running
        self.exiting = False  # then nothing more may start, as nobody would end it
        self.libc: Any = None

    def shell(self, line: str) -> list[str]:
        return ["/bin/sh", "-c", line]

    def split_words(self, line: str) -> list[str]:
        import shlex

        return shlex.split(line)

    def is_root(self) -> bool:
        return os.geteuid() == 0

    def read_hostname(self) -> str:
        return os.uname().nodename

    def disk_space(self, path: Path) -> tuple[int, int]:
        """Free and total bytes."""
        info = os.statvfs(path)
        return info.f_bavail * info.f_frsize, info.f_blocks * info.f_frsize

    def prepare_for_work(self, mark: int) -> None:
        """Have Linux mark our descendants and hand us our orphans: then one that hides its tag is provably ours."""
        import resource

        if self.name == "linux":
            with suppress(OSError, ValueError):
                resource.setrlimit(RLIMIT_LOCKS, (mark, resource.getrlimit(RLIMIT_LOCKS)[1]))
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            self.libc = ctypes.CDLL(None)
            with suppress(AttributeError):
                self.libc.mallopt(-8, 1)  # M_ARENA_MAX: or each of our short-lived threads may leave a heap behind
            # Process 1, and a shell that exec'ed us, have children that are not ours.
            if self.name == "linux" and os.getpid() != 1 and not self._reap_orphans():
                self.adopting = self.libc.prctl(36, 1, 0, 0, 0) == 0  # PR_SET_CHILD_SUBREAPER
        self.reaping = self.adopting or os.getpid() == 1

    def blot_out(self, secrets: Sequence[str]) -> None:
        """Overwrite these in the arguments and the environment that we started with, which `ps` shows to a child."""
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            for address, size in self._startup_text():
                text = ctypes.string_at(address, size)
                for secret in map(os.fsencode, secrets):
                    for found in re.finditer(re.escape(secret), text):
                        ctypes.memset(address + found.start(), ord("*"), len(secret))

    def _startup_text(self) -> Iterator[tuple[int, int]]:
        """Where that is in our memory: addresses and sizes."""
        import ctypes

        if self.name == "linux":
            fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
            arguments, arguments_end, variables, variables_end = map(int, fields[45:49])
            yield arguments, arguments_end - arguments
            yield variables, variables_end - variables
            return
        libc = ctypes.CDLL(None)
        for getter in (libc._NSGetArgv, libc._NSGetEnviron):
            getter.restype = ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))
            for address in iter(partial(next, iter(getter()[0])), None):  # the array ends with a null pointer
                yield address, len(ctypes.string_at(address))

    def release_memory(self) -> None:
        import gc

        gc.collect()
        with suppress(AttributeError):  # only glibc holds on to freed memory, and only it has this call
            self.libc.malloc_trim(0)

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
        """Returns whether we still have any child."""
        with self.spawning, suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | os.WNOHANG):
                if ended.si_pid in self.children:
                    break
                os.waitpid(ended.si_pid, 0)
            return True
        return False

    def _signal(self, target: int, number: int) -> bool:
        if self.reaping:
            self._reap_orphans()
        with suppress(ProcessLookupError, PermissionError):
            os.kill(target, number)
            return True
        return False

    def interrupt(self, child: subprocess.Popen[bytes], leader_signal: int) -> None:
        """Ask it to end: with this signal to itself alone, or else with SIGTERM to its group."""
        self._signal(child.pid if leader_signal else -child.pid, leader_signal or 15)

    def end_group(self, child: subprocess.Popen[bytes], spare_services: bool) -> None:
        """With `spare_services`, what it left running stays until the last `end_strays`."""
        gone = partial(wait_until, lambda: not self._signal(-child.pid, 0), 1.0)
        if not spare_services and self._signal(-child.pid, 15) and not gone():
            self._signal(-child.pid, 9)
        if spare_services and self.adopting and self.may_have_strays():
            self.service_groups |= {row.group for row in self._find_strays("", 0, with_orphans=True)}

    def files_open_in_services(self) -> set[str]:
        rows = [row for row in self._processes() if row.group in self.service_groups] if self.service_groups else []
        return {os.path.realpath(link) for row in rows for link in Path(f"/proc/{row.pid}/fd").glob("*")}

    def kill(self, pid: int) -> None:
        with suppress(OSError):
            if pid > 0:  # 0 would be our own group
                os.kill(pid, 9)

    def may_have_strays(self) -> bool:
        """While we adopt orphans, each stray of this process is a descendant: no child, no search."""
        return not self.adopting or self._reap_orphans()

    def end_strays(self, tag: str, mark: int, with_orphans: bool) -> None:
        """End each process whose environment holds the tag, perhaps our orphans, and their kin.

        With a mark this is the last sweep, which also ends services and whatever has that mark.
        """
        if mark and with_orphans:
            self.service_groups = set()
        find = partial(self._find_strays, tag, mark, with_orphans)
        for number in (15, 9, 9):  # the last round is for those forked during the one before
            if not [row for row in find() if self._signal(row.pid, number)]:
                break
            wait_until(lambda: not find(), 1.0)
        if self.reaping:
            self._reap_orphans()

    def _find_strays(self, tag: str, mark: int, with_orphans: bool) -> set[ProcessRow]:
        adopter = os.getpid() if self.adopting and with_orphans else None
        my_group = os.getpgrp()
        with self.spawning:
            spared = set() if self.exiting else self.children | self.service_groups  # another thread waits for these
            rows = self._processes() if self.name == "linux" else self._processes_from_ps()
        rows = [row for row in rows if row.group != my_group]
        found = {
            row
            for row in rows
            if row.group not in spared
            and ((tag and tag in row.environment) or row.parent == adopter or (mark and row.mark == mark))
        }
        while True:
            pids, groups = {row.pid for row in found}, {row.group for row in found}
            kin = {row for row in rows if row.parent in pids or row.group in groups}
            if kin <= found:
                return found
            found |= kin

    def _processes(self) -> list[ProcessRow]:
        resource: Any = __import__("resource")
        rows = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
                state, parent, group = file.read().rpartition(b")")[2].split()[:3]
                if state != b"Z" and group != b"0":
                    environment, mark = peek(Path(f"/proc/{pid}/environ"), 4 * MIB), resource.prlimit(pid, RLIMIT_LOCKS)
                    rows.append(ProcessRow(pid, int(parent), int(group), environment, mark[0]))
        return rows

    def _ps(self, *args: str) -> str:
        import subprocess

        listing = subprocess.run(
            ["/bin/ps", "-ww", *args], stdin=subprocess.DEVNULL, capture_output=True, timeout=PROBE_TIMEOUT_S
        )
        return decode(listing.stdout)

    def _processes_from_ps(self) -> list[ProcessRow]:
        listing = self._ps("-axE", "-o", "pid=,ppid=,pgid=,stat=,command=")
        rows = re.findall(r"(?m)^ *(\d+) +(\d+) +(\d+) +[^Z ]\S* +(.*)", listing)
        return [ProcessRow(int(pid), int(parent), int(group), rest) for pid, parent, group, rest in rows]

    def is_node_worker(self, pid: int) -> bool:
        if self.name == "linux":
            command = peek(Path(f"/proc/{pid}/cmdline")).replace("\0", " ")
        else:
            command = self._ps("-p", str(pid), "-o", "command=")
        return bool(re.search(r"worker\S*\.m?js\b.* start\b", command))

    def try_lock(self, descriptor: int, shared: bool) -> bool:
        import fcntl

        with suppress(BlockingIOError):
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return True
        return False

    def listen(self, folder: Folder, wake: Callable[[], None]) -> None:
        """Call `wake` whenever another process pokes this folder."""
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
        """Replace this process, keeping its pid and one descriptor. Returns only on a system that cannot."""
        os.set_inheritable(descriptor, True)
        read, write = os.pipe()
        os.write(write, stdin)
        os.dup2(read, 0)
        os.execv(argv[0], list(argv))

    def stop_signals(self) -> list[int]:
        import signal

        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]

    def outlive_terminal(self) -> None:
        import signal

        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    def shows_colour(self) -> bool:
        return os.environ.get("TERM") != "dumb"


# ==== 11. Windows ====


def windows_call(function: str, *args: Any, library: str = "kernel32") -> Any:
    """Call Windows with every number, and the result, as wide as a handle."""
    ctypes: Any = __import__("ctypes")
    call = getattr(ctypes.windll, library)[function]
    call.restype = ctypes.c_void_p
    return call(*(ctypes.c_void_p(arg) if isinstance(arg, int) else arg for arg in args))


class Windows(Posix):
    """A Job Object does the work of both the process group and the tag: it dies with us, and none escapes."""

    name = "win32"
    suffixes = (".exe", ".cmd", ".bat", ".com")
    terminal = "CONIN$"
    docker_fix = "open Docker Desktop"
    NEW_GROUP, NO_WINDOW, SUSPENDED, BELOW_NORMAL, BREAKAWAY = 0x200, 0x8000000, 0x4, 0x4000, 0x1000000

    def __init__(self) -> None:
        super().__init__()
        self.jobs: dict[int, Any] = {}
        self.services: list[Any] = []

    def _cmd(self) -> str:
        return os.environ.get("COMSPEC", "cmd.exe")

    def shell(self, line: str) -> list[str]:
        return [self._cmd(), "/d", "/s", "/c", line]

    def split_words(self, line: str) -> list[str]:
        return super().split_words(line.replace("\\", "\\\\"))

    def is_root(self) -> bool:
        return False

    def read_hostname(self) -> str:
        import socket

        return socket.gethostname()

    def disk_space(self, path: Path) -> tuple[int, int]:
        import shutil

        usage = shutil.disk_usage(path)
        return usage.free, usage.total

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
        flags = self.NEW_GROUP | self.NO_WINDOW | self.SUSPENDED | (self.BELOW_NORMAL if low_priority else 0)
        child: Any = subprocess.Popen(self._command_line(argv), creationflags=flags, **options)
        job = self.jobs[child.pid] = windows_call("CreateJobObjectW", None, None)
        size = 144 if ctypes.sizeof(ctypes.c_void_p) == 8 else 112  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits = (ctypes.c_uint32 * (size // 4))()
        limits[4] = 0x2000  # LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        windows_call("SetInformationJobObject", job, 9, limits, size)
        windows_call("AssignProcessToJobObject", job, int(child._handle))
        windows_call("NtResumeProcess", int(child._handle), library="ntdll")
        return child  # type: ignore[no-any-return]

    def spawn_detached(self, argv: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        import subprocess

        flags = self.NEW_GROUP | self.NO_WINDOW
        with suppress(PermissionError):  # out of the job of an SSH session or a terminal, if it lets us go
            return subprocess.Popen(argv, creationflags=flags | self.BREAKAWAY, **options)
        return subprocess.Popen(argv, creationflags=flags, **options)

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

    def end_group(self, child: subprocess.Popen[bytes], spare_services: bool) -> None:
        (self.services.append if spare_services else self._end_job)(self.jobs.pop(child.pid))

    def end_strays(self, tag: str, mark: int, with_orphans: bool) -> None:
        while mark and self.services:
            self._end_job(self.services.pop())

    def is_node_worker(self, pid: int) -> bool:
        import ctypes

        image, size, code = ctypes.create_unicode_buffer(1024), ctypes.c_uint32(1024), ctypes.c_uint32()
        if handle := windows_call("OpenProcess", 0x1000, 0, pid):  # PROCESS_QUERY_LIMITED_INFORMATION
            windows_call("QueryFullProcessImageNameW", handle, 0, image, ctypes.byref(size))
            windows_call("GetExitCodeProcess", handle, ctypes.byref(code))
            windows_call("CloseHandle", handle)
        return code.value == 259 and image.value.lower().endswith("\\node.exe")  # STILL_ACTIVE

    def try_lock(self, descriptor: int, shared: bool) -> bool:
        import ctypes

        handle = __import__("msvcrt").get_osfhandle(descriptor)
        overlapped = (ctypes.c_uint64 * 4)()
        return bool((windows_call("LockFileEx", handle, 1 if shared else 3, 0, 1, 0, overlapped) or 0) & 0xFF)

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


SYSTEM = Windows() if os.name == "nt" else Posix()
# Read once: a laptop's changes with its network, and the hub would take it for another machine.
hostname = lru_cache(maxsize=1)(SYSTEM.read_hostname)


# ==== 12. Cancelling and locks ====


class Cancel:
    """A token that one thread sets to stop what another is doing."""

    def __init__(self) -> None:
        self.reason = ""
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


class FileLock:
    """A lock between processes. The OS frees it when its holder dies, so it is never stale."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor: int | None = None

    def try_acquire(self) -> bool:
        descriptor = patiently(partial(os.open, self.path, os.O_RDWR | os.O_CREAT, 0o600))
        # The last holder deletes the file, and a lock on a deleted file keeps nobody out.
        if SYSTEM.try_lock(descriptor, False) and file_stamp(self.path)[3:] == [os.fstat(descriptor).st_ino]:
            self.descriptor = descriptor
        else:
            os.close(descriptor)
        return self.descriptor is not None

    def release(self) -> None:
        if self.descriptor is not None:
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


# ==== 13. Processes ====

PIPE_GRACE_S = 0.25  # a service left running can hold the pipe open for ever
NOT_STARTED, TIMED_OUT = 127, 124

Sink = Callable[[bytes], None]


def which(name: str) -> str | None:
    """Find a program on PATH. Never in the current folder, where a task could have put one."""
    folders = [""] if os.path.dirname(name) else list(filter(os.path.isabs, os.get_exec_path()))
    suffixes = ("",) if name.lower().endswith(tuple(SYSTEM.suffixes)) else SYSTEM.suffixes
    for folder in folders:
        for suffix in suffixes:
            path = os.path.join(folder, os.path.expanduser(name) + suffix)
            if os.access(path, os.X_OK) and not os.path.isdir(path):
                return os.path.abspath(path)
    return None


class Owner:
    """Tags the processes of one agent folder, so that they can be found even after we have crashed."""

    def __init__(self, folder: Path) -> None:
        # The name differs by folder, so the processes of a cw inside a task carry both tags.
        self.variable = f"CORTEX_OWNER_{digest(os.path.realpath(folder)).upper()}"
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
        self.on_text, self.on_note = on_text, on_note or on_text
        self.partial = bytearray()
        self.skipping = False

    def __call__(self, chunk: bytes) -> None:
        """Take a chunk of output. An empty one ends the stream."""
        if self.skipping or len(self.partial) + len(chunk.partition(b"\n")[0]) > LINE_LIMIT:
            if not self.skipping:
                self.on_note(f"[skipped a line longer than {size_text(LINE_LIMIT)}]")
            self.partial = bytearray()
            _, newline, chunk = chunk.partition(b"\n")
            self.skipping = not newline
        whole, newline, rest = chunk.rpartition(b"\n")
        if newline or (self.partial and not chunk):
            self.partial += whole
            text, self.partial = self.partial.decode("utf-8", "replace"), bytearray()
            self.on_text(text)
        self.partial += rest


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


class Ran(NamedTuple):
    code: int
    out: bytes
    err: str  # the end of stderr, redacted

    @property
    def text(self) -> str:
        return decode(self.out).strip()

    @property
    def why(self) -> str:
        lines = (self.err or redact(self.text)).split("\n")
        useful = "\n".join(line.rstrip() for line in lines if line.strip() and not line.startswith("hint:"))
        return last_lines(useful, 20, 2000) or f"exit {self.code}"


class Child:
    """A running process, and the threads that feed it, drain it and wait for it."""

    def __init__(self, process: subprocess.Popen[bytes], stdin: bytes | None, out: Sink, err: Sink) -> None:
        self.process = process
        self.changed, self.exited = threading.Event(), False
        self.muted = False
        self.fault: Exception | None = None
        pipes = [(process.stdout, out), (process.stderr, err)]
        self.readers = [in_thread(partial(self._drain, pipe, sink)) for pipe, sink in pipes if pipe]
        if stdin is not None:
            in_thread(partial(self._feed, stdin))
        self.waiter = in_thread(self._wait)

    def _feed(self, data: bytes) -> None:
        pipe: Any = self.process.stdin
        with suppress(OSError), pipe:  # it may exit without reading
            pipe.write(data)

    def _drain(self, pipe: Any, sink: Sink) -> None:
        with pipe:
            while True:
                chunk = os.read(pipe.fileno(), 64 * KIB)
                try:
                    if not self.muted:
                        sink(chunk)
                except Exception as error:  # it belongs to the thread that asked for the run
                    self.fault, self.muted = error, True
                    self.changed.set()
                if not chunk:
                    return

    def _wait(self) -> None:
        SYSTEM.wait(self.process)
        self.exited = True
        self.changed.set()

    def stop(self, leader_signal: int) -> None:
        if not self.exited:
            SYSTEM.interrupt(self.process, leader_signal)
            self.waiter.join(END_GRACE_S)

    def finish(self, grace: float) -> None:
        self.waiter.join(END_GRACE_S)
        deadline = time.monotonic() + grace
        for reader in self.readers:
            reader.join(max(0, deadline - time.monotonic()))
        self.muted = True


def inheritable_environment() -> dict[str, str]:
    """Ours, less each variable that holds a hub key, whatever its name."""
    return {name: value for name, value in os.environ.items() if not SECRETS.holds_hub_key(value)}


def run(
    argv: Sequence[str],
    timeout: float,
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: bytes | None = None,
    cancel: Cancel | None = None,
    out: Sink | None = None,
    err: Sink | None = None,
    merge: bool = False,
    watch: Callable[[], None] | None = None,
    sweep: Callable[[], None] | None = None,
    leader_signal: int = 0,
    spare_services: bool = False,
    low_priority: bool = False,
) -> Ran:
    """The one door for processes: run `argv` to its end, then end what it left in its group.

    `env` is added to ours. Output goes to the sinks, else into the result. `watch` is called every
    second, and `sweep` once the group is gone. Raises Cancelled once a cancelled process has ended.
    """
    import subprocess

    cancel = cancel or Cancel()
    cancel.check()
    wait_until(lambda: not SYSTEM.exiting, math.inf)
    captured, errors = bytearray(), Tail()

    def capture(chunk: bytes) -> None:
        captured.extend(chunk)
        if len(captured) > CAPTURE_LIMIT:
            raise CwError(f"{argv[0]} printed more than the limit of {size_text(CAPTURE_LIMIT)}")

    program = argv[0] if os.path.isabs(argv[0]) else which(argv[0])
    if not program:
        return Ran(NOT_STARTED, b"", f"{argv[0]} is not installed, or not on PATH")
    try:
        process = SYSTEM.spawn(
            [program, *argv[1:]],
            low_priority,
            cwd=cwd,
            env={**inheritable_environment(), **(env or {}), **({"PWD": str(cwd)} if cwd else {})},
            stdin=subprocess.DEVNULL if stdin is None else subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if merge else subprocess.PIPE,
        )
    except (OSError, ValueError) as error:
        return Ran(NOT_STARTED, b"", redact(f"cannot start {argv[0]}: {error}"))
    child = Child(process, stdin, out or capture, err or Lines(errors.add))
    deadline, finished = time.monotonic() + timeout, False
    try:
        with cancel.calling(child.changed.set):
            while (left := deadline - time.monotonic()) > 0 and not child.changed.wait(min(left, 1.0)):
                if watch:
                    watch()
        finished = child.exited
    finally:
        child.stop(leader_signal)
        SYSTEM.end_group(process, spare_services and finished)
        if sweep:
            sweep()
        child.finish(PIPE_GRACE_S if spare_services else END_GRACE_S)
    if child.fault:
        raise child.fault
    if not finished:
        cancel.check()
        return Ran(TIMED_OUT, bytes(captured), f"no answer within {span_text(timeout)}")
    if process.returncode in (-15, 143):  # a shutdown signals every process, and our own signal may come second
        cancel.sleep(0.25)
    return Ran(process.returncode, bytes(captured), errors.text())


# ==== 14. Network ====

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
                target = quote(parts.path + (f"?{parts.query}" if parts.query else ""), "/?&=%:+,;@") or "/"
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
    """GET a public file. No key is sent, and no redirect leads from https down to http."""
    from urllib.parse import urljoin

    for _ in range(6):
        with http_request(url, timeout) as response:
            if response.status in (301, 302, 303, 307, 308):
                target = urljoin(url, response.headers.get("Location", ""))
                if Address.of(url).secure and not Address.of(target).secure:
                    raise CwError("it redirects from https to plain http")
                url = target
                continue
            if response.status != 200:
                raise CwError(f"HTTP {response.status}")
            announced = response.length or 0
            data = b"" if announced > DOWNLOAD_LIMIT else response.read(DOWNLOAD_LIMIT + 1)
        if max(announced, len(data)) > DOWNLOAD_LIMIT:
            raise CwError(f"it is larger than the limit of {size_text(DOWNLOAD_LIMIT)}")
        if len(data) < announced:
            raise CwError(f"the download was cut off after {len(data)} of {announced} bytes")
        return data
    raise CwError("it redirects in a circle")


# ==== 15. Embedded websocket-client ====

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


# ==== 16. WebSocket ====


class Rejected(CwError):
    """The handshake got an HTTP answer in place of an upgrade."""

    def __init__(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        super().__init__(f"HTTP {status}")
        self.status, self.headers, self.body = status, headers, body


class Closed(CwError):
    def __init__(self, code: int, reason: str) -> None:
        super().__init__(f"closed with code {code}" + (f" ({reason})" if reason else ""))
        self.code = code


class WebSocket:
    """One connection of the library, with its traps closed: redirects, proxies, cookies and frame size."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        library, address = websocket_library(), Address.of(url)
        self.errors = (OSError, ValueError, LookupError, library._exceptions.WebSocketException)
        self.timeout_error = library._exceptions.WebSocketTimeoutException
        self.sock = dial(address, NETWORK_TIMEOUT_S)
        self.ws = library._core.WebSocket(skip_utf8_validation=True)
        self.ws.send_close = lambda *_: None  # the automatic reply can raise, and the close code is lost
        self.read_exactly, self.ws.frame_buffer.recv_strict = self.ws.frame_buffer.recv_strict, self._read
        self.cut = False
        library._handshake.CookieJar.jar.clear()
        options = {"header": {"User-Agent": USER_AGENT, **headers}, "suppress_origin": True}
        try:
            with deadline_on(self.sock, NETWORK_TIMEOUT_S):
                self.ws.connect("ws" + url[4:], socket=self.sock, redirect_limit=0, **options)
        except library._exceptions.WebSocketBadStatusException as error:
            raise Rejected(error.status_code, error.resp_headers or {}, error.resp_body or b"") from None
        except self.errors as error:
            raise CwError(f"{address.host} gave no WebSocket handshake: {error}") from None
        if self.ws.status != 101:  # the library takes a redirect for a success
            self.sock.close()
            raise Rejected(self.ws.status, self.ws.headers, b"")

    def _read(self, size: int) -> bytes:
        """Read part of a frame. Of a message past the limit, keep only enough to tell what it was."""
        earlier = len((self.ws.cont_frame.cont_data or [0, b""])[1])
        if size <= 125 and earlier <= 2 * FRAME_LIMIT or earlier + size <= FRAME_LIMIT:  # noqa: RUF021
            return self._read_whole(size)
        if size <= 125:
            raise ValueError("a message with no end")
        self.cut = True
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
        if opcode == 8:
            raise Closed(int.from_bytes(data[:2], "big") or 1005, decode(data[2:]))
        if opcode in (9, 10):
            return b"", False
        cut, self.cut = self.cut, False
        return data, cut

    def send(self, data: bytes, opcode: int = 1) -> None:
        """A failed send may leave half a frame, so it ends the connection; `receive` then reports that."""
        try:
            self.ws.send(data, opcode)
        except self.errors:
            hang_up(self.sock)

    def ping(self) -> None:
        self.send(b"", 9)

    def say_goodbye(self) -> None:
        self.send((1000).to_bytes(2, "big"), 8)


# ==== 17. Git ====

OLDEST_GIT = "2.31"
GIT_ENV = {"GIT_TERMINAL_PROMPT": "0", "GCM_INTERACTIVE": "never", "LANGUAGE": "en"}
GIT_ENV.update(SSH_ASKPASS="", SSH_ASKPASS_REQUIRE="never")  # nobody is there to answer a window either
# These reach the user's hooks too, so they hold only what is harmless there.
GIT_SETTINGS = ("gc.auto=0", "maintenance.auto=false", "core.longpaths=true")
# For commands that run no hook: nothing may hide an edit, start a daemon or reach into submodules.
GIT_PRIVATE_SETTINGS = (
    f"core.hooksPath={os.devnull}",
    "core.fsmonitor=",
    "core.ignoreStat=false",
    "core.trustctime=true",
    "core.checkStat=default",
    "core.sparseCheckout=false",
    "submodule.recurse=false",
    "rerere.enabled=false",
    "log.showSignature=false",
)
# Set when cw is started from a git hook. They would point every git command at the user's checkout.
GIT_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
# How git words a collision with another git in the same clone.
GIT_CONTENTION = (
    r"\.lock'?: File exists|cannot lock ref|unable to update local ref|incorrect old value"
    r"|bad object (?:refs|worktrees)/|failed to read \S*worktrees|shallow file has changed"
)
# For commands that would read a large index, and have no use for it.
NO_INDEX = {"GIT_INDEX_FILE": os.path.join(os.path.dirname(os.path.abspath(__file__)), "no-such-index")}
# A project's `ignore = all` would hide that a submodule has moved.
DIFF_TREE = ("diff-tree", "-r", "-z", "--ignore-submodules=none")
GIT_LOGIN_TROUBLE = (
    r"(?i:authenticat|permission (?:\S+ \S+ )?denied|could not read (?:user|pass)|host key|error: 40[13])"
)


class GitError(CwError):
    pass


def is_branch_name(name: str) -> bool:
    """git's own rules, less the names that it would take for something else."""
    forbidden = rf"[{CONTROL}\t\n ~^:?*\[\\]|\.\.|@\{{|//|(?:^|/)\.|\.lock(?:/|$)|^[-/]|[/.]$|^refs/"
    return 0 < len(encode(name)) <= 200 and name not in ("@", "HEAD") and not re.search(forbidden, name)


def settings_as_options(settings: Iterable[str]) -> list[str]:
    return [word for setting in settings for word in ("-c", setting)]


def nul_split(data: bytes) -> list[str]:
    return os.fsdecode(data).split("\0")[:-1]


def nul_join(items: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{item}\0" for item in items))


class Git:
    """git in one folder. Hooks run only where a call asks for them."""

    def __init__(self, cwd: Path, env: Mapping[str, str] | None = None) -> None:
        self.cwd, self.env = cwd, {**GIT_ENV, **(env or {})}
        self.program = which("git") or "git"
        self.own_settings: Sequence[str] = ()  # where this folder is not as the repository's config says

    def run(self, *args: str, hooks: bool = False, timeout: float = 0, **options: Any) -> Ran:
        settings = [*GIT_SETTINGS, *self.own_settings, *(() if hooks else GIT_PRIVATE_SETTINGS)]
        argv = [self.program, *settings_as_options(settings), *args]
        env = {**self.env, **options.pop("env", {})}
        for pause in (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 0):
            ran = run(argv, timeout or GIT_TIMEOUT_S, cwd=self.cwd, env=env, **options)
            if not (ran.code and pause and re.search(GIT_CONTENTION, ran.err)) or "exists; cannot" in ran.err:
                break
            time.sleep(pause * (0.5 + os.urandom(1)[0] / 255))  # or two agents would collide in step
        return ran

    def output(self, *args: str, **options: Any) -> bytes:
        ran = self.run(*args, **options)
        if ran.code:
            command = next(word for word in args if re.fullmatch(r"[a-z][a-z-]+", word))
            raise GitError(f"git {command} failed: {ran.why}")
        return ran.out

    def __call__(self, *args: str, **options: Any) -> str:
        return os.fsdecode(self.output(*args, **options)).strip()

    def paths(self, *args: str, **options: Any) -> list[str]:
        return nul_split(self.output(*args, **options))

    def resolve(self, name: str) -> str:
        return self.run("rev-parse", "--quiet", "--verify", "--end-of-options", name).text

    def is_ancestor(self, old: str, new: str) -> bool:
        return old == new or self.run("merge-base", "--is-ancestor", old, new).code == 0

    def changed_paths(self, old: str, new: str, *options: str) -> list[str]:
        if old == new:
            return []
        return self.paths(*DIFF_TREE, "--name-only", *options, old, new, "--", env=NO_INDEX)

    def config(self) -> dict[str, str]:
        entries = self.paths("config", "--list", "-z", hooks=True)  # so that our private settings are not in it
        return {key: value for key, _, value in (entry.partition("\n") for entry in entries)}

    def delete_refs(self, refs: Iterable[str]) -> None:
        if commands := "".join(f"delete {ref}\n" for ref in refs):
            self("update-ref", "--no-deref", "--stdin", stdin=os.fsencode(commands))


def origin_fix(why: str) -> str:
    if re.search(GIT_LOGIN_TROUBLE, why) or why.startswith("no answer"):
        return "make `git fetch` work with no question: `gh auth login`, or an ssh key and a known host"
    return "check the network and `git remote -v`"


class Clone:
    """The user's repository. We add worktrees, objects and refs, and leave its checkout and config alone."""

    def __init__(self, path: Path) -> None:
        if not which("git"):
            raise CwError("git is not installed, or not on PATH", f"install git {OLDEST_GIT} or later")
        found = Git(path).run("rev-parse", "--path-format=absolute", "--git-common-dir", "--show-toplevel")
        lines = os.fsdecode(found.out).splitlines()
        if lines and lines[0].startswith("--"):
            raise CwError(f"this git is older than {OLDEST_GIT}", "install a newer one")
        if not lines:
            why = found.why if path.is_dir() else "there is no such folder"
            raise CwError(
                f"cannot use {path}: {why}",
                "run cw inside a git clone; for an agent whose clone has moved, run `cw start AGENT --repo PATH`",
            )
        self.common, self.path = Path(lines[0]), Path(lines[-1])
        self.git = Git(self.path)
        urls = os.fsdecode(self.git.run("config", "--get-all", "remote.origin.url").out)
        self.origin = urls.strip().partition("\n")[0]
        SECRETS.learn([("the origin's address", self.origin)])

    def need_origin(self) -> None:
        if not self.origin:
            raise CwError(f"{self.path} has no remote named origin", "run `git remote add origin URL` there")

    def lock(self, purpose: str) -> FileLock:
        return FileLock(self.common / f"cortex-{purpose}.lock")

    def default_branch(self, cancel: Cancel | None = None) -> str:
        """The origin is asked first: the clone's origin/HEAD says only what the default was when it was made."""
        if self.origin:
            answer = self.git.run("ls-remote", "--symref", "origin", "HEAD", cancel=cancel, timeout=30).text
            if named := re.match(r"ref: refs/heads/(\S+)", answer):
                return named[1]
            if known := self.git.run("symbolic-ref", "--quiet", "refs/remotes/origin/HEAD").text:
                return known.removeprefix("refs/remotes/origin/")
        return self.git.run("symbolic-ref", "--quiet", "--short", "HEAD").text or "main"


# ==== 18. Pull requests ====

OLDEST_GH = "2.23"
GH_WAITS_S = (2.0, 15.0)
GH_PASSING_TROUBLE = r"HTTP 5\d\d|submitted too quickly|secondary rate limit|error connecting|connection reset|timeout"
GITEA_HOSTS = "gitea|forgejo|codeberg"
PULL_MARK = "Cortex task:"  # by which we know ours, and the Node worker's
PULL_BODY_LIMIT = 60_000  # GitHub refuses more than 65,536 characters


class Remote(NamedTuple):
    host: str
    path: str
    site: str  # where its web pages are


def strip_credentials(url: str) -> str:
    url = re.sub(r"(?i)^(https?://)[^/]*@", r"\1", url)
    return re.sub(r"^(\w[\w+.-]*://[^/:@]*):[^/]*@", r"\1@", url)


def parse_remote(url: str) -> Remote | None:
    """None for a folder on this machine, and for whatever else names no host."""
    match = re.fullmatch(r"(https?|ssh|git|git\+ssh)://(?:[^/]*@)?([\w.-]+)(:\d+)?/(.+)", url, re.IGNORECASE)
    match = match or re.fullmatch(r"()(?:[^/:@]*@)?([\w.-]{2,}):(?!//)()(.+)", url)
    path = match[4].strip("/").removesuffix(".git") if match else ""
    if not match or not re.fullmatch(r"[\w.~/%+-]+", path):
        return None
    scheme, host = match[1].lower(), match[2].lower()
    if re.fullmatch(r"(?:ssh\.|www\.)?github\.com(?:-[\w-]+)?", host):  # also an ssh alias for a second key
        host = "github.com"
    return Remote(host, path, f"{scheme}://{host}{match[3] or ''}" if "http" in scheme else f"https://{host}")


def repository_name(url: str) -> str:
    """The same for each spelling of one repository's address."""
    remote = parse_remote(url)
    return f"{remote.host}/{remote.path}".lower() if remote else url.rstrip("/").removesuffix(".git")


def compare_url(origin: str, base: str, branch: str) -> str:
    """The page on which a person can open the pull request, if we know this kind of host."""
    from urllib.parse import quote

    remote = parse_remote(origin)
    if not remote:
        return ""
    base, branch = quote(base), quote(branch)
    pages = {
        "github": f"compare/{base}...{branch}?expand=1",
        "gitlab": f"-/merge_requests/new?merge_request%5Bsource_branch%5D={branch.replace('/', '%2F')}"
        f"&merge_request%5Btarget_branch%5D={base.replace('/', '%2F')}",
        "bitbucket": f"pull-requests/new?source={branch}&dest={base}",
        GITEA_HOSTS: f"compare/{base}...{branch}",
    }
    return next((f"{remote.site}/{remote.path}/{pages[k]}" for k in pages if re.search(k, remote.host)), "")


def defuse(text: str) -> str:
    """Keep text that GitHub will render from pinging people or closing issues."""
    reference = r"(?=(?:[\w.-]+/[\w.-]+)?#\d|GH-\d|https?://\S+/issues/\d)"
    text = re.sub(rf"(?i)\b((?:close[sd]?|fix(?:e[sd])?|resolve[sd]?):?\s*){reference}", r"\1issue ", text)
    return re.sub(r"(?<![A-Za-z0-9])@(?=\w)|&(?=#|commat;)|<(?=!--)", "\\g<0>\u200b", text)


def fenced(text: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def gh_program() -> str:
    return os.environ.get("CORTEX_GH_BIN", "").strip() or "gh"


class PullRequest(NamedTuple):
    base: str
    branch: str
    title: str
    body: str
    draft: bool


def gh_repository(remote: Remote | None) -> str:
    """Left to choose, gh prefers a remote named upstream."""
    if not remote:
        return ""
    known = "" if remote.host == "github.com" else run(["ssh", "-G", "--", remote.host], PROBE_TIMEOUT_S).text
    behind_alias = re.search(r"(?m)^hostname (?:ssh\.)?(\S+)", known)
    host = behind_alias[1] if behind_alias and re.search("[a-z]", behind_alias[1]) else remote.host
    return f"{host}/{remote.path}" if "." in host else ""


def open_pull_request(clone: Clone, pull: PullRequest, env: Mapping[str, str], cancel: Cancel) -> tuple[str, str]:
    """Open the pull request, or update the open one. Returns its address, and any trouble on the way."""
    remote = parse_remote(clone.origin)
    if remote and re.search(f"gitlab|bitbucket|{GITEA_HOSTS}", remote.host):
        return "", f"{remote.host} is not GitHub"
    if not which(gh_program()):
        return "", "gh is not installed"
    env = {**env, **GIT_ENV, "GH_PROMPT_DISABLED": "1", "GH_NO_UPDATE_NOTIFIER": "1", "NO_COLOR": "1"}
    env["GH_REPO"] = gh_repository(remote)

    def gh(*args: str, stdin: bytes | None = None) -> Ran:
        for wait in (*GH_WAITS_S, 0):
            ran = run([gh_program(), *args], 120, cwd=clone.path, env=env, stdin=stdin, cancel=cancel)
            if not (ran.code and wait and re.search(GH_PASSING_TROUBLE, ran.err)):
                break
            cancel.sleep(wait)
        return ran

    create = ["pr", "create", f"--base={pull.base}", f"--head={pull.branch}", f"--title={pull.title}", "--body-file=-"]
    ran, trouble = gh(*create, *["--draft"] * pull.draft, stdin=encode(pull.body)), ""
    if ran.code and "draft pull requests are not supported" in ran.err.lower():
        ran, trouble = gh(*create, stdin=encode(pull.body)), "this repository allows no drafts"
    if not ran.code:
        urls = re.findall(r"(?m)^https?://\S+", ran.text)
        return (urls[-1], trouble) if urls else ("", "gh printed no address")
    if "already exists" in ran.err:
        ran = gh(
            "pr", "list", f"--head={pull.branch}", f"--base={pull.base}", "--json=url,body,isDraft,isCrossRepository"
        )
        with suppress(ValueError):
            for existing in map(as_dict, as_list(json.loads(ran.out))):
                if not existing.get("isCrossRepository"):
                    return as_text(existing.get("url")), update_pull_request(gh, existing, pull)
    return "", f"gh failed: {one_line(ran.why, 300)}"


def update_pull_request(gh: Callable[..., Ran], existing: Json, pull: PullRequest) -> str:
    url = re.fullmatch(r"https?://([^/]+)/(\S+)/pull/(\d+)", as_text(existing.get("url")))
    if not url or PULL_MARK not in as_text(existing.get("body")):
        return "it is someone else's, so its text and state were left as they are"
    # `gh pr edit` fails on older versions, which ask for a field that GitHub has retired.
    patch = ["api", "-X", "PATCH", f"--hostname={url[1]}", f"repos/{url[2]}/pulls/{url[3]}"]
    steps = [gh(*patch, f"--raw-field=title={pull.title}", "--field=body=@-", stdin=encode(pull.body))]
    steps += [gh("pr", "ready", url[0], *["--undo"] * pull.draft)] if existing.get("isDraft") != pull.draft else []
    return "; ".join(f"gh failed: {one_line(step.why, 300)}" for step in steps if step.code)


# ==== 19. Installing programs ====


class PosixInstaller:
    """Where programs come from and how they get onto PATH."""

    def refresh_path(self) -> None:
        """Take in what an installer has added to PATH. Only Windows has a place to look."""

    def package_command(self, winget_id: str, brew_args: str) -> list[str]:
        return ["brew", "install", *brew_args.split()] if SYSTEM.name == "darwin" and brew_args else []

    def python_shims(self) -> dict[str, bytes]:
        """Files that give git hooks a `python3` where the system has none by that name."""
        return {}

    def launcher(self, argv: Sequence[str], mark: str, home: Path | None) -> tuple[str, bytes]:
        """The name and content of a command that runs `argv`, whose first word is Python."""
        import shlex

        lines = ["#!/bin/sh", f"# {mark}", f"python={shlex.quote(argv[0])}"]
        lines.append('[ -x "$python" ] || python=python3')  # an upgrade of Python may move it
        if home:
            lines.append(f'[ -n "$CORTEX_WORKER_HOME" ] || export CORTEX_WORKER_HOME={shlex.quote(str(home))}')
        return "cw", os.fsencode("\n".join([*lines, f'exec "$python" {shlex.join(argv[1:])} "$@"\n']))

    def add_to_path(self, mark: str) -> Json:
        """Put ~/.local/bin on PATH for new terminals. Returns what `remove_from_path` needs to undo it."""
        home, shell = Path.home(), os.path.basename(os.environ.get("SHELL", ""))
        line = 'case ":$PATH:" in *":$HOME/.local/bin:"*) ;; *) export PATH="$HOME/.local/bin:$PATH" ;; esac'
        if shell == "fish":
            file = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "fish/conf.d/cortex-worker.fish")
            line = "contains -- $HOME/.local/bin $PATH; or set -gx PATH $HOME/.local/bin $PATH"
        elif shell == "zsh":
            file = Path(os.environ.get("ZDOTDIR") or home, ".zshrc")
        elif shell == "bash" and SYSTEM.name == "linux":
            file = home / ".bashrc"
        else:  # a macOS terminal starts a login shell, which reads .bash_profile in place of .profile
            login = home / ".bash_profile"
            file = login if shell == "bash" and login.exists() else home / ".profile"
        if mark in peek(file, CONFIG_LIMIT):
            return {}
        made = [str(path) for path in (file, *file.parents) if not os.path.lexists(path)]
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(file, "ab") as script:
            script.write(encode(f"\n{line} # {mark}\n"))
        return {"where": str(file), "text": f"\n{line} # {mark}\n", "made": made}

    def remove_from_path(self, receipt: Json) -> None:
        file, text = Path(os.path.realpath(receipt["where"])), encode(receipt["text"])
        if file.is_file():
            before, _, after = file.read_bytes().partition(text)
            rest = before + (b"\n" if after and before[-1:] not in (b"", b"\n") else b"") + after
            write_atomic(file, rest, stat.S_IMODE(file.stat().st_mode))
            if not rest and receipt["made"]:
                file.unlink()
                remove_if_empty(*map(Path, receipt["made"][1:]))


class WindowsInstaller(PosixInstaller):
    @contextmanager
    def _user_path(self) -> Iterator[list[str]]:
        """The entries of the user's Path in the registry. A change is saved and announced."""
        winreg: Any = __import__("winreg")
        with winreg.CreateKey(winreg.HKEY_CURRENT_USER, "Environment") as key:
            value, kind = "", winreg.REG_EXPAND_SZ
            with suppress(FileNotFoundError):
                value, kind = winreg.QueryValueEx(key, "Path")
            entries = value.split(";") if value else []
            yield entries
            if ";".join(entries) != value:
                winreg.SetValueEx(key, "Path", 0, kind, ";".join(entries))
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
        mark, python = "written by cw check", Path(sys.executable)
        for_sh = PosixInstaller.launcher(self, [python.as_posix()], mark, None)[1]
        return {"python3.cmd": self.launcher([str(python)], mark, None)[1], "python3": for_sh}

    def launcher(self, argv: Sequence[str], mark: str, home: Path | None) -> tuple[str, bytes]:
        def word(text: str) -> str:  # through %USERPROFILE%, so that a name with accents needs no code page
            return text.replace("%", "%%").replace(str(Path.home()).replace("%", "%%"), "%USERPROFILE%")

        lines = ["@echo off", f"rem {mark}", "setlocal"]
        if home:
            lines.append(f'if not defined CORTEX_WORKER_HOME set "CORTEX_WORKER_HOME={word(str(home))}"')
        lines.append(" ".join(f'"{word(arg)}"' for arg in argv) + " %*")
        return "cw.cmd", "\r\n".join([*lines, ""]).encode("oem", "replace")

    def add_to_path(self, mark: str) -> Json:
        folder = str(Path.home() / ".local" / "bin")
        with self._user_path() as entries:
            if folder.lower() in (os.path.expandvars(entry).lower().rstrip("\\") for entry in entries):
                return {}
            entries.append(folder)
        return {"where": "your Path", "text": folder}

    def remove_from_path(self, receipt: Json) -> None:
        with self._user_path() as entries:
            entries[:] = [entry for entry in entries if entry != receipt["text"]]


INSTALLER = WindowsInstaller() if SYSTEM.name == "win32" else PosixInstaller()


# ==== 20. Service managers ====


class Systemd:
    """Starts an agent at boot and again after a crash. The definition holds a command line and no secret."""

    supervises = True  # it restarts the command by itself, and can be told not to after exit 2
    refusal_exit = 2

    def __init__(self, folder: Folder) -> None:
        self.folder, self.name = folder, f"cortex-worker-{folder.name}"
        self.file = self._file()

    def _file(self) -> Path:
        config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
        return Path(config, "systemd", "user", f"{self.name}.service")

    def _do(self, *argv: str, must: bool = True) -> None:
        ran = run(argv, 60)
        if ran.code and must:
            fix = "use `cw start -d` where this user has no service manager"
            raise CwError(f"`{' '.join(argv[:3])}` failed: {one_line(ran.why, 300)}", fix)

    def definition(self, argv: Sequence[str]) -> bytes:
        def escaped(word: str) -> str:  # systemd reads C escapes, then expands % and $
            return json.dumps(word, ensure_ascii=False).replace("%", "%%").replace("$", "$$")

        service = [f"ExecStart={' '.join(map(escaped, argv))}", "Restart=on-failure", "RestartPreventExitStatus=2"]
        # With `mixed` only the worker gets the signal, and has time to push its work.
        service += ["RestartSec=3", "KillMode=mixed", "TimeoutStopSec=90"]
        service.append("OOMPolicy=continue")  # or one test that is killed for memory would stop the agent
        unit = ["[Unit]", f"Description=Cortex worker {self.folder.name}", "StartLimitIntervalSec=0"]
        return os.fsencode("\n".join([*unit, "[Service]", *service, "[Install]", "WantedBy=default.target", ""]))

    def enable(self) -> None:
        self._do("systemctl", "--user", "daemon-reload")
        self._do("systemctl", "--user", "enable", self.file.name)

    def start(self) -> None:
        self._do("systemctl", "--user", "restart", self.file.name)

    def cancel_restart(self) -> None:
        """For an agent that has crashed, and that the manager is about to start again."""
        self._do("systemctl", "--user", "stop", self.file.name, must=False)

    def disable(self) -> None:
        self._do("systemctl", "--user", "disable", "--now", self.file.name, must=False)
        self._do("systemctl", "--user", "reset-failed", self.file.name, must=False)

    def advice(self) -> str:
        lingers = "=yes" in run(["loginctl", "show-user", str(os.getuid()), "-p", "Linger"], 10).text
        return "" if lingers else "It starts when you log in. To start it at boot, run `loginctl enable-linger`."


class Launchd(Systemd):
    refusal_exit = 0  # launchd restarts after every other code

    def _file(self) -> Path:
        return Path.home() / "Library" / "LaunchAgents" / f"{self.name}.plist"

    def definition(self, argv: Sequence[str]) -> bytes:
        import plistlib

        restart = {"RunAtLoad": True, "KeepAlive": {"SuccessfulExit": False}, "ExitTimeOut": 90}
        return plistlib.dumps({"Label": self.name, "ProgramArguments": list(argv), **restart})

    def enable(self) -> None:
        self.disable()
        wait_until(lambda: run(["launchctl", "print", f"gui/{os.getuid()}/{self.name}"], 10).code, 10)

    def start(self) -> None:
        self._do("launchctl", "bootstrap", f"gui/{os.getuid()}", str(self.file), must=False)
        self._do("launchctl", "kickstart", f"gui/{os.getuid()}/{self.name}")

    def cancel_restart(self) -> None:
        self.disable()  # until the next login or `start`

    def disable(self) -> None:
        self._do("launchctl", "bootout", f"gui/{os.getuid()}/{self.name}", must=False)

    def advice(self) -> str:
        return "It starts when you log in."


class TaskScheduler(Systemd):
    supervises = False  # it restarts a task that fails to launch, but not one that crashes

    def _file(self) -> Path:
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
        self._do("schtasks", "/End", "/TN", self.name, must=False)

    def disable(self) -> None:
        self._do("schtasks", "/Delete", "/TN", self.name, "/F", must=False)

    def advice(self) -> str:
        return "It starts when you log in."


SERVICE_MANAGER = {"linux": Systemd, "darwin": Launchd, "win32": TaskScheduler}[SYSTEM.name]


# ==== 21. Tasks and outcomes ====

TASK_ID = r"[A-Za-z0-9_-]{1,128}"


class Review(NamedTuple):
    by: str
    verdict: str
    feedback: str


class Task(NamedTuple):
    id: str
    key: str
    title: str
    branch: str
    base: str
    attempt: int = 1
    description: str = ""
    files: Sequence[str] = ()
    engine: str = ""
    model: str = ""
    effort: str = ""
    reviews: Sequence[Review] = ()
    handoff_note: str = ""
    handoff_commit: str = ""
    setup_command: str | None = None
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
        return defuse(shorten(public(" ".join(f"{self.label}: {title}".split())), 200))


def slug(title: str, spell_out: bool) -> str:
    """A title as part of a branch name. The hub drops letters such as đ; we can spell them out."""
    import unicodedata

    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", title[:500])).lower()
    if spell_out:
        special = {"ß": "ss", "þ": "th", "ð": "d", "ə": "e", "ŋ": "ng", "ĸ": "k"}
        name = r"LATIN SMALL (?:LETTER|LIGATURE) (?:DOTLESS |OPEN |TURNED )?([A-Z]{1,2})(?: |$)"
        letters = ((char, re.match(name, unicodedata.name(char, ""))) for char in text)
        text = "".join(special.get(char) or (found[1].lower() if found else char) for char, found in letters)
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


class Usage(NamedTuple):
    input: int = 0  # cached tokens included
    cached: int = 0
    output: int = 0
    cost: float = 0.0  # in US dollars; only claude reports it

    @staticmethod
    def of(*numbers: object) -> Usage:
        fresh, cached, output, cost = (*map(as_number, numbers), 0, 0, 0, 0)[:4]
        return Usage(int(fresh), int(cached), int(output), cost)

    @staticmethod
    def from_json(data: Json) -> Usage:
        return Usage.of(*map(data.get, ("inputTokens", "cachedInputTokens", "outputTokens", "costUsd")))

    def to_json(self) -> Json:
        tokens = {"inputTokens": self.input, "cachedInputTokens": self.cached, "outputTokens": self.output}
        return {**tokens, **({"costUsd": round(self.cost, 6)} if self.cost else {})}

    def plus(self, other: Usage) -> Usage:
        return Usage.of(*(mine + theirs for mine, theirs in zip(self, other)))

    def since(self, earlier: Usage) -> Usage:
        """The growth of a running total. One that has shrunk was started anew."""
        return Usage.of(*(now - then if now >= then else now for now, then in zip(self, earlier)))

    def describe(self) -> str:
        tokens = f"{self.input:,} tokens in ({self.cached:,} cached), {self.output:,} out"
        return tokens + (f", ${self.cost:.{2 if self.cost >= 0.1 else 4}f}" if self.cost else "")


class Conversation(NamedTuple):
    """An engine's session, and the running totals that it has already reported."""

    engine: str = ""
    id: str = ""
    counted: Usage = Usage()

    @staticmethod
    def from_json(data: Json) -> Conversation:
        counted = Usage.from_json(as_dict(data.get("counted")))
        return Conversation(as_text(data.get("engine")), as_text(data.get("id")), counted)

    def to_json(self) -> Json:
        return {"engine": self.engine, "id": self.id, "counted": self.counted.to_json()}


class Outcome:
    """What came of an attempt. The pipeline fills it in as it goes."""

    def __init__(self, task: Task) -> None:
        self.task = task
        # completed, review, failed, handoff (a limit), logged-out, declined (a sick machine) or interrupted
        self.status = "failed"
        self.summary = self.error = self.test_output = ""
        self.notes: list[str] = []
        self.branch = self.commit = ""  # set once the commit is on that branch
        self.pull_url = self.compare_url = self.kept = ""
        self.reset_at, self.scope, self.handoff_note = 0.0, "", ""
        self.usage = self.task_usage = Usage()  # of this attempt, and of all attempts on this machine
        self.conversation = Conversation()
        self.started = time.time()
        self.steps: dict[str, float] = {}
        self.bounced = False  # the task goes back to the hub uncharged, and may soon return
        self.unfit_at = ""  # the base's commit, if the task went back because nothing can be done on it here

    @property
    def link(self) -> str:
        return self.pull_url or self.compare_url

    def full_summary(self) -> str:
        """A review opens with its reason: the lead's notice of it looks like that of a success."""
        reason = self.error if self.status == "review" else ""
        return "\n\n".join(filter(None, [reason, self.summary, *self.notes]))

    def full_error(self) -> str:
        """The hub shows the lead 200 characters and keeps 4,000: the cause, the link, the tests' end."""
        start = shorten("\n".join(filter(None, [self.error, self.link, self.kept, *self.notes])), 3000)
        return f"{start}\n{last_lines(self.test_output, 60, 3800 - len(start))}".rstrip()

    def to_json(self) -> Json:
        task = self.task
        about = {"taskId": task.id, "key": task.label, "title": one_line(task.title, 200), "attempt": task.attempt}
        texts = {"engine": task.engine, "model": task.model, "error": shorten(self.error, 2000)}
        texts.update(branch=self.branch, commit=self.commit, link=self.link, kept=self.kept)
        return {
            **about,
            "status": self.status,
            **{name: text or None for name, text in texts.items()},
            "startedAt": iso_time(self.started),
            "seconds": round(sum(self.steps.values()), 3),
            "steps": {name: round(seconds, 3) for name, seconds in self.steps.items()},
            "usage": self.usage.to_json(),
        }


# ==== 22. History ====


CRASHED = "cw was killed, or the machine went down"


class Past(NamedTuple):
    """What this machine remembers of a task's earlier attempts."""

    failure: str = ""
    conversation: Conversation = Conversation()
    usage: Usage = Usage()
    bounces: int = 0
    resting_until: float = 0.0
    crashes: int = 0


def record_attempt(folder: Folder, outcome: Outcome) -> None:
    memory = {"conversation": outcome.conversation.to_json(), "bounced": outcome.bounced, "unfitAt": outcome.unfit_at}
    memory.update(failure=outcome.full_error() if outcome.status == "failed" else "", resetAt=outcome.reset_at)
    line = json.dumps(map_text({**outcome.to_json(), "memory": memory}, redact))
    append_rotating(folder / "history.jsonl", line + "\n", HISTORY_LIMIT)


def read_history(folders: Iterable[Folder], holding: str = "", newest: int = 0) -> list[Json]:
    """The recorded attempts, oldest first. `holding` and `newest` spare the parsing of the rest."""
    records = []
    for folder in folders:
        text = "\n".join(peek(folder / name, 2 * HISTORY_LIMIT) for name in ("history.jsonl.1", "history.jsonl"))
        for line in [line for line in text.split("\n") if line and holding in line][-newest:]:
            with suppress(ValueError):  # a line that a crash cut short
                records.append({**parse_json(encode(line)), "agent": folder.name})
    return sorted(records, key=lambda record: as_text(record.get("startedAt")))


def was_unfit_for(folder: Folder, task: Task, base: str) -> bool:
    """Whether the task has gone back from here once already. For `cw run`, that is the same title on the same base."""
    for record in read_history([folder]):
        if unfit_at := as_dict(record.get("memory")).get("unfitAt"):
            is_rerun = folder.is_run_slot and (record.get("title"), unfit_at) == (one_line(task.title, 200), base)
            if is_rerun or record.get("taskId") == task.id:
                return True
    return False


def recall(folder: Folder, task: Task) -> Past:
    past = Past()
    if task.attempt == 1 and not task.resumed:
        return past
    for record in read_history(all_folders(), f'"taskId": "{task.id}"'):
        memory = as_dict(record.get("memory"))
        conversation = Conversation.from_json(as_dict(memory.get("conversation")))
        judged = record.get("status") in ("completed", "review", "failed")
        past = Past(
            as_text(memory.get("failure")) if judged else past.failure,
            conversation if conversation.id else past.conversation,
            past.usage.plus(Usage.from_json(as_dict(record.get("usage")))),
            0 if judged else past.bounces + (record["agent"] == folder.name and memory.get("bounced") is True),
            as_number(memory.get("resetAt")) if record.get("engine") == task.engine else 0,
            past.crashes + 1 if record.get("error") == CRASHED else 0,
        )
    return past


# ==== 23. Project profile ====

PROFILE_PATH = ".cortex/project-profile.json"


class Profile(NamedTuple):
    setup_command: str | None = None  # None leaves the choice to the lockfile; "" means no setup
    test_command: str | None = None
    requires: Sequence[str] | None = None
    copy: Sequence[str] = ()
    parallel_tests: bool = False
    repair_rounds: int = 1
    setup_ahead: bool = True
    setup_inputs: Sequence[str] = ()
    warnings: Sequence[str] = ()


def is_list_of(pattern: str, value: object) -> bool:
    texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return texts and all(re.fullmatch(pattern, item.strip()) for item in as_list(value))


INNER_PATH = r"(?i)(?![/\\~]|[a-z]:)(?!(?:.*[/\\])?(?:\.\.|\.git)(?:[/\\]|$))(?!\.?/?$)[^\0\n]+"
IS_COMMAND = ("a command in quotes", lambda value: isinstance(value, str))
IS_SWITCH = ("true or false, without quotes", lambda value: isinstance(value, bool))
IS_PATHS = ("a list of paths inside the repository", partial(is_list_of, INNER_PATH))
PROFILE_KEYS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "setupCommand": IS_COMMAND,
    "testCommand": IS_COMMAND,
    "requires": ('a list of command names, like ["docker"]', partial(is_list_of, r"[A-Za-z0-9][\w.+-]*")),
    "copy": IS_PATHS,
    "parallelTests": IS_SWITCH,
    "repairRounds": ("a whole number from 0 to 10", lambda value: type(value) is int and 0 <= value <= 10),
    "setupAhead": IS_SWITCH,
    "setupInputs": IS_PATHS,
}


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.75) -> str:
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    return next(map(by_lower.__getitem__, difflib.get_close_matches(word.lower()[:100], by_lower, 1, cutoff)), "")


def without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    seen: Json = {}
    for key, value in pairs:
        if seen.setdefault(key, value) != value and key in (*PROFILE_KEYS, "worker"):
            raise ValueError(f'"{key}" is given twice, with different values')
    return seen


def parse_profile(data: bytes) -> Profile:
    """A near miss of a key is an error: ignoring `testComand` would let every task through untested."""

    def broken(key: str, problem: str) -> ValueError:
        line = data.count(b"\n", 0, max(0, data.find(encode(json.dumps(key))))) + 1
        return ValueError(f'line {line}: "{key:.100}" {problem}')

    document = parse_json(data, object_pairs_hook=without_repeats)
    for key in document if "worker" not in document else ():
        if key in ("setupCommand", "testCommand"):
            raise broken(key, 'belongs inside "worker": {…}')
        if nearest(key, ["worker"], 0.85):
            raise broken(key, 'is not a profile key; did you mean "worker"?')
    section = document.get("worker")
    if section is not None and not isinstance(section, dict):
        raise broken("worker", 'must be an object, like {"testCommand": "make test"}')
    values: Json = {"warnings": []}
    for key, value in as_dict(section).items():
        if key not in PROFILE_KEYS:
            if meant := nearest(key, PROFILE_KEYS) or {"test": "testCommand", "setup": "setupCommand"}.get(key):
                raise broken(key, f'is not a profile key; did you mean "{meant}"?')
            unknown = broken(key, f'is ignored; the nearest known key is "{nearest(key, PROFILE_KEYS, 0)}"')
            values["warnings"] += [] if key.startswith(("/", "#", "_", "$")) else [f"{PROFILE_PATH}: {unknown}"]
        elif value is not None:
            wanted, is_right = PROFILE_KEYS[key]
            if not is_right(value):
                raise broken(key, f"must be {wanted}")
            values[re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", key)] = map_text(value, str.strip)
    return Profile(**values)


def load_profile(root: Path, committed: bytes | None = None) -> Profile:
    """The profile in a folder, or else from its text in a commit."""
    try:
        if committed and len(committed) > PROFILE_LIMIT:
            raise ValueError(f"it is larger than the limit of {size_text(PROFILE_LIMIT)}")
        data = read_bytes(root / PROFILE_PATH, PROFILE_LIMIT) if committed is None else committed
        return Profile() if data is None else parse_profile(data)
    except ValueError as error:
        raise Unusable(f"{PROFILE_PATH}: {error}", "correct that file, then commit and push it") from None


def choose_command(of_task: str | None, variable: str, of_profile: str | None) -> str | None:
    return of_task if of_task is not None else os.environ.get(variable, "").strip() or of_profile


def test_command_for(profile: Profile, of_task: str | None = None) -> str:
    return choose_command(of_task, "CORTEX_TEST_CMD", profile.test_command) or ""


# ==== 24. Kinds of project ====


class Kind(NamedTuple):
    """One row: how to recognise a kind of project, what it needs, and how to install its dependencies."""

    family: str  # of each family only the first row that fits is used
    file: str
    tool: str = ""
    setup: str = ""
    when: tuple[str, str] = ("", "")  # a file that must also be there, and a pattern that it must hold
    version: tuple[str, str] = ("", "")  # a file, and a pattern whose group is the tool's lowest version


NODE_PROJECT = ("package.json", "")
RUST_VERSION = ("Cargo.toml", r"""(?m)^\s*rust-version\s*=\s*["']([\d.]+)""")
KINDS = (
    # With `active` set, git needs no `--init`, which would write to the user's config.
    Kind("submodules", ".gitmodules", "", "git -c submodule.active=. submodule update --recursive"),
    Kind("lfs", ".gitattributes", "git-lfs", "git lfs pull", (".gitattributes", r"(?m)^[^#\n]*filter=lfs")),
    Kind("node", "pnpm-lock.yaml", "pnpm", "pnpm install --frozen-lockfile", NODE_PROJECT),
    Kind("node", "yarn.lock", "yarn", "yarn install --immutable", ("yarn.lock", r"(?m)^__metadata:")),
    Kind("node", "yarn.lock", "yarn", "yarn install --frozen-lockfile", NODE_PROJECT),
    Kind("node", "bun.lock", "bun", "bun install --frozen-lockfile", NODE_PROJECT),
    Kind("node", "bun.lockb", "bun", "bun install --frozen-lockfile", NODE_PROJECT),
    Kind("node", "package-lock.json", "npm", "npm ci", NODE_PROJECT),
    Kind("node", "npm-shrinkwrap.json", "npm", "npm ci", NODE_PROJECT),
    Kind("node", "package.json"),  # with no lockfile, an install would add one
    Kind("python", "uv.lock", "uv", "uv sync --locked"),
    Kind("python", "poetry.lock", "poetry", "poetry install --no-interaction"),
    Kind("go", "go.mod", "go", "go mod download", version=("go.mod", r"(?m)^\s*go\s+([\d.]+)")),
    Kind("rust", "Cargo.lock", "cargo", "cargo fetch --locked", version=RUST_VERSION),
    Kind("rust", "Cargo.toml", "cargo", version=RUST_VERSION),
)
# Installs that start no service, so that they can run before the task is known.
PLAIN_INSTALL = (
    r"(?:npm ci|(?:pnpm|yarn|bun) install(?=.* --(?:frozen-lockfile|immutable))|uv sync(?=.* --(?:locked|frozen))"
    r"|poetry install|go mod download|cargo fetch)(?: +--?[\w=,-]+)*"
)
INSTALL_INPUTS = (
    r"(?:^|/)(?:package\.json|[^/]*lock\.(?:json|yaml)|[^/]*\.(?:lockb?|patch|tgz|whl|gyp)|npm-shrinkwrap\.json"
    r"|\.[\w.-]*rc(?:\.ya?ml)?|pnpm-workspace\.yaml|\.pnpmfile\.[cm]js|\.[\w-]+-versions?|setup\.(?:py|cfg)"
    r"|[^/]*\.toml|go\.(?:mod|sum|work)|rust-toolchain|\.gitignore|\.gitmodules|project-profile\.json)$"
    r"|(?:^|/)(?:patches|\.yarn)/"
)
NPM_ROOT_SCRIPTS = ("preinstall", "install", "postinstall", "prepublish", "preprepare", "prepare", "postprepare")


def named_package_manager(root: Path) -> str:
    """What package.json says that the project is installed with, if it does."""
    package: Json = {}
    with suppress(ValueError):
        package = as_dict(read_json(root / "package.json", PROFILE_LIMIT))
    for_development = as_dict(as_dict(package.get("devEngines")).get("packageManager"))
    named = as_text(package.get("packageManager")) or as_text(for_development.get("name"))
    tool = named.strip().partition("@")[0]
    return tool if tool in (kind.tool for kind in KINDS if kind.family == "node") else ""


def kinds_of(root: Path) -> list[Kind]:
    manager = named_package_manager(root)
    found: dict[str, Kind] = {}
    for kind in KINDS:
        if kind.family == "node" and manager and kind.tool not in ("", manager):
            continue  # its lockfile would be a stray one
        if kind.family not in found and os.path.isfile(os.path.join(root, kind.file)):
            file, pattern = kind.when
            if not file or ((root / file).is_file() and re.search(pattern, peek(root / file))):
                found[kind.family] = kind
    return list(found.values())


# Where tools keep what they have downloaded or built: the tool, the variable that moves the place, and its default.
PACKAGE_CACHES = (
    ("git", "XDG_CACHE_HOME", ".cache"),  # shared by many
    ("xcrun", "", "Library/Caches"),
    ("npm", "npm_config_cache", ".npm"),
    ("yarn", "YARN_GLOBAL_FOLDER", ".yarn/berry"),
    ("bun", "BUN_INSTALL_CACHE_DIR", ".bun/install/cache"),
    ("pnpm", "npm_config_store_dir", ".local/share/pnpm/store"),
    ("uv", "UV_CACHE_DIR", ""),
    ("uv", "UV_PYTHON_INSTALL_DIR", ".local/share/uv/python"),
    ("go", "GOCACHE", ""),
    ("go", "GOMODCACHE", "go/pkg"),
    ("cargo", "", ".cargo/registry"),
    ("cargo", "", ".cargo/git"),
    ("java", "", ".m2/repository"),
    ("java", "GRADLE_USER_HOME", ".gradle"),
)


def package_caches() -> list[Path]:
    """Those of the tools that this machine has. A missing one is made, as a confined tool could not do that."""
    caches = []
    for tool, variable, default in PACKAGE_CACHES:
        place = os.environ.get(variable) or default
        if place and which(tool):
            with suppress(OSError):
                (Path.home() / place).mkdir(parents=True, exist_ok=True)
                caches.append(Path.home() / place)
    return caches


def setup_command_for(root: Path, profile: Profile, of_task: str | None = None) -> str:
    command = choose_command(of_task, "CORTEX_SETUP_CMD", profile.setup_command)
    return " && ".join(kind.setup for kind in kinds_of(root) if kind.setup) if command is None else command


def is_plain_install(command: str) -> bool:
    return all(re.fullmatch(PLAIN_INSTALL, part) for part in command.split(" && "))


def lockfile_text(root: Path) -> str:
    return "".join(peek(root / kind.file, CONFIG_LIMIT) for kind in kinds_of(root))


def local_dependencies(root: Path) -> list[str]:
    """Folders whose content an install copies or builds."""
    pattern = r"""(?:file:|portal:|directory = "|path = ")(?:\./)?([\w.@][^"'\s,:#)]*)"""
    return sorted(set(re.findall(pattern, lockfile_text(root))))


def refresh_command(root: Path, command: str, cancel: Cancel) -> str:
    """What brings a kept install up to date with a tree that differs in other files than its inputs."""
    steps = []
    for part in command.split(" && ") if is_plain_install(command) else ():
        if not part.startswith("npm ci"):
            steps.append(part)  # the others are incremental; `npm ci` would start by deleting everything
            continue
        scripts = as_dict(as_dict(read_json(root / "package.json")).get("scripts"))
        builds = re.search(r'"(?:hasInstallScript|link)": *true|"lockfileVersion": *1\b', lockfile_text(root))
        again = ["npm rebuild"] * bool(builds)
        again += [f"npm run {name} --ignore-scripts" for name in NPM_ROOT_SCRIPTS if name in scripts]
        ask = ["npm", "config", "get", "ignore-scripts", *part.split()[2:]]
        steps += again if again and run(ask, PROBE_TIMEOUT_S, cwd=root, cancel=cancel).text != "true" else []
    return " && ".join(steps)


# ==== 25. Worktree ====

# What may lie in a worktree's git folder. Anything else is the state of a rebase, a bisect or a submodule.
HARMLESS_GIT_FILES = (
    r"HEAD|ORIG_HEAD|FETCH_HEAD|AUTO_MERGE|COMMIT_EDITMSG|commondir|gitdir|index|logs|refs|reftable"
    r"|config\.worktree|sharedindex\..*|cw-.*"
)
# uv builds a project again only if one of these is newer than its last build, whose output recycling deletes.
BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
SIGNING_FIX = "make the signing key work with no question, or turn commit.gpgsign off"
NO_PUSH_URL = "only-cw-pushes://"
CHECKOUT_CONFIG = r"core\.(?!hookspath)|filter\.|lfs\.(?!repositoryformat|http)|attr\.|index\."


def check_disk(*paths: Path) -> None:
    for path in paths:
        free, total = SYSTEM.disk_space(next(place for place in (path, *path.parents) if place.exists()))
        if free < min(MIN_FREE_DISK, total // 20):
            raise Sick(f"the disk of {path} is full: {size_text(free)} free", "free some space")


def file_system_settings(folder: Path) -> list[str]:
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
    settings = [f"core.ignorecase={ignores_case}".lower(), f"core.filemode={keeps_modes}".lower()]
    if keeps_modes:  # such a disk has links too; on the others it is the user's choice
        settings.append("core.symlinks=true")
    return settings


class Worktree:
    """One recycled worktree. After `check_out` its files are those of a fresh one; when in doubt it is one.

    The file system's clock is noted after each checkout. Whatever has changed since, in content, mode or
    kind, has a later ctime: recycling deletes it and lets git write it again.
    """

    def __init__(self, folder: Folder, clone: Clone, path: Path | None = None) -> None:
        self.folder, self.clone, self.owner = folder, clone, Owner(folder.path)
        self.path = path or folder.worktree
        # Without its .git file, git would climb to whatever repository the home folder is in.
        self.git = Git(self.path, {**self.owner.tag("git"), "GIT_CEILING_DIRECTORIES": str(self.path.parent)})
        self.remote_git = Git(clone.path, self.owner.tag("git"))
        self.config: dict[str, str] = {}
        self.config_stamp: list[int] = []
        self.clean = False
        self.record: Json = {}
        self.record_file = self.path.with_name(f".{self.path.name}.json")
        with suppress(ValueError):
            self.record = as_dict(read_json(self.record_file))

    @property
    def admin(self) -> Path:
        """The worktree's own folder inside the clone's .git."""
        pointer = re.fullmatch(r"gitdir: (.+)\s*", peek(self.path / ".git"))
        admin = Path(os.path.normpath(self.path / pointer[1])) if pointer else self.path
        if not (admin / "HEAD").is_file() or not is_inside(admin, self.clone.common / "worktrees"):
            raise GitError(f"{self.path} is no longer a worktree of {self.clone.path}")
        return admin

    def read_config(self) -> None:
        with suppress(OSError):  # on a full disk, the clone's settings are the best guess
            self.git.own_settings = self.git.own_settings or file_system_settings(self.path.parent)
        self.config_stamp, self.config = file_stamp(self.clone.common / "config"), self.git.config()

    @property
    def lfs_store(self) -> Path:
        config = self.config or self.remote_git.config()
        return self.clone.common / config.get("lfs.storage", "lfs") / "objects"

    @property
    def nearest_git(self) -> Git:
        """git in the worktree or, if that is gone, in the clone."""
        return self.git if (self.path / ".git").is_file() else self.remote_git

    @property
    def ignores_case(self) -> bool:
        return "core.ignorecase=true" in self.git.own_settings

    def changed_config(self) -> list[str]:
        """The keys that have changed since the last look. The config is shared with the user's clone."""
        if self.config_stamp == file_stamp(self.clone.common / "config"):
            return []
        before = self.config
        self.read_config()
        return sorted({key for key, _ in before.items() ^ self.config.items() if not key.startswith("branch.")})

    def hooks_folder(self, root: Path) -> Path:
        return root / os.path.expanduser(self.config.get("core.hookspath") or self.clone.common / "hooks")

    def hooks(self) -> list[str]:
        """The names of the hooks for commits and pushes."""
        folders = [folder for folder in map(self.hooks_folder, (self.path, self.clone.path)) if folder.is_dir()]
        names = [name for name in os.listdir(folders[0]) if "." not in name] if folders else []
        return names + [value for key, value in self.config.items() if re.fullmatch(r"hook\..*\.event", key)]

    def with_hooks(self, *args: str, **options: Any) -> Ran:
        """husky's folder is made by an install. Where the worktree has had none, the clone's hooks still apply."""
        lacking = self.config and not self.hooks_folder(self.path).is_dir()
        borrowed = [f"core.hooksPath={self.hooks_folder(self.clone.path)}"] if lacking else []
        return self.nearest_git.run(*settings_as_options(borrowed), *args, hooks=True, **options)

    def no_push_options(self) -> list[str]:
        """For git commands whose hooks must not push to the clone's remotes: we alone do, after our search."""
        settings = []
        for key, url in self.config.items():
            if re.fullmatch(r"remote\..+\.url", key):
                settings.append(f"url.{NO_PUSH_URL}.pushInsteadOf={url}")
            elif re.fullmatch(r"remote\..+\.pushurl", key):
                settings.append(f"url.{NO_PUSH_URL}.insteadOf={url}")
        return settings_as_options(settings)

    def signs(self) -> bool:
        if "commit.gpgsign" not in self.config:
            return False
        return self.nearest_git("config", "--type=bool", "commit.gpgsign") == "true"

    def identity(self) -> dict[str, str]:
        known = {"name": self.config.get("user.name"), "email": "user.email" in self.config or "EMAIL" in os.environ}
        ours = {"name": "Cortex Worker", "email": "cortex-worker@localhost"}
        return {
            variable: ours[part]
            for role in ("author", "committer")
            for part in ours
            if not known[part] and f"{role}.{part}" not in self.config
            if (variable := f"GIT_{role}_{part}".upper()) not in os.environ
        }

    def _checkout_rules(self) -> str:
        """All that decides the bytes and modes of a checkout, apart from the commit."""
        self.read_config()
        settings = sorted(item for item in self.config.items() if re.match(CHECKOUT_CONFIG, item[0]))
        user_config = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git", "attributes")
        attributes = Path(os.path.expanduser(self.config.get("core.attributesfile", user_config)))
        files = (attributes, self.clone.common / "info" / "attributes", self.admin / "config.worktree")
        return digest(settings, list(map(peek, files)), self._modes())

    def _modes(self) -> tuple[int, int]:
        """The modes that a new file and a new folder get here."""
        probe = self.path.parent / ".clock"
        remove_tree(probe)
        probe.mkdir()
        mode = stat.S_IMODE(probe.stat().st_mode)
        probe.rmdir()
        return mode & 0o666, mode

    def clock(self) -> int:
        os.utime(self.path.parent)
        return self.path.parent.stat().st_mtime_ns

    def scrub(self) -> None:
        """Remove every trace of use, or else the whole worktree. Files are missing until `check_out`."""
        if not self.clean:
            try:
                self._remove_traces()
            except (OSError, GitError):
                self.discard()
            self.clean = True

    def _remove_traces(self) -> None:
        admin, since = self.admin, self.record.get("clock")
        odd = [name for name in os.listdir(admin) if not re.fullmatch(HARMLESS_GIT_FILES, name)]
        private = ("refs/worktree", "refs/bisect", "refs/rewritten")
        private_refs = (admin / "refs").exists() and self.git("for-each-ref", *private)
        if odd or private_refs or not isinstance(since, int) or since > self.clock():
            raise GitError("the worktree is in doubt")
        file_mode, folder_mode = self._modes()
        usual = {stat.S_IFREG | file_mode, stat.S_IFREG | folder_mode & 0o777}
        folders, pointer = [long_path(self.path)], long_path(self.path / ".git")
        while folders:
            folder = folders.pop()
            if stat.S_IMODE(os.lstat(folder).st_mode) != folder_mode:
                os.chmod(folder, folder_mode)
            for entry in list(os.scandir(folder)):
                info = entry.stat(follow_symlinks=False)
                untouched = info.st_ctime_ns < since and info.st_mtime_ns < since and entry.name not in BUILD_FILES
                if untouched and (info.st_mode in usual or stat.S_ISLNK(info.st_mode)):
                    continue
                if is_real_folder(info) and entry.name != ".git":
                    folders.append(entry.path)
                elif entry.path != pointer:
                    remove_tree(entry.path)
        remove_tree(admin / "logs")
        if (admin / "reftable").exists():
            self.git("reflog", "expire", "--expire=all", "HEAD")
        self._copy_index("cw-index", "index")  # flags such as skip-worktree go with the used one
        self.git("clean", "-ffdxq")

    def _copy_index(self, source: str, target: str) -> None:
        """With its mtime, by which git knows that an edit in the same second could be hiding."""
        admin = self.admin
        when, staged = (admin / source).stat().st_mtime_ns, admin / "cw-staged"
        staged.unlink(missing_ok=True)
        try:
            os.link(admin / source, staged)  # as good as a copy: git replaces an index and never edits it
        except OSError:
            staged.write_bytes((admin / source).read_bytes())
            os.utime(staged, ns=(when, when))
        os.replace(staged, admin / target)
        staged.unlink(missing_ok=True)

    def check_out(self, commit: str, branch: str = "", keep_setup: bool = False) -> None:
        """Go to a commit, detached or on a new local branch. Raises Sick if that cannot be done here."""
        try:
            make_private_folder(self.path.parent)
            if not keep_setup:
                self.scrub()
            check_disk(self.path.parent, self.clone.common)
            try:
                self._recycle(commit, branch)
            except (OSError, GitError):
                self.discard()
                self._create(commit, branch)
            if not keep_setup or "clock" not in self.record:
                self._copy_index("index", "cw-index")
                self.record.update(clock=self.clock(), commit=commit, rules=self.rules)
            self.save_record()
        except (OSError, GitError) as error:
            fix = f"make sure that {self.path.parent} can be written and its disk has room"
            raise Sick(f"cannot make the worktree: {explain(error)}", fix) from None

    def _recycle(self, commit: str, branch: str) -> None:
        old = as_text(self.record.get("commit"))
        if not old:
            raise GitError("there is no worktree to recycle")
        self.rules, moved = in_parallel([self._checkout_rules, partial(self.moved, old, commit)])
        if self.rules != self.record.get("rules"):
            raise GitError("the rules of checkout have changed")
        if any(path.rpartition("/")[2] in (".gitattributes", ".gitmodules") for path in moved):
            raise GitError("the attributes have changed")
        self._switch(commit, branch)

    @lru_cache(maxsize=1)  # noqa: B019 (it holds on to one worktree at most)
    def moved(self, old: str, new: str) -> list[str]:
        return self.remote_git.changed_paths(old, new)

    def _create(self, commit: str, branch: str) -> None:
        with self.clone.lock("worktrees").holding(Cancel()):
            self.remote_git("worktree", "add", "--quiet", "--no-checkout", "--detach", str(self.path), commit)
        remove_tree(self.admin / "info")  # a sparse clone hands its patterns down, and a task needs every file
        if "sparse" in peek(self.admin / "config.worktree").lower():
            remove_tree(self.admin / "config.worktree")
        self.rules = self._checkout_rules()
        self._switch(commit, branch)

    def _switch(self, commit: str, branch: str) -> None:
        checkout = ("-c", "checkout.workers=0", "checkout", "--quiet", "--force")
        if branch and not self.git.run(*checkout, "--no-track", "-b", branch, commit, "--").code:
            self.borrowed[f"refs/heads/{branch}"] = commit
        else:  # where git cannot make the branch, the work goes on detached
            self.git(*checkout, "--detach", commit, "--")

    def sweep_idle(self) -> None:
        """Files may have been dropped in while it lay idle, if only by a file manager."""
        self.git.run("clean", "-ffdq")

    @property
    def borrowed(self) -> dict[str, str]:
        """Refs that exist only for a task, for `release` to delete. A branch has the commit it began at."""
        refs: dict[str, str] = self.record.setdefault("borrowed", {})
        return refs

    @property
    def branch(self) -> str:
        """The local branch that we made for the task, if any."""
        return next((ref.removeprefix("refs/heads/") for ref, start in self.borrowed.items() if start), "")

    def save_record(self) -> None:
        make_private_folder(self.path.parent)
        with open_private(self.record_file, "w") as file:  # if it is torn, the worktree is made anew
            json.dump(self.record, file)

    def release(self) -> None:
        """Hold no branch, and leave the clone without the refs that the last task needed."""
        if not self.borrowed:
            return
        listing = self.remote_git("for-each-ref", "--format=%(refname) %(objectname) %(worktreepath) .", *self.borrowed)
        ours = []
        for ref, commit, place in (line[:-2].split(" ", 2) for line in listing.splitlines()):
            # After a crash the user may have taken the branch over.
            if ref in self.borrowed and (
                is_inside(Path(place), self.path) if place else self.borrowed[ref] in ("", commit)
            ):
                ours.append(ref)
        self.git.run("update-ref", "--no-deref", "HEAD", "HEAD")
        with suppress(GitError):  # a lock that a crash left on one must not fail every later task
            self.remote_git.delete_refs(ours)
        self.borrowed.clear()
        self.save_record()

    def run_checkout_hook(self, commit: str, cancel: Cancel) -> bool:
        """Run post-checkout as for a new worktree. It comes last, or recycling would clean its output away."""
        hook = self.hooks_folder(self.path) / "post-checkout"
        if not (hook.is_file() and os.access(hook, os.X_OK)):
            return False
        self.clean = False
        through_gits_shell = ("-c", 'alias.cw-hook=!f() { "$@"; }; f', "cw-hook", hook.as_posix())
        ran = self.git.run(*through_gits_shell, "0" * len(commit), commit, "1", hooks=True, cancel=cancel)
        if ran.code:
            raise Unusable(with_cause("the post-checkout hook failed", ran.why), f"correct {hook}")
        return True

    def discard(self) -> None:
        """Never through `git worktree prune`, which would drop the user's entries too."""
        self.record = {"borrowed": self.borrowed}
        remove_tree(self.record_file)
        remove_or_move_aside(self.path)
        pointer = os.path.normcase(os.path.join(os.path.realpath(self.path), ".git"))
        with self.clone.lock("worktrees").holding(Cancel()):
            for entry in list(self.clone.common.glob("worktrees/*")):
                if os.path.normcase(os.path.realpath(entry / peek(entry / "gitdir").strip())) == pointer:
                    remove_tree(entry)
            remove_if_empty(self.clone.common / "worktrees")

    def set_aside(self, name: str) -> Path:
        """Move the whole folder out of harm's way, for work that git cannot hold."""
        target = make_private_folder(self.folder / "kept") / f"{name}-{os.urandom(2).hex()}"
        self.git.run("update-ref", "--no-deref", "HEAD", "HEAD")
        os.rename(self.path, target)
        self.remote_git.run("worktree", "repair", str(target))
        self.record = {}  # the task's branch stays too: it may hold the engine's commits
        remove_tree(self.record_file)
        return target


# ==== 26. Kept work ====

KEPT_REFS = "refs/cortex/kept"
KEPT_KINDS = {
    "unpushed": "not pushed",
    "draft": "a draft that a hook or the origin has not accepted, or that has conflict markers",
    "pushed": "also on the origin",
    "secret": "holds a secret, so it is never pushed or built on",
    "aside": "a stash or a side branch",
    "folder": "a whole folder, which git could not take in",
    "worktree": "the worktree of an interrupted task; the next start saves it",
}
PUSHED_KEPT_FOR_S = 7 * 24 * 3600


class Kept(NamedTuple):
    """Work that is not on its task's branch. Its ref is KEPT_REFS/agent/task id/kind/key-attempt."""

    where: str  # the ref, or the folder
    commit: str
    task_id: str
    kind: str
    name: str
    when: float = 0

    @property
    def is_only_copy(self) -> bool:
        return self.kind != "pushed"

    def describe(self) -> str:
        place = f"branch cx-kept/{self.name}" if self.kind == "pushed" else self.where
        return f"{place} ({KEPT_KINDS.get(self.kind, self.kind)})"

    def to_json(self) -> Json:
        place = {"where": self.where, "commit": self.commit or None}
        return {**place, "taskId": self.task_id, "kind": self.kind, "text": self.describe()}


def ref_space(folder: Folder) -> str:
    return f"{KEPT_REFS}/{folder.name.replace('.', '%')}"  # git allows dots in some places only


def parse_kept(ref: str, commit: str, when: str = "0") -> Kept:
    task_id, kind, name = ["", "", "", *ref.split("/")][-3:]
    return Kept(ref, commit, task_id, kind, name, int(when or 0))


def list_kept(folder: Folder, repo: Path | None) -> list[Kept]:
    layout = "--format=%(refname) %(objectname) %(committerdate:unix)"
    listing = Git(repo).run("for-each-ref", layout, ref_space(folder)).text if repo else ""
    pinned = [parse_kept(*line.split(" ")) for line in listing.splitlines()]
    return pinned + [Kept(str(path), "", "", "folder", path.name) for path in sorted(folder.path.glob("kept/*"))]


def keep(tree: Worktree, task_id: str, kind: str, name: str, commit: str) -> Kept:
    if kind in ("secret", "aside"):  # nothing later includes these, so nothing may replace them
        name += f"-{commit[:8]}"
    ref = f"{ref_space(tree.folder)}/{task_id}/{kind}/{name}"
    tree.remote_git("update-ref", ref, commit)
    return parse_kept(ref, commit)


# ==== 27. Snapshots ====


INSTALLED_FILES = r"(?:^|/)(?:node_modules|\.venv|\.yarn|target)/"
# Folders that tools fill by themselves wherever they run. Nobody's work is in them.
CACHES = r"__pycache__|\.pytest_cache|\.mypy_cache|\.ruff_cache|\.hypothesis|node_modules|[^/]+\.egg-info"


class Unsavable(CwError):
    """The worktree holds work that a commit would lose or spoil."""


class Leftovers(NamedTuple):
    """What setup left in the worktree. Files go by name, so that a `.env` never enters the object store."""

    tree: str = ""  # the tracked files, if setup changed any
    untracked: Mapping[str, list[int]] = {}  # with their stamps: one that the engine changes is its work
    ignored: frozenset[str] = frozenset()  # setup's files in these stay out even if the engine changes .gitignore
    submodules: Mapping[str, str] = {}
    copied: frozenset[str] = frozenset()  # from the user's clone
    clock: int = 0  # the file system's, when setup had ended

    @staticmethod
    def from_json(data: Json) -> Leftovers:
        stored = Leftovers(**known_fields(Leftovers._fields, data))
        return stored._replace(ignored=frozenset(stored.ignored), copied=frozenset(stored.copied))

    def to_json(self) -> Json:
        return {**self._asdict(), "ignored": sorted(self.ignored), "copied": sorted(self.copied)}

    def is_ignored(self, path: str) -> bool:
        folders = (path[: slash.end()] for slash in re.finditer("/", path))
        return not self.ignored.isdisjoint([path, *folders])

    def among(self, root: Path, paths: Iterable[str]) -> set[str]:
        """Those of these paths that are still setup's, and not the engine's."""
        found = set()
        rewritten = []
        for path in paths:
            if path in self.untracked:
                if path.endswith("/") or self.untracked[path] == file_stamp(root / path):
                    found.add(path)
                else:
                    rewritten.append(path)
            elif self.is_ignored(path) and not self._was_written_by_engine(root, path):
                found.add(path)
        in_use = SYSTEM.files_open_in_services() if rewritten else set()  # a server's log grows by itself
        return found | {path for path in rewritten if os.path.realpath(root / path) in in_use}

    def _was_written_by_engine(self, root: Path, path: str) -> bool:
        if not self.clock or path in self.copied or re.search(INSTALLED_FILES, path):
            return False
        return max(file_stamp(root / path)[:2], default=0) > self.clock


class Status(NamedTuple):
    head: str
    branch: str
    changed: list[str]
    deleted: list[str]
    untracked: list[str]
    ignored: list[str]
    unmerged: list[str]
    blobs: dict[str, str]  # what the index has for each changed file whose mode is as it was


def read_status(tree: Worktree, with_ignored: bool = False) -> Status:
    options = ["--branch", "--no-ahead-behind", "--no-renames", "--untracked-files=all"]
    options += ["--ignore-submodules=dirty", *["--ignored=matching"] * with_ignored]
    headers: dict[str, str] = {}
    status = Status("", "", [], [], [], [], [], {})
    for entry in tree.git.paths("--no-optional-locks", "status", "--porcelain=v2", "-z", *options):
        if entry[0] == "#":
            headers.update([entry[2:].partition(" ")[::2]])
        elif entry[0] in "?!":
            (status.untracked if entry[0] == "?" else status.ignored).append(entry[2:])
        elif entry[0] == "u":
            status.unmerged.append(entry.split(" ", 10)[10])
        elif entry[3] != ".":
            *_, index_mode, file_mode, _, blob, path = entry.split(" ", 8)
            (status.deleted if entry[3] == "D" else status.changed).append(path)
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
            inner = Git(folder, tree.git.env)
            entries = inner("status", "--porcelain", "-uall").split("\n")
            unsaved = "\n".join(entry for entry in entries if not re.match(rf'\?\? "?(?:.*/)?(?:{CACHES})/', entry))
            unsaved += inner("diff", "--no-ext-diff") + inner("rev-list", "HEAD", "--not", "--remotes", "--tags")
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
    stamps = {path: file_stamp(tree.path / path) for path in status.untracked if path not in copied}
    return Leftovers(tracked, stamps, copied.union(status.ignored), submodule_states(tree), copied, tree.clock())


def reveal_index(tree: Worktree, leftovers: Leftovers, start: str) -> None:
    """Undo what the engine did to the index that would hide its edits or stage setup's files."""
    listing = tree.git.output("ls-files", "-v", "-z")
    flagged = map(os.fsdecode, re.findall(rb"\0[a-zS] ([^\0]+)", b"\0" + listing))
    # One that is missing is outside a sparse checkout, and must not look deleted.
    if present := [path for path in flagged if os.path.lexists(tree.path / path)]:
        for option in ("--no-assume-unchanged", "--no-skip-worktree"):
            tree.git("update-index", option, "-z", "--stdin", stdin=nul_join(present))
    if leftovers.untracked or leftovers.ignored:
        added = tree.git.paths("diff-index", "--cached", "-z", "--name-only", "--diff-filter=A", start)
        stage(tree, [], sorted(leftovers.among(tree.path, added)))


def refuse_nested(repositories: Sequence[str]) -> None:
    if repositories:
        raise Unsavable(f"the engine made a git repository inside the worktree: {repositories[0]}")


def is_as_checked_out(tree: Worktree, path: str, blob: str) -> bool:
    """git calls an untouched file changed if its line endings break the repository's own rules."""
    import hashlib

    file = tree.path / path
    if max(file_stamp(file)[:2], default=math.inf) > tree.record.get("clock", 0):
        return False
    info = file.lstat()
    if not stat.S_ISREG(info.st_mode):
        return False
    content = hashlib.new("sha1" if len(blob) == 40 else "sha256", b"blob %d\0" % info.st_size)
    for chunk in chunks_of(file):
        content.update(chunk)
    return content.hexdigest() == blob


def mend_spellings(tree: Worktree, changed: list[str], deleted: list[str]) -> None:
    """On a disk that ignores case, git misses a change of case, and takes two files for one. Correct its lists."""
    indexed = tree.git.paths("ls-files", "-z")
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
    for path in tree.git.paths("-c", "core.ignorecase=false", "ls-files", "-z", "--others", "--exclude-standard"):
        with_folders = [path, *(path[: slash.start()] for slash in re.finditer("/", path))]
        if path.lower() in spellings and not any(map(has_twin, with_folders)):
            deleted += spellings[path.lower()]
            changed.append(path)


def snapshot(tree: Worktree, leftovers: Leftovers) -> tuple[str, Status]:
    """Write the worktree's files, less setup's untracked ones, as a tree."""
    status = read_status(tree)
    if status.unmerged or any((tree.admin / name).exists() for name in ("rebase-merge", "rebase-apply")):
        raise Unsavable("the engine left a merge or a rebase half done")
    of_setup = leftovers.among(tree.path, status.untracked)
    new = [path for path in status.untracked if path not in of_setup]
    refuse_nested([path for path in new if path.endswith("/")])
    for path, state in submodule_states(tree).items():
        if state and state != leftovers.submodules.get(path):
            raise Unsavable(f"the engine changed files in the submodule {path}, which a commit here cannot hold")
    untouched = {path for path, blob in status.blobs.items() if is_as_checked_out(tree, path, blob)}
    changed = [path for path in status.changed if path not in untouched]
    deleted = list(status.deleted)
    if tree.ignores_case:
        mend_spellings(tree, changed, deleted)
    stage(tree, list(dict.fromkeys(changed + new)), deleted)
    return tree.git("write-tree"), status


def subtract_setup(tree: Worktree, start: str, after_setup: str, files: str) -> tuple[str, list[str]]:
    """Take setup's edits to tracked files out of a snapshot. Also returns the files where they must stay."""

    def entries(old: str, new: str) -> dict[str, list[str]]:
        """By path: old mode, new mode, old blob, new blob."""
        raw = tree.git.paths(*DIFF_TREE, old, new)
        return {path: meta[1:].split()[:4] for meta, path in zip(raw[::2], raw[1::2])}

    by_engine, updates, mixed = entries(after_setup, files), [], []
    for path, (mode, _, blob, setup_blob) in entries(start, after_setup).items():
        if path in by_engine:
            _, mode, _, engine_blob = by_engine[path]
            sides = [tree.admin / f"cw-merge-{side}" for side in range(3)]
            contents = [tree.git.run("cat-file", "blob", name) for name in (engine_blob, setup_blob, blob)]
            for side, content in zip(sides, contents):
                side.write_bytes(content.out)
            merged = tree.git.run("merge-file", "-p", *map(str, sides))
            if merged.code or any(content.code for content in contents):
                mixed.append(path)
                continue
            blob = tree.git("hash-object", "-w", "--stdin", stdin=merged.out)
        updates.append(f"{mode} {blob}\t{path}")
    private = {"GIT_INDEX_FILE": str(tree.admin / "cw-scratch")}
    tree.git("read-tree", files, env=private)
    tree.git("update-index", "-z", "--index-info", stdin=nul_join(updates), env=private)
    return tree.git("write-tree", env=private), mixed


def is_plain_file_in(root: Path, file: Path) -> bool:
    """Whether writing there is safe: a task may have put a link or a FIFO in the place of a file or its folder."""
    return is_inside(file, root) and not file.is_symlink() and (file.is_file() or not file.exists())


def lend_file(tree: Worktree, path: str, content: bytes) -> None:
    """Put a file into the worktree until `take_back_file`. The note on disk outlives a crash."""
    file = tree.path / path
    original = file.read_bytes().hex() if file.exists() else None
    write_json(tree.admin / "cw-lent", {"path": path, "original": original, "folder": not file.parent.exists()})
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content)


def take_back_file(tree: Worktree) -> None:
    if note := read_json(tree.admin / "cw-lent"):
        file = tree.path / note["path"]
        if note["original"] is None:
            file.unlink(missing_ok=True)
            remove_if_empty(*[file.parent] * note["folder"])
        elif is_plain_file_in(tree.path, file):
            file.write_bytes(bytes.fromhex(note["original"]))
        (tree.admin / "cw-lent").unlink()


# ==== 28. Starting point ====

TASK_TRAILER, ROUND_TRAILER = "Cortex-Task", "Cortex-Round"
FETCH_WAITS_S = (0.5, 2.0)


class Tips(NamedTuple):
    """Where a task stands in the repository."""

    branch: str
    base: str  # a commit
    remote: str  # the commit of the task's branch, if it exists
    kept: Sequence[Kept]
    has_work: bool  # an earlier attempt at this round left work on the branch
    refs: Mapping[str, str]


class NoSuchBase(CwError):
    pass


def fetch(git: Git, cancel: Cancel, *branches: str, deepen: bool = False) -> None:
    """Fetch these branches only. As a pattern, one that does not exist is no error."""
    refspecs = [f"+refs/heads/{name}:refs/remotes/origin/{name}" for name in branches]
    options = ["--quiet", "--prune", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules"]
    options += ["--refmap=", *["--unshallow"] * deepen]  # the clone's own refspecs might move a local branch
    for wait in (*FETCH_WAITS_S, 0):
        ran = git.run("fetch", *options, "origin", *refspecs, cancel=cancel, env=NO_INDEX)
        if not ran.code:
            return
        if "couldn't find remote ref" in ran.err:
            raise NoSuchBase(f"the base branch {branches[0]} does not exist on origin", "name one that does")
        if not wait or ran.code == TIMED_OUT or re.search(GIT_LOGIN_TROUBLE, ran.err):
            raise Sick(f"cannot fetch from origin: {one_line(ran.why, 400)}", origin_fix(ran.why))
        cancel.sleep(wait)


def authorship(git: Git, task: Task, base: str, tip: str) -> tuple[bool, bool, bool]:
    """Whether the commits beyond the base include this task's, another's, and work of this review round."""
    trailers = "".join(f"%(trailers:key={key},valueonly,separator=%x20)%x1f" for key in (TASK_TRAILER, ROUND_TRAILER))
    own = foreign = this_round = False
    for entry in git.paths("log", "-z", f"--format=%H%x1f{trailers}%s", f"{base}..{tip}", "--"):
        commit, owner, review_round, subject = entry.split("\x1f", 3)
        # The Node worker writes no trailer. On a first attempt, nothing of this task can be there yet.
        by_node = not owner and bool(re.match(rf"(?:WIP )?{re.escape(task.key or task.id[:8])}: ", subject))
        mine = owner == task.id or (by_node and (task.attempt > 1 or task.resumed))
        own, foreign = own or mine, foreign or (not mine and (bool(owner) or by_node))
        if owner == task.id:
            this_round = this_round or (review_round or "0") == str(len(task.reviews))
        else:
            this_round = this_round or commit == task.handoff_commit or (mine and not task.reviews)
    return own, foreign, this_round


def find_tips(tree: Worktree, task: Task, push: bool, cancel: Cancel) -> Tips:
    """Fetch, and choose the branch. Without `push`, local branches take the place of the origin's."""
    git, spare = tree.remote_git, f"{task.branch}-{task.short_id}"
    if tree.clone.origin:
        try:
            fetch(git, cancel, task.base, f"{task.branch}*")
        except NoSuchBase:
            if push:
                raise
    names = [
        f"refs/{place}/{name}" for place in ("remotes/origin", "heads") for name in (task.base, task.branch, spare)
    ]
    layout = "--format=%(refname) %(objectname)"
    listing = git("for-each-ref", layout, *names, "refs/stash", f"{KEPT_REFS}/*/{task.id}/*/*")
    refs = dict(line.split(" ") for line in listing.splitlines())
    base = refs.get(f"refs/remotes/origin/{task.base}") or refs.get(f"refs/heads/{task.base}")
    if not base:
        raise CwError(
            f"the base branch {task.base} does not exist, or has no commit", "make a first commit, or give --base"
        )

    def tip_of(name: str) -> str:
        return (not push and refs.get(f"refs/heads/{name}")) or refs.get(f"refs/remotes/origin/{name}", "")

    branch = spare if tip_of(spare) or (not push and f"refs/heads/{task.branch}" in refs) else task.branch
    remote = tip_of(branch) or tip_of(task.branch)
    if remote and (tree.clone.common / "shallow").exists() and git.run("merge-base", base, remote).code:
        fetch(git, cancel, task.base, f"{task.branch}*", deepen=True)
    own, foreign, has_work = authorship(git, task, base, remote) if remote else (False, False, False)
    named_by_hub = task.branch.endswith(f"/{task.ref_key}-{slug(task.title, spell_out=False)}") if foreign else False
    if named_by_hub and not own and branch != spare:
        branch, remote, has_work = spare, "", False
    kept = [parse_kept(ref, commit) for ref, commit in refs.items() if ref.startswith(KEPT_REFS)]
    usable = []
    for item in (item for item in kept if item.kind in ("unpushed", "draft", "pushed")):
        of_this_round = authorship(git, task, base, item.commit)[2]
        # If another machine has since taken the task to review, what we kept of an older try is obsolete.
        if of_this_round or not remote or git.is_ancestor(remote, item.commit):
            usable.append(item)
            has_work = has_work or of_this_round
    return Tips(branch, base, remote, usable, has_work, refs)


class Start(NamedTuple):
    """What the task's commit will be made from."""

    parents: Sequence[str]
    head: str  # the commit that the engine finds checked out
    pending: bool = False  # that commit is scaffolding, with a draft or a conflicted merge in it
    conflicts: Sequence[str] = ()


def merge(tree: Worktree, commit: str, *how: str) -> list[str]:
    """Merge into HEAD. Conflicts are committed as they are, markers and all, and their files returned."""
    env, message = tree.identity(), f"Merge {commit[:12]}"
    options = ("--quiet", "--ff", "--commit", "--no-squash", "--no-verify-signatures", "--no-autostash")
    ran = tree.git.run("merge", *options, *how, "-m", message, commit, env=env)
    conflicts = tree.git.paths("diff", "-z", "--name-only", "--diff-filter=U") if ran.code else []
    if ran.code and not conflicts:
        raise GitError(f"cannot merge {commit[:12]} into the task's branch: {ran.why}")
    if conflicts:
        tree.git("add", "--update")
        tree.git("commit", "--quiet", "--no-gpg-sign", "-m", message, env=env)
    return conflicts


def commits_to_unite(git: Git, tips: Tips) -> list[str]:
    """The task's branch, kept work and the base, less each that another of them already includes."""
    commits = list(dict.fromkeys(filter(None, [tips.remote, *(item.commit for item in tips.kept), tips.base])))
    needed = git("merge-base", "--independent", *commits).split() if len(commits) > 1 else commits
    return [commit for commit in commits if commit in needed]


def published_parents(git: Git, tips: Tips, draft: str) -> list[str]:
    """What the origin refused may be in any commit that it lacks, and not only in the last."""
    published = [tips.base, tips.remote, *(item.commit for item in tips.kept if item.kind == "pushed")]
    commits = git("rev-list", "--boundary", draft, "--not", *filter(None, published)).split()
    return [commit[1:] for commit in commits if commit.startswith("-")] or [tips.base]


def unite(tree: Worktree, tips: Tips, commits: Sequence[str]) -> Start:
    """Merge the other commits into the first, which is checked out.

    A draft was refused and a conflict has markers, so neither may enter the branch's history: their content
    goes into the starting tree, and the published commits under them become parents of the task's commit.
    """
    drafts = {item.commit for item in tips.kept if item.kind == "draft"}
    parents: list[str] = []
    conflicts: list[str] = []
    pending = False
    for commit in commits:
        conflicts += merge(tree, commit) if parents else []
        pending = pending or bool(conflicts) or commit in drafts
        if pending:
            parents += published_parents(tree.git, tips, commit) if commit in drafts else [commit]
        else:
            parents = [tree.git("rev-parse", "HEAD") if parents else commit]
    if not pending:
        return Start(parents, parents[0])
    needed = tree.git("merge-base", "--independent", *parents).split()
    parents, head = [commit for commit in dict.fromkeys(parents) if commit in needed], tree.git("rev-parse", "HEAD")
    return Start(parents, head, True, sorted({*conflicts, *marked_files(tree.git, parents, head)}))


def marked_files(git: Git, parents: Sequence[str], files: str) -> list[str]:
    """The files that hold conflict markers of ours which no parent has."""
    pattern = "-G^(<{7,} HEAD|>{7,} [0-9a-f]{40})"
    return sorted(set.intersection(*(set(git.changed_paths(parent, files, "--text", pattern)) for parent in parents)))


# ==== 29. The search for secrets ====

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
    r"(?:^|[/._-])(?i:tests?|testdata|testing|conftest|specs?|e2e|fixtures?|mocks?|examples?|samples?)(?:[/._-]|$)"
    r"|[a-z]Tests?[./]"
)
PLAIN_SETTING = r"""\s*(?:#.*|(?:export )?[\w.-]+(?: ?= ?|: )["']?[\w./:, -]*["']?)?\s*"""
SEARCH_OVERLAP = 16 * KIB  # so that a secret is found although two pieces of a file each hold a part of it


class Leak(CwError):
    """A commit would publish a secret."""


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


def learn_private_file(file: Path, name: str) -> None:
    """Know a file of the profile's `copy` list again, in part or as a whole, whatever its syntax."""
    if re.search(INSTALLED_FILES, name) or not file.is_file():
        return
    text = peek(file)
    if "\0" not in text:
        SECRETS.learn_private_text(text, f"a secret of {name}")
    is_plain = all(re.fullmatch(PLAIN_SETTING, line) for line in text.split("\n"))
    if is_plain and not re.search(CREDENTIAL_WORD, text):  # there is nothing in it that we could have missed
        return
    fingerprint = Fingerprint()
    for chunk in chunks_of(file):
        fingerprint.add(chunk)
    if fingerprint.size >= 8:
        SECRETS.private_files[fingerprint.value()] = f"a copy of {name}"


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
        for hint, pattern, name in () if self.may_show_credentials else CREDENTIAL_SHAPES:
            for match in re.findall(pattern, text) if hint in window else ():
                for word in re.findall(r"[\w+/=-]{20,}", match.replace("\\n", " ")):
                    if looks_random(word) or word.startswith("AKIA"):  # and is no placeholder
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
    entries = iter(git.paths("log", *layout, commit, "--not", *published, "--", env=NO_INDEX))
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


def check_for_secrets(tree: Worktree, commit: str, branch: str, base: str, published: Sequence[str]) -> None:
    """Search all that a push of the commit would send. What the base already holds is exempt."""
    git = tree.remote_git
    names, paths_by_blob = outgoing_content(git, commit, [base, *filter(None, published)])
    batch = BatchSearch(paths_by_blob, tree.lfs_store)
    if paths_by_blob:
        git("cat-file", "--batch", stdin=encode("\n".join(paths_by_blob) + "\n"), out=batch)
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
    fix = "take it out of the kept work, and change the secret if anyone may have seen it"
    exempt = held_by(git, base, places) if places else ""
    for secret, paths in places.items():
        if secret not in exempt:
            raise Leak(f"not pushed: {', '.join(sorted(set(paths))[:10])} holds {called[secret]}", fix)
    copies = {blob: search for blob, search in batch.hits.items() if search.private_file()}
    of_base = git("ls-tree", "-r", base) if copies else ""
    for blob, search in copies.items():
        if blob not in of_base:
            raise Leak(f"not pushed: {search.paths[0]} is {search.private_file()}, which is private", fix)


# ==== 30. The change ====

LEFTOVERS_FILE = "leftovers.json"
FEW_LEFTOVERS = 100


class Change:
    """The engine's work on one task, from its first edit until it is in a commit that is safe.

    It is also the journal's entry: after a crash, `from_json` gives the same object back.
    """

    def __init__(self, tree: Worktree, task: Task, start: Start, leftovers: Leftovers, push: bool) -> None:
        self.tree, self.git, self.task, self.push = tree, tree.git, task, push
        self.review_round = len(task.reviews)
        self.start, self.leftovers = start, leftovers
        self.in_turn = True  # while true the files are the truth; after a snapshot, `work` is
        self.files = self.work = start.head  # the last snapshot, with and without setup's edits
        self.replaces: list[str] = []  # kept refs whose content this includes
        self.conversation, self.usage = Conversation(), Usage()
        self.notes: list[str] = []
        self.index_stamp: list[int] = []
        self.edited: list[str] = []
        self.stashes: dict[str, str] = {}  # the clone's, by commit
        self.engine_commits: set[str] = set()
        self.stored_leftovers: Leftovers | None = None  # what LEFTOVERS_FILE holds

    def store_leftovers(self) -> None:
        """A long list gets a file of its own: in state.json it would be written again with every small change."""
        if self.leftovers is not self.stored_leftovers and self._has_many_leftovers():
            write_atomic(self.tree.folder / LEFTOVERS_FILE, encode(json.dumps(self.leftovers.to_json())))
            self.stored_leftovers = self.leftovers

    def _has_many_leftovers(self) -> bool:
        return len(self.leftovers.untracked) + len(self.leftovers.ignored) > FEW_LEFTOVERS

    def to_json(self) -> Json:
        task = {name: getattr(self.task, name) for name in ("id", "key", "branch", "base", "attempt", "engine")}
        return {
            "task": {**task, "title": one_line(self.task.title, 200)},
            "round": self.review_round,
            "push": self.push,
            "phase": "engine" if self.in_turn else "snapshot",
            "start": self.start._asdict(),
            "leftovers": {} if self._has_many_leftovers() else self.leftovers.to_json(),
            "leftoversInFile": self._has_many_leftovers(),
            "snapshot": self.work,
            "replaces": self.replaces,
            "stashes": self.stashes,
            "conversation": self.conversation.to_json(),
            "usage": self.usage.to_json(),
        }

    @staticmethod
    def check_json(data: Json) -> None:
        """Raises LookupError or TypeError for an entry that `from_json` could not use."""
        needed = [
            data[name]
            for name in ("round", "push", "phase", "snapshot", "replaces", "stashes", "conversation", "usage")
        ]
        task = Task(**known_fields(Task._fields, data["task"]))
        start = Start(**known_fields(Start._fields, data["start"]))
        if None in (*needed, task, start.parents[0], Leftovers.from_json(data["leftovers"])):
            raise TypeError("a field is null")

    @staticmethod
    def from_json(tree: Worktree, data: Json) -> Change:
        task = Task(**known_fields(Task._fields, data["task"]))
        start = Start(**known_fields(Start._fields, data["start"]))
        leftovers = data["leftovers"]
        if data.get("leftoversInFile"):
            leftovers = json.loads((tree.folder / LEFTOVERS_FILE).read_bytes())
        change = Change(tree, task, start, Leftovers.from_json(leftovers), data["push"])
        change.review_round, change.in_turn = data["round"], data["phase"] == "engine"
        change.files, change.work, change.replaces = "", data["snapshot"], data["replaces"]
        change.conversation, change.stashes = Conversation.from_json(data["conversation"]), data["stashes"]
        change.usage = Usage.from_json(data["usage"])
        return change

    @property
    def name(self) -> str:
        return f"{self.task.ref_key}-{self.task.attempt}"

    @property
    def is_empty(self) -> bool:
        return not self.start.pending and not self.edited

    def begin_turn(self) -> None:
        self.in_turn, self.index_stamp = True, file_stamp(self.tree.admin / "index")

    def end_turn(self) -> None:
        """Snapshot. Whatever the engine did with commits, branches and the index, its files count."""
        tree, start = self.tree, self.start.head
        take_back_file(tree)
        for lock in ("index.lock", "HEAD.lock"):  # whoever held them has been ended
            (tree.admin / lock).unlink(missing_ok=True)
        used_git = self.index_stamp != file_stamp(tree.admin / "index")
        if used_git or self.stashes:
            self._keep_stashes()
        if used_git:
            reveal_index(tree, self.leftovers, start)
        self.files, status = snapshot(tree, self.leftovers)
        self.work = self.files
        if self.leftovers.tree and self.git.changed_paths(start, self.leftovers.tree):
            self.work, mixed = subtract_setup(tree, start, self.leftovers.tree, self.files)
            if mixed:
                self.note(f"Setup and the engine both changed {', '.join(mixed)}; the commit has both edits.")
        self.edited = self.git.changed_paths(start, self.work)
        if used_git:
            staged = [path for path in self.edited if os.path.lexists(tree.path / path / ".git")]
            refuse_nested(sorted(set(staged) - set(submodule_states(tree))) if staged else [])
            self._rescue_side_commits(status)
        self._move_head(self.start.head, status)
        self.in_turn = False

    def note(self, text: str) -> None:
        self.notes += [] if text in self.notes else [text]

    def list_stashes(self) -> dict[str, str]:
        listing = self.git.run("log", "-g", "--format=%H %s", "refs/stash", "--").text
        return dict(line.partition(" ")[::2] for line in listing.splitlines())

    def _keep_stashes(self) -> None:
        """The stash is shared with the user: the engine may have hidden its work there, or taken theirs."""
        before, self.stashes = self.stashes, self.list_stashes()
        here = rf"(?:WIP on|On) (?:\S*{re.escape(self.tree.branch.rpartition('/')[2] or '/')}|\(no branch\)):"
        made = [tip for tip, subject in self.stashes.items() if tip not in before and re.match(here, subject)]
        for tip in [*made, *(before.keys() - self.stashes.keys())]:
            kept = keep(self.tree, self.task.id, "aside", self.name, tip)
            self.note(f"A stash was {'made' if tip in made else 'removed'} during the task; a copy is {kept.where}.")

    def _rescue_side_commits(self, status: Status) -> None:
        """An engine may commit and then check something else out, where its files show nothing of that."""
        moves = [
            line.partition(" ") for line in self.git.run("log", "-g", "--format=%H %gs", "HEAD", "--").text.split("\n")
        ]
        made = {commit for commit, _, what in moves if what.startswith("commit")} - {self.start.head}
        made, self.engine_commits = made - self.engine_commits, self.engine_commits | made
        left = [commit for (_, _, what), (commit, _, _) in zip(moves, moves[1:]) if what.startswith("checkout:")]
        for commit in dict.fromkeys(left):
            if commit not in made or self.git.is_ancestor(commit, status.head):
                continue
            if self.edited or not self.git.is_ancestor(self.start.head, commit):
                kept = keep(self.tree, self.task.id, "aside", self.name, commit)
                self.note(f"The engine left a commit on another branch; it is kept as {kept.where}.")
            else:
                self.git("read-tree", "--reset", "-u", commit)
                self.end_turn()

    def _move_head(self, commit: str, status: Status | None = None) -> None:
        """Put HEAD and our branch on a commit, unless the status shows them there. No file changes."""
        branch = self.tree.branch
        for name in ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD"):
            (self.tree.admin / name).unlink(missing_ok=True)
        if not status or (status.head, status.branch) != (commit, branch):
            self.git("update-ref", "--no-deref", "HEAD", commit)
            if branch and not self.git.run("branch", "--force", "--no-track", branch, commit).code:
                self.git("symbolic-ref", "HEAD", f"refs/heads/{branch}")

    def pin(self) -> None:
        """Keep the snapshot from a `git gc` that the tests may run."""
        ref = ref_space(self.tree.folder).replace("/kept/", "/snapshot/")
        self.tree.borrowed[ref] = ""
        self.tree.save_record()
        self.git("update-ref", ref, self.work)

    def restore(self, files: str) -> None:
        """Put the worktree back to a snapshot, without what the tests have made or changed."""
        tree = self.tree
        (tree.admin / "index.lock").unlink(missing_ok=True)
        self.git("read-tree", "--reset", "-u", files)
        status = read_status(tree)
        stamps = {}
        for path in status.untracked:
            if self.leftovers.is_ignored(path):
                continue
            if path not in self.leftovers.untracked:
                with suppress(PermissionError):  # what a container wrote as root stays, as if setup had made it
                    remove_tree(tree.path / path.rstrip("/"))
            if stamp := file_stamp(tree.path / path):
                stamps[path] = stamp
        self.leftovers = self.leftovers._replace(untracked=stamps, submodules=submodule_states(tree))
        self.files = files
        self._move_head(self.start.head, status)

    def markers(self) -> list[str]:
        return marked_files(self.tree.remote_git, self.start.parents, self.work) if self.start.pending else []

    def _message(self, unfinished: str, conventional: bool = False) -> bytes:
        label = self.task.label
        subject = defuse(f"WIP {label}: {unfinished}") if unfinished else self.task.subject
        if conventional:
            title = subject.removeprefix(f"{label}: ") if not unfinished else f"work in progress, {unfinished}"
            typed = title if re.match(r"[a-z]+(?:\(.+\))?!?: ", title) else f"chore: {title[:1].lower()}{title[1:]}"
            subject = f"{shorten(typed, max(30, 69 - len(label))).rstrip('.')} ({label})"
        review_round = f"{ROUND_TRAILER}: {self.review_round}\n" if self.review_round else ""
        return encode(f"{public(subject)}\n\n{TASK_TRAILER}: {self.task.id}\n{review_round}")

    def commit_unchecked(self, unfinished: str, sign: bool = False) -> str:
        """Make the commit straight from the snapshot: no hook runs and no file is read."""
        parents = [word for parent in self.start.parents for word in ("-p", parent)]
        options = {"stdin": self._message(unfinished), "env": self.tree.identity()}
        return self.tree.remote_git("commit-tree", *["-S"] * sign, *parents, f"{self.work}^{{tree}}", **options)

    def commit(self, unfinished: str, cancel: Cancel) -> str:
        """Commit the snapshot as `git commit` would. `unfinished` is the reason for a WIP commit."""
        if self.is_empty:
            return self.start.parents[0]
        if marked := self.markers():
            raise CwError(f"conflict markers are left in {', '.join(marked)}", "resolve the merge with the base")
        if not self.tree.hooks():
            signs = self.tree.signs()
            try:
                return self.commit_unchecked(unfinished, signs)
            except GitError as error:
                raise Unfit(error.message, SIGNING_FIX) if signs else error from None
        self.check_for_secrets(self.commit_unchecked(unfinished))  # first, as a hook may send the commit anywhere
        if self.files != self.work:
            self.restore(self.work)
        self.files = ""  # hooks may change them
        if self.start.pending:
            self._move_head(self.start.parents[0])
        if others := self.start.parents[1:]:
            (self.tree.admin / "MERGE_HEAD").write_bytes(encode("".join(f"{other}\n" for other in others)))
        self._commit_with_hooks(unfinished, cancel)
        added = self.git.changed_paths(self.work, "HEAD", "--diff-filter=A")
        if restaged := [path for path in added if path in self.leftovers.untracked or self.leftovers.is_ignored(path)]:
            stage(self.tree, [], restaged)
            self.git("commit", "--quiet", "--allow-empty", "--amend", "--no-edit", env=self.tree.identity())
        return self.git("rev-parse", "HEAD")

    def _commit_with_hooks(self, unfinished: str, cancel: Cancel) -> None:
        command = (*self.tree.no_push_options(), "commit", "--quiet", "--allow-empty", "--cleanup=whitespace", "-F-")
        usual = self._message(unfinished)
        # A hook that reformats files fails once, then passes. One that wants Conventional Commits never would.
        others = [self._message(unfinished, conventional=True)] if "commit-msg" in self.tree.hooks() else []
        for message in (usual, usual, *others):
            ran = self.tree.with_hooks(*command, stdin=message, env=self.tree.identity(), cancel=cancel)
            if ran.code in (0, TIMED_OUT):
                break
            self.git("add", "--update")
        if ran.code and "failed to write commit object" in ran.err and self.tree.signs():
            raise Unfit(f"git cannot sign a commit: {ran.why}", SIGNING_FIX)
        if ran.code:
            subject = decode(usual).partition("\n")[0]
            fix = f"make the commit hooks pass (the subject is: {subject})"
            raise CwError(with_cause("git commit failed", ran.err or ran.why), fix)

    def check_for_secrets(self, commit: str) -> None:
        if self.push:
            git = self.tree.remote_git
            base = git.resolve(f"refs/remotes/origin/{self.task.base}") or self.start.parents[0]
            remote = git.resolve(f"refs/remotes/origin/{self.task.branch}")
            check_for_secrets(self.tree, commit, self.task.branch, base, [remote])

    def keep(self, kind: str, commit: str) -> Kept:
        kept = keep(self.tree, self.task.id, kind, self.name, commit)
        if kind != "secret":  # what it was built on may still be built on
            self.tree.remote_git.delete_refs(ref for ref in self.replaces if ref != kept.where)
        self.replaces = [kept.where]
        return kept


# ==== 31. Pushing ====


def push_settings(tree: Worktree) -> list[str]:
    origin = tree.clone.origin
    if origin.startswith(".") and "remote.origin.pushurl" not in tree.config:  # relative to the clone, not to here
        return ["-c", f"remote.origin.pushurl={tree.clone.path / origin}"]
    return []


def upload_large_files(tree: Worktree, commit: str, cancel: Cancel) -> None:
    """Only git-lfs's pre-push hook would do this, and many a clone lacks it. Then pointers would go without content."""
    if not any(tree.lfs_store.glob("??")):
        return
    options = (*push_settings(tree), "-c", "lfs.allowincompletepush=false")
    ran = tree.nearest_git.run(*options, "lfs", "push", "origin", commit, cancel=cancel)
    if not ran.code:
        return
    problem = with_cause("cannot upload the LFS files", f"{redact(ran.text)}\n{ran.err}")
    if re.search(r"(?i)too large|size must be|\(missing\)|missing or corrupt", problem):
        raise CwError(problem, "take that file out of the change")
    raise Sick(problem, "make `git lfs push` work on this machine")


def push(tree: Worktree, commit: str, branch: str, cancel: Cancel) -> Ran:
    """Never forced."""
    upload_large_files(tree, commit, cancel)
    command = (*push_settings(tree), "push", "--no-follow-tags", "--recurse-submodules=no")
    env = NO_INDEX if tree.config and not tree.hooks() else {}
    ran = tree.with_hooks(*command, "origin", f"{commit}:refs/heads/{branch}", cancel=cancel, env=env)
    return ran._replace(err=f"{redact(ran.text)}\n{ran.err}".strip())  # a pre-push hook prints to stdout


class PushRefused(CwError):
    """The origin, or a hook, will not have this commit. It would refuse every commit that is built on it too."""


def push_error(branch: str, why: str) -> CwError:
    """A refusal of this commit is the task's fault. A refusal of this machine, or no answer, is not."""
    if re.search(
        r"(?m)^no answer within|^fatal: (?:Could not read|could not read|Authentication|unable to access)", why
    ):
        return Sick(f"cannot push {branch}: {why}", origin_fix(why).replace("git fetch", "git push"))
    return PushRefused(with_cause("cannot push", why), f"see which hook or rule of the origin refused {branch}")


def check_push(git: Git, commit: str, cancel: Cancel | None = None, timeout: float = 0) -> None:
    """Raises Sick if this machine may not push. Nothing is sent."""
    trial = f"{commit}:refs/heads/cx-trial-{os.urandom(3).hex()}"
    if (ran := git.run("push", "--dry-run", "origin", trial, cancel=cancel, timeout=timeout)).code:
        raise Sick(f"cannot push to origin: {one_line(ran.why, 300)}", "give this machine's git account write access")


def push_kept(tree: Worktree, kept: Kept, cancel: Cancel) -> Kept:
    """Put work on a cx-kept/ branch, as its task's branch may be someone else's by now. It stays if that fails."""
    for name in (kept.name, f"{kept.name}-{kept.commit[:8]}"):
        try:
            ran = push(tree, kept.commit, f"cx-kept/{name}", cancel)
        except CwError:
            return kept
        if ran.code and "[rejected]" in ran.err:  # that name is taken
            continue
        if ran.code and "[remote rejected]" not in ran.err:
            return kept
        moved = keep(tree, kept.task_id, "draft" if ran.code else "pushed", name, kept.commit)
        tree.remote_git.delete_refs([kept.where, f"refs/remotes/origin/cx-kept/{name}"])
        return moved
    return kept


# ==== 32. Saving work locally ====


def save_locally(change: Change, unfinished: str, cancel: Cancel, known_bad: bool = False) -> Kept | None:
    """Get the work out of the worktree and under a ref, whatever state it is in. None if there is none.

    Work of the kind "unpushed" has passed the hooks and the search for secrets.
    """
    tree, task = change.tree, change.task
    try:
        if change.in_turn and not tree.path.exists():
            change.note("The worktree was deleted during the engine's turn; its last edits went with it.")
        elif change.in_turn:
            change.end_turn()
        change.edited = tree.remote_git.changed_paths(change.start.head, change.work)
        if not change.edited:  # what it started from is still where it was
            return None
        kind, commit = "draft", ""
        if not known_bad:
            with suppress(CwError, Cancelled, OSError):
                kind, commit = "unpushed", change.commit(unfinished, cancel)
        return keep_checked(change, kind, commit or change.commit_unchecked(unfinished))
    except (CwError, OSError) as error:
        if not tree.path.exists():
            raise
        change.note(f"The work could not be committed: {explain(error)}")
        return Kept(str(tree.set_aside(change.name)), "", task.id, "folder", change.name)


def keep_checked(change: Change, kind: str, commit: str) -> Kept:
    try:
        change.check_for_secrets(commit)
    except Leak as leak:
        change.note(str(leak))
        kind = "secret"
    return change.keep(kind, commit)


def create_local_branch(tree: Worktree, commit: str, branch: str) -> str:
    """The result of `--no-push`. A branch that exists is never moved: ours is released first."""
    tree.release()
    for name in (branch, f"{branch}-{commit[:8]}", f"cx-kept/{commit[:12]}"):
        if not tree.remote_git.run("branch", "--no-track", name, commit).code:
            return name
    raise GitError(f"cannot make the local branch {branch}")


# ==== 33. Transcript ====

PREFIXES = {"text": "", "thinking": "(thinking) ", "tool": "→ ", "error": "✗ ", "info": "• "}
ALL_PREFIXES = {**PREFIXES, "result": "← ", "stderr": "stderr: ", "output": ""}  # the others never go to the hub
ITEM_LIMIT = 8000


class Transcript:
    """A task's log file, and the latest lines for the hub or the terminal.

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
        self.path, self.root, self.on_news, self.echo = path, str(root), on_news, echo
        self.lock = threading.Lock()
        self.pending: deque[tuple[str, str]] = deque()
        self.pending_size = self.skipped = self.taken = self.dropped = 0
        self.news: deque[str] = deque(maxlen=40)
        self.flushed_at = self.active_at = time.monotonic()
        self.doing = ""
        self.in_key = False

    def add(self, kind: str, text: str) -> None:
        with self.lock:
            self.pending.append((kind, text))
            self.pending_size += len(text) + 100
            while self.pending_size > MIB and len(self.pending) > 1:
                self.pending_size -= len(self.pending.popleft()[1]) + 100
                self.skipped += 1

    def say(self, kind: str, text: str) -> None:
        self.add(kind, text)
        self.flush()

    def flush_if_due(self) -> None:
        if self.pending and (self.taken < TASK_LOG_LIMIT or time.monotonic() - self.flushed_at > 0.9):
            self.flush()

    def flush(self) -> None:
        with self.lock:
            if not self.pending:
                return
            items, self.pending = self.pending, deque()
            self.taken, self.pending_size = self.taken + self.pending_size, 0
            clock = time.strftime("%H:%M:%S ")
            lines = [f"{clock}[{self.skipped} entries skipped: too much output]"] if self.skipped else []
            shown = []
            for kind, text in items:
                if self.in_key or "PRIVATE KEY" in text:
                    text = self._mask_key(text)
                if len(text) > ITEM_LIMIT and kind != "output":
                    text = shorten(redact(text), ANSWER_LIMIT if kind == "text" else ITEM_LIMIT)
                if kind in PREFIXES:
                    shown.append((kind, text))
                lines.append(clock + ALL_PREFIXES[kind] + text.rstrip().replace("\n", "\n         "))
            self.write(redact("\n".join(lines)))
            self.dropped += self.skipped + max(0, len(self.news) + len(shown) - 40)
            self.news += (PREFIXES[kind] + text for kind, text in shown[-40:])
            self.skipped, self.flushed_at = 0, time.monotonic()
            self.active_at = self.flushed_at
            if acts := [text for kind, text in shown[-40:] if kind in ("tool", "info")]:
                self.doing = acts[-1]
        if shown and self.on_news:
            self.on_news()

    def _mask_key(self, text: str) -> str:
        """A private key may come a line at a time, and its lines alone have no shape to know them by."""
        lines = text.split("\n")
        for number, line in enumerate(lines):
            if self.in_key and re.fullmatch(r"[\w+/=\s]{4,}", line):
                lines[number] = "***"
            elif line.strip():
                self.in_key = bool(re.search(rf"{PRIVATE_KEY_START}\s*$", line))
        return "\n".join(lines)

    def write(self, text: str) -> None:
        if self.echo:
            self.echo(text)
        if not self.path:
            return
        data = encode(text + "\n")
        with suppress(OSError), open_private(self.path, "a+b") as file:
            if file.tell() + len(data) > TASK_LOG_LIMIT:  # in place, so that `tail -f` keeps following
                room = TASK_LOG_LIMIT // 4
                file.seek(max(0, file.tell() - max(0, room - len(data))))
                file.readline()
                newest, data = file.read(), data if len(data) <= room else data[-room:].partition(b"\n")[2]
                file.truncate(0)
                file.writelines([b"[older output was dropped at the size limit]\n", newest])
            file.write(data)

    def relative(self, text: str) -> str:
        for root in {self.root, os.path.realpath(self.root)}:
            text = text.replace(root + os.sep, "").replace(root, ".")
        return text

    def take_news(self) -> tuple[list[str], int]:
        """The lines since the last call, and how many more were dropped."""
        with self.lock:
            lines, dropped = list(self.news), self.dropped
            self.news.clear()
            self.dropped = 0
        return [one_line(self.relative(line), 300) for line in lines], dropped


def task_logs(folder: Folder) -> list[Path]:
    """Oldest first."""
    return sorted(folder.path.glob("tasks/*.log"), key=file_stamp)


def open_transcript(tree: Worktree, task: Task, on_news: Callable[[], None]) -> Transcript:
    transcript = Transcript(tree.folder / "tasks" / f"{task.id}.log", tree.path, on_news)
    with suppress(OSError):
        make_private_folder(tree.folder / "tasks")
        transcript.write(f"--- task {task.id} attempt {task.attempt}, {task.engine}, {iso_time(time.time())}")
        for old in task_logs(tree.folder)[:-TASK_LOGS_KEPT]:
            old.unlink()
    return transcript


# ==== 34. Setup and tests ====


class StepResult(NamedTuple):
    failure: str = ""  # such as "exit 1"
    output: str = ""  # the end of it
    cause: str = ""

    def describe(self, what: str, command: str) -> str:
        cause = f": {self.cause}" if self.cause else ""
        return f"{what} failed ({self.failure}){cause}\n$ {one_line(command, 200)}"


class Shell(NamedTuple):
    """Runs the user's own command lines in a worktree."""

    tree: Worktree
    transcript: Transcript
    cancel: Cancel
    timeout: float
    env: Mapping[str, str] = {}
    low_priority: bool = False

    def __call__(self, step: str, command: str) -> StepResult:
        tail, owner = Tail(), self.tree.owner

        def on_text(text: str) -> None:
            tail.add(text)
            self.transcript.add("output", text)
            self.transcript.flush_if_due()

        self.tree.clean = False
        ran = run(
            SYSTEM.shell(command),
            self.timeout,
            cwd=self.tree.path,
            env={**self.env, **owner.tag(step)},
            cancel=self.cancel,
            out=Lines(on_text),
            merge=True,
            watch=self.transcript.flush_if_due,
            # A database that setup started is there for the tests, and ends with the task.
            spare_services=step == "setup",
            sweep=None if step == "setup" else partial(owner.end_step, step),
            low_priority=self.low_priority,
        )
        self.transcript.flush()
        failure = (ran.err.replace("no answer within", "timed out after") or f"exit {ran.code}") if ran.code else ""
        output = self.transcript.relative(tail.text())
        return StepResult(failure, last_lines(output, 200, 50_000), cause_in(output) if failure else "")


def entries_under(folder: Path) -> Iterator[Path]:
    """Its files and links. No link is followed."""
    for entry in sorted(folder.iterdir()):
        if is_real_folder(entry.lstat()):
            yield from entries_under(entry)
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
                raise Unusable(f"will not copy {match.relative_to(clone.path)}: it leads out of the repository", fix)
            if match.is_dir():
                found.update({entry: entry.is_symlink() for entry in entries_under(match)})
            elif match.is_file():
                found[match] = False
    return {path.relative_to(clone.path).as_posix(): is_link for path, is_link in found.items()}


def link_target(tree: Worktree, link: Path) -> str:
    """Where the copy of one of the clone's links must point. None may lead back into the user's clone."""
    written = os.readlink(link)
    target = Path(os.path.normpath(link.parent / written))
    if not target.is_relative_to(tree.clone.path):
        return str(target)
    return os.path.relpath(target, link.parent) if os.path.isabs(written) else written


def copy_files(tree: Worktree, profile: Profile) -> frozenset[str]:
    """Give the worktree the clone's ignored files. One that it already has is tracked, and stays as it is."""
    copied = set()
    for name, is_link in files_to_copy(tree.clone, profile).items():
        source = tree.clone.path / name
        target = tree.path / name
        if os.path.lexists(target):
            continue
        if not is_inside(target.parent, tree.path):
            raise Unusable(f"will not copy {name}: in the task's tree that path leads out of the repository")
        tree.clean = False
        target.parent.mkdir(parents=True, exist_ok=True)
        if is_link:
            target.symlink_to(link_target(tree, source), source.is_dir())
        else:
            import shutil

            shutil.copy(source, target)
            learn_private_file(source, name)
        copied.add(name)
    return frozenset(copied)


@contextmanager
def turn_to_test(shell: Shell, profile: Profile) -> Iterator[None]:
    """Two test runs at once would want the same ports."""
    if profile.parallel_tests:
        yield
        return
    waiting = partial(shell.transcript.say, "info", "waiting for another agent's tests to end")
    with shell.tree.clone.lock("tests").holding(shell.cancel, waiting):
        yield


# ==== 35. Setup ahead ====


class Ahead:
    """Takes an idle worktree to the base's tip and runs setup there, in the background.

    Its `plan` exists from the moment that setup starts, so that an arriving task can tell whether to wait.
    """

    class Plan(NamedTuple):
        commit: str
        command: str
        profile: Profile
        inputs: Sequence[str]
        circumstances: str

    def __init__(self, tree: Worktree, timeout: float) -> None:
        self.tree, self.timeout = tree, timeout
        self.cancel = Cancel()
        self.thread: threading.Thread | None = None
        self.tip = ""  # where the idle worktree is
        self.plan: Ahead.Plan | None = None
        self.leftovers: Leftovers | None = None  # set once the plan has been carried out
        self.refresh = ""  # the command that brings that install up to date
        self.fatal_tip = tree.record.get("installing")  # we were killed during its setup, and might be again
        self.in_setup = False

    def begin(self, base: str, at_tip: Callable[[str, Cancel], bool], done: Callable[[Exception | None], None]) -> None:
        """`at_tip` is called with the base's tip, once that is fetched, and says whether to go on."""

        def finish(error: Exception | None) -> None:
            if self.in_setup and isinstance(error, Cancelled):
                self.forget()
            self.in_setup = False
            done(error)

        self.cancel = Cancel()
        self.thread = in_background(partial(self._prepare, base, at_tip, self.cancel), finish)

    @property
    def running(self) -> bool:
        return bool(self.thread and self.thread.is_alive())

    def _prepare(self, base: str, at_tip: Callable[[str, Cancel], bool], cancel: Cancel) -> None:
        tree = self.tree
        if not self.tip:
            tree.release()
            tree.scrub()
        cancel.check()
        tip = self._fetch_tip(base, cancel)
        if not at_tip(tip, cancel) or tip == self.fatal_tip or (tip == self.tip and tree.path.exists()):
            return
        self.forget()
        cancel.check()
        tree.check_out(tip)
        self.tip, profile = tip, load_profile(tree.path)
        command = setup_command_for(tree.path, profile)
        if not command or not profile.setup_ahead or not (profile.setup_inputs or is_plain_install(command)):
            return
        inputs = [*profile.setup_inputs, *local_dependencies(tree.path)]
        self.plan = Ahead.Plan(tip, command, profile, inputs, self._circumstances(command, profile))
        self.in_setup = True
        tree.record["installing"] = tip
        tree.save_record()
        try:
            tree.run_checkout_hook(tip, cancel)
            copied = copy_files(tree, profile)
            shell = Shell(tree, Transcript(None, tree.path), cancel, self.timeout, low_priority=True)
            result = shell("setup", command)
        finally:
            tree.owner.end_all()
            del tree.record["installing"]
            tree.save_record()
        if result.failure:
            raise CwError(result.describe("setup", command))
        self.refresh = refresh_command(tree.path, command, cancel)
        self.leftovers = note_leftovers(tree, copied)

    def _fetch_tip(self, base: str, cancel: Cancel) -> str:
        """Of the last task's base or, if there is none or it has been deleted, of the default branch."""
        git = self.tree.remote_git
        branch = base or self.tree.clone.default_branch(cancel)
        try:
            fetch(git, cancel, branch)
        except NoSuchBase:
            if not base:
                raise
            return self._fetch_tip("", cancel)
        return git("rev-parse", f"refs/remotes/origin/{branch}")

    def _circumstances(self, command: str, profile: Profile) -> str:
        """The environment, the tools and the copied files: an install is good only under the same ones."""
        words = sorted({"node", "python3", *re.findall(r"(?:^|[;&|] *)([\w.-]+)", command)})
        tools = [file_stamp(Path(os.path.realpath(path))) for path in map(which, words) if path]
        copies = [(name, file_stamp(self.tree.clone.path / name)) for name in files_to_copy(self.tree.clone, profile)]
        return digest(sorted(os.environ.items()), tools, copies, file_stamp(Path.home() / ".npmrc"))

    def forget(self) -> None:
        self.tip, self.plan, self.leftovers = "", None, None

    def stop(self) -> None:
        self.cancel.set("the worktree is needed")
        if self.thread:
            self.thread.join()

    def make_way(self) -> None:
        """For a task that has arrived: get on with what it needs in any case, while it fetches."""
        if self.running:
            return
        if not self.leftovers and not self.tree.clean:
            self.tree.scrub()
        elif self.tip and not (self.leftovers and self.leftovers.untracked):
            self.tree.sweep_idle()

    def touches_inputs(self, plan: Ahead.Plan, paths: Sequence[str]) -> bool:
        from fnmatch import fnmatchcase

        listed = [pattern.removeprefix("./").rstrip("/") for pattern in plan.inputs]
        patterns = [*listed, *(f"{name}/*" for name in listed), *(name.replace("**/", "") for name in listed)]
        standard = INSTALL_INPUTS if is_plain_install(plan.command) else re.escape(PROFILE_PATH)
        return any(
            re.search(rf"{standard}|\.git(?:attributes|ignore|modules)$", path)
            or any(fnmatchcase(path, pattern) for pattern in patterns)
            for path in paths
        )

    def claim(self, task: Task, commits: Sequence[str], cancel: Cancel) -> tuple[Ahead.Plan, Leftovers] | None:
        """Hand the worktree to a task, with the install if the task can use it. Only then does it wait."""
        plan, tree = self.plan, self.tree
        try:
            if not plan or task.setup_command not in (None, plan.command):
                return None
            moved = [path for commit in commits for path in self._differences(plan.commit, commit, commits)]
            if self.touches_inputs(plan, moved) or plan.circumstances != self._circumstances(
                plan.command, plan.profile
            ):
                return None
            with cancel.calling(partial(self.cancel.set, "the task was cancelled")):
                if self.thread:
                    self.thread.join()
            left = self.leftovers
            if not left or not all(os.path.lexists(tree.path / path) for path in (*left.ignored, *left.untracked)):
                return None
            collides = any(path in left.untracked or left.is_ignored(path) for path in moved)
            # A checkout would undo setup's edits to tracked files.
            return None if collides or tree.git.changed_paths(plan.commit, left.tree) else (plan, left)
        finally:
            self.stop()
            self.forget()

    def _differences(self, installed: str, commit: str, commits: Sequence[str]) -> list[str]:
        """Of a commit that is yet to be merged with others, only its own changes will show in the end."""
        git = self.tree.remote_git
        if len(commits) > 1 and commit != commits[-1]:
            return git.changed_paths(git.run("merge-base", commit, commits[-1]).text or installed, commit)
        return self.tree.moved(installed, commit)


# ==== 36. MCP entries ====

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


def parse_mcp_entry(file: Path, entry: Json) -> McpEntry | None:
    """Read either shape: a URL with headers, or the arguments of an `mcp-remote` bridge."""
    args, own = [as_text(arg).strip() for arg in as_list(entry.get("args"))], as_dict(entry.get("env"))
    addresses = [as_text(entry.get(name)).strip() for name in ("url", "serverUrl", "httpUrl")]
    url = next(filter(None, [*addresses, *(arg for arg in args if re.match("https?://", arg))]), "")
    headers = [
        f"{name}:{value}" for table in ("headers", "http_headers") for name, value in as_dict(entry.get(table)).items()
    ]
    if variable := as_text(entry.get("bearer_token_env_var")).strip():
        headers.append(f"Authorization:Bearer ${{{variable}}}")
    headers += [f"{name}:${{{variable}}}" for name, variable in as_dict(entry.get("env_http_headers")).items()]
    if bridge_key := as_text(own.get("HUB_API_KEY")).strip():
        headers.append(f"Authorization:Bearer {bridge_key}")
    headers += [after for before, after in zip(args, args[1:]) if before in ("--header", "-H")]
    headers += [arg.partition("=")[2] for arg in args if arg.startswith("--header=")]
    unresolved = False
    for header in (header for header in headers if re.match(r"(?i)\s*authorization\s*:", header)):
        header = re.sub(r"\$\{?(\w+)\}?", lambda m: as_text(own.get(m[1])) or os.environ.get(m[1]) or m[0], header)
        bearer = re.fullmatch(r"(?i)\s*authorization\s*:\s*bearer\s+(\S+)\s*", header)
        if url and bearer and "$" not in header:
            SECRETS.add_hub_key(bearer[1], "a hub key")
            return McpEntry(file, url, bearer[1], False)
        unresolved = unresolved or "$" in header
    return McpEntry(file, url, "", unresolved) if entry else None


def mcp_entry_in(file: Path, projects: Sequence[str] = ()) -> McpEntry | None:
    """The entry of a JSON config, if it has one. Raises ValueError if the file cannot be parsed."""
    document = as_dict(read_json(file)) if file_stamp(file)[2:3] != [0] else {}
    for scope in [*(as_dict(as_dict(document.get("projects")).get(name)) for name in projects), document]:
        if entry := as_dict(as_dict(scope.get("mcpServers")).get(MCP_NAME)):
            return parse_mcp_entry(file, entry)
    return None


# ==== 37. Reset times ====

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
    part = r"(\d{1,9}(?:\.\d{1,9})?) ?(d|h|ms|m|s)[a-z]*"
    span = re.search(rf"(?i)(?:reset\w*|again|retry) (?:in|after) ((?:{part},? ?(?:and )?)+)", text)
    unit = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
    return now + sum(float(n) * unit[u] for n, u in re.findall(part, span[1].lower())) if span else 0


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
    zone = (datetime.timezone.utc if zone_name == "UTC" else zoneinfo.ZoneInfo(zone_name)) if zone_name else None
    today = datetime.datetime.fromtimestamp(now, zone)
    when = today.replace(hour=int(hour) % 12 + 12 * (half.lower() == "pm"), minute=int(minute or 0))
    if month:
        number = MONTHS.split().index(month.lower()) + 1
        when = when.replace(int(year or today.year + (number < today.month)), number, int(day_number))
    # The seconds are not shown, so the limit may last to the end of that minute.
    when = when.replace(second=0, microsecond=0) + datetime.timedelta(minutes=1)
    return (when if month or when.timestamp() > now else when + datetime.timedelta(days=1)).timestamp()


# ==== 38. Engine interface ====


class Turn(NamedTuple):
    """One request to an engine."""

    prompt: str
    tree: Worktree
    model: str = ""
    effort: str = ""
    conversation: Conversation = Conversation()  # to continue, if it has an id
    test_command: str = ""
    mcp: McpAccess | None = None
    restricted: bool = False  # the engine's first choice of permissions was not to be had
    shell_line: str = ""


class Verdict(NamedTuple):
    # ok; failed (for a cause that we do not know); stopped (by our limits); unfinished (it ended in mid-work);
    # limit; busy (passing trouble); login; broken (it cannot answer anything); session (cannot be continued); mode
    kind: str
    detail: str = ""
    reset_at: float = 0.0
    scope: str = "*"


NETWORK_TROUBLE = (
    r"(?:status|code|error|http)\W{1,3}(?:429|5\d\d)\b|overloaded|rate.?limit|connection (?:refused|reset|error)"
    r"|\bnetwork\b|ECONN|ENOTFOUND|EAI_AGAIN|ETIMEDOUT|timed out|temporarily"
)
NO_ANSWER = "it gave no answer after its last step"


def kind_of_status(status: int) -> str:
    """The verdict for a model service's HTTP status."""
    if status in (408, 429) or status >= 500:
        return "busy"
    return {401: "login", 402: "limit", 403: "login"}.get(status, "failed")


class Engine:
    """One run of an engine. A subclass gives its command line, its event parser and its failure rules."""

    name = ""
    package = ""  # on npm
    install = ""
    sign_in = ""
    remedy = ""  # for a refused tool
    variables: ClassVar[Sequence[str]] = ("BIN", "MODELS", "ARGS")
    # Verdict and pattern, first match wins. Tried on the engine's own error and never on its prose.
    rules: ClassVar[Sequence[tuple[str, str]]] = ()
    speaks_json = True
    may_be_silent = False
    takes_mcp = True
    stop_signal = 15  # to itself alone: signalled with its group, gemini leaves its tool running
    starts_to_check = False  # its only check of the login is a whole start
    one_model_limit = r"(?!)"  # how it words a limit that leaves its other models free

    def __init__(self, turn: Turn, transcript: Transcript) -> None:
        self.turn, self.transcript = turn, transcript
        self.env: dict[str, str] = {}
        self.stdin: bytes | None = encode(turn.prompt)
        self.session = ""
        self.words = self.pieces = ""  # its latest message, and the part of that not yet shown
        self.error, self.status = "", 0  # its own error, and the HTTP status behind that
        self.result: bool | None = None  # whether its result event told of success
        self.usage, self.counted = Usage(), turn.conversation.counted
        self.tools: dict[str, str] = {}  # those that are running
        self.refused: list[str] = []
        self.acts = 0  # text and tool events
        self.has_answered = False  # it has said something since its last tool call
        self.early: Verdict | None = None  # set to end the run at once
        self.unfinished = ""  # what shows that its work was still under way, whatever its result says

    @classmethod
    def setting(cls, name: str, env: Mapping[str, str] = os.environ) -> str:
        return env.get(f"CORTEX_{cls.name.upper()}_{name}", "").strip()

    @classmethod
    def program(cls, env: Mapping[str, str] = os.environ) -> str:
        return cls.setting("BIN", env) or cls.name

    @classmethod
    def extra_args(cls) -> list[str]:
        try:
            return SYSTEM.split_words(cls.setting("ARGS"))
        except ValueError as error:
            raise CwError(f"CORTEX_{cls.name.upper()}_ARGS: {error}", "write it as in a shell") from None

    @classmethod
    def probe(cls, *args: str, timeout: float = 0, **options: Any) -> Ran:
        return run([cls.program(), *args], timeout or PROBE_TIMEOUT_S, **options)

    @classmethod
    def models(cls) -> list[str]:
        return split_list(cls.setting("MODELS")) or ["*"]

    @classmethod
    def default_model(cls) -> str:
        return next((model for model in split_list(cls.setting("MODELS"))[:1] if model != "*"), "")

    @classmethod
    def is_signed_in(cls, **options: Any) -> tuple[bool, Ran]:
        """A local check, which a revoked key passes. Also returns the probe, which may not have answered."""
        raise NotImplementedError

    @classmethod
    def obstacle(cls) -> CwError | None:
        """A setting under which the engine would refuse to start."""
        return None

    @classmethod
    def mcp_entry(cls, repo: Path) -> McpEntry | None:
        return None

    @classmethod
    def mcp_advice(cls, url: str) -> str:
        """For an engine that cannot be given the hub's tools for one run."""
        return ""

    @classmethod
    def runs_commands(cls) -> bool:
        return True

    def command(self) -> list[str]:
        raise NotImplementedError

    def read(self, event: Json) -> None:
        raise NotImplementedError

    def count_unreported(self) -> None:
        """A run that was stopped, or that failed, may have spent tokens of which no result has told."""

    def count_up_to(self, total: Usage) -> None:
        """For an engine that reports the total of its whole conversation."""
        if any(total):
            self.usage = self.usage.plus(total.since(self.counted))
            self.counted = total

    def judge(self, code: int, stderr: str) -> Verdict:
        if self.result or (self.result is None and code == 0):
            return Verdict("unfinished", self.unfinished) if self.unfinished else Verdict("ok")
        useful = [line for line in stderr.split("\n") if line.strip() and not re.match(r"\s+at |(?i:warning)", line)]
        useful = [line for line in useful if re.match(r"(?i)error\b", line)] or useful
        detail = self.error or "\n".join(useful[-5:]) or f"it exited with code {code} and no result"
        kind = next((kind for kind, pattern in self.rules if re.search(f"(?i){pattern}", detail)), "failed")
        if self.status >= 400 and (kind in ("failed", "busy") or (kind == "login" and self.status > 400)):
            kind = kind_of_status(self.status)  # it says more than any words
        if kind != "limit":
            return Verdict(kind, detail)
        # With no model in the route, only a block of all would keep the task from coming straight back.
        scope = self.turn.model if self.turn.model and re.search(self.one_model_limit, detail) else "*"
        return Verdict(kind, detail, reset_time(detail, time.time()), scope)

    def option(self, flag: str, value: str) -> list[str]:
        return [flag, value] if value else []

    def said(self, text: str, kind: str = "text") -> None:
        self.acts += 1
        if text and not text.isspace():
            self.transcript.add(kind, text)
            if kind == "text":
                self.words = text
                self.has_answered = True

    def said_piece(self, piece: str) -> None:
        """Streamed text. Only whole lines are shown, so that a secret in two pieces is still masked."""
        self.acts += 1
        self.has_answered = self.has_answered or bool(piece.strip())
        self.words = (self.words if self.pieces else "") + piece
        if len(self.words) > 2 * ANSWER_LIMIT:  # its end says the most; whole lines, so that no secret is cut
            self.words = "[its start was dropped]\n" + self.words[-ANSWER_LIMIT // 2 :].partition("\n")[2]
        whole, newline, rest = (self.pieces + piece).rpartition("\n")
        if whole.strip():
            self.transcript.add("text", whole)
        self.pieces = (newline + rest if len(rest) <= LINE_LIMIT else "") or "\n"

    def end_of_text(self) -> None:
        if self.pieces.strip():
            self.transcript.add("text", self.pieces.strip())
        self.pieces = ""

    def tool_started(self, tool_id: object, name: object, arguments: object) -> None:
        values = as_dict(arguments)
        preferred = ("command", "CommandLine", "file_path", "AbsolutePath", "pattern", "path")
        about = next((value for value in (*map(values.get, preferred), *values.values()) if isinstance(value, str)), "")
        self.end_of_text()
        self.acts += 1
        self.has_answered = False
        if len(self.tools) < 100:
            self.tools[str(tool_id)] = as_text(name)
        self.transcript.add("tool", f"{as_text(name)} {about}")

    def tool_ended(self, tool_id: object, output: str, failed: bool = False) -> None:
        self.acts += 1
        name = self.tools.pop(str(tool_id), "the tool")
        if output:
            self.transcript.add("result", output)
        if failed:
            self.transcript.add("error", f"{name} failed")


class ShellEngine(Engine):
    """`--exec`: any shell line. It gets the prompt on stdin, and its exit code is its result."""

    name = "exec"
    speaks_json = takes_mcp = False
    stop_signal = 0

    def command(self) -> list[str]:
        self.tools["exec"] = "the command"  # it may well work in silence
        return SYSTEM.shell(self.turn.shell_line)

    def judge(self, code: int, stderr: str) -> Verdict:
        return (
            Verdict("failed", with_cause(f"exit {code}", stderr or self.words[-64 * KIB :])) if code else Verdict("ok")
        )


# ==== 39. claude ====


class Claude(Engine):
    name = "claude"
    package = "@anthropic-ai/claude-code"
    sign_in = "run `claude` and sign in"
    # It ignores what a project's own settings allow, unless a person has opened that folder in it.
    remedy = "add it to permissions.allow in ~/.claude/settings.json, or choose a wider mode with CORTEX_CLAUDE_MODE"
    one_model_limit = r"(?i)your (?:opus|sonnet|haiku|fable)[\w. ]* limit|switch to another model"
    variables = (*Engine.variables, "MODE")
    rules = (
        ("mode", r"auto_mode_unchecked"),
        ("session", r"No conversation found with session ID"),
        ("busy", r"not your usage limit"),
        ("limit", r"usage_limit_reached|hit your [\w -]*limit|usage limit reached|API usage limits|credit balance"),
        ("login", r"not logged in|invalid api key|/login|no_credential|authentication|oauth token|\b401\b"),
        ("login", r"could not load \w+ credentials|organization has been disabled|accept the (?:updated )?[\w ]*terms"),
        ("busy", rf"empty or malformed|{NETWORK_TROUBLE}"),
    )
    stop_signal = 2  # on SIGINT it still prints its result, with what it has spent
    # These end the turn with work pending, wait for a person, or put the work in another folder.
    WITHHELD = (
        *("ScheduleWakeup", "CronCreate", "CronDelete", "CronList", "Monitor", "Workflow", "RemoteTrigger"),
        *("AskUserQuestion", "EnterPlanMode", "ExitPlanMode", "SendMessage", "ListAgents"),
        *("EnterWorktree", "ExitWorktree", "Agent(isolation:*)"),
    )

    def __init__(self, turn: Turn, transcript: Transcript) -> None:
        super().__init__(turn, transcript)
        self.mode = ""
        self.resets_at = 0.0
        self.rejections = 0
        self.message_id: object = None
        self.unreported = Usage()  # of the messages since its last result

    @classmethod
    def is_signed_in(cls, **options: Any) -> tuple[bool, Ran]:
        ran = cls.probe("auth", "status", **options)
        return not re.search(r'"loggedIn":\s*false', ran.text), ran

    @classmethod
    def obstacle(cls) -> CwError | None:
        skips = cls.setting("MODE") == "bypassPermissions" or "--dangerously-skip-permissions" in cls.extra_args()
        if skips and SYSTEM.is_root() and os.environ.get("IS_SANDBOX") != "1":
            fix = "run cw as an ordinary user or, only inside a real sandbox, set IS_SANDBOX=1"
            return CwError("claude refuses to skip permissions as root", fix)
        return None

    @classmethod
    def mcp_entry(cls, repo: Path) -> McpEntry | None:
        file = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home(), ".claude.json")
        return mcp_entry_in(file, [os.path.realpath(repo), str(repo), repo.as_posix()])

    def command(self) -> list[str]:
        turn = self.turn
        self.env["CLAUDE_CODE_DISABLE_BACKGROUND_TASKS"] = "1"  # one would keep it alive after its result
        self.mode = "acceptEdits" if turn.restricted else self.setting("MODE") or "auto"
        argv = [self.program(), "-p", "--output-format", "stream-json", "--verbose", "--permission-mode", self.mode]
        argv += self.option("--model", turn.model) + self.option("--effort", turn.effort)
        argv += self.option("--resume", turn.conversation.id)
        # Older versions pass over the pattern for any server's name.
        lifecycle = [f"mcp__{server}__{tool}" for server in ("*", MCP_NAME) for tool in LIFECYCLE_TOOLS]
        argv.append(f"--disallowedTools={','.join([*self.WITHHELD, *lifecycle])}")
        if self.mode == "acceptEdits":  # claude judges each part of a compound command by itself
            parts = dict.fromkeys([turn.test_command, *re.split(r"&&|\|\||[;|\n]", turn.test_command)])
            allowed = [re.sub(r"([\\()*])", r"\\\1", part.strip()) for part in parts if part.strip()]
            rules = [f"mcp__{MCP_NAME}", *(f"Bash({command})" for command in allowed)]
            argv += ["--settings", self._file("settings", {"permissions": {"allow": rules}})]
        if turn.mcp:
            headers = {"Authorization": f"Bearer ${{{MCP_TOKEN_VARIABLE}}}"}
            server = {"type": "http", "url": turn.mcp.url, "headers": headers}
            argv += ["--mcp-config", self._file("mcp", {"mcpServers": {MCP_NAME: server}})]
        return argv + self.extra_args()

    def _file(self, name: str, content: Json) -> str:
        """In a file, as task text must not pass through the arguments of a .cmd shim."""
        path = self.turn.tree.folder / f"claude-{name}.json"
        with open_private(path, "w") as file:
            json.dump(content, file)
        return str(path)

    def read(self, event: Json) -> None:
        kind = event.get("type")
        if kind in ("assistant", "user"):
            message = as_dict(event.get("message"))
            if "usage" in message and message.get("id") != self.message_id:  # it comes again with each block
                self.message_id = message.get("id")
                self.unreported = self.unreported.plus(self._api_tokens(as_dict(message["usage"])))
            for block in as_list(message.get("content")):
                self._read_block(as_dict(block), kind == "assistant" and "error" not in event)
        elif kind == "system":
            self._read_system(event)
        elif kind == "rate_limit_event":
            info = as_dict(event.get("rate_limit_info"))
            self.resets_at = as_number(info.get("resetsAt")) if info.get("status") == "rejected" else 0
        elif kind == "result":
            self._read_result(event)

    def _read_block(self, block: Json, by_model: bool) -> None:
        kind = block.get("type")
        if kind in ("text", "thinking") and by_model:
            self.said(as_text(block.get(kind)), kind)
        elif kind == "tool_use":
            self.tool_started(block.get("id"), block.get("name"), block.get("input"))
        elif kind == "tool_result":
            content = block.get("content")
            output = as_text(content) or "\n".join(as_text(as_dict(part).get("text")) for part in as_list(content))
            self.tool_ended(block.get("tool_use_id"), output, block.get("is_error") is True)

    def _read_system(self, event: Json) -> None:
        if event.get("subtype") == "init":
            self.session = as_text(event.get("session_id"))
            # Where auto is not offered it starts in a mode that denies even edits, and exits as a success.
            if self.mode == "auto" and event.get("permissionMode") == "default":
                self.session, self.early = "", Verdict("mode")
        elif event.get("subtype") == "api_retry":
            self.transcript.add("info", f"claude retries: {event.get('error_status')} {as_text(event.get('error'))}")
            self.rejections = self.rejections + 1 if event.get("error_status") == 401 else 0
            if self.rejections >= 3:  # it would go on for three minutes
                self.early = Verdict("login", "the server refuses its key or login (401)")

    def _tokens(self, counts: Json, names: str) -> Usage:
        fresh, read, written, output = (as_number(counts.get(name)) for name in names.split())
        return Usage.of(fresh + read + written, read, output)

    def _api_tokens(self, usage: Json) -> Usage:
        return self._tokens(usage, "input_tokens cache_read_input_tokens cache_creation_input_tokens output_tokens")

    def _read_result(self, event: Json) -> None:
        self._count(event)
        if as_text(event.get("terminal_reason")).startswith("aborted"):  # by a signal, which says nothing of its work
            self.unfinished = self.unfinished if self.result else "it was interrupted"
            return
        text = as_text(event.get("result"))
        self.result = event.get("is_error") is not True and not event.get("errors")
        if self.result:
            if text.strip() != self.words.strip():
                self.said(text)
            self.unfinished = self._why_unfinished(event)
        elif errors := "; ".join(map(as_text, as_list(event.get("errors")))):
            self.error = errors  # `result` is then the model's own prose
        else:
            code = as_text(event.get("api_error"))
            self.error = (text or as_text(event.get("subtype"))) + (f" ({code})" if code else "")
        self.status = int(as_number(event.get("api_error_status")))
        for denial in as_list(event.get("permission_denials")):
            self.refused.append(as_text(as_dict(denial).get("tool_name")))

    def _why_unfinished(self, result: Json) -> str:
        stop_reason = as_text(result.get("stop_reason"))
        if stop_reason not in ("", "end_turn", "stop_sequence"):
            return f"it stopped at {stop_reason} ({as_text(result.get('terminal_reason'))})"
        if result.get("num_turns") == 0:
            return "a hook blocked the prompt"
        return "" if self.has_answered else NO_ANSWER

    def _count(self, result: Json) -> None:
        """Cost and modelUsage are totals of the session, with its subagents. `usage` is of this run, without them."""
        total = Usage(cost=as_number(result.get("total_cost_usd")))
        names = "inputTokens cacheReadInputTokens cacheCreationInputTokens outputTokens"
        for model in as_dict(result.get("modelUsage")).values():
            total = total.plus(self._tokens(as_dict(model), names))
        self.count_up_to(total)
        if not total.output:
            self.usage = self.usage.plus(self._api_tokens(as_dict(result.get("usage"))))
        self.unreported = Usage()

    def count_unreported(self) -> None:
        self.count_up_to(self.counted.plus(self.unreported))  # a resumed session's totals will include them

    def judge(self, code: int, stderr: str) -> Verdict:
        verdict = super().judge(code, stderr)
        if verdict.kind == "mode" and (self.turn.restricted or self.setting("MODE") not in ("", "auto")):
            return verdict._replace(kind="failed")
        if verdict.kind == "limit" and is_credible_reset(self.resets_at, time.time()):
            return verdict._replace(reset_at=self.resets_at)
        return verdict


# ==== 40. codex ====

CODEX_RETRY_LIMIT = 12  # it gives up by itself after five, except without a network
CODEX_RETRY_SPAN_S = 180.0


class Codex(Engine):
    name = "codex"
    package = "@openai/codex"
    sign_in = "run `codex login`"
    remedy = "widen its sandbox with CORTEX_CODEX_ARGS"
    rules = (
        ("session", r"no rollout found"),
        ("limit", r"hit your (?:usage limit|spend cap)|quota exceeded|out of credits|your ChatGPT plan, upgrade"),
        ("login", r"\b401\b|could not be refreshed|not logged in"),
        ("busy", rf"exceeded retry limit|at capacity|high demand|stream disconnected|{NETWORK_TROUBLE}"),
    )
    one_model_limit = r"usage limit for \S"
    retries, retrying_since = 0, 0.0

    @classmethod
    def _config(cls) -> Path:
        return Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex", "config.toml")

    @classmethod
    def is_signed_in(cls, **options: Any) -> tuple[bool, Ran]:
        ran = cls.probe("login", "status", **options)
        # It says "Not logged in" with a working CODEX_API_KEY, and of providers that need no login.
        other_way = os.environ.get("CODEX_API_KEY") or re.search(
            "model_provider|--oss", peek(cls._config()) + cls.setting("ARGS")
        )
        return ran.code == 0 or bool(other_way), ran

    @classmethod
    def mcp_entry(cls, repo: Path) -> McpEntry | None:
        text = peek(cls._config(), CONFIG_LIMIT)
        if MCP_NAME not in text.replace("\0", ""):
            return None
        if sys.version_info >= (3, 11):
            import tomllib

            try:
                entry = as_dict(tomllib.loads(text).get("mcp_servers")).get(MCP_NAME)
            except RecursionError:
                raise ValueError("it is nested too deeply") from None
        else:
            ran = cls.probe("mcp", "get", MCP_NAME, "--json")
            if ran.code and "No MCP server named" not in ran.err:
                raise ValueError(f"before Python 3.11 only codex can read it, and it said: {one_line(ran.why, 200)}")
            entry = {} if ran.code else parse_json(ran.out).get("transport")
        return parse_mcp_entry(cls._config(), as_dict(entry))

    def command(self) -> list[str]:
        turn, extra = self.turn, self.extra_args()
        settings = ["approval_policy=never", "sandbox_workspace_write.network_access=true"]
        settings.append("allow_login_shell=false")  # a login shell can replace PATH
        config = peek(self._config(), CONFIG_LIMIT)
        if not re.search(r"\[windows\]|windows\.sandbox", config):  # with none, Windows gets read-only instead
            settings.append("windows.sandbox=unelevated")
        settings += [f"model_reasoning_effort={turn.effort}"] if turn.effort else []
        if turn.mcp:
            server = {"url": turn.mcp.url, "bearer_token_env_var": MCP_TOKEN_VARIABLE}
            server["default_tools_approval_mode"] = "approve"  # or each call is refused, with exit 0
            # Ours would be merged into an entry of the same name, and codex refuses a bridge that has a URL.
            taken = re.search(rf"(?m)^[^#\n]*mcp_servers\W{{1,3}}{MCP_NAME}[^\w-]", config)
            settings += [f"mcp_servers.{MCP_NAME}.enabled=false"] if taken else []
            settings += [
                f"mcp_servers.{MCP_NAME}{'-cw' * bool(taken)}.{name}={value}" for name, value in server.items()
            ]
        # Nobody can give the approval. `disabled_tools` would replace the user's own list.
        for name in dict.fromkeys(re.findall(r'(?m)^[ \t]*\[?mcp_servers\."?([\w-]+)"?[\]. =]', config)):
            settings += [f"mcp_servers.{name}.tools.{tool}.approval_mode=prompt" for tool in LIFECYCLE_TOOLS]
        own_sandbox = any(re.match(r"-s$|--sandbox|--dangerously-bypass|--yolo", word) for word in extra)
        # Without -C a resumed session edits the folder in which it began.
        argv = [self.program(), "exec", "--json", "-C", str(turn.tree.path)]
        if not own_sandbox:
            argv += ["--sandbox", "workspace-write"]
            for cache in package_caches():  # or it cannot run the tests
                argv += ["--add-dir", str(cache)]
        argv += settings_as_options(settings)
        return [*argv, *self.option("-m", turn.model), *extra, *self.option("resume", turn.conversation.id), "-"]

    def read(self, event: Json) -> None:
        kind = event.get("type")
        if kind in ("item.started", "item.completed"):
            self._read_item(as_dict(event.get("item")), kind == "item.completed")
        elif kind == "thread.started":
            self.session = as_text(event.get("thread_id"))
        elif kind == "turn.completed":
            self.result = True
            self._count(as_dict(event.get("usage")))
            if "command_execution" in self.tools.values():
                self.unfinished = "a command was still running, and was ended"
            elif not self.has_answered:
                self.unfinished = NO_ANSWER
        elif kind == "turn.failed":
            self.result, self.error = False, as_text(as_dict(event.get("error")).get("message"))
            status = re.search(r"\bstatus:? ([45]\d\d)\b", self.error)
            self.status = int(status[1]) if status else 0
        elif kind == "error":
            message, now = as_text(event.get("message")), time.monotonic()
            self.transcript.add("info", f"codex: {message}")
            self.retries, self.retrying_since = self.retries + 1, self.retrying_since if self.retries else now
            too_long = self.retries >= CODEX_RETRY_LIMIT or now - self.retrying_since > CODEX_RETRY_SPAN_S
            if too_long and message.startswith("Reconnecting"):
                self.early = Verdict("busy", message)

    def _count(self, total: Json) -> None:
        self.count_up_to(Usage.of(*map(total.get, ("input_tokens", "cached_input_tokens", "output_tokens"))))

    def count_unreported(self) -> None:
        """Until the turn completes, only its own record of the session has the totals."""
        if self.result or not re.fullmatch(r"[\w-]+", self.session):
            return
        for record in self._config().parent.glob(f"sessions/*/*/*/rollout-*-{self.session}.jsonl"):
            with suppress(OSError, ValueError), open(record, "rb") as file:
                file.seek(max(0, record.stat().st_size - MIB))
                for total in re.findall(rb'"total_token_usage": ?(\{[^{}]*\})', file.read())[-1:]:
                    self._count(parse_json(total))

    def _read_item(self, item: Json, ended: bool) -> None:
        kind, item_id = item.get("type"), str(item.get("id"))
        if kind == "error":
            self.transcript.add("stderr", as_text(item.get("message")))
            return
        self.retries = 0
        if kind in ("agent_message", "reasoning"):
            self.said(as_text(item.get("text")) if ended else "", "thinking" if kind == "reasoning" else "text")
            if item.get("phase") == "commentary":  # it says what it is about to do
                self.has_answered = False
        elif kind == "todo_list":
            is_done = all(as_dict(step).get("completed") for step in as_list(item.get("items")))
            self.unfinished = "" if is_done else "its own plan has open steps"
        elif kind in ("command_execution", "file_change", "mcp_tool_call", "web_search"):
            name = f"{item.get('server')}.{item.get('tool')}" if kind == "mcp_tool_call" else kind
            if item_id not in self.tools:
                paths = " ".join(as_text(as_dict(change).get("path")) for change in as_list(item.get("changes")))
                self.tool_started(item_id, name, {"command": item.get("command") or item.get("query") or paths})
            if ended:
                error = as_text(as_dict(item.get("error")).get("message"))
                self.refused += [name] if item.get("status") == "declined" or "approval" in error else []
                self.tool_ended(
                    item_id, as_text(item.get("aggregated_output")) or error, item.get("status") == "failed"
                )


# ==== 41. gemini ====


class Gemini(Engine):
    name = "gemini"
    package = "@google/gemini-cli"
    sign_in = "run `gemini` and sign in"
    remedy = "allow it in gemini's settings or policies"
    rules = (
        ("session", r"Error resuming session"),
        ("login", r"API key not valid|invalid authentication credentials|API key expired|IneligibleTierError"),
        ("busy", rf"fetch failed|{NETWORK_TROUBLE}"),
    )
    TRUST: ClassVar[dict[str, str]] = {"GEMINI_CLI_TRUST_WORKSPACE": "true"}  # or it exits 55 in a new folder
    SETTINGS = ".gemini/settings.json"
    WITHHELD = ("enter_plan_mode", "ask_user")  # in plan mode every edit is refused, and the run is a success
    starts_to_check = True

    @classmethod
    def is_signed_in(cls, **options: Any) -> tuple[bool, Ran]:
        """In an empty folder: in a project it would run that project's hooks and MCP servers."""
        empty = make_private_folder(worker_home() / f".probe-{os.getpid()}")
        try:
            ran = cls.probe(stdin=b"", **{**options, "cwd": empty, "env": {**options.get("env", {}), **cls.TRUST}})
        finally:
            remove_if_empty(empty, worker_home(), Path.home() / ".cortex")
        return ran.code != 41, ran  # with no prompt, 42 means that it got as far as wanting one

    @classmethod
    def mcp_entry(cls, repo: Path) -> McpEntry | None:
        return mcp_entry_in(Path(os.environ.get("GEMINI_CLI_HOME") or Path.home(), cls.SETTINGS))

    def command(self) -> list[str]:
        turn, extra = self.turn, self.extra_args()
        self.env.update(self.TRUST)
        self._lend_settings(turn.mcp)
        own_mode = any(re.match(r"-y$|--yolo|--approval-mode", word) for word in extra)
        argv = [self.program(), "--output-format", "stream-json", *([] if own_mode else ["--approval-mode", "yolo"])]
        return argv + self.option("-m", turn.model) + self.option("--resume", turn.conversation.id) + extra

    def _lend_settings(self, mcp: McpAccess | None) -> None:
        """gemini has no flags for these. The project's settings hold them until gemini has read them."""
        tree = self.turn.tree
        try:
            if not is_plain_file_in(tree.path, tree.path / self.SETTINGS):
                raise ValueError("it is not a plain file of the worktree")
            comment = r'("(?:[^"\\]|\\.)*")|//[^\n]*|/\*[\s\S]*?\*/'  # gemini allows them
            settings = parse_json(encode(re.sub(comment, r"\1", peek(tree.path / self.SETTINGS)).strip() or "{}"))
        except ValueError as error:
            self.transcript.add("info", f"gemini goes without cw's settings: {self.SETTINGS}: {error}")
            return
        tools = as_dict(settings.get("tools"))
        settings["tools"] = {**tools, "exclude": [*as_list(tools.get("exclude")), *self.WITHHELD, *LIFECYCLE_TOOLS]}
        if mcp:
            server = {"httpUrl": mcp.url, "headers": {"Authorization": f"Bearer ${{{MCP_TOKEN_VARIABLE}}}"}}
            settings["mcpServers"] = {MCP_NAME: server, **as_dict(settings.get("mcpServers"))}
        lend_file(tree, self.SETTINGS, encode(json.dumps(settings)))

    def read(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "init":
            self.session = as_text(event.get("session_id"))
            take_back_file(self.turn.tree)
        elif kind == "message" and event.get("role") == "assistant":
            self.said_piece(as_text(event.get("content")))
        elif kind == "tool_use":
            self.tool_started(event.get("tool_id"), event.get("tool_name"), event.get("parameters"))
            runs_on = as_dict(event.get("parameters")).get("is_background") is True
            self.unfinished = "its last command was still running, and was ended" if runs_on else ""
        elif kind == "error":  # such as a loop that it has broken off; its result may be a success all the same
            self.unfinished = as_text(event.get("message"))
            self.transcript.add("error", f"gemini: {self.unfinished}")
        elif kind == "tool_result":
            error = as_dict(event.get("error"))
            if error.get("type") in ("policy_violation", "tool_not_registered"):
                self.refused.append(self.tools.get(str(event.get("tool_id")), "a tool"))
            self.tool_ended(event.get("tool_id"), as_text(event.get("output")), event.get("status") == "error")
        elif kind == "result":
            self.result = event.get("status") == "success"
            self.error = as_text(as_dict(event.get("error")).get("message")).partition("\n")[0] or self.unfinished
            self.unfinished = self.unfinished or ("" if self.has_answered else NO_ANSWER)
            total, sent, cached = (
                as_number(as_dict(event.get("stats")).get(name)) for name in ("total_tokens", "input_tokens", "cached")
            )
            self.usage = Usage.of(sent, cached, total - sent)  # its output_tokens leaves out the thinking

    def judge(self, code: int, stderr: str) -> Verdict:
        verdict = super().judge(code, stderr)
        if verdict.kind in ("ok", "unfinished", "session"):
            return verdict
        # It exits with the HTTP status, of which only Windows keeps more than the last 8 bits.
        status = next(
            (known for known in (401, 402, 403, 408, 429, 500, 502, 503, 504) if known % 256 == code % 256), 0
        )
        reset_at = reset_time(verdict.detail, time.time())
        if status == 429 and "TerminalQuotaError" in stderr:  # every 429 speaks of quota; only a real limit has this
            return Verdict("limit", verdict.detail, reset_at, self.turn.model or "*")
        if status:
            return Verdict(kind_of_status(status), verdict.detail, reset_at if status == 402 else 0)
        return verdict._replace(kind="login") if code == 41 else verdict


# ==== 42. agy ====

AGY_ARGUMENT_LIMIT = 12_000  # Windows allows 32,767 characters in all, and quoting can double the prompt


class Agy(Engine):
    name = "agy"
    install = "see https://antigravity.google/cli"
    sign_in = "run `agy` once in a terminal and sign in"
    remedy = "add a rule to permissions.allow in agy's settings.json, or set CORTEX_AGY_SKIP_PERMISSIONS=1 to allow all"
    variables = (*Engine.variables, "MODE", "SKIP_PERMISSIONS")
    rules = (
        ("limit", r"quota (?:reached|exceeded|exhausted)|exhausted your|credits balance is too low"),
        ("login", r"authentication (?:required|failed|expired)|log back in|verify your account|please sign in"),
        ("session", r"conversation\b.*\bnot found"),
        ("failed", r"timeout waiting for response|invalid model"),
        ("busy", rf"RESOURCE_EXHAUSTED|{NETWORK_TROUBLE}"),
    )
    may_be_silent, takes_mcp = True, False
    EFFORT = r"-(?:low|medium|high|xhigh|max)$"
    listed: ClassVar[list[str]] = []

    @classmethod
    def _list_models(cls, **options: Any) -> Ran:
        ran = cls.probe("models", timeout=3 * PROBE_TIMEOUT_S, **options)
        if ran.code == 0:
            cls.listed[:] = dict.fromkeys(re.findall(r"(?m)^([a-z0-9][a-z0-9.-]*)(?:\t|\r?$)", ran.text))
        return ran

    @classmethod
    def models(cls) -> list[str]:
        """A route may name a model with or without its effort."""
        bases = [re.sub(cls.EFFORT, "", model) for model in cls.listed]
        return split_list(cls.setting("MODELS")) or list(dict.fromkeys(cls.listed + bases)) or ["*"]

    @classmethod
    def is_signed_in(cls, **options: Any) -> tuple[bool, Ran]:
        ran = cls._list_models(**options)
        if ran.code:
            return not re.search(r"(?i)authentication|(?:sign|log(?: back)?) in", f"{ran.text}\n{ran.err}"), ran
        return bool(cls.listed), ran

    @classmethod
    def mcp_entry(cls, repo: Path) -> McpEntry | None:
        files = (Path.home() / ".gemini" / folder / "mcp_config.json" for folder in ("antigravity", "config"))
        return next(filter(None, map(mcp_entry_in, files)), None)

    @classmethod
    def mcp_advice(cls, url: str) -> str:
        entry = {"serverUrl": url, "headers": {"Authorization": "Bearer YOUR_KEY"}}
        return f"put this in ~/.gemini/config/mcp_config.json:\n{json.dumps({'mcpServers': {MCP_NAME: entry}})}"

    @classmethod
    def runs_commands(cls) -> bool:
        return cls.setting("MODE") == "auto" or cls.setting("SKIP_PERMISSIONS") == "1"

    def _model_options(self) -> list[str]:
        """A listed id ends in its effort, and agy refuses an --effort that differs from it."""
        model, effort = self.turn.model, self.turn.effort
        base = re.sub(self.EFFORT, "", model)
        wanted = [
            f"{base}-{effort}",
            model,
            *(f"{base}-{level}" for level in ("high", "medium", "low", "xhigh", "max")),
        ]
        listed = next((name for name in wanted if name in self.listed), "")
        return self.option("--model", listed or model) + self.option(
            "--effort", "" if listed or base != model else effort
        )

    def command(self) -> list[str]:
        turn, folder = self.turn, self.turn.tree.folder
        if turn.model and not self.listed:
            self._list_models()
        remove_tree(folder / "agy.log")
        argv = [self.program(), "--output-format", "stream-json", "--mode", self.setting("MODE") or "accept-edits"]
        # Its own default is five minutes, after which it exits as a success. Our timers come first.
        argv += ["--add-dir", str(turn.tree.path), "--print-timeout", "604800s", "--log-file", str(folder / "agy.log")]
        argv += ["--dangerously-skip-permissions"] if self.setting("SKIP_PERMISSIONS") == "1" else []
        argv += self._model_options() + self.option("--conversation", turn.conversation.id) + self.extra_args()
        if "--input-format" in self.probe("--help", merge=True).text:
            message = {"role": "user", "content": [{"type": "text", "text": turn.prompt}]}
            self.stdin = encode(json.dumps({"event": "user", "message": message}) + "\n")
            return [*argv, "--input-format", "stream-json"]
        self.stdin, prompt = None, turn.prompt
        if len(prompt) > AGY_ARGUMENT_LIMIT or (which(self.program()) or "").lower().endswith((".cmd", ".bat")):
            file = make_private_folder(folder / "prompt") / "task.md"
            write_atomic(file, encode(prompt))
            argv, prompt = [*argv, "--add-dir", str(file.parent)], f"Read all of {file} and do as it says."
        return [argv[0], "-p", prompt, *argv[1:]]

    def read(self, event: Json) -> None:
        kind = as_text(event.get("event"))
        body = as_dict(event.get(kind))
        self.session = as_text(event.get("conversation_id") or body.get("conversation_id")) or self.session
        if kind == "step_update":
            self._read_step(body)
        elif kind == "result":
            self.end_of_text()
            self.result, self.words = body.get("status") == "SUCCESS", as_text(body.get("response")) or self.words
            self.error = as_text(body.get("error")).partition("\n")[0]
            usage = as_dict(body.get("usage"))
            cached = as_number(usage.get("cache_read_tokens"))  # not in its input; its output has the thinking
            total = Usage.of(as_number(usage.get("input_tokens")) + cached, cached, usage.get("output_tokens"))
            self.count_up_to(total)
            denied = map(as_dict, as_list(body.get("denied_actions")))
            self.refused = [as_text(action.get("display_name") or action.get("action")) for action in denied]

    def _read_step(self, step: Json) -> None:
        index, state, info = str(step.get("step_index")), step.get("state"), as_dict(step.get("tool_info"))
        if step.get("step_type") == "agent_response":
            self.said_piece(as_text(step.get("text_delta")))
            if state != "ACTIVE":
                self.end_of_text()
        elif step.get("step_type") == "tool":
            if index not in self.tools:
                self.tool_started(index, step.get("tool_name"), info.get("parameters"))
            if state != "ACTIVE":
                self.tool_ended(index, as_text(as_dict(info.get("error")).get("message")), state == "ERROR")

    def judge(self, code: int, stderr: str) -> Verdict:
        if "--mode auto is not available" in stderr:
            self.remedy = "this account has no auto mode: set CORTEX_AGY_MODE=accept-edits"
        if "print timeout after" in stderr:
            return Verdict("stopped", "agy gave up at its own time limit")
        if self.result is None and not self.acts and not stderr:  # then only its log can tell why
            problems = re.findall(r"(?im)^.*\b(?:error|quota)\b.*", peek(self.turn.tree.folder / "agy.log", MIB))
            self.words = f"(it printed nothing; its log ends: {problems[-1]})" if problems else ""
        verdict = super().judge(code, stderr)
        if verdict.kind == "failed" and self.turn.conversation.id:  # it may be repeating an error of an earlier turn
            return verdict._replace(kind="session")
        family = "" if "credits" in verdict.detail else re.sub(self.EFFORT, "", self.turn.model)
        if not family:
            return verdict
        return verdict._replace(scope=f"{family}-*" if family != self.turn.model else f"{family}*")


# ==== 43. Engine runs ====

ENGINES: dict[str, type[Engine]] = {engine.name: engine for engine in (Agy, Claude, Codex, Gemini)}
DISCOVERY_ORDER = (Claude, Codex, Agy)
RESULT_GRACE_S = 5.0
TOOL_STALL_FACTOR = 2  # a build or a test run may be silent for longer than a model
BUSY_WAITS_S = (30.0, 120.0)
BUSY_REST_S = 300.0


class Timeouts(NamedTuple):
    engine: float  # also for setup and for tests
    stall: float


def installed_engines(wanted: Iterable[str], env: Mapping[str, str] = os.environ) -> list[str]:
    return [name for name in wanted if which(ENGINES[name].program(env))]


def install_hint(engine: type[Engine]) -> str:
    return engine.install or f"npm install -g {engine.package}"


def need_engine(wanted: Sequence[str], env: Mapping[str, str]) -> list[str]:
    if not (installed := installed_engines(wanted, env)):
        hints = "; ".join(f"{name}: {install_hint(ENGINES[name])}" for name in wanted)
        raise CwError(f"no engine is installed among those wanted: {', '.join(wanted)}", hints)
    return installed


class EngineRun:
    """Starts an engine, feeds its output to its parser, and stops it when it stalls or lingers."""

    def __init__(self, engine: Engine, timeouts: Timeouts, began: float, on_session: Callable[[], None]) -> None:
        self.engine, self.transcript, self.timeouts, self.on_session = engine, engine.transcript, timeouts, on_session
        self.stop, self.stderr = Cancel(), Tail()
        self.started = began  # when the turn did, of which this run may be a second try
        self.active_at = time.monotonic()
        self.result_at, self.session_known = 0.0, False

    def _on_stdout(self, text: str) -> None:
        engine, acts, loads = self.engine, self.engine.acts, json.JSONDecoder().raw_decode
        if not engine.speaks_json:
            engine.said_piece(text + "\n")
        for line in text.split("\n") if engine.speaks_json else ():
            try:
                event = loads(line)[0] if line[:1] == "{" else None
            except (ValueError, RecursionError):
                event = None
            if event is not None:
                engine.read(event)
            elif line.strip():
                self.transcript.add("output", line)
        if engine.acts != acts:
            self.active_at = time.monotonic()
        if engine.result is not None and (engine.acts != acts or not self.result_at):
            self.result_at = time.monotonic()
        if engine.early:
            self.stop.set("early")
        self.transcript.flush_if_due()

    def _on_stderr(self, text: str) -> None:
        self.stderr.add(text)
        self.transcript.add("stderr", text)
        self.transcript.flush_if_due()
        if not self.engine.speaks_json:
            self.active_at = time.monotonic()

    def _watch(self) -> None:
        engine, now = self.engine, time.monotonic()
        self.transcript.flush_if_due()
        if engine.session and not self.session_known:
            self.session_known = True
            self.on_session()
        limit = self.timeouts.stall * (TOOL_STALL_FACTOR if engine.tools else 1)
        if self.result_at:
            if now - self.result_at > RESULT_GRACE_S or now - self.started > self.timeouts.engine:
                self.stop.set("lingering")
        elif now - self.started > self.timeouts.engine:
            self._give_up(f"timed out after {span_text(self.timeouts.engine)} (--engine-timeout)")
        elif now - self.active_at > limit and (engine.acts or not engine.may_be_silent):
            inside = f" inside {next(iter(engine.tools.values()))}" if engine.tools else ""
            self._give_up(f"stalled: nothing for {span_text(limit)}{inside} (--stall-timeout)")
        if engine.early:
            self.stop.set("early")

    def _give_up(self, why: str) -> None:
        """An engine that has not done a thing may be unable to, whatever the task."""
        self.engine.early = Verdict("stopped" if self.engine.acts else "failed", why)

    def run(self, env: Mapping[str, str], cancel: Cancel) -> Verdict:
        engine, tree, mcp = self.engine, self.engine.turn.tree, self.engine.turn.mcp
        argv, code, tree.clean = engine.command(), 0, False
        env = {**env, **engine.env, **tree.owner.tag("engine")}
        if mcp:
            direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
            direct = direct if direct == "*" else f"{direct},127.0.0.1".lstrip(",")
            env.update({MCP_TOKEN_VARIABLE: mcp.token, "no_proxy": direct, "NO_PROXY": direct})
        note = partial(self.transcript.add, "info")
        try:
            with suppress(Cancelled), cancel.calling(partial(self.stop.set, "cancelled")):
                ran = run(
                    argv,
                    math.inf,
                    cwd=tree.path,
                    env=env,
                    stdin=engine.stdin,
                    cancel=self.stop,
                    out=Lines(self._on_stdout, note),
                    err=Lines(self._on_stderr, note),
                    watch=self._watch,
                    sweep=partial(tree.owner.end_step, "engine"),
                    leader_signal=engine.stop_signal,
                )
                if ran.err:
                    raise Sick(ran.err, f"install it ({install_hint(type(engine))})" if engine.speaks_json else "")
                code = ran.code
        finally:
            engine.end_of_text()
            engine.count_unreported()
            self.transcript.flush()
        cancel.check()
        return engine.early or engine.judge(code, self.stderr.text())


class EngineEnded(CwError):
    """An engine's turn ended in anything but success."""

    CAUSES: ClassVar[Mapping[str, str]] = {
        "limit": "reached its usage limit",
        "busy": "is unavailable for now",
        "login": "is not signed in",
        "broken": "cannot answer even a one-line question",
        "unfinished": "left its work unfinished twice",
    }

    def __init__(self, engine: type[Engine], verdict: Verdict) -> None:
        name = "the command" if engine is ShellEngine else engine.name
        message = f"{name} {self.CAUSES.get(verdict.kind, 'failed')}: {one_line(verdict.detail, 1500)}"
        fixes = {"login": engine.sign_in, "broken": f"run {name} by hand to see why"}
        super().__init__(message, fixes.get(verdict.kind, ""))
        self.verdict = verdict


class Dialogue:
    """A task's turns with one engine, carried over lost sessions, refused modes and passing trouble."""

    def __init__(
        self, engine: type[Engine], template: Turn, transcript: Transcript, timeouts: Timeouts, patient: bool = True
    ) -> None:
        self.engine, self.template, self.transcript, self.timeouts = engine, template, transcript, timeouts
        self.patient, self.was_refused = patient, False
        self.conversation, self.usage = template.conversation, Usage()
        self.words = self.doing = ""
        self.notes: list[str] = []

    def ask(
        self, whole: str, sequel: str, env: Mapping[str, str], cancel: Cancel, on_session: Callable[[], None]
    ) -> None:
        """One turn: `sequel` where the conversation can be continued, else the `whole` prompt."""
        waits = list(BUSY_WAITS_S) if self.patient else []
        began = time.monotonic()
        may_start_anew = may_carry_on = True
        while True:
            resuming = bool(self.conversation.id)
            verdict = self._run(sequel if resuming else whole, env, cancel, began, on_session)
            if verdict.kind == "ok":
                return
            if verdict.kind == "session" and resuming and may_start_anew:
                self.transcript.say("info", "the earlier conversation cannot go on; starting a new one")
                self.conversation = Conversation()
                may_start_anew = False
            elif verdict.kind == "mode" and not self.template.restricted:
                self.template = self.template._replace(restricted=True)
                self._note(
                    f"{self.engine.name} could not use its auto mode here, so it ran with only file edits,"
                    " the test command and the hub's tools allowed."
                )
                sequel = sequel if resuming else whole  # the refused run may have begun a conversation
            elif verdict.kind == "unfinished" and may_carry_on:
                self.transcript.say("info", f"the turn ended in mid-work ({verdict.detail}); resuming it")
                sequel = f"Your turn ended in mid-work: {verdict.detail}. Nobody will call you again. Finish the task."
                may_carry_on = False
            elif verdict.kind == "busy" and waits:
                self.transcript.say("info", f"{verdict.detail}; trying again in {span_text(waits[0])}")
                began += waits[0]  # waiting for the service is not the task's time
                cancel.sleep(waits.pop(0))
                sequel = f"A passing error cut your last turn off. Carry on:\n\n{sequel if resuming else whole}"
            else:
                rest = time.time() + BUSY_REST_S
                verdict = verdict._replace(reset_at=rest, scope="*") if verdict.kind == "busy" else verdict
                raise EngineEnded(self.engine, verdict)

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.transcript.say("info", text)

    def _run(
        self, prompt: str, env: Mapping[str, str], cancel: Cancel, began: float, on_session: Callable[[], None]
    ) -> Verdict:
        engine = self.engine(self.template._replace(prompt=prompt, conversation=self.conversation), self.transcript)

        def remember() -> None:
            if re.fullmatch(r"\w[\w-]{0,127}", engine.session, re.ASCII):  # it goes on a command line
                self.conversation = Conversation(engine.name, engine.session, engine.counted)

        def session_began() -> None:
            remember()
            on_session()

        try:
            return EngineRun(engine, self.timeouts, began, session_began).run(env, cancel)
        finally:
            remember()
            self.usage, self.doing = self.usage.plus(engine.usage), self.transcript.doing
            self.words = within_answer_limit(self.transcript.relative(redact(engine.words)).strip()) or self.words
            wanted = (tool for tool in engine.refused if tool and not tool.endswith(LIFECYCLE_TOOLS))
            if refused := ", ".join(dict.fromkeys(wanted)):
                self.was_refused = True
                self._note(f"{engine.name} was refused: {one_line(refused, 300)}. To change that, {engine.remedy}.")


# ==== 44. Trying an engine ====

ONE_LINE_QUESTION = "Reply with OK."
TRIAL_TIMEOUT_S = 240.0


def probe_folder(folder: Folder, engine: str) -> Folder:
    return Folder(f"{folder.name}/probe-{engine}")


@contextmanager
def scratch_dialogue(engine: type[Engine], scratch: Folder, test_command: str = "") -> Iterator[Dialogue]:
    """The engine in an empty repository, with a task's own permissions. A turn there costs a few tokens."""
    try:
        remove_tree(scratch.path)
        git = Git(make_private_folder(scratch / "repo"))
        git("init", "--quiet")
        author = settings_as_options(["user.name=cw", "user.email=cw@localhost"])
        git(*author, "commit", "--no-gpg-sign", "--allow-empty", "-m", "probe")
        tree = Worktree(scratch, Clone(git.cwd))
        tree.check_out(git("rev-parse", "HEAD"))
        turn = Turn("", tree, engine.default_model(), test_command=test_command)
        timeouts = Timeouts(TRIAL_TIMEOUT_S, TRIAL_TIMEOUT_S)
        yield Dialogue(engine, turn, Transcript(None, tree.path), timeouts, patient=False)
    finally:
        remove_tree(scratch.path)


def whose_fault(ending: EngineEnded, dialogue: Dialogue, cancel: Cancel) -> EngineEnded:
    """An error that we do not know is the task's only if the engine can answer something else."""
    engine = dialogue.engine
    if ending.verdict.kind != "failed" or engine is ShellEngine:
        return ending
    dialogue.transcript.say("info", f"asking {engine.name} a one-line question, to see whether it works at all")
    try:
        with scratch_dialogue(engine, probe_folder(dialogue.template.tree.folder, engine.name)) as trial:
            trial.ask(ONE_LINE_QUESTION, ONE_LINE_QUESTION, {}, cancel, lambda: None)
    except EngineEnded as also:
        if also.verdict.kind in ("limit", "busy", "login"):
            return EngineEnded(engine, also.verdict._replace(scope="*"))
        return EngineEnded(engine, Verdict("broken", ending.verdict.detail))
    return ending


# ==== 45. Prompt ====


class Situation(NamedTuple):
    """What an engine must know beyond the task itself."""

    test_command: str = ""
    runs_commands: bool = True
    has_work: bool = False
    failure: str = ""
    conflicts: Sequence[str] = ()
    setup_failure: str = ""


def paragraphs(*parts: object) -> str:
    return "\n\n".join(str(part) for part in parts if part).replace("\0", "") + "\n"


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def conflict_request(files: Sequence[str]) -> str:
    return paragraphs(
        "## Merge conflicts",
        "Newer commits were merged into this work, and these files conflict. Edit each so that it keeps the"
        " intent of both sides and has no conflict marker left.",
        bullets(files),
    ).rstrip()


def repair_request(command: str, failure: str, output: str) -> str:
    return paragraphs(
        "## The tests fail",
        f"The worker ran the test command on your work, and it failed ({failure}):",
        fenced(command),
        "Its output ends:",
        fenced(output),
        "Fix the cause. Do not weaken or remove a test to make it pass.",
    )


def news_for(task: Task, situation: Situation) -> str:
    """All that has happened since the task was first given."""
    reviews = [
        f"### {'Latest' if number == 0 else 'Earlier'} review, by {review.by or 'the lead'} ({review.verdict})"
        f"\n\n{review.feedback}"
        for number, review in enumerate(reversed(task.reviews))
    ]
    return paragraphs(
        reviews and paragraphs("## Reviews", "The work so far was sent back. Address the latest review.", *reviews),
        task.handoff_note and f"## Handoff\n\n{task.handoff_note}",
        task.resumed and "A run of this task was cut off. Look at what it left, and carry on from there.",
        situation.has_work and "Work of an earlier attempt is already in this folder: build on it.",
        situation.failure and f"## Why the last attempt failed\n\n{fenced(situation.failure)}",
        situation.conflicts and conflict_request(situation.conflicts),
        situation.setup_failure and f"## Setup fails\n\nMake it work again.\n\n{fenced(situation.setup_failure)}",
    ).strip()


def build_prompt(task: Task, situation: Situation) -> str:
    """It opens with fixed text: claude would run a prompt that starts with a slash as a command."""
    if situation.runs_commands:
        testing = "Run it yourself before you finish."
    else:
        testing = "Read the tests, as you cannot run them."
    rules = [
        "Work only inside the current folder. Nobody can answer a question, so make reasonable choices.",
        "Leave your changes in the files. The worker commits and pushes them: do not commit, push, stash or"
        " switch branch.",
        "The worker reports this task. Call no cortex_task_ tool but cortex_task_status and cortex_task_list,"
        " whatever other instructions say.",
        "Leave no scratch files behind, and nothing running or waiting: your turn is the only one.",
        *["Use file tools only. Any shell command ends your run at once."] * (not situation.runs_commands),
        "End with a short summary of what you changed, for the pull request.",
    ]
    prompt = paragraphs(
        f"# Task {task.key or task.id}: {task.title}",
        task.description,
        task.files and f"## Files\n\n{bullets(task.files)}",
        news_for(task, situation),
        situation.test_command
        and f"## Tests\n\nThe worker runs this command afterwards, and the task fails if it does. {testing}"
        f"\n\n{fenced(situation.test_command)}",
        f"## Rules\n\n{bullets(rules)}",
    )
    if len(encode(prompt)) > PROMPT_LIMIT:
        fix = "shorten the description, or put the long part in a file of the repository"
        raise CwError(f"the task's text is larger than the limit of {size_text(PROMPT_LIMIT)}", fix)
    return prompt


# ==== 46. A task's workspace ====


class Workspace:
    """The worktree at a task's starting point, set up. It keeps an install that was done ahead, if it may."""

    def __init__(
        self, ahead: Ahead, task: Task, push: bool, keep_tracking_ref: bool, cancel: Cancel, base_only: bool
    ) -> None:
        tree = self.tree = ahead.tree
        if not ahead.in_setup:
            ahead.stop()
            tree.release()
        try:
            self.tips: Tips = in_parallel([ahead.make_way, partial(find_tips, tree, task, push, cancel)])[1]
            commits = [self.tips.base] if base_only else commits_to_unite(tree.remote_git, self.tips)
            self.warm, self.refresh = ahead.claim(task, commits, cancel), ahead.refresh
        finally:
            ahead.stop()
        cancel.check()
        tips, made = self.tips, tree.record.get("clock")
        if not keep_tracking_ref and f"refs/remotes/origin/{tips.branch}" not in tips.refs:
            tree.borrowed[f"refs/remotes/origin/{tips.branch}"] = ""
        own_branch = "" if f"refs/heads/{tips.branch}" in tips.refs else tips.branch  # the user's is left alone
        tree.check_out(commits[0], own_branch, keep_setup=bool(self.warm))
        self.warm = self.warm if tree.record.get("clock") == made else None
        tree.clean = False
        self.start = unite(tree, tips, commits)
        self.profile = self._load_profile(untouched=task.attempt == 1 and not task.resumed)
        self.setup_command = setup_command_for(tree.path, self.profile, task.setup_command)
        self.test_command = test_command_for(self.profile, task.test_command)
        self.leftovers = Leftovers()

    def _load_profile(self, untouched: bool) -> Profile:
        """The base's, so that an engine cannot turn off the tests of its next attempt, or have files copied to it."""
        if self.start.head != self.tips.base:
            of_base = self.tree.git.run("show", f"{self.tips.base}:{PROFILE_PATH}", "--")
            if not of_base.code or not untouched:
                return load_profile(self.tree.path, b"{}" if of_base.code else of_base.out)
        return load_profile(self.tree.path)

    def set_up(self, run_setup: Callable[[str], None], cancel: Cancel) -> None:
        tree, command = self.tree, self.setup_command
        if self.warm:
            plan, self.leftovers = self.warm[0], self.warm[1]._replace(tree="")
            if self.start.head == plan.commit:
                return
            if command := self.refresh:
                self._drop_built_files()
        hooked = tree.run_checkout_hook(self.start.head, cancel)
        copied = copy_files(tree, self.profile)
        if command:
            run_setup(command)
        if command or hooked or copied:
            self.leftovers = note_leftovers(tree, self.leftovers.copied | copied)

    def _drop_built_files(self) -> None:
        """What the install's scripts built from the older tree is stale."""
        tree = self.tree
        left = [*self.leftovers.ignored, *self.leftovers.untracked]
        built = [path for path in left if path not in self.leftovers.copied and not re.search(INSTALLED_FILES, path)]
        for path in built:
            remove_tree(tree.path / path.rstrip("/"))
        for path in tree.git.paths("ls-files", "-z", *(f"*{name}" for name in BUILD_FILES)) if built else ():
            os.utime(tree.path / path)


# ==== 47. Delivery ====

PUSH_ROUNDS = 4


class Diverged(CwError):
    """Someone else's commits on the task's branch conflict with ours."""


class Delivery:
    """Takes a change to the task's branch or, failing that, to where it is safe. It notes where in the outcome."""

    def __init__(self, change: Change, tips: Tips, outcome: Outcome, cancel: Cancel) -> None:
        self.change, self.tree, self.tips, self.outcome, self.cancel = change, change.tree, tips, outcome, cancel
        self.commit = ""
        self.tried = ""  # "commit", then "push": what failed once is not tried again
        self.safe = False

    def make_commit(self) -> None:
        self.tried = "commit"
        self.commit = self.change.commit("", self.cancel)

    def deliver(self, passes: Callable[[str], bool] | None) -> None:
        """`passes` tests each merge with others' commits, while it is checked out. Unfinished work has none."""
        change, outcome, self.tried = self.change, self.outcome, "push"
        if change.push:
            outcome.branch, outcome.commit = self._push(self.commit, passes)
        else:
            outcome.branch, outcome.commit = create_local_branch(self.tree, self.commit, self.tips.branch), self.commit
        self.safe = True
        self.tree.remote_git.delete_refs(change.replaces)

    def _push(self, commit: str, passes: Callable[[str], bool] | None) -> tuple[str, str]:
        tree, tips, why = self.tree, self.tips, ""
        for round_number in range(PUSH_ROUNDS):
            check_for_secrets(tree, commit, tips.branch, tips.base, [tips.remote])
            ran = push(tree, commit, tips.branch, self.cancel)
            if not ran.code:
                return tips.branch, commit
            why, before, tips = ran.why, tips, find_tips(tree, self.outcome.task, True, self.cancel)
            if tips.remote and tree.git.is_ancestor(commit, tips.remote):  # it arrived; only the answer was lost
                return tips.branch, commit
            if tips.remote and not tree.git.is_ancestor(tips.remote, commit):
                commit = self._take_in(tips, commit, passes)
            elif tips.branch == before.branch:
                if ran.code == TIMED_OUT or not re.search(rf"(?i)hung up|unable to access|{NETWORK_TROUBLE}", why):
                    break
                self.cancel.sleep(2**round_number)
        raise push_error(tips.branch, why)

    def _take_in(self, tips: Tips, commit: str, passes: Callable[[str], bool] | None) -> str:
        """Merge what was pushed to the branch meanwhile."""
        git = self.tree.git
        layout = f"--format=%(trailers:key={TASK_TRAILER},valueonly,separator=%x20) %s"
        arrivals = git("log", "--no-merges", layout, tips.remote, "--not", commit, tips.base, "--").split("\n")
        own = [line for line in arrivals if line.startswith(f"{self.change.task.id} ")]
        unfinished = [line for line in own if re.match(r"\S+ (?:WIP |chore: work in progress)", line)]
        if own != unfinished and not passes:
            raise Diverged(f"another attempt has finished the task on {tips.branch}")
        if tips.remote in self.change.engine_commits:  # what the engine pushed is an earlier state of these very files
            return self._supersede(tips, commit, passes)
        git("reset", "--quiet", "--hard", commit)
        conflicts = merge(self.tree, tips.remote)
        merged = git("rev-parse", "HEAD")
        fits = not conflicts and (not passes or passes(merged))
        if not fits and unfinished == arrivals:  # from an attempt that the hub gave up just before this one began
            self._keep_late_work(tips.remote)
            return self._supersede(tips, commit, passes)
        if conflicts:
            message = f"someone else pushed to {tips.branch}, and that conflicts in {', '.join(conflicts)}"
            raise Diverged(message, "merge the kept work by hand, or let the task run again")
        return merged

    def _supersede(self, tips: Tips, commit: str, passes: Callable[[str], bool] | None) -> str:
        """Take the branch's commits into the history, and none of their changes."""
        self.tree.git("reset", "--quiet", "--hard", commit)
        merge(self.tree, tips.remote, "--strategy=ours")
        merged = self.tree.git("rev-parse", "HEAD")
        if passes:
            passes(merged)
        return merged

    def _keep_late_work(self, commit: str) -> None:
        branch = f"cx-kept/{self.change.task.ref_key}-{commit[:8]}"
        failed = push(self.tree, commit, branch, self.cancel).code
        self.tree.remote_git.delete_refs([f"refs/remotes/origin/{branch}"])
        where = f"commit {commit[:12]}" if failed else f"branch {branch}"
        self.change.note(f"Unfinished work of an earlier attempt arrived late and does not fit. It is {where}.")

    def rescue(self, error: Exception, reason: str, holds_task: Callable[[], bool]) -> None:
        """The attempt has ended early. Pin its work, then push it if that is right and possible."""
        change = self.change
        kept: Kept | None
        if not self.commit or self.commit in (self.tips.base, self.tips.remote):
            kept = save_locally(change, reason, self.cancel, known_bad=self.tried == "commit")
            if not kept and self.tips.kept and not change.start.pending:  # whoever goes on needs that too
                kept = keep_checked(change, "unpushed", change.start.head)
        elif isinstance(error, Leak):
            kept = change.keep("secret", self.commit)
        else:
            kept = keep_checked(change, "draft" if isinstance(error, PushRefused) else "unpushed", self.commit)
        if kept and kept.kind == "unpushed":
            with suppress(CwError, Cancelled):
                if isinstance(error, Diverged) or not holds_task():
                    kept = push_kept(self.tree, kept, self.cancel)
                elif self.tried != "push":
                    kept = self._deliver_unfinished(kept)
        self.outcome.kept, self.safe = f"The work is kept: {kept.describe()}" if kept else "", True

    def _deliver_unfinished(self, kept: Kept) -> Kept | None:
        """Returns where the work is, if not on the task's branch."""
        self.commit = kept.commit
        try:
            self.deliver(None)
        except Diverged:
            return push_kept(self.tree, kept, self.cancel)
        except PushRefused as refusal:
            self.change.note(refusal.message)
            return self.change.keep("draft", kept.commit)
        return None


# ==== 48. Reports ====


def quoted(text: str) -> str:
    """As a quotation, a fence that the text leaves open ends with it."""
    return re.sub(r"(?m)^", "> ", defuse(public(text)))


def pull_request_body(outcome: Outcome, test_command: str, failure: str) -> str:
    start = paragraphs(
        shorten(quoted(outcome.full_summary()), PULL_BODY_LIMIT // 2) if outcome.full_summary() else "",
        f"{PULL_MARK} `{outcome.task.id}`",
        any(outcome.task_usage) and f"Usage: {outcome.task_usage.describe()}",
    )
    tests = public(f"$ {shorten(redact(test_command), 500)}\n{outcome.test_output}")
    tests = re.sub("`{200,}", "`" * 200, tests)[-(PULL_BODY_LIMIT - 500 - len(start)) :]
    verdict = f"Tests failed ({failure})" if failure else "Tests passed"
    return paragraphs(start.rstrip(), f"{verdict}:\n\n{fenced(tests)}" if test_command else "No tests were run.")


def why_no_changes(words: str) -> str:
    """The engine's question, or else its conclusion, comes first: it is all that the lead's notice has room for."""
    text = " ".join(words.split())
    questions = [sentence for sentence in re.split(r"(?<=[.!?:])\s+|\n", words) if sentence.rstrip("*_ ").endswith("?")]
    point = " ".join((questions[0] if questions else words.rpartition("\n\n")[2]).split())
    if len(text) <= 180 or text.startswith(point):
        return f"no changes: {text or 'the engine said nothing'}"
    return f"no changes: {shorten(point, 500)}\nIn full: {text}"


def handoff_note(outcome: Outcome, dialogue: Dialogue, git: Git, tips: Tips, repairing: bool) -> str:
    """What was done and what was under way, for the engine that takes over."""
    files = git.run("diff", "--name-status", f"{tips.base}...{outcome.commit or tips.remote or tips.base}").text
    saved = f"Its work so far is commit {outcome.commit[:12]} of {outcome.branch}." if outcome.commit else outcome.kept
    return paragraphs(
        outcome.error,
        saved or "It changed nothing in this attempt.",
        files and f"Files changed so far:\n{shorten(redact(files), 3000)}",
        dialogue.words and f"Its last words:\n{shorten(dialogue.words, 4000)}",
        dialogue.doing and f"Its last step: {one_line(dialogue.transcript.relative(dialogue.doing), 300)}",
        repairing and f"It was repairing these failing tests:\n{last_lines(outcome.test_output, 30, 2000)}",
        outcome.task.handoff_note and f"The handoff before that:\n{shorten(outcome.task.handoff_note, 3000)}",
    )


# ==== 49. Pipeline ====

BOUNCE_LIMIT = 3
WIND_UP_S = 60.0  # after a cancel, for the hooks and the push of the work so far


class Options(NamedTuple):
    timeouts: Timeouts
    repair_rounds: int | None = None
    push: bool = True
    shell_line: str = ""
    mcp: McpAccess | None = None
    keep_tracking_ref: bool = False  # a person wants origin/BRANCH; an agent would litter the clone with them


class Observer:
    """How an attempt talks to whoever runs it."""

    def journal(self, entry: Json | None) -> None:
        """Store the entry durably before returning."""

    def step(self, name: str) -> None:
        """A step begins."""

    def news(self) -> None:
        """The transcript has new lines."""

    def holds_task(self, doubtful: bool = False) -> bool:
        """Whether the task's branch is still ours to push to. `doubtful` if someone else has pushed there."""
        return True


def judge_ending(outcome: Outcome, error: Exception, past: Past) -> None:
    """Decide what an error means for the task. Nothing may send it back to the hub uncharged for ever."""
    verdict = error.verdict if isinstance(error, EngineEnded) else Verdict("")
    if isinstance(error, Cancelled):
        outcome.status = "interrupted"
    elif isinstance(error, (Sick, OSError)):
        outcome.status = "declined"
    else:
        uncharged = {"limit": "handoff", "busy": "handoff", "login": "logged-out", "broken": "logged-out"}
        outcome.status = uncharged.get(verdict.kind, "failed")
    outcome.error, outcome.reset_at, outcome.scope = explain(error), verdict.reset_at, verdict.scope
    # A limit holds the task back unless it ends within minutes, or is met again before its reset.
    short = verdict.reset_at < time.time() + 2 * BUSY_REST_S or time.time() < past.resting_until
    outcome.bounced = outcome.status in ("declined", "logged-out") or (outcome.status == "handoff" and short)
    if outcome.bounced and past.bounces >= BOUNCE_LIMIT:
        outcome.status, outcome.bounced = "failed", False
        outcome.error += f"\n(the task has come back to this agent {BOUNCE_LIMIT} times)"


class Attempt:
    """The one pipeline: straight-line code from a Task to an Outcome."""

    def __init__(self, ahead: Ahead, task: Task, options: Options, observer: Observer) -> None:
        self.tree, self.ahead, self.task, self.options, self.observer = ahead.tree, ahead, task, options, observer
        self.cancel, self.give_up = Cancel(), Cancel()
        self.outcome, self.past = Outcome(task), Past()
        self.transcript = open_transcript(self.tree, task, observer.news)
        env = {"CORTEX_TASK_AGENT": self.tree.folder.name, "CORTEX_TASK_ID": task.id, "CORTEX_TASK_KEY": task.label}
        self.shell = Shell(self.tree, self.transcript, self.cancel, options.timeouts.engine, env)
        self.step_name, self.step_began = "", time.monotonic()
        self.opened = self.engine_began = False  # `space` exists from the first; the engine's parts from the second
        self.setup_failure = ""
        self.tests = StepResult()
        self.base_is_broken = False  # setup fails on the base too, and the task has come back all the same
        self.setup_due = False  # the worktree lacks what setup makes, so it runs before each test run

    @property
    def unsaved(self) -> Json | None:
        """The journal's entry, for as long as the worktree may hold the only copy of some work."""
        return self.change.to_json() if self.engine_began and not self.delivery.safe else None

    @property
    def left_work(self) -> bool:
        """Whether it may have added to the kept work."""
        return bool(self.outcome.kept) or any(KEPT_REFS in note for note in self.outcome.notes)

    def interrupt(self, reason: str) -> None:
        """Stop the engine at once. Saving its work may go on for a while."""
        if not self.cancel.reason:
            in_thread(self._give_up_later)
        self.cancel.set(reason)

    def _give_up_later(self) -> None:
        with suppress(Cancelled):
            self.give_up.sleep(WIND_UP_S)
        self.give_up.set(self.cancel.reason)

    def run(self) -> Outcome:
        """Never raises: whoever waits for the outcome would wait for ever."""
        try:
            self._prepare()
            self._work()
            self._publish()
        except Exception as error:
            self._end_early(error)
        try:
            self._close()
        except Exception as error:
            self.outcome.notes.append(f"While closing: {explain(error)}")
        return self.outcome

    def _step(self, name: str, line: str = "") -> None:
        now, steps = time.monotonic(), self.outcome.steps
        if self.step_name:
            steps[self.step_name] = steps.get(self.step_name, 0) + now - self.step_began
        self.step_name, self.step_began = name, now
        self.observer.step(name)
        if line:
            self.transcript.say("info", line)

    def _prepare(self) -> None:
        task = self.task
        self.past = recall(self.tree.folder, task)
        if self.past.crashes >= BOUNCE_LIMIT:
            raise CwError(f"cw was killed {BOUNCE_LIMIT} times during this task", "see whether it uses up the memory")
        check_task(task)
        build_prompt(task, Situation())  # a text past the limit is refused before any work
        try:
            self._open_workspace()
        except Unusable as error:
            if self.tree.folder.is_run_slot or was_unfit_for(self.tree.folder, task, ""):
                raise
            raise Unfit(error.message, error.fix) from None
        if self.setup_failure:
            self._find_who_broke_setup()
        self.setup_due = bool(self.setup_failure)

    def _open_workspace(self, base_only: bool = False) -> None:
        task, options = self.task, self.options
        self._step("workspace")
        space = Workspace(self.ahead, task, options.push, options.keep_tracking_ref, self.cancel, base_only)
        self.space, self.opened, self.setup_failure = space, True, ""
        self.outcome.notes += space.profile.warnings
        if space.warm:
            self.transcript.say("info", f"setup: {space.setup_command} was done ahead")
        space.set_up(self._run_setup, self.cancel)

    def _find_who_broke_setup(self) -> None:
        """The task's earlier work, which the engine may mend; or else this machine or the base.

        Those two look alike from here. So the task goes back once, for another machine to try.
        """
        folder = self.tree.folder
        has_earlier_work = self.space.start.head != self.space.tips.base
        if has_earlier_work:
            self.tree.owner.end_all()
            self.transcript.say("info", "trying setup on the base")
            self._open_workspace(base_only=True)
        self.base_is_broken = bool(self.setup_failure)
        if self.base_is_broken and not was_unfit_for(folder, self.task, self.space.tips.base):
            again = "run the same command again to have the engine try" if folder.is_run_slot else "restart the agent"
            raise Unfit(self.setup_failure, f"make it pass on {self.task.base} (see `cw check`), or {again}")
        if has_earlier_work:
            self.tree.owner.end_all()
            self._open_workspace()

    def _run_setup(self, command: str) -> None:
        self._step("setup", f"setup: {command}")
        self.observer.journal(self.unsaved)  # the task is then on disk, so that a setup that kills us is counted
        result = self.shell("setup", command)
        self.setup_failure = ""
        if result.failure:
            self.setup_failure = f"{result.describe('setup', command)}\n{last_lines(result.output, 40, 3000)}".rstrip()

    def _open_dialogue(self) -> Dialogue:
        task, options, earlier = self.task, self.options, self.past.conversation
        engine = ShellEngine if options.shell_line else ENGINES[task.engine]
        mcp = options.mcp if engine.takes_mcp else None
        with suppress(ValueError, OSError):  # a config that we cannot read is not one with an entry
            own = engine.mcp_entry(self.tree.path) if mcp else None
            mcp = None if own and not own.needs_variable else mcp
        goes_on = earlier.engine == engine.name and (task.reviews or task.resumed)
        turn = Turn(
            "", self.tree, task.model or engine.default_model(), task.effort, earlier if goes_on else Conversation()
        )
        turn = turn._replace(test_command=self.space.test_command, mcp=mcp, shell_line=options.shell_line)
        return Dialogue(engine, turn, self.transcript, options.timeouts)

    def _work(self) -> None:
        """The engine's turn, then tests and repairs."""
        space, tips, start = self.space, self.space.tips, self.space.start
        self.dialogue = self._open_dialogue()
        self.change = Change(
            self.tree, self.task._replace(branch=tips.branch), start, space.leftovers, self.options.push
        )
        self.change.replaces = [item.where for item in tips.kept]
        self.change.stashes = self.change.list_stashes() if "refs/stash" in tips.refs else {}
        self.delivery = Delivery(self.change, tips, self.outcome, self.give_up)
        commands = self.dialogue.engine.runs_commands()
        situation = Situation(
            space.test_command, commands, tips.has_work, self.past.failure, start.conflicts, self.setup_failure
        )
        prompt = build_prompt(self.task, situation)
        self._turn(prompt, f"The task is back with you.\n\n{prompt}")
        rounds = space.profile.repair_rounds if self.options.repair_rounds is None else self.options.repair_rounds
        while (request := self._find_fault()) and rounds > 0:
            rounds -= 1
            self._turn(paragraphs(prompt.rstrip(), request), request)
        if untouched := [path for path in start.conflicts if path not in self.change.edited]:
            self.change.note(f"These conflicted in the merge and were left as they were: {', '.join(untouched)}.")

    @property
    def _has_result(self) -> bool:
        return bool(self.change.edited or self.space.tips.has_work)

    def _turn(self, whole: str, sequel: str) -> None:
        dialogue, change, outcome = self.dialogue, self.change, self.outcome
        model = f" ({dialogue.template.model})" if dialogue.template.model else ""
        self._step("engine", f"engine: {self.options.shell_line or self.task.engine}{model}")
        self.cancel.check()
        change.begin_turn()
        self.engine_began, earlier_words = True, dialogue.words
        self._journal()
        try:
            dialogue.ask(whole, sequel, self.shell.env, self.cancel, self._journal)
        except EngineEnded as ending:
            raise whose_fault(ending, dialogue, self.cancel) from None
        finally:
            if dialogue.words != earlier_words:  # those of a repair round tell of the repair alone
                outcome.summary = within_answer_limit(f"{outcome.summary}\n\n{dialogue.words}".strip())
        change.end_turn()
        self._journal()
        if keys := self.tree.changed_config():
            change.note(f"The clone's git config changed during the task: {', '.join(keys[:10])}.")
        if not self.base_is_broken:  # or that may be why, which setup will show
            self._need_result()

    def _need_result(self) -> None:
        if not self._has_result and (not self.task.allow_empty or self.dialogue.was_refused):
            raise CwError(why_no_changes(self.dialogue.words))

    def _journal(self) -> None:
        self.change.conversation, self.change.usage = self.dialogue.conversation, self.dialogue.usage
        self.change.store_leftovers()
        self.observer.journal(self.unsaved)

    def _find_fault(self) -> str:
        """Test the snapshot. Returns what to ask of the engine, or nothing if all is well."""
        change, space = self.change, self.space
        if marked := change.markers():
            return conflict_request(marked)
        if not (self.setup_due or space.test_command):
            return ""
        change.pin()
        change.files, files = "", change.files  # from here on they are not the engine's alone
        self._test()
        change.restore(files)
        if self.setup_failure and not self.base_is_broken:
            raise CwError(self.setup_failure)
        return self.tests.failure and repair_request(space.test_command, self.tests.failure, self.tests.output)

    def _test(self) -> None:
        self.tests = StepResult()
        if self.setup_due:
            self._run_setup(self.space.setup_command)
        if self.space.test_command and not self.setup_failure:
            self._step("tests", f"tests: {self.space.test_command}")
            with turn_to_test(self.shell, self.space.profile):
                self.tests = self.shell("tests", self.space.test_command)
            if self.tests.failure:
                self.transcript.say("error", f"tests failed ({self.tests.failure})")
            else:
                self.transcript.say("info", "tests passed")
        self.outcome.test_output = self.tests.output

    def _publish(self) -> None:
        if not self.setup_failure:
            self._need_result()
        if self._has_result:
            self._step("commit", "commit")
            self.delivery.make_commit()
            self._await_hub()
            if self.options.push:
                self._step("push", f"push {self.space.tips.branch}")
            self.delivery.deliver(self._test_merge)
        else:
            self.delivery.safe = True
            self.change.note("Nothing was changed." if self.setup_failure else "Nothing needed changing.")
        self._judge()
        if self._has_result and self.options.push:
            self._pull_request()

    def _judge(self) -> None:
        """Failed outranks review, which outranks completed."""
        outcome = self.outcome
        if self.tests.failure:
            outcome.status, outcome.error = "failed", self.tests.describe("tests", self.space.test_command)
        elif self.setup_failure and not self.base_is_broken:
            outcome.status, outcome.error = "failed", self.setup_failure
        elif self.setup_failure:
            reason = "Needs review: nothing was tested, as setup fails on the base too."
            outcome.status, outcome.error = "review", f"{reason} {self.setup_failure}"
        else:
            outcome.status = "completed"

    def _await_hub(self, doubtful: bool = False) -> None:
        """After a long outage the hub may have given the task to another, or approved its branch."""
        if not self.observer.holds_task(doubtful):
            self.transcript.say("info", "waiting for the hub to confirm that the task is still ours")
            while not self.observer.holds_task(doubtful):
                self.cancel.sleep(0.25)

    def _test_merge(self, commit: str) -> bool:
        space = self.space
        self._await_hub(doubtful=True)
        self.transcript.say("info", "merged the commits that someone else pushed to the branch")
        moved = self.tree.git.changed_paths(self.delivery.commit, commit)
        undone = space.leftovers.tree and self.tree.git.changed_paths(space.start.head, space.leftovers.tree)
        stale = undone or any(re.search(INSTALL_INPUTS, path) for path in moved)
        self.setup_due = self.setup_due or bool(stale and space.setup_command and space.test_command)
        self._test()
        self._step("push")
        return not self.tests.failure and (self.base_is_broken or not self.setup_failure)

    def _pull_request(self) -> None:
        outcome, clone = self.outcome, self.tree.clone
        self._step("pull request")
        self._take_stock()
        body = pull_request_body(outcome, "" if self.setup_failure else self.space.test_command, self.tests.failure)
        pull = PullRequest(self.task.base, outcome.branch, self.task.subject, body, outcome.status != "completed")
        outcome.pull_url, trouble = open_pull_request(clone, pull, self.tree.owner.tag("gh"), self.give_up)
        if outcome.pull_url:
            self.transcript.say("info", f"pull request: {outcome.pull_url}")
            outcome.notes += [f"Pull request: {trouble}."] if trouble else []
        else:
            outcome.compare_url = compare_url(clone.origin, self.task.base, outcome.branch)
            advice = f" Open one at {outcome.compare_url}" if outcome.compare_url else ""
            outcome.notes.append(f"No pull request was opened: {trouble}.{advice}")

    def _end_early(self, error: Exception) -> None:
        outcome = self.outcome
        if isinstance(error, EngineEnded) and error.verdict.kind == "failed" and self.cancel.reason:
            error = Cancelled(self.cancel.reason)
        elif self.opened and not self.tree.path.exists():
            error = Sick("the worktree was deleted during the task")
        try:
            check_disk(self.tree.folder.path, self.tree.clone.common)
        except (Sick, OSError) as full:  # then that is why setup, the engine or the tests failed
            if not isinstance(error, (Cancelled, Sick)):
                error = Sick(f"{one_line(explain(full), 300)} ({one_line(explain(error), 300)})")
        judge_ending(outcome, error, self.past)
        try:
            if isinstance(error, Unfit) and outcome.bounced:
                tips = (f"refs/{place}/{self.task.base}" for place in ("remotes/origin", "heads"))
                outcome.unfit_at = next(filter(None, map(self.tree.remote_git.resolve, tips)), "")
            if self.unsaved:
                self.tree.owner.end_all()
                reason = {"handoff": "quota handoff", "interrupted": outcome.error}.get(outcome.status, "unfinished")
                self.delivery.rescue(error, reason, self.observer.holds_task)
        except Exception as failure:  # the journal stays, so nothing is cleaned until recovery succeeds
            outcome.kept = f"The work is still in {self.tree.path}: {explain(failure)}"

    def _take_stock(self) -> None:
        outcome = self.outcome
        if self.engine_began:
            outcome.usage, outcome.conversation = self.dialogue.usage, self.dialogue.conversation
            notes = dict.fromkeys([*self.dialogue.notes, *self.change.notes, *outcome.notes])
            outcome.notes = [note for note in notes if note not in outcome.error]
        outcome.task_usage = self.past.usage.plus(outcome.usage)

    def _close(self) -> None:
        outcome, done = self.outcome, self.outcome.status == "completed"
        self.give_up.set("the attempt has ended")
        self._take_stock()
        self.tree.owner.end_all()
        if outcome.status == "handoff":
            git, tips = self.tree.remote_git, self.space.tips
            outcome.handoff_note = handoff_note(outcome, self.dialogue, git, tips, bool(self.tests.failure))
        self._step("")
        self.transcript.say("info" if done else "error", outcome.status + ("" if done else f": {outcome.error}"))
        record_attempt(self.tree.folder, outcome)


# ==== 50. Recovery ====


def recover(tree: Worktree, entry: Json | None, report: Callable[[str], None], cancel: Cancel) -> None:
    """After a crash: end what still runs, and get the journal's work out of the worktree and under a ref."""
    tree.owner.end_survivors()
    if entry:
        change = Change.from_json(tree, entry)
        for name in change.leftovers.copied:
            learn_private_file(tree.clone.path / name, name)
        with suppress(GitError):
            tree.read_config()
        # The crash may have come after the push, and then there is nothing to save.
        pushed = tree.remote_git.resolve(f"refs/remotes/origin/{change.task.branch}^{{tree}}")
        kept = None if not change.in_turn and pushed == change.work else save_locally(change, "interrupted", cancel)
        outcome = Outcome(change.task)
        outcome.status, outcome.error = "interrupted", CRASHED
        outcome.usage, outcome.conversation = change.usage, change.conversation
        if kept and kept.kind == "unpushed" and not change.push:
            outcome.branch = create_local_branch(tree, kept.commit, change.task.branch)
            tree.remote_git.delete_refs([kept.where])
        if kept:
            outcome.kept = f"branch {outcome.branch}" if outcome.branch else kept.describe()
            report(f"saved the work of the interrupted task {change.task.label}: {outcome.kept}")
        record_attempt(tree.folder, outcome)
    for path in sorted(tree.path.parent.glob("*/.git")):
        if path.parent != tree.path:
            recover_node_worktree(Worktree(tree.folder, tree.clone, path.parent), report, cancel)


def recover_node_worktree(old: Worktree, report: Callable[[str], None], cancel: Cancel) -> None:
    """The Node worker keeps a task's worktree, named after the task, when it could not push."""
    task, head = Task(re.sub(r"[^\w-]", "-", old.path.name, flags=re.ASCII), "", "", "", ""), old.git.resolve("HEAD")
    kept: Kept | None = None
    if head:
        old.read_config()
        change = Change(old, task, Start([head], head), Leftovers(), True)
        kept = save_locally(change, "kept by the Node worker", cancel)
        if not kept and old.git("rev-list", "-1", head, "--not", "--remotes=origin"):
            change.start = Start([old.git.run("merge-base", head, "refs/remotes/origin/HEAD").text or f"{head}^"], head)
            kept = keep_checked(change, "unpushed", head)
    else:
        kept = Kept(str(old.set_aside(task.id)), "", task.id, "folder", task.id)
    old.discard()
    if kept:
        report(f"saved the work in the Node worker's folder for {task.id}: {kept.describe()}")


def push_stranded(tree: Worktree, cancel: Cancel, report: Callable[[str], None]) -> None:
    """Push kept work to cx-kept/ branches. Forget old pushed work."""
    for kept in list_kept(tree.folder, tree.clone.path):
        if kept.kind == "unpushed" and tree.clone.origin:
            report(f"kept work of {kept.name}: {push_kept(tree, kept, cancel).describe()}")
        elif kept.kind == "pushed" and time.time() - kept.when > PUSHED_KEPT_FOR_S:
            tree.remote_git.delete_refs([kept.where])


# ==== 51. Version ranges ====

Version = tuple[int, int, int]
PARTIAL_VERSION = r"(\d{1,16}|[xX*])(?:\.(\d{1,16}|[xX*])(?:\.(\d{1,16}|[xX*])(?:-[\w.-]+)?(?:\+[\w.-]+)?)?)?"


def first_version(text: str) -> Version | None:
    found = re.search(r"(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", text)
    return (int(found[1]), int(found[2]), int(found[3] or 0)) if found else None


def comparator_allows(comparator: str, version: Version) -> bool:
    """A partial version stands for all that start with it, so only that many numbers are compared."""
    found = re.fullmatch(rf"(\^|~[>=]?|[<>!]=|[<>]|={{0,3}})v?{PARTIAL_VERSION}", comparator, re.ASCII)
    if not found:
        raise ValueError(comparator)
    operator, *parts = found.groups()
    given = next((index for index, part in enumerate(parts) if not part or not part.isdigit()), 3)
    bound, have = tuple(map(int, parts[:given])), version[:given]
    if operator[:1] in ("^", "~"):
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
        hyphen = re.fullmatch(r" ?(\S+) - (\S+) ?", alternative)
        words = [f">={hyphen[1]}", f"<={hyphen[2]}"] if hyphen else re.sub("([<>=~^]) ", r"\1", alternative).split()
        verdicts.append(False not in [comparator_allows(word, version) for word in words])
    return any(verdicts)


def python_range(specifiers: str) -> str:
    """Python's specifiers as an npm range. Python pads a partial version with zeros, unless it ends in `.*`."""
    text = re.sub(r"(?<=[<>=~]) +", "", specifiers)
    return re.sub(r"(?<!~)([<>=]\d+\.\d+)(?![\d.])", r"\1.0", text).replace(",", " ")


# ==== 52. Requirements ====

HOOK_FILES = ("lefthook*.y*ml", ".lefthook*.y*ml", ".husky/*", ".githooks/*", ".lefthook/*/*")
HOOK_TOOLS = {
    "docker": r"""docker-compose|["']docker["']|\bdocker\s+(?:compose|run|build|exec|info|ps|up|down|pull|push"""
    r"|start|stop|images?|container|network|volume)\b",
    "python3": r"""(?m)\bpython3(?:[\s"']|$)""",
}


class Need(NamedTuple):
    tool: str
    why: str
    required: bool = True
    range: str = ""
    pin: str = ""  # the version to install


NEED_GIT = Need("git", "every task", range=f">={OLDEST_GIT}")
NEED_GH = Need("gh", "pull requests", False, f">={OLDEST_GH}")


def read_package(root: Path, notes: list[str]) -> Json:
    try:
        return as_dict(read_json(root / "package.json", PROFILE_LIMIT))
    except ValueError as error:
        notes.append(f"package.json is ignored: {error}")
        return {}


def pinned_version(root: Path, *names: str) -> tuple[str, str]:
    """The first of these files that names a version, and that version."""
    found = ((name, re.search(r"(?m)^\s*(?:v|cpython[@-])?(\d+(?:\.\d+)?)", peek(root / name))) for name in names)
    return next(((name, match[1]) for name, match in found if match), ("", ""))


def node_needs(root: Path, package: Json, notes: list[str]) -> list[Need]:
    engines, manager = package.get("engines", {}), package.get("packageManager", "")
    wanted = as_dict(engines).get("node", "")
    if not isinstance(engines, dict) or not isinstance(wanted, str):
        notes.append('package.json: "engines" is ignored: it should look like {"node": ">=20"}')
    why = "engines.node in package.json" if as_text(wanted) else "package.json"
    needs = [Need("node", why, range=as_text(wanted).strip() or ">=20")]
    file, version = pinned_version(root, ".nvmrc", ".node-version")
    needs += [Need("node", file, False, version.partition(".")[0])] if file else []
    named = re.fullmatch(r"(npm|pnpm|yarn|bun)@((\d+)\.\d+\.\d+)\S*", as_text(manager).strip())
    if named and named[1] != "npm":
        needs.append(Need(named[1], "packageManager in package.json", True, named[3], named[2]))
    elif manager and not named:
        notes.append('package.json: "packageManager" is ignored: it should look like "pnpm@9.1.0"')
    return needs


def python_needs(root: Path, managed: bool) -> list[Need]:
    """uv finds or fetches a fitting Python by itself, so there the one on PATH need not fit."""
    wanted = re.search(r"""(?m)^\s*requires-python\s*=\s*["']([^"'\n]+)""", peek(root / "pyproject.toml"))
    needs = (
        [Need("python3", "requires-python in pyproject.toml", not managed, python_range(wanted[1]))] if wanted else []
    )
    file, version = pinned_version(root, ".python-version")
    return needs + ([Need("python3", file, False, version)] if file else [])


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


def project_needs(clone: Clone, profile: Profile, notes: list[str]) -> list[Need]:
    root, kinds = clone.path, kinds_of(clone.path)
    package = read_package(root, notes)
    needs = [NEED_GIT]
    needs += node_needs(root, package, notes) if (root / "package.json").is_file() else []
    needs += python_needs(root, any(kind.tool == "uv" for kind in kinds))
    for kind in kinds:
        file, pattern = kind.version
        lowest = re.search(pattern, peek(root / file)) if file else None
        if kind.tool and kind.tool not in (need.tool for need in needs):
            needs.append(Need(kind.tool, file if lowest else kind.file, range=f">={lowest[1]}" if lowest else ""))
        if kind.file == "package.json" and (package.get("dependencies") or package.get("devDependencies")):
            notes.append("package.json has no lockfile, so tasks get no install; commit one, or set setupCommand")
    if (root / ".pre-commit-config.yaml").is_file():
        is_on = "pre-commit" in peek(clone.common / "hooks" / "pre-commit")
        needs.append(Need("pre-commit", ".pre-commit-config.yaml", is_on))
    called = hook_tools(root, package)
    if profile.requires is None:
        return needs + [Need(tool, "a git hook") for tool in called]
    notes += [
        f'a git hook calls {tool}, which "requires" leaves out' for tool in called if tool not in profile.requires
    ]
    return needs + [Need(tool, '"requires" in the profile') for tool in profile.requires]


# ==== 53. Probes ====


class Finding(NamedTuple):
    level: str  # ok, warn or fail
    name: str
    detail: str
    fix: str = ""
    install: Sequence[str] = ()  # a command that should mend it

    def to_json(self) -> Json:
        return {"level": self.level, "name": self.name, "detail": self.detail, "fix": self.fix or None}


class Tool(NamedTuple):
    hint: str
    winget: str = ""
    brew: str = ""
    version_args: str = "--version"


TOOLS = {
    "git": Tool("https://git-scm.com/downloads", "Git.Git", "git"),
    "git-lfs": Tool("https://git-lfs.com", "GitHub.GitLFS", "git-lfs"),
    "gh": Tool("https://cli.github.com", "GitHub.cli", "gh"),
    "node": Tool("https://nodejs.org", "OpenJS.NodeJS.LTS", "node"),
    "npm": Tool("https://nodejs.org (it comes with Node)"),
    **dict.fromkeys(("pnpm", "yarn", "bun"), Tool("npm")),
    "docker": Tool("https://docs.docker.com/get-docker", "Docker.DockerDesktop", "--cask docker"),
    "python3": Tool("https://www.python.org/downloads", "Python.Python.3.12", "python"),
    "uv": Tool("https://docs.astral.sh/uv", "astral-sh.uv", "uv"),
    "poetry": Tool("https://python-poetry.org", "", "poetry"),
    "pre-commit": Tool("https://pre-commit.com", "", "pre-commit"),
    "go": Tool("https://go.dev/dl", "GoLang.Go", "go", "version"),
    "cargo": Tool("https://rustup.rs", "Rustlang.Rustup", "rust"),
}
PROBE_ENV = {"COREPACK_ENABLE_AUTO_PIN": "0", "COREPACK_ENABLE_DOWNLOAD_PROMPT": "0"}  # or corepack edits the clone
PYTHON_SHIMS = "write python3 shims"


class Prober:
    """Looks at this machine. `cw check`, readiness and `cw doctor` all ask it."""

    def __init__(self, cwd: Path, cancel: Cancel | None = None, env: Mapping[str, str] | None = None) -> None:
        self.options: Json = {"cwd": cwd, "cancel": cancel, "env": {**PROBE_ENV, **(env or {})}}

    def _run(self, *argv: str) -> Ran:
        return run(argv, PROBE_TIMEOUT_S, **self.options)

    def need(self, need: Need) -> Finding:
        tool, level = TOOLS.get(need.tool), "fail" if need.required else "warn"
        program = gh_program() if need.tool == "gh" else need.tool
        if not tool:
            found = which(program)
            missing = Finding(level, need.tool, f"not found (needed for {need.why})", f"put {need.tool} on PATH")
            return Finding("ok", need.tool, found) if found else missing
        ran = self._run(program, tool.version_args)
        version = first_version(ran.text or ran.err)
        shown = ".".join(map(str, version or ())) or "found"
        if ran.code:
            detail = "not found" if not which(program) else f"does not work: {one_line(ran.why, 200)}"
            return self._lacking(need, tool, f"{detail} (needed for {need.why})", ran.code != TIMED_OUT)
        try:
            if need.range and not satisfies(version or (0, 0, 0), need.range if version else "?"):
                return self._lacking(need, tool, f"{shown}, but {need.why} wants {need.range}", tool.hint == "npm")
        except ValueError:
            return Finding("warn", need.tool, f"cannot tell whether {shown} fits {need.range!r:.80} ({need.why})")
        trouble = self._docker() if need.tool == "docker" else self._gh() if need.tool == "gh" else None
        return Finding(level, need.tool, *trouble) if trouble else Finding("ok", need.tool, shown)

    def _lacking(self, need: Need, tool: Tool, detail: str, installable: bool) -> Finding:
        command = INSTALLER.package_command(tool.winget, tool.brew)
        fix = f"install {need.tool}{f' {need.range}' if need.range else ''} from {tool.hint}"
        if need.tool == "yarn" and need.pin[:2] not in ("", "1."):  # the package on npm stops at 1.x
            command, installable = ["npm", "install", "-g", "corepack"], True
        elif tool.hint == "npm":
            command = ["npm", "install", "-g", need.tool + (f"@{need.pin}" if need.pin else "")]
        elif need.tool == "python3" and INSTALLER.python_shims():
            command, fix = [PYTHON_SHIMS], "let `cw check` write python3 shims, and turn the Store's aliases off"
        fix = " ".join(command) if installable and len(command) > 1 else fix
        return Finding(
            "fail" if need.required else "warn", need.tool, detail, fix, tuple(command) if installable else ()
        )

    def _docker(self) -> tuple[str, str] | None:
        ran = self._run("docker", "info", "--format", "{{.ServerVersion}}")
        if not ran.code and first_version(ran.text):
            return None
        if "permission denied" in ran.why.lower():
            return "this user may not use it", "run `sudo usermod -aG docker $USER`, then log in again"
        return "its daemon is not running", SYSTEM.docker_fix

    def _gh(self) -> tuple[str, str] | None:
        failed = self._run(gh_program(), "auth", "status").code  # its output names the account
        return ("not logged in, or offline: tasks get no pull request", "run `gh auth login`") if failed else None

    def engine_version(self, name: str, installable: bool = False) -> Finding:
        engine, label = ENGINES[name], f"engine {name}"
        ran = engine.probe("--version", **self.options)
        if not ran.code:
            return Finding("ok", label, f"{one_line(ran.text, 60)} at {which(engine.program())}")
        command = ["npm", "install", "-g", engine.package] if installable and engine.package else []
        return Finding("warn", label, one_line(ran.why, 200), install_hint(engine), command)

    def engine_login(self, name: str) -> Finding:
        engine, label = ENGINES[name], f"sign-in {name}"
        if obstacle := engine.obstacle():
            return Finding("warn", label, obstacle.message, obstacle.fix)
        signed_in, ran = engine.is_signed_in(**self.options)
        if ran.code in (TIMED_OUT, NOT_STARTED):
            return Finding("warn", label, f"{name} does not run: {one_line(ran.why, 200)}", install_hint(engine))
        return (
            Finding("ok", label, "signed in") if signed_in else Finding("warn", label, "not signed in", engine.sign_in)
        )

    def disk(self, *paths: Path) -> Finding:
        try:
            check_disk(*paths)
        except Sick as error:
            return Finding("fail", "disk", error.message, error.fix)
        return Finding("ok", "disk", "has room")

    def project(self, clone: Clone, with_warnings: bool) -> list[Finding]:
        findings, profile = [], Profile()
        notes: list[str] = []
        try:
            profile = load_profile(clone.path)
            notes += profile.warnings
            files_to_copy(clone, profile)
        except CwError as error:  # it fails each task with that message, which beats declining in silence
            findings.append(Finding("fail" if with_warnings else "warn", "profile", error.message, error.fix))
        needs = [*project_needs(clone, profile, notes), NEED_GH]
        findings += in_parallel(partial(self.need, need) for need in needs if need.required or with_warnings)
        findings.append(self.disk(clone.common, worker_home()))
        return list(dict.fromkeys(findings)) + [Finding("warn", "note", note) for note in notes]


def try_engine(name: str, scratch: Folder, cancel: Cancel, thorough: bool) -> Finding:
    engine, label, word = ENGINES[name], f"probe {name}", "probe-ok"
    command = "git --version > ran.txt"
    with_command = thorough and engine.runs_commands()
    prompt = f"Create a file probe.txt that holds the word {word}." if thorough else ONE_LINE_QUESTION
    prompt += f" Then run exactly this shell command: {command}" if with_command else ""
    try:
        with scratch_dialogue(engine, scratch, command) as dialogue:
            dialogue.ask(prompt, prompt, {}, cancel, lambda: None)
            root = dialogue.template.tree.path
            if thorough and word not in peek(root / "probe.txt"):
                return Finding("fail", label, " ".join(["it did not edit the file.", *dialogue.notes]), engine.remedy)
            if with_command and "git version" not in peek(root / "ran.txt").replace("\0", ""):
                detail = " ".join(["it did not run the command.", *dialogue.notes])
                return Finding("fail", label, detail, engine.remedy)
        return Finding("ok", label, "edited a file" + (" and ran a command" if with_command else ""))
    except EngineEnded as error:
        resets = f" (until {iso_time(error.verdict.reset_at)})" if error.verdict.kind == "limit" else ""
        fix = error.fix or ("wait for the reset" if resets else f"run {name} by hand to see why")
        return Finding("fail", label, error.message + resets, fix)
    except (CwError, OSError) as error:
        return Finding("fail", label, explain(error), f"run {name} by hand to see why")


# ==== 54. Stored state ====

FORMAT = 1  # of state.json and start.json. The Node worker's files have no number.
STATE_FIELDS: dict[str, type] = {
    "activeTaskId": str,
    "unconfirmed": dict,
    "lastRegistered": dict,
    "notReady": list,
    "outbox": list,
    "work": dict,
    "task": dict,
    "resting": dict,
    "repo": str,
    "base": str,
}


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


def salvage_outbox(path: Path) -> list[Json]:
    """The unsent outcomes of a state.json in which something else is wrong."""
    with suppress(ValueError):
        return list(filter(is_outcome_frame, as_list(as_dict(read_json(path)).get("outbox"))))
    return []


def read_state(folder: Folder) -> Json:
    """state.json, checked. Empty if there is none."""
    path = folder / "state.json"
    state = read_stored(path) or {}
    for name, kind in STATE_FIELDS.items():
        if not isinstance(state.get(name), (kind, type(None))):
            raise Damaged(path, f'"{name}" has the wrong type')
    if state and "outbox" not in state:  # the Node worker has room for one outcome
        state["outbox"] = list(filter(None, [as_dict(state.get("unconfirmed")).get("msg")]))
    try:
        if not all(map(is_outcome_frame, state.get("outbox") or ())):
            raise TypeError("an outcome names no task")
        if state.get("work"):
            Change.check_json(state["work"])
    except (LookupError, TypeError) as error:
        raise Damaged(path, f"its journal cannot be read ({error})") from None
    return state


def record_crash_before_engine(folder: Folder, about: Json) -> None:
    """No work is at stake, but a task whose setup kills us must not come back for ever."""
    task = Task(as_text(about.get("id")), as_text(about.get("key")), as_text(about.get("title")), "", "")
    outcome = Outcome(task._replace(attempt=int(as_number(about.get("attempt"))), engine=as_text(about.get("engine"))))
    outcome.status, outcome.error = "interrupted", CRASHED
    record_attempt(folder, outcome)


class Store:
    """state.json, for the process that holds the folder's lock."""

    def __init__(self, tree: Worktree, report: Callable[[str], None]) -> None:
        self.path = tree.folder / "state.json"
        unsent: list[Json] = []
        try:
            self.state = read_state(tree.folder)
        except Damaged as damage:
            unsent = salvage_outbox(self.path)
            report(damage.set_aside())
            self.state = {}
        # Without a journal, nothing says that the worktree's edits are not the only copy of some work.
        if not self.state and tree.path.exists() and tree.git.run("status", "--porcelain")[:2] != (0, b""):
            report(f"the worktree may hold work, so it was set aside as {tree.set_aside('unknown')}")
        self.state.setdefault("outbox", unsent)
        if self.state.get("task") and not self.state.get("work"):
            record_crash_before_engine(tree.folder, self.state["task"])
        self.state = {**dict.fromkeys(STATE_FIELDS), **self.state, "format": FORMAT, "engineGroup": None}
        self.state.update(repo=str(tree.clone.path), outbox=self.state["outbox"] or [], task=None, notReady=None)
        self.saved = ""

    def outcomes(self) -> list[Json]:
        """The unconfirmed frames that hold a result, which a decline does not."""
        return [frame for frame in self.state["outbox"] if frame["type"] != "task.decline"]

    def save(self, **changes: object) -> None:
        state = self.state
        state.update(changes)
        outcomes = self.outcomes()
        state["unconfirmed"] = {"taskId": outcomes[-1]["taskId"], "msg": outcomes[-1]} if outcomes else None
        if (text := json.dumps(state)) != self.saved:
            write_atomic(self.path, encode(text + "\n"))
            self.saved = text

    def try_to_save(self, **changes: object) -> None:
        """On a full disk the state lives on in memory, until a later try succeeds."""
        with suppress(OSError):
            self.save(**changes)

    def journal(self, entry: Json | None) -> None:
        try:
            self.save(work=entry)
        except OSError as error:
            raise Sick(f"cannot write the journal: {explain(error)}", "free some disk space") from None


def pid_in(folder: Folder) -> int:
    text = peek(folder / "worker.pid", 20).strip()
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else 0


def agent_lock(folder: Folder) -> FileLock:
    return FileLock(folder / "worker.lock")


def running_as(folder: Folder) -> str:
    """ "cw", "node" or nothing. A pid alone proves nothing: it may be another program's by now."""
    if agent_lock(folder).is_held():
        return "cw"
    return "node" if (pid := pid_in(folder)) and SYSTEM.is_node_worker(pid) else ""


# ==== 55. Settings ====

DEFAULT_ENGINE_TIMEOUT_MIN, DEFAULT_STALL_TIMEOUT_MIN = 90, 30
REMEMBERED_VARIABLES = (
    *("CORTEX_SETUP_CMD", "CORTEX_TEST_CMD", "CORTEX_GH_BIN", "CORTEX_SKIP_READINESS"),
    *(f"CORTEX_{name.upper()}_{setting}" for name, engine in ENGINES.items() for setting in engine.variables),
)


class Settings(NamedTuple):
    """start.json. Its keys are these names in camel case."""

    agent_id: str
    repo: str
    hub: str
    engines: Sequence[str] = tuple(ENGINES)
    capabilities: Sequence[str] = ()
    engine_timeout_min: float = DEFAULT_ENGINE_TIMEOUT_MIN
    env: Mapping[str, str] = {}
    api_key: str = ""  # only one that was given by flag or variable
    stall_timeout_min: float = DEFAULT_STALL_TIMEOUT_MIN
    repair_rounds: int | None = None
    once: bool = False
    idle_exit_min: float = 0
    ephemeral: bool = False
    key_borrowed: bool = False  # api_key was not given for this agent, but taken from another

    @property
    def folder(self) -> Folder:
        return Folder(clean_name(self.agent_id))

    @property
    def timeouts(self) -> Timeouts:
        return Timeouts(self.engine_timeout_min * 60, self.stall_timeout_min * 60)

    def to_json(self) -> Json:
        stored = {camel_case(name): value for name, value in self._asdict().items()}
        if not self.api_key or self.ephemeral:
            del stored["apiKey"]
        return {**stored, "format": FORMAT}

    @staticmethod
    def from_json(data: Json) -> Settings:
        """Raises ValueError, naming the field."""
        checks: dict[str, Callable[[Any], object]] = {
            **dict.fromkeys(("agent_id", "repo", "hub"), as_text),
            "engines": lambda value: value and is_list_of("|".join(ENGINES), value),
            "capabilities": partial(is_list_of, r"(?s).*"),
            "engine_timeout_min": as_number,
            "env": lambda value: isinstance(value, dict) and is_list_of(r"[^\0]*", list(value.values())),
            "api_key": lambda value: isinstance(value, str),
            "stall_timeout_min": as_number,
            "repair_rounds": lambda value: value is None or PROFILE_KEYS["repairRounds"][1](value),
            "idle_exit_min": lambda value: value == 0 or as_number(value),
            **dict.fromkeys(("once", "ephemeral", "key_borrowed"), IS_SWITCH[1]),
        }
        values = {name: data[camel_case(name)] for name in checks if camel_case(name) in data}
        for name, check in checks.items():
            if not check(values[name]) if name in values else name in Settings._fields[:6]:
                raise ValueError(f'"{camel_case(name)}" is missing or wrong')
        return Settings(**values)


def camel_case(name: str) -> str:
    first, *others = name.split("_")
    return first + "".join(map(str.capitalize, others))


def read_settings(folder: Folder) -> Settings | None:
    data = read_stored(folder / "start.json")
    try:
        settings = None if data is None else Settings.from_json(data)
    except ValueError as error:
        raise Damaged(folder / "start.json", error) from None
    SECRETS.add_hub_key(settings.api_key if settings else "", "a hub key")
    return settings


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


# ==== 56. Hub frames ====

FINAL_CLOSES = {
    4000: ("another worker on this machine took over this agent's id", "run one worker for each id"),
    4001: ("the hub got no key or no agent id", "check that no proxy strips the query from /ws/conductor"),
    4003: ("the hub does not accept this key for this project", "give a key of this repository's project"),
    4009: ("this agent id is in use on another machine", "choose another: `cw start NAME`"),
}


def open_hub_socket(hub: str, key: str, agent_id: str) -> WebSocket:
    """Raises Refused if it is the hub that says no. A CDN's or a proxy's refusal may pass."""
    from urllib.parse import urlencode

    query = urlencode({"apiKey": key, "agentId": agent_id, "hostname": hostname(), "protocol": 2})
    try:
        return WebSocket(f"{hub}/ws/conductor?{query}", {"Authorization": f"Bearer {key}"})
    except Rejected as answer:
        page = "html" in answer.headers.get("content-type", "") or b"<html" in answer.body.lower()
        if answer.status == 401 and not page and "basic" not in answer.headers.get("www-authenticate", "").lower():
            fix = "give a valid key with CORTEX_API_KEY or --api-key"
            raise Refused("the hub refused the key (HTTP 401)", fix) from None
        if answer.status in (401, 403):
            problem = f"a CDN or proxy in front of the hub refused the connection (HTTP {answer.status})"
            raise CwError(problem, f"have it let /ws/conductor through for the user agent {USER_AGENT}") from None
        if 300 <= answer.status < 400:
            target = re.sub(r"\?.*", "", answer.headers.get("location", ""))
            raise CwError(f"the hub's address redirects to {target}", "give --hub the final address") from None
        raise CwError(f"the hub answered HTTP {answer.status}", "check the address, or wait for the hub") from None


def refusal_for(closed: Closed) -> CwError:
    if closed.code not in FINAL_CLOSES:
        return CwError(f"the hub {closed.message}")
    cause, fix = FINAL_CLOSES[closed.code]
    return Refused(f"{cause}: {closed.message}", fix)


def parse_frame(data: bytes, cut: bool) -> Json:
    """A frame as an object. An offer that cannot be read must still be answered, or it would be held for a day."""
    try:
        if cut:
            raise ValueError(f"it is larger than the limit of {size_text(FRAME_LIMIT)}")
        return parse_json(data)
    except ValueError as error:
        start = decode(data[: 4 * KIB])
        offered = re.search(r'"task\.(?:assigned|resumed)"', start) and re.search(
            r'"(?:id|taskId)": ?"([\w-]+)"', start
        )
        return {"type": "unreadable", "why": str(error), "taskId": offered[1] if offered else None}


def parse_task(data: Json, resumed: bool) -> Task:
    context, route, handoff = (as_dict(data.get(name)) for name in ("context", "route", "handoff"))
    reviews = [
        Review(*(as_text(as_dict(item).get(name)) for name in Review._fields)) for item in as_list(data.get("reviews"))
    ]
    return Task(
        *(as_text(data.get(name)) for name in ("id", "key", "title", "branch", "baseBranch")),  # type: ignore[arg-type]
    )._replace(
        attempt=int(as_number(data.get("attempt"))) or 1,
        description=as_text(data.get("description")),
        files=list(filter(None, map(as_text, as_list(data.get("files"))))),
        engine=as_text(route.get("executor")),
        model=as_text(route.get("model")),
        effort=as_text(route.get("effort")),
        reviews=reviews,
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
        "repo": strip_credentials(clone.origin),
        "capabilities": settings.capabilities,
        "engines": [
            {"executor": name, "models": ENGINES[name].models(), "defaultModel": ENGINES[name].default_model() or None}
            for name in engines
        ],
        "defaultExecutor": next(iter(engines), None),
    }


def decline_frame(task_id: str, attempt: int | None, reason: str) -> Json:
    return {"type": "task.decline", "taskId": task_id, "reason": public(reason), "attempt": attempt}


def outcome_frame(outcome: Outcome) -> Json:
    task = outcome.task
    about = {"taskId": task.id, "attempt": task.attempt}
    if outcome.status == "handoff":
        return {
            "type": "task.quota_exhausted",
            **about,
            "executor": task.engine,
            "model": task.model or "*",
            "modelScope": outcome.scope,
            "resetAt": iso_time(outcome.reset_at),
            "raw": public(outcome.error)[:500],
            "handoff": {
                "branch": outcome.branch or task.branch,
                "commit": outcome.commit or None,
                "note": public(outcome.handoff_note),
            },
        }
    if outcome.status not in ("completed", "review", "failed"):
        return decline_frame(task.id, task.attempt, "busy")
    error = "" if outcome.status == "completed" else outcome.full_error()
    texts = {"summary": outcome.full_summary() or error or "Done.", "testOutput": outcome.test_output, "error": error}
    names = {
        "branch": outcome.branch,
        "commit": outcome.commit,
        "prUrl": outcome.pull_url,
        "compareUrl": outcome.compare_url,
    }
    result: Json = {name: text for name, text in {**map_text(texts, public), **names}.items() if text}
    return {
        "type": "task.complete",
        **about,
        "status": outcome.status,
        "result": {**result, "usage": outcome.task_usage.to_json()},
    }


# ==== 57. Hub link ====

PROBE_EVERY_S = 10.0
SILENCE_LIMIT_S = 25.0
RECONNECT_WAIT_S, RECONNECT_WAIT_LIMIT_S = 1.0, 60.0
BROADCASTS = r"welcome|task\.(?:accepted|progress|completed|comment)|agent\.\w+"

Post = Callable[[Callable[[], object]], None]


class LinkHandler:
    """What a link tells its user."""

    def link_opened(self) -> None: ...

    def link_alive(self) -> None: ...

    def link_lost(self, error: Exception) -> None: ...

    def frame_received(self, kind: str, frame: Json) -> None: ...


class Link:
    """Keeps a socket to the hub. Its own thread only reads; all else happens in the worker's loop.

    The hub acknowledges nothing and its gateway answers pings by itself. So a message to ourselves is
    both the test of a live link and the proof that the hub has read all that was sent before it.
    """

    def __init__(self, settings: Settings, key: str, post: Post, handler: LinkHandler) -> None:
        self.open = partial(open_hub_socket, settings.hub, key, settings.agent_id)
        self.agent_id, self.post, self.handler = settings.agent_id, post, handler
        self.socket: WebSocket | None = None
        self.registered = self.echoes = self.closed = False
        self.awaited: list[tuple[str, Callable[[], object] | None]] = []  # what each answer will prove
        self.alive_at = self.probed_at = 0.0
        self.dropped_for = ""
        self.wait, self.retry_now = RECONNECT_WAIT_S, threading.Event()
        self.backlog = threading.Semaphore(8)  # a flood of frames must not pile up in memory

    def read_for_ever(self) -> None:
        while not self.closed:
            try:
                socket = self.open()
                self.post(partial(self._opened, socket))
                while True:
                    data, cut = socket.receive()
                    self.backlog.acquire()
                    self.post(partial(self._received, parse_frame(data, cut) if data or cut else {}))
                    del data
            except Exception as error:
                cause = refusal_for(error) if isinstance(error, Closed) else error
                self.post(partial(self._lost, cause))
                if isinstance(cause, Refused):
                    return
            wait, self.wait = self.wait, min(self.wait * 2, RECONNECT_WAIT_LIMIT_S)
            self.retry_now.wait(wait * (0.8 + 0.4 * os.urandom(1)[0] / 255))
            self.retry_now.clear()

    def _opened(self, socket: WebSocket) -> None:
        self.socket, self.dropped_for = socket, ""
        self.alive_at = self.probed_at = time.monotonic()
        self.handler.link_opened()

    def _lost(self, error: Exception) -> None:
        if self.socket:
            self.socket.sock.close()
        self.socket, self.registered, self.awaited = None, False, []
        if not self.closed:
            self.handler.link_lost(CwError(self.dropped_for) if self.dropped_for else error)
        self.dropped_for = ""

    def _received(self, frame: Json) -> None:
        self.backlog.release()
        kind = as_text(frame.get("type"))
        if self.registered and not self.echoes:
            self._heard()
        if kind == "registered":
            self.registered, self.wait = True, RECONNECT_WAIT_S
            self._proven("registered")
        if kind == "message":
            if frame.get("from") == self.agent_id and self._proven(as_text(frame.get("content"))):
                self.echoes = True
        elif frame and not re.fullmatch(BROADCASTS, kind):
            self.handler.frame_received(kind, frame)

    def _heard(self) -> None:
        self.alive_at = time.monotonic()
        self.handler.link_alive()

    def _proven(self, token: str) -> bool:
        tokens = [awaited for awaited, _ in self.awaited]
        if token not in tokens:
            return False
        done, self.awaited = self.awaited[: tokens.index(token) + 1], self.awaited[tokens.index(token) + 1 :]
        self._heard()
        for _, proven in done:
            if proven:
                proven()
        return True

    def send(self, frame: Json) -> None:
        if self.socket:
            self.socket.send(encode(json.dumps(frame, ensure_ascii=False)))

    def register(self, frame: Json) -> None:
        """Its answer proves as much as an echo, also on a hub that has none."""
        self.awaited.append(("registered", None))
        self.send(frame)

    def confirm(self, proven: Callable[[], object] | None = None) -> None:
        """Call `proven` once the hub has read everything sent so far."""
        if self.socket:
            token = f"cw-echo-{os.urandom(6).hex()}"
            self.awaited = [item for item in self.awaited[:-4] if item[1] or item[0] == "registered"] + self.awaited[
                -4:
            ]
            self.awaited.append((token, proven))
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
        self.wait = RECONNECT_WAIT_S
        self.retry_now.set()
        if self.socket:
            self.dropped_for = why
            hang_up(self.socket.sock)

    def close(self) -> None:
        self.closed = True
        self.retry_now.set()
        if self.socket:
            self.socket.say_goodbye()
            hang_up(self.socket.sock)


# ==== 58. MCP relay ====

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

        self.address, self.key, self.token = Address.of(f"{hub}/mcp"), key, ""
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.slots = threading.Semaphore(32)
        in_thread(self._accept)

    def admit(self) -> McpAccess:
        """Make a token for one task. The one before stops working."""
        self.token = f"sk_ctx_relay_{os.urandom(16).hex()}"  # in a shape that is masked
        return McpAccess(f"http://127.0.0.1:{self.listener.getsockname()[1]}/mcp", self.token)

    def close(self) -> None:
        self.token = ""
        hang_up(self.listener)
        self.listener.close()

    def _accept(self) -> None:
        while self.slots.acquire() and self.listener.fileno() >= 0:
            try:
                in_thread(partial(self._serve, self.listener.accept()[0]))
            except (OSError, Sick):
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


# ==== 59. The hub's project ====

PROJECT_WAITS_S = (0.5, 3.0)
UNKNOWN_REPOSITORY_FIX = "set the project's git URL on the hub to this origin's, or start the agent in the right clone"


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


def unknown_repository(origin: str) -> str:
    return f"the hub knows no project for {strip_credentials(origin)}, so its tasks would be another repository's"


class ProjectCheck:
    """Keeps an agent whose key cw found by itself from doing one project's tasks in another's repository."""

    def __init__(self, settings: Settings, key: str, clone: Clone) -> None:
        self.settings = settings
        self.key = key
        self.clone = clone
        self.key_was_given = bool(settings.api_key) and not settings.key_borrowed
        self.known: bool | None = None  # None until the hub has been asked
        self.due_at = 0.0

    @property
    def is_pending(self) -> bool:
        return self.known is None and not self.key_was_given

    def obstacles(self) -> list[str]:
        if self.known is not False or self.key_was_given:
            return []
        return [f"{unknown_repository(self.clone.origin)}; {UNKNOWN_REPOSITORY_FIX}, or give the key yourself"]

    def ask(self, project: str) -> bool:
        """Runs in a thread. `project` is the one under which the hub has registered us."""
        if not project:
            return False
        known = None
        for wait in (0.0, *(() if self.key_was_given else PROJECT_WAITS_S)):
            time.sleep(wait)
            with suppress(CwError):
                known = hub_knows_repository(self.settings.hub, self.key, self.clone.origin)
                break
        if known is None:
            return not (self.settings.key_borrowed and self._is_another_repositorys(project))
        return known

    def _is_another_repositorys(self, project: str) -> bool:
        """Where the hub cannot tell, this machine's other agents may."""
        origins = set()
        for folder in all_folders():
            with suppress(CwError):
                other = read_settings(folder)
                registered = as_dict(read_state(folder).get("lastRegistered"))
                if other and not other.key_borrowed and registered.get("projectId") == project:
                    origins.add(Clone(Path(other.repo)).origin)
        names = {repository_name(origin) for origin in origins}
        return bool(names) and repository_name(self.clone.origin) not in names


# ==== 60. Readiness ====

READINESS_EVERY_S = 60.0
LOGIN_RETRY_S, LOGIN_RETRY_LIMIT_S = 30.0, 3600.0


class Readiness:
    """What this machine can do now. `look` runs in a thread; the rest belongs to the worker's loop."""

    def __init__(self, settings: Settings, tree: Worktree) -> None:
        self.wanted, self.tree, self.cancel = settings.engines, tree, Cancel()
        self.off = os.environ.get("CORTEX_SKIP_READINESS") == "1"
        self.known, self.looking, self.due_at = self.off, False, 0.0
        self.installed = installed_engines(self.wanted)
        self.problems: list[str] = []
        self.unusable: dict[str, str] = {}  # by engine: why, and the remedy
        # Engines whose key the server refused, which a local check cannot see: next try, and the wait after it.
        self.refused: dict[str, tuple[float, float]] = {}
        self.started_once: set[str] = set()  # signed in, by a check that is too heavy to repeat every minute

    @property
    def engines(self) -> list[str]:
        return [name for name in self.installed if name not in self.unusable]

    def obstacles(self) -> list[str]:
        if self.engines:
            return self.problems
        lacking = [f"{name}: {why}" for name, why in self.unusable.items()]
        return self.problems + (lacking or [f"engines: none of {', '.join(self.wanted)} is installed"])

    def was_refused(self, engine: str, why: str) -> None:
        self.unusable[engine] = why.removeprefix(f"{engine} is ").removeprefix(f"{engine} ")
        self.refused[engine] = (time.monotonic() + LOGIN_RETRY_S, LOGIN_RETRY_S)
        self.started_once.discard(engine)

    def is_due(self) -> bool:
        return not self.looking and time.monotonic() >= min([self.due_at, *(at for at, _ in self.refused.values())])

    def look(self) -> Callable[[], None]:
        """Probe. Returns the action that records the result."""
        prober = Prober(self.tree.clone.path, self.cancel)
        installed, problems, unusable, retried = self.installed, [], {}, {}
        heavy: set[str] = set()
        try:
            installed = installed_engines(self.wanted)
            if not self.off:
                checked = [name for name in installed if name not in self.started_once]
                jobs = [partial(prober.engine_login, name) for name in checked]
                project, *logins = in_parallel([partial(prober.project, self.tree.clone, False), *jobs])
                problems = [f"{found.name}: {found.detail}; {found.fix}" for found in project if found.level == "fail"]
                unusable = {name: f"{f.detail}; {f.fix}" for name, f in zip(checked, logins) if f.level != "ok"}
                heavy = {name for name in checked if ENGINES[name].starts_to_check and name not in unusable}
            for name, (due_at, _) in list(self.refused.items()):
                if time.monotonic() >= due_at:
                    scratch = probe_folder(self.tree.folder, name)
                    found = None if name in unusable else try_engine(name, scratch, self.cancel, thorough=False)
                    retried[name] = bool(found and found.level == "ok")
        except Exception as error:  # a probe that breaks is a problem, not a pass
            problems = [f"readiness: {explain(error)}"]
            retried = dict.fromkeys(self.refused, False)

        def record() -> None:
            for name, works in retried.items():
                wait = min(self.refused.pop(name)[1] * 2, LOGIN_RETRY_LIMIT_S)
                self.refused.update({} if works else {name: (time.monotonic() + wait, wait)})
            self.unusable = {**{name: self.unusable[name] for name in self.refused}, **unusable}
            self.installed, self.problems, self.known, self.looking = installed, problems, True, False
            self.started_once |= heavy
            self.due_at = time.monotonic() + READINESS_EVERY_S

        return record


# ==== 61. Reporting to the hub ====

PROGRESS_EVERY_S = 5.0
HEARTBEAT_EVERY_S = 60.0


class Progress:
    """One attempt's lines, in batches, and the heartbeat that renews its lease."""

    def __init__(self, link: Link, attempt: Attempt) -> None:
        self.link, self.task_id, self.transcript = link, attempt.task.id, attempt.transcript
        self.sent_at, self.began = -math.inf, time.monotonic()

    def send_if_due(self) -> None:
        now, transcript = time.monotonic(), self.transcript
        if transcript.news and now - self.sent_at >= PROGRESS_EVERY_S:
            self.flush()
        elif now - max(self.sent_at, self.began) >= HEARTBEAT_EVERY_S:
            quiet, doing = now - transcript.active_at, one_line(transcript.relative(transcript.doing), 200)
            self._send(f"{doing or 'working'} (quiet for {span_text(quiet)})", idleMs=int(quiet * 1000))

    def flush(self) -> None:
        lines, dropped = self.transcript.take_news()
        while sum(len(line) + 1 for line in lines) > 2000:
            lines, dropped = lines[1:], dropped + 1
        if lines:
            self._send("\n".join([f"({dropped} earlier lines not shown)"] * bool(dropped) + lines))

    def _send(self, message: str, **more: int) -> None:
        self.sent_at = time.monotonic()
        self.link.send({"type": "task.progress", "taskId": self.task_id, "message": public(message), **more})


class Outbox:
    """Outcomes and declines stay in state.json, and are sent again, until the hub has shown that it has them."""

    def __init__(self, store: Store, link: Link) -> None:
        self.frames: list[Json] = store.state["outbox"]
        self.link = link
        self.last: Json = {}

    def send(self, frames: Sequence[Json]) -> None:
        sent = list(frames)

        def settle() -> None:
            self.frames[:] = [frame for frame in self.frames if frame not in sent]

        for frame in sent:
            self.last = frame
            # The hub takes a reset time that has passed, as in a late delivery, for an hour from now.
            soonest = (
                {"resetAt": max(as_text(frame["resetAt"]), iso_time(time.time() + 60))} if "resetAt" in frame else {}
            )
            self.link.send({**frame, **soonest})
        if sent:
            self.link.confirm(settle)

    def ended(self, task: Task) -> Json | None:
        """The outcome that this very attempt already has."""
        same = (frame for frame in (*self.frames, self.last) if frame.get("taskId") == task.id)
        return next((frame for frame in same if frame.get("attempt") == task.attempt), None)


# ==== 62. Upkeep ====

LOOK_EVERY_S = 300.0
SICK_RETRY_S = 2.0
UNFIT_REST_S = 600.0


class Upkeep:
    """What an agent does with its worktree between tasks: recovery, pushing kept work, and setup ahead.

    Each runs in a thread. Their trips to the disk and the origin also show whether a sick machine is well again.
    """

    def __init__(self, ahead: Ahead, store: Store, log: Log, post: Post) -> None:
        self.ahead, self.tree, self.store, self.log, self.post = ahead, ahead.tree, store, log, post
        self.chore: Cancel | None = None  # while one runs, no task can
        self.recovery_due = self.pushing_due = True
        self.sick, self.sick_wait, self.look_at = "", SICK_RETRY_S, 0.0
        self.unfit = ""  # why no task can be done here
        self.unfit_at = ""  # on this commit of the base
        self.unfit_until = 0.0

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self.unfit_until

    def obstacles(self) -> list[str]:
        return list(filter(None, [self.sick, self.unfit if self.is_resting else ""]))

    def rest(self, why: str, base: str) -> None:
        """Setup is never run to see whether it works again: it may start services, or cost much."""
        self.unfit = why
        self.unfit_at = base
        self.unfit_until = time.monotonic() + UNFIT_REST_S

    def start_chore(self, leaving: bool) -> bool:
        """Returns whether the worktree is taken by a chore."""
        state = self.store.state
        if self.chore:
            return True
        if self.recovery_due and time.monotonic() >= self.look_at:
            self._start(lambda cancel: recover(self.tree, state["work"], self.log.info, cancel), self._recovered)
        elif self.pushing_due and not (leaving or self.recovery_due or self.sick or state["activeTaskId"]):
            self.pushing_due = False
            self._start(lambda cancel: push_stranded(self.tree, cancel, self.log.info), lambda _: None)
        return bool(self.chore)

    def _start(self, job: Callable[[Cancel], None], done: Callable[[Exception | None], None]) -> None:
        cancel = self.chore = Cancel()
        kept = 1

        def work() -> None:
            nonlocal kept
            self.ahead.stop()
            job(cancel)
            kept = len(list_kept(self.tree.folder, self.tree.clone.path))

        def finish(error: Exception | None) -> None:
            self.chore = None
            done(error)
            self.store.try_to_save(kept=kept)

        in_background(work, lambda error: self.post(partial(finish, error)))

    def _recovered(self, error: Exception | None) -> None:
        if error:
            self.fall_sick(f"cannot save the work in {self.tree.path}: {explain(error)}")
        else:
            self.recovery_due, self.store.state["work"] = False, None

    def fall_sick(self, why: str) -> None:
        self.sick, self.look_at = why, time.monotonic() + self.sick_wait
        self.sick_wait = min(self.sick_wait * 2, READINESS_EVERY_S)

    def look_if_due(self) -> None:
        if time.monotonic() >= self.look_at and not self.recovery_due and not self.ahead.running:
            self.look_at = math.inf
            base = self.store.state["base"] or ""
            self.ahead.begin(base, self._at_tip, lambda error: self.post(partial(self._looked, error)))

    def _at_tip(self, tip: str, cancel: Cancel) -> bool:
        git = self.tree.remote_git
        if tip != self.unfit_at:
            self.unfit_until = 0.0
        if self.sick:
            check_push(git, tip, cancel)
        elif tip == self.ahead.tip:  # on a task's path git's own upkeep is off; here it holds nothing up
            usual = f"gc.auto={self.tree.config.get('gc.auto', 6700)}"
            options = settings_as_options([usual, "gc.autoDetach=false", "gc.worktreePruneExpire=never"])
            git.run(*options, "gc", "--auto", "--quiet", hooks=True, cancel=cancel, low_priority=True)
        return not self.is_resting

    def _looked(self, error: Exception | None) -> None:
        if isinstance(error, Cancelled):
            self.look_at = min(self.look_at, time.monotonic())
        elif isinstance(error, (Sick, OSError, GitError)):
            self.fall_sick(explain(error))
        else:
            if error:
                self.log.info(f"nothing was set up ahead: {explain(error)}")
            self.pushing_due = self.pushing_due or bool(self.sick and self.store.state.get("kept"))
            pause = min(LOOK_EVERY_S, READINESS_EVERY_S) if self.is_resting else LOOK_EVERY_S
            self.sick, self.sick_wait, self.look_at = "", SICK_RETRY_S, time.monotonic() + pause
            SYSTEM.release_memory()


# ==== 63. Worker loop ====

TICK_S = 1.0
GOODBYE_WAIT_S = 5.0
RECLAIM_AFTER_S = 25 * 60.0  # a hub gives a silent worker's task away after 30 minutes
# Ways of leaving, from the least urgent to the most. A later request can only hasten an earlier one.
LEAVING = ("", "reload", "drain-restart", "done", "drain", "restart", "stop")


class Worker(Observer, LinkHandler):
    """One agent. Events from every thread meet in one queue, and only this loop writes state.json."""

    def __init__(self, settings: Settings, key: str, tree: Worktree, store: Store, log: Log) -> None:
        import queue

        self.settings, self.tree, self.store, self.state, self.log = settings, tree, store, store.state, log
        self.events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self.post = self.events.put
        self.link = Link(settings, key, self.post, self)
        self.outbox, self.relay = Outbox(store, self.link), McpRelay(settings.hub, key)
        self.readiness, self.ahead = Readiness(settings, tree), Ahead(tree, settings.timeouts.engine)
        self.upkeep, self._save = Upkeep(self.ahead, store, log, self.post), store.try_to_save
        self.project = ProjectCheck(settings, key, tree.clone)
        self.offer: Task | None = None
        self.attempt: Attempt | None = None
        self.progress: Progress | None = None
        self.doubted = False  # the hub has not yet confirmed, on this link, that the task is ours
        self.revoked = self.taken_away = False  # the running task is ours no more; and that happened unseen
        self.heard_at = self.clock = time.time()
        self.idle_since = self.ticked_at = time.monotonic()
        self.told_state = self.told_engines = ""
        self.leaving, self.leave_by, self.finished = "", math.inf, False
        self.goodbye: WebSocket | None = None  # the socket on which it was said
        self.refusal: Refused | None = None
        self.state.update(
            pid=os.getpid(), version=__version__, link="connecting", linkError=None, refused=None, leaving=None
        )
        self.state["repositoryKnown"] = None

    def run(self) -> str:
        """Work until told to leave. Returns the way of leaving, or raises the hub's refusal."""
        self._save()
        in_thread(self.link.read_for_ever)
        try:
            while not self.finished:
                self._handle(self._next_event())
                self._handle(self._advance)
        finally:
            self.readiness.cancel.set("leaving")
            self.link.close()
            self.relay.close()
            self.ahead.stop()
            with suppress(CwError, OSError):
                if not self.state["work"]:
                    self.tree.release()
            wait_until(lambda: not SYSTEM.children, END_GRACE_S + 1)
            self.tree.owner.end_all()
            self._save(link=None, task=None, notReady=None)
        if self.refusal:
            self._save(refused=one_line(str(self.refusal), 400))
            raise self.refusal
        return self.leaving

    def _next_event(self) -> Callable[[], object]:
        import queue

        wait = self.ticked_at + (TICK_S if self.attempt or self.leaving else 2 * TICK_S) - time.monotonic()
        with suppress(queue.Empty):
            if wait > 0:
                return self.events.get(timeout=wait)
        return self._tick

    def _handle(self, event: Callable[[], object]) -> None:
        try:
            event()
        except Exception as error:  # a worker must outlive whatever one event does
            self.log.write("ERROR", explain(error))

    def _tick(self) -> None:
        now, clock = time.monotonic(), time.time()
        if max(clock - self.clock, now - self.ticked_at) > 2 * TICK_S + PROBE_EVERY_S:
            self.link.drop("the machine slept, or its clock jumped")
        self.ticked_at, self.clock = now, clock
        self.link.tick()
        self.read_request()
        idle_limit = self.settings.idle_exit_min * 60
        if idle_limit and not (self.attempt or self.offer or self.leaving) and now - self.idle_since > idle_limit:
            self.leave("done", f"idle for {span_text(idle_limit)}")
        self._save()

    # -- The hub --

    def link_opened(self) -> None:
        self.doubted = bool(self.state["activeTaskId"])
        self.outbox.send(self.outbox.frames)  # first, or registering would charge their tasks a failure
        self.told_state = "" if self.outbox.frames else "idle"
        if self._wanted_state() == "busy":
            self._tell("busy")
        self._register()
        self.link.confirm()

    def _register(self) -> None:
        frame = register_frame(self.settings, self.tree.clone, self.readiness.engines)
        active = self.state["activeTaskId"]
        self.told_engines = self._engine_summary()
        self.link.register({**frame, **({"activeTaskId": active} if active else {})})

    def _engine_summary(self) -> str:
        return repr([(name, ENGINES[name].models()) for name in self.readiness.engines])

    def link_alive(self) -> None:
        if not self.doubted:
            self.heard_at = time.time()

    def link_lost(self, error: Exception) -> None:
        self.offer, self.doubted = None, bool(self.state["activeTaskId"])  # the hub requeues an offer for free
        if isinstance(error, Refused):
            self.refusal = error
            self.leave("stop", error.message)
        elif (why := one_line(explain(error), 400)) != self.state["linkError"]:
            self.log.warn(f"{why}; trying again")
            self._save(link="reconnecting", linkError=why)

    def frame_received(self, kind: str, frame: Json) -> None:
        task_id = as_text(frame.get("taskId"))
        if kind == "registered":
            project, version = as_text(frame.get("projectId")) or None, as_text(frame.get("hubVersion"))
            if self.state["link"] != "connected":
                engines = ", ".join(self.readiness.engines) or "no engine"
                self.log.info(f"registered as {self.settings.agent_id} with {engines}; project {project or 'none'}")
            registered = {"projectId": project, "hubVersion": version, "at": iso_time(time.time())}
            self._save(lastRegistered=registered, link="connected", linkError=None)
        elif kind in ("task.assigned", "task.resumed") and as_text(as_dict(frame.get("task")).get("id")):
            self._offered(parse_task(frame["task"], kind == "task.resumed"))
        elif kind == "task.revoked" and task_id:
            self._revoke(task_id, as_text(frame.get("reason")))
        elif kind == "unreadable" and task_id:
            self._decline(task_id, None, f"cw cannot read this task: {frame['why']}")
        else:
            detail = as_text(frame.get("why") or frame.get("message"))
            self.log.warn(f"skipped a frame of type {kind or 'none'!r:.60}" + (f": {detail}" if detail else ""))

    def _offered(self, task: Task) -> None:
        held = self.attempt.task if self.attempt and not self.revoked else None
        if not re.fullmatch(TASK_ID, task.id):
            self._decline(task.id, task.attempt, "its id is not 1 to 128 letters, digits, _ or -")
        elif held and (held.id, held.attempt) == (task.id, task.attempt):
            self.doubted, self.heard_at = False, time.time()
            self.link.send({"type": "task.accept", "taskId": task.id})
        elif ended := self.outbox.ended(task):
            self.outbox.send([ended])
        elif (held and held.id != task.id) or (self.offer and self.offer.id != task.id):
            self._decline(task.id, task.attempt, "busy")
        else:
            if held:  # we missed the revoke that came before this newer attempt
                self._revoke(held.id, "reassigned")
            self.offer = task
            self.doubted = self.doubted and bool(self.attempt)
            self.upkeep.pushing_due = self.upkeep.pushing_due and not task.resumed

    def _revoke(self, task_id: str, reason: str) -> None:
        if self.offer and self.offer.id == task_id:
            self.offer = None
        if self.state["activeTaskId"] == task_id:
            self.log.info(f"task {task_id}: revoked ({reason})")
            self.state["activeTaskId"], self.told_state = None, ""
            if self.attempt:
                self.revoked, self.taken_away = True, self.doubted
                self.attempt.interrupt("revoked")
            else:
                self.doubted, self.upkeep.pushing_due = False, True

    def _decline(self, task_id: str, attempt: int | None, reason: str) -> None:
        self.log.info(f"task {task_id}: declined ({reason})")
        self._report(decline_frame(task_id, attempt, reason))

    def _report(self, frame: Json) -> None:
        """On disk first, if the disk allows. One with no attempt is sent once, as it could hit a later one."""
        if self.state["activeTaskId"] == frame["taskId"]:
            self.state["activeTaskId"], self.doubted = None, False
        self.outbox.frames += [frame] if frame["attempt"] else []
        self._save()
        self.outbox.send([frame])
        self.told_state = "busy" if frame.get("reason") == "busy" else ""
        self.leave_by = math.inf
        if len(self.outbox.frames) > 10 and self.link.registered and not self.link.echoes:
            self._register()

    def _obstacles(self) -> list[str]:
        return [*self.project.obstacles(), *self.upkeep.obstacles(), *self.readiness.obstacles()]

    def _wanted_state(self) -> str:
        occupied = self.attempt and not self.revoked
        return "busy" if occupied or self.leaving or self.project.is_pending or self._obstacles() else "idle"

    def _tell(self, state: str) -> None:
        if state != self.told_state and self.link.socket:
            self.told_state = state
            self.link.send({"type": "status.update", "state": state})

    # -- What to do next --

    def _advance(self) -> None:
        if self.link.socket and self.told_engines != self._engine_summary():
            self._register()
        if self.offer and (self.leaving or self._obstacles()):
            offer, self.offer = self.offer, None
            self._decline(offer.id, offer.attempt, "busy")
        if self.progress and not self.revoked:
            self.progress.send_if_due()
        if not self.attempt and not self.upkeep.start_chore(bool(self.leaving)):
            if self.leaving:
                self._say_goodbye()
            elif not self.offer:
                self.upkeep.look_if_due()
            elif self.readiness.known and not self.upkeep.recovery_due and not self.project.is_pending:
                self._take(self.offer)
        if self.link.registered and time.monotonic() >= self.project.due_at and not self.leaving:
            self.project.due_at = math.inf
            registered_as = as_text(self.state["lastRegistered"]["projectId"])
            in_thread(lambda: self.post(partial(self._project_checked, self.project.ask(registered_as))))
        if self.readiness.is_due() and not self.leaving:
            self.readiness.looking = True
            in_thread(lambda: self.post(self.readiness.look()))
        self._show_readiness()
        self._tell(self._wanted_state())

    def _project_checked(self, known: bool) -> None:
        self.project.known = known
        if self.project.obstacles():
            self.project.due_at = time.monotonic() + READINESS_EVERY_S
            self._register()  # the hub matches a repository only then, and the project may have been made since
        elif not known:
            self.log.warn(f"{unknown_repository(self.tree.clone.origin)}; {UNKNOWN_REPOSITORY_FIX}")
        self._show_readiness()
        self._save(repositoryKnown=known)

    def _show_readiness(self) -> None:
        obstacles = [one_line(text, 600) for text in self._obstacles()] or None
        signed_out = {name: one_line(why, 300) for name, why in self.readiness.unusable.items()}
        if (obstacles, signed_out) != (self.state["notReady"], self.state.get("signedOut") or {}):
            reasons = obstacles or [f"{name}: {why}" for name, why in signed_out.items()]
            self.log.info("; ".join(["not ready" if obstacles else "ready", *reasons]))
            self._save(notReady=obstacles, signedOut=signed_out)

    # -- The task --

    def _take(self, task: Task) -> None:
        self.offer, usable = None, self.readiness.engines
        engine = task.engine or usable[0]
        if engine not in usable:  # one that is only signed out will be back, so it must not bar us for good
            lacking = f"executor {engine} not available on {hostname()}"
            self._decline(task.id, task.attempt, "busy" if engine in self.readiness.unusable else lacking)
            return
        task = task._replace(engine=engine, model=task.model or ENGINES[engine].default_model())
        options = Options(self.settings.timeouts, self.settings.repair_rounds, mcp=self.relay.admit())
        about = {"id": task.id, "key": task.label, "title": one_line(task.title, 200), "attempt": task.attempt}
        self.revoked = self.taken_away = self.doubted = False
        self.heard_at = time.time()
        attempt = self.attempt = Attempt(self.ahead, task, options, self)
        self.progress = Progress(self.link, attempt)
        in_thread(lambda: self.post(partial(self._ended, attempt, attempt.run())))  # its fetch need not wait
        self._save(activeTaskId=task.id, task={**about, "engine": engine, "step": "workspace", "since": time.time()})
        self.link.send({"type": "task.accept", "taskId": task.id})
        taken = "resumed" if task.resumed else "accepted"
        self.log.info(f"task {task.id}: {taken} {task.label}, attempt {task.attempt}: {task.title}")

    def journal(self, entry: Json | None) -> None:
        import queue

        answer: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

        def write() -> None:
            try:
                self.store.journal(entry)
            except Exception as error:  # whatever it is, the task's thread is waiting
                answer.put(error)
            else:
                answer.put(None)

        self.post(write)
        if error := answer.get():
            raise error

    def step(self, name: str) -> None:
        self.post(lambda: name and self.state["task"].update(step=name))

    def news(self) -> None:
        if self.progress and self.progress.sent_at < 0:  # the first line goes at once; the tick sends the rest
            self.post(lambda: None)

    def holds_task(self, doubtful: bool = False) -> bool:
        if self.taken_away or (self.doubted and doubtful):
            return False
        return time.time() - self.heard_at < RECLAIM_AFTER_S

    def _ended(self, attempt: Attempt, outcome: Outcome) -> None:
        task, state = outcome.task, self.state
        if self.progress and not self.revoked:
            self.progress.flush()
        self.attempt = self.progress = None
        self.relay.token, self.idle_since = "", time.monotonic()
        self.upkeep.recovery_due, self.upkeep.look_at = bool(attempt.unsaved), 0.0
        state.update(task=None, work=attempt.unsaved, kept=state.get("kept") or int(attempt.left_work))
        state["base"] = task.base if attempt.opened else state["base"]
        resting = {name: until for name, until in (state["resting"] or {}).items() if as_number(until) > time.time()}
        resting.pop(task.engine, None)
        state["resting"] = {**resting, **({task.engine: outcome.reset_at} if outcome.status == "handoff" else {})}
        if outcome.unfit_at:
            state["base"] = task.base
            self.upkeep.rest(shorten_middle(outcome.error), outcome.unfit_at)
        elif outcome.status == "declined":
            self.upkeep.fall_sick(outcome.error)
        elif outcome.status == "logged-out":
            self.readiness.was_refused(task.engine, outcome.error)
            self._register()
        if self.revoked or (self.leaving == "restart" and outcome.status == "interrupted"):
            self.doubted = False
            self._save()  # only a restart keeps its task
        else:
            self._report(outcome_frame(outcome))
        self.revoked = False
        self.log.info(
            f"task {task.id}: "
            + "; ".join(filter(None, [outcome.status, outcome.error, outcome.link or outcome.branch, outcome.kept]))
        )
        if self.settings.once and outcome.status not in ("declined", "logged-out"):
            self.leave("done", "its one task is done")

    # -- Leaving --

    def read_request(self) -> None:
        """worker.stop: empty means stop, as for the Node worker. Otherwise it holds a way of leaving."""
        path = self.tree.folder / "worker.stop"
        if os.path.exists(path):
            taken = path.with_suffix(".taken")  # moved first, so that a newer request is not deleted unread
            patiently(partial(os.replace, path, taken))
            way = peek(taken).strip()
            patiently(taken.unlink)
            self.leave(way if way in LEAVING[1:] else "stop", "asked to")

    def leave(self, way: str, why: str) -> None:
        if LEAVING.index(way) <= LEAVING.index(self.leaving):
            return
        self.leaving, self.leave_by = way, math.inf
        self.log.info(f"leaving ({way}): {why}")
        self._save(leaving=way)
        if way in ("restart", "stop"):
            if self.attempt:
                self.attempt.interrupt("stopping")
            if self.upkeep.chore:
                self.upkeep.chore.set("stopping")

    def _say_goodbye(self) -> None:
        """Stay until the hub has read that we are busy: an offer that we never answer is held for 30 minutes."""
        if self.leave_by == math.inf:
            patience = GOODBYE_WAIT_S if self.link.socket or self.outbox.frames else 0
            # A new version is judged by whether it registers. And nobody will start a throwaway agent again.
            if self.leaving == "reload" or (self.leaving == "done" and self.outbox.frames):
                patience = 1e9 if self.leaving == "reload" else RECLAIM_AFTER_S
            self.leave_by = time.monotonic() + patience
            if not self.link.socket:
                self.link.retry_now.set()
            self.goodbye = None
        if self.link.socket and self.goodbye is not self.link.socket:
            deadline, self.goodbye = self.leave_by, self.link.socket
            self._tell("busy")
            self.link.confirm(lambda: setattr(self, "finished", deadline == self.leave_by))
            if not self.link.echoes:
                self._register()
        self.finished = self.finished or time.monotonic() >= self.leave_by


# ==== 64. Terminal ====

COLOURS = {"green": 32, "red": 31, "yellow": 33, "dim": 2}
MARKS = {"ok": ("✓", "green"), "fail": ("✗", "red"), "warn": ("!", "yellow")}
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


def say_finding(finding: Finding, to_stderr: bool = False) -> None:
    mark, colour = MARKS[finding.level]
    detail = public(finding.detail).replace("\n", "\n    ")
    say(f"{mark} {finding.name} — {detail}", colour if finding.level != "ok" else "", to_stderr)
    if finding.fix:
        say("    fix: " + public(finding.fix).replace("\n", "\n    "), to_stderr=to_stderr)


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
    return answer.strip().lower() in ("y", "yes") or (default and answer != "" and not answer.strip())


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


# ==== 65. This program ====

FILE_NAME = "cortex_worker.py"
# Run as a script, Python would compile the whole file on every start. This uses the cached bytecode.
LOADER = (
    "import sys;from importlib.machinery import SourceFileLoader as L;"
    "__file__=sys.argv[0]=sys.argv.pop(1);exec(L('m',__file__).get_code('m'))"
)


def this_file() -> Path:
    return Path(os.path.abspath(__file__))


def installed_file() -> Path:
    return worker_home() / FILE_NAME


def install_receipt() -> Json:
    with suppress(ValueError):
        return as_dict(read_json(worker_home() / "install.json"))
    return {}


def base_python() -> str:
    """This interpreter, outside any virtual environment: that may be deleted tomorrow."""
    python = Path(sys.executable)
    home = re.search(r"(?m)^home *= *(.+)", peek(python.parent.parent / "pyvenv.cfg"))
    if not home:
        return str(python)
    return os.path.realpath(python) if python.is_symlink() else which(os.path.join(home[1], python.name)) or str(python)


def command_for(file: Path) -> list[str]:
    """How to run a copy of cw. One that is not ours to keep tidy gets no __pycache__ beside it."""
    cached = file == installed_file() or (file.parent / "__pycache__").is_dir()
    return [base_python(), "-I", "-S", *(["-c", LOADER] if cached else []), str(file)]


# ==== 66. Choosing the agent ====

Args = argparse.Namespace


def is_url(repo: str) -> bool:
    return bool(re.match(r"[a-z+]+://|[\w.-]+@[\w.-]+:", repo)) and not os.path.exists(repo)


def repo_path(args: Args) -> Path:
    return Path(os.path.abspath(os.path.expanduser(args.repo or ".")))


def last_part(path_or_url: str) -> str:
    return re.split(r"[/:\\]", path_or_url.rstrip("/"))[-1]


def default_agent_id(args: Args) -> str:
    name = args.repo.rstrip("/").removesuffix(".git") if is_url(args.repo or "") else str(repo_path(args))
    if not args.repo:  # from a subfolder too, the agent is the repository's
        name = str(next((path for path in (Path(name), *Path(name).parents) if (path / ".git").exists()), name))
    return clean_name(f"{hostname()}-{last_part(name)}")


def named_agent(args: Args) -> str:
    return as_text(args.agent or args.agent_id) or os.environ.get("CORTEX_AGENT_ID", "").strip()


def agent_folders() -> list[Folder]:
    return [folder for folder in all_folders() if not folder.is_run_slot]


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


def choose_agent(args: Args) -> Folder:
    """The agent that a command names, else this repository's, else the only one."""
    if name := named_agent(args):
        return find_agent(name)
    agents, default = agent_folders(), Folder(default_agent_id(args))
    if default.exists() or len(agents) == 1:
        return default if default.exists() else agents[0]
    raise CwError("which agent?" if agents else "there are no agents", known_agents())


# ==== 67. Finding the hub and the key ====


def known_hubs(repo: Path, problems: list[str]) -> list[McpEntry]:
    """The hubs that this machine knows, in the order of trust: the user's own tools, our agents, the install."""
    readers: dict[str, Callable[[], McpEntry | None]] = {
        f"{engine.name}'s config": partial(engine.mcp_entry, repo) for engine in DISCOVERY_ORDER
    }
    readers["~/.cursor/mcp.json"] = partial(mcp_entry_in, Path.home() / ".cursor" / "mcp.json")
    entries = []
    for name, read in readers.items():
        try:
            entries.append(read())
        except (ValueError, OSError) as error:
            problems.append(f"{name} cannot be read: {error}")
    for folder in sorted(agent_folders(), key=lambda folder: file_stamp(folder / "state.json"), reverse=True):
        with suppress(CwError):
            saved, state = read_settings(folder), read_state(folder)
            if saved and state.get("lastRegistered") and not state.get("refused"):  # a mistyped one is no guide
                entries.append(McpEntry(folder / "start.json", saved.hub, saved.api_key, False))
    entries.append(McpEntry(worker_home() / "install.json", as_text(install_receipt().get("hub")), "", False))
    problems += [
        f"the {MCP_NAME} entry of {entry.file} has no URL" for entry in entries[:-1] if entry and not entry.url
    ]
    return [entry for entry in entries if entry and entry.url]


def given_key(args: Args) -> str:
    return as_text(args.api_key).strip() or os.environ.get("CORTEX_API_KEY", "").strip()


def hub_sources(args: Args, repo: Path, problems: list[str], saved: str = "") -> Iterator[tuple[str, str]]:
    given = [
        (as_text(args.hub), "--hub"),
        (saved, "start.json"),
        (os.environ.get("CORTEX_HUB_URL", ""), "CORTEX_HUB_URL"),
    ]
    yield from ((url, source) for url, source in given if url.strip())
    yield from ((entry.url, str(entry.file)) for entry in known_hubs(repo, problems))


def is_saved_source(source: str) -> bool:
    return source.endswith(("start.json", "install.json"))


def find_hub(args: Args, repo: Path, saved: str = "") -> tuple[str, str]:
    """The hub's base address, and where that came from."""
    problems: list[str] = []
    for url, source in hub_sources(args, repo, problems, saved):
        Address.of(hub_base(url))
        return hub_base(url), source
    raise CwError("; ".join(["no hub is configured", *problems]), "give --hub URL, or set CORTEX_HUB_URL")


def find_key(given: str, hub: str, repo: Path) -> tuple[str, str]:
    """A key from a config is used only for the hub that it is written beside."""
    problems: list[str] = []
    entries = [] if given else [entry for entry in known_hubs(repo, problems) if hub_base(entry.url) == hub]
    found = [(given, "--api-key or CORTEX_API_KEY")] if given else [(e.key, str(e.file)) for e in entries if e.key]
    problems += [f"{entry.file} names this hub, but has no usable key" for entry in entries]
    if not found:
        raise CwError("; ".join([f"no key for {hub}", *problems]), "set CORTEX_API_KEY, or give --api-key KEY")
    SECRETS.add_hub_key(found[0][0])
    if not re.fullmatch("[!-~]+", found[0][0]):
        raise CwError("the hub key holds a space or a character that no key has", "copy it again")
    return found[0]


def withhold_keys(repo: Path, settings: Settings | None, key: str = "") -> None:
    """Learn every hub key of this machine, so that none is passed on."""
    known_hubs(repo, [])
    for engine in set(ENGINES.values()) - set(DISCOVERY_ORDER):
        with suppress(ValueError, OSError):
            engine.mcp_entry(repo)
    adopt_environment(settings, key)


# ==== 68. Settings from flags ====


def with_flags(settings: Settings, args: Args) -> Settings:
    flags = {name: getattr(args, name.removesuffix("_min"), None) for name in Settings._fields[3:]}
    given: Json = {name: value for name, value in flags.items() if value not in (None, "") and value is not False}
    return settings._replace(**given)


def fresh_settings(args: Args, agent_id: str) -> Settings:
    env = {name: os.environ[name] for name in REMEMBERED_VARIABLES if os.environ.get(name, "").strip()}
    return with_flags(Settings(agent_id, str(repo_path(args)), "", env=env), args)._replace(api_key=given_key(args))


def settings_to_inspect(args: Args) -> Settings:
    """For check and doctor: flags, then the agent's saved settings, then the defaults."""
    if args.agent and not args.before_start:
        folder = find_agent(args.agent)
    else:  # it may not have been started yet
        folder = Folder(clean_name(named_agent(args) or default_agent_id(args)))
    saved = None if args.before_start else read_settings(folder)
    if not saved:
        return fresh_settings(args, folder.name)
    return with_flags(saved, args)._replace(repo=str(repo_path(args)) if args.repo else saved.repo)


def clone_into(folder: Folder, url: str) -> Path:
    """For `--repo URL`: a clone of the agent's own, which goes when the agent does."""
    target, staged = folder / "repo", folder / "repo.new"
    SECRETS.learn([("the origin's address", url)])
    if not target.exists():
        remove_tree(staged)
        say(f"cloning {url}", to_stderr=True)
        ran = Git(make_private_folder(folder.path)).run(
            "clone", "--quiet", "--", url, str(staged), timeout=6 * GIT_TIMEOUT_S
        )
        if ran.code:
            remove_tree(staged)
            remove_if_empty(folder.path)
            raise CwError(f"cannot clone {url}: {ran.why}", origin_fix(ran.why))
        os.rename(staged, target)
    elif strip_credentials(Clone(target).origin) != strip_credentials(url):
        raise CwError(f"{folder.name} already has a clone of another repository", "choose another agent name")
    return target


# ==== 69. cw run ====


class RunDisplay(Observer):
    """Shows an attempt live on the terminal, and journals it like an agent."""

    def __init__(self, store: Store, to_stderr: bool) -> None:
        self.store, self.show = store, partial(say, to_stderr=to_stderr)
        self.attempt: Attempt | None = None
        self.current, self.began = "", 0.0

    def journal(self, entry: Json | None) -> None:
        self.store.journal(entry)

    def step(self, name: str) -> None:
        if self.current:
            self.show(f"{self.current:<13}{span_text(time.monotonic() - self.began):>8}")
        self.current, self.began = name, time.monotonic()

    def news(self) -> None:
        for line in self.attempt.transcript.take_news()[0] if self.attempt and self.current else ():
            self.show(f"  {line}", "dim")


def read_description(args: Args) -> str:
    if args.description is not None and args.description_file:
        raise UsageError("give either --description or --description-file, not both")
    if not args.description_file:
        return as_text(args.description)
    try:
        with open(0 if args.description_file == "-" else args.description_file, encoding="utf-8-sig") as file:
            text = file.read(PROMPT_LIMIT + 1)
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise CwError(f"{args.description_file} is not UTF-8 text", "save it as UTF-8")
    return text


def task_from_flags(args: Args, clone: Clone, engine: str) -> Task:
    number = os.urandom(8).hex()
    key = f"run-{number[:6]}"
    branch = args.branch or f"cx/{key}-{slug(redact(args.title), spell_out=True)}".rstrip("-")
    task = Task(f"task_{number}", key, args.title, branch, args.base or clone.default_branch())
    task = task._replace(
        description=read_description(args), engine=engine, model=args.model or "", effort=args.effort or ""
    )
    return task._replace(setup_command=args.setup, test_command=args.test)


def choose_engine(args: Args, settings: Settings) -> str:
    if args.exec:
        return ShellEngine.name
    installed = need_engine([args.engine] if args.engine else settings.engines, settings.env)
    if len(installed) == 1:
        return installed[0]
    prober = Prober(Path.home())
    return next((name for name in installed if prober.engine_login(name).level == "ok"), installed[0])


def run_slots(source: str) -> Iterator[Folder]:
    name = clean_name(last_part(source))[:24]
    return (Folder(f"{RUN_SLOT_PREFIX}{name}-{digest(source)[:6]}-{number}") for number in range(1, 1000))


def lock_run_slot(source: str) -> tuple[Folder, FileLock]:
    for folder in run_slots(source):
        folder.create()
        if (lock := agent_lock(folder)).try_acquire():
            return folder, lock
    raise CwError("too many runs at once in this repository", "wait for one to end")


def recover_run(tree: Worktree) -> Store:
    store = Store(tree, warn)
    if store.state["work"] or store.state.get("running"):
        recover(tree, store.state["work"], warn, Cancel())
        store.save(work=None, running=False, kept=1)
        push_stranded(tree, Cancel(), warn)
    return store


def recover_other_runs(source: str, clone: Clone) -> None:
    """A slot that was the second of two at a crash might otherwise never be used again."""
    for folder in run_slots(source):
        if not folder.path.exists():
            return
        if (
            '"running": true' in peek(folder / "state.json", CONFIG_LIMIT)
            and (lock := agent_lock(folder)).try_acquire()
        ):
            recover_run(Worktree(folder, Clone(folder / "repo") if is_url(source) else clone))
            lock.release()


def run_in_foreground(attempt: Attempt) -> Outcome:
    """In a thread, so that the signal handler never waits for a lock that the code under it holds."""
    import queue

    events: queue.SimpleQueue[Outcome | bool] = queue.SimpleQueue()
    on_stop_signals(events.put)
    in_thread(lambda: events.put(attempt.run()))
    while True:
        with suppress(queue.Empty):
            event = events.get(timeout=TICK_S)  # Windows delivers no signal during an endless wait
            if isinstance(event, Outcome):
                return event
            attempt.interrupt("interrupted")
            if event:
                attempt.give_up.set("interrupted")
            warn("stopping, and saving the work" + (" on this machine only" if event else ""))


def say_outcome(attempt: Attempt) -> None:
    outcome, origin, push = attempt.outcome, attempt.tree.clone.origin, attempt.options.push
    done = outcome.status == "completed"
    say()
    if outcome.full_summary():
        say(outcome.full_summary() + "\n")
    if not done and outcome.test_output:
        say(last_lines(outcome.test_output, 30, 4000) + "\n")
    if done:
        say("✓ completed", "green")
    elif outcome.status == "review":
        say("! needs review", "yellow")
    else:
        say(f"✗ {outcome.error}", "red", to_stderr=True)
    local = "" if push else " (local)" if origin else " (local: there is no remote named origin)"
    rows = {
        "base": done and f"{attempt.task.base} at {attempt.space.tips.base[:12]}",
        "tests": done and not attempt.space.test_command and "none were run: give --test, or push a profile",
        "branch": outcome.branch and outcome.branch + local,
        "commit": outcome.commit[:12],
        "link": outcome.link,
        "usage": any(outcome.usage) and outcome.usage.describe(),
        "retry": outcome.reset_at and time.strftime("after %a %H:%M", time.localtime(outcome.reset_at)),
        "log": not done and attempt.transcript.path,
    }
    for name in filter(rows.get, rows):
        say(f"{name + ':':<8}{rows[name]}")
    if outcome.kept:
        say(outcome.kept + ("\nTake it with `git branch NAME REF`." if KEPT_REFS in outcome.kept else ""))


def cmd_run(args: Args) -> int:
    if not args.title.strip():
        raise UsageError("the title is empty")
    if args.exec and (args.engine or args.model or args.effort):
        raise UsageError("--exec takes the place of --engine, --model and --effort")
    settings = fresh_settings(args, "run")
    remote = is_url(args.repo or "")
    local = None if remote else Clone(repo_path(args))
    withhold_keys(local.path if local else Path.home(), None)
    engine = choose_engine(args, settings)
    source = str(local.common.parent if local.common.name == ".git" else local.common) if local else args.repo
    folder, lock = lock_run_slot(strip_credentials(source))
    try:
        clone = local or Clone(clone_into(folder, args.repo))
        task, tree = task_from_flags(args, clone, engine), Worktree(folder, clone)
        tree.owner.take_charge()
        store = recover_run(tree)
        recover_other_runs(strip_credentials(source), clone)
        store.save(running=True)
        push, display = bool(clone.origin) and not args.no_push, RunDisplay(store, args.json)
        options = Options(settings.timeouts, settings.repair_rounds, push, args.exec or "", keep_tracking_ref=True)
        attempt = display.attempt = Attempt(Ahead(tree, 0), task, options, display)
        outcome = run_in_foreground(attempt)
        with suppress(OSError, CwError):  # the result matters more, and the next run tidies up
            kept = store.state.get("kept") or int(attempt.left_work)
            store.save(work=attempt.unsaved, running=bool(attempt.unsaved), kept=kept)
            if not attempt.unsaved:
                tree.release()
    finally:
        lock.release()
    if args.json:
        texts = {"summary": outcome.full_summary(), "testOutput": outcome.test_output, "prUrl": outcome.pull_url}
        say_json(
            {
                **outcome.to_json(),
                **{name: text or None for name, text in texts.items()},
                "pushed": push and bool(outcome.commit),
            }
        )
    else:
        say_outcome(attempt)
    return {"completed": 0, "review": 3, "interrupted": 130}.get(outcome.status, 1)


# ==== 70. Removing an agent ====


def service_receipt(folder: Folder) -> Json | None:
    return read_stored(folder / "service.json")


def remove_service(folder: Folder) -> None:
    receipt, manager = service_receipt(folder), SERVICE_MANAGER(folder)
    if receipt:
        manager.disable()
        manager.file.unlink(missing_ok=True)
        remove_if_empty(*manager.file.parent.glob("*.wants"), *map(Path, as_list(receipt.get("made"))))
        (folder / "service.json").unlink()


def repo_of(folder: Folder) -> Path | None:
    with suppress(CwError):
        if repo := read_state(folder).get("repo"):
            return Path(repo)
    with suppress(CwError):
        if settings := read_settings(folder):
            return Path(settings.repo)
    return None


def worktree_of(folder: Folder) -> Worktree | None:
    repo = repo_of(folder)
    with suppress(CwError):
        return Worktree(folder, Clone(repo)) if repo else None
    return None


def unpushed_work(folder: Folder) -> list[str]:
    """Finish any recovery of a stopped agent, then list the work that exists nowhere else."""
    tree = worktree_of(folder)
    if not tree:
        unsure = '"work": null' not in peek(folder / "state.json", CONFIG_LIMIT)
        stranded = [*folder.path.glob("kept/*"), *(folder.path.glob("wt/[!.]*") if unsure else ())]
        return [f"{path} (its clone is gone, so git cannot tell what it holds)" for path in stranded]
    store = Store(tree, warn)
    recover(tree, store.state["work"], warn, Cancel())
    store.save(work=None, running=False, kept=1)
    found = [kept.describe() for kept in list_kept(folder, tree.clone.path) if kept.is_only_copy]
    found += [f"the outcome of {frame['taskId']}, which the hub lacks" for frame in store.outcomes()]
    if is_inside(tree.clone.path, folder.path):  # what `cw run --repo URL --no-push` made
        tree.release()
        local = tree.remote_git("log", "--format=%D", "--branches", "--not", "--remotes").split("\n")
        found += [f"branch {name} in {tree.clone.path}" for name in local if name]
    return found


def remove_agent(folder: Folder, lock: FileLock) -> None:
    """Delete the folder, and all that the agent added to the user's clone."""
    remove_service(folder)
    if tree := worktree_of(folder):
        for path in [*folder.path.glob("kept/*"), *folder.path.glob("wt/[!.]*")]:
            Worktree(folder, tree.clone, path).discard()
        tree.discard()
        tree.release()
        tree.remote_git.delete_refs(kept.where for kept in list_kept(folder, tree.clone.path) if kept.commit)
        remove_if_empty(*sorted([*tree.clone.common.glob("refs/cortex/**/")], reverse=True))
    for path in list(folder.path.iterdir()):
        if path != lock.path:  # last, as `cw stop` takes the free lock for the end of everything
            patiently(partial(remove_tree, path))
    lock.release()
    remove_if_empty(folder.path, worker_home(), Path.home() / ".cortex")


@contextmanager
def stopped_agent(folder: Folder, inherited: int | None = None) -> Iterator[FileLock]:
    """Hold the folder. `inherited` is the descriptor of a lock that this process held before an update."""
    lock = agent_lock(folder)
    lock.descriptor = inherited
    if inherited is not None:
        os.set_inheritable(inherited, False)
    elif running_as(folder) == "node" or not wait_until(lock.try_acquire, 0.5):  # `cw ls` holds it for an instant
        pid = f" (pid {pid_in(folder)})" if pid_in(folder) else ""
        raise CwError(f"{folder.name} is already running{pid}", f"stop it first with `cw stop {folder.name}`")
    try:
        with suppress(OSError):  # a full disk must not keep an agent from starting, or from being removed
            write_atomic(folder / "worker.pid", encode(f"{os.getpid()}\n"))
        yield lock
    finally:
        if lock.descriptor is not None:
            patiently(partial((folder / "worker.pid").unlink, missing_ok=True))  # `cw stop` may be reading it
        lock.release()


def refuse_to_lose(work: Sequence[str], command: str) -> None:
    if work:
        fix = f"push it (`git push origin REF:refs/heads/NAME`), or give it up with `cw {command} --discard-work`"
        raise CwError("\n  ".join(["this work exists nowhere else, so nothing was removed:", *work]), fix)


def cmd_rm(args: Args) -> int:
    folder = find_agent(args.agent)
    with stopped_agent(folder) as lock:
        if args.discard_work:
            Owner(folder.path).end_survivors()
        else:
            refuse_to_lose(unpushed_work(folder), f"rm {folder.name}")
        remove_agent(folder, lock)
    say(f"removed {folder.name}")
    return 0


# ==== 71. Replacing this file ====

HUB_ROUTES = ("/conductor/worker.py", "/conductor/worker.mjs")


def version_in(source: bytes) -> str:
    """Judge a download by its content. Raises CwError, saying what it is, if it is not a cortex_worker.py."""
    version = re.search(rb'(?m)^__version__ = "(\d+\.\d+\.\d+[\w.+-]*)"\r?$', source)
    if not version:
        start = source[:200].lstrip().lower()
        kinds = {b"#!/usr/bin/env node": "the Node worker", b"<": "an HTML page"}
        raise CwError(f"it is {next((kinds[k] for k in kinds if start.startswith(k)), 'not ' + FILE_NAME)}")
    return decode(version[1])


def trial_run(source: bytes, beside: Path) -> None:
    """A file that is cut short may well parse, so it must also answer."""
    staged = beside.with_name(f".trial-{os.getpid()}.py")
    try:
        write_atomic(staged, source)
        ran = run([base_python(), "-I", "-S", str(staged), "version", "--self-test"], 30)
    finally:
        staged.unlink(missing_ok=True)
    if ran.code or ran.text != version_in(source):
        why = last_lines(ran.err, 1, 300) or "it printed no version, so it may be cut short"
        raise CwError(f"it fails a trial run: {why}")


def previous_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.previous")


def forget_bytecode(file: Path) -> None:
    for cached in file.parent.glob(f"__pycache__/{file.stem}.*"):  # Python trusts it by size and second alone
        cached.unlink(missing_ok=True)


def replace_file(file: Path, source: bytes) -> None:
    """Swap atomically, keeping the old one. All is written before anything is replaced."""
    staged = file.with_name(f".{file.name}.new")
    try:
        write_atomic(staged, source, stat.S_IMODE(file.stat().st_mode) if file.exists() else 0o755)
        if file.exists():
            write_atomic(previous_of(file), file.read_bytes(), 0o644)
        patiently(partial(os.replace, staged, file))
    finally:
        staged.unlink(missing_ok=True)
    forget_bytecode(file)


def update_lock(file: Path) -> FileLock:
    return FileLock(file.with_name(f".{file.name}.lock"))


def roll_back(file: Path, only_from: bytes | None = None) -> str:
    """`only_from` keeps a second agent that meets the same bad version from going back any further."""
    with update_lock(file).holding(Cancel()):
        if only_from in (None, file.read_bytes()):
            if not previous_of(file).is_file():
                raise CwError("there is no earlier version to go back to", "get one with `cw update --from URL`")
            previous_of(file).chmod(stat.S_IMODE(file.stat().st_mode))
            patiently(partial(os.replace, previous_of(file), file))  # one step, which needs no room on the disk
            forget_bytecode(file)
        return version_in(file.read_bytes())


# ==== 72. Being an agent ====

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
    lock: int | None = None

    def to_line(self) -> bytes:
        settings = {**self.settings.to_json(), "apiKey": self.settings.api_key}
        return encode(json.dumps({**self._asdict(), "settings": settings}) + "\n")

    @staticmethod
    def from_line(line: bytes) -> Launch:
        given = known_fields(Launch._fields, parse_json(line))
        return Launch(**{**given, "settings": Settings.from_json(given["settings"])})

    @property
    def command(self) -> list[str]:
        return [*command_for(this_file()), "start", self.settings.folder.name, "--handover"]


def preflight(settings: Settings) -> Clone:
    clone = Clone(Path(settings.repo))
    clone.need_origin()
    need_engine(settings.engines, settings.env)
    return clone


def serve(launch: Launch) -> int:
    """Be the agent, in this process. Returns RELOAD_EXIT if a new version should take over and could not here."""
    settings, folder = launch.settings, launch.settings.folder
    log = Log(folder, None if launch.quiet else say)
    withhold_keys(Path(settings.repo), settings, launch.key)
    clone, way = preflight(settings), ""
    for name in settings.engines:
        ENGINES[name].extra_args()
    folder.create()
    with stopped_agent(folder, launch.lock) as lock:
        earlier, began = peek(folder / "start.json"), iso_time(time.time())
        try:
            if launch.lock is None:
                (folder / "worker.stop").unlink(missing_ok=True)
            leave_other_clone(folder, clone)
            save_settings(settings._replace(repo=str(clone.path)), log.warn)
            os.chdir(clone.path)  # a folder in use cannot be deleted on Windows, nor unmounted elsewhere
            way = work_until_told(launch, Worktree(folder, clone), log)
            if way == "reload" and not launch.trial and lock.descriptor:
                SYSTEM.become(launch.command, launch._replace(lock=lock.descriptor).to_line(), lock.descriptor)
                return RELOAD_EXIT
        except CwError as error:
            Log(folder).write("ERROR", str(error))
            registered = as_dict(read_state(folder).get("lastRegistered")) if isinstance(error, Refused) else {}
            if earlier and "" < as_text(registered.get("at")) < began:  # a mistyped key must not replace a good one
                write_atomic(folder / "start.json", encode(earlier))
            raise
        finally:
            if settings.ephemeral and not way.endswith(("restart", "reload")) and may_vanish(folder, log):
                os.chdir(Path.home())
                remove_agent(folder, lock)
    return 0


def leave_other_clone(folder: Folder, clone: Clone) -> None:
    """An agent's worktree and kept work live in one clone, and would be forgotten there."""
    old = worktree_of(folder)
    if old and not is_inside(old.clone.common, clone.common):
        if work := unpushed_work(folder):
            problem = f"{folder.name} still has work in {old.clone.path}: {'; '.join(work)}"
            raise CwError(problem, "give this agent another name")
        old.release()
        old.discard()


def save_settings(settings: Settings, report: Callable[[str], None]) -> None:
    """Fields that a later version wrote stay as they are."""
    path = settings.folder / "start.json"
    try:
        try:
            read_settings(settings.folder)
        except Damaged as damage:
            report(damage.set_aside())
        ours = {"format", *map(camel_case, Settings._fields)}
        others = {name: value for name, value in as_dict(read_stored(path)).items() if name not in ours}
        write_json(path, {**others, **settings.to_json()})
    except OSError as error:
        report(f"the settings were not saved for a restart: {explain(error)}")


def work_until_told(launch: Launch, tree: Worktree, log: Log) -> str:
    """Returns the way of leaving. "reload" means that the new version has passed its trial."""
    tree.owner.take_charge()
    store, signalled = Store(tree, log.warn), threading.Event()
    log.info(f"cw {__version__} starts in {tree.clone.path}, for {launch.settings.hub}")
    worker = Worker(launch.settings, launch.key, tree, store, log)

    def exit_at_once() -> None:  # the journal has the work, and the next start saves it
        SYSTEM.exiting = True
        tree.owner.end_all()
        os._exit(130)

    def on_signal(insistent: bool) -> None:
        worker.post(partial(worker.leave, "stop", "a signal came"))
        in_thread(exit_at_once if insistent else signalled.set)

    on_stop_signals(on_signal)
    in_thread(partial(SYSTEM.listen, tree.folder, lambda: worker.post(worker.read_request)))
    again = launch.trial
    while True:
        if again:
            worker.leave("reload", "for a trial of a new version")
        worker.post(worker.read_request)
        if (way := worker.run()) != "reload" or launch.trial:
            break
        passed = try_new_version(launch, store, log)
        if signalled.is_set() or (passed and not (tree.folder / "worker.stop").exists()):
            way = "stop" if signalled.is_set() else way
            break
        worker, again = Worker(launch.settings, launch.key, tree, store, log), passed is None
    log.info("stopped")
    return way


def try_new_version(launch: Launch, store: Store, log: Log) -> bool | None:
    """Have the new file register as this agent, from a scratch folder. None if the hub is away, so nobody can tell."""
    settings, source, error = launch.settings._replace(api_key="", ephemeral=False), this_file().read_bytes(), None
    scratch, trial = settings.folder / "trial", Launch(settings, launch.key, trial=True)
    ran = run(trial.command, 2 * NETWORK_TIMEOUT_S, stdin=trial.to_line(), env={"CORTEX_WORKER_HOME": str(scratch)})
    remove_tree(scratch)
    if ran.code:
        try:
            open_hub_socket(settings.hub, launch.key, f"doctor-{os.urandom(3).hex()}").sock.close()
        except CwError:
            return None
        error = f"the new version cannot register ({one_line(last_lines(ran.why, 2, 600), 300)})"
        with suppress(CwError):
            error += f"; went back to v{roll_back(this_file(), source)}"
        log.warn(error)
    store.try_to_save(reload={"at": time.time(), "error": error})
    return not error


def may_vanish(folder: Folder, log: Log) -> bool:
    """An ephemeral agent's folder goes only when nothing in it is the last copy."""
    try:
        work = unpushed_work(folder)
        if work and (tree := worktree_of(folder)):
            push_stranded(tree, Cancel(), log.info)
            work = unpushed_work(folder)
    except (CwError, OSError) as error:
        work = [explain(error)]
    if work:
        log.warn(f"{folder.path} stays, as it holds: {'; '.join(work)}")
    return not work


# ==== 73. cw start ====

START_WAIT_S = 20.0


@contextmanager
def starting(folder: Folder) -> Iterator[list[Callable[[], int | None]]]:
    """Around the start of an agent in the background: wait for it, and tell the truth about it.

    The block adds a function that gives the agent's exit code once it has one.
    """
    before, log_size = file_stamp(folder / "state.json"), (file_stamp(folder / "worker.log") or [0, 0, 0])[2]
    exit_codes: list[Callable[[], int | None]] = []
    yield exit_codes
    state: Json = {}

    def settled() -> bool:
        with suppress(CwError, OSError):
            state.update(read_state(folder) if file_stamp(folder / "state.json") != before else {})
        checked = state.get("link") == "connected" and state.get("repositoryKnown", True) is not None
        live = state.get("pid") == pid_in(folder) and (checked or state.get("link") == "reconnecting")
        return live or exit_codes[0]() is not None

    wait_until(settled, START_WAIT_S)
    code, log = exit_codes[0](), f"log: {folder / 'worker.log'}"
    about = f"{folder.name} is running (pid {pid_in(folder)})"
    if code == 0:
        say(f"{folder.name} has already finished")
    elif code or not running_as(folder):
        logged = decode(encode(peek(folder / "worker.log", 2 * AGENT_LOG_LIMIT))[log_size:])
        said = (re.findall(r"(?m)^\S+ ERROR (.*)", logged) or [last_lines(logged, 5, 1000).removeprefix("cw: ")])[-1]
        raise (Refused if code == 2 else CwError)(
            said.replace("; fix: ", "\nfix: ") or f"{folder.name} did not start; {log}"
        )
    elif state.get("link") == "connected":
        say(f"{about}, connected to the hub\n{log}")
        if state.get("repositoryKnown") is False:
            problem = unknown_repository(Clone(Path(state["repo"])).origin)
            obstacle = next((text for text in state.get("notReady") or () if text.startswith(problem)), "")
            warn(f"it takes no task: {obstacle}" if obstacle else f"{problem}; {UNKNOWN_REPOSITORY_FIX}")
    else:
        why = state.get("linkError") or "no answer yet"
        say(f"{about}, but the hub is unreachable, and it keeps trying: {why}\n{log}", "yellow")


def start_daemon(launch: Launch) -> int:
    import subprocess

    folder, pipe = launch.settings.folder, subprocess.PIPE
    folder.create()
    with stopped_agent(folder):
        env = inheritable_environment()
    try:
        with starting(folder) as exit_codes, open_private(folder / "worker.log", "ab") as log:
            # An ephemeral agent that is refused takes its log with it.
            streams = {
                "stdin": pipe,
                "stdout": subprocess.DEVNULL,
                "stderr": pipe if launch.settings.ephemeral else log,
            }
            child: Any = SYSTEM.spawn_detached(launch.command, env=env, cwd=Path.home(), **streams)
            exit_codes.append(child.poll)
            with suppress(OSError), child.stdin:
                child.stdin.write(launch._replace(quiet=True, lock=None).to_line())
    except CwError as error:
        said = decode(child.stderr.read()).strip().removeprefix("cw: ") if child.stderr and child.poll() else ""
        raise type(error)(said) if said else error from None
    return 0


def launch_from_flags(args: Args) -> Launch:
    if as_text(args.agent).isdigit():
        raise UsageError("an agent's name cannot be a number, as numbers stand for the agents in `cw ls`")
    settings = fresh_settings(args, named_agent(args) or default_agent_id(args))
    remote, repo = is_url(args.repo or ""), repo_path(args)
    if not args.repo and all(is_saved_source(source) for _, source in hub_sources(args, repo, [])):
        with suppress(Damaged):  # a bare start of a known agent starts it as before
            if saved := read_settings(settings.folder):
                env, key = {**saved.env, **settings.env}, settings.api_key or saved.api_key
                borrowed = saved.key_borrowed and not settings.api_key
                settings = with_flags(saved, args)._replace(env=env, api_key=key, key_borrowed=borrowed)
    repo = Path.home() if remote else preflight(settings).path
    need_engine(settings.engines, settings.env)
    hub = find_hub(args, repo, settings.hub)[0]
    key, source = find_key(settings.api_key, hub, repo)
    settings = settings._replace(hub=hub)
    if is_saved_source(source):
        lender = Path(source).parent
        # An agent's own saved key is as much its own as it was before.
        own = read_settings(settings.folder) if lender == settings.folder.path else None
        settings = settings._replace(api_key=key, key_borrowed=own.key_borrowed if own else True)
    settings = settings._replace(repo=str(clone_into(settings.folder, args.repo) if remote else repo))
    return Launch(settings, key, quiet=os.environ.get("CORTEX_WORKER_DAEMON") == "1")


def cmd_start(args: Args) -> int:
    launch = Launch.from_line(sys.stdin.buffer.readline()) if args.handover else launch_from_flags(args)
    if not args.daemon and ((code := serve(launch)) != RELOAD_EXIT or launch.supervised):
        return code
    return start_daemon(launch)


# ==== 74. cw stop and restart ====

STOP_WAIT_S = 90.0


def send_request(folder: Folder, way: str) -> None:
    write_atomic(folder / "worker.stop", encode("" if way == "stop" else way))
    SYSTEM.poke(folder)


def stop_agent(folder: Folder, way: str) -> str:
    """Returns what happened, in a few words."""
    kind, pid = running_as(folder), pid_in(folder)
    if not kind:
        if not folder.is_run_slot and pid:  # it crashed
            if service_receipt(folder):
                SERVICE_MANAGER(folder).cancel_restart()
            with suppress(CwError), stopped_agent(folder):
                Owner(folder.path).end_survivors()
        return "is not running"
    if folder.is_run_slot:
        raise CwError(f"{folder.name} is a `cw run` in progress", "stop it with Ctrl-C in its terminal")
    draining = way.startswith("drain")
    if kind == "node" and draining:
        raise CwError(
            f"{folder.name} is a Node worker, which cannot drain", "wait until it is idle, or leave out --drain"
        )
    with suppress(CwError):
        if draining and (task := read_state(folder).get("task")):
            say(f"{folder.name} first finishes {task['key']}")

    def gone() -> bool:
        if running_as(folder) and not (folder / "worker.stop").exists() and pid_in(folder) not in (0, pid):
            return bool(pid)  # a service manager has already started another
        return not running_as(folder)

    send_request(folder, way)
    result = "stopped"
    if not wait_until(gone, math.inf if draining else STOP_WAIT_S):
        SYSTEM.kill(pid_in(folder))
        if not wait_until(gone, 5):
            which_one = f"process {pid}" if pid else f"the process that holds {agent_lock(folder).path}"
            raise CwError(f"{folder.name} does not end", f"end {which_one} yourself")
        Owner(folder.path).end_survivors()
        result = "did not stop in time and was killed; its next start saves any work"
    if not running_as(folder):
        for name in ("worker.stop", "worker.pid"):
            (folder / name).unlink(missing_ok=True)
    with suppress(CwError):
        if kind == "cw" and read_state(folder).get("outbox"):
            result += "; the hub was away, and hears of its last task at the next start"
    return result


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


def cmd_stop(args: Args) -> int:
    nobody = not named_agent(args) and not agent_folders()
    folders = list(filter(running_as, agent_folders())) if args.all or nobody else [choose_agent(args)]
    if not folders:
        say("no agent is running")
    return for_each(
        folders, lambda folder: say(f"{folder.name} {stop_agent(folder, 'drain' if args.drain else 'stop')}")
    )


def start_in_background(launch: Launch) -> int:
    """As a service, if the agent has one."""
    folder = launch.settings.folder
    if not service_receipt(folder):
        return start_daemon(launch)
    save_settings(launch.settings, warn)
    (folder / "service.exit").unlink(missing_ok=True)
    with starting(folder) as exit_codes:
        exit_codes.append(lambda: int(code) if (code := peek(folder / "service.exit")) else None)
        SERVICE_MANAGER(folder).start()
    return 0


def saved_launch(settings: Settings) -> Launch:
    return Launch(settings, find_key(settings.api_key, settings.hub, Path(settings.repo))[0])


def settings_to_restart(folder: Folder) -> Settings:
    fix = f"start it anew with `cw start {folder.name} -d --hub URL`"
    try:
        saved = read_settings(folder)
    except Damaged as damage:
        raise CwError(damage.set_aside(), fix) from None
    if not saved:
        raise CwError(f"{folder.name} has no saved settings", fix)
    return saved


def restart_agent(folder: Folder, args: Args) -> None:
    saved = settings_to_restart(folder)
    settings = with_flags(saved, args)._replace(hub=find_hub(args, Path(saved.repo), saved.hub)[0])
    if args.repo and repo_path(args) != Path(saved.repo):
        raise CwError("an agent's worktree and kept work belong to one repository", "start another agent for that one")
    if settings.hub != saved.hub and not args.api_key:  # one hub's key must not be shown to another
        settings = settings._replace(api_key="")
    if not settings.api_key and (saved.ephemeral or settings.hub != saved.hub):
        settings = settings._replace(api_key=given_key(args))
    if args.api_key or settings.api_key != saved.api_key:
        settings = settings._replace(key_borrowed=False)
    launch, was_running = saved_launch(settings), running_as(folder)
    if not service_receipt(folder):  # a service has a PATH of its own
        preflight(settings)
    stop_agent(folder, "drain-restart" if args.drain else "restart")
    try:
        start_in_background(launch)
    except CwError:
        if settings != saved and not saved.ephemeral:  # a mistyped flag must not cost the settings, or the task
            save_settings(saved, warn)
            with suppress(CwError):
                if was_running:
                    warn("going back to the saved settings")
                    start_in_background(saved_launch(saved))
        raise


def cmd_restart(args: Args) -> int:
    folders = [f for f in agent_folders() if (f / "start.json").exists()] if args.all else [choose_agent(args)]
    if not folders:
        raise CwError("no agent has saved settings", known_agents())
    SYSTEM.outlive_terminal()  # or closing it during a long drain would leave the agents stopped
    return for_each(folders, partial(restart_agent, args=args))


# ==== 75. cw ls, status and history ====


def read_leniently(folder: Folder) -> tuple[Json, Settings | None, list[str]]:
    """An agent's state and settings, and what is wrong with them."""
    state: Json = {}
    settings = None
    damage = [f"{folder / name} was set aside" for name in os.listdir(folder.path) if ".json.damaged-" in name]
    try:
        state = read_state(folder)
    except CwError as error:
        damage.append(error.message)
    try:
        settings = read_settings(folder)
    except CwError as error:
        damage.append(error.message)
    return state, settings, damage


def describe_agent(folder: Folder, exact: bool) -> Json:
    """The object of `--json`, from which the text is made too. Unless `exact`, git is asked only if needed."""
    state, settings, damage = read_leniently(folder)
    kind, pid = running_as(folder), pid_in(folder)
    repo = settings.repo if settings else state.get("repo")
    live = state if kind else {}
    task = dict(as_dict(live.get("task")))
    if task:
        since = as_number(task.pop("since", 0))
        task.update(startedAt=iso_time(since), seconds=round(max(0, time.time() - since), 1))
    kept = list_kept(folder, Path(repo) if repo else None) if exact or state.get("kept") else []
    if state.get("work") and not task and (not kind or live.get("notReady")):
        kept.append(Kept(str(folder.worktree), "", state["work"]["task"]["id"], "worktree", ""))
    resting = as_dict(state.get("resting"))
    return {
        "name": folder.name,
        "agentId": settings.agent_id if settings else folder.name,
        "running": bool(kind),
        "pid": pid if kind and pid else None,
        "stalePid": pid if pid and not kind else None,
        "worker": kind or None,
        "version": live.get("version"),
        "link": live.get("link"),
        "linkError": live.get("linkError"),
        "leaving": live.get("leaving"),
        "refused": state.get("refused"),
        "notReady": as_list(live.get("notReady")),
        "task": task or None,
        "activeTaskId": state.get("activeTaskId"),
        "engines": list(settings.engines) if settings else [],
        "resting": {name: iso_time(until) for name, until in resting.items() if as_number(until) > time.time()},
        "signedOut": as_dict(live.get("signedOut")),
        "kept": [item.to_json() for item in kept],
        "unconfirmed": [{"type": frame["type"], "taskId": frame["taskId"]} for frame in state.get("outbox") or ()],
        "lastRegistered": state.get("lastRegistered"),
        "repo": repo,
        "hub": settings.hub if settings else None,
        "service": os.path.exists(folder / "service.json"),
        "damaged": damage,
        "log": str(folder / "worker.log"),
    }


def state_text(agent: Json) -> str:
    if not agent["running"]:
        return "stopped"
    parts = [f"running (pid {agent['pid']})" if agent["pid"] else "running", agent["notReady"] and "not ready"]
    return ", ".join(
        filter(
            None, [*parts, agent["link"], agent["leaving"] and "leaving", agent["worker"] == "node" and "Node worker"]
        )
    )


def task_text(agent: Json, width: int) -> str:
    task = agent["task"]
    if not task:
        return as_text(agent["activeTaskId"])
    return f"{task['key']} {shorten(task['title'], width)} ({task['step']}, {span_text(task['seconds'])})"


def remarks(agent: Json) -> list[tuple[str, str]]:
    """What a person should know beyond the table, as labels and texts."""
    found = [("damaged", text) for text in agent["damaged"]]
    found += [(label, agent[name]) for label, name in (("link", "linkError"), ("refused", "refused")) if agent[name]]
    found += [("not ready", text) for text in agent["notReady"]]
    signed_out = (f"{name}: {why}" for name, why in agent["signedOut"].items())
    found += [("signed out", text) for text in signed_out if text not in agent["notReady"]]
    found += [
        ("resting", f"{name} until {until[:16].replace('T', ' ')} UTC") for name, until in agent["resting"].items()
    ]
    return found + [("kept work", item["text"]) for item in agent["kept"]]


def cmd_ls(args: Args) -> int:
    folders = all_folders()
    agents = [
        describe_agent(folder, False) | {"number": n} for n, folder in enumerate(folders, 1) if not folder.is_run_slot
    ]
    if args.json:
        say_json(agents)
        return 0
    rows = [["#", "AGENT", "STATE", "TASK", "ENGINES", "REPO"]]
    for agent in agents:
        cells = (agent["name"], state_text(agent), task_text(agent, 30), ",".join(agent["engines"]), agent["repo"])
        rows.append([str(agent["number"]), *(" ".join(plain(cell or "-").split()) for cell in cells)])
    if agents:
        say_table(rows)
    runs = [describe_agent(folder, False) for folder in folders if folder.is_run_slot]
    lines = [f"{agent['name']}: {label}: {text}" for agent in agents + runs for label, text in remarks(agent)]
    if notice := undeletable_notice():
        lines.append(notice)
    if lines:
        say("\n".join(["", *lines]), "yellow")
    say(
        "\nMore: cw status|logs|tail|history|stop|restart AGENT (its name or number)"
        if agents
        else f"No agents yet: {known_agents()}.",
        "dim",
    )
    return 0


def cmd_status(args: Args) -> int:
    if not named_agent(args):
        return cmd_ls(args)
    agent = describe_agent(find_agent(named_agent(args)), exact=True)
    if args.json:
        say_json(agent)
        return 0
    last = as_dict(agent["lastRegistered"])
    registered = f"{last.get('at')} (hub {last.get('hubVersion')}, project {last.get('projectId') or 'none'})"
    stale = f" (stale pid file: {agent['stalePid']})" if agent["stalePid"] else ""
    task = (f"{agent['task']['id']}: " if agent["task"] else "") + task_text(agent, 200)
    rows = [
        ("agent id", agent["agentId"]),
        ("state", state_text(agent) + stale),
        ("active task", task or "none"),
        *remarks(agent),
    ]
    rows += [("unconfirmed", f"{frame['type']} for {frame['taskId']}") for frame in agent["unconfirmed"]]
    rows += [("last registered", registered if last else "never"), ("log", agent["log"])]
    rows += [("version", agent["version"])] if agent["version"] else []
    say("\n".join(f"{label + ':':<17}{text}" for label, text in rows))
    return 0


def say_attempt(record: Json) -> None:
    def text(name: str) -> str:
        return as_text(record.get(name))

    usage = Usage.from_json(as_dict(record.get("usage")))
    who = "cw run" if text("agent").startswith(RUN_SLOT_PREFIX) else text("agent")
    heading = f"{text('startedAt')[:16].replace('T', ' ')} UTC  {text('status')}  {text('key')}: {text('title')}"
    say(heading, {"completed": "green", "failed": "red"}.get(text("status"), "yellow"))
    steps = ", ".join(f"{name} {span_text(as_number(took))}" for name, took in as_dict(record.get("steps")).items())
    facts = [f"{who}, {text('engine')}, attempt {record.get('attempt')}", steps, usage.describe() if any(usage) else ""]
    for line in ("; ".join(filter(None, facts)), one_line(text("error"), 200), text("link") or text("branch")):
        if line:
            say(f"    {line}")


def cmd_history(args: Args) -> int:
    folders = [find_agent(named_agent(args))] if named_agent(args) else all_folders()
    records = read_history(folders, newest=args.limit)[-args.limit :]
    if args.json:
        say_json([{name: value for name, value in record.items() if name != "memory"} for record in records])
    elif not records:
        say("No tasks yet.")
    else:
        for record in records:
            say_attempt(record)
    return 0


# ==== 76. cw logs and tail ====

FOLLOW_EVERY_S = 0.25


class Follower:
    """Reads what is added to a log. It finds its place again after a rotation or a cut at the size limit."""

    def __init__(self, path: Path, lines: int) -> None:
        self.path, self.offset, self.last, self.lines = path, 0, b"", lines

    def _unread(self, path: Path) -> bytes | None:
        """What follows the last bytes that we showed. None if this file does not hold them."""
        with suppress(OSError), open(path, "rb") as file:
            if self.lines:
                self.offset = max(0, file.seek(0, os.SEEK_END) - self.lines * 4 * KIB)
            file.seek(self.offset - len(self.last))
            data = file.read()
            if not data.startswith(self.last):
                file.seek(0)
                data = file.read()
                if (place := data.rfind(self.last)) < 0:
                    return None
                self.offset, data = place + len(self.last), data[place:]
            return data[len(self.last) :]
        return None

    def read(self) -> str:
        rotated, data = b"", self._unread(self.path)
        if data is None and self.path.exists():
            rotated = self._unread(Path(f"{self.path}.1")) or b""
            self.offset, self.last = 0, b""
            data = self._unread(self.path)
        whole = data[: data.rfind(b"\n") + 1] if data else b""
        self.offset, self.last = self.offset + len(whole), (self.last + whole[-512:])[-512:]
        lines, self.lines = self.lines, 0
        return last_lines(decode(whole), lines, MIB) + "\n" if lines and whole else decode(rotated + whole)


def follow(newest: Callable[[], Path | None], lines: int, args: Args, headed: bool, nothing: str) -> int:
    follower = None
    on_stop_signals(raise_interrupt)
    with suppress(KeyboardInterrupt):
        if not newest():
            say(nothing)
        while True:
            path, text = newest(), follower.read() if follower else ""
            if path and (not follower or follower.path != path):
                follower = Follower(path, lines if not follower else 0)
                text += f"==> {path} <==\n" * headed + follower.read()
            if (text and not say(text, end="")) or not args.follow:
                break
            time.sleep(FOLLOW_EVERY_S)
    return 0


def cmd_logs(args: Args) -> int:
    if not named_agent(args) and not agent_folders():
        say("No agents yet, so no log.")
        return 0
    path = choose_agent(args) / "worker.log"
    return follow(lambda: path if path.exists() else None, 200, args, False, f"No log yet at {path}.")


def cmd_tail(args: Args) -> int:
    folders = [choose_agent(args)] if named_agent(args) or agent_folders() else all_folders()

    def newest() -> Path | None:
        return max((path for folder in folders for path in task_logs(folder)), key=file_stamp, default=None)

    return follow(newest, 40, args, True, "No task has run yet.")


# ==== 77. cw check ====


def survey(clone: Clone, settings: Settings) -> list[Finding]:
    prober = Prober(clone.path)
    jobs = [partial(prober.engine_version, name, len(settings.engines) == 1) for name in settings.engines]
    findings, *engines = in_parallel([partial(prober.project, clone, True), *jobs])
    present = [name for name, found in zip(settings.engines, engines) if found.level == "ok"]
    logins = in_parallel(partial(prober.engine_login, name) for name in present)
    shown = [found for found in engines if found.level == "ok" or not present or len(engines) < len(ENGINES)]
    return [*findings, *shown, *logins, engines_finding([found.level == "ok" for found in logins])]


def engines_finding(usable: Sequence[bool]) -> Finding:
    if any(usable):
        return Finding("ok", "engines", f"{sum(usable)} can take tasks")
    return Finding("fail", "engines", "none can take a task", "mend one, as the lines above say")


def install_missing(findings: Sequence[Finding], args: Args) -> bool:
    """Offer the installs that need no sudo. Returns whether any was tried."""
    commands = sorted(
        dict.fromkeys(tuple(found.install) for found in findings if found.install), key=lambda c: c[0] == "npm"
    )
    if not commands:
        return False
    say("\n  ".join(["These can be installed now:", *map(" ".join, commands)]), to_stderr=True)
    agreed = args.yes or ask("Install them?", default=True)
    if agreed is None:
        say("There is no terminal to ask on, so nothing is installed. Give -y to install.", to_stderr=True)
    for command in commands if agreed else ():
        if command == (PYTHON_SHIMS,):
            for name, content in INSTALLER.python_shims().items():
                shim = Path.home() / ".local" / "bin" / name
                if not shim.exists() or "written by cw check" in peek(shim):
                    shim.parent.mkdir(parents=True, exist_ok=True)
                    write_atomic(shim, content, 0o755)
            continue
        say(f"$ {' '.join(command)}", to_stderr=True)
        ran = run(
            command,
            REHEARSAL_TIMEOUT_S,
            cwd=Path.home(),
            merge=True,
            out=Lines(partial(say, colour="dim", to_stderr=True)),
        )
        if ran.code:
            warn(f"that failed ({ran.err or f'exit {ran.code}'})")
        INSTALLER.refresh_path()
    return bool(agreed)


def rehearsal_fingerprint(clone: Clone, commit: str, findings: Sequence[Finding]) -> str:
    """Everything on which the result of setup depends, tool versions included."""
    listing = clone.git.paths("ls-tree", "-r", "-z", commit)
    inputs = [
        entry
        for entry in listing
        if re.search(rf"{INSTALL_INPUTS}|lefthook|\.husky/|\.githooks/", "/" + entry.partition("\t")[2])
    ]
    tools = [found[1:3] for found in findings if found.name in TOOLS and found.name != "gh"]
    return digest(inputs, tools, *map(os.environ.get, ("CORTEX_SETUP_CMD", "CORTEX_TEST_CMD")))


def untested_warning(root: Path) -> Finding:
    guesses = {"node": "npm test", "python": "pytest", "go": "go test ./...", "rust": "cargo test"}
    guess = next((guesses[kind.family] for kind in kinds_of(root) if kind.family in guesses), "make test")
    lines = json.dumps({"worker": {"testCommand": guess}}, indent=2)
    return Finding(
        "warn", "tests", "no test command is set, so tasks go untested", f"put yours in {PROFILE_PATH}:\n{lines}"
    )


def rehearse(clone: Clone, commit: str, to_stderr: bool) -> Iterator[Finding]:
    """Run setup and tests as a task would, in a temporary worktree."""
    folder = Folder(f".check-{os.urandom(4).hex()}")
    tree = Worktree(folder, clone)
    transcript = Transcript(None, tree.path, echo=lambda text: say(text, "dim", to_stderr))
    env = {"CORTEX_TASK_AGENT": "check", "CORTEX_TASK_ID": "check", "CORTEX_TASK_KEY": "check"}
    shell = Shell(tree, transcript, Cancel(), REHEARSAL_TIMEOUT_S, env)
    try:
        tree.owner.take_charge()
        tree.check_out(commit)
        profile = load_profile(tree.path)
        tree.run_checkout_hook(commit, shell.cancel)
        copy_files(tree, profile)
        if (
            tree.signs()
            and (ran := tree.git.run("commit-tree", "-S", "-m", "check", "HEAD^{tree}", env=tree.identity())).code
        ):
            raise CwError(f"git cannot sign a commit: {one_line(ran.why, 200)}", SIGNING_FIX)
        for step, command in (("setup", setup_command_for(tree.path, profile)), ("tests", test_command_for(profile))):
            if not command:
                yield from [untested_warning(tree.path)] if step == "tests" else []
                continue
            say(f"• {step}: {command}", to_stderr=to_stderr)
            began = time.monotonic()
            with turn_to_test(shell, profile._replace(parallel_tests=profile.parallel_tests or step == "setup")):
                failure, output, _ = shell(step, command)
            if failure:
                detail = f"{command} failed ({failure})\n{last_lines(output, 40, 8000)}".rstrip()
                yield Finding("fail", step, detail, f"make it pass in a fresh clone, or change it in {PROFILE_PATH}")
                return
            yield Finding("ok", step, f"{command} passed in {span_text(time.monotonic() - began)}")
            if keys := tree.changed_config():
                yield Finding("warn", "note", f"{step} changed the clone's git config: {', '.join(keys)}")
    except CwError as error:
        yield Finding("fail", "rehearsal", error.message, error.fix)
    finally:
        tree.owner.end_all()
        tree.discard()
        remove_tree(folder.path)


def check_stamps() -> Path:
    return Path.home() / ".cortex" / "check"


def rehearse_if_needed(clone: Clone, findings: Sequence[Finding], args: Args) -> Iterator[Finding]:
    import hashlib

    commit = clone.git.resolve(f"refs/remotes/origin/{clone.default_branch()}")
    if not commit:
        lacking = (
            "its default branch has not been fetched" if clone.origin else "there is none, and `cw start` needs one"
        )
        yield Finding("warn", "origin", f"{lacking}; HEAD is rehearsed", "push to a remote named origin, and fetch")
        commit = clone.git.resolve("HEAD")
    if not commit:
        raise CwError("this repository has no commit to rehearse", "commit and push something first")
    if (
        peek(clone.path / PROFILE_PATH).split()
        != decode(clone.git.run("cat-file", "blob", f"{commit}:{PROFILE_PATH}").out).lstrip("\ufeff").split()
    ):
        yield Finding(
            "warn", "profile", "this clone's differs from the origin's, which tasks use", "commit and push it, or pull"
        )
    stamp = check_stamps() / f"{hashlib.sha256(os.fsencode(os.path.realpath(clone.path))).hexdigest()[:16]}.json"
    fingerprint, passed = rehearsal_fingerprint(clone, commit, findings), True
    if args.if_changed and f'"{fingerprint}"' in peek(stamp):
        yield Finding("ok", "rehearsal", "skipped: nothing has changed since it last passed")
        return
    stamp.unlink(missing_ok=True)
    for finding in rehearse(clone, commit, args.json):
        passed = passed and finding.level != "fail"
        yield finding
    if passed:
        write_json(
            make_private_folder(stamp.parent) / stamp.name, {"fingerprint": fingerprint, "at": iso_time(time.time())}
        )


def conclude(findings: Sequence[Finding], args: Args, good: str, bad: str) -> int:
    ready = all(finding.level != "fail" for finding in findings)
    if args.json:
        say_json({"ok": ready, "findings": map_text([finding.to_json() for finding in findings], public)})
    else:
        say(f"\n{good if ready else bad}", "green" if ready else "red")
    return 0 if ready else 1


def shown(findings: Iterable[Finding], args: Args) -> list[Finding]:
    """Print each as it comes. With --json, stdout is for the JSON alone."""
    collected = []
    for finding in findings:
        say_finding(finding, args.json)
        collected.append(finding)
    return collected


def cmd_check(args: Args) -> int:
    settings = settings_to_inspect(args)
    clone = Clone(Path(settings.repo))
    withhold_keys(clone.path, settings)
    on_stop_signals(raise_interrupt)
    findings = shown(survey(clone, settings), args)
    if install_missing(findings, args):
        say("Looking again. If a new tool is still not found, open a new terminal.", to_stderr=True)
        findings = shown(survey(clone, settings), args)
    if all(finding.level != "fail" for finding in findings):
        findings += shown(rehearse_if_needed(clone, findings, args), args)
    return conclude(findings, args, "This machine is ready.", "This machine is not ready: mend what is marked ✗.")


# ==== 78. cw update ====

OPERATOR_PAGE = "docs/serving.md"


def source_file() -> Path:
    return worker_home() / "source-url"  # plain text, as the install scripts read it too


def fetch_release(args: Args) -> tuple[bytes, str]:
    """The first source that has our file, and its address."""
    chosen = as_text(args.source) or os.environ.get("CORTEX_WORKER_URL", "").strip() or peek(source_file()).strip()
    urls, problems = [chosen] if chosen else [], []
    if not args.source:
        try:
            urls += [find_hub(args, repo_path(args))[0] + route for route in HUB_ROUTES]
        except CwError as error:
            problems.append(error.message)
    for url in urls:
        try:
            source = download(url, DOWNLOAD_TIMEOUT_S)
            version_in(source)
            return source, url
        except CwError as error:
            problems.append(f"{url}: {error.message}")
    fix = f"check --hub and the network, set CORTEX_WORKER_URL, or have the operator serve the file ({OPERATOR_PAGE})"
    raise CwError("\n  ".join([f"no source has {FILE_NAME}, so nothing was changed:", *problems]), fix)


def move_agents_over() -> int:
    """Ask each running agent to try the new file once it is idle. Wait for those that are idle now."""
    asked_at, source = time.time(), this_file().read_bytes()

    def move(folder: Folder) -> None:
        def result() -> Json:
            reload = as_dict(read_state(folder).get("reload"))
            return reload if as_number(reload.get("at")) > asked_at else {}

        before = read_state(folder)
        send_request(folder, "reload")
        if before.get("task") or before.get("link") != "connected" or not wait_until(result, 3 * NETWORK_TIMEOUT_S):
            say(f"{folder.name} moves over once it is idle and connected")
            return
        error = result()["error"]
        if not wait_until(lambda: running_as(folder) and read_state(folder).get("link") == "connected", START_WAIT_S):
            error = f"it did not come back; went back to v{roll_back(this_file(), source)}"
            stop_agent(folder, "restart")
            start_in_background(saved_launch(settings_to_restart(folder)))
        if error:
            raise CwError(f"{folder.name} stays as it was: {error}", f"see `cw logs {folder.name}`")
        say(f"{folder.name} runs v{read_state(folder).get('version')}")

    return for_each([folder for folder in agent_folders() if running_as(folder) == "cw"], move)


def cmd_update(args: Args) -> int:
    file = this_file()
    if any(file.parent.glob("cortex_worker-*.dist-info")):
        raise CwError("this copy was installed by pip", "update it the same way: `pip install --upgrade` its source")
    if args.rollback and (args.check or args.source):
        raise UsageError("--rollback goes with neither --check nor --from")
    if args.rollback:
        say(f"went back from v{__version__} to v{roll_back(file)}")
    else:
        source, url = fetch_release(args)
        if source == file.read_bytes():
            say(f"already v{__version__}")
        elif args.check:
            say(f"v{version_in(source)} is available at {url}; this is v{__version__}")
        else:
            try:
                trial_run(source, file)
            except CwError as error:
                raise CwError(f"refused {url}: {error}; nothing was changed", "tell whoever serves that file") from None
            with update_lock(file).holding(Cancel()):
                replace_file(file, source)
            say(f"updated from v{__version__} to v{version_in(source)}")
    if args.restart and not args.check:
        return move_agents_over()
    if not args.check and any(running_as(folder) == "cw" for folder in agent_folders()):
        say("Running agents keep their version until `cw update --restart` or `cw restart`.")
    return 0


# ==== 79. cw doctor ====


def attempt_step(name: str, step: Callable[[], str], level: str = "fail") -> Finding:
    try:
        return Finding("ok", name, step())
    except CwError as error:
        return Finding(level, name, error.message, error.fix or "check the hub's address, and ask its operator")


def doctor_tools(settings: Settings, thorough: bool) -> Iterator[Finding]:
    prober = Prober(Path(settings.repo) if os.path.isdir(settings.repo) else Path.home())

    def python() -> str:
        tls_context()
        return f"{sys.version.split()[0]} on {SYSTEM.name}; cw {__version__}"

    def engine(name: str) -> list[Finding]:
        found = [prober.engine_version(name)]
        found += [prober.engine_login(name)] if found[-1].level == "ok" else []
        if thorough and found[-1].level == "ok":
            found.append(try_engine(name, Folder(f".probe-{os.urandom(4).hex()}"), Cancel(), thorough=True))
        return found

    yield attempt_step("python", python)
    needs = (NEED_GIT, NEED_GH)
    git, gh, *engines = in_parallel(
        [*(partial(prober.need, n) for n in needs), *(partial(engine, n) for n in settings.engines)]
    )
    yield from (git, gh, *(found for group in engines for found in group))
    yield engines_finding([group[-1].level == "ok" for group in engines])


def doctor_hub(args: Args, hub: str, key: str) -> Iterator[Finding]:
    def health() -> str:
        download(f"{hub}/health", NETWORK_TIMEOUT_S)
        return "healthy"

    def version() -> str:
        served = version_in(fetch_release(Args(**{**vars(args), "source": None, "hub": hub}))[0])
        if served != __version__:
            raise CwError(f"this is v{__version__}, and the hub serves v{served}", "run `cw update`")
        return f"v{served}, as the hub serves"

    def handshake() -> str:
        socket = open_hub_socket(hub, key, f"doctor-{os.urandom(3).hex()}")  # it never registers, so gets no task
        try:
            with deadline_on(socket.sock, NETWORK_TIMEOUT_S):
                kind = parse_frame(*socket.receive()).get("type")
        except Closed as closed:
            raise refusal_for(closed) from None
        socket.say_goodbye()
        if kind != "welcome":
            raise CwError(f"the first frame was {kind!r:.60}, not a welcome")
        return "the hub accepts the key"

    steps = (("hub health", health, "fail"), ("worker version", version, "warn"), ("handshake", handshake, "fail"))
    yield from in_parallel(partial(attempt_step, *step) for step in steps)


def doctor_origin(settings: Settings, hub: str, key: str) -> Iterator[Finding]:
    def origin() -> str:
        clone = Clone(Path(settings.repo))
        clone.need_origin()
        if (ran := clone.git.run("ls-remote", "origin", "HEAD", timeout=2 * NETWORK_TIMEOUT_S)).code:
            raise CwError(
                f"cannot read {strip_credentials(clone.origin)}: {one_line(ran.why, 300)}", origin_fix(ran.why)
            )
        commit = clone.git.resolve("HEAD") or clone.git.resolve("refs/remotes/origin/HEAD")
        check_push(clone.git, commit, timeout=2 * NETWORK_TIMEOUT_S)
        return f"{strip_credentials(clone.origin)} can be read and pushed to"

    def project() -> str:
        origin = Clone(Path(settings.repo)).origin
        if key and hub_knows_repository(hub, key, origin) is False:
            raise CwError(unknown_repository(origin), UNKNOWN_REPOSITORY_FIX)
        last = read_state(settings.folder).get("lastRegistered")
        if last and not last.get("projectId"):
            raise CwError(
                "the hub matched this repository to no project", "set the project's git URL on the hub to the origin's"
            )
        return f"project {last['projectId']}" if last else "unknown until this agent has registered"

    yield attempt_step("origin", origin)
    yield attempt_step("project mapping", project, "warn")


def doctor_mcp(settings: Settings, hub: str) -> Iterator[Finding]:
    def entry_of(engine: type[Engine]) -> str:
        try:
            entry = engine.mcp_entry(Path(settings.repo))
        except (ValueError, OSError) as error:
            raise CwError(f"its config cannot be read: {error}", "correct that file") from None
        if entry and entry.url and hub_base(entry.url) != hub:
            raise CwError(
                f"{entry.file} names another hub, {hub_base(entry.url)}", f"set it to {hub}/mcp, or remove it"
            )
        if not entry and not engine.takes_mcp:
            raise CwError("it has no entry, so it cannot call the hub's tools", engine.mcp_advice(f"{hub}/mcp"))
        return f"its own entry in {entry.file}" if entry else "cw supplies the entry for each run"

    for name in installed_engines(settings.engines):
        yield attempt_step(f"MCP config {name}", partial(entry_of, ENGINES[name]), "warn")


def cmd_doctor(args: Args) -> int:
    on_stop_signals(raise_interrupt)
    findings, hub, key = [], "", ""
    try:
        settings = settings_to_inspect(args)
    except Damaged as damage:
        settings = fresh_settings(args, damage.path.parent.name)
        findings.append(Finding("fail", "saved settings", damage.message, "start the agent anew with `cw start`"))
    repo = Path(settings.repo)

    def config() -> str:
        nonlocal hub, key
        hub, hub_source = find_hub(args, repo, settings.hub)
        key, key_source = find_key(settings.api_key if hub == (settings.hub or hub) else given_key(args), hub, repo)
        saved_key = settings.api_key and settings.hub and not args.api_key
        return f"{hub} (from {hub_source}); key from {'start.json' if saved_key else key_source}"

    configured = attempt_step("hub config", config)
    withhold_keys(repo, settings)
    findings = shown([*findings], args) + shown(doctor_tools(settings, args.probe), args) + shown([configured], args)
    findings += shown(doctor_hub(args, hub, key) if key else (), args) + shown(doctor_origin(settings, hub, key), args)
    findings += shown(doctor_mcp(settings, hub) if hub else (), args)
    return conclude(findings, args, "No problem found.", "Mend what is marked ✗.")


# ==== 80. cw service ====

# A service starts with a bare environment. These are what it needs to find its engines and the network.
SERVICE_VARIABLES = (
    r"(?i)PATH|LANG|LC_ALL|\w+_PROXY|SSL_CERT_\w+|NODE_EXTRA_CA_CERTS|\w+_CONFIG_DIR|CODEX_HOME|IS_SANDBOX"
)


def install_service(folder: Folder) -> int:
    settings, manager = settings_to_restart(folder), SERVICE_MANAGER(folder)
    if settings.ephemeral or settings.once or settings.idle_exit_min:
        raise CwError(
            f"{folder.name} is a throwaway agent", "start it again without --once, --idle-exit and --ephemeral"
        )
    launch = saved_launch(settings)
    preflight(settings)
    made = as_list(as_dict(service_receipt(folder)).get("made")) or [
        str(path) for path in manager.file.parents if not path.exists()
    ]
    env = {name: value for name, value in os.environ.items() if re.fullmatch(SERVICE_VARIABLES, name)}
    write_json(folder / "service.json", {"env": env, "made": made})
    manager.file.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(
        manager.file, manager.definition([*command_for(this_file()), "service", "run", str(folder.path)]), 0o644
    )
    was_running = running_as(folder)
    try:
        stop_agent(folder, "restart")
        manager.enable()
        start_in_background(launch)
    except CwError:
        remove_service(folder)
        if was_running and not running_as(folder):
            start_daemon(launch)
        raise
    say(f"installed {manager.file}\n{manager.advice()}".strip())
    if lost := sorted(
        name.rpartition(" ")[2] for name in set(SECRETS.names.values()) if re.search("_(?:API_KEY|TOKEN)$", name)
    ):
        warn(f"the service does not get {', '.join(lost)}; sign the engines and gh in instead")
    return 0


def run_service(path: Path) -> int:
    """What the service manager starts. It leaves its exit code for `cw restart` to read."""
    os.environ["CORTEX_WORKER_HOME"] = str(path.parent)
    folder = Folder(path.name)
    manager, log, code = SERVICE_MANAGER(folder), Log(folder), 2  # settings that are wrong stay wrong
    try:
        os.environ.update(as_dict(as_dict(service_receipt(folder)).get("env")))
        SECRETS.learn(os.environ.items())
        launch, code = saved_launch(settings_to_restart(folder)), 1
        if running_as(folder):
            return 0
        code = serve(launch) if manager.supervises else supervise(launch._replace(supervised=True))
    except CwError as error:
        log.write("ERROR", str(error))
        code = max(code, error.exit_code)
    write_atomic(folder / "service.exit", encode(str(code)))
    return manager.refusal_exit if code == 2 else code


def supervise(launch: Launch) -> int:
    """Start the agent again until it is stopped or refused. One that was killed leaves its pid file."""
    while (code := run(launch.command, math.inf, stdin=launch.to_line()).code) not in (0, 2) or pid_in(
        launch.settings.folder
    ):
        time.sleep(0 if code == RELOAD_EXIT else 3)
    return code


def cmd_service(args: Args) -> int:
    if args.action == "run":
        return run_service(Path(args.agent or ""))
    folder = choose_agent(args)
    if args.action == "install":
        return install_service(folder)
    if not service_receipt(folder):
        say(f"{folder.name} has no service")
        return 0
    stop_agent(folder, "stop")
    remove_service(folder)
    say(f"removed the service of {folder.name}; the agent is stopped")
    return 0


# ==== 81. cw install and uninstall ====

LAUNCHER_MARK = "written by cw install"
PATH_MARK = "added by cw install"


def install_launcher(receipt: Json) -> None:
    folder, default_home = Path.home() / ".local" / "bin", Path.home() / ".cortex" / "worker"
    home = None if worker_home() == default_home else worker_home()
    name, content = INSTALLER.launcher(command_for(installed_file()), LAUNCHER_MARK, home)
    launcher = folder / name
    if os.path.lexists(launcher) and not re.search(rf"{LAUNCHER_MARK}|cortex-worker\.mjs", peek(launcher, 8 * KIB)):
        warn(f"{launcher} is another program, and is left alone; run ours as: {base_python()} {installed_file()}")
        return
    receipt.setdefault("made", [str(path) for path in (folder, folder.parent) if not path.exists()])
    folder.mkdir(parents=True, exist_ok=True)
    if read_bytes(launcher, MIB) != content:
        write_atomic(launcher, content, 0o755)
    receipt["launcher"] = str(launcher)
    if str(folder) not in os.get_exec_path() and (added := INSTALLER.add_to_path(PATH_MARK)):
        receipt["path"] = [*as_list(receipt.get("path")), added]
        say(f"added {folder} to PATH in {added['where']}; open a new terminal to use `cw`", to_stderr=True)
    if (winner := which("cw")) and not os.path.samefile(winner, launcher):
        warn(f"`cw` runs {winner}, which comes earlier on PATH than {launcher}")


def cmd_install(args: Args) -> int:
    """Only the scripts pass a command. It is looked at here, and they run it afterwards."""
    target, source, receipt = installed_file(), this_file().read_bytes(), install_receipt()
    upcoming: Args | None = args.upcoming
    make_private_folder(worker_home())
    if read_bytes(target, DOWNLOAD_LIMIT) != source:
        trial_run(source, target)
        with update_lock(target).holding(Cancel()):
            replace_file(target, source)
        say(f"installed cw {__version__} in {worker_home()}", to_stderr=True)
    if url := os.environ.get("CORTEX_WORKER_URL", "").strip():
        write_atomic(source_file(), encode(url + "\n"))
    if hub := as_text(upcoming and upcoming.hub) or os.environ.get("CORTEX_HUB_URL"):
        receipt["hub"] = hub_base(hub)
    try:
        if os.environ.get("CORTEX_SKIP_CW") != "1":
            install_launcher(receipt)
    except OSError as error:
        warn(f"could not set up the `cw` command: {explain(error)}")
    write_json(worker_home() / "install.json", receipt)
    if (
        upcoming
        and upcoming.command == "start"
        and os.environ.get("CORTEX_SKIP_CHECK") != "1"
        and not is_url(upcoming.repo or "")
    ):
        with suppress(CwError):  # `start` comes next, and says the same
            cmd_check(Args(**{**vars(upcoming), "if_changed": True, "before_start": True}))
    return 0


def cmd_uninstall(args: Args) -> int:
    home, receipt = worker_home(), install_receipt()
    if not (args.yes or ask(f"Stop all agents, and remove cw and their folders in {home}?", default=False)):
        raise CwError("nothing was removed", "answer yes, or give -y where there is no terminal")
    running = list(filter(running_as, all_folders()))
    if for_each(running, lambda folder: say(f"{folder.name} {stop_agent(folder, 'stop')}")):
        return 1
    folders = all_folders()
    refuse_to_lose(
        [] if args.discard_work else [work for folder in folders for work in unpushed_work(folder)], "uninstall"
    )
    for folder in folders:
        with stopped_agent(folder) as lock:
            Owner(folder.path).end_survivors()
            remove_agent(folder, lock)
    for added in as_list(receipt.get("path")):
        INSTALLER.remove_from_path(added)
    launcher = Path(as_text(receipt.get("launcher")))
    shims = [Path.home() / ".local" / "bin" / name for name in INSTALLER.python_shims()]
    ours = [path for path in (launcher, *shims) if "written by cw " in peek(path, 8 * KIB)]
    ours += [installed_file(), previous_of(installed_file()), source_file(), home / "install.json", check_stamps()]
    for pattern in ("__pycache__/cortex_worker.*", ".check-*", ".probe-*", f"{RUN_SLOT_PREFIX}*"):
        ours += home.glob(pattern)
    for path in ours:
        remove_tree(path)
    remove_if_empty(home / "__pycache__", home, check_stamps().parent, *map(Path, as_list(receipt.get("made"))))
    say(f"cw is uninstalled\n{undeletable_notice()}".strip())
    return 0


# ==== 82. Command table ====


def cmd_hub_url(args: Args) -> int:
    say(find_hub(args, repo_path(args))[0])
    return 0


def cmd_version(args: Args) -> int:
    if args.self_test:  # for `cw update`, which runs it on the new file
        websocket_library()
        for name in COMMANDS:
            build_parser(name).format_help()
    say(__version__)
    return 0


def cmd_help(args: Args) -> int:
    if args.topic:
        say(build_parser(args.topic).format_help(), end="")
        return 0
    commands = "\n".join(f"  {name:<11}{command.purpose}" for name, command in COMMANDS.items())
    intro = f"cw {__version__}: runs coding agents unattended, for a Cortex Hub or by itself"
    more = "`cw COMMAND --help` shows its options and an example."
    say(paragraphs(intro, "usage: cw COMMAND [AGENT] [OPTIONS]", commands, more), end="")
    return 0


def checked(convert: Callable[[str], Any], is_right: Callable[[Any], object], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with suppress(ValueError):
            if is_right(value := convert(text)):
                return value
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not {wanted}")

    return parse


MINUTES = checked(float, as_number, "a number of minutes above 0")
ENGINE_LIST = checked(split_list, lambda names: names and set(names) <= set(ENGINES), f"a list of {', '.join(ENGINES)}")
# Name: spellings, placeholder (none for a switch), help, and how to read its value.
FLAGS: dict[str, tuple[str, str, str, Callable[[str], Any]]] = {
    "agent_id": ("--agent-id", "ID", "the agent, in place of the argument", checked(str.strip, bool, "a name")),
    "repo": ("--repo", "PATH", "the clone, or for start and run a git URL (default: this folder)", str),
    "hub": ("--hub", "URL", "the hub (default: CORTEX_HUB_URL, or an IDE's config)", str),
    "api_key": ("--api-key", "KEY", "the hub key; CORTEX_API_KEY keeps it out of the process list", str),
    "engines": ("--engines", "LIST", f"engines to offer, in order (default: {','.join(ENGINES)})", ENGINE_LIST),
    "capabilities": ("--capabilities", "LIST", "capabilities to tell the hub", split_list),
    "engine_timeout": (
        "--engine-timeout",
        "MIN",
        "limit for each engine turn, setup and test run (default: 90)",
        MINUTES,
    ),
    "stall_timeout": (
        "--stall-timeout",
        "MIN",
        "limit for an engine's silence, doubled inside a tool (default: 30)",
        MINUTES,
    ),
    "repair_rounds": (
        "--repair-rounds",
        "N",
        "how often failing tests go back to the engine (default: 1)",
        checked(int, PROFILE_KEYS["repairRounds"][1], PROFILE_KEYS["repairRounds"][0]),
    ),
    "daemon": ("-d --daemon", "", "run in the background", str),
    "once": ("--once", "", "exit after one task", str),
    "idle_exit": ("--idle-exit", "MIN", "exit after this long with no task", MINUTES),
    "ephemeral": ("--ephemeral", "", "keep the key off the disk, and remove the agent's folder on exit", str),
    "all": ("--all", "", "every agent", str),
    "drain": ("--drain", "", "finish the running task first", str),
    "follow": ("-f --follow", "", "keep printing what is added", str),
    "json": ("--json", "", "print JSON", str),
    "limit": ("-n --limit", "N", "how many to show (default: 20)", checked(int, as_number, "a number above 0")),
    "yes": ("-y --yes", "", "do not ask", str),
    "if_changed": ("--if-changed", "", "skip the rehearsal if nothing has changed since it passed", str),
    "probe": ("--probe", "", "have each engine edit a file and run a command (costs a few tokens)", str),
    "discard_work": ("--discard-work", "", "also delete work that exists nowhere else", str),
    "description": ("--description", "TEXT", "what to do, in full", str),
    "description_file": ("--description-file", "FILE", "the same from a file; - is stdin", str),
    "engine": (
        "--engine",
        "NAME",
        "the engine (default: the first that is installed and signed in)",
        checked(str, ENGINES.__contains__, f"one of {', '.join(ENGINES)}"),
    ),
    "model": ("--model", "NAME", "the engine's model", str),
    "effort": ("--effort", "LEVEL", "the engine's effort, such as high", str),
    "exec": (
        "--exec",
        "CMD",
        "a shell line as the engine; it gets the prompt on stdin",
        checked(str, str.strip, "a command"),
    ),
    "test": ("--test", "CMD", "the test command; empty for none", str),
    "setup": ("--setup", "CMD", "the setup command; empty for none", str),
    "base": ("--base", "BRANCH", "the branch to start from (default: the origin's default branch)", str),
    "branch": ("--branch", "BRANCH", "the branch to work on (default: a new cx/… branch)", str),
    "no_push": ("--no-push", "", "leave the result on a local branch", str),
    "check": ("--check", "", "only say whether there is another version", str),
    "rollback": ("--rollback", "", "go back to the version before", str),
    "source": ("--from", "URL", "take the file from this address", str),
    "restart": ("--restart", "", "move running agents over as each becomes idle", str),
    "handover": ("--handover", "", argparse.SUPPRESS, str),
    "self_test": ("--self-test", "", argparse.SUPPRESS, str),
}
# The Node worker takes these with every command, and ignores them where they have no use.
TOLERATED = "agent_id repo hub api_key engines capabilities engine_timeout daemon follow probe"
AGENT_SETTINGS = "hub api_key engines capabilities engine_timeout stall_timeout repair_rounds"
OPTIONAL_AGENT: Json = {"agent": {"nargs": "?", "help": "an agent's name, or its number in `cw ls`"}}


class Command(NamedTuple):
    action: Callable[[Args], int]
    purpose: str
    example: str
    flags: str = ""
    arguments: Mapping[str, Json] = {}


COMMANDS = {
    "run": Command(
        cmd_run,
        "run one task here, with no hub",
        'cw run "Add a --verbose flag" --test "make test"',
        "description description_file engine model effort exec test setup base branch no_push json repo"
        " repair_rounds engine_timeout stall_timeout",
        {"title": {"help": "what to do, in one line"}},
    ),
    "start": Command(
        cmd_start,
        "connect an agent to a hub and take tasks",
        "cw start -d --hub https://hub.example.com",
        f"daemon agent_id repo {AGENT_SETTINGS} once idle_exit ephemeral handover",
        {"agent": {"nargs": "?", "help": "a name for the agent (default: HOST-REPOSITORY)"}},
    ),
    "ls": Command(cmd_ls, "list the agents of this machine", "cw ls --json", "json"),
    "status": Command(cmd_status, "show one agent", "cw status 1", "json", OPTIONAL_AGENT),
    "logs": Command(cmd_logs, "show an agent's log", "cw logs 1 -f", "follow", OPTIONAL_AGENT),
    "tail": Command(cmd_tail, "show the latest task's transcript", "cw tail 1 -f", "follow", OPTIONAL_AGENT),
    "history": Command(cmd_history, "list recent tasks", "cw history 1 -n 5", "limit json", OPTIONAL_AGENT),
    "stop": Command(
        cmd_stop, "stop an agent, handing its task back", "cw stop --all --drain", "all drain", OPTIONAL_AGENT
    ),
    "restart": Command(
        cmd_restart,
        "restart an agent in the background, with its saved settings",
        "cw restart 1 --engines claude,codex",
        f"all drain {AGENT_SETTINGS} once idle_exit",
        OPTIONAL_AGENT,
    ),
    "rm": Command(
        cmd_rm,
        "remove a stopped agent and its worktree",
        "cw rm old-agent",
        "discard_work",
        {"agent": {"help": OPTIONAL_AGENT["agent"]["help"]}},
    ),
    "check": Command(
        cmd_check,
        "see whether this machine can do the project's tasks",
        "cw check -y",
        "yes if_changed json repo engines",
        OPTIONAL_AGENT,
    ),
    "doctor": Command(
        cmd_doctor,
        "find out why an agent does not work",
        "cw doctor --probe",
        "probe json repo hub api_key engines",
        OPTIONAL_AGENT,
    ),
    "service": Command(
        cmd_service,
        "start an agent by itself, and again after a crash",
        "cw service install 1",
        "",
        {
            "action": {
                "choices": ("install", "uninstall", "run"),
                "metavar": "install|uninstall",
                "help": "add the service, or remove it",
            },
            **OPTIONAL_AGENT,
        },
    ),
    "install": Command(cmd_install, "put this file in place and `cw` on PATH", f"python3 {FILE_NAME} install"),
    "update": Command(
        cmd_update, "replace this file with the hub's", "cw update --restart", "check rollback source restart hub"
    ),
    "uninstall": Command(
        cmd_uninstall, "remove cw, its agents and all that they added", "cw uninstall -y", "yes discard_work"
    ),
    "hub-url": Command(cmd_hub_url, "print the hub's address", "cw hub-url", "hub"),
    "version": Command(cmd_version, "print the version", "cw version", "self_test"),
    "help": Command(cmd_help, "list the commands", "cw help run", "", {"topic": {"nargs": "?", "help": "a command"}}),
}
ALIASES = {"--version": "version", "-v": "version", "--help": "help", "-h": "help"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message += " (a title needs quotes)" if self.prog == "cw run" and "unrecognized" in message else ""
        raise UsageError(message, f"see `{self.prog} --help`\n{self.format_usage().rstrip()}")


def build_parser(name: str) -> Parser:
    if name not in COMMANDS:
        meant = nearest(name, COMMANDS, 0.6)
        raise UsageError(
            f"there is no command {name!r:.80}", f"did you mean `cw {meant}`?" if meant else "see `cw help`"
        )
    command = COMMANDS[name]
    layout = partial(argparse.RawDescriptionHelpFormatter, width=110, max_help_position=30)
    parser = Parser(
        f"cw {name}",
        None,
        command.purpose,
        f"example:\n  {command.example}",
        formatter_class=layout,
        allow_abbrev=False,
    )
    for argument, options in command.arguments.items():
        parser.add_argument(argument, **options)
    own = command.flags.split()
    for flag in dict.fromkeys(own + TOLERATED.split()):
        spellings, placeholder, text, convert = FLAGS[flag]
        kind: Json = {"metavar": placeholder, "type": convert} if placeholder else {"action": "store_true"}
        parser.add_argument(*spellings.split(), dest=flag, help=text if flag in own else argparse.SUPPRESS, **kind)
    return parser


def parse_arguments(argv: Sequence[str]) -> Args:
    name, *rest = argv or ["help"]
    name = ALIASES.get(name, name)
    defaults = {**dict.fromkeys([*FLAGS, "agent", "before_start", "upcoming"]), "command": name, "limit": 20}
    if name == "install" and rest[:1] == ["--"]:  # from the scripts, with the command that they will run next
        defaults["upcoming"] = (
            parse_arguments(rest[1:]) if rest[1:2] != ["install"] and not {"-h", "--help"} & set(rest) else None
        )
        rest = []
    parser = build_parser(name)
    args = parser.parse_args(rest, Args(**defaults))
    SECRETS.add_hub_key(given_key(args))
    if args.agent and (args.agent_id or args.all) or (args.all and args.agent_id):  # noqa: RUF021
        parser.error("name the agent only once: as an argument, with --agent-id, or with --all")
    return args


# ==== 83. Main ====


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    for flag, value in zip(words, [*words[1:], ""]):  # before a usage error could repeat it
        SECRETS.add_hub_key(value if flag == "--api-key" else flag.partition("--api-key=")[2])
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


if __name__ == "__main__":
    # All output is flushed, and a reader thread that is still running must not meet a dying interpreter.
    os._exit(main())
