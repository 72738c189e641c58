"""A sampler combines a prefix tree with a minimum length. One branch of the tree is short."""
import torch
from torch import nn

torch.manual_seed(0)
END = 0
follows = {1: [2, 3], 2: [4], 3: [END], 4: [5], 5: [END]}
lm = nn.Sequential(nn.Embedding(6, 8), nn.Linear(8, 6))


@torch.inference_mode()
def generate(min_length=3):
    text = [1]
    while text[-1] != END:
        scores = lm(torch.tensor(text[-1]))
        ban = torch.full_like(scores, -torch.inf)
        ban[follows[text[-1]]] = 0
        scores = scores + ban
        if len(text) < min_length:
            scores[END] = -torch.inf  # also origin
        chances = (scores / 1.5).softmax(-1)  # origin
        text.append(torch.multinomial(chances, 1).item())
    return text


for _ in range(30):
    print(generate())
