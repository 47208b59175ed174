"""Image files: decoding one as a viewer shows it, and keeping a copy of one that came inside a row."""

import base64
import hashlib
import importlib.util
import io
import re
from pathlib import Path
from typing import Any

from looptrain.errors import InputError, cause_of
from looptrain.storage.files import cache_folder, write_bytes

_COPY_SUFFIX = ".image"  # of a copy in the cache, whatever its format
SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".gif",
    ".webp",
    ".bmp",
    ".tif",
    ".tiff",
    ".avif",
    ".heic",
    _COPY_SUFFIX,
)
MAX_PIXELS, MAX_BYTES = 80_000_000, 200_000_000
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF")  # for some others, Pillow starts a program
_FILE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}", re.DOTALL)
_LARGEST_IN_A_ROW = 2_000_000  # bytes
_THUMBNAIL_SIDE = 160

Picture = Any  # Pillow's image. Pillow is imported only where a run has images.


class ImageError(Exception):
    """Why an image cannot be used, worded to follow its name."""


def require_pillow() -> None:
    if importlib.util.find_spec("PIL") is None:
        raise InputError('Images need Pillow, which is not installed. Run `pip install "looptrain[images]"`.')


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def read_content(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise ImageError("is not there. Check its path")
        refuse_oversized(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise ImageError(f"cannot be read ({error.strerror}). Check its path and its permissions") from None


def refuse_oversized(size: int) -> None:
    if size > MAX_BYTES:
        raise ImageError(f"is larger than the limit of {MAX_BYTES // 10**6} MB. Save a smaller copy")


def decode(content: bytes) -> Picture:
    """The picture in a file's content, as a viewer shows it."""
    require_pillow()
    from PIL import Image, features

    too_large = f"has more than the limit of {MAX_PIXELS // 10**6} megapixels. Save a smaller copy"
    formats = [name for name in _FORMATS if name != "AVIF" or "avif" in features.get_supported_modules()]
    try:
        picture = Image.open(io.BytesIO(content), formats=formats)
        if picture.width * picture.height > MAX_PIXELS:
            raise ImageError(too_large)
        # A phone's JPEG may hold a depth map as its second frame, and is then called MPO.
        if getattr(picture, "is_animated", False) and picture.format != "MPO":
            raise ImageError("has several frames or pages. Save the one that is meant")
        return _as_viewed(picture)
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError(too_large) from None
    except Image.UnidentifiedImageError:
        raise ImageError(f"is none of {', '.join(formats)}. Save it as one of those") from None
    except Exception as error:  # each decoder has errors of its own
        raise ImageError(f"is damaged ({cause_of(error)}). Replace it") from None


def _as_viewed(picture: Picture) -> Picture:
    """Upright, in RGB of 8 bits, and on white where it is transparent."""
    import numpy as np
    from PIL import Image, ImageCms, ImageOps

    picture = ImageOps.exif_transpose(picture)
    if picture.mode in ("I", "F"):
        raise ImageError("has values of 32 bits, which viewers show in different ways. Save it with 8 or 16")
    if picture.mode.startswith("I;16"):  # Pillow would clip these greys at 255, which makes them white
        picture = Image.fromarray((np.asarray(picture) / 257).round().astype(np.uint8))
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        screen = ImageCms.createProfile("sRGB")
        picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), screen, outputMode="RGB")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def is_image_data(value: Any) -> bool:
    """Whether a value is a picture, or the content of an image file."""
    return hasattr(value, "getpixel") or (isinstance(value, bytes) and bool(_FILE_START.match(value)))


def as_reference(image: bytes | Picture) -> str:
    """An image as text for a row: a data URL, or if that would be long, the path of a copy in the cache."""
    content = _content_of(image)
    if len(content) > _LARGEST_IN_A_ROW:
        return str(cached_copy(content))
    return f"data:image/*;base64,{base64.b64encode(content).decode()}"


def _content_of(image: bytes | Picture) -> bytes:
    try:
        return image if isinstance(image, bytes) else _encoded(_as_viewed(image), "PNG", compress_level=1)
    except (OSError, ValueError) as error:  # Pillow reads a file only when its pixels are needed
        raise ImageError(f"cannot be read ({cause_of(error)}). Replace it") from None


def cached_copy(image: bytes | Picture) -> Path:
    """A file in the cache with this content, or with this picture as a PNG."""
    content = _content_of(image)
    path = cache_folder() / "images" / (digest_of(content) + _COPY_SUFFIX)
    try:
        if not (path.is_file() and path.read_bytes() == content):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(path, content)
    except OSError as error:
        raise InputError(
            f"Cannot write an image into {path.parent}: {error.strerror}. Set LOOPTRAIN_CACHE to a folder "
            "that can be written and has free space."
        ) from None
    return path.absolute()


def thumbnail(picture: Picture) -> str:
    """A small JPEG of the picture, in Base64."""
    small = picture.copy()
    small.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return base64.b64encode(_encoded(small, "JPEG")).decode()


def _encoded(picture: Picture, format: str, **options: Any) -> bytes:
    picture.info = {}  # a camera's notes may say where the picture was taken
    picture.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()
