"""Every feature and command, on inputs that the code was not tuned to."""

import asyncio
import json
import socket
import subprocess
import threading
from functools import partial

from bench.goals import NODE_FILES
from bench.rig import Bench, compared, median, ms, side_by_side, source_tree, status_mib, timed
from support.tools import CACHE
from support.world import PRODUCT, until

HEADING = ("Case", "cw", "Plain commands", "Ratio")


def both_ways(title, bench, rounds=5, setup="true"):
    """Through `cw run` and through the hub, cold and warm."""
    plain = partial(bench.plain, setup)
    yardstick = median(plain, rounds)
    yield compared(f"{title}: first `cw run`", bench.by_hand(), yardstick)
    yield compared(f"{title}: later `cw run`", median(bench.by_hand, rounds), yardstick)
    first = bench.hub.add("Bench")
    bench.start()
    yield compared(f"{title}: first hub task on a cold machine", bench.finish(first), yardstick)
    yield compared(f"{title}: later hub task", median(bench.task, rounds), yardstick)


def review_round(bench):
    bench.finish(task := bench.hub.add("Bench"))
    bench.settle()
    bench.move_base()
    bench.hub.reject(task, "Again.")
    took = bench.finish(task, 2)
    bench.settle()
    return took


def delay(port, one_way):
    """A local port that leads to `port`, with each direction delayed."""

    async def pump(reader, writer):
        later = partial(asyncio.get_running_loop().call_later, one_way)
        while data := await reader.read(65536):
            later(writer.write, data)
        later(writer.close)

    async def connect(reader, writer):
        await asyncio.sleep(2 * one_way)  # the TCP handshake
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer), return_exceptions=True)

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return server.sockets[0].getsockname()[1]


def move_origin_away(bench):
    world = bench.world
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [f"--port={port}", "--listen=127.0.0.1", "--export-all", "--enable=receive-pack"]
    daemon = subprocess.Popen(
        [f"{world.git('--exec-path')}/git-daemon", *options, f"--base-path={world.origin.parent}"]
    )
    bench.callback(daemon.kill)
    url = f"git://127.0.0.1:{delay(port, 0.05)}/app.git"
    for clone in (world.repo, world.root / "plain"):
        world.git("remote", "set-url", "origin", url, cwd=clone)
    until(lambda: world.git("ls-remote", check=False))


def tasks():
    yield HEADING
    for count in (300, 3_000, 30_000):
        with Bench(source_tree(count)) as bench:
            yield from both_ways(f"{count:,} files", bench)
            yield compared(
                f"{count:,} files: review round", *side_by_side(partial(review_round, bench), bench.plain, 3)
            )
            yield compared(
                f"{count:,} files: with a test command",
                *side_by_side(partial(bench.task, testCommand=":"), bench.plain, 3),
            )
            yield (f"{count:,} files: the agent's peak memory", f"{status_mib(bench.pid, 'VmHWM'):.0f} MiB", "", "")
    with Bench(source_tree(300)) as bench:
        refs = "seq 5000 | sed 's,.*,create refs/heads/old/& main,' | git update-ref --stdin; git pack-refs --all"
        bench.sh(refs, cwd=bench.world.origin)
        bench.sh("git fetch -q; git pack-refs --all; cd ../plain; git fetch -q; git pack-refs --all")
        yield from both_ways("5,000 branches", bench)
    with Bench(source_tree(300)) as bench:
        move_origin_away(bench)
        yield from both_ways("Origin 100 ms away", bench)


def installs():
    python = (
        '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = ["flask", "rich", "httpx"]\n'
    )
    yield HEADING
    for tool, files, lock, setup in (
        ("npm", NODE_FILES, "npm install", "npm ci"),
        ("pnpm", NODE_FILES, "pnpm install", "pnpm install --frozen-lockfile"),
        ("uv", {"pyproject.toml": python, ".gitignore": ".venv\n"}, "uv sync -q", "uv sync -q --locked"),
    ):
        with Bench({**source_tree(300), **files}, tools=[tool], prepare=lock) as bench:
            yield from both_ways(f"{tool} project", bench, 3, setup)


def linux():
    folder = CACHE / "bench" / "linux"
    if not list(folder.glob("usr/src/*.tar.xz")):
        folder.mkdir(parents=True, exist_ok=True)
        package = "$(apt-cache depends linux-source | sed -n 's/.*Depends: //p')"
        subprocess.run(f"apt-get download {package} && dpkg -x *.deb . && rm *.deb", shell=True, cwd=folder, check=True)
    yield HEADING
    with Bench(
        {},
        prepare=f"/usr/bin/xz -dc {folder}/usr/src/linux-source-*.tar.xz | tar x --strip-components=1; rm .gitignore",
    ) as bench:
        yield from both_ways(f"Linux source, {len(bench.world.git('ls-files').splitlines()):,} files", bench, 3)
        yield ("The agent's peak memory", f"{status_mib(bench.pid, 'VmHWM'):.0f} MiB", "", "")


def commands():
    yield ("Command", "1 agent, short logs", "50 agents, 10 MB logs, 1 MB of history each")
    with Bench(source_tree(300)) as bench:
        bench.hub.files["/conductor/worker.py"] = PRODUCT.read_bytes()
        bench.start().task()
        lines = ["version", "ls", "ls --json", "status a", "logs a", "tail a", "history a", "history", "hub-url"]
        lines += ["check", "check --if-changed", "doctor a", "update", "restart a"]

        def measure():
            times = [median(lambda line=line: timed(partial(bench.cw, *line.split())), 7) for line in lines]
            return [*times, timed(partial(bench.cw, "stop", "a")), timed(partial(bench.cw, "restart", "a"))]

        small, folder = measure(), bench.world.agent_dir()
        history = (folder / "history.jsonl").read_text()
        for path in (folder / "worker.log", *folder.glob("tasks/*.log")):
            path.write_text("12:00:00 a line of the log, of the usual length or thereabouts\n" * 160_000)
        for number in range(50):
            other = bench.world.agent_dir(f"agent{number}" if number else "a")
            other.mkdir(exist_ok=True)
            (other / "history.jsonl").write_text(history * (1_000_000 // len(history)))
            for name in ("state.json", "start.json") if number else ():
                (other / name).write_text(json.dumps(json.loads((folder / name).read_text())))
        for line, before, after in zip([*lines, "stop a", "restart a (stopped)"], small, measure()):
            yield (f"`cw {line}`", ms(before), ms(after))
        bench.pid = bench.world.state()["pid"]
        yield ("A review round, which looks its task up in the history", "", ms(review_round(bench)))
