"""How often a student's promise fails, how many rows it answers, and how fast. The table has `text` and `label`.

    python benchmarks/student.py promise table.parquet [--seeds 200] [--recall LABEL]
    python benchmarks/student.py model table.parquet [--model NAME] [--student-model NAME] [--min-agreement 0.9]
    python benchmarks/student.py speed table.parquet

`promise` lets the gold labels stand in for the model. Each seed trains and tests a student on the whole table. For
appends, every tenth seed trains one on a random half, and each seed tests that on 2,000 rows of the other half. With
drift, those favor some labels, and a fifth of the labels have changed their meaning.
`model` labels the table with a real model, once with a student and once without.
`speed` times the n-gram student on one core, from Arrow rows to Arrow answers.
"""

import argparse
import json
import time
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from threadpoolctl import threadpool_limits

from rayform import LLM, CompletionOutput, RequestOutput
from rayform.jobs.steps.binding import bind
from rayform.jobs.steps.pipeline import Work
from rayform.jobs.steps.step import Batch, Context, RowKey
from rayform.jobs.steps.task_list import read_tasks
from rayform.jobs.student.guarantee import Guarantee, RecallTest
from rayform.jobs.student.ngrams import ngram_counts
from rayform.jobs.student.teaching import sure_labels, teach


class GoldRows:
    """Rows whose gold labels stand in for the model."""

    def __init__(self, features, gold, names):
        self.all_features, self.gold, self.label_names = features, gold, names
        self.size = self.capacity = len(gold)
        self.is_asked = np.zeros(len(gold), bool)

    def load(self, positions):
        return positions

    def features(self, positions):
        return self.all_features[positions]

    def labels(self, positions):
        self.is_asked[positions] = True
        return self.gold[positions]


def label_all(rows, min_agreement, min_recall, classifier, seed):
    """Return the classifier, the share of rows that reach the model, the agreement, and whether a promise failed."""
    recall = {name: RecallTest(least) for name, least in min_recall.items()}
    guarantee = Guarantee(step="model", min_agreement=min_agreement, recall=recall)
    classifier, labels = teach(rows, guarantee, classifier, seed), np.full(rows.size, -1)
    if not guarantee.unused_because:
        labels = sure_labels(classifier.log_probabilities(rows.all_features), guarantee, rows.label_names)
    by_model = rows.is_asked | (labels < 0)
    agrees = by_model | (labels == rows.gold)
    has_failed = agrees.mean() < min_agreement or any(
        agrees[rows.gold == rows.label_names.index(name)].mean() < least for name, least in min_recall.items()
    )
    return classifier, (by_model.mean(), agrees.mean(), has_failed)


def promise(table, args):
    names, gold = np.unique(table["label"].to_pylist(), return_inverse=True)
    names, features, results = names.tolist(), ngram_counts(table["text"].to_pylist()), defaultdict(list)
    for seed in range(args.seeds):
        random = np.random.default_rng(seed)
        cases = {"first run": ({}, None, features, gold)}
        if args.recall:
            cases["min_recall"] = {args.recall: 0.9}, None, features, gold
        if seed % 10 == 0:
            first, later = np.array_split(random.permutation(len(gold)), 2)
            kept, _ = label_all(GoldRows(features[first], gold[first], names), args.min_agreement, {}, None, [seed])
        same = random.choice(later, 2000, replace=False)
        weights = random.lognormal(size=len(names))[gold[later]]
        skewed = random.choice(later, 2000, replace=False, p=weights / weights.sum())
        meanings, changed = np.arange(len(names)), random.choice(len(names), len(names) // 5, replace=False)
        meanings[changed] = np.roll(changed, 1)
        cases["append"] = {}, kept, features[same], gold[same]
        cases["append with drift"] = {}, kept, features[skewed], meanings[gold[skewed]]
        for case, (min_recall, classifier, *data) in cases.items():
            results[case].append(
                label_all(GoldRows(*data, names), args.min_agreement, min_recall, classifier, [seed])[1]
            )
        if (seed + 1) % 10 == 0 or seed + 1 == args.seeds:
            for case, outcomes in results.items():
                shares, agreements, failures = np.array(outcomes).T
                print(
                    f"{case}: {failures.sum():.0f} of {seed + 1} seeds failed, mean agreement {agreements.mean():.3f}, "
                    f"the model got {shares.mean():.1%} of the rows (at most {shares.max():.1%})",
                    flush=True,
                )


def task_for(table):
    labels = sorted(table["label"].unique().to_pylist())
    return {"sampling_params": {"structured_outputs": {"choice": labels}}}


def model(table, args):
    task, gold = task_for(table) | {"prompt": args.prompt, "use_tqdm": False}, np.array(table["label"])
    student = {"min_agreement": args.min_agreement, "student_model": args.student_model or None}
    with LLM(args.model, quantization=args.quantization or None) as llm:
        llm.map_table(table.slice(0, 8), **task)
        for name, arguments in (("full run", {}), ("with a student", student)):
            llm.reset_prefix_cache()
            start = time.perf_counter()
            answers = llm.map_table(table, **task, **arguments)
            labels = np.array(answers["parsed"])
            figures = {"run": name, "seconds": time.perf_counter() - start, "accuracy": (labels == gold).mean()}
            if not arguments:
                full = labels
            else:
                by_student = np.array(answers["answered_by"]) == "student"
                figures |= {"student_share": by_student.mean(), "agreement": (labels == full).mean()}
            print(json.dumps(figures), flush=True)


class GoldEngines:
    """Answers each prompt with the gold label of its text."""

    def __init__(self, table):
        self.gold = dict(zip(table["text"].to_pylist(), table["label"].to_pylist(), strict=True))

    def run(self, requests, expected=None):
        for position, request in enumerate(requests):
            label = self.gold[request.prompt.messages[-1]["content"]]
            sample = CompletionOutput(0, label, [], finish_reason="stop", valid=True, parsed=label)
            yield RequestOutput(str(position), None, [], [sample], finished=True)


def speed(table, args):
    arguments = task_for(table) | {"model": args.model, "prompt": "{text}", "min_agreement": args.min_agreement}
    pipeline, engines = bind(read_tasks(arguments), table.schema, {"model": Context()}), GoldEngines(table)
    student, keys = pipeline.students["model"], list(map(RowKey, range(len(table))))
    lesson = student.teach(range(len(table)), Batch(table, keys).take, engines)
    lesson.answers, lesson.guarantee.min_margin = lesson.answers.slice(0, 0), None  # The student answers every row.
    for _ in range(3):
        start = time.process_time()
        answers = pa.concat_tables(pipeline.run(pipeline.stages[0], [table], Work.of(keys), engines))
        seconds = time.process_time() - start
        print(f"{answers['answered_by'].to_pylist().count('student') / seconds:,.0f} rows for each second of CPU time")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["promise", "model", "speed"])
    parser.add_argument("file")
    parser.add_argument("--min-agreement", type=float, default=0.95)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--recall", help="a label that gets a min_recall of 0.9")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization", default="int8", help="empty for none")
    parser.add_argument("--student-model", default="sentence-transformers/all-MiniLM-L6-v2", help="empty for n-grams")
    parser.add_argument("--prompt", default="Review: {text}\nIs this review positive or negative?")
    args = parser.parse_args()
    with threadpool_limits(None if args.mode == "model" else 1):
        {"promise": promise, "model": model, "speed": speed}[args.mode](pq.read_table(args.file), args)


if __name__ == "__main__":
    main()
