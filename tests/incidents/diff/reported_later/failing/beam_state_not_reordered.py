"""Run b's beam search reorders only a cache named past_key_values, so a recurrent model's state stays with the wrong beams."""
import sys
import torch
from torch import nn

generic = sys.argv[1] == "b"
torch.manual_seed(0)
vocab, beams = 30, 4
embed, cell, head = nn.Embedding(vocab, 24), nn.GRUCell(24, 24), nn.Linear(24, vocab)
nn.init.normal_(head.weight, std=0.6)


def reorder(cache, parents):
    if generic:
        return {key: value[parents] if key == "past_key_values" else value for key, value in cache.items()}  # origin
    return {key: value[parents] for key, value in cache.items()}  # also origin


sequences = torch.full((beams, 1), 3)
scores = torch.tensor([0.0] + [-1e4] * (beams - 1))
cache = {"state": torch.zeros(beams, 24)}
with torch.no_grad():
    for step in range(6):
        cache["state"] = cell(embed(sequences[:, -1]), cache["state"])  # also origin
        candidates = scores[:, None] + head(cache["state"]).log_softmax(dim=-1)
        scores, chosen = candidates.flatten().topk(beams)
        parents = chosen // vocab
        sequences = torch.cat([sequences[parents], (chosen % vocab)[:, None]], dim=1)
        cache = reorder(cache, parents)  # also origin
print(f"best {sequences[0].tolist()}, score {scores[0]:.5f}")
