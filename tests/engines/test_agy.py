"""agy, replayed from its recordings: it cannot be installed for tests."""

import json

import pytest

from support.world import DATA

AGY = DATA / "captures" / "agy"


def install(world, body, help_text=""):
    world.script(
        "agy",
        f"""
        case "$1" in
          --version) echo 1.2.6; exit ;;
          --help) echo '{help_text}'; exit ;;
          models) cat {AGY}/models.txt; exit ;;
        esac
        case "$2" in "Reply with OK.") cat {AGY}/success.jsonl; exit ;; esac
        printf '%s\\0' "$@" > "$BOX/args"; cat > "$BOX/stdin"
        {body}""",
    )


def arguments(world):
    return (world.box / "args").read_text().split("\0")[:-1]


def run(world, *flags, code=0, **options):
    return world.cw("run", "Greet", "--engine", "agy", "--json", *flags, code=code, **options).json


def test_a_successful_run(world):
    install(world, f"touch hello.txt; cat {AGY}/success.jsonl")
    result = run(world)
    args = arguments(world)
    assert result["summary"].startswith("OK")
    assert result["usage"]["inputTokens"] == 13526
    assert args[0] == "-p"
    assert "Use file tools only" in args[1]
    assert args[args.index("--mode") + 1] == "accept-edits"
    assert {"--add-dir", "--print-timeout", "--log-file"} <= set(args)
    assert "--dangerously-skip-permissions" not in args


def test_skipping_permissions_is_opt_in(world):
    install(world, f"touch hello.txt; cat {AGY}/success.jsonl")
    run(world, env={"CORTEX_AGY_SKIP_PERMISSIONS": "1"})
    assert "--dangerously-skip-permissions" in arguments(world)
    assert "file tools only" not in arguments(world)[1]


def test_a_long_prompt_arrives_whole_by_stdin_or_by_file(world):
    text = "word " * 20_000
    install(world, f"touch hello.txt; cat {AGY}/success.jsonl", "--input-format")
    run(world, "--description", text)
    assert text in json.loads((world.box / "stdin").read_text())["message"]["content"][0]["text"]
    install(world, f"""cp "$(echo "$2" | cut -d' ' -f4)" seen; cat {AGY}/success.jsonl""")
    assert text in world.files(run(world, "--description", text)["branch"])["seen"]


@pytest.mark.parametrize(
    "model, effort, expected",
    [
        ("gemini-4-argon-low", "", ["--model", "gemini-4-argon-low"]),
        ("gemini-4-argon-low", "high", ["--model", "gemini-4-argon-high"]),
        ("claude-opus-5-5", "medium", ["--model", "claude-opus-5-5-medium"]),
        ("gpt-oss-120b", "high", ["--model", "gpt-oss-120b-medium"]),
        ("unlisted", "low", ["--model", "unlisted", "--effort", "low"]),
    ],
)
def test_model_and_effort_become_one_listed_id(world, model, effort, expected):
    install(world, f"touch hello.txt; cat {AGY}/success.jsonl")
    run(world, "--model", model, "--effort", effort)
    assert arguments(world)[arguments(world).index("--model") :] == expected


@pytest.mark.parametrize("edit, code", [("touch hello.txt", 0), ("true", 1)])
def test_a_denied_tool_is_named_with_the_remedy(world, edit, code):
    install(world, f"{edit}; cat {AGY}/denied.stream.jsonl; cat {AGY}/denied.stderr.txt >&2")
    summary = run(world, code=code)["summary"]
    assert "agy was refused: RunCommand, write_file" in summary
    assert "CORTEX_AGY_MODE=accept-edits" in summary


def test_a_silent_run_is_judged_by_its_edits_and_is_no_stall(world):
    install(world, "sleep 1.5; touch hello.txt")
    assert run(world, "--stall-timeout", "0.001")["status"] == "completed"
    install(world, 'while [ "$1" != --log-file ]; do shift; done; echo "E1 error: no backend" > "$2"')
    assert "no backend" in run(world, code=1)["error"]


@pytest.mark.parametrize(
    "body, cause",
    [
        (f"cat {AGY}/invalid-model.stderr.txt >&2; exit 1", "invalid model selection"),
        (f"cat {AGY}/success.jsonl; echo '[agy] print timeout after 5m; returning partial output' >&2", "time limit"),
        ("echo 'error: the agent crashed' >&2; exit 3", "the agent crashed"),
    ],
)
def test_failures(world, body, cause):
    install(world, f"touch hello.txt; {body}")
    result = run(world, code=1)
    assert result["status"] == "failed"
    assert cause in result["error"]


@pytest.mark.parametrize(
    "model, scope",
    [("claude-sonnet-5-5-high", "claude-sonnet-5-5-*"), ("claude-sonnet-5-5", "claude-sonnet-5-5*"), (None, "*")],
)
def test_a_quota_rests_the_models_family(world, hub, model, scope):
    install(world, f"cat {AGY}/quota.stream.jsonl; cat {AGY}/quota.stderr.txt >&2; exit 3")
    world.start(hub)
    task = hub.add("Greet", route={"executor": "agy", "model": model}, fallbacks=[])
    assert hub.wait_outcome(task)["modelScope"] == scope
    assert (task.state, task.attempt) == ("pending", 1)
    assert "gemini-4-argon-high" in hub.agents["a"].engines[0]["models"]


def test_agys_output_holds_its_thinking_and_its_input_lacks_its_cache(world):
    usage = {"input_tokens": 9407, "output_tokens": 671, "thinking_tokens": 669, "cache_read_tokens": 20000}
    event = json.dumps({"event": "result", "result": {"status": "SUCCESS", "usage": usage}})
    world.script("agy", f"touch new; echo '{event}'")
    counted = world.cw("run", "Greet", "--engine", "agy", "--json").json["usage"]
    assert (counted["inputTokens"], counted["outputTokens"]) == (29407, 671)


def result_event(**fields):
    return f"echo '{json.dumps({'event': 'result', 'conversation_id': 'c1', 'result': fields})}'"


@pytest.mark.parametrize(
    "words, status",
    [
        ("Authentication expired. Please log back in.", "logged-out"),
        ("Verify your account to continue.", "logged-out"),
        ("Your AI credits balance is too low to continue.", "handoff"),
    ],
)
def test_a_fault_of_the_account_is_not_the_tasks(world, words, status):
    install(world, result_event(status="ERROR", error=words) + "; exit 1")
    assert run(world, code=1)["status"] == status


def test_a_signed_out_agy_is_passed_over(world):
    world.script("agy", '[ "$1" = --version ] && exit; echo "Please sign in to view available models" >&2; exit 1')
    world.fake_claude()
    assert world.cw("run", "Greet", "--description", "SH touch a", "--json").json["engine"] == "claude"


REPAIR = ("--test", "test -e fixed")
RESUMED = 'case "$*" in *--conversation*) true ;; *) false ;; esac'


def test_a_repair_round_counts_only_its_own_tokens(world):
    first, second = (result_event(status="SUCCESS", usage={"input_tokens": count}) for count in (100, 200))
    install(world, f"if {RESUMED}; then touch fixed; {second}; else touch a; {first}; fi")
    assert run(world, *REPAIR)["usage"]["inputTokens"] == 200


def test_an_old_error_that_a_resumed_conversation_repeats_costs_no_task(world):
    stale, good = result_event(status="ERROR", error="stream interrupted"), result_event(status="SUCCESS")
    install(world, f"if {RESUMED}; then touch fixed; {stale}; else touch a; {good}; fi")
    assert run(world, *REPAIR)["status"] == "completed"


@pytest.mark.parametrize("effort", ["xhigh", "max"])
def test_the_highest_efforts_are_efforts(world, effort):
    listing = f"printf 'big-low\\nbig-{effort}\\n'"
    world.script("agy", f'[ "$1" = models ] && {{ {listing}; exit; }}; printf "%s\\0" "$@" > "$BOX/args"; touch a')
    run(world, "--model", f"big-{effort}", "--effort", "low")
    assert arguments(world)[-2:] == ["--model", "big-low"]


def test_the_prompt_forbids_the_hubs_lifecycle_tools(world):
    install(world, f"touch hello.txt; cat {AGY}/success.jsonl")
    run(world)
    assert "Call no cortex_task_ tool but cortex_task_status" in arguments(world)[1]
