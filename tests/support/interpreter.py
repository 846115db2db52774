"""Without a GPU, Triton's kernels run in its interpreter.

Triton reads this setting when it is imported, which torch may do at any time. So pyproject.toml has pytest load
this module before any test's.
"""

import os
from pathlib import Path

if not Path("/dev/nvidiactl").exists() or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
    os.environ.setdefault("TRITON_INTERPRET", "1")
