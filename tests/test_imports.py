"""The code keeps to what each package's `__init__.py` says that it may import.

Under "May import:", a name is one module or one package's own modules, and `name.*` adds its subpackages. A package
may always import its own modules. "Never imports:" names libraries, and binds the subpackages too. Imports inside
functions and under TYPE_CHECKING count.
"""

import ast
import graphlib
import re
import tomllib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["params", "kernels", "actors", "cluster", "jobs"]
# kernels/ has no __init__.py to say this in: transformers would take it for the library of that name.
KERNELS = "May import: nothing else of rayform.\nNever imports: ray, transformers."


def dotted(path):
    return ".".join(("rayform", *path.relative_to(ROOT).with_suffix("").parts)).replace("rayform.rayform", "rayform")


FILES = {
    dotted(file).removesuffix(".__init__"): file
    for folder in ("rayform", *LAYERS)
    for file in sorted((ROOT / folder).rglob("*.py"))
}
TREES = {module: ast.parse(file.read_text(encoding="utf-8")) for module, file in FILES.items()}
PACKAGE_OF = {module: dotted(file.parent) for module, file in FILES.items()}
# The folder rayform/ only gathers the public names, from anywhere.
PACKAGES = sorted({PACKAGE_OF[module] for module, file in FILES.items() if ROOT / "rayform" not in file.parents})


def within(name, parent):
    return f"{name}.".startswith(f"{parent}.")


def imports_of(module):
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), PACKAGE_OF[module])
            yield from (f"{source}.{alias.name}" for alias in node.names)


def own_imports_of(module):
    """The modules of rayform that it imports."""
    names = (name for name in imports_of(module) if within(name, "rayform"))
    return {name if name in FILES else name.rpartition(".")[0] for name in names}


def listed(package, title):
    """The names after `title` in the package's docstring, or None if it has no such line."""
    text = KERNELS if package == "rayform.kernels" else ast.get_docstring(TREES[package]) or ""
    line = re.search(rf"^{title}:\s(.*?)\.$", text, re.MULTILINE | re.DOTALL)
    return line and [name for name in re.split(r",\s+", line[1]) if name != "nothing else of rayform"]


def covers(name, module):
    if name.endswith(".*"):
        return within(module, f"rayform.{name[:-2]}")
    return f"rayform.{name}" in (module, PACKAGE_OF[module])


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_imports_only_what_it_says(package):
    allowed = listed(package, "May import")
    assert allowed is not None, f"{package} needs a line 'May import: a, b.' in its __init__.py"
    assert [name for name in allowed if not any(covers(name, module) for module in FILES)] == []
    assert [
        f"{module} imports {other}"
        for module in FILES
        if PACKAGE_OF[module] == package
        for other in own_imports_of(module)
        if PACKAGE_OF[other] != package and not any(covers(name, other) for name in allowed)
    ] == []


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_does_without_the_libraries_that_it_says(package):
    banned = listed(package, "Never imports")
    assert banned or package == "rayform.actors", f"{package} needs a line 'Never imports: a, b.' in its __init__.py"
    assert [
        f"{module} imports {name}"
        for module in FILES
        if within(module, package)
        for name in imports_of(module)
        if any(within(name, library) for library in banned or ())
    ] == []


@pytest.mark.parametrize("layer", LAYERS)
def test_no_layer_imports_one_above_it(layer):
    above = [f"rayform.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :]]
    assert [
        f"{module} imports {other}"
        for module in FILES
        if within(module, f"rayform.{layer}")
        for other in own_imports_of(module)
        if any(within(other, name) for name in above)
    ] == []


def test_no_modules_import_each_other_in_a_circle():
    try:
        graphlib.TopologicalSorter({module: own_imports_of(module) for module in FILES}).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_one_module_of_the_runtime_knows_rays_private_names():
    def names_in(module):
        yield from imports_of(module)
        for node in ast.walk(TREES[module]):
            if isinstance(node, ast.Attribute):
                yield ast.unparse(node)
            elif isinstance(node, ast.Constant):  # As `mock.patch` and `import_module` take them.
                yield str(node.value)

    private = re.compile(r"ray(\.\w+)*\._[a-z]", re.IGNORECASE)
    knowing = [module for module in FILES if any(map(private.match, names_in(module)))]
    assert [PACKAGE_OF[module] for module in knowing] == ["rayform.cluster.runtime"], knowing


def test_a_wheel_has_every_package():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(packages) == set(PACKAGE_OF.values())
