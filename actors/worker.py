"""The Ray actor that owns one device and runs an engine, or one tensor-parallel rank of it, on its own thread."""

import functools
import gc
import logging
import os
import pickle
import socket
import sys
import threading
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import msgspec
import ray

from ..params import wire
from ..params.attachments import Attachment
from ..params.config import EngineConfig
from ..params.errors import RunError
from ..params.outputs import RequestOutput, TokenCounts
from .activity import Activity, measure_activity
from .attachments import WorkerAttachments
from .engine.models.identity import ModelIdentity, identify

if TYPE_CHECKING:
    from .engine.engine import AnyEngine
    from .grammar.constraint import Constraint

EngineFactory = Callable[[EngineConfig], Any]

# Each report costs a few milliseconds in three processes, so outputs that are not urgent are batched for this long.
REPORT_SECONDS = 0.5
# Enough spinning to keep a thread awake between kernels. With OpenMP's default of 300,000, a waiting thread takes the
# core from the thread it waits for, and one busy process beside the engine makes a step 20 times as slow.
OPENMP_SPINS = 10_000
OBJECTS_PER_COLLECTION = 50_000
SWITCH_SECONDS = 0.001


def real_engine(config: EngineConfig) -> "AnyEngine":
    gc.disable()  # Importing torch and transformers creates many long-lived objects, which each GC would scan.
    from .engine.engine import new_engine

    gc.freeze()
    gc.enable()
    usual = gc.get_threshold()
    gc.set_threshold(OBJECTS_PER_COLLECTION)  # numba also creates many while the engine is built.
    engine = new_engine(config)
    if config.device == "cuda":  # A GPU has only one step queued, so it idles if the engine waits long for the GIL.
        sys.setswitchinterval(SWITCH_SECONDS)
    else:
        gc.set_threshold(*usual)
    return engine


class Worker:
    """Runs an engine on a thread, takes requests through `accept`, and returns outputs through `report`.

    The driver keeps one `report` call open, and makes one `accept` call at a time, so that both stay in order.
    """

    def __init__(self, config: EngineConfig, rank: int, constraint_bytes: int, log_level: int) -> None:
        self._config = config
        self._rank = rank
        self._constraints = ConstraintCache(constraint_bytes)
        self._attachments = WorkerAttachments()
        self._omitting: set[int] = set()
        """The ids of the open requests whose outputs leave out their prompts."""
        self._listener: socket.socket | None = None
        self._has_work = threading.Event()
        self._changed = threading.Condition()
        self._outputs: list[tuple[int, bool, bytes]] = []
        self._notices: list[wire.Notice] = []
        self._fallbacks: list[str] = []
        self._running = False
        self._step_started = 0.0
        self._should_flush = False
        self._failure: str | None = None
        self._set_up_process(log_level)

    def locate(self) -> tuple[int, str]:
        return os.getpid(), ray.get_runtime_context().get_node_id()

    def set_environment(self, variables: dict[str, str]) -> None:
        os.environ.update(variables)

    def visible_gpus(self) -> str:
        return os.environ.get("CUDA_VISIBLE_DEVICES", "")

    def identify(self, config: EngineConfig, uses_hub: bool) -> ModelIdentity:
        return identify(config, uses_hub=uses_hub)

    def activity(self) -> Activity:
        return measure_activity(self._config)

    def open_rendezvous(self) -> int:
        """Listen on a loopback port, and return it, for the other tensor-parallel ranks on this node to connect to."""
        self._listener = socket.create_server(("127.0.0.1", 0))
        return int(self._listener.getsockname()[1])

    def start(self, pinned_config: EngineConfig, pickled_factory: bytes, rendezvous_port: int | None) -> list[str]:
        """Build the engine on its thread, and wait for it. Return the messages of any fallbacks that it took."""
        self._config = pinned_config
        built: Future[None] = Future()
        threading.Thread(target=self._run, args=(pickled_factory, rendezvous_port, built), daemon=True).start()
        built.result()
        return self._fallbacks

    def vocabulary(self) -> bytes:
        return pickle.dumps(self._engine.vocabulary)

    def context(self) -> int:
        return self._engine.context

    def reset_prefix_cache(self) -> None:
        self._engine.reset_prefix_cache()

    def accept(
        self, data: bytes, grammars: dict[str, "bytes | ray.ObjectRef[bytes]"], attached: dict[int, list[Attachment]]
    ) -> list[str]:
        """Apply the aborts and add the requests of an encoded `wire.WorkerInput`, with any grammars new to this worker.

        Returns the keys of the grammars that the worker does not keep, which the driver must send again when needed.
        """
        work = msgspec.msgpack.decode(data, type=wire.WorkerInput)
        for request_id in work.aborts:
            self._engine.abort(request_id)
        self._forget(work.aborts)
        pickled = {key: each if isinstance(each, bytes) else ray.get(each) for key, each in grammars.items()}
        shared_params = functools.cache(wire.unpack_params)
        for request_id, body, index, seed in work.requests:
            packed = work.params[index]
            try:
                # Logits processors may keep state, so each request gets its own copy.
                params = wire.unpack_params(packed) if packed.processors else shared_params(packed)
                constraint = self._constraint(packed.constraint_key, pickled)
                files = self._attachments.load(request_id, attached[request_id]) if request_id in attached else ()
                request = wire.decode_body(body, params, files)
            except Exception as error:
                self._publish([RequestOutput.failed(request_id, wire.describe(error), packed.samples)], flush=True)
            else:
                if request.omits_prompt:
                    self._omitting.add(request_id)
                self._engine.add(request_id, request, seed, constraint)
                if files:  # Attachments may be slow to arrive, so start the engine without waiting for the rest.
                    self._has_work.set()
        self._has_work.set()  # Only now, so that an idle engine starts on the whole batch.
        return [key for key in grammars if key not in self._constraints] + self._constraints.trim()

    def report(self, timeout: float) -> bytes:
        """Wait briefly for outputs and notices, and return them as an encoded `wire.WorkerReport`.

        Returns well within `timeout` seconds. Raises a RunError if the engine has failed, or one step has taken longer
        than `timeout`.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._running or self._should_flush or self._failure, timeout / 4)
            self._changed.wait_for(lambda: self._should_flush or self._failure, REPORT_SECONDS)
            if self._running and not self._failure and time.monotonic() - self._step_started > timeout:
                self._failure = f"a step has not ended in {timeout:g} seconds"
            if self._failure and not self._outputs:
                raise RunError(self._failure)
            counts = self._engine.counts if self._rank == 0 else TokenCounts()
            report = wire.WorkerReport(self._outputs, counts, self._notices)
            self._outputs, self._notices, self._should_flush = [], [], False
        return msgspec.msgpack.encode(report)

    def _set_up_process(self, log_level: int) -> None:
        # Ray sets OMP_NUM_THREADS from the actor's own CPUs, but here the placement group holds them.
        threads = (self._config.cpus_per_replica or 1) // self._config.tensor_parallel_size
        os.environ["OMP_NUM_THREADS"] = str(max(threads, 1))
        os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPINS))  # It is read when torch or numba loads.
        if log_level > logging.DEBUG:
            os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
        logger = logging.getLogger("rayform")
        logger.setLevel(log_level)
        logger.addHandler(CallbackHandler(self._notify))
        logger.propagate = False
        logger.getChild("fallbacks").addHandler(CallbackHandler(lambda notice: self._fallbacks.append(notice[1])))

    def _run(self, pickled_factory: bytes, rendezvous_port: int | None, built: Future[None]) -> None:
        try:
            if rendezvous_port is not None:
                from .engine.execution.rendezvous import join_ranks

                join_ranks(self._config, self._rank, rendezvous_port, self._listener)
            self._engine: AnyEngine = pickle.loads(pickled_factory)(self._config)
            built.set_result(None)
            if self._rank == 0:
                self._run_engine_loop()
            self._engine.follow()
            raise RunError(f"rank {self._rank} has stopped following")
        except BaseException as error:  # The actor outlives this thread, so record the failure for `report`.
            traceback.print_exc()
            if not built.done():
                kind = ValueError if isinstance(error, ValueError) else RuntimeError
                built.set_exception(kind(wire.describe(error)))
            with self._changed:
                self._failure = wire.describe(error)
                self._changed.notify()

    def _run_engine_loop(self) -> None:
        while True:
            self._has_work.wait()
            self._has_work.clear()
            with self._changed:
                self._running, self._step_started = True, time.monotonic()
                self._changed.notify()
            outputs: list[RequestOutput] = []
            while self._engine.busy:
                if outputs:
                    self._publish(outputs, flush=not all(output.finished for output in outputs))
                outputs = self._engine.step()
                self._step_started = time.monotonic()
            self._running = False
            self._publish(outputs, flush=True)

    def _constraint(self, key: str | None, pickled: dict[str, bytes]) -> "Constraint | None":
        if key is None:
            return None
        if key not in self._constraints:
            from .grammar.constraint import Constraint

            self._constraints.put(key, Constraint(pickle.loads(pickled[key]), self._engine.vocabulary))
        return self._constraints.get(key)

    def _publish(self, outputs: list[RequestOutput], flush: bool) -> None:
        for output in outputs:
            if int(output.request_id) in self._omitting:
                output.omit_prompt()
        encoded = [_encode(output) for output in outputs]
        self._forget([request_id for request_id, finished, _ in encoded if finished])
        with self._changed:
            self._outputs += encoded
            # The driver must learn of free slots before the engine runs out of waiting requests.
            if flush or 2 * len(self._outputs) >= self._config.max_num_seqs:
                self._should_flush = True
                self._changed.notify()

    def _forget(self, request_ids: list[int]) -> None:
        self._attachments.end(request_ids)
        self._omitting.difference_update(request_ids)

    def _notify(self, notice: wire.Notice) -> None:
        with self._changed:
            self._notices.append(notice)
            self._should_flush = True
            self._changed.notify()


def _encode(output: RequestOutput) -> tuple[int, bool, bytes]:
    request_id = int(output.request_id)
    try:
        return request_id, output.finished, wire.encode_output(output)
    except (ValueError, TypeError, RecursionError) as error:
        failure = RequestOutput.failed(request_id, wire.describe(error), len(output.outputs))
        return request_id, True, wire.encode_output(failure)


class ConstraintCache:
    """An LRU cache of constraints, limited in bytes. A running request keeps its constraint alive after eviction."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._nbytes = 0
        self._entries: OrderedDict[str, tuple[Constraint, int]] = OrderedDict()

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def put(self, key: str, constraint: "Constraint") -> None:
        nbytes = constraint.nbytes
        self._entries[key] = constraint, nbytes
        self._nbytes += nbytes

    def get(self, key: str) -> "Constraint":
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def trim(self) -> list[str]:
        dropped = []
        while self._nbytes > self._limit and len(self._entries) > 1:
            key, (_, nbytes) = self._entries.popitem(last=False)
            self._nbytes -= nbytes
            dropped.append(key)
        return dropped


class CallbackHandler(logging.Handler):
    def __init__(self, callback: Callable[[wire.Notice], None]) -> None:
        super().__init__()
        self._callback = callback

    def emit(self, record: logging.LogRecord) -> None:
        self._callback((record.levelno, self.format(record)))
