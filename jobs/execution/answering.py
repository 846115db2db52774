"""Sends the rows of a table to the engines, and lines their outputs up with them."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ...params.outputs import RequestOutput
from ...params.requests import Request
from ...params.sampling import SamplingParams
from ..spec.rows import BadRow

if TYPE_CHECKING:
    from ...cluster.client import Client


def answer(
    client: "Client", rows: Iterable[Request | BadRow], expected: int | None = None
) -> list[tuple[SamplingParams, RequestOutput]]:
    """Each row's params and output, in the rows' order. Rows are read only as the engines have room for them."""
    params: list[SamplingParams] = []
    outputs: dict[int, RequestOutput] = {}
    row_of_request: list[int] = []

    def requests() -> Iterator[Request]:
        for position, row in enumerate(rows):
            assert row.params is not None
            params.append(row.params)
            if isinstance(row, BadRow):
                outputs[position] = RequestOutput.failed(position, row.error, row.params.n)
            else:
                row_of_request.append(position)
                yield row

    for output in client.run(requests(), expected):
        output.prompt = None  # No column holds it, and it may be far longer than the answer.
        outputs[row_of_request[int(output.request_id)]] = output
    return [(row_params, outputs[position]) for position, row_params in enumerate(params)]
