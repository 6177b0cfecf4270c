"""Makes a folder appear whole or not at all.

parent/
  model/                  the destination, which only ever appears by a rename
  .model.partial/
    lock                  held while a process works here
    new/                  what is being written
    old/                  what is being replaced, between the two renames
"""

import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout


def _flush(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _roll_back(work: Path, destination: Path) -> None:
    """Clears the work folder. If the destination was moved aside but not replaced, it returns."""
    if (work / "old").exists() and (work / "new").exists() and not destination.exists():
        (work / "old").rename(destination)
    for folder in work / "old", work / "new":
        if folder.exists():
            shutil.rmtree(folder)


@contextmanager
def _locked(work: Path, destination: Path) -> Iterator[None]:
    work.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise OSError(f"another process is writing {destination}") from None
    try:
        yield
    finally:
        lock.release()
        (work / "lock").unlink(missing_ok=True)
        if not any(work.iterdir()):
            work.rmdir()


@contextmanager
def staged(destination: Path, check_replaceable: Callable[[], None]) -> Iterator[Path]:
    """Yields an empty folder, which becomes `destination` if the block ends without an error.

    The check runs first, and again at the end, since files may have appeared in the meantime.
    """
    work = destination.with_name(f".{destination.name}.partial")
    with _locked(work, destination):
        _roll_back(work, destination)  # after a process that was killed
        try:
            check_replaceable()
            (work / "new").mkdir()
            yield work / "new"
            for path in (*(work / "new").rglob("*"), work / "new"):
                _flush(path)
            check_replaceable()
            if destination.exists():
                destination.rename(work / "old")
            (work / "new").rename(destination)
        except BaseException:
            _roll_back(work, destination)
            raise
        try:  # the work is done, and an error would say that it is not
            _flush(destination.parent)
            _roll_back(work, destination)
        except OSError as error:
            logging.getLogger("mxfp4").warning("cannot tidy up %s: %s", work, error)
