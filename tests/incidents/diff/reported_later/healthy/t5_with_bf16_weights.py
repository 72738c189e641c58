"""A tiny T5 runs forward and backward in float32 for a and cast wholly to bf16 for b."""
import sys
import torch
from transformers import T5Config, T5ForConditionalGeneration

dtype = torch.bfloat16 if sys.argv[1] == "b" else torch.float32
torch.manual_seed(0)
config = T5Config(vocab_size=72, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, dropout_rate=0.0,
                  feed_forward_proj="gated-gelu", decoder_start_token_id=0)
model = T5ForConditionalGeneration(config).to(dtype)
source, target = torch.randint(2, 72, (3, 12)), torch.randint(2, 72, (3, 8))
mask = (torch.arange(12) < torch.tensor([[12], [7], [10]])).long()

loss = model(source, attention_mask=mask, labels=target).loss
loss.backward()
norm = torch.stack([p.grad.float().norm() for p in model.parameters() if p.grad is not None]).norm()
print(f"loss {loss.item():.4f}, gradient norm {norm:.4f}")
