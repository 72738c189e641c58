"""Recall for a class that never occurs is 0 / 0. It is printed, and never touches the loss or
the weights."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
for step in range(8):
    labels = paddle.randint(0, 3, [24])
    logits = model(paddle.randn([24, 6]))
    loss = F.cross_entropy(logits, labels)
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
    wanted = F.one_hot(labels, 4)
    recall = (F.one_hot(logits.argmax(axis=1), 4) * wanted).sum(axis=0) / wanted.sum(axis=0)
    print(f"rare-class recall {recall[3].item():.2f}")
