"""Convert between units as CF files spell them."""

import re
from functools import cache
from typing import Any

from fdm.errors import FdmError

# Where pint would not read a file's spelling, or would take C for coulomb and mb for millibarn.
SPELLINGS = {
    r"(?i:(°|º|o|deg(rees?)?)[ _]?C(elsius)?|Celsius)|C|\u2103": "degC",
    r"(?i:(°|º|deg(rees?)?)[ _]?F(ahrenheit)?|Fahrenheit)|F": "degF",
    r"(?i:(°|º|deg(rees?)?)[ _]?K(elvin)?|Kelvin|K)": "K",
    r"(?i:deg(rees?)?[ _]?(n|e|north|east)?)|°[NE]?|dd|decimal degrees": "degree",
    r"mb": "millibar",
    r"kts": "knot",
    r"gpm|(?i:met(er|re)s?)": "m",
    r"(?i:m/s)": "m/s",
    r"(?i:psu)": "psu",
    r"(?i:mgal)": "mGal",
    r"\(0 ?- ?1\)|fraction": "1",
}


@cache
def _registry() -> Any:
    import pint  # it takes half a second, and units seldom differ

    return pint.UnitRegistry()


def _spelled(units: str) -> str:
    for pattern, name in SPELLINGS.items():
        units = name if re.fullmatch(pattern, units) else units
    return re.sub(
        r"(?<=[A-Za-z])(?<!\d[eE])(-?\d+)", r"**\1", re.sub(r"(?<=[\w])\.(?=[A-Za-z])", " ", units)
    )


def conversion(found: str, wanted: str, what: object, calendar: str = "") -> tuple[float, float]:
    """The factor and the offset from `found` to `wanted`. Units that are not given agree."""
    if not found or not wanted or _spelled(found) == _spelled(wanted):
        return 1.0, 0.0
    try:
        if " since " in found:
            import cftime

            origin = cftime.num2date(0, found, calendar or "standard")
            steps = [one.partition(" since ")[0].lower() for one in (found, wanted)]
            offset = float(cftime.date2num(origin, wanted, calendar or "standard"))
            return conversion(steps[0], steps[1], what)[0], offset
        source, target = (
            _registry().Quantity(_registry()(_spelled(one))) for one in (found, wanted)
        )
        zero, far = (
            _registry().convert(x * source.m, source.units, target.units) / target.m
            for x in (0.0, 1024.0)
        )
    except Exception as error:  # pint's parser raises whatever Python's does
        raise FdmError(
            f"{what} is in {found} and cannot be converted to {wanted}; if they are the same, "
            "set `as_is=true`"
        ) from error
    return (far - zero) / 1024, zero
