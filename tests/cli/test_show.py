import pytest

from tests.report.test_stored import FILES, STORED, run_with

SHOWN = {
    "1-run": (3, "Born in step 40, in the backward pass of sqrt, in model.pool"),
    "1-ranks": (3, "Born on ranks 1, 2, in step 3, in add, in model.encoder.attention"),
    "1-divergence": (3, "This is divergence"),
    "1-checked": (4, "checked 3,823 ops and 40 steps in 2 processes; the check is incomplete."),
    "1-shown": (0, "Note: NaN was read"),
    "1-sources": (3, "train.py:8 > lib.py:3"),
    "1-headroom": (0, "model.power: mul reaches"),
    "1-precision": (3, "Lost in"),
    "1-diff": (3, "and part in clamp"),
    "1-rounding": (0, "The first different bit is"),
    "1-spike": (3, "Spike in step 15"),
    "1-scan": (3, "Last clean checkpoint: run/step-20"),
    "1-audit": (3, "clipped"),
    "1-not-covered": (0, "float64 (12 cases): TypeError"),
}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_stored_report_is_printed_and_made_into_a_page(path, call, tmp_path):
    run = call("show", path, "--report", "page.HTML")
    code, text = SHOWN[path.stem]
    assert (run.code, run.err) == (code, "")
    assert text in run.out
    assert (tmp_path / "page.HTML").read_text().startswith("<!doctype html>")


BAD = {
    "it is empty": "",
    "it is not JSON": '{"format": 1, "findi',
    "not a report of finitely": "[1, 2]",
    "format 2, and this finitely reads 1": '{"format": 2, "findings": []}',
    "findings should be a list": '{"format": 1, "findings": 7}',
    "findings[0] should be an object": '{"format": 1, "findings": [7]}',
    "findings[0].origin is missing": '{"format": 1, "findings": [{}]}',
    "findings[0].origin.line should be a whole number": run_with(line="7"),
    "never writes ('sideways')": run_with(phase="sideways"),
    "state should be one of clean,": (STORED / "1-scan.json").read_text().replace("damaged", "?"),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_report_gets_one_line_that_names_the_cause(cause, call, tmp_path):
    (tmp_path / "r.json").write_text(BAD[cause])
    run = call("show", "r.json")
    assert (run.code, run.out, run.err.count("\n")) == (2, "", 1)
    assert cause in run.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.json"], "no such file"),
        ([STORED / "1-run.json", "--report", "out.json"], "name it out.html"),
        ([STORED / "1-run.json", "--report", "x" * 300 + ".html"], "File name too long"),
    ],
    ids=["missing", "not a page", "long name"],
)
def test_a_wrong_call_gets_one_line(arguments, message, call):
    run = call("show", *arguments)
    assert (run.code, run.out, run.err.count("\n")) == (2, "", 1)
    assert message in run.err


def test_a_scan_that_did_not_read_everything_is_incomplete(call, tmp_path):
    (tmp_path / "m.pt").touch()
    assert call("scan", "m.pt", "--report", "r.json").code == 2
    assert call("show", "r.json").code == 4
