"""Chunks, merging and calibration, with scripted answers in the engines' place and the real tokenizer."""

import json
import random
import re
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pytest
from transformers import AutoTokenizer

from rayform.actors.grammar.answers import JsonChecker
from rayform.jobs.api.tables import answer_rows
from rayform.jobs.sources.sampling import sample_positions
from rayform.jobs.steps.binding import bind
from rayform.jobs.steps.calibration import CALIBRATION_ROWS
from rayform.jobs.steps.chunking import Chunked
from rayform.jobs.steps.step import Context, RowKey
from rayform.jobs.steps.task_list import read_tasks_for
from rayform.params.outputs import CompletionOutput, RequestOutput
from tests.jobs.steps.support import CONFIG, answer_table
from tests.jobs.support import MODEL

QUOTE = {"type": "string", "x-quote": True}
LABELS = ["low", "mid", "high"]
SCORED = {"temperature": 0, "structured_outputs": {"choice": LABELS, "score_choices": True}}
SHIP = r"Sæ\d+"


class Scripted:
    """A client that answers in a shuffled order. `script` goes from a user's message to JSON or to probabilities."""

    def __init__(self, script, seed=0):
        self.script, self.requests, self._random, self._checker = script, [], random.Random(seed), None

    def run(self, requests, expected=None):
        unread = enumerate(requests)
        while window := list(islice(unread, 7)):
            for position, request in self._random.sample(window, len(window)):
                output = request if isinstance(request, RequestOutput) else self._output(request)
                output.request_id = str(position)
                yield output

    def _output(self, request):
        self.requests.append(request)
        value = self.script(request.prompt.messages[-1]["content"])
        samples = [self._sample(index, value, request.params.structured_outputs) for index in range(request.params.n)]
        return RequestOutput("", None, [0] * 10, samples, finished=True)

    def _sample(self, index, value, constraint):
        sample = CompletionOutput(index, value, [0, 0], finish_reason="stop", valid=True)
        if constraint and constraint.score_choices:
            sample.text = sample.parsed = LABELS[np.argmax(value)]
            sample.probabilities = dict(zip(LABELS, value, strict=True))
        elif constraint:
            self._checker = self._checker or JsonChecker(constraint)
            sample.text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            sample.error = self._checker.error(sample.text, constraint.source)
            if sample.error is None:
                sample.parsed = self._checker.parse(sample.text, constraint.source)
                sample.spans = constraint.source and self._checker.spans(sample.text, constraint.source)
            sample.valid = sample.error is None
        return sample


@pytest.fixture(scope="module", autouse=True)
def one_tokenizer():
    """Each task would load it again."""
    loaded, load = {}, Chunked._tokenization.func

    def shared(chunked):
        return loaded.get(0) or loaded.setdefault(0, load(chunked))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Chunked, "_tokenization", property(shared))
        yield


def answered(texts, script, schema=None, **arguments):
    defaults = {"prompt": "{text}"} | ({"sampling_params": {"structured_outputs": {"json": schema}}} if schema else {})
    client = script if isinstance(script, Scripted) else Scripted(script)
    return answer_table(client, pa.table({"text": pa.array(texts, pa.string())}), **defaults | arguments).to_pylist()


def in_chunks(answers, schema, **arguments):
    """The row of a text whose chunks give these answers."""
    text = "".join(f"Part {number}.\n\n" for number in range(len(answers)))
    [row] = answered([text], lambda chunk: answers[int(chunk[5])], schema, chunk_tokens=6, **arguments)
    assert len(row["chunks"]) == len(answers)
    return row


def logbook(characters, seed=0):
    draw, lines, size = random.Random(seed), [], 0
    while size < characters:
        weather = draw.choice(["It rained 🌧 all day.", "风很大。", 'The mate said "no\\way".', "Nothing was seen."])
        lines.append(f"We met Sæ{len(lines)}. {weather * draw.randint(1, 9)}" + draw.choice([" ", "\n", "\n\n"]))
        size += len(lines[-1])
    return "".join(lines)


def ships(text):
    return {"ships": re.findall(SHIP, text)}


SHIPS = {"type": "object", "properties": {"ships": {"type": "array", "items": QUOTE}}, "required": ["ships"]}


def test_a_megabyte_gives_one_row_whose_chunks_cover_it_and_whose_spans_are_right():
    text = logbook(1_000_000)
    [row] = answered([text], ships, SHIPS, chunk_tokens=2000, chunk_overlap=100)
    chunks = row["chunks"]
    assert (row["valid"], chunks[0]["start"], chunks[-1]["end"]) == (True, 0, len(text))
    assert all(before["start"] < after["start"] < before["end"] for before, after in pairwise(chunks))
    assert all(json.loads(chunk["generated_text"]) == ships(text[chunk["start"] : chunk["end"]]) for chunk in chunks)
    assert row["parsed"] == json.loads(row["generated_text"]) == ships(text)
    places = [(f"/ships/{index}", *match.span()) for index, match in enumerate(re.finditer(SHIP, text))]
    assert [tuple(span.values()) for span in row["spans"]] == places
    assert (row["num_input_tokens"], row["num_generated_tokens"]) == (10 * len(chunks), 2 * len(chunks))


def test_rows_do_not_depend_on_the_order_of_answers_and_bad_ones_fail_alone():
    texts, params = [logbook(900), None, "", "Sæ7", logbook(500, 1)], {"n": 2, "structured_outputs": {"json": SHIPS}}
    first, second = (answered(texts, Scripted(ships, seed), sampling_params=params, chunk_tokens=40) for seed in (0, 1))
    assert first == second
    assert [(row["row_index"], row["sample_index"]) for row in first] == [divmod(line, 2) for line in range(10)]
    assert [row["parsed"] for row in first[::2]] == [None if text is None else ships(text) for text in texts]
    assert first[2]["error"] == "column 'text' is null"


def test_arrays_join_objects_merge_and_equally_likely_values_keep_the_first():
    answers = [
        '{"a": null, "b": {"x": [1], "y": null}, "c": 0.10}',
        '{"a": false, "b": null, "c": 2}',
        '{"a": true, "b": {"x": [1, 2], "y": "é"}, "d": 0.1234567890123456789}',
    ]
    row = in_chunks(answers, {"type": "object"})
    assert (
        row["generated_text"] == '{"a": true, "b": {"x": [1, 1, 2], "y": "é"}, "c": 0.10, "d": 0.1234567890123456789}'
    )


def test_only_what_an_overlap_repeats_is_dropped():
    text = "Sæ1 left. " * 30
    [row] = answered([text], ships, SHIPS, chunk_tokens=40, chunk_overlap=14)
    assert len(row["chunks"]) > 2
    assert [span["start"] for span in row["spans"]] == list(range(0, 300, 10))
    plain = {"type": "array", "items": {"type": "string"}}
    text = "".join(f"Sæ{number % 20} left. " for number in range(40))
    [row] = answered([text], lambda chunk: re.findall(SHIP, chunk), plain, chunk_tokens=40, chunk_overlap=16)
    assert row["parsed"] == re.findall(SHIP, text)


def test_a_row_is_valid_only_if_each_chunk_and_the_merged_value_are():
    schema = {"type": "array", "items": {"type": "integer"}, "maxItems": 2}
    row = in_chunks([[1], ["x"], [3]], schema)
    assert (row["valid"], row["parsed"]) == (False, None)
    assert row["error"].startswith("chunk 1 (characters 9 to 18): ")
    assert [chunk["error"] is None for chunk in row["chunks"]] == [True, False, True]
    row = in_chunks([[1], [2], [3]], schema)
    assert (row["valid"], row["parsed"], row["generated_text"]) == (False, None, "[1, 2, 3]")
    assert "not the merged one" in row["error"]


def test_a_quote_that_is_whole_only_in_its_chunk_is_not_valid():
    [row] = answered(["abcdefghij" * 9], lambda chunk: [chunk], {"type": "array", "items": QUOTE}, chunk_tokens=8)
    assert not row["valid"] and "splits a word" in row["error"]


def test_unmerged_chunks_get_rows_and_spans_into_the_whole_text():
    text = logbook(600)
    rows = answered([text, None], ships, SHIPS, chunk_tokens=40, merge_chunks=False)
    *lines, bad = rows
    assert [line["chunk_index"] for line in lines] == list(range(len(lines)))
    assert "".join(text[line["chunk_start"] : line["chunk_end"]] for line in lines) == text
    assert [line["text"] for line in lines] == [text[line["chunk_start"] : line["chunk_end"]] for line in lines]
    assert [text[span["start"] : span["end"]] for line in lines for span in line["spans"]] == re.findall(SHIP, text)
    assert (bad["row_index"], bad["valid"], "chunks" in bad) == (1, False, False)
    free = answered([text], str, chunk_tokens=40, merge_chunks=False)
    assert "".join(line["generated_text"] for line in free) == text


@pytest.mark.parametrize("prompt", ["Read: {text}", "{text} Again: {text}"])
def test_auto_fills_what_the_context_leaves(prompt):
    client, tokenizer = Scripted(str), AutoTokenizer.from_pretrained(MODEL)
    arguments = {"examples": [{"text": "An example.", "answer": "Yes."}], "sampling_params": {"max_tokens": 50}}
    answered(["word " * 900], client, prompt=prompt, chunk_tokens="auto", merge_chunks=False, **arguments)
    chats = [request.prompt.messages for request in client.requests]
    assert (
        180 < max(map(len, tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"])) <= 256 - 50
    )
    assert len({request.salt for request in client.requests}) == len(chats)
    [row] = answered(["a"], str, prompt="word " * 250 + prompt, chunk_tokens="auto", merge_chunks=False)
    assert "leaves 0 for a chunk" in row["error"]


def biased(text):
    return np.random.default_rng(list(text.encode())).dirichlet([6, 2, 1]).tolist()


def probabilities(rows):
    return np.array([[dict(row["probabilities"])[label] for label in LABELS] for row in rows])


def test_scored_chunks_are_averaged_by_their_tokens():
    text, tokenizer = logbook(700), AutoTokenizer.from_pretrained(MODEL)
    [row] = answered([text], biased, sampling_params=SCORED, chunk_tokens=60)
    parts = [text[chunk["start"] : chunk["end"]] for chunk in row["chunks"]]
    expected = np.average(list(map(biased, parts)), axis=0, weights=list(map(len, tokenizer(parts).input_ids)))
    np.testing.assert_allclose(probabilities([row])[0], expected)
    assert (row["parsed"], row["confidence"]) == (LABELS[expected.argmax()], pytest.approx(expected.max()))


def test_calibration_matches_its_formula():
    texts = [f"Text {number}" for number in range(700)]
    logs = np.log(list(map(biased, texts)))
    expected = np.exp(logs - logs[sample_positions(700, CALIBRATION_ROWS, 0)].mean(axis=0))
    expected /= expected.sum(axis=1, keepdims=True)
    rows = answered(texts, biased, sampling_params=SCORED, calibrate=True)
    np.testing.assert_allclose(probabilities(rows), expected, rtol=1e-12)
    np.testing.assert_allclose([row["confidence"] for row in rows], expected.max(axis=1), rtol=1e-12)
    chosen = [LABELS[label] for label in expected.argmax(axis=1)]
    assert [row["parsed"] for row in rows] == [row["generated_text"] for row in rows] == chosen


def test_above_temperature_zero_a_calibrated_label_is_drawn_from_the_new_probabilities():
    params = SCORED | {"temperature": 1}
    rows = answered(["a"] * 600, lambda _: [0.9, 0.09, 0.01], sampling_params=params, calibrate=True)
    assert all(160 < sum(row["parsed"] == label for row in rows) < 240 for label in LABELS)


def test_a_sample_without_a_scored_row_says_why():
    with pytest.raises(RuntimeError, match=r"cannot calibrate.*column 'text' is null"):
        answered([None], biased, sampling_params=SCORED, calibrate=True)


def test_an_inputs_own_confidence_stays(caplog):
    result = answer_table(Scripted(biased), pa.table({"Confidence": ["own"]}), prompt="hi", sampling_params=SCORED)
    assert [name for name in result.column_names if name.lower() == "confidence"] == ["Confidence"]
    assert "output_prefix keeps both" in caplog.text


def test_a_folder_that_was_begun_without_the_new_columns_stays_without_them():
    rows = pa.table({"text": ["a"], "p": ["{}"]})
    tasks = read_tasks_for(CONFIG, {"prompt": "{text}", "params_column": "p", "sampling_params": SCORED})
    new = bind(tasks, rows.schema, {"model": Context()}).fields
    old = [field for field in new if field.name not in ("confidence", "spans")]
    assert len(old) == len(new) - 2
    pipeline = bind(tasks, rows.schema, {"model": Context()}, stored=old)
    assert list(answer_rows(pipeline, {"model": Scripted(biased)}, rows, [RowKey(0)]).schema)[2:] == old
