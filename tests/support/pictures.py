"""Small pictures, and their files."""

import io

import numpy as np
from PIL import Image


def noise(seed=0, channels=3, size=(24, 16)):
    return np.random.default_rng(seed).integers(0, 256, (size[1], size[0], channels), np.uint8)


def file_of(picture, format="PNG", **options):
    file = io.BytesIO()
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(file, format, **options)
    return file.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags
