"""No stray process, and no process ended that is not ours."""

import os
import sys

import pytest

import cortex_worker
from support.scripts import EDIT
from support.world import LOADER, PRODUCT, need, until

STRAYS = [
    "sleep 600 &",
    "setsid sleep 600 &",
    "(trap '' TERM; exec setsid sleep 600) >/dev/null 2>&1 &",
    "(env -i HOME=$HOME $(which setsid) $(which sleep) 600 &) &",
]


@pytest.mark.parametrize("stray", STRAYS)
def test_nothing_outlives_a_task(world, stray):
    world.hook("pre-commit", f"{stray}\nsleep 0.1")
    line = f"{stray} sleep 0.1; echo ok"
    assert world.task(f"touch a; {line}", "--setup", line, "--test", line)["testOutput"] == "ok"
    assert world.processes() == {}


def test_a_service_of_setup_lives_until_the_tests_and_one_of_the_engine_does_not(world):
    def daemon(name):
        return f"setsid sh -c 'echo $$ > $BOX/{name}; exec env -i HOME=$HOME sleep 600' & until [ -s $BOX/{name} ]; do sleep 0.01; done"

    test = "kill -0 $(cat $BOX/db) && ! kill -0 $(cat $BOX/watcher)"
    world.task(f"touch a; {daemon('watcher')}", "--setup", daemon("db"), "--test", test, "--repair-rounds", "0")
    assert world.processes() == {}


def test_a_daemon_that_a_test_stops_is_seen_to_be_gone(world):
    test = "(setsid sleep 600 & echo $! > pid); kill $(cat pid); while kill -0 $(cat pid); do sleep 0.01; done"
    assert world.task("touch a", "--test", test, timeout=20)["status"] == "completed"


def test_another_agents_processes_and_the_users_are_spared(world, hub, agent):
    world.start(hub, "b")
    users = world.launch("sleep", "602", cwd=world.repo)
    hub.add("Slow", "SH setsid sleep 601 & wait", pin="b")
    until(lambda: "sleep 601" in world.processes().values())
    hub.wait_state(hub.add("Greet", EDIT, pin="a"), "review")
    world.cw("stop", "a")
    assert users.code is None
    assert "sleep 601" in world.processes().values()


def test_children_do_not_inherit_stdin(world):
    assert world.task("touch a", "--setup", "cat", "--test", "cat", input="the script's rest")["testOutput"] is None


@pytest.mark.parametrize("step", ["setup", "test"])
def test_setup_and_tests_have_a_deadline(world, step):
    result = world.task("touch a", f"--{step}", "sleep 600", "--engine-timeout", "0.01", "--repair-rounds", "0", code=1)
    assert "timed out after" in result["error"]
    assert world.processes() == {}


def test_a_credential_helper_that_hangs_meets_a_deadline(world, hub):
    world.tune(GIT_TIMEOUT_S=1)
    hub.refuse = (401, {"WWW-Authenticate": "Basic"}, b"")
    world.git("remote", "set-url", "origin", f"{hub.url}/app.git")
    window = {"SSH_ASKPASS": world.script("askpass", "sleep 600")}
    error = world.task("touch a", "--base", "main", env=window, code=1)["error"]
    assert "could not read Username" in error
    assert "gh auth login" in error
    world.git("config", "credential.helper", "!sleep 600; :")
    assert "no answer within" in world.task("touch a", "--base", "main", code=1)["error"]
    assert world.processes() == {}


def test_the_process_list_of_macos_is_read(monkeypatch):
    listing = "    1     0     1 Ss   /sbin/launchd\n  501     1   500 S+   node a b TAG=engine\n  502   501   500 Z    (sh)\n"
    monkeypatch.setattr(cortex_worker.MacOS, "_ps", lambda *_: listing)
    assert cortex_worker.MacOS().list_processes() == [
        (1, 0, 1, "/sbin/launchd", 0),
        (501, 1, 500, "node a b TAG=engine", 0),
    ]


def test_as_process_1_it_leaves_no_zombie(world):
    if os.geteuid():
        pytest.skip("a pid namespace needs root")
    line = "sh -c 'sleep 0.1 &'; sleep 1; ps -e -o stat= > states"
    command = (need("unshare"), "-pf", "--mount-proc", sys.executable, "-I", "-S", "-c", LOADER, PRODUCT)
    result = world.run(*command, "run", "Greet", "--exec", line, "--json").json
    states = world.files(result["branch"])["states"]
    assert "R" in states  # ps itself
    assert "Z" not in states


def test_ssh_has_no_terminal_on_which_to_ask_about_a_host_key(world):
    world.tune(FETCH_WAITS_S=[])
    world.script("ssh", "read -r answer </dev/tty || { echo Host key verification failed. >&2; exit 255; }")
    world.git("remote", "set-url", "origin", "git@127.0.0.1:acme/app.git")
    ours, theirs = os.openpty()
    on_a_terminal = ("sh", "-c", f'exec <{os.ttyname(theirs)}; : </dev/tty && exec "$@"', "sh", sys.executable, PRODUCT)
    said = world.run(*on_a_terminal, "run", "Task", "--exec", "true", code=1, timeout=20).err
    assert "Host key verification failed" in said
    assert "a known host" in said
    os.close(ours)
    os.close(theirs)
