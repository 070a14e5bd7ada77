"""Setup is done ahead where that is safe, and a task never gets a stale install."""

import json
import os

import pytest

from support.packages import backend
from support.projects import NODE_FILES, PROJECTS, publish
from support.scripts import EDIT
from support.tools import basic_folder
from support.world import until, write_files


def log_calls(world, tool):
    """Note each run of a real tool: its arguments, its niceness and its task."""
    real = os.readlink(world.bin / tool)
    note = 'echo "$* | $(cut -d" " -f19 /proc/$$/stat) | $CORTEX_TASK_KEY" >> "$BOX/tool.log"'
    world.script(tool, f'[ "$1" = --version ] || {note}\n{real} "$@" && touch "$BOX/tool.done"')


def calls(world):
    return [line.split(" | ") for line in (world.box / "tool.log").read_text().splitlines()]


def calls_of(world, task):
    return [command for command, _, key in calls(world) if key == task.key]


def start_warm(world, hub, tool, files=None):
    usual, lock, _, _ = PROJECTS[tool]
    world.use(tool)
    publish(world, files or usual, lock)
    log_calls(world, tool)
    world.fake_claude()
    world.start(hub)
    until((world.box / "tool.log").exists)


@pytest.mark.parametrize(
    "tool, moved, expected",
    [
        ("npm", {}, []),
        ("npm", {"other.txt": "x"}, []),
        ("npm", {".npmrc": "fund=false"}, ["ci"]),
        ("npm", {"lib/index.js": "// new"}, ["ci"]),
        ("uv", {"other.txt": "x"}, ["sync --locked", "sync --locked"]),
    ],
)
def test_a_task_skips_refreshes_or_redoes_the_install(world, hub, tool, moved, expected):
    start_warm(world, hub, tool)
    if moved:
        world.commit(moved)
    task = hub.wait_state(hub.add("Greet", EDIT, testCommand=PROJECTS[tool][3]), "review", timeout=60)
    assert calls_of(world, task) == expected
    assert calls(world)[0][2] == ""
    assert int(calls(world)[0][1]) >= 10 or os.nice(0) >= 10
    assert set(world.files(task.branch)) - set(world.files()) == {"hello.txt"}


def test_what_install_scripts_built_is_not_stale(world, hub):
    package = {"name": "app", "scripts": {"prepare": "mkdir -p dist && cp *.src dist/"}}
    start_warm(
        world, hub, "npm", {"package.json": json.dumps(package), "old.src": "", ".gitignore": "dist\nnode_modules\n"}
    )
    until((world.box / "tool.done").exists)
    world.commit({"old.src": None, "new.src": ""})
    task = hub.wait_state(hub.add("Greet", EDIT, testCommand="ls dist"), "review", timeout=60)
    assert task.result["testOutput"] == "new.src"


def test_an_install_that_a_task_has_touched_is_never_used_again(world, hub):
    start_warm(world, hub, "npm", NODE_FILES)
    test = "test ! -e node_modules/hacked && touch node_modules/hacked"
    for task in [hub.add("Greet", EDIT, testCommand=test) for _ in range(2)]:
        assert hub.wait_outcome(task, timeout=60)["status"] == "completed"


SLOW_SETUP = (
    'echo "ran $CORTEX_TASK_KEY" >> "$BOX/setups"; until [ -e "$BOX/go" ]; do sleep 0.02; done; cp deps.txt made'
)


def start_with_setup(world, hub, **profile):
    world.commit({"deps.txt": "1"})
    world.profile(setupCommand=SLOW_SETUP, **profile)
    world.fake_claude()
    return world.start(hub)


def setups(world):
    return (world.box / "setups").read_text().split("\n")[:-1] if (world.box / "setups").exists() else []


def test_a_task_waits_for_setup_that_it_will_use(world, hub):
    start_with_setup(world, hub, setupInputs=["deps.txt"])
    until(lambda: setups(world))
    world.commit({"other.txt": "x"})
    task = hub.wait_state(hub.add("Greet", "SH cp made seen"), "accepted", "in_progress")
    (world.box / "go").touch()
    assert set(world.files(hub.wait_state(task, "review").branch)) - set(world.files()) == {"seen"}
    assert "ran T1" not in setups(world)


@pytest.mark.parametrize("own_command", [False, True])
def test_a_task_cancels_setup_that_it_will_not_use(world, hub, own_command):
    start_with_setup(world, hub, setupInputs=["deps.txt"])
    until(lambda: setups(world))
    if own_command:
        hub.wait_state(hub.add("Greet", EDIT, context={"setupCommand": "true"}), "review")
    else:
        world.commit({"deps.txt": "2"})
        task = hub.add("Greet", "SH cp made seen")
        until(lambda: "ran T1" in setups(world))
        (world.box / "go").touch()
        assert world.files(hub.wait_state(task, "review").branch)["seen"] == "2"


@pytest.mark.parametrize("profile", [{}, {"setupInputs": ["deps.txt"], "setupAhead": False}])
def test_other_commands_run_with_each_task_only(world, hub, profile):
    (world.box / "go").touch()
    start_with_setup(world, hub, **profile)
    until((world.agent_dir() / "wt/a/deps.txt").exists)
    hub.wait_state(hub.add("Greet", EDIT), "review")
    world.cw("stop", "a")
    assert setups(world) == ["ran T1"]


def test_an_idle_agent_sets_up_again_only_when_the_base_has_moved(world, hub):
    world.tune(LOOK_EVERY_S=0.05, TICK_S=0.02)
    world.git("config", "remote.origin.uploadpack", 'echo >> "$BOX/looks"; git-upload-pack')
    (world.box / "go").touch()
    start_with_setup(world, hub, setupInputs=["deps.txt"])
    until(lambda: len((world.box / "looks").read_text()) > 8)
    assert setups(world) == ["ran "]
    world.commit({"deps.txt": "2"})
    until(lambda: setups(world) == ["ran ", "ran "])


def set_up_ahead(world, hub, files, **profile):
    """An agent whose install is done, and a base that has since moved by an unrelated commit."""
    world.commit(files)
    world.profile(**profile)
    world.fake_claude()
    world.start(hub)
    until(lambda: list(world.agent_dir().glob("wt/a/built*")) or list(world.agent_dir().glob("wt/a/node_modules")))
    world.commit({"unrelated.txt": "x"})


NPM = {
    "package.json": json.dumps({"name": "app", "scripts": {"postinstall": "touch built"}}),
    "package-lock.json": json.dumps({"name": "app", "lockfileVersion": 3, "packages": {"": {"name": "app"}}}),
    ".gitignore": "node_modules\nbuilt\ncerts/\n",
}


def test_a_refreshed_install_keeps_the_copied_files_of_an_ignored_folder(world, hub):
    world.use("npm")
    write_files(world.repo, {"certs/dev.pem": "x"})
    set_up_ahead(world, hub, NPM, copy=["certs"])
    task = hub.add("Greet", EDIT, testCommand="test -e certs/dev.pem")
    assert hub.wait_outcome(task)["status"] == "completed"


UV = {
    "backend.py": backend('open("built.py", "w").close()'),
    "pyproject.toml": '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\n'
    '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
    "uv.lock": 'version = 1\nrequires-python = ">=3.9"\n\n[[package]]\nname = "app"\nversion = "1"\n'
    'source = { editable = "." }\n',
    ".gitignore": "built.py\n__pycache__\n.venv\n",
    **{f"z/{number}": "x" for number in range(300)},  # so that pyproject.toml is older than the checkout's end
}


def test_uv_builds_the_project_in_a_recycled_worktree(world):
    world.use("uv")
    world.commit(UV)
    for _ in range(3):
        world.task(EDIT[3:], "--test", "test -e built.py")


def test_uv_builds_the_project_again_when_its_install_is_refreshed(world, hub):
    world.use("uv")
    set_up_ahead(world, hub, UV)
    task = hub.add("Greet", EDIT, testCommand="test -e built.py")
    assert hub.wait_outcome(task)["status"] == "completed"


def test_a_refresh_runs_no_script_that_the_user_has_turned_off(world, hub):
    world.use("npm")
    write_files(world.home, {".npmrc": "ignore-scripts=true\n"})
    world.commit(NPM)
    world.fake_claude()
    world.start(hub)
    until(lambda: list(world.home.glob(".npm/_logs/*")))
    world.commit({"unrelated.txt": "x"})
    task = hub.add("Greet", EDIT, testCommand="! test -e built")
    assert hub.wait_outcome(task)["status"] == "completed"


def test_the_end_of_setup_ahead_does_not_kill_the_git_of_an_arriving_task(world, hub):
    wait = 'touch "$BOX/began"; until [ -e "$BOX/listing" ]; do sleep 0.05; done'
    world.profile(setupCommand=wait, setupInputs=["deps"])
    slow = 'case "$*" in *for-each-ref*refs/cortex/kept/\\*/*) touch "$BOX/listing"; sleep 2;; esac'
    world.script("git", f'{slow}\nexec {basic_folder()}/git "$@"')
    world.fake_claude()
    world.start(hub)
    until((world.box / "began").exists)
    task = hub.wait_state(hub.add("Greet", EDIT), "review")
    assert (task.failures, task.attempt) == (0, 1), task.outcomes[0]
