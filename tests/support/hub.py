"""A Cortex Hub for tests: the conductor's state machine for worker protocol 2.

test_hub_double.py holds it to frames recorded from the real hub. Clocks are left to the test:
`reclaim` stands for 30 minutes offline or an expired lease, and `tick` for the 60 s dispatch.
"""

import json
import time
import uuid

from support.gateway import KEY, Gateway
from support.hub_model import ACTIVE, EXECUTORS, Agent, Task, reset_time, route_id, timestamp, typed

__all__ = ["KEY", "Hub"]

MAX_TEXT = 4000
ESCALATE_AT = 2
LEASE_S = 24 * 3600


def action(method):
    """One atomic change of state, after which the hub dispatches."""

    def locked(self, *args, **kwargs):
        with self.changed:
            result = method(self, *args, **kwargs)
            self._dispatch()
            self.changed.notify_all()
            return result

    return locked


class Hub(Gateway):
    """Gateway has the network faults. Two more belong to the core:

    echo = False            `message` frames are not relayed
    key_project = "other"   the key is scoped to another project: 4003 at register
    """

    def __init__(self, tls=None):
        self.tasks = []
        self.agents = {}
        self.frames = []  # (agent id, frame) for every JSON object that reached the core
        self.blocks = {}  # (hostname, executor, model pattern): end, in epoch seconds
        self.echo = True
        self.project, self.key_project = "proj-1", None
        super().__init__(tls)

    # ---- The lead ----

    @action
    def add(
        self, title, description="", key=None, review=True, fallbacks=None, pin=None, capabilities=(), **task_fields
    ):
        """Queue a task. `pin` is an agent id; `task_fields` replace fields of the wire's `task`."""
        key = f"T{len(self.tasks) + 1}" if key is None else key
        self.tasks.append(Task(title, description, key, review, fallbacks, pin, capabilities, task_fields))
        return self.tasks[-1]

    @action
    def cancel(self, task):
        self._revoke(task, "cancelled")
        task.state = "cancelled"

    @action
    def approve(self, task):
        assert task.state == "review", task
        task.state = "completed"

    @action
    def reject(self, task, feedback):
        assert task.state == "review", task
        task.reviews.append({"at": timestamp(), "by": "lead", "verdict": "reject", "feedback": feedback})
        task.rejections += 1
        task.escalated = task.rejections >= ESCALATE_AT
        task.state, task.holder = "pending", None

    @action
    def reclaim(self, task, reason="worker offline"):
        assert task.state in ACTIVE, task
        self._revoke(task, reason)
        self._charge(task, reason)

    @action
    def clear(self, task):
        task.escalated, task.failures, task.rejections = False, 0, 0

    @action
    def tick(self):
        """Dispatch now, as after a quota block has run out or `blocks` was emptied."""

    # ---- Watching and meddling ----

    def wait(self, predicate, timeout=30):
        """Return the predicate's first truthy value. It runs with the hub locked, after each event."""
        __tracebackhide__ = True
        deadline = time.monotonic() + timeout
        with self.changed:
            while not (value := predicate()):
                if time.monotonic() > deadline:
                    raise AssertionError(f"the hub waited {timeout} s in vain\n{self.dump()}")
                self.changed.wait(0.25)  # the limit is for predicates that also look outside the hub
            return value

    def wait_state(self, task, *states, timeout=30):
        self.wait(lambda: task.state in states, timeout)
        return task

    def wait_outcome(self, task, n=1, timeout=30):
        return self.wait(lambda: len(task.outcomes) >= n and task.outcomes[n - 1], timeout)

    def wait_agent(self, agent_id, timeout=30):
        self.wait(lambda: (agent := self.agents.get(agent_id)) and agent.online and agent.register, timeout)
        return self.agents[agent_id]

    def sent(self, type, agent=None):
        """The frames of one type that workers have sent."""
        return [frame for who, frame in self.frames if frame.get("type") == type and agent in (None, who)]

    def dump(self):
        recent = [f"{who}: {json.dumps(frame, ensure_ascii=False):.600}" for who, frame in self.frames[-20:]]
        return "\n".join([f"tasks: {self.tasks}", f"agents: {list(self.agents.values())}", *recent])

    def send(self, agent_id, frame):
        """Send a frame, or bytes as they are. It is lost if the agent is offline or a fault is on."""
        link = self.agents[agent_id].link
        if link and not self.silent and not self.core_down:
            link.send(frame if isinstance(frame, bytes) else encode(frame))

    @action
    def close_agent(self, agent_id, code, reason=""):
        link = self.agents[agent_id].link
        link.close(code, reason)
        self.on_close(link)

    # ---- Sockets ----

    def on_open(self, link):
        if "apiKey" not in link.query:
            return link.close(4001, "Missing apiKey")
        agent_id = link.query.get("agentId") or f"anon-{uuid.uuid4()}"
        hostname = link.query.get("hostname", "unknown")
        agent = self.agents.setdefault(agent_id, Agent(agent_id, self.tasks))
        if agent.online and agent.hostname != hostname:
            return link.close(4009, f"agent id in use on {agent.hostname}")
        if agent.online:
            agent.link.close(4000, "replaced")
        agent.forget()
        agent.link, agent.hostname, link.agent = link, hostname, agent
        agent.connections += 1
        online = [
            {"agentId": other.id, "hostname": other.hostname, "capabilities": other.capabilities}
            for other in self.agents.values()
            if other.online
        ]
        self.send(agent_id, {"type": "welcome", "agentId": agent_id, "onlineAgents": online, "timestamp": timestamp()})
        self._broadcast("agent.online", agent, hostname=hostname, capabilities=[])
        if link.query.get("protocol") != "2":
            self._dispatch()

    def on_close(self, link):
        if link.agent and link.agent.link is link:
            link.agent.link = None
            self._broadcast("agent.offline", link.agent)

    def on_frame(self, link, data):
        agent = link.agent
        try:
            frame = json.loads(data.decode(errors="replace"))
        except ValueError:
            return self.send(agent.id, {"type": "error", "message": "Invalid JSON"})
        if not isinstance(frame, dict):
            return self.send(agent.id, {"type": "error", "message": "Message must be a JSON object"})
        self.frames.append((agent.id, frame))
        kind = frame.get("type")
        task = next((task for task in agent.held if task.id == typed(frame.get("taskId"), str)), None)
        if kind == "worker.register":
            self._register(agent, frame)
        elif kind == "status.update":
            self._status(agent, frame.get("state"))
        elif kind == "message" and self.echo and typed(frame.get("to"), str) in self.agents:
            self.send(frame["to"], {"type": "message", "from": agent.id, "content": frame.get("content")})
        elif task and kind == "task.accept":
            self._accepted(agent, task)
        elif task and kind == "task.progress":
            self._progress(agent, task, frame)
        elif task and typed(frame.get("attempt"), int, task.attempt) == task.attempt:
            self._outcome(agent, task, frame)

    # ---- Frames from workers ----

    def _register(self, agent, frame):
        if not agent.link.query.get("agentId"):
            return self.close_agent(agent.id, 4001, "agentId required")
        if self.key_project not in (None, self.project):
            return self.close_agent(agent.id, 4003, "key is scoped to another project")
        first = agent.register is None
        agent.describe(frame)
        self.send(
            agent.id,
            {
                "type": "registered",
                "connectionId": str(uuid.uuid4()),
                "projectId": self.project,
                "hubVersion": "0.0.0-dev",
            },
        )
        if first:
            self._settle(agent, typed(frame.get("activeTaskId"), str))
        self._dispatch()

    def _settle(self, agent, active_id):
        if active_id and all(task.id != active_id for task in agent.held):
            self.send(agent.id, {"type": "task.revoked", "taskId": active_id, "reason": "reclaimed"})
        for task in agent.held:
            if task.id == active_id:
                self.send(agent.id, task.frame("task.resumed"))
                continue
            if task.state != "assigned":
                self._charge(task, "the worker came back without the task")
            task.state, task.holder = "pending", None

    def _status(self, agent, state):
        if state == "busy":
            agent.said_busy = True
        elif state == "idle":
            agent.mark_idle()
            self._dispatch()

    def _accepted(self, agent, task):
        if task.state == "assigned":
            task.state = "accepted"
            self._broadcast("task.accepted", agent, taskId=task.id)

    def _progress(self, agent, task, frame):
        message = typed(frame.get("message"), str, "")[:MAX_TEXT]
        numbers = {key: frame[key] for key in ("percent", "idleMs") if type(frame.get(key)) in (int, float)}
        if numbers.get("idleMs", -1) >= 0:
            task.heartbeat = frame
        else:
            task.progress.append(message)
        if task.state == "accepted":
            task.state = "in_progress"
        task.lease = timestamp(LEASE_S)
        self._broadcast("task.progress", agent, taskId=task.id, message=message, **numbers)

    def _outcome(self, agent, task, frame):
        kind = frame.get("type")
        if kind == "task.complete" and frame.get("status") in (None, "completed", "review", "failed"):
            apply = self._complete
        elif kind == "task.quota_exhausted" and is_valid_quota(frame):
            apply = self._quota
        elif kind == "task.decline":
            apply = self._decline
        else:
            return
        task.outcome_at = time.perf_counter()
        agent.mark_idle()
        apply(agent, task, frame)
        if task.state in ACTIVE:
            task.state, task.holder = "pending", None
        task.outcomes.append(frame)
        self._dispatch()

    def _complete(self, agent, task, frame):
        given = frame.get("result")
        given = {"summary": given} if isinstance(given, str) else typed(given, dict, {})
        texts = ("summary", "prUrl", "branch", "commit", "testOutput", "error")
        kept = {name: value for name, value in given.items() if name not in texts or isinstance(value, str)}
        result = {"summary": "", **kept}
        if frame.get("status") == "failed":
            if route_id(task.route) not in task.failed_routes:
                task.failed_routes.append(route_id(task.route))
            return self._charge(task, result.get("error") or result["summary"])
        task.result, task.handoff = result, None
        task.state = "review" if task.review or frame.get("status") == "review" else "completed"
        if task.state == "completed":
            self._broadcast("task.completed", agent, taskId=task.id, result=result)

    def _quota(self, agent, task, frame):
        task.handoff = {name: frame["handoff"][name] for name in ("branch", "commit", "note")}
        block = (agent.hostname, frame["executor"], typed(frame.get("modelScope"), str) or frame["model"])
        self.blocks[block] = max(self.blocks.get(block, 0), reset_time(frame.get("resetAt")))

    def _decline(self, agent, task, frame):
        if frame.get("reason") == "busy":
            agent.said_busy = True
        else:
            task.declined.append(agent.id)

    # ---- The queue ----

    def _charge(self, task, error):
        task.error = error[:MAX_TEXT]
        task.failures += 1
        task.escalated = task.failures >= ESCALATE_AT

    def _revoke(self, task, reason):
        if task.state in ACTIVE:
            self.send(task.holder, {"type": "task.revoked", "taskId": task.id, "reason": reason})
            self.agents[task.holder].mark_idle()
            task.state, task.holder = "pending", None

    def _dispatch(self):
        for task in self.tasks:
            if task.state != "pending" or task.escalated or self._overlaps(task):
                continue
            agents = [agent for agent in self.agents.values() if may_take(agent, task)]
            agents.sort(key=lambda agent: (agent.id != task.previous_holder, agent.idle_since))
            routes = sorted(task.routes, key=lambda route: route_id(route) in task.failed_routes)
            fits = [(route, agent) for route in routes for agent in agents if agent.can_run(route, self.blocks)]
            if fits:
                task.route, agent = fits[0]
                task.state, task.holder, task.previous_holder = "assigned", agent.id, agent.id
                task.attempt += 1
                task.lease, task.assigned_at = timestamp(LEASE_S), time.perf_counter()
                self.send(agent.id, task.frame("task.assigned"))

    def _overlaps(self, task):
        return any(
            path in other.files for path in task.files for other in self.tasks if other.state in (*ACTIVE, "review")
        )

    def _broadcast(self, kind, sender, **fields):
        for agent in self.agents.values():
            if agent is not sender or kind.startswith("task."):
                self.send(agent.id, {"type": kind, "agentId": sender.id, **fields, "timestamp": timestamp()})


def encode(frame):
    """As JSON.stringify does it: UTF-8, with only lone surrogates escaped."""
    return json.dumps(frame, ensure_ascii=False).encode(errors="backslashreplace")


def may_take(agent, task):
    # A socket opened without protocol=2 is a legacy client, and gets tasks before it registers.
    listed = agent.online and (agent.register or agent.link.query.get("protocol") != "2")
    return (
        listed
        and not agent.busy
        and agent.id not in task.declined
        and task.pin in (None, agent.id)
        and task.capabilities <= set(agent.capabilities)
    )


def is_valid_quota(frame):
    handoff = typed(frame.get("handoff"), dict, {})
    return (
        frame.get("executor") in EXECUTORS
        and typed(frame.get("model"), str)
        and isinstance(handoff.get("branch"), str)
        and isinstance(handoff.get("note"), str)
        and isinstance(handoff.get("commit", 0), (str, type(None)))
    )
