"""A seeded fault campaign: whatever happens, no work is lost. CAMPAIGN_ROUNDS sets its length."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from support.hub import Hub
from support.tools import basic_folder, need
from support.world import LOADER, PRODUCT, World, until

ROUNDS = int(os.environ.get("CAMPAIGN_ROUNDS", "27"))
# Each git command of the worker is two steps, before and after; so are the engine, setup, tests and hooks.
STEP = """echo >> "$BOX/steps"
n=$(wc -l < "$BOX/steps")
. "$BOX/at-steps"
exit 0
"""
ENGINE = """step; echo "work $CALL" > "work-$CALL.txt" && echo "work-$CALL.txt" >> "$BOX/written"; step
. "$BOX/in-engine"
"""
# It fails if that worker has been killed already: a dead process takes signals until it is reaped.
KILL = '{ pid=$(cat "$BOX/worker") && kill -9 "$pid" && mkdir "$BOX/killed-$pid"; } 2>/dev/null'
JUMPY_CLOCK = """import os, pathlib, time
def jumpy_time(real=time.time, box=pathlib.Path(os.environ["BOX"])):
    jump = int((box / "jump").read_text() or 0)
    if jump:
        (box / "fired" / "clock_jump").touch()
    return real() + jump
time.time = jumpy_time
"""
WAITS = {"RECONNECT_WAIT_S": 0.05, "RECONNECT_WAIT_LIMIT_S": 0.2, "TICK_S": 0.05, "SICK_RETRY_S": 0.1}
# A counted length can include the first few steps after the outcome, which run while the count is read.
TIDYING_S = 3


def mark(fault):
    """A shell command that records that the fault has fired, and at which step."""
    return f'wc -l < "$BOX/steps" > "$BOX/fired/{fault}"'


def once(name, action):
    """A shell line that tries the action each time it is reached, until that succeeds."""
    return f'[ -e "$BOX/spent-{name}" ] || {{ {action} && : > "$BOX/spent-{name}"; }}'


class Round:
    """One task on one worker. Each method that FAULTS names arms a fault."""

    def __init__(self, world, hub, seed, stack, lengths=None):
        self.world, self.hub, self.chance, self.stack = world, hub, random.Random(seed), stack
        self.lengths = lengths
        self.test, self.mend, self.hooks, self.workers = "step; touch junk", [], {}, []
        self.reclaim_chance = 0.4
        self.settled_at = None
        world.tune(**WAITS, READINESS_EVERY_S=0.5, FETCH_WAITS_S=[0.1])
        world.let_the_engine_signal()
        world.fake_claude()
        world.script("step", STEP)
        world.script("git", f'step </dev/null; {basic_folder()}/git "$@"; code=$?; step </dev/null; exit $code')
        (world.box / "engine.sh").write_text(ENGINE)
        (world.box / "fired").mkdir()
        for name in ("steps", "at-steps", "in-engine", "jump", "written"):
            (world.box / name).touch()

    def steps(self):
        return (self.world.box / "steps").read_text().count("\n")

    def fired(self):
        return set(os.listdir(self.world.box / "fired"))

    def kills(self):
        return sum(worker.code == -signal.SIGKILL for worker in self.workers)

    def write(self, name, text):
        with open(self.world.box / name, "a") as file:
            file.write(text + "\n")

    def at_some_step(self, name, action):
        """At that step or the next: two that run at once can both see the later number."""
        self.write("at-steps", f"[ $n -lt {self.chance.randint(1, self.lengths.clean)} ] || {once(name, action)}")

    def add_to_hook(self, name, line, where="repo"):
        self.hooks.setdefault(name, []).append(line)
        self.world.hook(name, "\n".join(self.hooks[name]), where)

    def crash(self):
        self.at_some_step("crash", f"{KILL} && {mark('crash')}")

    def crash_in_turn(self):
        self.write("in-engine", once("crash_in_turn", f"{KILL} && {mark('crash_in_turn')}"))

    def crash_again_in_recovery(self):
        self.crash_in_turn()
        first = '"$BOX/fired/crash_in_turn"'
        step = f"$(($(cat {first}) + {self.chance.randint(1, self.lengths.recovery)}))"
        again = once("crash_again", f"{KILL} && {mark('crash_again_in_recovery')}")
        self.write("at-steps", f"[ ! -s {first} ] || [ $n -lt {step} ] || {again}")

    def outage(self):
        self.at_some_step("outage", 'touch "$BOX/hub-down"; sleep 0.1')

    def refuse_some_times(self, fault):
        self.write(fault, "\n" * self.chance.randint(0, 2))
        return f'step; [ ! -s "$BOX/{fault}" ] || {{ sed -i 1d "$BOX/{fault}"; {mark(fault)}; exit 1; }}'

    def refused_push(self):
        self.add_to_hook("pre-receive", self.refuse_some_times("refused_push"), where="origin")

    def hanging_push(self):
        self.world.tune(GIT_TIMEOUT_S=2)
        hang = f'[ -e "$BOX/fired/hanging_push" ] || {{ {mark("hanging_push")}; sleep 600; }}'
        self.add_to_hook(self.chance.choice(["pre-receive", "post-receive"]), hang, where="origin")

    def failing_hook(self):
        hook = self.chance.choice(["pre-commit", "commit-msg", "pre-push"])
        self.add_to_hook(hook, self.refuse_some_times("failing_hook"))

    def missing_worktree(self):
        ask = 'touch "$BOX/delete-worktree" && while [ -e "$BOX/delete-worktree" ]; do sleep 0.01; done'
        self.test += "; " + once("missing_worktree", f"{ask} && {mark('missing_worktree')}")

    def clock_jump(self):
        self.at_some_step("clock_jump", f'echo {self.chance.choice([-86400, -60, 3600, 86400 * 30])} > "$BOX/jump"')

    def full_disk(self):
        """The agent's folder or the clone's .git is on a small tmpfs, which fills up at some step."""
        if os.geteuid():
            pytest.skip("mounting a tmpfs needs root")
        place = self.chance.choice([self.world.home / ".cortex", self.world.repo / ".git"])
        place.mkdir(exist_ok=True)
        saved = shutil.copytree(place, self.world.root / "saved")
        disk = self.world.box / "disk"  # so that a confined step can fill it
        self.mount(disk, "-t", "tmpfs", "-o", "size=4m", "tmpfs")
        self.mount(place, "--bind", shutil.copytree(saved, disk / "content"))
        overflow = f'cat /dev/zero 2>&1 >> {disk}/filler | grep -q "No space left"'
        fill = f'{overflow} && touch "$BOX/full" && {mark("full_disk")}'
        if self.chance.random() < 0.5:
            self.write("in-engine", once("full_disk", fill))
        else:
            self.at_some_step("full_disk", fill)
        self.mend.append(disk / "filler")

    def mount(self, place, *what):
        place.mkdir(exist_ok=True)
        subprocess.run([need("mount"), *what, place], check=True)
        self.stack.callback(subprocess.run, [need("umount"), "--lazy", place], check=True)

    def add_task(self):
        return self.hub.add("Survive", testCommand=self.test, context={"setupCommand": "step; touch installed"})

    def start(self):
        command = [sys.executable, "-I", "-S", "-c", JUMPY_CLOCK + LOADER, PRODUCT, "start", "a", "--hub", self.hub.url]
        line = 'echo $$ > "$BOX/worker"; exec "$@"'
        self.workers.append(self.world.launch("sh", "-c", line, "sh", *command, env={"CORTEX_API_KEY": self.hub.key}))
        return self.workers[-1]

    def is_over(self, task, awaited):
        """A fault that is still awaited gets its chance: the lead hands the task out again, or the worker tidies up."""
        waiting = awaited and awaited not in self.fired()
        if waiting and task.escalated:
            self.hub.clear(task)
            return False
        if task.state != "review" and not task.escalated:
            return False
        self.settled_at = self.settled_at or time.monotonic()
        return not waiting or time.monotonic() > self.settled_at + TIDYING_S

    def supervise(self, worker, task, awaited=None):
        """Play the service manager, the network and the operator until the task is settled."""
        box, hub, deadline = self.world.box, self.hub, time.monotonic() + 60
        while not self.is_over(task, awaited):
            assert time.monotonic() < deadline, hub.dump()
            if (box / "hub-down").exists():
                (box / "hub-down").unlink()
                hub.down()
                (box / "fired" / "outage").touch()
                time.sleep(self.chance.random() / 2)
                self.maybe_reclaim(task)
                hub.up()
            if (box / "delete-worktree").exists():
                shutil.rmtree(self.world.agent_dir() / "wt/a", ignore_errors=True)
                (box / "delete-worktree").unlink()
            if (box / "full").exists():
                time.sleep(0.5)
                for path in (*self.mend, box / "full"):
                    path.unlink(missing_ok=True)
            if worker.code is not None:
                self.maybe_reclaim(task)
                worker = self.start()
            time.sleep(0.01)
        return worker

    def maybe_reclaim(self, task):
        with self.hub.changed:
            if task.holder and task.state != "review" and self.chance.random() < self.reclaim_chance:
                self.hub.reclaim(task)

    def disarm(self):
        (self.world.box / "at-steps").write_text("")
        for path in self.mend:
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


def steps_to_review(folder, crash):
    """The steps of a round with no fault, or those after a crash in the engine's turn."""
    with World(folder) as world, Hub() as hub, ExitStack() as stack:
        play = Round(world, hub, 0, stack)
        play.reclaim_chance = 0
        world.tune(READINESS_EVERY_S=600)  # its probes would make a slow round a longer one
        if crash:
            play.crash_in_turn()
        task = play.add_task()
        play.supervise(play.start(), task)
        assert (task.state, task.attempt, play.kills()) == ("review", 1, int(crash))
        return play.steps() - (int((world.box / "fired" / "crash_in_turn").read_text()) if crash else 0)


@pytest.fixture(scope="session")
def lengths(tmp_path_factory):
    """Counted, since a fault armed for a step past the round's end would test nothing."""
    return SimpleNamespace(
        clean=steps_to_review(tmp_path_factory.mktemp("world"), crash=False),
        recovery=steps_to_review(tmp_path_factory.mktemp("world"), crash=True),
    )


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_no_work_is_lost(world, hub, seed, lengths, record_property):
    with ExitStack() as stack:
        play = Round(world, hub, seed, stack, lengths)
        first = FAULTS[seed % len(FAULTS)]
        others = play.chance.sample(["crash", "crash", *FAULTS], play.chance.randint(0, 2))
        faults = list(dict.fromkeys([first, *others]))
        for fault in faults:
            getattr(play, fault)()
        before = world.checkout_state()
        task = play.add_task()
        worker = play.supervise(play.start(), task, awaited=first)
        play.disarm()
        if worker.code is not None:
            worker = play.start()
        until(lambda: worker.code is not None or world.status()["link"] == "connected")
        world.cw("stop", "a")
        worker.wait(None)

        written = set((world.box / "written").read_text().split())
        record_property(
            "campaign_round",
            {
                "fired": {fault: fault in play.fired() for fault in faults},
                "lengths": vars(lengths),
                "kills": play.kills(),
                "files": len(written),
                "review": task.state == "review",
            },
        )
        assert first in play.fired(), (play.steps(), lengths)
        assert written <= places_of_work(world), faults
        for branch in world.branches():
            assert not {"junk", "installed"} & set(world.files(branch))
        sent = hub.sent("task.complete") + hub.sent("task.quota_exhausted")
        assert len({json.dumps(frame) for frame in sent}) == len({frame["attempt"] for frame in sent})
        until(lambda: not world.processes(), 5)
        assert world.checkout_state() == before
