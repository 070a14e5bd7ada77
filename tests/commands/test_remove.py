"""Removing an agent never removes the only copy of its work."""

import pytest

from support.scripts import BLOCK, EDIT, began, go
from support.world import until


def test_rm_removes_a_stopped_agent_but_not_its_only_copy_of_work(world, hub, agent):
    world.hook("pre-receive", "exit 1", where="origin")
    task = hub.add("Greet", EDIT)
    hub.wait(lambda: task.escalated)
    assert "already running" in world.cw("rm", "a", code=1).err
    world.cw("stop", "a")
    (ref,) = world.kept_refs()
    assert ref in world.cw("rm", "a", code=1).err
    assert ref in world.cw("status", "a").out
    world.cw("rm", "a", "--discard-work")
    assert not world.agent_dir().exists()
    assert world.kept_refs() == []
    assert len(world.git("worktree", "list").splitlines()) == 1


def test_rm_sees_the_work_of_a_crash(world, hub, agent):
    hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    agent.kill()
    assert "exists nowhere else" in world.cw("rm", "a", code=1).err
    assert not world.processes()
    assert world.git("show", f"{world.kept_refs()[0]}:hello.txt") == "hello"


def test_an_ephemeral_agent_on_a_bare_machine_leaves_nothing(world, hub):
    world.fake_claude()
    task = hub.add("Greet", f"{EDIT}\n{BLOCK}")
    worker = world.start(
        hub, "a", "--ephemeral", "--idle-exit", "0.01", "--repo", f"file://{world.origin}", cwd=world.home
    )
    began(world)
    assert not [path for path in world.home.rglob("*") if path.is_file() and hub.key.encode() in path.read_bytes()]
    go(world)
    worker.wait(0)
    assert task.state == "review"
    assert not (world.home / ".cortex").exists()
    assert not world.processes()


def test_an_ephemeral_agent_stays_while_it_has_the_only_copy(world, hub):
    world.fake_claude()
    world.hook("pre-receive", "exit 1", where="origin")
    hub.add("Greet", EDIT)
    assert "stays, as it holds" in world.start(hub, "a", "--ephemeral", "--once").wait(0).text
    assert world.status()["kept"]


@pytest.mark.parametrize("command", [("rm", "a"), ("uninstall", "-y")])
def test_removal_does_not_drop_an_unsent_outcome(world, hub, agent, command):
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    hub.down()
    go(world)
    until(lambda: world.status()["unconfirmed"])
    world.cw("stop", "a")
    assert f"the outcome of {task.id}, which the hub lacks" in world.cw(*command, code=1).err
    assert world.status()["unconfirmed"] == [{"type": "task.complete", "taskId": task.id}]
