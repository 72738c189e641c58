"""A text recogniser checks that labels are no longer than the frames, but forgets that
doubled letters need a blank between them. Gradients are accumulated over two batches."""
import torch
from torch import nn

torch.manual_seed(0)
net = nn.Conv1d(4, 27, kernel_size=4, stride=4)
ctc = nn.CTCLoss()
opt = torch.optim.Adadelta(net.parameters())
batches = [["cat", "house"], ["tree", "sun"], ["coffee", "dog"], ["map", "river"], ["a", "be"]]
for i, words in enumerate(batches):
    log_probs = net(torch.randn(2, 4, 24)).permute(2, 0, 1).log_softmax(-1)
    assert max(map(len, words)) <= len(log_probs)
    labels = torch.tensor([ord(c) - 96 for c in "".join(words)])
    loss = ctc(log_probs, labels, [len(log_probs)] * 2, [len(w) for w in words])  # origin
    (loss / 2).backward()
    if i % 2:
        opt.step()
        opt.zero_grad()
    print(i, loss.item())
