"""run-agent.ps1 under the real pwsh."""

import pytest

from platforms import pwsh
from support.releases import VERSION, release
from support.scripts import EDIT
from support.world import PROJECT

SCRIPT = PROJECT / "run-agent.ps1"


@pytest.fixture
def shell(world, hub):
    world.use("python3")
    world.fake_claude()
    hub.files = {"/conductor/worker.mjs": release("9.0.0"), "/conductor/run-agent.ps1": SCRIPT.read_bytes()}
    return lambda *args: pwsh.run(args, world.home, {**world.env, "CORTEX_API_KEY": hub.key}, world.repo)


def one_line(hub, words):
    return f'& ([scriptblock]::Create((irm {hub.url}/conductor/run-agent.ps1))) {words}; "alive $LASTEXITCODE"'


def test_it_keeps_to_the_syntax_of_5_1():
    assert pwsh.syntax_problems(SCRIPT) == []
    assert SCRIPT.read_bytes().isascii()


def test_the_one_line_starts_an_agent_and_leaves_the_shell_open(world, hub, shell):
    done = shell("-Command", one_line(hub, f"start a -d --engines claude,codex --hub {hub.url}"))
    assert "This machine is ready" in done.stdout, done
    assert done.stdout.endswith("alive 0\n"), done
    hub.wait_state(hub.add("Greet", EDIT), "review")
    assert (world.status()["version"], world.status()["engines"]) == ("9.0.0", ["claude", "codex"])
    hub.files["/conductor/worker.mjs"] = b"<html>"
    done = shell("-Command", one_line(hub, "status nobody"))
    assert "using the installed copy" in done.stderr
    assert done.stdout.endswith("alive 1\n")


def test_from_a_file_it_takes_the_copy_beside_it_and_passes_the_exit_code_on(shell):
    assert shell("-File", SCRIPT, "version").stdout == f"{VERSION}\n"
    assert shell("-File", SCRIPT, "start", "--nope").returncode == 2


def test_a_python_that_only_advertises_is_passed_over(world, shell):
    world.script("py", "echo Python was not found, run without arguments to install from the Store; exit 49")
    assert shell("-File", SCRIPT, "version").returncode == 0
    (world.bin / "python3").unlink()
    done = shell("-File", SCRIPT, "version")
    assert done.returncode == 1
    assert "winget install" in done.stderr


def test_a_script_that_is_cut_off_does_nothing(world, hub, shell):
    whole = SCRIPT.read_bytes()
    for end in (len(whole) // 2, whole.index(b"\n} @("), whole.index(b"\n} @(") + 3):
        hub.files["/conductor/run-agent.ps1"] = whole[:end]
        shell("-Command", one_line(hub, f"version --hub {hub.url}"))
        assert not (world.home / ".cortex").exists()
