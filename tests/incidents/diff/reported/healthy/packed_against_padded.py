"""A tiny Llama sees three texts as a padded batch for a, and packed in one row with a block mask for b."""
import sys
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
                     num_key_value_heads=2, initializer_range=0.1, use_cache=False)
model = LlamaForCausalLM(config)
texts = [torch.randint(3, 64, (n,)) for n in (9, 5, 7)]

if sys.argv[1] == "a":
    tokens = nn.utils.rnn.pad_sequence(texts, batch_first=True)
    loss = model(tokens, attention_mask=(tokens != 0).long(), labels=tokens.masked_fill(tokens == 0, -100)).loss
else:
    tokens = torch.cat(texts)[None]
    positions = torch.cat([torch.arange(len(t)) for t in texts])[None]
    owner = (positions[0] == 0).cumsum(dim=0)
    allowed = (owner[:, None] == owner).tril()[None, None]
    labels = tokens.masked_fill(positions == 0, -100)
    loss = model(tokens, attention_mask=allowed, position_ids=positions, labels=labels).loss
loss.backward()
print(f"loss {loss.item():.7f}, gradient norm {model.model.embed_tokens.weight.grad.norm():.7f}")
