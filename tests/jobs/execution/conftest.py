from tests.jobs.execution.support import run_here  # noqa: F401
