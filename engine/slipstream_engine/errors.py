"""The error that a user can mend."""


class SetupError(Exception):
    """A model, a setting or the machine prevents serving.

    The message is one line that names the cause, fit to print without a traceback.
    """


def first_line(error: BaseException) -> str:
    """A library's error, shortened to fit inside a SetupError."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
