"""What the guard and its window cost the host, on a 12-layer Llama too thin to compute anything.

python -m benchmarks.window [DEVICE]             on the CPU, only a deferred guard uses the window
python -m tests.standin -m benchmarks.window sim
"""

import contextlib
import sys
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

import finitely
from finitely._bench.timing import duration, interleaved, print_machine, print_table, ratio
from finitely._guard.values import Values


class EmptyMode(TorchDispatchMode):
    ops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops += 1
        return func(*args, **kwargs or {})


def training_step(device, attention, foreach):
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=12,
        num_attention_heads=2,
        attn_implementation=attention,
    )
    with torch.device(device):
        model, tokens = LlamaForCausalLM(config).train(), torch.randint(64, (1, 8))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, foreach=foreach)

    def step():
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    return step


def waits(device, run):
    """The stand-in counts every wait. Elsewhere, the scans of the window are counted."""
    if device == "sim":
        before = torch.sim.counts().stream_waits
        run()
        return torch.sim.counts().stream_waits - before
    with mock.patch.object(Values, "scan", autospec=True, side_effect=Values.scan) as scan:
        run()
    return scan.call_count


def row(device, attention, foreach):
    step, guard = training_step(device, attention, foreach), finitely.guard(deferred=True)

    def under(context):
        def run():
            with context():
                step()

        return run

    at_once = finitely.guard()
    contexts = {"plain": contextlib.nullcontext, "empty": EmptyMode, "guard": lambda: guard}
    contexts["at once"] = lambda: at_once
    rivals = {name: under(context) for name, context in contexts.items()}
    plain, empty, guarded, by_default = interleaved(rivals, seconds=10, warm_up=0).values()
    with EmptyMode() as counter:
        step()
    added = waits(device, rivals["guard"]) - waits(device, rivals["plain"])
    assert guard.checked.complete
    return [
        f"{attention} attention, AdamW {'foreach' if foreach else 'by tensor'}",
        f"{counter.ops:,}",
        *map(duration, (plain, empty)),
        ratio(by_default, empty),
        ratio(guarded, empty),
        added,
        counter.ops // added,
    ]


if __name__ == "__main__":
    device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print_machine(1, torch=torch.__version__, device=device)
    header = ["Step", "Ops", "Plain", "Empty mode", "Guard / empty", "Deferred / empty"]
    header += ["Waits added", "Ops a wait"]
    kinds = ("sdpa", True), ("eager", True), ("sdpa", False)
    print_table(header, (row(device, *kind) for kind in kinds))
