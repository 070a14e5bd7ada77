"""What the engine did reaches the origin whole, whatever the clone, the origin or another attempt does."""

import json

import pytest

from support.projects import fresh_clone, use_lfs
from support.scripts import BLOCK, EDIT, began, go
from support.world import until, write_files

# Judges every commit of a push, as GitHub does.
NO_LARGE_FILES = """while read -r old new ref; do
  if git rev-list --objects "$new" --not --all | grep -q ' large$'; then echo "error: File large is too big"; exit 1; fi
done"""


@pytest.mark.parametrize("ending, code", [("true", 0), ("exit 1", 1)], ids=["finished", "unfinished"])
def test_lfs_content_is_uploaded_from_a_clone_that_lacks_the_hook(world, ending, code):
    use_lfs(world)
    result = world.task(f"seq 9 > new.bin; {ending}", "--repo", world.origin.as_uri(), code=code)
    assert world.files(result["branch"])["new.bin"].startswith("version https://git-lfs")
    assert (fresh_clone(world, result["branch"]) / "new.bin").read_text().split() == list("123456789")


def test_a_store_left_from_lfs_does_not_stop_a_project_that_no_longer_uses_it(world):
    write_files(world.repo, {".git/lfs/objects/ab/cd/abcd": "old"})
    assert world.task("touch a")["pushed"]


def test_nothing_counts_as_pushed_while_lfs_content_is_not(world):
    use_lfs(world)
    result = world.task(f"seq 9 > new.bin; rm -rf {world.origin}/lfs; touch {world.origin}/lfs", code=1)
    assert "cannot upload the LFS files" in result["error"]
    assert world.branches() == ["main"]
    assert "/unpushed/" in world.kept_refs()[0]


@pytest.mark.parametrize("hooked", [False, True])
def test_the_worktrees_disk_decides_on_case_modes_and_links(world, hooked):
    world.commit({"Button.js": "b\n", "run.sh": "true\n"})
    for setting, value in (("ignorecase", "true"), ("filemode", "false"), ("symlinks", "false")):
        world.git("config", f"core.{setting}", value)
    if hooked:
        world.hook("pre-commit", "true")
    result = world.task("mv Button.js button.js; chmod +x run.sh; ln -s run.sh link")
    listing = world.git("ls-tree", result["branch"], cwd=world.origin).splitlines()
    modes = {line.split()[-1]: line.split()[0] for line in listing}
    assert modes == {"README.md": "100644", "button.js": "100644", "run.sh": "100755", "link": "120000"}


def add_submodule(world, *settings):
    world.git("config", "--global", "protocol.file.allow", "always")
    library = world.root / "library.git"
    world.commit({"later.txt": "x"}, "next")
    world.git("clone", "--bare", world.origin, library)
    world.git("submodule", "add", library, "lib")
    for setting in settings:
        world.git("config", "-f", ".gitmodules", *setting)
    world.git("commit", "-am", "Add a library")
    world.git("push")


def test_a_submodule_that_git_is_told_to_ignore_is_moved_on(world):
    add_submodule(world, ("submodule.lib.ignore", "all"))
    result = world.task("git -C lib checkout -q origin/next")
    moved, wanted = world.git("rev-parse", f"{result['branch']}:lib", "next", cwd=world.origin).split()
    assert moved == wanted


@pytest.mark.parametrize("by", ["engine", "tests"])
def test_what_running_the_tests_leaves_in_a_submodule_is_no_edit(world, by):
    add_submodule(world)
    litter = "mkdir -p lib/__pycache__; date +%N > lib/__pycache__/a.pyc"
    engine = f"if [ -e a ]; then touch b; else touch a; fi; {litter if by == 'engine' else ''}"
    result = world.task(engine, "--test", f"{litter}; touch lib/report.xml; test -e b")
    assert {"a", "b"} <= set(world.files(result["branch"]))


def test_a_long_answer_is_whole_up_to_the_limit(world):
    result = world.task("touch a; seq 3000")
    assert result["summary"].split()[:3000] == [str(number) for number in range(1, 3001)]
    assert "[cut at the limit of 200,000 characters]" in world.task("touch a; seq 50000")["summary"]


@pytest.mark.parametrize("ending", ["true", "exit 1"], ids=["finished", "unfinished"])
def test_a_commit_that_the_origin_refused_does_not_block_the_next_attempt(world, hub, agent, ending):
    world.hook("pre-receive", NO_LARGE_FILES, where="origin")
    task = hub.add("Greet", f'SH if [ "$CALL" = 1 ]; then echo large > large; touch small; {ending}; else rm large; fi')
    assert hub.wait_outcome(task, 2)["status"] == "completed"
    assert set(world.files(task.branch)) == {"README.md", "small"}
    assert "File large is too big" in world.calls()[1].prompt
    assert world.kept_refs() == []


def test_a_refused_file_in_an_earlier_commit_does_not_block_the_next_attempt(world, hub, agent):
    world.hook("pre-receive", NO_LARGE_FILES, where="origin")
    world.hook("pre-push", 'mkdir "$BOX/once" 2>/dev/null || exit 0; echo "fatal: Authentication failed" >&2; exit 1')
    task = hub.add("Greet", 'SH if [ "$CALL" = 1 ]; then echo large > large; touch small; else rm -f large; fi')
    hub.wait_state(task, "review")
    assert set(world.files(task.branch)) == {"README.md", "small"}


def rerouted_pair(world, hub, engine, **fields):
    """Agent a is at work when the hub gives its task to b. Its push is held until $BOX/land exists."""
    world.fake_claude()
    (world.box / "engine.sh").write_text(engine)
    wait = 'until [ -e "$BOX/land" ]; do sleep 0.02; done'
    world.git("clone", world.origin, world.root / "second")
    world.hook("pre-push", wait)
    world.start(hub)
    task = hub.add("Greet", pin="a", **fields)
    began(world)
    world.start(hub, "b", cwd=world.root / "second")
    task.pin = "b"
    hub.reclaim(task, "rerouted")
    return task


FIRST = f'if [ "$CALL" = 1 ]; then echo first > one.txt; echo first > "$SHARED"; {BLOCK[3:]}; fi\n'
AFTER_LANDING = 'touch "$BOX/land"; until git ls-remote --heads origin | grep -q cx/; do sleep 0.02; done'


@pytest.mark.parametrize("shared", ["same.txt", "breaks-tests"])
def test_the_late_work_of_an_earlier_attempt_fails_no_task(world, hub, shared):
    engine = f"SHARED={shared}\n{FIRST}echo second > same.txt; {AFTER_LANDING}"
    task = rerouted_pair(world, hub, engine, testCommand="test ! -e breaks-tests")
    frame = hub.wait_outcome(task)
    assert frame["status"] == "completed"
    assert world.files(task.branch)["same.txt"] == "second\n"
    (kept,) = [branch for branch in world.branches() if branch.startswith("cx-kept/")]
    assert world.files(kept)[shared] == "first\n"
    assert kept in frame["result"]["summary"]


def test_late_work_is_not_merged_into_a_finished_task(world, hub):
    task = rerouted_pair(world, hub, f"SHARED=other.txt\n{FIRST}echo second > two.txt")
    commit = hub.wait_outcome(task)["result"]["commit"]
    (world.box / "land").touch()
    until(lambda: world.status()["task"] is None)
    assert world.git("rev-parse", task.branch, cwd=world.origin) == commit
    assert "one.txt" in world.files("cx-kept/T1-1")


def edit_state(world, edit):
    state = world.state()
    edit(state)
    (world.agent_dir() / "state.json").write_text(json.dumps(state))


@pytest.mark.parametrize("part", ["task", "start", "leftovers"])
def test_a_journal_with_an_unknown_field_is_read(world, hub, agent, part):
    task = hub.add("Greet", f"{EDIT}\n{BLOCK}")
    began(world)
    agent.kill()
    edit_state(world, lambda state: state["work"][part].update(novelty=1))
    go(world)
    world.start(hub)
    assert "hello.txt" in world.files(hub.wait_state(task, "review").branch)
    assert world.status()["damaged"] == []


def test_an_unsent_outcome_survives_damage_elsewhere_in_the_state(world, hub, agent):
    task = hub.add("Greet", f"{EDIT}\n{BLOCK}")
    began(world)
    hub.down()
    go(world)
    until(lambda: world.status()["unconfirmed"])
    agent.kill()
    edit_state(world, lambda state: state.update(resting="no object"))
    hub.up()
    world.start(hub)
    assert hub.wait_state(task, "review").attempt == 1


def test_unknown_settings_and_state_survive_a_restart(world, hub, agent):
    world.cw("stop", "a")
    for name in ("start.json", "state.json"):
        file = world.agent_dir() / name
        file.write_text(json.dumps({**json.loads(file.read_text()), "novelty": 1}))
    world.cw("restart", "a")
    assert json.loads((world.agent_dir() / "start.json").read_text())["novelty"] == 1
    assert world.state()["novelty"] == 1
