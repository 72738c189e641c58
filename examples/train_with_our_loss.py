"""Fine-tunes pretrained distilgpt2 twice, with torch's loss and with ours, and compares the curves.

Both runs start from the same weights, and see the same batches and the same dropout.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import finitely.torch

MODEL = "distilbert/distilgpt2"
TOLERANCE = 1e-3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--length", type=int, default=64, help="tokens per sequence")
options = parser.parse_args()

text = Path(__file__).with_name("corpus.txt").read_text(encoding="utf-8")
tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text).input_ids)
windows = tokens.unfold(0, options.length + 1, 1)


def train(criterion: torch.nn.Module) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    torch.manual_seed(0)
    losses = []
    for _ in range(options.steps):
        batch = windows[torch.randint(len(windows), (2,))]
        logits = model(batch[:, :-1]).logits
        loss = criterion(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


theirs, ours = train(torch.nn.CrossEntropyLoss()), train(finitely.torch.CrossEntropyLoss())
print("step     torch  finitely")
for step, (expected, actual) in enumerate(zip(theirs, ours, strict=True)):
    print(f"{step:4}  {expected:8.5f}  {actual:8.5f}")
gap = (torch.tensor(theirs) - torch.tensor(ours)).abs().max().item()
print(f"largest difference: {gap:.1e}")
if not gap < TOLERANCE:
    raise SystemExit(f"the curves differ by more than {TOLERANCE}")
