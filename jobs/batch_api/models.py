"""Which model or adapter answers a request."""

import logging
from collections.abc import Collection
from pathlib import Path

from .lines import Failure, Line
from .settings import BatchSettings

logger = logging.getLogger("rayform")


class ServedModels:
    def __init__(self, settings: BatchSettings, asked_for: Collection[str]) -> None:
        """Collect the accepted model names. `asked_for` holds the names in the file, or two if it has more."""
        self._names = [*settings.served_model_names, settings.engine.model]
        self._adapters = list(settings.lora_modules)
        if len(asked_for) == 1 and not settings.served_model_names and not self._adapters:
            [name] = asked_for  # The file was written for another service, so its one name must mean this model.
            if not self._is_base(name):
                logger.warning("the requests name the model %.200r, and %s answers them", name, self._names[0])
                self._names.append(name)

    def name_for(self, line: Line) -> str | Failure:
        """Return the model or adapter name for a line's result, or a Failure if the line's model is not served."""
        name = model_of(line)
        if name is not None and name in self._adapters:
            return name
        if name is None or self._is_base(name):
            return self._names[0]
        served = ", ".join([*self._names, *self._adapters])
        message = f"the model {name!r:.200} is not served, only {served}; --served-model-name adds a name"
        return Failure(message, "model_not_found", 404)

    def _is_base(self, name: str) -> bool:
        """Return whether `name` refers to the base model, allowing for different spellings of a folder's path."""
        return any(Path(name).absolute() == Path(served).absolute() for served in self._names)


def model_of(line: Line) -> str | None:
    return str(name) if (name := line.body.get("model")) else None
