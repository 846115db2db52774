"""Makes the keyword arguments of public functions visible to editors, mypy and `help()`."""

import ast
import functools
import inspect
import itertools
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar, get_args

import msgspec

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class EngineArguments(TypedDict, total=False):
    """The keyword arguments of `LLM`. `EngineConfig` documents each."""

    replicas: int | tuple[int, int]
    cpus_per_replica: int | None
    device: str
    tensor_parallel_size: int
    tokenizer: str | os.PathLike[str] | None
    revision: str | None
    trust_remote_code: bool
    dtype: Any
    load_format: str
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int | None
    gpu_memory_utilization: float
    kv_cache_memory_bytes: int | None
    enable_prefix_caching: bool
    enable_chunked_prefill: bool
    enforce_eager: bool
    seed: int | None
    enable_reasoning: bool | None
    reasoning_parser: str | None
    generation_config: str
    tokenizer_revision: str | None
    secrets: Sequence[str]
    limit_mm_per_prompt: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None
    allowed_local_media_path: str | os.PathLike[str] | None
    allowed_media_domains: Sequence[str] | None
    quantization: str | None
    enable_lora: bool
    max_loras: int
    max_lora_rank: int
    hf_overrides: Mapping[str, Any] | None
    chat_template: str | os.PathLike[str] | None
    download_dir: str | os.PathLike[str] | None
    hf_token: bool | str | None
    language_model_only: bool
    structured_outputs_config: Mapping[str, Any] | None


def list_keywords(*structs: type[msgspec.Struct]) -> Callable[[FunctionT], FunctionT]:
    """Add the keys of a function's `**arguments: Unpack[...]` to its signature and its docstring.

    Each key gets the default and the docstring of the first field of that name in `structs`.
    """
    fields = {field.name: (field, struct) for struct in structs[::-1] for field in msgspec.structs.fields(struct)}

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        *parameters, rest = signature.parameters.values()
        lines = [inspect.cleandoc(function.__doc__), "", "Other Parameters:"]
        for name, kind in get_args(rest.annotation)[0].__annotations__.items():
            field, struct = fields[name]
            default = None if field.default is msgspec.NODEFAULT else field.default
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind))
            lines.append(textwrap.indent(f"{name}: {field_docs(struct)[name]}", "    "))
        function.__signature__, function.__doc__ = signature.replace(parameters=parameters), "\n".join(lines)
        return function

    return decorate


@functools.cache
def field_docs(struct: type) -> dict[str, str]:
    """Return the docstrings of a class's fields. Python keeps none, so they are read from the source."""
    definition = ast.parse(inspect.getsource(struct)).body[0]
    assert isinstance(definition, ast.ClassDef)
    parent = struct.__mro__[1]
    return (field_docs(parent) if parent.__module__ == struct.__module__ else {}) | {
        ast.unparse(field.target): str(doc.value.value)
        for field, doc in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(doc, ast.Expr) and isinstance(doc.value, ast.Constant)
    }
