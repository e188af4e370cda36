"""Images as people save them, and files that are made to do harm."""

import runpy
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from jitney.models.pipeline import Pipeline
from jitney.models.pipeline.images import read_image
from support.media import image_file, stripes
from support.pipelines import ask, save_vision_model
from support.rig import ROOT

INK = stripes()[..., 0] > 0
ON_WHITE = 255 - stripes()


@pytest.mark.parametrize(("kind", "mode"), [("png", "RGBA"), ("gif", "P"), ("tiff", "CMYK")])
def test_an_image_in_any_mode_becomes_rgb(kind, mode):
    file = image_file(Image.fromarray(stripes()).convert(mode), kind)
    np.testing.assert_array_equal(read_image(file, 48 * 64), stripes())


def test_a_photo_is_turned_as_its_camera_says():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert read_image(image_file(stripes(), "jpeg", exif=exif), 9999).size == (48, 64)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (image_file(Image.new("1", (3000, 3000))), "3000x3000; max_pixels is 1000000"),
        (image_file(Image.new("1", (1, 60000))), "1x60000; a side may be 100 times"),
        (image_file(stripes())[:-40], "cannot be read"),
        (image_file(stripes(), "eps"), "not an image in JPEG"),
        (np.zeros((4, 4, 3)), "float64 cannot be read"),
        (np.zeros((4, 4), "f4"), "float32 cannot be read"),
        (np.zeros((4, 4), "u2"), "uint16 cannot be read"),
        (np.zeros((3, 8, 8), "u1"), "send height x width x channels"),
        (image_file(np.zeros((4, 4), "f4"), "tiff"), "do not say what is white"),
        ({"image": "cat.png"}, "as a file's bytes"),
        (stripes(0, 0), "is empty"),
    ],
    ids=[
        "large",
        "narrow",
        "cut off",
        "postscript",
        "floats",
        "grey floats",
        "words",
        "channels first",
        "float file",
        "path",
        "empty",
    ],
)
def test_a_bad_image_is_refused(value, message):
    with pytest.raises(ValueError, match=message):
        read_image(value, 1_000_000)


@pytest.mark.parametrize(("kind", "dtype"), [("png", "<u2"), ("tiff", "<u2"), ("tiff", ">u2")])
def test_an_image_with_16_bits_of_grey_keeps_its_shades(kind, dtype):
    shades = np.arange(256).reshape(16, 16)
    image = read_image(image_file((shades * 257).astype(dtype), kind), 256)
    np.testing.assert_array_equal(image, np.dstack([shades] * 3))


def ink(mode):
    """Black stripes on a clear ground, whose hidden colour is as dark as its mode allows."""
    if mode in ("RGBA", "LA"):
        image = Image.new(mode, (64, 48))
        image.putalpha(Image.fromarray(INK))
        return image
    if mode == "P":
        image = Image.fromarray(INK.astype("u1")).convert("P")
        image.putpalette([0, 0, 1, 0, 0, 0])
        image.info["transparency"] = 0
        return image
    image = Image.fromarray((~INK).astype("u2" if mode == "I;16" else "u1")).convert(mode)
    image.info["transparency"] = (1, 1, 1) if mode == "RGB" else 1
    return image


CLEAR = [("png", mode) for mode in ("RGBA", "LA", "P", "L", "RGB")]
CLEAR += [("gif", "P"), ("tiff", "RGBA"), ("webp", "RGBA")]


@pytest.mark.parametrize(("kind", "mode"), [*CLEAR, ("png", "I;16")])
def test_black_ink_on_a_clear_ground_is_read_on_white(kind, mode):
    file = image_file(ink(mode), kind, lossless=True)
    np.testing.assert_array_equal(read_image(file, 9999), ON_WHITE)


@pytest.mark.parametrize(("kind", "mode"), CLEAR)
def test_the_example_reads_ink_on_white_too(kind, mode):
    file = image_file(ink(mode), kind, lossless=True)
    prepare = runpy.run_path(ROOT / "examples/image_classifier.py")["Images"].prepare
    np.testing.assert_array_equal(prepare(None, file), prepare(None, ON_WHITE))


def test_a_real_model_labels_ink_on_a_clear_ground_as_ink_on_white():
    served = Pipeline(model="microsoft/resnet-50")
    assert ask(served, image_file(ink("RGBA"))) == ask(served, ON_WHITE)


def test_a_half_clear_pixel_of_an_array_is_blended_with_white():
    assert read_image(np.uint8([[[200, 0, 0, 128]]]), 9).getpixel((0, 0)) == (227, 127, 127)


def test_colours_are_read_through_the_files_profile():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "BGR ".encode("utf-16-be"))
    file = image_file(Image.new("RGB", (2, 2), "red"), icc_profile=swapped)
    assert read_image(file, 9).getpixel((0, 0)) == pytest.approx((0, 0, 255), abs=2)


def test_a_phones_photo_in_display_p3_is_read_as_it_stands():
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {b"rXYZ": (515, 241, -1), b"gXYZ": (292, 692, 42), b"bXYZ": (157, 67, 784)}
    for tag, thousandths in primaries.items():
        [place] = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, place + 8, *(n * 2**16 // 1000 for n in thousandths))
    profile = profile.replace("sRGB".encode("utf-16-be"), "P3  ".encode("utf-16-be"))
    file = image_file(Image.new("RGB", (2, 2), (200, 90, 60)), icc_profile=bytes(profile))
    assert read_image(file, 9).getpixel((0, 0)) == (200, 90, 60)


def test_a_broken_profile_is_passed_over():
    np.testing.assert_array_equal(
        read_image(image_file(stripes(), icc_profile=b"?"), 9999), stripes()
    )


@pytest.mark.parametrize("kind", ["gif", "png", "webp", "tiff"])
def test_a_file_with_several_frames_or_pages_is_refused(kind):
    file = image_file(stripes(), kind, save_all=True, append_images=[Image.fromarray(ON_WHITE)])
    with pytest.raises(ValueError, match="several frames or pages"):
        read_image(file, 9999)


def test_long_media_truncate_reads_the_first_frame(tmp_path):
    task = "image-feature-extraction"
    served = Pipeline(model=save_vision_model(task, tmp_path), task=task, long_media="truncate")
    file = image_file(stripes(), "gif", save_all=True, append_images=[Image.fromarray(ON_WHITE)])
    output, usage = ask(served, file), served.usage
    assert (output, usage) == (ask(served, stripes()), [{"truncated": 1}])


@pytest.mark.parametrize("kind", ["mpo", "tiff"])
def test_a_preview_is_not_a_second_page(kind):
    preview = Image.new("RGB", (8, 6))
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    file = image_file(stripes(), kind, save_all=True, append_images=[preview])
    assert read_image(file, 9999).size == (64, 48)
