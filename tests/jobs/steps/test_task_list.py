"""A step inherits the job's constraint and its options, unless it replaces them or sets them to null."""

import pytest

from rayform import StructuredOutputsParams
from rayform.jobs.steps.task_list import read_tasks
from tests.jobs.support import MODEL


@pytest.mark.parametrize("spelling", ["structured_outputs", "guided_decoding"])
@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, {"json_object": True, "whitespace_pattern": " ?"}),
        ({"structured_outputs": None}, None),
        ({"guided_decoding": None}, None),
        ({"structured_outputs": {"whitespace_pattern": None}}, {"json_object": True}),
        ({"structured_outputs": None, "guided_decoding": {"regex": "a"}}, {"regex": "a"}),
        ({"structured_outputs": {"regex": "a"}, "guided_decoding": None}, {"regex": "a"}),
    ],
)
def test_a_null_drops_only_the_default(spelling, own, expected):
    default = {spelling: {"json_object": True, "whitespace_pattern": " ?"}}
    steps = {"only": {"sampling_params": own}}
    tasks = read_tasks({"model": MODEL, "prompt": "{text}", "sampling_params": default, "steps": steps})
    assert tasks.first.constraint == (expected and StructuredOutputsParams(**expected))
