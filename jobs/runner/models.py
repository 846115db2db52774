"""A job's models: started one at a time, and checked against those that the output was begun with."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import msgspec
import ray

from ...actors.engine.models.hub import has_config
from ...actors.engine.models.identity import ModelIdentity, identify
from ...actors.engine.pooling.recipe import require_generative, require_recipe
from ...actors.worker import EngineFactory
from ...cluster.client import Client
from ...cluster.deployment import Deployment
from ...params.config import EngineConfig
from ...params.errors import InputError
from ..steps.pipeline import Stage
from ..steps.task import STUDENT_POOLING
from .plan import Plan

logger = logging.getLogger("rayform")


class Models:
    """Starts and stops a job's models. Only one runs at a time, so a cluster needs room for just the largest."""

    def __init__(self, plan: Plan, lent: Mapping[str, Client], engine_factory: EngineFactory | None) -> None:
        """Start no model yet. `lent` has the clients of already running engines, by the name of the step using each."""
        self._plan, self._lent, self._engine_factory = plan, lent, engine_factory
        self._deployment: Deployment | None = None
        self._current: tuple[tuple[EngineConfig, str | None], Client] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def look_up(self) -> None:
        """Refuse a missing or unfit model before Ray starts, if the models run on this machine."""
        if self._engine_factory is not None or not _runs_here():
            return
        tasks = self._plan.tasks
        for name in (name for name in tasks.tasks if name not in self._lent):
            task, engine = tasks.tasks[name], self._plan.engine_of(name)
            # A worker makes the full check, but late for a later model, or for one that waits for several GPUs.
            if task.engine != tasks.first.engine or engine.tensor_parallel_size > 1 or not has_config(engine):
                from ...actors.engine.models.checkpoint import Checkpoint  # It loads transformers.

                engine = Checkpoint(engine).base
            if task.embed is None:
                require_generative(engine)
            if task.student_engine:
                require_recipe(task.student_engine, STUDENT_POOLING)

    def require_same_folders(self, *, is_finished: bool) -> None:
        """Check that models in local folders have not changed since the output began, without starting them."""
        checked: list[EngineConfig] = []
        for name, step in self._plan.manifest.steps.items():
            engine = self._plan.engine_of(name)
            if (
                step.model_identity
                and engine not in checked
                and Path(engine.model).is_dir()
                and (is_finished or _runs_here())
            ):
                checked.append(engine)
                self._record(name, identify(engine))

    def identify(self, stage: Stage, rows: int) -> None:
        """Record the identity of a stage's model in the manifest, starting it only if this machine cannot read it."""
        name = stage.names[0]
        if name not in self._lent:
            uses_hub = self._engine_factory is None or getattr(self._engine_factory, "uses_hub", False)
            try:
                identity = identify(self._plan.engine_of(name), uses_hub=uses_hub)
            except InputError:
                pass
            else:
                self._record(name, identity)
                return
        self.client(stage, rows)

    def client(self, stage: Stage, rows: int) -> Client:
        """Return a client for a stage's model and adapter, starting the model for `rows` rows if it is not running."""
        name = stage.names[0]
        task = self._plan.tasks.tasks[name]
        if self._current is None or self._current[0] != (task.engine, task.lora):
            self._stop()
            adapter = self._plan.adapters.get(task.lora or "")
            if (client := self._lent.get(name)) is None:
                logger.info("starting %s for %s rows", task.engine.model, f"{rows:,}")
                engine = self._plan.engine_of(name)
                self._deployment = Deployment(adapter.with_slot(engine) if adapter else engine, self._engine_factory)
                client = self._deployment.client
            self._record(name, client.model_identity(expected=rows))
            context = client.stats().max_model_len
            for each in stage.names:
                self._plan.manifest.steps[each].context = context
            self._current = (task.engine, task.lora), adapter.attach(client) if adapter else client
        return self._current[1]

    def _stop(self) -> None:
        deployment, self._deployment, self._current = self._deployment, None, None
        if deployment is not None:
            deployment.shutdown()

    def _record(self, name: str, identity: ModelIdentity) -> None:
        """Record a model's identity for every step that uses step `name`'s engine. Raise InputError if it changed."""
        tasks = self._plan.tasks.tasks
        for step in (self._plan.manifest.steps[each] for each in tasks if tasks[each].engine == tasks[name].engine):
            if step.model_identity is None:
                step.model_identity = msgspec.to_builtins(identity)
            elif changes := msgspec.convert(step.model_identity, ModelIdentity).differences(identity):
                raise self._plan.folder.of_another_job([f"{step.model} has changed", *changes])


def _runs_here() -> bool:
    """Return whether the engines will run on this machine. On a cluster, only the workers may have the model."""
    return not ray.is_initialized() and os.environ.get("RAY_ADDRESS", "") in ("", "local")
