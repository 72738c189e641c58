"""A bad step on disk: a safetensors file, with JSON in its metadata.

Every key of the JSON is spelled out, so that renaming a field in the code cannot change a file.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that safetensors asks it for)
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from finitely._guard.framework import Array
from finitely._report import words
from finitely._report.finding import Finding, Fix
from finitely._report.schema import FIX, finding_to_json
from finitely._watch import nests
from finitely._watch.adapter import Adapter
from finitely._watch.packing import NotSaved, Packer, Unpacker
from finitely._watch.replay import Replay
from finitely._watch.snapshots import Inputs, RandomState, Snapshot, preserving_state
from finitely._watch.spikes.ranges import Baseline, Range
from finitely._watch.weights import Blame

FORMAT = 1
_METADATA_KEY = "finitely_step"
# For the origin of a bad weight: the key in the file, and the field of `Origin`.
_ORIGIN_FIELDS = {
    "op": "op",
    "phase": "phase",
    "nature": "nature",
    "step": "step",
    "file": "file",
    "line": "line",
    "source": "source",
    "cause": "cause",
    "reason": "reason",
}


def save(
    folder: Path,
    keep: int,
    replay: Replay,
    inputs: Inputs,
    before: Snapshot,
    finding: Finding,
    baseline: Baseline | None,
) -> Path:
    adapter, packer = replay.adapter, Packer(replay.adapter)
    names, random = nests.positional_names(replay.function, inputs.args), before.random
    state = {**adapter.parameters(), **before.buffers.copies}
    record = {
        "format": FORMAT,
        "framework": adapter.framework,
        "step": replay.step,
        "last_clean_step": replay.last_clean_step,
        "finding": finding_to_json(finding),
        "blames": {name: _blame_to_json(blame) for name, blame in replay.blames.items()},
        "modes": adapter.modes(),
        "state": {n: packer.array(adapter.tensors.to_numpy(t), n) for n, t in state.items()},
        "random": packer.pack((random.python, random.numpy, random.framework), "random"),
        "args": {n: packer.pack(v, f"input.{n}") for n, v in zip(names, inputs.args, strict=True)},
        "kwargs": {n: packer.pack(v, f"input.{n}") for n, v in inputs.kwargs.items()},
    }
    if baseline is not None:
        record["spike"] = _baseline_to_json(baseline)
    rank = f"-rank{adapter.ranks.rank}" if adapter.ranks.rank or adapter.ranks.size > 1 else ""
    path = folder / f"step-{replay.step:06d}{rank}.safetensors"
    with _atomically(path, folder / f".partial{rank}") as partial:
        save_file(packer.arrays, partial, {_METADATA_KEY: json.dumps(record)})
    own = re.compile(rf"step-\d{{6,}}{rank}\.safetensors")
    others = [file for file in folder.iterdir() if own.fullmatch(file.name) and file != path]
    others.sort(key=lambda file: (file.stat().st_mtime_ns, file.name), reverse=True)
    for file in others[keep - 1 :]:
        file.unlink()
    return path


@contextmanager
def _atomically(path: Path, scratch: Path) -> Iterator[Path]:
    """Write in `scratch`, then move to `path`. This also removes what a killed save left there."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    partial = scratch / "step"
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(scratch.stat().st_mode & 0o666)  # safetensors ignores the umask
        partial.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


class SavedStep(NamedTuple):
    step: int
    last_clean_step: int | None
    blames: dict[str, Blame]
    modes: dict[str, Any]
    state: dict[str, Array]
    random: RandomState
    inputs: Inputs
    baseline: Baseline | None  # of a spike

    @contextmanager
    def loaded_into(self, adapter: Adapter) -> Iterator[None]:
        """The models hold the saved weights, and get their own back afterwards."""
        tensors, parameters = adapter.tensors, adapter.parameters()
        own = {name: tensors.to_numpy(tensor).copy() for name, tensor in parameters.items()}
        with preserving_state(adapter), adapter.in_modes(self.modes):
            try:
                for name, tensor in {**parameters, **adapter.buffers()}.items():
                    if name in self.state:
                        tensors.assign(tensor, self.state[name])
                self.random.restore(adapter)
                yield
            finally:
                for name, array in own.items():
                    tensors.assign(parameters[name], array)


def load(path: Path, adapter: Adapter, replacements: Mapping[str, Any]) -> SavedStep:
    shown = repr(str(path))
    if not path.is_file():
        raise FileNotFoundError(f"replay: {shown} is not a file; give one from the save_to folder")
    try:
        with safe_open(path, "numpy") as file:
            record = json.loads((file.metadata() or {})[_METADATA_KEY])
            _check_format(record, adapter)
            unpacker = Unpacker(adapter, {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        python, numpy, framework = unpacker.unpack(record["random"])
        saved = SavedStep(
            int(record["step"]),
            record["last_clean_step"],
            {name: _blame_from_json(*blame) for name, blame in record["blames"].items()},
            record["modes"],
            {name: unpacker.array(node) for name, node in record["state"].items()},
            RandomState(python=python, numpy=numpy, framework=framework),
            _inputs(record, unpacker, replacements),
            _baseline_from_json(record["spike"]) if "spike" in record else None,
        )
        _check_model(saved.state, adapter)
    except _Refused as refusal:
        raise ValueError(words.printable(f"replay: {shown} {refusal}")) from None
    except (SafetensorError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"replay: {shown} is damaged, or is not a step that watch saved"
        ) from error
    return saved


class _Refused(Exception):
    """Its text follows the name of the file in the error that the user sees."""


def _check_format(record: Mapping[str, Any], adapter: Adapter) -> None:
    if record["format"] != FORMAT:
        raise _Refused(f"has format {record['format']!r}, and this version reads format {FORMAT}")
    if record["framework"] != adapter.framework:
        raise _Refused(f"is from {record['framework']}, and the model is {adapter.framework}'s")


def _check_model(state: Mapping[str, Array], adapter: Adapter) -> None:
    def described(array: Array) -> str:
        return f"{array.dtype.name} {list(array.shape)}"

    for name, parameter in adapter.parameters().items():
        own = described(adapter.tensors.to_numpy(parameter))
        theirs = described(state[name]) if name in state else "missing"
        if own != theirs:
            raise _Refused(f"is from another model: {name} is {own} here and {theirs} there")


def _blame_to_json(blame: Blame) -> list[dict[str, Any]]:
    keys = {field: key for key, field in _ORIGIN_FIELDS.items()}
    origin = {keys[field]: value for field, value in blame.origin.items()}
    return [origin, FIX.write(Fix(**blame.fix))]


def _blame_from_json(origin: Mapping[str, Any], fix: Mapping[str, str]) -> Blame:
    fields = {_ORIGIN_FIELDS[key]: value for key, value in origin.items()}
    return Blame(fields, vars(FIX.read(fix, "fix")))


def _baseline_to_json(baseline: Baseline) -> dict[str, Any]:
    loss, norm = (
        r and {"usual": r.usual, "limit": r.limit} for r in (baseline.loss, baseline.norm)
    )
    return {
        "loss": loss,
        "norm": norm,
        "modules": baseline.modules,
        "earlier_calls": baseline.earlier_calls,
    }


def _baseline_from_json(spike: Mapping[str, Any]) -> Baseline:
    loss, norm = (
        r and Range(float(r["usual"]), float(r["limit"])) for r in (spike["loss"], spike["norm"])
    )
    modules = {name: float(square) for name, square in spike["modules"].items()}
    return Baseline(loss, norm, modules, float(spike["earlier_calls"]))


def _inputs(
    record: Mapping[str, Any], unpacker: Unpacker, replacements: Mapping[str, Any]
) -> Inputs:
    def value(name: str, node: Any) -> Any:
        try:
            return replacements[name] if name in replacements else unpacker.unpack(node)
        except NotSaved as kind:
            raise _Refused(
                f"lacks the {kind} in the argument {name}; give it as replay(path, {name}=...)"
            ) from None

    if unknown := replacements.keys() - {*record["args"], *record["kwargs"]}:
        raise _Refused(f"has no argument named {min(unknown)}")
    return Inputs(
        tuple(value(*entry) for entry in record["args"].items()),
        {name: value(name, node) for name, node in record["kwargs"].items()},
    )
