"""Imports run one way, and each folder stays clear of the libraries that it must run without."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["params", "kernels", "actors", "cluster", "jobs"]
BANNED = {
    "params": {"ray", "torch"},
    "kernels": {"ray", "transformers"},
    "actors/engine": {"ray"},
    "actors/grammar": {"ray", "torch", "transformers", "rayform.actors.engine"},
    "cluster": {"torch"},
    "jobs": {"torch"},
}


def imports_of(file):
    package = ".".join(["rayform", *file.relative_to(ROOT).parent.parts])
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def offences(folder, banned):
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files
    return [
        f"{file.relative_to(ROOT)} imports {name}"
        for file in files
        for name in imports_of(file)
        if any(f"{name}.".startswith(f"{module}.") for module in banned)
    ]


@pytest.mark.parametrize("layer", LAYERS)
def test_no_layer_imports_one_above_it(layer):
    assert not offences(layer, {f"rayform.{above}" for above in LAYERS[LAYERS.index(layer) + 1 :]})


@pytest.mark.parametrize("folder", BANNED)
def test_a_folder_does_without_its_banned_libraries(folder):
    assert not offences(folder, BANNED[folder])
