"""WebDataset shards."""

import gzip
import io
import pickle
import tarfile

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.producer.formats.webdataset_tar import read_members


def tar(members, format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as archive:
        for name, data in members:
            member = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 1.5 if format == tarfile.PAX_FORMAT else 1
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "shard.tar").write_bytes(content if isinstance(content, bytes) else tar(content))
        return fl.read_webdataset(tmp_path, **options)

    return read


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_each_tar_dialect_and_archives_end_to_end(read, format, pack):
    keys = ["0", "é/ü", "long/" * 25 + "1", "2"]
    members = [(f"{key}.bin", bytes(size)) for key, size in zip(keys, [0, 511, 512, 513])]
    rows = read(pack(tar(members[:2], format)) + pack(tar(members[2:], format)))
    assert [(f"{row['__key__']}.bin", row["bin"]) for row in rows] == members


def test_members_are_decoded_by_extension(read):
    mask = Image.fromarray(np.array([[0, 7]], np.uint8))
    mask.putpalette([9] * 768)
    members = {
        "JPG": saved(lambda file: Image.new("L", (2, 1), 128).save(file, "jpeg")),
        "seg.png": saved(lambda file: mask.save(file, "png")),
        "cls": b"7\n",
        "txt.gz": gzip.compress("é".encode()),
        "json": b'{"a": 1}',
        "npy": saved(lambda file: np.save(file, np.arange(4).reshape(2, 2).T)),
        "pkl": pickle.dumps(1),
    }
    others = [("README", b""), ("set.v2/._0.jpg", b""), ("__meta__/a.json", b"")]
    (row,) = read([(f"set.v2/0.{name}", data) for name, data in members.items()] + others)
    arrays = [np.asarray(row.pop(name)).tolist() for name in ("jpg", "seg.png", "npy")]
    assert arrays == [[[[128] * 3] * 2], [[0, 7]], [[0, 2], [1, 3]]]
    assert row == {"__key__": "set.v2/0", "cls": 7, "txt.gz": "é", "json": {"a": 1}, "pkl": members["pkl"]}


@pytest.mark.parametrize("count", [2, 2000])
def test_members_grouped_wrongly_give_no_half_sample(read, count):
    rows = read([(f"{key}.{name}", b"0") for name in ("jpg", "cls") for key in range(count)], decode=False)
    with pytest.raises(fl.FeedlineError, match=r"shard\.tar', the members of sample '0'"):
        next(iter(rows))


def test_members_appended_later_are_noticed(read):
    rows = read([(name, b"0") for name in ("0.a", "0.b", "1.a", "1.b", "1.c", "2.a", "2.b", "0.c", "0.d")])
    with pytest.raises(fl.FeedlineError, match="sample '0'"):
        next(iter(rows))


def test_optional_members_and_keys_used_again_are_fine(read):
    rows = read([(name, b"") for name in ("0.a", "1.a", "1.b", "0.a")])
    assert [list(row) for row in rows] == [["__key__", "a"], ["__key__", "a", "b"], ["__key__", "a"]]


def test_a_cut_or_a_changed_header_is_noticed(tmp_path):
    sound, path = tar([("0.a", bytes(600)), ("1.a", b"x")], tarfile.USTAR_FORMAT), tmp_path / "shard.tar"
    changed = [sound[:at] + b"\1" + sound[at + 1 :] for at in range(1536, 2048, 13)]
    for content in [sound[:size] for size in range(0, 3072, 128)] + changed:
        path.write_bytes(content)
        with pytest.raises(fl.FeedlineError, match=r"shard\.tar'.* damaged"):
            list(read_members(str(path)))


def test_members_that_cannot_be_read(read):
    link = tarfile.TarInfo("1.cls")
    link.type, link.linkname = tarfile.LNKTYPE, "0.cls"
    objects = saved(lambda file: np.save(file, np.array([None])))
    for member, message in [
        ((link, b""), "'1.cls' in .* is a hard link"),
        (("0.cls", b"1"), "holds '0.cls' twice"),
        (("1.cls", b"cat"), "can't decode '1.cls' in .*shard.tar"),
        (("0.npy", objects), "can't decode '0.npy'"),
    ]:
        with pytest.raises(fl.FeedlineError, match=message):
            list(read([("0.cls", b"0"), member]))
