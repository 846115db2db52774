"""Loads the LoRA adapters that a call's `lora_request` names, and shares them with the replicas."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from ...actors.engine.models.lora.files import AdapterFiles
from ...cluster.client import Client
from ...params import checks
from ...params.config import EngineConfig
from ...params.errors import InputError
from ...params.lora import NOT_ENABLED, Adapter, LoRARequest, adapter_path
from ...params.outputs import RequestOutput
from ...params.requests import Request

AdaptersForm = LoRARequest | Sequence[LoRARequest | None] | None

KEPT_ADAPTERS = 8
"""The number of recently used adapters that stay in Ray's object store between calls."""


def read_lora_requests(given: AdaptersForm, count: int, config: EngineConfig) -> list[LoRARequest | None]:
    """Validate `lora_request`, and return a `LoRARequest` or None for each of `count` prompts."""
    listed = [given] * count if isinstance(given, LoRARequest | None) else given
    if not config.enable_lora and (not isinstance(listed, Sequence) or any(listed)):
        raise InputError(f"lora_request is not supported here: {NOT_ENABLED}")
    if not isinstance(listed, Sequence) or not all(isinstance(each, LoRARequest | None) for each in listed):
        checks.refuse("lora_request", "a LoRARequest or a list of them", given)
    if len(listed) != count:
        raise InputError(f"there are {count} prompts but {len(listed)} in lora_request")
    return list(listed)


class SharedAdapters:
    """A thread-safe cache of LoRA adapters in Ray's object store. An adapter is reloaded when its files change."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._recent: OrderedDict[tuple[int, ...], Adapter] = OrderedDict()
        self._lock = threading.Lock()

    def attach(
        self, requests: Iterable[Request | RequestOutput], wanted: Sequence[LoRARequest | None]
    ) -> Iterator[Request | RequestOutput]:
        """Yield each request with its adapter attached, or a failed output if the adapter cannot be read.

        All requests of one call get the same version of an adapter.
        """
        found: dict[str, Adapter | str] = {}
        for request, lora in zip(requests, wanted, strict=True):
            if lora is None or isinstance(request, RequestOutput):
                yield request
                continue
            if lora.path not in found:
                found[lora.path] = self._get(lora.path)
            if isinstance(adapter := found[lora.path], Adapter):
                yield msgspec.structs.replace(request, adapter=adapter)
            else:
                yield RequestOutput.failed(0, adapter, request.params.n if request.params else 1)

    def client_for(self, lora: object, config: EngineConfig) -> Client:
        """Return a client that applies a task's `lora` adapter to every request. Raise InputError if unreadable."""
        if lora is None:
            return self._client
        if not config.enable_lora:
            raise InputError(f"lora is not supported here: {NOT_ENABLED}")
        if isinstance(adapter := self._get(adapter_path("lora", lora)), str):
            raise InputError(adapter)
        return self._client.with_adapter(adapter)

    def _get(self, path: str) -> Adapter | str:
        """Return the adapter at `path`, or an error message if it cannot be read."""
        try:
            files = AdapterFiles.find(path)
            version = files.version()
            with self._lock:
                adapter = self._recent.pop(version, None) or self._client.share(files.read())
                self._recent[version] = adapter
                if len(self._recent) > KEPT_ADAPTERS:
                    self._recent.popitem(last=False)
        except (OSError, ValueError) as error:
            return str(error)
        return msgspec.structs.replace(adapter, name=files.name)
