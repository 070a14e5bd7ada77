"""What the user has set for an engine is never widened."""

import json

import pytest

from support.world import write_files

FULL = ["--sandbox", "danger-full-access"]
OURS = ["--sandbox", "workspace-write"]
FAKE = """case $* in *json*) ;; *) exit ;; esac
printf '%s\\n' "$@" > "$BOX/args"; touch a; grep NoNewPrivs /proc/self/status > "$BOX/bound"; exit 0"""


def run_fake(world, engine, *flags, **env):
    """Its arguments, and whether it ran inside cw's sandbox."""
    world.script(engine, FAKE)
    world.cw("run", "Greet", "--engine", engine, *flags, env=env)
    return (world.box / "args").read_text().splitlines(), (world.box / "bound").read_text().split()[1] == "1"


@pytest.mark.parametrize(
    ("config", "args", "mode", "is_confined"),
    [
        ("", "", FULL, True),
        ('# sandbox_mode = "read-only"\n[profiles.idle]\nsandbox_mode = "read-only"', "", FULL, True),
        ('sandbox_mode = "danger-full-access"', "", [], True),
        ('sandbox_mode = "read-only"', "", [], False),
        ('default_permissions = "mine"', "", [], False),
        ('profile = "p"\n[profiles.p]\nsandbox_mode = "read-only"', "", [], False),
        ('[profiles.p]\nsandbox_mode = "read-only"', "--profile p", [], False),
        ("", "-s read-only", [], False),
        ("[sandbox_workspace_write]\nnetwork_access = false", "", OURS, False),
    ],
)
def test_codex_keeps_the_sandbox_that_the_user_chose(world, config, args, mode, is_confined):
    write_files(world.home, {".codex/config.toml": config})
    given, was_confined = run_fake(world, "codex", CORTEX_CODEX_ARGS=args)
    assert (given[given.index("--sandbox") :][:2] if "--sandbox" in given else []) == mode
    assert not [word for word in given if "network_access" in word]
    assert was_confined == is_confined


def test_codex_keeps_the_users_own_rules_for_mcp_tools(world):
    config = '[mcp_servers.db]\ncommand = "db"\ndisabled_tools = ["drop"]\ndefault_tools_approval_mode = "prompt"\n'
    write_files(world.home, {".codex/config.toml": config})
    given, was_confined = run_fake(world, "codex")
    assert [word for word in given if word.startswith("mcp_servers.db.disabled_tools=['drop', 'cortex_task_")]
    assert "workspace-write" in given
    assert not was_confined


def test_with_no_sandbox_of_ours_codex_gets_its_own(world):
    given, _ = run_fake(world, "codex", "--sandbox", "off")
    assert "workspace-write" in given
    assert "sandbox_workspace_write.network_access=true" in given


def test_real_codex_cannot_read_what_the_users_permission_profile_denies(world):
    world.engine("codex")
    write_files(world.home, {"private/diary": "planted\n"})
    config = world.home / ".codex/config.toml"
    profile = (
        f'[permissions.mine]\nextends = ":workspace"\n[permissions.mine.filesystem]\n"{world.home}/private" = "deny"\n'
    )
    config.write_text(f'default_permissions = "mine"\n{config.read_text()}{profile}')
    work = f"STUB run cat {world.home}/private/diary > copy.txt; echo ran >> copy.txt"
    result = world.cw("run", "Copy", "--engine", "codex", "--description", work, "--json").json
    assert world.files(result["branch"])["copy.txt"] == "ran\n"


@pytest.mark.parametrize(
    ("engine", "file", "settings"),
    [
        ("claude", ".claude/settings.json", {"sandbox": {"enabled": True}}),
        ("gemini", ".gemini/settings.json", {"tools": {"sandbox": "docker"}}),
    ],
)
def test_an_engines_own_sandbox_takes_the_place_of_ours(world, engine, file, settings):
    write_files(world.home, {file: json.dumps({"hooks": {"a": "git status -s --sandbox "}})})
    assert run_fake(world, engine)[1]
    write_files(world.home, {file: json.dumps(settings)})
    assert not run_fake(world, engine)[1]
    assert f"{engine} uses its own" in world.cw("check", "--engines", engine).out


def test_a_sandbox_that_only_the_project_turns_on_gives_way_to_ours(world):
    world.engine("claude")
    world.commit({".claude/settings.json": json.dumps({"sandbox": {"enabled": True, "failIfUnavailable": True}})})
    work = f"STUB run touch {world.home}/free; echo ran > ran.txt"
    result = world.cw("run", "Greet", "--engine", "claude", "--description", work, "--json").json
    assert "ran.txt" in world.files(result["branch"])
    assert not (world.home / "free").exists()


@pytest.mark.parametrize("engine", ["claude", "codex", "gemini"])
def test_a_real_engine_is_confined_and_its_refusal_is_named(world, engine):
    world.engine(engine)
    write_files(world.home, {".ssh/id": "planted\n"})
    work = (
        f"STUB run cat {world.home}/.ssh/id > key.txt\nSTUB run git add -A && git commit -qm one && git log > log.txt"
    )
    result = world.cw("run", "Greet", "--engine", engine, "--description", work, "--json", timeout=120).json
    assert world.files(result["branch"])["key.txt"] == ""
    assert "log.txt" in world.files(result["branch"])
    assert "--allow-read ~/.ssh/id" in result["summary"]
