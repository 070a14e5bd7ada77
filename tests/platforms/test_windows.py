"""Windows CPython with a Windows git, under wine."""

import json
import shutil

import pytest

from platforms.wine import Windows
from support.releases import VERSION, release
from support.world import PRODUCT, until

# An engine behind a .cmd shim, as npm installs one. It runs the prompt's "PY " lines.
ENGINE = """
import json, os, subprocess, sys, time
if sys.argv[1] != "-p":
    sys.exit(print('2.1.358 {"loggedIn": true}'))
prompt = sys.stdin.buffer.read().decode()
print(json.dumps({"type": "system", "subtype": "init", "session_id": "s1", "permissionMode": "auto"}), flush=True)
exec("\\n".join(line[3:] for line in prompt.split("\\n") if line.startswith("PY ")))
print(json.dumps({"type": "result", "is_error": False, "result": "Xong r\\u1ed3i \\u2713"}))
"""
EDIT = "PY open('hello.txt', 'w').write('hello')"
SLEEPER = (
    "PY subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(601)'], creationflags=8); time.sleep(600)"
)


class Machine:
    def __init__(self, windows, world, hub):
        self.windows, self.hub, self.repo = windows, hub, windows.home / "my app"
        url = windows.bare_repository("app")
        world.git("push", windows.repositories / "app.git", "main")
        world.origin = windows.repositories / "app.git"
        assert windows.run(["git", "clone", url, self.repo]).returncode == 0
        tools = windows.home / "my tools"
        tools.mkdir()
        (tools / "engine.py").write_text(ENGINE)
        (tools / "claude.cmd").write_bytes(f'@"{windows.python}" "%~dp0engine.py" %*\r\n'.encode())
        self.env = {"WINEPATH": f"{windows.path(tools)};{windows.env['WINEPATH']}", "CORTEX_API_KEY": hub.key}
        self.file = windows.home / "cortex_worker.py"
        shutil.copy(PRODUCT, self.file)

    def cw(self, *args, code=0):
        return self.run(self.windows.python, "-I", "-S", self.file, *args, code=code)

    def run(self, *argv, code=0):
        done = self.windows.run(list(argv), cwd=self.repo, env=self.env, timeout=120)
        said = done.stdout + done.stderr
        assert done.returncode == code, said
        assert "Traceback" not in said, said
        assert "a bug in cw" not in said, said
        return done.stdout

    def start(self):
        assert "connected to the hub" in self.cw("start", "a", "-d", "--hub", self.hub.url)

    def has_sleeper(self):
        return any("sleep(601)" in line for line in self.windows.processes())


@pytest.fixture
def machine(world, hub):
    with Windows(world.root / "windows") as windows:
        yield Machine(windows, world, hub)
        assert "ERROR" not in "".join(path.read_text() for path in windows.home.glob(".cortex/worker/*/worker.log"))


def test_hub_tasks_through_a_cmd_shim_then_stop(world, hub, machine):
    machine.start()
    text = 'Tiếng Việt "quoted" & echo %PATH% ^ | <\n' * 1200
    saving = "PY open('prompt.txt', 'wb').write(prompt.encode()); os.chmod('prompt.txt', 0o444)"
    task = hub.add('Say "hi" & %OS%', f"{text}{saving}", testCommand='if exist "prompt.txt" (echo found) else (exit 1)')
    assert hub.wait_outcome(task, timeout=90)["status"] == "completed"
    assert text in world.files(task.branch)["prompt.txt"]
    assert world.log(task.branch)[0] == 'T1: Say "hi" & %OS%'
    assert task.result["summary"].startswith("Xong rồi ✓")
    assert task.result["testOutput"] == "found"
    deep = "PY os.makedirs(os.path.join('\\\\\\\\?\\\\' + os.getcwd(), *['deep' * 10] * 8))"
    hub.wait_state(hub.add("Deep", f"{EDIT}\n{deep}"), "review", timeout=90)
    second = hub.wait_state(hub.add("Next", EDIT), "review", timeout=90)
    assert set(world.files(second.branch)) == {"README.md", "hello.txt"}
    assert "connected" in machine.cw("ls")
    assert "completed" in machine.cw("tail", "a")
    assert "stopped" in machine.cw("stop", "a")
    until(lambda: not machine.windows.processes())
    machine.cw("rm", "a")


def test_a_revoke_ends_the_whole_job_and_pushes_the_work(world, hub, machine):
    machine.start()
    task = hub.add("Slow", f"{EDIT}\n{SLEEPER}")
    until(machine.has_sleeper, 90)
    hub.cancel(task)
    until(lambda: task.branch in world.branches(), 60)
    assert world.files(task.branch)["hello.txt"] == "hello"
    assert not machine.has_sleeper()


def test_a_crash_takes_the_engine_with_it_and_the_restart_saves_the_work(world, hub, machine):
    machine.start()
    task = hub.add("Slow", f"{EDIT}\n{SLEEPER}")
    until(machine.has_sleeper, 90)
    machine.run("taskkill", "/F", "/PID", str(json.loads(machine.cw("status", "a", "--json"))["pid"]))
    until(lambda: not machine.windows.processes())
    task.description = ""
    machine.cw("restart", "a")
    assert world.files(hub.wait_state(task, "review", timeout=90).branch)["hello.txt"] == "hello"


def test_run_check_and_doctor(world, hub, machine):
    result = json.loads(
        machine.cw("run", "Greet", "--exec", "echo hello> hello.txt", "--setup", "echo x> junk", "--json")
    )
    assert set(world.files(result["branch"])) == {"README.md", "hello.txt"}
    assert "This machine is ready" in machine.cw("check")
    assert "+ handshake" in machine.cw("doctor", "--hub", hub.url)


def test_install_update_while_running_and_uninstall(hub, machine):
    home = machine.windows.home
    machine.cw("install")
    machine.file = home / ".cortex/worker/cortex_worker.py"
    launcher = home / ".local/bin/cw.cmd"
    assert launcher.read_bytes().isascii()
    assert machine.run("cmd", "/c", "cw", "version").strip() == VERSION
    machine.start()
    hub.files["/conductor/worker.mjs"] = release("9.0.0")
    assert "a runs v9.0.0" in machine.run("cmd", "/c", "cw", "update", "--restart")
    hub.wait_state(hub.add("Greet", EDIT), "review", timeout=90)
    machine.cw("uninstall", "-y")
    assert not (home / ".cortex").exists()
    assert not launcher.exists()
    assert ".local" not in machine.windows.run(["reg", "query", "HKCU\\Environment"]).stdout


def test_the_scheduled_tasks_command_restarts_a_crashed_agent_but_not_a_stopped_one(hub, machine):
    """wine's scheduler stores a task but does not run it, so the test runs its command."""
    machine.start()
    folder, windows = machine.windows.home / ".cortex/worker/a", machine.windows
    install = windows.spawn([windows.python, machine.file, "service", "install", "a"], env=machine.env)
    until(lambda: (folder / "service.xml").exists() and not (folder / "worker.pid").exists(), 60)
    definition = (folder / "service.xml").read_text(encoding="utf-16")
    assert "service run" in definition
    assert hub.key not in definition
    service = windows.spawn([windows.python, machine.file, "service", "run", folder])
    assert "connected to the hub" in install.wait().stdout
    machine.run("taskkill", "/F", "/PID", (folder / "worker.pid").read_text().strip())
    hub.wait_state(hub.add("Greet", EDIT), "review", timeout=90)
    machine.cw("service", "uninstall", "a")
    assert service.wait().returncode == 0
