"""run-agent.sh, `cw install` and `cw uninstall`."""

import shutil
import sys
from pathlib import Path

import pytest

from support.installs import NODE_WORKER, SCRIPT, STOCK_ROUTE, cw, installed, piped, tree
from support.releases import VERSION, release
from support.scripts import EDIT
from support.world import PRODUCT, PROJECT, until, write_files


def test_the_piped_line_checks_installs_and_starts(world, hub, served):
    (world.repo / "cortex_worker.py").write_text("raise SystemExit('not this one')")
    done = piped(
        world, "start", f"--hub={hub.url}/mcp/", "--daemon", env={"CORTEX_API_KEY": hub.key, "CORTEX_SKIP_CHECK": ""}
    )
    assert "This machine is ready" in done.out
    assert "connected to the hub" in done.out
    hub.wait_state(hub.add("Greet", EDIT), "review")
    assert "running" in cw(world, "ls").out
    assert not list((world.root / "tmp").iterdir())
    downloads = [request for request in hub.requests if "worker." in request[1]]
    assert downloads
    assert hub.key not in str(downloads)


def test_a_script_that_is_cut_off_does_nothing(world, hub, served):
    whole = SCRIPT.read_bytes().rstrip()
    for end in [*range(len(whole) - 20, len(whole)), *range(100, len(whole), 400)]:
        piped(world, "version", "--hub", hub.url, script=whole[:end], code=None)
    assert not hub.requests
    assert not (world.home / ".cortex").exists()


def test_from_a_file_the_script_takes_the_copy_beside_it(world, served):
    assert world.run("sh", SCRIPT, "version").out == f"{VERSION}\n"
    assert installed(world) == PRODUCT.read_bytes()


def test_with_the_hub_down_or_serving_junk_the_installed_copy_runs(world, hub, copy):
    hub.files[STOCK_ROUTE] = release("9.0.0")[:-60]
    assert piped(world, "version", "--hub", hub.url).out == f"{VERSION}\n"
    hub.down()
    assert piped(world, "version").out == f"{VERSION}\n"


def test_the_script_says_what_is_missing(world, hub, served):
    hub.files[STOCK_ROUTE] = NODE_WORKER
    assert "CORTEX_WORKER_URL" in piped(world, "version", "--hub", hub.url, code=1).err
    world.script("python3", "exit 1")
    assert "Python 3.9 or later" in piped(world, "version", code=1).err


def test_the_launcher_ignores_the_current_folder_and_a_virtual_environment(world):
    world.run(sys.executable, "-m", "venv", "--without-pip", world.root / "venv")
    world.run(world.root / "venv/bin/python", PRODUCT, "install")
    shutil.rmtree(world.root / "venv")
    write_files(world.repo, dict.fromkeys(["json.py", "cortex_worker.py"], "raise SystemExit('shadowed')"))
    assert cw(world, "version", env={"PYTHONPATH": world.repo}).out == f"{VERSION}\n"
    assert list(world.home.glob(".cortex/worker/__pycache__/cortex_worker.*.pyc"))


@pytest.mark.parametrize(
    "existing, replaced", [("exec node ~/.cortex/worker/cortex-worker.mjs", True), ("morse", False)]
)
def test_only_the_node_workers_cw_is_replaced(world, existing, replaced):
    write_files(world.home, {".local/bin/cw": existing})
    world.cw("install")
    assert ((world.home / ".local/bin/cw").read_text() != existing) == replaced


def test_the_launcher_can_be_skipped(world):
    world.cw("install", env={"CORTEX_SKIP_CW": "1"})
    assert {path.name for path in world.home.iterdir()} == {".cortex", ".gitconfig"}


@pytest.mark.parametrize(
    "shell, file",
    [("bash", ".bashrc"), ("zsh", ".zshrc"), ("dash", ".profile"), ("fish", ".config/fish/conf.d/cortex-worker.fish")],
)
def test_path_is_added_once_and_uninstall_leaves_home_and_clone_as_they_were(world, hub, served, shell, file):
    write_files(world.home, {".bashrc": "alias x=y"})
    world.env.update(SHELL=f"/bin/{shell}", CORTEX_API_KEY=hub.key)
    before = tree(world.home), world.checkout_state(), world.git("for-each-ref")
    piped(world, "check", "--hub", hub.url)
    piped(world, "start", "-d", "--hub", hub.url)
    assert (world.home / file).read_text().count("added by cw install") == 1
    hub.wait_state(hub.add("Greet", EDIT), "review")
    assert "give -y" in cw(world, "uninstall", code=1).err
    cw(world, "uninstall", "-y")
    assert (tree(world.home), world.checkout_state(), world.git("for-each-ref")) == before
    assert not [path for path in (world.repo / ".git").rglob("*") if "cortex" in path.name or path.name == "worktrees"]
    until(lambda: not world.processes())


def test_uninstall_stops_rather_than_delete_unpushed_work(world, copy):
    world.hook("pre-receive", "exit 1", where="origin")
    world.task("touch a", code=1)
    assert world.kept_refs()[0] in cw(world, "uninstall", "-y", code=1).err
    assert installed(world)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_wheel_and_the_git_url_give_the_same_cw(world, source):
    project = world.root / "project"
    write_files(
        project, {name: (PROJECT / name).read_bytes() for name in ("cortex_worker.py", "pyproject.toml", "README.md")}
    )
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        world.git(*command, cwd=project)
    pip, what = [sys.executable, "-m", "pip"], f"git+file://{project}"
    if source == "wheel":
        world.run(*pip, "wheel", "--no-index", "--no-build-isolation", "-w", world.root / "dist", project)
        (what,) = (world.root / "dist").iterdir()
    world.run(*pip, "install", "--no-index", "--no-build-isolation", "--target", world.root / "site", what)
    command, env = Path(world.root, "site/bin/cw"), {"PYTHONPATH": world.root / "site"}
    assert "hello.txt" in world.files(
        world.run(command, "run", "Greet", "--exec", EDIT[3:], "--json", env=env).json["branch"]
    )
    assert "installed by pip" in world.run(command, "update", env=env, code=1).err


def test_a_clone_that_is_gone_does_not_block_uninstall(world, copy):
    world.task("touch a")
    shutil.rmtree(world.repo)
    cw(world, "uninstall", "-y", cwd=world.home)
    assert not (world.home / ".cortex").exists()
