"""Input past a stated limit is refused, that input alone, within a cap on memory and time."""

import json
import resource

import pytest

from support.scripts import EDIT

MIB = 1024 * 1024


def peak_mib(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


@pytest.fixture
def capped(world, hub, agent):
    resource.prlimit(agent.pid, resource.RLIMIT_CPU, (40, 40))
    yield
    hub.wait_state(hub.add("Next", EDIT), "review")
    assert peak_mib(agent.pid) < 100
    assert hub.agents["a"].connections == 1


def test_a_frame_past_the_limit(hub, capped):
    assert "larger than the limit of 8 MiB" in hub.wait_outcome(hub.add("Huge", "x" * 60 * MIB))["reason"]


def test_nesting_past_the_limit(hub, capped):
    deep = json.loads("[" * 150 + "]" * 150)
    assert "nested more than 100 levels" in hub.wait_outcome(hub.add("Deep", context={"deep": deep}))["reason"]


def test_a_prompt_past_the_limit(world, hub, capped):
    task = hub.add("Long", "x" * 2 * MIB)
    hub.wait(lambda: task.escalated)
    assert "larger than the limit of 1 MiB" in task.error
    assert not world.calls()


def test_an_event_line_past_the_limit_is_skipped(world, hub, capped):
    lines = "SH head -c 200000000 /dev/zero | tr '\\0' x; echo\nSH printf '{\"a\":'; head -c 1000000 /dev/zero | tr '\\0' '['; echo"
    task = hub.wait_state(hub.add("Loud", f"{EDIT}\n{lines}"), "review")
    assert "skipped a line longer than 4 MiB" in (world.agent_dir() / "tasks" / f"{task.id}.log").read_text()


def test_a_flood_of_events_and_of_test_output(world, hub, capped):
    event = json.dumps({"type": "assistant", "message": {"content": [{"type": "text", "text": "word " * 200}]}})
    flood = "yes 'token= https:// Bearer sk- eyJ' | head -c 50000000; head -c 3000000 /dev/urandom; echo; echo the end"
    task = hub.wait_state(
        hub.add("Loud", f"{EDIT}\nSH yes '{event}' | head -n 100000", testCommand=flood), "review", timeout=90
    )
    log = world.agent_dir() / "tasks" / f"{task.id}.log"
    assert log.stat().st_size <= 10 * MIB
    assert "the end" in log.read_text()[-2000:]
    assert task.result["testOutput"].endswith("the end")


def test_long_events_are_not_held_for_the_hub(world, hub):
    world.fake_claude()
    worker = world.start(hub)
    event = {"type": "assistant", "message": {"content": [{"type": "text", "text": "😀" + "word " * 700_000}]}}
    (world.box / "event").write_text(json.dumps(event) + "\n")
    hub.wait_state(hub.add("Talk", f'{EDIT}\nSH for i in $(seq 40); do cat "$BOX/event"; done'), "review", timeout=90)
    assert peak_mib(worker.pid) < 100
