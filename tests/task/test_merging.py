"""Other people's commits, kept work and a moved base are merged, and never at the cost of work."""

import pytest

from support.scripts import BLOCK, EDIT, began, go


def test_commits_pushed_meanwhile_are_merged_and_tested(world, hub, agent):
    task = hub.add("Greet", f"{EDIT}\n{BLOCK}", testCommand="ls")
    began(world)
    theirs = world.commit({"theirs.txt": "x"}, task.branch)
    go(world)
    hub.wait_state(task, "review")
    assert set(world.files(task.branch)) == {"README.md", "hello.txt", "theirs.txt"}
    assert theirs in world.git("rev-list", task.branch, cwd=world.origin)
    assert "theirs.txt" in task.result["testOutput"]


def test_a_conflict_with_such_commits_keeps_our_work_for_the_retry(world, hub, agent):
    resolve = "SH if grep -qs '^<<<<<<<' hello.txt; then echo both > hello.txt; else echo hello > hello.txt; fi"
    task = hub.add("Greet", f"{resolve}\n{BLOCK}")
    began(world)
    world.commit({"hello.txt": "theirs\n"}, task.branch)
    go(world)
    hub.wait_state(task, "review")
    error = task.outcomes[0]["result"]["error"]
    assert "conflicts in hello.txt" in error
    assert "cx-kept/T1-1" in error
    assert (world.files("cx-kept/T1-1")["hello.txt"], world.files(task.branch)["hello.txt"]) == ("hello\n", "both\n")


def test_the_retry_after_a_rejected_push_keeps_the_commit(world, hub, agent):
    world.hook("pre-receive", 'test -e once || { touch once; echo "closed for now"; exit 1; }', where="origin")
    task = hub.wait_state(hub.add("Greet", 'SH [ "$CALL" != 1 ] || echo hello > hello.txt'), "review")
    assert "closed for now" in task.outcomes[0]["result"]["error"]
    assert world.files(task.branch)["hello.txt"] == "hello\n"
    assert world.kept_refs() == []


def test_the_retry_after_a_refusing_hook_starts_from_the_draft_and_runs_the_hook(world, hub, agent):
    world.hook("pre-commit", "test -e fixed")
    task = hub.add("Greet", 'SH if [ "$CALL" = 1 ]; then echo hello > hello.txt; else touch fixed; fi')
    hub.wait_state(task, "review")
    assert set(world.files(task.branch)) == {"README.md", "hello.txt", "fixed"}
    assert len(world.log(task.branch)) == 2


def test_a_later_attempt_takes_in_the_repaired_base(world, hub, agent):
    task = hub.add("Greet", EDIT, testCommand="test -e repaired")
    hub.wait(lambda: task.escalated)
    world.commit({"repaired": ""})
    hub.clear(task)
    assert set(world.files(hub.wait_state(task, "review").branch)) == {"README.md", "hello.txt", "repaired"}


def conflicted(world, hub, feedback):
    task = hub.wait_state(hub.add("Retitle", 'SH [ "$CALL" != 1 ] || echo ours > README.md'), "review")
    base = world.commit({"README.md": "theirs\n"})
    hub.reject(task, feedback)
    return task, base


@pytest.mark.parametrize("hooks", [False, True])
def test_conflicts_with_the_base_go_to_the_engine(world, hub, agent, hooks):
    if hooks:
        world.hook("pre-commit", "true")
    task, base = conflicted(world, hub, "SH echo both > README.md")
    assert hub.wait_outcome(task, 2)["status"] == "completed"
    assert "Merge conflicts" in world.calls()[1].prompt
    assert "- README.md" in world.calls()[1].prompt
    assert world.files(task.branch)["README.md"] == "both\n"
    assert world.git("merge-base", "main", task.branch, cwd=world.origin) == base


def test_conflict_markers_never_reach_the_branch(world, hub, agent):
    task, _ = conflicted(world, hub, 'SH touch "other$CALL"; [ "$CALL" != 4 ] || echo both > README.md')
    assert "conflict markers are left in README.md" in hub.wait_outcome(task, 2)["result"]["error"]
    assert hub.wait_outcome(task, 3)["status"] == "completed"
    assert set(world.files(task.branch)) == {"README.md", "other2", "other4"}
    assert "<<<<<<<" not in world.git("log", "-p", "-m", task.branch, cwd=world.origin)


def sent_back(world, hub, first, base, feedback, **fields):
    """The outcome of a review round, after the base has moved."""
    task = hub.wait_state(hub.add("Edit", f'SH [ "$CALL" != 1 ] || {{ {first}; }}', **fields), "review")
    world.commit(base)
    hub.reject(task, f"Again.\nSH {feedback}")
    return task, hub.wait_outcome(task, 2)


def test_markers_of_a_draft_that_conflicts_with_the_base_are_not_pushed(world, hub, agent):
    world.hook("pre-commit", "test -e other")
    task = hub.add("Edit", f'SH [ "$CALL" = 1 ] || {{ touch other; return; }}\nSH echo ours > README.md\n{BLOCK}')
    began(world)
    world.commit({"README.md": "theirs\n"})
    go(world)
    assert "conflict markers are left in README.md" in hub.wait_outcome(task, 2)["result"]["error"]
    assert "<<<<<<<" not in world.git("log", "-p", "-m", "--all", cwd=world.origin)


def test_markers_in_a_file_that_is_not_diffed_are_not_pushed(world, hub, agent):
    world.commit({".gitattributes": "*.lock -diff\n", "deps.lock": "old\n"})
    task, outcome = sent_back(world, hub, "echo ours > deps.lock", {"deps.lock": "theirs\n"}, "touch other")
    assert "conflict markers are left in deps.lock" in outcome["result"]["error"]
    assert "<<<<<<<" not in world.files(task.branch)["deps.lock"]


def test_a_conflict_without_markers_is_not_settled_by_doing_nothing(world, hub, agent):
    world.commit({"logo.bin": b"\0old"})
    task, outcome = sent_back(world, hub, r"printf '\0ours' > logo.bin", {"logo.bin": b"\0theirs"}, "true")
    assert outcome["status"] == "review"
    assert "left as they were: logo.bin" in outcome["result"]["summary"]
    assert world.git("rev-list", f"{task.branch}..main", cwd=world.origin) != ""


def test_a_conflicted_merge_keeps_the_bases_ignored_but_tracked_files(world, hub, agent):
    world.commit({".gitignore": "dist/\n"})
    world.profile(setupCommand="true")
    base = {"README.md": "theirs\n", "dist/new.js": "x"}
    task, _ = sent_back(world, hub, "echo ours > README.md", base, "echo both > README.md")
    assert "dist/new.js" in world.files(task.branch)


def test_a_reset_during_a_conflict_does_not_undo_the_base(world, hub, agent):
    base = {"README.md": "theirs\n", "new.txt": "x"}
    task, outcome = sent_back(world, hub, "echo ours > README.md", base, "git reset -q --hard; echo both > README.md")
    assert outcome["status"] == "completed"
    assert world.files(task.branch) == {"README.md": "both\n", "new.txt": "x"}
    assert world.git("rev-list", f"{task.branch}..main", cwd=world.origin) == ""


def test_an_engine_cannot_turn_off_the_tests_of_its_next_attempt(world, hub, agent):
    world.profile(testCommand="! test -e hello.txt", repairRounds=0)
    task = hub.add("Greet", f"{EDIT}; echo '{{}}' > .cortex/project-profile.json")
    assert hub.wait_outcome(task, 2)["result"]["error"].startswith("tests failed (exit 1)\n$ ! test")


def test_a_profile_that_the_engine_broke_can_be_mended_in_the_next_round(world, hub, agent):
    world.profile(testCommand="true")
    profile = ".cortex/project-profile.json"
    _, outcome = sent_back(world, hub, f"echo , >> {profile}", {"a": "x"}, f"sed -i '$d' {profile}")
    assert outcome["status"] == "completed"


def test_a_profile_that_only_the_engine_wrote_copies_nothing(world, hub, agent):
    (world.repo / "private.txt").write_text("the user's own notes\n")
    profile = """mkdir -p .cortex; echo '{"worker":{"copy":["private.txt"]}}' > .cortex/project-profile.json"""
    task = hub.wait_state(hub.add("Add a profile", f'SH {profile}; ls > "seen$CALL"'), "review")
    hub.reject(task, "again")
    hub.wait_outcome(task, 2)
    assert "private.txt" not in world.files(task.branch)["seen2"]


def test_a_first_profile_that_the_engine_broke_can_be_mended(world, hub, agent):
    line = 'SH mkdir -p .cortex; if [ $CALL = 1 ]; then echo "{"; else echo "{}"; fi > .cortex/project-profile.json'
    task = hub.wait_state(hub.add("Add a profile", line), "review")
    hub.reject(task, "it is not JSON")
    assert hub.wait_outcome(task, 2)["status"] == "completed"


def test_an_old_draft_does_not_enter_a_branch_that_another_machine_took_to_review(world, hub):
    world.fake_claude()
    hook = world.hook("pre-commit", "exit 1")
    world.start(hub, "a")
    task = hub.add("Greet", 'SH if [ -e "$BOX/later" ]; then touch "good$CALL"; else touch abandoned; fi')
    hub.wait(lambda: task.escalated)
    world.cw("stop", "a")
    hook.unlink()
    (world.box / "later").touch()
    world.git("clone", world.origin, world.root / "other")
    world.start(hub, "b", cwd=world.root / "other")
    hub.clear(task)
    hub.wait_state(task, "review")
    world.cw("stop", "b")
    world.start(hub, "a")
    hub.reject(task, "one small thing")
    hub.wait_state(task, "review")
    assert "abandoned" not in world.files(task.branch)
