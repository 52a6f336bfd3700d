"""The JPEG fast path gives what Pillow gives."""

import io

import numpy as np
import pytest
from pictures import difference, encoded, photo
from PIL import Image, ImageOps

from feedline.producer import image
from feedline.producer.image.boxes import Box
from feedline.producer.image.jpeg import read_header
from feedline.producer.image.picture import Picture
from feedline.protocol.errors import FeedlineError


def by_pillow(data, box=None, size=None):
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    if box:
        picture = picture.crop((box.left, box.top, box.left + box.width, box.top + box.height))
    return np.asarray(picture.resize(size[::-1], Image.BILINEAR) if size else picture)


def boxes(size, count, least=1):
    rng = np.random.default_rng(0)
    for _ in range(count):
        height, width = (int(rng.integers(least, side + 1)) for side in size)
        yield Box(int(rng.integers(size[0] - height + 1)), int(rng.integers(size[1] - width + 1)), height, width)


KINDS = [
    *({"subsampling": subsampling} for subsampling in (0, 1, 2)),
    *({"orientation": orientation} for orientation in range(10)),
    {"progressive": True},
    {"restart_marker_rows": 1},
    {"optimize": True, "quality": 100},
    {"keep_rgb": True},
]


@pytest.mark.parametrize("options", KINDS, ids=str)
def test_any_crop_has_exactly_pillows_pixels(options):
    data = encoded(photo(101, 75), **options)
    jpeg = read_header(data)
    for box in boxes(jpeg.size, 40):
        np.testing.assert_array_equal(jpeg.region(box, box.size, "bilinear"), by_pillow(data, box))


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
@pytest.mark.parametrize("side", [200, 100, 30, 15, 7])
def test_a_resized_crop_is_close_to_pillows_at_every_decoding_scale(side, orientation):
    data = encoded(photo(333, 301), orientation=orientation)
    jpeg = read_header(data)
    for box in boxes(jpeg.size, 8, least=200):
        size = (side, side + 3)
        assert difference(jpeg.region(box, size, "bilinear"), by_pillow(data, box, size)).mean() < 1.5


@pytest.mark.parametrize("side", [400, 250, 166, 125, 83, 41])
def test_detail_too_fine_to_keep_does_not_alias(side):
    y, x = np.mgrid[-500:500, -500:500]
    data = encoded((127.5 + 127.5 * np.cos(np.pi * (x * x + y * y) / 1000)).astype(np.uint8), quality=95)
    too_fine = np.hypot(*np.mgrid[:side, :side] - side / 2) / side * 1000 > side * 0.75

    def ripple(pixels):
        return pixels[too_fine].std()

    allowed = ripple(by_pillow(data, size=(side, side))) + 1  # One grey level, from a full-contrast pattern.
    assert ripple(image.resize(side)(data)) < allowed
    assert ripple(image.resize(side, interpolation="nearest")(data)) > 5 * allowed


def test_rows_below_a_crop_are_not_decoded():
    assert read_header(encoded(photo(400, 64)))._decode(rows=50, shrink=1).shape == (50, 64, 4)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def test_a_cut_file_is_refused_even_if_the_crop_lies_above_the_cut(options):
    data = encoded(photo(200, 64), **options)
    for length in [*range(0, 700, 7), len(data) // 2, len(data) - 100]:
        with pytest.raises(FeedlineError, match="the picture"):
            Picture(data[:length]).region(Box(0, 0, 8, 8), (8, 8))


def test_a_damaged_file_is_refused_or_decoded_as_pillow_does():
    sound, rng, box = encoded(photo(64, 48)), np.random.default_rng(0), Box(3, 5, 20, 20)
    compared = 0
    for _ in range(300):
        data = bytearray(sound)
        data[rng.integers(sound.index(b"\xff\xda"), len(data))] = rng.integers(256)
        try:
            expected = by_pillow(data, box)
        except OSError:
            with pytest.raises(FeedlineError):
                image.decode()(data)
        else:
            np.testing.assert_array_equal(Picture(data).region(box, box.size), expected)
            compared += 1
    assert compared > 200


@pytest.mark.parametrize(
    "data",
    [
        encoded(photo(40, 30)) + b"a camera's trailer",
        encoded(photo(40, 30)).replace(b"\xff\xc4", b"junk\xff\xc4", 1),
        encoded(Image.fromarray(photo(40, 30)).convert("CMYK")),
        encoded(photo(40, 30)[..., 0]),
        encoded(photo(40, 30), comment=encoded(photo(8, 8))),
        encoded(photo(40, 30), exif=b"Exif\0\0nonsense"),
        encoded(photo(40, 30), "PNG", orientation=6),
    ],
    ids=["trailer", "junk", "cmyk", "grey", "thumbnail", "bad exif", "turned png"],
)
def test_unusual_files_decode_as_in_pillow(data):
    box = Box(1, 2, 10, 12)
    np.testing.assert_array_equal(Picture(data).region(box, box.size), by_pillow(data, box))


def test_a_header_that_claims_billions_of_pixels_is_refused():
    data = bytearray(encoded(photo(8, 8)))
    frame = data.index(b"\xff\xc0")
    data[frame + 5 : frame + 9] = b"\xf0\x00\xf0\x00"
    with pytest.raises(FeedlineError, match="exceeds limit"):
        image.resize(8)(data)
