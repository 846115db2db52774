"""Imports the class that a job file or a flag names as `module:Class`."""

import dataclasses
import importlib
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType

from ...params.errors import InputError
from ...params.spelling import suggestion
from ..files.paths import absolute

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
CLASS_NAME = re.compile(rf"(?P<module>{_DOTTED}|.+\.py):(?P<name>{_DOTTED})")


def load_class(module_name: str, name: str, folder: Path) -> type:
    """Import and return the schema class `name`.

    `module_name` is a path that ends in `.py`, or a module that is looked for in `folder` and then on `sys.path`.
    """
    if module_name.endswith(".py"):
        file = Path(absolute(module_name, folder))
        if not file.is_file():
            raise InputError(f"cannot import {module_name}, since there is no file {file}")
        module_name, folder = file.stem, file.parent
    module = _import(module_name, folder.absolute())
    found: object = module
    for step in name.split("."):
        if not hasattr(found, step):
            classes = [key for key, value in getattr(found, "__dict__", {}).items() if _has_schema(value)]
            place = getattr(module, "__file__", None) or module_name
            raise InputError(f"{place} has no class {name!r}; {suggestion(step, classes)}")
        found = getattr(found, step)
    if not (isinstance(found, type) and _has_schema(found)):
        raise InputError(f"{module_name}:{name} must be a Pydantic class, a dataclass or a TypedDict")
    return found


def _import(name: str, folder: Path) -> ModuleType:
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:  # A module is a program, and can raise anything.
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"found no module {name!r} in {folder} or among the installed ones") from None
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        raise InputError(f"importing {name} failed: {type(error).__name__}: {error!s:.300}{place}") from error
    finally:
        sys.path.remove(str(folder))
    own, loaded = folder / f"{name}.py", getattr(module, "__file__", None)
    if own.is_file() and not (loaded and own.samefile(loaded)):
        raise InputError(f"{own} cannot be imported, since Python has another module named {name!r}; rename the file")
    return module


def _has_schema(value: object) -> bool:
    if not isinstance(value, type) or value.__module__.startswith("pydantic."):
        return False
    return hasattr(value, "model_json_schema") or hasattr(value, "__required_keys__") or dataclasses.is_dataclass(value)
