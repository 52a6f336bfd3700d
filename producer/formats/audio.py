"""Sound files as samples, decoded by libsndfile."""

from __future__ import annotations

import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from feedline.producer.formats.files import Files
from feedline.producer.formats.paths import FileError, Paths, expand, is_url
from feedline.producer.pipeline import Pipeline
from feedline.producer.sources import indexed
from feedline.protocol.errors import FeedlineError
from feedline.protocol.extras import need

SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph")
UNKNOWN_SIZE = 0x7FFF_0000  # A writer that can't seek back, as into a pipe, declares about 2 or 4 GiB.

# libsndfile reads what is left of a cut file, and says so only in its log.
_SHORTFALL = re.compile(r"\n *(?:data|SSND|Data Size|Riff size|riff) *: (\d+) \(should be (\d+)\)")
_CUT_OGG = "lacks an end-of-stream bit.\nOgg: Junk after the last page"


def decode_audio(source: str | bytes) -> dict[str, Any]:
    """Decode a local path, or a file's contents."""
    soundfile = need("soundfile", "formats")
    try:
        with soundfile.SoundFile(io.BytesIO(source) if isinstance(source, bytes) else source) as sound:
            if sound.subtype == "PCM_16":  # The usual kind, which numpy scales several times faster.
                audio = np.multiply(sound.read(sound.frames, "int16", always_2d=True), np.float32(2**-15))
            else:
                audio = sound.read(sound.frames, "float32", always_2d=True)
                audio.clip(-1, 1, out=audio)
            if _is_cut(sound, source, len(audio)):
                raise FeedlineError(f"it is cut short, after {len(audio):,} frames")
            return {"audio": audio, "rate": sound.samplerate}
    except soundfile.LibsndfileError as error:
        raise FeedlineError(f"it is missing, damaged or no sound file ({error.error_string.rstrip('.')})") from None


def _is_cut(sound: Any, source: str | bytes, frames_read: int) -> bool:
    kind, log = sound.format, sound.extra_info
    if kind == "NIST":
        header = source if isinstance(source, bytes) else Path(source).read_bytes()
        return any(frames_read < int(count) for count in re.findall(rb"sample_count -i (\d+)", header[:1024]))
    if any(int(present) < int(declared) < UNKNOWN_SIZE for declared, present in _SHORTFALL.findall(log)):
        return True
    return _CUT_OGG in log or (frames_read < sound.frames and kind != "MP3")  # An MP3's length may be an estimate.


class Sounds(Files):
    def __init__(self, files: list[str], with_path: bool) -> None:
        super().__init__(files)
        self.with_path = with_path

    def __getitem__(self, index: int) -> dict[str, Any]:
        path = self.paths[index]
        source = path if path.isascii() and not is_url(path) else self.contents(index)
        try:
            sample = decode_audio(source)
        except FeedlineError as error:
            raise FileError(f"can't read {path!r}: {error}") from None
        return {**sample, "path": path} if self.with_path else sample


def read_audio(paths: Paths, *, with_path: bool = False) -> Pipeline:
    """{"audio": float32 frames × channels in [-1, 1], "rate": frames a second} for each sound file. Indexed.

    `with_path` adds "path", for labels that are in a file's name or folder.
    """
    return indexed(Sounds(expand(paths, SUFFIXES), with_path))
