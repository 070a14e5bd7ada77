"""The daily commands: start -d, ls, status, logs, tail, history, stop, restart and rm."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

import cortex_worker
from support.scripts import BLOCK, EDIT, began, daemon, go
from support.world import PRODUCT, until


def test_start_in_the_background_returns_once_the_hub_has_accepted(world, hub):
    started = daemon(world, hub)
    pid = int((world.agent_dir() / "worker.pid").read_text())
    assert hub.agents["a"].register and f"running (pid {pid}), connected" in started.out
    assert re.search(
        rf"1 +a +running \(pid {pid}\), connected +- +agy,claude,codex,gemini +{world.repo}", world.cw("ls").out
    )
    assert "already running" in daemon(world, hub, code=1).err
    with open(f"/proc/{pid}/environ") as environment:
        assert hub.key not in environment.read() + " ".join(world.processes().values())
    assert world.cw("stop").out == "a stopped\n"
    until(lambda: not world.processes())
    assert "stopped" in world.cw("status", "1").out and not (world.agent_dir() / "worker.pid").exists()


@pytest.mark.parametrize("flags", [(), ("--ephemeral",)])
def test_start_in_the_background_exits_2_when_the_hub_refuses(world, hub, flags):
    hub.key_project = "other"
    refused = daemon(world, hub, "a", *flags, code=2)
    assert "4003" in refused.err and "fix:" in refused.err


def test_start_in_the_background_says_when_the_hub_is_unreachable(world, hub):
    hub.down()
    assert "the hub is unreachable, and it keeps trying" in daemon(world, hub).out
    assert "reconnecting" in world.cw("ls").out
    hub.up()
    until(lambda: world.status()["link"] == "connected")


def test_ls_and_status_show_the_task(world, hub, agent):
    task = hub.add("Add a \x1b[31mgreeting", BLOCK)
    began(world)
    assert re.search(r"T1 Add a greeting \(engine, \d+\.\d s\)", world.cw("ls").out)
    assert re.search(rf"(?m)^active task:     {task.id}: T1 Add a greeting", world.cw("status", "a").out)
    (listed,) = world.cw("ls", "--json").json
    assert (listed["number"], listed["pid"], listed["link"]) == (1, agent.pid, "connected")
    assert {"id": task.id, "key": "T1", "step": "engine"}.items() <= listed["task"].items()


def test_a_pid_file_does_not_make_an_agent_run(world):
    world.agent_dir().mkdir(parents=True)
    bystander = world.launch("sleep", "600")
    (world.agent_dir() / "worker.pid").write_text(f"{bystander.pid}\n")
    assert f"stopped (stale pid file: {bystander.pid})" in world.cw("status", "a").out
    assert "is not running" in world.cw("stop", "a").out and bystander.code is None


@pytest.mark.parametrize("command", ["status", "stop", "restart", "logs", "tail", "history", "rm", "doctor", "check"])
def test_an_unknown_agent_is_an_error_that_lists_the_known(world, command):
    for name in ("b", "a"):
        world.agent_dir(name).mkdir(parents=True)
        (world.agent_dir(name) / "worker.log").touch()
    for unknown in ("c", "3"):
        assert "name one of: a, b" in world.cw(command, unknown, code=1).err


def test_with_no_name_the_agent_is_this_repositorys_or_the_only_one(world, hub):
    daemon(world, hub, "a")
    assert "registered as a" in world.cw("logs").out
    world.cw("start", "b", "-d")  # with the first one's hub and key
    assert "which agent?" in world.cw("logs", code=1).err
    (world.repo / "sub").mkdir()
    world.cw("start", "-d", "--hub", hub.url, "--api-key", hub.key, cwd=world.repo / "sub")
    default = cortex_worker.clean_name(f"{os.uname().nodename}-app")
    assert f"registered as {default}" in world.cw("logs").out
    assert "registered as b" in world.cw("logs", env={"CORTEX_AGENT_ID": "B"}).out
    assert world.cw("stop", "--all").out.count("stopped") == 3


def test_stop_pushes_the_work_and_hands_the_task_back_uncharged(world, hub, agent):
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    world.cw("stop", "a")
    agent.wait(0)
    assert (task.state, task.failures, task.outcomes[0]["reason"]) == ("pending", 0, "busy")
    assert "hello.txt" in world.files(task.branch) and not world.processes() and world.state()["outbox"] == []


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, "file"])
def test_a_signal_or_a_stop_file_does_the_same(world, hub, agent, how):
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    (world.agent_dir() / "worker.stop").touch() if how == "file" else agent.signal(how)
    agent.wait(0)
    assert (task.state, task.failures) == ("pending", 0) and "hello.txt" in world.files(task.branch)


def test_a_second_signal_exits_at_once_and_the_next_start_saves_the_work(world, hub, agent):
    hook = world.hook("pre-commit", 'touch "$HOME/hooked"; sleep 600')
    task = hub.add("Slow", f'SH [ "$CALL" = 1 ] || return\n{EDIT}\n{BLOCK}')
    began(world)
    agent.signal(signal.SIGINT)
    until((world.home / "hooked").exists)
    agent.signal(signal.SIGINT)
    agent.wait(130)
    assert not world.processes()
    hook.unlink()
    world.start(hub)
    assert "hello.txt" in world.files(hub.wait_state(task, "review").branch)


def test_drain_finishes_the_task_and_takes_no_other(world, hub, agent):
    first, second = hub.add("Slow", f"{EDIT}\n{BLOCK}"), hub.add("Next", EDIT)
    began(world)
    stop = world.spawn("stop", "a", "--drain")
    agent.wait_for("leaving (drain)")
    go(world)
    stop.wait(0)
    assert (first.state, second.state, second.failures, len(world.calls())) == ("review", "pending", 0, 1)


def test_a_restart_keeps_its_task_and_its_conversation(world, hub, agent):
    task = hub.add("Slow", f'SH [ "$CALL" = 1 ] || {{ touch two; return; }}\n{EDIT}\n{BLOCK}')
    began(world)
    world.cw("restart", "a")
    hub.wait_state(task, "review")
    assert (task.attempt, set(world.files(task.branch))) == (1, {"README.md", "hello.txt", "two"})
    assert "--resume" in world.calls()[1].args and "was cut off" in world.calls()[1].prompt


def test_restart_with_drain_lets_the_task_finish(world, hub, agent):
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    restart = world.spawn("restart", "--all", "--drain")
    agent.wait_for("leaving")
    go(world)
    restart.wait(0)
    assert (task.state, len(world.calls()), world.status()["link"]) == ("review", 1, "connected")


def test_restart_applies_and_remembers_flags_and_keeps_the_saved_variables(world, hub):
    daemon(world, hub, env={"CORTEX_TEST_CMD": "echo saved"})
    world.cw("restart", "a", "--capabilities", "backend", "--repair-rounds", "0", env={"CORTEX_TEST_CMD": "echo other"})
    world.cw(
        "restart", "1", cwd=world.home, env={"CORTEX_HUB_URL": "http://127.0.0.1:1", "CORTEX_API_KEY": "another-key"}
    )
    assert hub.agents["a"].capabilities == ["backend"]
    assert hub.wait_state(hub.add("Greet", EDIT), "review").result["testOutput"] == "saved"
    saved = json.loads((world.agent_dir() / "start.json").read_text())
    assert (saved["repairRounds"], saved["apiKey"]) == (0, hub.key)


def test_restart_shows_one_hubs_key_to_no_other(world, hub):
    daemon(world, hub)
    assert "no key for" in world.cw("restart", "a", "--hub", "http://127.0.0.1:1", code=1).err
    assert world.status()["running"]


def test_rm_removes_a_stopped_agent_but_not_its_only_copy_of_work(world, hub, agent):
    world.hook("pre-receive", "exit 1", where="origin")
    task = hub.add("Greet", EDIT)
    hub.wait(lambda: task.escalated)
    assert "already running" in world.cw("rm", "a", code=1).err
    world.cw("stop", "a")
    (ref,) = world.kept_refs()
    assert ref in world.cw("rm", "a", code=1).err and ref in world.cw("status", "a").out
    world.cw("rm", "a", "--discard-work")
    assert not world.agent_dir().exists() and world.kept_refs() == []
    assert len(world.git("worktree", "list").splitlines()) == 1


def test_rm_sees_the_work_of_a_crash(world, hub, agent):
    hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    agent.kill()
    assert "exists nowhere else" in world.cw("rm", "a", code=1).err and not world.processes()
    assert world.git("show", f"{world.kept_refs()[0]}:hello.txt") == "hello"


def test_history_lists_outcome_steps_usage_and_link(world, hub, agent):
    hub.wait_state(hub.add("Greet", EDIT, testCommand="true"), "review")
    world.task("true", title="Nothing", code=1)
    by_agent, by_hand = world.cw("history", "--json").json
    assert (by_agent["status"], by_agent["usage"]["costUsd"], by_agent["branch"]) == ("completed", 0.01, "cx/T1-greet")
    assert {"workspace", "engine", "tests", "push"} <= set(by_agent["steps"]) and by_hand["status"] == "failed"
    text = world.cw("history", "a").out
    assert "completed  T1: Greet" in text and "$0.0100" in text and "Nothing" not in text
    assert len(world.cw("history", "-n", "1", "--json").json) == 1


def test_logs_follows_across_a_rotation(world):
    world.agent_dir().mkdir(parents=True)
    log = world.agent_dir() / "worker.log"
    log.write_text("".join(f"line {number}\n" for number in range(300)))
    assert world.cw("logs").out.splitlines() == [f"line {number}" for number in range(100, 300)]
    follower = world.spawn("logs", "-f").wait_for("line 299")
    with log.open("a") as file:
        file.write("before\n")
    log.rename(f"{log}.1")
    log.write_text("after\n")
    follower.wait_for("after").signal(signal.SIGINT)
    assert follower.wait(0).out.endswith("line 299\nbefore\nafter\n")


def test_tail_follows_past_the_size_limit_and_on_to_the_next_task(world, hub):
    world.tune(TASK_LOG_LIMIT=200_000)
    world.fake_claude()
    world.start(hub)
    follower = world.spawn("tail", "-f").wait_for("No task has run yet")
    loud = hub.add("Loud", EDIT, testCommand="seq 100000; sleep 0.6; echo the very end")
    hub.wait_state(loud, "review")
    follower.wait_for("the very end")
    log = world.agent_dir() / "tasks" / f"{loud.id}.log"
    assert log.stat().st_size <= 200_000 and "the very end" in log.read_text()
    follower.wait_for(f"{hub.add('Next', EDIT).id}.log <==")


def test_no_error_on_a_closed_pipe_or_a_narrow_console(world):
    read, write = os.pipe()
    os.close(read)
    for args in (["help"], ["ls", "--json"], ["run", "Task", "--exec", "touch a"]):
        done = subprocess.run(
            [sys.executable, "-I", "-S", PRODUCT, *args],
            stdout=write,
            stderr=subprocess.PIPE,
            env=world.env,
            cwd=world.repo,
        )
        assert (done.returncode, done.stderr) == (0, b"")
    os.close(write)
    narrow = world.run(
        sys.executable,
        PRODUCT,
        "run",
        "Việt",
        "--exec",
        "touch a; printf 'Tiếng ✓ \\377'",
        env={"PYTHONIOENCODING": "ascii"},
    )
    assert "+ completed" in narrow.out and "Ti?ng" in narrow.out


@pytest.mark.parametrize("env, coloured", [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_only_on_a_terminal(world, env, coloured):
    ours, theirs = os.openpty()
    subprocess.run([sys.executable, PRODUCT, "ls"], stdout=theirs, env={**world.env, **env}, check=True)
    assert (b"\x1b[" in os.read(ours, 4096)) == coloured and "\x1b" not in world.cw("ls").out
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    "args",
    [
        ["strat"],
        ["start", "--nope"],
        ["start", "12"],
        ["start", "a", "b"],
        ["start", "a", "--agent-id", "b"],
        ["start", "--agent-id="],
        ["start", "--engines", "Claude"],
        ["start", "--engines", ","],
        ["stop", "a", "--all"],
        ["start", "--engine-timeout", "0"],
        ["start", "--engine-timeout=nan"],
        ["ls", "a"],
        ["ls", "--all"],
        ["start", "-y"],
        ["run"],
        ["run", " "],
        ["run", "x", "--repair-rounds=-1"],
        ["start", "--api-key", "key-0123456789", "--bad"],
    ],
)
def test_bad_usage_exits_2(world, args):
    refused = world.cw(*args, code=2)
    assert refused.err.startswith("cw: ") and not refused.out and "0123456789" not in refused.err


def test_flags_with_no_use_are_ignored_and_every_command_has_an_example(world):
    assert "No agents" in world.cw("ls", "-df", "--repo=x", "--probe").out
    assert {world.cw(word).out for word in ("version", "--version", "-v")} == {f"{cortex_worker.__version__}\n"}
    for name in cortex_worker.COMMANDS:
        assert "example:" in world.cw(name, "--help").out and f"  {name} " in world.cw().out


def test_once_exits_after_one_task(world, hub):
    world.fake_claude()
    first, second = hub.add("One", EDIT), hub.add("Two", EDIT)
    world.start(hub, "a", "--once").wait(0)
    assert (first.state, second.state, second.failures) == ("review", "pending", 0)


def test_an_ephemeral_agent_on_a_bare_machine_leaves_nothing(world, hub):
    world.fake_claude()
    task = hub.add("Greet", f"{EDIT}\n{BLOCK}")
    worker = world.start(
        hub, "a", "--ephemeral", "--idle-exit", "0.01", "--repo", f"file://{world.origin}", cwd=world.home
    )
    began(world)
    assert not [path for path in world.home.rglob("*") if path.is_file() and hub.key.encode() in path.read_bytes()]
    go(world)
    worker.wait(0)
    assert task.state == "review" and not (world.home / ".cortex").exists() and not world.processes()


def test_an_ephemeral_agent_stays_while_it_has_the_only_copy(world, hub):
    world.fake_claude()
    world.hook("pre-receive", "exit 1", where="origin")
    hub.add("Greet", EDIT)
    assert "stays, as it holds" in world.start(hub, "a", "--ephemeral", "--once").wait(0).text
    assert world.status()["kept"]


def test_a_restart_that_cannot_start_leaves_the_agent_running(world, hub, agent):
    hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    assert "no engine is installed" in world.cw("restart", "a", "--engines", "codex", code=1).err
    assert agent.code is None


def test_a_restart_with_a_mistyped_key_keeps_the_good_one_and_strands_no_task(world, hub, agent):
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    assert "refused the key" in world.cw("restart", "a", "--api-key", "mistyped-key-0123", code=2).err
    saved = json.loads((world.agent_dir() / "start.json").read_text())
    assert (saved["apiKey"], world.status()["running"] or task.state == "pending") == (hub.key, True)


@pytest.mark.parametrize("command", [("rm", "a"), ("uninstall", "-y")])
def test_removal_does_not_drop_an_unsent_outcome(world, hub, agent, command):
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    hub.down()
    go(world)
    until(lambda: world.state()["unconfirmed"])
    world.cw("stop", "a")
    assert f"the outcome of {task.id}, which the hub lacks" in world.cw(*command, code=1).err
    assert world.status()["unconfirmed"] == [{"type": "task.complete", "taskId": task.id}]


def test_a_logout_hands_the_task_back(world, hub, agent):
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    agent.signal(signal.SIGTERM)  # systemd ends a session with both
    agent.signal(signal.SIGHUP)
    agent.wait(None)
    assert (task.state, task.failures) == ("pending", 0)


@pytest.mark.parametrize("step", ["setup", "tests"])
def test_a_shutdown_that_signals_every_process_charges_no_failure(world, hub, step):
    world.fake_claude()
    worker = world.start(hub, "a", "--repair-rounds", "0")
    line = 'touch "$HOME/began"; sleep 600'
    fields = {"setup": {"context": {"setupCommand": line}}, "tests": {"testCommand": line}}[step]
    task = hub.add("Slow", EDIT, **fields)
    began(world)
    for pid in sorted(world.processes(), key=lambda pid: pid != worker.pid):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    worker.wait(0)
    assert task.failures == 0, task


def test_stop_never_kills_process_0(world, agent):
    """A signal to process 0 goes to the sender's group. Here `cw stop` is alone in its group; a script would not be."""
    (world.agent_dir() / "worker.pid").unlink()  # as when the disk was full at the start
    agent.signal(signal.SIGSTOP)  # it holds its lock, and cannot obey
    world.tune(STOP_WAIT_S=0.1)
    assert "does not end" in world.cw("stop", "a", code=1).err


def test_stop_after_a_crash_ends_the_engine_and_clears_the_pid_file(world, hub, agent):
    hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    agent.kill()
    world.cw("stop", "a")
    assert (world.processes(), world.status()["stalePid"]) == ({}, None)


def test_a_start_from_a_url_that_fails_leaves_no_hidden_clone(world, hub):
    flags = ("--ephemeral", "--repo", f"file://{world.origin}", "--hub", hub.url, "--api-key", hub.key)
    assert "no engine is installed" in world.cw("start", "a", *flags, code=1).err
    world.cw("uninstall", "-y")
    assert not (world.home / ".cortex").exists()


def test_start_in_another_clone_does_not_hide_kept_work(world, hub, agent):
    world.hook("pre-receive", "exit 1", where="origin")
    task = hub.add("Greet", EDIT)
    hub.wait(lambda: task.escalated)
    world.cw("stop", "a")
    world.git("clone", world.origin, world.root / "other")
    assert f"a still has work in {world.repo}" in daemon(world, hub, cwd=world.root / "other", code=1).err
    assert world.kept_refs()[0] in world.cw("status", "a").out


def test_a_service_that_never_comes_up_is_taken_out_again(world, hub, agent):
    world.script("systemctl", "exit 0")  # as it does for a unit that fails once it is launched
    world.tune(START_WAIT_S=0.5)
    assert "did not start" in world.cw("service", "install", "a", code=1).err
    until(lambda: world.status()["running"])
    assert not world.status()["service"]


def test_a_bare_start_of_a_stopped_agent_keeps_its_key_and_settings(world, hub):
    daemon(world, hub, "a", "--capabilities", "backend", env={"CORTEX_TEST_CMD": "true"})
    saved = (world.agent_dir() / "start.json").read_text()
    world.cw("stop", "a")
    world.cw("start", "a", "-d")
    world.cw("stop", "a")
    daemon(world, hub, env={"CORTEX_API_KEY": "a-mistyped-key"}, code=2)
    assert (world.agent_dir() / "start.json").read_text() == saved
    assert "refused: the hub refused the key" in world.cw("ls").out


def test_a_second_agent_takes_the_key_of_one_that_works_and_keeps_it(world, hub):
    daemon(world, hub, "good")
    daemon(world, hub, "bad", env={"CORTEX_API_KEY": "a-mistyped-key"}, code=2)
    world.cw("start", "second", "-d")
    world.cw("stop", "good")
    world.cw("rm", "good")
    assert "connected" in world.cw("restart", "second").out
