"""What a manifest says of the job that wrote an output."""

from typing import Any

from ...params.errors import InputError
from ...params.structured import KINDS
from ..store.manifest import FORMAT


class Job:
    def __init__(self, manifest: dict[str, Any]) -> None:
        if manifest["format"] not in range(1, FORMAT + 1):
            raise InputError(f"it has format {manifest['format']}, and this version of rayform reads up to {FORMAT}")
        self.manifest = manifest
        self.model: str = manifest["model"]
        self.task: dict[str, Any] = manifest["task"]
        self.params: dict[str, Any] = self.task["sampling_params"]
        self.constraint: dict[str, Any] = self.params.get("structured_outputs") or {}
        self.kind = next((kind for kind in KINDS if self.constraint.get(kind) is not None), None)
        self.is_json = self.kind in ("json", "json_object")
        self.prefix: str = self.task.get("output_prefix", "")
        self.params_column: str | None = self.task.get("params_column")
        self.retries: list[dict[str, Any]] = [retry["sampling_params"] for retry in manifest.get("retries", [])]
        limits: list[Any] = [params.get("max_tokens") for params in (self.params, *self.retries)]
        self.max_tokens: int | None = max(limits) if all(limits) else None
        """The largest that any run had."""
        self.context: int | None = manifest.get("context") or manifest["engine"].get("max_model_len")
        self.files = [str(file["name"]) for file in manifest["input"]]
        self.input_rows: int = sum(file["rows"] for file in manifest["input"])
        bounds = (manifest.get("limit"), manifest.get("sample_rows"), self.input_rows)
        self.rows: int = min(bound for bound in bounds if bound is not None)
        """Those of the input that a finished output has."""
