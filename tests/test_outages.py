"""Outages of the hub, crashes of the worker, and a sick machine."""

import json
import random
import shutil
import signal
import time

import pytest

from support.scripts import BLOCK, EDIT, began, go
from support.world import DATA, until

ONLY_FIRST = 'SH [ "$CALL" = 1 ] || return'


@pytest.fixture
def quick(world, hub):
    """An agent whose waits are short."""
    world.tune(
        RECONNECT_WAIT_S=0.05,
        RECONNECT_WAIT_LIMIT_S=0.2,
        TICK_S=0.05,
        SICK_RETRY_S=0.1,
        FETCH_WAITS_S=[],
        READINESS_EVERY_S=0.5,
    )
    world.fake_claude()
    return world.start(hub)


def test_the_task_runs_on_while_the_hub_is_away(world, hub, quick):
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    hub.down()
    go(world)
    until(lambda: world.state()["unconfirmed"])
    assert "task.complete for" in world.cw("status", "a").out
    hub.up()
    hub.wait_state(task, "review")
    until(lambda: world.state()["outbox"] == [])
    assert (task.attempt, task.failures, len(world.calls())) == (1, 0, 1)


def test_an_outcome_outlives_a_crash(world, hub, quick):
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    hub.core_down = True  # the gateway still takes frames and answers pings
    go(world)
    until(lambda: world.state()["unconfirmed"])
    quick.kill()
    hub.core_down = False
    world.start(hub)
    assert (hub.wait_state(task, "review").attempt, task.failures, len(world.calls())) == (1, 0, 1)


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
    assert hub.wait_state(second, "review").attempt == 1 and len(first.outcomes) == 1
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
    assert world.kept_refs() == [] and world.branches() == [task.branch, "main"]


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


def test_so_does_work_that_it_took_away_during_an_outage(world, hub, quick):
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


def test_an_unreachable_origin_takes_the_agent_out_of_rotation_until_it_is_back(world, hub, quick):
    task = hub.add("Slow", f"{ONLY_FIRST}\n{EDIT}\n{BLOCK}")
    began(world)
    world.origin.rename(world.root / "away")
    go(world)
    assert hub.wait_outcome(task)["reason"] == "busy"
    until(lambda: "not ready: cannot fetch from origin" in world.cw("ls").out)
    assert task.attempt == 1
    (world.root / "away").rename(world.origin)
    assert hub.wait_state(task, "review").failures == 0 and "hello.txt" in world.files(task.branch)


def test_so_does_a_worktree_that_cannot_be_made(world, hub):
    world.tune(SICK_RETRY_S=0.1, READINESS_EVERY_S=0.5, TICK_S=0.05)
    world.fake_claude()
    (world.repo / ".git" / "worktrees").touch()
    task = hub.add("Greet", EDIT)
    world.start(hub)
    until(lambda: "cannot make the worktree" in world.cw("status", "a").out)
    (world.repo / ".git" / "worktrees").unlink()
    assert hub.wait_state(task, "review").failures == 0


def test_a_worktree_that_was_deleted_is_made_again(world, hub, quick):
    hub.wait_state(hub.add("One", EDIT), "review")
    until(
        lambda: shutil.rmtree(world.agent_dir() / "wt", ignore_errors=True) or not (world.agent_dir() / "wt").exists()
    )
    task = hub.wait_state(hub.add("Two", f'SH [ "$CALL" != 2 ] || {{ rm -rf "$PWD"; return; }}\n{EDIT}'), "review")
    assert task.failures == 0 and set(world.files(task.branch)) == {"README.md", "hello.txt"}


@pytest.mark.parametrize("content", ['{"activeTaskId": "task_1', "", "[]", '{"outbox": [3]}', '{"work": {"task": 1}}'])
def test_a_damaged_state_is_set_aside_with_any_work(world, hub, agent, content):
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    agent.kill()
    hub.cancel(task)
    (world.agent_dir() / "state.json").write_text(content)
    assert "state.json is damaged" in world.cw("ls").out
    assert "it was set aside as state.json.damaged-" in world.start(hub).text
    assert [path.read_text() for path in world.agent_dir().glob("state.json.damaged-*")] == [content]
    assert [path.read_text() for path in world.agent_dir().glob("kept/*/hello.txt")] == ["hello\n"]


def test_damaged_settings_are_set_aside(world, hub, agent):
    path = world.agent_dir() / "start.json"
    assert path.stat().st_mode & 0o777 == 0o600
    path.write_text(json.dumps({**json.loads(path.read_text()), "engines": []}))
    assert '"engines" is missing or wrong; it was set aside' in world.cw("restart", "a", code=1).err
    assert agent.code is None and list(world.agent_dir().glob("start.json.damaged-*"))


def node_folder(world, hub, state):
    """An agent's folder as the Node worker leaves it."""
    folder = world.agent_dir()
    folder.mkdir(parents=True)
    settings = {
        "agentId": "a",
        "repo": str(world.repo),
        "hub": hub.url,
        "engines": ["claude"],
        "capabilities": [],
        "engineTimeoutMin": 90,
        "env": {"CORTEX_TEST_CMD": "echo tested"},
        "apiKey": hub.key,
    }
    (folder / "start.json").write_text(json.dumps(settings, indent=2))
    blank = dict.fromkeys(["activeTaskId", "unconfirmed", "lastRegistered", "engineGroup", "notReady"])
    (folder / "state.json").write_text(json.dumps({**blank, **state}, indent=2))
    world.fake_claude()
    return folder


def hold(task):
    task.state, task.holder, task.attempt = "in_progress", "a", 1


def test_a_node_workers_folder_is_taken_over_with_its_outcome_and_its_kept_worktree(world, hub):
    task = hub.add("Done before")
    hold(task)
    outcome = {
        "type": "task.complete",
        "taskId": task.id,
        "status": "completed",
        "attempt": 1,
        "result": {"summary": "By Node."},
    }
    folder = node_folder(world, hub, {"activeTaskId": task.id, "unconfirmed": {"taskId": task.id, "msg": outcome}})
    kept = folder / "wt" / "task_0123456789abcdef"
    world.git("worktree", "add", "--no-track", "-B", "cx/T9-old", kept, "origin/main")
    (kept / "committed.txt").write_text("one")
    world.git("add", ".", cwd=kept)
    world.git("commit", "-m", "T9: Old", cwd=kept)
    (kept / "dirty.txt").write_text("two")
    world.cw("restart", "a")
    assert (hub.wait_state(task, "review").result["summary"], task.failures) == ("By Node.", 0)
    assert hub.wait_state(hub.add("Greet", EDIT), "review").result["testOutput"] == "tested"
    assert set(world.files("cx-kept/01234567-1")) == {"README.md", "committed.txt", "dirty.txt"} and not kept.exists()


def test_a_running_node_worker_counts_and_is_stopped_through_its_stop_file(world, hub):
    world.use("node")
    folder = node_folder(world, hub, {})
    script = world.root / "cortex-worker.mjs"
    script.write_text("""import fs from 'node:fs'
        const folder = process.argv[3]
        fs.writeFileSync(`${folder}/worker.pid`, `${process.pid}\\n`)
        setInterval(() => fs.existsSync(`${folder}/worker.stop`) && process.exit(0), 50)""")
    node = world.launch("node", script, "start", folder)
    until(lambda: f"running (pid {node.pid}), Node worker" in world.cw("ls").out)
    assert "already running" in world.cw("start", "a", "--hub", hub.url, "--api-key", hub.key, code=1).err
    world.cw("restart", "a")
    node.wait(0)
    assert world.status()["worker"] == "cw"


def test_the_files_of_release_0_1_open_whole(world, hub):
    """Never edit these fixtures: every later release must open them."""
    task = hub.add("Done before", id="task_00000000000000aa")
    hold(task)
    world.fake_claude()
    worktree = world.agent_dir() / "wt" / "a"
    world.git("worktree", "add", "--detach", worktree)
    for name in ("engine.txt", "setup.log"):
        (worktree / name).write_text("x")
    values = {"@REPO@": str(world.repo), "@HUB@": hub.url, "@KEY@": hub.key, "@COMMIT@": world.git("rev-parse", "HEAD")}
    for name in ("start.json", "state.json"):
        text = (DATA / "release-0.1" / name).read_text()
        for mark, value in values.items():
            text = text.replace(mark, value)
        (world.agent_dir() / name).write_text(text)
    world.git("update-ref", "refs/cortex/kept/a/task_00000000000000cc/unpushed/T3-2", "HEAD")
    world.cw("restart", "a")
    assert hub.wait_state(task, "review").result["summary"] == "Stored by 0.1."
    assert hub.agents["a"].capabilities == ["backend"]
    until(lambda: {"cx-kept/T2-1", "cx-kept/T3-2"} <= set(world.branches()))
    assert set(world.files("cx-kept/T2-1")) == {"README.md", "engine.txt"}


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
    assert [(len(task.outcomes), task.failures) for task in tasks] == [(1, 0)] * 100 and len(world.calls()) == 100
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


def test_a_task_that_kills_its_worker_does_not_loop_for_free(world, hub):
    world.fake_claude()
    task = hub.add("Hungry", f'{EDIT}\nSH kill -9 "$(cat "$HOME/.cortex/worker/a/worker.pid")"')
    for _ in range(6):  # as a service manager would
        worker = world.start(hub)
        until(lambda worker=worker: worker.code is not None or task.failures)
        if task.failures:
            break
    assert task.failures, f"{len(world.calls())} engine runs, none charged"
    assert task.error.startswith("cw was killed 3 times")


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
    world.hook("pre-commit", 'touch "$HOME/hooked"; sleep 1')
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    hub.down()
    hub.cancel(task)
    hub.up()
    until((world.home / "hooked").exists)
    hub.drop()
    until(lambda: len(world.branches()) > 1)
    assert world.branches() == ["cx-kept/T1-1", "main"]


def test_a_machine_that_may_not_push_leaves_the_rotation_and_keeps_the_work(world, hub, quick):
    world.git("config", "remote.origin.receivepack", 'test -e "$HOME/allowed" && git-receive-pack')
    task = hub.add("Greet", f"{ONLY_FIRST}\n{EDIT}")
    assert hub.wait_outcome(task)["reason"] == "busy"
    until(lambda: "write access" in world.cw("ls").out)
    assert (task.attempt, world.status()["kept"][0]["kind"]) == (1, "unpushed")
    (world.home / "allowed").touch()
    assert hub.wait_state(task, "review").failures == 0 and "hello.txt" in world.files(task.branch)


def test_a_stop_ends_a_hook_that_hangs_in_recovery(world, hub):
    world.fake_claude()
    first = world.start(hub)
    hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    first.kill()
    world.hook("pre-commit", 'touch "$HOME/in-hook"; sleep 600')
    second = world.start(hub)
    until((world.home / "in-hook").exists)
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
