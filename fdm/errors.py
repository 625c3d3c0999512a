"""The error that the command line shows as one line, without a traceback.

A message names Python's arguments, as `name` or `name=value`. The command line spells them as its
flags.
"""


class FdmError(ValueError):
    """Bad input or a failed run. The message names the cause and the remedy."""


class Interrupted(BaseException):
    """A signal stopped the work. As with KeyboardInterrupt, `except Exception` lets it pass."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise FdmError(message)


def first_line(error: BaseException) -> str:
    """What a library's exception says, cut to fit into a one-line message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
