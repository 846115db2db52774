"""The report as one HTML page. It has no script, and loads nothing."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import jinja2

from . import charts, wording
from .accuracy import wilson_interval
from .cards import Cards
from .excerpts import excerpt
from .figures import Figures
from .job import Job

SHOWN_CAUSES = 8
SHOWN_SETTING = 20_000  # characters

# Browsers drop or hide these, and Unicode has a picture of each.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def render(figures: Figures) -> str:
    causes, accuracy = figures.outcomes.causes(), figures.accuracy
    picks = [figures.sample, figures.wrong, figures.unsure, *(cause.examples for cause in causes[:SHOWN_CAUSES])]
    cards = Cards(figures.output, accuracy.judge if accuracy else None)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: round(value, 2) if isinstance(value, float) else value,
    )
    environment.filters |= {
        "count": "{:,}".format,
        **{name: getattr(wording, name) for name in ("percent", "number", "compact", "total", "counted")},
    }
    environment.globals |= {"geometry": charts, "wilson_interval": wilson_interval, "excerpt": excerpt}
    page = environment.get_template("page.html").render(
        figures=figures,
        name=figures.output.name.rstrip("/").rpartition("/")[2],
        causes=causes[:SHOWN_CAUSES],
        other_causes=causes[SHOWN_CAUSES:],
        cards=cards.at(place for each in picks for place in each.places),
        settings=list(_settings(figures.job)),
        now=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
    )
    return _CONTROLS.sub(lambda control: chr(0x2400 + ord(control[0])), page)


def _settings(job: Job) -> Iterator[tuple[str, str]]:
    """What the user set, by the names of the job file."""
    manifest, task = job.manifest, dict(job.task)
    params = dict(task.pop("sampling_params"))
    constraint = params.pop("structured_outputs", None) or {}
    scope = {name: manifest.get(name) for name in ("model", "lora", "limit", "sample_rows")}
    retries = {f"retry {number}": changed for number, changed in enumerate(job.retries, 1)}
    for name, value in (scope | manifest["engine"] | task | params | constraint | retries).items():
        if value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            if len(text) > 100 and not isinstance(value, str):
                text = json.dumps(value, ensure_ascii=False, indent=2)
            yield name, text if len(text) <= SHOWN_SETTING else f"{text[:SHOWN_SETTING]}…"
