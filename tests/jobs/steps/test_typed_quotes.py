"""Quoted dates and numbers, and decimals, on their way into a job's columns."""

import datetime
import json
from decimal import Decimal
from typing import Annotated

import pyarrow as pa
import pytest
from pydantic import BaseModel, Field, create_model

from rayform import InputError, Quoted, StructuredOutputsParams
from rayform.jobs.cli.check import report
from rayform.jobs.steps.example_answers import AnswerSpeller
from rayform.jobs.steps.instructions import instruction_of
from rayform.jobs.steps.parsed_schema import parsed_type, parsed_types
from rayform.jobs.steps.stored_types import as_stored
from tests.jobs.runner.support import Engines, run_here  # noqa: F401
from tests.jobs.steps.test_answering import Scripted, answered, one_tokenizer  # noqa: F401
from tests.jobs.support import output, plan, write_input


class Bill(BaseModel):
    day: Quoted[datetime.date] | None
    amounts: list[Annotated[Quoted[Decimal], Field(decimal_places=2)]]
    count: Quoted[int] | None = None


class Dated(BaseModel):
    day: datetime.date


def params(locale="de"):
    return {"structured_outputs": {"json": Bill, "locale": locale}}


def schema_of(kind):
    return StructuredOutputsParams(json=create_model("Row", x=(kind, ...))).schema()


def test_the_column_has_every_digit_of_the_values():
    answer = {"day": "3 März 2031", "amounts": ["12.345.678.901.234.567,89", "(7)"], "count": "1.480"}
    [row] = answered(
        ["3 März 2031: 1.480 Stück, 12.345.678.901.234.567,89 (7)"], lambda _: answer, sampling_params=params()
    )
    assert json.loads(row["generated_text"]) == answer
    amounts = [Decimal("12345678901234567.89"), -7]
    assert row["parsed"] == {"day": datetime.date(2031, 3, 3), "amounts": amounts, "count": 1480}


def test_chunks_merge_their_spellings_and_give_values():
    answers = {"Erst": {"day": None, "amounts": ["9,5"]}, "Dann": {"day": "03.04.31", "amounts": ["1.480"]}}
    text = "Erst kostet es 9,5 Euro, mehr nicht.\n\nDann 1.480 am 03.04.31."
    [row] = answered([text], lambda chunk: answers[chunk[:4]], sampling_params=params(), chunk_tokens=22)
    assert len(row["chunks"]) == 2
    assert row["parsed"] == {"day": datetime.date(2031, 4, 3), "amounts": [Decimal("9.5"), 1480], "count": None}
    assert [text[span["start"] : span["end"]] for span in row["spans"]] == ["03.04.31", "9,5", "1.480"]


@pytest.mark.parametrize(
    "answer",
    [
        Bill(day=datetime.date(2031, 3, 3), amounts=[Decimal("1480.00")], count=2),
        {"count": 2, "day": datetime.date(2031, 3, 3), "amounts": [1480]},
        '{"day": "3 März 2031", "amounts": ["1.480,00"], "count": "2"}',
    ],
)
def test_an_example_shows_its_values_as_its_source_spells_them(answer):
    speller = AnswerSpeller(StructuredOutputsParams(json=Bill, locale="de"))
    spelled = speller.spell(answer, "2 Stück am 3 März 2031: 1.480,00")
    assert spelled == '{"day": "3 März 2031", "amounts": ["1.480,00"], "count": "2"}'
    with pytest.raises(InputError, match=r"#/day: '.*' is not a date as the source spells it"):
        speller.spell(answer, "2 Stück am 4 März 2031: 1.480,00")


def test_a_retry_may_bring_the_locale_that_the_rows_lacked(run_here, tmp_path):  # noqa: F811
    class Copying(Scripted, Engines):
        def __init__(self):
            super().__init__(lambda text: {"day": text, "amounts": []})

    write_input(tmp_path / "in", {"text": ["25/05/2031", "03/04/2031"]})
    run_here(params=params(None), engines=Copying())
    assert [error and "set locale" in error for error in output(tmp_path)["error"].to_pylist()] == [None, True]
    run_here(params=params("en_US"), engines=Copying(), retry=True)
    days = [parsed["day"] for parsed in output(tmp_path)["parsed"].to_pylist()]
    assert days == [datetime.date(2031, 5, 25), datetime.date(2031, 3, 4)]
    with pytest.raises(InputError, match="locale"):
        run_here(params=params("en_US"), engines=Copying())


def decimal(**limits):
    return Annotated[Decimal, Field(**limits)]


@pytest.mark.parametrize(
    ("kind", "arrow"),
    [
        (decimal(decimal_places=2), pa.decimal128(38, 2)),
        (decimal(decimal_places=2, max_digits=8) | None, pa.decimal128(8, 2)),
        (decimal(decimal_places=1, max_digits=8) | decimal(decimal_places=3, max_digits=4), pa.decimal128(10, 3)),
        (Annotated[Quoted[Decimal], Field(decimal_places=0, max_digits=5)], pa.decimal128(5, 0)),
        (Quoted[Decimal], pa.float64()),
        (Decimal, pa.string()),
        (decimal(decimal_places=2, max_digits=40), pa.string()),
    ],
)
def test_a_decimal_with_declared_places_is_a_decimal_column(kind, arrow):
    assert parsed_type(schema_of(kind)).arrow == pa.struct({"x": arrow})


def test_a_decimal_column_changes_no_value_and_an_older_folder_keeps_its_text():
    options = parsed_types(schema_of(decimal(decimal_places=2, max_digits=4)))
    new, old = as_stored(options, None), as_stored(options, pa.struct({"x": pa.string()}))
    assert new.from_text('{"x": "12.500"}') == new.from_text('{"x": 12.5}') == {"x": Decimal("12.50")}
    assert [old.from_text(text)["x"] for text in ('{"x": "12.5"}', '{"x": 12.5}')] == ['"12.5"', "12.5"]
    for misfit in ("0.125", "100", '"NaN"', '"ten"', "true"):
        with pytest.raises(InputError, match=r"parsed.x cannot hold .* as decimal128\(4, 2\)"):
            new.from_text(f'{{"x": {misfit}}}')


def test_the_shown_schema_says_how_to_write_a_date():
    plain, quoted = (instruction_of(StructuredOutputsParams(json=model)) for model in (Dated, Bill))
    assert "YYYY-MM-DD" in plain and "Copy" not in plain
    assert "YYYY-MM-DD" not in quoted and "exactly as the text spells it" in quoted and '"type": "number"' not in quoted


@pytest.mark.parametrize(
    ("model", "prompt", "is_suggested"),
    [(Dated, "{text}", True), (Dated, "{text} {id}", False), (Bill, "{text}", False)],
)
def test_check_suggests_a_quoted_date_when_the_job_has_a_source(model, prompt, is_suggested, tmp_path, caplog):
    write_input(tmp_path, {"id": [1], "text": ["on 25/05/2031"]})
    list(report(plan(tmp_path, prompt=prompt, sampling_params={"structured_outputs": {"json": model}})))
    assert ("Quoted[date]" in caplog.text) == is_suggested
