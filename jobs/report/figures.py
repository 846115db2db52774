"""One pass over an output, and all that is known after it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc
from tqdm import tqdm

from ...params.errors import InputError
from ...params.spelling import require_known
from .accuracy import Accuracy, Judge
from .confidence import Confidence
from .distributions import COMMONEST, MAX_DEPTH, MAX_FIELDS, Field
from .outcomes import Outcomes
from .output import Batch, Output
from .tallies import Picks, Spread
from .values import json_values

SAMPLE_ROWS = 20
WRONG_ROWS = 10
UNSURE_ROWS = 5


class Figures:
    def __init__(self, output: Output, gold_column: str | None = None, *, use_tqdm: bool = False) -> None:
        self.output, self.job = output, output.job
        self.outcomes = Outcomes()
        self.answer = Field("", output.parsed_type)
        self.prompt_tokens, self.answer_tokens, self.chunks = Spread(), Spread(), Spread()
        self.input_tokens = self.generated_tokens = self.quotes = 0
        self.reached_limit = 0
        """Answers that max_tokens or the context ended, valid or not."""
        self.confidence = Confidence()
        self.sample, self.wrong, self.unsure = Picks(SAMPLE_ROWS), Picks(WRONG_ROWS), Picks(UNSURE_ROWS)
        self.accuracy: Accuracy | None = None
        if gold_column is not None and output.schema is not None:
            require_known("column of the input", [gold_column], output.input_names)
            is_json = self.job.is_json or self.job.params_column is not None
            self.accuracy = Accuracy(Judge(gold_column, output.parsed_type, is_json=is_json))
        with tqdm(
            total=self.job.rows, unit=" rows", unit_scale=True, delay=1, leave=False, disable=not use_tqdm
        ) as bar:
            for batch in output.batches([] if gold_column is None else [gold_column]):
                self._add(batch)
                bar.update(self.outcomes.rows - bar.n)
        if self.accuracy and not self.accuracy.whole.rows:
            keys = ", ".join(map(repr, self.accuracy.judge.keys[:10]))
            needed = f": it must hold objects with keys among {keys}, or have the name of one" if keys else ""
            raise InputError(f"the gold column {gold_column!r} has no value to compare with an answer{needed}")

    @property
    def is_finished(self) -> bool:
        return self.output.has_success and self.outcomes.rows >= self.job.rows

    def fields(self) -> dict[str, Field]:
        return {field.name or "answer": field for field in self.answer.walk()}

    def warnings(self) -> Iterator[str]:
        """What a reader must know to take the figures rightly."""
        rows, left_out = self.outcomes.rows, self.output.left_out
        if rows < self.job.rows:
            yield f"The job is not finished: these figures are of {rows:,} of its {self.job.rows:,} rows."
        elif not self.output.has_success:
            yield "The output has all its rows but no _SUCCESS: too few are valid, or the job did not reach its end."
        if left_out:
            part, damage = next(iter(left_out.items()))
            more = f", as are {len(left_out) - 1:,} more" if len(left_out) > 1 else ""
            yield f"{part} {damage} and is left out{more}."
        if unmarked := self.reached_limit - self.outcomes.not_valid["cut_off"]:
            yield f"A limit on tokens ended {unmarked:,} of the valid answers, which may stop short."
        if self.answer.has_untallied_fields:
            yield f"Only the first {MAX_FIELDS} fields of the answers are tallied, to a depth of {MAX_DEPTH}."
        if self.accuracy is None:
            return
        whole, column = self.accuracy.whole, self.accuracy.judge.column
        if unknown := self.accuracy.unknown_keys():
            yield f"The gold values have keys that the schema lacks, which no answer can get right: {unknown[:5]}."
        elif self.outcomes.valid and not any(score.right for score in self.accuracy.scores.values()):
            example = "".join(f", such as {gold!r} for {answer!r}" for gold, answer, _ in whole.mistakes()[:1])
            yield f"No answer equals its gold value. The column {column!r} may spell them in another way{example}."

    def as_json(self) -> dict[str, Any]:
        outcomes = self.outcomes
        figures: dict[str, Any] = {
            "rows": outcomes.rows,
            "samples": outcomes.samples,
            "valid": outcomes.valid,
            **outcomes.not_valid,
            "finished": self.is_finished,
            "causes": {cause.error: cause.count for cause in outcomes.causes()},
            "input_tokens": self.input_tokens,
            "generated_tokens": self.generated_tokens,
            "num_input_tokens": self.prompt_tokens.as_json(),
            "num_generated_tokens": self.answer_tokens.as_json(),
            "distributions": {name: field.as_json() for name, field in self.fields().items()},
        }
        if self.accuracy is not None:
            whole, by_key = self.accuracy.whole, self.accuracy.by_key()
            figures["gold_rows"], figures["accuracy"] = whole.rows, whole.accuracy
            figures["fields"] = {path[0]: score.accuracy for path, score in by_key.items() if len(path) == 1}
            figures["nested_fields"] = {".".join(path): score.accuracy for path, score in by_key.items() if path[1:]}
            figures["mistakes"] = {
                ".".join(path) or "answer": [
                    {"gold": gold, "answer": answer, "rows": rows} for gold, answer, rows in mistakes[:COMMONEST]
                ]
                for path, score in self.accuracy.scores.items()
                if (mistakes := score.mistakes())
            }
        if self.confidence.spread.count:
            figures["confidence"] = [cut._asdict() for cut in self.confidence.cuts()]
        return figures | {"warnings": list(self.warnings())}

    def _add(self, batch: Batch) -> None:
        self.outcomes.add(batch)
        ranks, valid = batch.ranks, np.flatnonzero(batch.valid).tolist()
        self.answer.add([batch.answers[offset] for offset in valid])
        self.sample.offer(batch.first, ranks, valid)
        self._add_lengths(batch)
        outcomes = None
        if self.accuracy is not None:
            cells = json_values(batch.inputs[self.accuracy.judge.column])
            outcomes = self.accuracy.add(cells, batch.answers, batch.valid)
            wrong = (offset for offset in valid if outcomes[offset] is False)
            self.wrong.offer(batch.first, -ranks, wrong)  # From the other end, so as not to repeat the sample.
        if "probabilities" in batch.columns:
            confidences = batch.confidences()
            self.confidence.add(confidences, outcomes)
            self.unsure.offer(batch.first, confidences, np.flatnonzero(~np.isnan(confidences)))

    def _add_lengths(self, batch: Batch) -> None:
        is_first = batch.integers("sample_index") == 0
        has_run = np.asarray(pc.not_equal(batch.columns["finish_reason"], "error").fill_null(False))
        prompts, answers = batch.integers("num_input_tokens")[is_first], batch.integers("num_generated_tokens")
        self.input_tokens += int(prompts.sum())
        self.generated_tokens += int(answers.sum())
        self.reached_limit += pc.equal(batch.columns["finish_reason"], "length").true_count
        self.prompt_tokens.add(prompts[prompts > 0])
        self.answer_tokens.add(answers[has_run])
        if "spans" in batch.columns:
            self.quotes += len(batch.columns["spans"].flatten())
        if "chunks" in batch.columns:
            self.chunks.add(batch.columns["chunks"].value_lengths().filter(is_first).drop_null())
