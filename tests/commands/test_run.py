"""`cw run`: one task with no hub."""

import re
import signal

import pytest

from support.world import until

EDIT = "echo hello > hello.txt"


def test_a_task_becomes_one_commit_on_a_new_branch_of_the_origin(world):
    before = world.checkout_state()
    done = world.cw("run", "Add a greeting", "--exec", EDIT, "--test", "test -f hello.txt")
    (branch,) = set(world.branches()) - {"main"}
    key = re.fullmatch(r"cx/(run-\w{6})-add-a-greeting", branch)[1]
    assert world.files(branch) == {"README.md": "# App\n", "hello.txt": "hello\n"}
    assert world.log(branch) == [f"{key}: Add a greeting", "Initial commit"]
    assert "Cortex-Task: task_" in world.git("log", "-1", "--format=%B", f"origin/{branch}")
    assert re.search(rf"branch: {branch}\ncommit: {world.git('rev-parse', f'origin/{branch}')[:12]}", done.out)
    for step in ("workspace", "engine", "tests", "commit", "push"):
        assert re.search(rf"(?m)^{step} +\d+\.\d s$", done.out), done.out
    assert world.checkout_state() == before
    assert world.git("branch", "--format=%(refname:short)") == "main"


def test_each_run_gets_its_own_branch(world):
    assert world.task(EDIT)["branch"] != world.task(EDIT)["branch"]


@pytest.mark.parametrize(
    "title, ending",
    [
        ("Sửa lỗi đăng nhập", "-sua-loi-dang-nhap"),
        ("Größe ändern: Øl, Łódź, œuf, ışık", "-grosse-andern-ol-lodz-oeuf-isik"),
        ("$(touch pwned); --force ../..", "-touch-pwned-force"),
        ("日本語", ""),
    ],
)
def test_the_slug_is_in_plain_letters(world, title, ending):
    assert re.fullmatch(rf"cx/run-\w{{6}}{ending}", world.task(EDIT, title=title)["branch"])


@pytest.mark.parametrize("origin", [True, False])
def test_without_a_push_the_result_is_a_local_branch(world, origin):
    if not origin:
        world.git("remote", "remove", "origin")
    result = world.task(EDIT, *["--no-push"] * origin)
    assert world.git("show", f"{result['branch']}:hello.txt") == "hello"
    assert (result["pushed"], world.branches()) == (False, ["main"])
    world.git("checkout", result["branch"])  # no worktree of ours holds it


def test_no_push_builds_on_a_local_branch_without_moving_it(world):
    world.git("checkout", "-b", "mine")
    (world.repo / "mine.txt").write_text("mine")
    world.git("add", ".")
    world.git("commit", "-m", "Mine")
    before = world.checkout_state()
    result = world.task(EDIT, "--no-push", "--branch", "mine")
    assert world.git("ls-tree", "--name-only", result["branch"]).split() == ["README.md", "hello.txt", "mine.txt"]
    assert world.checkout_state() == before


def test_the_prompt_arrives_on_stdin_uncut(world):
    text = 'Tiếng Việt ✓ "quotes" & %PATH% `ticks`\n' * 3000
    result = world.task("cat > prompt.txt", "--description-file", "-", input="\ufeff" + text.replace("\n", "\r\n"))
    assert text in world.files(result["branch"])["prompt.txt"]


def test_setup_engine_and_tests_know_their_task(world):
    line = 'echo "$CORTEX_TASK_AGENT $CORTEX_TASK_ID $CORTEX_TASK_KEY" >> "$BOX/seen"'
    result = world.task(f"{line}; {EDIT}", "--setup", line, "--test", line)
    seen = (world.box / "seen").read_text().splitlines()
    assert len(seen) == 4  # setup runs again for the commit
    assert len(set(seen)) == 1
    assert seen[0].split()[1:] == [result["taskId"], result["key"]]


def test_a_command_is_the_tasks_else_the_variables_else_the_profiles(world):
    world.profile(testCommand="echo profile", setupCommand='echo profile > "$BOX/setup"')
    env = {"CORTEX_TEST_CMD": "echo variable", "CORTEX_SETUP_CMD": 'echo variable > "$BOX/setup"'}
    flags = ("--test", "echo task", "--setup", 'echo task > "$BOX/setup"')
    for expected, given, variables in (("profile", (), {}), ("variable", (), env), ("task", flags, env)):
        assert world.task(EDIT, *given, env=variables)["testOutput"] == expected
        assert (world.box / "setup").read_text() == f"{expected}\n"


def test_failing_tests_fail_the_run_and_keep_the_work(world):
    result = world.task(EDIT, "--test", "echo 3 failed; exit 3", code=1)
    assert (result["status"], result["testOutput"]) == ("failed", "3 failed")
    assert result["error"].startswith("tests failed (exit 3)")
    assert "hello.txt" in world.files(result["branch"])


def test_no_changes_is_a_failure_with_the_engines_last_words(world):
    result = world.task("echo Which file do you mean?", code=1)
    assert result["error"] == "no changes: Which file do you mean?"
    assert world.branches() == ["main"]


def test_a_failing_setup_stops_before_the_engine(world):
    result = world.task('touch "$BOX/ran"', "--setup", "echo no such package; exit 7", code=1)
    assert "setup failed (exit 7)" in result["error"]
    assert "no such package" in result["error"]
    assert not (world.box / "ran").exists()


def test_ctrl_c_saves_the_work(world):
    run = world.spawn("run", "Slow", "--json", "--exec", f'{EDIT}; touch "$BOX/began"; sleep 600')
    until((world.box / "began").exists)
    run.signal(signal.SIGINT)
    result = run.wait(130).json
    assert world.files(result["branch"])["hello.txt"] == "hello\n"
    assert world.processes() == {}


@pytest.mark.parametrize("flags", [(), ("--no-push",)])
def test_the_next_run_saves_the_work_of_one_that_was_killed(world, flags):
    run = world.spawn("run", "Slow", *flags, "--exec", f'{EDIT}; touch "$BOX/began"; sleep 600')
    until((world.box / "began").exists)
    run.kill()
    assert "interrupted task" in world.cw("ls").out
    assert "saved the work" in world.cw("run", "Next", "--exec", "echo 2 > two.txt").err
    if flags:
        assert world.git("show", world.git("branch", "--list", "cx/*-slow").strip() + ":hello.txt") == "hello"
    else:
        (kept,) = [branch for branch in world.branches() if branch.startswith("cx-kept/")]
        assert set(world.files(kept)) == {"README.md", "hello.txt"}
    assert world.processes() == {}


def test_runs_at_once_get_a_slot_each(world):
    wait = 'touch "$BOX/$CORTEX_TASK_KEY"; until [ "$(ls "$BOX" | grep -c run-)" = 3 ]; do sleep 0.05; done'
    runs = [world.spawn("run", "Together", "--json", "--exec", f"{wait}; pwd > where") for _ in range(3)]
    assert len({world.files(run.wait().json["branch"])["where"] for run in runs}) == 3


def test_the_worker_home_can_be_moved(world):
    result = world.task("pwd > where", env={"CORTEX_WORKER_HOME": world.root / "else where"})
    assert world.files(result["branch"])["where"].startswith(f"{world.root}/else where/")
    assert not (world.home / ".cortex").exists()


def test_a_url_needs_no_clone(world):
    result = world.task(EDIT, "--repo", f"file://{world.origin}", cwd=world.home)
    assert "hello.txt" in world.files(result["branch"])


def test_without_a_git_identity_the_commit_is_the_workers(world):
    (world.home / ".gitconfig").write_text("")
    assert world.git("log", "-1", "--format=%an <%ae>", world.task(EDIT)["commit"]) == (
        "Cortex Worker <cortex-worker@localhost>"
    )


@pytest.mark.parametrize(
    "flags, message",
    [
        (("--base", "nowhere"), "the base branch nowhere does not exist"),
        (("--branch", "main"), "is its base branch"),
        (("--branch=--force",), "not a usable branch name"),
        (("--base", "a..b"), "not a usable branch name"),
        (("--description-file", "missing.md"), "No such file or directory: missing.md"),
        (("--repo", "/"), "not a git repository"),
    ],
)
def test_bad_input_gets_one_clear_message(world, flags, message):
    assert message in world.cw("run", "Task", "--exec", EDIT, *flags, code=1).err
    assert (world.branches(), world.log()) == (["main"], ["Initial commit"])


def test_an_unreachable_origin_is_named(world):
    world.tune(FETCH_WAITS_S=[])
    world.git("remote", "set-url", "origin", "http://user:hunter2hunter2@127.0.0.1:1/app.git")
    failed = world.cw("run", "Task", "--exec", EDIT, code=1)
    assert "cannot fetch from origin" in failed.err
    assert "fix:" in failed.err
    assert "hunter2" not in failed.text


def test_missing_git_and_missing_engines_are_named(world):
    assert "git is not installed" in world.cw("run", "Task", env={"PATH": world.bin}, code=1).err
    assert "no engine is installed" in world.cw("run", "Task", code=1).err


def test_a_failed_exec_is_explained_by_the_end_of_its_output(world):
    assert "the cause" in world.task("seq 100000; echo the cause; exit 1", title="T", code=1)["error"]


def test_text_survives_a_locale_that_is_not_utf8(world):
    result = world.task(r"touch 'Việt'; printf '✓ Tiếng Việt \377'", title="Sửa", env={"LC_ALL": "C"})
    assert result["summary"].startswith("✓ Tiếng Việt \ufffd")
    assert "Việt" in world.files(result["branch"])


def test_it_says_when_nothing_was_tested(world):
    assert "tests:  none were run" in world.cw("run", "Task", "--exec", EDIT).out
