"""Writes and reads the file of one process. docs/diff.md describes the format.

Users keep these files, so never rename or remove a key.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from finitely._diff import files
from finitely._diff.sketches import SKETCH, Sketches
from finitely._diff.values import (
    GRADIENT,
    KINDS,
    MARKS,
    NO_SKETCH,
    STATE,
    UPDATE,
    Call,
    Context,
    Process,
    Status,
    Value,
)
from finitely._report import json_types, schema
from finitely._report.json_types import (
    BOOLEAN,
    INTEGER,
    TEXT,
    JsonType,
    Mismatch,
    dict_of,
    if_set,
    list_of,
    one_of,
    optional,
)
from finitely._report.stored import Unreadable

FORMAT = 1
MAX_BYTES, MAX_VALUES, MAX_CHUNK_BYTES = 1 << 31, 1 << 21, 1 << 26

_MAX_PACKING = 100  # how much smaller than its JSON a file can be

_HEADER = struct.Struct(f"<{len(files.MAGIC)}sIIQ")  # the format, the rank, and the end
_CHUNK = struct.Struct("<III")  # the sizes of the JSON and of the sketches, and their CRC-32
_LEAST_SOURCES = dict.fromkeys(MARKS, 1) | dict.fromkeys((GRADIENT, UPDATE), 2) | {STATE: 1}


def _read_argument(value: Any, path: str) -> Any:
    items = value if type(value) is list else [value]
    if not all(item is None or type(item) in (bool, int, float, str) for item in items):
        raise Mismatch(f"{path} should be a number, text, or a list of those")
    return tuple(value) if type(value) is list else value


_CALL = json_types.record(
    Call,
    kind=one_of(*KINDS),
    op=TEXT,
    family=if_set(TEXT),
    arguments=if_set(dict_of(JsonType(_read_argument))),
    name=if_set(TEXT),
    position=if_set(INTEGER),
    computes_in=if_set(TEXT),
)
_CONTEXT = json_types.record(
    Context,
    phase=one_of("forward", "backward", "optimizer"),
    forward_op=if_set(TEXT),
    model=if_set(TEXT),
    module=if_set(TEXT),
    place=schema.PLACE,
    inner=if_set(optional(schema.PLACE)),
    stack=list_of(schema.PLACE, tuple),
)
_STATUS = json_types.record(
    Status,
    framework=TEXT,
    environment=schema.ENVIRONMENT,
    rank=INTEGER,
    counts_steps=BOOLEAN,
    is_finished=BOOLEAN,
    is_complete=BOOLEAN,
    not_seen=list_of(TEXT),
)

# A `Value`, with numbers for its call and its context. They count on from chunk to chunk.
Row = tuple[int, int, int, str, tuple[int, ...], Any, int]


class Writer:
    def __init__(self, path: Path) -> None:
        self.size = _HEADER.size
        with files.create(path) as file:
            self._name = file.name
            file.write(_HEADER.pack(files.MAGIC, FORMAT, 0, self.size))

    def append(
        self,
        status: Status,
        calls: list[Call],
        contexts: list[Context],
        rows: list[Row],
        sketches: Sketches,
    ) -> None:
        fields = {
            "status": _STATUS.write(status),
            "calls": list(map(_CALL.write, calls)),
            "contexts": list(map(_CONTEXT.write, contexts)),
            "values": rows,
        }
        text = zlib.compress(json.dumps(fields, separators=(",", ":"), allow_nan=False).encode(), 1)
        body = text + sketches.tobytes()
        with open(self._name, "r+b") as file:
            file.seek(self.size)
            file.write(_CHUNK.pack(len(text), sketches.nbytes, zlib.crc32(body)) + body)
            self.size = file.tell()
            # The header comes last, so that a killed run can be told from a truncated file.
            file.seek(0)
            file.write(_HEADER.pack(files.MAGIC, FORMAT, status.rank, self.size))


def load(path: Path) -> Process:
    """Raises `Unreadable`."""
    with _opened(path) as file:
        return _read(file, _header_of(file)[0])


def rank_of(path: Path) -> int:
    """It reads only the header. Raises `Unreadable`."""
    with _opened(path) as file:
        return _header_of(file)[1]


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        if path.exists() and not path.is_file():
            raise Unreadable("it is not a file")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise Unreadable(str(error.strerror).lower()) from None
    except (
        Mismatch,
        ValueError,
        TypeError,
        LookupError,
        RecursionError,
        struct.error,
        zlib.error,
    ) as error:
        raise Unreadable(f"it is damaged ({error})") from None


def _header_of(file: BinaryIO) -> tuple[int, int]:
    """Where the last chunk ends, and the rank."""
    size, header = os.fstat(file.fileno()).st_size, file.read(_HEADER.size)
    if not header or not files.MAGIC.startswith(header[: len(files.MAGIC)]):
        raise Unreadable("it is not a record of finitely" if header else "it is empty")
    if len(header) < _HEADER.size:
        raise Unreadable("it is truncated")
    _, number, rank, end = _HEADER.unpack(header)
    if number != FORMAT:
        raise Unreadable(f"it has format {number}, and this finitely reads {FORMAT}; upgrade it")
    if max(size, end) > MAX_BYTES:
        raise Unreadable(f"it is larger than the limit of {MAX_BYTES >> 30} GiB")
    if size < end:
        raise Unreadable(f"it is truncated: it has {size:,} of its {end:,} bytes")
    return end, rank


def _read(file: BinaryIO, end: int) -> Process:
    status, values, sketches = Status(), list[Value](), bytearray()
    calls, contexts = list[Call](), list[Context]()
    room = min(MAX_BYTES, _MAX_PACKING * end + MAX_CHUNK_BYTES)
    while file.tell() < end:
        text_bytes, sketch_bytes, checksum = _CHUNK.unpack(file.read(_CHUNK.size))
        size = text_bytes + sketch_bytes
        if size > min(MAX_CHUNK_BYTES, end - file.tell()) or sketch_bytes % SKETCH.itemsize:
            raise Mismatch("a chunk has an impossible size")
        if zlib.crc32(body := file.read(size)) != checksum:
            raise Mismatch("a checksum is wrong")
        text = zlib.decompressobj().decompress(body[:text_bytes], MAX_CHUNK_BYTES)
        if (room := room - len(text)) < 0:
            raise Mismatch("it unpacks to more than a record of its size can hold")
        fields = json.loads(text)
        status = _STATUS.read(fields["status"], "status")
        calls += list_of(_CALL).read(fields["calls"], "calls")
        contexts += list_of(_CONTEXT).read(fields["contexts"], "contexts")
        sketches += body[text_bytes:]
        if len(values) + len(fields["values"]) > MAX_VALUES:
            raise Unreadable(f"it has more than the limit of {MAX_VALUES:,} values")
        for call, context, step, dtype, shape, sources, sketch in fields["values"]:
            value = Value(
                calls[call], contexts[context], step, dtype, tuple(shape), tuple(sources), sketch
            )
            _check(value, len(values), len(sketches) // SKETCH.itemsize)
            values.append(value)
    return Process(status, values, np.frombuffer(sketches, SKETCH))


def _check(value: Value, index: int, sketches: int) -> None:
    numbers = value.step, value.sketch + 1, *value.shape, *value.sources
    if not (
        all(type(number) is int and 0 <= number < 1 << 62 for number in numbers)
        and type(value.dtype) is str
        and len(value.shape) <= 64
        and NO_SKETCH <= value.sketch < sketches
        and max(value.sources, default=-1) < index
        and len(value.sources) >= _LEAST_SOURCES.get(value.call.kind, 0)
    ):
        raise Mismatch(f"value {index} has a field that finitely never writes")
