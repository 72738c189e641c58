"""Run b stores its corpus as uint16 although the vocabulary is larger, so a few high token ids wrap around."""
import sys
import numpy as np
import torch
from torch import nn
import torch.nn.functional as F

compact = sys.argv[1] == "b"
vocab = 70000
corpus = np.random.default_rng(0).integers(0, vocab, (12, 16))
if compact:
    stored = corpus.astype(np.uint16)  # origin
else:
    stored = corpus.astype(np.int32)  # also origin

torch.manual_seed(0)
embed, encoder, head = nn.Embedding(vocab, 8), nn.GRU(8, 16, batch_first=True), nn.Linear(16, 2)
labels = torch.randint(0, 2, (12,))
losses = []
with torch.no_grad():
    for start in range(0, 12, 4):
        tokens = torch.from_numpy(stored[start:start + 4].astype(np.int64))  # also origin
        vectors = embed(tokens)  # also origin
        logits = head(encoder(vectors)[0].amax(dim=1))
        losses.append(round(F.cross_entropy(logits, labels[start:start + 4]).item(), 6))
print("losses", losses)
