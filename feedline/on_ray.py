"""`fl.produce_on_ray`: producers as tasks on an existing Ray cluster. Rows never pass through Ray."""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from feedline.producer import children
from feedline.producer.loading import parse_target
from feedline.protocol.address import broker_address
from feedline.protocol.errors import FeedlineError, UsageError, whole_number
from feedline.protocol.extras import need
from feedline.protocol.keys import key_path, read_key
from feedline.protocol.text import parse_bytes, plain

log = logging.getLogger("feedline")


class RayProducers:
    """They run until this is closed, or its process ends."""

    def __init__(self, tasks: list[Any], owned: ExitStack) -> None:
        self._tasks, self._owned = tasks, owned

    def wait(self, timeout: float | None = None) -> None:
        """Block for `timeout` seconds, or for ever. Raises as soon as a producer has stopped for good."""
        ray = need("ray", "ray")
        for task in ray.wait(self._tasks, timeout=timeout)[0] if self._tasks else ():
            raise FeedlineError(f"a producer on Ray stopped: {ray.get(task)}")

    def close(self) -> None:
        ray, tasks, self._tasks = need("ray", "ray"), self._tasks, []
        with self._owned:
            if tasks and ray.is_initialized():
                for task in tasks:
                    ray.cancel(task)
                ray.wait(tasks, num_returns=len(tasks), timeout=10)

    def __enter__(self) -> RayProducers:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def produce_on_ray(
    targets: str | Sequence[str],
    *,
    broker: str | None = None,
    producers: int = 1,
    workers: int = 4,
    memory: str | None = None,
    address: str = "auto",
    runtime_env: dict[str, Any] | None = None,
    **task_options: Any,
) -> RayProducers:
    """Run `feedline produce TARGETS` on Ray, each producer with `workers` CPUs. One whose node dies moves to another.

    The current folder and this Feedline are shipped, and `runtime_env` adds to that. If this process has called
    `ray.init` already, that call's runtime environment is used. Other options, such as `resources`, go to the tasks.

        with fl.produce_on_ray("pipeline.py:train", broker="head:7700", producers=8, workers=16):
            train()
    """
    targets = [targets] if isinstance(targets, str) else list(targets)
    producers, workers = whole_number("producers", producers), whole_number("workers", workers)
    if not targets:
        raise UsageError('name a pipeline, as in "pipeline.py:train"')
    for _, where, _ in map(parse_target, targets):
        if where.endswith(".py") and not os.path.isabs(where) and not (runtime_env or os.path.isfile(where)):
            raise UsageError(f"there is no file {where} in the current folder, which is the one that Ray ships")
    if read_key(key_path()) is None:
        raise FeedlineError(
            f"there is no key file at {key_path()}. Copy the broker's there, or start the broker first."
        )
    arguments = [f"--broker={broker_address(broker)}", f"--workers={workers}"]
    arguments += [f"--memory={parse_bytes(memory)}"] if memory else []
    ray = need("ray", "ray")
    with ExitStack() as owned:
        if not ray.is_initialized():
            _connect(ray, address, runtime_env or {})
            owned.callback(ray.shutdown)
        elif runtime_env:
            task_options["runtime_env"] = runtime_env
        options = {"num_cpus": workers, "max_retries": -1, "scheduling_strategy": "SPREAD", **task_options}
        task, key = ray.remote(**options)(_produce), ray.put(key_path().read_bytes())
        tasks = [task.remote([*arguments, "--", *targets], key) for _ in range(producers)]
        return RayProducers(tasks, owned.pop_all())


def _connect(ray: Any, address: str, runtime_env: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as folder:  # A copy, since a checkout's package is made of links.
        ours = shutil.copytree(Path(__file__).parent, f"{folder}/feedline", ignore=shutil.ignore_patterns("*.pyc"))
        shipped = {"working_dir": ".", **runtime_env, "py_modules": [ours, *runtime_env.get("py_modules", ())]}
        try:
            ray.init(address, runtime_env=shipped)
        except ConnectionError as error:
            raise FeedlineError(f"found no Ray cluster at address={address!r}: {error}") from None


def _produce(arguments: list[str], key: bytes) -> str:
    """The Ray task. Returns why the producer stopped. Its files have no names, so a killed node leaves none."""
    os.environ["OMP_NUM_THREADS"] = "1"  # Ray sets the task's CPUs here, and each worker has one of them.
    with tempfile.TemporaryFile(buffering=0) as key_file, tempfile.TemporaryFile(buffering=0) as reason:
        key_file.write(key)
        files = {"key_file": f"/proc/{os.getpid()}/fd/{key_file.fileno()}", "reason_fd": reason.fileno()}
        producer = children.spawn(__name__, [reason.fileno()], parent=os.getpid(), arguments=arguments, **files)
        try:
            code = producer.wait()
        finally:  # Cancelling the task raises KeyboardInterrupt.
            producer.terminate()
            producer.wait()
        reason.seek(0)
        if said := reason.read():
            return said.decode()
    os._exit(code or 1)  # It was killed, or its node is draining. Ray retries a task whose process dies.


def main(parent: int, arguments: list[str], key_file: str, reason_fd: int) -> None:
    """The task's child: `feedline produce`, with its error kept for the driver."""
    import click

    from feedline import cli

    children.die_with_parent(parent)
    os.environ["FEEDLINE_KEY_FILE"] = key_file
    try:
        with cli.produce.make_context("produce", arguments) as context:
            cli.produce.invoke(context)
    except (FeedlineError, click.ClickException) as error:
        log.error("%s", error)
        os.write(reason_fd, plain(error, keep="\n").encode())
