import dataclasses

from rayform import SamplingParams, StructuredOutputsParams
from rayform.cluster.deployment import Deployment
from rayform.cluster.driver.policy import Policy
from rayform.params.config import EngineConfig
from rayform.params.requests import Request, TextPrompt
from tests.support.stub import Stub

# Copies of slow requests would blur the counts that most tests check.
POLICY = Policy(tick_seconds=0.2, straggler_seconds=3600)


def deploy(stub=None, policy=None, **arguments):
    """Stub replicas. `policy` is a dict of changes."""
    config = EngineConfig(model="stub", **arguments)
    return Deployment(config, stub or Stub(), dataclasses.replace(POLICY, **policy or {}))


def ask(text, stream=False, **fields):
    return Request(TextPrompt(text), SamplingParams(**fields), stream=stream)


def constrained(text="", **constraint):
    return ask(text, structured_outputs=StructuredOutputsParams(**constraint))


def rows(count, **fields):
    return [ask(f"Is {index} an even number?", **fields) for index in range(count)]


def in_order(outputs, count):
    """The first sample of each output, after checking that each request has exactly one."""
    outputs = sorted(outputs, key=lambda output: int(output.request_id))
    assert [output.request_id for output in outputs] == [str(position) for position in range(count)]
    return [output.outputs[0] for output in outputs]


def answers(deployment, requests, expected=None):
    return in_order(deployment.client.run(requests, expected), len(requests))


def texts(deployment, requests):
    return [sample.text for sample in answers(deployment, requests)]


def prompts(requests):
    return [request.prompt.text for request in requests]


def tell_seed(request, seed, sample):
    return f"{request.prompt.text} {seed}"


def tell_state(engine):
    """As `on_start`: a prompt that starts with ? is an expression, which the worker evaluates beside its engine."""
    answer = engine.stub.answer

    def evaluate(request, seed, sample):
        text = request.prompt.text
        return str(eval(text[1:], {"engine": engine})) if text.startswith("?") else answer(request, seed, sample)

    engine.stub.answer = evaluate


def inspect(deployment, expression):
    return texts(deployment, [ask(f"?{expression}")])[0]
