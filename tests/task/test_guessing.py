"""With no test command, cw finds the tests. A guess never fails a task for what the base also does."""

import json

import pytest

from support.packages import backend, npm_tarball, pytest_wheels, wheel
from support.projects import publish
from support.tools import CACHE
from support.world import write_files

EDIT = "echo hello > hello.txt"
ONCE = ("--repair-rounds", "0")
COUNTED = 'echo >> "$$BOX/runs"'
PYTHON = {
    "backend.py": backend(extra="lib"),
    "pyproject.toml": '[project]\nname = "app"\nversion = "1"\n[project.optional-dependencies]\ntest = ["lib"]\n'
    '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
    "src/app.py": "VALUE = 1\n",
    "tests/test_app.py": "import app, lib\ndef test_value():\n    assert app.VALUE == 1\n",
}


def package(script, **more):
    return {"package.json": json.dumps({"name": "app", "scripts": {"test": script, **more}})}


def with_index(world):
    """A folder of wheels in place of the registry."""
    write_files(world.root, {**wheel("lib", "index"), **pytest_wheels("index")})
    index = str(world.root / "index")
    world.env.update(PIP_NO_INDEX="1", PIP_FIND_LINKS=index, UV_OFFLINE="1", UV_FIND_LINKS=index)


@pytest.mark.parametrize("tools", [["python3"], ["uv"]], ids=["pip", "uv"])
def test_a_python_project_with_no_lockfile_is_installed_and_tested(world, tools):
    world.use(*tools)
    with_index(world)
    world.commit(PYTHON)
    result = world.task("echo 'VALUE = 0' > src/app.py", *ONCE, code=1, timeout=120)
    assert result["error"].startswith("tests failed (exit 1): FAILED tests/test_app.py::test_value")
    assert world.git("diff", "--name-only", "origin/main", result["commit"]) == "src/app.py"


def test_a_guessed_setup_that_fails_leaves_the_task_untested_and_is_not_tried_again(world):
    world.script("uv", 'echo >> "$BOX/tries"; mkdir -p .venv; echo "error: no such Python"; false')
    world.commit(PYTHON)
    for _ in range(2):
        result = world.task(f"! test -e .venv && {EDIT}")
        assert "Untested: the guessed setup failed (exit 1): error: no such Python" in result["summary"]
        assert result["testOutput"] is None
    assert len((world.box / "tries").read_text()) == 2  # with the extra, and without


@pytest.mark.parametrize(
    ("tool", "files", "breaks"),
    [
        ("npm", package('test "$CI" = true && ! test -e bug'), "touch bug"),
        ("make", {"Makefile": "lint test: all\n\t! test -e bug\nall:\n"}, "touch bug"),
        ("python3", {"manage.py": "import os\nassert not os.path.exists('bug')\n"}, "touch bug"),
        (
            "go",
            {
                "go.mod": "module app\n\ngo 1.18\n",
                "a_test.go": 'package a\nimport "testing"\nfunc TestA(t *testing.T) {}\n',
            },
            "echo x > a.go",
        ),
        (
            "cargo",
            {
                "Cargo.toml": '[package]\nname = "a"\nversion = "0.1.0"\n',
                "src/lib.rs": "#[test]\nfn a() {}\n",
                ".gitignore": "target\nCargo.lock\n",
            },
            "echo x >> src/lib.rs",
        ),
    ],
    ids=lambda value: value if value in ("npm", "make", "python3", "go", "cargo") else "",
)
def test_a_guess_passes_good_work_and_catches_bad(world, tool, files, breaks):
    world.use(tool)
    world.env["GOCACHE"] = str(CACHE / "go-build")  # from cold, its library takes half a minute
    world.commit(files)
    setup = ("--setup", "")
    assert "tests" in world.task(EDIT, *setup)["steps"]
    assert world.task(breaks, *setup, *ONCE, code=1)["error"].startswith("tests failed")


def test_a_manifest_that_cannot_be_read_is_named_as_the_reason(world):
    world.commit({"package.json": '{"scripts": {"test": "jest",}}'})
    assert "Untested: the base's package.json is not valid JSON." in world.task(EDIT)["summary"]


def test_guesses_come_from_the_base(world):
    world.use("make")
    world.commit({"Makefile": "test:\n\t! test -e bug\n"})
    assert world.task("touch bug; rm Makefile", *ONCE, code=1)["error"].startswith("tests failed")


@pytest.mark.parametrize(
    "script", ["no-such-runner", "echo '0 passing'", "echo 'Error: no test specified' && exit 1", "jest --watchAll"]
)
def test_a_guess_that_cannot_start_or_runs_no_test_gives_way_to_the_next(world, script):
    world.use("npm", "make")
    world.commit({**package(script), "Makefile": "test:\n\techo made\n"})
    assert world.task(EDIT)["testOutput"].endswith("made")


@pytest.mark.parametrize("recipe", ["no-such-runner", "sleep 600"])
def test_where_none_works_the_task_is_untested_and_the_next_does_not_pay(world, hub, recipe):
    world.tune(GUESS_TIMEOUT_S=0.5)
    world.use("make")
    world.commit({"Makefile": f"test:\n\t{COUNTED}; {recipe}\n"})
    world.fake_claude()
    world.start(hub)
    paid = []
    for number in range(2):
        world.commit({"README.md": str(number)})
        outcome = hub.wait_outcome(hub.add("Greet", f"SH {EDIT}"))
        assert outcome["status"] == "completed"
        assert "Untested: `make test` fails on the base too" in outcome["result"]["summary"]
        assert "testOutput" not in outcome["result"]
        paid.append((world.box / "runs").read_text())
    assert paid[0] == paid[1]
    assert len(world.calls()) == 2


def test_on_a_red_base_a_guess_completes_naming_the_old_failures_and_still_catches_a_new_one(world):
    world.use("make")
    world.commit({"Makefile": "test:\n\tcat failing; false\n", "failing": "not ok 1 - old\n"})
    assert "fail on the base too, and no other fails: old." in world.task(f'echo >> "$BOX/turns"; {EDIT}')["summary"]
    assert (world.box / "turns").read_text() == "\n"
    assert world.task("echo 'not ok 2 - new' >> failing", *ONCE, code=1)["error"].startswith(
        "tests failed (exit 2): new"
    )


def test_a_guess_that_was_red_counts_again_once_the_base_is_mended(world):
    world.use("make")
    world.commit({"Makefile": "test:\n\tgrep -q ok src\n", "src": "bad"})
    assert "Untested" in world.task(EDIT)["summary"]
    world.commit({"src": "ok"})
    assert world.task("echo bad > src", *ONCE, code=1)["error"].startswith("tests failed")


def test_an_old_failure_is_not_new_for_its_file_having_moved(world):
    world.use("make")
    world.commit({"Makefile": "test:\n\t@echo FAILED $$(ls *.py)::test_old; false\n", "a.py": "content\n"})
    assert "fail on the base too" in world.task("mv a.py b.py")["summary"]


def test_a_projects_first_dependency_is_installed(world):
    world.use("npm")
    world.commit({**package("node test.js"), "test.js": "", **npm_tarball("lib")})
    engine = "npm pkg set dependencies.lib=file:./lib.tgz; echo 'require(\"lib\")' > test.js"
    assert "tests" in world.task(engine)["steps"]


def test_work_after_which_no_test_runs_does_not_teach_that_there_are_none(world):
    world.use("make")
    world.commit({"Makefile": "test:\n\tcat count\n", "count": "3 passing\n"})
    assert "no longer runs any test" in world.task("echo '0 passing' > count", code=3)["error"]
    assert "3 passing" in world.task(EDIT)["testOutput"]


def test_the_hubs_list_is_run_whole_and_an_empty_command_means_none(world):
    world.use("npm")
    verify = {"verify": {"full": ["npm lint # first", "false || true", "npm test"]}}
    publish(world, {**package("echo tested", lint="! test -e bug"), ".cortex/project-profile.json": json.dumps(verify)})
    assert world.task(EDIT)["testOutput"].endswith("tested")
    assert "npm run lint && (false || true) && npm test" in world.task("touch bug", *ONCE, code=1)["error"]
    world.commit({".cortex/project-profile.json": json.dumps({**verify, "worker": {"testCommand": ""}})})
    assert "tests" not in world.task("touch bug")["steps"]


def findings(world, code=0):
    world.fake_claude()
    return {found["name"]: found for found in world.cw("check", "--json", code=code).json["findings"]}


def test_check_shows_what_was_guessed(world):
    world.use("make")
    publish(world, {"Makefile": "test:\n\ttrue\n"})
    assert findings(world)["tests"]["detail"].startswith("make test (guessed) passed")


def test_check_looks_for_java_and_suggests_only_what_is_there(world):
    publish(world, {"pom.xml": "<project/>"})
    assert findings(world, code=1)["java"]["detail"] == "not found (needed for pom.xml)"
    world.script("java", "echo 'openjdk version \"21.0.1\"' >&2")
    assert "mvn" not in findings(world)["tests"]["fix"]
    world.script("mvn", "true")
    assert "mvn test" in findings(world)["tests"]["fix"]
