"""Finding files, and reading them through gzip and over a connection that breaks."""

import gzip
import http.server
import os
import threading

import numpy as np
import pytest

import feedline as fl
from feedline.producer.formats import paths
from feedline.producer.formats.paths import expand, open_binary


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(name))


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_each_way_to_name_files(tmp_path, scheme):
    touch(tmp_path, "b.CSV", "a.csv", "sub/c.csv.gz", "README", ".d.csv", ".cache/e.csv", "_SUCCESS", "x[1].txt")

    def names(*entries, suffixes=None):
        found = expand([f"{scheme}{tmp_path}/{entry}" for entry in entries], suffixes)
        return [path.removeprefix(f"{scheme}{tmp_path}/") for path in found]

    assert names("", suffixes=[".csv"]) == ["a.csv", "b.CSV", "sub/c.csv.gz"]
    assert names("") == ["README", "a.csv", "b.CSV", "sub/c.csv.gz", "x[1].txt"]
    assert names("*") == ["README", "a.csv", "b.CSV", "x[1].txt"]
    assert names("*.csv") == ["a.csv"]
    assert names("**/*.gz") == ["sub/c.csv.gz"]
    assert names("b.CSV", "README", "x[1].txt", suffixes=[".csv"]) == ["b.CSV", "README", "x[1].txt"]


def test_numbered_shards(tmp_path):
    touch(tmp_path, "s-08", "s-09", "s-10", "README", "labels.txt")
    shards = [str(tmp_path / name) for name in ("s-08", "s-09", "s-10")]
    assert expand(f"{tmp_path}/s-{{08..10}}") == expand(tmp_path, [".tar"]) == shards
    with pytest.raises(fl.FeedlineError, match="s-11' doesn't exist"):
        expand(f"{tmp_path}/s-{{08..11}}")


def test_a_relative_path_outlives_a_change_of_folder(tmp_path, monkeypatch):
    touch(tmp_path, "a/one", "a/two", "a/caf\udce9")
    (tmp_path / "a" / "loop").symlink_to(tmp_path / "a")
    monkeypatch.chdir(tmp_path)
    files = fl.read_files("a")
    monkeypatch.chdir("/")
    assert list(files) == [(f"{tmp_path}/a/{name}", os.fsencode(f"a/{name}")) for name in ("caf\udce9", "one", "two")]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("*.nothing", r"no file matches .*\*\.nothing"),
        (["a.txt", "*.nothing"], "no file matches"),
        ("gone.csv", "gone.csv' doesn't exist"),
        (".", r"holds no \.csv files"),
        ([], "list of paths is empty"),
        (None, "paths must be"),
        ("", "paths must be"),
        ("s-{9..0}", "must rise"),
        ("unheard-of://a", "unheard-of://a"),
    ],
)
def test_paths_that_name_nothing(tmp_path, monkeypatch, given, message):
    touch(tmp_path, "a.txt")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fl.FeedlineError, match=message):
        expand(given, [".csv"])


def test_gzip_is_known_by_its_first_bytes(tmp_path):
    packed = gzip.compress(b"one ") + gzip.compress(b"two")
    for name, content in (("unmarked", packed), ("plain.gz", b"one two")):
        (tmp_path / name).write_bytes(content)
        with open_binary(str(tmp_path / name), decompress=True) as file:
            assert (file.read(), file.seek(0, os.SEEK_END), file.seek(4), file.read()) == (b"one two", 7, 4, b"two")


def test_gzip_cut_or_changed_anywhere_is_refused(tmp_path):
    packed, path = gzip.compress(bytes(range(100)) * 3), tmp_path / "bad.gz"
    cut = [packed[:size] for size in range(3, len(packed))]
    changed = [packed[:at] + bytes([packed[at] ^ 1]) + packed[at + 1 :] for at in range(11, len(packed))]
    for content in cut + changed:
        path.write_bytes(content)
        with (
            pytest.raises(fl.FeedlineError, match=r"bad\.gz' is damaged"),
            open_binary(str(path), decompress=True) as f,
        ):
            f.read()


class Store(http.server.BaseHTTPRequestHandler):
    """Serves `server.files` with ranges. `server.faults` says how the next requests for data go wrong."""

    def do_HEAD(self):
        content = self.server.files.get(self.path)
        self.send_response(404 if content is None else 200)
        self.send_header("Content-Length", len(content or b""))
        self.end_headers()

    def do_GET(self):
        if self.path not in self.server.files or "Range" not in self.headers:
            return self.do_HEAD()
        content = self.server.files[self.path]
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self.server.starts.append(first)
        fault = self.server.faults.pop(0) if self.server.faults else None
        body = b"" if fault == "busy" else content[first : last + 1]
        self.send_response(503 if fault == "busy" else 206)
        self.send_header("Content-Length", len(body))
        self.send_header("Content-Range", f"bytes {first}-{last}/{len(content)}")
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault == "drop" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def store(monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(paths, "RETRY_PAUSES_S", (0, 0))
    monkeypatch.setattr(paths, "REMOTE_BLOCK_BYTES", 1000)
    with http.server.HTTPServer(("127.0.0.1", 0), Store) as server:
        server.files, server.faults, server.starts = {"/a": np.random.default_rng(0).bytes(4000)}, [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_a_remote_read_goes_on_from_where_it_broke(store):
    store.faults += [None, "drop", "busy", None, None, "drop", "drop"]
    with open_binary(f"{store.url}/a") as file:
        assert file.read() == store.files["/a"]
    assert store.starts == [0, 1000, 1000, 1000, 2000, 3000, 3000, 3000]


def test_a_remote_read_that_keeps_breaking_names_the_file(store):
    store.faults += [None] + ["drop"] * 3
    with pytest.raises(fl.FeedlineError, match="/a' at byte 1,000"), open_binary(f"{store.url}/a") as file:
        file.read()
    with pytest.raises(fl.FeedlineError, match="/b' doesn't exist"):
        fl.read_records(f"{store.url}/b", 1)


def test_a_remote_file_that_changes_is_not_spliced(store):
    with open_binary(f"{store.url}/a") as file:
        file.read(1000)
        store.files["/a"] += b"more"
        store.faults.append("drop")
        with pytest.raises(fl.FeedlineError, match="changed while"):
            file.read()


@pytest.mark.parametrize("format", ["tfrecord", "webdataset"])
def test_readers_take_urls(store, tmp_path, format):
    (shard,) = fl.export(fl.indexed([{"x": b"%d" % n} for n in range(200)]), tmp_path, format, workers=0)
    with open(shard, "rb") as file:
        store.files["/shard"] = gzip.compress(file.read())
    store.faults += ["drop", None, "busy"]
    rows = getattr(fl, f"read_{format}")(f"{store.url}/shard")
    assert [int(row["x"]) for row in rows] == list(range(200))
    assert b"".join(map(bytes, fl.read_records(f"{store.url}/a", 40))) == store.files["/a"]
