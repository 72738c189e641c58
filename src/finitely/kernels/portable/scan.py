"""Finds NaN and Inf with basic ops."""

import math
from collections.abc import Iterator, Mapping, Sequence

from finitely.kernels.backends import Array
from finitely.kernels.formats import FORMATS, NAN, NEG_INF, POS_INF, union
from finitely.kernels.namespace import Namespace, namespace_of, widen
from finitely.kernels.portable import chunks


def kinds(arrays: Sequence[Array]) -> int:
    """One sum proves most arrays clean. Finite values can overflow it, so then look exactly."""
    xp = namespace_of(arrays[0])
    sums = [xp.sum(widen(xp, batch), 1)[:, 0] for _, batch in _batches(xp, dict(enumerate(arrays)))]
    # Times 0, a finite float64 sum stays finite in float32.
    zeros = xp.concat([xp.cast(part * 0.0, "float32") for part in sums])
    if math.isfinite(xp.sum(zeros, 0).tolist()[0]):
        return 0
    log = xp.full([len(arrays)], 0, "int32", arrays[0])
    log_kinds(dict(enumerate(arrays)), log)
    return union(log.tolist())


def log_kinds(arrays: Mapping[int, Array], log: Array) -> None:
    xp = namespace_of(log)
    masks = [log[slot] for slot in range(log.shape[0])]
    seen = set()
    for slots, batch in _batches(xp, arrays):
        found = _kinds_of_rows(xp, batch)
        for row, slot in enumerate(slots):
            masks[slot] = masks[slot] | found[row] if slot in seen else found[row]
            seen.add(slot)
    xp.write(log, log | xp.stack(masks))


def _kinds_of_rows(xp: Namespace, batch: Array) -> Array:
    tests = xp.isnan(batch), batch == math.inf, batch == -math.inf
    nan, pos_inf, neg_inf = xp.cast(xp.stack([xp.any(test, 1) for test in tests]), "int32")
    return (nan * NAN + pos_inf * POS_INF + neg_inf * NEG_INF)[:, 0]


def _batches(xp: Namespace, arrays: Mapping[int, Array]) -> Iterator[tuple[list[int], Array]]:
    """Chunks as the rows of matrices, with their slots. Like chunks share their launches."""
    alike: dict[tuple[str, int], list[tuple[int, Array]]] = {}
    for slot, array in arrays.items():
        for run in chunks.runs(array):
            alike.setdefault((xp.dtype_name(run), run.shape[0]), []).append((slot, run))
    for (dtype, size), members in alike.items():
        for part in chunks.slices(len(members), chunks.CHUNK // size):
            slots, runs = map(list, zip(*members[part], strict=True))
            if FORMATS[dtype].size == 1:  # float8 has casts, and little else
                runs = [xp.cast(run, "float32") for run in runs]
            yield slots, runs[0].reshape([1, size]) if len(runs) == 1 else xp.stack(runs)
