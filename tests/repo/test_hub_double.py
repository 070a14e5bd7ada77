"""The test hub answers as the real one did in tests/data/wire, and its faults do what they say."""

import json
import urllib.request

import pytest

from support.hub import Hub
from support.world import DATA
from vendor import websocket

VOLATILE = {"timestamp", "connectionId", "leaseExpiresAt", "at"}
CLAUDE = {"executor": "claude", "models": ["*"], "defaultModel": None}


def stable(value):
    if isinstance(value, dict):
        return {name: type(item) if name in VOLATILE else stable(item) for name, item in value.items()}
    return [stable(item) for item in value] if isinstance(value, list) else value


class Client:
    def __init__(self, hub, agent="worker-a", host="host-a", key=None, **options):
        self.agent = agent
        query = f"apiKey={hub.key if key is None else key}&agentId={agent}&hostname={host}&protocol=2"
        self.ws = websocket.create_connection(
            f"ws{hub.url[4:]}/ws/conductor?{query}", timeout=10, http_no_proxy=["*"], **options
        )

    def send(self, type, **fields):
        self.ws.send(json.dumps({"type": type, **fields}))

    def receive(self):
        opcode, data = self.ws.recv_data()
        if opcode == websocket.ABNF.OPCODE_CLOSE:
            return {"close": int.from_bytes(data[:2], "big"), "reason": data[2:].decode()}
        assert opcode == websocket.ABNF.OPCODE_BINARY
        return json.loads(data)

    def drain(self):
        """Everything that the hub sends before it echoes a new message."""
        self.send("message", to=self.agent, content="drain")
        return list(iter(self.receive, {"type": "message", "from": self.agent, "content": "drain"}))

    def register(self, **fields):
        self.send("worker.register", engines=[CLAUDE], defaultExecutor="claude", **fields)
        return self.drain()


def play_the_lead(hub, line, name):
    """The recordings leave out the lead's actions: do what must have caused this line."""
    frame = line.get("frame", {})
    task = next((task for task in hub.tasks if task.id == frame.get("taskId")), None)
    if frame.get("type") == "task.assigned" and not task:
        given = {
            field: frame["task"][field] for field in ("id", "key", "title", "description", "files", "route", "context")
        }
        hub.add(review=name != "complete", **given)
    elif frame.get("type") == "task.assigned" and frame["task"]["reviews"]:
        hub.reject(task, frame["task"]["reviews"][-1]["feedback"])
    elif frame.get("reason") == "cancelled":
        hub.cancel(task)
    elif line.get("close") == 1011:
        hub.close_agent("worker-a", 1011)


@pytest.mark.parametrize("path", sorted(DATA.glob("wire/*.jsonl")), ids=lambda path: path.stem)
def test_replay(hub, path):
    second = {"id-in-use-4009": ("worker-a", "host-b"), "quota-handoff": ("worker-b", "host-b")}
    clients, closed = {}, set()
    for line in map(json.loads, path.read_text().splitlines()):
        number = line.get("conn", 1)
        if number not in clients:
            clients[number] = Client(hub, *(second.get(path.stem, ()) if number == 2 else ()))
        client = clients[number]
        if "raw" in line:
            client.ws.send(line["raw"])
        elif line["from"] == "worker":
            count = len(hub.frames)
            client.send(**line["frame"])
            hub.wait(lambda count=count: len(hub.frames) > count)
        else:
            play_the_lead(hub, line, path.stem)
            expected = line.get("frame") or {"close": line["close"], "reason": line["reason"]}
            assert stable(client.receive()) == stable(expected)
            if "close" in line:
                closed.add(number)
    for number in clients.keys() - closed:
        assert clients[number].drain() == []


def test_key_checks(hub):
    with pytest.raises(websocket.WebSocketBadStatusException, match="401"):
        Client(hub, key="wrong")
    assert Client(hub, key="", header=[f"Authorization: Bearer {hub.key}"]).receive()["close"] == 4001
    hub.key_project = "other"
    client = Client(hub)
    client.send("worker.register")
    assert [client.receive().get("close") for _ in range(2)] == [None, 4003]


def test_an_outage_keeps_the_task_and_coming_back_without_it_costs_a_failure(hub):
    task, client = hub.add("Đổi tên: café"), Client(hub)
    assert client.register()[-1]["task"]["branch"] == "cx/T1-oi-ten-cafe"
    client.send("task.accept", taskId=task.id)
    client.drain()
    hub.down()
    with pytest.raises(ConnectionResetError):
        client.receive()
    with pytest.raises(ConnectionRefusedError):
        Client(hub)
    assert (task.state, hub.agents["worker-a"].online) == ("accepted", False)
    hub.up()
    Client(hub).register()
    assert (task.state, task.attempt, task.failures) == ("assigned", 2, 1)
    hub.reclaim(task)
    assert (task.state, task.escalated) == ("pending", True)
    hub.clear(task)
    assert task.attempt == 3


def test_a_quota_record_that_misses_the_route_brings_the_task_straight_back(hub):
    task, client = hub.add("Work"), Client(hub)
    client.register()
    for scope, state in [("opus", "assigned"), ("*", "pending")]:
        client.send(
            "task.quota_exhausted",
            taskId=task.id,
            executor="claude",
            model=scope,
            handoff={"branch": "b", "commit": None, "note": ""},
        )
        client.drain()
        assert task.state == state


@pytest.mark.parametrize(("fault", "pongs"), [("core_down", [b"during"]), ("silent", [])])
def test_faults_lose_frames(hub, fault, pongs):
    client = Client(hub)
    client.drain()
    setattr(hub, fault, True)
    client.ws.ping("during")
    client.send("worker.register")
    hub.wait(lambda: hub.lost)
    setattr(hub, fault, False)
    client.ws.ping("after")
    assert list(iter(lambda: client.ws.recv_frame().data, b"after")) == pongs
    assert not hub.sent("worker.register")


def test_large_frames_over_tls(world):
    cert, key = world.certificate()
    with Hub(tls=(cert, key)) as hub:
        client = Client(hub, sslopt={"ca_certs": str(cert)})
        client.drain()
        client.send("message", to="worker-a", content="x" * 3_000_000)
        assert len(client.receive()["content"]) == 3_000_000


def test_http(hub):
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    hub.files["/conductor/worker.version"] = b"1.2.3"
    assert json.load(fetch(f"{hub.url}/health"))["status"] == "healthy"
    assert fetch(f"{hub.url}/conductor/worker.version").read() == b"1.2.3"
    hub.refuse = (503, {"Retry-After": "5"}, b"later")
    with pytest.raises(websocket.WebSocketBadStatusException, match="503"):
        Client(hub)
