"""A task has a repository of its own: it cannot change the user's clone, and the user cannot break it."""

import pytest

from support.projects import publish
from support.releases import first_release
from support.world import until, write_files, write_script

EDIT = "echo hello > hello.txt"
WAIT = 'touch "$BOX/waiting"; until [ -e "$BOX/go" ]; do sleep 0.02; done'
HUSKY = "mkdir -p .husky/_; cp refuse.sh .husky/_/pre-commit; chmod +x .husky/_/*; git config core.hooksPath .husky/_"


def git_folder_of(world):
    """All in the clone's .git but objects, what a fetch or a push records, and kept work."""
    left_out = ("objects", "logs", "refs/remotes", "refs/cortex/kept", "FETCH_HEAD")
    files = {str(path.relative_to(world.repo / ".git")): path for path in (world.repo / ".git").rglob("*")}
    return {name: path.read_bytes() for name, path in files.items() if path.is_file() and not name.startswith(left_out)}


def stash_something(world):
    write_files(world.repo, {"README.md": "the user's own edit\n"})
    world.git("stash")


def paused_run(world, engine, *flags):
    run = world.spawn("run", "Add a file", "--json", "--exec", engine, *flags)
    until((world.box / "waiting").exists)
    return run


def collect_garbage(world):
    world.git("reflog", "expire", "--expire=now", "--all")
    world.git("gc", "--prune=now")
    (world.box / "go").touch()


@pytest.mark.parametrize("step", ["--setup", "--exec", "--test", "hook"])
def test_nothing_that_a_task_does_with_git_changes_the_clone(world, step):
    acts = (
        "git config user.name Other; git branch extra; git tag v9; echo secret.txt >> .git/info/exclude; "
        "echo 'exit 1' > .git/hooks/pre-rebase; git remote add other /nowhere; git gc -q --prune=now; "
        "git stash clear; git update-ref -d refs/remotes/origin/main"
    )
    stash_something(world)
    world.git("branch", "private")
    if step == "hook":
        world.hook("post-commit", acts)
    before = git_folder_of(world)
    engine = f"{acts}; {EDIT}" if step == "--exec" else EDIT
    result = world.task(engine, *([step, acts] if step in ("--setup", "--test") else []))
    assert "hello.txt" in world.files(result["branch"])
    assert git_folder_of(world) == before
    assert world.git("rev-parse", "origin/main") == world.git("rev-parse", "main")


def test_a_task_sees_its_base_its_branch_and_the_tags_but_nothing_of_the_users(world):
    stash_something(world)
    world.git("branch", "private")
    world.git("tag", "-a", "v1.0", "-m", "One")
    result = world.task(
        "git for-each-ref --format='%(refname)' > refs.txt; git describe > version.txt", "--branch", "b"
    )
    files = world.files(result["branch"])
    assert files["version.txt"] == "v1.0\n"
    assert files["refs.txt"].split() == [
        "refs/heads/b",
        "refs/heads/main",
        "refs/remotes/origin/HEAD",
        "refs/remotes/origin/main",
        "refs/tags/v1.0",
    ]


def test_stash_and_pop_with_only_new_files_does_not_take_the_users_stash(world):
    stash_something(world)
    before = world.checkout_state()
    result = world.task(f"{EDIT}; git stash; git stash pop; true")
    assert world.files(result["branch"]) == {"README.md": "# App\n", "hello.txt": "hello\n"}
    assert world.checkout_state() == before


def test_an_exclude_and_a_hook_of_one_task_do_not_reach_the_next(world):
    plant = "echo hello.txt >> .git/info/exclude; echo 'exit 1' > .git/hooks/pre-push; chmod +x .git/hooks/pre-push"
    world.task(f"{plant}; echo a > a.txt")
    assert "hello.txt" in world.files(world.task(EDIT)["branch"])


def test_the_users_own_excludes_apply(world):
    (world.repo / ".git/info/exclude").write_text("notes.txt\n")
    assert "notes.txt" not in world.files(world.task(f"{EDIT}; echo n > notes.txt")["branch"])


def test_a_hook_that_setup_installs_also_guards_unfinished_work(world):
    world.commit({"refuse.sh": "#!/bin/sh\necho lint says no; exit 1\n", ".gitignore": ".husky\n"})
    before = world.checkout_state()
    world.task(f"{EDIT}; exit 1", "--setup", HUSKY, code=1)
    assert world.branches() == ["main"]
    assert [ref.split("/")[-2] for ref in world.kept_refs()] == ["draft"]
    assert world.checkout_state() == before


@pytest.mark.parametrize("event", ["pre-commit", "pre-push"])
def test_a_hook_that_the_config_defines_runs(world, event):
    world.use("new-git")
    world.git("config", "hook.lint.event", event)
    world.git("config", "hook.lint.command", "echo lint says no; false")
    assert "lint says no" in world.task(EDIT, code=1)["error"]
    assert world.branches() == ["main"]


@pytest.mark.parametrize("step", ["engine", "tests"])
def test_the_users_gc_does_not_break_a_task(world, step):
    """The base exists nowhere but in a local branch, which the user deletes, as they do a tag that the task uses."""
    world.git("checkout", "-qb", "local")
    write_files(world.repo, {"local.txt": "only here\n"})
    world.git("add", "-A")
    world.git("commit", "-m", "Local")
    world.git("tag", "-a", "v2", "-m", "Two")
    world.git("checkout", "main")
    check = "git describe && git fsck --connectivity-only --no-dangling && git show HEAD:local.txt HEAD:hello.txt"
    engine, test = (f"{EDIT}; {WAIT}", check) if step == "engine" else (EDIT, f"{WAIT}; {check}")
    run = paused_run(world, engine, "--test", test, "--base", "local", "--no-push")
    world.git("branch", "-D", "local")
    world.git("tag", "-d", "v2")
    collect_garbage(world)
    assert world.git("ls-tree", "--name-only", run.wait().json["branch"]).split() == [
        "README.md",
        "hello.txt",
        "local.txt",
    ]
    world.git("fsck")


def test_what_the_engine_staged_survives_although_gc_took_the_clones_copy(world):
    write_files(world.root, {"same.txt": "hello\n"})
    world.git("hash-object", "-w", world.root / "same.txt")  # unreachable, so the task's git need not write it again
    run = paused_run(world, f"{EDIT}; git add -A; {WAIT}")
    collect_garbage(world)
    assert world.files(run.wait().json["branch"])["hello.txt"] == "hello\n"


def test_a_partial_clone_gives_the_task_every_file(world):
    world.git("config", "uploadpack.allowFilter", "true", cwd=world.origin)
    partial = world.root / "partial"
    world.git("clone", "--filter=blob:none", world.origin.as_uri(), partial)
    world.commit({"later.txt": "later\n"})
    result = world.task("cp later.txt copy.txt", cwd=partial)
    assert world.files(result["branch"])["copy.txt"] == "later\n"


def test_config_that_is_included_for_the_clones_folder_applies(world):
    write_files(world.home, {"work.inc": "[user]\nemail = work@example.test\n"})
    world.git("config", "--global", f"includeIf.gitdir:{world.repo}/.path", "work.inc")
    result = world.task("git config user.email > email.txt")
    assert world.files(result["branch"])["email.txt"] == "work@example.test\n"
    assert world.git("log", "-1", "--format=%ae", result["commit"]) == "work@example.test"


@pytest.mark.parametrize("has_hook", [False, True])
def test_the_commit_is_signed_from_the_clone_and_the_engines_own_need_no_key(world, has_hook):
    signer = 'pwd >> "$BOX/signed-in"; cat >/dev/null; printf "\\n[GNUPG:] SIG_CREATED \\n" >&2; echo SIGNATURE'
    world.git("config", "gpg.program", write_script(world.box / "gpg", signer))
    world.git("config", "commit.gpgsign", "true")
    if has_hook:
        world.hook("pre-commit", "true")
    result = world.task(f"{EDIT}; git add -A; git commit -qm mine")
    assert "gpgsig SIGNATURE" in world.git("cat-file", "commit", result["commit"])
    assert set((world.box / "signed-in").read_text().split()) == {str(world.repo)}


def test_the_engine_cannot_push_to_origin(world):
    result = world.task(f"{EDIT}; git add -A; git commit -qm mine; git push origin HEAD:main; true")
    assert world.log() == ["Initial commit"]
    assert len(world.log(result["branch"])) == 2


def test_the_password_in_the_origins_address_is_not_in_the_tasks_config(world):
    world.git("config", "http.extraHeader", "X-Token: made-up-header")
    world.git("config", "credential.helper", "!echo password=made-up-password")
    result = world.task("cat .git/config > config.txt", "--no-push")
    assert "made-up" not in world.git("show", f"{result['commit']}:config.txt")


def test_no_token_and_no_password_in_an_address_is_in_the_tasks_config(world):
    world.git("config", "--global", "github.token", "made-up-token")
    world.git("config", "lfs.url", "https://me:made-up-password@lfs.example.test/app")
    result = world.task("cat .git/config > config.txt", "--no-push", "--setup", "git config lfs.url | grep made-up")
    assert "made-up" not in world.git("show", f"{result['commit']}:config.txt")


def test_setup_gets_a_header_of_the_global_config_once(world):
    world.git("config", "--global", "http.extraHeader", "X-One: 1")
    since_last_reset = "git config --get-all http.extraheader | tail -n 2 | tr '\\n' '|' | grep -x '|X-One: 1|'"
    assert world.task(EDIT, "--setup", since_last_reset)["pushed"]


def test_a_task_can_set_a_key_that_the_user_has_in_two_places(world):
    world.git("config", "user.email", "local@example.test")
    world.git("config", "gc.auto", "5")
    assert world.task(EDIT, "--setup", "git config user.email ci@example.test && git config gc.auto 1")["pushed"]


@pytest.mark.parametrize(
    "side_work",
    [
        'git worktree add -qb side "$TMPDIR/w" && cd "$TMPDIR/w" && {commits} && cd - && git worktree remove "$TMPDIR/w"',
        'git worktree add -q --detach "$TMPDIR/w" && cd "$TMPDIR/w" && {commits} && cd -',
        "{commits} && git tag backup && git reset -q --hard HEAD~2",
    ],
)
def test_commits_that_only_another_ref_holds_are_kept_as_one(world, side_work):
    commits = "echo side > side.txt && git add side.txt && git commit -qm one && git commit -q --allow-empty -m two"
    result = world.task(f"{side_work.format(commits=commits)}; {EDIT}")
    (ref,) = world.kept_refs()
    assert ref in result["summary"]
    assert world.git("show", f"{ref}:side.txt") == "side"


def test_a_hook_that_is_a_link_finds_the_files_beside_its_target(world):
    write_script(world.root / "shared-hooks/pre-commit", '. "$(dirname "$(readlink -f "$0")")/lib.sh"')
    write_files(world.root, {"shared-hooks/lib.sh": "echo hooked > hello.txt; git add hello.txt"})
    (world.repo / ".git/hooks/pre-commit").symlink_to("../../../shared-hooks/pre-commit")
    assert world.files(world.task(EDIT)["branch"])["hello.txt"] == "hooked\n"


def test_a_filter_that_lives_in_the_git_folder_works(world):
    world.commit({".gitattributes": "*.enc filter=crypt\n", "a.enc": "locked\n"})
    write_script(world.repo / ".git/crypt/open", "sed s/locked/open/")
    world.git("config", "filter.crypt.smudge", '"$(git rev-parse --git-common-dir)"/crypt/open')
    assert world.files(world.task("cp a.enc seen.txt")["branch"])["seen.txt"] == "open\n"


def test_a_tag_with_odd_spaces_in_its_name_is_there(world):
    world.git("tag", "v1\u00a0x\u2028y")
    assert world.files(world.task("git tag > tags.txt")["branch"])["tags.txt"] == "v1\u00a0x\u2028y\n"


def test_a_submodule_with_folders_can_be_set_up_task_after_task(world):
    world.git("config", "--global", "protocol.file.allow", "always")
    world.commit({"deep/er/file": "x\n"}, branch="lib")
    publish(world, {}, f"git submodule add -q -b lib {world.origin} lib")
    for _ in range(2):
        assert world.task(EDIT, "--test", "test -f lib/deep/er/file")["status"] == "completed"


def test_the_tests_run_on_the_commit_with_what_the_hooks_changed(world):
    world.hook("pre-commit", "echo formatted > hello.txt; git add hello.txt")
    test = 'grep formatted hello.txt && git diff --quiet HEAD && git rev-parse HEAD > "$BOX/tested"'
    result = world.task(EDIT, "--test", test)
    assert (world.box / "tested").read_text().strip() == result["commit"]


@pytest.mark.parametrize("hook", ["pre-commit", "pre-push"])
def test_a_hooks_refusal_goes_back_to_the_engine(world, hook):
    world.hook(hook, "grep -q tidy hello.txt || { echo hello.txt is not tidy; exit 1; }")
    result = world.task("if grep -q 'hello.txt is not tidy'; then echo tidy; else echo hello; fi > hello.txt")
    assert world.files(result["branch"])["hello.txt"] == "tidy\n"
    assert len(world.log(result["branch"])) == 2


def test_a_secret_goes_back_to_the_engine_without_its_value(world):
    value = "made-up-Zq81xK40pL7v"
    engine = f'cat > "$BOX/prompt"; if grep -q "holds a secret" "$BOX/prompt"; then {EDIT}; else echo {value} > hello.txt; fi'
    result = world.task(engine, env={"DEPLOY_TOKEN": value})
    assert "hello.txt holds the value of DEPLOY_TOKEN" in (world.box / "prompt").read_text()
    assert value not in (world.box / "prompt").read_text()
    assert value not in world.git("log", "-p", result["branch"], cwd=world.origin)


def test_the_worktree_that_the_first_release_left_in_mid_turn_is_recovered(world):
    before = git_folder_of(world)
    old = world.launch(*first_release(world.root), "run", "Old", "--exec", f"echo old > old.txt; {WAIT}")
    until((world.box / "waiting").exists)
    old.kill()
    result = world.task(EDIT)
    assert world.files(result["branch"]) == {"README.md": "# App\n", "hello.txt": "hello\n"}
    (kept,) = [branch for branch in world.branches() if branch.startswith("cx-kept/")]
    assert world.files(kept)["old.txt"] == "old\n"
    assert git_folder_of(world) == before
    assert not world.processes()
