"""The self-check: compares a backend's operations with the float32 reference, on random inputs of a model's shapes."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from ..quantized import Scheme
from ..reference import Kernels
from ..specs import Activation, Attention, Recurrence, Routing
from . import cases
from .cases import Case, Trial
from .quantized_cases import fp8_products, quantized_experts, quantized_products

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
"""The largest allowed relative error of any row, for each dtype."""
LARGE_CASES = {"long_attention", "busy_experts"}
"""The cases that are too slow for Triton's interpreter in any but the largest tiles."""

Spec = Attention | Recurrence | Activation | Routing | Scheme


def find_faults(kernels: Kernels, hidden_size: int, vocab_size: int, specs: Sequence[Spec]) -> dict[str, str]:
    """Run the self-check, and return the reason for each failed case by its name. Only the specs' shapes are used."""
    faults: dict[str, str] = {}
    for name, case in cases_for(hidden_size, vocab_size, specs):
        try:
            if not (error := error_of(case, kernels)) <= TOLERANCES[kernels.dtype]:
                faults[name] = f"{name} is off by {error:.2g}"
        except Exception as failure:  # No C compiler for Triton's launcher, a GPU that it does not know, and so on.
            faults[name] = f"{type(failure).__name__}: {failure}"
    return faults


def cases_for(hidden_size: int, vocab_size: int, specs: Sequence[Spec]) -> list[tuple[str, Case]]:
    """Return the name and the function of each self-check case that applies to a model with these shapes."""
    found = [
        *(partial(case, size=hidden_size) for case in (cases.norms, cases.rows, cases.products)),
        partial(cases.copies),
        *(partial(case, size=vocab_size) for case in (cases.masks, cases.penalties, cases.draws)),
    ]
    per_token = max((spec.per_token for spec in specs if isinstance(spec, Routing)), default=0)
    for spec in specs:
        if isinstance(spec, Attention):
            own = (cases.attention, cases.long_attention) if spec.cached else (cases.encoding,)
            found += [partial(case, layer=spec) for case in own]
        elif isinstance(spec, Routing):
            found.append(partial(cases.routes, size=hidden_size, routing=spec))
        elif isinstance(spec, Activation):
            found.append(partial(cases.activations, size=hidden_size, activation=spec))
            if per_token:
                for case in (cases.experts, cases.busy_experts):
                    found.append(partial(case, size=hidden_size, activation=spec, per_token=per_token))
        elif isinstance(spec, Scheme):
            found.append(partial(quantized_products, size=hidden_size, scheme=spec))
            if spec.kind == "fp8":
                found.append(partial(fp8_products, size=hidden_size, scheme=spec))
            for activation in specs if per_token else ():
                if isinstance(activation, Activation):
                    found.append(partial(quantized_experts, size=hidden_size, scheme=spec, activation=activation))
        else:
            found.append(partial(cases.recurrence, layer=spec))
    return [(case.func.__name__, case) for case in found]


def error_of(case: Case, kernels: Kernels) -> float:
    """Run a case on `kernels` and on the float32 reference, and return the largest relative error of any row.

    The error is infinite if the two differ in an integer result, or in which values are finite.
    """
    backends = kernels, Kernels(kernels.device, torch.float32)
    worst = 0.0
    for actual, expected in zip(*(case(Trial(each, kernels.dtype)) for each in backends), strict=True):
        if not expected.is_floating_point():
            worst = max(worst, 0.0 if torch.equal(actual, expected) else math.inf)
        elif not torch.equal(actual.isfinite(), expected.isfinite()):
            return math.inf
        else:
            actual, expected = (values.float().nan_to_num(0, 0, 0) for values in (actual, expected))
            errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
            worst = max(worst, float(errors.max()))
    return worst
