"""`finitely run --record` and `finitely diff`, in processes of their own."""

import json
import shlex
import subprocess
import sys

import pytest

import finitely
from tests import pages
from tests.guard.test_ranks import launch
from tests.shell import ROOT, forked, write

PAGE = ROOT / "docs" / "diff.md"
TRAIN = """
    import os, signal, sys, torch
    import torch.distributed as dist
    torch.manual_seed(0)
    model, rank = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh()), 0
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model, rank = torch.nn.parallel.DistributedDataParallel(model), dist.get_rank()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        x = torch.randn(8, 16) + rank
        if step == 2 and "kill" in sys.argv:
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 3 and "crash" in sys.argv:
            raise RuntimeError
        if step == 2 and "nan" in sys.argv:
            x = x.log()
        if step == 2 and f"rank={rank}" in sys.argv:
            x = x.flip(1)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
"""


def record(name, *arguments, folder, flags=()):
    command = "finitely", "run", "--record", name, *flags, write(folder, TRAIN), *arguments
    return forked(*command, folder=folder)


def diff(*arguments, folder):
    return forked("finitely", "diff", *arguments, folder=folder)


def test_the_page_shows_what_is_printed(tmp_path):
    write(tmp_path, pages.programs(PAGE)["score.py"], "score.py")
    lines = next(block for kind, block in pages.blocks(PAGE) if kind == "console").splitlines(True)
    runs = [forked(*shlex.split(line[2:]), folder=tmp_path) for line in lines[:3]]
    assert [run.code for run in runs] == [0, 0, 3]
    assert runs[-1].out == "".join(lines[3:])


def test_the_report_and_the_page(tmp_path):
    record("a", folder=tmp_path), record("<b>", "rank=0", folder=tmp_path)
    run = diff("a", "<b>", "--report", "out.json", folder=tmp_path)
    comparison = json.loads((tmp_path / "out.json").read_text())["comparison"]
    errors, parted = comparison["errors"], comparison["parted_at"]
    assert (run.code, comparison["verdict"]) == (3, "differs")
    assert not any(errors[:parted]) and errors[parted] > 0.5
    shown = forked("finitely", "show", "out.json", "--report", "out.html", folder=tmp_path)
    assert (shown.code, shown.out) == (3, run.out)
    page = (tmp_path / "out.html").read_text()
    assert "<polyline" in page and "x.flip(1)" in page and "&lt;b&gt;" in page
    assert diff("a", "a", "--report", "a", folder=tmp_path).code == 2


def test_a_killed_run_opens_up_to_there(tmp_path):
    record("a", folder=tmp_path)
    assert record("b", "kill", folder=tmp_path).code != 0
    run = diff("a", "b", folder=tmp_path)
    assert run.code == 4 and "its run was killed" in run.out
    assert finitely.diff(tmp_path / "a", tmp_path / "b").checked.steps == 2


def test_a_run_that_crashed_says_so(tmp_path):
    record("a", "crash", folder=tmp_path), record("b", "crash", folder=tmp_path)
    run = diff("a", "b", folder=tmp_path)
    assert run.code == 4 and "In b: The run ended with RuntimeError." in run.out
    assert "finitely diff" in forked("finitely", "show", "a", folder=tmp_path).err


def test_a_run_that_a_nan_has_stopped(tmp_path):
    record("a", folder=tmp_path)
    assert record("b", "nan", folder=tmp_path).code == 3
    result = finitely.diff(tmp_path / "a", tmp_path / "b")
    assert result.findings[0].origin.source == "x = x.log()"
    assert "In b: The run was stopped before its end." in result.checked.not_seen


def test_each_rank_is_compared_with_its_peer(tmp_path):
    for name, *arguments in (("a",), ("again",), ("b", "rank=1")):
        command = "finitely", "run", "--record", name, write(tmp_path, TRAIN), *arguments
        assert launch(2, *command, folder=tmp_path).codes == [0, 0]
    same = finitely.diff(tmp_path / "a", tmp_path / "again")
    assert (same.verdict, same.checked.processes) == ("identical", 2)
    (finding,) = finitely.diff(tmp_path / "a", tmp_path / "b").findings
    assert (finding.ranks, finding.origin.source) == ([1], "x = x.flip(1)")
    (tmp_path / "b.1").unlink()
    assert finitely.diff(tmp_path / "a", tmp_path / "b").findings[0].origin.cause == "received"
    (tmp_path / "again.1").unlink()
    run = diff("a", "again", folder=tmp_path)
    assert run.code == 4 and "Only a has rank 1." in run.out


def test_it_works_beside_the_other_checks(tmp_path):
    record("a", folder=tmp_path)
    flags = "--precision", "--headroom", "--check-inputs", "--deferred"
    assert record("b", folder=tmp_path, flags=flags).code == 0
    assert finitely.diff(tmp_path / "a", tmp_path / "b").verdict == "identical"


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("run --record train.py train.py", 2, "is not a record"),
        ("run --record no/folder train.py", 2, "there is no folder"),
        ("run --record a -c pass", 4, "No op was recorded"),
        ("diff missing train.py", 2, "cannot read missing: no such file"),
        ("diff . .", 2, "it is not a file"),
    ],
)
def test_a_wrong_call(command, code, message, tmp_path):
    script = write(tmp_path, TRAIN)
    run = forked("finitely", *command.split(), folder=tmp_path)
    assert run.code == code and message in run.err and script.exists()


@pytest.mark.parametrize(
    "setting", ["record=Path('a')", pytest.param("precision=True", marks=pytest.mark.exhaustive)]
)
def test_a_thread_that_starts_while_torch_is_imported_imports_nothing(setting, tmp_path):
    """It would deadlock with the importing thread. Under torchrun each rank starts one."""
    program = f"""
        import sys
        from pathlib import Path
        from finitely._guard.run import GuardedRun
        from finitely._guard.settings import Settings

        class Run(GuardedRun):
            def attached(self):
                global early
                early = set(sys.modules)

        with Run(Settings("warn", {setting})):
            import torch
            print([name for name in set(sys.modules) - early if "finitely.torch" in name])
    """
    command = [sys.executable, write(tmp_path, program)]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "[]\n"
