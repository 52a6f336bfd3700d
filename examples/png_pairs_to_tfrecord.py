"""Pack 1024×2048 pictures and their masks into sharded TFRecord files, and read them back as cropped batches."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import feedline as fl


def make_pairs(root: Path, count: int) -> None:
    """Stand-ins for a street-scene set: bands of class ids, and a picture whose red is 20 times the id."""
    for kind in ("images", "masks"):
        (root / kind).mkdir()
    for number in range(count):
        mask = np.tile((np.arange(2048) // 256 + number).astype(np.uint8), (1024, 1))
        Image.fromarray(mask).save(root / "masks" / f"{number:04}.png")
        Image.fromarray(np.dstack([mask * 20, mask, mask])).save(root / "images" / f"{number:04}.png")


def pair(files):
    (image_path, image), (mask_path, mask) = files
    if Path(image_path).name != Path(mask_path).name:
        raise ValueError(f"{image_path} doesn't go with {mask_path}")
    return {"name": Path(image_path).stem, "image": image, "mask": mask}  # Still PNG: nothing is encoded again.


with tempfile.TemporaryDirectory() as folder:
    root = Path(folder)
    make_pairs(root, 4)
    pairs = fl.zip(fl.read_files(root / "images"), fl.read_files(root / "masks")).map(pair)
    print(*(Path(path).name for path in fl.export(pairs, root / "shards", shards=2)))

    train = (
        fl.read_tfrecord(root / "shards", {"image": bytes, "mask": bytes})
        .shuffle(seed=0, buffer=100)
        .map(fl.image.random_crop(512))
        .batch(2)
    )
    with fl.load(train) as loader:
        for batch in loader:
            aligned = np.array_equal(batch["image"][..., 0], batch["mask"] * 20)
            print(f"images {batch['image'].shape}, masks {batch['mask'].shape}, aligned: {aligned}")
