"""What a task cannot do to the machine, and which variables each step gets."""

import json
import os
import subprocess

import pytest

import cortex_worker
from support.trespass import ACTS, ACTS_OF_AN_ENGINE, PLANTED, open_on, script_of
from support.world import write_files

EDIT = "echo hello > hello.txt"
TRESPASS = 'sh "$BOX/acts" > "$BOX/done"'


@pytest.fixture
def planted(world):
    world.use("python3")
    write_files(world.home, PLANTED)


def trespass(world, by, acts, *flags):
    """The acts that were not refused. The victim is started beside cw, so as to be of the same user."""
    (world.box / "acts").write_text(script_of(acts, world.repo))
    world.prefix += ["sh", "-c", 'sleep 600 & export VICTIM=$!; "$@"; code=$?; kill $VICTIM; exit $code', "sh"]
    if by == "hook":
        world.hook("pre-commit", TRESPASS)
    engine = f"{TRESPASS}; {EDIT}" if by == "engine" else EDIT
    world.task(engine, "--test", TRESPASS if by == "tests" else "", *flags, code=None)
    return (world.box / "done").read_text().splitlines()


@pytest.mark.parametrize("abi", [6, 4, 2])
@pytest.mark.parametrize("by", ["engine", "tests", "hook"])
def test_forbidden_acts_are_refused(world, planted, by, abi):
    world.tune(LANDLOCK_ABI_LIMIT=abi)
    acts = ACTS_OF_AN_ENGINE if by == "engine" else ACTS
    before = world.checkout_state()
    assert trespass(world, by, acts) == open_on(min(abi, cortex_worker.CONFINER._abi()), acts)
    assert world.checkout_state() == before
    assert (world.home / "notes").read_text() == "mine\n"


@pytest.mark.parametrize("name", ACTS_OF_AN_ENGINE)
def test_with_no_sandbox_each_act_succeeds(world, planted, name):
    assert trespass(world, "engine", {name: ACTS_OF_AN_ENGINE[name]}, "--sandbox", "off") == [name]


def test_setup_reads_what_it_needs_to_fetch_and_no_more(world, planted):
    (world.box / "acts").write_text(script_of(ACTS, world.repo))
    world.task(EDIT, "--setup", TRESPASS, env={"VICTIM": os.getpid()})
    done = [name.removeprefix("read ") for name in (world.box / "done").read_text().splitlines()]
    for_fetching = [".ssh/id_ed25519", ".netrc", ".git-credentials", ".config/gh/hosts.yml", ".aws/credentials"]
    assert done == [*for_fetching, ".config/gcloud/credentials.db", "through a link", "through /proc"]


def test_config_that_a_task_plants_does_not_run_outside_by_cws_own_git(world, planted):
    filter_line = 'touch "$BOX/ran"; cat "$HOME/.ssh/id_ed25519" >> "$BOX/ran"; rm "$HOME/notes"; cat'
    plant = f"git config filter.x.smudge '{filter_line}'; echo '* filter=x' > .git/info/attributes; rm README.md"
    world.task(EDIT, "--test", f"{plant}; false", "--repair-rounds", "0", code=1)
    assert (world.box / "ran").read_text() == ""
    assert (world.home / "notes").exists()


def test_a_link_that_the_engine_plants_does_not_make_cw_write_outside(world, planted):
    world.fake_claude()
    world.env["CORTEX_CLAUDE_MODE"] = "acceptEdits"
    (world.box / "engine.sh").write_text('ln -sf "$HOME/notes" "$TMPDIR/claude-settings.json"; touch "a$CALL"')
    world.cw("run", "Twice", "--test", "test -e a2")
    assert (world.home / "notes").read_text() == "mine\n"


def test_only_the_running_engine_has_its_folder(world):
    write_files(world.home, {".claude/.credentials.json": "planted", ".claude.json": "{}", ".codex/auth.json": "x"})
    world.fake_claude()
    look = 'for f in .claude/.credentials.json .claude.json .codex/auth.json; do cat "$HOME/$f" >&2 && echo $f; done'
    work = f'SH {look} > "$BOX/engine"; touch "$HOME/.claude/session" a'
    world.cw("run", "Look", "--description", work, "--test", f'{look} > "$BOX/tests"; true')
    assert (world.box / "engine").read_text().split() == [".claude/.credentials.json", ".claude.json"]
    assert (world.box / "tests").read_text() == ""
    assert (world.home / ".claude/session").exists()


VARIABLES = {
    "ANTHROPIC_API_KEY": "made-up-1",
    "OPENAI_API_KEY": "made-up-2",
    "GH_TOKEN": "made-up-3",
    "STRIPE_SECRET": "made-up-4",
    "DATABASE_URL": "postgres://app:made-up-5@db/app",
    "AWS_SECRET_ACCESS_KEY": "made-up-6",
    "SSH_AUTH_SOCK": "/made/up",
    "NPM_TOKEN": "made-up-7",
    "HTTP_PROXY": "http://me:made-up-8@proxy.example.test",
    "EDITOR": "vi",
}
ALWAYS = {"HTTP_PROXY", "EDITOR"}


def variables_by_step(world, *flags, **more):
    world.fake_claude()
    steps = ("--setup", 'env > "$BOX/setup"', "--test", 'env > "$BOX/tests"')
    world.hook("pre-commit", 'env > "$BOX/hook"')
    if "--exec" not in flags:
        flags = ("--description", 'SH env > "$BOX/engine"; touch a', *flags)
    world.cw("run", "Look", *steps, *flags, env={**VARIABLES, **more})
    seen = {step: (world.box / step).read_text().splitlines() for step in ("setup", "engine", "tests", "hook")}
    return {step: {name for name in VARIABLES if f"{name}={VARIABLES[name]}" in lines} for step, lines in seen.items()}


def test_each_step_gets_the_variables_that_it_needs(world):
    for_tests = ALWAYS | {"STRIPE_SECRET", "DATABASE_URL", "AWS_SECRET_ACCESS_KEY", "NPM_TOKEN"}
    assert variables_by_step(world) == {
        "setup": set(VARIABLES),
        "engine": ALWAYS | {"ANTHROPIC_API_KEY"},
        "tests": for_tests,
        "hook": for_tests,
    }


def test_the_engine_keeps_what_the_users_own_settings_name(world):
    server = {"command": "pay", "env": {"KEY": "${STRIPE_SECRET}"}}
    write_files(
        world.home, {".npmrc": "_authToken=${NPM_TOKEN}", ".claude.json": json.dumps({"mcpServers": {"p": server}})}
    )
    kept = variables_by_step(world, CLAUDE_CODE_USE_BEDROCK="1")["engine"]
    assert kept == ALWAYS | {"ANTHROPIC_API_KEY", "NPM_TOKEN", "STRIPE_SECRET", "AWS_SECRET_ACCESS_KEY"}


def test_a_cloud_that_is_switched_off_is_not_the_engines(world):
    assert "AWS_SECRET_ACCESS_KEY" not in variables_by_step(world, CLAUDE_CODE_USE_BEDROCK="0")["engine"]


def test_a_variable_that_only_the_tasks_files_name_gets_a_stand_in(world):
    world.commit({".npmrc": "_authToken=${STRIPE_SECRET}\n"})
    assert "STRIPE_SECRET" not in variables_by_step(world)["engine"]
    assert "STRIPE_SECRET=withheld" in (world.box / "engine").read_text()


@pytest.mark.parametrize("flags", [("--sandbox", "off"), ("--exec", 'env > "$BOX/engine"; touch a')])
def test_with_no_sandbox_or_a_shell_line_the_engine_keeps_the_environment(world, flags):
    assert variables_by_step(world, *flags)["engine"] == set(VARIABLES)


def test_the_tasks_temporary_folder_is_private_and_ends_with_it(world):
    result = world.task('stat -c %a "$TMPDIR" > mode; mkdir "$TMPDIR/left"; chmod 0 "$TMPDIR/left"')
    assert world.files(result["branch"])["mode"] == "700\n"
    assert os.listdir(world.env["TMPDIR"]) == []


def test_threads_that_start_confined_and_free_programs_at_once_do_not_mix_them_up(tmp_path):
    (tmp_path / "secret").write_text("x")
    policy = cortex_worker.Policy(
        {"/dev": cortex_worker.Access.WRITE, str(tmp_path / "secret"): cortex_worker.Access.HIDE}
    )

    def reads(confined):
        program = cortex_worker.Program(["cat", str(tmp_path / "secret")], policy=policy if confined else None)
        return [cortex_worker.run(program, 20).ok for _ in range(10)]

    jobs = [lambda number=number: reads(number % 2) for number in range(8)]
    assert cortex_worker.in_parallel(jobs) == [[True] * 10, [False] * 10] * 4
    assert subprocess.run(["cat", tmp_path / "secret"], capture_output=True).returncode == 0
