"""Clones and gits of every kind work, and the user's refs are left alone."""

import pytest

from support.releases import first_release
from support.scripts import began

EDIT = "echo hello > hello.txt"


def test_the_oldest_supported_git_does_the_whole_job(world):
    world.use("old-git")
    world.hook("pre-commit", "true")
    world.hook("post-checkout", "touch from-hook")
    world.commit({"side.txt": "side\n"}, "feature")
    world.commit({"base.txt": "base\n"})
    for number in range(2):
        world.task(f"git --version > v{number}", "--branch", "feature", "--setup", "echo x >> README.md", "--test", ":")
    files = world.files("feature")
    assert set(files) == {"README.md", "base.txt", "side.txt", "v0", "v1"}
    assert files["README.md"] == "# App\n"
    assert files["v1"].startswith("git version 2.31")


def test_a_branch_that_the_user_took_over_after_a_crash_of_the_first_release_is_not_deleted(world):
    engine = 'pwd > "$BOX/wt"; touch "$BOX/began"; sleep 600'
    run = world.launch(*first_release(world.root), "run", "Slow", "--branch", "feature", "--exec", engine)
    began(world)
    run.kill()
    world.git("worktree", "remove", "--force", (world.box / "wt").read_text().strip())  # it holds the branch
    world.git("checkout", "feature")
    world.git("commit", "--allow-empty", "-m", "Mine")
    world.git("checkout", "main")
    world.task(EDIT)
    assert world.git("log", "-1", "--format=%s", "feature", "--", check=False) == "Mine"


def test_work_stashed_at_a_crash_is_listed(world):
    run = world.spawn("run", "Slow", "--exec", f'{EDIT}; git stash -qu; touch "$BOX/began"; sleep 600')
    began(world)
    run.kill()
    world.task("touch two")
    (ref,) = world.kept_refs()
    assert world.git("show", f"{ref}^3:hello.txt") == "hello"  # a stash's third parent has its untracked files
    assert ref in world.cw("ls").out


def test_a_shallow_clone_continues_a_branch_older_than_its_history(world):
    world.commit({"theirs.txt": "x"}, "feature")
    world.commit({"later.txt": "x"})
    world.git("clone", "--depth=1", world.origin.as_uri(), world.root / "shallow")
    world.task(EDIT, "--branch", "feature", cwd=world.root / "shallow")
    assert {"theirs.txt", "later.txt", "hello.txt"} <= set(world.files("feature"))


def test_an_origin_given_as_a_relative_path_is_pushed_to(world):
    world.git("remote", "set-url", "origin", "../remotes/acme/app.git")
    assert "hello.txt" in world.files(world.task(EDIT)["branch"])


def test_a_fetch_moves_no_local_branch_whatever_the_refspec(world):
    world.commit({"a": "x"}, "dev")
    world.git("fetch", "origin", "dev:dev")
    mine = world.git("commit-tree", "-p", "dev", "-m", "Mine", "dev^{tree}")
    world.git("branch", "--force", "dev", mine)
    world.git("config", "--add", "remote.origin.fetch", "+refs/heads/dev:refs/heads/dev")
    world.task(EDIT, "--base", "dev")
    assert world.git("rev-parse", "dev") == mine


def test_a_crash_leaves_no_pin_in_the_clone(world):
    run = world.spawn("run", "Slow", "--exec", EDIT, "--test", 'touch "$BOX/began"; sleep 600')
    began(world)
    run.kill()
    assert world.git("for-each-ref", "refs/cortex/pins") != ""
    world.task("touch two")
    assert world.git("for-each-ref", "refs/cortex/pins") == ""


def test_a_lock_left_on_one_tasks_branch_does_not_stop_the_next(world):
    world.task(f"{EDIT}; touch .git/refs/heads/one.lock", "--branch", "one")  # as kill -9 can
    assert "two" in world.files(world.task("touch two", "--branch", "one")["branch"])


@pytest.fixture
def reftable(world):
    world.use("new-git")
    world.run("git", "clone", "--ref-format=reftable", world.origin, world.root / "table")
    return world.root / "table"


def test_with_reftable_a_commit_on_a_side_branch_is_found(world, reftable):
    engine = f"git checkout -qb side; {EDIT}; git add -A; git commit -qm one; git checkout -q -"
    assert "hello.txt" in world.files(world.task(engine, cwd=reftable)["branch"])


def test_with_reftable_stashed_work_is_kept(world, reftable):
    assert "A stash was made" in world.task(f"{EDIT}; git stash -qu; touch two", cwd=reftable)["summary"]


def test_with_reftable_the_worktree_is_recycled(world, reftable):
    for _ in range(2):
        world.task(f'{EDIT}; stat -c %z README.md >> "$BOX/made"', cwd=reftable)
    assert len(set((world.box / "made").read_text().splitlines())) == 1


def test_the_origin_is_the_first_of_its_addresses(world, hub):
    world.git("remote", "set-url", "--add", "origin", str(world.root / "mirror.git"))
    world.fake_claude()
    world.start(hub)
    assert hub.sent("worker.register")[0]["repo"] == str(world.origin)


def test_a_file_named_head_is_committed(world):
    world.hook("pre-commit", "true")
    assert world.task("touch HEAD", code=None)["error"] is None


def test_on_the_oldest_git_stashed_work_is_kept(world):
    world.use("old-git")
    world.task("echo more >> README.md; git stash -q; touch other")
    (ref,) = world.kept_refs()
    assert world.git("show", f"{ref}:README.md") == "# App\nmore"


def test_a_branch_that_git_cannot_make_here_is_worked_on_detached(world):
    world.git("branch", "cx")  # it stands where the folder of cx/… would
    assert "hello.txt" in world.files(world.task(EDIT)["branch"])
