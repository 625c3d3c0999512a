"""The error that the command line shows as one line, without a traceback."""


class FdmError(ValueError):
    """Bad input or a failed run. The message names the cause and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise FdmError(message)


def first_line(error: BaseException) -> str:
    """What a library's exception says, cut to fit into a one-line message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


class Interrupted(FdmError):
    """A signal stopped the work, and running it again resumes it."""
