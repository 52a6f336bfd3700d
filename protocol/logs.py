"""The commands' log: one line for each event, as text or JSON."""

from __future__ import annotations

import json
import logging
import os
from datetime import datetime, timezone

from feedline.protocol.text import plain

FORMAT_VARIABLE = "FEEDLINE_LOG_FORMAT"


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(super().format(record))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        message = plain(super().format(record))
        return json.dumps({"time": when, "level": record.levelname.lower(), "pid": record.process, "message": message})


def log_to_stderr(form: str) -> None:
    handler, log = logging.StreamHandler(), logging.getLogger("feedline")
    text = _Text("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_Json() if form == "json" else text)
    log.handlers[:] = [handler]
    log.setLevel(logging.INFO)


def log_as_the_daemon_does() -> None:
    """In a daemon's child process. Under `fl.load`, logging is left as Python has it."""
    if form := os.environ.get(FORMAT_VARIABLE):
        log_to_stderr(form)
