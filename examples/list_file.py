"""A list file to shuffled batches, in a new order each epoch.

python examples/list_file.py [FOLDER]    # FOLDER/file_list.txt has lines like "IMG_6642.JPG 1"; or name the list itself
"""

import sys
import tempfile
from pathlib import Path

from PIL import Image

import feedline as fl


def make_list(root: Path) -> Path:
    for number in range(12):
        Image.new("RGB", (320, 240), (20 * number, 90, 160)).save(root / f"IMG_{number}.JPG")
    (root / "file_list.txt").write_text("".join(f"IMG_{number}.JPG {number}\n" for number in range(12)))
    return root


def main(path: Path) -> None:
    train = (
        fl.image_list(path / "file_list.txt" if path.is_dir() else path)
        .shuffle(seed=0)
        .map(fl.image.resize(256), field=0)
        .map(fl.image.center_crop(224), field=0)
        .map(fl.image.normalize(fl.image.IMAGENET_MEAN, fl.image.IMAGENET_STD, channels_first=True), field=0)
        .batch(8)
    )
    with fl.load(train, workers=2) as loader:
        for epoch in range(2):
            for images, labels in loader:
                print("epoch", epoch, "images", images.shape, images.dtype, "labels", labels.tolist())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]) if len(sys.argv) > 1 else make_list(Path(scratch)))
