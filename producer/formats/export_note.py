"""The hidden note in an export's folder: its format version, and whether all its shards are in place."""

from __future__ import annotations

import os

import msgspec

from feedline.protocol.errors import FeedlineError

NAME = ".feedline-export.json"
VERSION = 1


class Note(msgspec.Struct):
    version: int
    complete: bool = False
    rows: int = 0


def write_note(folder: str, *, rows: int, complete: bool) -> None:
    path = os.path.join(folder, NAME)
    with open(f"{path}.new", "wb") as file:
        file.write(msgspec.json.encode(Note(VERSION, complete, rows)))
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def check_complete(folder: str) -> None:
    """Refuse a folder that an export left half filled. One without a note is someone else's, and passes."""
    path = os.path.join(folder, NAME)
    try:
        with open(path, "rb") as file:
            note = msgspec.json.decode(file.read(), type=Note)
    except FileNotFoundError:
        return
    except (OSError, msgspec.DecodeError) as error:
        raise FeedlineError(f"can't read {path!r}: {error}. Delete it if the shards beside it are all there.") from None
    if note.version != VERSION:
        raise FeedlineError(f"{folder!r} is an export of format version {note.version}. Upgrade Feedline to read it.")
    if not note.complete:
        raise FeedlineError(f"the export to {folder!r} was interrupted. Run it again with overwrite=True.")
