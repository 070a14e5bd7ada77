"""The manual says what the product does."""

import argparse
import re

import pytest

import cortex_worker
from support.scripts import BLOCK, began
from support.world import PRODUCT, PROJECT

PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted(PROJECT.glob("docs/*.md"))]


def page(name):
    return (PROJECT / name).read_text(encoding="utf-8")


def shell_lines(text):
    return [line for block in re.findall(r"```sh\n(.*?)```", text, re.S) for line in block.splitlines()]


def test_the_readmes_first_command_needs_only_python_and_git_and_prints_the_transcript(world):
    first, second, _ = shell_lines(page("README.md"))
    world.use("python3")
    world.commit({"cortex_worker.py": PRODUCT.read_bytes()})
    world.pull()

    def shape(text):
        return re.sub(r"\d\.\d s|run-\w{6}|\b[0-9a-f]{12}\b", "#", text)

    assert shape(world.run("sh", "-c", first).out) == shape(re.search(r"```text\n(.*?)```", page("README.md"), re.S)[1])
    assert second == "tests/run"
    assert f" {second} " in page(".ci/run")


def test_the_readmes_install_line(world, hub, served):
    hub.files["/conductor/run-agent.sh"] = (PROJECT / "run-agent.sh").read_bytes()
    line = shell_lines(page("README.md"))[2].replace("https://hub.example.com", hub.url).replace("...", hub.key)
    assert "connected to the hub" in world.run("bash", "-c", line).out


@pytest.mark.parametrize("name", cortex_worker.COMMANDS)
def test_the_reference_has_each_commands_flags(name):
    text, parser = page("docs/commands.md"), cortex_worker.build_parser(name)
    shown = [action for action in parser._actions if action.option_strings and action.help != argparse.SUPPRESS][1:]
    row = re.search(rf"(?m)^\| `cw {name}[ `].*", text)[0]
    assert parser.description in row
    assert re.findall(r"`(--[\w-]+)`", row) == [flag.option_strings[-1] for flag in shown]
    for flag in shown:
        assert f"| `{', '.join(flag.option_strings)} {flag.metavar or ''}".strip() + f"` | {flag.help} |" in text


def test_every_command_line_in_the_manual_parses():
    lines = [
        line.partition("#")[0].split() for path in PAGES for line in shell_lines(page(path)) if line.startswith("cw ")
    ]
    assert len(lines) > 20
    for words in lines:
        assert cortex_worker.parse_arguments(words[1:]).command == words[1]


def test_every_variable_profile_key_and_kind_is_documented():
    variables = set(re.findall(r'"(CORTEX_[A-Z_]+[A-Z])"', page("cortex_worker.py"))) - {"CORTEX_MCP_TOKEN"}
    assert "CORTEX_HUB_URL" in variables
    assert [name for name in variables if f"`{name}`" not in page("docs/commands.md")] == []
    assert [key for key in cortex_worker.PROFILE_KEYS if f"| `{key}` |" not in page("docs/profile.md")] == []
    assert [kind for kind in cortex_worker.KeptKind if f"| `{kind.value}` |" not in page("docs/reviewing.md")] == []


def test_every_json_field_is_documented(world, hub, agent):
    result = world.task("touch a")
    hub.add("Slow", BLOCK)
    began(world)
    (listed,) = world.cw("ls", "--json").json
    fields = {*result, *result["usage"], *listed, *listed["task"], *world.cw("history", "--json").json[0]}
    assert [field for field in fields if f"`{field}`" not in page("docs/commands.md")] == []


def test_links_lead_somewhere():
    for path in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page(path)):
            headings = re.findall(r"(?m)^#+ (.*)", page(path.parent / target if target else path))
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (path.name, target, anchor)
