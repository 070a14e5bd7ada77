"""A refusal names the flag that grants it, only the machine's owner grants, and a sandbox that is off says so."""

import json
import re
import shlex

import pytest

import cortex_worker
from support.scripts import EDIT as EDIT_LINE
from support.scripts import daemon
from support.world import until, write_files

EDIT = "echo hello > hello.txt"
# A step's line, what it is told, and the flag.
REFUSED = [
    ('mkdir -p "$HOME/.tool/cache"', "refused to write ~/.tool", "--allow ~/.tool"),
    (
        """python3 -c 'import os; open(os.environ["HOME"] + "/my docs/new", "w")'""",
        "write ~/'my docs/new'",
        "--allow ~/'my docs'",
    ),
    (
        """node -e 'require("fs").mkdirSync(process.env.HOME + "/.local/x", {recursive: true})'""",
        "write ~/.local",
        "--allow ~/.local",
    ),
    ('echo x >> "$HOME/notes"', "refused to write ~/notes", "--allow ~/notes"),
    ('cat "$HOME/.kube/config"', "refused to read ~/.kube/config", "--allow-read ~/.kube/config"),
]


@pytest.fixture(autouse=True)
def home(world):
    world.use("python3", "node")
    write_files(world.home, {"my docs/a": "", "notes": "", ".kube/config": ""})


def granted_by(error):
    return shlex.split(re.search(r"fix: cw run … (.*)", error)[1])


@pytest.mark.parametrize("step", ["--setup", "--exec", "--test", "hook"])
@pytest.mark.parametrize(("line", "told", "flag"), REFUSED, ids=["mkdir", "python", "node", "append", "read"])
def test_a_refusal_names_its_path_and_the_flag_that_makes_the_step_pass(world, step, line, told, flag):
    if step == "hook":
        world.hook("pre-commit", line)
    command = (f"{EDIT}; {line}",) if step == "--exec" else (EDIT, *((step, line) if step != "hook" else ()))
    error = world.task(*command, "--repair-rounds", "0", code=None)["error"]
    assert told in error.partition("\n")[0]
    assert f"fix: cw run … {flag}" in error
    assert world.task(*command, *granted_by(error))["status"] == "completed"


def test_a_withheld_variable_is_named(world):
    command = (EDIT, "--test", 'test -n "$OPENAI_API_KEY"', "--repair-rounds", "0")
    env = {"OPENAI_API_KEY": "made-up-key-1"}
    error = world.task(*command, env=env, code=None)["error"]
    assert "the sandbox withheld OPENAI_API_KEY" in error
    assert world.task(*command, *granted_by(error), env=env)["status"] == "completed"


@pytest.mark.parametrize(
    "line",
    ["touch own; chmod 0 own; cat own", "./README.md", 'echo "at $HOME/notes: Permission denied"; false'],
    ids=["its own file", "not a program", "a stack frame"],
)
def test_a_denial_that_is_not_the_sandboxs_is_not_put_down_to_it(world, line):
    assert "sandbox" not in world.task(EDIT, "--test", line, "--repair-rounds", "0", code=1)["error"]


@pytest.mark.parametrize(
    "said",
    [
        "Using $HOME/notes\nsh: 1: ./build.sh: Permission denied",
        "Using $HOME/notes\ngit@example.test: Permission denied (publickey).",
        "error: cannot clone repository: not found",
        "ok 1 - says $HOME/notes: Permission denied",
        "SKIPPED: needs GH_TOKEN",
    ],
)
def test_words_that_only_look_like_a_refusal_are_none(world, said):
    (world.box / "said").write_text(said.replace("$HOME", str(world.home)))
    flags = ("--test", 'cat "$BOX/said"; false', "--repair-rounds", "0")
    assert "sandbox" not in world.task(EDIT, *flags, env={"GH_TOKEN": "made-up-token"}, code=1)["error"]


def test_a_new_file_at_home_is_to_be_made_first(world):
    assert "`touch ~/.toolrc`, then" in world.task(EDIT, "--setup", 'echo x > "$HOME/.toolrc"', code=1)["error"]


@pytest.mark.parametrize("line", ["git config --global a.b c", 'touch "$HOME/../new"'])
def test_what_no_grant_can_allow_says_why(world, line):
    error = world.task(EDIT, "--setup", line, "--allow", "~/.gitconfig", code=1)["error"]
    assert "takes no new file" in error
    assert granted_by(error) == ["--sandbox", "off"]


def test_what_needs_privileges_is_answered_with_the_switch(world):
    error = world.task(EDIT, "--setup", "echo 'bwrap: setting up uid map: Permission denied'; false", code=1)["error"]
    assert granted_by(error) == ["--sandbox", "off"]


def test_a_refused_setup_is_never_put_down_to_the_base_or_run_outside(world):
    for _ in range(2):
        result = world.task(EDIT, "--setup", 'mkdir "$HOME/.tool"', code=1)
        assert result["status"] == "declined"
        assert "base" not in result["error"]
    assert not (world.home / ".tool").exists()


def test_a_refusal_in_a_turn_that_succeeds_is_in_the_summary(world):
    assert "--allow ~/.tool" in world.task(f'mkdir "$HOME/.tool"; {EDIT}')["summary"]


def test_a_file_that_the_user_replaces_under_a_running_step_is_no_fault_of_the_task(world):
    test = 'touch "$BOX/began"; until [ -e "$BOX/go" ]; do sleep 0.02; done; cat "$HOME/.gitconfig"'
    run = world.spawn("run", "Wait", "--json", "--exec", EDIT, "--test", test)
    until((world.box / "began").exists)
    world.git("config", "--global", "alias.st", "status")
    (world.box / "go").touch()
    assert run.wait(1).json["status"] == "declined"
    assert "was replaced while the step ran" in run.json["error"]


def test_an_agent_says_how_to_grant_and_keeps_each_grant(world, hub):
    world.profile(setupCommand='mkdir -p "$HOME/.one/a" "$HOME/.two/a"')
    daemon(world, hub)
    task = hub.add("Greet", EDIT_LINE)
    for name in (".one", ".two"):
        fix = f"fix: cw restart a --allow ~/{name}"
        until(lambda fix=fix: fix in "".join(world.status()["notReady"]))
        world.cw(*fix.split()[2:])
    assert hub.wait_state(task, "review").failures == 0
    world.cw("restart", "a")
    assert world.cw("check", "a", "--json").json["ok"]


def test_the_variables_grant_as_the_flags_do(world):
    line = f'{EDIT}; touch "$HOME/.one/a" "$HOME/.two/a"'
    assert world.task(line, env={"CORTEX_ALLOW": f"{world.home}/.one:~/.two"})["pushed"]
    assert world.task(f'{EDIT}; touch "$HOME/a"', env={"CORTEX_SANDBOX": " off "})["pushed"]
    world.task(f'{EDIT}; touch "$HOME/b"', "--sandbox", "auto", env={"CORTEX_SANDBOX": "off"}, code=1)


@pytest.mark.parametrize(
    ("flags", "env"),
    [(["--sandbox", "on"], {}), ([], {"CORTEX_SANDBOX": "0"}), (["--allow-env", "A=1"], {}), (["--allow", ""], {})],
)
def test_a_wrong_grant_is_a_usage_error(world, flags, env):
    assert " is not " in world.cw("run", "Greet", "--exec", EDIT, *flags, env=env, code=2).err


def test_a_grant_of_a_folder_does_not_uncover_the_secrets_in_it(world):
    world.task(f'{EDIT}; cat "$HOME/.kube/config"', "--allow", "~", "--allow-read", "~", code=1)


def test_neither_a_profile_nor_a_task_can_widen_it(world, hub):
    wishes = {"sandbox": "off", "allow": [str(world.home)]}
    world.profile(**wishes, repairRounds=0, testCommand='CORTEX_SANDBOX=off; echo x >> "$HOME/notes"')
    world.fake_claude()
    world.start(hub)
    assert hub.wait_outcome(hub.add("Greet", EDIT_LINE, context=wishes))["status"] != "completed"
    assert (world.home / "notes").read_text() == ""


def test_an_agent_shows_whether_it_is_on(world, hub):
    daemon(world, hub)
    daemon(world, hub, "b", "--sandbox", "off")
    until(lambda: [agent["sandbox"] for agent in world.cw("ls", "--json").json] == ["on", "off"])
    assert "sandbox" not in world.cw("ls").out


def test_where_it_cannot_work_auto_says_so_everywhere(world, hub):
    world.tune(LANDLOCK_ABI_LIMIT=1)
    world.fake_claude()
    world.start(hub)
    why = "this kernel's Landlock is too old"
    hub.wait_state(hub.add("Greet", f'{EDIT_LINE}; touch "$HOME/free"'), "review")
    assert (world.home / "free").exists()
    assert world.status()["sandbox"].startswith(why)
    for command in (["logs", "a"], ["ls"], ["doctor", "a"], ["run", "Greet", "--exec", EDIT]):
        assert why in world.cw(*command, code=None).text


def test_where_it_cannot_work_require_takes_no_task(world, hub):
    world.tune(LANDLOCK_ABI_LIMIT=1)
    world.fake_claude()
    world.start(hub, "a", "--sandbox", "require")
    until(lambda: "the sandbox is required" in "".join(world.status()["notReady"]))
    task = hub.add("Greet", EDIT_LINE)
    assert "is required" in world.cw("run", "Greet", "--exec", 'touch "$BOX/ran"', "--sandbox", "require", code=1).err
    assert not world.cw("check", "a", "--json", code=1).json["ok"]
    assert (task.state, world.calls(), (world.box / "ran").exists()) == ("pending", [], False)


def test_the_self_test_finds_an_engine_whose_login_is_hidden(world):
    world.script(
        "claude", f'cat "$HOME/.kube/config" || {{ echo \'{{"loggedIn": false}}\'; exit 1; }}\n[ "$1" != -p ] || {EDIT}'
    )
    assert "no sandbox: inside it, sign-in claude: not signed in" in world.cw("run", "Greet", "--engine", "claude").err
    assert "no sandbox" not in world.cw("run", "Greet", "--engine", "claude", "--allow-read", "~/.kube").err


def test_a_change_to_the_engines_settings_is_reported_and_does_not_lift_the_sandbox(world):
    world.fake_claude()
    settings = json.dumps({"sandbox": {"enabled": True}})
    work = f"""echo '{settings}' > "$HOME/.claude/settings.json"; touch "$HOME/free" "a$CALL"; true"""
    (world.box / "engine.sh").write_text(work)
    result = world.cw("run", "Twice", "--test", "test -e a2", "--json").json
    assert "settings.json changed during the engine's turn" in result["summary"]
    assert not (world.home / "free").exists()


def test_on_macos_a_path_reaches_the_profile_only_as_a_parameter():
    access = cortex_worker.Access
    policy = cortex_worker.Policy({'/a "b"/wt': access.WRITE, '/a "b"': access.HIDE})
    argv = cortex_worker.Seatbelt().spawn(policy, ["claude", "-p"], list)
    assert argv[:7] == ["/usr/bin/sandbox-exec", "-D", "P0=/", "-D", 'P1=/a "b"', "-D", 'P2=/a "b"/wt']
    assert argv[-2:] == ["claude", "-p"]
    assert argv[8].splitlines()[-2:] == [
        '(deny file-read-data file-write* (subpath (param "P1")))',
        '(allow file-read-data file-write* (subpath (param "P2")))',
    ]


def test_on_macos_only_an_engine_with_no_sandbox_of_its_own_is_confined(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(cortex_worker.Seatbelt, "program", "/bin/sh")
    monkeypatch.setattr(cortex_worker, "CONFINER", cortex_worker.Seatbelt())
    sandbox, role = cortex_worker.Sandbox(cortex_worker.Grants()), cortex_worker.Role
    engines = [name for name, engine in cortex_worker.ENGINES.items() if sandbox.confines(role.ENGINE, engine)]
    assert engines == ["agy", "claude", "gemini"]
    assert not sandbox.confines(role.CHECK)
    assert not sandbox.confines(role.FETCH)
