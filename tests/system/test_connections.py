"""Keys, versions, and what a stranger on the network can see or do."""

import os
import socket
import stat
import struct
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, suppress

import numpy as np
import psutil
import pytest
import zmq
from cluster import FEEDLINE, wait_until
from faults import indexed_rows, oracle, take
from namespaces import network, require  # noqa: F401

import feedline as fl
from feedline.consumer.ways import Connection
from feedline.protocol.address import Address, bound_address, listen
from feedline.protocol.keys import Key, create_key, read_key
from feedline.protocol.limits import MAX_MESSAGE_BYTES, MIB, PROTOCOL_VERSION
from feedline.protocol.link import PART_BYTES, ControlClient, ControlServer, DataClient, Loop
from feedline.protocol.memory import allow_many_descriptors
from feedline.protocol.strangers import MAX_STRANGERS

SIGNATURE = b"\xff" + bytes(8) + b"\x7f"


def greeting(mechanism, size):
    """ZMTP's greeting, and the head of a handshake command of that size."""
    return SIGNATURE + b"\x03\x01" + mechanism.ljust(52, b"\0") + b"\x06" + struct.pack(">Q", size)


def ports_of(daemon):
    return [link.laddr.port for link in psutil.Process(daemon.pid).net_connections() if link.status == "LISTEN"]


@pytest.mark.parametrize(("exists", "words"), [(True, "refused the key in"), (False, "no key file at")])
def test_a_wrong_or_missing_key_is_an_error_that_names_the_file(cluster, tmp_path, monkeypatch, exists, words):
    other = tmp_path / "other-key"
    if exists:
        create_key(other)
    elsewhere = {"FEEDLINE_KEY_FILE": str(other)}
    producer = cluster.run(
        "produce", *cluster.targets(train=indexed_rows()), "--broker", cluster.address, env=elsewhere
    )
    status = cluster.run("status", "--broker", cluster.address, "--timeout", 30, env=elsewhere)
    monkeypatch.setenv("FEEDLINE_KEY_FILE", str(other))
    with pytest.raises(fl.FeedlineError) as caught:
        take(cluster.subscribe("train"), 1)
    assert producer.wait() == status.wait() == 1
    for message in (str(caught.value), producer.log, status.log):
        assert "answered" in message
        assert f"{words} {other}" in message
        assert "nothing is listening" not in message
    assert other.exists() == exists
    assert cluster.status()["producers"] == cluster.status()["readers"] == []


def test_peers_without_a_key_wait_until_a_broker_starts_and_makes_it(cluster):
    cluster.broker.kill()
    cluster.key_file.unlink()
    producer, loader = cluster.produce(train=indexed_rows(), wait=False), cluster.subscribe("train")
    with pytest.raises(fl.Timeout, match="nothing is listening"):
        take(cluster.subscribe("train", timeout=0.5), 1)
    producer.wait_for_log("loaded train")
    cluster.start_broker()
    assert take(loader, 5) == oracle(indexed_rows(), 5)


def test_a_tunnel_whose_far_end_is_down_is_a_wait_and_not_a_wrong_key(cluster):
    """`ssh -L` and Docker's published ports accept a connection and then close it."""
    producer, loader = cluster.produce(train=indexed_rows()), cluster.subscribe("train")
    before = take(loader, 5)
    cluster.broker.kill()

    def hang_up():
        with suppress(OSError):
            while True:
                tunnel.accept()[0].close()

    with socket.create_server(Address.parse(cluster.address)) as tunnel:
        threading.Thread(target=hang_up, daemon=True).start()
        producer.wait_for_log("accepts connections, but no broker answers")
        with pytest.raises(fl.Timeout, match="accepts connections, but no broker answers"):
            take(cluster.subscribe("train", timeout=1.5), 1)
        tunnel.shutdown(socket.SHUT_RDWR)
    cluster.start_broker()
    assert before + take(loader, 300) == oracle(indexed_rows(), 305)


def test_a_data_port_is_not_taken_for_a_broker_with_another_key(cluster):
    port = min(set(ports_of(cluster.broker)) - {Address.parse(cluster.address).port})
    with (
        pytest.raises(fl.Timeout, match="no broker answers"),
        fl.subscribe("train", broker=f"127.0.0.1:{port}", timeout=2) as loader,
    ):
        take(loader, 1)


def test_a_peer_of_another_protocol_version_is_told_so(cluster):
    later = "import feedline.protocol.limits as l; l.PROTOCOL_VERSION += 1; from feedline.cli import main; main()"
    command = [sys.executable, "-c", later, "produce", *cluster.targets(train=indexed_rows())]
    result = subprocess.run([*command, "--broker", cluster.address], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert f"version {PROTOCOL_VERSION}, and this Feedline speaks version {PROTOCOL_VERSION + 1}" in result.stderr
    assert cluster.status()["producers"] == []


def test_keygen_makes_a_private_key_that_works_and_never_replaces_one(cluster):
    cluster.broker.kill()
    cluster.key_file.unlink()
    subprocess.run([*FEEDLINE, "keygen", cluster.key_file], check=True)
    made = cluster.key_file.read_text()
    assert stat.S_IMODE(cluster.key_file.stat().st_mode) == 0o600
    again = subprocess.run([*FEEDLINE, "keygen", cluster.key_file], capture_output=True, text=True)
    assert (again.returncode, "already exists" in again.stderr) == (1, True)
    cluster.start_broker()
    assert cluster.status()["streams"] == []
    assert cluster.key_file.read_text() == made


def test_a_key_file_survives_copying_by_hand_and_a_damaged_one_is_named(tmp_path):
    path = tmp_path / "key"
    create_key(path)
    key, text = read_key(path), path.read_text().strip()
    for copy in (text, f"\ufeff{text}\r\n", f"\n  {text.upper()}  \n\n"):
        path.write_text(copy, encoding="utf-8")
        assert read_key(path) == key
    for copy, words in [("", "whole"), (text[:-1], "whole"), (text.replace(" 1 ", " 2 "), "format 2")]:
        path.write_text(copy)
        with pytest.raises(fl.FeedlineError, match=f"{path}.*{words}"):
            read_key(path)


@pytest.mark.parametrize("options", [[], ["--relay"]], ids=["direct", "relayed"])
def test_a_capture_shows_no_samples_names_or_key(cluster, network, tmp_path, options):  # noqa: F811
    require("tcpdump")
    head, worker, trainer = (network.add_host() for _ in range(3))
    capture, secret = tmp_path / "capture", b"the-patient-is-called-X."
    with capture.open("wb") as file:
        command = ["tcpdump", "-i", "bridge0", "-n", "-U", "-B", 32768, "-Z", "root", "-w", "-"]
        tcpdump = network.switch.start(*command, stdout=file, stderr=subprocess.PIPE)
    assert b"listening" in tcpdump.stderr.readline()
    cluster.broker.kill()
    cluster.address = f"{head.ip}:7700"
    with head.entered():
        cluster.start_broker()

    def record(row):
        if row == 39:
            raise ValueError(secret.decode())
        return {"confidential_field": secret.decode(), "scan": np.frombuffer(secret * 2000, np.uint8)}

    with worker.entered():
        cluster.produce(*options, confidential_stream=fl.indexed(range(40)).map(record).batch(3))
    with trainer.entered():
        loader = cluster.subscribe("confidential_stream", job="confidential_job")
        assert all(batch["scan"].tobytes() == secret * 6000 for batch in loader.steps(13))
        with pytest.raises(fl.RemoteError, match=secret.decode()):
            next(loader.steps(1))
        with socket.socket(type=socket.SOCK_DGRAM) as control:  # What isn't sealed does show.
            control.sendto(b"the end, in the clear", (head.ip, 9))
    wait_until(lambda: b"the end, in the clear" in capture.read_bytes(), "the capture")
    seen, key = capture.read_bytes(), read_key(cluster.key_file).secret
    assert len(seen) > 39 * 2000 * len(secret)
    assert not [part for part in (secret, b"confidential", key, key.hex().encode()) if part in seen]


def test_a_client_with_no_key_gets_nothing_from_any_port(cluster):
    producer = cluster.produce(train=indexed_rows())
    loader, ports = cluster.subscribe("train"), [*ports_of(cluster.broker), *ports_of(producer)]
    before, (public, secret) = take(loader, 1), zmq.curve_keypair()
    guesses = [
        {},
        {"plain_username": b"0" * 32, "plain_password": b"0" * 64},
        {"curve_serverkey": zmq.curve_keypair()[0], "curve_publickey": public, "curve_secretkey": secret},
    ]
    assert len(ports) == 4
    with zmq.Context() as context:
        for port, guess in [(port, guess) for port in ports for guess in guesses]:
            with context.socket(zmq.DEALER) as client:
                for name, value in {"linger": 0, **guess}.items():
                    setattr(client, name, value)
                endings = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
                with client.get_monitor_socket(endings, f"inproc://{os.urandom(8).hex()}") as monitor:
                    client.connect(f"tcp://127.0.0.1:{port}")
                    assert struct.unpack_from("=H", monitor.recv_multipart()[0])[0] == zmq.EVENT_DISCONNECTED
                    client.disable_monitor()

    [door] = {link.laddr for link in psutil.Process(producer.pid).net_connections("unix") if link.laddr}
    with socket.socket(socket.AF_UNIX) as visitor:
        visitor.connect(door.replace("@", "\0"))
        visitor.recv(16)
        visitor.send(bytes(48))
        assert socket.recv_fds(visitor, 64, 1)[:2] == (b"", [])
    assert before + take(loader, 200) == oracle(indexed_rows(), 201)


def test_a_client_with_no_key_cant_make_a_daemons_memory_grow(cluster):
    """It sends large frames in the handshake, and in ZeroMQ's old protocols that have none. Then it comes and goes."""
    producer = cluster.produce(train=indexed_rows())
    take(cluster.subscribe("train"), 1)
    size = struct.pack(">Q", MIB)
    openings = [greeting(b"CURVE", MIB), greeting(b"PLAIN", MIB), b"\x01\x00\xff" + size, SIGNATURE + b"\x01\x05\0\0"]
    for daemon in (cluster.broker, producer):
        memory = psutil.Process(daemon.pid).memory_info
        before = memory().rss
        with ExitStack() as held:
            for port, opening in [(port, opening) for port in ports_of(daemon) for opening in openings] * 15:
                client = held.enter_context(socket.create_connection(("127.0.0.1", port), timeout=10))
                with suppress(ConnectionError):
                    client.sendall(opening + bytes(MIB - 1))
            for port in ports_of(daemon) * 1000:
                with socket.create_connection(("127.0.0.1", port)) as client:
                    client.recv(1)
            assert memory().rss - before < 4 * MIB
    assert take(cluster.subscribe("train"), 100) == oracle(indexed_rows(), 100)


def test_a_crowd_with_no_key_is_bounded_and_keeps_no_one_out(cluster):
    allow_many_descriptors()
    cluster.produce(train=indexed_rows())
    loader, broker = cluster.subscribe("train"), psutil.Process(cluster.broker.pid)
    before, descriptors, memory = take(loader, 1), broker.num_fds(), broker.memory_info().rss
    with ExitStack() as held:
        for _ in range(4 * MAX_STRANGERS):
            client = held.enter_context(socket.create_connection(Address.parse(cluster.address), timeout=10))
            with suppress(ConnectionError):
                client.recv(1)
                client.sendall(greeting(b"CURVE", PART_BYTES) + bytes(PART_BYTES - 1))
        wait_until(lambda: broker.num_fds() <= descriptors + MAX_STRANGERS, "the broker to hang up", seconds=3)
        grown = broker.memory_info().rss - memory
        print(f"{grown / MIB:.0f} MiB")
        assert grown < 2 * MAX_STRANGERS * PART_BYTES
        assert take(cluster.subscribe("train"), 5) == oracle(indexed_rows(), 5)
    assert before + take(loader, 200) == oracle(indexed_rows(), 201)
    assert "disconnected" not in cluster.broker.log


@pytest.mark.parametrize("size", [0, PART_BYTES - 1, PART_BYTES, PART_BYTES + 1, 2 * PART_BYTES, MAX_MESSAGE_BYTES])
def test_a_frame_arrives_whole_however_it_falls_into_parts(size):
    frame, key, arrived = os.urandom(size), Key(), []

    def on_readable():
        arrived.extend((server.sender_host(last), len(rest), last.bytes) for *rest, last in server.received())
        loop.stop()

    with closing(Loop()) as loop, listen(Address("127.0.0.1", 0)) as listener:
        server = ControlServer(loop, listener, key, on_readable)
        ControlClient(loop, bound_address(listener), key, lambda: None).send(frame)
        loop.run()
    assert arrived == [("127.0.0.1", 1, frame)]


@pytest.mark.parametrize("sizes", [[MIB], [30 * MIB, *[8] * 7]], ids=["even", "skewed"])
def test_no_bytes_stay_behind_in_the_kernel(monkeypatch, sizes):
    """Bytes gather there while more are due. Only rows that are much smaller than their chunk's need the timer."""
    monkeypatch.setenv("FEEDLINE_SHARED_MEMORY", "0")
    if len(sizes) == 1:
        monkeypatch.setattr(Connection, "tick", lambda self: None)
    gathered, wake_for = [], DataClient.wake_for
    monkeypatch.setattr(DataClient, "wake_for", lambda self, size: (gathered.append(size), wake_for(self, size)))
    pipeline = fl.indexed(range(48)).map(lambda row: np.full(sizes[row % len(sizes)], row, np.uint8))
    for rank in range(2):
        with fl.load(pipeline, workers=1, rank=rank, world_size=2, timeout=2.5) as loader:
            assert [int(row[-1]) for row in loader.steps(48)] == [*range(rank, 48, 2)] * 2
    assert max(gathered) > 1
