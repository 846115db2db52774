"""Conversations as real libraries store them are those that were written by hand, in `LLM.chat` and in a job."""

import io
import json

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest

from rayform.jobs.api.llm_arguments import read_conversations
from rayform.jobs.steps.conversations import read_conversation
from tests.jobs.steps.support import error_of, requests_of


def calls(*arguments):
    made = [{"type": "function", "function": {"name": "tide", "arguments": each}} for each in arguments]
    return [{"role": "user", "content": "When?"}, {"role": "assistant", "tool_calls": made}]


PLAIN = [
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "{1}"}],
    [{"role": "user", "content": "7"}],
]
PARTS = [[{"role": "user", "content": [{"type": "text", "text": text} for text in texts]}] for texts in ("ab", "c")]
CALLS = [calls({"port": "Brest"}, {"days": 3, "depths": [1.5, 2.5]}), calls({"port": "Cork"})]
MIXED = [PLAIN[0], PARTS[0]]
TEXT = datasets.Value("string")


def of_dataset(chats, feature):
    return datasets.Dataset.from_dict({"chat": chats}, datasets.Features({"chat": feature})).data.table["chat"]


def as_columns(chat):
    return {field: [message[field] for message in chat] for field in ("role", "content")}


STORED = {
    "structs": (PLAIN, pa.array(PLAIN)),
    "parts": (PARTS, pa.array(PARTS)),
    "tool calls": (CALLS, pa.array(CALLS)),
    "by polars": (CALLS, pl.DataFrame({"chat": pa.array(CALLS)}).to_arrow()["chat"]),
    "maps": (PLAIN, pa.array(PLAIN, pa.list_(pa.map_(pa.string(), pa.string())))),
    "dict of lists": (
        PLAIN,
        of_dataset(list(map(as_columns, PLAIN)), datasets.Sequence({"role": TEXT, "content": TEXT})),
    ),
    "JSON text": (MIXED, pa.array(map(json.dumps, MIXED))),
    "JSON messages": (MIXED, of_dataset(MIXED, datasets.List(datasets.Json()))),
}
READERS = {
    "pandas": lambda path: pd.read_parquet(path)["chat"],
    "pandas on arrow": lambda path: pd.read_parquet(path, dtype_backend="pyarrow")["chat"],
    "polars": lambda path: pl.read_parquet(path)["chat"],
    "arrow": lambda path: pq.read_table(path)["chat"],
}


def messages_of(chats):
    """As JSON, in which 3 is not 3.0 and nothing of numpy's can be written."""
    prompts = read_conversations(chats, {}, {}).prompts
    return json.dumps([prompt.messages for prompt in prompts], sort_keys=True)


def in_a_job(column):
    table = pa.table({"chat": column})
    rows = requests_of(table, {"messages_column": "chat"})
    return [error_of(row) or row.prompt.messages for row in rows]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("shape", STORED)
def test_a_column_a_list_of_its_cells_and_one_cell(tmp_path, shape, reader):
    chats, column = STORED[shape]
    pq.write_table(pa.table({"chat": column}), tmp_path / "chats.parquet")
    read = READERS[reader](tmp_path / "chats.parquet")
    assert messages_of(read) == json.dumps(chats, sort_keys=True)
    if reader != "pandas on arrow":  # Its cells are plain lists, in which a null counts as written by hand.
        assert messages_of(list(read)) == json.dumps(chats, sort_keys=True)
    if reader != "pandas on arrow" and shape != "JSON text":
        assert messages_of(read[0]) == json.dumps(chats[:1], sort_keys=True)


@pytest.mark.parametrize("form", [None, "numpy", "pandas"])
@pytest.mark.parametrize("shape", ["parts", "tool calls", "dict of lists"])
def test_a_column_of_a_dataset(shape, form):
    chats, column = STORED[shape]
    dataset = datasets.Dataset(pa.table({"chat": column})).with_format(form)
    assert messages_of(dataset["chat"]) == json.dumps(chats, sort_keys=True)


@pytest.mark.parametrize("shape", STORED)
def test_a_job_reads_the_same(shape):
    chats, column = STORED[shape]
    assert in_a_job(column) == chats


def test_fields_that_are_stored_as_json():
    assert in_a_job(of_dataset(MIXED, datasets.List({"role": TEXT, "content": datasets.Json()}))) == MIXED
    user, assistant = chat = calls({"port": None})
    assert in_a_job([[user, assistant | {"tool_calls": json.dumps(assistant["tool_calls"])}]]) == [chat]


def test_lists_of_different_lengths_fail_their_row():
    [error] = in_a_job([{"role": ["user"], "content": ["a", "b"]}])
    assert error == "column 'chat': the lists role, content differ in length"


def test_what_was_written_by_hand_stays_as_it_is():
    class Reply(pydantic.BaseModel):
        role: str
        content: str
        refusal: str | None = None

    chat = calls({"port": None, "depth": 2.0})
    expected = [[*chat, {"role": "assistant", "content": "Noon."}]]
    assert messages_of([*chat, Reply(role="assistant", content="Noon.")]) == json.dumps(expected, sort_keys=True)


@pytest.mark.parametrize(
    "image", [bytearray(b"ab"), memoryview(b"ab"), io.BytesIO(b"ab"), np.zeros((2, 2, 3), "uint8")]
)
def test_an_image_is_not_taken_for_a_list(image):
    [message] = read_conversation([{"role": "user", "content": [{"type": "image", "image": image}]}], stored=False)
    assert message["content"][0]["image"] is image
