"""Random pipelines against a naive model, and the service against plain iteration."""

import logging

import cloudpickle
import naive_pipelines
import numpy as np
import pytest
from naive_pipelines import STEPS, Maker, jittered

cloudpickle.register_pickle_by_value(naive_pipelines)


@pytest.fixture(autouse=True)
def quiet_skips(caplog):
    caplog.set_level(logging.ERROR, "feedline")


def test_random_pipelines_give_the_models_rows():
    maker = Maker(seed=0)
    for _ in range(150):
        maker.case(steps=5)
    assert all(maker.used[step, kind] >= 3 for step in STEPS for kind in ("indexed", "tasks")), maker.used


@pytest.mark.parametrize("workers", [1, 2, 7])
def test_the_service_equals_plain_iteration(cluster, workers):
    maker = Maker(seed=workers)
    cases = [maker.case(steps=4).pipeline.map(jittered) for _ in range(16)]
    ends = [
        lambda p: p.batch(7),
        lambda p: p.batch(5).map(list),
        lambda p: p.bucket(lambda r: r[0] % 9, [4], size=6),
        lambda p: p,
    ]
    pipelines = {f"case{number}": ends[number % 4](case) for number, case in enumerate(cases)}
    cluster.produce(workers=workers, **pipelines)
    for name, pipeline in pipelines.items():
        with cluster.subscribe(name) as loader:
            np.testing.assert_equal(list(loader), list(pipeline), err_msg=repr(pipeline))
