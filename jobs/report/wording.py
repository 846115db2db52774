"""Formats numbers and results for people to read."""

from .metrics import Estimate

METRICS = {
    "accuracy": "Accuracy",
    "baseline": "Baseline",
    "macro_f1": "Macro F1",
    "precision": "Precision by item",
    "recall": "Recall by item",
    "f1": "F1 by item",
}
VERDICTS = {
    "better": "The new run is better, by more than chance.",
    "worse": "The new run is worse, by more than chance.",
    "chance": "These rows do not show that either run is better.",
}


def percent(share: float) -> str:
    """Format a share as a percentage, without ever rounding to 0% or 100%."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{100 * share:.1f}".removesuffix(".0") + "%"


def interval(estimate: Estimate) -> str:
    return f"{percent(round(estimate.low, 9))} to {percent(round(estimate.high, 9))}"


def points(difference: float) -> str:
    """Format a difference between two shares in percentage points, with its sign."""
    return f"{100 * difference:+.1f}".removesuffix(".0") if round(difference, 3) else "0"


def p_value(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.2g}"


def threshold(value: float) -> str:
    return f"{value:.9f}".rstrip("0").rstrip(".")


def number(value: float) -> str:
    if abs(value) >= 1e15:
        return f"{value:.3g}"
    if value == int(value) or abs(value) >= 1000:
        return f"{value:,.0f}" if abs(value) >= 10_000 else f"{value:.0f}"  # A year has no comma.
    return f"{value:.4g}"


def compact(value: float) -> str:
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if max(1e4, size) <= abs(value) < 1e15:
            return f"{value / size:.3g}{letter}" if abs(value) < 999.5 * size else f"{value / size:.0f}{letter}"
    return number(value)


def total(count: int) -> str:
    return f"{count:,}" if count < 10**6 else compact(count)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
