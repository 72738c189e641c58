import json

import pytest

from tests.shell import ROOT, forked, guarded, marked_lines, write

INCIDENTS = ROOT / "tests" / "incidents"
FAILING = sorted(INCIDENTS.glob("*/failing/*.py"))
HEALTHY = sorted(INCIDENTS.glob("*/healthy/*.py"))
DECOYS = ["masked_rows_zeroed", "nan_metric_only_logged", "grad_scaler_settles"]


def each(scripts, only=""):
    chosen = [script for script in scripts if only in ("", script.parents[1].name)]
    assert chosen
    return pytest.mark.parametrize("script", chosen, ids=lambda script: script.stem)


def assert_found(run, script):
    expected = json.loads((script.parents[1] / "expected.json").read_text())[script.stem]
    assert run.origin["file"] == str(script), run.err
    assert run.origin["line"] in marked_lines(script), run.err
    assert run.origin["phase"] in expected["phases"], run.err
    assert len(run.report["findings"]) == 1


@each(FAILING)
def test_the_origin_is_named(script, tmp_path):
    assert_found(guarded(script, folder=tmp_path), script)


@each(FAILING, only="basic")
def test_harmless_values_earlier_in_the_run_do_not_mislead(script, tmp_path):
    scripts = [*(INCIDENTS / "basic" / "healthy" / f"{name}.py" for name in DECOYS), script]
    calls = "\n".join(f"runpy.run_path({str(one)!r}, run_name='__main__')" for one in scripts)
    assert_found(guarded(write(tmp_path, f"import runpy\n{calls}"), folder=tmp_path), script)


@each(FAILING, only="basic")
def test_the_origin_is_named_when_deferred(script, tmp_path):
    assert_found(guarded(script, "--deferred", folder=tmp_path), script)


@each(HEALTHY)
def test_a_healthy_program_is_undisturbed(script, tmp_path):
    plain = forked(script, folder=tmp_path)
    assert plain.code == 0, plain.err
    for flags in [[], ["--deferred"]] if script.parents[1].name == "basic" else [[]]:
        run = guarded(script, *flags, folder=tmp_path)
        assert (run.code, run.report["findings"], run.out) == (0, [], plain.out), run.err
