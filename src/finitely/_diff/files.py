"""The files of a record. The first process writes FILE, and the others FILE.1, FILE.2 and so on."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
from pathlib import Path
from typing import BinaryIO

MAGIC = b"\x89finitely record\n"


def files_of(path: Path) -> dict[int, Path]:
    """By number, in order."""
    names = glob.glob(glob.escape(path.name) + ".[1-9]*", root_dir=path.parent)
    numbers = (name[len(path.name) + 1 :] for name in names)
    others = {n: _numbered(path, n) for n in sorted(map(int, filter(str.isdecimal, numbers)))}
    own = {0: path} if os.path.lexists(path) else {}
    return own | {number: file for number, file in others.items() if is_a_record(file)}


def prepare(path: Path) -> Path:
    """Remove an earlier record of this name, and refuse to replace any other file."""
    path = path.absolute()  # the script may change directory
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"the folder {path.parent} cannot be written")
    rank, ranks = _from_environment()
    for number, file in files_of(path).items():
        # Each rank of a job may get here, and another may have begun its file already.
        if number == rank or (rank == 0 and number >= ranks):
            if not (is_a_record(file) or (file.is_file() and not file.stat().st_size)):
                raise FileExistsError(f"{file} is there already, and is not a record")
            file.unlink(missing_ok=True)
    return path


def create(path: Path) -> BinaryIO:
    """The first free file from this process's rank on."""
    for number in itertools.count(_from_environment()[0]):
        try:
            return _numbered(path, number).open("xb")
        except FileExistsError:
            pass
    raise AssertionError


def _numbered(path: Path, number: int) -> Path:
    return path.with_name(f"{path.name}.{number}") if number else path


def is_a_record(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):  # another rank may be removing it
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def _from_environment() -> tuple[int, int]:
    """The rank and the number of ranks, as a launcher has set them."""
    for rank, ranks in (
        ("RANK", "WORLD_SIZE"),
        ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ):
        if os.environ.get(rank, "").isdecimal() and os.environ.get(ranks, "").isdecimal():
            return int(os.environ[rank]), int(os.environ[ranks])
    return 0, 1
