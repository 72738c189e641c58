"""Trains a small language model whose output layer is split over the ranks, beside an unsplit twin.

    torchrun --standalone --nproc-per-node 3 examples/sharded_head.py

Each rank holds the whole body and the head's rows for its own words. No rank ever sees the logits
of the whole vocabulary, and yet the loss follows that of the twin, which uses torch's own loss.
"""

import copy
import re
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import finitely
from finitely.torch import ParallelCrossEntropy

WIDTH, CONTEXT, BATCH, STEPS, SMOOTHING = 48, 16, 8, 60, 0.05


class Body(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words, self.places = nn.Embedding(words, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0, "gelu", batch_first=True)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.layer(self.words(tokens) + self.places.weight, mask, is_causal=True)


class ShardedHead(nn.Module):
    """This rank's rows of `head`, and the loss."""

    def __init__(self, head):
        super().__init__()
        rows = head.weight.detach().tensor_split(dist.get_world_size())[dist.get_rank()]
        self.weight = nn.Parameter(rows.clone())
        self.loss = ParallelCrossEntropy(len(rows), label_smoothing=SMOOTHING)

    def forward(self, hidden, target):
        # Every shard uses the hidden state, so its gradient is the sum of theirs.
        hidden.register_hook(summed_over_ranks)
        return self.loss(hidden @ self.weight.T, target)


def summed_over_ranks(gradient):
    total = gradient.clone()
    dist.all_reduce(total)
    return total


def main():
    dist.init_process_group("gloo")
    text = re.findall(r"\w+|\S", Path(__file__).with_name("corpus.txt").read_text().lower())
    vocabulary = {word: index for index, word in enumerate(sorted(set(text)))}
    windows = torch.tensor([vocabulary[word] for word in text]).unfold(0, CONTEXT + 1, 1)

    torch.manual_seed(0)  # the same body and the same batches on every rank
    twin_body, twin_head = Body(len(vocabulary)), nn.Linear(WIDTH, len(vocabulary), bias=False)
    body, head = copy.deepcopy(twin_body), ShardedHead(twin_head)
    everything = nn.ModuleList([body, head, twin_body, twin_head])
    optimizer = torch.optim.AdamW(everything.parameters(), lr=1e-2)

    say = print if dist.get_rank() == 0 else lambda *_: None
    say(f"{len(vocabulary)} words over {dist.get_world_size()} ranks\nstep  sharded  unsharded")
    for step in range(STEPS + 1):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        tokens, target = batch[:, :-1], batch[:, 1:]
        loss = head(body(tokens), target)
        twin_logits = twin_head(twin_body(tokens)).mT
        twin_loss = nn.functional.cross_entropy(twin_logits, target, label_smoothing=SMOOTHING)
        optimizer.zero_grad()
        (loss + twin_loss).backward()
        # The ranks hold different gradients, and must take or skip a step together.
        if finitely.all_finite([p.grad for p in everything.parameters()], group=dist.group.WORLD):
            optimizer.step()
        if step % 10 == 0:
            say(f"{step:4}  {loss.item():7.4f}  {twin_loss.item():9.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
