"""The broker's report as Prometheus metrics, and the HTTP port that serves them with a health check."""

from __future__ import annotations

import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from feedline.protocol.address import Address, bound_address, listen
from feedline.protocol.extras import need
from feedline.protocol.limits import SILENCE_S
from feedline.protocol.link import Loop
from feedline.protocol.text import plain

log = logging.getLogger("feedline")
_MOST_CONNECTIONS = 64  # The port has no key, so the oldest makes way.
_FRESH_S = 0.5  # However often the port is asked, the broker reports only this often.

# The metric's name, the report's field, and the help. A name that ends in _total is a counter.
_OF_STREAMS = [
    ("workers", "workers", "Workers that serve the stream."),
    ("workers_busy", "workers_busy", "Workers' worth of time spent on the stream lately."),
    ("rows_made_total", "rows_made", "Rows that producers have made."),
    ("rows_read_total", "rows_read", "Rows that jobs have fetched."),
    ("errors_total", "errors", "Samples that failed or were skipped."),
]
_OF_JOBS = [
    ("job_epoch", "epoch", "The job's epoch."),
    ("job_row", "row", "The job's row in its epoch."),
    ("job_ranks", "ranks_present", "Ranks that are connected."),
    ("job_rows_per_second", "rows_per_s", "Rows that the job's trainers have taken lately."),
    ("job_waiting_ratio", "waiting", "The share of recent time spent waiting, on the rank that waits most."),
    ("job_wait_seconds_total", "wait_s", "Time spent waiting, on the rank that has waited most."),
    ("job_batches_ready", "batches_ready", "Batches fetched ahead, on the rank that has fewest."),
]
_OF_PRODUCERS = [
    ("producer_workers", "workers", "The producer's workers."),
    ("producer_busy_seconds_total", "busy_s", "Time that its workers have spent making rows."),
    ("producer_used_bytes", "used_bytes", "Memory that holds rows, or is set aside for them."),
    ("producer_memory_bytes", "memory_bytes", "The producer's --memory."),
]
_OF_STORED = [
    ("stored_bytes", "bytes", "Memory held by a pushed stream, a table or a variable."),
    ("stored_rows", "rows", "Rows in a pushed stream or a table."),
    ("stored_pushed_total", "pushed", "Rows pushed to it."),
]


def _family(name: str, about: str, labels: list[str], series: Iterable[tuple[list[str], float | None]]) -> Any:
    core = need("prometheus_client.core", "metrics")
    kind = core.CounterMetricFamily if name.endswith("_total") else core.GaugeMetricFamily
    family = kind(f"feedline_{name}", about, labels=labels)
    for values, number in series:
        if number is not None:  # Backslashes are doubled, so that two names never give one label.
            family.add_metric([plain(value.replace("\\", "\\\\")) for value in values], number)
    return family


def families(report: dict[str, Any]) -> Iterator[Any]:
    streams, jobs = report["streams"], report["jobs"]
    tables = [  # Prometheus has a `job` label of its own.
        (streams, {"stream": "name"}, _OF_STREAMS),
        (jobs, {"stream": "stream", "job_name": "name"}, _OF_JOBS),
        (list({p["name"]: p for p in report["producers"]}.values()), {"producer": "name"}, _OF_PRODUCERS),
        (report.get("stored", []), {"stream": "name", "kind": "kind"}, _OF_STORED),
    ]
    for rows, labels, metrics in tables:
        for name, field, about in metrics:
            yield _family(name, about, list(labels), (([r[k] for k in labels.values()], r.get(field)) for r in rows))
    unserved = {job["stream"]: job["more_workers"] for job in jobs if job["cause"] == "no producer"}
    wanted = unserved | {stream["name"]: stream["workers_wanted"] for stream in streams}
    about = "Workers that would keep every job of the stream fed."
    yield _family("workers_wanted", about, ["stream"], (([name], count) for name, count in wanted.items()))
    shares = (([s["name"], step], share) for s in streams for step, share in s["steps"].items())
    yield _family("step_time_ratio", "The step's share of the workers' time.", ["stream", "step"], shares)
    causes = (([job["stream"], job["name"], job["cause"]], 1) for job in jobs)
    yield _family("job_bottleneck", "1, with what limits the job.", ["stream", "job_name", "cause"], causes)


class _Request(BaseHTTPRequestHandler):
    server: MetricsPort
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            code, body = 200, self.server.metrics()
        elif path == "/healthz":
            code, body = (200, b"ok\n") if self.server.healthy else (503, b"the broker's loop is stuck\n")
        else:
            code, body = 404, b"This port has /metrics and /healthz.\n"
        self.send_response(code)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Strangers don't get to write in the log."""

    def handle(self) -> None:
        with suppress(OSError):
            super().handle()


class MetricsPort(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, loop: Loop, address: Address, report: Callable[[], dict[str, Any]]) -> None:
        """`report` is called from other threads."""
        self._expose, self._report = need("prometheus_client", "metrics").generate_latest, report
        super().__init__(address, _Request, bind_and_activate=False)
        self.socket.close()
        self.socket = listen(address)
        self._open: deque[socket.socket] = deque()
        self._lock, self._body, self._made_at = threading.Lock(), b"", -_FRESH_S
        self._tick()
        loop.on_tick.append(self._tick)
        threading.Thread(target=self.serve_forever, args=(0.1,), name="feedline-metrics", daemon=True).start()
        log.info("metrics at http://%s/metrics", bound_address(self.socket))

    def _tick(self) -> None:
        self._ticked_at = time.monotonic()

    @property
    def healthy(self) -> bool:
        return time.monotonic() - self._ticked_at < SILENCE_S

    def collect(self) -> Iterator[Any]:
        return families(self._report())

    def metrics(self) -> bytes:
        with self._lock:
            if time.monotonic() - self._made_at >= _FRESH_S:
                self._body, self._made_at = self._expose(self), time.monotonic()
            return self._body

    def process_request(self, request: Any, client_address: Any) -> None:
        self._open = deque(each for each in (*self._open, request) if each.fileno() >= 0)
        if len(self._open) > _MOST_CONNECTIONS:
            with suppress(OSError):
                self._open.popleft().shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def close(self) -> None:
        self.shutdown()
        self.server_close()
