"""All rows of an output come from one model, however many runs it takes."""

import os
from pathlib import Path

import msgspec
import ray

from ...actors.engine.models.identity import ModelIdentity, identify
from ...params.config import EngineConfig
from ..store.manifest import Provenance
from .job_output import JobOutput
from .plan import Plan


def require_model(plan: Plan) -> int | None:
    """So that a misspelt name need not wait for Ray. Returns its context, where it can be looked up."""
    if not _runs_here():
        return None
    from ...actors.engine.models.checkpoint import Checkpoint

    return Checkpoint(pinned_engine(plan, plan.earlier_runs())).max_model_len


def pinned_engine(plan: Plan, earlier: Provenance | None) -> EngineConfig:
    """A name on the Hub may have moved on, and a resume stays at the commit of the earlier runs."""
    recorded = None if earlier is None else _recorded(earlier)
    return plan.settings.engine if recorded is None else recorded.pin(plan.settings.engine)


def require_same_local_model(output: JobOutput) -> None:
    """Before an engine has started, or where none will because the output is finished."""
    engine = pinned_engine(output.plan, output.provenance)
    if output.provenance.model_identity and Path(engine.model).is_dir() and (_runs_here() or not output.missing):
        record_model(output, identify(engine))


def record_model(output: JobOutput, identity: ModelIdentity) -> None:
    """Another model than that of the earlier runs is an InputError."""
    if (recorded := _recorded(output.provenance)) is None:
        output.provenance.model_identity = msgspec.to_builtins(identity)
    elif changes := recorded.differences(identity):
        raise output.plan.folder.of_another_job([f"{output.plan.settings.engine.model} has changed", *changes])


def _recorded(provenance: Provenance) -> ModelIdentity | None:
    return None if provenance.model_identity is None else msgspec.convert(provenance.model_identity, ModelIdentity)


def _runs_here() -> bool:
    """On a cluster, only the workers may have the model."""
    return not ray.is_initialized() and os.environ.get("RAY_ADDRESS", "") in ("", "local")
