"""Stopping, draining and restarting an agent."""

import json
import os
import signal
from contextlib import suppress

import pytest

from support.scripts import BLOCK, EDIT, began, daemon, go
from support.world import until


def test_stop_pushes_the_work_and_hands_the_task_back_uncharged(world, hub, agent):
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    world.cw("stop", "a")
    agent.wait(0)
    assert (task.state, task.failures, task.outcomes[0]["reason"]) == ("pending", 0, "busy")
    assert "hello.txt" in world.files(task.branch)
    assert not world.processes()
    assert world.state()["outbox"] == []


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, "file"])
def test_a_signal_or_a_stop_file_does_the_same(world, hub, agent, how):
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    (world.agent_dir() / "worker.stop").touch() if how == "file" else agent.signal(how)
    agent.wait(0)
    assert (task.state, task.failures) == ("pending", 0)
    assert "hello.txt" in world.files(task.branch)


def test_a_second_signal_exits_at_once_and_the_next_start_saves_the_work(world, hub, agent):
    world.hook("pre-commit", 'mkdir "$BOX/hooked" 2>/dev/null || exit 0; sleep 600')
    task = hub.add("Slow", f'SH [ "$CALL" = 1 ] || return\n{EDIT}\n{BLOCK}')
    began(world)
    agent.signal(signal.SIGINT)
    until((world.box / "hooked").exists)
    agent.signal(signal.SIGINT)
    agent.wait(130)
    assert not world.processes()
    world.start(hub)
    assert "hello.txt" in world.files(hub.wait_state(task, "review").branch)


def test_drain_finishes_the_task_and_takes_no_other(world, hub, agent):
    first, second = hub.add("Slow", f"{EDIT}\n{BLOCK}"), hub.add("Next", EDIT)
    began(world)
    stop = world.spawn("stop", "a", "--drain")
    agent.wait_for("leaving (drain)")
    go(world)
    stop.wait(0)
    assert (first.state, second.state, second.failures, len(world.calls())) == ("review", "pending", 0, 1)


def test_a_restart_keeps_its_task_and_its_conversation(world, hub, agent):
    task = hub.add("Slow", f'SH [ "$CALL" = 1 ] || {{ touch two; return; }}\n{EDIT}\n{BLOCK}')
    began(world)
    world.cw("restart", "a")
    hub.wait_state(task, "review")
    assert (task.attempt, set(world.files(task.branch))) == (1, {"README.md", "hello.txt", "two"})
    assert "--resume" in world.calls()[1].args
    assert "was cut off" in world.calls()[1].prompt


def test_restart_with_drain_lets_the_task_finish(world, hub, agent):
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    restart = world.spawn("restart", "--all", "--drain")
    agent.wait_for("leaving")
    go(world)
    restart.wait(0)
    assert (task.state, len(world.calls()), world.status()["link"]) == ("review", 1, "connected")


def test_restart_applies_and_remembers_flags_and_keeps_the_saved_variables(world, hub):
    daemon(world, hub, env={"CORTEX_TEST_CMD": "echo saved"})
    world.cw("restart", "a", "--capabilities", "backend", "--repair-rounds", "0", env={"CORTEX_TEST_CMD": "echo other"})
    world.cw(
        "restart", "1", cwd=world.home, env={"CORTEX_HUB_URL": "http://127.0.0.1:1", "CORTEX_API_KEY": "another-key"}
    )
    assert hub.agents["a"].capabilities == ["backend"]
    assert hub.wait_state(hub.add("Greet", EDIT), "review").result["testOutput"] == "saved"
    saved = json.loads((world.agent_dir() / "start.json").read_text())
    assert (saved["repairRounds"], saved["apiKey"]) == (0, hub.key)


def test_restart_shows_one_hubs_key_to_no_other(world, hub):
    daemon(world, hub)
    assert "no key for" in world.cw("restart", "a", "--hub", "http://127.0.0.1:1", code=1).err
    assert world.status()["running"]


def test_a_restart_that_cannot_start_leaves_the_agent_running(world, hub, agent):
    hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    assert "no engine is installed" in world.cw("restart", "a", "--engines", "codex", code=1).err
    assert agent.code is None


def test_a_restart_with_a_mistyped_key_keeps_the_good_one_and_strands_no_task(world, hub, agent):
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    assert "refused the key" in world.cw("restart", "a", "--api-key", "mistyped-key-0123", code=2).err
    saved = json.loads((world.agent_dir() / "start.json").read_text())
    assert (saved["apiKey"], world.status()["running"] or task.state == "pending") == (hub.key, True)


def test_a_logout_hands_the_task_back(world, hub, agent):
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    agent.signal(signal.SIGTERM)  # systemd ends a session with both
    agent.signal(signal.SIGHUP)
    agent.wait(None)
    assert (task.state, task.failures) == ("pending", 0)


@pytest.mark.parametrize("step", ["setup", "tests"])
def test_a_shutdown_that_signals_every_process_charges_no_failure(world, hub, step):
    world.fake_claude()
    worker = world.start(hub, "a", "--repair-rounds", "0")
    line = 'touch "$BOX/began"; sleep 600'
    fields = {"setup": {"context": {"setupCommand": line}}, "tests": {"testCommand": line}}[step]
    task = hub.add("Slow", EDIT, **fields)
    began(world)
    for pid in sorted(world.processes(), key=lambda pid: pid != worker.pid):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    worker.wait(0)
    assert task.failures == 0, task


def test_stop_never_kills_process_0(world, agent):
    """A signal to process 0 goes to the sender's group. Here `cw stop` is alone in its group; a script would not be."""
    (world.agent_dir() / "worker.pid").unlink()  # as when the disk was full at the start
    agent.signal(signal.SIGSTOP)  # it holds its lock, and cannot obey
    world.tune(STOP_WAIT_S=0.1)
    assert "does not end" in world.cw("stop", "a", code=1).err


def test_stop_after_a_crash_ends_the_engine_and_clears_the_pid_file(world, hub, agent):
    hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    agent.kill()
    world.cw("stop", "a")
    assert (world.processes(), world.status()["stalePid"]) == ({}, None)
