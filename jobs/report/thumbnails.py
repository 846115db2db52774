"""Small copies of the images that a cell holds. Nothing is opened or fetched for one that it only names."""

import base64
import io
import re
from typing import Any

from ...actors.engine.images import decoding
from ...params.config import EngineConfig
from ..media.reader import MediaReader, listed

SIZE = (440, 440)
SHOWN_IMAGES = 3


def thumbnails(value: Any) -> tuple[list[str], list[str]]:
    """Data URLs, and words for the images that have none."""
    urls, notes = [], []
    images = listed(value)
    for image in images[:SHOWN_IMAGES]:
        if isinstance(image, dict):
            image = next((image[key] for key in ("bytes", "path", "url") if image.get(key) is not None), None)
        if isinstance(image, str) and not re.match(r"\s*data:", image, re.IGNORECASE):
            notes.append(image)
            continue
        try:
            urls.append(_thumbnail(image))
        except ValueError as error:
            notes.append(f"({error})")
    return urls, notes + [f"and {len(images) - SHOWN_IMAGES:,} more"] * (len(images) > SHOWN_IMAGES)


def _thumbnail(image: Any) -> str:
    [content] = MediaReader(EngineConfig(model="none")).read(image)
    picture, file = decoding.decode(content)[0], io.BytesIO()
    picture.thumbnail(SIZE)
    picture.save(file, "JPEG", quality=75)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
