"""Photographs, decoded, randomly cropped and resized: Feedline's fast path beside DataLoader with Pillow or OpenCV.

python -m benchmarks.images FOLDER_OF_JPEGS
"""

import argparse
import io
import math
import multiprocessing
import random
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks.data import BATCH_SIZES, PHOTO_SIDE, WORKERS, find_photos
from benchmarks.plan import Settings
from benchmarks.timing import rate

EPOCH_ROWS = 50_000
SIZE = (PHOTO_SIDE, PHOTO_SIDE)
FEEDLINE = "Feedline"

Corners = tuple[int, int, int, int]  # Left, top, right, bottom.


def random_corners(width: int, height: int) -> Corners:
    """Crops distributed as those of fl.image.random_resized_crop, so that all do the same work."""
    for _ in range(10):
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down
    return 0, 0, width, height


def pillow_crop(photo: Image.Image, corners: Callable[[int, int], Corners]) -> np.ndarray:
    return np.array(photo.crop(corners(*photo.size)).resize(SIZE, Image.Resampling.BILINEAR))


def with_pillow(data: bytes, corners: Callable[[int, int], Corners] = random_corners) -> np.ndarray:
    """The calls that torchvision's ImageFolder and RandomResizedCrop make."""
    return pillow_crop(Image.open(io.BytesIO(data)).convert("RGB"), corners)


def with_pillow_tuned(data: bytes, corners: Callable[[int, int], Corners] = random_corners) -> np.ndarray:
    """Without the copy that `convert` makes of a picture that is RGB already."""
    photo = Image.open(io.BytesIO(data))
    return pillow_crop(photo if photo.mode == "RGB" else photo.convert("RGB"), corners)


def with_pillow_upright(data: bytes, corners: Callable[[int, int], Corners]) -> np.ndarray:
    return pillow_crop(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"), corners)


def with_opencv(data: bytes, corners: Callable[[int, int], Corners] = random_corners, area: bool = False) -> np.ndarray:
    import cv2

    cv2.setNumThreads(1)
    photo = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    left, top, right, bottom = corners(photo.shape[1], photo.shape[0])
    return cv2.resize(photo[top:bottom, left:right], SIZE, interpolation=cv2.INTER_AREA if area else cv2.INTER_LINEAR)


def with_opencv_area(data: bytes, corners: Callable[[int, int], Corners] = random_corners) -> np.ndarray:
    return with_opencv(data, corners, area=True)


def with_feedline(data: bytes, corners: Callable[[int, int], Corners]) -> np.ndarray:
    """What random_resized_crop does once it has drawn its box."""
    from feedline.producer.image.boxes import Box
    from feedline.producer.image.picture import Picture

    picture = Picture(data)
    left, top, right, bottom = corners(*picture.size[::-1])
    return picture.region(Box(top, left, bottom - top, right - left), SIZE)


RECIPES = {
    FEEDLINE: with_feedline,
    "DataLoader, Pillow": with_pillow,
    "DataLoader, Pillow tuned": with_pillow_tuned,
    "DataLoader, OpenCV linear": with_opencv,
    "DataLoader, OpenCV area": with_opencv_area,
}


class Files:
    def __init__(self, root: Path, recipe: Callable[[bytes], np.ndarray]) -> None:
        self.paths = list(root.glob("*/*"))
        self.recipe = recipe

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.recipe(self.paths[index].read_bytes()), 0


def photos_a_second(system: str, root: Path, settings: Settings) -> float:
    if system == FEEDLINE:
        import feedline as fl

        crops = fl.image_folder(root).shuffle().map(fl.image.random_resized_crop(PHOTO_SIDE), field=0)
        with fl.load(crops.batch(BATCH_SIZES["photos"]), workers=WORKERS) as loader:
            return rate(loader.steps(), settings)
    from benchmarks.systems.torch_loader import timed

    return timed(settings, Files(root, RECIPES[system]), batch_size=BATCH_SIZES["photos"], shuffle=True)


def differences_from_pillow(system: str, photos: list[Path]) -> np.ndarray:
    """The mean and the largest difference in grey levels, over the same 200 crops."""
    found = []
    for seed in range(200):
        data, results = photos[seed % len(photos)].read_bytes(), []
        for recipe in (with_pillow_upright, RECIPES[system]):
            random.seed(seed)
            results.append(recipe(data, random_corners).astype(int))
        gap = np.abs(results[0] - results[1])
        found.append((gap.mean(), gap.max()))
    return np.array([np.mean(found, axis=0)[0], np.max(found, axis=0)[1]])


def worst_ripple(system: str) -> float:
    """Aliasing: what is left of a full-contrast zone plate's rings where they are too fine to keep. Ideally 0."""
    ripples = []
    for factor in (2, 3, 4, 6, 12):
        side = PHOTO_SIDE * factor
        radius = np.hypot(*np.mgrid[:side, :side] - side / 2)
        file = io.BytesIO()
        Image.fromarray(np.uint8(127.5 + 127.5 * np.cos(np.pi * radius**2 / side))).save(file, "JPEG", quality=95)
        shrunk = RECIPES[system](file.getvalue(), lambda width, height: (0, 0, width, height))
        cycles_a_pixel = radius[::factor, ::factor] / side * factor
        ripples.append(shrunk[cycles_a_pixel > 0.75].std())
    return max(ripples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", help="a folder with JPEG files at any depth")
    parser.add_argument("--seconds", type=float, default=3, help="for each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    photos = find_photos(arguments.photos)
    if not photos:
        parser.error(f"{arguments.photos} has no JPEG files")

    rates: dict[str, list[float]] = {system: [] for system in RECIPES}
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "all").mkdir()
        for row in range(EPOCH_ROWS):
            (root / "all" / f"{row}.jpg").symlink_to(photos[row % len(photos)].resolve())
        for _ in range(arguments.rounds):
            for system, found in rates.items():
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    found.append(fresh.submit(photos_a_second, system, root, Settings(arguments.seconds)).result())

    print(f"{WORKERS} workers; photos/s as median (least to most); difference from Pillow and ripple in grey levels")
    for system, found in rates.items():
        median, (mean, most) = statistics.median(found), differences_from_pillow(system, photos)
        print(
            f"{system:26} {median:6,.0f} ({min(found):,.0f} to {max(found):,.0f})"
            f"  Feedline is {statistics.median(rates[FEEDLINE]) / median:.2f}x"
            f"  difference {mean:.2f} mean, {most:.0f} most  ripple {worst_ripple(system):.1f}"
        )


if __name__ == "__main__":
    main()
