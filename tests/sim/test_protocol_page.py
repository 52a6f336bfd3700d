"""docs/protocol.md is enough to write a client, and lists every message as it is."""

import hmac
import os
import re
import struct
from pathlib import Path

import msgpack
import numpy as np
import zmq
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from zmq.utils import z85

import feedline as fl
from feedline.protocol import messages
from feedline.protocol.limits import KIB, MIB, PIECE_BYTES
from feedline.protocol.seal import INLINE_BYTES

PAGE = (Path(__file__).parents[2] / "docs" / "protocol.md").read_text()


def test_the_page_gives_each_message_its_fields_in_order():
    rows = re.findall(r"^\| `(\w+)` \| (?:peer|broker|reader|producer) \| (?:`(.*?)` )?\|", PAGE, re.MULTILINE)
    listed = {name: [field.split(" = ")[0] for field in fields.split(", ") if field] for name, fields in rows}
    kinds = [kind for kind in messages.Message.__subclasses__() if kind.__module__ == messages.__name__]

    assert listed == {kind.__name__: list(kind.__struct_fields__) for kind in kinds}


def test_the_page_gives_the_sizes_that_both_ends_must_share():
    assert f"at most {INLINE_BYTES // KIB} KiB is" in PAGE and f"pieces of {PIECE_BYTES // MIB} MiB" in PAGE


def test_a_client_written_from_the_page_reads_an_epoch(cluster):
    expected = np.arange(30 * 5000, dtype=np.float32).reshape(30, 5000)
    cluster.produce(train=fl.arrays(expected))
    secret = bytes.fromhex(cluster.key_file.read_text().split()[2])

    def derive(label, *parts):
        return hmac.digest(secret, label.encode() + b"\0" + b"".join(parts), "sha256")

    def dealer(address, **options):
        socket = context.socket(zmq.DEALER)
        for name, value in {"rcvtimeo": 60_000, **options}.items():
            setattr(socket, name, value)
        socket.connect(f"tcp://{address}")
        return socket

    def fetch(at, place, rows):
        holder, _, host, port, gate = at
        name, salt, holder = os.urandom(16).hex().encode(), os.urandom(16), struct.pack("<Q", holder)
        proof = derive("ticket", struct.pack("<Q", gate), name).hex().encode()
        data = dealer(f"{host or '127.0.0.1'}:{port}", plain_username=name, plain_password=proof)
        head, nonce, request = holder + salt, os.urandom(12), msgpack.packb([[1, place, 0, rows]])
        data.send(head + nonce + AESGCM(derive("request", holder, salt)).encrypt(nonce, request, head))

        def reply():
            frame = data.recv()
            return AESGCM(derive("reply", holder, salt)).decrypt(frame[12:24], frame[24:], frame[:12])

        layout, inline = msgpack.unpackb(reply())
        (((dtype, shape, _),),) = msgpack.unpackb(layout)[2]
        return np.frombuffer(inline[0] if inline else reply(), dtype).reshape(shape)

    def say(*said):
        control.send(msgpack.packb([1, 42, next(numbers), said]))

    context, numbers, rows = zmq.Context(), iter(range(10**6)), {}
    try:
        own, brokers = (z85.encode(derive(f"curve {role}")) for role in ("peer", "broker"))
        keys = {"curve_secretkey": own, "curve_publickey": zmq.curve_public(own)}
        control = dealer(cluster.address, curve_serverkey=zmq.curve_public(brokers), **keys)
        say(["ReaderHello", 7, "stranger", "train"])
        while sum(map(len, rows.values())) < len(expected):
            _, _, number, received = msgpack.unpackb(control.recv())
            assert number >= 0
            for kind, *fields in received:
                if kind == "ReaderWelcome":
                    say(["Want", {}, [[[0, 0, 0], 0, fields[0]["order"][2]]], None, "{}"])
                elif kind == "HolderAt":
                    at = fields
                elif kind == "Offer":
                    _, (start, stop, *_), place, *_ = fields[0]
                    rows[start] = fetch(at, place, stop - start)
            say()
    finally:
        context.destroy(linger=0)

    np.testing.assert_array_equal(np.concatenate([rows[start] for start in sorted(rows)]), expected)
