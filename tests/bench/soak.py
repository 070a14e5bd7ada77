"""2,000 tasks in a row: nothing that belongs to the agent may grow."""

import os
import statistics

from bench.rig import Bench, ms, source_tree, status_mib


def rows():
    yield ("Tasks done", "Median task", "Memory", "Threads", "File handles", "Refs in the clone", "Agent's folder")
    with Bench(source_tree(200)) as bench:
        bench.start()
        times = []
        for done in range(100, 2001, 100):
            tasks = [bench.hub.add("Bench", review=False, testCommand=":") for _ in range(100)]
            times += map(bench.finish, tasks)
            bench.hub.tasks.clear()
            # As a forge does once they are merged. Otherwise the origin's growth is what is measured.
            bench.sh(
                "git for-each-ref --format='delete %(refname)' refs/heads/cx | git update-ref --stdin",
                bench.world.origin,
            )
            bench.move_base()
            if done in (100, 500, 1000, 1500, 2000):
                bench.settle()
                counts = [len(os.listdir(f"/proc/{bench.pid}/{name}")) for name in ("task", "fd")]
                counts.append(len(bench.world.git("for-each-ref").splitlines()))
                size = sum(path.lstat().st_size for path in bench.world.agent_dir().rglob("*")) / 2**20
                memory = f"{status_mib(bench.pid):.1f} MiB"
                yield (f"{done:,}", ms(statistics.median(times[-100:])), memory, *map(str, counts), f"{size:.1f} MiB")
