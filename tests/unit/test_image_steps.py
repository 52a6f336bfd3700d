"""fl.image: each step against Pillow or plain arithmetic, and masks against their images."""

import pickle
from collections import namedtuple

import numpy as np
import pytest
from pictures import difference, encoded, photo
from PIL import Image, ImageEnhance

import feedline as fl
from feedline.protocol.errors import ShapeError, UsageError

image = fl.image
PHOTO = photo(60, 80)
MOVES = [
    image.resize(45),
    image.resize((90, 70)),
    image.center_crop((31, 40)),
    image.random_crop(32),
    image.random_resized_crop(48, scale=(0.4, 1)),
    image.pad(3),
    image.pad(to=99, mode="reflect"),
    image.flip(1),
    image.flip(1, vertical=True),
    image.rotate(40),
    image.warp(translate=0.1, scale=0.2, shear=10, perspective=0.3),
]
STEPS = [*MOVES, image.decode(), image.color_jitter(0.4, 0.4, 0.4, 0.1), image.normalize(0.5, 0.2), image.standardize()]


def draws(step, sample, count=1):
    """The step's results under the seeds of a pipeline's first rows."""
    return list(fl.indexed(range(count)).map(lambda _: step(sample)))


@pytest.mark.parametrize("step", STEPS, ids=repr)
def test_bytes_pillow_images_and_arrays_give_the_same_array(step):
    array = PHOTO.copy()
    (expected,) = draws(step, array)
    np.testing.assert_array_equal(array, PHOTO)
    for form in (encoded(PHOTO, "PNG"), Image.fromarray(PHOTO), np.asfortranarray(PHOTO)):
        np.testing.assert_array_equal(draws(pickle.loads(pickle.dumps(step)), form)[0], expected)
        result = step(form)
        assert result.shape[2] == 3 and result.flags.writeable and result.flags.c_contiguous


@pytest.mark.parametrize("step", MOVES, ids=repr)
@pytest.mark.parametrize("ids", [np.uint8([0, 7, 255]), np.int64([0, -1, 2**53 + 1]), np.array([0, 9, 65535], ">u2")])
def test_a_mask_moves_with_its_image_and_keeps_its_ids(step, ids):
    regions = np.random.default_rng(0).integers(0, 3, (6, 8)).repeat(10, axis=0).repeat(10, axis=1)
    painted = np.uint8([(0, 0, 0), (255, 0, 0), (0, 255, 0)])
    for pixels, mask, label in draws(step, (painted[regions], ids[regions], "label"), 5):
        assert mask.dtype == ids.dtype.newbyteorder("=") and mask.shape == pixels.shape[:2] and label == "label"
        assert set(mask.ravel().tolist()) <= set(ids.tolist())
        for colour, value in zip(painted, ids):
            assert (mask[(pixels == colour).all(axis=2)] == value).all()


def test_encoded_masks_keep_palette_indices_and_16_bits():
    ids = np.arange(60 * 80).reshape(60, 80)
    palette = Image.fromarray(ids.astype(np.uint8))
    palette.putpalette(bytes(reversed(range(256))) * 3)
    files = encoded(palette, "PNG"), encoded(ids.astype(np.uint16), "PNG"), encoded(ids % 3 == 0, "PNG")
    _, indices, deep, binary = image.flip(1)((encoded(PHOTO), *files))
    np.testing.assert_array_equal(indices, ids[:, ::-1] % 256)
    np.testing.assert_array_equal(deep, ids[:, ::-1])
    np.testing.assert_array_equal(binary.view(np.uint8), ids[:, ::-1] % 3 == 0)
    np.testing.assert_array_equal(image.decode(None)(files[1])[..., 0], ids)


def test_a_sample_keeps_its_form_and_colour_steps_leave_masks_alone():
    mask, step = PHOTO[..., 0], image.normalize(channels_first=True)
    result = step({"id": 3, "image": PHOTO, "mask": mask})
    assert list(result) == ["id", "image", "mask"] and result["image"].shape == (3, 60, 80)
    np.testing.assert_array_equal(result["mask"], mask)
    pair = namedtuple("Pair", "picture one_hot")(PHOTO, np.eye(3)[1])
    assert step(pair).one_hot is pair.one_hot


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [(17, 23), (59, 81), (130, 100)])
def test_resize_matches_pillow(name, size):
    expected = Image.fromarray(PHOTO).resize(size[::-1], Image.Resampling[name.upper()])
    assert difference(image.resize(size, interpolation=name)(PHOTO), expected).mean() < 0.3


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f2", "f4", "f8"])
@pytest.mark.parametrize("channels", [1, 2, 4, 9])
def test_any_dtype_and_channels_are_kept(dtype, channels):
    flat = np.broadcast_to(np.arange(channels, dtype=dtype) * 20, (20, 30, channels))
    for step in (image.resize(10), image.flip(1), image.rotate(5), image.pad(2)):
        result = step(flat)
        assert result.dtype == dtype
        np.testing.assert_allclose(result[5, 8], flat[0, 0], rtol=1e-5)


def test_crops_and_pads_have_the_right_pixels():
    assert image.resize(30)(PHOTO).shape == (30, 40, 3)
    np.testing.assert_array_equal(image.center_crop((20, 40))(PHOTO), PHOTO[20:40, 20:60])
    np.testing.assert_array_equal(
        image.pad((1, 2), fill=9)(PHOTO), np.pad(PHOTO, [(1,), (2,), (0,)], constant_values=9)
    )
    pixels, mask = image.pad(to=70, fill=(1, 2, 3), mask_fill=255)((PHOTO, PHOTO[..., 0]))
    assert pixels.shape == (70, 80, 3) and pixels[0, 0].tolist() == [1, 2, 3] and mask[-1, -1] == 255


def test_random_steps_cover_their_range():
    places = np.arange(12, dtype=np.uint8).reshape(3, 4)
    assert {int(crop[0, 0, 0]) for crop in draws(image.random_crop(2), places, 100)} == {0, 1, 2, 4, 5, 6}
    assert 35 < sum(row[0, 0, 0] == 3 for row in draws(image.flip(0.25), places, 200)) < 65

    coordinates = np.dstack(np.mgrid[:200, :200]).astype(np.uint8)
    step = image.random_resized_crop(200, scale=(0.2, 0.5), ratio=(1, 2), interpolation="nearest")
    heights, widths = np.array([np.ptp(crop, axis=(0, 1)) + 1.0 for crop in draws(step, coordinates, 100)]).T
    for values, least, most in [(heights * widths / 200**2, 0.2, 0.5), (widths / heights, 1, 2)]:
        np.testing.assert_allclose([values.min(), values.max()], [least, most], rtol=0.08)


def test_a_picture_too_thin_for_any_random_crop_gives_its_middle():
    strip = np.zeros((2, 1000), np.uint8)
    strip[:, 495:505] = 200
    assert (image.random_resized_crop(8)(strip) == 200).all()


def test_rotate_and_warp_go_the_stated_way():
    square = PHOTO[:, :60]
    np.testing.assert_array_equal(image.rotate((90, 90))(square), np.rot90(square))
    np.testing.assert_array_equal(image.warp(translate=(0.1, 0.1))(PHOTO)[6:, 8:], PHOTO[:-6, :-8])
    np.testing.assert_array_equal(image.warp()(PHOTO), PHOTO)
    _, mask = image.warp(scale=(0.5, 0.5), mask_fill=-100)((PHOTO, np.ones((60, 80), np.int64)))
    assert (mask == 1).sum() == 30 * 40 and (mask == -100).sum() == 3 * 30 * 40


@pytest.mark.parametrize("factor", [0.5, 1.4])
@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_color_jitter_matches_pillow(name, factor):
    enhance = {
        "brightness": ImageEnhance.Brightness,
        "contrast": ImageEnhance.Contrast,
        "saturation": ImageEnhance.Color,
    }
    step = image.color_jitter(**{name: (factor, factor)})
    for pixels in (PHOTO, PHOTO[..., 0]):
        expected = np.atleast_3d(enhance[name](Image.fromarray(pixels)).enhance(factor))
        assert difference(step(pixels), expected).max() <= 2
        assert difference(step(pixels / 255) * 255, expected).max() <= 2


def test_a_third_of_the_colour_wheel_turns_red_to_green_and_keeps_alpha():
    red = np.full((2, 2, 4), (255, 0, 0, 7), np.uint8)
    assert image.color_jitter(hue=(1 / 3, 1 / 3))(red)[0, 0].tolist() == [0, 255, 0, 7]
    np.testing.assert_allclose(image.color_jitter(hue=(-1 / 3, -1 / 3))(red / 255)[0, 0, :3], [0, 0, 1], atol=1e-5)


def test_normalize_and_standardize():
    result = image.normalize(image.IMAGENET_MEAN, image.IMAGENET_STD, channels_first=True)(PHOTO)
    assert result.dtype == np.float32 and result.flags.c_contiguous
    expected = (PHOTO / 255 - image.IMAGENET_MEAN) / image.IMAGENET_STD
    np.testing.assert_allclose(result, expected.transpose(2, 0, 1), atol=1e-5)
    np.testing.assert_allclose(image.standardize()(PHOTO), (PHOTO - PHOTO.mean()) / PHOTO.std(), atol=1e-5)
    assert not image.standardize()(np.full((5, 5), 0.1)).any()


def test_decode_gives_each_mode_and_scales_16_bits():
    deep = np.uint16([[0, 257, 32896, 65535]] * 2)
    for form in (deep, encoded(deep, "PNG")):
        assert image.decode("L")(form)[0].tolist() == [[0], [1], [128], [255]]
        assert image.decode("RGBA")(form)[0, 2].tolist() == [128, 128, 128, 255]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: image.resize(0), "size"),
        (lambda: image.resize(0.5), "size"),
        (lambda: image.resize("224"), "size"),
        (lambda: image.resize((224, 224, 3)), "height, width"),
        (lambda: image.resize(8, interpolation="area"), "bilinear"),
        (lambda: image.random_resized_crop(8, scale=(1, 0.5)), "least, most"),
        (lambda: image.flip(50), "from 0 to 1"),
        (lambda: image.flip(PHOTO), "Call the step"),
        (lambda: image.rotate(float("nan")), "finite"),
        (lambda: image.color_jitter(hue=0.7), "hue"),
        (lambda: image.normalize(0, 0), "std"),
        (lambda: image.decode("BGR"), "RGB"),
        (lambda: image.decode(b"bytes"), "mode"),
        (lambda: image.normalize((0, 0))(PHOTO), "3 channel"),
        (lambda: image.pad(1, mask_fill=-1)((PHOTO, PHOTO)), "uint8"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(UsageError, match=message):
        build()


@pytest.mark.parametrize(
    ("step", "sample", "message"),
    [
        (image.flip(), "dog.jpg", "read_files"),
        (image.flip(), {"jpg": PHOTO}, "field="),
        (image.flip(), PHOTO[None], "before .batch"),
        (image.flip(), PHOTO.transpose(2, 0, 1), "channels first"),
        (image.flip(), (PHOTO, np.zeros((5, 4))), "mask"),
        (image.random_crop(61), PHOTO, "resize"),
        (image.normalize(), PHOTO.astype(int), "no known range"),
        (image.normalize(127.5, 127.5), PHOTO, "255"),
        (image.color_jitter(0.1), PHOTO.astype(float), r"\[0, 1\]"),
    ],
)
def test_bad_samples_are_explained(step, sample, message):
    with pytest.raises(ShapeError, match=message):
        step(sample)
