"""What workers inherit."""

import os

import feedline as fl


def test_workers_see_no_launchers_variables(monkeypatch):
    names = [
        "RANK",
        "LOCAL_RANK",
        "ROLE_RANK",
        "TORCHELASTIC_RUN_ID",
        "SLURM_PROCID",
        "OMPI_COMM_WORLD_RANK",
        "PMI_RANK",
    ]
    for name in (*names, "RANKING_MODEL"):
        monkeypatch.setenv(name, "0")
    with fl.load(fl.indexed([*names, "RANKING_MODEL"]).filter(lambda name: name in os.environ), workers=1) as loader:
        assert list(loader) == ["RANKING_MODEL"]
