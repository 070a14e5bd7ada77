"""run-agent.sh, `cw install`, `cw update` and `cw uninstall`."""

import shutil
import sys
from pathlib import Path

import pytest
from support.hub import Hub
from support.releases import VERSION, release
from support.scripts import BLOCK, EDIT, began, go
from support.world import PRODUCT, PROJECT, until, write_files

SCRIPT = PROJECT / "run-agent.sh"
STOCK_ROUTE = "/conductor/worker.mjs"
NODE_WORKER = b"#!/usr/bin/env node\nconsole.log(1)\n"


def piped(world, *args, script=None, **options):
    return world.run("bash", "-s", "--", *args, input=script or SCRIPT.read_bytes(), **options)


def cw(world, *args, **options):
    return world.run(world.home / ".local/bin/cw", *args, **options)


def installed(world):
    return (world.home / ".cortex/worker/cortex_worker.py").read_bytes()


@pytest.fixture
def served(world, hub):
    world.use("python3", "curl")
    world.fake_claude()
    world.env.update(SHELL="/bin/bash", CORTEX_SKIP_CHECK="1")
    hub.files[STOCK_ROUTE] = release()


@pytest.fixture
def copy(world, hub, served):
    piped(world, "version", "--hub", hub.url)


def test_the_piped_line_checks_installs_and_starts(world, hub, served):
    (world.repo / "cortex_worker.py").write_text("raise SystemExit('not this one')")
    done = piped(world, "start", "--daemon", f"--hub={hub.url}/mcp/", env={"CORTEX_API_KEY": hub.key, "CORTEX_SKIP_CHECK": ""})
    assert "This machine is ready" in done.out and "connected to the hub" in done.out
    hub.wait_state(hub.add("Greet", EDIT), "review")
    assert "running" in cw(world, "ls").out and not list((world.root / "tmp").iterdir())
    assert not [request for request in hub.requests if "worker." in request[1] and hub.key in str(request)]


def test_a_script_that_is_cut_off_does_nothing(world, hub, served):
    whole = SCRIPT.read_bytes().rstrip()
    for end in [*range(len(whole) - 20, len(whole)), *range(100, len(whole), 400)]:
        piped(world, "version", "--hub", hub.url, script=whole[:end], code=None)
    assert not hub.requests and not (world.home / ".cortex").exists()


def test_from_a_file_the_script_takes_the_copy_beside_it(world, served):
    assert world.run("sh", SCRIPT, "version").out == f"{VERSION}\n" and installed(world) == PRODUCT.read_bytes()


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


@pytest.mark.parametrize("existing, replaced", [("exec node ~/.cortex/worker/cortex-worker.mjs", True), ("morse", False)])
def test_only_the_node_workers_cw_is_replaced(world, existing, replaced):
    write_files(world.home, {".local/bin/cw": existing})
    world.cw("install")
    assert ((world.home / ".local/bin/cw").read_text() != existing) == replaced


def test_the_launcher_can_be_skipped(world):
    world.cw("install", env={"CORTEX_SKIP_CW": "1"})
    assert {path.name for path in world.home.iterdir()} == {".cortex", ".gitconfig"}


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if "calls" not in path.parts}


@pytest.mark.parametrize("shell, file", [("bash", ".bashrc"), ("zsh", ".zshrc"), ("dash", ".profile"),
                                         ("fish", ".config/fish/conf.d/cortex-worker.fish")])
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
    assert world.kept_refs()[0] in cw(world, "uninstall", "-y", code=1).err and installed(world)


def test_update_check_and_rollback(world, hub, copy):
    assert f"already v{VERSION}" in cw(world, "update").out
    hub.files["/conductor/worker.py"], hub.files[STOCK_ROUTE] = release("9.0.0"), NODE_WORKER
    assert "v9.0.0 is available" in cw(world, "update", "--check").out and installed(world) == release()
    cw(world, "update")
    assert cw(world, "version").out == "9.0.0\n"
    cw(world, "update", "--rollback")
    assert cw(world, "version").out == f"{VERSION}\n"


BAD_FILES = {
    "cut short": lambda: release("9.0.0").partition(b"\ndef main(")[0],
    "trial run": lambda: release("9.0.0")[:100_000],
    "AssertionError": lambda: release("9.0.0", crash_in="version"),
    "an HTML page": lambda: b"<!doctype html><title>Sign in</title>",
    "the Node worker": lambda: NODE_WORKER,
    "larger than the limit": lambda: release("9.0.0") + b"#" * 9_000_000,
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_update_is_refused_and_changes_nothing(world, hub, copy, cause):
    cw(world, "version")
    before, hub.files[STOCK_ROUTE] = tree(world.home), BAD_FILES[cause]()
    assert cause in cw(world, "update", code=1).err and tree(world.home) == before


def test_the_source_of_the_install_is_remembered(world, hub, served):
    hub.files = {"/elsewhere.py": release()}
    piped(world, "version", env={"CORTEX_WORKER_URL": f"{hub.url}/elsewhere.py"})
    hub.files = {"/elsewhere.py": release("9.0.0"), "/other.py": release("9.1.0")}
    assert "to v9.0.0" in cw(world, "update").out
    assert "to v9.1.0" in cw(world, "update", "--from", f"{hub.url}/other.py").out


def test_no_redirect_leads_from_https_to_http(world, hub, copy):
    cert, key = world.certificate()
    hub.files[STOCK_ROUTE] = release("9.0.0")
    with Hub(tls=(cert, key)) as secure:
        secure.refuse = (302, {"Location": hub.url + STOCK_ROUTE}, b"")
        env = {"SSL_CERT_FILE": cert, "CURL_CA_BUNDLE": cert}
        assert "from https to plain http" in cw(world, "update", "--hub", secure.url, env=env, code=1).err
        assert piped(world, "version", "--hub", secure.url, env=env).out == f"{VERSION}\n" and len(secure.requests) == 4


def start(world, hub, name, *flags):
    cw(world, "start", name, "-d", "--hub", hub.url, "--api-key", hub.key, *flags)


def test_update_restart_moves_each_agent_over_as_it_becomes_idle(world, hub, copy):
    start(world, hub, "busy", "--ephemeral")
    task = hub.add("Slow", f"{EDIT}\n{BLOCK}")
    began(world)
    start(world, hub, "idle")
    hub.files[STOCK_ROUTE] = release("9.0.0")
    said = cw(world, "update", "--restart").out
    assert "idle runs v9.0.0" in said and "busy moves over once it is idle" in said
    go(world)
    until(lambda: (status := world.status("busy"))["version"] == "9.0.0" and status["link"] == "connected")
    assert (task.state, task.attempt) == ("review", 1)
    hub.wait_state(hub.add("Next", EDIT, pin="busy"), "review")


def test_update_restart_goes_back_if_the_new_version_cannot_register(world, hub, copy):
    for name in "ab":
        start(world, hub, name)
    hub.files[STOCK_ROUTE] = release("9.0.0", crash_in="start")
    assert f"went back to v{VERSION}" in cw(world, "update", "--restart", code=1).err and installed(world) == release()
    for name in "ab":
        hub.wait_state(hub.add("Greet", EDIT, pin=name), "review")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_wheel_and_the_git_url_give_the_same_cw(world, source):
    project = world.root / "project"
    write_files(project, {name: (PROJECT / name).read_bytes() for name in ("cortex_worker.py", "pyproject.toml", "README.md")})
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        world.git(*command, cwd=project)
    pip, what = [sys.executable, "-m", "pip"], f"git+file://{project}"
    if source == "wheel":
        world.run(*pip, "wheel", "--no-index", "--no-build-isolation", "-w", world.root / "dist", project)
        (what,) = (world.root / "dist").iterdir()
    world.run(*pip, "install", "--no-index", "--no-build-isolation", "--target", world.root / "site", what)
    command, env = Path(world.root, "site/bin/cw"), {"PYTHONPATH": world.root / "site"}
    assert "hello.txt" in world.files(world.run(command, "run", "Greet", "--exec", EDIT[3:], "--json", env=env).json["branch"])
    assert "installed by pip" in world.run(command, "update", env=env, code=1).err
