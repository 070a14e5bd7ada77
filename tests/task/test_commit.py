"""The commit holds what the engine changed: all of it, and nothing else."""

import pytest

from support.world import write_files

EDIT = "echo hello > hello.txt"
LINES = "".join(f"line {number}\n" for number in range(20))


def changed(world, result):
    return world.git("diff", "--name-status", "--no-renames", "origin/main", result["commit"]).split()


def test_files_of_setup_and_tests_stay_out(world):
    result = world.task(
        EDIT,
        "--setup",
        "echo s > setup.log; echo s >> README.md; mkdir gen; echo s > gen/a",
        "--test",
        "echo t > coverage.xml; ! test -e hello.txt || echo t >> hello.txt; echo t >> setup.log",
    )
    assert world.files(result["branch"]) == {"README.md": "# App\n", "hello.txt": "hello\n"}


def test_files_of_setup_are_not_the_engines_work(world):
    result = world.task("true", "--setup", "echo s > setup.log; echo s >> README.md", code=1)
    assert result["error"].startswith("no changes")


def test_a_file_of_setup_never_enters_the_object_store(world):
    world.task(EDIT, "--setup", "echo private > .env")
    (world.root / "probe").write_text("private\n")
    assert world.git("cat-file", "-t", world.git("hash-object", world.root / "probe"), check=False) == ""


def test_a_file_of_setup_that_the_engine_edits_and_adds_is_its_work(world):
    result = world.task("echo more >> made.txt; git add made.txt", "--setup", "echo made > made.txt")
    assert world.files(result["branch"])["made.txt"] == "made\nmore\n"


def test_edits_of_setup_and_engine_to_one_file_are_told_apart(world):
    world.commit({"a.txt": LINES})
    result = world.task("sed -i 's/line 18/engine/' a.txt", "--setup", "sed -i 's/line 1$/setup/' a.txt")
    assert world.files(result["branch"])["a.txt"] == LINES.replace("line 18", "engine")


def test_where_they_cannot_be_told_apart_the_engines_file_is_taken(world):
    result = world.task("echo engine >> README.md", "--setup", "echo setup >> README.md")
    assert world.files(result["branch"])["README.md"] == "# App\nsetup\nengine\n"
    assert "both changed README.md" in result["summary"]


@pytest.mark.parametrize(
    "engine",
    [
        f"{EDIT}; git add -A; git commit -qm one; git commit -q --allow-empty -m two",
        f"git checkout -qb elsewhere; {EDIT}; git add -A; git commit -qm one",
        f"git checkout -qb elsewhere; {EDIT}; git add hello.txt; git commit -qm one; git checkout -q -",
        f"{EDIT}; git add hello.txt; git commit -qm one; git checkout -q --detach origin/main",
        f"git checkout -q --detach; {EDIT}",
        f"git checkout -q --orphan bare; {EDIT}",
        f'{EDIT}; touch "$(git rev-parse --git-dir)/index.lock"',
    ],
)
@pytest.mark.parametrize("hooks", [False, True])
def test_whatever_the_engine_does_with_git_its_work_is_one_commit(world, engine, hooks):
    if hooks:
        world.hook("pre-commit", "true")
    result = world.task(engine, "--setup", "echo s > setup.log")
    assert world.git("rev-parse", result["branch"], cwd=world.origin) == result["commit"]
    assert changed(world, result) == ["A", "hello.txt"]
    assert len(world.log(result["branch"])) == 2


def test_an_engine_that_commits_and_then_fails_loses_nothing(world):
    result = world.task(f"{EDIT}; git add -A; git commit -qm one; exit 9", code=1)
    assert "exit 9" in result["error"]
    assert changed(world, result) == ["A", "hello.txt"]


@pytest.mark.parametrize(
    "hide", ["git update-index --assume-unchanged README.md", "git update-index --skip-worktree README.md", "true"]
)
def test_no_index_flag_or_setting_hides_an_edit(world, hide):
    world.git("config", "core.ignoreStat", "true")
    result = world.task(f"{hide}; echo '# Bpp' > README.md")  # the same size, and most likely the same second
    assert world.files(result["branch"])["README.md"] == "# Bpp\n"


def test_every_kind_of_change_is_taken(world):
    world.commit({"gone": "x", "run.sh": "x", "dir/a": "x", "file": "x", "local.env": "x"})
    result = world.task(
        "rm gone; chmod +x run.sh; rm -r dir; ln -s run.sh dir; rm file; mkdir file; echo y > file/b;"
        "echo y > 'sp ace\tTiếng*'; printf 'local.env\\n*.out\\n' > .gitignore;"
        "git rm -q --cached local.env; echo y > junk.out; echo y > kept.out; git add -f kept.out"
    )
    assert set(world.files(result["branch"])) == {
        "README.md",
        ".gitignore",
        "run.sh",
        "dir",
        "file/b",
        "sp ace\tTiếng*",
        "kept.out",
    }
    modes = world.git("ls-tree", result["commit"], "dir", "run.sh").split()
    assert (modes[0], modes[4]) == ("120000", "100755")


def test_an_install_stays_out_even_if_the_engine_unignores_it(world):
    world.commit({".gitignore": "node_modules/\n"})
    result = world.task(": > .gitignore; git add -A", "--setup", "mkdir -p node_modules/a; touch node_modules/a/b.js")
    assert changed(world, result) == ["M", ".gitignore"]


def test_a_repair_round_starts_from_the_engines_files(world):
    engine = (
        'if [ -e hello.txt ]; then ls > "$BOX/seen"; cat hello.txt >> "$BOX/seen"; touch fixed; else ' + EDIT + "; fi"
    )
    result = world.task(engine, "--test", "touch junit.xml; sed -i s/hello/formatted/ hello.txt; test -e fixed")
    assert (world.box / "seen").read_text().split() == ["README.md", "hello.txt", "hello"]
    assert changed(world, result) == ["A", "fixed", "A", "hello.txt"]


def test_a_gc_during_the_tests_does_not_take_the_snapshot(world):
    result = world.task(EDIT, "--test", "git reset -q --hard; git gc -q --prune=now")
    assert changed(world, result) == ["A", "hello.txt"]


def test_a_hook_that_reformats_and_fails_is_tried_again(world):
    world.hook("pre-commit", "grep -q HELLO hello.txt || { echo HELLO > hello.txt; exit 1; }")
    world.hook("commit-msg", 'echo "Hooked: $(git branch --show-current)" >> "$1"')
    result = world.task(EDIT)
    assert world.files(result["branch"])["hello.txt"] == "HELLO\n"
    assert f"Hooked: {result['branch']}" in world.git("log", "-1", "--format=%B", result["commit"])


def test_a_hook_cannot_restage_leftovers(world):
    world.hook("pre-commit", "git add -A")
    result = world.task(EDIT, "--setup", "echo s > setup.log; echo s >> README.md", "--test", "touch junit.xml")
    assert changed(world, result) == ["A", "hello.txt"]


def test_work_that_a_hook_refuses_is_kept_and_not_pushed(world):
    world.hook("pre-commit", "echo lint says no; exit 1")
    result = world.task(EDIT, code=1)
    (ref,) = world.kept_refs()
    assert "lint says no" in result["error"]
    assert ref in result["kept"]
    assert ref in world.cw("ls").out
    assert (world.git("show", f"{ref}:hello.txt"), world.branches()) == ("hello", ["main"])


def test_the_pre_push_hook_runs(world):
    world.hook("pre-push", "cat hello.txt; exit 1")
    assert "hello" in world.task(EDIT, code=1)["error"]
    assert world.branches() == ["main"]
    assert world.kept_refs()


def test_the_post_checkout_hook_runs_as_for_a_new_worktree_every_time(world):
    world.hook("post-checkout", 'echo "$1 $3" >> from-hook')
    for _ in range(2):
        result = world.task("cp from-hook seen")
        assert world.files(result["branch"]) == {"README.md": "# App\n", "seen": f"{'0' * 40} 1\n"}


@pytest.mark.parametrize(
    "engine, cause",
    [
        ("git init -q nested; echo hello > nested/hello.txt", "a git repository inside"),
        ("echo hello > hello.txt; rm -rf .git", "no longer a worktree"),
        (
            "git checkout -qb x; echo a > README.md; git commit -qam a; git checkout -q -; echo b > README.md;"
            "git commit -qam b; git rebase x; echo hello > hello.txt",
            "half done",
        ),
    ],
)
def test_work_that_a_commit_would_spoil_is_set_aside_whole(world, engine, cause):
    result = world.task(engine, code=1)
    (saved,) = world.home.glob(".cortex/worker/*/kept/*/**/hello.txt")
    assert cause in result["error"]
    assert "/kept/" in result["kept"]
    assert "whole folder" in world.cw("ls").out
    assert changed(world, world.task("echo 2 > two")) == ["A", "two"]
    assert saved.read_text() == "hello\n"


def add_submodule(world):
    world.git("config", "--global", "protocol.file.allow", "always")
    world.git("clone", "--bare", world.origin, world.root / "lib.git")
    world.git("submodule", "add", world.root / "lib.git", "lib")
    world.git("commit", "-m", "Add lib")
    world.git("push")
    world.git("config", "--remove-section", "submodule.lib")


def test_submodules_are_set_up_without_touching_the_users_config(world):
    add_submodule(world)
    before = world.checkout_state()
    for _ in range(2):
        assert world.files(world.task("cp lib/README.md copy")["branch"])["copy"] == "# App\n"
    assert world.checkout_state() == before


@pytest.mark.parametrize("flags", [(), ("--setup", "")])
def test_edits_inside_a_submodule_are_set_aside(world, flags):
    add_submodule(world)
    assert "submodule lib" in world.task("echo hello > lib/hello.txt; touch other", *flags, code=1)["error"]
    assert list(world.home.glob(".cortex/worker/*/kept/*/lib/hello.txt"))


def test_stashed_work_is_kept_and_reported(world):
    result = world.task("echo more >> README.md; git stash -q", code=1)
    (ref,) = world.kept_refs()
    assert ref in result["summary"]
    assert world.git("show", f"{ref}:README.md") == "# App\nmore"


def test_copied_files_reach_the_task_and_never_the_commit(world):
    world.profile(copy=[".env", "certs"])
    (world.repo / ".env").write_text("PORT=1\n")
    (world.repo / "certs").mkdir()
    (world.repo / "certs" / "a.pem").write_text("pem\n")
    result = world.task("cat .env certs/a.pem > seen; echo B=2 >> .env; git add -A")
    assert changed(world, result) == ["A", "seen"]
    assert world.files(result["branch"])["seen"] == "PORT=1\npem\n"


def test_a_copied_file_cannot_come_from_outside_the_repository(world):
    world.profile(copy=[".env"])
    (world.repo / ".env").symlink_to(world.home / ".gitconfig")
    assert "leads out of the repository" in world.task(EDIT, code=1)["error"]


def test_a_sparse_clone_gives_the_task_every_file(world):
    world.commit({"a/x": "x", "b/y": "y"})
    world.pull()
    world.git("sparse-checkout", "set", "a")
    assert changed(world, world.task("cp b/y copy; git checkout -q -- .")) == ["A", "copy"]


def test_large_files_go_through_lfs(world):
    world.use("git-lfs")
    world.git("lfs", "install")
    world.git("remote", "set-url", "origin", f"file://{world.origin}")
    (world.repo / ".gitattributes").write_text("*.bin filter=lfs diff=lfs merge=lfs -text\n")
    (world.repo / "old.bin").write_text("old content\n")
    world.git("add", ".")
    world.git("commit", "-m", "Use LFS")
    world.git("push")
    files = world.files(world.task("cp old.bin seen; echo new content > new.bin")["branch"])
    assert files["seen"] == "old content\n"
    assert files["new.bin"].startswith("version https://git-lfs")
    assert len([path for path in world.origin.glob("lfs/objects/**/*") if path.is_file()]) == 2
    secret = {"DEPLOY_TOKEN": "t0ps3cret-value-42"}
    assert "leak.bin holds" in world.task("echo $DEPLOY_TOKEN > leak.bin", env=secret, code=1)["error"]


SECOND_TURN = '[ -e "$BOX/turn" ] || ! touch "$BOX/turn"'


def test_a_repair_that_undoes_everything_is_no_success(world):
    result = world.task(f"if {SECOND_TURN}; then rm bad; else touch bad; fi", "--test", "! test -e bad", code=1)
    assert result["error"].startswith("no changes")


def test_an_edit_to_a_file_of_setup_survives_a_repair_round(world):
    engine = f"if {SECOND_TURN}; then touch fixed; git add fixed; else echo more >> made.txt; git add made.txt; fi"
    result = world.task(
        engine, "--setup", "test -e made.txt || echo made > made.txt", "--test", "test -e fixed && grep more made.txt"
    )
    assert world.files(result["branch"]).get("made.txt") == "made\nmore\n"


def test_a_nested_repository_is_set_aside_even_if_the_engine_staged_it(world):
    engine = "git init -q web; echo work > web/a; git -C web add a; git -C web commit -qm one; git add -A"
    assert "git repository inside" in world.task(engine, code=1)["error"]


def test_a_commit_made_on_a_detached_head_is_not_lost(world):
    engine = f"git checkout -q --detach; {EDIT}; git add -A; git commit -qm one; git checkout -q -"
    assert "hello.txt" in world.files(world.task(engine)["branch"])


def test_a_side_branch_that_is_in_the_commit_is_not_kept_after_a_repair(world):
    engine = f"if {SECOND_TURN}; then touch fixed; else git checkout -qb side; {EDIT}; git add -A; git commit -qm x; fi"
    world.task(engine, "--test", "test -e fixed")
    assert world.kept_refs() == []


def test_a_file_that_git_would_normalise_is_not_the_engines_work(world):
    world.commit({"old.txt": b"a\r\n"})
    write_files(world.repo, {".git/info/attributes": "*.txt text\n"})  # as if .gitattributes came after the file
    assert world.task("true", code=1)["error"].startswith("no changes")


def test_the_log_of_a_service_that_setup_started_stays_out(world):
    setup = "setsid sh -c 'while sleep 0.05; do echo tick; done' > server.log 2>&1 & sleep 0.2"
    assert "server.log" not in world.files(world.task(f"{EDIT}; sleep 0.3", "--setup", setup)["branch"])


def test_a_file_that_the_engine_unignores_and_writes_is_committed(world):
    world.commit({".gitignore": "/gen/\n"})
    result = world.task(
        "sleep 0.02; : > .gitignore; echo x > gen/by-engine.txt", "--setup", "mkdir gen; touch gen/by-setup"
    )
    assert changed(world, result) == ["M", ".gitignore", "A", "gen/by-engine.txt"]


def test_the_tests_of_a_merge_still_have_setups_edits(world):
    world.commit({"config": "blank\n"})
    world.commit({"mine": "1\n"}, branch="feature")
    other = f"cd {world.root}/colleague && git commit -q --allow-empty -m theirs && git push -q origin HEAD:feature"
    flags = ("--branch", "feature", "--setup", "echo ready > config", "--test", "grep ready config")
    assert world.task(f"{EDIT}; {other}", *flags, code=None)["error"] is None


def test_a_repair_round_still_has_the_files_of_a_setup_that_the_engine_mended(world):
    world.commit({"broken": "1\n"}, branch="feature")
    engine = "if [ -e broken ]; then rm broken; else touch fixed; fi"
    flags = ("--branch", "feature", "--setup", "test ! -e broken && touch made", "--test", "ls made fixed")
    result = world.task(engine, *flags, code=None)
    assert result["error"] is None, result["testOutput"]


def test_hooks_in_a_folder_that_only_the_clone_has_still_run(world):
    write_files(world.repo, {".husky/_/pre-commit": "#!/bin/sh\necho husky says no; exit 1"})
    (world.repo / ".husky/_/pre-commit").chmod(0o755)
    world.git("config", "core.hooksPath", ".husky/_")
    assert "husky says no" in world.task(EDIT, code=1)["error"]


@pytest.mark.parametrize("title, subject", [("feat(ui): add it", "feat(ui): add it"), ("Add it.", "chore: add it")])
def test_a_hook_that_wants_conventional_commits_gets_one(world, title, subject):
    world.hook("commit-msg", """head -n 1 "$1" | grep -qE '^(feat|chore)(\\(.*\\))?: [a-z]'""")
    result = world.task(EDIT, title=title)
    assert world.log(result["branch"])[0] == f"{subject} ({result['key']})"
