"""The report as one HTML page. It has no script, and loads nothing."""

import re
from datetime import datetime
from functools import cache
from pathlib import Path

import jinja2

from . import charts, wording
from .cards import Cards
from .evaluation import Evaluation
from .excerpts import excerpt
from .figures import Figures
from .metrics import proportion

SHOWN_CAUSES = 8
SHOWN_SETTING = 20_000  # characters

# Browsers drop or hide these, and Unicode has a picture of each.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_SPELLINGS = ("percent", "number", "compact", "total", "counted", "interval", "points", "p_value", "threshold")


class StepView:
    """The example rows, error causes and settings that the HTML page shows for one step."""

    def __init__(self, figures: Figures) -> None:
        causes = figures.outcomes.causes()
        self.figures, self.causes, self.other_causes = figures, causes[:SHOWN_CAUSES], causes[SHOWN_CAUSES:]
        picks = [figures.sample, figures.wrong, figures.unsure, *(cause.examples for cause in self.causes)]
        picks += figures.comparison.picks.values() if figures.comparison else ()
        self.cards = Cards(figures.answers, figures.judge).at(place for each in picks for place in each.places)
        self.settings = figures.answers.job.settings(figures.step.name)


def render(evaluation: Evaluation) -> str:
    page = _template().render(
        evaluation=evaluation,
        name=evaluation.output.name.rstrip("/").rpartition("/")[2],
        views=list(map(StepView, evaluation.steps.values())),
        now=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
    )
    return _CONTROLS.sub(lambda control: chr(0x2400 + ord(control[0])), page).encode(errors="replace").decode()


@cache
def _template() -> jinja2.Template:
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
        "metric": wording.METRICS.get,
        "verdict": wording.VERDICTS.get,
        "setting": lambda text: text if len(text) <= SHOWN_SETTING else f"{text[:SHOWN_SETTING]}…",
        **{name: getattr(wording, name) for name in _SPELLINGS},
    }
    environment.globals |= {"geometry": charts, "proportion": proportion, "excerpt": excerpt}
    return environment.get_template("page.html")
