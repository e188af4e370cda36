"""Decodes an image as a viewer shows it, and stops before it grows past its limit."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_MAX_ASPECT = 100
"""Many models scale an image's short side up to a fixed length, and its long side with it."""
_SUBFILE_TYPE, _IS_PREVIEW = 254, 1
"""A TIFF tag, and its bit for a page that is a smaller copy of another."""
_SRGB = ImageCms.createProfile("sRGB")
_MAX_SHIFT = 12
"""A profile is near sRGB if it moves colours by no more than this, of 255, on average.

Phones' Display P3 and cameras' Adobe RGB are near. ProPhoto RGB is not.
"""


class SeveralFrames(ValueError):
    """The file is an animation, or has several pages."""


def read_image(value: object, max_pixels: int, first_frame: bool = False) -> Image.Image:
    """From a file's bytes or an array of pixels, to sRGB: upright, and on white if it is clear."""
    try:
        image = _open(value)
        _check_size(image, max_pixels)
        if not first_frame and _has_more_pictures(image):
            raise SeveralFrames(
                f"the {image.format} file has several frames or pages; send each as an image, "
                "or give the queue the option long_media=truncate to read the first"
            )
        return _as_shown(ImageOps.exif_transpose(image))
    except UnidentifiedImageError:
        raise ValueError(f"the bytes are not an image in {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"the image is too large; max_pixels is {max_pixels}: {error}") from None
    except (EOFError, OSError, SyntaxError, TypeError) as error:
        raise ValueError(f"the image cannot be read: {error}") from None


def _open(value: object) -> Image.Image:
    if isinstance(value, bytes):
        return Image.open(io.BytesIO(value), formats=_FORMATS)
    if not isinstance(value, np.ndarray):
        raise ValueError(f"send an image as a file's bytes, not as {type(value).__name__}")
    # Other numbers do not say which value is white: 1, 255 or 65535.
    if value.dtype not in (np.uint8, np.bool_):
        raise ValueError(f"an array of {value.dtype} cannot be read; send uint8, from 0 to 255")
    if value.ndim < 2 or value.shape[2:] not in ((), (1,), (2,), (3,), (4,)):
        raise ValueError(
            f"an array of shape {value.shape} cannot be read; send height x width x channels"
        )
    return Image.fromarray(value[..., 0] if value.shape[2:] == (1,) else value)


def _check_size(image: Image.Image, max_pixels: int) -> None:
    width, height = image.size
    if not width * height:
        raise ValueError("the image is empty")
    if width * height > max_pixels:
        raise ValueError(f"the image is {width}x{height}; max_pixels is {max_pixels}")
    if max(image.size) > _MAX_ASPECT * min(image.size):
        raise ValueError(
            f"the image is {width}x{height}; a side may be {_MAX_ASPECT} times the other"
        )


def _has_more_pictures(image: Image.Image) -> bool:
    """A phone's JPEG (which Pillow calls MPO) and a TIFF may carry previews. Those do not count."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    for page in range(1, getattr(image, "n_frames", 1)):
        image.seek(page)
        if not image.getexif().get(_SUBFILE_TYPE, 0) & _IS_PREVIEW:
            return True
    image.seek(0)
    return False


def _as_shown(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise ValueError(
            "the image has 32-bit or signed pixels, which do not say what is white; "
            "save it with 8 or 16 unsigned bits"
        )
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I;16"):
        image = _to_8_bits(image)
    opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    colours = _to_srgb(image, profile)
    if opacity is None:
        return colours
    return Image.composite(colours, Image.new("RGB", image.size, "white"), opacity)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would make every shade above 255 white."""
    shades = np.asarray(image)
    grey = (shades >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[shades == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    image.info.pop("transparency", None)
    if profile and image.mode not in ("1", "L", "LA"):
        mode = "CMYK" if image.mode == "CMYK" else "RGB"
        if transform := _transform_to_srgb(profile, mode):
            return transform.apply(image.convert(mode))
    return image.convert("RGB")


@lru_cache(maxsize=8)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is near sRGB, since converting takes thrice as long as decoding."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), _SRGB, mode, "RGB")
    except ImageCms.PyCMSError:
        return None  # A viewer, too, passes over a profile that is broken or is for another mode.
    if mode == "RGB":
        colours = np.array([list(product((64, 128, 192), repeat=3))])
        shown = transform.apply(Image.fromarray(colours.astype(np.uint8)))
        if np.abs(np.asarray(shown) - colours).mean() <= _MAX_SHIFT:
            return None
    return transform
