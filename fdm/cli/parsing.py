"""What the commands' parsers share."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

PACKAGE = Path(__file__).parents[1]
ITEM = r"(?:-?[\d.]+|mean|std|min|median|max|[a-z]\d[\d.]*)"  # of a list; a run's name is none


def shipped_configs(arguments: list[str]) -> list[str]:
    """Point `configs/NAME.yaml` at fdm's own copy where the working directory has none."""

    def locate(argument: str) -> str:
        match = re.fullmatch(r"(--config=)?(configs/.+\.yaml)", argument)
        if match and not Path(match[2]).exists():
            for root in PACKAGE, PACKAGE.parent:  # in a wheel, and in a checkout
                if (root / match[2]).exists():
                    return f"{match[1] or ''}{root / match[2]}"
        return argument

    return [*map(locate, arguments)]


def flags(function: Callable) -> dict[str, str]:
    """A command's flags are named as its function's arguments."""
    return {name: name for name in inspect.signature(function).parameters}


def chosen(**options: Any) -> dict[str, Any]:
    """The options that the user gave. The run's own settings stand for the rest."""
    return {name: value for name, value in options.items() if value is not None}


def call(function: Callable, name: str, arguments: list[str], lists: tuple[str, ...] = ()) -> Any:
    """Parse a function's arguments and call it. Options in `lists` take `--grid 64 64` too."""
    summary = (function.__doc__ or "").split("\n")[0]
    parser = ArgumentParser(prog=f"fdm {name}", description=summary, exit_on_error=False)
    parser.add_argument("--config", action="config", help="A YAML file with any of these options.")
    parser.add_function_arguments(function, as_positional=True, as_group=False)
    line = "\0".join(arguments)
    for option in lists:
        line = re.sub(
            rf"(--{option})([=\0]{ITEM}(?:\0{ITEM})*)(?=\0|$)",
            lambda match: f"{match[1]}=[{match[2][1:].replace(chr(0), ',')}]",
            line,
        )
    options = parser.instantiate(parser.parse_args(line.split("\0") if arguments else []))
    return function(**{key: value for key, value in vars(options).items() if key != "config"})
