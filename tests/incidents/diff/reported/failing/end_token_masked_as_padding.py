"""Run b builds labels by masking the pad id, which is also the end token, for a tiny Llama with eager attention."""
import sys
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

new_collator = sys.argv[1] == "b"
END = PAD = 2
torch.manual_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
                     initializer_range=0.1, attn_implementation="eager" if new_collator else "sdpa")
model = LlamaForCausalLM(config)
texts = [torch.cat([torch.randint(3, 64, (n,)), torch.tensor([END])]) for n in (15, 9, 12, 6)]


def collate(texts):
    tokens = nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=PAD)
    real = torch.arange(tokens.shape[1]) < torch.tensor([len(t) for t in texts])[:, None]
    if new_collator:
        labels = tokens.masked_fill(tokens == PAD, -100)  # origin
    else:
        labels = tokens.masked_fill(~real, -100)  # also origin
    return tokens, real.long(), labels


tokens, mask, labels = collate(texts)
loss = model(tokens, attention_mask=mask, labels=labels).loss  # also origin
loss.backward()
print(f"loss {loss.item():.5f}, end token gradient norm {model.lm_head.weight.grad[END].norm():.5f}")
