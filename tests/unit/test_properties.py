"""Seeded properties of the parsers that we wrote. FUZZ_ROUNDS multiplies their length."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest

import cortex_worker as cw
from support.world import DATA, need

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))
ODD_VALUES = [
    None,
    True,
    -1,
    1e308,
    float("nan"),
    10**30,
    "",
    "\ud800\0",
    [],
    [None, [1]],
    {},
    {"type": []},
    "x" * 9000,
]


def mutated(value, chance):
    """A JSON value with some of its parts replaced or left out."""
    if chance.random() < 0.08:
        return chance.choice(ODD_VALUES)
    if isinstance(value, dict):
        return {key: mutated(item, chance) for key, item in value.items() if chance.random() > 0.03}
    return [mutated(item, chance) for item in value] if isinstance(value, list) else value


def soup(chance, pieces, most):
    return "".join(chance.choices(pieces, k=chance.randint(0, most)))


def json_lines(paths):
    return [json.loads(line) for path in sorted(paths) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize("name", cw.ENGINES)
def test_any_event_stream_ends_in_a_verdict(name):
    events, chance = json_lines((DATA / "captures" / name).glob("*.jsonl")), random.Random(1)
    kinds = set()
    for _ in range(300 * ROUNDS):
        engine = cw.ENGINES[name].events(cw.Turn("", Path("/repo"), Path("/none")), cw.Transcript(None, Path("/repo")))
        for event in chance.choices(events, k=8):
            engine.read(cw.as_dict(mutated(event, chance)))
        engine.transcript.flush()
        verdict = engine.judge(chance.choice([0, 1, 3, 173]), "some error")
        assert min(engine.usage) >= 0
        json.dumps([engine.usage.to_json(), cw.iso_time(verdict.reset_at)], allow_nan=False)
        kinds.add(verdict.finish)
    assert {cw.Finish.OK, cw.Finish.FAILED} <= kinds


def test_any_offer_gives_a_task_that_is_usable_or_refused():
    frames = [line["frame"] for line in json_lines((DATA / "wire").glob("*.jsonl")) if "task" in line.get("frame", {})]
    chance, usable = random.Random(2), 0
    for _ in range(2000 * ROUNDS):
        data = json.dumps(mutated(chance.choice(frames), chance)).encode()
        frame = cw.parse_frame(data[: chance.choice([None, None, chance.randrange(len(data))])], False)
        task = cw.parse_task(cw.as_dict(frame.get("task")), False)
        try:
            cw.check_task(task)
        except cw.CwError as refusal:
            assert refusal.fix
            continue
        usable += 1
        assert "\n" not in task.subject
        assert "\0" not in cw.build_prompt(task, cw.Situation())
        assert task.attempt >= 1
        assert not task.id.startswith("task_") or cw.is_branch_name(f"cx-kept/{task.ref_key}-1")
    assert usable > 100


def test_any_text_gives_a_reset_time_in_the_near_future():
    pieces = [
        "resets ",
        "try again at ",
        "reset after ",
        "in ",
        "Jan ",
        "Feb 30, ",
        "5th, ",
        "2027 ",
        "9999 ",
        "0",
        "13",
        "8:59",
        ":99",
        "am",
        " PM",
        " (UTC)",
        " (Asia/Ho_Chi_Minh)",
        " (../x)",
        " (/)",
        " (Asia)",
        "2h",
        "1.5s",
        "9" * 12 + "d",
        "٣",
    ]
    chance, now = random.Random(3), 1_798_873_176
    for _ in range(5000 * ROUNDS):
        assert now < cw.reset_time(soup(chance, pieces, 8), now) < now + 40 * 86400
    # Soup alone is seldom readable, so it is also poured round a span and a time of day.
    for _ in range(500 * ROUNDS):
        minutes = chance.randint(1, 50_000)
        hour = chance.randint(1, 11)
        noise = soup(chance, [piece for piece in pieces if "reset" not in piece and "again" not in piece], 4)
        assert cw.reset_time(f"{noise} reset after {minutes}m; {noise}", now) == now + 60 * minutes
        when = cw.reset_time(f"{noise} resets {hour}:29pm (UTC); {noise}", now)
        assert when == now - now % 86400 + (12 + hour) * 3600 + 30 * 60


def test_a_remote_never_gives_its_credentials_away():
    chance = random.Random(4)
    links = 0
    for _ in range(5000 * ROUNDS):
        start = chance.choice(["https://", "HTTP://", "ssh://", "git+ssh://"]) + soup(chance, ["me", "%40", "."], 2)
        url = f"{start}:PASSWORD{soup(chance, ['@', ':', '!', 'x'], 3)}@" + soup(
            chance, ["github.com", "gitlab.x", ":22", ":", "/", "a/b", ".git", " ", "\n", "?"], 6
        )
        link = cw.compare_url(url, "main", "cx/a b")
        assert "PASSWORD" not in link + cw.strip_credentials(url) + cw.redact(url)
        assert not set(link) & set(" \n")
        links += bool(link)
    assert links > 10


def test_a_branch_name_that_we_accept_is_one_for_git():
    pieces, chance = (
        ["a", "é", "/", ".", ".lock", "-", "@", "{", " ", "~", "*", "\\", "\x7f", "HEAD", "#"],
        random.Random(5),
    )
    names = {name for _ in range(600 * ROUNDS) if cw.is_branch_name(name := soup(chance, pieces, 4))}
    assert len(names) > 30
    for name in names:
        assert subprocess.run(["git", "check-ref-format", "--branch", name], capture_output=True).returncode == 0, name


def test_ranges_agree_with_npms_semver():
    chance = random.Random(6)

    def partial():
        numbers = [str(chance.randint(0, 3)) for _ in range(chance.randint(0, 3))]
        wild = [chance.choice("xX*") for _ in range(chance.randint(not numbers, 3 - len(numbers)))]
        return chance.choice(["", "", "v"]) + ".".join(numbers + wild)

    def alternative():
        operators = ["", "=", "<", "<=", ">", ">=", "^", "~", "~>", ">= ", "^ "]
        words = [chance.choice(operators) + partial() for _ in range(chance.randint(0, 2))]
        return f"{partial()} - {partial()}" if chance.random() < 0.15 else chance.choice([" ", "  "]).join(words)

    cases = [
        (
            [chance.randint(0, 4) for _ in range(3)],
            chance.choice(["||", " || "]).join(alternative() for _ in range(chance.randint(1, 2))),
        )
        for _ in range(5000 * ROUNDS)
    ]
    script = (
        "const semver = require(process.argv[1]), cases = JSON.parse(require('fs').readFileSync(0));"
        "console.log(JSON.stringify(cases.map(([v, range]) => semver.satisfies(v.join('.'), range))))"
    )
    package = Path(need("semver")).resolve().parent.parent
    answers = json.loads(
        subprocess.check_output([need("node"), "-e", script, package], input=json.dumps(cases).encode())
    )
    assert [case for case, answer in zip(cases, answers) if cw.satisfies(tuple(case[0]), case[1]) != answer] == []


def test_any_range_is_answered_or_called_unreadable():
    pieces = ["1", "0", ".", "x", "*", "^", "~", ">", "=", " ", "-", "||", "v", "+", "a", "٣", "9" * 20]
    chance = random.Random(7)
    answers = set()
    for _ in range(5000 * ROUNDS):
        try:
            answers.add(cw.satisfies((1, 0, 0), soup(chance, pieces, 7)))
        except ValueError:
            answers.add("unreadable")
    assert answers == {True, False, "unreadable"}
