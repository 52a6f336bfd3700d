"""A real Prometheus, Ray and Slurm, each in a network namespace with no way out."""

import json
import os
import socket
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import numpy as np
import pytest
from cluster import wait_until
from namespaces import network, require  # noqa: F401

import feedline as fl

pytestmark = pytest.mark.deploy
DEPLOY = Path(__file__).parents[2] / "deploy"
ALONE = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]  # Whatever it starts ends with it.


@pytest.fixture
def host(network, processes):  # noqa: F811
    host = network.add_host()
    with host.entered():
        yield host


def test_prometheus_scrapes_the_broker_and_every_query_of_the_dashboard_has_data(host, processes):
    require("prometheus")
    cluster, monitoring = processes, DEPLOY / "monitoring"
    cluster.start_broker("--metrics", "127.0.0.1:9770")
    cluster.produce(train=fl.indexed(range(10**6)).map(lambda row: time.sleep(0.005) or row).batch(4))
    with fl.Replay("replay", capacity=10, broker=cluster.address) as replay:
        replay.push(np.zeros(3))
    options = f"--config.file={monitoring / 'prometheus.yml'}", f"--storage.tsdb.path={cluster.folder / 'tsdb'}"
    host.start("prometheus", *options, "--web.listen-address=127.0.0.1:9090", "--log.level=warn")
    batches = cluster.subscribe("train", job='lr "0.1"\n').steps()

    def results(query):
        next(batches)
        query = query.replace("$stream", "train").replace("$__rate_interval", "1m")
        with suppress(OSError), urlopen(f"http://127.0.0.1:9090/api/v1/query?{urlencode({'query': query})}") as answer:
            return [each for each in json.load(answer)["data"]["result"] if each["value"][1] != "NaN"]

    dashboard = json.loads((monitoring / "grafana.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(targets) > 10
    for target in targets:
        (series, *_) = wait_until(lambda: results(target["expr"]), target["expr"])  # noqa: B023
        assert all(label.split("}}")[0] in series["metric"] for label in target["legendFormat"].split("{{")[1:])
    assert results('feedline_workers_wanted{stream="train"} >= 1') and results("up == 1")


ON_RAY = """
import json, time, numpy as np, ray, feedline as fl
from ray.cluster_utils import Cluster
from pipeline import train

cluster = Cluster()
small = {"object_store_memory": 80 * 2**20, "node_ip_address": "%s"}
cluster.add_node(num_cpus=0, include_dashboard=False, **small)
nodes = [cluster.add_node(num_cpus=1, **small) for _ in range(2)]

def read_until(producers):
    while loader.stats().get("producers") != producers:
        rows.extend(loader.steps(1))
        running.wait(0.1)

rows = []
with fl.produce_on_ray("pipeline.py:train", producers=2, workers=1, address=cluster.address) as running:
    with fl.subscribe("train", prefetch=2, timeout=90) as loader:
        read_until(2)
        cluster.remove_node(nodes[0], allow_graceful=False)
        read_until(1)
        cluster.add_node(num_cpus=1, **small)
        read_until(2)
        assert loader.epoch == 0
        rows.extend(loader)
    print("exact:", np.array_equal(np.concatenate([r[0] for r in rows]), np.concatenate([r[0] for r in train])))
    print("code from:", {path for r in rows for path in r[1]})
    cluster.add_node(num_cpus=1, **small)
    with fl.produce_on_ray("pipeline.py:trian", workers=1) as mistaken:
        try:
            mistaken.wait(60)
        except fl.FeedlineError as error:
            print("raised:", error)
print("closed", flush=True)
time.sleep(1000)
"""
RAYS_PIPELINE = """
import time, numpy as np, feedline as fl
from helper import noisy

def augment(row):
    time.sleep(0.001)
    return noisy(row), __file__ + " " + fl.__file__

train = fl.indexed(range(4000)).shuffle().map(augment).batch(4)
"""


@pytest.mark.timeout(300)
def test_producers_on_ray_keep_an_epoch_exact_when_a_node_is_killed(host, processes):
    if not find_spec("ray"):
        pytest.skip("needs ray")
    cluster = processes
    cluster.start_broker()
    (cluster.folder / "pipeline.py").write_text(RAYS_PIPELINE)
    (cluster.folder / "helper.py").write_text("import random\nnoisy = lambda row: row + random.random()\n")
    own_tmp = ["sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh"]  # Ray's socket paths must be short.
    env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": "/dev/shm"}
    driver = cluster.python(ON_RAY % host.ip, prefix=[*ALONE, *own_tmp], env=env)
    wait_until(lambda: "\nclosed" in driver.log or driver.process.poll() is not None, "the driver", 240)
    assert "exact: True" in driver.log and "\nclosed" in driver.log
    assert "raised: a producer on Ray stopped: pipeline.py has no 'trian'" in driver.log
    pipeline_file, package_file = driver.wait_for_log(r"code from: \{'(\S+) ([^']+)'").groups()
    assert "working_dir_files" in pipeline_file and "py_modules_files" in package_file
    wait_until(lambda: not cluster.status()["producers"], "the producers to leave")


SLURM_CONF = """
ClusterName=test
SlurmctldHost={name}({ip})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/control
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/control.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr={ip} CPUs=2
PartitionName=all Nodes=localhost Default=YES State=UP
"""
START_SLURM = """
head -c 128 /dev/urandom > munge.key && chmod 600 munge.key
munged --force --key-file=$PWD/munge.key --socket=$PWD/munge.socket --pid-file=$PWD/munge.pid \\
    --log-file=$PWD/munge.log --seed-file=$PWD/munge.seed
slurmctld -D & slurmd -D -N localhost & wait
"""
TRAINER = """
import json, os, feedline as fl
with fl.subscribe("train", timeout=60) as loader:
    rows = [int(row) for batch in loader for row in batch]
json.dump(rows, open(f"rank{os.environ['SLURM_PROCID']}.json", "w"))
"""


def test_the_slurm_script_feeds_two_ranks_and_ends_with_them(host, processes, monkeypatch):
    require("munged", "slurmctld", "slurmd", "sbatch")
    folder = processes.folder
    name = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(SLURM_CONF.format(name=name, ip=host.ip, folder=folder))
    (folder / "pipeline.py").write_text("import feedline as fl\ntrain = fl.indexed(range(1000)).shuffle().batch(10)\n")
    (folder / "train.py").write_text(TRAINER)
    (folder / "feedline").write_text(f'#!/bin/sh\nexec {sys.executable} -m feedline "$@"\n')
    (folder / "feedline").chmod(0o755)
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.chdir(folder)
    host.start(*ALONE, "sh", "-c", START_SLURM)
    wait_until((folder / "munge.socket").exists, "munge")
    wait_until(lambda: "idle" in host.run("sh", "-c", "sinfo || true"), "the node")

    def submit(*arguments):
        script = "sbatch", "--wait", "--ntasks=2", "--output=job.log", DEPLOY / "slurm.sbatch"
        code = host.start(*script, *arguments, sys.executable, "train.py").wait(120)
        print(log := (folder / "job.log").read_text())
        return code, log

    assert submit("pipeline.py:train")[0] == 0
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]
    assert list(map(len, ranks)) == [500, 500] and sorted(ranks[0] + ranks[1]) == list(range(1000))
    code, log = submit("pipeline.py:trian")
    assert code != 0 and "has no 'trian'" in log and "Timeout" not in log
    assert not list(folder.glob(".feedline-*"))
