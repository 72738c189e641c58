"""Causal attention is fine on right-padded batches. Then a left-padded batch arrives, and its
first query has no key left."""

import paddle
import paddle.nn.functional as F
from paddle import nn

import finitely

paddle.seed(0)


class TinyLM(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.out = nn.Embedding(20, 16), nn.Linear(16, 48), nn.Linear(16, 20)
        self.register_buffer("causal", paddle.full([6, 6], float("-inf")).triu(1))

    def forward(self, tokens):
        q, k, v = self.qkv(self.embed(tokens)).chunk(3, axis=-1)
        scores = q @ k.transpose([0, 2, 1]) / 4 + self.causal
        scores = scores.masked_fill((tokens == 0)[:, None, :], float("-inf"))
        weights = finitely.softmax(scores, axis=-1)  # origin
        return self.out(weights @ v)


model = TinyLM()
optimizer = paddle.optimizer.AdamW(1e-2, parameters=model.parameters())
for step in range(8):
    tokens = paddle.randint(1, 20, [4, 7])
    tokens[0, slice(-3, None) if step < 5 else slice(3)] = 0
    loss = F.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], ignore_index=0)
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
