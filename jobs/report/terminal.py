"""The main figures, as lines of text."""

from collections.abc import Iterator

from .figures import Figures
from .wording import counted, number, percent

SHOWN_CAUSES = 5
SHOWN_FIELDS = 30
SHOWN_VALUES = 3


def lines(figures: Figures) -> Iterator[str]:
    """They quote cells and answers, control characters included."""
    outcomes = figures.outcomes
    samples = f", {outcomes.samples:,} samples" if outcomes.samples != outcomes.rows else ""
    others = "".join(f", {count:,} {kind.replace('_', ' ')}" for kind, count in outcomes.not_valid.items() if count)
    yield f"{counted(outcomes.rows, 'row')}{samples}: {outcomes.valid:,} valid{others}"
    yield from (f"  {cause.count:,} like: {cause.error:.200}" for cause in outcomes.causes()[:SHOWN_CAUSES])
    for name, spread in (("Prompt", figures.prompt_tokens), ("Answer", figures.answer_tokens)):
        if spread.count:
            yield f"{name} tokens: {number(spread.min)} to {number(spread.max)}, median {number(spread.quantile(0.5))}"
    if figures.quotes:
        yield f"Quotes: {figures.quotes:,}"
    if figures.accuracy is None:
        yield from _fields(figures)
    else:
        whole = figures.accuracy.whole
        yield f"Accuracy: {percent(whole.accuracy)} ({whole.right:,} of {whole.rows:,})"
        yield from _table(
            [(".".join(path), percent(score.accuracy)) for path, score in figures.accuracy.by_key().items()]
        )
    if figures.confidence.spread.count:
        yield "By confidence:"
        yield from _table(
            [
                (
                    f"at least {cut.threshold}",
                    f"{percent(cut.kept)} kept" + ("" if cut.accuracy is None else f", {percent(cut.accuracy)} right"),
                )
                for cut in figures.confidence.main_cuts()
            ]
        )


def _fields(figures: Figures) -> Iterator[str]:
    rows = []
    for name, field in figures.fields().items():
        commonest = [pair for pair in field.values.counts.most_common(SHOWN_VALUES) if pair[1] > 1]
        facts = [f"{percent(field.nulls / field.count)} null"] if field.nulls else []
        if field.sizes.count:
            facts.append(f"{number(field.sizes.min)} to {number(field.sizes.max)} items")
        elif field.numbers.count:
            facts.append(f"{number(field.numbers.min)} to {number(field.numbers.max)}")
        elif commonest:
            facts += [f"{value:.30} {percent(count / field.values.total)}" for value, count in commonest]
        elif field.values.total:
            facts.append("all different")
        rows.append((name, ", ".join(facts)))
    if rows:
        yield "Fields:"
        yield from _table(rows)


def _table(rows: list[tuple[str, str]]) -> Iterator[str]:
    width = max((len(name[:40]) for name, _ in rows[:SHOWN_FIELDS]), default=0)
    yield from (f"  {name:{width}.40}  {text}" for name, text in rows[:SHOWN_FIELDS])
    if len(rows) > SHOWN_FIELDS:
        yield f"  and {len(rows) - SHOWN_FIELDS:,} more"
