import signal

import pytest

from support.hub import Hub
from support.installs import STOCK_ROUTE, piped
from support.releases import release
from support.world import World


def pytest_configure():
    # A shell's background job ignores SIGINT, and the product would inherit that in the Ctrl-C tests.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def world(tmp_path_factory):
    # Not tmp_path, whose name is long: a Unix socket's path must stay under about 100 characters.
    with World(tmp_path_factory.mktemp("world")) as world:
        yield world


@pytest.fixture
def hub():
    with Hub() as hub:
        yield hub


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Show with a failure what the product printed and what the hub received."""
    report = yield
    if report.failed and call.when == "call":
        fixtures = getattr(item, "funcargs", {})
        if "hub" in fixtures:
            report.sections.append(("hub", fixtures["hub"].dump()))
        for process in fixtures["world"].spawned[-4:] if "world" in fixtures else []:
            report.sections.append((f"process {process.pid}, exit code {process.code}", process.text[-4000:]))
    return report


def pytest_terminal_summary(terminalreporter):
    """Add up the seeded runs. Only reports reach this process under xdist, so each round's figures come in one."""
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    if tasks := [value for report in reports for name, value in report.user_properties if name == "fresh_clone_task"]:
        terminalreporter.line(
            f"as in a fresh clone: {tasks.count('completed')} completed, {tasks.count('failed')} failed"
        )
    rounds = [value for report in reports for name, value in report.user_properties if name == "campaign_round"]
    if not rounds:
        return
    terminalreporter.section("fault campaign")
    terminalreporter.line(f"rounds: {len(rounds)}")
    for name in ("clean", "recovery"):
        counts = [played["lengths"][name] for played in rounds]
        terminalreporter.line(f"steps, {name}: {min(counts)} to {max(counts)}")
    for name, label in {"review": "tasks that reached review", "kills": "kills", "files": "engine files"}.items():
        terminalreporter.line(f"{label}: {sum(played[name] for played in rounds)}")
    for fault in sorted({fault for played in rounds for fault in played["fired"]}):
        fired = [played["fired"][fault] for played in rounds if fault in played["fired"]]
        terminalreporter.line(f"{fault}: {fired.count(True)} fired, {fired.count(False)} armed but not fired")


@pytest.fixture
def agent(world, hub):
    """A running worker named "a", with the stand-in for claude: a task's "SH " lines are its work."""
    world.fake_claude()
    return world.start(hub)


@pytest.fixture
def quick(world, hub):
    """An agent whose waits are short."""
    world.tune(
        RECONNECT_WAIT_S=0.05,
        RECONNECT_WAIT_LIMIT_S=0.2,
        TICK_S=0.05,
        SICK_RETRY_S=0.1,
        FETCH_WAITS_S=[],
        READINESS_EVERY_S=0.5,
    )
    world.fake_claude()
    return world.start(hub)


@pytest.fixture
def served(world, hub):
    """A hub that serves this release, and a machine that can fetch it."""
    world.use("python3", "curl")
    world.fake_claude()
    world.env.update(SHELL="/bin/bash", CORTEX_SKIP_CHECK="1")
    hub.files[STOCK_ROUTE] = release()


@pytest.fixture
def copy(world, hub, served):
    """This release, installed from the hub."""
    piped(world, "version", "--hub", hub.url)
