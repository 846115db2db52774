"""The forms of a cell, and pictures in memory."""

import base64
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from rayform.actors.engine.images.decoding import decode
from rayform.jobs.media import ahead, pictures
from rayform.jobs.media import reader as reader_module
from rayform.params import media
from tests.jobs.documents.support import scanned
from tests.jobs.media.support import DATA_URL, PNG, reader
from tests.support.pictures import exif, file_of, noise


def arrives_as(image):
    [data] = reader().read(image)
    [page] = decode(data)
    return np.asarray(page)


def test_every_form_of_a_cell_gives_the_same_bytes(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    forms = [
        *(PNG, bytearray(PNG), io.BytesIO(PNG), pa.scalar(PNG), "a.png", tmp_path / "a.png", DATA_URL),
        *({"bytes": PNG, "path": "gone.png"}, {"bytes": None, "path": "a.png"}, {"url": DATA_URL, "detail": "low"}),
        f"data:;base64,{base64.encodebytes(PNG).decode()}",
        f"DATA:image/png;BASE64,{base64.urlsafe_b64encode(PNG).decode().rstrip('=')}",
        f"data:image/png,{quote(PNG)}",
        base64.encodebytes(PNG).decode(),
    ]
    read = pickle.loads(pickle.dumps(reader(tmp_path))).read
    assert [read(form) for form in forms] == [[PNG]] * len(forms)
    assert read(forms) == [PNG] * len(forms)
    for two in (
        pa.scalar([PNG, PNG]),
        np.array([PNG, "a.png"], object),
        {"bytes": [PNG, None], "path": [None, "a.png"]},
    ):
        assert read(two) == [PNG, PNG]
    assert read([]) == []


def test_a_pdf_stands_for_its_pages(tmp_path):
    (tmp_path / "scan.pdf").write_bytes(scanned("red", "blue"))
    first, *pages = reader(tmp_path).read([PNG, "scan.pdf"])
    assert first == PNG
    assert [decode(page)[0].getpixel((99, 99)) for page in pages] == [(255, 0, 0), (0, 0, 255)]
    with pytest.raises(ValueError, match="image 2 of 2: it is damaged"):
        reader().read([PNG, b"%PDF-1.7"])


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        *((null, "^the image is null$") for null in (None, float("nan"), pd.NA, {"bytes": None, "path": None})),
        ([PNG, None], "^image 2 of 2: the image is null$"),
        (" ", "is empty"),
        (7, "must be bytes, a path, a URL or a PIL image, got 7"),
        ("data:image/png;base64,é!", "not valid base64"),
        ("data:image/png", "no comma"),
        ([PNG] * 4, "there are 4 images or pages, but limit_mm_per_prompt allows 3"),
        (PNG * 3, "the image is larger than the limit"),
        ([PNG] * 3, "together are larger than the limit"),
        (np.zeros((4, 4, 3)), "must be uint8"),
        (Image.new("RGB", (0, 3)), "0 x 3 pixels"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else type(value).__name__,
)
def test_a_bad_cell_names_its_cause(monkeypatch, cell, message):
    monkeypatch.setattr(media, "MAX_FILE_BYTES", 2 * len(PNG))
    monkeypatch.setattr(media, "MAX_REQUEST_BYTES", 2 * len(PNG))
    with pytest.raises(ValueError, match=message):
        reader(limit_mm_per_prompt={"image": 3}).read(cell)


@pytest.mark.parametrize("max_raw_pixels", [0, pictures.MAX_RAW_PIXELS])
@pytest.mark.parametrize(
    "data",
    [
        *(file_of(noise(), format, exif=exif(6)) for format in ("PNG", "JPEG", "WEBP", "TIFF")),
        file_of(noise(channels=4)),
        file_of(Image.fromarray(noise()).quantize(4), transparency=1),
        file_of(Image.fromarray(noise()).convert("CMYK"), "JPEG"),
        file_of(noise()[..., 0].astype(np.uint16) * 257),
    ],
    ids=["png", "jpeg", "webp", "tiff", "alpha", "palette", "cmyk", "deep"],
)
def test_a_pil_image_gives_the_pixels_of_its_file_and_is_not_changed(monkeypatch, data, max_raw_pixels):
    monkeypatch.setattr(pictures, "MAX_RAW_PIXELS", max_raw_pixels)
    opened, loaded = Image.open(io.BytesIO(data)), Image.open(io.BytesIO(data))
    before = np.array(loaded)
    for image in (opened, loaded, loaded.copy()):
        assert np.array_equal(arrives_as(image), decode(data)[0])
        assert np.array_equal(image, before)


def test_an_image_that_was_only_opened_travels_as_its_file_unless_it_was_changed():
    data = file_of(noise(), "JPEG", exif=exif(6))
    plain, turned, drafted = (Image.open(io.BytesIO(data)) for _ in range(3))
    assert reader().read(plain) == [data] and plain.tile
    turned.getexif()[274] = 1
    drafted.draft("RGB", (12, 8))
    assert (arrives_as(turned).shape, arrives_as(drafted).shape) == ((16, 24, 3), (12, 8, 3))


def test_a_pil_image_is_the_frame_that_it_stands_at():
    image = Image.open(io.BytesIO(file_of(noise(), "TIFF", save_all=True, append_images=[Image.fromarray(noise(1))])))
    for page in (0, 1):
        image.seek(page)
        assert np.array_equal(arrives_as(image), noise(page))


def test_a_closed_image_says_so(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    with Image.open(tmp_path / "a.png") as image:
        pass
    with pytest.raises(ValueError, match="closed before"):
        reader().read(image)


def test_arrays_have_their_channels_last_or_first():
    for array in (noise(), noise().transpose(2, 0, 1)):
        assert np.array_equal(arrives_as(array), noise())


def test_an_image_that_threads_share_is_encoded_once_and_few_are_kept(monkeypatch):
    encoded = []
    monkeypatch.setattr(reader_module, "encode", lambda image: encoded.append(image) or pictures.encode(image))
    read, images = reader().read, [Image.fromarray(noise(seed)) for seed in range(3)]
    with ThreadPoolExecutor(8) as pool:
        assert len({data for [data] in pool.map(read, images[:2] * 50)}) == len(encoded) == 2
    monkeypatch.setattr(reader_module, "RECENT_BYTES", 1)
    read([images[2], images[2], images[0]])
    assert len(encoded) == 4


@pytest.mark.parametrize(("nbytes", "most_ahead"), [(1, 2 * ahead.MAX_THREADS), (ahead.AHEAD_BYTES, 4)])
def test_reading_ahead_keeps_the_order_and_is_bounded_by_bytes(nbytes, most_ahead):
    taken = []
    results = ahead.read_ahead(str, (taken.append(item) or item for item in range(100)), lambda _: nbytes)
    seen = [(result, len(taken) - index) for index, result in enumerate(results)]
    assert [result for result, _ in seen] == [str(item) for item in range(100)]
    assert max(distance for _, distance in seen) == most_ahead


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF"])
def test_base64_needs_no_prefix(tmp_path, kind):
    Image.new("RGB", (2, 2)).save(file := io.BytesIO(), kind)
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        assert reader(tmp_path).read(encode(file.getvalue()).decode()) == [file.getvalue()]
    (tmp_path / "R0lGODlh").write_bytes(PNG)
    assert reader(tmp_path).read("R0lGODlh") == [PNG]
