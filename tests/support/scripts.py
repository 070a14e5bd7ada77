"""Lines for the stand-in engine, which runs a task's "SH " lines."""

from support.process import until

EDIT = "SH echo hello > hello.txt"
ONLY_FIRST = 'SH [ "$CALL" = 1 ] || return'
# Waits in mid-turn until `go`.
BLOCK = 'SH touch "$BOX/began"; until [ -e "$BOX/go" ]; do sleep 0.02; done'


def began(world):
    until((world.box / "began").exists)


def go(world):
    (world.box / "go").touch()


def daemon(world, hub, name="a", *flags, **options):
    """`cw start -d`, with the stand-in engine."""
    if not (world.bin / "claude").exists():
        world.fake_claude()
    env = {"CORTEX_API_KEY": hub.key, **options.pop("env", {})}
    return world.cw("start", name, "-d", "--hub", hub.url, *flags, env=env, **options)
