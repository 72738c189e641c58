"""Fine-tunes distilgpt2 to continue prompts, through batches that really go NaN.

Only the continuation is scored. Now and then the prompts of a batch are so long that truncation
leaves nothing to score, and the mean loss is 0/0. `watch` skips those steps and says why.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import finitely

MODEL = "distilbert/distilgpt2"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--length", type=int, default=32, help="tokens left after truncation")
parser.add_argument("--save-to", help="a folder for the bad steps")
options = parser.parse_args()

torch.manual_seed(0)
text = Path(__file__).with_name("corpus.txt").read_text(encoding="utf-8")
tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text).input_ids)
windows = tokens.unfold(0, options.length, options.length)
model = AutoModelForCausalLM.from_pretrained(MODEL)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)


def batches():
    generator = torch.Generator().manual_seed(0)
    for _ in range(options.steps):
        ids = windows[torch.randint(len(windows), (2,), generator=generator)]
        prompt_lengths = torch.randint(2 * options.length, (2, 1), generator=generator)
        is_prompt = torch.arange(options.length) < prompt_lengths
        yield {"input_ids": ids, "labels": ids.masked_fill(is_prompt, -100)}


@finitely.watch(model, optimizer, on_harm="skip", save_to=options.save_to)
def forward_and_backward(batch):
    loss = model.train()(**batch).loss
    loss.backward()
    return loss


@torch.no_grad()
def report(steps):
    loss = model.eval()(windows, labels=windows).loss
    print(f"after {steps} steps: loss on the whole text {loss:.3f}")


report(0)
for step, batch in enumerate(batches()):
    optimizer.zero_grad()
    loss = forward_and_backward(batch)
    optimizer.step()
    if forward_and_backward.skipped:
        print(f"step {step} skipped: loss {loss.item()}")
    if (step + 1) % 8 == 0:
        report(step + 1)

for finding in forward_and_backward.findings:
    print(f"{finding.origin.cause}: {finding.count} times")
