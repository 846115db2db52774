"""The page as a parser of HTML reads it."""

import json
import random
from html.parser import HTMLParser

import pytest

from rayform.jobs.report import charts, excerpts
from rayform.jobs.report.tallies import Spread
from tests.jobs.report.support import constrained, not_valid, report, scored, valid, write_output
from tests.jobs.support import numbered, png

QUOTE = {"type": "string", "x-quote": True}
MARKUP = """</style></title><script>alert(1)</script><img src=x onerror="y"> {{ 7 * 7 }} &amp; '"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text, self._is_open = [], "", False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, "text": "", **dict(attributes)})
        self._is_open = True

    def handle_endtag(self, tag):
        self._is_open = False

    def handle_data(self, data):
        self.text += data
        if self._is_open:
            self.elements[-1]["text"] += data

    def find(self, tag):
        return [element for element in self.elements if element["tag"] == tag]


def span(path, text, value):
    return {"path": path, "start": text.index(value), "end": text.index(value) + len(value)}


def test_cells_stay_text_and_nothing_is_loaded(tmp_path):
    schema = {"type": "object", "properties": {MARKUP: {"type": "string"}, "quote": QUOTE}, "description": MARKUP}
    answer = valid({MARKUP: MARKUP, "quote": MARKUP}, spans=[span("/quote", MARKUP, MARKUP)])
    table = {"text": [MARKUP] * 3, MARKUP: [f"not {MARKUP}"] * 3}
    arguments = {"system": MARKUP, "sampling_params": constrained(json=schema)}
    out = write_output(tmp_path, table, [answer, answer, not_valid(MARKUP, text=f"\x1b{MARKUP}")], **arguments)
    page = Page(report(out, MARKUP)[1])
    assert page.find("script") == page.find("img") == []
    assert page.text.count(MARKUP) > 20
    assert f"␛{MARKUP}" in page.text
    assert not [each for each in page.elements if "onerror" in each or "src" in each]
    assert all(each["href"].startswith(("#", "data:")) for each in page.elements if "href" in each)
    assert {each["href"][1:] for each in page.find("a")} == {each["id"] for each in page.find("section")}


def test_quotes_are_marked_where_they_stand_in_a_long_text(tmp_path):
    text = "🙂 Ada met 李明. " + "Nothing happened. " * 50_000 + "Then Ada left."
    spans = [span("/people/0", text, "Ada"), span("/people/1", text, "李明"), span("/people/2", text, "Ada left")]
    schema = {"type": "object", "properties": {"people": {"type": "array", "items": QUOTE}}}
    answers = [valid({"people": ["Ada", "李明", "Ada left"]}, spans=spans)]
    arguments = {"prompt": "{mail.body}", "sampling_params": constrained(json=schema)}
    _, html = report(write_output(tmp_path, {"mail": [{"body": text}]}, answers, **arguments))
    marks = [(mark["title"], mark["text"]) for mark in Page(html).find("mark")]
    assert marks == [("people[0]", "Ada"), ("people[1]", "李明"), ("people[2]", "Ada left")]
    assert len(html) < 40_000


def test_quotes_of_another_source_are_not_marked_in_the_row(tmp_path):
    schema, menu = {"type": "object", "properties": {"dish": QUOTE}}, "soup, pie or rice"
    answers = [valid({"dish": "pie"}, spans=[span("/dish", menu, "pie")])]
    table = {"text": ["Something baked, please."], "params": [json.dumps(constrained(json=schema, source=menu))]}
    common = write_output(tmp_path / "common", table, answers, sampling_params=constrained(json=schema, source=menu))
    assert [mark["text"] for mark in Page(report(common)[1]).find("mark")] == ["pie"]
    assert Page(report(write_output(tmp_path / "own", table, answers, params_column="params"))[1]).find("mark") == []


def test_a_sampled_label_comes_before_likelier_ones(tmp_path):
    probabilities = {"a": 0.4, "b": 0.3, "c": 0.2, "d": 0.1}
    params = constrained(choice=list(probabilities), score_choices=True)
    out = write_output(tmp_path, numbered(1), [valid("d", probabilities=probabilities)], sampling_params=params)
    assert [each["title"] for each in Page(report(out)[1]).find("bdi") if "title" in each][:3] == ["d", "a", "b"]


def test_an_excerpt_accounts_for_every_character():
    draw = random.Random(0)
    for _ in range(200):
        text = "".join(draw.choices("ab 😀", k=draw.choice([5, 900, 4000])))
        within = range(*sorted(draw.sample(range(len(text) + 1), 2))) if draw.random() < 0.5 else range(len(text))
        edges = [sorted(draw.sample(range(within.start, within.stop + 1), 2)) for _ in range(draw.randrange(5))]
        quotes = [excerpts.Highlight(start, end, "", 0) for start, end in edges]
        position, marked = 0, set()
        for piece in excerpts.excerpt(text, quotes, within):
            assert text[position : position + len(piece.text)] == piece.text
            assert piece.skipped or set(piece.quotes) == {each for each in quotes if each.start <= position < each.end}
            position += len(piece.text) + piece.skipped
            marked |= set(piece.quotes)
        assert (position, marked) == (len(text), set(quotes))


def test_the_confusion_matrix(tmp_path):
    cat, dog = scored({"cat": 0.9, "dog": 0.1}), scored({"cat": 0.4, "dog": 0.6})
    answers = [cat, cat, cat, dog, not_valid("no", "error"), dog, dog]
    params = constrained(choice=["cat", "dog"], score_choices=True)
    out = write_output(tmp_path, numbered(7) | {"gold": ["cat"] * 5 + ["dog"] * 2}, answers, sampling_params=params)
    page = Page(report(out, "gold")[1])
    cells = [(cell["class"], cell["text"]) for cell in page.find("td") if "style" in cell]
    assert cells == [("hit", "3"), ("miss", "1"), ("miss", "1"), ("zero", "·"), ("hit", "2"), ("zero", "·")]
    points = [circle["text"] for circle in page.find("title") if circle["text"].startswith("confidence at least")]
    assert points[-1] == "confidence at least 0.9: 42.9% kept, 100% right"


def test_images_and_conversations_are_shown_and_paths_only_named(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Which colour?"}]
    table = {"chat": [json.dumps(chat), "[{"], "scan": [png("red"), b"no image"], "path": ["a/b.png", None]}
    arguments = {"prompt": None, "messages_column": "chat", "image_columns": ["scan", "path"]}
    page = Page(report(write_output(tmp_path, table, [valid("red"), not_valid("no", "error")], **arguments))[1])
    [image] = page.find("img")
    assert image["src"].startswith("data:image/jpeg;base64,")
    assert all(text in page.text for text in ("Which colour?", "a/b.png", "[{"))


@pytest.mark.parametrize(
    "numbers",
    [
        [0],
        [7, 7],
        [1, 2, 5],
        [0.1, 0.5, 1.0],
        [1.0],
        [-3.5, 9e8],
        [-1e308, 1e308],
        [1e-320, 2e-320],
        [2**60, 2**60 + 999],
    ],
    ids=str,
)
@pytest.mark.parametrize("limit", [None, 8])
def test_a_histogram_holds_every_value(numbers, limit):
    spread = Spread()
    spread.add(numbers)
    chart = charts.histogram(spread, limit if min(numbers) >= 0 else None)
    assert sum(int(bar.title.rpartition(" ")[2]) for bar in chart.bars) == len(numbers)
    assert all(0 <= bar.x < bar.x + bar.width <= 100 for bar in chart.bars)
    assert all(-1e-3 <= tick.position <= 100.001 for tick in chart.ticks)


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (True, [1, "a", None, [1, {"b": None}], {"": 1e308}, 10**400, {}]),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, [{"a": 1}, {}, {"b": 2, "a": 3}]),
        ({"type": "array", "items": {"type": "string", "format": "date"}}, [[f"203{n}-01-01"] for n in range(9)]),
        ({"type": "object"}, [{f"key {n}": n for n in range(300)}, json.loads('{"a":' * 40 + "1" + "}" * 40)]),
    ],
    ids=["anything", "map", "dates", "wide and deep"],
)
def test_answers_of_any_shape_equal_themselves(tmp_path, schema, values):
    texts = [json.dumps(value) for value in values]
    table, params = numbered(len(texts)) | {"gold": texts}, constrained(json={} if schema is True else schema)
    figures, html = report(write_output(tmp_path, table, list(map(valid, texts)), sampling_params=params), "gold")
    assert figures["accuracy"] == 1
    assert len(html) < 500_000
