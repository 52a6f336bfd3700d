"""The `feedline` command: its messages, its logs and its status."""

import json
import signal
import socket
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner
from cluster import FEEDLINE, PATIENCE_S, wait_until

import feedline as fl
from feedline.cli import main

PIPELINES = "import numpy as np, feedline as fl\ntrain = fl.arrays(np.arange(10)).batch(5)\nnumber = 3\n"


def feedline(folder, *arguments):
    return subprocess.run([*FEEDLINE, *arguments], cwd=folder, capture_output=True, text=True, timeout=PATIENCE_S)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("produce nowhere.py:train", "there is no file nowhere.py"),
        ("produce nowhere:train", "there is no module 'nowhere'"),
        ("produce good.py", "Write FILE.py:ATTRIBUTE"),
        ("produce good.py:trian", "good.py has no 'trian'. Its pipelines are: train."),
        ("produce good.py:number", "is an int, not a pipeline"),
        ("produce good.py:train good.py:train", "two streams are named 'train'"),
        ("produce misused.py:train", "size must be a whole number"),
        ("produce good.py:train --broker head:port", "'head:port' isn't an address"),
        ("produce good.py:train --memory lots", "'lots' isn't a size"),
        ("produce good.py:train --memory 900TiB", "--memory is 900 TiB"),
        ("produce good.py:train --workers 0", "--workers"),
        ("produce good.py:train --sample-timeout nan", "--sample-timeout"),
        ("broker --bind 7700", "'7700' isn't an address"),
        ("serve good.py:train --bind 127.0.0.1:{taken}", "Address already in use"),
        ("broker --bind 127.0.0.1:0 --data-port {taken}", "Address already in use"),
        ("status --broker 127.0.0.1:{silent} --timeout 0.1", "nothing is listening"),
        ("remove name --broker 127.0.0.1:{silent} --timeout nan", "--timeout"),
        ("keygen good.py", "already exists"),
    ],
)
def test_a_mistake_gets_one_message_and_no_traceback_of_ours(tmp_path, arguments, message):
    (tmp_path / "good.py").write_text(PIPELINES)
    (tmp_path / "misused.py").write_text(PIPELINES.replace("batch(5)", "batch(0)"))
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        words = arguments.format(taken=taken.getsockname()[1], silent=silent.getsockname()[1]).split()
        broker = [] if words[0] != "produce" or "--broker" in words else ["--broker", "%s:%d" % silent.getsockname()]  # noqa: UP031
        result = feedline(tmp_path, *words, *broker)
    assert result.returncode in (1, 2)
    assert message in result.stderr and result.stderr.count("Error: ") == 1 + ("misused" in arguments)
    files = [line for line in result.stderr.splitlines() if line.startswith("  File ")]
    assert len(files) == ("misused" in arguments), result.stderr


def test_every_command_has_help():
    for name in main.commands:
        result = CliRunner().invoke(main, [name, "-h"])
        assert result.exit_code == 0 and main.commands[name].help.split()[0] in result.output


def test_the_roles_start_in_any_order_and_say_what_they_wait_for(cluster):
    (cluster.folder / "package").mkdir()
    (cluster.folder / "package" / "data.py").write_text(PIPELINES)
    assert cluster.broker.stop() == 0
    loader = cluster.subscribe("renamed", timeout=0.2)

    def waits_for(text):
        with pytest.raises(fl.Timeout) as caught:
            next(iter(loader))
        return text in str(caught.value)

    assert waits_for(f"the broker at {cluster.address}")
    other = cluster.produce("package.data:train", wait=False)
    other.wait_for_log("loaded train")
    cluster.start_broker()
    wait_until(lambda: waits_for("a producer of the stream 'renamed'. The broker's streams are: 'train'"))
    producer = cluster.produce("renamed=package/data.py:train")
    reader = cluster.subscribe("renamed", job="[bold]lr\x1b[2J")
    assert np.concatenate(list(reader)).tolist() == list(range(10))

    report = json.loads(feedline(cluster.folder, "status", "--broker", cluster.address, "--json").stdout)
    assert {stream["name"]: stream["rows"] for stream in report["streams"]} == {"train": 10, "renamed": 10}
    drawn = feedline(cluster.folder, "status", "--broker", cluster.address).stdout
    assert "renamed" in drawn and "[bold]lr" in drawn and "\x1b" not in drawn + cluster.broker.log

    reader.close()
    producer.signal(signal.SIGINT)
    assert producer.wait() == 0
    cluster.broker.wait_for_log(rf"producer \S+/{producer.pid} joined(?s:.*)producer \S+/{producer.pid} left")
    cluster.broker.wait_for_log(r"job \[bold\]lr.* joined(?s:.*)job \[bold\]lr.* left")
    cluster.broker.signal(signal.SIGINT)
    assert cluster.broker.wait() == 0 and "Traceback" not in cluster.broker.log + producer.log
