"""Work that one rank does for all, and an end that all ranks share."""

import subprocess
from collections.abc import Callable
from typing import Any, TypeVar

from lightning import Callback, Trainer

from fdm.errors import FdmError, first_line

Result = TypeVar("Result")


def on_first_rank(trainer: Trainer, work: Callable[[], Result]) -> Result:
    """Every rank gets the result, or raises: none is left waiting for a rank that failed."""
    if not trainer.is_global_zero:
        result, failure = trainer.strategy.broadcast(None)  # type: ignore[misc]
        if failure:  # type: ignore[has-type]
            raise FdmError(failure)  # type: ignore[has-type]
        return result  # type: ignore[has-type]
    try:
        found = work()
    except Exception as error:
        trainer.strategy.broadcast((None, first_line(error)))
        raise
    trainer.strategy.broadcast((found, None))
    return found


class EndTogether(Callback):
    """When rank 0 stops, it ends the ranks that it launched, and its status is the job's.

    Lightning would leave them waiting, or kill rank 0 as soon as one exits with another status.
    """

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        watched = getattr(trainer.strategy.launcher, "procs", [])
        for child in [one for one in watched if isinstance(one, subprocess.Popen)]:
            watched.remove(child)
            child.kill()
            child.wait()
