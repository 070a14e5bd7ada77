"""Files that the Node worker or an earlier release stored, and damaged ones."""

import json

import pytest

from support.scripts import BLOCK, EDIT, began
from support.world import DATA, until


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
    assert '"engines" is wrong; it was set aside' in world.cw("restart", "a", code=1).err
    assert agent.code is None
    assert list(world.agent_dir().glob("start.json.damaged-*"))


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
    assert set(world.files("cx-kept/01234567-1")) == {"README.md", "committed.txt", "dirty.txt"}
    assert not kept.exists()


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
