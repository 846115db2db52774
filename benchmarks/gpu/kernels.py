"""What the machine is, and how far each kernel is from its reference on it."""

from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version

import torch

from .isolation import Figures
from .roofline import Roofline
from .workloads import Setting


def describe_machine(setting: Setting) -> Iterator[Figures]:
    if setting.device == "cpu":
        name, dtype, side = "cpu", "float32", 64
    else:
        torch.cuda.init()  # Its error says why there is no GPU.
        name, side = torch.cuda.get_device_name(), 8192
        dtype = "bfloat16" if torch.cuda.is_bf16_supported(False) else "float16"
    roof = Roofline.measure(torch.device(setting.device), getattr(torch, dtype), side)
    versions = {package: version(package) for package in ("torch", "triton", "transformers")}
    yield {"device": name, "dtype": dtype, **versions, "roofline": asdict(roof)}


def check_kernels(setting: Setting) -> Iterator[Figures]:
    from rayform.actors.engine.models.checkpoint import Checkpoint
    from rayform.actors.engine.models.loader import Loader
    from rayform.actors.engine.models.tensor_parallel import TensorParallel
    from rayform.kernels.cuda import check
    from rayform.kernels.cuda.backend import CudaKernels
    from rayform.params.config import EngineConfig

    config, device = EngineConfig(model=setting.folder), torch.device(setting.device)
    loader = Loader(config, Checkpoint(config), TensorParallel())
    sizes = loader.text_config.hidden_size, loader.text_config.vocab_size
    for name in dict.fromkeys([setting.dtype, "float16"] if device.type == "cuda" else [setting.dtype]):
        dtype, errors = getattr(torch, name), dict[str, float]()
        for case_name, case in check.cases_for(*sizes, loader.specs(dtype)):
            if device.type == "cuda" or case_name not in check.LARGE_CASES:
                errors[case_name] = max(check.error_of(case, CudaKernels(device, dtype)), errors.get(case_name, 0))
        wrong = [case for case, error in errors.items() if not error <= check.TOLERANCES[dtype]]
        figures = {"dtype": name, "relative_errors": {case: f"{error:.0e}" for case, error in errors.items()}}
        yield figures | ({"error": f"wrong results from {', '.join(wrong)}"} if wrong else {})
