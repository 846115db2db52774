"""Carrying out the code blocks of a manual, with one engine for all the programs of a test file."""

import contextlib
import itertools
import logging
import os
import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import pandas as pd

from rayform.cluster.deployment import Deployment
from rayform.jobs.cli.main import main
from rayform.params.config import EngineConfig
from tests.support.quiet import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMPLAINTS = {
    "billing": ["I was charged twice for the", "Please refund what I paid for the", "The price is wrong for the"],
    "delivery": ["The parcel never came with my", "When will you ship the", "The driver lost the"],
    "account": ["I cannot log in to review the", "Reset my password so I can buy the", "My profile hides the"],
}
PRODUCTS = "kettle, tent, camera, blender, bike helmet, laptop, toaster, yoga mat, printer, frying pan, phone, racket"


def tickets():
    """Return 216 made-up support tickets, each with its `id`, `text` and `team`."""
    complaints = [(team, start) for team, starts in COMPLAINTS.items() for start in starts]
    parts = itertools.product(["", "new "], PRODUCTS.split(", "), complaints)
    rows = [{"text": f"{start} {age}{product}.", "team": team} for age, product, (team, start) in parts]
    return pd.DataFrame(rows).rename_axis("id").reset_index()


def code_blocks(markdown):
    """Return the language and text of each code block, with the smallest SmolLM2 in place of the larger ones."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", re.sub("SmolLM2-(360M|1.7B)", "SmolLM2-135M", markdown), re.M | re.S)
    return [("python" if language == "py" else language, text) for language, text in blocks]


def file_name(text):
    """Return the name of the file that a block shows, which is a comment on its first line, or None."""
    match = re.match(r"# (\S+\.(?:yaml|py))\n", text)
    return match and match[1]


def commands(text):
    """Return the words of each command in a shell block."""
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines())
    return [words for words in lines if words]


def sections(path):
    """Return the code blocks under each second-level heading of a page."""
    parts = path.read_text(encoding="utf-8").split("\n## ")[1:]
    return {part.partition("\n")[0]: code_blocks(part) for part in parts}


RECIPES = sections(ROOT / "docs/recipes.md")
BLOCKS = {page.name: code_blocks(page.read_text(encoding="utf-8")) for page in PAGES}


def start_model(**arguments):
    return Deployment(EngineConfig(model=MODEL, **arguments))


@contextlib.contextmanager
def following(deployment, folder):
    """Yield a function that carries out blocks in `folder`, and returns the variables of their Python.

    A block with a file name in its first line is saved. Whatever starts MODEL gets `deployment` instead.
    """
    start, shutdown = Deployment.__init__, Deployment.shutdown
    logger, variables = logging.getLogger("rayform"), {"__name__": "__main__"}

    def borrow(self, config, *args, **kwargs):
        if config.model == MODEL:
            vars(self).update(vars(deployment))
        else:
            start(self, config, *args, **kwargs)

    def give_back(self):
        if self.client is not deployment.client:
            shutdown(self)

    def carry_out(blocks, **names):
        variables.update(names)
        for language, text in blocks:
            if name := file_name(text):
                Path(name).write_text(text)
            elif language == "python":
                exec(text, variables)
            else:
                for program, *arguments in commands(text):
                    assert program == "rayform"
                    main(arguments)
        return variables

    level = logger.level
    with (
        contextlib.chdir(folder),
        mock.patch.multiple(Deployment, __init__=borrow, shutdown=give_back),
        mock.patch.object(logger, "handlers", []),
        mock.patch.dict(os.environ),
    ):
        yield carry_out
    logger.setLevel(level)
    for file in Path(folder).rglob("*.py"):  # The next folder may have its own module of this name.
        if getattr(sys.modules.get(file.stem), "__file__", None) == str(file):
            del sys.modules[file.stem]
