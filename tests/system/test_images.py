"""Pictures through real workers: other people's files, bad files, a huge index, and the examples."""

import json
import pickle
import subprocess
import sys
from array import array
from pathlib import Path

import numpy as np
import pytest
from pictures import difference, encoded, photo, write_pictures
from PIL import Image, ImageOps

import feedline as fl
from feedline.producer.formats.images import LabelledImages, Names

EXAMPLES = Path(__file__).parents[2] / "examples"


def by_pillow(path):
    picture = ImageOps.exif_transpose(Image.open(path))
    if picture.mode == "I;16":
        picture = Image.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))
    return np.asarray(picture.convert("RGBA").convert("RGB"))


def test_real_files_come_upright_and_in_rgb_by_every_way(shared, tmp_path):
    expected = json.loads((shared / "expected.json").read_text())
    names = [name for name, facts in expected.items() if facts["kind"] in ("photos", "images")]
    assert len(names) == 33
    (tmp_path / "list.txt").write_text("".join(f"{name} {place}\n" for place, name in enumerate(names)))
    source = fl.image_list(tmp_path / "list.txt", root=shared)
    references = [by_pillow(shared / name) for name in names]
    assert [pixels.shape for pixels in references] == [(expected[n]["height"], expected[n]["width"], 3) for n in names]

    for pipeline in (source, source.map(fl.image.decode(), field=0)):
        with fl.load(pipeline, workers=2) as loader:
            for rows in (list(pipeline), list(loader)):
                assert [label for _, label in rows] == list(range(33))
                assert all(np.array_equal(pixels, references[label]) for pixels, label in rows)
    for pixels, label in source.map(fl.image.resize((224, 224)), field=0):
        assert difference(pixels, Image.fromarray(references[label]).resize((224, 224), Image.BILINEAR)).mean() < 0.5


def test_the_photos_have_the_same_labels_by_folder_and_by_list(shared):
    photos = shared / "photos"
    by_folder, by_list = fl.image_folder(photos), fl.image_list(photos / "file_list.txt")
    assert by_folder.classes == ["dog", "kitten"]
    assert [label for _, label in by_folder] == [label for _, label in by_list] == [0] * 11 + [1] * 10
    listed = [line.split()[0] for line in (photos / "file_list.txt").read_text().splitlines()]
    assert all(np.array_equal(row[0], by_pillow(photos / name)) for row, name in zip(by_list, listed))


def test_augmented_batches_are_the_same_from_workers_as_from_plain_iteration(tmp_path):
    write_pictures(tmp_path, *(f"{number % 3}/{number}.jpg" for number in range(40)))
    pipeline = fl.image_folder(tmp_path, one_hot=True).shuffle()
    for step in (fl.image.random_resized_crop(12), fl.image.rotate(20), fl.image.color_jitter(0.4, hue=0.1)):
        pipeline = pipeline.map(step, field=0)
    with fl.load(pipeline.batch(16), workers=2) as loader:
        first, second = list(loader), list(loader)
    np.testing.assert_equal(first, list(pipeline.batch(16)))
    assert not np.array_equal(first[0][0], second[0][0])


@pytest.mark.parametrize(("length", "cause"), [(0, "empty"), (900, "truncated")])
def test_a_bad_picture_is_an_error_with_its_path_at_the_same_step(tmp_path, length, cause):
    write_pictures(tmp_path, *(f"a/{number:02}.jpg" for number in range(20)))
    (tmp_path / "a/13.jpg").write_bytes(encoded(photo(64, 64))[:length])
    pipeline = fl.image_folder(tmp_path).map(fl.image.random_resized_crop(8), field=0).batch(4)
    steps = []
    for workers in (1, 2):
        with fl.load(pipeline, workers=workers) as loader:
            with pytest.raises(fl.RemoteError, match=cause) as caught:
                list(loader)
            assert str(tmp_path / "a/13.jpg") in str(caught.value)
            steps.append(loader.step)
    assert steps[0] == steps[1] <= 3


def test_a_million_names_cost_a_forked_worker_no_memory():
    names = Names()
    names.extend(f"n{number // 1000:08}/{number:07}.JPEG" for number in range(1_000_000))
    reader = LabelledImages("/data", names, array("q", bytes(8_000_000)), ["all"], one_hot=False)
    script = """
import os, pickle, sys, psutil
reader = pickle.load(sys.stdin.buffer)
if os.fork():
    os.wait()
else:
    for epoch in range(2):
        for index in range(epoch, len(reader), 10):
            reader.origin(index), reader.labels[index]
        print(psutil.Process().memory_full_info().uss)
"""
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(reader), capture_output=True, check=True)
    first, second = map(int, done.stdout.split())
    assert first < 8e6 and second - first < 1e6  # A list of these names takes 80 MB.


@pytest.mark.parametrize(
    ("example", "lines", "text"),
    [("class_folders.py", 4, "['blue', 'green', 'red']"), ("list_file.py", 4, "epoch 1 images (4, 3, 224, 224)")],
)
def test_the_examples_run(example, lines, text):
    output = subprocess.run([sys.executable, EXAMPLES / example], capture_output=True, text=True, check=True).stdout
    assert len(output.splitlines()) == lines and text in output
