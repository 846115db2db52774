"""From a call's `lora_request` to adapters that every replica can fetch."""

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
"""So many stay in the object store between calls."""


def read_lora_requests(given: AdaptersForm, count: int, config: EngineConfig) -> list[LoRARequest | None]:
    """One for each of `count` prompts."""
    listed = [given] * count if isinstance(given, LoRARequest | None) else given
    if not config.enable_lora and (not isinstance(listed, Sequence) or any(listed)):
        raise InputError(f"lora_request is not supported here: {NOT_ENABLED}")
    if not isinstance(listed, Sequence) or not all(isinstance(each, LoRARequest | None) for each in listed):
        checks.refuse("lora_request", "a LoRARequest or a list of them", given)
    if len(listed) != count:
        raise InputError(f"there are {count} prompts but {len(listed)} in lora_request")
    return list(listed)


class SharedAdapters:
    """It reads an adapter once, and again when its files have changed. Threads may share it."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._recent: OrderedDict[tuple[int, ...], Adapter] = OrderedDict()
        self._lock = threading.Lock()

    def attach(
        self, requests: Iterable[Request | RequestOutput], wanted: Sequence[LoRARequest | None]
    ) -> Iterator[Request | RequestOutput]:
        """Each request with its adapter, or its failure. All of one call get the same version of an adapter."""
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
        """For a task's `lora`, which all its rows share. One that cannot be read is an InputError."""
        if lora is None:
            return self._client
        if not config.enable_lora:
            raise InputError(f"lora is not supported here: {NOT_ENABLED}")
        if isinstance(adapter := self._get(adapter_path("lora", lora)), str):
            raise InputError(adapter)
        return self._client.with_adapter(adapter)

    def _get(self, path: str) -> Adapter | str:
        """The adapter, or why there is none."""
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
