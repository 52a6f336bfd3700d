"""Each named limit is refused with its reason, and the broker goes on serving."""

from contextlib import closing

import numpy as np
import pytest
from msgspec import Raw, msgpack

import feedline as fl
from feedline.protocol import messages as m
from feedline.protocol.address import Address
from feedline.protocol.chunk import Buffer, Layout, decode_layout, encode_layout
from feedline.protocol.errors import ProtocolError
from feedline.protocol.keys import read_key
from feedline.protocol.limits import (
    GIB,
    MAX_MESSAGE_BYTES,
    MAX_NESTING,
    MAX_PEERS,
    MAX_RANGES,
    MAX_STREAMS,
    PROTOCOL_VERSION,
)
from feedline.protocol.link import ControlClient, Loop
from feedline.protocol.order import Cursor, LaneId, Order, Phase
from feedline.protocol.session import ENDED, Session, open_envelope
from feedline.protocol.stream import Part, StreamInfo
from feedline.protocol.table import Form
from sim.network import new_switchboard

ORDER = Order((Phase(1, 1),), plain=True, length=10, limit=10)


class Caller:
    """One session with a switchboard."""

    def __init__(self, switchboard, number):
        self._switchboard, self._session = switchboard, Session(number, 0)

    def say(self, *messages):
        for frame in self._session.wrap(messages, 0):
            self._switchboard.receive(b"route", "10.0.0.1", frame, 0)

    def ask(self, *messages):
        self.say(*messages)
        frames = [frame for session, _, frame in self._switchboard.frames(0) if session == self._session.id]
        return [msgpack.decode(raw) for frame in frames for raw in open_envelope(frame).messages]


def producer_hello(holder, names, **info):
    return m.ProducerHello(holder, "producer", 1, GIB, [StreamInfo(name, ORDER, **info) for name in names])


def assert_serves(switchboard):
    assert Caller(switchboard, 2**50).ask(m.AskStatus())[0][0] == "Status"


def test_a_peer_too_many_is_refused_until_one_leaves():
    switchboard = new_switchboard()
    callers = [Caller(switchboard, number) for number in range(1, MAX_PEERS + 2)]
    for number, caller in enumerate(callers[:-1], 1):
        caller.say(m.ReaderHello(number, "reader", "train"))

    assert callers[-1].ask(m.AskStatus()) == [["Refused", "error", f"the broker has its limit of {MAX_PEERS} peers"]]
    callers[0].say(m.Bye())
    assert_serves(switchboard)


def test_a_stream_too_many_is_refused_and_known_streams_still_get_producers():
    switchboard = new_switchboard()
    assert Caller(switchboard, 1).ask(producer_hello(1, map(str, range(MAX_STREAMS))))[0][0] == "ProducerWelcome"

    ((kind, _, reason),) = Caller(switchboard, 2).ask(producer_hello(2, ["another"]))

    assert kind == "Refused" and f"{MAX_STREAMS} streams" in reason
    assert Caller(switchboard, 3).ask(producer_hello(3, ["7"]))[0][0] == "ProducerWelcome"


def nested_pad(depth):
    hello = m.encode(producer_hello(1, ["train"], pad="here"))
    return Raw(hello.replace(m.encode("here"), b"\x91" * depth + b"\0"))


@pytest.mark.parametrize("depth", [MAX_NESTING + 10, 300, 900, 1400, 5000, 1_000_000])
def test_a_message_nested_too_deeply_leaves_the_broker_serving(depth):
    switchboard = new_switchboard()

    for number in (1, 2):
        answers = Caller(switchboard, number).ask(nested_pad(depth), m.Serving("", 1))
        assert [answer[0] for answer in answers] in ([], ["Refused"])

    assert not switchboard.state.streams
    assert_serves(switchboard)


def test_too_many_ranges_are_refused():
    switchboard = new_switchboard()
    want = m.Want(Cursor(), [(LaneId(0, epoch, 0), 0, 1) for epoch in range(MAX_RANGES + 1)], None, "{}")

    kind, _, reason = Caller(switchboard, 1).ask(m.ReaderHello(1, "reader", "train"), want)[-1]

    assert kind == "Refused" and str(MAX_RANGES) in reason
    assert_serves(switchboard)


def test_an_answer_too_big_to_send_ends_only_its_own_session():
    switchboard = new_switchboard()
    for number in range(1, 2200):
        Caller(switchboard, number).say(m.ReaderHello(number, "\N{GRINNING FACE}" * 1000, "train"))

    ((kind, _, reason),) = Caller(switchboard, 3000).ask(m.AskStatus())

    assert kind == "Refused" and str(MAX_MESSAGE_BYTES) in reason
    parts = (Part("source", "", {}),)
    assert Caller(switchboard, 3001).ask(producer_hello(1, ["train"], parts=parts))[0][0] == "ProducerWelcome"


def test_a_message_too_big_is_refused_by_its_sender():
    with pytest.raises(ProtocolError, match=f"over {MAX_MESSAGE_BYTES}"):
        Session(1, 0).wrap([m.Waiting("x" * MAX_MESSAGE_BYTES)], 0)


def test_a_chunk_nested_too_deeply_is_refused():
    def layout(depth):
        form = Form("array")
        for _ in range(depth):
            form = Form("tuple", (form,))
        return encode_layout(Layout(form, 1, [[Buffer("int8", (1,))]]))

    assert decode_layout(layout(MAX_NESTING)).rows == 1
    with pytest.raises(ProtocolError, match=f"{MAX_NESTING} levels"):
        decode_layout(layout(MAX_NESTING + 2))


def test_a_real_broker_drops_a_frame_too_big_and_tells_another_version_its_own(cluster):
    cluster.produce(train=fl.arrays(np.arange(100)).batch(10))
    loader = cluster.subscribe("train", prefetch=1)
    batches, answers = list(loader.steps(1)), []

    with closing(Loop()) as loop:
        address, key = Address.parse(cluster.address), read_key(cluster.key_file)
        link = ControlClient(loop, address, key, lambda: answers.extend(f[-1].bytes for f in link.received()))
        link.send(m.encode([PROTOCOL_VERSION + 1, 1, bytes(MAX_MESSAGE_BYTES)]))  # Answered, if it were read.
        loop.on_tick.append(lambda: loop.stop() if answers else link.send(m.encode([PROTOCOL_VERSION + 1, 2])))
        loop.run()
        link.close()

    assert msgpack.decode(answers[0]) == [PROTOCOL_VERSION, 2, ENDED, []]
    np.testing.assert_array_equal(np.concatenate([*batches, *loader.steps(9)]), np.arange(100))
