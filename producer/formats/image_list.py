"""Labelled picture files as an indexed source: a text file with a name and a label on each line."""

from __future__ import annotations

import csv
import os
import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from feedline.producer.formats.images import SUFFIXES, LabelledImages, Names, checked_classes, full_path
from feedline.protocol.errors import FeedlineError, UsageError

if TYPE_CHECKING:
    from feedline.producer.pipeline import Pipeline

LONGEST_LINE = 8192  # Twice Linux's longest path.
MOST_TITLE_LINES = 20
MOST_ONE_HOT_CLASSES = 2**20

SEPARATORS = " \t,;|\N{NO-BREAK SPACE}"
SUFFIX = "(?i:" + "|".join(re.escape(suffix) for suffix in SUFFIXES) + ")"
MENTIONS_PICTURE = re.compile(rf"{SUFFIX}\b")
# A name ends at its suffix, so both it and a class name may hold spaces. With no suffix, the label is a number.
NAME_WITH_SUFFIX = re.compile(rf"""["']?(.+{SUFFIX})["']?[{SEPARATORS}]+(.+)""")
NAME_WITHOUT = re.compile(rf"""["']?(.*[^"'{SEPARATORS}])["']?[{SEPARATORS}]+(["']?[-+]?\d+["']?)""")
# Spreadsheets write 1 as 1.0, and NumPy as 1.000000e+00. 1.000 might be a thousand.
WHOLE_NUMBER = re.compile(r"[-+]?\d{1,19}(?:[.,]0{1,2}|(?:\.\d+)?[eE]\+?\d\d?)?")
LABEL_TITLE = re.compile(r"(?i)(label|class|category|target)s?([ _]?(id|index|name))?")
# Words, which don't begin with a number or hold a further column. A comma and a space is prose: "tench, Tinca tinca".
CLASS_NAME = re.compile(r"(?![-+]?[\d.,]+(?:[eE][-+]?\d+)?(?:[ ,]|$))(?=.*[^\W\d_])(?:[^\t,;|\"]|, (?!\d))+")
MISSING = {"na", "n/a", "#n/a", "nan", "null"}

Entry = tuple[str, str]  # A file's name and its label, as written.


def _fault(path: str, number: int, cause: str) -> FeedlineError:
    return FeedlineError(f"{path!r}, line {number}: {cause}")


def _lines(path: str) -> Iterator[tuple[int, str]]:
    try:
        # File names are bytes, in whatever encoding the disk has them.
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
                if "\0" in line:
                    raise _fault(path, number, "this isn't UTF-8 text. If it is UTF-16, save it again as UTF-8.")
                if len(line) == LONGEST_LINE:
                    raise _fault(path, number, f"it has over {LONGEST_LINE} characters. Put each picture on a line.")
                if line.strip(SEPARATORS + '"\n\x1a'):
                    yield number, line.rstrip("\n\x1a")
    except OSError as error:
        raise UsageError(f"can't read the list {path!r}: {error.strerror}") from None


def _name_then_label(line: str) -> Entry | None:
    line = line.strip(SEPARATORS)
    match = NAME_WITH_SUFFIX.fullmatch(line) or NAME_WITHOUT.fullmatch(line)
    return (match[1], match[2].strip("\"' ")) if match else None


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _splitter(header: str) -> Callable[[str], Entry | None]:
    """How to split the lines below `header`. If it names a label column, that may stand anywhere among others."""
    separator = max(",;\t|", key=header.count)
    titles = _cells(header, separator)
    columns = [place for place, title in enumerate(titles) if LABEL_TITLE.fullmatch(title)]
    if len(columns) != 1 or (columns == [1] and not any(titles[2:])):
        return _name_then_label

    def by_column(line: str) -> Entry | None:
        cells = _cells(line, separator)
        names = [cell for cell in cells if cell.lower().endswith(SUFFIXES)]
        fits = len(names) == 1 and columns[0] < len(cells) and not any(cells[len(titles) :])
        return (names[0], cells[columns[0]]) if fits else None

    return by_column


def _on_disk(name: str, exists: Callable[[str], bool]) -> str:
    """The name as the file system spells it. macOS may write an accent apart from its letter, and Linux minds."""
    name = name.replace("\\", "/")
    if name.isascii():
        return name
    forms = dict.fromkeys([name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)])
    spellings = [os.fsdecode(form.encode(errors="surrogateescape")) for form in forms]
    return next(filter(exists, spellings), spellings[0]) if len(spellings) > 1 else spellings[0]


def _entries(path: str, root: str) -> Iterator[tuple[int, str, str]]:
    """(line number, name, label), passing over comments, and a title or header above the first."""

    def exists(name: str) -> bool:
        return os.path.isfile(os.path.join(root, name))

    def missing(number: int, name: str) -> FeedlineError:
        return _fault(path, number, f"there is no file {name!r} in {root!r}. Give the pictures' folder as root=.")

    split, started = _splitter(""), False
    doubtful = None  # A title such as "Batch 7" is a lost picture in a list whose names have no suffix.
    for number, line in _lines(path):
        name, label = split(line) or ("", "")
        name = _on_disk(name, exists)
        comment, suffixed = line.lstrip().startswith("#"), name.lower().endswith(SUFFIXES)
        # Looking for every file would make a long list slow to open.
        if (comment or not started or not suffixed) and not exists(name):
            if comment:
                continue
            if not started and number <= MOST_TITLE_LINES and not MENTIONS_PICTURE.search(line):
                split, doubtful = _splitter(line), missing(number, name) if name else doubtful
                continue
            if name:
                raise missing(number, name)
            cause = f"expected a file name and then a label, as in 'dog/1.jpg 0', not {line!r:.120}"
            raise _fault(path, number, f"{cause}. For other columns, add a header that calls one 'label'.")
        if doubtful and not started and not suffixed:
            raise doubtful
        started = True
        yield number, name, unicodedata.normalize("NFC", label)


def _label_value(path: str, number: int, label: str) -> int | str:
    if WHOLE_NUMBER.fullmatch(label):
        value = Decimal(label.replace(",", "."))
        if value == int(value) and abs(value) < 2**63:
            return int(value)
    if label.lower() in MISSING or MENTIONS_PICTURE.search(label) or not CLASS_NAME.fullmatch(label):
        cause = f"the label {label!r:.80} isn't one whole number or class name"
        raise _fault(path, number, f"{cause}. Among several columns, call one 'label' in a header; or use fl.read_csv.")
    return label


def _numbered(path: str, first_lines: dict[str, int], given: list[str] | None) -> tuple[list[int], list[str] | None]:
    """The number for each distinct label, and the class names if there are any."""
    values = [_label_value(path, number, label) for label, number in first_lines.items()]
    classes = sorted(first_lines) if given is None and isinstance(values[0], str) else given
    places = {unicodedata.normalize("NFC", name): place for place, name in enumerate(classes or [])}
    spellings: dict[str, str] = {}
    for value, (label, number) in zip(values, first_lines.items()):
        if type(value) is not type(values[0]):
            raise _fault(
                path, number, f"labels mix numbers and names: {values[0]!r:.80} and {value!r:.80}. Use one kind."
            )
        if classes and not (value in places if isinstance(value, str) else 0 <= value < len(classes)):
            raise _fault(path, number, f"the label {label!r:.80} isn't among the {len(classes)} classes given")
        spelling = spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if spelling != label and isinstance(value, str) and not given:
            cause = f"the label {label!r:.80} is also spelled {spelling!r:.80}"
            raise _fault(path, number, f"{cause}. Use one spelling, or list both in classes=.")
    return [places[value] if isinstance(value, str) else value for value in values], classes


def _check_one_hot(path: str, numbers: Iterable[int], lines: Iterable[int]) -> None:
    for label, line in zip(numbers, lines):
        if not 0 <= label < MOST_ONE_HOT_CLASSES:
            raise _fault(path, line, f"one_hot takes labels from 0 to {MOST_ONE_HOT_CLASSES - 1}, not {label}")


def read_list(path: str, root: str, classes: list[str] | None, one_hot: bool) -> LabelledImages:
    names, label_lines = Names(), array("q")
    first_lines: dict[str, int] = {}  # Stands in for a label until all labels are known.
    for number, name, label in _entries(path, root):
        names.extend([name])
        label_lines.append(first_lines.setdefault(label, number))
    if not names:
        raise UsageError(
            f"{path!r} names no file in {root!r}. It needs lines like 'dog/1.jpg 0'; root= sets the folder."
        )
    numbers, classes = _numbered(path, first_lines, classes)
    if one_hot:
        _check_one_hot(path, numbers, first_lines.values())
    label_at = dict(zip(first_lines.values(), numbers))
    return LabelledImages(root, names, array("q", (label_at[line] for line in label_lines)), classes, one_hot)


def image_list(
    path: str | Path, *, root: str | Path | None = None, classes: Sequence[str] | None = None, one_hot: bool = False
) -> Pipeline:
    """(upright RGB PIL image, label) for each line of a list file, such as `IMG_6642.JPG 1`, in the file's order.

    Names are relative to `root`, by default the list's folder. Numbers are kept as written. Class names are numbered
    by their place in `classes`, by default sorted. `one_hot` gives float32 vectors, as long as `classes` or else as
    the largest label needs.
    """
    from feedline.producer.sources import indexed

    path = full_path(path)
    folder = os.path.dirname(path) if root is None else full_path(root)
    return indexed(read_list(path, folder, checked_classes(classes), one_hot))
