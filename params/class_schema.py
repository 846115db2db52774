"""A JSON Schema that carries its Pydantic class to the workers, so that the class's validators run there."""

import copy
import io
import pickle
import sys
import threading
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from .errors import InputError

_PYTHON = "{}.{}".format(*sys.version_info)
_INSTALLED = ("site-packages", "dist-packages", f"{Path(cloudpickle.__file__).parents[1]}/")
# Pydantic keeps every local variable of the function that defines a class: its data, or the LLM itself.
_CALLER_LOCALS = "__pydantic_parent_namespace__"
_registry_lock = threading.Lock()


class ClassSchema(dict[str, Any]):
    """A JSON Schema dict that also holds the Pydantic class that it came from.

    It compares and serializes to JSON as the plain schema does. `model` is the class, or its bytes from `pickle_class`,
    which are unpickled only where answers are validated.
    """

    def __init__(self, schema: dict[str, Any], model: type | bytes) -> None:
        super().__init__(schema)
        self.model = model

    def pickled_class(self) -> bytes:
        return self.model if isinstance(self.model, bytes) else pickle_class(self.model)

    def load_class(self) -> Any:
        if not isinstance(self.model, bytes):
            return self.model
        python, _, pickled = self.model.partition(b"\n")
        if python.decode() != _PYTHON:  # Another version's bytecode would crash the process.
            raise InputError(f"the Pydantic class comes from Python {python.decode()}, and cannot run in {_PYTHON}")
        try:
            return pickle.loads(pickled)
        except Exception as error:  # Loading imports modules, which can raise anything.
            raise InputError(f"the Pydantic class cannot be loaded on the cluster: {error!r:.200}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return ClassSchema, (dict(self), self.pickled_class())

    def __copy__(self) -> "ClassSchema":
        return ClassSchema(self, self.model)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ClassSchema":
        return ClassSchema(copy.deepcopy(dict(self), memo), self.model)


def pickle_class(model: type) -> bytes:
    """Pickle a class by value, with the user's own code that it needs, since a worker may not have those files."""
    try:
        try:
            pickled = _ClassPickler.dumps(model, copy_modules=True)
        except Exception:  # Such as a lock among a module's globals. A worker that imports the module makes its own.
            pickled = _ClassPickler.dumps(model, copy_modules=False)
    except Exception as error:
        raise InputError(
            f"the class {model.__name__} cannot be sent to the workers: {error!s:.200}; "
            f"to go without its validators, pass {model.__name__}.model_json_schema()"
        ) from None
    return f"{_PYTHON}\n".encode() + pickled


class _ClassPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that, with `copy_modules`, pickles uninstalled modules by value, as cloudpickle does `__main__`."""

    def __init__(self, file: io.BytesIO, copy_modules: bool) -> None:
        super().__init__(file)
        self._copy_modules = copy_modules
        self._registered: list[ModuleType] = []

    @classmethod
    def dumps(cls, value: object, *, copy_modules: bool) -> bytes:
        pickler = cls(file := io.BytesIO(), copy_modules)
        with _registry_lock:
            try:
                pickler.dump(value)
            finally:
                for module in pickler._registered:
                    cloudpickle.unregister_pickle_by_value(module)
        return file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if self._copy_modules and isinstance(value, type | FunctionType | ModuleType):
            module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
            if module and is_users_own(module) and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self._registered.append(module)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and _CALLER_LOCALS in vars(value):
            attributes, _ = reduced[2]
            attributes[_CALLER_LOCALS] = None
        return reduced


def is_users_own(module: ModuleType) -> bool:
    file, package = getattr(module, "__file__", None) or "", module.__name__.partition(".")[0]
    if not file.endswith(".py") or package in ("__main__", "rayform") or package in sys.stdlib_module_names:
        return False
    return not any(folder in file for folder in _INSTALLED)
