"""Quantized weights in `rayform check`, and `quantization` as a setting of a job."""

import re

import pytest

from rayform.jobs.cli.flags import job_arguments, job_flags
from rayform.jobs.runner.settings import Settings
from rayform.jobs.store.manifest import StepRecord

from .test_model_report import described, report

JOB = {"model": "m", "input": "in", "output": "out", "prompt": "a"}


@pytest.mark.parametrize(
    ("model_type", "stored", "argument", "words", "gibibytes"),
    [
        # Llama 2 7B: 6,476 million weights in its layers, and twice 131 million outside them.
        ("llama", None, "int8", "quantized to int8 as they load", 6.5),
        ("llama", None, "fp8", "quantized to fp8 as they load", 6.5),
        ("llama", {"quant_method": "awq"}, None, "awq (int4 in groups of 128)", 3.6),
        ("llama", {"quant_method": "fp8"}, "fp8", "fp8 (fp8 with a scale for each row)", 6.5),
        # gpt-oss-120b: 114.7 billion in its experts, at 4.5 bits with their scales, and 2.2 billion others.
        ("gpt_oss", {"quant_method": "mxfp4"}, None, "mxfp4 (mxfp4 in groups of 32)", 64.1),
    ],
)
def test_check_counts_the_few_bits(tmp_path, model_type, stored, argument, words, gibibytes):
    folder = described(tmp_path, model_type, **({"quantization_config": stored} if stored else {}))
    lines = report(folder, engine={"quantization": argument})
    assert lines[1] == f"Weights: {words}"
    assert float(re.search(r"weights ([\d.]+) GiB", lines[3])[1]) == pytest.approx(gibibytes, rel=0.02)


def test_it_is_a_flag_and_part_of_a_jobs_identity():
    flags = job_flags()
    [flag] = (flag for flag in flags if "--quantization" in flag.opts)
    given = job_arguments(None, [flag], {flag.name: "int8"})
    plain, rounded = (StepRecord.of(Settings.from_arguments(JOB | each).steps.first, None, {}) for each in ({}, given))
    assert list(plain.differences(rounded, is_retry=False)) == ["quantization was not set and is now 'int8'"]
