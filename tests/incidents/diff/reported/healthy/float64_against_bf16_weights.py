"""A small BERT encodes padded texts in float64 for a and wholly in bf16 for b."""
import sys
import torch
import torch.nn.functional as F
from transformers import BertConfig, BertModel

dtype = torch.float64 if sys.argv[1] == "a" else torch.bfloat16
torch.manual_seed(0)
config = BertConfig(vocab_size=80, hidden_size=48, num_hidden_layers=4, num_attention_heads=4, intermediate_size=96,
                    max_position_embeddings=24, initializer_range=0.1, attn_implementation="eager")
model = BertModel(config).eval().to(dtype)
mask = (torch.arange(16) < torch.tensor([[16], [11], [6]])).long()
tokens = torch.randint(1, 80, (3, 16)) * mask

with torch.no_grad():
    states = model(tokens, attention_mask=mask).last_hidden_state
    pooled = (states * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)
    vectors = F.normalize(pooled.float(), dim=-1)
print("similarities", [round(v, 4) for v in (vectors[1:] @ vectors[0]).tolist()])
