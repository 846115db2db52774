"""The settings of `rayform run-batch`."""

from typing import Any

import msgspec

from ...params.config import ENGINE_FIELDS_THAT_CHANGE_ANSWERS, EngineConfig
from ...params.errors import InputError
from ...params.lora import NOT_ENABLED


class BatchSettings(msgspec.Struct, kw_only=True):
    input_file: str
    output_file: str
    engine: EngineConfig
    served_model_names: tuple[str, ...] = ()
    """The model names that requests may use. Results report the first."""
    lora_modules: dict[str, str] = {}
    """The paths of adapters, by the names that requests give as their model."""
    chat_template_kwargs: dict[str, Any] = {}
    """Default chat template variables, which a request's own `chat_template_kwargs` override."""
    output_tmp_dir: str | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.lora_modules and not self.engine.enable_lora:
            raise InputError(f"--lora-modules needs --enable-lora: {NOT_ENABLED}")

    def identity(self) -> dict[str, Any]:
        """Return, as JSON values, the settings that must stay the same when a run is resumed."""
        fields = ("model", "seed", "generation_config", *ENGINE_FIELDS_THAT_CHANGE_ANSWERS)
        return {
            **{name: getattr(self.engine, name) for name in fields},
            "served_model_name": list(self.served_model_names),
            "lora_modules": self.lora_modules,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
