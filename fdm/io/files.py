"""Write files whole, and never over an input or over a stranger's file in a folder of fdm's."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fdm.errors import FdmError, first_line, require

LEDGER = ".fdm-files"  # in a run or report folder: the files below it that fdm wrote


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a missing permission into one line that names the file."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else first_line(error)
        raise FdmError(f"cannot write {path}: {reason}") from error
    except RuntimeError as error:
        if not str(error).startswith("NetCDF"):
            raise
        raise FdmError(f"cannot write {path}: is the disk full? ({error})") from error


def claim(folder: Path, patterns: Iterable[str], *, earlier: bool) -> None:
    """Keep a ledger in the folder where fdm will write `patterns`.

    With `earlier`, what matches them already is known to be fdm's.
    """
    found = [path for pattern in patterns for path in folder.glob(pattern)]
    if not (folder / LEDGER).exists():
        for path in found:
            require(earlier or _entry(path)[1], _not_ours(path))
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            names = "".join(f"{path.relative_to(folder).as_posix()}\n" for path in found)
            (folder / LEDGER).write_text(names, encoding="utf-8")


def _entry(path: Path) -> tuple[tuple[Path, str] | None, bool]:
    """The ledger that covers a path and its name there, and whether it is listed."""
    path = path.resolve()
    for folder in path.parents[:2]:
        if (ledger := folder / LEDGER).is_file():
            name = path.relative_to(folder).as_posix()
            return (ledger, name), name in ledger.read_text(encoding="utf-8").split("\n")
    return None, False


def _not_ours(path: Path) -> str:
    return f"fdm did not write {path} and will not replace it; move it, or write somewhere else"


@contextmanager
def replacing(path: Path, folder: bool = False) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` only once it is whole and on the disk."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    with writing(path):
        require(folder or not path.is_dir(), f"{path} is a folder")
        entry, listed = _entry(path)
        require(listed or not (entry and path.exists()), _not_ours(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        for left in path.parent.glob(f".{glob.escape(path.name)}.????????.tmp"):
            _remove(left)  # by a writer that was killed
        temporary.mkdir() if folder else temporary.touch()
        try:
            yield temporary
            for part in filter(Path.is_file, temporary.rglob("*") if folder else [temporary]):
                with part.open("rb+") as file:
                    os.fsync(file.fileno())
            if entry and not listed:
                with entry[0].open("a", encoding="utf-8") as file:
                    file.write(entry[1] + "\n")
            if folder and path.exists():  # a folder cannot be renamed over another
                path.replace(old := temporary.with_name(f".{path.name}.replaced.tmp"))
                temporary.replace(path)
                temporary = old
            else:
                temporary.replace(path)
        finally:
            _remove(temporary)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def require_no_input(out: Path, inputs: Iterable[object]) -> None:
    """`inputs` may hold paths, wildcard patterns and anything else, which is passed over."""
    for source in inputs:
        if isinstance(source, str | Path):
            found = [Path(name) for name in (source, *glob.glob(str(source)))]
            stores = [
                one.resolve()
                for one in found
                if (one / ".zgroup").exists() or (one / "zarr.json").exists()
            ]
            require(
                not any(map(out.resolve().is_relative_to, stores))
                and not (
                    glob.has_magic(str(source))
                    and not found[0].exists()
                    and out.absolute().match(os.path.abspath(source))
                ),
                f"writing {out} would change the input {source}",
            )
            if not out.exists():
                continue
            same = any(one.exists() and one.samefile(out) for one in found)
            # The project may have been moved or copied since the path was stored.
            namesake = found[0].name == out.name and (
                not found[0].exists() or found[0].stat().st_size == out.stat().st_size
            )
            require(not (same or namesake), f"writing {out} would replace the input {source}")
