"""Run a language model over many rows, and get answers that fit a schema."""

import logging
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

# In a checkout, the other packages stand beside this one instead of inside it.
_checkout = Path(__file__).parent.parent
if (_checkout / "pyproject.toml").exists():
    __path__.append(str(_checkout))

# A logger's filter does not see its children's records, so each logger gets it.
for _name in ("rayform", "rayform.fallbacks"):
    logging.getLogger(_name).addFilter(import_module(".jobs.files.printable", __name__).scrub_record)

if TYPE_CHECKING:
    from .actors.grammar.constraint import compile_constraint
    from .inputs import TextPrompt, TokensPrompt
    from .jobs.api.batch import BatchJob
    from .jobs.api.llm import LLM
    from .jobs.api.reports import report
    from .jobs.report.report import Report
    from .jobs.steps.task import Task
    from .params.engine_args import EngineArgs
    from .params.errors import InputError, RayformError, RunError, StorageError
    from .params.outputs import (
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingRequestOutput,
        RequestOutput,
        ScoringRequestOutput,
    )
    from .params.pooling import PoolingParams
    from .params.quote import Quote, Quoted
    from .params.sampling import SamplingParams
    from .params.structured import ConstraintError, StructuredOutputsParams

__all__ = [
    "LLM",
    "BatchJob",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "ConstraintError",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "InputError",
    "PoolingParams",
    "Quote",
    "Quoted",
    "RayformError",
    "Report",
    "RequestOutput",
    "RunError",
    "SamplingParams",
    "ScoringRequestOutput",
    "StorageError",
    "StructuredOutputsParams",
    "Task",
    "TextPrompt",
    "TokensPrompt",
    "compile_constraint",
    "report",
]

# Each name loads on first use, so that `import rayform` loads neither Ray nor torch.
_HOMES = {
    "LLM": ".jobs.api.llm",
    "BatchJob": ".jobs.api.batch",
    "ClassificationRequestOutput": ".params.outputs",
    "CompletionOutput": ".params.outputs",
    "ConstraintError": ".params.structured",
    "EmbeddingRequestOutput": ".params.outputs",
    "EngineArgs": ".params.engine_args",
    "InputError": ".params.errors",
    "PoolingParams": ".params.pooling",
    "Quote": ".params.quote",
    "Quoted": ".params.quote",
    "RayformError": ".params.errors",
    "Report": ".jobs.report.report",
    "RunError": ".params.errors",
    "StorageError": ".params.errors",
    "RequestOutput": ".params.outputs",
    "SamplingParams": ".params.sampling",
    "ScoringRequestOutput": ".params.outputs",
    "StructuredOutputsParams": ".params.structured",
    "Task": ".jobs.steps.task",
    "TextPrompt": ".inputs",
    "TokensPrompt": ".inputs",
    "compile_constraint": ".actors.grammar.constraint",
    "report": ".jobs.api.reports",
}


def __getattr__(name: str) -> object:
    if name in ("inputs", "outputs", "sampling_params"):
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
