"""What this version stores can be opened by 0.1.0, to which an update can be rolled back."""

from support.releases import first_release
from support.scripts import EDIT
from support.world import until


def test_the_first_release_opens_what_an_idle_agent_has_stored(world, hub, agent):
    world.hook("pre-receive", 'mkdir "$BOX/once" 2>/dev/null || exit 0; exit 1', where="origin")
    refused = hub.add("Refused", EDIT, fallbacks=[{"executor": "codex"}], route={"executor": "claude"})
    hub.wait_state(refused, "review")
    world.hook("pre-commit", "exit 1")
    drafted = hub.add("Drafted", EDIT)
    hub.wait(lambda: drafted.escalated)
    until(lambda: not world.status()["unconfirmed"])
    world.cw("stop", "a")
    (world.repo / ".git/hooks/pre-commit").unlink()
    old = first_release(world.root)
    status = world.run(*old, "status", "a", "--json").json
    assert status["damaged"] == []
    assert [kept["kind"] for kept in status["kept"]] == ["draft"]
    assert len(world.run(*old, "history", "--json").json) == 4
    world.run(*old, "restart", "a")
    hub.clear(drafted)
    assert "hello.txt" in world.files(hub.wait_state(drafted, "review").branch)
