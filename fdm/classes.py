"""Settings as plain values, and the classes that those name. Code is never stored."""

import importlib
import inspect
import os
import sys
import zlib
from collections.abc import Collection, Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fdm.errors import FdmError, first_line, require


def plain(value: Any) -> Any:
    """What YAML and a safe checkpoint can hold. Any other object leaves its name in <brackets>."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, Path):
        return str(value.absolute())
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, type):
        if value.__module__ != "__main__" and value.__qualname__ == value.__name__:
            return f"{value.__module__}.{value.__name__}"
    elif _is_settings(value):
        return {one.name: plain(getattr(value, one.name)) for one in fields(value)}
    return f"<{getattr(value, '__name__', type(value).__name__)}{_digest(value)}>"


def _digest(value: Any) -> str:
    """Tells two objects of one name apart, by the numbers and words that they hold."""
    held = [*getattr(value, "keywords", {}).items(), *getattr(value, "__dict__", {}).items()]
    if inspect.isfunction(value):
        closure = inspect.getclosurevars(value).nonlocals.items()
        held += [
            *enumerate(value.__code__.co_consts),
            *enumerate(value.__defaults__ or ()),
            *closure,
        ]
    simple = [one for one in held if isinstance(one[1], int | float | str) and one[0] != "training"]
    return (
        f" {zlib.crc32(repr(simple).encode()):08x}"
        if simple and not isinstance(value, type)
        else ""
    )


def _is_settings(value: Any) -> bool:
    """fdm's settings are its keyword-only dataclasses."""
    own = is_dataclass(value) and type(value).__module__.startswith("fdm.")
    return own and all(one.kw_only for one in fields(value))


def require_stored(value: object, name: str) -> None:
    require(
        not (isinstance(value, str) and value.startswith("<")),
        f"this model's {name} is the object {value}, and code is never stored; pass it again as "
        f"`{name}` to fdm.load",
    )


def defaults(kind: type) -> dict[str, Any]:
    """The arguments of a class, with those that it hands on to its base."""
    parameters = inspect.signature(vars(kind).get("__init__", lambda self, **rest: None)).parameters
    own = {name: one.default for name, one in parameters.items() if one.default is not one.empty}
    hands_on = any(one.kind == one.VAR_KEYWORD for one in parameters.values())
    return own | defaults(kind.__bases__[0]) | own if hands_on and kind is not object else own


def differences(old: Any, new: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """The dotted name of each plain value that changed, and a phrase that says how."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    elif old != new and not (old is None and new in (False, "auto")):  # as in a newer option
        yield name, f"{name} was {old} and is now {new}"


def import_named(path: str, trust: Collection[str] | None) -> Any:
    """module.name. Outside fdm the module must be in `trust`, if that is given."""
    module, _, name = path.rpartition(".")
    require(module, f"{path!r} needs its module, as in module.{path}")
    require(
        module.split(".")[0] == "fdm"
        or trust is None
        or module in ([trust] if isinstance(trust, str) else trust),
        f"this run names {path}, and importing it would run that module's code; if you trust it, "
        f"open it with `trust={module!r}`",
    )
    if not path.startswith("fdm.") and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # a command, unlike a script, would not look there
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise FdmError(
            f"cannot import {path} ({first_line(error)}); its module must be in this folder or on "
            "PYTHONPATH"
        ) from error


def import_class(path: str, base: type, trust: Collection[str] | None) -> type:
    found, own = import_named(path, trust), path.startswith("fdm.")
    require(
        isinstance(found, type)
        and issubclass(found, base)
        and (not own or found.__module__.startswith("fdm.")),
        f"{path} is not a {base.__name__} that fdm can use",
    )
    return found
