"""Attention pooling meets empty bags, whose softmax rows are NaN and are then set to 0. The NaN
made again in the backward pass is stopped by the first mask."""

import paddle
import paddle.nn.functional as F
from paddle import nn

import finitely

paddle.seed(0)
score, head = nn.Linear(8, 1), nn.Linear(8, 2)
optimizer = paddle.optimizer.Adam(1e-2, parameters=score.parameters() + head.parameters())
padding = paddle.arange(5) >= paddle.to_tensor([5, 2, 0, 3])[:, None]
for step in range(8):
    items = paddle.randn([4, 5, 8])
    scores = score(items).squeeze(2).masked_fill(padding, float("-inf"))
    weights = finitely.softmax(scores).masked_fill(padding, 0.0)
    pooled = (weights[:, :, None] * items).sum(axis=1)
    loss = F.cross_entropy(head(pooled), paddle.randint(0, 2, [4]))
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
