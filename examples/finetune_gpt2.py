"""Fine-tunes pretrained distilgpt2 on a short text.

Under `finitely run` it is silent, and prints the same losses and the same hash of the weights.
With --float16 the weights and the optimizer are in half precision, which fails at the first step.
"""

import argparse
import hashlib
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--float16", action="store_true")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--length", type=int, default=64, help="tokens per sequence")
options = parser.parse_args()

torch.manual_seed(0)
text = Path(__file__).with_name("corpus.txt").read_text(encoding="utf-8")
tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text).input_ids)
windows = tokens.unfold(0, options.length, 1)
dtype = torch.float16 if options.float16 else torch.float32
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

for step in range(options.steps):
    batch = windows[torch.randint(len(windows), (2,))]
    loss = model(batch, labels=batch).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")

digest = hashlib.sha256()
for parameter in model.parameters():
    digest.update(parameter.detach().numpy())
print("weights", digest.hexdigest()[:16])
