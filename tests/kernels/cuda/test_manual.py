"""The test command of docs/gpus.md is for a machine that may have no Ray."""

import ast
import re
from importlib.util import resolve_name

from tests.support.quiet import ROOT


def imports_of(path):
    """Yield the modules that a file imports at its top level, and their packages."""
    parts = path.relative_to(ROOT).parent.parts
    package = ".".join(parts if parts[0] in ("tests", "rayform") else ("rayform", *parts))
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            is_from = isinstance(node, ast.ImportFrom)
            source = resolve_name("." * node.level + (node.module or ""), package).split(".") if is_from else []
            for alias in node.names:
                parts = [*source, *alias.name.split(".")]
                yield from ("/".join(parts[: count + 1]) for count in range(len(parts)))


def test_the_tests_for_a_gpu_machine_import_no_ray():
    targets = re.search(r"pytest (tests/kernels/cuda[^`\n]*)", (ROOT / "docs/gpus.md").read_text())[1].split()
    files = [file for each in targets for file in [*(ROOT / each).glob("*.py"), ROOT / each] if file.is_file()]
    for file in files:  # The list grows.
        for name in imports_of(file):
            assert name != "ray", file
            stems = name, name.removeprefix("rayform/")
            found = [ROOT / f"{stem}{ending}" for stem in stems for ending in (".py", "/__init__.py")]
            files += [each for each in found if each.is_file() and each not in files]
    assert ROOT / "actors/engine/engine.py" in files
