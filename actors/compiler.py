"""The Ray actor that compiles constraints into grammars, in its own process so that engines are not stalled."""

import importlib
import pickle
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ..params import wire
from ..params.structured import StructuredOutputsParams

if TYPE_CHECKING:
    from .grammar.vocabulary import Vocabulary

CompileFunction = Callable[[StructuredOutputsParams, "Vocabulary", int], Any]


def real_compile(constraint: StructuredOutputsParams, vocabulary: "Vocabulary", uses: int) -> Any:
    from .grammar.compiler import compile_grammar

    return compile_grammar(constraint, vocabulary, uses)


class Compiler:
    def preload(self) -> None:
        importlib.import_module(".grammar.compiler", __package__)

    def start(self, pickled_function: bytes, pickled_vocabulary: bytes) -> None:
        self._compile: CompileFunction = pickle.loads(pickled_function)
        self._vocabulary: Vocabulary = pickle.loads(pickled_vocabulary)

    def compile(self, orders: list[tuple[bytes, int]], seconds: float) -> Iterator[wire.Compiled]:
        """Compile each (constraint, number of uses) in turn, and yield the results.

        Stops once `seconds` have passed, so that other compilers can take the remaining orders.
        """
        started = time.monotonic()
        for constraint, uses in orders:
            yield self._compile_one(constraint, uses)
            if time.monotonic() - started > seconds:
                return

    def _compile_one(self, constraint: bytes, uses: int) -> wire.Compiled:
        try:
            grammar = self._compile(wire.decode_constraint(constraint), self._vocabulary, uses)
            return wire.Compiled(pickle.dumps(grammar), ", ".join(grammar.unenforced), warnings=grammar.warnings)
        except Exception as error:
            return wire.Compiled(error=wire.describe(error))
