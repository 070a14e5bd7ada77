"""Finding the hub and its key, and reaching it through real networks."""

import base64
import json
import socket
import socketserver
import threading

import pytest

import cortex_worker
from support.hub import Hub
from support.scripts import EDIT, daemon
from support.world import write_files


def direct(url, key, name="url"):
    return {name: f"{url}/mcp/", "headers": {"Authorization": f"bearer {key}"}}


def bridge(url, key):
    return {"args": ["mcp-remote", f"{url}/mcp", "--header", "Authorization:${AUTH}"], "env": {"AUTH": f"Bearer {key}"}}


def config(entry):
    return json.dumps({"mcpServers": {"cortex-hub": entry}})


CONFIGS = {
    ".claude.json": lambda url, key, repo: json.dumps(
        {
            "mcpServers": {"cortex-hub": direct("http://127.0.0.1:1", "other")},
            "projects": {repo: json.loads(config(direct(url, key)))},
        }
    ),
    ".codex/config.toml": lambda url, key, repo: (
        f'[mcp_servers."cortex-hub"]\r\nurl = "{url}/mcp"\r\nhttp_headers = {{ Authorization = "Bearer {key}" }}\r\n'
    ),
    ".gemini/antigravity/mcp_config.json": lambda url, key, repo: config(bridge(url, key)),
    ".gemini/config/mcp_config.json": lambda url, key, repo: "\ufeff" + config(direct(url, key, "serverUrl")),
    ".cursor/mcp.json": lambda url, key, repo: config({"args": [url], "env": {"HUB_API_KEY": key}}).encode("utf-16"),
}


@pytest.mark.parametrize("file", CONFIGS)
def test_hub_and_key_are_found_in_an_ides_config_and_the_key_is_not_saved(world, hub, file):
    world.fake_claude()
    if "codex" in file:
        world.use("codex", "node")  # before Python 3.11 it is asked to read its own config
    write_files(world.home, {".claude.json": "{broken", file: CONFIGS[file](hub.url, hub.key, str(world.repo))})
    assert world.cw("hub-url").out == f"{hub.url}\n"
    assert "connected" in world.cw("start", "a", "-d", "--engines", "claude").out
    assert "apiKey" not in json.loads((world.agent_dir() / "start.json").read_text())
    assert "connected" in world.cw("restart", "a").out


def test_a_configs_key_goes_to_no_other_hub(world, hub):
    world.fake_claude()
    write_files(world.home, {".cursor/mcp.json": config(direct("https://other.example", hub.key)), ".claude.json": "{"})
    refused = world.cw("start", "--hub", hub.url, code=1)
    assert "no key for" in refused.err
    assert "claude's config cannot be read: line 1" in refused.err
    assert not hub.requests


class Proxy(socketserver.ThreadingTCPServer):
    """A CONNECT proxy to ports of this machine, for the user me:pass word."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.tunnels, self.address = [], f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def finish_request(self, client, _):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += client.recv(1)
        if base64.b64encode(b"me:pass word-1") not in head:
            return client.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
        self.tunnels.append(head)
        with socket.create_connection(("127.0.0.1", int(head.split()[1].rpartition(b":")[2]))) as server:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=self.pump, args=[server, client], daemon=True).start()
            self.pump(client, server)

    def pump(self, source, target):
        try:
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
        except OSError:
            pass


def test_websocket_and_http_share_one_proxy(world):
    cert, key = world.certificate()
    with Hub(tls=(cert, key)) as hub, Proxy() as proxy:
        env = {"SSL_CERT_FILE": cert, "CORTEX_API_KEY": hub.key, "HTTPS_PROXY": f"me:pass%20word-1@{proxy.address}"}
        daemon(world, hub, env=env)
        hub.wait_state(hub.add("Greet", EDIT), "review")
        assert len(proxy.tunnels) == len(hub.requests)
        assert hub.key.encode() not in b"".join(proxy.tunnels)
        assert "✓ hub health" in world.cw("doctor", "a", env=env).out
        assert len(proxy.tunnels) == len(hub.requests)
        wrong = world.cw("doctor", "a", env={**env, "HTTPS_PROXY": f"http://me:wrong-pass@{proxy.address}"}, code=1)
        assert f"through the proxy http://{proxy.address}" in wrong.out
        assert "407" in wrong.out
        assert "wrong-pass" not in wrong.text
        before = len(proxy.tunnels)
        world.cw("doctor", "a", env={**env, "NO_PROXY": "example.com, localhost,127.0.0.0/8"})
        assert len(proxy.tunnels) == before
        proxy.shutdown()


@pytest.mark.parametrize(
    "no_proxy, host, bypassed",
    [
        (".a.test", "hub.a.test", True),
        (".a.test", "bada.test", False),
        ("a.test", "hub.a.test", True),
        ("*", "x", True),
        ("*.a.test", "a.test", True),
        ("a.test:443", "a.test", True),
        ("a.test:8", "a.test", False),
        ("[::1]", "[::1]", True),
    ],
)
def test_no_proxy(monkeypatch, no_proxy, host, bypassed):
    monkeypatch.setenv("https_proxy", "proxy:3128")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert cortex_worker.proxy_for(cortex_worker.Address.of(f"https://{host}")) == (
        "" if bypassed else "http://proxy:3128"
    )


def test_an_untrusted_certificate_gets_no_key(world):
    with Hub(tls=world.certificate()) as hub:
        said = daemon(world, hub).out
        assert "is not trusted" in said
        assert "SSL_CERT_FILE" in said
        assert not hub.requests


def test_a_python_with_no_certificates_uses_the_systems_bundle(world):
    cert, key = world.certificate()
    world.tune(CA_BUNDLES=[str(world.root / "missing.pem"), str(cert)])
    world.fake_claude()
    with Hub(tls=(cert, key)) as hub:
        world.start(hub, env={"SSL_CERT_FILE": "", "SSL_CERT_DIR": world.root / "tmp"})
        assert hub.agents["a"].register


def test_a_redirect_is_not_followed_with_the_key(world, hub):
    with Hub() as other:
        hub.refuse = (302, {"Location": f"{other.url}/ws/conductor"}, b"")
        assert f"redirects to {other.url}" in daemon(world, hub).out
        assert not other.requests


@pytest.mark.parametrize("status", [403, 401])
def test_a_cdns_refusal_is_not_a_bad_key(world, hub, status):
    hub.refuse = (status, {"Content-Type": "text/html", "Server": "cloudflare"}, b"<html>Blocked</html>")
    said = daemon(world, hub).out
    assert "a CDN or proxy" in said
    assert "key" not in said
    assert hub.requests[0][2]["User-Agent"] == f"cw/{cortex_worker.__version__}"
    hub.refuse = None
    hub.wait_agent("a")


def test_no_proxy_for_all_stays_so(world, hub):
    world.fake_claude()
    world.start(hub, env={"NO_PROXY": "*"})
    task = hub.wait_state(hub.add("Show", 'SH echo "$NO_PROXY" > seen'), "review")
    assert world.files(task.branch)["seen"] == "*\n"


def test_the_hubs_tools_are_relayed_over_tls(world):
    cert, key = world.certificate()
    with Hub(tls=(cert, key)) as hub:
        hub.mcp = world.engine("claude").url
        world.start(hub, env={"SSL_CERT_FILE": cert})
        task = hub.wait_state(hub.add("Call", "STUB mcp cortex-hub\nSTUB write a b"), "review", timeout=90)
        assert "← pong" in (world.agent_dir() / "tasks" / f"{task.id}.log").read_text()
