"""Crashes of the worker."""

import signal

import pytest

from support.scripts import BLOCK, EDIT, ONLY_FIRST, began, go
from support.world import until


def test_an_outcome_outlives_a_crash(world, hub, quick):
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    hub.core_down = True  # the gateway still takes frames and answers pings
    go(world)
    until(lambda: world.status()["unconfirmed"])
    quick.kill()
    hub.core_down = False
    world.start(hub)
    assert (hub.wait_state(task, "review").attempt, task.failures, len(world.calls())) == (1, 0, 1)


def test_after_a_crash_survivors_are_ended_and_the_task_goes_on(world, hub, agent):
    task = hub.add(
        "Slow",
        f"{ONLY_FIRST}\n{EDIT}\nSH setsid sleep 601 &\nSH (env -i HOME=$HOME $(which setsid) $(which sleep) 602 &)\n{BLOCK}",
    )
    began(world)
    bystander = world.launch("sleep", "603")
    agent.kill()
    restarted = world.start(hub)
    hub.wait_state(task, "review")
    assert (task.attempt, task.failures, world.files(task.branch)["hello.txt"]) == (1, 0, "hello\n")
    until(lambda: set(world.processes()) == {bystander.pid, restarted.pid})
    assert world.kept_refs() == []
    assert world.branches() == [task.branch, "main"]


@pytest.mark.parametrize("step, expected", [("setup", None), ("tests", {"README.md", "hello.txt"})])
def test_a_crash_in_setup_or_tests_commits_none_of_their_files(world, hub, agent, step, expected):
    line = f"touch junk; {BLOCK[3:]}"
    fields = {"context": {"setupCommand": line}} if step == "setup" else {"testCommand": line}
    task = hub.add("Slow", EDIT, **fields)
    began(world)
    agent.kill()
    hub.cancel(task)
    world.start(hub)
    hub.wait_state(hub.add("Next", "SH touch next"), "review")
    assert (set(world.files("cx-kept/T1-1")) if "cx-kept/T1-1" in world.branches() else None) == expected


def test_work_that_the_hub_took_away_goes_to_a_kept_branch_and_is_built_on(world, hub, agent):
    task = hub.add("Slow", f"{ONLY_FIRST}\n{EDIT}\n{BLOCK}")
    began(world)
    agent.kill()
    hub.wait(lambda: not hub.agents["a"].online)
    hub.reclaim(task)
    world.start(hub)
    hub.wait_state(task, "review")
    assert world.files("cx-kept/T1-1")["hello.txt"] == world.files(task.branch)["hello.txt"] == "hello\n"


def test_a_task_that_kills_its_worker_does_not_loop_for_free(world, hub):
    world.fake_claude()
    world.let_the_engine_signal()
    task = hub.add("Hungry", f"{EDIT}\nSH kill -9 $PPID")
    for _ in range(6):  # as a service manager would
        worker = world.start(hub)
        until(lambda worker=worker: worker.code is not None or task.failures)
        if task.failures:
            break
    assert task.failures, f"{len(world.calls())} engine runs, none charged"
    assert task.error.startswith("cw was killed 3 times")


def test_a_stop_ends_a_hook_that_hangs_in_recovery(world, hub):
    world.fake_claude()
    world.hook("pre-commit", 'touch "$BOX/in-hook"; sleep 600')
    first = world.start(hub)
    hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    first.kill()
    second = world.start(hub)
    until((world.box / "in-hook").exists)
    second.signal(signal.SIGTERM)
    second.wait(0, timeout=12)


def test_a_handoff_pushes_the_work_that_a_crash_left(world, hub, agent):
    limit = """echo '{"type":"result","is_error":true,"result":"Claude usage limit reached"}'; exit 1"""
    task = hub.add("Slow", f"SH [ $CALL = 1 ] || {{ {limit}; }}\n{EDIT}\n{BLOCK}")
    began(world)
    agent.kill()
    world.start(hub)
    handoff = hub.wait_outcome(task)["handoff"]
    assert handoff["branch"] == task.branch
    assert handoff["commit"] == world.git("rev-parse", task.branch, cwd=world.origin)
    assert world.files(task.branch) == {"README.md": "# App\n", "hello.txt": "hello\n"}
