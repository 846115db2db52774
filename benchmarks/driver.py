"""How many requests a second one driver passes, against replicas that answer at once.

python benchmarks/driver.py [--requests N] [--replicas N]
"""

import argparse
import json
import time
from collections import deque
from collections.abc import Iterator

from rayform import CompletionOutput, RequestOutput, SamplingParams
from rayform.cluster.deployment import Deployment
from rayform.params.config import EngineConfig
from rayform.params.outputs import TokenCounts
from rayform.params.requests import ChatPrompt, Request

# Messages have the size of a small extraction task's.
INSTRUCTIONS = "Extract the venue's details from the text, and answer in JSON. " * 8
PROMPT_TOKENS = list(range(1000, 1200))
ANSWER = "word " * 40
ANSWER_TOKENS = list(range(1000, 1050))


class InstantEngine:
    vocabulary = None

    def __init__(self, config: EngineConfig) -> None:
        self.counts, self.context = TokenCounts(), 2048
        self._waiting: deque[int] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def add(self, request_id: int, *_: object) -> None:
        self._waiting.append(request_id)

    def abort(self, request_id: int) -> None:
        """Its answer is on the way already, and the driver drops it."""

    def step(self) -> list[RequestOutput]:
        samples = [CompletionOutput(0, ANSWER, ANSWER_TOKENS, finish_reason="stop", valid=True)]
        finished = [self._waiting.popleft() for _ in range(len(self._waiting))]
        return [RequestOutput(str(request_id), INSTRUCTIONS, PROMPT_TOKENS, samples, True) for request_id in finished]


def requests(count: int, word: str = "Venue") -> Iterator[Request]:
    params = SamplingParams(temperature=0, max_tokens=160)
    for index in range(count):
        messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": f"{word} {index}."}]
        yield Request(ChatPrompt(messages), params, salt=index)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200_000)
    parser.add_argument("--replicas", type=int, default=2)
    arguments = parser.parse_args()
    config = EngineConfig(model="instant", device="cpu", replicas=arguments.replicas, cpus_per_replica=1)
    with Deployment(config, InstantEngine) as deployment:
        list(deployment.client.run(requests(2000, "Warm-up")))  # Equal requests would not be sent again.
        started = time.perf_counter()
        answered = sum(output.outputs[0].valid for output in deployment.client.run(requests(arguments.requests)))
        seconds = time.perf_counter() - started
    print(json.dumps({"replicas": arguments.replicas, "answered": answered, "per_second": round(answered / seconds)}))


if __name__ == "__main__":
    main()
