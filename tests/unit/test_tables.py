"""The decisions that need no process, each as a table."""

import json

import pytest

import cortex_worker as cw
from cortex_worker import Departure, Ending, GitTrouble, Hold, Lease, Ran, Way

EVENTS = {
    "take": lambda lease: lease.take("t", 0),
    "link_alive": lambda lease: lease.link_alive(0),
    "link_lost": Lease.link_lost,
    "revoke": Lease.revoke,
    "release": Lease.release,
}
# From each state: where each of those events leads; then whether a push is allowed, plainly and when contested.
LEASE = {
    "FREE": ("CONFIRMED FREE FREE FREE FREE", False, False),
    "CONFIRMED": ("CONFIRMED CONFIRMED UNCONFIRMED REVOKED FREE", True, True),
    "UNCONFIRMED": ("CONFIRMED UNCONFIRMED UNCONFIRMED LOST FREE", True, False),
    "REVOKED": ("CONFIRMED REVOKED REVOKED REVOKED FREE", True, True),
    "LOST": ("CONFIRMED LOST LOST LOST FREE", False, False),
}


def lease_in(state):
    lease = Lease("t", 0)
    lease.hold = Hold[state]
    return lease


@pytest.mark.parametrize("state", [hold.name for hold in Hold])
def test_lease(state):
    targets, may_push, may_contest = LEASE[state]
    for event, target in zip(EVENTS.values(), targets.split()):
        lease = lease_in(state)
        event(lease)
        assert lease.hold is Hold[target]
    assert lease_in(state).may_push(1, contested=False) is may_push
    assert lease_in(state).may_push(1, contested=True) is may_contest
    assert not lease_in(state).may_push(cw.RECLAIM_AFTER_S, contested=False)


@pytest.mark.parametrize(("state", "renews"), [("CONFIRMED", True), ("UNCONFIRMED", False)])
def test_a_live_link_renews_only_a_lease_that_the_hub_has_confirmed(state, renews):
    lease = lease_in(state)
    lease.link_alive(cw.RECLAIM_AFTER_S)
    assert lease.may_push(cw.RECLAIM_AFTER_S + 1, contested=False) is renews


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        (Way.DRAIN, Way.STOP, Way.STOP),
        (Way.STOP, Way.DRAIN, Way.STOP),
        (Way.RELOAD, Way.DRAIN, Way.DRAIN),
        (Way.DRAIN, Way.RELOAD, Way.DRAIN),
        (Way.STOP, Way.RESTART, Way.STOP),
    ],
)
def test_a_later_request_can_only_hasten_a_departure(first, second, result):
    departure = Departure()
    departure.request(first)
    departure.request(second)
    assert departure.way is result


@pytest.mark.parametrize(
    ("way", "is_connected", "has_unsent", "patience"),
    [
        (Way.STOP, False, False, 0),
        (Way.STOP, True, False, cw.GOODBYE_WAIT_S),
        (Way.STOP, False, True, cw.GOODBYE_WAIT_S),
        (Way.DONE, False, True, cw.RECLAIM_AFTER_S),
    ],
)
def test_how_long_a_departure_waits_for_the_hub(way, is_connected, has_unsent, patience):
    departure = Departure()
    departure.request(way)
    departure.begin_goodbye(0, is_connected, has_unsent)
    departure.tick(patience - 1)
    assert not departure.is_over
    departure.tick(patience)
    assert departure.is_over


def test_only_the_answer_to_the_last_goodbye_ends_a_departure():
    departure = Departure()
    earlier = departure.say_goodbye_on("socket")
    departure.begin_anew()
    later = departure.say_goodbye_on("socket")
    earlier()
    assert not departure.is_over
    later()
    assert departure.is_over


@pytest.mark.parametrize(
    ("said", "trouble"),
    [
        ("fatal: Unable to create '/a/.git/index.lock': File exists.", GitTrouble.CONTENTION),
        ("error: cannot lock ref 'refs/remotes/origin/main': is at 1 but expected 2", GitTrouble.CONTENTION),
        ("error: cannot lock ref 'refs/heads/a/b': 'refs/heads/a' exists; cannot create", GitTrouble.OTHER),
        ("fatal: couldn't find remote ref refs/heads/gone", GitTrouble.MISSING_REF),
        (" ! [rejected]        abc -> cx/a (fetch first)", GitTrouble.BEHIND),
        (" ! [remote rejected] abc -> cx/a (pre-receive hook declined)", GitTrouble.REFUSED),
        ("git@host: Permission denied (publickey).\nfatal: Could not read from remote repository.", GitTrouble.LOGIN),
        ("fatal: unable to access 'https://h/a/': The requested URL returned error: 403", GitTrouble.LOGIN),
        ("fatal: could not read Username for 'https://h': terminal prompts disabled", GitTrouble.LOGIN),
        ("fatal: unable to access 'https://h/a/': Could not resolve host: h", GitTrouble.NETWORK),
        ("fatal: the remote end hung up unexpectedly", GitTrouble.NETWORK),
        ("fatal: not a git repository", GitTrouble.OTHER),
    ],
)
def test_gits_failures_are_classified(said, trouble):
    assert cw.classify(Ran(Ending.EXITED, 1, err=said)) is trouble
    assert cw.classify(Ran(Ending.EXITED, 0, err=said)) is GitTrouble.NONE
    assert cw.classify(Ran(Ending.TIMED_OUT, err=said)) is GitTrouble.SILENCE


@pytest.mark.parametrize(
    ("stored", "complaint"),
    [
        ({"pid": "7"}, '"pid" has the wrong type'),
        ({"pid": True}, '"pid" has the wrong type'),
        ({"link": "sideways"}, '"link" has the wrong type'),
        ({"notReady": ["a", 1]}, '"notReady" has the wrong type'),
        ({"resting": {"claude": "soon"}}, '"resting" has the wrong type'),
        ({"work": {"task": {"id": "t"}, "snapshot": "s"}}, '"start" is missing'),
    ],
)
def test_a_record_names_the_key_that_is_wrong(stored, complaint):
    with pytest.raises(ValueError, match=complaint):
        cw.read_record(cw.State, stored)


def test_a_record_fills_in_what_is_missing_and_writes_again_what_it_does_not_know():
    work = {"task": {"id": "t"}, "start": {"parents": ["p"], "head": "h"}, "snapshot": "s", "fromLater": [1]}
    state = cw.read_record(cw.State, {"pid": None, "work": work, "alsoLater": {"a": 1}})
    assert state.pid == 0
    assert state.work.phase is cw.Phase.EDITING
    written = json.loads(json.dumps(cw.write_record(state)))
    assert written["alsoLater"] == {"a": 1}
    assert written["work"]["fromLater"] == [1]
    assert cw.write_record(cw.read_record(cw.State, written)) == written


@pytest.mark.parametrize(
    ("refs", "push", "chosen"),
    [
        ({}, True, ("b", "")),
        ({"remotes/origin/b": "1"}, True, ("b", "1")),
        ({"heads/b": "2"}, True, ("b", "")),
        ({"remotes/origin/b": "1", "remotes/origin/b-12345678": "3"}, True, ("b-12345678", "3")),
        ({"remotes/origin/b": "1"}, False, ("b", "1")),
        ({"remotes/origin/b": "1", "heads/b": "2"}, False, ("b-12345678", "2")),
    ],
)
def test_which_branch_a_task_goes_on_from(refs, push, chosen):
    task = cw.Task("task_123456789", "K", "Title", "b", "main")
    assert cw._choose_branch(task, {f"refs/{name}": commit for name, commit in refs.items()}, push) == chosen


class Files(cw.CommitFiles):
    def __init__(self, texts):
        self.texts = self.objects = {"tests/test_a.py": "", **texts}


@pytest.mark.parametrize(
    ("texts", "packages"),
    [
        ({"pyproject.toml": "[project]\n[dependency-groups]\ndev = []\ntests = []\n"}, "-e . --group tests"),
        ({"pyproject.toml": "[project]\noptional-dependencies.tests = []\n"}, '-e ".[tests]"'),
        ({"setup.py": "", "setup.cfg": "[options.extras_require]\ndev =\n  a\n"}, '-e ".[dev]"'),
        ({"requirements.txt": "", "requirements-dev.txt": ""}, "-r requirements.txt -r requirements-dev.txt"),
        ({}, "--quiet"),
    ],
)
def test_what_a_guessed_python_setup_installs(texts, packages):
    assert cw.guess_setups(Files(texts), has_test_command=False)[0].command.endswith(f" {packages} pytest")
