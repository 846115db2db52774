"""The environment in which any Ray that a test starts stays on loopback and contacts nobody."""

import atexit
import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def make_ray_quiet():
    """For this process and its children. Ray reads some of these variables when it is imported."""
    assert "ray" not in sys.modules
    cache = os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.setdefault("HF_HOME", f"{cache}/huggingface")
    os.environ.setdefault("TRITON_CACHE_DIR", f"{cache}/triton")  # Or it would go with the home.
    home = tempfile.mkdtemp(prefix="r.", dir="/tmp")  # Short, since Ray's socket paths must fit in 107 bytes.
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Without it, a head asks cloud metadata services.
    os.environ.update(
        HOME=home,
        RAY_TMPDIR=home,
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="disabled",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        RAY_worker_niceness="0",  # On a busy machine, nice workers would hardly start.
        GLOO_SOCKET_IFNAME="lo",
        # Workers import the stub engine, and a job's entry point finds this `python`.
        PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        PATH=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
    )
    # Without bytecode files, each of hundreds of processes would compile rayform again.
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)
