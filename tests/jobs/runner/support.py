"""Whole jobs with no Ray: the real runner and stage, on a client that answers in this process."""

import pytest

from rayform.actors.engine.models.identity import ModelIdentity
from rayform.jobs.runner import runner
from rayform.jobs.runner.shards import ShardRunner
from rayform.params.outputs import CompletionOutput, RequestOutput, Stats
from tests.jobs.support import plan
from tests.support.stub import prompt_text


class Engines:
    """A prompt such as "a-3 needs 9 2" gives a first sample of 9 tokens and a second of 2. The text names the noise."""

    def __init__(self):
        self.requests = []

    def run(self, requests, expected=None):
        for position, request in enumerate(requests):
            if isinstance(request, RequestOutput):
                request.request_id = str(position)
                yield request
                continue
            self.requests.append(request)
            samples = [self.sample(request, index) for index in range(request.params.n)]
            yield RequestOutput(str(position), None, [1, 2], samples, finished=True)

    def sample(self, request, index):
        name, _, needs = prompt_text(request).partition(" needs ")
        needs = [int(word) for word in needs.split() if word.isdigit()] or [1]
        fits = needs[index % len(needs)] <= request.params.max_tokens
        outcome = {"finish_reason": "stop", "valid": True} if fits else {"finish_reason": "length", "error": "cut off"}
        text, constraint = f"{name} {request.salt} {index}", request.params.structured_outputs
        return CompletionOutput(index, text, [7], parsed=text if fits and constraint else None, **outcome)

    def model_identity(self, expected):
        return ModelIdentity()

    def stats(self):
        return Stats()


def in_this_process(client, engine, assignment):
    """A pool that runs the shards here, one after another."""
    yield None
    yield from map(ShardRunner(client, assignment), assignment.shards)


@pytest.fixture
def run_here(tmp_path):
    """Runs the job from `in` to `out`. Its `engines` are those of the last run."""

    def run(max_tokens=4, params=None, engines=None, **arguments):
        run.engines = engines or Engines()
        params = {"max_tokens": max_tokens} | (params or {})
        job = plan(tmp_path, **{"input": tmp_path / "in", "shard_rows": 3, "sampling_params": params} | arguments)
        return runner.run(job, use_tqdm=False, client=run.engines, pool=in_this_process)

    (tmp_path / "in").mkdir()
    return run
