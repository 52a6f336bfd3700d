"""The key file, and the keys derived from it."""

from __future__ import annotations

import hmac
import os
import re
import secrets
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from feedline.protocol.errors import FeedlineError

_FORMAT = 1


def random_id() -> int:
    """From the system, so that seeding in a trainer can't make two alike."""
    return secrets.randbits(60) or 1


@dataclass(frozen=True)
class Key:
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    def derive(self, label: str, *context: bytes) -> bytes:
        """32 bytes for one purpose. The parts of `context` have fixed sizes."""
        return hmac.digest(self.secret, b"".join((label.encode(), b"\0", *context)), "sha256")

    def proves(self, proof: bytes, label: str, *context: bytes) -> bool:
        return hmac.compare_digest(proof, self.derive(label, *context))


def key_path() -> Path:
    return Path(os.environ.get("FEEDLINE_KEY_FILE") or platformdirs.user_config_path("feedline") / "key").expanduser()


def read_key(path: Path) -> Key | None:
    """None if there is no such file."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(4096)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise FeedlineError(f"can't read the key file {path}: {error.strerror}") from None
    match = re.fullmatch(r"feedline-key\s+(\d{1,9})\s+(\S+)", text.strip(), re.IGNORECASE)
    if match and int(match[1]) != _FORMAT:
        raise FeedlineError(f"the key file {path} has format {match[1]}, and this Feedline reads format {_FORMAT}")
    if not match or not re.fullmatch("[0-9a-fA-F]{64}", match[2]):
        raise FeedlineError(f"{path} isn't a whole Feedline key file. Copy the broker's, or run `feedline keygen`.")
    return Key(bytes.fromhex(match[2]))


def create_key(path: Path) -> bool:
    """Write a new key that only this user can read. False if the file exists: a key is never replaced."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".key") as draft:
            draft.write(f"feedline-key {_FORMAT} {Key().secret.hex()}\n")
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, path)  # So that no reader sees half a key.
    except OSError as error:
        if path.is_file():
            return False
        raise FeedlineError(f"can't create the key file {path}: {error.strerror}") from None
    return True
