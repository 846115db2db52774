"""How many dates and totals of real receipts are right, in plain fields and as typed quotes.

    python benchmarks/receipts.py receipts.parquet [--locale en_GB] [--wrong]

The file has a column `text`, and a struct `gold` with `date` as ISO text and `total` as a number.
"""

import argparse
import datetime

import pyarrow.parquet as pq
from pydantic import BaseModel

from rayform import LLM, Quoted, SamplingParams, StructuredOutputsParams

PROMPT = "{text}\n\nGive the date and the total of this receipt as JSON."


class Plain(BaseModel):
    date: datetime.date
    total: float


class Typed(BaseModel):
    date: Quoted[datetime.date]
    total: Quoted[float]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--locale", default="en_GB")
    parser.add_argument("--wrong", action="store_true", help="print each wrong answer")
    arguments = parser.parse_args()
    rows = pq.read_table(arguments.file).to_pylist()
    chats = [[{"role": "user", "content": PROMPT.format(text=row["text"])}] for row in rows]
    with LLM(arguments.model, quantization="int8", max_model_len=4096) as llm:
        for label, schema in {"plain fields": Plain, "typed quotes": Typed}.items():
            constraints = [StructuredOutputsParams(schema, source=row["text"], locale=arguments.locale) for row in rows]
            params = [SamplingParams(temperature=0, max_tokens=60, structured_outputs=each) for each in constraints]
            answers = [output.outputs[0] for output in llm.chat(chats, params, use_tqdm=False)]
            right = dict.fromkeys(schema.model_fields, 0)
            for index, (row, answer) in enumerate(zip(rows, answers, strict=True)):
                for field in right:
                    if answer.valid and answer.parsed[field] == row["gold"][field]:
                        right[field] += 1
                    elif arguments.wrong:
                        print(f"row {index}: {field} is {row['gold'][field]}, got {answer.error or answer.text}")
            print(f"{label}: {right['date']} dates and {right['total']} totals of {len(rows)} are right", flush=True)


if __name__ == "__main__":
    main()
