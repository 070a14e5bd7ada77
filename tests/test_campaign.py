"""A seeded fault campaign: whatever happens, no work is lost. CAMPAIGN_ROUNDS sets its length."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from support.tools import basic_folder, need
from support.world import LOADER, PRODUCT, until

ROUNDS = int(os.environ.get("CAMPAIGN_ROUNDS", "48"))
# Each git command of the worker is two steps, before and after; so are the engine, setup, tests and hooks.
STEP = """echo >> "$HOME/steps"
n=$(wc -l < "$HOME/steps")
[ ! -e "$HOME/at-$n" ] || . "$HOME/at-$n"
"""
KILL = 'kill -9 "$(cat "$HOME/worker")"'
ENGINE = """step; echo "work $CALL" > "work-$CALL.txt" && echo "work-$CALL.txt" >> "$HOME/written"; step
[ ! -e "$HOME/in-engine" ] || . "$HOME/in-engine"
"""
JUMPY_CLOCK = (
    "import os, time; real = time.time; file = os.environ['HOME'] + '/jump'; "
    "time.time = lambda: real() + (int(open(file).read() or 0) if os.path.exists(file) else 0); "
)
WAITS = {"RECONNECT_WAIT_S": 0.05, "RECONNECT_WAIT_LIMIT_S": 0.2, "TICK_S": 0.05, "SICK_RETRY_S": 0.1}


class Round:
    def __init__(self, world, hub, seed, stack):
        self.world, self.hub, self.chance, self.stack = world, hub, random.Random(seed), stack
        self.test, self.mend, self.restarts = "step; touch junk", [], 0

    def write(self, name, text):
        with open(self.world.home / name, "a") as file:
            file.write(text + "\n")

    def at_some_step(self, line):
        self.write(f"at-{self.chance.randint(1, 75)}", line)

    def crash(self):
        self.at_some_step(KILL)

    def crash_again_in_recovery(self):
        self.write(
            "in-engine",
            f'rm "$HOME/in-engine"; n=$(wc -l < "$HOME/steps"); echo \'{KILL}\' > "$HOME/at-$((n + {self.chance.randint(1, 45)}))"; {KILL}',
        )

    def outage(self):
        self.at_some_step('touch "$HOME/hub-down"; sleep 0.1')

    def some_times(self, name, action):
        self.write(name, "\n" * self.chance.randint(0, 2))
        return f'step; [ -s "$HOME/{name}" ] || exit 0; sed -i 1d "$HOME/{name}"; {action}'

    def refused_push(self):
        self.world.hook("pre-receive", self.some_times("refusals", "exit 1"), where="origin")

    def hanging_push(self):
        self.world.tune(GIT_TIMEOUT_S=2)
        hook = self.chance.choice(["pre-receive", "post-receive"])
        self.world.hook(hook, 'rm "$HOME/hang" 2>/dev/null || exit 0; sleep 600', where="origin")
        self.write("hang", "")

    def failing_hook(self):
        self.world.hook(self.chance.choice(["pre-commit", "commit-msg", "pre-push"]), self.some_times("no", "exit 1"))

    def missing_worktree(self):
        self.test += '; [ -e "$HOME/deleted" ] || { touch "$HOME/deleted"; rm -rf "$PWD"; }'

    def clock_jump(self):
        self.at_some_step(f'echo {self.chance.choice([-86400, -60, 3600, 86400 * 30])} > "$HOME/jump"')

    def full_disk(self):
        """The agent's folder or the clone's .git is on a small tmpfs, which fills up at some step."""
        if os.geteuid():
            pytest.skip("mounting a tmpfs needs root")
        place = self.chance.choice([self.world.home / ".cortex", self.world.repo / ".git"])
        place.mkdir(exist_ok=True)
        saved = shutil.copytree(place, self.world.root / "saved")
        subprocess.run([need("mount"), "-t", "tmpfs", "-o", "size=4m", "tmpfs", place], check=True)
        self.stack.callback(subprocess.run, [need("umount"), "--lazy", place], check=True)
        shutil.copytree(saved, place, dirs_exist_ok=True)
        fill = f'cat /dev/zero > {place}/filler 2>/dev/null; touch "$HOME/full"'
        self.write("in-engine", f'rm "$HOME/in-engine"; {fill}') if self.chance.random() < 0.5 else self.at_some_step(
            fill
        )
        self.mend.append(place / "filler")

    def start(self):
        command = [sys.executable, "-I", "-S", "-c", JUMPY_CLOCK + LOADER, PRODUCT, "start", "a", "--hub", self.hub.url]
        line = 'echo $$ > "$HOME/worker"; exec "$@"'
        return self.world.launch("sh", "-c", line, "sh", *command, env={"CORTEX_API_KEY": self.hub.key})

    def supervise(self, worker, task):
        """Play the service manager, the network and the operator until the task is settled."""
        home, hub, deadline = self.world.home, self.hub, time.monotonic() + 60
        while not (task.state == "review" or task.escalated):
            assert time.monotonic() < deadline, hub.dump()
            if (home / "hub-down").exists():
                (home / "hub-down").unlink()
                hub.down()
                time.sleep(self.chance.random() / 2)
                self.maybe_reclaim(task)
                hub.up()
            if (home / "full").exists():
                time.sleep(0.5)
                for path in (*self.mend, home / "full"):
                    path.unlink(missing_ok=True)
            if worker.code is not None:
                self.restarts += 1
                self.maybe_reclaim(task)
                worker = self.start()
            time.sleep(0.01)
        return worker

    def maybe_reclaim(self, task):
        with self.hub.changed:
            if task.holder and task.state != "review" and self.chance.random() < 0.4:
                self.hub.reclaim(task)

    def disarm(self):
        for path in (*self.world.home.glob("at-*"), *self.mend):
            path.unlink(missing_ok=True)


FAULTS = [
    "crash",
    "crash_again_in_recovery",
    "outage",
    "refused_push",
    "hanging_push",
    "failing_hook",
    "missing_worktree",
    "full_disk",
    "clock_jump",
]


def places_of_work(world):
    """Every file on a branch of the origin, or in what `cw status` lists."""
    files = {name for branch in world.branches() for name in world.files(branch)}
    for kept in world.status()["kept"]:
        listed = (
            world.git("ls-tree", "--name-only", kept["commit"]).split() if kept["commit"] else os.listdir(kept["where"])
        )
        files.update(listed)
    return files


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_no_work_is_lost(world, hub, seed, request):
    world.tune(**WAITS, READINESS_EVERY_S=0.5, FETCH_WAITS_S=[0.1])
    world.fake_claude()
    world.script("step", STEP)
    world.script("git", f'step </dev/null; {basic_folder()}/git "$@"; code=$?; step </dev/null; exit $code')
    (world.home / "engine.sh").write_text(ENGINE)
    with ExitStack() as stack:
        play = Round(world, hub, seed, stack)
        faults = dict.fromkeys(
            [FAULTS[seed % len(FAULTS)], *play.chance.sample(["crash", "crash", *FAULTS], play.chance.randint(0, 2))]
        )
        for fault in faults:
            getattr(play, fault)()
        before = world.checkout_state()
        task = hub.add("Survive", testCommand=play.test, context={"setupCommand": "step; touch installed"})
        worker = play.supervise(play.start(), task)
        play.disarm()
        if worker.code is not None:
            worker = play.start()
        until(lambda: worker.code is not None or world.status()["link"] == "connected")
        world.cw("stop", "a")
        worker.wait(None)

        written = set((world.home / "written").read_text().split()) if (world.home / "written").exists() else set()
        assert written <= places_of_work(world), faults
        for branch in world.branches():
            assert not {"junk", "installed"} & set(world.files(branch))
        sent = hub.sent("task.complete") + hub.sent("task.quota_exhausted")
        assert len({json.dumps(frame) for frame in sent}) == len({frame["attempt"] for frame in sent})
        until(lambda: not world.processes(), 5)
        assert world.checkout_state() == before
        request.node.user_properties += [
            ("faults", " ".join(faults)),
            ("restarts", play.restarts),
            ("files", len(written)),
            ("state", task.state),
        ]
