import pytest


@pytest.fixture
def broker(cluster, monkeypatch):
    """A cluster that clients find by default."""
    monkeypatch.setenv("FEEDLINE_BROKER", cluster.address)
    return cluster
