"""How a model pools, read from its config.json and sentence-transformers files without torch or transformers."""

import json
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from ....params.config import EngineConfig
from ....params.errors import InputError, first_line
from ....params.pooling import PoolingParams, wrong_task

ENCODER_TYPES = ("bert", "camembert", "distilbert", "modernbert", "mpnet", "roberta", "xlm-roberta")
MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
"""The pooling modes, in the order in which several are concatenated, each with its flag's name in older files."""


@dataclass(frozen=True)
class Dense:
    """A linear layer of sentence-transformers, after the pooling."""

    folder: str
    activation: str
    """The name of a torch class, such as Tanh."""


@dataclass
class Recipe:
    """A pooling model's settings: how a text is prepared, and how the hidden states become a vector."""

    model: str
    task: str
    """"embed" or "classify". A classifier with one label also scores pairs."""
    size: int
    """The embedding's dimensions, or the number of labels."""
    modes: list[str]
    dense: list[Dense] = field(default_factory=list)
    activation: str | None = None
    """The function that is applied to the output last, by default: normalize, sigmoid or softmax."""
    max_length: int | None = None
    lowercases: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    pools_prompt: bool = True

    def check(self, params: PoolingParams) -> None:
        """Raise an InputError if the model cannot serve these params."""
        if params.task == "score" and self.task == "classify" and self.size != 1:
            raise InputError(f"{self.model} has {self.size} labels, and score needs a cross-encoder with one")
        if self.task != ("classify" if params.task == "score" else params.task):
            raise InputError(wrong_task(self.model, self.task, params.task))
        if params.dimensions and self.task != "embed":
            raise InputError(f"dimensions is for embedding models, and {self.model} is a classifier")
        if (params.dimensions or 0) > self.size:
            raise InputError(f"dimensions is {params.dimensions}, but the embeddings of {self.model} have {self.size}")
        if params.prompt_name is not None and params.prompt_name not in self.prompts:
            known = ", ".join(self.prompts) or "none"
            raise InputError(f"{self.model} has no prompt named {params.prompt_name!r}; it has {known}")

    def prompt(self, params: PoolingParams) -> str:
        return self.prompts.get(params.prompt_name or self.default_prompt or "") or ""


def read_recipe(config: EngineConfig) -> Recipe | None:
    """Return the model's pooling settings, or None for a generative model."""
    try:
        return _read(config)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"a settings file lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"cannot load the model {config.model}: {cause}") from error


def require_recipe(config: EngineConfig, params: PoolingParams) -> Recipe:
    """Return the model's pooling settings, or raise InputError if it cannot serve these params."""
    if (recipe := read_recipe(config)) is None:
        raise InputError(wrong_task(config.model, "generate", params.task))
    recipe.check(params)
    return recipe


def require_generative(config: EngineConfig) -> None:
    if recipe := read_recipe(config):
        raise InputError(wrong_task(config.model, recipe.task, "generate"))


def _read(config: EngineConfig) -> Recipe | None:
    from ..models.hub import optional_file  # Most callers of this module never need the Hub's client.

    def read(name: str) -> Any:
        path = optional_file(config.model, name, config.revision, config.download_dir)
        return json.loads(path.read_bytes()) if path else {}

    if not (described := read("config.json")):  # An adapter.
        return None
    described |= config.hf_overrides or {}
    is_encoder = described.get("model_type") in ENCODER_TYPES and not described.get("is_decoder")
    if any(name.endswith("ForSequenceClassification") for name in described.get("architectures") or ()):
        shared = read("config_sentence_transformers.json")
        recipe = _classifier(config.model, described, shared, is_encoder)
    elif (modules := read("modules.json")) or is_encoder:
        shared = read("config_sentence_transformers.json")
        recipe = Recipe(config.model, "embed", described.get("hidden_size") or described["dim"], ["mean"])
        for module in modules:
            kind, folder = module["type"].rpartition(".")[2], PurePosixPath(module["path"])
            if folder.is_absolute() or ".." in folder.parts:
                raise InputError(f"the modules.json of {config.model} names a folder outside the model: {folder}")
            _add_module(recipe, kind, module["path"], read(f"{folder}/config.json") if kind in _CONFIGURED else {})
    else:
        return None
    own = read("sentence_bert_config.json")
    recipe.max_length, recipe.lowercases = own.get("max_seq_length"), bool(own.get("do_lower_case"))
    recipe.prompts, recipe.default_prompt = shared.get("prompts") or {}, shared.get("default_prompt_name")
    return recipe


_CONFIGURED = ("Pooling", "Dense")


def _add_module(recipe: Recipe, kind: str, folder: str, settings: dict[str, Any]) -> None:
    if kind == "Pooling":
        modes = settings.get("pooling_mode") or [mode for mode in MODES if settings.get(f"pooling_mode_{MODES[mode]}")]
        recipe.modes = [modes] if isinstance(modes, str) else modes
        if not recipe.modes or not set(recipe.modes) <= MODES.keys():
            raise InputError(f"{folder}/config.json of {recipe.model} must name a pooling mode: {', '.join(MODES)}")
        recipe.size *= len(recipe.modes)
        recipe.pools_prompt = settings.get("include_prompt", True)
    elif kind == "Dense" and recipe.activation is None and not settings.get("use_residual"):
        recipe.dense.append(Dense(folder, settings.get("activation_function", "Tanh").rpartition(".")[2]))
        recipe.size = settings["out_features"]
    elif kind == "Normalize":
        recipe.activation = "normalize"
    elif kind != "Transformer" or folder:
        raise InputError(f"{recipe.model} is not supported: it has the sentence-transformers module {folder or kind}")


def _classifier(model: str, described: dict[str, Any], shared: dict[str, Any], is_encoder: bool) -> Recipe:
    labels = len(described.get("id2label") or ()) or described.get("num_labels", 2)
    mode = described.get("classifier_pooling", "cls") if is_encoder else "lasttoken"
    problem = described.get("problem_type")
    activation: str | None = "sigmoid" if labels == 1 or problem == "multi_label_classification" else "softmax"
    # sentence-transformers has kept a cross-encoder's activation in each of these places.
    named = (
        shared.get("activation_fn")
        or (described.get("sentence_transformers") or {}).get("activation_fn")
        or described.get("sbert_ce_default_activation_function")
    )
    if labels == 1 and named:
        if not named.endswith((".Identity", ".Sigmoid")):
            raise InputError(f"{model} is not supported: it has the activation {named}")
        activation = "sigmoid" if named.endswith(".Sigmoid") else None
    elif problem == "regression":
        activation = None
    return Recipe(model, "classify", labels, [mode], activation=activation)
