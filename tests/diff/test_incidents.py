"""The pairs of runs in tests/incidents/diff."""

import pytest

import finitely
from tests.shell import ROOT, forked, marked_lines

INCIDENTS = ROOT / "tests" / "incidents" / "diff"
MISSED = {"clipped_before_unscaling": "clipping heals the loss scale, so unscaling is blamed"}
# The others run only with `--all`.
QUICK = {
    *("accumulation_normalisation", "eval_mode_from_step_3", "gelu_exact_for_tanh"),
    *("inplace_lost_on_copy", "log_softmax_clipped", "rotary_layout", "window_off_by_one"),
    *("wrong_custom_backward", "resume_forgets_adam_step", "rotary_frequencies_rounded"),
    *("reentrant_checkpoint_starves_adapters", "moe_near_ties", "fused_projections"),
    *("channels_last", "training_drift", "fp16_with_loss_scaling"),
    *("accumulated_against_whole_batch", "resumed_against_uninterrupted"),
}


def each(kind):
    marks = {True: [], False: [pytest.mark.exhaustive]}
    scripts = sorted(INCIDENTS.glob(f"*/{kind}/*.py"))
    cases = [pytest.param(script, marks=marks[script.stem in QUICK]) for script in scripts]
    return pytest.mark.parametrize("script", cases, ids=lambda script: script.stem)


def record(script, side, folder, framework="torch"):
    command = "finitely", "run", "--record", f"{framework}-{side}", script, side
    run = forked(*command, folder=folder, framework=framework)
    assert run.code == 0, run.err
    return folder / f"{framework}-{side}", run.out


def compared(script, folder):
    return finitely.diff(*(record(script, side, folder)[0] for side in "ab"))


@each("failing")
def test_the_line_is_named(script, tmp_path, request):
    if script.stem in MISSED:
        request.applymarker(pytest.mark.xfail(reason=MISSED[script.stem], strict=True))
    result = compared(script, tmp_path)
    assert result.findings and result.findings[0].origin.line in marked_lines(script), str(result)


@each("healthy")
def test_rounding_is_no_finding(script, tmp_path):
    result = compared(script, tmp_path)
    assert result.verdict in ("rounding", "identical"), str(result)


@pytest.mark.parametrize(
    "name",
    ["wrong_custom_backward", pytest.param("eval_mode_from_step_3", marks=pytest.mark.exhaustive)],
)
def test_recording_changes_nothing_and_a_device_gives_the_same_finding(name, tmp_path):
    script = INCIDENTS / "basic" / "failing" / f"{name}.py"
    on_cpu, printed = record(script, "a", tmp_path)
    assert printed == forked(script, "a", folder=tmp_path).out
    same, other = (record(script, side, tmp_path, "sim")[0] for side in "ab")
    assert finitely.diff(on_cpu, same).verdict in ("identical", "rounding")
    assert finitely.diff(on_cpu, other).findings[0].origin.line in marked_lines(script)
