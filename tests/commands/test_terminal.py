"""Usage errors, and output on any terminal or pipe."""

import os
import subprocess
import sys

import pytest

import cortex_worker
from support.world import PRODUCT


def test_no_error_on_a_closed_pipe_or_a_narrow_console(world):
    read, write = os.pipe()
    os.close(read)
    for args in (["help"], ["ls", "--json"], ["run", "Task", "--exec", "touch a"]):
        done = subprocess.run(
            [sys.executable, "-I", "-S", PRODUCT, *args],
            stdout=write,
            stderr=subprocess.PIPE,
            env=world.env,
            cwd=world.repo,
        )
        assert (done.returncode, done.stderr) == (0, b"")
    os.close(write)
    narrow = world.run(
        sys.executable,
        PRODUCT,
        "run",
        "Việt",
        "--exec",
        "touch a; printf 'Tiếng ✓ \\377'",
        env={"PYTHONIOENCODING": "ascii"},
    )
    assert "+ completed" in narrow.out
    assert "Ti?ng" in narrow.out


@pytest.mark.parametrize("env, coloured", [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_only_on_a_terminal(world, env, coloured):
    ours, theirs = os.openpty()
    subprocess.run([sys.executable, PRODUCT, "ls"], stdout=theirs, env={**world.env, **env}, check=True)
    assert (b"\x1b[" in os.read(ours, 4096)) == coloured
    assert "\x1b" not in world.cw("ls").out
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    "args",
    [
        ["strat"],
        ["start", "--nope"],
        ["start", "12"],
        ["start", "a", "b"],
        ["start", "a", "--agent-id", "b"],
        ["start", "--agent-id="],
        ["start", "--engines", "Claude"],
        ["start", "--engines", ","],
        ["stop", "a", "--all"],
        ["start", "--engine-timeout", "0"],
        ["start", "--engine-timeout=nan"],
        ["ls", "a"],
        ["ls", "--all"],
        ["start", "-y"],
        ["run"],
        ["run", " "],
        ["run", "x", "--repair-rounds=-1"],
        ["start", "--api-key", "key-0123456789", "--bad"],
    ],
)
def test_bad_usage_exits_2(world, args):
    refused = world.cw(*args, code=2)
    assert refused.err.startswith("cw: ")
    assert not refused.out
    assert "0123456789" not in refused.err


def test_flags_with_no_use_are_ignored_and_every_command_has_an_example(world):
    assert "No agents" in world.cw("ls", "-df", "--repo=x", "--probe").out
    assert {world.cw(word).out for word in ("version", "--version", "-v")} == {f"{cortex_worker.__version__}\n"}
    for name in cortex_worker.COMMANDS:
        assert "example:" in world.cw(name, "--help").out
        assert f"  {name} " in world.cw().out
