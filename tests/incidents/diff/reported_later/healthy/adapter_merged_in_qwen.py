"""A tiny Qwen2 scores text with low-rank adapters beside its query and value layers for a, and merged into them for b."""
import sys
import torch
from torch import nn
import torch.nn.functional as F
from transformers import Qwen2Config, Qwen2ForCausalLM

merged = sys.argv[1] == "b"


class Adapted(nn.Module):
    def __init__(self, base, down, up):
        super().__init__()
        self.base, self.down, self.up = base, nn.Parameter(down), nn.Parameter(up)

    def forward(self, x):
        return self.base(x) + 2.0 * F.linear(F.linear(x, self.down), self.up)


torch.manual_seed(0)
config = Qwen2Config(vocab_size=80, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
                     num_key_value_heads=2, initializer_range=0.1)
model = Qwen2ForCausalLM(config).eval()
tokens = torch.randint(0, 80, (2, 14))
with torch.no_grad():
    for layer in model.model.layers:
        for name in ("q_proj", "v_proj"):
            base = getattr(layer.self_attn, name)
            down, up = 0.1 * torch.randn(4, 32), 0.1 * torch.randn(base.out_features, 4)
            if merged:
                base.weight.add_(up @ down, alpha=2.0)
            else:
                setattr(layer.self_attn, name, Adapted(base, down, up))
    output = model(tokens, labels=tokens)
print(f"loss {output.loss:.7f}, logit spread {output.logits.std():.7f}")
