"""Moments too short to hit from outside. Each is planted in the product's own process."""

import os
import sys

import pytest

from support.installs import STOCK_ROUTE, cw, installed
from support.releases import release
from support.scripts import BLOCK, EDIT, began
from support.world import LOADER, PRODUCT, until


def start_with(world, hub, planted):
    world.fake_claude()
    command = LOADER.replace("sys.exit(cw.main())", f"exec({planted!r}); sys.exit(cw.main())")
    worker = world.launch(
        sys.executable, "-I", "-S", "-c", command, PRODUCT, "start", "a", "--hub", hub.url, "--api-key", hub.key
    )
    hub.wait_agent("a")
    return worker


def test_any_error_in_writing_the_journal_ends_the_task(world, hub):
    planted = "def journal(self, entry): raise MemoryError\ncw.Store.journal = journal"
    start_with(world, hub, planted)
    assert hub.wait_outcome(hub.add("Greet", EDIT), timeout=10)["taskId"]


def test_a_stop_that_comes_while_an_earlier_request_is_read_is_heard(world, hub):
    planted = """
def peek(path, *more, real=cw.peek):
    text = real(path, *more)
    if text == "drain":
        (path.parent / "worker.stop").write_text("")
    return text
cw.peek = peek"""
    worker = start_with(world, hub, planted)
    hub.add("Slow", BLOCK)
    began(world)
    (world.agent_dir() / "worker.stop").write_text("drain")
    assert "leaving (stop)" in worker.wait(timeout=10).out


@pytest.mark.parametrize("command", [("update", "--rollback"), ("update",)])
def test_a_write_that_fails_never_costs_the_good_copy(world, hub, copy, command):
    good = installed(world)
    hub.files[STOCK_ROUTE] = release("9.0.0")
    cw(world, "update")
    hub.files[STOCK_ROUTE] = release("9.0.1")
    home = world.home / ".cortex/worker"
    full_disk = f"""
import sys; sys.path.insert(0, {str(home)!r}); import cortex_worker as cw
def write(path, data, *more, real=cw.write_atomic):
    if b'__version__ = "9.0.0"' not in data and ".trial" not in path.name: raise OSError(28, "No space left on device")
    real(path, data, *more)
cw.write_atomic = write
sys.exit(cw.main())"""
    world.run(sys.executable, "-I", "-S", "-c", full_disk, *command, code=None)
    assert good in [path.read_bytes() for path in home.glob("cortex_worker.py*")]


def test_failed_updates_leak_no_socket_and_no_thread(world, hub, copy):
    cw(world, "start", "a", "-d", "--api-key", hub.key)
    pid = world.status()["pid"]

    def held():
        until(lambda: world.status()["link"] == "connected")
        return len(os.listdir(f"/proc/{pid}/fd")), len(os.listdir(f"/proc/{pid}/task"))

    hub.wait_state(hub.add("Greet", "SH touch a"), "review")  # by now it holds all that it keeps
    before = held()
    hub.files[STOCK_ROUTE] = release("9.0.0", crash_in="--handover")
    for _ in range(4):
        assert "stays as it was" in cw(world, "update", "--restart", code=1).err
    until(lambda: all(now <= then for now, then in zip(held(), before)), 10)
