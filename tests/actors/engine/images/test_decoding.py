"""Files as people have them, against the same pixels made with numpy."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, TiffImagePlugin

from rayform.actors.engine.images.decoding import check, decode
from rayform.params import media
from tests.support.pictures import exif, file_of, noise

PIXELS = noise()
STORED_AS = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.transpose(1, 0, 2),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(PIXELS, -1),
}


def pixels_of(data):
    pages = decode(data)
    assert {page.mode for page in pages} == {"RGB"}
    return np.stack([np.asarray(page) for page in pages]).astype(int)


def many(format, count=3, **options):
    first, *rest = (Image.fromarray(noise(seed)) for seed in range(count))
    return file_of(first, format, save_all=True, append_images=rest, **options)


def png_of_size(width, height):
    data = file_of(PIXELS)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF"])
def test_each_format_is_read(format):
    flat = np.full_like(PIXELS, (200, 40, 90))
    assert np.abs(pixels_of(file_of(flat, format)) - flat).max() <= 8  # Two of them are lossy.


@pytest.mark.parametrize("format", ["ICO", "PPM", "EPS", "TGA", "PCX", "PDF"])
def test_no_other_format_is_read(format):
    with pytest.raises(ValueError, match=r"^the image is not a PNG, JPEG, WebP, TIFF, BMP or GIF"):
        decode(file_of(PIXELS, format))


@pytest.mark.parametrize(
    ("format", "options"),
    [("PNG", {}), ("WEBP", {"lossless": True}), ("TIFF", {}), ("TIFF", {"compression": "tiff_lzw"})],
)
def test_every_orientation_comes_upright_once(format, options):
    for orientation, stored in STORED_AS.items():
        [page] = decode(file_of(stored, format, exif=exif(orientation), **options))
        assert np.array_equal(page, PIXELS), orientation
        assert page.getexif().get(274, 1) == 1


def test_a_photo_is_turned_and_damaged_exif_spoils_nothing():
    plain = pixels_of(file_of(PIXELS, "JPEG"))[0]
    assert np.array_equal(pixels_of(file_of(PIXELS, "JPEG", exif=exif(6)))[0], np.rot90(plain, -1))
    assert np.array_equal(pixels_of(file_of(PIXELS, exif=b"Exif\0\0nonsense"))[0], PIXELS)


@pytest.mark.parametrize("channels", [2, 4])
def test_alpha_is_flattened_on_white(channels):
    stored = noise(channels=channels)
    alpha = stored[..., -1:] / 255
    assert np.abs(pixels_of(file_of(stored)) - (stored[..., :-1] * alpha + 255 * (1 - alpha))).max() < 1


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_transparent_colour_of_a_palette_is_white(format):
    indices, colours = PIXELS[..., 0] % 4, np.array([[9, 9, 9], [200, 0, 0], [0, 200, 0], [0, 0, 200]], np.uint8)
    picture = Image.fromarray(indices)
    picture.putpalette(colours.tobytes())
    colours[2] = 255
    assert np.array_equal(pixels_of(file_of(picture, format, transparency=2))[0], colours[indices])


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_keeps_its_colours(format):
    assert np.abs(pixels_of(file_of(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), format)) - (255, 0, 0)).max() <= 2


@pytest.mark.parametrize(
    ("format", "dtype", "scale"),
    [("PNG", "<u2", 257), ("TIFF", "<u2", 257), ("TIFF", ">u2", 257), ("TIFF", "i4", 257), ("TIFF", "f4", 1 / 255)],
)
def test_deep_grey_is_scaled_and_not_clipped(format, dtype, scale):
    stored = (PIXELS[..., 0].astype(int) * scale).astype(dtype)
    assert (pixels_of(file_of(stored, format)) == PIXELS[..., :1]).all()


def test_deep_grey_keeps_its_transparent_value_and_its_polarity():
    stored = np.array([[0, 257 * 10, 257 * 20]], np.uint16)
    assert pixels_of(file_of(stored, transparency=2570))[0, 0, :, 0].tolist() == [0, 255, 20]
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    inverted = file_of(stored, "TIFF").replace(black_is_zero, white_is_zero)
    assert pixels_of(inverted)[0, 0, :, 0].tolist() == [255, 245, 235]


def test_a_tiff_gives_its_pages_each_by_its_own_tags_and_no_thumbnail():
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for pixels, tags in [(PIXELS, {}), (PIXELS[:4], {254: 1}), (STORED_AS[6], {274: 6}), (noise(1), {})]:
            Image.fromarray(pixels).save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
    assert np.array_equal(pixels_of(file.getvalue()), [PIXELS, PIXELS, noise(1)])
    assert check([file.getvalue(), file_of(PIXELS)], 4) == [3, 1]


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF", "MPO"])
def test_an_animation_gives_its_first_frame(format):
    [frame] = pixels_of(many(format, lossless=True))
    assert np.argmin([np.abs(frame - noise(seed)).mean() for seed in range(3)]) == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "data",
    [
        *(file_of(PIXELS, format) for format in ("PNG", "JPEG", "WEBP", "BMP", "GIF")),
        many("TIFF"),
        many("TIFF", compression="tiff_lzw"),
    ],
    ids=["png", "jpeg", "webp", "bmp", "gif", "tiff", "lzw"],
)
def test_a_file_that_is_cut_anywhere_fails_or_loses_nothing(data):
    whole = pixels_of(data)
    for end in range(12, len(data), 7):
        try:
            assert np.array_equal(pixels_of(data[:end]), whole), end
        except ValueError as error:
            assert str(error).startswith("the image is damaged or cut off: "), end


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_limits_are_checked_before_anything_is_decoded(monkeypatch):
    pages, large, bombs = (
        many("TIFF"),
        png_of_size(8000, 9000),
        [png_of_size(side, side) for side in (9000, 10**4, 10**5)],
    )
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    for bomb in bombs:
        with pytest.raises(ValueError, match=r"pixels.* 80,000,000"):
            decode(bomb)
    with pytest.raises(ValueError, match="6 pages have 432,000,000 pixels"):
        check([large] * 6, 999)
    with pytest.raises(ValueError, match="3 images or pages, but limit_mm_per_prompt allows 2"):
        check([pages], 2)
    with pytest.raises(ValueError, match=r"^the image is empty$"):
        decode(b"")
    monkeypatch.setattr(media, "MAX_FILE_BYTES", len(pages) - 1)
    with pytest.raises(ValueError, match="larger than the limit"):
        decode(pages)
