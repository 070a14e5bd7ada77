"""Whose fault a red test is, and what else a person must look at."""

import pytest

from support.scripts import EDIT

RUNNER = 'echo >> "$BOX/runs"; cat failing; ! test -s failing'
OLD = "FAILED tests/test_a.py::test_old - assert 0\n"
NEW = "FAILED tests/test_a.py::test_new - assert 0"
TESTS = "def test_one():\n    assert one() == 1\n\n\ndef test_two():\n    assert two() == 2\n"
DELETE_ONE = "SH sed -i 1,2d tests/test_a.py"


def runs(world):
    return len((world.box / "runs").read_text())


def project(world, failing="", **profile):
    world.commit({"failing": failing})
    world.profile(**{"testCommand": RUNNER, **profile})
    world.fake_claude()


def run(world, work, *flags, code=0):
    return world.cw("run", "Greet", "--description", work, "--json", *flags, code=code).json


def test_green_counts_and_costs_no_other_run(world):
    project(world, OLD)
    assert run(world, "SH : > failing")["status"] == "completed"
    assert runs(world) == 1


def test_a_test_that_fails_once_is_flaky_and_the_engine_is_not_asked(world):
    project(world, testCommand='mkdir "$BOX/once" 2>/dev/null || exit 0; echo "FAILED a.py::test_b"; false')
    assert "The tests are flaky: they failed (FAILED a.py::test_b)" in run(world, EDIT)["summary"]
    assert len(world.calls()) == 1


def test_a_long_run_is_not_repeated(world):
    world.tune(REPEAT_LIMIT_S=0)
    project(world, repairRounds=0)
    run(world, f"SH echo {NEW} > failing", code=1)
    assert runs(world) == 2  # the commit, and the base


def test_a_failure_that_the_base_lacks_goes_to_the_engine_and_then_fails(world):
    project(world)
    assert run(world, f"SH echo {NEW} > failing", code=1)["error"].startswith("tests failed (exit 1): FAILED")
    assert len(world.calls()) == 2
    assert runs(world) == 5  # twice for each commit, and the base once


@pytest.mark.parametrize(
    ("work", "cause"),
    [(f"echo {NEW} >> failing", "tests/test_a.py::test_new"), ("echo ImportError: conftest > failing", "ImportError")],
    ids=["a new failure", "they no longer load"],
)
def test_on_a_red_base_what_is_new_is_the_changes_fault(world, work, cause):
    project(world, OLD)
    result = run(world, f"SH {work}", code=1)
    assert result["status"] == "failed"
    assert cause in result["error"].partition("\n")[0]


def test_on_a_red_base_with_nothing_new_the_engine_gets_one_round_and_the_next_task_none(world):
    github = world.github()
    project(world, OLD, repairRounds=5)
    result = run(world, EDIT, code=3)
    assert result["error"].startswith("tests failed (also on the base)")
    assert github.pulls()[0].isDraft
    assert [call.prompt.count("test_old") for call in world.calls()] == [0, 2]
    before = runs(world)
    assert run(world, EDIT, code=3)["status"] == "review"
    assert [call.prompt.count("already fails on the base") for call in world.calls()[2:]] == [1]
    assert runs(world) == before + 1


def test_that_round_can_mend_the_base(world):
    project(world, OLD)
    (world.box / "engine.sh").write_text('touch a; [ "$CALL" = 1 ] || : > failing')
    assert run(world, "")["status"] == "completed"


@pytest.mark.parametrize("change", ["time", "base", "grant"])
def test_a_red_base_is_forgotten(world, change):
    world.tune(RED_BASE_KNOWN_FOR_S=0 if change == "time" else 3600)
    project(world, OLD, repairRounds=0)
    run(world, EDIT, code=3)
    if change == "base":
        world.commit({"other": ""})
    run(world, EDIT, *(["--allow", "~/more"] if change == "grant" else []), code=3)
    assert "already fails" not in world.calls()[-1].prompt


def test_a_command_that_only_the_task_gave_is_not_tried_on_the_base(world):
    project(world, OLD, testCommand="true", repairRounds=0)
    assert run(world, EDIT, "--test", RUNNER, code=1)["status"] == "failed"
    assert runs(world) == 2


def test_a_setup_that_fails_by_chance_on_the_base_does_not_make_the_base_red(world):
    project(world, repairRounds=0, setupCommand='test -e a || mkdir "$BOX/once"')
    assert run(world, "SH touch a; echo red > failing", code=1)["status"] == "failed"


def test_tests_that_need_a_grant_are_neither_the_changes_fault_nor_the_bases(world):
    project(world, testCommand='mkdir "$HOME/.tool"')
    result = run(world, EDIT, code=3)
    assert "--allow ~/.tool" in result["error"]
    assert "base" not in result["error"]
    assert len(world.calls()) == 1


def test_a_deleted_test_goes_to_review_although_the_rest_pass(world):
    world.commit({"tests/test_a.py": TESTS})
    project(world)
    result = run(world, DELETE_ONE, code=3)
    assert result["summary"].startswith("Needs review: tests were weakened in tests/test_a.py\n")
    assert "test_one was deleted" in result["error"]


def test_a_test_that_is_deleted_in_a_repair_round_is_found(world):
    world.commit({"tests/test_a.py": TESTS})
    project(world, testCommand="! test -e a || ! grep -q test_one tests/test_a.py")
    (world.box / "engine.sh").write_text(f'touch a; [ "$CALL" = 1 ] || {DELETE_ONE[3:]}')
    assert "test_one was deleted" in run(world, "", code=3)["error"]


def test_what_was_already_reported_stays_listed_but_forces_no_second_review(world, hub):
    world.commit({"tests/test_a.py": TESTS})
    project(world)
    world.start(hub)
    task = hub.add("Tidy", DELETE_ONE)
    assert hub.wait_outcome(task)["status"] == "review"
    task.description = ""
    hub.reject(task, EDIT)
    second = hub.wait_outcome(task, 2)
    assert second["status"] == "completed"
    assert "test_one was deleted" in second["result"]["summary"]


def test_a_weakening_of_a_failed_attempt_is_reported_by_the_next(world, hub):
    world.commit({"tests/test_a.py": TESTS})
    project(world, testCommand="! test -e broken", repairRounds=0)
    world.start(hub)
    task = hub.add("Tidy", f'SH if [ "$CALL" = 1 ]; then {DELETE_ONE[3:]}; touch broken; else rm broken; fi')
    assert hub.wait_outcome(task, 2)["status"] == "review"


@pytest.mark.parametrize("work", ["true", f"echo {NEW} > failing"], ids=["nothing done", "half done"])
def test_a_question_goes_to_review_and_the_answer_continues_the_conversation(world, hub, work):
    project(world)
    world.start(hub)
    task = hub.add("Greet", f"SH {work}; SAY=$(printf 'I looked.\\n**BLOCKED:** which port?')", review=False)
    first = hub.wait_outcome(task)
    assert first["status"] == "review"
    assert first["result"]["summary"].startswith("BLOCKED: which port?")
    assert "starts with `BLOCKED:`" in world.calls()[0].prompt
    task.description = ""
    hub.reject(task, "SH : > failing; echo 80 > port")
    assert hub.wait_outcome(task, 2)["status"] == "completed"
    assert len(world.calls()) == 2
    assert "--resume" in world.calls()[1].args


@pytest.mark.parametrize("words", ["BLOCKED: none", "BLOCKED:", "It is not BLOCKED: all is done"])
def test_the_word_alone_blocks_nothing(world, words):
    assert world.task(f"cat; touch a; echo '{words}'")["status"] == "completed"


def test_a_question_is_not_lost_behind_a_hooks_refusal(world):
    world.hook("pre-commit", "false")
    result = world.task("touch a; echo 'BLOCKED: which port?'", code=3)
    assert result["error"].startswith("BLOCKED: which port?\ngit commit failed")
    assert "draft" in result["kept"]


def test_a_review_round_that_changes_nothing_repeats_the_earlier_result(world, hub):
    github = world.github()
    project(world)
    world.start(hub)
    task = hub.add("Greet", EDIT)
    first = hub.wait_outcome(task)["result"]
    hub.reject(task, "SH SAY='That is about another task.'")
    second = hub.wait_outcome(task, 2)
    assert second["status"] == "review"
    assert "That is about another task." in second["result"]["summary"].partition("\n")[0]
    assert [second["result"][name] for name in ("commit", "branch", "prUrl")] == [
        first[name] for name in ("commit", "branch", "prUrl")
    ]
    assert not github.pulls()[0].isDraft
