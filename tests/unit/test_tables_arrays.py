"""read_numpy, read_hdf5 and read_mat, and the scratch files behind them."""

import functools
import gc
import gzip
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from table_rows import exactly, plainly, rows

from feedline.producer.formats import columns_arrays
from feedline.producer.formats.hdf5 import read_hdf5
from feedline.producer.formats.mat import read_mat
from feedline.producer.formats.numpy import read_numpy
from feedline.protocol.errors import FeedlineError

X = np.arange(50 * 6, dtype=np.float32).reshape(50, 2, 3)
Y = np.arange(50)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Works in an empty folder. Gives a function that lists the unpacked copies."""
    temp = tmp_path / ".temp"
    temp.mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(temp))
    monkeypatch.setattr(tempfile, "tempdir", str(temp))
    monkeypatch.setattr(columns_arrays, "TILE_BYTES", 256)
    return lambda: list(temp.glob("feedline-tables-*/*"))


@pytest.fixture(params=["copied", "in place"])
def either_way(request, monkeypatch):
    if request.param == "in place":
        monkeypatch.setattr(columns_arrays, "UNPACK_LIMIT_BYTES", 0)


def assert_shuffles_to(pipeline, x=X):
    assert len(pipeline) == len(x)
    (batch,) = pipeline.shuffle(seed=1).batch(1000)
    order = batch["y"].ravel()
    assert sorted(order) == list(range(len(x))) != list(order)
    assert exactly(batch["x"]) == exactly(x[order])


def write_hdf5(path, options=None, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **(options or {}))


@pytest.mark.parametrize("stored", [X, np.asfortranarray(X), X.astype(">f4")], ids=["C", "Fortran", "big-endian"])
def test_npy_rows_are_arrays_whatever_the_layout(stored, either_way):
    np.save("a.npy", stored)
    assert exactly(list(read_numpy("a.npy"))) == exactly(list(X))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_files_shuffle_as_one_table(save):
    for name, part in {"a": slice(20), "b": slice(0), "c": slice(20, 50)}.items():
        save(f"{name}.npz", x=X[part], y=Y[part], version=3)
    assert_shuffles_to(read_numpy("."))


def test_a_step_may_change_a_row_in_place():
    def add_one(row):
        row += 1
        return row

    np.save("a.npy", X)
    pipeline = read_numpy("a.npy").map(add_one)
    assert rows(pipeline) == rows(pipeline) == (X + 1).tolist()


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_structured_dtypes_give_columns():
    np.save("a.npy", np.array([(1, "é", [1, np.nan], b"b")], [("i", ">i2"), ("名", "U3"), ("v", "f4", 2), ("s", "S2")]))
    assert rows(read_numpy("a.npy", fill=0)) == [{"i": 1, "名": "é", "v": [1, 0], "s": b"b"}]
    assert rows(read_numpy("a.npy", columns=["I"])) == [{"I": 1}]
    assert exactly(list(read_numpy("a.npy", columns="i"))) == exactly([np.int16(1)])


def test_files_share_one_dtype_and_may_differ_in_shape():
    np.save("a.npy", np.array([[1, 2]], np.uint8))
    np.save("b.npy", np.array([[0.5]], np.float32))
    assert exactly(list(read_numpy("*.npy"))) == exactly([np.float32([1, 2]), np.float32([0.5])])
    np.save("c.npy", np.array([[2**60 + 1]]))
    with pytest.raises(FeedlineError, match=r"int64 in .*c\.npy.*no dtype holds both"):
        read_numpy("*.npy")


def test_more_files_than_may_be_open(monkeypatch):
    monkeypatch.setattr(columns_arrays, "MOST_OPEN_ARRAYS", 4)
    for row in range(50):
        np.savez(f"{row:02}.npz", x=X[row : row + 1], y=Y[row : row + 1])
    before = len(os.listdir("/dev/fd"))
    pipeline = read_numpy(".")
    assert_shuffles_to(pipeline)
    assert len(os.listdir("/dev/fd")) <= before + 4


@pytest.mark.parametrize(
    ("write", "read"),
    [(np.savez, read_numpy), (write_hdf5, read_hdf5), (lambda to, **all: scipy.io.savemat(to, all), read_mat)],
)
def test_urls_gzip_and_damage(write, read, tmp_path):
    write("a.npz", x=X, y=Y[:, None])
    data = Path("a.npz").read_bytes()
    fsspec.filesystem("memory").pipe(f"{tmp_path}/a", data)
    assert_shuffles_to(read(f"memory://{tmp_path}/a"))
    Path("a.gz").write_bytes(gzip.compress(data))
    assert_shuffles_to(read("a.gz"))
    for size in (0, 5, len(data) // 2, len(data) - 20):
        Path("cut").write_bytes(data[:size])
        with pytest.raises(FeedlineError, match="/cut"):
            read("cut")
    write("b.npz", x=X, y=Y[:7, None])
    with pytest.raises(FeedlineError, match=r"b\.npz.*50 in 'x'; 7 in 'y'.*columns="):
        read("b.npz")
    assert len(read("b.npz", columns="y")) == 7
    with pytest.raises(FeedlineError, match="no column 'z': it has 'x', 'y'"):
        read("a.npz", columns=["z"])


def test_bad_numpy_files_are_refused():
    np.save("cut.npy", X)
    os.truncate("cut.npy", 500)
    np.save("objects.npy", np.array([{}, None]))
    np.save("single.npy", 1)
    np.savez("flipped.npz", x=np.zeros(10_000))
    with open("flipped.npz", "r+b") as file:
        file.seek(50_000)
        file.write(b"\1")
    for name, cause in {
        "cut.npy": "cut short",
        "objects.npy": "pickle",
        "single.npy": "no rows",
        "flipped.npz": "CRC",
    }.items():
        with pytest.raises(FeedlineError, match=f"{name}.*{cause}"):
            read_numpy(name)


@pytest.mark.parametrize("chunks", [None, (7, 2, 3), (7, 1, 2)])
@pytest.mark.parametrize(
    "options", [{}, {"compression": 1}, {"compression": 1, "shuffle": True}, {"compression": "lzf"}]
)
def test_hdf5_layouts(options, chunks, either_way):
    x = np.arange(300 * 6, dtype=np.int16).reshape(300, 2, 3)
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=x.astype(">i2"), chunks=chunks, **options)
        file.create_dataset("y", data=np.arange(300), chunks=chunks and (32,), **options)
    assert_shuffles_to(read_hdf5("a.h5"), x)
    some = list(read_hdf5("a.h5").shuffle(seed=2).take(200))
    assert all((row["x"] == x[row["y"]]).all() for row in some) and len(some) == 200


def test_hdf5_types_and_links(either_way):
    write_hdf5("other.h5", far=[7, 8])
    with h5py.File("a.h5", "w", userblock_size=512) as file:
        file["group/text"] = ["é", ""]
        file["fixed"] = np.array([b"ab", b"c"])
        file["flag"] = [True, False]
        file["pair"] = np.array([(1, 0.5), (2, np.nan)], [("n", "i1"), ("v", "f8")])
        file["scalar"] = 1
        file["far"] = h5py.ExternalLink("other.h5", "far")
        file.create_dataset("unwritten", (2,), "i4", fillvalue=9)
        file.create_dataset("half", (2,), "i4", fillvalue=9, chunks=(1,))[0] = 1
        file.create_dataset("vectors", (2,), np.dtype(("f4", (2,))))[1] = [1, 2]
        ragged = file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))
        ragged[0], ragged[1] = [1], [2, 3]
    assert rows(read_hdf5("a.h5", fill=-1))[1] == {
        **{"group/text": "", "fixed": "c", "flag": False, "pair": {"n": 2, "v": -1}},
        **{"far": 8, "unwritten": 9, "half": 9, "vectors": [1, 2], "ragged": [2, 3]},
    }
    assert rows(read_hdf5("a.h5", columns="/group/text")) == ["é", ""]


def test_a_damaged_hdf5_chunk_names_the_file(either_way):
    write_hdf5("a.h5", {"compression": "gzip"}, x=X)
    with h5py.File("a.h5", "r+") as file:
        file["x"].id.write_direct_chunk((0, 0, 0), b"not gzip")
    with pytest.raises(FeedlineError, match=r"a\.h5"):
        list(read_hdf5("a.h5"))


def write_mat73(path, variables):
    """MATLAB's HDF5 layout, for the values that `scipy.io.savemat` takes."""

    def put(group, name, value):
        if isinstance(value, dict):
            node, kind = group.create_group(name), "struct"
            for key, item in value.items():
                put(node, key, item)
        elif isinstance(value, str):
            node, kind = (
                group.create_dataset(name, data=np.frombuffer(value.encode("utf-16-le"), "u2")[:, None]),
                "char",
            )
        elif scipy.sparse.issparse(value):
            node, kind = group.create_group(name), "double"
            node["data"], node["ir"], node["jc"] = value.data, value.indices.astype("u8"), value.indptr.astype("u8")
            node.attrs["MATLAB_sparse"] = value.shape[0]
        elif value.dtype == object:
            cells = file.require_group("#refs#")
            references = [put(cells, f"{name}{at}", item).ref for at, item in enumerate(value.flat)]
            node, kind = (
                group.create_dataset(name, data=np.reshape(references, value.shape).T, dtype=h5py.ref_dtype),
                "cell",
            )
        else:
            kind = {"f8": "double", "c16": "double", "f4": "single", "b1": "logical"}.get(
                value.dtype.str[1:], value.dtype.name
            )
            stored = value.view({"b": "u1", "c": [("real", "f8"), ("imag", "f8")]}.get(value.dtype.kind, value.dtype))
            node = group.create_dataset(name, data=stored.T, compression="gzip" if name == "x" else None)
        node.attrs["MATLAB_class"] = np.bytes_(kind)
        return node

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            put(file, name, value)


MAT_WRITERS = [scipy.io.savemat, functools.partial(scipy.io.savemat, do_compression=True), write_mat73]


@pytest.mark.parametrize("write", MAT_WRITERS)
def test_mat_rows_along_any_axis(write, either_way):
    write("a.mat", {"x": X, "y": Y[:, None]})
    assert_shuffles_to(read_mat("a.mat"))
    write("b.mat", {"x": np.moveaxis(X, 0, -1), "y": Y[None]})
    assert_shuffles_to(read_mat("b.mat", axis=-1))
    assert_shuffles_to(read_mat("b.mat", axis={"x": 2, "y": 1}))
    with pytest.raises(FeedlineError, match="'y' has 2 axes"):
        read_mat("b.mat", axis=2)


@pytest.mark.parametrize("write", MAT_WRITERS)
def test_mat_classes(write, either_way):
    cells = np.empty((2, 1), object)
    cells[:, 0] = ["é", {"z": np.array([[1j]]), "ok": np.array([[True]])}]
    sparse = scipy.sparse.csc_matrix([[0, 1.5], [2, 0]])
    write("a.mat", {"b": np.array([[True], [False]]), "z": np.array([[1 + 2j], [3j]]), "s": sparse, "c": cells})
    first, second = read_mat("a.mat")
    assert exactly(first) == exactly(
        {"b": np.array([True]), "z": np.array([1 + 2j]), "s": np.array([0, 1.5]), "c": ["é"]}
    )
    assert plainly(second["c"]) == [{"z": [[1j]], "ok": [[True]]}]


def test_a_damaged_mat_variable_is_refused():
    scipy.io.savemat("a.mat", {"x": np.random.default_rng(0).integers(0, 256, (90_000, 1), "u1")}, do_compression=True)
    with open("a.mat", "r+b") as file:
        file.seek(80_000)
        file.write(b"damage")
    with pytest.raises(FeedlineError, match=r"a\.mat.*incorrect data check"):
        read_mat("a.mat")


def test_a_copy_is_shared_and_goes_with_its_last_user(scratch):
    np.savez_compressed("a.npz", x=X, y=Y)
    one, other = read_numpy("a.npz"), read_numpy("a.npz")
    assert len(scratch()) == 1
    saved = pickle.dumps(one)
    del one
    gc.collect()
    assert_shuffles_to(other)
    del other
    gc.collect()
    assert scratch() == []
    assert_shuffles_to(pickle.loads(saved))


def test_a_killed_process_leaves_no_copy_for_long(scratch):
    np.savez_compressed("a.npz", x=X, y=Y)
    script = f"import os, {read_numpy.__module__} as m; kept = m.read_numpy('a.npz'); os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)})
    (left,) = scratch()
    shutil.copy("a.npz", "b.npz")
    assert len(read_numpy("b.npz")) == 50
    assert not left.exists()


def test_an_edited_file_is_unpacked_anew():
    np.savez_compressed("a.npz", x=X, y=Y)
    before = read_numpy("a.npz")
    np.savez_compressed("a.npz", x=X + 1, y=Y)
    assert_shuffles_to(read_numpy("a.npz"), X + 1)
    assert_shuffles_to(before)
