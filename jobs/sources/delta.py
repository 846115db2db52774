"""A Delta table as an input. `deltalake` reads its log, which gives the files, partitions and deleted rows."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote

import numpy as np
import pyarrow as pa
from pyarrow import fs

from ...params.errors import InputError
from ..files.paths import is_uri
from ..files.uris import Uri
from .parquet import Parquet
from .table_formats import TableFormat

_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "v2Checkpoint", "vacuumProtocolCheck"}
_PHYSICAL_NAME = b"delta.columnMapping.physicalName"


class Delta(TableFormat):
    """The reader of Delta tables. It reads each data file as Parquet, since `deltalake`'s scan has no fixed order."""

    name = "a Delta table"
    library, extra = "deltalake", "delta"

    @classmethod
    def is_at(cls, filesystem: fs.FileSystem, path: str) -> bool:
        folders = path, f"{path}/_delta_log"  # In this order, since credentials may be good for one file only.
        return all(filesystem.get_file_info(each).type == fs.FileType.Directory for each in folders)

    def load(self, location: str, path: str) -> list[str]:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError

        uri, options = _uri_and_options(location, path, self.filesystem)
        try:
            table = DeltaTable(uri, self.options.input_version, options)
            if unknown := set(table.protocol().reader_features or ()) - _FEATURES:
                raise InputError(f"it has the table feature {', '.join(sorted(unknown))}, which cannot be read")
            self.version, self._schema = table.version(), pa.schema(table.schema().to_arrow())
            actions = pa.table(table.get_add_actions())
            vectors = pa.table(table.deletion_vectors())
        except DeltaError as error:
            raise InputError(str(error)) from None
        self._mapping = table.metadata().configuration.get("delta.columnMapping.mode", "none")
        paths = [_path_of(name, path) for name in actions["path"].to_pylist()]
        partitions = actions["partition"] if "partition" in actions.column_names else pa.nulls(len(paths))
        self._partitions = pa.table({"partition": partitions})
        self._places = {path: place for place, path in enumerate(paths)}
        root = table.table_uri.rstrip("/") + "/"
        self._deleted = {
            _path_of(name.removeprefix(root), path): np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False))
            for name, kept in zip(vectors["filepath"].to_pylist(), vectors["selection_vector"], strict=True)
        }
        if strays := self._deleted.keys() - self._places:
            raise InputError(f"its deletionVectors name {min(strays)}, which is none of its files")
        return paths

    def scan(self, paths: Mapping[str, str]) -> tuple[list[int], pa.Schema]:
        self._parquet = Parquet(self.filesystem, self.options, self.columns)
        footers = self._parquet.footers(paths.values())
        if self._mapping == "id":
            for footer in footers:
                self._require_physical_names(footer.schema)
        deleted = (len(self._deleted.get(path, ())) for path in paths.values())
        return [footer.rows - count for footer, count in zip(footers, deleted, strict=True)], self._schema

    def tables(self, path: str) -> Iterator[pa.Table]:
        partition = self._partitions["partition"][self._places[path]]
        values = dict(partition.items()) if partition.is_valid else {}
        deleted, start = self._deleted.get(path, np.empty(0, np.int64)), 0
        for table in self._parquet.tables(path):
            kept = np.ones(len(table), bool)
            first, last = np.searchsorted(deleted, [start, start + len(table)])
            kept[deleted[first:last] - start] = False
            start += len(table)
            columns = [self._column(table, field, values.get(field.name)) for field in self._schema]
            yield pa.Table.from_arrays(columns, schema=self._schema).filter(kept)

    def _column(self, table: pa.Table, field: pa.Field, partition: pa.Scalar | None) -> pa.Array:
        if partition is not None:
            return pa.repeat(partition, len(table)).cast(field.type)
        stored = field if self._mapping == "none" else _physical(field)
        if stored.name not in table.column_names:
            return pa.nulls(len(table), field.type)
        return table[stored.name].combine_chunks().cast(stored.type).view(field.type)

    def _require_physical_names(self, stored: pa.Schema) -> None:
        """Refuse a file whose columns match the table's only by field id, as after a conversion from Iceberg."""
        names = {field.metadata[b"delta.columnMapping.id"]: _physical(field).name for field in self._schema}
        ids = {field.name: (field.metadata or {}).get(b"PARQUET:field_id") for field in stored}
        if any(names.get(number, name) != name for name, number in ids.items()):
            raise InputError("the Delta table has the table feature columnMapping by id alone, which cannot be read")


def _physical(field: pa.Field) -> pa.Field:
    """Return a field under the physical names that the data files use, which stay when a column is renamed."""
    kind = field.type
    if pa.types.is_struct(kind):
        kind = pa.struct(map(_physical, kind))
    elif pa.types.is_map(kind):
        kind = pa.map_(_physical(kind.key_field), _physical(kind.item_field))
    elif pa.types.is_list(kind):
        kind = pa.list_(_physical(kind.value_field))
    return field.with_type(kind).with_name((field.metadata or {}).get(_PHYSICAL_NAME, field.name))


def _path_of(uri: str, folder: str) -> str:
    """Return the path of a file that the log names by a relative or, in a shallow clone, an absolute URI."""
    if uri.startswith("file:"):
        return "/" + unquote(uri.removeprefix("file:").lstrip("/"))
    return unquote(uri.partition("://")[2]) if is_uri(uri) else f"{folder}/{unquote(uri)}"


def _uri_and_options(location: str, path: str, filesystem: fs.FileSystem) -> tuple[str, dict[str, Any]]:
    """Split a location into the URI and the storage options, such as S3 credentials, that `deltalake` takes."""
    if isinstance(filesystem, fs.LocalFileSystem):
        return path, {}
    uri = Uri.parse(location)
    if uri.scheme != "s3":
        return uri._replace(query="").encoded(), {}
    query = dict(parse_qsl(uri.query))
    key, _, secret = map(unquote, uri.user.removesuffix("@").partition(":"))
    options = {"aws_access_key_id": key, "aws_secret_access_key": secret, "aws_region": query.get("region")}
    if endpoint := query.get("endpoint_override"):
        endpoint = endpoint if is_uri(endpoint) else f"{query.get('scheme', 'https')}://{endpoint}"
        options |= {"aws_endpoint_url": endpoint, "aws_allow_http": str(endpoint.startswith("http:")).lower()}
    return uri._replace(user="", query="").encoded(), {name: value for name, value in options.items() if value}
