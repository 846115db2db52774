"""Chunks that disagree, with scripted answers in the engines' place and the real tokenizer."""

import json
import re

import pytest
from transformers import AutoTokenizer

from rayform.params.outputs import CompletionOutput, Logprob
from tests.jobs.steps.test_answering import QUOTE, Scripted, answered, in_chunks, one_tokenizer  # noqa: F401
from tests.jobs.support import MODEL

MAYBE = {"type": ["string", "null"], "x-quote": True}


def of(**fields):
    return {"type": "object", "properties": fields}


class Judging(Scripted):
    """In a second request it picks the option with `wanted`, or else the first. A `?` makes a character unlikely."""

    def __init__(self, script, wanted=None):
        super().__init__(script)
        self.wanted, self.second = wanted, []

    def _output(self, request):
        if (options := request.params.structured_outputs.choice) is None:
            output = super()._output(request)
            for sample in output.outputs if request.params.logprobs is not None else ():
                sample.token_ids = list(map(ord, sample.text))
                sample.logprobs = [{ord(each): Logprob(-(each == "?"), 1, each)} for each in sample.text]
            return output
        self.second.append(request)
        output, text = (
            super()._output(self.requests.pop()),
            next((each for each in options if self.wanted in each), options[0]),
        )
        output.outputs = [CompletionOutput(0, text, [0], finish_reason="stop", valid=True, parsed=text)]
        return output


def law(chunk):
    return {"law": next(iter(re.findall(r"Land\d+", chunk)), None)}


def clauses(count):
    return "".join(f"Clause {number} is about Land{number} and no other place.\n\n" for number in range(count))


def test_the_model_chooses_among_quotes_on_the_passages_around_them():
    text = "Nothing here at all.\n\n" + "Filler words. " * 30 + "\n\n" + clauses(2) + "Again Land0."
    client = Judging(law, wanted="Land1")
    params = {"structured_outputs": {"json": of(law=MAYBE)}, "max_tokens": 16}
    [row] = answered([text], client, sampling_params=params, chunk_tokens=16, show_schema=True)
    [second], [span] = client.second, row["spans"]
    assert (row["parsed"], text[span["start"] : span["end"]]) == ({"law": "Land1"}, "Land1")
    assert row["conflicts"] == [{"path": "/law", "candidates": ["Land0", "Land1"]}]
    assert second.params.structured_outputs.choice == ['{"law": "Land0"}', '{"law": "Land1"}']
    assert second.prompt.messages[0] == client.requests[0].prompt.messages[0]
    assert "Land1 and no other" in second.prompt.messages[1]["content"] and "Nothing" not in str(second.prompt)
    assert row["num_input_tokens"] == 10 * (len(row["chunks"]) + 1) and "logprobs" not in row


def test_any_number_of_candidates_fits_the_context_and_each_request_is_seeded():
    clients, tokenizer = [Judging(law, wanted='Land37"') for _ in range(2)], AutoTokenizer.from_pretrained(MODEL)
    for client in clients:
        [row] = answered([clauses(60)], client, of(law=MAYBE), chunk_tokens=16)
        assert (row["parsed"], len(row["conflicts"][0]["candidates"])) == ({"law": "Land37"}, 60)
    chats = [request.prompt.messages for request in clients[0].second]
    assert max(map(len, tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"])) < 256
    assert clients[0].second == clients[1].second


def test_an_object_never_mixes_the_values_of_chunks_that_conflict():
    signer = of(name=MAYBE, title={"type": ["string", "null"]}, notes={"type": "array", "items": {"type": "integer"}})
    answers = {
        "Ann": {"name": "Ann", "title": "chair", "notes": [1]},
        "Bob signs": {"name": "Bob", "title": None, "notes": [2]},
        "Bob is": {"name": "Bob", "title": "clerk", "notes": []},
    }
    text = "Ann signs it.\n\nBob signs it.\n\nBob is a clerk."
    client = Judging(lambda chunk: {"signer": next(answers[key] for key in answers if chunk.startswith(key))}, "Bob")
    [row] = answered([text], client, of(signer=signer), chunk_tokens=7)
    assert row["parsed"] == {"signer": {"name": "Bob", "title": "clerk", "notes": [1, 2]}}
    assert [(each["path"], len(each["candidates"])) for each in row["conflicts"]] == [("/signer", 2)]


def test_two_spellings_of_one_date_are_no_conflict():
    day = {"type": "string", "format": "date", "x-quote": True}
    client = Judging(lambda chunk: {"day": re.search("On (.*)\\.", chunk)[1]})
    [row] = answered(["On 25/05/2031.\n\nOn 25 May 2031."], client, of(day=day), chunk_tokens=16)
    assert (str(row["parsed"]["day"]), row["conflicts"], client.second) == ("2031-05-25", [], [])


def test_fields_without_quotes_take_the_likeliest_value_and_booleans_any_true():
    text = {"type": ["string", "null"]}
    flag = {"type": "boolean"}
    schema = of(a=text, b=text, kept=text | {"x-merge": "first"}, any=flag, all=flag | {"x-merge": "all"}, same=text)
    answers = [
        {"a": "x??", "b": "p", "kept": "m??", "any": False, "all": True, "same": None},
        {"a": "y", "b": "q????", "kept": "n", "any": True, "all": False, "same": "s"},
    ]
    client = Judging(lambda chunk: answers[int(chunk[5])])
    [row] = answered(["Part 0.\n\nPart 1."], client, schema, chunk_tokens=6)
    assert row["parsed"] == {"a": "y", "b": "p", "kept": "m??", "any": True, "all": False, "same": "s"}
    assert [each["path"] for each in row["conflicts"]] == ["/a", "/b", "/kept", "/any", "/all"]
    assert (json.loads(row["generated_text"]), client.second) == (row["parsed"], [])


def test_a_second_request_that_fails_fails_its_row():
    client = Judging(law, wanted="")
    first = client._output

    def failing(request):
        output = first(request)
        if request.params.structured_outputs.choice:
            output.outputs = [CompletionOutput(0, "", [], finish_reason="error", error="it died")]
        return output

    client._output = failing
    rows = answered([clauses(2), clauses(1)], client, of(law=MAYBE), chunk_tokens=16)
    assert [row["error"] for row in rows] == ["the request about the chunks' conflict: it died", None]


@pytest.mark.parametrize("field", [QUOTE | {"x-merge": "all"}, {"type": "boolean", "x-merge": "last"}])
def test_an_unknown_rule_is_refused(field):
    with pytest.raises(ValueError, match="x-merge at #/properties/a must be"):
        in_chunks([{}], of(a=field))
