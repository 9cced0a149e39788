"""Pictures as cameras, editors and clients write them."""

import base64
import random
import struct
import zlib
from urllib.parse import quote

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from transformers.image_transforms import convert_to_rgb

from tests.support.pictures import data_url, file_of, noise
from truedraft_cluster.frontend.pictures import decode, load_decoders, measure
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_workers.config.images import Layout

PNG = file_of(noise(21, 10))
BASE64 = base64.b64encode(PNG).decode()
KINDS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF")


def pixels(source):
    [size] = measure(None, [("here", source)])
    [image] = decode(None, ("here", source), Layout((size,), size, (1, 1)), 3, [0])
    return np.frombuffer(image.pixels, np.uint8).reshape(*size, 3)


def reopened(data, tmp_path):
    (tmp_path / "picture").write_bytes(data)
    with PIL.Image.open(tmp_path / "picture") as picture:
        return convert_to_rgb(PIL.ImageOps.exif_transpose(picture), return_numpy=True)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def claiming(width, height):
    """A small PNG whose header gives another size."""
    return PNG[:8] + chunk(b"IHDR", struct.pack(">II", width, height) + PNG[24:29]) + PNG[33:]


def turned(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *((kind, "RGB", {}) for kind in KINDS),
        *(("PNG", mode, {}) for mode in ("RGBA", "LA", "L", "1", "P")),
        ("PNG", "L", {"transparency": 128}),
        ("GIF", "L", {"transparency": 128, "save_all": True, "append_images": [noise(9, 300)]}),
        ("WEBP", "RGBA", {}),
        ("JPEG", "CMYK", {}),
        ("JPEG", "L", {"progressive": True}),
        ("MPO", "RGB", {"save_all": True, "append_images": [noise(5, 5)]}),
        *(("JPEG", "RGB", {"exif": turned(orientation)}) for orientation in range(10)),
        *((kind, "RGB", {"exif": turned(6)}) for kind in ("PNG", "WEBP", "AVIF")),
    ],
)
def test_pixels_are_those_that_transformers_loads(tmp_path, kind, mode, options):
    data = file_of(noise(9, 300, mode), kind, **options)
    assert np.array_equal(pixels(data), reopened(data, tmp_path))


def test_exif_counts_after_a_pngs_pixels_and_not_when_it_is_broken():
    late = PNG[:-12] + chunk(b"eXIf", turned(8).tobytes()[6:]) + PNG[-12:]
    assert np.array_equal(pixels(late), np.rot90(pixels(PNG)))
    assert pixels(file_of(noise(4, 3), "JPEG", exif=b"Exif\0\0broken")).shape == (3, 4, 3)


def test_a_png_may_have_megabytes_of_metadata():
    load_decoders()
    history = chunk(b"zTXt", b"Raw profile type xmp\0\0" + zlib.compress(b"edit" * 2**20))
    assert np.array_equal(pixels(PNG[:33] + history + PNG[33:]), pixels(PNG))


def test_sixteen_bits_of_grey_are_scaled():
    grey = PIL.Image.fromarray(np.array([[0, 0x0101, 0x8080, 0xFFFF]], np.uint16))
    assert pixels(file_of(grey))[0, :, 1].tolist() == [0, 1, 128, 255]
    assert pixels(file_of(grey, transparency=0x0101))[0, :, 1].tolist() == [0, 255, 128, 255]


@pytest.mark.parametrize(
    "url",
    [
        BASE64,
        f"data:image/jpeg;base64,{BASE64}",
        f" DATA:;charset=utf-8;BASE64, {BASE64.rstrip('=')}\n",
        f"data:image/png;base64,{base64.encodebytes(PNG).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(PNG).decode()}",
        f"data:image/png;base64,{quote(BASE64, safe='')}",
        f"data:image/png,{quote(PNG)}",
        f"data:image/jpeg;base64,{data_url(PNG)}",
    ],
    ids=range(8),
)
def test_data_urls_as_clients_write_them(url):
    assert np.array_equal(pixels(url), np.asarray(noise(21, 10)))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "is empty"),
        ("data:image/png;base64,", "is empty"),
        (f"data:image/png;base64,{base64.b64encode(PNG)}", "base64 is not valid"),
        ("cat.png", "reads no files"),
        ("file:///cat.png", "reads no files"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is a HEIC picture"),
        (b"<svg/>", "is not a JPEG, PNG"),
        (file_of(noise(8, 8), "EPS"), "is not a JPEG, PNG"),
        (PNG[:200], "corrupt or cut short"),
        (file_of(noise(64, 64), "JPEG")[:1500], "corrupt or cut short"),
        (claiming(9000, 9000), "67108864 pixels: it is 9000 by 9000"),
        (claiming(2**20, 2**20), "67108864 pixels"),
        (claiming(2010, 10), "over 200 times the other"),
    ],
    ids=range(13),
)
def test_a_bad_picture_is_refused_with_the_cause(source, cause):
    with pytest.raises(InvalidRequestError, match=f"^here .*{cause}"):
        pixels(source)


def test_measuring_decodes_nothing():
    assert measure(None, [("here", claiming(8000, 6000))]) == [(6000, 8000)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_is_read_or_refused(kind):
    draw, whole, refusals = random.Random(0), file_of(noise(12, 9), kind), 0
    for _ in range(40):
        data = bytearray(whole[: draw.choice([len(whole), draw.randrange(1, len(whole))])])
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        try:
            assert pixels(bytes(data)).size
        except InvalidRequestError:
            refusals += 1
    assert refusals
