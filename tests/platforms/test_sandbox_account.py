"""The sandbox, for a real account that has never been root."""

import json
import shlex

import pytest

from platforms.account import Account
from platforms.tools import program
from support.trespass import ACTS, ACTS_OF_AN_ENGINE, PLANTED, script_of
from support.world import GITCONFIG, PRODUCT, write_files

QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"


@pytest.fixture
def account():
    with Account() as account:
        write_files(account.shared, {**PLANTED, ".gitconfig": GITCONFIG, "cw.py": PRODUCT.read_bytes()})
        setup = f"cp -r {account.shared}/. . && git init -q app && cd app && echo x > README.md && git add . && git commit -qm One"
        assert account.run(setup).returncode == 0
        yield account


def task(account, *flags):
    done = account.run(
        f"cd app; sleep 600 & VICTIM=$! python3 ~/cw.py run Try --json {shlex.join(flags)}; kill $!",
        timeout=120,
    )
    assert "no sandbox" not in done.stderr
    return json.loads(done.stdout)


def test_the_forbidden_acts_of_an_engine_a_hook_and_the_tests_are_refused(account):
    write_files(account.shared, {"engine": script_of(ACTS_OF_AN_ENGINE, "~/app"), "acts": script_of(ACTS, "~/app")})
    done = account.shared / "done"
    hook = f"printf '#!/bin/sh\\nsh {account.shared}/acts >> {done}; echo hook >> {done}' > app/.git/hooks/pre-commit"
    account.run(f"{hook}; chmod +x app/.git/hooks/pre-commit")
    engine = f"sh {account.shared}/engine >> {done}; echo engine >> {done}; touch a"
    result = task(account, "--exec", engine, "--test", f"sh {account.shared}/acts >> {done}; echo tests >> {done}")
    assert result["status"] == "completed"
    assert done.read_text().splitlines() == ["engine", "hook", "tests"]


def test_a_test_runs_in_chromium_with_its_own_sandbox(account):
    page = "echo '<script>document.write(6 * 7)</script>' > page.html"
    test = f'PATH=/usr/bin:$PATH {program("chromium")} --headless {QUIET} --dump-dom "file://$PWD/page.html" | grep 42'
    assert task(account, "--exec", page, "--test", test)["status"] == "completed"
