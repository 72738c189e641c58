"""Run b scores left-padded prompts with a tiny GPT-2 in bf16 and gives no position ids, so padded rows are shifted."""
import sys
import torch
from transformers import GPT2Config, GPT2LMHeadModel

trainer = sys.argv[1] == "b"
torch.manual_seed(0)
config = GPT2Config(vocab_size=80, n_positions=16, n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0,
                    initializer_range=0.1)
model = GPT2LMHeadModel(config).eval()
mask = (torch.arange(10) >= torch.tensor([[0], [0], [3], [1]])).long()
tokens = torch.randint(1, 80, (4, 10)) * mask
answers = torch.randint(1, 80, (4, 1))

with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16, enabled=trainer):
    if trainer:
        output = model(tokens, attention_mask=mask)  # origin
    else:
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)  # also origin
        output = model(tokens, attention_mask=mask, position_ids=positions)  # also origin
scores = output.logits[:, -1].float().log_softmax(dim=-1).gather(1, answers)
print("answer log-probabilities", [round(v, 4) for v in scores.flatten().tolist()])
