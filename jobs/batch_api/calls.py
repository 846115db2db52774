"""Sends the lines of a batch file to the engines. A line becomes one engine request for each of its prompts."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count

from ...cluster.client import Client
from ...params import wire
from ...params.lora import Adapter
from ...params.outputs import RequestOutput
from ...params.requests import Request
from .lines import Failure, Line
from .models import ServedModels
from .requests import BodyReader, Reply
from .responses import Responder, Result, failed


@dataclass
class Call:
    line: Line
    model: str = ""
    reply: Reply = Reply(None)  # noqa: RUF009
    requests: list[Request | RequestOutput] = field(default_factory=list)
    outputs: dict[int, RequestOutput] = field(default_factory=dict)
    prompts: int = 1

    @classmethod
    def of(cls, line: Line, models: ServedModels, reader: BodyReader) -> "Call":
        if isinstance(model := models.name_for(line), Failure):
            failure = model
        else:
            try:
                requests, reply = reader.read(line)
                return cls(line._replace(body={}), model, reply, [*requests], prompts=len(requests))
            except (ValueError, TypeError, OverflowError, RecursionError) as error:
                failure = Failure(wire.describe(error))
        return cls(line._replace(body={}, failure=failure), requests=[RequestOutput.failed(0, failure.message)])

    @property
    def size(self) -> int:
        images = (image for each in self.requests if isinstance(each, Request) for image in each.prompt.images)
        return self.line.size + sum(map(len, images))

    def result(self, responder: Responder) -> Result:
        if self.line.failure is not None:
            return failed(self.line, self.line.failure)
        return responder.result(self.line, self.model, self.reply, [self.outputs[each] for each in range(self.prompts)])


def finished_calls(
    client: Client, calls: Iterator[Call], adapters: dict[str, Adapter], expected: int
) -> Generator[Call, None, None]:
    """Send the calls' requests, and yield each call once all its outputs have arrived.

    `calls` is consumed only as fast as the engines have room.
    """
    sent: dict[int, tuple[Call, int]] = {}

    def requests() -> Iterator[Request | RequestOutput]:
        numbers = count()
        for call in calls:
            unsent, call.requests = call.requests, []
            for place, request in enumerate(unsent):
                sent[next(numbers)] = call, place
                if isinstance(request, Request):
                    request.adapter = adapters.get(call.model)
                yield request

    with closing(client.run(requests(), expected)) as outputs:
        for output in outputs:
            call, place = sent.pop(int(output.request_id))
            call.outputs[place] = output
            if len(call.outputs) == call.prompts:
                yield call
