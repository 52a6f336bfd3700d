"""WebDataset shards: tar archives in which neighbouring members with one key make a sample."""

from __future__ import annotations

import functools
import gzip
import io
import json
from array import array
from collections.abc import Callable, Iterator
from typing import Any

import msgpack
import numpy as np

from feedline.producer.formats.audio import SUFFIXES as SOUND_SUFFIXES
from feedline.producer.formats.audio import decode_audio
from feedline.producer.formats.paths import FileError, Paths, expand
from feedline.producer.formats.webdataset_tar import BLOCK, read_members
from feedline.producer.image.decoding import in_mode, open_upright
from feedline.producer.pipeline import Pipeline
from feedline.producer.sources import sharded
from feedline.protocol.errors import UsageError

KEY = "__key__"
LOOKAHEAD_BYTES = 256 << 10  # Samples are checked this far ahead of the one that is handed out.
MAX_UNZIPPED_BYTES = 1 << 30  # A gzipped member is unpacked in memory.

Sample = dict[str, Any]


@functools.lru_cache(maxsize=4096)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Parsing a header takes longer than reading a small array, and most are alike."""
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))


def _load_arrays(data: bytes) -> Any:
    if data.startswith(np.lib.format.magic(1, 0)):
        start = 10 + int.from_bytes(data[8:10], "little")
        shape, fortran, dtype = _npy_header(data[8:start])
        # frombuffer refuses objects.
        return np.frombuffer(data, dtype, offset=start).reshape(shape, order="F" if fortran else "C").copy()
    loaded = np.load(io.BytesIO(data), allow_pickle=False)
    return loaded if isinstance(loaded, np.ndarray) else dict(loaded)


DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["jpg", "jpeg"], lambda data: in_mode(open_upright(data), "RGB")),
    # These keep their mode, because they may be masks.
    **dict.fromkeys(["png", "bmp", "gif", "webp", "tif", "tiff", "ppm", "pgm", "pbm"], open_upright),
    **dict.fromkeys(["cls", "cls2", "class", "count", "index", "inx", "id"], int),
    **dict.fromkeys(["txt", "text", "transcript"], lambda data: data.decode("utf-8-sig")),
    **dict.fromkeys(["json", "jsn"], json.loads),
    **dict.fromkeys(["npy", "npz"], _load_arrays),
    **dict.fromkeys(["mp", "msg", "msgpack"], functools.partial(msgpack.unpackb, strict_map_key=False)),
    **dict.fromkeys([suffix[1:] for suffix in SOUND_SUFFIXES], decode_audio),
}


def read_webdataset(paths: Paths, decode: bool = True) -> Pipeline:
    """A dict for each sample in tar shards: its "__key__", and each member under its extension. Sharded.

    With `decode`, pictures, sounds, classes, text, JSON, MessagePack and numpy arrays are decoded, and all else stays
    bytes; nothing is unpickled. For speed, leave pictures to `fl.image`:

        fl.read_webdataset("train-{000..146}.tar", decode=False).map(fl.image.random_resized_crop(224), field="jpg")
    """
    if not isinstance(decode, bool):
        raise UsageError(f"decode must be True or False, not {decode!r}. To decode in another way, use False and .map.")
    return sharded(_decoded_samples if decode else _samples, expand(paths, [".tar", ".tgz"]))


def _decoded_samples(path: str) -> Iterator[Sample]:
    for sample in _samples(path):
        for field, data in sample.items():
            try:
                sample[field] = data if field == KEY else _decode(field, data)
            except Exception as error:  # Each decoder has errors of its own.
                name = f"{sample[KEY]}.{field}"
                raise FileError(f"can't decode {name!r} in {path!r}: {error}. decode=False gives its bytes.") from None
        yield sample


def _decode(field: str, data: bytes) -> Any:
    rest, _, extension = field.rpartition(".")
    if extension == "gz":
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_UNZIPPED_BYTES + 1)
        if len(data) > MAX_UNZIPPED_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_UNZIPPED_BYTES:,} bytes")
        extension = rest.rpartition(".")[2]
    return DECODERS[extension](data) if extension in DECODERS else data


def _samples(path: str) -> Iterator[Sample]:
    """A shard's samples. Checking all its names costs a pass, so that waits for a sample that may be half of one."""
    held: list[Sample] = []
    held_bytes, checked, fields = 0, False, None
    for sample in _group(path, contents=True):
        if not checked:
            fields = fields or set(sample)
            if checked := len(sample) == 2 or sample.keys() != fields:
                _check_grouping(path)
        held.append(sample)
        held_bytes += BLOCK + sum(map(len, sample.values()))
        if held_bytes >= LOOKAHEAD_BYTES:
            yield from held
            held, held_bytes = [], 0
    yield from held


def _group(path: str, *, contents: bool) -> Iterator[Sample]:
    sample: Sample = {}
    for name, data in read_members(path, contents=contents):
        base = name.rfind("/") + 1
        dot = name.find(".", base)
        if dot <= base or (name.startswith("__") and name.partition("/")[0].endswith(("__", "MACOSX"))):
            continue  # No extension, hidden (as macOS's ._ files are), or the shard's metadata.
        key, field = name[:dot], name[dot + 1 :].lower()
        if key != sample.get(KEY):
            if sample:
                yield sample
            sample = {KEY: key}
        if field in sample:
            raise FileError(f"{path!r} holds {name!r} twice. Give each sample a key of its own.")
        sample[field] = data
    if sample:
        yield sample


def _check_grouping(path: str) -> None:
    """Refuse a shard in which a key comes back with other members."""
    hashes = array("q")
    for sample in _group(path, contents=False):
        hashes.extend((hash(sample[KEY]), hash(frozenset(sample))))
    keys, fields = np.frombuffer(hashes, np.int64).reshape(-1, 2).T
    order = np.argsort(keys)
    split = keys[order[1:]][(np.diff(keys[order]) == 0) & (np.diff(fields[order]) != 0)]
    if len(split):
        suspects = set(split.tolist())
        key = next(sample[KEY] for sample in _group(path, contents=False) if hash(sample[KEY]) in suspects)
        raise FileError(
            f"in {path!r}, the members of sample {key!r} aren't next to each other. "
            "Pack the shard again in the order of their names, as tar --sort=name does."
        )
