from tests.jobs.runner.support import run_here  # noqa: F401
