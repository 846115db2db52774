"""Formats a report's main figures as text for the terminal."""

from collections.abc import Iterator

from .accuracy import Accuracy
from .comparison import Comparison
from .evaluation import Evaluation
from .figures import Figures
from .wording import METRICS, VERDICTS, counted, interval, number, p_value, percent, points, threshold

SHOWN_CAUSES = 5
SHOWN_FIELDS = 30
SHOWN_LABELS = 12
SHOWN_VALUES = 3


def lines(evaluation: Evaluation) -> Iterator[str]:
    """Yield the lines of the text report. They may quote cells and answers with unescaped control characters."""
    if evaluation.only is not None:
        yield from _step(evaluation.only)
        return
    yield f"{counted(evaluation.rows, 'row')}: {evaluation.valid:,} valid in every step"
    for name, figures in evaluation.steps.items():
        yield from ("", f"Step {name}", *(f"  {line}" for line in _step(figures)))


def _step(figures: Figures) -> Iterator[str]:
    outcomes = figures.outcomes
    samples = f", {outcomes.samples:,} samples" if outcomes.samples != outcomes.rows else ""
    others = "".join(f", {count:,} {kind.replace('_', ' ')}" for kind, count in outcomes.not_valid.items() if count)
    yield f"{counted(outcomes.rows, 'row')}{samples}: {outcomes.valid:,} valid{others}"
    yield from (f"  {cause.count:,} like: {cause.error:.200}" for cause in outcomes.causes()[:SHOWN_CAUSES])
    if len(figures.answered_by) > 1:
        yield "Answered by:"
        yield from _table([(name, _share_of(figures, name)) for name, _ in figures.answered_by.most_common()])
    yield from figures.student_lines()
    for name, spread in (("Prompt", figures.prompt_tokens), ("Answer", figures.answer_tokens)):
        if spread.count:
            yield f"{name} tokens: {number(spread.min)} to {number(spread.max)}, median {number(spread.quantile(0.5))}"
    if figures.quotes:
        yield f"Quotes: {figures.quotes:,}"
    if figures.conflicts:
        yield f"Chunks disagreed on {counted(figures.conflicts, 'field')}; see `conflicts`"
    yield from _fields(figures) if figures.accuracy is None else _accuracy(figures.accuracy)
    if figures.confidence.spread.count:
        yield "By confidence:"
        yield from _table(
            [
                (
                    f"at least {threshold(cut.threshold)}",
                    f"{percent(cut.kept)} kept" + ("" if cut.accuracy is None else f", {percent(cut.accuracy)} right"),
                )
                for cut in figures.confidence.main_cuts()
            ]
        )
    if figures.goals:
        yield "Thresholds on each label's probability:"
        yield from _table(list(_thresholds(figures)))
    if figures.comparison is not None:
        yield from _comparison(figures.comparison)


def _share_of(figures: Figures, answerer: str) -> str:
    accuracy = figures.accuracy_of(answerer)
    return counted(figures.answered_by[answerer], "row") + ("" if accuracy is None else f", {percent(accuracy)} right")


def _accuracy(accuracy: Accuracy) -> Iterator[str]:
    main = accuracy.main
    notes = {"accuracy": f" ({main.right:,} of {main.rows:,})", "baseline": f" (always {main.commonest_gold:.60})"}
    for name, estimate in main.estimates.items():
        if main.is_of_labels or name not in ("baseline", "macro_f1"):
            yield f"{METRICS[name]}: {percent(estimate.value)}{notes.get(name, '')}, 95% interval {interval(estimate)}"
    if main.is_of_labels:
        rows = [
            (name, f"{percent(each.precision):>9} {percent(each.recall):>7} {percent(each.f1):>7} {each.support:>8,}")
            for name, each in (main.weakest_labels() if len(main.labels) > SHOWN_LABELS else main.labels.items())
        ]
        yield from _table([("", "precision  recall      F1     gold"), *rows], SHOWN_LABELS + 1)
    yield from _table([(".".join(path), percent(score.accuracy)) for path, score in accuracy.by_key().items()])


def _thresholds(figures: Figures) -> Iterator[tuple[str, str]]:
    for name, curve in figures.curves.items():
        for (metric, share), point in figures.thresholds(curve):
            if point is None:
                yield name, f"no threshold reaches {metric} {percent(share)}"
            else:
                result = f"precision {percent(point.precision)} of {counted(point.rows, 'row')}"
                result += f", recall {percent(point.recall)}"
                yield name, f"at least {threshold(point.threshold)} for {metric} {percent(share)}: {result}"


def _comparison(comparison: Comparison) -> Iterator[str]:
    flips, difference = comparison.flips[()], comparison.difference
    judged = f", {flips.fixed:,} fixed, {flips.broken:,} broken" if difference else ""
    yield f"Against {comparison.old_name}, on {counted(comparison.rows, 'row')}: {comparison.changed:,} changed{judged}"
    if difference:
        span = f"95% interval {points(difference.low)} to {points(difference.high)}"
        yield f"  Accuracy: {points(difference.value)} points, {span}, {p_value(flips.p_value)}"
        yield f"  {VERDICTS[comparison.verdict]}"
    if settings := comparison.settings():
        yield f"  Settings that differ: {', '.join(settings)}"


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


def _table(rows: list[tuple[str, str]], limit: int = SHOWN_FIELDS) -> Iterator[str]:
    width = max((len(name[:40]) for name, _ in rows[:limit]), default=0)
    yield from (f"  {name:{width}.40}  {text}" for name, text in rows[:limit])
    if len(rows) > limit:
        yield f"  and {len(rows) - limit:,} more"
