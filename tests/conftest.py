import os
from contextlib import closing
from pathlib import Path

import cloudpickle
import pytest
from cluster import Cluster


def pytest_configure(config):
    config.addinivalue_line("markers", "soak: too long for every run; `make soak` runs these")
    config.addinivalue_line("markers", "deploy: needs Ray, Prometheus, Slurm or validators; `make test-deploy`")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data files, which lies beside the checkout if anywhere."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data files aren't here")
    return folder


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    """No test sees the user's key, broker or state, and workers get a test's functions without importing it."""
    monkeypatch.setenv("FEEDLINE_KEY_FILE", str(tmp_path / "key"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    launchers = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "SLURM_", "OMPI_", "PMI_")
    for name in list(os.environ):
        if name.startswith(("FEEDLINE_BROKER", "FEEDLINE_SHARED_MEMORY", *launchers)):
            monkeypatch.delenv(name)
    cloudpickle.register_pickle_by_value(request.module)


@pytest.fixture
def processes(tmp_path):
    """A cluster with no broker yet."""
    with closing(Cluster(tmp_path)) as cluster:
        yield cluster


@pytest.fixture
def cluster(processes):
    processes.start_broker()
    return processes


@pytest.fixture(params=["shared memory", "network"])
def way(request, monkeypatch):
    """Runs a test once for each way that bytes travel."""
    monkeypatch.setenv("FEEDLINE_SHARED_MEMORY", "1" if request.param == "shared memory" else "0")
    return request.param
