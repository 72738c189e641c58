"""After a little training, text is sampled with top-k filtering, which sets every other logit to
-inf."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
model = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 20))
optimizer = paddle.optimizer.Adam(0.05, parameters=model.parameters())
for step in range(8):
    tokens = paddle.randint(0, 20, [32])
    loss = F.cross_entropy(model(tokens), (tokens + 1) % 20)
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
text = [0]
with paddle.no_grad():
    for _ in range(10):
        logits = model(paddle.to_tensor(text[-1:]))[0] / 0.8
        logits[logits < logits.topk(3)[0][-1]] = float("-inf")
        text.append(paddle.multinomial(F.softmax(logits), 1).item())
print("sample", text)
