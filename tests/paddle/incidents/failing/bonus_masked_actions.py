"""Illegal actions are masked with -inf. A bonus, switched on after warm-up, tries to leave them
out by multiplying with 0."""

import paddle
from paddle import nn

paddle.seed(0)
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 5))
optimizer = paddle.optimizer.Adam(1e-2, parameters=model.parameters())
for step in range(8):
    illegal = paddle.rand([12, 5]) < 0.3
    illegal[:, 0] = False
    logits = model(paddle.randn([12, 6])).masked_fill(illegal, float("-inf"))
    log_probs = logits - paddle.logsumexp(logits, axis=1, keepdim=True)
    loss = -(log_probs[:, 0] * paddle.randn([12])).mean()
    if step >= 4:
        terms = (~illegal).astype("float32") * log_probs  # origin
        loss = loss + 0.01 * terms.sum(axis=1).mean()
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
