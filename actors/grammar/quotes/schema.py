"""A compiled schema with quotes, which can be bound to any source text."""

from collections.abc import Callable
from functools import cache, lru_cache

from ....params.structured import ConstraintError, StructuredOutputsParams
from ..closing import Closer
from ..language.writers import write_lark
from ..matcher import Matcher
from ..schema.writing.slots import Slot, TextQuote
from ..source.boundaries import boundaries
from ..source.spellings import QuoteSource
from ..table import TableMatcher
from ..translation import read_schema
from ..vocabulary import Vocabulary
from .cursor import FilledSkeleton
from .index import QuotePrefix, SourceIndex, listed_root
from .skeleton import BoundedDerivatives, Skeleton

_MAX_NARROWED_SKELETONS = 64


class QuotedSchema:
    """Binds the grammar of a schema with quotes to each request's source.

    A source may have no quote for some slot. Masks must then avoid every part of the schema that needs one, so sources
    that lack the same slots share a narrower skeleton.
    """

    def __init__(self, params: StructuredOutputsParams, tier: Matcher | TableMatcher, vocabulary: Vocabulary) -> None:
        self._params, self._vocabulary = params, vocabulary
        self._steps = BoundedDerivatives()
        self._whole = self._skeleton(frozenset(), tier)
        self._without: Callable[[frozenset[Slot]], Skeleton] = lru_cache(_MAX_NARROWED_SKELETONS)(self._skeleton)

    def fill(self, source: str) -> FilledSkeleton:
        """Bind the schema to `source`. Raises a ConstraintError if every answer needs a quote that the source lacks."""
        vocabulary, step = self._vocabulary, self._steps.derivatives.step
        index = cache(lambda: SourceIndex(source, boundaries(source), vocabulary, step))

        @cache
        def root(slot: Slot) -> QuotePrefix | None:
            if isinstance(slot, TextQuote):
                return index().root(slot)
            spellings = QuoteSource(source, self._params.locale).spellings(slot.kind)
            return listed_root((text for text, each in spellings.items() if slot.admits(each)), vocabulary, step)

        skeleton, missing = self._whole, frozenset[Slot]()
        while lacking := {slot for slot in skeleton.slots if root(slot) is None}:
            try:
                skeleton = self._without(missing := missing | lacking)
            except ConstraintError as error:
                if all(isinstance(slot, TextQuote) or slot.kind != "date" for slot in lacking):
                    raise
                locale = self._params.locale
                read = f"with locale {locale!r}, only its own and" if locale else "without locale, only"
                raise ConstraintError(f"{error}; {read} English names of months are read") from None
        return FilledSkeleton(skeleton, list(filter(None, map(root, skeleton.slots))))

    def _skeleton(self, missing: frozenset[Slot], tier: Matcher | TableMatcher | None = None) -> Skeleton:
        schema, vocabulary = read_schema(self._params, missing), self._vocabulary
        tier = tier or Matcher(write_lark(schema.texts), vocabulary)
        closer = Closer(schema.texts, vocabulary) if self._params.finish_within_max_tokens else None
        return Skeleton(schema.texts, schema.slots or [], tier, vocabulary, self._steps, closer)
