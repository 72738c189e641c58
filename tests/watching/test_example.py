from tests.shell import ROOT, forked


def test_distilgpt2_is_fine_tuned_through_bad_batches(tmp_path):
    run = forked(
        ROOT / "examples" / "watch_gpt2.py", "--steps", "3", "--length", "6", folder=tmp_path
    )
    assert run.code == 0, run.err
    assert "skipped" in run.out and "No target counts" in run.err
