"""Seeded fuzzing, under caps on memory and time: `python -m tests.sim.fuzz TARGET FIRST STOP`."""

import json
import random
import resource
import signal
import sys
import traceback
from collections import Counter, defaultdict, namedtuple
from copy import deepcopy
from functools import cache
from pathlib import Path

import click
import msgspec
import numpy as np
import psutil

from feedline.consumer import checkpoint
from feedline.protocol.batch import AS_LISTS, batches
from feedline.protocol.chunk import Layout, Slot, chunk_bytes, encode_layout, read_chunk
from feedline.protocol.cut import Cut
from feedline.protocol.errors import FeedlineError
from feedline.protocol.limits import MIB
from feedline.protocol.messages import Place, encode
from feedline.protocol.order import Cursor, Extent, LaneId, params_id
from feedline.protocol.plan import Planner
from feedline.protocol.seal import Fetch, Reply, decode_fetches, decode_reply
from feedline.protocol.tree import samples, tabulate

from .jobs import Rank
from .network import Broker, Network
from .producers import Producer
from .scenario import SeedFailed, simulate
from .streams import Stream

_MOST_BYTES, _MOST_CPU_S = 512 * MIB, 3
_NUMBERS = (0, 1, 2, 3, 63, 64, 2**16, 2**31, 2**32, 2**40, 2**48, 2**60, 2**61, 2**63 - 1, 2**64 - 1, -1, -(2**63))
_TEXTS = ("", "{}", "[1]", "{", "a", "b", "\x1b[2J\n", "x" * 200, "object", "int64", "bool", "uint8", "float16")
_KINDS = ("dict", "named", "tuple", "any", "str", "bytes", "python", "array", "datetime64", "Made", "Want", "Drop")
_ANYTHING = (None, True, 1.5, b"", [], {}, [[]], 7, "a")


def tampered(rng, value):
    """`value` with one part changed, mostly to another of its type."""
    places, box = [], [value]

    def visit(container):
        for key in list(container) if isinstance(container, dict) else range(len(container)):
            places.append((container, key))
            if isinstance(container[key], list | dict):
                visit(container[key])

    visit(box)
    container, key = rng.choice(places)
    container[key] = rng.choice(_ANYTHING) if rng.random() < 0.1 else _another(rng, container[key])
    return box[0]


def _another(rng, old):
    if isinstance(old, bool):
        return not old
    if isinstance(old, int):
        near = min(max(old + rng.choice((-64, -2, -1, 1, 2, 64)), -1), 2**64 - 1)
        return rng.choice((near, rng.choice(_NUMBERS)))
    if isinstance(old, float):
        return rng.choice((0.0, 5e-324, 1e-300, 1e9, -1.0, float("inf"), float("nan")))
    if isinstance(old, str):
        return rng.choice(_TEXTS + _KINDS)
    if isinstance(old, bytes):
        return rng.choice((b"", damaged(rng, old)))
    if isinstance(old, list):
        return rng.choice(([], old[1:], old[:-1], old + old[-1:], old[::-1], old * 3, [old]))
    return rng.choice((*_ANYTHING, *_NUMBERS[:4]))


def damaged(rng, data):
    data, at = bytearray(data), rng.randrange(len(data) + 1)
    how = rng.randrange(4)
    if how == 0:
        del data[at:]
    elif how == 1:  # Huge lengths, and deep nesting.
        data[at : at + 1] = rng.choice(
            (b"\xdd\xff\xff\xff\xff", b"\xdf\x7f\0\0\0", b"\xc6\xff\0\0\0", b"\x91" * 50_000)
        )
    else:
        data[at : at + 1] = rng.randbytes(1)
    return bytes(data)


def spoiled(rng, data):
    if rng.random() < 0.2:
        return damaged(rng, data)
    return encode(tampered(rng, msgspec.msgpack.decode(data)))


def _with_an_echo(rng, frame, earlier):
    """A sound envelope, with messages out of their place."""
    envelope = msgspec.msgpack.decode(frame)
    for message in map(deepcopy, rng.choices(earlier, k=rng.randint(1, 3)) if earlier else ()):
        for _ in range(rng.randrange(3)):
            message = tampered(rng, message)
        envelope[3].insert(rng.randint(0, len(envelope[3])), message)
    return encode(envelope)


class _Enough(Exception):
    pass


def messages(seed):
    """Spoil frames in a running simulation. The broker must raise nothing, and its peers only FeedlineErrors."""
    rng, send, said = random.Random(seed), Network.send, defaultdict(list)
    liar = (Broker, Producer, Rank)[seed % 3]
    frames, first, often = iter(range(10**6)), rng.randrange(40), rng.choice((0.05, 0.3))

    def send_spoiled(network, sender, receiver, frame):
        number = next(frames)
        if number > first + 120:
            raise _Enough
        if number >= first and rng.random() < often and isinstance(sender, liar):
            frame = spoiled(rng, frame) if rng.random() < 0.5 else _with_an_echo(rng, frame, said[sender.name])
        else:
            said[sender.name] += msgspec.msgpack.decode(frame)[3]
        send(network, sender, receiver, frame)

    Network.send = send_spoiled
    try:
        simulate(seed)
    except SeedFailed as failure:
        error = failure.__cause__
        stack = traceback.extract_tb(error.__traceback__)
        files = [Path(frame.filename) for frame in stack]
        in_the_broker = any(file.parent.name == "broker" for file in files) or stack[-1].name == "directory_is_sound"
        # The oracle and the stand-ins rightly object to lies.
        if not in_the_broker and files[-1].parent.name == "sim":
            return
        # What a reader says must harm no other.
        harms_others = in_the_broker or (liar is Rank and any(file.name == "host.py" for file in files))
        raise (failure if harms_others else error) from error
    finally:
        Network.send = send


Point = namedtuple("Point", "x y")


@cache
def _tables():
    rows = (
        [np.arange(6, dtype=np.float32).reshape(2, 3)] * 3,
        [{"tokens": np.arange(n), "text": "é" * n, "label": n} for n in (0, 2, 5)],
        [Point(b"ab", [1.5, 2.5]), Point(b"", [3.5])],
        [(None, True), ({"a": np.ones((2, 1), np.uint8)}, False), (Point(1, "x"), True)],
    )
    return [tabulate(values) for values in rows]


def chunks(seed):
    """A spoiled chunk is read, and then made into samples and batches."""
    rng = random.Random(seed)
    table = rng.choice(_tables())
    memory = np.zeros(chunk_bytes(table) + 60_000, np.uint8)
    used = Slot(memory).write(table)
    where = memory[8:24].view("<u8")
    if rng.random() < 0.6:
        layout = spoiled(rng, memory[where[0] : used].tobytes())
        memory[where[0] :][: len(layout)], where[1] = np.frombuffer(layout, np.uint8), len(layout)
    else:
        filled = np.flatnonzero(memory[: where[0]])
        for _ in range(rng.randint(1, 3)):
            memory[rng.choice(filled) + rng.choice((0, 0, 1, 7))] = rng.choice((0, 1, 127, 255, rng.randrange(256)))
    read = read_chunk(memory)
    if read.rows == table.rows:  # A loader refuses any other number than the broker announced.
        list(samples(read))
        list(batches(read, (0, 1, read.rows), rng.choice((None, 0, AS_LISTS))))


def fetches(seed):
    rng, place = random.Random(seed), Place(1, 0, 4096, 9)
    table = rng.choice(_tables())
    if seed % 4 == 0:
        decode_reply(spoiled(rng, encode(Reply(encode_layout(Layout.of(table)), [b"inline"]))))
        return
    for fetch in decode_fetches(spoiled(rng, encode([Fetch.of(0, place, range(2)), Fetch.of(1, place, np.arange(2))]))):
        table.select(fetch.rows(table.rows))


def states(seed):
    """A spoiled state is loaded, and a reader plans its first steps from it."""
    rng = random.Random(seed)
    stream, cursor = rng.choice(
        (
            (Stream("a", (20,)), Cursor(1, row=7)),
            (
                Stream("a", (20,) * 5, ((3, 2, False), (2, 1, True)), plain=False, known_length=rng.random() < 0.3),
                Cursor(1, '{"a":1}', 11, 2, ((1, 3, 0), (0, 8, 0)), ((0, 1),)),
            ),
        )
    )
    state = checkpoint.saved(stream.info, cursor, "{}", 3, 11)
    for _ in range(rng.randint(1, 2)):
        state = tampered(rng, json.loads(json.dumps(state, default=list)))
    saved = checkpoint.parsed(state)
    checkpoint.check_fits(saved, stream.info)
    cursor = saved.cursor
    planner = Planner(stream.info.order, Cut(2, 2), cursor, saved.next_params)
    for task in range(len(stream.task_rows)):
        extent = Extent(0, 20, last=not stream.plain, marks=bytes(0 if stream.plain else 21 * 8))
        planner.learn(LaneId(params_id(cursor.params), cursor.epoch, task), extent)
    encode(list(planner.ahead(100, 10, cursor.epoch + 1)))
    if block := planner.next_block(4):
        checkpoint.saved(stream.info, block.cursor_after(block.steps), saved.next_params, saved.step, saved.samples)


TARGETS = {target.__name__: target for target in (messages, chunks, fetches, states)}


def _too_slow(*_):
    raise TimeoutError(f"one input took over {_MOST_CPU_S} s of CPU")


@click.command(help="Fuzz TARGET with the seeds from FIRST up to STOP.")
@click.argument("target", type=click.Choice(sorted(TARGETS)))
@click.argument("first", type=int)
@click.argument("stop", type=int)
def main(target, first, stop):
    cap = psutil.Process().memory_info().vms + _MOST_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    signal.signal(signal.SIGVTALRM, _too_slow)
    outcomes, shown = Counter(), set()
    for seed in range(first, stop):
        signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_CPU_S)
        try:
            TARGETS[target](seed)
            outcomes["accepted"] += 1
        except FeedlineError:
            outcomes["refused"] += 1
        except Exception as error:
            outcomes["failed"] += 1
            cause = error.__cause__ if isinstance(error, SeedFailed) else error
            frames = traceback.extract_tb(cause.__traceback__)[-3:]
            if (where := " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)) not in shown:
                shown.add(where)
                click.echo(f"seed {seed}: {where}: {cause!r:.200}")
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    click.echo(json.dumps(outcomes))
    sys.exit(bool(outcomes["failed"]))


if __name__ == "__main__":
    main()
