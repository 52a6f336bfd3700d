"""The seeds that every run of the tests tries, and proof that they catch bugs."""

from collections import Counter, deque

import pytest

from feedline.broker.directory import Entry, Lane
from feedline.consumer import window
from feedline.producer.host import Host
from feedline.protocol import plan
from feedline.protocol.messages import Drop
from feedline.protocol.order import Walk
from feedline.protocol.session import Session
from sim.faults import FAULTS
from sim.scenario import SeedFailed, simulate

SEEDS = range(500)


def test_epochs_stay_exact_under_every_kind_of_fault():
    seen = sum((simulate(seed).seen for seed in SEEDS), Counter())

    rare = ["RemoteError", "Mismatch", "UsageError", "a chunk goes while it is copied", "a chunk outgrows its slot"]
    assert [name for name in (*rare, *(fault.__name__ for fault in FAULTS)) if not seen[name]] == []


def test_larger_worlds_stay_exact_too():
    assert sum(simulate(seed, scale=4).made.total() for seed in range(40)) > 1000


def test_a_seed_decides_everything():
    for seed in range(20):
        first, second = simulate(seed), simulate(seed)
        assert (repr(first.history), first.made, first.now) == (repr(second.history), second.made, second.now)


def sessions_overlook_gaps(patch):
    accept = Session.accept

    def carelessly(session, envelope, now):
        session.received = max(session.received, envelope.number)
        return accept(session, envelope, now)

    patch(Session, "accept", carelessly)


def memory_is_reused_with_its_stamp_intact(patch):
    handle = Host.handle

    def carelessly(host, message):
        if isinstance(message, Drop) and (made := host.held.pop(message.stamp, None)):
            host.space.give(made.chunk.place.offset, made.chunk.place.size)
        handle(host, message)

    patch(Host, "handle", carelessly)


def nothing_is_pinned(patch):
    patch(Entry, "pinned", False)


def marks_are_not_compared(patch):
    patch(plan, "contradicts", lambda old, new: False)
    patch(window, "contradicts", lambda old, new: False)
    patch(Lane, "repeats", lambda lane, extent: True)


def a_cursor_forgets_whose_turn_it_is(patch):
    start = Walk.__init__

    def carelessly(walk, order, cursor):
        start(walk, order, cursor)
        walk.open = deque(sorted(walk.open))

    patch(Walk, "__init__", carelessly)


def generators_are_never_closed(patch):
    patch(Host, "_close", Host._unlist)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (sessions_overlook_gaps, "hangs|keeps|got"),
        (memory_is_reused_with_its_stamp_intact, "stamped"),
        (nothing_is_pinned, "hangs"),
        (marks_are_not_compared, "got|different runs|hangs"),
        (a_cursor_forgets_whose_turn_it_is, "got"),
        (generators_are_never_closed, "keeps a generator"),
    ],
)
def test_a_planted_bug_is_caught_and_its_seed_is_printed(plant, symptom, monkeypatch):
    plant(monkeypatch.setattr)

    with pytest.raises(SeedFailed, match=rf"^seed \d+: .*({symptom})") as caught:
        for seed in SEEDS:
            simulate(seed)

    assert f"python -m tests.sim {seed} " in str(caught.value)
