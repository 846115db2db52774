from tests.jobs.conftest import rayform  # noqa: F401
