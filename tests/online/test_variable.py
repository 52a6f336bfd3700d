from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cluster import PATIENCE_S

import feedline as fl


def variable(**options):
    return fl.Variable("policy", **{"timeout": PATIENCE_S, **options})


def test_a_value_comes_back_whole_and_is_not_sent_twice(broker, way):
    value = {"layers": [np.arange(6_000_000), np.float32(2)], "note": "ε", "sizes": [1, 2], "none": None, "lr": 0.5}
    with variable() as learner, variable() as actor:
        assert learner.set(value) == 1
        version, got = actor.get()
        np.testing.assert_equal((version, got), (1, value))
        assert type(got["layers"][1]) is np.float32 and got["layers"][0].flags.writeable
        assert actor.get()[1] is got
        assert learner.set(None, version=10) == 10
        assert actor.get(at_least=10) == (10, None)
        with pytest.raises(fl.FeedlineError, match="at version 10"):
            learner.set(1, version=10)
    with variable(timeout=0.6) as actor, pytest.raises(fl.Timeout, match="version 11; the latest is 10"):
        actor.get(at_least=11)


def test_every_actor_reaches_the_newest_weights_across_a_restart(broker):
    def follow(actor):
        version = 0
        while version < 12:
            version, weights = actor.get(at_least=version + 1)
            assert (weights == version).all()
        return version

    learner, paused, late, *eager = (variable() for _ in range(5))
    with ThreadPoolExecutor() as pool:
        following = [pool.submit(follow, actor) for actor in eager]
        learner.set(np.full(100_000, 1))
        assert paused.get()[0] == 1
        for version in range(2, 12):
            learner.set(np.full(100_000, version))
        broker.broker.kill()
        broker.start_broker()
        assert learner.set(np.full(100_000, 12)) == 12
        assert [follow(paused), follow(late), *(done.result() for done in following)] == [12] * 4


def test_a_torch_state_dict_loads(broker):
    torch = pytest.importorskip("torch")
    ours, theirs = (torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).bfloat16() for _ in range(2))
    with variable() as policy:
        policy.set(ours.state_dict())
        theirs.load_state_dict(policy.get()[1])
    torch.testing.assert_close(theirs.state_dict(), ours.state_dict(), rtol=0, atol=0)


@pytest.mark.soak
def test_a_value_of_gigabytes_arrives_and_survives_a_restart(broker, way):
    value = np.arange(2**28 + 2**24)
    with variable(timeout=300) as learner, variable(timeout=300) as actor:
        learner.set(value)
        broker.broker.kill()
        broker.start_broker()
        assert np.array_equal(actor.get()[1], value)
    assert broker.run("remove", "policy", "--broker", broker.address).wait() == 0
