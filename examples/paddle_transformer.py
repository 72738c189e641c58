"""Trains a character model on Paddle: a `TransformerEncoder` with a causal mask of -inf.

    finitely run examples/paddle_transformer.py

The mask is deliberate, so finitely says nothing, and the digest of the weights is the same as
under plain `python`. Paddle's own `FLAGS_check_nan_inf=1` stops at the mask.
"""

import hashlib
from pathlib import Path

import paddle
from paddle import nn

from finitely.paddle import CrossEntropyLoss

LENGTH, WIDTH, BATCH, STEPS = 32, 64, 8, 30


class CharacterModel(nn.Layer):
    def __init__(self, characters):
        super().__init__()
        self.embed, self.position = nn.Embedding(characters, WIDTH), nn.Embedding(LENGTH, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=4 * WIDTH, dropout=0.1)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2)
        self.head = nn.Linear(WIDTH, characters)

    def forward(self, tokens):
        causal = paddle.full([LENGTH, LENGTH], float("-inf")).triu(1)
        hidden = self.embed(tokens) + self.position(paddle.arange(LENGTH))
        return self.head(self.encoder(hidden, src_mask=causal))


def main():
    paddle.seed(0)
    text = Path(__file__).with_name("corpus.txt").read_text()
    characters = sorted(set(text))
    corpus = paddle.to_tensor([characters.index(character) for character in text])
    model, criterion = CharacterModel(len(characters)), CrossEntropyLoss()
    clip = nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(3e-3, parameters=model.parameters(), grad_clip=clip)
    for step in range(STEPS):
        starts = paddle.randint(0, len(text) - LENGTH - 1, [BATCH, 1])
        tokens = corpus[starts + paddle.arange(LENGTH + 1)]
        loss = criterion(model(tokens[:, :-1]), tokens[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")
    weights = b"".join(parameter.numpy().tobytes() for parameter in model.parameters())
    print("weights", hashlib.sha256(weights).hexdigest()[:16])


if __name__ == "__main__":
    main()
