"""The test hub's records: tasks, agents, routes and branch names."""

import json
import re
import time
import unicodedata
import uuid
from datetime import datetime

EXECUTORS = ("claude", "codex", "agy", "gemini")
ACTIVE = ("assigned", "accepted", "in_progress")
DEFAULT_FALLBACKS = [{"executor": "claude", "model": "opus"}]


def timestamp(seconds_ahead=0):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + seconds_ahead))


def reset_time(text):
    """When a quota block ends: at `text` if that is a future time with a zone, else in an hour."""
    try:
        moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
        if moment.tzinfo and moment.timestamp() > time.time():
            return moment.timestamp()
    except (AttributeError, ValueError):
        pass
    return time.time() + 3600


def typed(value, kind, default=None):
    """A wrongly typed field counts as absent."""
    return value if type(value) is kind else default


def branch_name(task_id, key, title):
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", title)).lower()
    slug = re.sub("[^a-z0-9]+", "-", plain).strip("-")[:40].rstrip("-")
    key = re.sub(r"\.+", ".", re.sub("[^A-Za-z0-9._-]+", "-", key))
    key = re.sub(r"(\.lock|[.-])+$", "", key).lstrip(".-")
    return f"cx/{key or task_id.removeprefix('task_')[:8]}-{slug}"


def full_route(route):
    return {"executor": None, "model": None, "effort": None, **route}


def route_id(route):
    return json.dumps([route["executor"], route["model"], route["effort"]], separators=(",", ":"))


class Task:
    def __init__(self, title, description, key, review, fallbacks, pin, capabilities, fields):
        self.id = fields.pop("id", f"task_{uuid.uuid4().hex[:16]}")
        self.title, self.description, self.key, self.review = title, description, key, review
        self.pin, self.capabilities = pin, set(capabilities)
        self.branch = fields.pop("branch", branch_name(str(self.id), str(key), str(title)))
        self.handoff = fields.pop("handoff", None)
        self.context = dict(take(fields, "context", dict))
        self.files = take(fields, "files", list)
        self.reviews = list(take(fields, "reviews", list))
        if "testCommand" in fields:
            self.context["testCommand"] = fields.pop("testCommand")
        fallbacks = DEFAULT_FALLBACKS if fallbacks is None else fallbacks
        self.routes = [full_route(route) for route in [take(fields, "route", dict), *fallbacks]]
        self.route = self.routes[0]
        self.overrides = fields
        self.state = "pending"
        self.attempt = self.failures = self.rejections = 0
        self.escalated = False
        self.holder = self.previous_holder = self.result = self.error = None
        self.assigned_at = self.outcome_at = self.lease = self.heartbeat = None
        self.progress, self.outcomes, self.declined, self.failed_routes = [], [], [], []

    def __repr__(self):
        return f"<{self.key} {self.state}, attempt {self.attempt}, holder {self.holder}: {self.error!r}>"

    def frame(self, kind):
        history = {
            "reviews": self.reviews,
            "handoff": self.handoff,
            "declined": self.declined,
            "failedRoutes": self.failed_routes,
        }
        task = {
            "id": self.id,
            "key": self.key,
            "title": self.title,
            "description": self.description,
            "context": {**self.context, **{name: value for name, value in history.items() if value}},
            "files": self.files,
            "branch": self.branch,
            "baseBranch": "main",
            "route": self.route,
            "attempt": self.attempt,
            "leaseExpiresAt": self.lease,
            "reviews": self.reviews,
            "handoff": self.handoff,
            "testCommand": self.context.get("testCommand"),
            **self.overrides,
        }
        return {"type": kind, "task": task, "taskId": self.id, "title": self.title, "description": self.description}


def take(fields, name, kind):
    """Remove a well-typed field. A malformed one stays, and so reaches the worker as it is."""
    return fields.pop(name) if isinstance(fields.get(name), kind) else kind()


class Agent:
    """An agent id. The record outlives its sockets."""

    def __init__(self, agent_id, tasks):
        self.id, self._tasks = agent_id, tasks
        self.link = self.hostname = None
        self.connections = self.registrations = 0
        self.forget()

    def __repr__(self):
        return f"<{self.id} online={self.online} registered={bool(self.register)} busy={self.busy}>"

    def forget(self):
        """A new socket starts idle and unregistered."""
        self.register = self.default_executor = None
        self.engines, self.capabilities = [], []
        self.mark_idle()

    def mark_idle(self):
        self.said_busy, self.idle_since = False, time.perf_counter()

    @property
    def online(self):
        return self.link is not None

    @property
    def held(self):
        return [task for task in self._tasks if task.holder == self.id and task.state in ACTIVE]

    @property
    def busy(self):
        return self.said_busy or bool(self.held)

    def describe(self, frame):
        """Take in a `worker.register` frame."""
        self.register = frame
        self.registrations += 1
        self.capabilities = [name for name in typed(frame.get("capabilities"), list, []) if typed(name, str)]
        default = frame.get("defaultExecutor")
        self.default_executor = default if default in EXECUTORS else None
        self.engines = [
            {
                "executor": engine["executor"],
                "models": engine["models"],
                "defaultModel": typed(engine.get("defaultModel"), str),
            }
            for engine in typed(frame.get("engines"), list, [])
            if typed(engine, dict) and engine.get("executor") in EXECUTORS and isinstance(engine.get("models"), list)
        ]

    def can_run(self, route, blocks):
        executor, model = route["executor"] or self.default_executor, route["model"]
        engine = next((engine for engine in self.engines if engine["executor"] == executor), None)
        if not engine:
            return not route["executor"] and not model
        if model and model not in engine["models"] and "*" not in engine["models"]:
            return False
        return not any(
            (host, blocked) == (self.hostname, executor)
            and end > time.time()
            and covers(pattern, model or engine["defaultModel"])
            for (host, blocked, pattern), end in blocks.items()
        )


def covers(pattern, model):
    if pattern == "*" or pattern == model:
        return True
    return bool(model) and pattern.endswith("*") and model.startswith(pattern[:-1])
