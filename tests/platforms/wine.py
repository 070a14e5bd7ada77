"""Windows CPython and a Windows git under wine."""

import shutil
from pathlib import Path

from .process import Process, checked, proc_file, proc_files
from .rig import Rig, free_port, listening
from .tools import SYSTEM_PATH, installed, program

# The user and the overrides are those that install-tools made the template prefix with.
USER = "tester"
DLL_OVERRIDES = "mscoree,mshtml,wbemprox,winedbg.exe,winemenubuilder.exe="
WINE_PROGRAMS = {
    f"{name}.exe"
    for name in (
        "conhost", "explorer", "plugplay", "rpcss", "services", "start", "svchost", "wineboot", "winedevice",
    )
}  # fmt: skip
GIT_CONFIG = "[user]\nname = Tester\nemail = tester@example.test\n[init]\ndefaultBranch = main\n"


class Windows(Rig):
    """A Windows machine in the folder `root`, with its own registry, user profile and wineserver.

    `home` is the folder that USERPROFILE names. `repositories` is what the git daemon serves at `git_url`.
    """

    def __init__(self, root):
        self.root = Path(root).resolve()
        self.prefix = self.root / "prefix"
        self.home = self.prefix / "drive_c" / "users" / USER
        self.repositories = self.root / "repositories"
        self.python = self.path(installed("windows-python") / "python.exe")
        folders = [
            installed("windows-python"),
            installed("windows-python") / "Library" / "bin",
            installed("windows-git") / "mingw64" / "bin",
        ]
        self.env = {
            "PATH": SYSTEM_PATH,
            "LANG": "C.UTF-8",
            "HOME": self.home,
            "USER": USER,
            "WINEPREFIX": self.prefix,
            "WINEPATH": ";".join(self.path(folder) for folder in folders),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": DLL_OVERRIDES,
        }

    def path(self, posix_path):
        """The Windows name of a file: on C: if it is on that drive, as `home` is, otherwise on Z:."""
        path, drive = Path(posix_path).absolute(), self.prefix / "drive_c"
        name = f"C:/{path.relative_to(drive)}" if path.is_relative_to(drive) else f"Z:{path}"
        return name.replace("/", "\\")

    def spawn(self, argv, cwd=None, env=None):
        """Starts a Windows program and returns its Process. Each Path in `argv` or `env` is translated."""
        extra = {name: self._translate(value) for name, value in (env or {}).items()}
        command = [program("wine"), *map(self._translate, argv)]
        return self._spawn(command, {**self.env, **extra}, cwd=cwd or self.home)

    def run(self, argv, cwd=None, env=None, timeout=60):
        return self.spawn(argv, cwd, env).wait(timeout)

    def processes(self):
        """The command lines of the live Windows programs, less wine's own."""
        lines = []
        for pid, environment in proc_files("environ"):
            if f"WINEPREFIX={self.prefix}".encode() in environment.split(b"\0"):
                words = proc_file(pid, "cmdline").decode(errors="replace").rstrip("\0").split("\0")
                name = words[0].replace("\\", "/").rpartition("/")[2].lower()
                if name and "wine" not in name and name not in WINE_PROGRAMS:
                    lines.append(" ".join(words))
        return lines

    def bare_repository(self, name):
        """Creates the empty repository `repositories`/NAME.git and returns its URL."""
        command = [program("git"), "init", "--bare", "-b", "main", self.repositories / f"{name}.git"]
        checked(Process(command, {"PATH": SYSTEM_PATH}).wait())
        return f"{self.git_url}/{name}.git"

    def _translate(self, value):
        return self.path(value) if isinstance(value, Path) else value

    def _start(self):
        self._copy_prefix()
        (self.home / ".gitconfig").write_text(GIT_CONFIG)
        # Without -p, wine would shut down and boot again between commands.
        checked(Process([program("wineserver"), "-p"], self.env).wait())
        self._cleanup.callback(self._stop_wineserver)
        checked(self.run(["cmd", "/c", "exit"]))
        self._start_git_daemon()

    def _copy_prefix(self):
        """Copies the registry and the profile, and links to the template's 700 MB of system files."""
        template = installed("wine-prefix")
        shutil.copytree(
            template,
            self.prefix,
            symlinks=True,
            ignore=lambda folder, names: {
                template: ["wineserver"],
                template / "drive_c": ["windows"],
                template / "drive_c" / "users" / USER: [n for n in names if Path(folder, n).is_symlink()],
            }.get(Path(folder), []),
        )
        (self.prefix / "drive_c" / "windows").symlink_to(template / "drive_c" / "windows")

    def _stop_wineserver(self):
        for option in ("-k", "-w"):
            Process([program("wineserver"), option], self.env).wait()
        # Debian's wine keeps its socket in a folder of /tmp, names it in this file and never removes it.
        note = self.prefix / "wineserver"
        if note.exists() and note.read_text().startswith("wine-"):
            shutil.rmtree(Path("/tmp", note.read_text()), ignore_errors=True)

    def _start_git_daemon(self):
        self.repositories.mkdir()
        port = free_port()
        self.git_url = f"git://127.0.0.1:{port}"
        command = [program("git"), "daemon", "--listen=127.0.0.1", f"--port={port}", "--export-all"]
        command += ["--enable=receive-pack", f"--base-path={self.repositories}"]
        self._serve(command, {"PATH": SYSTEM_PATH}, lambda: listening(port))
