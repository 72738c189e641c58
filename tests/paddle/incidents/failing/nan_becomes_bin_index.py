"""Series are standardised and cut into bins for an embedding table. A flat series gives 0 / 0,
the cast makes that a huge negative integer, and the lookup raises."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
series = paddle.randn([48, 12]).cumsum(axis=1)
series[35] = 2.0
model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 32))
optimizer = paddle.optimizer.Adam(1e-2, parameters=model.parameters())
for step, batch in enumerate(series.split(6)):
    centred = batch - batch.mean(axis=1, keepdim=True)
    scaled = centred / centred.abs().max(axis=1, keepdim=True)  # origin
    tokens = ((scaled + 1) / 2 * 31).round().astype("int64")
    loss = F.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
