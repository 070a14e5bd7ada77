"""`cw service`: the unit under a real `systemd --user`, and the launchd definition."""

import json
import plistlib
import sys
import time

import pytest

import cortex_worker
from platforms.systemd import UserSystemd
from support.scripts import BLOCK, EDIT, began
from support.world import PRODUCT, until


@pytest.fixture
def inside(world, hub):
    """Runs a command beside the user manager. Agent "a" is installed as a service."""
    world.fake_claude()
    env = {**world.env, "PATH": f"{world.bin}:/usr/bin:/bin", "CORTEX_WORKER_HOME": world.root / 'odd %h $X "dir'}
    with UserSystemd(world.home) as systemd:

        def run(*argv, code=0):
            argv = [sys.executable, PRODUCT, *argv[1:]] if argv[0] == "cw" else argv
            done = systemd.run(argv, env, world.repo)
            assert code in (None, done.returncode), done
            return done.stdout + done.stderr

        run("cw", "start", "a", "-d", "--hub", hub.url, "--api-key", hub.key)
        assert "connected to the hub" in run("cw", "service", "install", "a")
        yield run


def unit_state(inside):
    return inside("systemctl", "--user", "is-active", "cortex-worker-a", code=None).strip()


def test_the_service_works_restarts_after_a_crash_and_obeys_cw(world, hub, inside):
    (unit,) = world.home.glob(".config/systemd/user/*.service")
    assert hub.key not in unit.read_text()
    inside("systemd-analyze", "--user", "verify", "--recursive-errors=no", unit)
    task = hub.add("Slow", f'SH [ "$CALL" = 1 ] || return\n{EDIT}\n{BLOCK}')
    began(world)
    inside("kill", "-9", str(json.loads(inside("cw", "status", "a", "--json"))["pid"]))
    assert "hello.txt" in world.files(hub.wait_state(task, "review").branch)
    inside("cw", "stop", "a")
    until(lambda: unit_state(inside) == "inactive")
    inside("cw", "restart", "a", "--capabilities", "backend")
    assert unit_state(inside) == "active"
    assert hub.agents["a"].capabilities == ["backend"]
    assert "connected" in inside("cw", "ls")
    inside("cw", "service", "uninstall", "a")
    assert "stopped" in inside("cw", "ls")
    assert not (world.home / ".config").exists()


def test_it_does_not_restart_after_a_refusal(hub, inside):
    hub.key_project = "other"
    assert "4003" in inside("cw", "restart", "a", code=2)
    connections = hub.agents["a"].connections
    time.sleep(4)
    assert (unit_state(inside), hub.agents["a"].connections) == ("failed", connections)


def test_the_launchd_definition_restarts_after_a_crash_only():
    manager = cortex_worker.Launchd(cortex_worker.Folder("a"))
    definition = plistlib.loads(manager.definition(["/bin/python3", "<a & b>"]))
    assert definition["ProgramArguments"] == ["/bin/python3", "<a & b>"]
    assert (definition["KeepAlive"], manager.refusal_exit) == ({"SuccessfulExit": False}, 0)
