"""Compiles kernels with Numba, and keeps them in its cache under names that cannot go stale."""

import ctypes
import functools
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numba
from numba import types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.core.serialize import dumps
from numba.core.sigutils import normalize_signature

from finitely._kernels.backends import MASS, MAXIMUM, REST
from finitely._kernels.tallies import SHRINK

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing and raise nothing, so they need neither Numba's runtime nor the GIL.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_KERNEL = types.int64(types.int64, types.int64, types.int64)
# Declaring the argument types to ctypes would double the cost of a call.
_CALL = ctypes.CFUNCTYPE(ctypes.c_int64)
ZERO = ctypes.c_int64(0)


class Kernel(NamedTuple):
    """Native code. `call(job, start, stop)` does that part of a job and returns a bit mask.

    The job is a read-only block of 64-bit words: addresses, sizes and options.
    """

    call: Callable[[bytes, ctypes.c_int64, ctypes.c_int64], int]
    address: int
    owner: object


class _CheckedFiles:
    """Numba's cache files, with a checksum. Damaged machine code might crash, or be wrong."""

    def __init__(self, files: Any) -> None:
        self.files = files

    def save(self, key: object, compiled: object) -> None:
        data = dumps(compiled)
        self.files.save(key, (hashlib.sha256(data).digest(), data))

    def load(self, key: object) -> Any:
        """None if it must be compiled again."""
        try:
            digest, data = self.files.load(key) or (None, b"")
            return pickle.loads(data) if digest == hashlib.sha256(data).digest() else None
        except Exception:  # a damaged pickle can raise anything
            self.files.flush()  # saving would read the index again
            return None


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file: Any = _CheckedFiles(self._cache_file)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Without first importing all that Numba can compile, which takes half a second."""
        return self._load_overload(signature, context)


def kernel(function: Callable[..., int], *variant: object) -> Kernel:
    """Compile `function(job, start, stop)`. `variant` is whatever its closure holds."""
    compiled = native(function, _KERNEL, *variant)
    return Kernel(_CALL(compiled.address), compiled.address, compiled)


def native(function: Callable[..., Any], signature: Any, *variant: object) -> Any:
    """Compile `function` to a C function, or load it from the cache."""
    # Numba names its cache files after the function, and notices edits to that one source file
    # only. A name of its own for each build also keeps concurrent processes out of one index.
    function.__qualname__ = "_".join(map(str, (function.__name__, *variant, _build_id())))
    try:
        compiled: Any = CFunc(function, normalize_signature(signature), {}, dict(_OPTIONS))
        compiled._cache = _Cache(function)
        compiled.compile()
        return compiled
    except (RuntimeError, OSError):  # no folder can be written, or the disk is full
        return numba.cfunc(signature, **_OPTIONS)(function)


def inline(function: Function) -> Function:
    """A part of a kernel, compiled for the types that it is called with."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(Function, numba.njit(**options, **_OPTIONS)(function))


@functools.cache
def target() -> tuple[str, str, str]:
    """The triple, CPU name and features that Numba compiles for."""
    return cast(tuple[str, str, str], cpu_target.target_context.codegen().magic_tuple())


def has_feature(name: str) -> bool:
    return f"+{name}" in target()[2].split(",")


@functools.cache
def _build_id() -> str:
    folder = Path(__file__).parent
    constants = MAXIMUM, REST, MASS, SHRINK  # compiled in, but defined outside these files
    digest = hashlib.sha256(repr((target(), constants)).encode())
    shared = folder.parent / "sketches.py", folder.parents[1] / "_core" / "formats.py"
    for source in [*sorted(folder.rglob("*.py")), *shared]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
