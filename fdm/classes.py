"""Classes that a config or a checkpoint names."""

import importlib
from collections.abc import Collection

from fdm.errors import FdmError, first_line, require


def import_class(path: str, base: type, trust: Collection[str] | None) -> type:
    """Import a subclass of `base`. Outside fdm its module must be in `trust`, if that is given."""
    module, _, name = path.rpartition(".")
    require(module, f"the class {path!r} needs its module, as in fdm.networks.UNet")
    own = module.split(".")[0] == "fdm"
    require(
        own or trust is None or module in trust,
        f"this run names the class {path}, and importing it would run that module's code; if you "
        f"trust it, pass --trust {module} (in Python, trust=[{module!r}])",
    )
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise FdmError(f"cannot import {path}: {first_line(error)}") from error
    require(
        isinstance(found, type)
        and issubclass(found, base)
        and (not own or found.__module__.startswith("fdm.")),
        f"{path} is not a {base.__name__} that fdm can use",
    )
    return found
