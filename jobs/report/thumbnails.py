"""Makes thumbnails of the images embedded in a cell. Images given by path or URL are never opened or fetched."""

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
    """Return thumbnails of a cell's first few images as data URLs, and text notes for those that are not shown."""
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
