"""Where the real programs are: those that install-tools provides, and the system's basic ones."""

import functools
import os
import shutil
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cortex-worker-tests"
BASIC = """
    [ awk basename bash cat chmod cmp cp cut date dd df diff dirname du echo env expr false find flock
    getconf git git-receive-pack git-upload-pack grep gzip head hostname id kill ln ls mkdir mkfifo mktemp
    mv nohup od printenv printf ps pwd readlink realpath rm rmdir sed seq setsid sh sha256sum sleep sort
    stat stty tail tar tee test timeout touch tr true uname uniq wc which xargs yes
"""
INSTALLED = (
    "cargo",
    "claude",
    "codex",
    "gemini",
    "gh",
    "git-lfs",
    "go",
    "node",
    "npm",
    "npx",
    "old-git",
    "new-git",
    "pnpm",
    "new-pnpm",
    "yarn",
    "new-yarn",
    "husky",
    "poetry",
    "pre-commit",
    "rustc",
    "semver",
    "uv",
)


def which(name):
    """System folders come first: a version manager's shim does not work in a scratch HOME."""
    return shutil.which(name, path="/usr/bin:/bin") or shutil.which(name)


def unavailable(reason):
    __tracebackhide__ = True
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def need(name):
    """Return the path of a real program. Without it the test is skipped, or fails when CI=true."""
    __tracebackhide__ = True
    if name in ("python", "python3"):
        return os.path.realpath(sys.executable)
    path = CACHE / "bin" / name if name in INSTALLED else which(name)
    if path and os.path.exists(path):
        return os.readlink(path) if name in INSTALLED else path
    note = CACHE / "missing" / name
    reason = note.read_text().strip() if note.exists() else f"{name} is not installed"
    unavailable(reason)


@functools.cache
def basic_folder():
    """A folder of links to the BASIC programs, to stand in for /usr/bin with all that it may hold."""
    programs = {name: path for name in BASIC.split() if (path := which(name))}
    folder = CACHE / f"basic-{zlib.crc32(repr(programs).encode()):08x}"
    folder.mkdir(parents=True, exist_ok=True)
    for name, path in programs.items():
        with suppress(FileExistsError):
            (folder / name).symlink_to(path)
    return folder
