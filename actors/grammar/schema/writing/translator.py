"""Translates a whole schema into the expression for the JSON texts that it allows."""

from collections.abc import Collection, Iterable

from .....params.structured import ConstraintError, StructuredOutputsParams
from ...language.derivatives import Derivatives
from ...language.expressions import NOTHING, UNBOUNDED, Expression, Rule, choice, endless_rules, text
from ...limits import Fuel
from ..logic.branches import Brancher
from ..logic.conjunctions import common_types, member_schemas, required_keys
from ..reading.document import SchemaDocument
from ..reading.loader import load
from ..reading.nodes import ANYTHING, Node
from .arrays import arrays
from .objects import objects
from .scalars import scalars
from .separators import Separators
from .slots import Slot, placeholder

# A value this deep becomes a rule that is filled in afterwards, which keeps Python's stack short.
_INLINE_DEPTH = 12

_Nodes = tuple[Node, ...]


def translate_schema(
    document: SchemaDocument, params: StructuredOutputsParams, missing: Collection[Slot] = ()
) -> tuple[Expression, list[str], list[Slot]]:
    """Return the expression for a schema's JSON texts, its unenforced keywords, and its quote slots by number.

    Quotes whose slots are in `missing` are left out of the expression.
    """
    translator = _Translator(params, missing)
    return translator.translate(load(document, translator.fuel)), list(translator.unenforced), list(translator.slots)


class _Translator:
    def __init__(self, params: StructuredOutputsParams, missing: Collection[Slot]) -> None:
        self.separators = Separators.of(params)
        self.close_objects = False if params.json_object else params.disable_additional_properties
        self.fuel = Fuel()
        self.brancher = Brancher(self.fuel)
        self.derivatives = Derivatives()
        self.unenforced: dict[str, None] = {}
        self.slots: dict[Slot, int] = {}
        self._missing = missing
        self._values: dict[_Nodes, Expression] = {}
        self._rules: dict[_Nodes, Rule] = {}
        self._open: list[_Nodes] = []
        self._postponed: list[_Nodes] = []
        self._blamed: dict[_Nodes, _Nodes] = {}
        self._searched: dict[Expression, bool] = {}

    def translate(self, root: Node) -> Expression:
        """Translate the root schema, or raise a ConstraintError if it is unsatisfiable.

        A rule whose recursion never ends would lead an answer into a dead end, so translation repeats without such
        rules.
        """
        impossible: dict[_Nodes, Expression] = {}
        while True:
            self._values, self._rules = dict(impossible), {}
            texts = self.value([root])
            while self._postponed:
                self._build(self._postponed.pop())
            if not (endless := endless_rules(self._rules.values())):
                break
            impossible |= {nodes: NOTHING for nodes, rule in self._rules.items() if rule in endless}
        if texts is NOTHING:
            fault = (
                "the source cannot supply the quote required" if self._missing else "no value can satisfy the schema"
            )
            raise ConstraintError(f"{fault} at {self._place_at_fault(_key([root]))}")
        return texts

    def value(self, nodes: Iterable[Node], *, needed: bool = False) -> Expression:
        key = _key(nodes)
        if key in self._values:
            texts = self._values[key]
        elif key in self._open or len(self._open) >= _INLINE_DEPTH:
            texts = self._values[key] = self._rules[key] = Rule()
            if key not in self._open:
                self._postponed.append(key)
        else:
            texts = self._build(key)
        if needed and texts is NOTHING:
            self._blamed[self._open[-1]] = key
        return texts

    def quote(self, slot: Slot) -> Expression:
        if slot in self._missing:
            return NOTHING
        return text(b'"' + placeholder(self.slots.setdefault(slot, len(self.slots))))

    def leave_unenforced(self, keyword: str, place: str) -> None:
        self.unenforced[f"{keyword} at {place}"] = None

    def is_empty(self, strings: Expression, place: str) -> bool:
        if strings.states < UNBOUNDED:
            return strings is NOTHING
        if strings not in self._searched:
            before = len(self.derivatives)
            self._searched[strings] = self.derivatives.proves_empty(strings)
            self.fuel.spend((len(self.derivatives) - before) // 8, place)
        return self._searched[strings]

    def _build(self, key: _Nodes) -> Expression:
        self._open.append(key)
        sibling_keys = {} if self.close_objects is False else _keys_named_anywhere(key)
        options = []
        if not (branches := self.brancher.branches(key)):
            for name in required_keys(key):  # Only to find which property to name in the error.
                self.value(member_schemas(key, name), needed=True)
        for branch in branches:
            types = set() if any(node.values is not None for node in branch.nodes) else common_types(branch.nodes)
            kinds = [scalars(self, branch.nodes)]
            if "array" in types:
                kinds.append(arrays(self, branch.nodes))
            if "object" in types:
                kinds.append(objects(self, branch, sibling_keys))
            options.append(choice(kinds))
            for node in branch.nodes if options[-1] is not NOTHING else ():
                for keyword in node.unenforced:
                    self.leave_unenforced(keyword, node.place)
        self._open.pop()
        if key in self._rules:
            self._rules[key].body = choice(options)
        return self._values.setdefault(key, choice(options))

    def _place_at_fault(self, key: _Nodes) -> str:
        while key in self._blamed:
            key = self._blamed.pop(key)
        return " and ".join(dict.fromkeys(node.place for node in key))


def _key(nodes: Iterable[Node]) -> _Nodes:
    return tuple({node.canonical: None for node in nodes if node.canonical is not ANYTHING})


def _keys_named_anywhere(roots: _Nodes) -> dict[str, list[Node]]:
    """Return the keys that any branch of the schemas declares or requires, each with the schemas that declare it."""
    keys: dict[str, list[Node]] = {}
    pending, seen = list(reversed(roots)), set(roots)
    while pending:
        node = pending.pop()
        for key, schema in () if node.synthetic else (node.properties or {}).items():
            keys.setdefault(key, []).append(schema)
        for key in node.required:
            keys.setdefault(key, [])
        parts = [part for clause in node.clauses if clause.logic != "not" for part in clause.nodes if part not in seen]
        seen.update(parts)
        pending += reversed(parts)
    return keys
