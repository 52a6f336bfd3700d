"""The tf.data service over gRPC, uncompressed, with no Python in its pipeline. Run as a module, it is the worker."""

import subprocess
import sys

import tensorflow as tf

from benchmarks import data
from benchmarks.plan import Settings
from benchmarks.timing import rate

service = tf.data.experimental.service


def vectorised(settings: Settings, size: str) -> float:
    pool = tf.constant(data.ReadyRows(size).pool)
    indices = tf.data.Dataset.range(2**62).batch(data.BATCH_SIZES[size])
    batches = indices.map(lambda index: (tf.gather(pool, index % data.POOL_ROWS), index)).prefetch(4)
    dispatcher = service.DispatchServer()
    # One worker, since its threads use every core.
    with subprocess.Popen([sys.executable, "-m", __name__, dispatcher.target.removeprefix("grpc://")]) as worker:
        try:
            remote = service.distribute(
                "parallel_epochs", dispatcher.target, compression=None, max_outstanding_requests=4
            )
            return rate(batches.apply(remote).prefetch(2).as_numpy_iterator(), settings)
        finally:
            worker.kill()


if __name__ == "__main__":
    service.WorkerServer(service.WorkerConfig(dispatcher_address=sys.argv[1])).join()
