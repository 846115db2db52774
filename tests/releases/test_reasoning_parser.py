"""Before 0.3, a chat template chose no reasoning parser. What began without one goes on without one."""

import json
from types import SimpleNamespace

import pytest

from rayform.actors.engine.models.checkpoint import Checkpoint
from rayform.jobs.api.lent_engines import require_same_parsers
from rayform.jobs.batch_api import runner
from rayform.jobs.batch_api.journal import open_journal
from rayform.jobs.batch_api.settings import BatchSettings
from rayform.jobs.runner.plan import Plan
from rayform.jobs.runner.settings import Settings
from rayform.params.config import EngineConfig
from tests.jobs.support import MODEL

from .test_folders_of_0_2 import copy, job


def test_a_folder_resumes_with_no_parser_and_a_new_one_chooses(tmp_path):
    arguments = job(copy("choice", tmp_path))
    old, new = (Plan(Settings.from_arguments(arguments | changes)) for changes in ({}, {"output": tmp_path / "new"}))
    [name] = old.tasks.tasks
    assert (old.engine_of(name).reasoning_parser, new.engine_of(name).reasoning_parser) == ("none", None)

    (tmp_path / "moved/out/_manifest.json").write_text(json.dumps(old.manifest.as_json()))
    assert Plan(Settings.from_arguments(arguments)).engine_of(name).reasoning_parser == "none"
    with pytest.raises(ValueError, match="reasoning_parser was 'none' and is now 'qwen3'"):
        Plan(Settings.from_arguments(arguments | {"engine": arguments["engine"] | {"reasoning_parser": "qwen3"}}))

    thinking = EngineConfig(model=MODEL, chat_template="{{ messages }}<think>")
    llm = SimpleNamespace(_deployment=SimpleNamespace(config=thinking), _checkpoint=Checkpoint(thinking))
    require_same_parsers(llm, new.tasks.tasks.values())
    with pytest.raises(ValueError, match="start the llm with reasoning_parser='none'"):
        require_same_parsers(llm, old.tasks.tasks.values())


@pytest.mark.parametrize(("overwrite", "parser"), [(False, "none"), (True, None)])
def test_a_journal_resumes_with_no_parser(tmp_path, overwrite, parser):
    engine = EngineConfig(model=MODEL, dtype="float32")
    settings = BatchSettings(input_file="in", output_file="out", engine=engine, overwrite=overwrite)
    with open_journal(copy("batch", tmp_path) / "results.jsonl.journal") as journal:
        runner._adopt(journal, settings)
    assert settings.engine.reasoning_parser == parser
