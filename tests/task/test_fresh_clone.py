"""The tests see exactly the commit, plus what setup makes for it."""

import json

import pytest

from support.packages import npm_tarball
from support.projects import fresh_clone, publish

EDIT = "echo hello > hello.txt"
ONCE = ("--repair-rounds", "0")
COUNT = 'echo >> "$BOX/setups"'
USES_LIB = "node -e 'require(\"lib\")'"


def setups(world):
    return len((world.box / "setups").read_text())


def changed(world, result):
    return world.git("diff", "--name-only", "origin/main", result["commit"]).split()


def in_turns(*turns):
    """An engine that does each in its turn, and keeps the prompts."""
    cases = "".join(f"{number}) {line};; " for number, line in enumerate(turns, 1))
    return f'echo >> "$BOX/turns"; n=$(wc -l < "$BOX/turns"); cat > "$BOX/prompt$n"; case $n in {cases}esac'


def node_project(world, tool="npm", dependencies=("lib",), files=(), **package):
    world.use(tool)
    package = {"name": "app", "dependencies": {name: f"file:./{name}.tgz" for name in dependencies}, **package}
    usual = {"package.json": json.dumps(package), ".gitignore": "node_modules\ndist\n.yarn\n.pnp.*\n"}
    program = tool.removeprefix("new-")
    publish(world, {**usual, **npm_tarball("lib"), **npm_tarball("other"), **dict(files)}, f"{program} install")
    real = (world.bin / program).resolve()
    world.script(program, f'case $1 in ci|install) [ -z "$CALLED" ] && {COUNT};; esac; CALLED=1 exec {real} "$@"')


def test_an_ignored_file_of_the_engine_is_not_there_and_the_repair_round_has_it_back(world):
    world.commit({".gitignore": "lib/\n"})
    engine = in_turns(f"mkdir -p app/lib; echo 1 > app/lib/util.py; {EDIT}", "echo '!app/lib/' >> .gitignore")
    result = world.task(engine, "--test", "test -e app/lib/util.py")
    assert "- app/" in (world.box / "prompt2").read_text()
    assert "app/lib/util.py" in changed(world, result)


@pytest.mark.parametrize("make", ["mkdir needed", "touch needed; echo needed >> .git/info/exclude"])
def test_what_git_cannot_or_will_not_commit_does_not_pass_the_tests(world, make):
    assert world.task(f"{make}; {EDIT}", "--test", "test -e needed", *ONCE, code=1)["error"].startswith("tests failed")


def test_with_no_tests_the_summary_names_ignored_files_that_are_no_known_output(world):
    world.commit({".gitignore": "lib/\ndist/\n*.log\n"})
    summary = world.task(f"mkdir lib dist; touch lib/a.py dist/a.js run.log; {EDIT}")["summary"]
    assert "Not in the commit, as git ignores them: lib/\n" in summary


def test_each_run_of_the_tests_starts_without_what_the_last_one_built(world):
    world.commit({".gitignore": "dist\n"})
    assert (
        world.task(EDIT, "--test", "test -e dist || { mkdir dist; touch dist/a; false; }", code=1)["status"] == "failed"
    )


REMOVE = "npm pkg delete dependencies.lib && npm install --package-lock-only"
ADD = "npm pkg set dependencies.other=file:./other.tgz"


@pytest.mark.parametrize(
    ("engine", "test", "error"),
    [
        (REMOVE, USES_LIB, "tests failed"),
        (f"{ADD} && npm install --package-lock-only", USES_LIB.replace("lib", "other"), None),
        (ADD, USES_LIB, "setup failed"),
        (ADD, "", "setup failed"),
        (f"npm install --no-save ./other.tgz; {EDIT}", USES_LIB.replace("lib", "other"), "tests failed"),
        (
            f"echo 'exports.fix = 1' >> node_modules/lib/index.js; {EDIT}",
            "grep fix node_modules/lib/index.js",
            "tests failed",
        ),
        (f"mv node_modules/lib node_modules/renamed; {EDIT}", USES_LIB, None),
    ],
    ids=["removed", "added", "stale lockfile", "stale lockfile, no tests", "undeclared", "patched", "renamed"],
)
def test_the_install_is_that_of_the_commit(world, engine, test, error):
    node_project(world)
    result = world.task(engine, "--test", test, *ONCE, code=1 if error else 0)
    assert (result["error"] or "").startswith(error or "")


@pytest.mark.parametrize("tool", ["npm", "pnpm", "new-pnpm", "new-yarn"])
def test_what_setup_builds_is_built_from_the_commit(world, tool):
    build = "mkdir -p dist && cp *.src dist/"
    node_project(world, tool, files={"old.src": ""}, scripts={"postinstall": build})
    assert world.task("mv old.src new.src", "--test", "ls dist")["testOutput"] == "new.src"


@pytest.mark.parametrize("tool", ["npm", "pnpm"])
def test_an_untouched_install_serves_the_tests_and_the_next_run(world, tool):
    node_project(world, tool)
    caches = "mkdir -p node_modules/.cache node_modules/lib/__pycache__; touch node_modules/.cache/a"
    for number in range(2):
        world.commit({"moved.txt": str(number)})
        world.task(f"{caches}; {EDIT}", "--test", f"{USES_LIB} && ! test -e node_modules/.cache/a")
    assert setups(world) == 1


def test_a_kept_install_keeps_the_hooks_that_it_set_up(world):
    world.use("husky")
    node_project(world, files={".husky/pre-commit": "date +%N > a; git add a"}, scripts={"prepare": "husky"})
    world.git("config", "--unset", "core.hooksPath")
    for engine in (EDIT, f"git config core.hooksPath /dev/null; {EDIT}"):
        assert changed(world, world.task(engine)) == ["a", "hello.txt"]
    assert setups(world) == 1


def test_a_task_with_another_setup_does_not_get_the_kept_install(world):
    node_project(world)
    world.task(EDIT)
    assert world.task(f"! test -e node_modules && {EDIT}", "--setup", "")["pushed"]


def test_a_setup_that_we_do_not_know_runs_again_once_its_services_have_ended(world):
    service = 'flock -n "$BOX/port" true && { flock "$BOX/port" sleep 600 >/dev/null 2>&1 & }'
    setup = f"{COUNT}; {service} && cp README.md built"
    assert world.task("echo new > README.md", "--setup", setup, "--test", "cat built")["testOutput"] == "new"
    assert setups(world) == 2


@pytest.mark.parametrize(
    ("edited", "folder", "runs"), [("hello.txt", "vendor", 1), ("deps.txt", "vendor", 2), ("hello.txt", "dist", 2)]
)
def test_a_setup_with_inputs_runs_again_only_for_those_or_if_it_builds(world, edited, folder, runs):
    world.commit({"deps.txt": "1"})
    setup = f"{COUNT}; mkdir {folder}; cp deps.txt {folder}"
    world.profile(setupCommand=setup, setupInputs=["deps.txt"], testCommand=f"cmp deps.txt {folder}/deps.txt")
    world.task(f"echo 2 > {edited}")
    assert setups(world) == runs


def test_a_file_that_setup_put_in_a_cache_is_part_of_the_install(world):
    setup, test = (
        "mkdir -p vendor/.cache; echo seed > vendor/.cache/db",
        "grep seed vendor/.cache/db && echo row >> vendor/.cache/db",
    )
    world.profile(setupCommand=setup, setupInputs=["deps.txt"], testCommand=test)
    assert [world.task(EDIT)["status"] for _ in range(2)] == ["completed", "completed"]


@pytest.mark.parametrize(
    ("engine", "test"),
    [
        (r"printf 'a\r\n' > new", "! test -e new || test $(wc -c < new) = 3"),
        ("git config core.fileMode false; echo true > new; chmod +x new", "! test -e new || ./new"),
    ],
    ids=["line ends", "mode"],
)
def test_a_file_has_the_bytes_and_the_mode_that_a_checkout_gives_it(world, engine, test):
    world.commit({".gitattributes": "* text=auto\n"})
    result = world.task(engine, "--test", test, *ONCE, code=None)
    fresh = world.run("sh", "-c", test, cwd=fresh_clone(world, result["branch"]), code=None)
    assert (result["status"] == "completed") == (fresh.code == 0)


def test_a_fixture_that_looks_like_an_install_is_committed_if_added_and_else_named(world):
    engine = "mkdir -p tests/env other; touch tests/env/pyvenv.cfg other/pyvenv.cfg; git add tests"
    result = world.task(engine)
    assert changed(world, result) == ["tests/env/pyvenv.cfg"]
    assert "Not in the commit, as a tool made them: other" in result["summary"]


def test_cargo_keeps_its_build_but_sees_a_source_that_was_moved_into_place(world):
    world.use("cargo")
    source = "#[test]\nfn works() { assert!(%s) }\n"
    manifest = '[package]\nname = "app"\nversion = "0.1.0"\n'
    files = {
        "Cargo.toml": manifest,
        "src/lib.rs": source % "true",
        "bad.rs": source % "false",
        ".gitignore": "target\n",
    }
    publish(world, files, "cargo generate-lockfile")
    test = "test -e target/debug && cargo test --lib"
    result = world.task("cargo test --lib && mv bad.rs src/lib.rs", "--test", test, *ONCE, code=1)
    assert "test works ... FAILED" in result["testOutput"]


REPORTING = 'date +%N > report.xml; mkdir -p __pycache__; touch __pycache__/a.pyc; echo >> "$BOX/runs"'


def test_by_products_of_the_engines_own_test_run_stay_out(world):
    world.profile(testCommand=REPORTING)
    result = world.task(f"{REPORTING}; {EDIT}; git add -A")
    assert changed(world, result) == ["hello.txt"]
    assert "Not in the commit, as the tests make them: report.xml" in result["summary"]


def test_the_base_is_not_run_unless_the_tests_rewrote_a_new_file(world):
    world.profile(testCommand=REPORTING)
    world.task(EDIT)
    assert (world.box / "runs").read_text() == "\n"


def test_a_new_file_that_only_the_new_tests_rewrite_is_work(world):
    world.profile(testCommand="! test -e snapshot || touch snapshot")
    assert changed(world, world.task("echo a > snapshot")) == ["snapshot"]


@pytest.mark.parametrize("then", ["true", "git add -A"])
def test_running_the_install_again_adds_nothing(world, then):
    install = "mkdir -p deps __pycache__; date +%N | tee deps/a install.log __pycache__/a.pyc"
    result = world.task(f"{install}; mkdir env; touch env/pyvenv.cfg env/lib; {EDIT}; {then}", "--setup", install)
    assert changed(world, result) == ["hello.txt"]
    assert "Not in the commit, as setup makes them: deps/a, install.log" in result["summary"]


def test_what_the_engine_adds_to_git_on_purpose_is_committed(world):
    world.commit({".gitignore": ".yarn\n"})
    setup = "mkdir -p .yarn; touch .yarn/state setup.log; test -e deps.lock || echo made > deps.lock"
    patch = r"mkdir .yarn/patches; echo p > .yarn/patches/fix.patch; printf '.yarn/*\n!.yarn/patches\n' > .gitignore"
    result = world.task(f"{patch}; git add .yarn/patches deps.lock", "--setup", setup, "--test", "touch deps.lock")
    assert changed(world, result) == [".gitignore", ".yarn/patches/fix.patch", "deps.lock"]


def test_no_new_link_leads_out_of_the_repository(world):
    links = 'mkdir d; ln -s ../README.md d/in; ln -s ../../x d/out; ln -s "$PWD/README.md" absolute'
    links += "; ln -s .. d/up; ln -s d/up/.. through"
    result = world.task(links, "--test", "test -L d/in && ! test -L d/out && ! test -L absolute")
    assert changed(world, result) == ["d/in", "d/up"]
    assert "links that lead out of the repository: absolute, d/out, through" in result["summary"]
