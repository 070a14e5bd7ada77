"""The goals, each a ratio to a yardstick taken in the same run."""

import json
import os
import subprocess
import sys
import time

from bench.rig import Bench, compared, median, side_by_side, source_tree, status_mib, timed
from support.world import need

PACKAGE = {"name": "app", "dependencies": {"eslint": "9.39.1", "typescript": "5.9.3", "express": "5.1.0"}}
NODE_FILES = {"package.json": json.dumps(PACKAGE), ".gitignore": "node_modules\n"}


def mib(size):
    return f"{size:.1f} MiB"


def back_to_back(bench, count):
    tasks = [bench.hub.add("Bench") for _ in range(count + 1)]
    times = iter([bench.finish(task) for task in tasks][1:])
    bench.settle()
    return median(times.__next__, count)


def git_rows():
    with Bench(source_tree(20_000)) as bench:
        ours, plain = side_by_side(bench.start().task, bench.plain, 7)
        yield compared("Assignment to outcome, 20,000 files, base moved", ours, plain, "0.11x")
        yield compared("The same, tasks back to back", back_to_back(bench, 11), plain, "0.25x")
    with Bench(source_tree(200)) as bench:
        yield compared("The same, 200 files, base moved", *side_by_side(bench.start().task, bench.plain, 21), "0.66x")


def npm_row():
    with Bench({**source_tree(200), **NODE_FILES}, tools=["npm"], prepare="npm install") as bench:
        os.mkfifo(started := bench.world.box / "started")

        def until_engine():
            bench.settle()
            bench.move_base()
            task = bench.hub.add("Bench")
            started.read_bytes()
            took = time.perf_counter() - task.assigned_at
            bench.finish(task)
            bench.settle()
            return took

        bench.start()
        both = side_by_side(until_engine, lambda: timed(lambda: bench.sh("npm ci")), 7)
        yield compared("Assignment to engine start, npm project, base moved", *both, "0.1x")


def idle_node_mib():
    with subprocess.Popen([need("node"), "-e", "setInterval(() => {}, 1e6)"]) as node:
        time.sleep(1)
        size = status_mib(node.pid)
        node.kill()
    return size


def write_events(path, size):
    """A turn as claude prints it: a thought, a tool call, and its result."""
    common = {"parent_tool_use_id": None, "session_id": "0" * 36, "uuid": "0" * 36}
    blocks = [
        ("assistant", {"type": "text", "text": "Let me look at the next file. " * 8}),
        ("assistant", {"type": "tool_use", "id": "t", "name": "Read", "input": {"file_path": "src/app.js"}}),
        ("user", {"type": "tool_result", "tool_use_id": "t", "content": "const value = compute(key);\n" * 80}),
    ]
    turn = "".join(
        json.dumps({"type": kind, "message": {"content": [block]}, **common}) + "\n" for kind, block in blocks
    )
    path.write_text(turn * (size // len(turn)))


def process_rows():
    with Bench(source_tree(200), tls=True) as bench:
        bench.start().task()
        idle = sum(map(status_mib, bench.world.processes()))
        yield compared("Idle memory over wss after a task", idle, idle_node_mib(), "0.66x", show=mib)
        before = bench.cpu_ticks()
        time.sleep(30)
        yield ("Idle CPU in 30 s between readiness checks", f"{(bench.cpu_ticks() - before) * 10} ms", "", "", "none")
        write_events(events := bench.world.box / "events", 200_000_000)
        parse = f"import json\nfor line in open({str(events)!r}, 'rb'): json.loads(line)"
        both = side_by_side(bench.task, lambda: timed(lambda: bench.run(sys.executable, "-I", "-S", "-c", parse)), 3)
        yield ("Peak memory while an engine prints 200 MB", mib(status_mib(bench.pid, "VmHWM")), "", "", "45 MiB")
        yield compared("Time for those 200 MB", *both, "2.5x")
        parser = [os.path.realpath(sys.executable), "-I", "-S", "-c", "import argparse; argparse.ArgumentParser()"]
        both = side_by_side(lambda: timed(lambda: bench.cw("ls")), lambda: timed(lambda: bench.run(*parser)), 51)
        yield compared("`cw ls` through the launcher", *both, "1.8x")


def rows():
    yield ("Measure", "cw", "Yardstick", "Ratio", "Goal")
    for group in (git_rows, npm_row, process_rows):
        yield from group()
