"""The GPU benchmark at toy sizes on the CPU, so that it still works when a GPU is at hand."""

import re

import torch
from transformers import GPT2Config

from benchmarks import gpu


def test_each_table_gets_its_figures(monkeypatch):
    def one_call_each(rivals, seconds):
        for call in rivals.values():
            call()
        return {name: 1e-3 * (1 + i) for i, name in enumerate(rivals)}

    monkeypatch.setattr(gpu, "interleaved", one_call_each)
    monkeypatch.setenv("FINITELY_BACKEND", "portable")
    assert gpu.scan("cpu", torch.float32, 2, 100)[-1] == "200 %"
    assert gpu.log_softmax("cpu", torch.bfloat16, 3, 50)[-1] == "300 %"
    rows = gpu.cross_entropy("cpu", 3, 50, {"eager": torch.nn.functional.cross_entropy})
    assert [row[-1] for row in rows] == ["1.00×", "2.00×"]
    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    assert re.fullmatch(r"2×8 .* 2\.00×", " ".join(gpu.guarded_step("cpu", config, 2)))
