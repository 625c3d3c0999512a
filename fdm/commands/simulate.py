"""fdm simulate."""

from fdm.commands.parsing import call
from fdm.seismic.simulate import simulate


def main(arguments: list[str]) -> None:
    call(simulate, "simulate", arguments, lists=("patch",))
