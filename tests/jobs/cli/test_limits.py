"""Inputs far past the limits, against a process that may have only 4 GiB."""

import gzip
import subprocess
import sys

import pytest

from tests.jobs.support import MODEL, output, run, write_input

pytestmark = pytest.mark.slow

CAPPED = (
    "import resource; resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30)); "
    "from rayform.jobs.cli.main import main; main()"
)
HUGE = "column 'text' has a cell of 200,000,000 bytes, and the limit is 16,777,216"


def check(folder, *arguments):
    command = [sys.executable, "-c", CAPPED, "check", "--model", MODEL, "--prompt", "{text}", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stderr.splitlines()


def test_check_fails_only_the_rows_of_huge_cells(tmp_path):
    with (tmp_path / "in.jsonl").open("w") as file:  # The last cell is within the limit, but fits no context.
        file.writelines(f'{{"text": "{"word " * count}"}}\n' for count in (1, 40_000_000, 1, 3_000_000))
    status, errors = check(tmp_path, "--input", "in.jsonl")
    assert (status, errors) == (0, [f"warning: 2 of all 4 rows would fail, such as row 1: {HUGE}"])


@pytest.mark.usefixtures("private_ray")
def test_a_run_fails_only_the_row_of_a_huge_cell(tmp_path):
    write_input(tmp_path, {"text": ["a", "word " * 40_000_000, "b"]})
    run(tmp_path)
    rows = output(tmp_path)
    assert rows["error"].to_pylist() == [None, HUGE, None]
    assert rows["text"][1].as_buffer().size == 200_000_000


def test_a_line_of_a_gigabyte_is_refused(tmp_path):
    start, megabyte, end = map(gzip.compress, (b'{"text": "a"}\n{"text": "', b"a" * 2**20, b'"}\n'))
    (tmp_path / "in.jsonl.gz").write_bytes(start + megabyte * 1024 + end)
    status, [error] = check(tmp_path, "--input", "in.jsonl.gz")
    assert status == 2
    assert error.endswith("in.jsonl.gz as JSON: line 2 is longer than the limit of 256 MiB")


def test_aliases_that_expand_without_bound_are_refused(tmp_path):
    lines = ["a0: &a0 x", *(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]" for n in range(12))]
    (tmp_path / "job.yaml").write_text("\n".join(lines))
    status, [error] = check(tmp_path, "job.yaml")
    assert status == 2
    assert error.endswith("line 7: with its aliases expanded, the file is past the limit of 1,000,000 values")
