"""Read MATLAB's .mat files: versions 4 to 7, and 7.3, which is HDF5."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from feedline.producer.formats import hdf5
from feedline.producer.formats.columns import Columns, Selection, listed
from feedline.producer.formats.columns_arrays import Array, ArrayFiles, Take, Unpacker
from feedline.producer.formats.mat_v5 import find_dense
from feedline.producer.formats.paths import FileError, Paths, expand, open_binary
from feedline.producer.sources import indexed
from feedline.protocol.errors import FeedlineError, UsageError
from feedline.protocol.extras import need

if TYPE_CHECKING:
    from feedline.producer.pipeline import Pipeline

Axis = int | Mapping[str, int]

HDF5_MAGIC, HDF5_START = b"\x89HDF", 512
NUMBERS = {"double": "float64", "single": "float32", "logical": "bool"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def read_mat(paths: Paths, *, columns: Columns = None, fill: Any = None, axis: Axis = 0) -> Pipeline:
    """The rows of MAT-files: a dict with an item from each variable, in its MATLAB class.

    Rows lie along `axis`: one number, or a dict of them by variable, such as {"X": -1} for pictures kept as
    32×32×3×N. `columns` chooses among the variables; a single name gives that value alone. `fill` replaces NaN.
    """
    if not all(isinstance(one, int) for one in (axis.values() if isinstance(axis, Mapping) else [axis])):
        raise UsageError(f"axis must be an integer, or a dict of them by variable, not {axis!r:.80}")
    survey = functools.partial(_survey, axis)
    return indexed(ArrayFiles(expand(paths, (".mat",)), survey, Selection(columns, fill), ("mat", axis)))


def _survey(axis: Axis, path: str, unpacker: Unpacker) -> dict[str, Callable[[], Array]]:
    with _opened(path) as file:
        if _is_hdf5(file):
            with hdf5.open_file(path) as variables:
                names = [name for name in variables if not name.startswith("#")]
            prepare = _prepare_hdf5
        else:
            names = [name for name, _, _ in need("scipy.io", "formats").whosmat(file) if not name.startswith("__")]
            prepare = _prepare_classic
    axes = axis if isinstance(axis, Mapping) else dict.fromkeys(names, axis)
    if unknown := set(axes) - set(names):
        raise UsageError(f"axis names {listed(unknown)}, but {path!r} has {listed(names)}")
    return {name: functools.partial(prepare, path, name, axes.get(name, 0), unpacker) for name in names}


def _prepare_hdf5(path: str, name: str, axis: int, unpacker: Unpacker) -> Array:
    with hdf5.damage(path), hdf5.open_file(path) as file:
        node = file[name]
        dtype = _dense_dtype(node)
        if dtype is None:
            return _Loaded.of(path, name, axis)
        # MATLAB's axes are HDF5's in reverse.
        axes = tuple(node.ndim - 1 - one for one in _rows_first(node.ndim, axis, name))
    return hdf5.prepare(path, name, unpacker, axes, dtype)


def _prepare_classic(path: str, name: str, axis: int, unpacker: Unpacker) -> Array:
    with _opened(path, name) as file:
        dense = find_dense(file, name)
        if dense is None:
            return _Loaded.of(path, name, axis)
        axes = _rows_first(len(dense.shape), axis, name)
        shape = tuple(dense.shape[one] for one in axes)
        return unpacker.copy(f"{path}:{name}", shape, dense.dtype, functools.partial(dense.copy, path, axes))


def _rows_first(ndim: int, axis: int, name: str) -> list[int]:
    if ndim == 1:  # Text, whose other axis has become each string.
        return [0]
    if not -ndim <= axis < ndim:
        raise UsageError(f"the variable {name!r} has {ndim} axes, so axis={axis} is out of range")
    return [axis % ndim, *(one for one in range(ndim) if one != axis % ndim)]


@dataclass(frozen=True)
class _Loaded:
    """A variable that each process holds in memory: text, cells, structs, a sparse matrix, or one of version 4."""

    path: str
    name: str
    axis: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, path: str, name: str, axis: int) -> _Loaded:
        value = _load(path, name)
        shape = tuple(value.shape[one] for one in _rows_first(value.ndim, axis, name))
        return cls(path, name, axis, shape, value.dtype)

    def open(self) -> Take:
        value = _load(self.path, self.name)
        axes = _rows_first(value.ndim, self.axis, self.name)
        if isinstance(value, np.ndarray):
            return lambda indices: copy.deepcopy(value.transpose(axes)[indices])
        matrix = (value.T if axes[0] else value).tocsr()
        return lambda indices: matrix[indices].toarray()


def _load(path: str, name: str) -> Any:
    """A variable as a sparse matrix, or as an array of numbers, of strings, of cells' contents or of dicts."""
    with _opened(path, name) as file:
        if _is_hdf5(file):
            with hdf5.open_file(path) as variables:
                return _from_hdf5(variables[name])
        load = functools.partial(need("scipy.io", "formats").loadmat, file, variable_names=[name])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            classed = load(mat_dtype=True)[name]
        # SciPy gives a number its MATLAB class only at the price of its imaginary part.
        lost = any(issubclass(warning.category, np.exceptions.ComplexWarning) for warning in caught)
        value = _from_classic(classed, load()[name] if lost else classed)
        if not isinstance(value, np.ndarray) and value.dtype.kind != "c":  # MATLAB has two classes of sparse matrix.
            is_logical = (name, value.shape, "logical") in need("scipy.io", "formats").whosmat(file)
            return value.astype(bool if is_logical else np.float64)
        return value


def _from_classic(classed: Any, stored: Any) -> Any:
    if not isinstance(classed, np.ndarray):
        return classed
    if type(classed).__name__ in ("MatlabOpaque", "MatlabFunction"):
        raise _unreadable("an object or a function")
    if not classed.dtype.hasobject:
        value = stored if stored.dtype.kind == "c" else classed
        return value.astype(value.dtype.newbyteorder("="), copy=False)
    items = np.empty(classed.shape, object)
    for at in np.ndindex(classed.shape):
        if classed.dtype.names:
            items[at] = {key: _item(_from_classic(classed[at][key], stored[at][key])) for key in classed.dtype.names}
        else:
            items[at] = _item(_from_classic(classed[at], stored[at]))
    return items


def _from_hdf5(node: Any) -> Any:
    kind = _class(node)
    if kind not in (*NUMBERS, "char", "cell", "struct", "canonical empty"):
        raise _unreadable(f"an object of the class {kind!r}")
    if "MATLAB_empty" in node.attrs:  # Stored as its dimensions.
        shape = tuple(node[()].tolist())
        return np.empty(0, str) if kind == "char" else np.empty(shape, NUMBERS.get(kind, float))
    if "MATLAB_sparse" in node.attrs:
        starts = node["jc"][()]
        values, rows = (_numbers(node["data"], kind), node["ir"][()]) if "data" in node else (np.empty(0), [])
        shape = (int(node.attrs["MATLAB_sparse"]), len(starts) - 1)
        return need("scipy.sparse", "formats").csc_matrix(
            (values, rows, starts), shape, NUMBERS[kind] if not len(values) else None
        )
    if kind == "char":
        codes = np.ascontiguousarray(node[()].T, "<u2")
        lines = [line.tobytes().decode("utf-16-le") for line in codes.reshape(-1, codes.shape[-1])]
        return np.array(lines).reshape(codes.shape[:-1])
    if kind == "cell":
        return _dereferenced(node)
    if kind == "struct":
        return _struct(node)
    return _numbers(node, kind)


def _struct(node: Any) -> NDArray[Any]:
    if all("MATLAB_class" in field.attrs for field in node.values()):
        return np.array([[{key: _item(_from_hdf5(field)) for key, field in node.items()}]], object)
    fields = {key: _dereferenced(field) for key, field in node.items()}  # An array of structs.
    items = np.empty(next(iter(fields.values())).shape, object)
    for at in np.ndindex(items.shape):
        items[at] = {key: field[at] for key, field in fields.items()}
    return items


def _dereferenced(node: Any) -> NDArray[Any]:
    references = node[()].T
    items = np.empty(references.shape, object)
    for at in np.ndindex(items.shape):
        items[at] = _item(_from_hdf5(node.file[references[at]]))
    return items


def _numbers(node: Any, kind: str) -> Any:
    values = node[()].T
    return values["real"] + 1j * values["imag"] if values.dtype.names else values.astype(NUMBERS[kind])


def _dense_dtype(node: Any) -> np.dtype[Any] | None:
    """The dtype as which a variable's stored values can be viewed, if it is a plain array of numbers."""
    kind = _class(node)
    if kind not in NUMBERS or "MATLAB_empty" in node.attrs or "MATLAB_sparse" in node.attrs:
        return None
    if node.dtype.names:
        part = node.dtype["real"]
        return np.dtype(f"{part.byteorder}c{2 * part.itemsize}") if part.kind == "f" else None
    return np.dtype(bool if kind == "logical" else node.dtype)


def _class(node: Any) -> str:
    kind = node.attrs.get("MATLAB_class", b"")
    return kind.decode() if isinstance(kind, bytes) else str(kind)


def _item(value: Any) -> Any:
    """What a cell or a struct's field holds, as part of a sample."""
    if not isinstance(value, np.ndarray):
        return None if value is None else value.toarray()
    if value.dtype.kind == "U":
        return "".join(value.flat) if value.size <= 1 else value.tolist()
    if value.dtype.hasobject:
        if value.size == 1 and isinstance(value.item(), dict):
            return value.item()
        return (value.ravel() if value.size == max(value.shape) else value).tolist()
    return value


def _is_hdf5(file: BinaryIO) -> bool:
    file.seek(HDF5_START)
    magic = file.read(len(HDF5_MAGIC))
    file.seek(0)
    return magic == HDF5_MAGIC


def _unreadable(what: str) -> TypeError:
    return TypeError(f"it holds {what}, which only MATLAB can read. Leave it out with columns=[...]")


@contextlib.contextmanager
def _opened(path: str, name: str = "") -> Iterator[BinaryIO]:
    with open_binary(path, decompress=True) as file:
        try:
            yield file
        except (FeedlineError, MemoryError):
            raise
        except Exception as error:  # SciPy meets damage with errors of a dozen kinds.
            what = f"the variable {name!r} of {path!r}" if name else f"{path!r} as a MAT-file"
            raise FileError(f"can't read {what}: {error}") from error
