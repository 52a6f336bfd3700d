import numpy as np

import feedline as fl


def double(x):
    return 2 * x


def test_epoch_is_unchanged_when_the_only_producer_is_replaced(cluster, way):
    pipeline = fl.arrays(np.arange(10_000)).shuffle(seed=1).map(double).batch(10)
    first = cluster.produce(train=pipeline)
    with cluster.subscribe("train", prefetch=4) as loader:
        before = list(loader.steps(300))
        first.kill()
        cluster.produce("--relay", train=pipeline)
        cluster.broker.kill()
        cluster.start_broker()
        after = list(loader.steps(700))
    np.testing.assert_array_equal(before + after, list(pipeline))
