"""A machine that can do no task leaves the rotation until it is well."""

import shutil

from support.scripts import BLOCK, EDIT, ONLY_FIRST, began, go
from support.world import until, write_files


def test_an_unreachable_origin_takes_the_agent_out_of_rotation_until_it_is_back(world, hub, quick):
    task = hub.add("Slow", f"{ONLY_FIRST}\n{EDIT}\n{BLOCK}")
    began(world)
    world.origin.rename(world.root / "away")
    go(world)
    assert hub.wait_outcome(task)["reason"] == "busy"
    until(lambda: "not ready: cannot fetch from origin" in world.cw("ls").out)
    assert task.attempt == 1
    (world.root / "away").rename(world.origin)
    assert hub.wait_state(task, "review").failures == 0
    assert "hello.txt" in world.files(task.branch)


def test_a_worktree_that_cannot_be_made_takes_the_agent_out_of_rotation(world, hub):
    world.tune(SICK_RETRY_S=0.1, READINESS_EVERY_S=0.5, TICK_S=0.05)
    world.fake_claude()
    write_files(world.agent_dir(), {"wt": "a file is in the way"})
    task = hub.add("Greet", EDIT)
    world.start(hub)
    until(lambda: "cannot make the worktree" in world.cw("status", "a").out)
    (world.agent_dir() / "wt").unlink()
    assert hub.wait_state(task, "review").failures == 0


def test_a_worktree_that_was_deleted_is_made_again(world, hub, quick):
    hub.wait_state(hub.add("One", EDIT), "review")
    until(
        lambda: shutil.rmtree(world.agent_dir() / "wt", ignore_errors=True) or not (world.agent_dir() / "wt").exists()
    )
    task = hub.add("Two", f'SH [ "$CALL" != 2 ] || {{ {BLOCK.removeprefix("SH ")}; return; }}\n{EDIT}')
    began(world)
    shutil.rmtree(world.agent_dir() / "wt/a")
    go(world)
    assert hub.wait_state(task, "review").failures == 0
    assert set(world.files(task.branch)) == {"README.md", "hello.txt"}


def test_a_machine_that_may_not_push_leaves_the_rotation_and_keeps_the_work(world, hub, quick):
    world.git("config", "remote.origin.receivepack", 'test -e "$BOX/allowed" && git-receive-pack')
    task = hub.add("Greet", f"{ONLY_FIRST}\n{EDIT}")
    assert hub.wait_outcome(task)["reason"] == "busy"
    until(lambda: "write access" in world.cw("ls").out)
    assert (task.attempt, world.status()["kept"][0]["kind"]) == (1, "unpushed")
    (world.box / "allowed").touch()
    assert hub.wait_state(task, "review").failures == 0
    assert "hello.txt" in world.files(task.branch)
