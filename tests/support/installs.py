"""An installed copy of cw, and the line that installs it."""

from support.world import PROJECT

SCRIPT = PROJECT / "run-agent.sh"
STOCK_ROUTE = "/conductor/worker.mjs"
NODE_WORKER = b"#!/usr/bin/env node\nconsole.log(1)\n"


def piped(world, *args, script=None, **options):
    return world.run("bash", "-s", "--", *args, input=script or SCRIPT.read_bytes(), **options)


def cw(world, *args, **options):
    return world.run(world.home / ".local/bin/cw", *args, **options)


def installed(world):
    return (world.home / ".cortex/worker/cortex_worker.py").read_bytes()


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if "calls" not in path.parts}
