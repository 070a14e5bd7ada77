"""Starting an agent."""

import re

import pytest

from support.scripts import EDIT, daemon
from support.world import until


def test_start_in_the_background_returns_once_the_hub_has_accepted(world, hub):
    started = daemon(world, hub)
    pid = int((world.agent_dir() / "worker.pid").read_text())
    assert hub.agents["a"].register
    assert f"running (pid {pid}), connected" in started.out
    assert re.search(
        rf"1 +a +running \(pid {pid}\), connected +- +agy,claude,codex,gemini +{world.repo}", world.cw("ls").out
    )
    assert "already running" in daemon(world, hub, code=1).err
    with open(f"/proc/{pid}/environ") as environment:
        assert hub.key not in environment.read() + " ".join(world.processes().values())
    assert world.cw("stop").out == "a stopped\n"
    until(lambda: not world.processes())
    assert "stopped" in world.cw("status", "1").out
    assert not (world.agent_dir() / "worker.pid").exists()


@pytest.mark.parametrize("flags", [(), ("--ephemeral",)])
def test_start_in_the_background_exits_2_when_the_hub_refuses(world, hub, flags):
    hub.key_project = "other"
    refused = daemon(world, hub, "a", *flags, code=2)
    assert "4003" in refused.err
    assert "fix:" in refused.err


def test_start_in_the_background_says_when_the_hub_is_unreachable(world, hub):
    hub.down()
    assert "the hub is unreachable, and it keeps trying" in daemon(world, hub).out
    assert "reconnecting" in world.cw("ls").out
    hub.up()
    until(lambda: world.status()["link"] == "connected")


def test_once_exits_after_one_task(world, hub):
    world.fake_claude()
    first, second = hub.add("One", EDIT), hub.add("Two", EDIT)
    world.start(hub, "a", "--once").wait(0)
    assert (first.state, second.state, second.failures) == ("review", "pending", 0)


def test_a_start_from_a_url_that_fails_leaves_no_hidden_clone(world, hub):
    flags = ("--ephemeral", "--repo", f"file://{world.origin}", "--hub", hub.url, "--api-key", hub.key)
    assert "no engine is installed" in world.cw("start", "a", *flags, code=1).err
    world.cw("uninstall", "-y")
    assert not (world.home / ".cortex").exists()


def test_start_in_another_clone_does_not_hide_kept_work(world, hub, agent):
    world.hook("pre-receive", "exit 1", where="origin")
    task = hub.add("Greet", EDIT)
    hub.wait(lambda: task.escalated)
    world.cw("stop", "a")
    world.git("clone", world.origin, world.root / "other")
    assert f"a still has work in {world.repo}" in daemon(world, hub, cwd=world.root / "other", code=1).err
    assert world.kept_refs()[0] in world.cw("status", "a").out


def test_a_service_that_never_comes_up_is_taken_out_again(world, hub, agent):
    world.script("systemctl", "exit 0")  # as it does for a unit that fails once it is launched
    world.tune(START_WAIT_S=0.5)
    assert "did not start" in world.cw("service", "install", "a", code=1).err
    until(lambda: world.status()["running"])
    assert not world.status()["service"]


def test_a_bare_start_of_a_stopped_agent_keeps_its_key_and_settings(world, hub):
    daemon(world, hub, "a", "--capabilities", "backend", env={"CORTEX_TEST_CMD": "true"})
    saved = (world.agent_dir() / "start.json").read_text()
    world.cw("stop", "a")
    world.cw("start", "a", "-d")
    world.cw("stop", "a")
    daemon(world, hub, env={"CORTEX_API_KEY": "a-mistyped-key"}, code=2)
    assert (world.agent_dir() / "start.json").read_text() == saved
    assert "refused: the hub refused the key" in world.cw("ls").out


def test_a_second_agent_takes_the_key_of_one_that_works_and_keeps_it(world, hub):
    daemon(world, hub, "good")
    daemon(world, hub, "bad", env={"CORTEX_API_KEY": "a-mistyped-key"}, code=2)
    world.cw("start", "second", "-d")
    world.cw("stop", "good")
    world.cw("rm", "good")
    assert "connected" in world.cw("restart", "second").out
