"""A new Unix user account on a machine with Python, git and curl, but no pip and no Node."""

import contextlib
import os
import pwd
import random
import re
import shutil
import signal
import tempfile
from pathlib import Path

from support.process import until

from .process import Process, checked, proc_files
from .rig import Rig
from .tools import SYSTEM_PATH, program, require_root

# The account's PATH holds the programs of these Debian packages, and the few named after them.
PACKAGES = ["bash", "coreutils", "dash", "diffutils", "findutils", "grep", "gzip", "procps", "sed", "tar"]
PROGRAMS = ["awk", "curl", "git", "git-receive-pack", "git-upload-pack", "hostname", "python3", "which"]


class Account(Rig):
    """The user `name`, with `home` filled from /etc/skel. `shared` is a folder of the user's beside it."""

    def __init__(self):
        require_root("creating a user account")

    def run(self, bash_line, env=None, timeout=60):
        """Runs a line of bash as the user, in `home` and with no terminal. Returns a CompletedProcess."""
        identity = {"user": self.uid, "group": self.gid, "extra_groups": [], "umask": 0o022}
        command = [program("bash"), "-c", bash_line]
        return Process(command, {**self.env, **(env or {})}, cwd=self.home, **identity).wait(timeout)

    def pids(self):
        """The ids of the user's live processes."""
        return pids_of(self.uid)

    def _start(self):
        # Not in pytest's folder, which only its owner can enter.
        root = Path(tempfile.mkdtemp(prefix="cw-account-", dir="/tmp"))
        self._cleanup.callback(shutil.rmtree, root)
        root.chmod(0o755)
        self.home, self.shared, self.bin = root / "home", root / "shared", root / "bin"
        link_programs(self.bin)

        self.uid = unused_id()
        self.name = f"cwtest{self.uid}"
        options = ["--create-home", "--home-dir", self.home, "--shell", "/bin/bash", "--no-log-init"]
        system("useradd", "--uid", self.uid, "--user-group", *options, self.name)
        self._cleanup.callback(system, "userdel", self.name)
        self._cleanup.callback(until, self._end_processes)
        self.gid = pwd.getpwnam(self.name).pw_gid
        for folder in (self.shared, root / "box"):
            folder.mkdir()
            os.chown(folder, self.uid, self.gid)
        self.env = {
            "PATH": self.bin,
            "LANG": "C.UTF-8",
            "HOME": self.home,
            "USER": self.name,
            "LOGNAME": self.name,
            "SHELL": "/bin/bash",
        }

    def _end_processes(self):
        """Kills what `run` left behind, and says whether nothing was left."""
        pids = self.pids()
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return not pids


def system(name, *arguments):
    return checked(Process([program(name), *arguments], {"PATH": SYSTEM_PATH}).wait()).stdout


def link_programs(folder):
    folder.mkdir()
    folder.chmod(0o755)
    packaged = re.findall(r"^(?:/usr)?/bin/(.+)$", system("dpkg-query", "--listfiles", *PACKAGES), re.M)
    for name in {*packaged, *PROGRAMS}:
        (folder / name).symlink_to(program(name))


def pids_of(uid):
    alive = re.compile(rb"^State:\t[^ZX].*^Uid:\t%d\t" % uid, re.M | re.S)
    return [pid for pid, status in proc_files("status") if alive.search(status)]


def unused_id():
    """A user id that no account and no process has, so that all that comes to have it is ours."""
    taken = {user.pw_uid for user in pwd.getpwall()}
    return next(n for n in random.sample(range(40000, 60000), 100) if n not in taken and not pids_of(n))
