"""Projects and machines that are a little unusual neither hang an agent nor get a wrong result."""

import json
import os
import shlex
import sys

import pytest

from support.projects import NODE_FILES, publish, use_lfs
from support.scripts import BLOCK, EDIT, began, go
from support.tools import basic_folder, unavailable
from support.world import LOADER, PRODUCT, need, until, write_files


def test_files_that_belong_to_another_user_do_not_stop_the_agent(world, hub):
    if os.geteuid():
        unavailable("giving a file to another user needs root")
    world.fake_claude()
    world.use("chown")
    as_a_user = [need("setpriv"), "--bounding-set=-dac_override,-dac_read_search,-fowner"]
    command = [sys.executable, "-I", "-S", "-c", LOADER, PRODUCT, "start", "a", "--hub", hub.url, "--api-key", hub.key]
    world.launch(*as_a_user, *command)
    container = "mkdir -p data && touch data/db && chown -R 12345 data"
    for _ in range(2):
        task = hub.add("Greet", EDIT, testCommand=container)
        assert hub.wait_outcome(task).get("status") == "completed"
        assert set(world.files(task.branch)) == {"README.md", "hello.txt"}
    assert "belong to another user" in world.cw("ls").out


def test_the_search_for_secrets_follows_no_link(world):
    use_lfs(world)
    links = "ln -s /dev/stdout out; mkfifo fifo; ln -s fifo pipe"
    result = world.task(f"seq 9 > new.bin; {links}", env={"DEPLOY_TOKEN": "made-up-Zq81xw7Lm"}, timeout=20)
    assert world.files(result["branch"])["pipe"] == "fifo"


def test_geminis_settings_are_not_written_through_a_link(world, hub):
    world.commit({".gemini/settings.json": "{}"})
    (world.box / "notes").write_text("mine")
    world.script("gemini", '[ $# = 0 ] && exit 42; touch a; ln -sf "$BOX/notes" .gemini/settings.json')
    world.start(hub)
    hub.wait_outcome(hub.add("Greet"))
    assert (world.box / "notes").read_text() == "mine"


def test_the_package_manager_field_decides_between_lockfiles(world):
    world.use("npm")
    package = {**json.loads(NODE_FILES["package.json"]), "packageManager": "npm@10.0.0"}
    publish(world, {**NODE_FILES, "package.json": json.dumps(package), "pnpm-lock.yaml": ""}, "npm install")
    assert "setup: npm ci" in world.cw("run", "Greet", "--exec", "touch a").out


def test_the_origin_says_which_branch_is_the_default(world):
    world.commit({"newer.txt": "x"}, "trunk")
    world.git("symbolic-ref", "HEAD", "refs/heads/trunk", cwd=world.origin)
    assert "newer.txt" in world.files(world.task("touch a")["branch"])


def test_links_in_a_copied_folder_stay_links(world):
    world.commit({".gitignore": "tools\n"})
    world.profile(copy=["tools"])
    write_files(world.repo, {"tools/lib/main.js": "x"})
    links = {"near": "lib/main.js", "folder": "lib", "system": "/bin/sh", "absolute": world.repo / "tools/lib/main.js"}
    for name, target in links.items():
        (world.repo / "tools" / name).symlink_to(target)
    result = world.task(f"cd tools; readlink {' '.join(links)} > ../seen")
    assert world.files(result["branch"])["seen"].split() == ["lib/main.js", "lib", "/bin/sh", "lib/main.js"]


def test_setup_ahead_follows_the_default_branch_once_the_last_base_is_deleted(world, hub):
    world.tune(LOOK_EVERY_S=0.05, TICK_S=0.05)
    world.profile(setupCommand='cat README.md >> "$BOX/setups"', setupInputs=["README.md"])
    world.commit({"README.md": "release\n"}, "release")
    world.fake_claude()
    world.start(hub)
    hub.wait_state(hub.add("Greet", EDIT, baseBranch="release"), "review")
    world.git("branch", "-D", "release", cwd=world.origin)
    world.commit({"README.md": "newest\n"})
    until(lambda: "newest" in (world.box / "setups").read_text(), 10)


@pytest.mark.parametrize("setting", ["commit.gpgsign", "user.name"])
def test_an_empty_git_setting_means_what_it_does_to_git(world, setting):
    world.git("config", setting, "")
    assert world.task("touch a")["pushed"]


def test_the_number_of_git_commands_does_not_grow_with_the_number_of_files(world):
    world.commit({f"{number}.txt": "line\r\n" for number in range(200)})
    world.git("-C", world.repo, "pull", "-q")
    write_files(world.repo, {".gitattributes": "*.txt text eol=lf\n"})
    world.git("add", ".gitattributes")
    world.git("commit", "-m", "Add rules that the files break")
    world.git("push")
    world.script("git", f'echo >> "$BOX/git-calls"; exec {basic_folder()}/git "$@"')
    result = world.task("touch new")
    assert world.git("diff", "--name-only", "main", result["branch"], cwd=world.origin) == "new"
    assert len((world.box / "git-calls").read_text()) < 60


def test_a_setup_with_many_files_leaves_the_state_small_and_is_recovered(world, hub, agent):
    task = hub.add("Greet", f"{EDIT}\n{BLOCK}", context={"setupCommand": "mkdir made; cd made; seq 3000 | xargs touch"})
    began(world)
    assert (world.agent_dir() / "state.json").stat().st_size < 10_000
    agent.kill()
    go(world)
    world.start(hub)
    assert set(world.files(hub.wait_state(task, "review").branch)) == {"README.md", "hello.txt"}


def test_a_clone_whose_path_is_not_utf_8_works(world):
    clone = world.root / os.fsdecode(b"caf\xe9")
    world.git("clone", world.origin, clone)
    for name in ("a", "b"):
        assert name in world.files(world.task(f"touch {name}", cwd=clone)["branch"])


def test_a_limit_on_memory_is_named(world):
    command = shlex.join([sys.executable, "-I", "-S", str(PRODUCT), "run", "Greet", "--exec", "touch a"])
    done = world.run("sh", "-c", f"ulimit -s 100000; ulimit -v 200000; exec {command}", code=1)
    assert "ulimit -v" in done.err
