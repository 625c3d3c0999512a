"""The command line. A command's module, and torch with it, is imported only when it runs."""

import argparse
import gc
import importlib
import re
import signal
import sys
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType

from fdm.errors import FdmError, Interrupted
from fdm.resources import STOP_SIGNALS, handling_stops

COMMANDS = {
    "fit": "train a model, or resume one: fdm fit --config configs/demo.yaml",
    "sample": "draw samples or a posterior: fdm sample RUN --num 64 --out samples.png",
    "evaluate": "write metrics and a report: fdm evaluate RUN",
    "simulate": "make seismic training pairs: fdm simulate line.sgy --out pairs.h5",
}
TRY_AGAIN = 75  # EX_TEMPFAIL: the status of an interrupted command


def main(
    arguments: list[str] | None = None, load: Callable[[str], ModuleType] = importlib.import_module
) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="fdm",
        description="Forced diffusion models: learn distributions over functions.",
        epilog="fdm COMMAND --help lists a command's options.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, text in COMMANDS.items():
        commands.add_parser(name, help=text)
    name = parser.parse_args(arguments[:1]).command
    flags: dict[str, str] = {}
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {spell(str(message), flags)}\n"
    try:
        with handling_stops(interrupt):
            command = load(f"fdm.cli.{name}")
            flags |= command.FLAGS
            command.main(arguments[1:])
    except (Interrupted, KeyboardInterrupt) as error:
        print(f"fdm {name}: {str(error) or 'interrupted'}", file=sys.stderr)
        return TRY_AGAIN
    except Exception as error:
        message = explain(error)
        if message is None:
            raise
        print(f"fdm {name}: {spell(' '.join(message.split()), flags)}", file=sys.stderr)
        return 1
    return 0


def import_for_good(name: str) -> ModuleType:
    """Hide the libraries from the garbage collector, which would spend seconds on them."""
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def program() -> None:
    status = main(load=import_for_good)
    for number in STOP_SIGNALS:  # a launcher signals the other ranks as soon as one has exited
        signal.signal(number, signal.SIG_IGN)
    sys.exit(status)


def interrupt(number: int, frame: object) -> None:
    raise Interrupted


def spell(message: str, flags: Mapping[str, str]) -> str:
    """Python's `name` and `name=value` as this command's flags."""

    def flag(match: re.Match) -> str:
        return f"--{flags[match[1]]} {match[2] or ''}".strip() if match[1] in flags else match[0]

    return re.sub(r"`([\w.]+)(?:='?([^`']*)'?)?`", flag, message)


def explain(error: BaseException) -> str | None:
    """The message for a fault of the input, which parsers wrap in their own errors."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, FdmError):
            return str(cause)
        cause = cause.__cause__
    expected = ("ArgumentError", "MisconfigurationException", "OutOfMemoryError", "MemoryError")
    if type(error).__name__ in expected or type(error).__module__.startswith(
        ("omegaconf", "jsonargparse")
    ):
        union = r'Parser key "(.+?)":\s+Does not validate against any.*Given value: (.*)'
        text = re.sub(union, r"\1 cannot be \2; see --help", str(error), flags=re.S)
        return text or "out of memory"
    return None
