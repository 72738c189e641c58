from tests.shell import ROOT, forked


def test_distilgpt2_has_the_same_curve_with_our_loss(tmp_path):
    script = ROOT / "examples" / "train_with_our_loss.py"
    run = forked(script, "--steps", "2", "--length", "8", folder=tmp_path)
    assert run.code == 0, run.err
    assert float(run.out.rpartition("largest difference:")[2]) < 1e-3
