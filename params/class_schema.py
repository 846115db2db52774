"""The schema of a Pydantic class, which takes the class along wherever it goes."""

import copy
import io
import os
import pickle
import sys
import threading
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

_PYTHON = "{}.{}".format(*sys.version_info)
_INSTALLED = ("site-packages", "dist-packages", os.path.dirname(cloudpickle.__path__[0]) + os.sep)
_registry_lock = threading.Lock()


class ClassSchema(dict[str, Any]):
    """To all that compares, copies or writes it, this is the plain schema. Validation asks it for the class.

    `model` is the class, or what `pickle_class` made of it. That is only loaded where answers are checked.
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
            raise ValueError(f"the Pydantic class comes from Python {python.decode()}, and cannot run in {_PYTHON}")
        try:
            return pickle.loads(pickled)
        except Exception as error:  # Loading imports modules, which can raise anything.
            raise ValueError(f"the Pydantic class cannot be loaded on the cluster: {error!r:.200}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return ClassSchema, (dict(self), self.pickled_class())

    def __copy__(self) -> "ClassSchema":
        return ClassSchema(self, self.model)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ClassSchema":
        return ClassSchema(copy.deepcopy(dict(self), memo), self.model)


def pickle_class(model: type) -> bytes:
    """The class as it is now, with the user's own code that it needs, since a worker may not have those files."""
    try:
        try:
            pickled = _ByValuePickler.dumps(model)
        except Exception:  # Such as a lock among a module's globals. A worker that imports the module makes its own.
            pickled = cloudpickle.dumps(model)
    except Exception as error:
        raise ValueError(
            f"the class {model.__name__} cannot be sent to the workers: {error!s:.200}; "
            f"to go without its validators, pass {model.__name__}.model_json_schema()"
        ) from None
    return f"{_PYTHON}\n".encode() + pickled


class _ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle copies what `__main__` defines. This copies what any module defines that is not installed."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._registered: list[ModuleType] = []

    @classmethod
    def dumps(cls, value: object) -> bytes:
        pickler = cls(file := io.BytesIO())
        with _registry_lock:
            try:
                pickler.dump(value)
            finally:
                for module in pickler._registered:
                    cloudpickle.unregister_pickle_by_value(module)
        return file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType | ModuleType):
            module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
            if module and _is_users_own(module) and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self._registered.append(module)
        return super().reducer_override(value)


def _is_users_own(module: ModuleType) -> bool:
    file, package = getattr(module, "__file__", None) or "", module.__name__.partition(".")[0]
    if not file.endswith(".py") or package in ("__main__", "rayform") or package in sys.stdlib_module_names:
        return False
    return not any(folder in file for folder in _INSTALLED)
