"""Run b hands already shifted targets to a tiny Llama, whose built-in loss shifts them again."""
import sys
import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

built_in = sys.argv[1] == "b"
torch.manual_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
                     initializer_range=0.1, attn_implementation="sdpa" if built_in else "eager")
model = LlamaForCausalLM(config)
text = torch.randint(3, 64, (4, 13))
inputs, targets = text[:, :-1].contiguous(), text[:, 1:].contiguous()

if built_in:
    loss = model(inputs, labels=targets).loss  # origin
else:
    logits = model(inputs).logits
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())  # also origin
loss.backward()
print(f"loss {loss.item():.6f}, head gradient norm {model.lm_head.weight.grad.norm():.6f}")
