"""A setup that fails on the untouched base is the fault of the machine or of the base, and costs no task."""

import pytest

from support.scripts import EDIT
from support.world import until

BROKEN = {"CORTEX_SETUP_CMD": 'echo >> "$BOX/setups"; echo "Progress: ++++"; echo "error: no libpq here"; exit 1'}
NEEDS_FILE = "test -e mended || { echo 'error: mended is missing'; exit 1; }"
MEND = "SH touch mended"


def not_ready(world):
    return until(lambda: world.status()["notReady"])[0]


def test_a_machine_with_a_broken_setup_leaves_the_queue_to_the_others(world, hub):
    world.tune(READINESS_EVERY_S=0.05, TICK_S=0.05)
    world.fake_claude()
    world.start(hub, env=BROKEN)
    tasks = [hub.add("Greet", EDIT) for _ in range(3)]
    assert hub.wait_outcome(tasks[0]).get("reason") == "busy"
    assert "no libpq here" in not_ready(world)
    world.start(hub, "b")
    assert [hub.wait_state(task, "review").failures for task in tasks] == [0, 0, 0]
    assert (world.box / "setups").read_text() == "\n"


def test_a_tasks_own_broken_setup_command_does_not_rest_the_agent(world, hub):
    world.tune(SICK_RETRY_S=0.05, TICK_S=0.05)
    world.fake_claude()
    world.start(hub)
    hub.wait_outcome(hub.add("Odd", EDIT, context={"setupCommand": "false"}))
    assert hub.wait_state(hub.add("Greet", EDIT), "review").failures == 0


def test_the_agent_is_ready_again_once_the_base_moves(world, hub):
    world.tune(READINESS_EVERY_S=0.05, TICK_S=0.05)
    world.profile(setupCommand=NEEDS_FILE)
    world.fake_claude()
    world.start(hub)
    task = hub.add("Greet", EDIT)
    not_ready(world)
    world.commit({"mended": ""})
    assert hub.wait_outcome(task, 2)["status"] == "completed"
    assert task.failures == 0


def returning_task(world, hub, script):
    world.tune(UNFIT_REST_S=0.2, TICK_S=0.05)
    world.profile(setupCommand=NEEDS_FILE, testCommand="true")
    world.fake_claude()
    world.start(hub)
    task = hub.add("Greet", script, review=False)
    hub.wait_outcome(task, 2)
    assert "mended is missing" in world.calls()[0].prompt
    return task


def test_a_task_that_returns_may_mend_the_base(world, hub):
    task = returning_task(world, hub, MEND)
    assert (task.state, task.failures) == ("completed", 0)


def test_if_setup_still_fails_the_work_goes_to_review(world, hub):
    github = world.github()
    task = returning_task(world, hub, EDIT)
    assert (task.outcomes[1]["status"], task.state, task.failures) == ("review", "review", 0)
    assert task.result["summary"].startswith("Needs review: nothing was tested")
    assert "mended is missing" in task.result["summary"][:200]
    assert "testOutput" not in task.result
    assert "hello.txt" in world.files(task.branch)
    (pull,) = github.pulls()
    assert pull.isDraft
    assert pull.body.startswith("> Needs review")
    assert "Tests passed" not in pull.body
    assert world.cw("history", "--json").json[-1]["status"] == "review"


def test_an_engine_that_can_do_nothing_about_it_fails_no_task(world, hub):
    task = returning_task(world, hub, "SH SAY='libpq must be installed.'")
    assert (task.state, task.failures) == ("review", 0)
    assert "libpq must be installed" in task.result["summary"]


def test_earlier_work_is_not_blamed_for_the_machine(world, hub):
    world.commit({"earlier.txt": "x"}, "feature")
    world.fake_claude()
    world.start(hub, env=BROKEN)
    task = hub.add("Greet", EDIT, branch="feature")
    assert hub.wait_outcome(task).get("reason") == "busy"
    assert world.calls() == []


def test_earlier_work_that_broke_setup_is_the_tasks_fault(world, hub, agent):
    world.commit({"mended": ""})
    world.profile(setupCommand=NEEDS_FILE)
    world.commit({"mended": None}, "feature")
    frame = hub.wait_outcome(hub.add("Greet", EDIT, branch="feature"))
    assert frame["status"] == "failed"
    assert frame["result"]["error"].startswith("setup failed (exit 1): error: mended is missing")


def test_cw_run_stops_the_first_time_and_asks_for_review_the_second(world):
    first = world.task("touch a", "--setup", NEEDS_FILE, code=1)
    assert (first["status"], first["branch"]) == ("declined", None)
    assert "run the same command again" in first["error"]
    second = world.task("touch a", "--setup", NEEDS_FILE, code=3)
    assert second["status"] == "review"
    assert second["summary"].startswith("Needs review")
    assert "a" in world.files(second["branch"])


def test_failed_outranks_review(world):
    world.task("touch a", "--setup", NEEDS_FILE, code=1)
    assert world.task("touch mended", "--setup", NEEDS_FILE, "--test", "false", code=1)["status"] == "failed"


@pytest.mark.parametrize("fault", ["profile", "hook", "signing"])
def test_other_faults_that_would_fail_every_task_rest_the_agent_too(world, hub, agent, fault):
    if fault == "profile":
        world.commit({".cortex/project-profile.json": '{\n  "worker": {\n    "testCommand": make\n  }\n}\n'})
    elif fault == "hook":
        world.hook("post-checkout", "echo 'error: no such tool'; exit 1")
    else:
        world.git("config", "commit.gpgsign", "true")
    tasks = [hub.add("Greet", EDIT) for _ in range(2)]
    assert hub.wait_outcome(tasks[0]).get("reason") == "busy"
    assert {"profile": "project-profile.json: line 3", "hook": "no such tool", "signing": "sign"}[fault] in not_ready(
        world
    )
    assert [task.failures for task in tasks] == [0, 0]


KILL_CW = "kill -9 $PPID"


def test_a_setup_that_kills_cw_is_counted(world, hub):
    world.fake_claude()
    task = hub.add("Greet", EDIT, context={"setupCommand": KILL_CW})
    for _ in range(3):
        world.start(hub).wait(-9)
    world.start(hub)
    assert "cw was killed 3 times" in hub.wait_outcome(task, timeout=10)["result"]["error"]


def test_a_setup_ahead_that_kills_cw_is_not_tried_again(world, hub):
    world.profile(setupCommand=f'[ -n "$CORTEX_TASK_ID" ] || {KILL_CW}', setupInputs=["README.md"])
    world.fake_claude()
    world.spawn("start", "a", "--hub", hub.url, "--api-key", hub.key).wait(-9)
    world.tune(LOOK_EVERY_S=0.05, TICK_S=0.05)
    world.script(
        "git", f'[ "${{*#*fetch}}" = "$*" ] || echo >> "$BOX/fetches"; exec {world.env["PATH"].split(":")[1]}/git "$@"'
    )
    second = world.start(hub)
    until(lambda: second.code or ((world.box / "fetches").exists() and len((world.box / "fetches").read_text()) > 2))
    assert second.code is None
