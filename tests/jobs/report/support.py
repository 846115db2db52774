"""Outputs with chosen answers, written without Ray in the schema and with the manifest that their job would give."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

import rayform
from rayform.jobs.store.parts import part_name
from tests.jobs.support import plan, write_input


def constrained(**constraint):
    return {"max_tokens": 64, "structured_outputs": constraint}


def valid(answer, **columns):
    """A string is the answer's text. Anything else is a JSON value."""
    text = answer if isinstance(answer, str) else json.dumps(answer)
    return {"generated_text": text, "valid": True, "finish_reason": "stop", **columns}


def scored(probabilities):
    choice = max(probabilities, key=probabilities.get)
    return valid(choice, probabilities=probabilities, confidence=probabilities[choice])


def not_valid(error, reason="stop", text="{", **columns):
    text = None if reason == "error" else text
    return {"generated_text": text, "valid": False, "error": error, "finish_reason": reason, **columns}


def write_output(folder, table, answers, **arguments):
    """`answers` has the added columns of each row of `table`, or a list of them for a row with several samples."""
    folder.mkdir(exist_ok=True)
    write_input(folder, table)
    job = plan(folder, **arguments)
    prefix, constraint = job.pipeline.prefix, job.tasks.first.constraint
    (out := folder / "out").mkdir()
    for shard in job.layout.shards:
        positions, lines = [], []
        for row in job.layout.span(shard):
            for index, sample in enumerate(answers[row] if isinstance(answers[row], list) else [answers[row]]):
                text = sample["generated_text"]
                line = {"row_index": row, "sample_index": index, "num_input_tokens": 20 + row % 7}
                if sample["valid"] and constraint is not None and "parsed" not in sample:
                    line["parsed"] = (
                        job.pipeline.steps["model"]._columns._parsed.from_text(text) if constraint.is_json else text
                    )
                positions.append(row)
                lines.append(line | {"num_generated_tokens": len(text or "") // 3} | sample)
        rows = pa.table(table).take(pa.array(positions, pa.int64()))
        for field in job.pipeline.fields:
            cells = [line.get(field.name.removeprefix(prefix)) for line in lines]
            rows = rows.append_column(field, pa.array(cells, field.type))
        pq.write_table(rows, out / part_name(shard), row_group_size=max(1, len(rows) // 2), write_page_checksum=True)
    job.manifest.input = job.layout.files
    (out / "_manifest.json").write_text(json.dumps(job.manifest.as_json()))
    (out / "_SUCCESS").touch()
    return out


def report(out, gold_column=None, **options):
    """The figures as JSON, and the page."""
    figures = rayform.report(out, gold_column, **options)
    return json.loads(json.dumps(dict(figures), allow_nan=False)), figures.html
