"""Work that one rank does for all."""

from collections.abc import Callable
from typing import TypeVar

from lightning import Trainer

from fdm.errors import FdmError

Result = TypeVar("Result")


def on_first_rank(trainer: Trainer, work: Callable[[], Result]) -> Result:
    """Every rank gets the result, or raises its FdmError."""
    result: Result | FdmError | None = None
    if trainer.is_global_zero:
        try:
            result = work()
        except FdmError as error:
            result = error
    result = trainer.strategy.broadcast(result)
    if isinstance(result, FdmError):
        raise result
    return result  # type: ignore[return-value]
