"""The engine in this process, with no Ray, doing all the work that `LLM.chat` does."""

from collections import Counter

import msgspec
import workloads

from rayform import RequestOutput, SamplingParams
from rayform.actors.engine.engine import Engine
from rayform.actors.grammar import compiler
from rayform.actors.grammar.constraint import Constraint
from rayform.params.config import EngineConfig
from rayform.params.requests import ChatPrompt, Request


def start(model: str = workloads.MODEL, **arguments: object) -> Engine:
    engine = Engine(EngineConfig.from_arguments(model, **workloads.ENGINE | arguments))
    chat(engine, workloads.warm_up())
    return engine


def chat(engine: Engine, rows: list[workloads.Row]) -> list[RequestOutput]:
    params = [SamplingParams(**row["params"]) for row in rows]
    keys = [msgspec.json.encode(each.structured_outputs) for each in params]
    uses, constraints = Counter(keys), {}
    for index, (row, each, key) in enumerate(zip(rows, params, keys, strict=True)):
        if each.structured_outputs and key not in constraints:
            grammar = compiler.compile_grammar(each.structured_outputs, engine.vocabulary, uses[key])
            constraints[key] = Constraint(grammar, engine.vocabulary)
        engine.add(index, Request(ChatPrompt(row["messages"]), each), index, constraints.get(key))
    outputs = []
    while engine.busy:
        outputs += engine.step()
    return sorted(outputs, key=lambda output: int(output.request_id))
