"""ls, status, history, logs and tail."""

import os
import re
import signal

import pytest

import cortex_worker
from support.scripts import BLOCK, EDIT, began, daemon


def test_ls_and_status_show_the_task(world, hub, agent):
    task = hub.add("Add a \x1b[31mgreeting", BLOCK)
    began(world)
    assert re.search(r"T1 Add a greeting \(engine, \d+\.\d s\)", world.cw("ls").out)
    assert re.search(rf"(?m)^active task:     {task.id}: T1 Add a greeting", world.cw("status", "a").out)
    (listed,) = world.cw("ls", "--json").json
    assert (listed["number"], listed["pid"], listed["link"]) == (1, agent.pid, "connected")
    assert {"id": task.id, "key": "T1", "step": "engine"}.items() <= listed["task"].items()


def test_a_pid_file_does_not_make_an_agent_run(world):
    world.agent_dir().mkdir(parents=True)
    bystander = world.launch("sleep", "600")
    (world.agent_dir() / "worker.pid").write_text(f"{bystander.pid}\n")
    assert f"stopped (stale pid file: {bystander.pid})" in world.cw("status", "a").out
    assert "is not running" in world.cw("stop", "a").out
    assert bystander.code is None


@pytest.mark.parametrize("command", ["status", "stop", "restart", "logs", "tail", "history", "rm", "doctor", "check"])
def test_an_unknown_agent_is_an_error_that_lists_the_known(world, command):
    for name in ("b", "a"):
        world.agent_dir(name).mkdir(parents=True)
        (world.agent_dir(name) / "worker.log").touch()
    for unknown in ("c", "3"):
        assert "name one of: a, b" in world.cw(command, unknown, code=1).err


def test_with_no_name_the_agent_is_this_repositorys_or_the_only_one(world, hub):
    daemon(world, hub, "a")
    assert "registered as a" in world.cw("logs").out
    world.cw("start", "b", "-d")  # with the first one's hub and key
    assert "which agent?" in world.cw("logs", code=1).err
    (world.repo / "sub").mkdir()
    world.cw("start", "-d", "--hub", hub.url, "--api-key", hub.key, cwd=world.repo / "sub")
    default = cortex_worker.clean_name(f"{os.uname().nodename}-app")
    assert f"registered as {default}" in world.cw("logs").out
    assert "registered as b" in world.cw("logs", env={"CORTEX_AGENT_ID": "B"}).out
    assert world.cw("stop", "--all").out.count("stopped") == 3


def test_history_lists_outcome_steps_usage_and_link(world, hub, agent):
    hub.wait_state(hub.add("Greet", EDIT, testCommand="true"), "review")
    world.task("true", title="Nothing", code=1)
    by_agent, by_hand = world.cw("history", "--json").json
    assert (by_agent["status"], by_agent["usage"]["costUsd"], by_agent["branch"]) == ("completed", 0.01, "cx/T1-greet")
    assert {"workspace", "engine", "tests", "push"} <= set(by_agent["steps"])
    assert by_hand["status"] == "failed"
    text = world.cw("history", "a").out
    assert "completed  T1: Greet" in text
    assert "$0.0100" in text
    assert "Nothing" not in text
    assert len(world.cw("history", "-n", "1", "--json").json) == 1


def test_logs_follows_across_a_rotation(world):
    world.agent_dir().mkdir(parents=True)
    log = world.agent_dir() / "worker.log"
    log.write_text("".join(f"line {number}\n" for number in range(300)))
    assert world.cw("logs").out.splitlines() == [f"line {number}" for number in range(100, 300)]
    follower = world.spawn("logs", "-f").wait_for("line 299")
    with log.open("a") as file:
        file.write("before\n")
    log.rename(f"{log}.1")
    log.write_text("after\n")
    follower.wait_for("after").signal(signal.SIGINT)
    assert follower.wait(0).out.endswith("line 299\nbefore\nafter\n")


def test_tail_follows_past_the_size_limit_and_on_to_the_next_task(world, hub):
    world.tune(TASK_LOG_LIMIT=200_000)
    world.fake_claude()
    world.start(hub)
    follower = world.spawn("tail", "-f").wait_for("No task has run yet")
    loud = hub.add("Loud", EDIT, testCommand="seq 100000; sleep 0.6; echo the very end")
    hub.wait_state(loud, "review")
    follower.wait_for("the very end")
    logs = [path.read_bytes() for path in world.agent_dir().glob(f"tasks/{loud.id}.log*")]
    assert sum(map(len, logs)) <= 200_000
    assert b"the very end" in b"".join(logs)
    follower.wait_for(f"{hub.add('Next', EDIT).id}.log <==")
