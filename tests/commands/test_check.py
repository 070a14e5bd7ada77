"""`cw check` and readiness, on small real projects with the real tools."""

import json
import os
import pty
import signal
import sys

import pytest

from support.projects import PROJECTS, publish
from support.scripts import EDIT
from support.world import PRODUCT, until, write_files


def findings(world, *flags, code=0, **options):
    """By name; of several with one name, the last."""
    if not (world.bin / "claude").exists():
        world.fake_claude()
    return {
        found["name"]: found for found in world.cw("check", "--json", *flags, code=code, **options).json["findings"]
    }


@pytest.mark.parametrize("tool", PROJECTS)
def test_a_real_project_with_its_tool_present_and_missing(world, tool):
    files, lock, setup, test = PROJECTS[tool]
    world.use(tool)
    publish(world, {**files, ".cortex/project-profile.json": json.dumps({"worker": {"testCommand": test}})}, lock)
    before = world.checkout_state()
    found = findings(world)
    assert found[tool]["level"] == "ok"
    assert found["setup"]["detail"].startswith(f"{setup} passed")
    assert found["tests"]["level"] == "ok"
    assert world.checkout_state() == before
    assert len(world.git("worktree", "list").splitlines()) == 1
    (world.bin / tool).unlink()
    found = findings(world, code=1)
    assert found[tool]["level"] == "fail"
    assert tool in found[tool]["fix"]
    assert "setup" not in found


@pytest.mark.parametrize(
    "files, tool, version, level",
    [
        ({"package.json": '{"engines": {"node": "^18 || >=22.1"}}'}, "node", "v20.1.0", "fail"),
        ({"package.json": '{"engines": {"node": "^18 || >=22.1"}}'}, "node", "v22.1.0", "ok"),
        ({"package.json": "{}"}, "node", "v18.0.0", "fail"),
        ({"package.json": '{"engines": {"node": "latest"}}'}, "node", "v22.0.0", "warn"),
        ({"package.json": "{}", ".nvmrc": "lts/iron", ".node-version": "\ufeffv24.1.0\r\n"}, "node", "v22.0.0", "warn"),
        ({"package.json": '{"packageManager": "pnpm@9.1.0+sha512.abc"}'}, "pnpm", "8.0.0", "fail"),
        ({"package.json": '{"packageManager": "yarn@4.1.0"}'}, "yarn", "1.22.0", "fail"),
        ({"pyproject.toml": 'requires-python = ">= 3.10, <4"'}, "python3", "Python 3.9.1", "fail"),
        ({"pyproject.toml": "requires-python = '>3.10'"}, "python3", "Python 3.10.2", "ok"),
        ({"pyproject.toml": 'requires-python = "~=3.10"'}, "python3", "Python 3.12.0", "ok"),
        ({".python-version": "3.12.1"}, "python3", "Python 3.11.0", "warn"),
        ({"go.mod": "module a\r\ngo 1.22\r\n"}, "go", "go version go1.21.5 linux/amd64", "fail"),
        ({"Cargo.toml": 'rust-version = "1.80"'}, "cargo", "cargo 1.79.0 (abc)", "fail"),
    ],
)
def test_versions(world, files, tool, version, level):
    world.script("node", "echo v22.0.0")
    world.script(tool, f"echo '{version}'")
    write_files(world.repo, files)
    assert findings(world, code=int(level == "fail"))[tool]["level"] == level


@pytest.mark.parametrize(
    "files, tool",
    [
        (
            {
                ".husky/pre-commit": "npm run lint",
                "scripts/up.mjs": "spawn('docker', [])",
                "package.json": '{"scripts": {"lint": "pnpm db:up", "db:up": "node scripts/up.mjs"}}',
            },
            "docker",
        ),
        ({"lefthook.yml": "run: python3 check.py"}, "python3"),
        ({"package.json": '{"simple-git-hooks": {"pre-push": "docker compose up"}}'}, "docker"),
        ({".cortex/project-profile.json": '{"worker": {"requires": ["terraform"]}}'}, "terraform"),
        ({".gitattributes": "*.psd filter=lfs"}, "git-lfs"),
        ({"poetry.lock": ""}, "poetry"),
        ({"package.json": "{}", "bun.lockb": ""}, "bun"),
        ({".pre-commit-config.yaml": "", ".git/hooks/pre-commit": "# by pre-commit"}, "pre-commit"),
    ],
)
def test_where_a_need_comes_from(world, files, tool):
    write_files(world.repo, files)
    assert findings(world, code=1)[tool]["level"] == "fail"


def test_requires_replaces_what_the_hooks_call(world):
    publish(
        world, {".githooks/pre-push": "docker build .", ".cortex/project-profile.json": '{"worker": {"requires": []}}'}
    )
    assert "a git hook calls docker" in findings(world)["note"]["detail"]


@pytest.mark.parametrize(
    "lock, flag", [("# yarn lockfile v1\n", "--frozen-lockfile"), ("__metadata:\n", "--immutable")]
)
def test_yarns_install_fits_its_lockfile(world, lock, flag):
    for tool in ("node", "yarn"):
        world.script(tool, "echo 22.0.0")
    publish(world, {"package.json": "{}", "yarn.lock": lock})
    assert findings(world)["setup"]["detail"].startswith(f"yarn install {flag}")


def test_docker_must_be_running(world):
    world.profile(requires=["docker"])
    world.script("docker", '[ "$1" = --version ] && echo 27.0.1 || { echo permission denied >&2; exit 1; }')
    assert "usermod" in findings(world, code=1)["docker"]["fix"]


def test_without_a_test_command_it_prints_the_lines_to_add(world):
    world.fake_claude()
    said = world.cw("check").out
    assert "! tests — no test command is set" in said
    assert '"testCommand": "YOUR COMMAND"' in said
    assert "is ready" in said


def test_installs_need_consent(world):
    world.script("node", "echo v22.0.0")
    world.script(
        "npm",
        f'echo "$@" > "$BOX/installed"; echo "echo 9.1.0" > {world.bin}/pnpm; sed -i "1i#!/bin/sh" {world.bin}/pnpm;'
        f"chmod +x {world.bin}/pnpm",
    )
    write_files(world.repo, {"package.json": '{"packageManager": "pnpm@9.1.0"}'})
    findings(world, code=1, input="y\n")
    assert not (world.box / "installed").exists()
    assert findings(world, "-y")["pnpm"]["level"] == "ok"
    assert (world.box / "installed").read_text() == "install -g pnpm@9.1.0\n"


def test_the_question_is_asked_on_the_terminal_and_not_on_stdin(world):
    world.script("npm", 'echo "$@" > "$BOX/installed"')
    pid, terminal = pty.fork()
    if not pid:
        os.chdir(world.repo)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.execve(sys.executable, [sys.executable, str(PRODUCT), "check", "--engines", "codex"], world.env)
    seen = b""
    while b"[Y/n]" not in seen:
        seen += os.read(terminal, 4096)
    os.write(terminal, b"\n")
    os.waitpid(pid, 0)
    os.close(terminal)
    assert (world.box / "installed").read_text() == "install -g @openai/codex\n"


def test_a_failing_rehearsal_shows_its_end_without_the_key(world):
    world.profile(testCommand="seq 100; env; exit 4")
    found = findings(world, code=1, env={"CORTEX_API_KEY": "key-0123456789", "COPY": "Bearer key-0123456789"})["tests"]
    assert "(exit 4)" in found["detail"]
    assert "CORTEX_API_KEY" not in found["detail"]
    assert "COPY" not in found["detail"]


def test_if_changed_repeats_the_rehearsal_for_new_inputs_and_new_tools(world):
    world.script("node", "echo v22.0.0")
    publish(world, {"package.json": "{}"})
    env = {"CORTEX_TEST_CMD": "true"}
    assert "tests" in findings(world, "--if-changed", env=env)
    publish(world, {"other.txt": ""})
    assert "skipped" in findings(world, "--if-changed", env=env)["rehearsal"]["detail"]
    publish(world, {"package.json": "{ }"})
    assert "tests" in findings(world, "--if-changed", env=env)
    world.script("node", "echo v22.0.1")
    assert "tests" in findings(world, "--if-changed", env=env)


def test_an_interrupted_check_cleans_up(world):
    world.fake_claude()
    check = world.spawn("check", env={"CORTEX_TEST_CMD": "echo live; sleep 600"}).wait_for(" live\n")
    check.signal(signal.SIGINT)
    check.wait(130)
    assert not world.processes()
    assert len(world.git("worktree", "list").splitlines()) == 1


@pytest.mark.parametrize(
    "text, message",
    [
        ('{"worker": {\n"testComand": "x"}}', 'line 2: "testComand" is not a profile key; did you mean "testCommand"?'),
        ('{"worker": {"test_command": "x"}}', 'did you mean "testCommand"?'),
        ('{"Worker": {}}', 'did you mean "worker"?'),
        ('{"testCommand": "x"}', 'belongs inside "worker"'),
        ('{"worker": {"parallelTests": "true"}}', "must be true or false"),
        ('{"worker": {"copy": ["../secret"]}}', "must be a list of paths inside the repository"),
        ('{"worker": {"copy": ".env"}}', "must be a list of paths"),
        ('{"worker": {"testCommand": "a", "testCommand": "b"}}', "is given twice"),
        (" " * 300_000, "larger than the limit of 256 KiB"),
        ('{"a":' * 200 + "1" + "}" * 200, "nested more than 100 levels"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_profile_is_named_with_its_cause(world, text, message):
    write_files(world.repo, {".cortex/project-profile.json": text})
    assert message in findings(world, code=1)["profile"]["detail"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_as_windows_saves_it(world, encoding):
    text = '{\r\n "name": "x",\r\n "worker": {"testCommand": " echo đã chạy ", "colour": 1}\r\n}\r\n'
    world.commit({".cortex/project-profile.json": text.encode(encoding)})
    result = world.task("touch a")
    assert result["testOutput"] == "đã chạy"
    assert '"colour" is ignored' in result["summary"]


@pytest.fixture
def watchful(world):
    world.tune(READINESS_EVERY_S=0.2, TICK_S=0.05, PROBE_TIMEOUT_S=1.5)
    world.fake_claude()


def test_a_machine_that_is_not_ready_declines_as_busy_and_recovers(world, hub, watchful):
    world.profile(requires=["terraform"])
    world.script("go", "sleep 0.7; echo 1.22")  # so that the offer comes during the first check
    write_files(world.repo, {"go.mod": ""})
    task = hub.add("Greet", EDIT)
    world.start(hub)
    assert hub.wait_outcome(task)["reason"] == "busy"
    listed = world.cw("ls").out
    assert ", not ready" in listed
    assert "terraform: not found" in listed
    assert task.attempt == 1
    world.script("terraform", "true")
    assert hub.wait_state(task, "review").failures == 0
    assert "not ready" not in world.cw("ls").out


def test_readiness_covers_sign_in(world, hub, watchful):
    world.start(hub)
    (world.box / "logged-out").touch()
    hub.wait(lambda: hub.agents["a"].said_busy and not hub.agents["a"].engines)
    assert "run `claude` and sign in" in world.cw("status", "a").out
    (world.box / "logged-out").unlink()
    hub.wait_state(hub.add("Greet", EDIT), "review")


def test_a_probe_that_hangs_is_a_problem(world, hub, watchful):
    write_files(world.repo, {"go.mod": ""})
    world.script("go", "sleep 600")
    world.start(hub)
    until(lambda: "go: does not work: no answer within" in world.cw("ls").out)


def test_root_with_skipped_permissions_is_not_ready(world, hub, watchful):
    if os.geteuid():
        pytest.skip("only root is refused")
    world.start(hub, env={"CORTEX_CLAUDE_MODE": "bypassPermissions"})
    until(lambda: "IS_SANDBOX=1" in world.cw("ls").out)


def test_readiness_can_be_turned_off(world, hub, watchful):
    world.profile(requires=["terraform"])
    world.start(hub, env={"CORTEX_SKIP_READINESS": "1"})
    assert hub.wait_outcome(hub.add("Greet", EDIT))["status"] == "completed"


def test_a_signing_key_that_does_not_work_is_found_before_a_task(world):
    world.git("config", "commit.gpgsign", "true")
    assert "commit.gpgsign" in findings(world, code=1)["rehearsal"]["fix"]


def test_an_agent_that_has_never_started_can_be_checked(world):
    assert findings(world, env={"CORTEX_AGENT_ID": "new-box"})["git"]["level"] == "ok"
