"""Gets a picture's file from bytes, a path or one of Pillow's images, without importing Pillow."""

import io
import os
from pathlib import Path
from typing import Any

from truedraft._errors import InvalidRequestError

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")


def picture_bytes(name: str, picture: Any) -> bytes:
    if isinstance(picture, bytes | bytearray | memoryview):
        return bytes(picture)
    try:
        if isinstance(picture, os.PathLike):
            return Path(picture).read_bytes()
        if hasattr(picture, "getexif"):
            return _encoded(picture)
    except (OSError, ValueError) as error:
        raise InvalidRequestError(f"cannot read {name}: {error}") from None
    raise InvalidRequestError(
        f"{name} must be a string, a dict, or a picture as bytes, a path or one of Pillow's "
        f"images, not {type(picture).__name__}"
    )


def _encoded(image: Any) -> bytes:
    """Without loss. A photo that is not loaded yet cannot have changed, and its file is smaller."""
    is_unloaded = image.format in ("JPEG", "MPO") and image.tile and image.tell() == 0
    if is_unloaded and image.fp:
        image.fp.seek(0)
        return bytes(image.fp.read())
    exif, file = image.getexif(), io.BytesIO()
    if image.mode not in _PNG_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.save(file, "PNG", exif=exif, compress_level=1)
    return file.getvalue()
