"""Secret environment variables, such as HF_TOKEN, that workers need.

Ray shows a runtime_env in its listings and logs, so secrets are passed only as arguments of remote calls.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from ...params.errors import InputError


@dataclass(frozen=True)
class Secrets:
    variables: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def read(cls, names: Iterable[str]) -> Self:
        """Read the environment variables that the user named. No others are sent to workers."""
        return cls({name: _value(name) for name in names})

    def install(self) -> None:
        os.environ.update(self.variables)


def _value(name: str) -> str:
    value = os.environ.get(name)
    if not value and name == "HF_TOKEN":
        from huggingface_hub import get_token

        value = get_token()  # What `hf auth login` has stored.
    if not value:
        # `--secrets $HF_TOKEN` passes the token itself as the name, so hide a name that could be a secret.
        is_plain_name = name.isupper() and "_" in name
        shown = name if is_plain_name else f"{name[:3]}..."
        raise InputError(f"secrets names the environment variable {shown}, which is not set")
    return value
