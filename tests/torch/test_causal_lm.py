"""`causal_lm_loss` against the stock loss of transformers."""

import copy

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from transformers.loss.loss_utils import ForCausalLMLoss

import finitely
from finitely._bench.timing import peak_extra_bytes
from finitely.torch import causal_lm_loss

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = torch.randint(50, (8, 7), generator=torch.Generator().manual_seed(0))
# Samples have different numbers of labels, so a mean of means would be wrong.
LABELS = TOKENS.masked_fill(torch.arange(7) < torch.arange(8)[:, None] % 5, -100)


def twins(kind):
    """A model with the stock loss, and its copy with ours."""
    torch.manual_seed(0)
    options = {"intermediate_size": 32} if kind == "llama" else {}
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    stock = transformers.AutoModelForCausalLM.from_config(config).eval()
    ours = copy.deepcopy(stock)
    ours.loss_function = causal_lm_loss
    return stock, ours


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_items_in_batch": 61},
        {"num_items_in_batch": torch.tensor(61), "shift_labels": LABELS.flip(1)},
        {"labels": TOKENS, "ignore_index": int(TOKENS[0, 3])},
    ],
    ids=lambda options: " ".join(options),
)
def test_a_models_loss_and_gradients(kind, options):
    results = []
    for model in twins(kind):
        loss = model(TOKENS, **{"labels": LABELS, **options}).loss
        results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(8, 7, 50), (56, 50)])
def test_half_logits_give_a_float32_loss(dtype, shape):
    logits = torch.randn(shape).to(dtype).requires_grad_()
    losses = [loss(logits, LABELS, 50) for loss in (causal_lm_loss, ForCausalLMLoss)]
    assert losses[0].dtype == torch.float32
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in losses))


def test_the_trainer_with_gradient_accumulation(tmp_path):
    data = [{"input_ids": x, "labels": y} for x, y in zip(TOKENS, LABELS, strict=True)]
    results = []
    for model in twins("llama"):
        options = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            num_train_epochs=2,
            optim="sgd",
            learning_rate=0.5,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, options, train_dataset=data)
        trainer.train()
        AcceleratorState._reset_state(reset_partial_state=True)
        logged = [[row["loss"], row["grad_norm"]] for row in trainer.state.log_history[:-1]]
        assert trainer.model_accepts_loss_kwargs and len(logged) == 4
        results.append((torch.tensor(logged), model.state_dict()))
    torch.testing.assert_close(*results)


def test_the_logits_are_not_copied():
    logits = torch.ones(2, 128, 80_000, dtype=torch.bfloat16, requires_grad=True)
    labels = torch.zeros(2, 128, dtype=torch.int64)

    def step():
        torch.autograd.grad(causal_lm_loss(logits, labels), logits)

    step()
    assert peak_extra_bytes(lambda: causal_lm_loss(logits, labels)) < logits.nbytes / 4
    assert peak_extra_bytes(step) < 1.25 * logits.nbytes


def test_labels_and_their_count_move_to_the_logits():
    logits = torch.empty(8, 7, 50, device="meta")
    assert causal_lm_loss(logits, LABELS, 50, torch.tensor([61])).is_meta


def test_it_compiles_whole():
    logits, compiled = torch.randn(8, 7, 50), torch.compile(backend="eager", fullgraph=True)
    assert compiled(causal_lm_loss)(logits, LABELS, 50) == causal_lm_loss(logits, LABELS, 50)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((None,), TypeError, "labels or shift_labels"),
        ((LABELS, 49), ValueError, r"vocab_size \(49\)"),
        ((LABELS[:, 1:],), ValueError, r"a label for each position, got shape \(8, 6\)"),
    ],
)
def test_a_wrong_call(arguments, error, message):
    with pytest.raises(error, match=message):
        causal_lm_loss(torch.zeros(8, 7, 50), *arguments)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_cross_entropy_as_a_models_loss_names_the_right_function(kind):
    model, _ = twins(kind)
    model.loss_function = finitely.cross_entropy
    with pytest.raises(TypeError, match=r"finitely\.torch\.causal_lm_loss"):
        model(TOKENS, labels=LABELS)
