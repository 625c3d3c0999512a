"""fdm simulate."""

from fdm.cli.parsing import call, flags
from fdm.seismic.simulate import simulate

FLAGS = flags(simulate)


def main(arguments: list[str]) -> None:
    call(simulate, "simulate", arguments, lists=("patch",))
