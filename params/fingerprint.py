"""Hashes the user's code and everything that it refers to. Unlike a pickle, the hash is the same in every process."""

import contextlib
import copyreg
import dis
import functools
import hashlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from .class_schema import is_users_own

_OUTSIDE = {"open", "read_text", "read_bytes", "environ", "getenv", "import_module", "__import__", "eval", "exec"}
"""Names through which code can read things that its hash does not cover, such as files and the environment."""
_INCIDENTAL = re.compile(
    r"_abc_impl|__(dict|weakref|doc|module|firstlineno|signature|builtins|cached|file|loader|path|spec|slotnames)__"
    r"|__pydantic_(validator|serializer|parent_namespace|setattr_handlers)__"
)
_REFERENCES = ("ref", "schema_ref", "cls_ref")  # Pydantic puts the addresses of classes into these.


def fingerprint(value: object) -> str | None:
    """Hash a class or function, or return None if it may behave differently while the hash stays the same."""
    walk = _Walk(with_packages=True)
    digest = walk.digest(value)
    return digest if walk.is_complete else None


def rough_fingerprint(value: object) -> str:
    """Hash a value as far as possible, even if it reads outside state. Installed packages count by name only."""
    return _Walk(with_packages=False).digest(value)


class _Walk:
    def __init__(self, *, with_packages: bool) -> None:
        self.is_complete, self._with_packages = True, with_packages
        self._seen: dict[int, tuple[str, object]] = {}  # Keeps each object alive, so that its id is not reused.

    def digest(self, value: Any) -> str:
        if type(value) in (type(None), bool, int, float, complex, str):
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = f"cycle {getattr(type(value), '__qualname__', '')}", value
            digest = hashlib.blake2b(type(value).__name__.encode(), digest_size=16)
            try:
                for part in self._parts(value):
                    digest.update(b"%d:" % len(text := self.digest(part).encode(errors="replace")) + text)
            except Exception:  # Such as a lock, or nesting past the recursion limit. `__reduce__` is the user's code.
                self.is_complete = False
            self._seen[id(value)] = digest.hexdigest(), value
        return self._seen[id(value)][0]

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, bytes | bytearray):
            yield hashlib.sha256(value).hexdigest()
        elif type(value) in (list, tuple):
            yield from value
        elif isinstance(value, set | frozenset):
            yield from sorted(map(self.digest, value))
        elif type(value) in (dict, MappingProxyType):
            for key, item in list(value.items()):
                yield from (key, re.sub(r":\d+", "", item) if key in _REFERENCES and isinstance(item, str) else item)
        elif isinstance(value, CodeType):
            self.is_complete &= _OUTSIDE.isdisjoint(value.co_names)
            yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable)
        elif isinstance(value, ModuleType | type | FunctionType):
            yield from self._definition(value)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, property):
            yield from (value.fget, value.fset)
        elif isinstance(value, functools.cached_property):
            yield value.func
        elif hasattr(type(value), "tolist"):  # The pickle of a tensor holds its address.
            yield repr(value.tolist())
        elif isinstance(value, classmethod | staticmethod | functools._lru_cache_wrapper):
            yield value.__wrapped__
        elif reduce := copyreg.dispatch_table.get(type(value)):
            yield reduce(value)
        elif isinstance(reduced := value.__reduce_ex__(4), str):
            yield reduced
        else:
            yield from (list(part) if isinstance(part, Iterator) else part for part in reduced)

    def _definition(self, value: Any) -> Iterator[Any]:
        module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
        yield getattr(value, "__qualname__", value.__name__)
        if isinstance(value, FunctionType):  # Even a library's decorator may hold a function of the user's.
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # The cell is empty.
                    yield cell.cell_contents
        if module is not None and module.__name__ != "__main__" and not is_users_own(module):
            yield from (module.__name__, self._with_packages and _package_files(module.__name__.partition(".")[0]))
            yield getattr(value, "__pydantic_core_schema__", None) if getattr(value, "model_fields", None) else None
        elif isinstance(value, FunctionType):
            names = sorted(set(_names(value.__code__)))
            self.is_complete &= not _imports(value.__code__)
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__, vars(value))
            yield {name: value.__globals__[name] for name in names if name in value.__globals__}
        else:
            yield getattr(value, "__bases__", None)
            yield {name: item for name, item in vars(value).items() if not _INCIDENTAL.fullmatch(name)}


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def _imports(code: CodeType) -> bool:
    """Return whether a function's body imports a module from outside the standard library."""
    modules = (each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME")
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return any(name.partition(".")[0] not in sys.stdlib_module_names for name in modules) or any(map(_imports, inner))


@functools.cache
def _package_files(name: str) -> str:
    """Hash the sizes and modification times of a package's files, which may change under the same version."""
    if (
        name == "rayform"
        or name in sys.stdlib_module_names
        or not (file := getattr(sys.modules[name], "__file__", None))
    ):
        return name
    files = sorted(Path(file).parent.rglob("*.py")) if Path(file).stem == "__init__" else [Path(file)]
    return hashlib.sha256(repr([(each.stat().st_size, each.stat().st_mtime) for each in files]).encode()).hexdigest()
