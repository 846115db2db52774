import gzip
import json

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
    assert list(tmp_path.iterdir()) == []
