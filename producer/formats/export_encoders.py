"""One sample to what each export format stores. These run on the workers."""

from __future__ import annotations

import gzip
import io
import json
import re
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

from feedline.producer.formats.tfrecord import LAYOUT
from feedline.producer.formats.tfrecord_frames import frame
from feedline.producer.formats.tfrecord_wire import message_class
from feedline.producer.formats.webdataset import DECODERS, KEY
from feedline.protocol.errors import ShapeError
from feedline.protocol.extras import need
from feedline.protocol.text import a_type
from feedline.protocol.values import Path, Sample, as_array, canonical, kind_of, list_role, numbers_array

JPEG_QUALITY = 95
_ARRAYS = ("array", "tensor", "foreign")
_SAFE_KEY = re.compile(r"(?!/|__|(.*/)?\.\./)(.*/)?[^./\0]+")


def fields(sample: Sample, whole: Callable[[str], bool] = lambda name: False) -> dict[str, Any]:
    """A sample's leaves by name: "a.b" within dicts, "0" within tuples, and "data" for a lone value."""
    found: dict[str, Any] = {}

    def visit(value: Any, path: Path) -> None:
        kind, name = kind_of(value), ".".join(map(str, path)) or "data"
        if kind in ("dict", "named", "tuple") and not whole(name):
            items = value.items() if kind == "dict" else zip(getattr(value, "_fields", range(len(value))), value)
            for key, item in items:
                visit(item, (*path, key))
        else:
            _add(found, name, value if kind == "image" else canonical(value, path))

    visit(sample, ())
    if not found:
        raise ShapeError("can't export a sample that has no fields")
    return found


def _add(found: dict[str, Any], name: str, value: Any) -> None:
    if name in found:
        raise ShapeError(f"two fields would both be stored as {name!r}. Rename one in a .map(...).")
    found[name] = value


def _picture(picture: Any, extension: str = "png") -> bytes:
    images, file = need("PIL.Image", "images"), io.BytesIO()
    picture = picture if kind_of(picture) == "image" else images.fromarray(as_array(picture))
    if extension == "png" and picture.mode in ("CMYK", "F", "I", "YCbCr", "LAB"):  # PNG would refuse or clip these.
        extension = "tiff"
    options = {"quality": JPEG_QUALITY} if extension in ("jpg", "jpeg") else {"lossless": True}
    picture.save(file, images.registered_extensions()[f".{extension}"], **options)
    return file.getvalue()


def _unfit(name: str, what: str, format: str) -> ShapeError:
    return ShapeError(f"field {name!r} is {what}, which {format} can't hold. Convert it in a .map(...).")


def tfrecord(sample: Sample) -> bytes:
    """An Example, framed."""
    message = message_class()()
    features = message.context.feature
    for name, value in fields(sample).items():
        feature = features[name]
        value = _picture(value) if kind_of(value) == "image" else value
        items = value if isinstance(value, list) else [value]
        if value is None or not items:
            continue
        if all(isinstance(item, str | bytes) for item in items):
            feature.bytes_list.value.extend(item.encode() if isinstance(item, str) else item for item in items)
            continue
        array = _numbers(name, value)
        if array.dtype.kind in "biu":
            feature.int64_list.value.extend(array.astype(np.int64).reshape(-1).tolist())
        else:
            with np.errstate(over="ignore"):
                feature.float_list.value.extend(array.astype(np.float32).reshape(-1).tolist())
        if array.ndim > 1 or array.dtype in (np.float64, np.uint64):
            dtype = array.dtype.name if array.dtype.kind != "V" else "float32"
            layout = features[name + LAYOUT].bytes_list.value
            layout.append(json.dumps([dtype, array.shape or [1]]).encode())
            layout.extend([array.astype("<f8").tobytes()] if array.dtype == np.float64 else [])
    return frame(message.SerializeToString(deterministic=True))


def _numbers(name: str, value: Any) -> Any:
    if isinstance(value, list) and list_role(value) != "python":
        if not all(kind_of(item) in _ARRAYS for item in value) or len({item.shape for item in value}) > 1:
            raise _unfit(name, "a ragged or mixed list", "a TFRecord")
        value = np.stack([as_array(item) for item in value])
    array = as_array(value, (name,)) if kind_of(value) in _ARRAYS else numbers_array(value, (name,))
    if array.dtype.kind not in "biufV" or array.dtype.itemsize > 8:
        raise _unfit(name, f"of type {array.dtype}", "a TFRecord")
    return array


def webdataset(sample: Sample) -> bytes:
    """[key or None, {extension: contents}], packed."""
    leaves = fields(sample, lambda name: _extension(name) in ("json", "jsn", "mp", "msg", "msgpack"))
    key = leaves.pop(KEY, None)
    if key is not None and not _SAFE_KEY.fullmatch(key := str(key)):
        raise ShapeError(f"the {KEY} {key!r} must be a relative path with no dot in its last part, nor a leading __")
    members: dict[str, bytes] = {}
    for name, value in leaves.items():
        if value is not None:
            _add(members, *_member(re.sub(r"[/\0]", "_", name.lower()), value))
    if not members:
        raise ShapeError("can't export a sample whose fields are all None as WebDataset")
    return bytes(msgpack.packb([key, members], unicode_errors="surrogatepass"))


def _extension(name: str) -> str:
    return name.lower().removesuffix(".gz").rpartition(".")[2]


def _member(name: str, value: Any) -> tuple[str, bytes]:
    """A field's contents, and its name with an extension that tells a reader how to decode them."""
    if isinstance(value, bytes):
        return name, value
    kind, extension = kind_of(value), _extension(name)
    pictured = extension in ("png", "jpg", "jpeg", "webp", "tif", "tiff")
    if kind == "image" or (pictured and kind in _ARRAYS and as_array(value).dtype == np.uint8):
        needed = extension if pictured else "png"
        data = _picture(value, needed)
    elif extension in ("mp", "msg", "msgpack"):
        needed, data = extension, msgpack.packb(value, default=_listed)
    elif extension in ("json", "jsn"):
        needed, data = extension, json.dumps(value, default=_listed).encode()
    elif kind == "str":
        needed, data = "txt", value.encode()
    elif type(value) is int or isinstance(value, np.integer):
        needed, data = "cls", b"%d" % value
    elif kind in _ARRAYS:
        array, file = as_array(value), io.BytesIO()
        np.save(file, array.astype(np.float32) if array.dtype.kind == "V" else array)  # npy has no bfloat16.
        needed, data = "npy", file.getvalue()
    else:
        try:
            needed, data = "json", json.dumps(value, default=_listed).encode()
        except ShapeError:  # JSON has no bytes.
            needed, data = "mp", msgpack.packb(value, default=_listed)
    if DECODERS.get(extension) is not DECODERS[needed]:
        return f"{name}.{needed}", data
    return name, gzip.compress(data, mtime=0) if name.endswith(".gz") else data


def _listed(value: Any) -> Any:
    if kind_of(value) not in _ARRAYS:
        raise ShapeError(f"{a_type(value)} can't be stored as JSON. Convert it in a .map(...).")
    return as_array(value).tolist()


def parquet(sample: Sample) -> dict[str, Any]:
    """The row's value for each column."""
    row = fields(sample)
    for name, value in row.items():
        if kind_of(value) == "image":
            row[name] = _picture(value)
        elif kind_of(value) in _ARRAYS:
            array = as_array(value)
            row[name] = (array.astype(np.float32) if array.dtype.kind == "V" else array)[()]
    return row
