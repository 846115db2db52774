"""Compiles a constraint for the workers, in one of two tiers: a table of precomputed masks, or llguidance's matcher."""

from dataclasses import dataclass

from ...params.class_schema import ClassSchema
from ...params.structured import StructuredOutputsParams
from .automaton import build_automaton, has_small_dfa
from .table import MaskTable
from .translation import translate
from .vocabulary import Vocabulary

# A table costs time once for each state, while a matcher costs time for every token of every request.
_MIN_TABLE_USES = 8
_TABLE_STATES_PER_USE = 150
_MAX_TABLE_STATES = 60_000


@dataclass(frozen=True, eq=False)
class Grammar:
    """A compiled constraint that can be pickled and sent to a worker, where `Constraint` runs it."""

    params: StructuredOutputsParams
    unenforced: list[str]
    """The keywords that only validation enforces, each with its location in the schema."""
    warnings: list[str]
    """Warnings about schema keywords that constrain nothing, such as a misspelt one."""
    masks: MaskTable | str
    """A table of precomputed masks, or the Lark grammar from which llguidance computes them."""
    source_bytes: int
    has_quotes: bool = False

    @property
    def nbytes(self) -> int:
        return self.source_bytes + (len(self.masks) if isinstance(self.masks, str) else self.masks.nbytes)


def check_constraint(params: StructuredOutputsParams) -> list[str]:
    """Raise any ConstraintError that needs no tokenizer to find, and return the unenforced keywords."""
    return translate(params).unenforced


def compile_grammar(params: StructuredOutputsParams, vocabulary: Vocabulary, uses: int = 1) -> Grammar:
    """Compile a constraint into a table of masks or a Lark grammar.

    `uses` is how many requests are known to share the constraint. Many uses favour a table. It changes no answer.
    """
    texts, lark, unenforced, warnings, has_quotes = translate(params)
    masks: MaskTable | str = lark
    affordable_states = min(uses * _TABLE_STATES_PER_USE, _MAX_TABLE_STATES)
    if texts and uses >= _MIN_TABLE_USES and texts.states <= affordable_states and has_small_dfa(texts):
        masks = MaskTable.build(build_automaton(texts), vocabulary)
    source_bytes = len(str(getattr(params, params.kind)))
    if isinstance(params.json, ClassSchema) and isinstance(params.json.model, bytes):
        source_bytes += len(params.json.model)
    return Grammar(params, unenforced, warnings, masks, source_bytes, has_quotes)
