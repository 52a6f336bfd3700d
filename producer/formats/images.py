"""Labelled picture files as an indexed source: folders of classes."""

from __future__ import annotations

import copy
import hashlib
import logging
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.producer.image.decoding import in_mode, open_upright
from feedline.producer.image.step import Step
from feedline.producer.reader import Reader
from feedline.protocol.errors import FeedlineError, UsageError

if TYPE_CHECKING:
    from feedline.producer.pipeline import Pipeline

log = logging.getLogger("feedline")

SUFFIXES = (
    ".avif", ".bmp", ".gif", ".heic", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg",
    ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp",
)  # fmt: skip
SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
SIZES_IN_IDENTITY = 16  # Enough to tell apart two sets of files with the same names, without a stat for each.


def probed(count: int) -> range:
    """The files whose sizes go into an identity."""
    return range(0, count, -(-count // SIZES_IN_IDENTITY))


class Names:
    """File names in one buffer. Reading a list of strings would write reference counts, and so copy it in each fork."""

    def __init__(self) -> None:
        self.text = bytearray()
        self.bounds = array("q", [0])

    def extend(self, names: Iterable[str]) -> None:
        for name in names:
            self.text += os.fsencode(name)
            self.bounds.append(len(self.text))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> str:
        index = range(len(self))[index]
        return os.fsdecode(bytes(self.text[self.bounds[index] : self.bounds[index + 1]]))


class LabelledImages(Reader):
    """(picture, label) for each of `names`, which are relative to `root`."""

    def __init__(self, root: str, names: Names, labels: array[int], classes: list[str] | None, one_hot: bool) -> None:
        self.root = root
        self.names = names
        self.labels = labels
        self.classes = classes
        self.one_hot_width = (len(classes) if classes else max(labels) + 1) if one_hot else None
        self.encoded = False

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path = self.origin(index)
        try:
            with open(path, "rb", buffering=0) as file:
                data = file.readall()
            picture = data if self.encoded else in_mode(open_upright(data), "RGB")
        except (OSError, FeedlineError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise FeedlineError(f"can't read {path!r}: {cause}. Replace the file, or use .skip_errors(n).") from None
        return picture, self._label(index)

    def _label(self, index: int) -> Any:
        if self.one_hot_width is None:
            return self.labels[index]
        label = np.zeros(self.one_hot_width, np.float32)
        label[self.labels[index]] = 1
        return label

    def identity(self) -> Any:
        digest = hashlib.sha256(self.names.text)
        digest.update(self.names.bounds)
        digest.update(self.labels)
        sizes = [
            os.path.getsize(path) if os.path.exists(path) else None for path in map(self.origin, probed(len(self)))
        ]
        return ["images", digest.hexdigest(), sizes, self.one_hot_width]

    def origin(self, index: int) -> str:
        return os.path.join(self.root, self.names[index])

    def feeding(self, fn: Callable[..., Any], field: Any) -> Reader:
        """Leave decoding to an image step, which decodes no more than it needs."""
        if not isinstance(fn, Step) or field not in (0, None):
            return self
        reader = copy.copy(self)
        reader.encoded = True
        return reader


def full_path(path: str | Path) -> str:
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        raise UsageError(f"expected one local path, not {path!r:.200}. fl.read_files takes several, and URLs.")
    return os.path.abspath(os.path.expanduser(path))


def checked_classes(classes: Iterable[str] | None) -> list[str] | None:
    if classes is None:
        return None
    ordered = isinstance(classes, Iterable) and not isinstance(classes, str | Set | Mapping)
    names = list(classes) if ordered else []
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise UsageError(f"classes must be a list of distinct names, such as train.classes, not {classes!r:.200}")
    return [str(name) for name in names]


def _visible(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            shown = (entry for entry in entries if not entry.name.startswith(".") and entry.name not in SYSTEM_FOLDERS)
            return sorted(shown, key=lambda entry: entry.name)
    except OSError as error:
        raise UsageError(f"can't list the folder {folder!r}: {error.strerror}") from None


def _pictures_under(root: str, folder: str, above: frozenset[str]) -> Iterator[str]:
    """Names of the pictures at any depth. Links are followed, except back to a folder `above`."""
    real = os.path.realpath(os.path.join(root, folder))
    if real in above:
        return
    for entry in _visible(os.path.join(root, folder)):
        if entry.is_dir():
            yield from _pictures_under(root, f"{folder}/{entry.name}", above | {real})
        elif entry.name.lower().endswith(SUFFIXES):
            yield f"{folder}/{entry.name}"


def scan_folder(root: str, classes: list[str] | None, one_hot: bool) -> LabelledImages:
    names, counts = Names(), {}
    for folder in (entry.name for entry in _visible(root) if entry.is_dir()):
        before = len(names)
        names.extend(_pictures_under(root, folder, frozenset([os.path.realpath(root)])))
        if len(names) > before:
            counts[folder] = len(names) - before
        elif classes is None:
            log.warning("%r has no pictures, so it isn't a class. Pass classes=[...] to count it.", f"{root}/{folder}")
    if not counts:
        raise UsageError(
            f"{root!r} has no folders of pictures, such as dog/1.jpg. For pictures with a list of labels use "
            "fl.image_list, and for unlabelled ones fl.read_files."
        )
    classes = classes or list(counts)
    label_of = {name: label for label, name in enumerate(classes)}
    labels = array("q")
    for folder, count in counts.items():
        if folder not in label_of:
            raise UsageError(f"{root!r} has pictures in {folder!r}, which isn't in classes. Add it, or move it away.")
        labels.extend(array("q", [label_of[folder]]) * count)
    return LabelledImages(root, names, labels, classes, one_hot)


def image_folder(root: str | Path, *, classes: Sequence[str] | None = None, one_hot: bool = False) -> Pipeline:
    """(upright RGB PIL image, class index) for each picture in `root`, which has a folder for each class.

    Classes are the folders that hold pictures, sorted, and are listed in the pipeline's `classes`. Pass that list
    to a second folder, so that its labels agree even if it lacks a class. `one_hot` gives labels as float32 vectors.

        train = fl.image_folder("data/train")
        val = fl.image_folder("data/val", classes=train.classes)
    """
    from feedline.producer.sources import indexed

    return indexed(scan_folder(full_path(root), checked_classes(classes), one_hot))
