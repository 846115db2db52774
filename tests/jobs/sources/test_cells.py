import pyarrow as pa
import pytest

from rayform.jobs.sources.cells import MAX_CELL_BYTES, require_small

CATEGORY = pa.dictionary(pa.int32(), pa.string())


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        *(
            (kind, str)
            for kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), CATEGORY, pa.json_())
        ),
        *((pa.list_(kind), lambda text: ["", text]) for kind in (pa.string(), pa.string_view(), CATEGORY)),
        (pa.large_list(pa.struct({"content": pa.string()})), lambda text: [{"content": text}]),
        (pa.struct({"a": pa.int8(), "b": pa.string()}), lambda text: {"a": 1, "b": text}),
        (pa.map_(pa.string(), pa.string()), lambda text: {"a": text}),
    ],
    ids=lambda value: str(value) if isinstance(value, pa.DataType) else "",
)
def test_only_the_large_cell_of_a_column_is_refused(kind, wrap):
    small, large, null = pa.array([wrap("a"), wrap("a" * (MAX_CELL_BYTES + 1)), None], kind)
    require_small("text", small)
    require_small("text", null)
    with pytest.raises(
        ValueError, match=r"column 'text' has a cell of 16,777,2\d\d bytes, and the limit is 16,777,216"
    ):
        require_small("text", large)
