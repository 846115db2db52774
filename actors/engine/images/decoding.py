"""Decodes image files into upright RGB images. Limits are checked on the headers, before any pixel is decoded."""

import contextlib
import io
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ....params import media
from ....params.errors import InputError

# Only these formats: some of Pillow's other readers are little tested, and its EPS reader starts Ghostscript.
FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF")

_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"BM", b"GIF8")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_THUMBNAIL_OR_MASK = 0b101  # Bits of a TIFF directory's NewSubfileType.
_WHITE_IS_ZERO = 0
_MAX_TIFF_DIRECTORIES = 4096


def decode(data: bytes) -> list[Image.Image]:
    """Decode a file into one image per TIFF page, or an animation's first frame. Raise InputError if it is bad."""
    check([data], _MAX_TIFF_DIRECTORIES)
    with _opened(data) as file:
        pictures = (upright_rgb(page) for page in _pages(file))
        # The next page would be decoded into the same memory.
        return [picture.copy() if picture is file and file.format == "TIFF" else picture for picture in pictures]


def check(files: Sequence[bytes], max_images: int) -> list[int]:
    """Return the page count of each of a request's files, from headers alone. Raise InputError past a limit."""
    media.check_count(len(files), max_images)
    counts, pixels = [], 0
    for data in files:
        with _opened(data) as file:
            sizes = [page.size for page in _pages(file)]
        for size in sizes:
            check_size(*size)
        counts.append(len(sizes))
        pixels += sum(width * height for width, height in sizes)
    media.check_count(sum(counts), max_images)
    if pixels > media.MAX_REQUEST_PIXELS:
        raise InputError(f"the {sum(counts)} pages have {pixels:,} pixels; the limit is {media.MAX_REQUEST_PIXELS:,}")
    return counts


def check_size(width: int, height: int) -> None:
    if not 0 < width * height <= media.MAX_PAGE_PIXELS:
        raise InputError(f"the image has {width} x {height} pixels; it must have 1 to {media.MAX_PAGE_PIXELS:,}")


def upright_rgb(image: Image.Image) -> Image.Image:
    """Return the image in RGB, turned upright and with transparency on white. It is not copied if unchanged."""
    image.load()  # Before the orientation is read: a TIFF turns itself as it loads.
    turn = _TURNS.get(orientation(image))
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        layer = image.convert({"La": "LA"}.get(image.mode, "RGBA")).convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if turn is not None:
        image = image.transpose(turn)
        image.info = {}  # Drop the EXIF, or a later reader would rotate the image again.
    return image


def orientation(image: Image.Image) -> int:
    """Return the EXIF orientation from the metadata read so far, or 1 (upright) if it is missing or damaged."""
    try:
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))  # A PNG's own method would load it.
    except Exception:
        return 1


@contextlib.contextmanager
def naming_damage() -> Iterator[None]:
    """Convert the many kinds of exception that Pillow raises on a bad file into InputError."""
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"the image has more pixels than the limit of {media.MAX_PAGE_PIXELS:,}") from None
    except UnidentifiedImageError:
        raise InputError("the image is damaged or cut off: its header cannot be read") from None
    except Exception as error:
        raise InputError(f"the image is damaged or cut off: {error or type(error).__name__}") from None


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    if not data:
        raise InputError("the image is empty")
    media.check_file_size(len(data))
    if not data.startswith(_SIGNATURES) and data[8:12] != b"WEBP":
        raise InputError(f"the image is not a PNG, JPEG, WebP, TIFF, BMP or GIF file: it starts with {data[:12]!r}")
    with naming_damage(), Image.open(io.BytesIO(data), formats=FORMATS) as file:
        yield file


def _pages(file: Image.Image) -> Iterator[Image.Image]:
    """Seek to each page in turn, and yield the same file object. Skips TIFF thumbnails and masks."""
    yield file
    if file.format != "TIFF":
        return
    for index in range(1, _MAX_TIFF_DIRECTORIES):
        try:
            file.seek(index)
        except EOFError:
            return
        if not file.getexif().get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK:
            yield file
    raise InputError(f"it lists {_MAX_TIFF_DIRECTORIES} pages or more")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a 16- or 32-bit image to 8-bit grey. Pillow's conversion clips at 255, which turns a scan white."""
    stored = np.asarray(image)
    values = np.nan_to_num(stored.astype(np.float32), copy=False, posinf=0, neginf=0)
    # 32-bit integers and floats have no standard white level, so take the first usual one that covers the values.
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    whites = {"I": (255, 65535), "F": (1, 255, 65535)}.get(image.mode, (2**bits - 1,))
    brightest = float(values.max())
    values *= 255 / next((white for white in whites if brightest <= white), brightest)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:  # Pillow inverts only up to 8 bits.
        np.subtract(255, values, out=values)
    grey = Image.fromarray(values.round(out=values).clip(0, 255, out=values).astype(np.uint8))
    if isinstance(transparent := image.info.get("transparency"), int):
        grey.paste(255, mask=Image.fromarray(stored == transparent))
    return grey
