"""`cw doctor`: each step, broken alone."""

import json
import sys

import pytest

from support.scripts import BLOCK, EDIT, began, daemon, go
from support.world import DATA, PRODUCT, write_files


@pytest.fixture
def healthy(world, hub):
    """A stopped agent on a machine with nothing wrong."""
    world.script("gh", "echo gh version 2.50.0")
    hub.files["/conductor/worker.mjs"] = PRODUCT.read_bytes()
    daemon(world, hub, "a", "--engines", "claude")
    world.cw("stop", "a")


def problems(world, *flags, **options):
    done = world.cw("doctor", "a", "--json", *flags, code=None, cwd=world.home, **options)
    found = [finding for finding in done.json["findings"] if finding["level"] != "ok"]
    assert all(finding["fix"] for finding in found)
    assert done.code == any(finding["level"] == "fail" for finding in found)
    return {finding["name"]: finding["detail"] + finding["fix"] for finding in found}


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


BREAKS = {
    "gh": lambda world, hub: world.script("gh", '[ "$1" = --version ] && echo 2.50.0'),
    "git": lambda world, hub: world.script(
        "git", f'[ "$1" = --version ] && echo 2.20.1 || exec {world.env["PATH"].split(":")[1]}/git "$@"'
    ),
    "engine claude,engines": lambda world, hub: (world.bin / "claude").unlink(),
    "sign-in claude,engines": lambda world, hub: (world.box / "logged-out").touch(),
    "hub config": lambda world, hub: edit_json(world.agent_dir() / "start.json", apiKey=""),
    "worker version": lambda world, hub: hub.files.update({"/conductor/worker.mjs": b'__version__ = "9.0.0"'}),
    "handshake": lambda world, hub: edit_json(world.agent_dir() / "start.json", apiKey="another-key"),
    "origin": lambda world, hub: world.git("config", "remote.origin.receivepack", "echo read only >&2; false"),
    "project mapping": lambda world, hub: edit_json(
        world.agent_dir() / "state.json", lastRegistered={"projectId": None}
    ),
    "MCP config claude": lambda world, hub: write_files(
        world.home, {".claude.json": '{"mcpServers": {"cortex-hub": {"url": "https://other.example/mcp"}}}'}
    ),
}


@pytest.mark.parametrize("steps", BREAKS)
def test_one_broken_step_is_the_only_one_reported(world, hub, healthy, steps):
    BREAKS[steps](world, hub)
    assert list(problems(world)) == steps.split(",")


def test_an_unhealthy_hub(world, hub, healthy):
    hub.healthy = False
    assert list(problems(world)) == ["hub health"]


def test_a_python_without_tls(world, healthy):
    no_ssl = f"import sys, runpy; sys.modules['ssl'] = None; runpy.run_path({str(PRODUCT)!r}, run_name='__main__')"
    assert "✗ python — this Python lacks a module" in world.run(sys.executable, "-c", no_ssl, "doctor", "a", code=1).out


def test_it_is_safe_to_paste_disturbs_no_agent_and_gets_no_task(world, hub, healthy):
    world.cw("restart", "a")
    running, waiting = hub.add("Slow", f"{EDIT}\n{BLOCK}"), hub.add("Next", EDIT)
    began(world)
    said = world.cw("doctor", "a").text
    assert "!" not in said
    assert "✗" not in said
    assert hub.key not in said
    assert str(world.home) not in said
    assert waiting.attempt == 0
    assert world.branches() == ["main"]
    go(world)
    assert hub.wait_state(running, "review").attempt == 1


def test_it_prints_the_entry_that_agy_needs(world, hub, healthy):
    world.script("agy", f"cat {DATA}/captures/agy/models.txt")
    assert f'"serverUrl": "{hub.url}/mcp"' in problems(world, "--engines", "agy")["MCP config agy"]


def test_the_probe_finds_an_engine_that_cannot_run_commands(world, healthy):
    (world.box / "engine.sh").write_text("echo probe-ok > probe.txt")
    assert "did not run the command" in problems(world, "--probe")["probe claude"]


def test_the_probe_passes_with_the_real_engines(world, healthy):
    for name in ("claude", "codex", "gemini"):
        world.engine(name, default_script=["write probe.txt probe-ok", "run git --version > ran.txt"])
    assert problems(world, "--probe", "--engines", "claude,codex,gemini", timeout=120) == {}
    assert [path.name for path in world.agent_dir().parent.iterdir()] == ["a"]
