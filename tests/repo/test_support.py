"""The stand-in for claude prints nothing that the real one does not."""

import json

from support.world import DATA


def events(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_within(fake, real):
    for name, value in fake.items():
        assert type(value) is type(real[name]), name
        if isinstance(value, dict):
            assert_within(value, real[name])


def test_the_events_have_the_fields_of_the_recording(world):
    world.fake_claude()
    real = events((DATA / "captures/claude/success.jsonl").read_text(encoding="utf-8"))
    init, result = events(world.run("claude", "-p", input="Hello").out)
    for fake, recorded in [(init, real[0]), (result, real[-1])]:
        assert (fake["type"], fake["subtype"]) == (recorded["type"], recorded["subtype"])
        assert_within(fake, recorded)


def test_the_prompt_scripts_it(world):
    world.fake_claude()
    prompt = "Do this.\nSH echo $CALL >made\nSH SAY='a \"b\" \\\nSH c'\n"
    init, result = events(world.run("claude", "--resume", "old", input=prompt).out)
    assert (init["session_id"], result["result"]) == ("old", 'a "b" \\\nc')
    assert (world.repo / "made").read_text() == "1\n"
    assert len(events(world.run("claude", "-p", input="SH exit 3", code=3).out)) == 1
    first, _ = world.calls()
    assert (first.args, first.prompt) == (["--resume", "old"], prompt)
