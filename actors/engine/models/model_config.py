"""Read a checkpoint's config.json as transformers' config, with what the engine's arguments change in it."""

import difflib
import json
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as VISION_CLASSES

from ....params.config import EngineConfig
from ....params.errors import InputError, first_line
from .hub import optional_file

_FORMAT_KEYS = ("quantization_config", "compression_config")


def read_model_config(config: EngineConfig, runs_own_code: bool) -> Any:
    """Return the model's config, in the class that its architecture needs and with `hf_overrides` applied."""
    found = AutoConfig.from_pretrained(config.model, revision=config.revision, trust_remote_code=runs_own_code)
    if config.hf_overrides:
        described = _overridden(found.to_dict(), config.hf_overrides)
        try:
            found = type(found).from_dict(described)
        except Exception as error:  # Each config class validates in its own way.
            raise InputError(
                f"hf_overrides gives a config that is not valid: {' '.join(str(error).split())}"
            ) from error
    # LightOnOCR is published under Mistral 3's type, and only its architecture tells that its modules differ.
    architectures = [name.lower() for name in found.architectures or ()]
    types = [model_type for model_type, name in VISION_CLASSES.items() if name.lower() in architectures]
    if types and found.model_type in VISION_CLASSES and found.model_type not in types:
        aliases = {alias: getattr(found, alias) for alias in found.attribute_map}
        found = CONFIG_MAPPING[types[0]].from_dict(found.to_dict() | aliases | {"model_type": types[0]})
    return found


def read_quantization_config(config: EngineConfig, model_config: Any) -> Any:
    """Return the description of the checkpoint's quantized weights, or None if they are dense."""
    configs = (model_config, model_config.get_text_config())
    described = next(filter(None, (getattr(each, key, None) for each in configs for key in _FORMAT_KEYS)), None)
    # NVIDIA's ModelOpt names no quant_method in older versions, and often writes only hf_quant_config.json.
    if described is None and (file := optional_file(config.model, "hf_quant_config.json", config.revision)):
        described = _read_modelopt_file(file)
    elif not (isinstance(described, dict) and "quant_algo" in described):
        return described
    return described | {"quant_method": "modelopt"}


def _read_modelopt_file(file: Path) -> dict[str, Any]:
    try:
        whole = json.loads(file.read_bytes())
        return dict(whole.get("quantization", whole))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"its {file.name} cannot be read: {first_line(error)}") from error


def _overridden(described: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge overrides into a config's dict. A key that only the text config has goes there, and is not lost."""
    described = dict(described)
    for key, value in map(_current_spelling, overrides.items()):
        if key not in described and key not in _FORMAT_KEYS and isinstance(described.get("text_config"), dict):
            key, value = "text_config", {key: value}
        if key not in described and key not in _FORMAT_KEYS:
            nearest = "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(key, described, n=1))
            raise InputError(f"hf_overrides sets {key}, which its config does not have{nearest}")
        old = described.get(key)
        if isinstance(old, dict) and isinstance(value, dict):
            value = _overridden(old, value) if "model_type" in old else _merged(key, old, value)
        if key == "num_hidden_layers" and isinstance(value, int) and described.get("layer_types"):
            described["layer_types"] = described["layer_types"][:value]
        described[key] = value
    return described


def _merged(key: str, old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Merge an override into a nested dict of the config.

    Gemma has rotary settings for each layer type. Flat settings beside them would be ignored, so they are refused.
    """
    if old and all(isinstance(each, dict) for each in old.values()) and not new.keys() <= old.keys():
        raise InputError(f"hf_overrides must give {key} for each of {' and '.join(old)}")
    return old | {
        name: _merged(name, old[name], value) if isinstance(old.get(name), dict) and isinstance(value, dict) else value
        for name, value in new.items()
    }


def _current_spelling(entry: tuple[str, Any]) -> tuple[str, Any]:
    """Translate the keys of transformers 4, which model cards still use, to those of transformers 5."""
    key, value = entry
    if key == "rope_theta":
        return "rope_parameters", {key: value}
    if key in ("rope_scaling", "rope_parameters") and isinstance(value, dict | None):
        value = {"rope_type": "default"} if value is None else value
        return "rope_parameters", value | ({"rope_type": value["type"]} if "type" in value else {})
    return "dtype" if key == "torch_dtype" else key, value
