"""`cw update`."""

import os
import signal

import pytest

from support.hub import Hub
from support.installs import NODE_WORKER, STOCK_ROUTE, cw, installed, piped, tree
from support.releases import VERSION, release
from support.scripts import BLOCK, EDIT, began, go
from support.world import until


def test_update_check_and_rollback(world, hub, copy):
    assert f"already v{VERSION}" in cw(world, "update").out
    hub.files["/conductor/worker.py"], hub.files[STOCK_ROUTE] = release("9.0.0"), NODE_WORKER
    assert "v9.0.0 is available" in cw(world, "update", "--check").out
    assert installed(world) == release()
    cw(world, "update")
    assert cw(world, "version").out == "9.0.0\n"
    cw(world, "update", "--rollback")
    assert "no earlier version" in cw(world, "update", "--rollback", code=1).err
    assert cw(world, "version").out == f"{VERSION}\n"


BAD_FILES = {
    "cut short": lambda: release("9.0.0", cut_short=True),
    "trial run": lambda: release("9.0.0")[:100_000],
    "AssertionError": lambda: release("9.0.0", crash_in="version"),
    "an HTML page": lambda: b"<!doctype html><title>Sign in</title>",
    "the Node worker": lambda: NODE_WORKER,
    "larger than the limit": lambda: release("9.0.0") + b"#" * 9_000_000,
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_update_is_refused_and_changes_nothing(world, hub, copy, cause):
    cw(world, "version")
    before, hub.files[STOCK_ROUTE] = tree(world.home), BAD_FILES[cause]()
    assert cause in cw(world, "update", code=1).err
    assert tree(world.home) == before


def test_the_source_of_the_install_is_remembered(world, hub, served):
    hub.files = {"/elsewhere.py": release()}
    piped(world, "version", env={"CORTEX_WORKER_URL": f"{hub.url}/elsewhere.py"})
    hub.files = {"/elsewhere.py": release("9.0.0"), "/other.py": release("9.1.0")}
    assert "to v9.0.0" in cw(world, "update").out
    assert "to v9.1.0" in cw(world, "update", "--from", f"{hub.url}/other.py").out


def test_no_redirect_leads_from_https_to_http(world, hub, copy):
    cert, key = world.certificate()
    hub.files[STOCK_ROUTE] = release("9.0.0")
    with Hub(tls=(cert, key)) as secure:
        secure.refuse = (302, {"Location": hub.url + STOCK_ROUTE}, b"")
        env = {"SSL_CERT_FILE": cert, "CURL_CA_BUNDLE": cert}
        assert "from https to plain http" in cw(world, "update", "--hub", secure.url, env=env, code=1).err
        assert piped(world, "version", "--hub", secure.url, env=env).out == f"{VERSION}\n"
        assert len(secure.requests) == 4


def start(world, hub, name, *flags):
    cw(world, "start", name, "-d", "--hub", hub.url, "--api-key", hub.key, *flags)


def test_update_restart_moves_each_agent_over_as_it_becomes_idle(world, hub, copy):
    start(world, hub, "busy", "--ephemeral")
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    start(world, hub, "idle")
    hub.files[STOCK_ROUTE] = release("9.0.0")
    said = cw(world, "update", "--restart").out
    assert "idle runs v9.0.0" in said
    assert "busy moves over once it is idle" in said
    go(world)
    until(lambda: (status := world.status("busy"))["version"] == "9.0.0" and status["link"] == "connected")
    assert (task.state, task.attempt) == ("review", 1)
    hub.wait_state(hub.add("Next", EDIT, pin="busy"), "review")


def test_update_restart_goes_back_if_the_new_version_cannot_register(world, hub, copy):
    for name in "ab":
        start(world, hub, name)
    hub.files[STOCK_ROUTE] = release("9.0.0", crash_in="start")
    assert f"went back to v{VERSION}" in cw(world, "update", "--restart", code=1).err
    assert installed(world) == release()
    for name in "ab":
        hub.wait_state(hub.add("Greet", EDIT, pin=name), "review")


@pytest.fixture
def busy(world, hub, copy):
    """A task under way on agent "a", which has been asked to move over to v9.0.0."""
    start(world, hub, "a")
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    hub.files[STOCK_ROUTE] = release("9.0.0")
    cw(world, "update", "--restart")
    return task


def test_an_outage_neither_loses_the_outcome_nor_undoes_a_good_update(world, hub, busy):
    hub.down()
    go(world)
    until(lambda: world.status()["unconfirmed"])
    hub.up()
    assert (hub.wait_state(busy, "review").failures, len(world.calls())) == (0, 1)
    until(lambda: world.status()["version"] == "9.0.0")


def test_an_update_whose_worker_dies_goes_back(world, hub, copy):
    start(world, hub, "a")
    hub.files[STOCK_ROUTE] = release("9.0.0", crash_on_saving="state.json")
    said = cw(world, "update", "--restart", code=1).err
    assert "crashed on saving state.json" in said
    assert f"went back to v{VERSION}" in said
    assert world.status()["running"]
    assert installed(world) == release()


@pytest.mark.parametrize("how", ["cw stop", "SIGTERM"])
def test_a_stop_during_the_trial_stops_the_agent(world, hub, copy, how):
    start(world, hub, "a")
    pid = world.status()["pid"]
    hub.files[STOCK_ROUTE] = release("9.0.0", pause_in="start")
    world.launch(world.home / ".local/bin/cw", "update", "--restart")
    began(world)
    world.cw("stop", "a") if how == "cw stop" else os.kill(pid, signal.SIGTERM)
    until(lambda: pid not in world.processes())
    assert not world.status()["running"]


def test_check_changes_nothing_even_with_rollback(world, copy):
    assert "--rollback goes with neither" in cw(world, "update", "--rollback", "--check", code=2).err
