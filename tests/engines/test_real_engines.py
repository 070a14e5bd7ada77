"""The real claude, codex and gemini, against the model stub."""

import json
import signal
import time
from datetime import datetime

import pytest

from support.hub import KEY
from support.projects import fresh_clone, use_lfs
from support.world import until

each_engine = pytest.mark.parametrize("name", ["claude", "codex", "gemini"])
SLOW = 120


def start(world, hub, name, agent="a", **options):
    stub = world.engine(name, **options)
    if name == "gemini":  # each look at its login is a whole start, which takes seconds
        world.env["CORTEX_SKIP_READINESS"] = "1"
    hub.mcp = stub.url
    world.start(hub, agent, "--engines", name)
    return stub


def add(hub, name, *steps, model=None, **fields):
    script = "\n".join(f"STUB {step}" for step in steps)
    return hub.add("Greet", script, route={"executor": name, "model": model}, **{"fallbacks": [], **fields})


@each_engine
def test_a_task_with_an_edit_a_command_and_an_mcp_call(world, hub, name):
    stub = start(world, hub, name)
    own_config = {path: path.read_bytes() for path in world.home.glob(".gemini/settings.json")}
    task = add(
        hub,
        name,
        "write hello.txt hello",
        "run env | grep -v _API_KEY=made > env.txt; ls -A > ls.txt",
        "mcp cortex-hub",
        "say All done.",
    )
    assert hub.wait_outcome(task, timeout=SLOW)["status"] == "completed"
    files = world.files(task.branch)
    assert set(files) == {"README.md", "hello.txt", "env.txt", "ls.txt"}
    assert ".gemini" not in files["ls.txt"]
    assert "CORTEX_TASK_ID=" in files["env.txt"]
    assert hub.key not in files["env.txt"]
    assert task.result["summary"].startswith("All done.")
    calls = [request for request in stub.requests() if request["body"].get("method") == "tools/call"]
    assert [call["step"] for call in calls] == ["key accepted"]
    assert task.result["usage"]["outputTokens"] >= 80
    assert any("→ " in message for message in task.progress)
    assert own_config == {path: path.read_bytes() for path in own_config}


@each_engine
def test_a_repair_round_continues_the_conversation_and_counts_tokens_once(world, hub, name):
    stub = start(world, hub, name)
    task = add(
        hub,
        name,
        "write hello.txt hello",
        model="a-model" if name == "gemini" else None,
        testCommand="test -e fixed.txt || { printf 'STUB %s\\n' 'write fixed.txt yes'; exit 1; }",
    )
    assert hub.wait_outcome(task, timeout=SLOW)["status"] == "completed"
    assert set(world.files(task.branch)) == {"README.md", "hello.txt", "fixed.txt"}
    answers = [request for request in stub.requests() if request["step"] and request["path"] != "/mcp"]
    last = json.dumps(answers[-1]["body"])
    assert last.count("# Task T1") == 1
    assert "The tests fail" in last
    assert "Working on it." in last
    usage = task.result["usage"]
    assert (usage["inputTokens"], usage["outputTokens"]) == (100 * len(answers), 20 * len(answers))


@each_engine
def test_a_revoke_leaves_no_process(world, hub, name):
    start(world, hub, name)
    task = add(hub, name, "write hello.txt hello", "run touch running; sleep 601; echo")
    until(lambda: "sleep 601" in world.processes().values(), SLOW)
    assert hub.key not in " ".join(world.processes().values())
    hub.cancel(task)
    until(lambda: task.branch in world.branches())
    assert "hello.txt" in world.files(task.branch)
    until(lambda: len(world.processes()) == 1)


@each_engine
def test_a_plan_limit_hands_off_with_the_true_reset(world, hub, name):
    start(world, hub, name, plan=True)
    task = add(hub, name, "write hello.txt hello", "fail usage_limit 7200")
    frame = hub.wait_outcome(task, timeout=SLOW)
    assert (frame["type"], frame["executor"]) == ("task.quota_exhausted", name)
    reset = datetime.fromisoformat(frame["resetAt"].replace("Z", "+00:00")).timestamp()
    assert abs(reset - time.time() - 7200) < 150
    assert world.git("rev-parse", task.branch, cwd=world.origin) == frame["handoff"]["commit"]
    assert "hello.txt" in frame["handoff"]["note"]
    assert (task.state, task.attempt, task.failures) == ("pending", 1, 0)
    assert f"resting: {name} until" in world.cw("ls").out


def test_a_task_that_meets_its_limit_is_finished_by_another_engine_on_another_agent(world, hub):
    start(world, hub, "claude", plan=True)
    task = add(hub, "claude", "write first.txt one", "fail usage_limit", fallbacks=[{"executor": "codex"}])
    hub.wait_outcome(task, timeout=SLOW)
    task.description = "STUB run cp first.txt second.txt"
    stub = start(world, hub, "codex", "b")
    hub.wait_state(task, "review", timeout=SLOW)
    assert world.files(task.branch)["second.txt"] == "one\n"
    assert task.failures == 0
    assert "claude reached its usage limit" in json.dumps(stub.requests()[-1]["body"])


@each_engine
def test_passing_trouble_is_waited_out_in_the_same_conversation(world, name):
    world.tune(BUSY_WAITS_S=[0, 0])
    world.engine(name)
    script = "STUB once rate_limit write hello.txt hello"
    done = world.cw("run", "Greet", "--engine", name, "--description", script, "--json", timeout=SLOW)
    assert "trying again" in done.err
    assert "hello.txt" in world.files(done.json["branch"])


@each_engine
def test_a_refused_key_is_a_sign_in_problem(world, name):
    world.engine(name)
    result = world.cw("run", "Greet", "--engine", name, "--description", "STUB fail auth", "--json", code=1).json
    assert result["status"] == "logged-out"
    assert f"fix: run `{name}" in result["error"]


@each_engine
def test_a_conversation_that_is_gone_starts_afresh(world, hub, name):
    start(world, hub, name)
    task = add(hub, name, "write hello.txt hello")
    hub.wait_state(task, "review", timeout=SLOW)
    history = world.agent_dir() / "history.jsonl"
    session = json.loads(history.read_text())["memory"]["conversation"]["id"]
    history.write_text(history.read_text().replace(session, "01234567-89ab-4def-8123-456789abcdef"))
    task.description = ""
    hub.reject(task, "STUB write more.txt more")
    assert hub.wait_outcome(task, 2, SLOW)["status"] == "completed"
    assert "starting a new one" in "\n".join(task.progress)


def test_where_claude_has_no_auto_mode_it_gets_edits_and_the_tests_only(world, hub):
    start(world, hub, "claude")
    test = "git --version > allowed.txt && git status --short"
    task = add(
        hub,
        "claude",
        "write hello.txt hello",
        f"run {test}",
        "run cp allowed.txt copy.txt",
        "run git gc --quiet",
        "mcp cortex-hub",
        model="claude-haiku-4-5",
        testCommand=test,
    )
    result = hub.wait_outcome(task, timeout=SLOW)["result"]
    assert "could not use its auto mode" in result["summary"]
    assert "claude was refused: Bash. To change that" in result["summary"]
    assert "CORTEX_CLAUDE_MODE" in result["summary"]
    assert "git version" in world.files(task.branch)["copy.txt"]


def own_entry(world, name, server, url):
    headers = {"Authorization": f"Bearer {KEY}"}
    if name == "codex":
        with open(world.home / ".codex/config.toml", "a") as file:
            file.write(f'[mcp_servers.{server}]\nurl = "{url}"\ndefault_tools_approval_mode = "approve"\n')
            file.write(f'http_headers = {{ Authorization = "Bearer {KEY}" }}\n')
    elif name == "claude":
        entry = {"type": "http", "url": url, "headers": headers}
        (world.home / ".claude.json").write_text(json.dumps({"mcpServers": {server: entry}}))
    else:
        file = world.home / ".gemini/settings.json"
        servers = {server: {"httpUrl": url, "headers": headers}}
        file.write_text(json.dumps({**json.loads(file.read_text()), "mcpServers": servers}))


@each_engine
@pytest.mark.parametrize("server", [None, "cortex-hub", "myhub"], ids=["relay", "own entry", "own name"])
def test_the_engine_cannot_move_its_own_task(world, hub, name, server):
    stub = world.engine(name)
    if server:
        own_entry(world, name, server, f"{stub.url}/mcp")
    hub.mcp = stub.url
    world.start(hub, "a", "--engines", name)
    calls = [f"mcp {server or 'cortex-hub'} cortex_task_{verb}" for verb in ("update", "status")]
    task = hub.wait_state(add(hub, name, *calls, "write hello.txt hello"), "review", timeout=SLOW)
    bodies = [request["body"] for request in stub.requests() if request["body"].get("method") == "tools/call"]
    assert [body["params"]["name"] for body in bodies] == ["cortex_task_status"]
    assert any(b"cortex_task_status" in body for body in hub.bodies) == (not server)
    assert "was refused" not in task.result["summary"]


def test_a_projects_own_gemini_settings_survive(world, hub):
    settings = '{\n  // ours\n  "ui": {"theme": "http://x"}\n}\n'
    world.commit({".gemini/settings.json": settings})
    stub = start(world, hub, "gemini")
    task = hub.wait_state(add(hub, "gemini", "mcp cortex-hub", "write hello.txt hello"), "review", timeout=SLOW)
    assert world.files(task.branch)[".gemini/settings.json"] == settings
    assert any(request["body"].get("method") == "tools/call" for request in stub.requests())


def real_run(world, name, *steps, **options):
    world.tune(BUSY_WAITS_S=[])
    world.env["CORTEX_SKIP_READINESS"] = "1"
    script = "\n".join(f"STUB {step}" for step in steps)
    flags = ("--engine", name, "--description", script, "--json", *options.pop("flags", ()))
    return world.cw("run", "Greet", *flags, code=None, timeout=120, **options).json


def test_a_bare_variable_in_geminis_entry_is_a_variable(world, hub):
    stub = world.engine("gemini")
    hub.mcp, file = stub.url, world.home / ".gemini/settings.json"
    entry = {"httpUrl": f"{hub.url}/mcp", "headers": {"Authorization": "Bearer $CORTEX_API_KEY"}}
    file.write_text(json.dumps({**json.loads(file.read_text()), "mcpServers": {"cortex-hub": entry}}))
    world.start(hub, "a", "--engines", "gemini")
    script = "STUB mcp cortex-hub\nSTUB write doc.md set $CORTEX_API_KEY"
    status = hub.wait_outcome(hub.add("Greet", script, route={"executor": "gemini"}), timeout=120)["status"]
    calls = [request["step"] for request in stub.requests() if request["body"].get("method") == "tools/call"]
    assert (status, calls) == ("completed", ["key accepted"])


@pytest.mark.parametrize(
    "entry",
    [
        'args = ["mcp-remote", "http://127.0.0.1:9/mcp", "--header", "Authorization:Bearer ${CORTEX_API_KEY}"]',
        'args = ["bridge.js"]',
    ],
    ids=["key from a variable", "no address"],
)
def test_codex_starts_when_the_users_entry_is_a_bridge(world, hub, entry):
    hub.mcp = world.engine("codex").url
    with open(world.home / ".codex/config.toml", "a") as file:
        file.write(f'[mcp_servers.cortex-hub]\ncommand = "true"\n{entry}\n')
    world.start(hub, "a", "--engines", "codex")
    task = hub.add("Greet", "STUB write hello.txt hello", route={"executor": "codex"})
    frame = hub.wait_outcome(task, timeout=120)
    assert frame["status"] == "completed", frame["result"]


def test_naming_claudes_default_mode_still_falls_back(world):
    world.engine("claude")
    options = {"flags": ("--model", "claude-haiku-4-5"), "env": {"CORTEX_CLAUDE_MODE": "auto"}}
    result = real_run(world, "claude", "write hello.txt hello", **options)
    assert result["status"] == "completed"


def anthropic(status, kind, message):
    return [status, {"type": "error", "error": {"type": kind, "message": message}}]


@pytest.mark.parametrize(
    "name, answer, status",
    [
        ("claude", anthropic(400, "invalid_request_error", "You have reached your specified API usage limits."), "handoff"),
        ("claude", anthropic(403, "permission_error", "Your API key does not have permission."), "logged-out"),
        ("claude", anthropic(400, "invalid_request_error", "messages.502.content: invalid"), "failed"),
        ("claude", [520, {"error": "unknown"}], "handoff"),
        ("claude", [200, []], "handoff"),
        ("codex", [400, {"error": {"message": "Invalid schema for function 'list_network_requests'"}}], "failed"),
        ("gemini", [403, {"error": {"code": 403, "status": "PERMISSION_DENIED", "message": "Your API key was reported as leaked. Please use another API key."}}], "logged-out"),
    ],
)  # fmt: skip
def test_verdicts_follow_the_status(world, name, answer, status):
    world.engine(name)
    result = real_run(world, name, f"raw {json.dumps(answer)}", flags=("--model", "a-model") * (name == "gemini"))
    assert result["status"] == status, result["error"]


def test_geminis_thinking_is_counted(world):
    world.engine("gemini")
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 20, "thoughtsTokenCount": 500, "totalTokenCount": 620}
    candidate = {"content": {"role": "model", "parts": [{"text": "Done."}]}, "finishReason": "STOP"}
    answer = [200, [{"candidates": [candidate], "usageMetadata": usage}]]
    result = real_run(world, "gemini", f"raw {json.dumps(answer)}", flags=("--model", "a-model"))
    assert result["usage"]["outputTokens"] == 520


def test_claudes_subagents_are_counted(world):
    stub = world.engine("claude")
    call = {"description": "look", "prompt": "look around", "subagent_type": "general-purpose"}
    result = real_run(world, "claude", f"tool Agent {json.dumps(call)}", "write hello.txt hello")
    answers = [request for request in stub.requests() if request["step"]]
    assert result["usage"]["outputTokens"] == 20 * len(answers)


def test_work_that_sandboxed_codex_cannot_commit_is_committed_for_it(world):
    world.engine("codex")
    result = real_run(world, "codex", "write hello.txt hello", "run git add -A 2> said.txt", flags=("--sandbox", "off"))
    files = world.files(result["branch"])
    assert files["hello.txt"] == "hello\n"
    assert "index.lock" in files["said.txt"]


@pytest.mark.parametrize(
    "name, call",
    [
        ("claude", 'ScheduleWakeup {"delaySeconds": 60, "reason": "wait", "prompt": "go on", "noop": false}'),
        ("claude", 'EnterWorktree {"name": "elsewhere"}'),
        ("gemini", 'enter_plan_mode {"reason": "think"}'),
    ],
)
def test_tools_that_make_no_sense_unattended_are_withheld(world, name, call):
    stub = world.engine(name)
    result = real_run(world, name, "write first.txt one", f"tool {call}", "write second.txt two")
    offered = json.dumps([request["body"].get("tools") for request in stub.requests()])
    assert f'"name": "{call.split()[0]}"' not in offered
    assert {"first.txt", "second.txt"} <= set(world.files(result["branch"]))


def test_claudes_subagent_cannot_work_in_another_folder(world):
    world.engine("claude")
    call = {"description": "x", "prompt": "STUB write lost.txt x", "isolation": "worktree"}
    real_run(world, "claude", f"tool Agent {json.dumps(call)}", "write hello.txt hello")
    assert list(world.root.rglob("lost.txt")) == []


LOOP = "say " + "I will try the same thing once more, and then again. " * 40
LEFT_RUNNING = {"input": "text(await tools.exec_command({cmd: 'sleep 30', yield_time_ms: 250}))"}
PAUSE = [
    {"type": "message_start", "message": {"id": "m", "role": "assistant", "model": "m", "content": [], "usage": {"input_tokens": 1, "output_tokens": 1}}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "One moment."}},
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "pause_turn"}, "usage": {"output_tokens": 1}},
    {"type": "message_stop"},
]  # fmt: skip
CUT_SHORT = {
    "claude": ([f"raw {json.dumps([200, PAUSE])}"], "pause_turn"),
    "codex": ([f"tool exec {json.dumps(LEFT_RUNNING)}", "say Started."], "still running"),
    "gemini": ([LOOP], "Loop detected"),
}


@each_engine
def test_a_turn_that_ends_in_mid_work_is_resumed(world, name):
    world.engine(name, default_script=["write second.txt two"])
    result = real_run(world, name, "write first.txt one", *CUT_SHORT[name][0])
    assert result["status"] == "completed"
    assert {"first.txt", "second.txt"} <= set(world.files(result["branch"]))


@each_engine
def test_a_turn_that_ends_in_mid_work_twice_fails(world, name):
    steps, cause = CUT_SHORT[name]
    world.engine(name, default_script=steps)
    result = real_run(world, name, "write first.txt one", *steps)
    assert result["status"] == "failed"
    assert result["error"].startswith(f"{name} left its work unfinished")
    assert cause in result["error"]


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_the_tokens_of_a_stopped_run_are_counted(world, name):
    world.engine(name)
    script = "STUB write a.txt a\nSTUB write b.txt b\nSTUB run sleep 601; echo"
    running = world.spawn("run", "Greet", "--engine", name, "--description", script, "--json")
    until(lambda: "sleep 601" in world.processes().values(), SLOW)
    running.signal(signal.SIGINT)
    usage = running.wait(130).json["usage"]
    assert usage["inputTokens"] in (200, 300)
    assert usage["outputTokens"] == usage["inputTokens"] / 5


def test_sandboxed_codex_can_use_the_package_caches(world):
    world.engine("codex")
    world.use("go")
    world.commit({"go.mod": "module app\n\ngo 1.18\n", "app.go": "package app\n"})
    world.env["CORTEX_CODEX_ARGS"] = "-c sandbox_workspace_write.exclude_slash_tmp=true"  # HOME is there
    result = real_run(world, "codex", "run go build 2> said.txt && echo built > said.txt")
    assert world.files(result["branch"])["said.txt"] == "built\n"


def test_a_long_answer_arrives_whole(world, hub):
    start(world, hub, "claude")
    answer = " ".join(f"word{number}" for number in range(1200))
    task = hub.wait_state(add(hub, "claude", f"say {answer}", context={"allowEmpty": True}), "review", timeout=SLOW)
    assert task.result["summary"].startswith(answer)
    assert answer in (world.agent_dir() / "tasks" / f"{task.id}.log").read_text()


def test_a_throwaway_agent_on_an_lfs_project_leaves_a_branch_that_can_be_checked_out(world, hub):
    github = world.github()
    world.engine("claude")
    use_lfs(world)
    task = add(hub, "claude", "run seq 50000 > new.bin")
    flags = ("--repo", "git@github.com:acme/app.git", "--ephemeral", "--once", "--engines", "claude")
    world.start(hub, "a", *flags).wait(timeout=SLOW)
    assert [pull.head for pull in github.pulls()] == [task.branch]
    assert not world.agent_dir().exists()
    assert fresh_clone(world, task.branch).joinpath("new.bin").read_text().split()[-1] == "50000"
