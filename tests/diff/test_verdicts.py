"""What `finitely.diff` says of two runs that were recorded in this process."""

import ctypes
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import finitely
from tests.diff.support import compared, finding_of, mlp, train


def trained(is_b, kind=torch.optim.AdamW, steps=3, **options):
    model = mlp(nn.BatchNorm1d)
    return train(model, kind(model.parameters(), **options), steps)


def test_one_program_twice_is_identical(tmp_path):
    result = compared(trained, tmp_path)
    assert (result.verdict, result.error, result.checked.not_seen) == ("identical", 0, [])
    assert result.checked.steps == 3


@pytest.mark.parametrize(
    "backend", ["portable", pytest.param("triton", marks=pytest.mark.interpreter)]
)
def test_another_back_end_records_the_same_bits(backend, tmp_path, monkeypatch):
    def program(is_b):
        monkeypatch.setenv("FINITELY_BACKEND", backend if is_b else "cpu")
        return (torch.randn(9, 40) > 0).long().cumsum(1).tolist()

    assert compared(program, tmp_path).verdict == "identical"


def test_an_op_that_is_not_deterministic_is_named(tmp_path):
    calls = []

    @torch.library.custom_op("finitely_tests::unordered_sum", mutates_args=())
    def unordered_sum(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x.roll(len(calls), 0).sum(0)

    result = compared(lambda _: unordered_sum(torch.randn(500, 40).exp()).tolist(), tmp_path)
    assert result.verdict == "rounding"
    assert "first different bit is in unordered_sum" in str(result)
    assert "not deterministic" in " ".join(str(result).split())


def test_an_eps_as_small_as_rounding_is_still_an_argument(tmp_path):
    def program(is_b):
        return F.layer_norm(torch.randn(8, 64), [64], eps=1e-6 if is_b else 3e-6).tanh()

    origin = finding_of(program, tmp_path).origin
    assert origin.cause == "arguments"
    assert "`eps` is 3e-06 in a and 1e-06 in b" in origin.reason


def test_another_learning_rate(tmp_path):
    finding = finding_of(lambda is_b: trained(is_b, lr=0.011 if is_b else 0.01), tmp_path)
    assert (finding.origin.cause, finding.origin.phase) == ("arguments", "optimizer")
    assert "`lr` is 0.01 in a and 0.011 in b" in finding.origin.reason


def test_the_line_within_ones_own_optimizer(tmp_path):
    class Descent(torch.optim.Optimizer):
        def __init__(self, parameters, is_wrong):
            super().__init__(parameters, {})
            self.is_wrong = is_wrong

        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                slope = p.grad.sign() if self.is_wrong else p.grad.tanh()
                p.sub_(0.1 * slope)

    origin = finding_of(lambda is_b: trained(is_b, Descent, is_wrong=is_b), tmp_path).origin
    assert (origin.cause, origin.source[:5]) == ("code", "slope")


def test_other_weights_are_named_where_they_are_first_used(tmp_path):
    def program(is_b):
        model = mlp()
        if is_b:
            nn.init.constant_(model[1].bias, 0.1)
        return model(torch.randn(8, 16)).tolist()

    finding = finding_of(program, tmp_path)
    assert finding.origin.cause == "weights" and "part in 1.bias" in finding.harm.summary
    assert "in b by fill_" in finding.origin.reason


def test_a_weight_that_no_optimizer_has(tmp_path):
    def program(is_b):
        model = mlp()
        return train(model, torch.optim.SGD(model[is_b:].parameters(), lr=0.1))

    origin = finding_of(program, tmp_path).origin
    assert origin.cause == "weights-not-updated" and "Only a updates 0." in origin.reason


def test_other_random_numbers(tmp_path):
    def program(is_b):
        x = torch.randn(8, 16)
        torch.manual_seed(is_b)
        return F.dropout(x).sum(0).tolist()

    assert finding_of(program, tmp_path).origin.cause == "random-numbers"


@pytest.mark.parametrize("workers", [0, 1])
def test_other_samples(workers, tmp_path):
    def program(is_b):
        order = [0, 1, 2, 3, 4, 5, 7, 6] if is_b else list(range(8))
        data, model = TensorDataset(torch.randn(8, 16)), mlp()
        return [
            model(x).tolist() for (x,) in DataLoader(data, 4, sampler=order, num_workers=workers)
        ]

    origin = finding_of(program, tmp_path).origin
    assert origin.cause == "inputs" and "[4, 5, 6, 7] in a and [4, 5, 7, 6] in b" in origin.reason
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_other_values_from_numpy(tmp_path):
    def program(is_b):
        return torch.from_numpy(np.arange(40.0) / (256 if is_b else 255)).sin()

    assert finding_of(program, tmp_path).origin.cause == "inputs"


def test_one_bad_row_in_a_thousand_shows_through_bfloat16(tmp_path):
    def program(is_b):
        x = torch.randn(1000, 64).to(torch.bfloat16 if is_b else torch.float32).tanh()
        if is_b:
            x[700] *= 0.2
        return x.float().tolist()

    assert "rows [6" in finding_of(program, tmp_path).origin.reason


def test_an_overflow_in_one_run(tmp_path):
    def program(is_b):
        x = 200 * torch.randn(8, 64).to(torch.float16 if is_b else torch.float32)
        return (1 / x.square().sum(1)).tolist()

    origin = finding_of(program, tmp_path).origin
    assert (origin.op, origin.cause) == ("pow", "rounding")


def test_masks_of_any_depth_agree(tmp_path):
    def program(is_b):
        scores, hidden = torch.randn(12, 12), torch.ones(12, 12).triu(1).bool()
        return scores.masked_fill(hidden, -1e4 if is_b else -torch.inf).softmax(-1).tolist()

    assert compared(program, tmp_path).verdict == "rounding"


def test_a_difference_that_reaches_no_output_is_no_finding(tmp_path):
    def program(is_b):
        x = torch.randn(8, 32)
        x[4:] = float(is_b)
        return x.exp()[:4].tolist()

    assert compared(program, tmp_path).verdict == "rounding"


def test_a_cache_is_compared_with_a_whole_pass_by_its_last_row(tmp_path):
    def program(is_b):
        x, model, positions = torch.randn(2, 9, 16), mlp(), nn.Embedding(9, 16)
        first = 8 if is_b else 0
        hidden = x[:, first:].tanh()
        hidden = hidden + positions(torch.arange(hidden.shape[1]))
        return model(hidden)[:, -1].tolist()

    origin = finding_of(program, tmp_path).origin
    assert "positions(" in origin.source and "one row was compared" in origin.reason


def test_what_has_no_pair_is_not_agreement(tmp_path):
    result = compared(lambda is_b: torch.randn(8, 32).exp()[: 7 + is_b].tolist(), tmp_path)
    assert (result.verdict, result.checked.complete) == ("incomplete", False)


def test_more_steps_in_one_run(tmp_path):
    result = compared(lambda is_b: trained(is_b, steps=2 + is_b), tmp_path)
    assert result.verdict == "incomplete" and "a has 2 steps, and b has 3." in str(result)


def test_a_run_that_failed(tmp_path):
    with finitely.record(tmp_path / "a"):
        torch.manual_seed(0)
        trained(False)
    with pytest.raises(KeyError), finitely.record(tmp_path / "b"):
        torch.manual_seed(0)
        raise KeyError(trained(False))
    result = finitely.diff(tmp_path / "a", tmp_path / "b")
    assert result.verdict == "incomplete" and "In b: The run ended with KeyError." in str(result)


def test_unrelated_programs_are_refused(tmp_path):
    def program(is_b):
        return trained(is_b) if is_b else nn.Conv2d(3, 5, 3)(torch.rand(2, 3, 9, 9)).relu().tolist()

    with pytest.raises(ValueError, match="unrelated programs"):
        compared(program, tmp_path)


def test_steps(tmp_path):
    def program(is_b):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def change(step):
            model[2].approximate = "tanh" if is_b and step == 3 else "none"

        return train(model, optimizer, 5, change)

    early = compared(program, tmp_path, steps=range(1, 3))
    assert (early.verdict, early.checked.steps) == ("identical", 2)
    origin = finding_of(program, tmp_path, steps=range(3, 4)).origin
    assert (origin.step, origin.op) == (3, "gelu")


def test_modules(tmp_path):
    def program(is_b):
        model = mlp()
        model[2] = nn.SiLU() if is_b else nn.GELU()
        with torch.no_grad():
            return model(torch.randn(8, 16)).tolist()

    assert compared(program, tmp_path, modules=["0", "1"]).verdict == "identical"
    assert finding_of(program, tmp_path, modules=["2"]).origin.cause == "code"
    assert finding_of(program, tmp_path, modules=["3"]).origin.cause == "unrecorded"


def test_unusual_tensors_are_recorded_without_a_fault(tmp_path):
    def program(is_b):
        x = torch.randn(6, 8)
        buffer = torch.empty(3, 6, 8)
        for row in buffer:
            row.copy_(x)
        with torch.inference_mode():
            spectrum = torch.fft.fft(x.reshape(8, 6).T).conj() * 2
        others = x.to_sparse() * 2, x[:0] + 1, x.to("meta").exp(), x.to(torch.float8_e4m3fn)
        return spectrum.tolist(), buffer.tolist(), x.expand(2, 6, 8).byte().tolist(), others

    assert compared(program, tmp_path).verdict == "identical"


@pytest.mark.parametrize("fault", ["frozen", "no step"])
def test_a_weight_that_one_run_does_not_train_shows_in_a_single_step(fault, tmp_path):
    def program(is_b):
        model = mlp()
        model[0].requires_grad_(not (is_b and fault == "frozen"))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.randn(24, 16)).square().mean().backward()
        if not (is_b and fault == "no step"):
            optimizer.step()

    origin = finding_of(program, tmp_path).origin
    assert origin.cause == "weights-not-updated"
    frozen = "0.weight gets a gradient in a, and none in b."
    assert origin.reason == (frozen if fault == "frozen" else "Only a updates 0.weight.")


def test_a_nan_does_not_agree_with_a_one(tmp_path):
    def program(is_b):
        loss = mlp()(torch.randn(8, 16)).square().mean()
        (loss * torch.tensor(-1.0).sqrt() if is_b else loss).backward()

    with pytest.warns(RuntimeWarning, match="sqrt"):
        assert finding_of(program, tmp_path).origin.cause == "code"


def test_a_conjugate_is_another_value(tmp_path):
    def program(is_b):
        z = torch.fft.fft(torch.randn(8, 32))
        return (z.conj() if is_b else z).tolist()

    assert "only b runs conj" in finding_of(program, tmp_path).origin.reason


def test_a_test_that_comes_out_otherwise_is_an_output(tmp_path):
    def program(is_b):
        x = torch.randn(100)
        return bool((x > 10 * is_b).any()), x.sum().item()

    assert finding_of(program, tmp_path).origin.cause == "arguments"


def test_an_output_of_another_shape_is_not_identical(tmp_path):
    result = compared(lambda is_b: torch.randn(8, 10).view(-1, 10 - 2 * is_b).tolist(), tmp_path)
    assert result.verdict == "rounding"
    assert "has the shape [8, 10] in a and [10, 8] in b" in result.notes[0]


def fewer_batches(y, is_b):
    return [row.mean().item() for row in y[: 8 - 6 * is_b]]


def other_shapes(y, is_b):
    return y.mean(int(is_b)).tolist(), y.sum().item()


def pickled(y, is_b):
    return pickle.dumps(y * (1 + is_b)), y.sum().item()


def huge_or_infinite(y, is_b):
    return y.masked_fill(y < 0, -math.inf if is_b else -1e10).mean().item()


@pytest.mark.parametrize(
    ("use", "gap"),
    [
        (fewer_batches, "a ends in outputs that could not be paired"),
        (other_shapes, "Both runs have outputs that could not be paired"),
        (pickled, "it was not seen where they go"),
        (huge_or_infinite, "infinite or huge"),
    ],
)
def test_a_difference_that_cannot_be_judged_is_not_called_rounding(use, gap, tmp_path):
    result = compared(lambda is_b: use(torch.randn(8, 40).tanh(), is_b), tmp_path)
    assert result.verdict == "incomplete"
    assert gap in " ".join(result.checked.not_seen)


def test_greedy_and_beam_search_are_not_a_near_tie(tmp_path):
    import transformers

    def program(is_b):
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
        config = transformers.LlamaConfig(
            vocab_size=200, num_hidden_layers=2, initializer_range=0.2, **sizes
        )
        model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 200, (2, 6))
        options = {"max_new_tokens": 6, "pad_token_id": 0, "num_beams": 1 + 2 * is_b}
        return model.generate(prompt, **options).tolist()

    assert compared(program, tmp_path).verdict in ("differs", "incomplete")


def test_recording_nothing_warns(tmp_path):
    with (
        pytest.warns(UserWarning, match="No op was recorded") as caught,
        finitely.record(tmp_path / "a", modules=["none"]),
    ):
        mlp()(torch.randn(2, 16))
    assert caught[0].filename == __file__


def test_the_unwritten_part_of_a_buffer_is_not_compared(tmp_path):
    import torch.distributed.fsdp

    def program(is_b):
        buffer = torch.empty(64)
        ctypes.memset(buffer.data_ptr(), 1 + is_b, buffer.nbytes)
        own, _ = torch.ops.fsdp.all_gather_copy_in([torch.randn(32)], buffer, [32], 32, 0)
        return own.exp().tolist()

    assert compared(program, tmp_path).verdict == "identical"
