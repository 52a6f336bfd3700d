"""deploy/: each recipe passes its own validator, and its very commands serve an epoch across network namespaces."""

import json
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
from cluster import wait_until
from namespaces import network, require  # noqa: F401

pytestmark = pytest.mark.deploy
DEPLOY = Path(__file__).parents[2] / "deploy"
PIPELINE = "import numpy as np, feedline as fl\ntrain = fl.arrays(np.arange(1000)).shuffle().batch(10)\n"


def check(*command, **options):
    """Offline: in a network namespace with nothing in it."""
    require("unshare", command[0])
    isolated = ["unshare", "--map-root-user", "--net", *map(str, command)]
    result = subprocess.run(isolated, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def documents(name):
    return list(pytest.importorskip("yaml").safe_load_all((DEPLOY / name).read_text()))


def container(name):
    (pod,) = [
        each["spec"]["template"]["spec"] for each in documents(f"kubernetes/{name}") if "template" in each["spec"]
    ]
    return pod["containers"][0]


def kubernetes():
    both = container("broker.yaml"), container("producers.yaml")
    return [(each["args"], {item["name"]: item["value"] for item in each["env"]}) for each in both]


def compose():
    image = dict(re.findall(r"(FEEDLINE_\w+)=(\S+)", (DEPLOY / "Dockerfile").read_text()))
    services = documents("compose.yaml")[0]["services"].values()
    return [(service["command"], image | service.get("environment", {})) for service in services]


def systemd():
    def command(unit):
        settings = dict(re.findall(r"^(\w+)=(.*)", unit.read_text().replace("%i", "train"), re.MULTILINE))
        return shlex.split(settings["ExecStart"])[1:], dict(pair.split("=") for pair in settings["Environment"].split())

    return list(map(command, sorted((DEPLOY / "systemd").iterdir())))


def test_the_manifests_fit_the_kubernetes_schemas():
    validator = pytest.importorskip("kubernetes_validate")
    for document in documents("kubernetes/broker.yaml") + documents("kubernetes/producers.yaml"):
        validator.validate(document, "1.33", strict=True)


def test_the_compose_file_is_valid(monkeypatch):
    monkeypatch.setenv("PIPELINE_DIR", "/srv/code")
    services = json.loads(check("docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format=json"))["services"]
    assert all(Path(each["build"]["context"], each["build"]["dockerfile"]).is_file() for each in services.values())


def test_the_dockerfile_is_valid_and_ends_as_a_user():
    text = (DEPLOY / "Dockerfile").read_text()
    assert re.findall(r"^USER (\d+)", text, re.MULTILINE) == ["10001"]
    assert check("dockerfile-utils", "lint", DEPLOY / "Dockerfile").strip() == ""


def test_the_units_are_valid(tmp_path):
    for unit in (DEPLOY / "systemd").iterdir():  # The validator wants the program to exist.
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/feedline/bin/feedline", sys.executable))
    units = tmp_path / "feedline-broker.service", tmp_path / "feedline-producer@train.service"
    assert "feedline" not in check("systemd-analyze", "verify", *units)


def test_the_slurm_script_is_valid():
    check("shellcheck", DEPLOY / "slurm.sbatch")


@pytest.mark.parametrize("recipe", [kubernetes, compose, systemd])
def test_a_recipes_commands_serve_an_exact_epoch_while_a_producer_drains(network, processes, recipe):  # noqa: F811
    folder, (broker, producer) = processes.folder, recipe()
    head, first, second, trainer = (network.add_host() for _ in range(4))
    (folder / "pipeline.py").write_text(PIPELINE)
    (folder / "hosts").write_text(f"{head.ip} {producer[1]['FEEDLINE_BROKER'].partition(':')[0]}\n")
    with_names = ["unshare", "--mount", "sh", "-c", 'mount --bind hosts /etc/hosts && exec "$@"', "sh"]

    def start(host, arguments, env):
        def moved(text):
            return re.sub("/etc/feedline|/var/lib/feedline", str(folder), text)

        env = {name: moved(value) for name, value in env.items()}
        return processes.run(*map(moved, arguments), prefix=[*host.prefix, *with_names], env=env)

    producers = [start(host, *producer) for host in (first, second)]
    daemon = start(head, *broker)
    for each in producers:
        each.wait_for_log("joined the broker")
    with head.entered():
        if recipe is kubernetes:
            serving, making = container("broker.yaml"), container("producers.yaml")
            ports = {port["name"]: port["containerPort"] for each in (serving, making) for port in each["ports"]}
            for probe in (serving[name]["httpGet"] for name in ("readinessProbe", "livenessProbe")):
                assert urlopen(f"http://{head.ip}:{ports[probe['port']]}{probe['path']}").status == 200
            for host in (first, second):
                socket.create_connection((host.ip, ports[making["readinessProbe"]["tcpSocket"]["port"]])).close()
        if recipe is compose:
            _, _, *arguments = documents("compose.yaml")[0]["services"]["broker"]["healthcheck"]["test"]
            assert start(head, arguments, broker[1]).wait() == 0

    processes.address = f"{head.ip}:7700"
    with trainer.entered():
        loader = processes.subscribe("train", prefetch=2)
        rows = list(loader.steps(30))
        assert producers[0].stop() == 0
        daemon.wait_for_log(rf"producer \S+/{producers[0].pid} left")
        rows += loader.steps(70)
        wait_until(lambda: len(processes.status()["producers"]) == 1)
    assert np.sort(np.concatenate(rows)).tolist() == list(range(1000)) and loader.stats()["network_bytes"]
    assert daemon.stop() == 0 and "warning" not in daemon.log.lower()
