"""A tiny GPT-2 with dropout takes two steps, with activation checkpointing for b only."""
import sys
import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
config = GPT2Config(vocab_size=70, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0,
                    use_cache=False)
model = GPT2LMHeadModel(config).train()
if sys.argv[1] == "b":
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

for step in range(2):
    tokens = torch.randint(1, 70, (3, 12))
    loss = model(tokens, labels=tokens).loss
    optimizer.zero_grad()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
print(f"loss {loss.item():.7f}, gradient norm {norm:.7f}")
