"""This version beside 0.1.0, taking turns on two copies of one project."""

from contextlib import contextmanager
from functools import partial

from bench.goals import NODE_FILES, mib
from bench.rig import Bench, compared, side_by_side, source_tree, status_mib, timed
from support.trespass import PLANTED
from support.world import write_files


@contextmanager
def both(files, **options):
    with Bench(files, **options) as new, Bench(files, as_first_release=True, **options) as old:
        yield new.start(), old.start()


def row(title, pair, measure, rounds):
    return compared(title, *side_by_side(*(partial(measure, bench) for bench in pair), rounds))


def rows():
    yield ("Measure", "This version", "0.1.0", "Ratio")
    for count in (200, 20_000):
        with both(source_tree(count)) as pair:
            yield row(f"A hub task, {count:,} files", pair, Bench.task, 9)
            yield row("The same with a test command", pair, lambda bench: bench.task(testCommand="true"), 9)
            yield row("The same through `cw run`", pair, Bench.by_hand, 9)
    with both({**source_tree(200), **NODE_FILES}, tools=["npm"], prepare="npm install") as pair:
        yield row("A hub task in an npm project", pair, Bench.task, 5)
        yield row("`cw ls`", pair, lambda bench: timed(lambda: bench.cw("ls")), 31)
        yield compared("Idle memory", *(status_mib(bench.pid) for bench in pair), show=mib)


def sandbox_rows():
    yield ("Measure", "Confined", "With `--sandbox off`", "Ratio")
    for refs in (0, 5000):
        with Bench(source_tree(200)) as confined, Bench(source_tree(200)) as free:
            free.world.env["CORTEX_SANDBOX"] = "off"
            pair = (confined, free)
            for bench in pair:
                write_files(bench.world.home, {**PLANTED, **{f".config/tool{n}/a": "" for n in range(100)}})
                make = (
                    f"seq {refs} | sed 's#.*#create refs/heads/b& HEAD#' | git update-ref --stdin; git pack-refs --all"
                )
                bench.sh(make)
                bench.start()
            yield row(f"A hub task with tests, {refs:,} refs", pair, lambda bench: bench.task(testCommand="true"), 9)
            yield row("The same through `cw run`", pair, lambda bench: bench.by_hand("--test", "true"), 9)
