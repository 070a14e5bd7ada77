"""The recycled worktree is as good as a fresh one, and setup is done ahead where that is safe."""

import json
import os
import random
import stat

import pytest
from support.projects import NODE_FILES, PROJECTS, publish
from support.scripts import EDIT
from support.world import until

DIRT = [
    "echo changed > src/a.txt",
    "rm -f src/b.txt",
    "sed -i 's/$/\\r/' text.txt",
    "chmod 600 src/a.txt; chmod -x run.sh",
    "chmod 700 src; chmod 555 docs",
    "mkfifo src/fifo",
    "git init -q src/deep",
    "mkdir -p ro/sub; touch ro/sub/x; chmod 500 ro/sub ro",
    "mkdir -p build empty/dir; touch build/out untracked",
    "ln -s $HOME/outside escape",
    "rm -rf docs; ln -s $HOME/outside docs",
    "rm -f link; mkdir link; touch link/x",
    "ln -sfn README.md link",
    "mv src src2; mv docs src",
    "cp -p text.txt t; echo 'TEXT' > text.txt; touch -r t text.txt",
    "echo '* text eol=crlf' > .gitattributes; rm -f README.md; git checkout -q README.md",
    "git config core.autocrlf true; rm -f README.md; git checkout -q README.md; git config core.autocrlf false",
    "git update-index --skip-worktree text.txt; echo hidden > text.txt",
    "git update-index --assume-unchanged README.md; rm README.md",
    "git bisect start",
    "git checkout -q --detach; echo x > README.md; git commit -qam x; git rebase -q -x false HEAD~",
    "git sparse-checkout set docs",
    "git rm -q --cached README.md",
    'touch "$(git rev-parse --git-dir)/index.lock"',
]
BASE_MOVES = [{"src/a.txt": "moved\n"}, {"new/file.txt": "new\n"}, {".gitattributes": "*.txt text eol=crlf\n"},
              {".gitattributes": "text.txt text\n"}, {}]


def listing(root):
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (os.path.join(folder, name) for name in folders + files):
            mode = os.lstat(path).st_mode
            with open(path if stat.S_ISREG(mode) else os.devnull, "rb") as file:
                found[os.path.relpath(path, root)] = (oct(mode), os.readlink(path) if stat.S_ISLNK(mode) else file.read())
    del found[".git"]
    return found


@pytest.mark.parametrize("seed", range(4))
def test_a_recycled_worktree_equals_a_fresh_one_byte_for_byte_and_mode_for_mode(world, seed):
    files = {"src/a.txt": "a\n", "src/b.txt": "b\n", "src/deep/c.txt": "c\n", "docs/d.txt": "d\n", "text.txt": "text\n",
             "run.sh": "", ".gitignore": "build/\n", ".gitattributes": "text.txt text\n"}
    publish(world, files, "chmod +x run.sh; ln -s text.txt link; mkdir $HOME/outside; touch $HOME/outside/precious")
    chance = random.Random(seed)
    look = 'cp -a . "$HOME/seen"; git status --short > "$HOME/status"; git ls-files -v >> "$HOME/status"'
    for number, certain in enumerate([*DIRT[seed::4], "true"]):
        if chance.random() < 0.2:
            world.git("config", "core.eol", chance.choice(["lf", "crlf"]))
        world.commit(chance.choice(BASE_MOVES))
        dirt = "\n".join([certain, *chance.sample(DIRT[:15], chance.randint(0, 2))])
        world.task("true", "--setup", f"{look}\n{dirt}\nexit 1", code=1)
        fresh = world.root / f"fresh{number}"
        world.git("worktree", "add", "--detach", fresh, "origin/main")
        assert listing(world.home / "seen") == listing(fresh)
        assert (world.home / "status").read_text().strip() == world.git("ls-files", "-v", cwd=fresh)
        (world.home / "seen").rename(world.root / f"seen{number}")
    assert (world.home / "outside" / "precious").exists()


def test_untouched_files_are_not_written_again(world):
    world.commit({"big.txt": "x"})
    stamps = [world.task("sleep 0.02; touch a", "--test", "stat -c '%i %z' big.txt")["testOutput"] for _ in range(4)]
    assert stamps[-1] == stamps[-2]


def log_calls(world, tool):
    """Note each run of a real tool: its arguments, its niceness and its task."""
    real = os.readlink(world.bin / tool)
    note = 'echo "$* | $(cut -d" " -f19 /proc/$$/stat) | $CORTEX_TASK_KEY" >> "$HOME/tool.log"'
    world.script(tool, f'[ "$1" = --version ] || {note}\n{real} "$@" && touch "$HOME/tool.done"')


def calls(world):
    return [line.split(" | ") for line in (world.home / "tool.log").read_text().splitlines()]


def calls_of(world, task):
    return [command for command, _, key in calls(world) if key == task.key]


def start_warm(world, hub, tool, files=None):
    usual, lock, _, _ = PROJECTS[tool]
    world.use(tool)
    publish(world, files or usual, lock)
    log_calls(world, tool)
    world.fake_claude()
    world.start(hub)
    until((world.home / "tool.log").exists)


@pytest.mark.parametrize("tool, moved, expected", [
    ("npm", {}, []),
    ("npm", {"other.txt": "x"}, ["rebuild"]),
    ("npm", {".npmrc": "fund=false"}, ["ci"]),
    ("npm", {"lib/index.js": "// new"}, ["ci"]),
    ("pnpm", {}, []),
    ("pnpm", {"other.txt": "x"}, ["install --frozen-lockfile"]),
    ("uv", {"other.txt": "x"}, ["sync --locked"]),
])
def test_a_task_skips_refreshes_or_redoes_the_install(world, hub, tool, moved, expected):
    start_warm(world, hub, tool)
    if moved:
        world.commit(moved)
    task = hub.wait_state(hub.add("Greet", EDIT, testCommand=PROJECTS[tool][3]), "review", timeout=60)
    assert calls_of(world, task) == expected and calls(world)[0][2] == ""
    assert int(calls(world)[0][1]) >= 10 or os.nice(0) >= 10
    assert set(world.files(task.branch)) - set(world.files()) == {"hello.txt"}


def test_what_install_scripts_built_is_not_stale(world, hub):
    package = {"name": "app", "scripts": {"prepare": "mkdir -p dist && cp *.src dist/"}}
    start_warm(world, hub, "npm", {"package.json": json.dumps(package), "old.src": "", ".gitignore": "dist\nnode_modules\n"})
    until((world.home / "tool.done").exists)
    world.commit({"old.src": None, "new.src": ""})
    task = hub.wait_state(hub.add("Greet", EDIT, testCommand="ls dist"), "review", timeout=60)
    assert task.result["testOutput"] == "new.src" and "ci" not in calls_of(world, task)


def test_an_install_that_a_task_has_touched_is_never_used_again(world, hub):
    start_warm(world, hub, "npm", NODE_FILES)
    test = "test ! -e node_modules/hacked && touch node_modules/hacked"
    for task in [hub.add("Greet", EDIT, testCommand=test) for _ in range(2)]:
        assert hub.wait_outcome(task, timeout=60)["status"] == "completed"


SLOW_SETUP = 'echo "ran $CORTEX_TASK_KEY" >> "$HOME/setups"; until [ -e "$HOME/go" ]; do sleep 0.02; done; cp deps.txt made'


def start_with_setup(world, hub, **profile):
    world.commit({"deps.txt": "1"})
    world.profile(setupCommand=SLOW_SETUP, **profile)
    world.fake_claude()
    return world.start(hub)


def setups(world):
    return (world.home / "setups").read_text().split("\n")[:-1] if (world.home / "setups").exists() else []


def test_a_task_waits_for_setup_that_it_will_use(world, hub):
    start_with_setup(world, hub, setupInputs=["deps.txt"])
    until(lambda: setups(world))
    world.commit({"other.txt": "x"})
    task = hub.wait_state(hub.add("Greet", "SH cp made seen"), "accepted", "in_progress")
    (world.home / "go").touch()
    assert set(world.files(hub.wait_state(task, "review").branch)) - set(world.files()) == {"seen"}
    assert "ran T1" not in setups(world)


@pytest.mark.parametrize("own_command", [False, True])
def test_and_cancels_setup_that_it_will_not(world, hub, own_command):
    start_with_setup(world, hub, setupInputs=["deps.txt"])
    until(lambda: setups(world))
    if own_command:
        hub.wait_state(hub.add("Greet", EDIT, context={"setupCommand": "true"}), "review")
    else:
        world.commit({"deps.txt": "2"})
        task = hub.add("Greet", "SH cp made seen")
        until(lambda: "ran T1" in setups(world))
        (world.home / "go").touch()
        assert world.files(hub.wait_state(task, "review").branch)["seen"] == "2"


@pytest.mark.parametrize("profile", [{}, {"setupInputs": ["deps.txt"], "setupAhead": False}])
def test_other_commands_run_with_each_task_only(world, hub, profile):
    (world.home / "go").touch()
    start_with_setup(world, hub, **profile)
    until((world.agent_dir() / "wt/a/deps.txt").exists)
    hub.wait_state(hub.add("Greet", EDIT), "review")
    world.cw("stop", "a")
    assert setups(world) == ["ran T1"]


def test_an_idle_agent_sets_up_again_only_when_the_base_has_moved(world, hub):
    world.tune(LOOK_EVERY_S=0.05, TICK_S=0.02)
    world.git("config", "remote.origin.uploadpack", 'echo >> "$HOME/looks"; git-upload-pack')
    (world.home / "go").touch()
    start_with_setup(world, hub, setupInputs=["deps.txt"])
    until(lambda: len((world.home / "looks").read_text()) > 8)
    assert setups(world) == ["ran "]
    world.commit({"deps.txt": "2"})
    until(lambda: setups(world) == ["ran ", "ran "])
