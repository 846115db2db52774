"""Image files as an input: each file is one row, with its `path` relative to the input's folder."""

from collections.abc import Iterator, Mapping

import pyarrow as pa

from .base import PATH_COLUMN, Format


class ImageFiles(Format):
    name = "images"
    suffixes = "png|jpe?g|jfif|webp|tiff?|bmp|gif"
    rank = 30
    image_columns = (PATH_COLUMN,)

    @classmethod
    def is_opaque(cls, path: str) -> bool:
        return True

    def scan(self, paths: Mapping[str, str]) -> tuple[list[int], pa.Schema]:
        self._names = {path: name for name, path in paths.items()}
        return [1] * len(paths), pa.schema({PATH_COLUMN: pa.string()})

    def tables(self, path: str) -> Iterator[pa.Table]:
        yield pa.table({PATH_COLUMN: [self._names[path]]})
