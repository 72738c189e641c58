"""Fine-tunes pretrained T5 in float32, to learn what float16 would do to it.

Run it with `finitely run --headroom`.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="google-t5/t5-small")
parser.add_argument("--steps", type=int, default=4)
options = parser.parse_args()

torch.manual_seed(0)
text = Path(__file__).with_name("corpus.txt").read_text(encoding="utf-8")
lines = [line for line in text.splitlines() if line]
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForSeq2SeqLM.from_pretrained(options.model, dtype=torch.float32).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

for step in range(options.steps):
    picks = torch.randint(len(lines) - 1, (4,)).tolist()
    prompts, answers = [lines[n] for n in picks], [lines[n + 1] for n in picks]
    batch = tokenizer(prompts, text_target=answers, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    loss = model(**batch).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
