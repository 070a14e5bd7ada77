"""Outages of the hub."""

import json
import random
import signal
import time

import pytest

from support.scripts import BLOCK, EDIT, ONLY_FIRST, began, go
from support.world import until


def test_the_task_runs_on_while_the_hub_is_away(world, hub, quick):
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    hub.down()
    go(world)
    until(lambda: world.status()["unconfirmed"])
    assert "task.complete for" in world.cw("status", "a").out
    hub.up()
    hub.wait_state(task, "review")
    until(lambda: world.state()["outbox"] == [])
    assert (task.attempt, task.failures, len(world.calls())) == (1, 0, 1)


def test_an_unconfirmed_outcome_is_kept_while_the_next_task_runs(world, hub):
    hub.echo = False
    world.fake_claude()
    world.start(hub)
    first, second = hub.add("One", EDIT), hub.add("Two", f"{EDIT}\n{BLOCK}")
    began(world)
    assert [frame["taskId"] for frame in world.state()["outbox"]] == [first.id]
    hub.drop()
    until(lambda: world.state()["outbox"] == [])
    go(world)
    assert hub.wait_state(second, "review").attempt == 1
    assert len(first.outcomes) == 1
    world.cw("stop", "a")
    assert world.state()["outbox"] == []


@pytest.mark.parametrize("fault, echo", [("silent", True), ("core_down", True), ("silent", False)])
def test_a_hub_that_stops_answering_is_noticed(world, hub, fault, echo):
    hub.echo = echo
    world.tune(PROBE_EVERY_S=0.5, SILENCE_LIMIT_S=2, TICK_S=0.1, NETWORK_TIMEOUT_S=1, RECONNECT_WAIT_S=0.1)
    world.fake_claude()
    worker = world.start(hub)
    until(lambda: hub.pings >= 5)
    assert "has not answered" not in worker.text
    setattr(hub, fault, True)
    worker.wait_for("has not answered")
    assert world.status()["link"] == "reconnecting"
    setattr(hub, fault, False)
    hub.wait_state(hub.add("Greet", EDIT), "review")


def test_a_wake_from_sleep_reconnects_at_once(world, hub):
    world.tune(PROBE_EVERY_S=1, TICK_S=0.1)
    world.fake_claude()
    worker = world.start(hub)
    worker.signal(signal.SIGSTOP)
    time.sleep(1.5)
    worker.signal(signal.SIGCONT)
    worker.wait_for("the machine slept")
    hub.wait(lambda: hub.agents["a"].connections >= 2)


def test_work_that_the_hub_took_away_during_an_outage_goes_to_a_kept_branch(world, hub, quick):
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    hub.down()
    hub.cancel(task)
    hub.up()
    until(lambda: "cx-kept/T1-1" in world.branches())
    assert task.branch not in world.branches()
    until(lambda: "cx-kept/T1-1" in world.cw("status", "a").out)


def test_after_a_long_outage_nothing_is_pushed_before_the_hub_has_spoken(world, hub):
    world.tune(RECLAIM_AFTER_S=0.2, RECONNECT_WAIT_S=0.05, RECONNECT_WAIT_LIMIT_S=0.2)
    world.fake_claude()
    world.start(hub)
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}\nSH sleep 0.3")
    began(world)
    hub.down()
    go(world)
    until(lambda: "waiting for the hub" in world.cw("tail", "a").out)
    hub.cancel(task)
    hub.up()
    until(lambda: "cx-kept/T1-1" in world.branches())
    assert task.branch not in world.branches()


def test_a_stop_during_an_outage_hands_the_task_back_at_the_next_start(world, hub, quick):
    task = hub.add("Slow", f"{ONLY_FIRST}\n{EDIT}\n{BLOCK}")
    began(world)
    hub.down()
    world.cw("stop", "a")
    hub.up()
    world.start(hub)
    assert (hub.wait_state(task, "review").attempt, task.failures) == (2, 0)


def test_eight_agents_on_one_clone_finish_100_tasks_exactly_once_while_the_hub_drops_them(world, hub):
    world.tune(RECONNECT_WAIT_S=0.05)
    world.fake_claude()
    before, chance = world.checkout_state(), random.Random(4)
    names = [f"agent{number}" for number in range(8)]
    for name in names:
        world.start(hub, name)
    tasks = [hub.add(f"Task {number}", f"SH echo {number} > out.txt", testCommand="true") for number in range(100)]
    for done in sorted(chance.sample(range(95), 25)):
        hub.wait(lambda done=done: sum(task.state == "review" for task in tasks) >= done, 120)
        hub.drop(chance.choice([None, *names]))
        if done % 3 == 0:
            world.commit({"moved.txt": str(done)})
    hub.wait(lambda: all(task.state == "review" for task in tasks), 120)
    assert [(len(task.outcomes), task.failures) for task in tasks] == [(1, 0)] * 100
    assert len(world.calls()) == 100
    for number, task in enumerate(tasks):
        assert world.git("show", f"{task.branch}:out.txt", cwd=world.origin) == str(number)
    assert world.checkout_state() == before


def test_a_stop_between_reconnects_still_hands_the_task_back(world, hub):
    world.tune(RECONNECT_WAIT_S=30)  # as after half a minute of outage
    world.fake_claude()
    worker = world.start(hub)
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    hub.drop()
    worker.wait_for("trying again")
    world.cw("stop", "a")
    assert (task.state, task.failures) == ("pending", 0)


def test_a_handoff_sent_late_does_not_block_the_engine_for_an_hour(world, hub, agent):
    task = hub.add("Slow", f"{ONLY_FIRST}\n{BLOCK}")
    began(world)
    agent.kill()
    frame = {"type": "task.quota_exhausted", "taskId": task.id, "attempt": 1, "executor": "claude", "model": "*"}
    frame.update(resetAt="2020-01-01T00:00:00Z", handoff={"branch": task.branch, "commit": None, "note": ""})
    state = {**world.state(), "activeTaskId": None, "work": None, "outbox": [frame]}
    (world.agent_dir() / "state.json").write_text(json.dumps(state))
    world.start(hub)
    assert max(hub.blocks.values()) < time.time() + 120


def test_a_second_drop_does_not_send_work_that_was_taken_away_to_the_tasks_branch(world, hub):
    world.tune(RECONNECT_WAIT_S=0.05)
    world.fake_claude()
    world.start(hub)
    world.hook("pre-commit", 'touch "$BOX/hooked"; sleep 1')
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    hub.down()
    hub.cancel(task)
    hub.up()
    until((world.box / "hooked").exists)
    hub.drop()
    until(lambda: len(world.branches()) > 1)
    assert world.branches() == ["cx-kept/T1-1", "main"]
