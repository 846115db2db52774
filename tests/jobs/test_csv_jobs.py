"""Jobs whose input is CSV."""

import csv

import pytest

from tests.jobs.support import MODEL, output, plan, run, shard_files

LETTER = 'Dear shop,\n\nthe "blue" mug came in two pieces, and I would like another. ({})'


def test_the_options_are_flags_and_a_broken_row_is_named(rayform, tmp_path):
    (tmp_path / "in.csv").write_bytes("a,b;text\n1,2;Zoë\n3,4;x;y\n5,6;z\n".encode("cp1252"))
    check = f"check --model {MODEL} --input in.csv --prompt '{{text}}'"
    status, _, error = rayform(check)
    assert (status, "--input-encoding" in error) == (2, True)
    status, shown, error = rayform(f"{check} --input-encoding cp1252 --csv-delimiter ';'")
    assert (status, "Input: 3 rows" in shown, "Zoë" in shown) == (0, True, True)
    assert "some rows will fail: line 3 has 3 cells for 2 columns" in error


def test_cells_with_line_breaks_in_a_file_of_many_blocks(private_ray, rayform, tmp_path):
    texts = list(map(LETTER.format, range(40_000)))
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts), (40_000, "one cell", "too many")])
    assert "Input: 40,001 rows" in rayform(f"check --model {MODEL} --input in.csv --prompt '{{text}}'")[1]
    job = {"input": tmp_path / "in.csv", "shard_rows": 9000}
    summary, first = run(tmp_path, **job), output(tmp_path)
    assert (summary.valid, summary.failed) == (40_000, 1)
    assert first["id"].to_pylist() == list(map(str, range(40_001)))
    assert first["text"].to_pylist()[:-1] == first["generated_text"].to_pylist()[:-1] == texts
    assert first["error"][-1].as_py().startswith("line 120,002 of in.csv has 3 cells for 2 columns")

    # This is what a kill leaves: the last shard starts in the middle of a block.
    shard_files(tmp_path)[-1].unlink()
    (tmp_path / "out/_SUCCESS").unlink()
    assert run(tmp_path, **job).resumed_rows == 36_000
    assert output(tmp_path) == first
    with pytest.raises(ValueError, match="csv_quotes was not set and is now True"):
        plan(tmp_path, **job, csv_quotes=True)
