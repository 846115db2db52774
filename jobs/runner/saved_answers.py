"""Checkpoints the finished requests of unfinished shards in hidden files, so that a stopped job repeats little."""

import itertools
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import msgspec
import xxhash

from ...actors.grammar.answers import JsonChecker
from ...params import wire
from ...params.class_schema import ClassSchema
from ...params.fingerprint import rough_fingerprint
from ...params.outputs import RequestOutput
from ...params.requests import Request
from ..steps.rounds import Engines
from ..store.folder import OutputFolder
from ..store.parts import saved_name

SAVE_SECONDS = 50
QUICK_SECONDS = 5
"""If a shard finished within this time, the next one saves nothing for as long, since repeating it is cheaper."""
LAST_SAVE_SECONDS = 10
"""The longest that a job waits for its answers to be saved when it is interrupted."""

_CHECKSUM_BYTES = 16
_params_encoder = msgspec.json.Encoder(enc_hook=rough_fingerprint)


class SavedAnswers:
    """Wraps the engines for one shard: saves finished outputs, and answers identical requests from earlier saves."""

    def __init__(
        self, engines: Engines, folder: OutputFolder, owner: str, shard: int, files: list[str], delay: float
    ) -> None:
        """Load the `files` that earlier runs saved. `owner` is the output's id; nothing is saved for `delay`
        seconds.
        """
        self._engines, self._folder, self._owner, self._shard = engines, folder, owner.encode(), shard
        self._files, self._keeps_from = list(files), time.monotonic() + delay
        self._earlier = {key: output for name in files for key, output in self._read(name).items()}
        self._unsaved: dict[bytes, bytes] = {}
        self._lock, self._saving, self._is_closed = threading.Lock(), threading.Lock(), False
        self._last_params: tuple[object, bytes] = None, b""
        self._checkers: dict[int, tuple[object, JsonChecker]] = {}

    def run(
        self, requests: Iterable[Request | RequestOutput], expected: int | None = None
    ) -> Generator[RequestOutput, None, None]:
        running: dict[str, Request | bytes] = {}

        def sent(request: Request | RequestOutput, position: int) -> Request | RequestOutput:
            if isinstance(request, RequestOutput):
                return request
            # Images must not stay in memory until their request ends.
            key = self._key(request) if self._earlier or request.prompt.images else None
            if key and (output := self._recalled(key, request)):
                return output
            running[str(position)] = key or request
            return request

        with closing(self._engines.run(map(sent, requests, itertools.count()), expected)) as outputs:
            for output in outputs:
                if (request := running.pop(output.request_id, None)) and time.monotonic() >= self._keeps_from:
                    self._keep(request if isinstance(request, bytes) else self._key(request), output)
                yield output

    def save(self) -> None:
        """Write the outputs that have finished since the last save to a new file. It is thread-safe."""
        with self._saving:
            with self._lock:
                outputs, self._unsaved = self._unsaved, {}
            if outputs and not self._is_closed:
                content, name = msgspec.msgpack.encode(outputs), saved_name(self._shard)
                self._folder.commit(name, xxhash.xxh3_128_digest(self._owner + content) + content)
                self._files.append(name)

    def discard(self) -> None:
        """Delete the saved files and stop saving. Call it once the shard's output file is written."""
        with self._saving:
            self._is_closed = True
            for name in self._files:
                self._folder.delete(name)

    def _read(self, name: str) -> dict[bytes, bytes]:
        with suppress(FileNotFoundError):
            data = self._folder.content(name)
            if xxhash.xxh3_128_digest(self._owner + data[_CHECKSUM_BYTES:]) == data[:_CHECKSUM_BYTES]:
                return msgspec.msgpack.decode(data[_CHECKSUM_BYTES:], type=dict[bytes, bytes])
        return {}

    def _key(self, request: Request) -> bytes | None:
        try:
            if request.params is not self._last_params[0]:
                self._last_params = request.params, _params_encoder.encode(_all_fields(request.params))
            digest = xxhash.xxh3_128(self._last_params[1] + wire.encode_body(request))
        except (TypeError, ValueError, OverflowError):  # The client fails such a request.
            return None
        for image in request.prompt.images:
            digest.update(xxhash.xxh3_128_digest(image))
        return digest.digest()

    def _keep(self, key: bytes | None, output: RequestOutput) -> None:
        if key and all(sample.finish_reason != "error" for sample in output.outputs):
            data = wire.encode_output(output)
            with self._lock:
                self._unsaved[key] = data

    def _recalled(self, key: bytes, request: Request) -> RequestOutput | None:
        if (data := self._earlier.pop(key, None)) is None:
            return None
        output, constraint = wire.decode_output(data), request.params and request.params.structured_outputs
        if constraint and isinstance(schema := constraint.json, ClassSchema):  # It may have changed since.
            if id(schema) not in self._checkers:
                self._checkers = {id(schema): (schema, JsonChecker(constraint))}
            check = self._checkers[id(schema)][1].class_error
            if any(sample.valid and check(sample.text, constraint.source) for sample in output.outputs):
                return None
        return output


def _all_fields(value: Any) -> Any:
    """Convert a struct to a list of all its fields, since which defaults msgspec omits changes after pickling."""
    return list(map(_all_fields, msgspec.structs.astuple(value))) if isinstance(value, msgspec.Struct) else value


@contextmanager
def before_stopping(save: Callable[[], None]) -> Iterator[None]:
    """On Ctrl-C or SIGTERM, call `save` before the signal takes effect. A second signal takes effect at once."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    handlers = {number: each for number, each in handlers.items() if each not in (None, signal.SIG_IGN)}
    savers: list[threading.Thread] = []

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def save_and_resend(number: int) -> None:
        with suppress(Exception):  # The job is stopping anyway.
            save()
        signal.pthread_kill(threading.main_thread().ident or 0, number)

    def on_signal(number: int, _: Any) -> None:
        restore()
        savers.append(threading.Thread(target=save_and_resend, args=(number,), daemon=True))
        savers[0].start()

    for number in handlers:
        signal.signal(number, on_signal)
    try:
        yield
        for saver in savers:
            saver.join()
    finally:
        restore()
