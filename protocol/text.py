"""Words for messages: users' text made safe to show, counts, types and sizes."""

from __future__ import annotations

import re

from feedline.protocol.errors import UsageError

_UNITS = {
    "": 1,
    **{unit: 1000**n for n, unit in enumerate("kmgt", 1)},
    **{f"{u}i": 1024**n for n, u in enumerate("kmgt", 1)},
}


def plain(text: object, keep: str = "") -> str:
    """With control characters escaped, but for those in `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in str(text))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def a_type(value: object) -> str:
    """Such as "a dict", "an int" or "None"."""
    name = type(value).__name__
    return "None" if value is None else f"{'an' if re.match('[aeio]|ndarray', name, re.IGNORECASE) else 'a'} {name}"


def show_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([kmgt]i?)?b?", text.strip().lower())
    if not match:
        raise UsageError(f"{text!r} isn't a size. Write it like 512MiB or 4GB.")
    return int(float(match[1]) * _UNITS[match[2] or ""])
