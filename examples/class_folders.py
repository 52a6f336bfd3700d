"""Class folders to one-hot batches.

python examples/class_folders.py [FOLDER]    # FOLDER/cat/1.jpg, FOLDER/dog/1.jpg, ...
"""

import sys
import tempfile
from pathlib import Path

from PIL import Image

import feedline as fl


def make_folders(root: Path) -> Path:
    for colour in ("blue", "green", "red"):
        (root / colour).mkdir()
        for number in range(7):
            Image.new("RGB", (300 + 10 * number, 240), colour).save(root / colour / f"{number}.jpg")
    return root


def main(root: Path) -> None:
    train = (
        fl.image_folder(root, one_hot=True)
        .shuffle(seed=0)
        .map(fl.image.random_resized_crop(224), field=0)
        .map(fl.image.flip(), field=0)
        .batch(8)
    )
    print("classes:", train.classes)
    with fl.load(train, workers=2) as loader:
        for images, labels in loader:
            print("images", images.shape, images.dtype, "of each class", labels.sum(axis=0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]) if len(sys.argv) > 1 else make_folders(Path(scratch)))
