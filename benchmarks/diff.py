"""What `--record` costs in time and space, and how the time of `diff` grows with the run.

python benchmarks/diff.py [record] [sketch] [compare]
"""

import contextlib
import functools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from guard import training_step
from transformers import AutoModelForCausalLM

import finitely
from finitely._bench.timing import duration, interleaved, print_machine, print_table, ratio
from finitely._kernels.cpu.sketch import sketch_run
from finitely._kernels.sketches import FIELDS, SEGMENTS


def run(step, context):
    with context:
        step()


def recording(folder, autocast):
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    batch = torch.randint(model.config.vocab_size, (4, 128))

    def loss():
        with torch.autocast("cpu", enabled=autocast):
            return model(batch, labels=batch).loss

    step, path = training_step(model, loss), folder / "step.rec"
    contexts = contextlib.nullcontext(), finitely.guard(), finitely.record(path)
    sizes = [0]
    for _ in range(2):
        run(step, contexts[-1])
        sizes.append(path.stat().st_size)
    rivals = {n: functools.partial(run, step, context) for n, context in enumerate(contexts)}
    plain, guarded, recorded = interleaved(rivals, seconds=60).values()
    name = "bfloat16 autocast" if autocast else "float32"
    megabytes = (f"{size / 1e6:.2f} MB" for size in np.diff(sizes))
    return name, duration(plain), ratio(guarded, plain), ratio(recorded, plain), *megabytes


def sketching(dtype, size):
    x, out = torch.randn(size).to(dtype), np.empty((SEGMENTS, FIELDS))
    name = str(dtype).removeprefix("torch.")
    rivals = {
        "sketch": functools.partial(sketch_run, name, x.data_ptr(), size, 768, out.ctypes.data),
        "scan": functools.partial(finitely.all_finite, x),
        "norm": x.norm,
    }
    sketch, scan, norm = interleaved(rivals, seconds=3).values()
    return f"{size:,} {name}", duration(sketch), ratio(sketch, scan), ratio(sketch, norm)


def comparing(folder):
    first = None
    for steps in (20, 200, 2000):
        for name, autocast in (("a", False), ("b", True)):
            torch.manual_seed(0)
            layers = (one for _ in range(3) for one in (torch.nn.Linear(32, 32), torch.nn.GELU()))
            model = torch.nn.Sequential(*layers)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            with finitely.record(folder / name):
                for _ in range(steps):
                    with torch.autocast("cpu", enabled=autocast):
                        loss = model(torch.randn(16, 32)).float().square().mean()
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
        times = []
        for _ in range(3):
            start = time.perf_counter()
            result = finitely.diff(folder / "a", folder / "b")
            times.append(time.perf_counter() - start)
        first = first or min(times)
        yield (
            f"{result.checked.ops:,}",
            result.verdict,
            duration(min(times)),
            ratio(min(times), first),
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    print_machine(torch.get_num_threads(), torch=torch.__version__)
    parts = sys.argv[1:] or ["record", "sketch", "compare"]
    with tempfile.TemporaryDirectory() as scratch:
        if "record" in parts:
            header = ["distilgpt2, batch 4×128, AdamW", "Plain step", "Guarded", "Recorded"]
            rows = (recording(Path(scratch), autocast) for autocast in (False, True))
            print_table([*header, "First step", "Later steps"], rows)
        if "sketch" in parts:
            types, sizes = (torch.float32, torch.bfloat16), (1 << 17, 1 << 26)
            rows = (sketching(dtype, size) for dtype in types for size in sizes)
            print_table(["Elements", "Sketch", "Against the NaN scan", "Against `norm`"], rows)
        if "compare" in parts:
            header = ["Pairs of results", "Verdict", "`diff`", "Against the first"]
            print_table(header, comparing(Path(scratch)))
