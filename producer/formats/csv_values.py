"""Give each column of a CSV file the narrowest type that holds all its values."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from feedline.producer.formats.columns_arrow import arrow
from feedline.producer.formats.paths import FileError

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "None", "NaN", "nan", "-NaN", "-nan")
NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"
SPACES = " \xa0\u202f"

# Text that was probably meant as something else, but has more than one reading.
LOOKALIKES = {
    r"^[-+]?[0-9]+(\.[0-9]+)?$|^[-+]?[0-9]{1,3}([,. \xa0\x{202f}][0-9]{3})*([,.][0-9]+)?$|^[-+]?[0-9]+,[0-9]+$": (
        'numbers with separators. To read them as numbers, pass decimal="." or decimal=","'
    ),
    r"^[$€£¥] ?-?[0-9][0-9.,]*$|^-?[0-9][0-9.,]*( ?[%$€£¥]| \pL{1,3})$": "numbers with a unit. Convert them with map",
    r"^[0-9]{1,4}[./ ]([0-9]{1,2}|\pL{3})[./ ][0-9]{1,4}$": "dates, but not as 2024-01-31. Convert them with map",
}
REFUSED_SHARE = 0.9  # A column with this share of numbers, and some text, is taken for numbers with a fault.
DOUBTED_SHARE = 0.5


def _wider(kind: Any) -> list[Any]:
    """The types to try for a column, starting with its present one."""
    pa = arrow()
    numbers = [pa.int64(), pa.float64()]
    times = [pa.date32(), pa.timestamp("us"), pa.timestamp("ns")]
    zoned = [pa.timestamp("us", "UTC"), pa.timestamp("ns", "UTC")]
    if kind == pa.null():
        return [*numbers, pa.bool_(), *times, *zoned]
    return next((chain[chain.index(kind) :] for chain in (numbers, times, zoned) if kind in chain), [kind])


class Column:
    """One column's type, as far as its values have been seen."""

    def __init__(self, name: str, stated: Any, missing: Sequence[str], blank_is_missing: bool) -> None:
        self.name = name
        self.type = arrow().null() if stated is None else stated
        self.values_seen = 0
        self._stated = stated is not None
        self._missing = [*MISSING, *missing]
        self.missing_text = [*missing, ""] if blank_is_missing else list(missing)

    def convert(self, text: Any, decimal: str | None, path: str, rows_before: int) -> Any:
        """The strings as this column's type, which widens if it must."""
        pa = arrow()
        if self.type == pa.string():
            return _nulled(text, self.missing_text)
        values = _nulled(arrow("compute").utf8_trim_whitespace(text), self._missing)
        if values.null_count == len(values):
            return pa.nulls(len(values), self.type)
        for kind in [self.type] if self._stated else _wider(self.type):
            if (converted := _parsed(values, kind, decimal)) is not None:
                self.type = kind
                return converted
            if kind == pa.int64() and _matching(values, r"^[-+]?[0-9]+$").false_count == 0:
                break  # Identifiers too long for int64, whose last digits a float would lose.
        if self._stated:
            raise FileError(
                f"{self._first_unfit(values, self.type, decimal, path, rows_before)}, which can't be read as "
                f"{self.type}. If it stands for a missing value, pass it in missing=[...]."
            )
        self._doubt(values, decimal, path, rows_before)
        self.type = pa.string()
        return _nulled(text, self.missing_text)

    def _doubt(self, values: Any, decimal: str | None, path: str, rows_before: int) -> None:
        """Speak up if a column that is about to become text looks like something else."""
        pa = arrow()
        as_text = f"types={{{self.name!r}: str}}"
        if _parsed(values, pa.float64(), decimal) is not None:
            return
        for pattern, advice in LOOKALIKES.items():
            if _matching(values, pattern).false_count == 0:
                message = f"the column {self.name!r} of {path!r} is read as text. It looks like {advice}"
                warnings.warn(f"{message}; {as_text} ends this warning.", stacklevel=1)
                return
        is_number = _matching(_plain_numbers(values, decimal), NUMBER)
        numbers = is_number.true_count + (self.values_seen if self.type in (pa.int64(), pa.float64()) else 0)
        share = numbers / (self.values_seen + len(values) - values.null_count)
        if share >= DOUBTED_SHARE:
            fault = f"{self._first_unfit(values, pa.float64(), decimal, path, rows_before)}, among numbers"
            advice = (
                f"If it stands for a missing value, pass it in missing=[...]. If the column is text, pass {as_text}."
            )
            if share >= REFUSED_SHARE:
                raise FileError(f"{fault}. {advice}")
            warnings.warn(f"{fault}, so all of them are read as text. {advice}", stacklevel=1)

    def _first_unfit(self, values: Any, kind: Any, decimal: str | None, path: str, rows_before: int) -> str:
        start, end = 0, len(values)
        while end - start > 1:
            middle = (start + end) // 2
            start, end = (start, middle) if _parsed(values[start:middle], kind, decimal) is None else (middle, end)
        value = values[start].as_py()
        return f"data row {rows_before + start + 1:,} of {path!r} has {value!r:.60} in the column {self.name!r}"


def _parsed(values: Any, kind: Any, decimal: str | None) -> Any:
    pa, compute = arrow(), arrow("compute")
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        values = _plain_numbers(values, decimal)
    if pa.types.is_integer(kind):
        if _matching(values, r"^[-+]?[0-9]+$").false_count:  # Arrow would take 0xFF too, and let it wrap around.
            return None
        values = compute.ascii_ltrim(values, "+")
    try:
        values[:16].cast(kind)  # Arrow reports an error only after it has made one for every value.
        return values.cast(kind)
    except pa.ArrowException:
        return None


def _plain_numbers(values: Any, decimal: str | None) -> Any:
    """Numbers with that decimal mark, respelled with a point and no separators. Other text stays no number."""
    if decimal is None:
        return values
    compute = arrow("compute")
    separators = f"[{'.' if decimal == ',' else ','}{SPACES}]"
    is_grouped = _matching(values, rf"^[-+]?[1-9][0-9]{{0,2}}({separators}[0-9]{{3}})+([{decimal}][0-9]*)?$")
    values = compute.if_else(is_grouped, compute.replace_substring_regex(values, separators, ""), values)
    if decimal == ",":
        values = compute.replace_substring(compute.replace_substring(values, ".", "?"), ",", ".")
    return values


def _matching(values: Any, pattern: str) -> Any:
    return arrow("compute").match_substring_regex(values, pattern)


def _nulled(text: Any, markers: Sequence[str]) -> Any:
    pa, compute = arrow(), arrow("compute")
    if not markers:
        return text
    return compute.if_else(compute.is_in(text, pa.array(markers, pa.string())), pa.scalar(None, pa.string()), text)
