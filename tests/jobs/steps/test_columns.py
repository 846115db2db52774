import pyarrow as pa
import pytest

from rayform import CompletionOutput, RequestOutput
from tests.jobs.steps.support import answer_table
from tests.jobs.store.test_folder import Fixed

COUNT = {"json": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}}


@pytest.mark.parametrize(
    ("constraint", "stop", "include_stop", "text", "value"),
    [
        (COUNT, "}", False, '{"n": 1', {"n": 1}),
        (COUNT, "}", True, '{"n": 1}', {"n": 1}),
        ({"json": {"type": "integer"}}, "0", True, "10", 1),
        ({"json": {"type": "integer", "minimum": 10}}, "0", False, "1", 10),
        ({"choice": ["yes.", "no."]}, ".", False, "yes", "yes."),
    ],
)
def test_parsed_is_the_value_that_was_validated_with_its_stop_string_or_without(
    constraint, stop, include_stop, text, value
):
    params = {"stop": [stop], "include_stop_str_in_output": include_stop, "structured_outputs": constraint}
    sample = CompletionOutput(0, text, [1], finish_reason="stop", stop_reason=stop, valid=True, parsed=value)
    output = RequestOutput("0", "a", [1], [sample], finished=True)
    table = answer_table(Fixed(outputs=[output]), pa.table({"x": ["a"]}), prompt="{x}", sampling_params=params)
    assert table.select(["generated_text", "parsed", "valid"]).to_pylist() == [
        {"generated_text": text, "parsed": value, "valid": True}
    ]
