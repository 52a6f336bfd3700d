"""Optional libraries, loaded on first use."""

import importlib
from typing import Any

from feedline.protocol.errors import FeedlineError


def need(module: str, extra: str | None = None) -> Any:
    """Import `module`, or say how to install it: with one of Feedline's extras, else by its own name."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        target = f"'.[{extra}]' in Feedline's folder" if extra else module.partition(".")[0]
        raise FeedlineError(f"this needs {error.name}, which isn't installed. Run: pip install {target}") from None
