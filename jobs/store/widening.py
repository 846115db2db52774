"""Widens an output's all-null columns and fields to the types that an append brings, and rewrites its files."""

from contextlib import suppress

import msgspec
import pyarrow as pa

from ..steps.stored_types import conformed, is_castable
from . import parts
from .folder import OutputFolder
from .manifest import Manifest
from .migrations import with_adopted_stamp
from .summary import Summary


def widened(stored: pa.Schema, new: pa.Schema, folder: OutputFolder) -> pa.Schema:
    """Return the input columns of an output, with the types of `new` wherever they hold only nulls."""
    fields = []
    for field in stored:
        kind = new.field(field.name).type if field.name in new.names else field.type
        field = field.with_type(_filled(field.type, kind))
        # pandas stores a column without values as floats.
        fields.append(
            field.with_type(kind) if not is_castable(kind, field.type) and _is_empty(folder, field) else field
        )
    return pa.schema(fields, stored.metadata)


def rewrite_parts(folder: OutputFolder, manifest: Manifest) -> None:
    """Rewrite each output file to the manifest's `new_schema`, if set. If interrupted, the next run continues."""
    if manifest.new_schema is None:
        return
    schema = pa.ipc.read_schema(pa.py_buffer(manifest.new_schema))
    folder.mark_changing()
    for name in map(parts.part_name, sorted(folder.finished_shards())):
        with suppress(parts.DamagedPart, FileNotFoundError):  # The audit handles those files.
            _rewrite(folder, manifest, name, schema)
    manifest.new_schema = None
    folder.write_manifest(manifest)


def _rewrite(folder: OutputFolder, manifest: Manifest, name: str, wider: pa.Schema) -> None:
    footer, prefix = with_adopted_stamp(folder.footer(name), manifest), manifest.prefix
    schema = pa.schema(wider, footer.schema.metadata)
    if footer.stamp is None or footer.stamp.output != manifest.id or footer.schema == schema:
        return
    hashed_as = footer.stamp.digest_schema(footer.schema, prefix).remove_metadata().serialize().to_pybytes()
    stamp = msgspec.structs.replace(
        footer.stamp, summary=Summary(reused_rows=footer.stamp.summary.reused_rows), hashed_as=hashed_as
    )
    with folder.open(name) as old:
        tables = (conformed(table, schema) for table in parts.row_groups(old))
        folder.commit(name, lambda file: parts.write(file, tables, schema, stamp, prefix))


def _filled(stored: pa.DataType, new: pa.DataType) -> pa.DataType:
    if pa.types.is_null(stored):
        return new
    if pa.types.is_struct(stored) and pa.types.is_struct(new):
        kinds = {field.name: field.type for field in new}
        return pa.struct(each.with_type(_filled(each.type, kinds.get(each.name, each.type))) for each in stored)
    if pa.types.is_map(stored) and pa.types.is_map(new):
        return pa.map_(stored.key_field, stored.item_field.with_type(_filled(stored.item_type, new.item_type)))
    if isinstance(stored, pa.ListType | pa.LargeListType) and isinstance(new, pa.ListType | pa.LargeListType):
        item = stored.value_field.with_type(_filled(stored.value_type, new.value_type))
        return pa.large_list(item) if pa.types.is_large_list(stored) else pa.list_(item)
    return stored


def _is_empty(folder: OutputFolder, field: pa.Field) -> bool:
    for name in map(parts.part_name, folder.finished_shards()):
        with suppress(parts.DamagedPart), folder.open(name) as file:
            if any(table[0].null_count < len(table) for table in parts.row_groups(file, [field.name])):
                return False
    return True
