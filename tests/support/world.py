"""A scratch machine for one test: a HOME, an origin, the user's clone, and a PATH that holds little."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import cortex_worker
from support.process import OUR_TRACEBACK, Process, until
from support.services import SUPPORT, GitHubStub, ModelStub
from support.tools import basic_folder, need

__all__ = ["DATA", "PRODUCT", "PROJECT", "World", "need", "until"]

PROJECT = SUPPORT.parent.parent
PRODUCT = PROJECT / "cortex_worker.py"
DATA = PROJECT / "tests" / "data"
# A script is compiled at every start; an imported module's bytecode is cached. See also `World.tune`.
LOADER = (
    f"import sys, os, json; del sys.argv[0]; sys.path.append({str(PROJECT)!r}); import cortex_worker as cw; "
    "sys.path.pop(); vars(cw).update(json.loads(os.environ.get('TUNED_CONSTANTS', '{}'))); sys.exit(cw.main())"
)
GITCONFIG = "[user]\nname = Test User\nemail = user@example.test\n[init]\ndefaultBranch = main\n"
COMPANIONS = {
    "npm": ["node", "npx"],
    **{name: ["node"] for name in ("pnpm", "new-pnpm", "yarn", "new-yarn", "husky")},
    "semver": ["node"],
    "uv": ["python3"],
    "cargo": ["rustc", "cc", "as", "ld"],
}


def write_files(folder, files):
    """Write {path: text or bytes}; None deletes."""
    for name, content in files.items():
        path = folder / name
        if content is None:
            path.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # it may be a link to a real program
    path.write_text(text if text.startswith("#!") else f"#!/bin/sh\n{text}\n", encoding="utf-8")
    path.chmod(0o755)
    return path


class World:
    def __init__(self, root):
        self.root = Path(root).resolve()
        self.home, self.bin, self.repo = self.root / "home", self.root / "bin", self.root / "app"
        self.box = self.root / "box"  # $BOX: where a test and a task's confined scripts leave files for each other
        self.origin = self.root / "remotes" / "acme" / "app.git"
        self._colleague = self.root / "colleague"
        self.env = {
            "HOME": str(self.home),
            "PATH": f"{self.bin}:{basic_folder()}",
            "LANG": "C.UTF-8",
            "TMPDIR": str(self.root / "tmp"),
            "GIT_CONFIG_NOSYSTEM": "1",
            "BOX": str(self.box),
            "CORTEX_ALLOW": str(self.box),
        }
        self.spawned = []
        self.prefix = []  # of each command
        self._model = self._github = None
        for name in ("bin", "tmp", "output", "box"):
            (self.root / name).mkdir(parents=True)
        write_files(self.home, {".gitconfig": GITCONFIG})
        self.git("init", "--bare", "--template=", self.origin, cwd=self.root)
        self.git("clone", "--template=", self.origin, self._colleague, cwd=self.root)
        self._push({"README.md": "# App\n"}, "main", "Initial commit")
        self.git("clone", self.origin, self.repo, cwd=self.root)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    # ---- Repositories ----

    def git(self, *args, cwd=None, check=True):
        """Run the system's git, whatever `bin` holds, and return its output, stripped."""
        return self._git(*args, cwd=cwd, check=check).decode(errors="replace").strip()

    def _git(self, *args, cwd=None, check=True):
        done = subprocess.run(
            [basic_folder() / "git", *args],
            cwd=cwd or self.repo,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        assert not (check and done.returncode), f"git {args}: {done.stderr.decode(errors='replace')}"
        return done.stdout

    def commit(self, files, branch="main", message=None):
        """Push a colleague's commit, past the origin's hooks, and return its id."""
        self.git("fetch", "origin", branch if branch in self.branches() else "main", cwd=self._colleague)
        self.git("checkout", "--force", "--detach", "FETCH_HEAD", cwd=self._colleague)
        self._push(files, branch, message or f"Change {', '.join(files):.60}")
        return self.git("rev-parse", "HEAD", cwd=self._colleague)

    def _push(self, files, branch, message):
        write_files(self._colleague, files)
        self.git("add", "--all", "--force", cwd=self._colleague)
        self.git("commit", "--allow-empty", "-m", message, cwd=self._colleague)
        self.git(
            "push",
            "--receive-pack=git -c core.hooksPath=/dev/null receive-pack",
            "origin",
            f"HEAD:refs/heads/{branch}",
            cwd=self._colleague,
        )

    def pull(self):
        until(lambda: self.git("pull", "--ff-only", check=False))  # it may collide with an agent's fetch

    def profile(self, **worker):
        self.commit({".cortex/project-profile.json": json.dumps({"worker": worker}, indent=2) + "\n"})
        self.pull()

    def files(self, ref="main"):
        """The origin's files at `ref`, as {path: text}."""
        entries = os.fsdecode(self._git("ls-tree", "-rz", ref, cwd=self.origin)).split("\0")[:-1]
        files = {}
        for entry in entries:
            about, path = entry.split("\t", 1)
            _, kind, object_id = about.split()
            if kind == "blob":
                files[path] = self._git("cat-file", kind, object_id, cwd=self.origin).decode(errors="replace")
        return files

    def branches(self):
        return self.git("for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads", cwd=self.origin).split()

    def log(self, ref="main"):
        """The subjects of the origin's commits, newest first."""
        return self.git("log", "--topo-order", "--format=%s", ref, "--", cwd=self.origin).splitlines()

    def hook(self, name, script, where="repo"):
        git_dir = {"repo": self.repo / ".git", "origin": self.origin}[where]
        return write_script(git_dir / "hooks" / name, script)

    def checkout_state(self):
        """All of the user's clone that the product must leave alone."""
        paths = [path for path in self.repo.rglob("*") if path.is_file() and ".git" not in path.parts]
        return {
            "head": self.git("rev-parse", "HEAD", "--symbolic-full-name", "HEAD"),
            "index": self.git("ls-files", "--stage"),
            "files": {str(path.relative_to(self.repo)): path.read_bytes() for path in paths},
            "stash": self.git("stash", "list", "--format=%H %gs"),
            "config": (self.repo / ".git" / "config").read_text(),
        }

    # ---- Programs on PATH ----

    def script(self, name, text):
        return write_script(self.bin / name, text)

    def use(self, *names):
        """Put real programs on PATH, with those that they cannot run without. "old-git" and "new-git" are `git`."""
        for name in names:
            for program in [name, *COMPANIONS.get(name, [])]:
                link = self.bin / program.removeprefix("old-").removeprefix("new-")
                link.unlink(missing_ok=True)
                link.symlink_to(need(program))

    def github(self):
        """Make the origin git@github.com:acme/app.git, with the real gh signed in to it."""
        self.use("gh")
        if not self._github:
            self._github = GitHubStub(self.root, self.root / "remotes", str(basic_folder()))
            self._configure(*self._github.settings())
            self.git("remote", "set-url", "origin", "git@github.com:acme/app.git")
        return self._github

    def engine(self, name, plan=False, default_script=()):
        """Put a real engine on PATH, signed in to the model stub that this world's engines share."""
        program = need(name)
        with open(program, "rb") as file:
            needs_node = b"node" in file.readline(40)
        if needs_node:  # without putting node itself on PATH
            self.script(name, f'exec {shlex.join([need("node"), program])} "$@"')
        else:
            self.use(name)
        self._model = self._model or ModelStub(self.root, default_script)
        self._configure(*self._model.settings(name, plan))
        return self._model

    def _configure(self, env, files):
        self.env.update(env)
        write_files(self.home, files)

    def fake_claude(self):
        return self.script("claude", (SUPPORT / "fake_claude.sh").read_text())

    def calls(self):
        """The stand-in's runs so far, each with `args` and `prompt`."""
        saved = [path for path in self.box.glob("calls/*.args") if path.stat().st_size]
        return [
            SimpleNamespace(
                args=os.fsdecode(path.read_bytes()).split("\0")[:-1],
                prompt=path.with_suffix(".prompt").read_bytes().decode(errors="replace"),
            )
            for path in sorted(saved, key=lambda path: int(path.stem))
        ]

    # ---- Running things ----

    def tune(self, **constants):
        """Shorten the product's waits and limits, in commands started from now on (but not in their daemons)."""
        assert all(hasattr(cortex_worker, name) for name in constants), constants
        self.env["TUNED_CONSTANTS"] = json.dumps({**json.loads(self.env.get("TUNED_CONSTANTS", "{}")), **constants})

    def drop_root(self):
        """From now on, run commands as an ordinary user with no capability, who owns this world's files."""
        if os.geteuid() == 0:
            self.prefix = [need("unshare"), "--map-user=1000", "--map-group=1000"]

    def let_the_engine_signal(self):
        """As on a kernel before Linux 6.12, for an engine that is to kill cw."""
        self.tune(LANDLOCK_ABI_LIMIT=5)

    def launch(self, *command, input=None, env=None, cwd=None):
        """Start any command in this world. None as a value in `env` removes the variable."""
        env = {name: str(value) for name, value in {**self.env, **(env or {})}.items() if value is not None}
        files = self.root / "output" / str(len(self.spawned))
        self.spawned.append(
            Process([str(part) for part in (*self.prefix, *command)], files, env, cwd or self.repo, input)
        )
        return self.spawned[-1]

    def run(self, *command, code=0, timeout=60, **options):
        __tracebackhide__ = True
        return self.launch(*command, **options).wait(code, timeout)

    def spawn(self, *args, **options):
        return self.launch(sys.executable, "-I", "-S", "-c", LOADER, PRODUCT, *args, **options)

    def cw(self, *args, code=0, timeout=60, **options):
        __tracebackhide__ = True
        return self.spawn(*args, **options).wait(code, timeout)

    def start(self, hub, agent="a", *flags, env=None, cwd=None):
        """Start a worker in the foreground, and return its process once it has registered."""
        __tracebackhide__ = True
        before = len(hub.sent("worker.register", agent))
        worker = self.spawn(
            "start", agent, "--hub", hub.url, *flags, env={"CORTEX_API_KEY": hub.key, **(env or {})}, cwd=cwd
        )
        hub.wait(lambda: len(hub.sent("worker.register", agent)) > before or worker.code is not None)
        assert len(hub.sent("worker.register", agent)) > before, f"exit code {worker.code}:\n{worker.text}"
        return worker

    def agent_dir(self, agent="a"):
        return self.home / ".cortex" / "worker" / agent

    def state(self, agent="a"):
        return json.loads((self.agent_dir(agent) / "state.json").read_bytes())

    def status(self, agent="a"):
        return self.cw("status", agent, "--json").json

    def task(self, shell_line, *flags, title="Add a file", code=0, **options):
        """`cw run --json` with a shell line as the engine. Returns the JSON."""
        __tracebackhide__ = True
        return self.cw("run", title, "--exec", shell_line, "--json", *flags, code=code, **options).json

    def kept_refs(self):
        return self.git("for-each-ref", "--format=%(refname)", "refs/cortex/kept").split()

    def certificate(self):
        """Make (cert, key) for `Hub(tls=...)`: self-signed, for 127.0.0.1 and localhost."""
        cert, key = self.root / "hub.crt", self.root / "hub.key"
        self.run(
            need("openssl"),
            "req",
            "-x509",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:prime256v1",
            "-nodes",
            "-days",
            "2",
            "-subj",
            "/CN=localhost",
            "-out",
            cert,
            "-keyout",
            key,
            "-addext",
            "subjectAltName=IP:127.0.0.1,DNS:localhost",
        )
        return cert, key

    def processes(self):
        """The live processes whose HOME is this world's, as {pid: command line}."""
        mark, found = b"HOME=" + os.fsencode(self.home), {}
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                if mark in Path("/proc", pid, "environ").read_bytes().split(b"\0"):
                    command = Path("/proc", pid, "cmdline").read_bytes()
                    found[int(pid)] = os.fsdecode(command).replace("\0", " ").strip()
        return found

    def close(self):
        for process in self.spawned:
            process.kill()
        until(lambda: not self._kill_strays())
        logs = [path.read_text(errors="replace") for path in self.home.glob(".cortex/worker/*/worker.log")]
        for stub in filter(None, [self._model, self._github]):
            stub.popen.kill()
            stub.popen.wait()
        bugs = [line for text in (*logs, *(process.text for process in self.spawned)) for line in text.splitlines()]
        assert not [line for line in bugs if "a bug in cw" in line or OUR_TRACEBACK in line]

    def _kill_strays(self):
        strays = self.processes()
        for pid in strays:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return strays
