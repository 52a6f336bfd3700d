"""image_folder and image_list."""

import shutil

import numpy as np
import pytest
from pictures import encoded, photo, write_pictures

import feedline as fl
from feedline.producer.fingerprint import fingerprint
from feedline.producer.formats.images import scan_folder
from feedline.producer.image import picture


def rows(pipeline):
    """(which picture, label); see write_pictures."""
    return [(image.shape[1] - 16, label) for image, label in pipeline]


def test_hidden_and_stray_entries_are_not_classes(tmp_path):
    write_pictures(tmp_path, "cat/a.JPG", "cat/more/b.jpeg", "dog/c.png")
    write_pictures(tmp_path, ".ipynb_checkpoints/a.jpg", "stray.jpg", "cat/._a.jpg", "__MACOSX/cat/._a.jpg")
    write_pictures(tmp_path, "cat/Thumbs.db", "backup/notes.txt", "cat/@eaDir/a.JPG/SYNOPHOTO_THUMB_S.jpg")
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    pipeline = fl.image_folder(tmp_path)
    assert pipeline.classes == pipeline.shuffle().batch(2).classes == ["cat", "dog"]
    assert rows(pipeline) == [(0, 0), (1, 0), (2, 1)]


def test_a_folder_that_lacks_a_class_shares_the_labels_of_another(tmp_path):
    write_pictures(tmp_path, "train/ant/1.jpg", "train/bee/1.jpg", "train/cow/1.jpg", "val/cow/1.jpg")
    train = fl.image_folder(tmp_path / "train")
    assert rows(fl.image_folder(tmp_path / "val", classes=train.classes)) == [(3, 2)]
    ((_, label),) = fl.image_folder(tmp_path / "val", classes=train.classes, one_hot=True)
    assert label.dtype == np.float32 and label.tolist() == [0, 0, 1]
    with pytest.raises(fl.FeedlineError, match="'bee', which isn't in classes"):
        fl.image_folder(tmp_path / "train", classes=["ant", "cow"])


@pytest.mark.parametrize(
    ("folder", "classes", "message"),
    [
        ("absent", None, "No such file"),
        ("cat", None, "no folders of pictures"),
        ("", "cat", "list of distinct names"),
        ("", ["cat", "cat"], "list of distinct names"),
        ("", {"cat": 1, "dog": 0}, "list of distinct names"),
    ],
)
def test_a_wrong_folder_or_class_list_is_refused(tmp_path, folder, classes, message):
    with pytest.raises(fl.FeedlineError, match=message):
        fl.image_folder(write_pictures(tmp_path, "cat/1.jpg") / folder, classes=classes)


def test_identity_follows_the_pictures_and_not_their_place(tmp_path):
    def identity(name):
        return scan_folder(str(tmp_path / name), None, False).identity()

    shutil.copytree(write_pictures(tmp_path / "one", "a/1.jpg", "b/1.jpg"), tmp_path / "copy")
    write_pictures(tmp_path / "other", "b/1.jpg", "a/1.jpg")
    assert identity("one") == identity("copy") != identity("other")


def test_an_image_step_after_the_reader_decodes_for_itself(tmp_path, monkeypatch):
    source = fl.image_folder(write_pictures(tmp_path, "a/1.jpg", "a/2.jpg", "b/1.jpg")).shuffle()
    step, headers = fl.image.random_crop(8), []
    monkeypatch.setattr(picture, "read_header", lambda data, read=picture.read_header: headers.append(1) or read(data))
    slow = list(source.map(lambda image: step(image), field=0))
    assert not headers
    np.testing.assert_equal(list(source.map(step, field=0)), slow)
    assert len(headers) == 3
    assert [mode for mode, _ in source.map(lambda image: image.mode, field=0)] == ["RGB"] * 3


def test_steps_with_other_arguments_are_other_code(tmp_path):
    source = fl.image_folder(write_pictures(tmp_path, "a/1.jpg"))
    steps = [fl.image.resize(8), fl.image.resize(9), fl.image.resize(8, channels_first=True), fl.image.center_crop(8)]
    prints = [repr(fingerprint(source.map(step, field=0).node)) for step in [*steps, fl.image.resize(8)]]
    assert len(set(prints)) == 4 and prints[0] == prints[-1]


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(("length", "cause"), [(0, "empty"), (900, "truncated")])
def test_a_bad_picture_is_named(tmp_path, fast, length, cause):
    (write_pictures(tmp_path, "a/1.jpg") / "a/2.jpg").write_bytes(encoded(photo(64, 64))[:length])
    pipeline = fl.image_folder(tmp_path)
    pipeline = pipeline.map(fl.image.random_resized_crop(8), field=0) if fast else pipeline
    with pytest.raises(fl.FeedlineError, match=cause) as caught:
        list(pipeline)
    assert str(tmp_path / "a/2.jpg") in str(caught.value)
    assert len(list(pipeline.skip_errors(1))) == 1


@pytest.fixture
def listed(tmp_path):
    write_pictures(tmp_path, "IMG_1.JPG", "pets/cat, gray 2.jpg", "é.png", "bare", "#5.jpg")

    def read(text, **options):
        (tmp_path / "list.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return fl.image_list(tmp_path / "list.txt", **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "é.png 7\nIMG_1.JPG 0\npets/cat, gray 2.jpg 12\n",
        "\ufeffé.png 7\r\nIMG_1.JPG 0\r\npets\\cat, gray 2.jpg 12",
        "e\N{COMBINING ACUTE ACCENT}.png\t7\rIMG_1.JPG\t0\rpets/cat, gray 2.jpg\t12\r",
        'file,label\né.png,7,,\n,,\n"IMG_1.JPG","0"\n"pets/cat, gray 2.jpg",12.0\n',
        "Pets, batch 3\n\nfile;label\né.png; 7\nIMG_1.JPG; 0\npets/cat, gray 2.jpg; 12\n",
        ',label,file,note\n0,7,é.png,\n1,0,IMG_1.JPG,5\n2,12,"pets/cat, gray 2.jpg",ok\n',
        "é.png 7.000000e+00\nIMG_1.JPG 0.000000e+00\npets/cat, gray 2.jpg 1.200000e+01\n",
        "# old.jpg 1\n  ./é.png    07  \n\n# checked\nIMG_1.JPG +0\npets/cat, gray 2.jpg 12\n\n",
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(listed, text):
    assert rows(listed(text)) == [(2, 7), (0, 0), (1, 12)]


def test_a_list_takes_odd_names_another_root_and_negative_labels(listed, tmp_path):
    assert rows(listed(f"bare -1\n#5.jpg 2\n{tmp_path}/é.png 0")) == [(3, -1), (4, 2), (2, 0)]
    assert rows(listed("cat, gray 2.jpg 1", root=tmp_path / "pets")) == [(1, 1)]


def test_a_list_takes_class_names_and_gives_one_hot_labels(listed):
    text = "é.png sea lion\nIMG_1.JPG ant\né.png sea lion"
    assert listed(text).classes == ["ant", "sea lion"]
    assert rows(listed(text)) == [(2, 1), (0, 0), (2, 1)]
    assert rows(listed(text, classes=["sea lion", "bee", "ant"])) == [(2, 0), (0, 2), (2, 0)]
    assert [label.tolist() for _, label in listed("é.png 2\né.png 0", one_hot=True)] == [[0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "names no file"),
        ("gone.jpg 1\né.png 1", {}, "line 1: there is no file 'gone.jpg'"),
        ("gone 1\nbare 1", {}, "line 1: there is no file 'gone'"),
        ("é.png\nIMG_1.JPG 1", {}, "line 1: expected a file name and then a label"),
        ("é.png 1\nIMG_1.JPG", {}, "line 2: expected a file name and then a label"),
        ("é.png,1\nTotal,1", {}, "line 2: there is no file 'Total'"),
        ("file,id,label\né.png,1,\n", {}, "line 2: the label ''"),
        ("é.png 1.5e0", {}, "isn't one whole number"),
        ("é.png 1 0 1", {}, "isn't one whole number"),
        ("é.png,dog,train", {}, "isn't one whole number"),
        ("é.png 0.5", {}, "isn't one whole number"),
        ("é.png 1.000", {}, "isn't one whole number"),
        ("é.png mask.png", {}, "line 1"),
        ("é.png dog\né.png NA", {}, "line 2: the label 'NA'"),
        ("é.png 1\né.png l", {}, "line 2: labels mix numbers and names"),
        ("é.png dog\né.png Dog", {}, "also spelled 'dog'"),
        ("é.png 2", {"classes": ["a", "b"]}, "isn't among the 2 classes"),
        ("é.png -1", {"one_hot": True}, "one_hot takes labels from 0"),
        ("é.png 1".encode("utf-16"), {}, "UTF-16"),
        ("x" * 10_000, {}, "characters"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_unclear_list_is_refused_with_its_line(listed, text, options, message):
    with pytest.raises(fl.FeedlineError, match=message):
        listed(text, **options)


def test_a_listed_file_that_is_missing_is_named_when_read(listed):
    with pytest.raises(fl.FeedlineError, match=r"gone\.jpg': No such file"):
        list(listed("é.png 1\ngone.jpg 1"))
