"""A tiny BERT embeds three sentences padded to the longest for a and to a fixed 24 tokens for b."""
import sys
import torch
import torch.nn.functional as F
from transformers import BertConfig, BertModel

length = 24 if sys.argv[1] == "b" else 13
torch.manual_seed(0)
config = BertConfig(vocab_size=90, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
                    max_position_embeddings=32, initializer_range=0.1)
model = BertModel(config, add_pooling_layer=False).eval()
sentences = [torch.randint(1, 90, (n,)) for n in (13, 5, 9)]
tokens = torch.stack([F.pad(sentence, (0, length - len(sentence))) for sentence in sentences])
mask = tokens != 0

with torch.no_grad():
    hidden = model(tokens, attention_mask=mask.long()).last_hidden_state
    vectors = F.normalize((hidden * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True), dim=-1)
    similarity = vectors @ vectors.T
print(f"similarities {similarity[0, 1]:.7f} {similarity[0, 2]:.7f} {similarity[1, 2]:.7f}")
