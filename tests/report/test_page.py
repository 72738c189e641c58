"""The pages, as headless Chromium lays them out."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from finitely._report import stored
from finitely._report.page import document
from tests.report.test_stored import FILES
from tests.shell import ROOT, forked, write

MARKUP = """"'></title></style></svg><img src=x onerror=alert(1)><script>alert(1)</script>"""
CHOSEN_FROM_A_LIST = {"phase", "state", "kind", "verdict", "cells"}
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --dump-dom"


def with_markup(value):
    if isinstance(value, dict):
        return {k: v if k in CHOSEN_FROM_A_LIST else with_markup(v) for k, v in value.items()}
    if isinstance(value, list):
        return list(map(with_markup, value))
    return value + MARKUP if isinstance(value, str) else value


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """The browser's measurements of each page."""
    assert shutil.which("chromium"), "these tests need chromium: apt-get install chromium"
    folder, frames = tmp_path_factory.mktemp("pages"), []
    for path in FILES:
        marked_up = folder / "marked_up.json"
        marked_up.write_text(json.dumps(with_markup(json.loads(path.read_text()))))
        page = document(stored.load(path))
        frames += [
            (path.stem, 1200, "light", page),
            (f"{path.stem} on a phone in the dark", 380, "dark", page),
            (f"{path.stem} with markup", 1200, "light", document(stored.load(marked_up))),
        ]
    outer = folder / "all.html"
    # A frame's `color-scheme` is the scheme that the page in it is told to prefer.
    outer.write_text(
        f"<meta charset=utf-8><script>{Path(__file__).with_name('probe.js').read_text()}</script>"
        + "".join(
            f'<iframe name="{name}" width={width} style="color-scheme: {scheme}" '
            f'srcdoc="{html.escape(page)}"></iframe>'
            for name, width, scheme, page in frames
        )
    )
    command = ["chromium", *FLAGS.split(), f"--user-data-dir={folder / 'profile'}"]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + [outer.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return json.loads(html.unescape(re.search("<body>(.*)</body>", done.stdout, re.S)[1]))


def test_pages_need_nothing_fit_the_window_and_can_be_read_in_both_schemes(seen):
    assert len(seen) == 3 * len(FILES)
    for name, page in seen.items():
        assert (page["intruders"], page["requests"], page["overflow"]) == (0, 0, 0), name
        assert (page["brightness"] < 0.1) == name.endswith("dark"), name
        assert page["contrast"] >= 4.5, name
        assert (MARKUP in page["text"]) == name.endswith("markup"), name


def test_pages_show_the_source_the_chain_the_map_and_the_magnitudes(seen):
    run = seen["1-run"]
    assert run["marked"] == ["16        std = variance.sqrt()"]
    assert re.search("born.*turned.*spread.*harm", run["text"], re.S)
    assert run["cells"] == [pytest.approx(7 / 16, abs=0.01)]  # sample 7 of 16 was silent
    for name, above in (("1-run", False), ("1-divergence", True)):
        assert [chart["highest"] < chart["limit"] for chart in seen[name]["charts"]] == [above] * 3
    assert "model.power: mul reaches" in seen["1-headroom"]["text"]
    assert "it met 8 -inf" in seen["1-ranks"]["text"].lower()
    assert "The check is incomplete" in seen["1-checked"]["text"]
    assert "Last clean checkpoint: run/step-20" in seen["1-scan"]["text"]
    assert seen["1-scan"]["cells"]
    assert "To see it again" in seen["1-audit"]["text"]


def test_run_writes_a_page_with_magnitudes_unasked(tmp_path):
    script = ROOT / "examples/speaker_id.py"
    run = forked("finitely", "run", "--report", "out.html", script, folder=tmp_path)
    assert run.code == 3
    assert "Born in step 40, in the backward pass of sqrt, in model.pool" in run.err
    assert "Headroom" not in run.err
    assert [line[:5] for line in run.out.splitlines()] == ["step "] * 4
    page = (tmp_path / "out.html").read_text()
    assert "<mark>variance.sqrt()</mark>" in page
    assert "<title>model.pool: up to" in page


def test_a_finding_shows_in_a_notebook(tmp_path):
    script = """
        import os

        os.environ["IPYTHONDIR"] = os.getcwd()
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        shell.display_formatter.active_types = ["text/plain", "text/html"]
        shell.display_pub.publish = lambda data, **_: print(data["text/html"], data["text/plain"])
        shell.run_cell("import finitely, torch; finitely.check(float('nan'), 'plain')")
        shell.run_cell("with finitely.guard():\\n    finitely.check(torch.ones(3).neg().log())#1<2")
    """
    out = forked(write(tmp_path, script), folder=tmp_path).out
    plain, fragment = out.split('<div class="finitely">')
    assert "Traceback" in plain
    assert "plain has 1 NaN" in plain
    assert "#1&lt;2" in fragment
    assert 'class="map"' in fragment
    assert "\nBorn in log\n" in fragment
    assert "Traceback" not in fragment
