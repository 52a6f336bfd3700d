"""`status`, `inspect`, `bench`, the logs and the metrics port, through the command line."""

import http.client
import json
import socket
import time
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from cluster import wait_until
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from rich.cells import cell_len

import feedline as fl
from feedline import contact_sheet
from feedline.cli import main

NASTY = '[red]"a\\n\n\x1b[2J\x9b\u202e:smile: {x} %s 漢字'
PIPELINES = """
import os, numpy as np, feedline as fl

def flip(row):
    picture = np.zeros((3, 20, 40), np.float32) - 2
    picture[row % 3] = 2
    return {"image": picture, "label": row % 3, "noise": np.random.rand()}

def stamp(row):
    wide = np.zeros(100_000)
    wide[1] = os.getpid() * (row >= 5)
    return wide

def fail(row):
    raise ValueError("no \\x1b[2J good")

train = fl.indexed(range(50)).map(flip).batch(8)
unrepeatable = fl.indexed(range(8)).map(stamp)
failing = fl.indexed(range(8)).map(fail)
empty = fl.indexed(range(8)).filter(lambda row: False)
"""


def run(cluster, *arguments, code=0, **env):
    command = cluster.run(*arguments, env={"FEEDLINE_BROKER": cluster.address, **env})
    assert command.wait() == code, command.log
    return command.log


def get(address, path):
    connection = http.client.HTTPConnection(address, timeout=30)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def is_plain(text):
    return text.replace("\n", "").isprintable()


@pytest.fixture
def here(processes):
    (processes.folder / "p.py").write_text(PIPELINES)
    return processes


def test_inspect_describes_times_compares_and_draws(here):
    said = run(here, "inspect", "p.py:train", "--seconds", 0.3, "--images", "sheet.png")
    assert all(
        text in said for text in ("(3, 20, 40)", "float32", "ms a row  `flip`", "the same 50 rows", "32 pictures")
    )
    sheet = Image.open(here.folder / "sheet.png")
    assert [sheet.getpixel((84 + 164 * n, 84)) for n in range(3)] == [(255, 0, 0), (0, 255, 0), (0, 0, 255)]


@pytest.mark.parametrize(
    ("target", "message"),
    [("unrepeatable", "differ at row 5"), ("failing", r"no \x1b[2J good"), ("empty", "gives no rows")],
)
def test_inspect_fails_with_the_cause(here, target, message):
    said = run(here, "inspect", f"p.py:{target}", "--seconds", 0.05, code=1)
    assert message in said and is_plain(said)


def test_a_contact_sheet_takes_batches_and_masks_and_says_when_it_cannot(tmp_path):
    pair = np.zeros((2, 9, 9, 3), np.uint8), np.eye(9, dtype=bool), NASTY
    assert contact_sheet.draw([pair], tmp_path / "a.png") == 3
    with pytest.raises(fl.FeedlineError, match="found no picture"):
        contact_sheet.draw([(b"jpeg", 3, np.zeros(5))], tmp_path / "a.png")
    for path in ("a.txt", "nowhere/a.png"):
        with pytest.raises(fl.FeedlineError, match="can't write"):
            contact_sheet.draw([pair], tmp_path / path)


def test_bench_reports_a_rate_that_the_producer_could_give(cluster):
    cluster.produce(train=fl.indexed(range(100)).map(lambda row: time.sleep(0.01) or row).batch(5))
    report = json.loads(run(cluster, "bench", "train", "--seconds", 1, "--json"))
    assert 5 < report["rows_per_s"] < 120 and report["rows_per_s"] == pytest.approx(5 * report["batches_per_s"])
    assert report["waiting"] > 0.5 and report["shared_memory_bytes_per_s"] > 0 == report["network_bytes_per_s"]
    assert "streams are: 'train'" in run(cluster, "bench", "trian", "--timeout", 1, code=1)


def test_any_name_or_message_stays_plain_text(processes):
    def fail(row):
        time.sleep(0.02)
        if row == 70:
            raise ValueError(NASTY)
        return row

    fail.__name__ = NASTY
    cluster, broker = processes, processes.run("broker", "--bind", "127.0.0.1:0", "--metrics", "127.0.0.1:0")
    cluster.address = broker.wait_for_log(r"listening on ([\d.:]+)")[1]
    metrics = broker.wait_for_log(r"metrics at http://([\d.:]+)")[1]
    (target,) = cluster.targets(train=fl.indexed(range(100)).map(fail))
    producer = cluster.produce(f"{NASTY}={target}")
    twin = cluster.subscribe(NASTY, job=NASTY.replace("\n", "\\n"), rank=0, world_size=2)
    next(iter(twin))
    loader = cluster.subscribe(NASTY, job=NASTY)
    with pytest.raises(fl.RemoteError):
        list(loader)
    wait_until(lambda: cluster.status()["streams"][0]["steps"])

    for columns in (80, 160):
        drawn = run(cluster, "status", COLUMNS=str(columns))
        assert is_plain(drawn) and max(map(cell_len, drawn.splitlines())) <= columns
        assert all(text in drawn for text in ("[red]", r"\x1b[2J", ":smile:", "ValueError", "row 70", "1 of 2"))
    assert {job["name"] for job in json.loads(run(cluster, "status", "--json"))["jobs"]} > {NASTY}

    text = get(metrics, "/metrics")[1]
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    series = [(sample.name, *sample.labels.values()) for sample in samples]
    assert is_plain(text) and len(set(series)) == len(series) and all(is_plain("".join(each)) for each in series)
    assert [sample.value for sample in samples if sample.name == "feedline_job_ranks"] == [1, 1]
    assert next(sample.value for sample in samples if sample.name == "feedline_errors_total") >= 1

    assert is_plain(broker.log + producer.log) and "ValueError: [red]" in broker.log
    assert all(line[:2] == "20" for line in broker.log.splitlines())  # No message forges a line.


def test_json_logs_cover_a_producers_children_and_its_last_error(here):
    (here.folder / "loud.py").write_text(f"import logging\nlogging.getLogger('feedline').warning('%s', {NASTY!r})\n")
    lines = run(here, "produce", "loud.py:train", "--log-format=JSON", code=1).splitlines()
    warning, error = map(json.loads, lines)
    assert (warning["level"], error["level"]) == ("warning", "error") and warning["pid"] != error["pid"]
    assert warning["message"].startswith("[red]") and warning["message"].isprintable()
    assert "has no 'train'" in error["message"]


def test_the_metrics_port_is_off_by_default_and_outlasts_idle_connections(cluster):
    def ports(daemon):
        return sum(each.status == "LISTEN" for each in psutil.Process(daemon.pid).net_connections())

    wait_until(cluster.status)
    broker = cluster.run("broker", "--bind", "127.0.0.1:0", "--metrics", "127.0.0.1:0")
    address = broker.wait_for_log(r"metrics at http://([\d.:]+)")[1]
    assert ports(broker) == ports(cluster.broker) + 1
    with ExitStack() as idle:
        for _ in range(300):
            idle.enter_context(socket.create_connection(("127.0.0.1", int(address.split(":")[1]))))
        assert get(address, "/healthz") == (200, "ok\n") and get(address, "/")[0] == 404
        wait_until(lambda: psutil.Process(broker.pid).num_threads() < 100, "idle connections to be closed", 5)
    assert "Address already in use" in run(cluster, "broker", "--bind", "127.0.0.1:0", "--metrics", address, code=1)

    cluster.address = broker.wait_for_log(r"listening on (\S+)")[1]
    with suppress(fl.Timeout):
        next(iter(loader := cluster.subscribe("unserved", timeout=0.1)))
    wait_until(lambda: 'feedline_workers_wanted{stream="unserved"} 1.0' in get(address, "/metrics")[1])
    loader.close()
    assert broker.stop() == 0 and "Traceback" not in broker.log


def test_the_shell_completes_commands_and_options():
    def complete(words):
        env = {"_FEEDLINE_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        return CliRunner().invoke(main, prog_name="feedline", env=env).output.split()

    assert complete("feedline insp") == ["plain,inspect"] and complete("feedline status --wa") == ["plain,--watch"]
