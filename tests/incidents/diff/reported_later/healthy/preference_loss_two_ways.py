"""A tiny GPT-NeoX takes a preference loss by log-softmax in float32 for a, and by logsumexp under bf16 autocast for b."""
import copy
import sys
import torch
from torch import nn
import torch.nn.functional as F
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

lean = sys.argv[1] == "b"
torch.manual_seed(0)
config = GPTNeoXConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2,
                       initializer_range=0.1)
reference = GPTNeoXForCausalLM(config).eval()
policy = copy.deepcopy(reference)
with torch.no_grad():
    for p in policy.parameters():
        p.add_(0.003 * torch.randn_like(p))
tokens = torch.randint(3, 64, (8, 16))


def log_probability(model):
    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=lean):
        logits = model(tokens).logits[:, :-1].float()
    if lean:
        return (logits.gather(-1, tokens[:, 1:, None]).squeeze(-1) - logits.logsumexp(dim=-1)).sum(dim=1)
    return logits.log_softmax(dim=-1).gather(-1, tokens[:, 1:, None]).squeeze(-1).sum(dim=1)


with torch.no_grad():
    baseline = log_probability(reference)
chosen, rejected = (log_probability(policy) - baseline).chunk(2)
margin = 0.1 * (chosen - rejected)
loss = F.softplus(-margin).mean() if lean else -F.logsigmoid(margin).mean()
loss.backward()
print(f"loss {loss.item():.5f}, gradient norm {nn.utils.get_total_norm([p.grad for p in policy.parameters()]):.5f}")
