"""Pull requests, with the real gh."""

import shutil
import sys

import pytest

import cortex_worker
from support.world import PRODUCT, PROJECT

EDIT = "echo hello > hello.txt"


def test_the_file_alone_takes_a_hub_task_through_claude_to_a_pull_request(world, hub):
    """On a copy of this very project, started as a user starts it."""
    names = world.git("ls-files", "-z", cwd=PROJECT).split("\0")[:-1]
    world.commit({name: (PROJECT / name).read_bytes() for name in names if (PROJECT / name).is_file()})
    github, alone = world.github(), shutil.copy(PRODUCT, world.root / "tmp")
    world.engine("claude")
    worker = world.launch(sys.executable, "-I", "-S", alone, "start", "--hub", hub.url, env={"CORTEX_API_KEY": hub.key})
    task = hub.add(
        "Count the sections",
        "STUB run grep -c '^# ====' cortex_worker.py > sections.txt\nSTUB say Counted.",
        testCommand="test -s sections.txt",
    )
    hub.wait_state(task, "review", timeout=90)
    (pull,) = github.pulls()
    assert (pull.title, pull.head, pull.base, pull.isDraft) == ("T1: Count the sections", task.branch, "main", False)
    assert task.result["prUrl"] == pull.url
    assert "Counted." in pull.body
    assert "tokens in" in pull.body
    assert int(world.git("show", f"{task.branch}:sections.txt", cwd=world.origin)) > 10
    assert "auto mode" not in task.result["summary"]
    assert hub.key not in worker.text


def test_failing_tests_make_a_draft_until_an_attempt_passes(world, hub):
    github = world.github()
    world.fake_claude()
    world.start(hub, "a", "--repair-rounds", "0")
    task = hub.add("Greet", 'SH touch "f$CALL"', testCommand="ls; test -e f3")
    hub.wait(lambda: task.escalated)
    (pull,) = github.pulls()
    assert pull.isDraft
    assert "Tests failed" in pull.body
    assert pull.url in task.error[:200]
    hub.clear(task)
    hub.wait_state(task, "review")
    (pull,) = github.pulls()
    assert not pull.isDraft
    assert "Tests passed" in pull.body
    assert task.result["prUrl"] == pull.url


def test_the_pull_request_goes_to_the_origin_and_not_to_an_upstream(world):
    github = world.github()
    world.git("remote", "add", "upstream", "git@github.com:someone/else.git")
    assert world.task(EDIT)["link"] == github.pulls()[0].url


def test_a_tasks_text_stays_text(world):
    github = world.github()
    world.task(
        f"{EDIT}; printf 'Fixes #12, closes acme/app#3. cc @octocat <!--\\n```\\n'",
        "--test",
        "printf '````\\n@everyone\\n'; seq 100000",
        title="--fix: resolves #7 for @team/ops",
    )
    (pull,) = github.pulls()
    assert "resolves issue #7 for @\u200bteam/ops" in pull.title
    assert "> Fixes issue #12, closes issue acme/app#3. cc @\u200boctocat <\u200b!--\n> ```\n" in pull.body
    assert pull.body.count("\n`````\n") == 2
    assert pull.body.endswith("100000\n`````\n")


def test_without_gh_the_result_says_why_and_has_a_compare_link(world):
    world.github()
    (world.bin / "gh").unlink()
    result = world.task(EDIT)
    assert result["link"] == f"https://github.com/acme/app/compare/main...{result['branch']}?expand=1"
    assert "gh is not installed" in result["summary"]
    assert result["prUrl"] is None


def test_a_failing_gh_leaves_the_task_completed(world):
    world.github()
    result = world.task(EDIT, env={"GH_TOKEN": "revoked"})
    assert "Bad credentials" in result["summary"]
    assert "/compare/" in result["link"]


@pytest.mark.parametrize(
    "origin, link",
    [
        ("https://me:pw@github.com/a/b.git/", "https://github.com/a/b/compare/main...cx/x%23?expand=1"),
        ("ssh://git@ssh.github.com:443/a/b.git", "https://github.com/a/b/compare/main...cx/x%23?expand=1"),
        (
            "git@gitlab.example.com:a/sub/b.git",
            "https://gitlab.example.com/a/sub/b/-/merge_requests/new"
            "?merge_request%5Bsource_branch%5D=cx%2Fx%23&merge_request%5Btarget_branch%5D=main",
        ),
        ("git@bitbucket.org:a/b.git", "https://bitbucket.org/a/b/pull-requests/new?source=cx/x%23&dest=main"),
        ("http://gitea.lan:3000/a/b", "http://gitea.lan:3000/a/b/compare/main...cx/x%23"),
        ("https://git.example.com/a/b", ""),
        ("C:\\repos\\b.git", ""),
        ("/srv/github/b.git", ""),
    ],
)
def test_compare_links(origin, link):
    assert cortex_worker.compare_url(origin, "main", "cx/x#") == link


def test_a_persons_own_pull_request_keeps_its_text_and_stays_a_draft(world):
    world.commit({"mine.txt": "mine\n"}, branch="feature")
    github = world.github()
    world.run("gh", "pr", "create", "--draft", "--base=main", "--head=feature", "--title=Mine", "--body=My notes")
    world.task(EDIT, "--branch", "feature")
    (pull,) = github.pulls()
    assert (pull.title, "My notes" in pull.body, pull.isDraft) == ("Mine", True, True)


def test_a_passing_refusal_of_github_is_tried_again(world):
    github = world.github()
    world.tune(GH_WAITS_S=[0.01])
    real = (world.bin / "gh").resolve()
    refuse = "echo 'pull request create failed: HTTP 502: Bad Gateway' >&2; exit 1"
    world.script("gh", f'[ -e "$BOX/once" ] || {{ touch "$BOX/once"; {refuse}; }}\nexec {real} "$@"')
    world.task(EDIT)
    assert len(github.pulls()) == 1
