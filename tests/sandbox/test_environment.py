"""With or without a sandbox, nothing in a task's environment leads into the user's clone or another install."""

import sys

import pytest

from support.packages import npm_tarball, wheel
from support.projects import publish
from support.world import write_files, write_script

each_mode = pytest.mark.parametrize("mode", ["auto", "off"])
BREAK = "echo 'VALUE = 0' > src/app.py"
TEST = "python3 -c 'import app; assert app.VALUE == 1'"


def activated(world, venv):
    world.run(sys.executable, "-m", "venv", "--without-pip", venv)
    (next(venv.glob("lib/*/site-packages")) / "app.pth").write_text(f"{world.repo}/src\n")
    return {"VIRTUAL_ENV": venv, "PATH": f"{venv}/bin:{world.env['PATH']}"}


@each_mode
@pytest.mark.parametrize("place", ["app/.venv", "app/env", "elsewhere"])
def test_an_active_environment_of_the_clone_does_not_pass_broken_code(world, mode, place):
    world.use("python3")
    publish(world, {"src/app.py": "VALUE = 1\n"})
    env = activated(world, world.root / place)
    world.run("sh", "-c", TEST, env=env)
    assert world.task(BREAK, "--test", TEST, "--sandbox", mode, env=env, code=None)["status"] != "completed"


def test_check_says_when_the_installer_is_only_in_the_clones_environment(world):
    world.fake_claude()
    publish(world, {"uv.lock": ""})
    env = activated(world, world.repo / ".venv")
    write_script(world.repo / ".venv/bin/uv", "echo uv 1.0.0")
    assert "uv — is only in this clone's own environment" in world.cw("check", env=env, code=1).out


def test_an_environment_that_has_nothing_to_do_with_the_clone_stays_on_path(world):
    env = activated(world, world.root / "tools")
    next((world.root / "tools").glob("lib/*/site-packages/app.pth")).write_text(f"{world.repo}-other\n")
    assert world.task("touch a", "--test", 'python3 -V && test -z "$VIRTUAL_ENV"', env=env)["pushed"]


@each_mode
def test_what_led_into_the_clone_leads_into_the_worktree(world, mode):
    env = {"PYTHONPATH": f"/opt/lib:{world.repo}/src", "PATH": f"{world.repo}/bin:{world.env['PATH']}"}
    result = world.task('env | sed "s#$PWD#WT#g" > env.txt', "--sandbox", mode, env=env)
    seen = world.files(result["branch"])["env.txt"]
    assert str(world.repo) not in seen
    assert "PYTHONPATH=/opt/lib:WT/src\n" in seen
    assert "PATH=WT/.venv/bin:WT/.venv/Scripts:WT/node_modules/.bin:WT/bin:" in seen


def test_with_uv_an_edit_inside_one_install_changes_no_other(world):
    world.use("uv")
    project = '[project]\nname = "app"\nversion = "1"\ndependencies = ["lib"]\n[tool.uv]\nno-index = true\nfind-links = ["wheels"]\n'
    publish(world, {"pyproject.toml": project, ".gitignore": ".venv\n", **wheel("lib", "wheels")}, "uv sync")
    world.task("echo 'VALUE = 0' | tee -a .venv/lib/*/site-packages/lib.py; touch a")
    assert next(world.repo.glob(".venv/lib/*/site-packages/lib.py")).read_text() == "VALUE = 1\n"
    assert world.task("touch b", "--test", "python -c 'import lib; assert lib.VALUE == 1'")["pushed"]


@pytest.mark.parametrize("pnpm", ["pnpm", "new-pnpm"])
def test_with_pnpm_an_edit_inside_one_install_changes_no_other(world, pnpm):
    world.use(pnpm)
    package = '{"name": "app", "dependencies": {"lib": "file:lib.tgz"}}'
    publish(world, {"package.json": package, ".gitignore": "node_modules\n", **npm_tarball("lib")}, "pnpm install")
    world.task("echo 'exports.value = 0' >> node_modules/lib/index.js; touch a")
    assert (world.repo / "node_modules/lib/index.js").read_text() == "exports.value = 1\n"


@each_mode
def test_poetry_installs_into_the_worktree_so_a_package_ends_with_its_task(world, mode):
    world.use("poetry", "python3")
    project = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\n[tool.poetry]\npackage-mode = false\n'
    publish(world, {"pyproject.toml": project, **wheel("lib", "wheels")}, "poetry lock")
    env = activated(world, world.root / "mine")
    add = "poetry add wheels/*.whl && poetry run python -c 'import lib'"
    world.task(add, "--sandbox", mode, env=env)
    undeclared = ("touch a", "--test", "poetry run python -c 'import lib'", "--sandbox", mode)
    assert "ModuleNotFoundError" in world.task(*undeclared, env=env, code=None)["testOutput"]
    assert not list((world.root / "mine").glob("lib/*/site-packages/lib*"))


def test_a_tmux_server_of_the_task_is_not_the_users(world):
    write_files(world.root, {"tmux/x": ""})
    env = {"TMUX": "/tmp/tmux-0/default,1,0", "TMUX_TMPDIR": world.root / "tmux"}
    assert world.task('test -z "$TMUX" && test "$TMUX_TMPDIR" = "$TMPDIR" && touch a', env=env)["pushed"]
