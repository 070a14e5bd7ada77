"""A hub's tasks, from offer to outcome."""

import pytest

from support.hub import Hub
from support.scripts import BLOCK, EDIT, began, go
from support.world import until


def test_a_task_goes_to_review_with_its_branch_and_usage(world, hub, agent):
    before = world.checkout_state()
    task = hub.add(
        "Add a greeting",
        f"{EDIT}\nSH SAY='I added it.'",
        files=["hello.txt"],
        testCommand="cat hello.txt",
        route={"executor": "claude", "model": "sonnet", "effort": "high"},
    )
    hub.wait_state(task, "review")
    assert task.result["summary"].startswith("I added it.")
    assert (task.result["branch"], task.result["testOutput"]) == ("cx/T1-add-a-greeting", "hello")
    assert task.result["commit"] == world.git("rev-parse", task.branch, cwd=world.origin)
    assert task.result["usage"] == {"inputTokens": 100, "cachedInputTokens": 40, "outputTokens": 20, "costUsd": 0.01}
    assert world.log(task.branch)[0] == "T1: Add a greeting"
    (call,) = world.calls()
    assert " ".join(call.args).startswith(
        "-p --output-format stream-json --verbose --permission-mode auto --model sonnet --effort high"
    )
    assert "- hello.txt" in call.prompt
    assert "cat hello.txt" in call.prompt
    assert "• engine: claude (sonnet)" in "\n".join(task.progress)
    until(lambda: world.git("for-each-ref", "--format=%(refname)", "refs/heads/cx", "refs/remotes/origin/cx") == "")
    assert world.checkout_state() == before
    assert hub.key not in agent.text


def test_the_worker_registers_as_the_protocol_says(world, hub):
    world.fake_claude()
    world.git("remote", "set-url", "origin", "https://me:hunter2hunter2@127.0.0.1:1/acme/app.git")
    world.start(
        hub, "Box One", "--capabilities", "backend, testing,,backend", env={"CORTEX_CLAUDE_MODELS": "opus,sonnet"}
    )
    frame = hub.sent("worker.register", "Box One")[0]
    assert (frame["protocol"], frame["repo"]) == (2, "https://127.0.0.1:1/acme/app.git")
    assert (frame["capabilities"], frame["defaultExecutor"]) == (["backend", "testing"], "claude")
    assert frame["engines"] == [{"executor": "claude", "models": ["opus", "sonnet"], "defaultModel": "opus"}]
    assert world.agent_dir("box-one").is_dir()


def test_a_task_runs_over_tls(world):
    world.fake_claude()
    cert, key = world.certificate()
    with Hub(tls=(cert, key)) as hub:
        world.start(hub, env={"SSL_CERT_FILE": cert})
        assert "hello.txt" in world.files(hub.wait_state(hub.add("Greet", EDIT), "review").branch)


def test_a_failure_leads_with_its_cause_and_the_retry_is_told(world, hub, agent):
    task = hub.add("Greet", EDIT, testCommand="seq 5000; echo the last line; exit 1")
    hub.wait(lambda: task.escalated)
    assert task.error.startswith("tests failed (exit 1)")
    assert task.error.endswith("the last line")
    assert "Why the last attempt failed" in world.calls()[2].prompt
    assert "the last line" in world.calls()[2].prompt


def test_a_question_is_the_error_of_a_task_with_no_changes(hub, agent):
    task = hub.add("Vague", "SH SAY='Which greeting do you want?'")
    assert hub.wait_outcome(task)["result"]["error"] == "no changes: Which greeting do you want?"


def test_allow_empty_completes_with_no_branch(world, hub, agent):
    task = hub.wait_state(hub.add("Look only", context={"allowEmpty": True}), "review")
    assert "branch" not in task.result
    assert world.branches() == ["main"]
    until(lambda: world.status()["unconfirmed"] == [])
    assert world.status()["kept"] == []


def test_a_review_round_continues_the_branch_and_the_conversation(world, hub, agent):
    task = hub.wait_state(hub.add("Greet", EDIT), "review")
    hub.reject(task, "Add a test.\nSH echo test > test.txt")
    hub.wait_outcome(task, 2)
    assert (task.state, len(world.log(task.branch))) == ("review", 3)
    call = world.calls()[1]
    assert "Add a test." in call.prompt
    assert call.args[call.args.index("--resume") + 1].endswith("001")
    assert task.result["usage"]["outputTokens"] == 40
    assert task.result["usage"]["costUsd"] == 0.01


@pytest.mark.parametrize("reviews", [[], [{"by": "lead", "verdict": "reject", "feedback": "More."}]])
def test_after_a_failure_the_work_on_the_branch_counts(hub, agent, reviews):
    task = hub.wait_state(hub.add("Greet", f'{EDIT}\nSH [ "$CALL" != 1 ] || exit 1', reviews=reviews), "review")
    assert [frame["status"] for frame in task.outcomes] == ["failed", "completed"]


def test_two_tasks_with_one_branch_name_do_not_share_commits(world, hub, agent):
    first = hub.wait_state(hub.add("Fix", "SH touch one", key="T1"), "review")
    second = hub.wait_state(hub.add("Fix", "SH touch two", key="T1"), "review")
    assert second.result["branch"] == f"cx/T1-fix-{second.id[5:13]}"
    hub.reject(second, "SH touch three")
    hub.wait_outcome(second, 2)
    assert set(world.files(first.branch)) == {"README.md", "one"}
    assert set(world.files(second.result["branch"])) == {"README.md", "two", "three"}


def test_two_tasks_that_run_at_once_do_not_share_a_branch(world, hub, agent):
    world.start(hub, "b")
    first = hub.add("Fix", f"SH touch one\n{BLOCK}", key="T1")
    began(world)
    second = hub.wait_state(hub.add("Fix", "SH touch two", key="T1"), "review")
    go(world)
    hub.wait_state(first, "review")
    assert set(world.files(first.result["branch"])) == {"README.md", "one"}
    assert set(world.files(second.result["branch"])) == {"README.md", "two"}


def test_a_branch_that_the_lead_named_is_continued(world, hub, agent):
    first = hub.wait_state(hub.add("Fix", "SH touch one"), "review")
    second = hub.wait_state(hub.add("Follow up", "SH touch two", branch=first.branch), "review")
    assert second.result["branch"] == first.branch
    assert set(world.files(first.branch)) == {"README.md", "one", "two"}


@pytest.mark.parametrize("checked_out", [False, True])
def test_the_users_branch_of_the_same_name_is_left_alone(world, hub, agent, checked_out):
    world.git("checkout", "-b", "feature")
    world.git("commit", "--allow-empty", "-m", "Unpushed")
    mine = world.git("rev-parse", "feature")
    world.git("checkout", "feature" if checked_out else "main")
    hub.wait_state(hub.add("Greet", EDIT, branch="feature"), "review")
    world.cw("stop", "a")
    assert world.git("rev-parse", "feature") == mine
    assert world.log("feature") == ["T1: Greet", "Initial commit"]


def test_a_revoke_pushes_the_work_and_the_next_task_is_taken(world, hub, agent):
    first = hub.add("Slow", f"{EDIT}\nSH setsid sleep 601 &\n{BLOCK}")
    second = hub.add("Next", "SH touch next")
    began(world)
    hub.cancel(first)
    hub.wait_state(second, "review")
    assert world.log(first.branch)[0] == "WIP T1: revoked"
    assert "hello.txt" in world.files(first.branch)
    assert set(world.files(second.branch)) == {"README.md", "next"}
    assert not hub.sent("task.decline")
    assert [frame["taskId"] for frame in hub.sent("task.complete")] == [second.id]
    assert not [command for command in world.processes().values() if "sleep" in command]


def test_the_next_attempt_of_a_revoked_task_builds_on_its_work(world, hub, agent):
    task = hub.add("Slow", f'SH [ "$CALL" = 1 ] || {{ touch two; return; }}\n{EDIT}\n{BLOCK}')
    began(world)
    hub.reclaim(task, "lease expired")
    assert set(world.files(hub.wait_state(task, "review").branch)) == {"README.md", "hello.txt", "two"}


@pytest.mark.parametrize("parallel", [False, True])
def test_agents_of_one_clone_take_turns_to_test(world, hub, agent, parallel):
    world.profile(parallelTests=parallel)
    world.start(hub, "b")
    alone = 'mkdir "$BOX/port" && sleep 0.5 && rmdir "$BOX/port"'
    together = 'touch "$BOX/in-$CORTEX_TASK_KEY"; until [ -e "$BOX/in-T1" ] && [ -e "$BOX/in-T2" ]; do sleep 0.02; done'
    tasks = [hub.add("Greet", EDIT, testCommand=together if parallel else alone, pin=pin) for pin in "ab"]
    assert [hub.wait_outcome(task)["status"] for task in tasks] == ["completed"] * 2
    assert len(world.calls()) == 2


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"branch": "main"}, "is its base branch"),
        ({"branch": "refs/heads/main"}, "not a usable branch name"),
        ({"branch": "--upload-pack=touch /tmp/x"}, "not a usable branch name"),
        ({"branch": 7}, "not a usable branch name"),
        ({"baseBranch": "../../x"}, "not a usable branch name"),
        ({"baseBranch": "nowhere"}, "does not exist on origin"),
        ({"route": {"executor": "claude", "model": "a b;c"}, "fallbacks": []}, "not a usable name"),
    ],
)
def test_an_unusable_task_fails_and_the_agent_stays_in_rotation(world, hub, agent, fields, cause):
    assert cause in hub.wait_outcome(hub.add("Bad", EDIT, **fields))["result"]["error"][:200]
    hub.wait_state(hub.add("Good", EDIT), "review")
    assert world.log() == ["Initial commit"]
    assert len(world.calls()) == 1


def test_an_unusable_id_is_declined_and_writes_nothing(world, hub, agent):
    assert "its id is not" in hub.wait_outcome(hub.add("Bad", EDIT, id="../../../evil"))["reason"]
    assert not list(world.root.rglob("evil*"))


def test_malformed_and_unknown_frames_are_skipped(world, hub, agent):
    frames = [
        b"not json",
        b"[1]",
        b"\xff\xfe\x00",
        b"[" * 100_000,
        {"type": "new.thing"},
        {"type": 5},
        {},
        {"type": "task.assigned", "taskId": "x", "title": "synthesis"},
        {"type": "task.assigned", "task": []},
        {"type": "task.revoked"},
        {"type": "message", "from": "a", "content": None},
    ]
    for frame in frames:
        hub.send("a", frame)
    odd = {"reviews": "x", "route": {}, "files": 3, "handoff": 1, "context": None}
    hub.wait_state(hub.add("Lone \ud800 surrogate\0", f"{EDIT}\n\ud800", **odd), "review")
    assert "skipped a frame of type 'new.thing'" in agent.text
    assert hub.agents["a"].connections == 1


@pytest.mark.parametrize("code, cause", [(4000, "took over"), (4001, "no key"), (4003, "project"), (4009, "in use")])
def test_a_final_close_exits_2_with_cause_and_remedy(hub, agent, code, cause):
    hub.close_agent("a", code, "why")
    agent.wait(2)
    assert cause in agent.err
    assert str(code) in agent.err
    assert "fix:" in agent.err


def test_a_refused_key_exits_2_and_is_not_printed(world, hub):
    world.fake_claude()
    refused = world.cw("start", "--hub", hub.url, "--api-key", "wrong-key-0123456789", code=2)
    assert "refused the key (HTTP 401)" in refused.err
    assert "wrong-key" not in refused.text


def test_start_needs_an_origin_a_hub_a_key_and_an_engine(world, hub):
    assert "no engine is installed" in world.cw("start", "--hub", hub.url, code=1).err
    world.fake_claude()
    assert "no hub is configured" in world.cw("start", code=1).err
    assert "no key for" in world.cw("start", "--hub", hub.url, code=1).err
    assert "not an http or https address" in world.cw("start", "--hub", "hub.example", code=1).err
    world.git("remote", "remove", "origin")
    assert "no remote named origin" in world.cw("start", "--hub", hub.url, code=1).err
    assert not (world.home / ".cortex").exists()


def test_a_hook_that_reformats_does_not_keep_revoked_work_from_the_branch(world, hub, agent):
    world.hook("pre-commit", "grep -q HELLO hello.txt || { echo HELLO > hello.txt; exit 1; }")
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    hub.cancel(task)
    until(lambda: task.branch in world.branches())
    assert world.files(task.branch)["hello.txt"] == "HELLO\n"
