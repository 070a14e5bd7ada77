"""The recycled worktree is as good as a fresh one."""

import os
import random
import stat

import pytest

from support.projects import publish
from support.scripts import EDIT
from support.world import until, write_files

DIRT = [
    "echo changed > src/a.txt",
    "rm -f src/b.txt",
    "sed -i 's/$/\\r/' text.txt",
    "chmod 600 src/a.txt; chmod -x run.sh",
    "chmod 700 src; chmod 555 docs",
    "mkfifo src/fifo",
    "git init -q src/deep",
    "mkdir -p ro/sub; touch ro/sub/x; chmod 500 ro/sub ro",
    "mkdir -p build empty/dir; touch build/out untracked",
    "ln -s $BOX/outside escape",
    "rm -rf docs; ln -s $BOX/outside docs",
    "rm -f link; mkdir link; touch link/x",
    "ln -sfn README.md link",
    "mv src src2; mv docs src",
    "cp -p text.txt t; echo 'TEXT' > text.txt; touch -r t text.txt",
    "echo '* text eol=crlf' > .gitattributes; rm -f README.md; git checkout -q README.md",
    "git config core.autocrlf true; rm -f README.md; git checkout -q README.md; git config core.autocrlf false",
    "git update-index --skip-worktree text.txt; echo hidden > text.txt",
    "git update-index --assume-unchanged README.md; rm README.md",
    "git bisect start",
    "git checkout -q --detach; echo x > README.md; git commit -qam x; git rebase -q -x false HEAD~",
    "git sparse-checkout set docs",
    "git rm -q --cached README.md",
    'touch "$(git rev-parse --git-dir)/index.lock"',
]
BASE_MOVES = [
    {"src/a.txt": "moved\n"},
    {"new/file.txt": "new\n"},
    {".gitattributes": "*.txt text eol=crlf\n"},
    {".gitattributes": "text.txt text\n"},
    {},
]


def listing(root):
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (os.path.join(folder, name) for name in folders + files):
            mode = os.lstat(path).st_mode
            with open(path if stat.S_ISREG(mode) else os.devnull, "rb") as file:
                found[os.path.relpath(path, root)] = (
                    oct(mode),
                    os.readlink(path) if stat.S_ISLNK(mode) else file.read(),
                )
    return {name: entry for name, entry in found.items() if name.split("/")[0] != ".git"}


@pytest.mark.parametrize("seed", range(2))
def test_a_recycled_worktree_equals_a_fresh_one_byte_for_byte_and_mode_for_mode(world, seed):
    files = {
        "src/a.txt": "a\n",
        "src/b.txt": "b\n",
        "src/deep/c.txt": "c\n",
        "docs/d.txt": "d\n",
        "text.txt": "text\n",
        "run.sh": "",
        ".gitignore": "build/\n",
        ".gitattributes": "text.txt text\n",
    }
    publish(world, files, "chmod +x run.sh; ln -s text.txt link; mkdir $BOX/outside; touch $BOX/outside/precious")
    chance = random.Random(seed)
    look = 'cp -a . "$BOX/seen"; git status --short > "$BOX/status"; git ls-files -v >> "$BOX/status"'
    for number, certain in enumerate([*DIRT[seed::4], "true"]):
        if chance.random() < 0.2:
            world.git("config", "core.eol", chance.choice(["lf", "crlf"]))
        world.commit(chance.choice(BASE_MOVES))
        dirt = "\n".join([certain, *chance.sample(DIRT[:15], chance.randint(0, 2))])
        world.task("true", "--setup", f"{look}\n{dirt}\nexit 1", code=1)
        fresh = world.root / f"fresh{number}"
        world.git("worktree", "add", "--detach", fresh, "origin/main")
        assert listing(world.box / "seen") == listing(fresh)
        assert (world.box / "status").read_text().strip() == world.git("ls-files", "-v", cwd=fresh)
        (world.box / "seen").rename(world.root / f"seen{number}")
    assert (world.box / "outside" / "precious").exists()


def test_untouched_files_are_not_written_again(world):
    world.commit({"big.txt": "x"})
    stamps = [world.task("sleep 0.02; touch a", "--test", "stat -c '%i %z' big.txt")["testOutput"] for _ in range(4)]
    assert stamps[-1] == stamps[-2]


def test_a_file_dropped_into_the_idle_worktree_stays_out(world, hub, agent):
    until((world.agent_dir() / "wt/.a/index").exists)
    write_files(world.agent_dir() / "wt" / "a", {".DS_Store": "x"})
    assert ".DS_Store" not in world.files(hub.wait_state(hub.add("Greet", EDIT), "review").branch)


def test_a_file_dropped_in_between_two_tasks_stays_out_though_the_base_was_not_fetched_yet(world, hub):
    stall = 'rm "$BOX/stall" 2>/dev/null && touch "$BOX/stalled" && sleep 60; git-upload-pack'
    world.git("config", "remote.origin.uploadpack", stall)
    world.fake_claude()
    world.start(hub)
    hub.wait_state(hub.add("First", f'{EDIT}; touch "$BOX/stall"'), "review")
    until((world.box / "stalled").exists)
    write_files(world.agent_dir() / "wt" / "a", {".DS_Store": "x"})
    assert ".DS_Store" not in world.files(hub.wait_state(hub.add("Greet", EDIT), "review").branch)
