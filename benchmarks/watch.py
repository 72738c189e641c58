"""What `watch` costs on a clean step and on a bad one.

python benchmarks/watch.py [mlp] [eager] [compiled] [--seconds 40]

The MLP and the eager model are measured with `spikes` too.

A step of a second varies by more than the cost that is looked for. So beside the ratio of whole
steps, there is the time that watched steps spent outside the function and the optimizer.
"""

import argparse
import logging
import statistics
import time

import torch
from torch import nn

import finitely
from finitely._bench.timing import duration, interleaved, print_machine, print_table


def mlp():
    model = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    batch = torch.randn(32, 64), torch.randint(10, (32,))
    return "3-layer MLP, batch 32", model, batch, lambda x, y: nn.CrossEntropyLoss()(model(x), y)


def eager(prepare=lambda model: model, name="distilgpt2, batch 4×128"):
    from transformers import AutoModelForCausalLM

    model = prepare(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train())
    ids = torch.randint(model.config.vocab_size, (4, 128))
    return name, model, (ids, ids), lambda x, y: model(x, labels=y).loss


def compiled():
    return eager(torch.compile, "the same, compiled")


def row(make, seconds, spikes):
    name, model, batch, loss_of = make()
    plain_optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    optimizer.state = plain_optimizer.state
    inside, shares = [], []

    def timed(function):
        def run(*args):
            start = time.perf_counter()
            result = function(*args)
            inside.append(time.perf_counter() - start)
            return result

        return run

    def forward_and_backward(x, y):
        loss = loss_of(x, y)
        loss.backward()
        return loss

    optimizer.step = timed(optimizer.step)
    watched = finitely.watch(model, optimizer, "skip", spikes=spikes)(timed(forward_and_backward))

    def plain_step():
        plain_optimizer.zero_grad()
        forward_and_backward(*batch)
        plain_optimizer.step()

    def watched_step(batch=batch):
        optimizer.zero_grad()
        inside.clear()
        start = time.perf_counter()
        watched(*batch)
        optimizer.step()
        whole = time.perf_counter() - start
        shares.append((whole - sum(inside), whole / sum(inside)))

    rivals = {"plain": plain_step, "watched": watched_step}
    plain, clean = interleaved(rivals, seconds=seconds, warm_up=0).values()
    own, by_parts = map(statistics.median, zip(*shares, strict=True))
    assert not watched.findings

    bad = []
    for _ in range(3):
        start = time.perf_counter()
        watched_step((batch[0], torch.full_like(batch[1], -100)))
        bad.append(time.perf_counter() - start)
    assert watched.findings[0].count == 3
    with torch.compiler.set_stance("fail_on_recompile"):
        watched_step()
    ratios = f"{clean / plain:.3f}×", f"{duration(own)} ({by_parts:.3f}×)"
    return (
        name + ", with spikes" * bool(spikes),
        duration(plain),
        *ratios,
        f"{statistics.median(bad) / plain:.1f}×",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", default=["mlp", "eager", "compiled"])
    parser.add_argument("--seconds", type=float, default=40)
    options = parser.parse_args()
    logging.getLogger("finitely").setLevel(logging.ERROR)
    torch.manual_seed(0)
    print_machine(torch.get_num_threads(), torch=torch.__version__)
    budgets = {mlp: options.seconds / 10, eager: options.seconds, compiled: options.seconds}
    print_table(
        ["Step, with AdamW", "Plain", "Watched", "Time in `watch`", "A bad step"],
        (
            row(make, seconds, spikes)
            for make, seconds in budgets.items()
            if make.__name__ in options.steps
            for spikes in ([None] if make is compiled else [None, "skip"])
        ),
    )
