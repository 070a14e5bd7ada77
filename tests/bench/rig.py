"""An installed cw, a hub and a repository, with the plain commands that a task stands for."""

import itertools
import os
import random
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from support.hub import Hub
from support.releases import first_release
from support.tools import CACHE
from support.world import World, write_files

# Builtins only, so that its own time is next to nothing.
INSTANT_ENGINE = """case $1 in -p) ;; *) echo 2.1.358; exit ;; esac
[ ! -p "$BOX/started" ] || echo > "$BOX/started"
[ ! -e "$BOX/events" ] || cat "$BOX/events"
echo "$CORTEX_TASK_ID $$" >> change.txt
echo '{"type":"result","is_error":false,"result":"Done."}'"""
NETWORK_SETTINGS = ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "HTTPS_PROXY", "NO_PROXY")


def source_tree(count):
    chance = random.Random(count)
    return {f"src/m{n // 1000}/p{n // 50}/f{n}.js": f"// {chance.random()}\n" * 40 for n in range(count)}


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def median(measure, rounds):
    return statistics.median(measure() for _ in range(rounds))


def side_by_side(ours, yardstick, rounds):
    """Medians of turns taken in alternation, so that both meet the same noise."""
    pairs = [(ours(), yardstick()) for _ in range(rounds)]
    return tuple(map(statistics.median, zip(*pairs)))


def ms(seconds):
    return f"{seconds * 1000:,.0f} ms"


def compared(title, ours, yardstick, *more, show=ms):
    return (title, show(ours), show(yardstick), f"{ours / yardstick:.2f}x", *more)


def status_mib(pid, field="VmRSS"):
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


class Bench(ExitStack):
    def __init__(self, files, tls=False, tools=(), prepare="true", as_first_release=False):
        super().__init__()
        world = self.world = self.enter_context(World(self.enter_context(tempfile.TemporaryDirectory(prefix="bench"))))
        world.env.update({name: os.environ[name] for name in NETWORK_SETTINGS if name in os.environ})
        world.env.update(npm_config_cache=str(CACHE / "bench/npm"), npm_config_audit="false", npm_config_fund="false")
        world.env.update(npm_config_prefer_offline="true", npm_config_update_notifier="false", UV_NATIVE_TLS="1")
        world.use(*tools)
        write_files(world.repo, files)
        self.sh(
            f"{prepare} && git add -Af . ':!node_modules' ':!.venv' && git -c gc.auto=0 commit -qm Project && git gc -q && git push -q"
        )
        self.sh(f"git -C {world.origin} gc -q; git clone -q {world.origin} {world.root}/plain")
        pair = world.certificate() if tls else None
        if pair:  # beside the system's authorities, as on a real machine
            world.env["SSL_CERT_FILE"] = str(world.root / "bundle.pem")
            Path(world.env["SSL_CERT_FILE"]).write_text(
                Path("/etc/ssl/certs/ca-certificates.crt").read_text() + pair[0].read_text()
            )
        self.hub, self.numbers = self.enter_context(Hub(tls=pair)), itertools.count()
        world.script("claude", INSTANT_ENGINE)
        if as_first_release:
            world.run(*first_release(world.root), "install")
        else:
            world.cw("install")
        self.launcher = str(world.home / ".local/bin/cw")
        self.cw("version")

    def run(self, *argv, cwd=None):
        subprocess.run(argv, cwd=cwd or self.world.repo, env=self.world.env, check=True, stdout=subprocess.DEVNULL)

    def sh(self, line, cwd=None):
        self.run("sh", "-ec", line, cwd=cwd)

    def cw(self, *args):
        self.run(self.launcher, *args)

    def start(self, name="a"):
        self.cw("start", name, "-d", "--hub", self.hub.url, "--api-key", self.hub.key)
        self.pid = self.world.state(name)["pid"]
        self.settle()
        return self

    def cpu_ticks(self):
        return sum(map(int, Path(f"/proc/{self.pid}/stat").read_text().split()[13:17]))

    def settle(self):
        """Wait until the agent has finished tidying up."""
        while True:
            before = self.cpu_ticks()
            time.sleep(0.25)
            if before == self.cpu_ticks() and len(self.world.processes()) == 1:
                return

    def move_base(self):
        self.world.commit({f"moved/{next(self.numbers) % 5}.txt": str(time.time())})

    def finish(self, task, outcomes=1):
        frame = self.hub.wait_outcome(task, outcomes, timeout=600)
        assert frame["status"] == "completed", frame
        return task.outcome_at - task.assigned_at

    def task(self, **fields):
        """Seconds from assignment to outcome, for an idle agent whose base has moved."""
        self.settle()
        self.move_base()
        took = self.finish(self.hub.add("Bench", **fields))
        self.settle()
        return took

    def by_hand(self, *flags):
        self.move_base()
        return timed(lambda: self.cw("run", "Bench", *flags))

    def plain(self, setup="true"):
        self.move_base()
        branch, tree = f"plain-{next(self.numbers)}", self.world.root / "plain-tree"
        steps = f"""git fetch -q origin --prune; git worktree add -q --no-track -B {branch} {tree} origin/main
            cd {tree}; {setup}; echo x >> change.txt; git add -A; git commit -qm Bench; git push -q origin {branch}
            cd - >/dev/null; git worktree remove --force {tree}"""
        return timed(lambda: self.sh(steps, cwd=self.world.root / "plain"))
