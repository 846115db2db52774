"""A job's LoRA adapter. Every request carries it, so that it reaches replicas on any node whenever they start."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import msgspec

from ...actors.engine.models.lora.files import AdapterFiles
from ...params.config import EngineConfig
from ...params.errors import InputError
from ...params.requests import Request, TokensPrompt
from ...params.sampling import SamplingParams
from ..sources.source import MissingInput

if TYPE_CHECKING:
    from ...cluster.client import Client


@dataclass(frozen=True)
class JobAdapter:
    """A reference to a job's LoRA adapter. It holds no weights, since it is sent to actors as part of the plan."""

    files: AdapterFiles
    key: str
    rank: int

    @classmethod
    def find(cls, location: str) -> Self:
        try:
            files = AdapterFiles.find(location)
        except ValueError as error:
            raise (error if Path(location).exists() else MissingInput(error)) from None
        return cls(files, files.read().key, files.settings().highest_rank)

    def with_slot(self, engine: EngineConfig) -> EngineConfig:
        """Return the engine config with LoRA enabled and sized for just this adapter."""
        return msgspec.structs.replace(engine, enable_lora=True, max_loras=1, max_lora_rank=self.rank)

    def attach(self, client: "Client") -> "Client":
        """Return a client whose requests carry the adapter. A trial request checks that the adapter fits the model."""
        if (adapter := self.files.read()).key != self.key:
            raise InputError(f"the adapter {adapter.name} changed while the job started; run the job again")
        client = client.with_adapter(client.share(adapter))
        [trial] = client.run([Request(TokensPrompt([0]), SamplingParams(max_tokens=1, temperature=0))])
        if error := trial.outputs[0].error:
            raise InputError(error)
        return client
