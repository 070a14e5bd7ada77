"""A real `systemd --user` in its own mount, pid and cgroup namespaces, on the caller's network."""

import os
import tempfile
from pathlib import Path

from support.process import until
from support.tools import unavailable

from .process import Process, proc_file
from .rig import Rig
from .tools import SYSTEM_PATH, program, require_root

MANAGER = "/lib/systemd/systemd"
JOIN_CGROUP = 'echo $$ >"$0/cgroup.procs" && exec "$@"'
# This shell is process 1 of the namespace. It reaps orphans, and its end ends everything inside.
INIT = f"""
set -e
mount -t tmpfs none /run
mount -t cgroup2 none /sys/fs/cgroup
mkdir -p /run/systemd/system "$XDG_RUNTIME_DIR"
chmod 700 "$XDG_RUNTIME_DIR"
{MANAGER} --user --log-target=console &
until systemctl --user is-active -q default.target 2>/dev/null; do kill -0 $!; sleep 0.05; done
echo ready
wait
"""


class UserSystemd(Rig):
    """A user manager that reads its units from `home`. Process ids inside mean nothing outside."""

    def __init__(self, home):
        require_root("systemd in namespaces")
        program("systemctl")
        self.home = Path(home)
        self.env = {
            "PATH": SYSTEM_PATH,
            "LANG": "C.UTF-8",
            "HOME": self.home,
            "USER": "root",
            "XDG_RUNTIME_DIR": "/run/user/0",
        }

    def run(self, argv, env=None, cwd=None, timeout=60):
        """Runs a command inside the namespaces and returns a CompletedProcess."""
        enter = [program("nsenter"), f"--target={self._init}", "--mount", "--pid", "--cgroup"]
        enter.append(f"--wdns={Path(cwd or self.home).absolute()}")
        return Process([*enter, "--", *argv], {**self.env, **(env or {})}).wait(timeout)

    def _start(self):
        self.home.mkdir(parents=True, exist_ok=True)
        self.cgroup = Path(tempfile.mkdtemp(prefix="cw-test-", dir=own_cgroup()))
        self._cleanup.callback(self._remove_cgroup)
        unshare = [program("unshare"), "--cgroup", "--mount", "--pid", "--fork", "--kill-child"]
        command = ["sh", "-c", JOIN_CGROUP, self.cgroup, *unshare, "--mount-proc", "bash", "-c", INIT]
        outer = self._spawn(command, self.env)
        until(lambda: "ready" in outer.stdout or outer.poll() is not None, 30)
        if outer.poll() is not None:
            raise RuntimeError(f"systemd did not start:\n{outer.stderr}")
        self._init = int(proc_file(outer.pid, f"task/{outer.pid}/children"))

    def _remove_cgroup(self):
        until(lambda: "populated 0" in (self.cgroup / "cgroup.events").read_text(), 30)
        for folder, _, _ in os.walk(self.cgroup, topdown=False):
            os.rmdir(folder)


def own_cgroup():
    """The folder of this process's cgroup in the version 2 hierarchy."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    roots = [mount[1] for mount in mounts if mount[2] == "cgroup2" and "rw" in mount[3].split(",")]
    if not roots:
        unavailable("systemd needs a writable cgroup2 mount")
    return roots[0] + Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
