"""A verdict for every way in which an engine's run can end, from recordings and scripted events."""

import json
import os
import shlex
import time
from datetime import datetime

import pytest

import cortex_worker
from support.scripts import EDIT
from support.world import DATA, until

CAPTURES = DATA / "captures"


def emit(**event):
    return f"SH printf '%s\\n' {shlex.quote(json.dumps(event))}"


def error(text, **more):
    return emit(type="result", subtype="success", is_error=True, result=text, **more) + "; exit 1"


def trials(world):
    """How often the stand-in has been asked the one-line question."""
    return len((world.box / "trials").read_text()) if (world.box / "trials").exists() else 0


def run(world, script, *flags, code=1, **options):
    world.fake_claude()
    return world.cw("run", "Greet", "--description", script, "--json", *flags, code=code, **options).json


@pytest.mark.parametrize(
    "name, recording, code, status",
    [
        ("claude", "success", 0, "completed"),
        ("claude", "quota", 1, "handoff"),
        ("claude", "auth", 1, "logged-out"),
        ("codex", "success", 0, "completed"),
        ("codex", "quota", 1, "handoff"),
        ("codex", "auth", 1, "logged-out"),
        ("gemini", "success", 0, "completed"),
        ("gemini", "quota", 173, "handoff"),
        ("gemini", "auth", 145, "logged-out"),
    ],
)
def test_recordings(world, name, recording, code, status):
    stem = CAPTURES / name / recording
    world.script(name, f"touch hello.txt; cat {stem}.jsonl; cat {stem}.stderr.txt >&2; exit {code}")
    result = world.cw("run", "Greet", "--engine", name, "--json", code=min(code, 1)).json
    assert result["status"] == status
    assert "hello.txt" in world.files(result["branch"])
    assert status != "completed" or result["summary"].startswith("Wrote hello.txt.")


def test_prose_and_tool_output_about_limits_are_no_limit(world):
    words = "You've hit your 5-hour limit. Not logged in. 429 usage limit exceeded"
    said = emit(type="assistant", message={"content": [{"type": "text", "text": words}]})
    shown = emit(type="user", message={"content": [{"type": "tool_result", "content": words}]})
    assert run(world, f"{EDIT}\n{said}\n{shown}\nSH SAY={shlex.quote(words)}", code=0)["status"] == "completed"
    assert run(world, f"{EDIT}\n{said}\n{shown}\nSH exit 1")["status"] == "failed"


def test_lasting_trouble_is_tried_three_times_and_then_handed_off_uncharged(world, hub):
    world.tune(BUSY_WAITS_S=[0, 0])
    world.fake_claude()
    world.start(hub)
    task = hub.add("Greet", f"{EDIT}\n" + error("API Error: Repeated 529 Overloaded errors"))
    frame = hub.wait_outcome(task)
    reset = datetime.fromisoformat(frame["resetAt"].replace("Z", "+00:00")).timestamp()
    assert 60 < reset - time.time() < 600
    assert frame["modelScope"] == "*"
    assert task.failures == 0
    assert ["--resume" in call.args for call in world.calls()] == [False, True, True]


def test_a_task_cannot_come_back_for_free_for_ever(world, hub):
    world.tune(BUSY_WAITS_S=[])
    world.fake_claude()
    world.start(hub)
    task = hub.add("Greet", error("API Error: Connection refused"))
    for number in (1, 2, 3):
        assert hub.wait_outcome(task, number)["type"] == "task.quota_exhausted"
        hub.blocks.clear()
        hub.tick()
    cause = hub.wait_outcome(task, 4)["result"]["error"]
    assert "Connection refused" in cause
    assert "come back to this agent 3 times" in cause


@pytest.mark.parametrize(
    "model, text, scope",
    [
        ("opus", "You've hit your Opus limit · resets Jan 5, 6:12pm (UTC)", "opus"),
        (None, "You've hit your Opus limit", "*"),
        ("opus", "You've hit your session limit · resets 10:30am (America/Sao_Paulo)", "*"),
        ("opus", "Credit balance is too low", "*"),
    ],
)
def test_a_limits_scope_covers_the_route(hub, agent, model, text, scope):
    task = hub.add("Greet", error(text), route={"executor": "claude", "model": model}, fallbacks=[])
    assert hub.wait_outcome(task)["modelScope"] == scope
    assert (task.state, task.attempt) == ("pending", 1)


NOW = datetime.fromisoformat("2027-01-02T06:59:36+00:00").timestamp()


@pytest.mark.parametrize(
    "text, expected",
    [
        ("You've hit your 5-hour limit · resets 8:59am (UTC)", "2027-01-02T09:00:00+00:00"),
        ("resets 6am (UTC)", "2027-01-03T06:01:00+00:00"),
        ("resets 12:10pm (UTC)", "2027-01-02T12:11:00+00:00"),
        ("resets 10:30am (America/Sao_Paulo)", "2027-01-02T10:31:00-03:00"),
        ("resets Jan 5, 6:12pm (UTC)", "2027-01-05T18:13:00+00:00"),
        ("try again at 3:59 PM.", "2027-01-02T16:00:00+07:00"),
        ("try again at Jan 5th, 2027 6:13 PM.", "2027-01-05T18:14:00+07:00"),
        ("Your quota will reset after 2h0m0s.", "2027-01-02T08:59:36+00:00"),
        ("Resets in 89h3m4s.", "2027-01-06T00:02:40+00:00"),
        ("try again later.", "2027-01-02T07:59:36+00:00"),
        ("resets 9am (Mars/Olympus)", "2027-01-02T07:59:36+00:00"),
        ("resets Feb 31, 99:99pm (UTC)", "2027-01-02T07:59:36+00:00"),
    ],
)
def test_reset_times(monkeypatch, text, expected):
    monkeypatch.setitem(os.environ, "TZ", "ICT-7")
    time.tzset()
    try:
        assert cortex_worker.reset_time(text, NOW) == datetime.fromisoformat(expected).timestamp()
    finally:
        monkeypatch.undo()
        time.tzset()


def test_a_refused_engine_leaves_and_comes_back_by_itself(world, hub):
    world.tune(LOGIN_RETRY_S=0.1, LOGIN_RETRY_LIMIT_S=0.5)
    world.fake_claude()
    refusal = error("Invalid API key · Fix external API key").removeprefix("SH ")
    for script in ("engine.sh", "trial.sh"):
        (world.box / script).write_text(f'echo hello > hello.txt\n[ -e "$BOX/mended" ] || {{ {refusal}; }}')
    world.start(hub)
    task = hub.add("Greet")
    assert hub.wait_outcome(task)["reason"] == "busy"
    assert hub.agents["a"].engines == []
    assert "hello.txt" in world.files(task.branch)
    until(lambda: "run `claude` and sign in" in world.cw("ls").out and trials(world) > 1)
    assert task.attempt == 1
    (world.box / "mended").touch()
    assert hub.wait_state(task, "review").failures == 0


def test_with_another_engine_left_the_agent_stays_in_rotation(world, hub):
    world.fake_claude()
    world.script("codex", f'[ "$1" = login ] || {{ touch by-codex; cat {CAPTURES}/codex/success.jsonl; }}')
    world.start(hub)
    task = hub.wait_state(hub.add("Greet", error("Not logged in · Please run /login")), "review")
    assert [engine["executor"] for engine in hub.agents["a"].engines] == ["codex"]
    assert "by-codex" in world.files(task.branch)
    assert list(world.status()["signedOut"]) == ["claude"]


def test_status_events_do_not_hide_a_stall(world):
    status = emit(type="system", subtype="status").removeprefix("SH ")
    result = run(world, f"{EDIT}\nSH while :; do {status}; sleep 0.1; done", "--stall-timeout", "0.01")
    assert "stalled" in result["error"]
    assert "hello.txt" in world.files(result["branch"])
    assert not world.processes()


def test_a_running_tool_gets_longer(world):
    world.tune(TOOL_STALL_FACTOR=1000)
    tool = emit(type="assistant", message={"content": [{"type": "tool_use", "id": "1", "name": "Bash", "input": {}}]})
    assert run(world, f"{EDIT}\n{tool}\nSH sleep 2.5", "--stall-timeout", "0.01", code=0)["status"] == "completed"


def test_the_engine_timeout_ends_even_a_busy_engine_that_ignores_signals(world):
    world.tune(END_GRACE_S=0.2)
    said = emit(type="assistant", message={"content": [{"type": "text", "text": "hm"}]}).removeprefix("SH ")
    result = run(world, f"{EDIT}\nSH trap '' TERM; while :; do {said}; sleep 0.1; done", "--engine-timeout", "0.01")
    assert "timed out after" in result["error"]
    assert "hello.txt" in world.files(result["branch"])
    assert not world.processes()


def test_an_engine_that_lingers_after_its_result_has_succeeded(world):
    world.tune(RESULT_GRACE_S=0.2)
    result = run(world, f"{EDIT}\n" + emit(type="result", is_error=False, result="Fine.") + "\nSH sleep 600", code=0)
    assert result["summary"].startswith("Fine.")
    assert not world.processes()


def test_codex_retrying_for_ever_counts_as_passing_trouble(world):
    world.tune(BUSY_WAITS_S=[])
    retry = emit(type="error", message="Reconnecting... waiting for network").removeprefix("SH ")
    world.script("codex", f'case "$*" in *--json*) while :; do {retry}; sleep 0.01; done;; esac')
    assert world.cw("run", "Greet", "--json", code=1).json["status"] == "handoff"


@pytest.mark.parametrize(
    "flags, profile, turns",
    [((), {}, 2), (("--repair-rounds", "0"), {"repairRounds": 3}, 1), ((), {"repairRounds": 3}, 4)],
)
def test_repair_rounds(world, flags, profile, turns):
    world.profile(**profile)
    run(world, EDIT, "--test", "echo expected 3; exit 1", *flags)
    calls = world.calls()
    assert len(calls) == turns
    assert all("--resume" in call.args and "expected 3" in call.prompt for call in calls[1:])


def test_extra_flags_and_another_mode_and_binary(world):
    moved = world.fake_claude().rename(world.root / "my claude")
    env = {
        "CORTEX_CLAUDE_BIN": moved,
        "CORTEX_CLAUDE_ARGS": "--append-system-prompt 'be brief'",
        "CORTEX_CLAUDE_MODE": "plan",
    }
    world.cw("run", "Greet", "--description", EDIT, env=env)
    args = world.calls()[0].args
    assert args[args.index("--permission-mode") + 1] == "plan"
    assert args[-2:] == ["--append-system-prompt", "be brief"]


def test_the_heartbeat_names_the_last_step(world, hub):
    world.tune(HEARTBEAT_EVERY_S=0.5, PROGRESS_EVERY_S=0.1)
    world.fake_claude()
    world.start(hub)
    task = hub.add("Slow", "SH sleep 600")
    beat = hub.wait(lambda: task.heartbeat)
    assert beat["idleMs"] >= 500
    assert "engine: claude" in beat["message"]


def test_progress_is_batched_and_tool_results_stay_local(world, hub, agent):
    said = emit(type="assistant", message={"content": [{"type": "text", "text": "a line of some length " * 3}]})
    result = emit(type="user", message={"content": [{"type": "tool_result", "content": "file content"}]})
    task = hub.add("Chatty", f"{EDIT}\nSH for i in $(seq 500); do {said[3:]}; done\n{result}")
    hub.wait_state(task, "review")
    assert len(task.progress) < 10
    assert max(map(len, task.progress)) < 2100
    assert "earlier lines not shown" in "".join(task.progress)
    assert "file content" not in "".join(task.progress)
    log = (world.agent_dir() / "tasks" / f"{task.id}.log").read_text()
    assert log.count("a line of some length") == 1500
    assert "← file content" in log


def test_only_the_newest_ten_transcripts_are_kept(world, hub, agent):
    tasks = [hub.add("Look", context={"allowEmpty": True}) for _ in range(12)]
    hub.wait_state(tasks[-1], "review")
    assert {path.stem for path in (world.agent_dir() / "tasks").iterdir()} == {task.id for task in tasks[2:]}


def test_the_engine_timeout_holds_after_a_result(world):
    said = json.dumps({"type": "assistant", "message": {"content": [{"type": "text", "text": "hm"}]}})
    script = f"""{EDIT}\nSH echo '{{"type":"result"}}'; while :; do echo '{said}'; sleep 0.1; done"""
    assert run(world, script, "--engine-timeout", "0.01", code=0, timeout=20)["status"] == "completed"


@pytest.mark.parametrize(
    "words, status",
    [
        ("You hit your spend cap set by the owner of your workspace.", "handoff"),
        ("To use Codex with your ChatGPT plan, upgrade to Plus.", "handoff"),
        ("unexpected status 402 Payment Required", "handoff"),
    ],
)
def test_codexs_account_is_not_the_task(world, words, status):
    event = json.dumps({"type": "turn.failed", "error": {"message": words}})
    world.script("codex", f"echo '{event}'; exit 1")
    assert world.cw("run", "Greet", "--engine", "codex", "--json", code=1).json["status"] == status


@pytest.mark.parametrize(
    "ending, status",
    [
        (error("Could not load AWS credentials"), "logged-out"),
        (error("This organization has been disabled.", api_error_status=400), "logged-out"),
        (error("Payment required", api_error_status=402), "handoff"),
    ],
)
def test_claudes_account_is_not_the_task(world, ending, status):
    assert run(world, ending)["status"] == status
    assert trials(world) == 0


def test_an_unknown_error_that_meets_every_question_costs_no_task(world, hub):
    world.tune(LOGIN_RETRY_S=0.1, LOGIN_RETRY_LIMIT_S=0.2)
    world.fake_claude()
    trouble = error("Your flux capacitor subscription has lapsed").removeprefix("SH ")
    for script in ("engine.sh", "trial.sh"):
        (world.box / script).write_text(f'touch work\n[ -e "$BOX/mended" ] || {{ {trouble}; }}')
    tasks = [hub.add("Greet") for _ in range(4)]
    world.start(hub)
    assert hub.wait_outcome(tasks[0]).get("reason") == "busy"
    until(lambda: "flux capacitor" in world.cw("ls").out)
    (world.box / "mended").touch()
    assert [hub.wait_state(task, "review").failures for task in tasks] == [0, 0, 0, 0]


def test_an_unknown_error_is_the_tasks_if_the_engine_can_answer_something_else(world):
    result = run(world, error("The prompt has offended me"))
    assert result["status"] == "failed"
    assert "offended" in result["error"]
    assert trials(world) == 1


def test_an_engine_that_hangs_on_every_question_costs_no_task(world):
    world.tune(TRIAL_TIMEOUT_S=0.1)
    (world.box / "trial.sh").write_text("sleep 600")
    assert run(world, "SH sleep 600", "--stall-timeout", "0.001")["status"] == "logged-out"


@pytest.mark.parametrize(
    "name, ending",
    [
        (
            "claude",
            error("You've hit your Fable limit · resets 3pm (UTC). Switch to another model").removeprefix("SH "),
        ),
        (
            "codex",
            """echo '{"type":"turn.failed","error":{"message":"You have hit your usage limit for big-model."}}'""",
        ),
    ],
)
def test_a_limit_that_names_a_model_blocks_only_that_one(world, hub, name, ending):
    world.script(name, f'case "$1" in auth|login) exit ;; esac; {ending}')
    world.start(hub)
    task = hub.add("Greet", route={"executor": name, "model": "big-model"}, fallbacks=[])
    assert hub.wait_outcome(task)["modelScope"] == "big-model"


def test_a_reset_that_is_years_away_is_not_believed(world, hub, agent):
    far = emit(type="rate_limit_event", rate_limit_info={"status": "rejected", "resetsAt": 4_000_000_000})
    frame = hub.wait_outcome(hub.add("Greet", f"{far}\n{error('You have hit your weekly limit')}"))
    assert datetime.fromisoformat(frame["resetAt"].replace("Z", "+00:00")).timestamp() < time.time() + 3700


def test_the_time_limit_covers_a_turns_retries(world):
    world.tune(BUSY_WAITS_S=[0] * 8)
    busy = error("overloaded").removeprefix("SH ")
    said = emit(type="assistant", message={"content": [{"type": "text", "text": "Hm."}]}).removeprefix("SH ")
    (world.box / "engine.sh").write_text(f"{said}; sleep 1.2; {busy}")
    assert "timed out" in run(world, "", "--engine-timeout", "0.04")["error"]


@pytest.mark.parametrize("code, status", [(429, "limit"), (173, "limit"), (401, "login"), (403, "login")])
def test_geminis_exit_code_is_read_as_windows_gives_it_too(code, status):
    events = cortex_worker.GeminiEvents(cortex_worker.Turn("", None, None), cortex_worker.Transcript(None, ""))
    assert events.judge(code, "TerminalQuotaError: no more").finish.name.lower() == status


def test_a_google_account_that_is_not_eligible_is_a_sign_in_problem(world):
    world.script("gemini", "echo 'Error authenticating: IneligibleTierError: not for you' >&2; exit 1")
    assert "is not signed in" in world.cw("run", "Greet", "--engine", "gemini", "--json", code=1).json["error"]


def test_gemini_is_checked_once_and_not_in_the_users_clone(world, hub):
    world.tune(READINESS_EVERY_S=0.05, TICK_S=0.02)
    world.script("gemini", 'echo "$PWD $(ls -A)" >> "$BOX/gemini-starts"; exit 42')
    world.script("claude", 'echo >> "$BOX/looks"')
    world.start(hub)
    until(lambda: (world.box / "looks").exists() and len((world.box / "looks").read_text()) > 3)
    places = (world.box / "gemini-starts").read_text().split()
    assert len(places) <= 2  # for readiness, and for the sandbox's self-test
    assert places
    assert not [place for place in places if place.startswith(str(world.repo))]


def test_trying_a_refused_engine_leaves_a_running_tasks_daemons_alone(world, hub):
    world.tune(LOGIN_RETRY_S=0.1, LOGIN_RETRY_LIMIT_S=0.1, TICK_S=0.05)
    world.fake_claude()
    refusal = '{"type":"turn.failed","error":{"message":"status 401"}}'
    world.script("codex", f"""[ "$1" = login ] && exit; echo >> "$BOX/tries"; echo '{refusal}'; exit 1""")
    world.start(hub)
    hub.wait_outcome(hub.add("Refused", route={"executor": "codex"}, fallbacks=[]))
    daemon = """(setsid sleep 600 >/dev/null 2>&1 & echo $! > "$BOX/pid")"""
    two_tries = ': > "$BOX/tries"; until [ "$(wc -l < "$BOX/tries")" -gt 2 ]; do sleep 0.05; done'
    test = f'{daemon}; {two_tries}; kill -0 "$(cat "$BOX/pid")"'
    task = hub.add("Greet", EDIT, route={"executor": "claude"}, testCommand=test)
    assert hub.wait_outcome(task)["status"] == "completed"


def test_the_tokens_of_a_run_that_dies_are_counted(world):
    usage = {"input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": 1}
    events = [emit(type="assistant", message={"id": name, "usage": usage, "content": []}) for name in ("a", "a", "b")]
    assert run(world, "\n".join([*events, "SH kill -9 $$"]))["usage"]["inputTokens"] == 200


def test_the_advice_for_a_refused_tool_names_the_file_that_claude_heeds(world):
    denial = emit(type="result", is_error=False, result="No.", permission_denials=[{"tool_name": "Bash"}])
    assert "~/.claude/settings.json" in run(world, f"{denial}; exit")["summary"]
