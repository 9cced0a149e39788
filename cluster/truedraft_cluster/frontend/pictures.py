"""Reads pictures with Pillow, and resizes them for the vision tower. Only workers may call it.

`measure` reads little more than the headers, so that a prompt's length is known before `decode`.
"""

import binascii
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from urllib.parse import unquote_to_bytes

import numpy as np
import PIL.Image
from PIL import AvifImagePlugin, PngImagePlugin
from PIL.ExifTags import Base as ExifTag
from PIL.Image import Transpose

from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.limits import (
    MAX_ASPECT_RATIO,
    MAX_PICTURE_BYTES,
    MAX_PICTURE_PIXELS,
)
from truedraft_workers.config.images import Layout, Size
from truedraft_workers.protocol.image import Image

# Pillow has many more, some of which are little tested or run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF")
_DATA_URL = re.compile(rb"(?:\s*data:([^,]{0,256}),)+", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_SIDEWAYS = [_UPRIGHT[orientation] for orientation in (5, 6, 7, 8)]
_STRIP_ROWS = 256

Source = tuple[str, bytes | str]
"""Where the request has a picture, and its file, data URL or base64."""


def load_decoders() -> None:
    PIL.Image.init()
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1  # The cores belong to the ranks.
    # Photoshop's history of edits is often over the usual limit.
    PngImagePlugin.MAX_TEXT_CHUNK = MAX_PICTURE_BYTES


def refusal(where: str, complaint: str, particulars: str = "") -> InvalidRequestError:
    """Only the `complaint` is logged, so it must hold nothing of the client's."""
    return InvalidRequestError(
        f"{where} {complaint}{particulars}", param=where, loggable=f"a picture {complaint}"
    )


def too_many_bytes(where: str) -> InvalidRequestError:
    return refusal(where, f"is over the limit of {MAX_PICTURE_BYTES >> 20} MiB for a picture")


def measure(_: object, sources: Sequence[Source]) -> list[Size]:
    """The size of each picture once it is upright."""
    sizes = []
    for source in sources:
        with _opened(*source) as (picture, turn):
            sizes.append(picture.size if turn in _SIDEWAYS else (picture.height, picture.width))
    return sizes


def decode(
    _: object, source: Source, layout: Layout, resample: int, starts: Sequence[int]
) -> list[Image]:
    with _opened(*source) as (stored, turn):
        picture = _as_rgb(stored)
        if picture is not stored:
            stored.close()
        if turn is not None:
            picture = picture.transpose(turn)
        for height, width in layout.resizes:
            picture = picture.resize((width, height), resample)
    height, width = layout.size
    inputs = [
        picture.crop((column * width, row * height, (column + 1) * width, (row + 1) * height))
        for row, column in product(*map(range, layout.tiles))
    ]
    inputs.append(picture.resize((width, height), resample))
    images = [
        Image(start, *layout.grid, height, width, each.tobytes())
        for start, each in zip(starts, inputs, strict=True)
    ]
    for image in images:
        _ = image.digest  # It is kept, which spares the front door and the coordinator the work.
    return images


@contextmanager
def _opened(where: str, source: bytes | str) -> Iterator[tuple[PIL.Image.Image, Transpose | None]]:
    """Also yields what turns it upright. An animation is its first frame."""
    data = _file_in(where, source) if isinstance(source, str) else source
    if not data:
        raise refusal(where, "is empty")
    if len(data) > MAX_PICTURE_BYTES:
        raise too_many_bytes(where)
    too_large = f"is over the limit of {MAX_PICTURE_PIXELS} pixels"
    try:
        picture = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        size = f": it is {picture.width} by {picture.height}"
        if picture.width * picture.height > MAX_PICTURE_PIXELS:
            raise refusal(where, too_large, size)
        if max(picture.size) > MAX_ASPECT_RATIO * min(picture.size):
            raise refusal(where, f"has a side over {MAX_ASPECT_RATIO} times the other", size)
        yield picture, _turn(picture, data)
    except InvalidRequestError:
        raise
    except PIL.Image.DecompressionBombError:
        raise refusal(where, too_large) from None
    except PIL.UnidentifiedImageError:
        complaint = "is not a JPEG, PNG, WebP, GIF, BMP or AVIF picture, or its header is corrupt"
        if data.startswith((b"ftyphei", b"ftypmif1"), 4):  # Phones often name it a JPEG.
            complaint = "is a HEIC picture, which the server cannot read: convert it to JPEG"
        raise refusal(where, complaint) from None
    except Exception as error:  # Decoders raise many kinds.
        cause = str(error) or type(error).__name__
        raise refusal(where, "is corrupt or cut short", f": {cause}") from None


def _file_in(where: str, text: str) -> bytes:
    """The media type is ignored, since clients often give the wrong one."""
    data = text.encode(errors="replace")
    header = _DATA_URL.match(data)
    data = data[header.end() if header else 0 :]
    data = unquote_to_bytes(data) if b"%" in data else data
    if header and b"base64" not in header[1].lower():
        return data
    data = data.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error:
        if header:
            raise refusal(where, "is a data URL whose base64 is not valid") from None
        complaint = "is not a data URL, base64 or an http URL, and the server reads no files"
        raise refusal(where, complaint) from None


def _turn(picture: PIL.Image.Image, data: bytes) -> Transpose | None:
    # A PNG's own method decodes all of it, in case the EXIF comes after the pixels.
    is_unknown = picture.format == "PNG" and "exif" not in picture.info
    if is_unknown and (b"eXIf" in data or b"Raw profile type exif" in data):
        picture.load()
    with suppress(Exception):  # Viewers show a picture whose EXIF is broken as it is stored.
        return _UPRIGHT.get(PIL.Image.Image.getexif(picture).get(ExifTag.Orientation, 1))
    return None


def _as_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    """What is transparent shows white."""
    picture.load()
    if picture.mode.startswith("I"):  # Pillow would clip 16 bits of grey, not scale them.
        levels = np.asarray(picture)
        grey = (levels >> 8).astype(np.uint8)
        grey[levels == picture.info.get("transparency", -1)] = 255
        return PIL.Image.fromarray(grey).convert("RGB")
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    # In strips, since it takes three more copies.
    flat = PIL.Image.new("RGB", picture.size)
    for top in range(0, picture.height, _STRIP_ROWS):
        bottom = min(top + _STRIP_ROWS, picture.height)
        strip = picture.crop((0, top, picture.width, bottom)).convert("RGBA")
        white = PIL.Image.new("RGBA", strip.size, "white")
        flat.paste(PIL.Image.alpha_composite(white, strip), (0, top))
    return flat
