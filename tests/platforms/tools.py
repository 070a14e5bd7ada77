"""Finds what install-tools installed. What is missing skips the test, or fails it when CI=true."""

import os
import shutil

from support.tools import CACHE, unavailable

TOOLS = CACHE / "platforms"
SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"


def program(name):
    """The full path of one of the system's programs."""
    path = shutil.which(name, path=SYSTEM_PATH)
    if not path:
        unavailable(f"{name} is missing: run tests/platforms/install-tools")
    return path


def installed(name):
    """The folder of one of the parts that install-tools keeps in the cache."""
    if not (TOOLS / f"{name}.done").exists():
        unavailable(f"{name} is missing: run tests/platforms/install-tools")
    return TOOLS / name


def require_root(purpose):
    if not hasattr(os, "geteuid") or os.geteuid() != 0:
        unavailable(f"{purpose} needs root")
