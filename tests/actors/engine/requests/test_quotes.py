"""What the engine does with quotes."""

import json

from rayform import SamplingParams
from rayform.actors.grammar.compiler import compile_grammar
from rayform.actors.grammar.constraint import Constraint
from rayform.params import wire
from rayform.params.requests import Request, TextPrompt
from tests.actors.engine.support import complete, drain, encode, script

QUOTE = {"type": "string", "x-quote": True}
NAMES = {
    "type": "object",
    "properties": {"first": QUOTE | {"minLength": 2}, "others": {"type": "array", "items": QUOTE, "maxItems": 3}},
    "required": ["first", "others"],
}


def answer_each(engine, schema, sources, options=None, **fields):
    """As a worker does: one constraint for all, and each source in its request's body."""
    options = {"json": schema} | (options or {})
    shared = SamplingParams(structured_outputs=options).structured_outputs
    constraint = Constraint(compile_grammar(shared, engine.vocabulary, len(sources)), engine.vocabulary)
    for index, source in enumerate(sources):
        params = SamplingParams(structured_outputs=options | {"source": source}, **fields)
        body = wire.encode_body(Request(TextPrompt("yes"), params))
        engine.add(index, wire.decode_body(body, wire.unpack_params(wire.pack_params(params)[0])), index, constraint)
    return [output.outputs for output in sorted(drain(engine), key=lambda output: int(output.request_id))]


def assert_quoted(sample, source):
    assert sample.valid, sample.error
    others = {f"/others/{index}": value for index, value in enumerate(sample.parsed["others"])}
    assert {span.path: source[span.start : span.end] for span in sample.spans} == others | {
        "/first": sample.parsed["first"]
    }


def test_a_random_model_can_only_quote_each_request_s_own_source(tiny):
    sources = ['He said "no"\\yes\n', "北京下雨了 😀", "the answer is 10", "Ünïcode, да"] * 2
    for source, samples in zip(sources, answer_each(tiny, NAMES, sources, n=4, max_tokens=200), strict=True):
        for sample in samples:
            assert_quoted(sample, source)


def test_a_request_without_a_quote_to_give_fails_alone(tiny):
    [short], [missing], [good] = answer_each(tiny, NAMES, ["a", None, "yes"], max_tokens=100)
    assert (short.valid, short.finish_reason) == (False, "error")
    assert short.error == "the source cannot supply the quote required at #/properties/first"
    assert "needs a source" in missing.error
    assert_quoted(good, "yes")


def test_answers_close_in_time_with_whole_words(tiny):
    source = 'Extraordinarily long-winded thinking, 北京 and "quoted" answers ' * 3
    closed = 0
    for budget in (30, 33, 36):
        [samples] = answer_each(tiny, NAMES, [source], {"finish_within_max_tokens": True}, n=16, max_tokens=budget)
        for sample in samples:
            assert_quoted(sample, source)
            assert len(sample.token_ids) <= budget
            closed += sample.finish_reason == "length"
    assert closed > 10


def test_a_quote_samples_only_where_the_source_leaves_a_choice(smol):
    source = "Prescribed: hydrochlorothiazide acetylsalicylate, twice daily."
    wanted = encode(smol, json.dumps("hydrochlorothiazide acetylsalicylate"))
    before = smol.counts.forced_tokens
    constraint = {"json": QUOTE | {"pattern": "^[a-z]+ [a-z]+$"}, "source": source}
    sample = complete(smol, 'Drug: "hydrochlorothiazide"\nDrug:', max_tokens=40, structured_outputs=constraint)
    assert sample.parsed in ("hydrochlorothiazide acetylsalicylate", "twice daily")
    assert len(sample.token_ids) - (smol.counts.forced_tokens - before) == 1
    free = {"json": QUOTE, "source": source}
    led = complete(smol, "Drug:", max_tokens=40, logits_processors=script(wanted), structured_outputs=free)
    assert led.token_ids[:-1] == wanted


def test_a_date_with_two_readings_fails_without_locale_and_is_not_sampled_again(tiny):
    date, source = QUOTE | {"format": "date"}, "03/04/2031 or 25/05/2031"
    [samples] = answer_each(tiny, date, [source], n=24, max_tokens=30)
    assert {sample.text: sample.parsed or sample.error for sample in samples} == {
        '"25/05/2031"': "2031-05-25",
        '"03/04/2031"': "x-quote fails at #: '03/04/2031' can be 2031-04-03 or 2031-03-04; "
        "set locale (--locale) to settle it",
    }
    [settled] = answer_each(tiny, date, [source], {"locale": "en_US"}, n=24, max_tokens=30)
    assert [sample.text for sample in settled] == [sample.text for sample in samples]
    assert {(sample.parsed, sample.spans[0].start) for sample in settled} == {("2031-03-04", 0), ("2031-05-25", 14)}
