"""A new user with no pip and no Node, and the operator's nginx configuration from the docs."""

import re
import shutil
import subprocess

import pytest

from platforms.account import Account
from platforms.nginx import Nginx
from platforms.tools import program
from support.releases import VERSION, release
from support.scripts import EDIT
from support.services import SUPPORT
from support.world import PROJECT, until

SNAPSHOT = """cd; find . -path ./calls -prune -o -path ./app/.git -prune -o -print | sort; cat .bashrc .profile
    cd app; git for-each-ref; git worktree list; git status --short; cat .git/config"""


def test_from_the_piped_line_to_a_task_an_update_a_bad_update_and_uninstall(tmp_path, hub):
    served = tmp_path / "served"
    served.mkdir()
    (served / "cortex_worker.py").write_bytes(release())
    shutil.copy(PROJECT / "run-agent.sh", served)
    hub.files["/conductor/worker.mjs"] = b"#!/usr/bin/env node\n"
    block = re.search(r"```nginx\n(.*?)```", (PROJECT / "docs/serving.md").read_text(), re.S)[1]
    block = block.replace("/srv/cortex-worker", str(served)).replace("http://127.0.0.1:8317", hub.url)
    with Nginx(tmp_path / "nginx", block) as nginx, Account() as account:
        shutil.copy(SUPPORT / "fake_claude.sh", account.bin / "claude")
        (account.bin / "claude").chmod(0o755)
        ca = shutil.copy(nginx.ca, account.shared)

        def sh(line, code=0):
            done = account.run(line, {"SSL_CERT_FILE": ca, "CURL_CA_BUNDLE": ca})
            assert done.returncode == code, done
            return done.stdout + done.stderr

        sh(f"""! which pip node && git init -q --bare -b main {account.shared}/app.git && git clone {account.shared}/app.git &&
            cd app && git -c user.name=A -c user.email=a@example.test commit --allow-empty -m First && git push origin HEAD:main""")
        before = sh(SNAPSHOT)
        sh(
            f"cd app; curl -fsSL {nginx.url}/conductor/run-agent.sh | CORTEX_API_KEY={hub.key} bash -s -- start --daemon --hub {nginx.url}"
        )
        hub.wait_state(hub.add("Greet", f"{EDIT}\nSH mkdir -p ro/x; chmod 500 ro/x ro"), "review")
        assert "running" in sh("bash -ic 'cw ls'")
        (served / "cortex_worker.py").write_bytes(release("9.0.0"))
        assert f"from v{VERSION} to v9.0.0" in sh(".local/bin/cw update --restart")
        (served / "cortex_worker.py").write_bytes(release("9.1.0")[:200_000])
        assert "nothing was changed" in sh(".local/bin/cw update --restart", code=1)
        hub.wait_state(hub.add("Next", EDIT), "review")
        assert "#!/usr/bin/env node" in sh(f"curl -fsS {nginx.url}/conductor/worker.mjs")
        sh(".local/bin/cw uninstall -y; rm -f .bash_history")
        until(lambda: not account.pids())
        assert sh(SNAPSHOT) == before
        assert hub.key not in nginx.access_log.read_text()


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_a_new_terminal_finds_cw(world, shell):
    world.cw("install", env={"SHELL": program(shell)})
    assert VERSION in world.run(program(shell), "-ic", "cw version", env={"TERM": "dumb"}).out


def test_shellcheck():
    scripts = [
        "run-agent.sh",
        ".ci/run",
        "tests/run",
        "tests/bench/run",
        "tests/support/install-tools",
        "tests/platforms/install-tools",
    ]
    done = subprocess.run([program("shellcheck"), *scripts], cwd=PROJECT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
