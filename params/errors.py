"""The errors that rayform raises on purpose. Any other exception that escapes it is a bug."""


class RayformError(Exception):
    """The base class of all errors whose message is written for the user."""


class InputError(RayformError, ValueError):
    """An argument, a file or a model cannot be used as it is. The message says what to change."""


class ConstraintError(InputError):
    """A constraint is malformed, cannot be met by any answer, or exceeds a limit."""


class RunError(RayformError, RuntimeError):
    """The arguments were right, but the work could not be finished. A job that raised this can be resumed."""


class StorageError(RayformError, OSError):
    """A disk, an object store or a model hub failed. A job that raised this can be resumed."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
