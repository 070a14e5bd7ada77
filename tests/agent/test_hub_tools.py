"""The hub's MCP tools: what the relay lets through, and which repository a key may serve."""

import http.client
import json
from contextlib import closing

import pytest

from support.scripts import BLOCK, EDIT, began, daemon
from support.world import until, write_files


def call(name, number=1):
    return {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": {"name": name, "arguments": {}}}


@pytest.fixture
def relay(world, hub, agent):
    """Post a body to the relay as the running engine would. Returns the status and the answer."""
    hub.mcp = world.engine("codex").url
    hub.add("Call", f'SH echo "$CORTEX_MCP_TOKEN" > "$BOX/token"; cp "$TMPDIR/claude-mcp.json" "$BOX"\n{BLOCK}')
    began(world)
    url = json.loads((world.box / "claude-mcp.json").read_text())["mcpServers"]["cortex-hub"]["url"]

    def post(body):
        with closing(http.client.HTTPConnection(url.split("/")[2], timeout=20)) as connection:
            token = (world.box / "token").read_text().strip()
            connection.request("POST", "/mcp", body, {"Authorization": f"Bearer {token}"})
            response = connection.getresponse()
            return response.status, json.loads(response.read() or "null")

    return post


def reached_the_hub(hub):
    return [body for body in hub.bodies if b"cortex_" in body and b"cortex_file_notes" not in body]


UPDATE = json.dumps(call("cortex_task_update")).encode()
LIFECYCLE_REQUESTS = {
    "plain": UPDATE,
    "a later hub's": json.dumps(call("cortex_task_delete")).encode(),
    "escaped": UPDATE.replace(b"task", b"t\\u0061sk"),
    "in a batch": json.dumps([call("cortex_task_status"), call("cortex_task_cancel", 2)]).encode(),
    "chunked": [UPDATE[:70], UPDATE[70:]],
}


@pytest.mark.parametrize("form", LIFECYCLE_REQUESTS)
def test_the_relay_refuses_the_lifecycle_tools(hub, relay, form):
    status, answer = relay(LIFECYCLE_REQUESTS[form])
    assert reached_the_hub(hub) == []
    assert status == 200
    assert (answer[-1] if form == "in a batch" else answer)["result"]["isError"] is True


@pytest.mark.parametrize("name", ["cortex_task_status", "cortex_task_list", "cortex_code_search"])
def test_the_relay_passes_the_other_tools_on(relay, name):
    assert relay(json.dumps(call(name)))[1]["result"]["content"][0]["text"] == "pong"


@pytest.mark.parametrize("body", [UPDATE[:-1], UPDATE + b', "request": 1', b"[" * 100_000 + UPDATE])
def test_the_relay_passes_on_nothing_that_it_cannot_read(hub, relay, body):
    assert relay(body)[0] == 400
    assert reached_the_hub(hub) == []


def unrelated_clone(world, hub):
    world.git("clone", "--bare", world.origin, world.root / "blog.git")
    world.git("clone", world.root / "blog.git", world.root / "blog")
    hub.matches = lambda repo: None if "blog" in repo else "proj-1"
    return world.root / "blog"


@pytest.mark.parametrize("source", ["another agent", "an IDE", "another agent, on a hub that cannot tell"])
def test_a_key_that_cw_found_serves_no_repository_that_the_hub_does_not_know(world, hub, source):
    blog = unrelated_clone(world, hub)
    daemon(world, hub)
    world.cw("stop", "a")
    if source == "an IDE":
        entry = {"url": f"{hub.url}/mcp", "headers": {"Authorization": f"Bearer {hub.key}"}}
        write_files(world.home, {".cursor/mcp.json": json.dumps({"mcpServers": {"cortex-hub": entry}})})
    elif "cannot tell" in source:
        hub.matches = None
    task = hub.add("Greet", EDIT)
    for command in (("start", "blog", "-d"), ("restart", "blog")):
        assert "it takes no task: the hub knows no project for" in world.cw(*command, cwd=blog).err
    assert task.attempt == 0
    world.cw("restart", "a")
    assert hub.wait_state(task, "review").previous_holder == "a"


def test_such_an_agent_starts_work_once_the_hub_knows_its_repository(world, hub):
    world.tune(READINESS_EVERY_S=0.05, TICK_S=0.05)
    blog = unrelated_clone(world, hub)
    daemon(world, hub)
    world.cw("stop", "a")
    world.spawn("start", "blog", cwd=blog).wait_for("not ready")
    task = hub.add("Greet", EDIT)
    hub.matches = lambda repo: "proj-1"
    assert hub.wait_state(task, "review").previous_holder == "blog"


def test_with_a_key_that_was_given_start_and_doctor_say_so(world, hub):
    blog = unrelated_clone(world, hub)
    assert "the hub knows no project for" in daemon(world, hub, "blog", cwd=blog).err
    assert "the hub knows no project for" in world.cw("doctor", "blog", code=None).out
    hub.wait_state(hub.add("Greet", EDIT), "review")


def test_asking_the_hub_takes_none_of_the_leads_notices(world, hub, agent):
    asked = until(lambda: [body for body in hub.bodies if b"cortex_file_notes" in body])
    assert isinstance(json.loads(asked[0]), list)
