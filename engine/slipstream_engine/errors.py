"""Errors in the setup, which a user can fix."""


class SetupError(Exception):
    """A model, a setting or the machine prevents serving.

    The message is one line that names the cause, fit to print without a traceback.
    """


class ProgramError(SetupError):
    """A device program failed at start-up, and a fallback might work."""

    def __init__(self, message: str, while_running: bool = False) -> None:
        super().__init__(message)
        # Compile errors and failed checks are the same on every host. A run-time error may not be.
        self.while_running = while_running


class KernelFault(ProgramError):
    """A device's kernel does not compile, does not run, or gives wrong numbers."""


class OutOfMemory(ProgramError):
    """A program or an array did not get the device's memory. A smaller cache might help."""

    unplanned_bytes = 0  # What the compiled programs take beyond the plan, if that is known.


def first_line(error: BaseException) -> str:
    """A library's error, shortened to fit inside a SetupError."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
