"""Runs a batch file: one pass to list its lines, and one to answer those that the journal lacks."""

import logging
import sys
from contextlib import closing
from datetime import datetime

import msgspec
from tqdm import tqdm

from ...actors.engine.models.identity import ModelIdentity
from ...actors.engine.models.lora.files import AdapterFiles
from ...actors.worker import EngineFactory
from ...cluster.deployment import Deployment
from ...params.errors import InputError, RunError
from ...params.lora import Adapter
from ..files.paths import without_secrets
from ..media.ahead import read_ahead
from ..store.migrations import read_journal_settings
from .calls import Call, finished_calls
from .journal import Journal, Tally, open_journal
from .lines import Failure, read_lines
from .models import ServedModels, model_of
from .output_file import OutputFile
from .requests import BodyReader
from .responses import Responder, failed
from .settings import BatchSettings

logger = logging.getLogger("rayform")

HOPELESS_LINES = 1000
"""A file is rejected as not a batch file if this many lines at its start hold no request."""
LOG_SECONDS = 30


def run_batch(settings: BatchSettings, *, use_tqdm: bool = True, engine_factory: EngineFactory | None = None) -> Tally:
    """Answer a batch file's requests, write the output file, and return the counts. `engine_factory` is for tests."""
    for location in (settings.input_file, settings.output_file):
        if location.lower().startswith(("http://", "https://")):
            raise InputError(f"{without_secrets(location)} is on HTTP; give a path, or a URI such as s3://bucket/key")
    output = OutputFile(settings.output_file, settings.output_tmp_dir)
    if output.is_at(settings.input_file):
        raise InputError(f"the output {output.name} is the input; choose another file")
    if next(read_lines(settings.input_file), None) is None:
        raise InputError(f"{without_secrets(settings.input_file)} has no requests")
    with open_journal(output.journal) as journal:
        _adopt(journal, settings)
        models = ServedModels(settings, _list_lines(journal, settings.input_file))
        before = journal.tally()
        if resumed := before.finished - before.failed:
            logger.info("resuming: %s of %s requests are answered", f"{resumed:,}", f"{before.requests:,}")
        if before.finished < before.requests:
            _answer_missing(journal, settings, models, before, use_tqdm, engine_factory)
        if (tally := journal.tally()).finished < tally.requests:
            raise RunError("the input changed while it ran; run again to answer the lines that are new")
        output.write(journal.texts())
    return tally


def _adopt(journal: Journal, settings: BatchSettings) -> None:
    if settings.overwrite or not journal.has_answers():
        journal.clear()
        journal.set_fact("settings", settings.identity())
        journal.set_fact("started_at", datetime.now().astimezone().isoformat(timespec="seconds"))
    earlier = read_journal_settings(journal.fact("settings"))
    settings.engine = settings.engine.resuming(earlier)
    identity = settings.identity()
    _refuse_mixing(
        journal, [f"{name} was {earlier.get(name)!r:.80}" for name in identity if earlier.get(name) != identity[name]]
    )


def _refuse_mixing(journal: Journal, changes: list[str]) -> None:
    if changes:
        raise InputError(
            f"{journal.path} holds answers of an unfinished run that differs from this one: {'; '.join(changes)}. "
            "Run it as before, or pass --overwrite to start again"
        )


def _list_lines(journal: Journal, location: str) -> set[str]:
    """Register each input line in the journal, and record those that are invalid as failed.

    Return up to two of the model names that the requests use.
    """
    models: set[str] = set()
    has_request, first_cause = False, None
    with journal.transaction():
        for position, line in enumerate(read_lines(location)):
            if line.failure is None and (first := journal.first_line_of(line.custom_id)):
                line = line.failing(Failure(f"line {first} has the same custom_id", "duplicate_custom_id"))
            journal.expect(line)
            if line.failure is None:
                has_request = True
                if len(models) < 2 and (name := model_of(line)):
                    models.add(name)
                continue
            journal.record(line, failed(line, line.failure))
            has_request |= line.custom_id is not None and line.failure.code != "invalid_json_line"
            first_cause = first_cause or line.failure.message
            if not has_request and position + 1 >= HOPELESS_LINES:
                break
    if first_cause and not has_request:
        raise InputError(f"{without_secrets(location)} has no line with a custom_id, a url and a body: {first_cause}")
    return models


def _answer_missing(
    journal: Journal,
    settings: BatchSettings,
    models: ServedModels,
    before: Tally,
    use_tqdm: bool,
    engine_factory: EngineFactory | None,
) -> None:
    from ...actors.engine.models.checkpoint import Checkpoint  # Imports transformers, which takes seconds.

    earlier = msgspec.convert(journal.fact("model"), ModelIdentity | None)
    config = settings.engine if earlier is None else earlier.pin(settings.engine)
    checkpoint, missing = Checkpoint(config), before.requests - before.finished
    reader = BodyReader(settings, checkpoint.default_params(), journal.fact("started_at"))
    responder = Responder(checkpoint.tokenizer, checkpoint.vocab_size)
    adapters = _read_adapters(journal, settings)
    logger.info("starting %s for %s requests", config.model, f"{missing:,}")
    with Deployment(config, engine_factory) as deployment:
        identity = deployment.client.model_identity(expected=missing)
        _refuse_mixing(journal, [] if earlier is None else earlier.differences(identity))
        journal.set_fact("model", msgspec.to_builtins(identity))
        shared = {name: deployment.client.share(adapters.pop(name)) for name in list(adapters)}
        lines = filter(journal.awaits, read_lines(settings.input_file))
        calls = read_ahead(lambda line: Call.of(line, models, reader), lines, lambda call: call.size)
        interval = 0.2 if sys.stderr.isatty() else LOG_SECONDS
        with (
            tqdm(
                total=before.requests, initial=before.finished, unit="req", mininterval=interval, disable=not use_tqdm
            ) as bar,
            closing(calls),
            closing(finished_calls(deployment.client, calls, shared, missing)) as finished,
        ):
            for call in finished:
                journal.record(call.line, call.result(responder))
                bar.update()


def _read_adapters(journal: Journal, settings: BatchSettings) -> dict[str, Adapter]:
    adapters = {name: AdapterFiles.find(path).read() for name, path in settings.lora_modules.items()}
    keys = {name: adapter.key for name, adapter in adapters.items()}
    earlier = journal.fact("adapters") or keys
    _refuse_mixing(journal, [f"the adapter {name} has changed" for name in keys if earlier[name] != keys[name]])
    journal.set_fact("adapters", keys)
    return adapters
