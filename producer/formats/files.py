"""Whole files as samples."""

from __future__ import annotations

import hashlib
import os
from typing import Any

from feedline.producer.formats.images import Names, probed
from feedline.producer.formats.paths import Paths, expand, file_size, naming, open_binary, relative_names
from feedline.producer.pipeline import Pipeline
from feedline.producer.reader import Reader
from feedline.producer.sources import indexed


class Files(Reader):
    """(path, bytes) for each of `files`."""

    def __init__(self, files: list[str]) -> None:
        self.paths = Names()
        self.paths.extend(files)
        self.digest = hashlib.sha256(os.fsencode("\0".join(relative_names(files)))).hexdigest()

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        return self.paths[index], self.contents(index)

    def contents(self, index: int) -> bytes:
        path = self.paths[index]
        with open_binary(path) as file, naming(path):
            return file.read()

    def identity(self) -> Any:
        return [type(self).__name__, self.digest, [file_size(self.paths[index]) for index in probed(len(self))]]

    def origin(self, index: int) -> str:
        return self.paths[index]


def read_files(paths: Paths) -> Pipeline:
    """(path, bytes) for each file, as it is stored. Indexed.

    pictures = fl.read_files("unlabelled/**/*.jpg").map(fl.image.random_resized_crop(224), field=1)
    """
    return indexed(Files(expand(paths)))
