"""The two stubs as running processes, and the settings that point the real programs at them."""

import http.client
import json
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from support.gateway import KEY
from support.process import until

SUPPORT = Path(__file__).resolve().parent
GITHUB_TOKEN = "stub-token"
MODEL_KEY = "made-up-model-key"


def start_stub(script, *args, env, stdout):
    """The environment has no HOME, so that a stub is not counted among a world's processes."""
    command = [sys.executable, "-I", "-S", SUPPORT / script, *args]
    return subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=stdout)


def json_lines(path):
    """The complete lines of a log that may be growing."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class ModelStub:
    """model_stub.py; its docstring explains the `STUB` lines that script it from a prompt."""

    def __init__(self, folder, default_script):
        self._log = folder / "model-requests.jsonl"
        self.popen = start_stub(
            "model_stub.py", "--log", self._log, "--mcp-key", KEY, *default_script, env={}, stdout=subprocess.PIPE
        )
        with self.popen.stdout as out:
            self.url = out.readline().decode().strip()

    def requests(self):
        """Each has `time`, `method`, `path`, `step` and `body`."""
        return json_lines(self._log)

    def settings(self, engine, plan):
        """Return the environment, and the files under HOME, of a signed-in engine that does not retry."""
        if engine == "claude":
            login = {"ANTHROPIC_API_KEY": MODEL_KEY}
            if plan:
                login = {"CLAUDE_CODE_OAUTH_TOKEN": "sk-ant-oat01-made-up"}
            return {
                **login,
                "ANTHROPIC_BASE_URL": self.url,
                "CLAUDE_CODE_MAX_RETRIES": "0",
                "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
                "DISABLE_AUTOUPDATER": "1",
                "DISABLE_TELEMETRY": "1",
            }, {}
        if engine == "codex":
            config = (
                f'openai_base_url = "{self.url}/v1"\n'
                f'chatgpt_base_url = "{self.url}/backend-api/"\n'
                "check_for_update_on_startup = false\n"
                "analytics.enabled = false\n"
                "features.enable_request_compression = false\n"
            )
            login = {"auth_mode": "apikey", "OPENAI_API_KEY": MODEL_KEY}  # as `codex login` writes it
            return {}, {".codex/config.toml": config, ".codex/auth.json": json.dumps(login)}
        assert engine == "gemini", engine
        config = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False, "maxAttempts": 1},
        }
        # GEMINI_CLI_TRUST_WORKSPACE is left out: setting it is the product's job.
        return (
            {"GOOGLE_GEMINI_BASE_URL": self.url, "GEMINI_API_KEY": MODEL_KEY},
            {".gemini/settings.json": json.dumps(config)},
        )


class GitHubStub:
    """github_stub.py, serving the bare repositories under `remotes`."""

    def __init__(self, folder, remotes, path):
        self._remotes, self._socket, self._log = remotes, folder / "gh.sock", folder / "gh-requests.jsonl"
        with self._log.open("w") as log:
            self.popen = start_stub("github_stub.py", self._socket, remotes, env={"PATH": path}, stdout=log)
        until(self._socket.exists)

    def settings(self):
        """Return the environment, and the files under HOME, that send gh and git to the stub."""
        env = {
            "GH_TOKEN": GITHUB_TOKEN,
            "GH_NO_UPDATE_NOTIFIER": "1",
            "GH_TELEMETRY": "0",
            "GIT_SSH_VARIANT": "simple",
            "GIT_SSH_COMMAND": f"""sh -c 'cd "{self._remotes}" && eval "$2"' -""",
        }
        return env, {".config/gh/config.yml": f'version: "1"\nhttp_unix_socket: {self._socket}\n'}

    def requests(self):
        """Each has `method`, `path`, `request` and `reply`."""
        return [entry for entry in json_lines(self._log) if not entry["request"].get("fromTest")]

    def pulls(self):
        """The pull requests of acme/app, oldest first."""
        query = {"query": "query PullRequestList", "variables": {"owner": "acme", "repo": "app"}, "fromTest": True}
        with closing(http.client.HTTPConnection("localhost")) as api:
            api.sock = socket.socket(socket.AF_UNIX)
            api.sock.connect(str(self._socket))
            api.request("POST", "/graphql", json.dumps(query), {"Authorization": f"token {GITHUB_TOKEN}"})
            nodes = json.load(api.getresponse())["data"]["repository"]["pullRequests"]["nodes"]
        return [
            Pull(
                {name: node[name] for name in ("number", "title", "body", "isDraft", "state", "url")},
                head=node["headRefName"],
                base=node["baseRefName"],
            )
            for node in reversed(nodes)
        ]


class Pull(dict):
    """Read as `pull["title"]` or `pull.title`."""

    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]
