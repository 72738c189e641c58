"""Run b scores a rollout token by token in bf16, as a sampler does, and applies the temperature after the log-softmax."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

sampler = sys.argv[1] == "b"
temperature = 0.8
torch.manual_seed(0)
embed, mixer, head = nn.Embedding(60, 32), nn.Linear(64, 64), nn.Linear(64, 60)
tokens = torch.randint(0, 60, (4, 8))


def logits_for(previous, current):
    features = torch.cat([embed(previous), embed(current)], dim=-1)
    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=sampler):
        return 3 * head(F.gelu(mixer(features))).float()


with torch.no_grad():
    if sampler:
        steps = []
        for t in range(1, 7):
            logits = logits_for(tokens[:, t - 1], tokens[:, t])
            log_probs = logits.log_softmax(dim=-1) / temperature  # origin
            steps.append(log_probs.gather(-1, tokens[:, t + 1, None]))
        chosen = torch.cat(steps, dim=1)
    else:
        logits = logits_for(tokens[:, :6], tokens[:, 1:7])
        log_probs = (logits / temperature).log_softmax(dim=-1)  # also origin
        chosen = log_probs.gather(-1, tokens[:, 2:, None]).squeeze(-1)
print("sequence log-probabilities", [round(v, 3) for v in chosen.sum(dim=1).tolist()])
