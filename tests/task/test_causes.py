"""The hub shows the lead 200 characters of a failure. They hold its cause."""

import pytest

PYTEST = """============================= test session starts ==============================
collected 400 items
tests/test_a.py {dots} [ 50%]
tests/test_b.py F{dots} [100%]
=================================== FAILURES ===================================
E       assert 0 == 3
=========================== short test summary info ============================
FAILED tests/test_b.py::test_add - assert 0 == 3
======================== 1 failed, 399 passed in 1.20s =========================
""".format(dots="." * 200)
NOISE = "Progress: resolved 300, reused 0\n" + "+" * 200 + "\n"
OUTPUTS = {
    "tests/test_b.py::test_add - assert 0 == 3": PYTEST,
    "ERR_PNPM_FETCH_404": f"{NOISE} ERR_PNPM_FETCH_404  GET left-pad: Not Found\n\nNo authorization header was set.\n",
    "sum › adds": f"{NOISE}FAIL src/sum.test.js\n  ● sum › adds\n\nTests: 1 failed, 3 passed\n",
    "--- FAIL: TestAdd": f"{NOISE}--- FAIL: TestAdd (0.00s)\nFAIL\nFAIL\tapp\t0.002s\n",
    "test adds ... FAILED": f"{NOISE}test adds ... FAILED\nerror: test failed, to rerun pass `--lib`\n",
    "error[E0308]: mismatched types": f"{NOISE}error[E0308]: mismatched types\nerror: could not compile `app`\n",
    "error TS2322": f"{NOISE}src/a.ts(3,7): error TS2322: Type 'string' is not assignable.\nDone in 3s\n",
    "No module named 'app'": f"{NOISE}  File \"a.py\", line 1\nModuleNotFoundError: No module named 'app'\n",
    "it is Tuesday": f"{NOISE}it is Tuesday\n",
}
SHOW = 'cat "$BOX/output"; exit 1'


@pytest.mark.parametrize("cause", OUTPUTS)
def test_of_failing_tests(world, cause):
    (world.box / "output").write_text(OUTPUTS[cause])
    assert cause in world.task("touch a", "--test", SHOW, code=1)["error"][:200]


@pytest.mark.parametrize("step", ["setup", "pre-commit", "pre-push", "pre-receive", "engine"])
def test_of_every_other_step(world, step):
    (world.box / "output").write_text(OUTPUTS["ERR_PNPM_FETCH_404"])
    if step.startswith("pre-"):
        world.hook(step, SHOW, where="origin" if step == "pre-receive" else "repo")
    flags = ("--setup", SHOW) if step == "setup" else ()
    assert "ERR_PNPM_FETCH_404" in world.task(SHOW if step == "engine" else "touch a", *flags, code=1)["error"][:200]


@pytest.mark.parametrize("point", ["Should it be Postgres or SQLite?", "The flag exists already."])
def test_of_an_engine_that_changed_nothing(world, hub, agent, point):
    (world.box / "words").write_text("I have looked at the code with great care. " * 9 + f"\n\n{point}")
    frame = hub.wait_outcome(hub.add("Greet", 'SH SAY=$(cat "$BOX/words")'))
    assert point in frame["result"]["error"][:200]
