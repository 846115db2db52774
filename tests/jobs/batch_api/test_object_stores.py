import gzip
import json
import os
import stat

import pytest

from rayform.jobs.batch_api.journal import open_journal
from rayform.jobs.batch_api.lines import read_lines
from rayform.jobs.batch_api.output_file import OutputFile
from rayform.jobs.files.filesystems import locate
from tests.jobs.batch_api.support import chat
from tests.jobs.files.test_filesystems import moto_port, no_metadata_service, s3  # noqa: F401


def test_both_files_may_be_in_a_bucket(s3, tmp_path):  # noqa: F811
    uri, text = s3.uri("batch/file.jsonl.gz"), json.dumps(chat("a"))
    output = OutputFile(uri, str(tmp_path))
    output.write([text])
    filesystem, path = locate(uri)
    assert gzip.decompress(filesystem.open_input_file(path).read()).decode() == f"{text}\n"
    assert [line.custom_id for line in read_lines(uri)] == ["a"]
    assert (output.is_at(uri), output.journal.parent, output.name) == (
        True,
        tmp_path,
        "s3://bucket/batch/file.jsonl.gz",
    )
    assert list(tmp_path.iterdir()) == [output.journal]


def test_only_the_owner_can_read_answers_in_a_shared_folder(s3, tmp_path, request):  # noqa: F811
    request.addfinalizer(lambda mask=os.umask(0o022): os.umask(mask))  # noqa: B008
    uri, modes = s3.uri("batch/private.jsonl"), {}

    def lines():
        modes.update({file.suffix: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()})
        yield "{}"

    OutputFile(uri, str(tmp_path)).journal.touch()
    next(tmp_path.iterdir()).chmod(0o644)  # As version 0.2 left it.
    output = OutputFile(uri, str(tmp_path))
    with open_journal(output.journal):
        output.write(lines())
    assert modes == {".journal": 0o600, ".journal-wal": 0o600, ".draft": 0o600}
    output.journal.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ValueError, match="--output-tmp-dir"):
        OutputFile(uri, str(tmp_path))
