"""Records as files. `stored/` holds one of each released format: never edit or remove one."""

import json
import random
import struct
import zlib
from pathlib import Path

import pytest
import torch

import finitely
from finitely._diff import files, stored
from tests.diff.support import compared, mlp, train
from tests.pages import programs
from tests.shell import ROOT, forked, fresh, write

STORED = Path(__file__).with_name("stored")
OLD, NEW = STORED / "1-old.rec", STORED / "1-new.rec"
HEADER = len(files.MAGIC) + 16


def test_released_records_open_with_no_framework(tmp_path):
    code = (
        "import finitely, sys; print(finitely.diff(*sys.argv[1:]).findings[0].origin.source);"
        "assert not {'torch', 'paddle', 'numba'} & sys.modules.keys()"
    )
    run = fresh("-c", code, OLD, NEW, folder=tmp_path)
    assert (run.code, run.out) == (0, "logprobs = logprobs.clamp(min=-64)\n"), run.err


def test_a_released_record_agrees_with_a_new_one(tmp_path):
    write(tmp_path, programs(ROOT / "docs/diff.md")["score.py"], "score.py")
    assert forked("finitely", "run", "--record", "now", "score.py", folder=tmp_path).code == 0
    assert finitely.diff(OLD, tmp_path / "now").verdict in ("identical", "rounding")


def rewritten(change):
    """The first chunk of a record, with its JSON changed and its checksum right."""
    data = OLD.read_bytes()
    text_bytes, sketch_bytes, _ = struct.unpack_from("<III", data, HEADER)
    body = data[HEADER + 12 :][: text_bytes + sketch_bytes]
    fields = json.loads(zlib.decompress(body[:text_bytes]))
    change(fields)
    body = (text := zlib.compress(json.dumps(fields).encode())) + body[text_bytes:]
    chunk = struct.pack("<III", len(text), sketch_bytes, zlib.crc32(body)) + body
    return files.MAGIC + struct.pack("<IIQ", 1, 0, HEADER + len(chunk)) + chunk


BAD = {
    "it is empty": b"",
    "it is not a record": b"\x80\x04cos\nsystem\n",
    "it is truncated$": files.MAGIC[:9],
    "it is truncated: it has": OLD.read_bytes()[:-1],
    "format 2, and this finitely reads 1": files.MAGIC + struct.pack("<IIQ", 2, 0, HEADER),
    "larger than the limit of 2 GiB": files.MAGIC + struct.pack("<IIQ", 1, 0, 1 << 40),
    "killed before anything": files.MAGIC + struct.pack("<IIQ", 1, 0, HEADER),
    "a checksum is wrong": OLD.read_bytes()[:-1] + b"?",
    "value 0 has a field": rewritten(lambda fields: fields["values"][0][5].append(7)),
    r"calls\[0\].kind should be": rewritten(lambda fields: fields["calls"][0].update(kind="x")),
    "it is damaged": rewritten(lambda fields: fields.update(status=" " * (1 << 26))),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused(message, tmp_path):
    (tmp_path / "bad").write_bytes(BAD[message])
    with pytest.raises(ValueError, match=f"cannot read .*bad: .*{message}"):
        finitely.diff(OLD, tmp_path / "bad")


def test_any_field_may_be_wrong_without_a_crash(tmp_path):
    generator = random.Random(0)

    def spoil(fields):
        row = generator.choice(fields["values"])
        row[generator.randrange(7)] = generator.choice(
            [-1, 0, 3, 2**70, None, "x", [], [0], [1, 2]]
        )
        generator.choice(fields["calls"])["kind"] = generator.choice(stored.KINDS)

    refused = 0
    for _ in range(300):
        (tmp_path / "odd").write_bytes(rewritten(spoil))
        try:
            str(finitely.diff(OLD, tmp_path / "odd")), str(finitely.diff(tmp_path / "odd", NEW))
        except ValueError as error:
            refused += 1
            assert "cannot read" in str(error) or "unrelated" in str(error)
    assert 0 < refused < 300


def test_recording_stops_at_the_limit_and_says_so(tmp_path, monkeypatch):
    def program(is_b):
        model = mlp()
        train(model, torch.optim.SGD(model.parameters(), lr=0.1), 30)

    monkeypatch.setattr(stored, "MAX_VALUES", 4096 + 300)
    result = compared(program, tmp_path)
    assert result.verdict == "incomplete" and "reached its limit" in str(result)
    assert result.checked.steps < 10


def test_only_a_record_is_replaced(tmp_path):
    for name in ("run", "run.1", "run.7"):
        (tmp_path / name).write_bytes(OLD.read_bytes())
    notes = write(tmp_path, "notes", "run.2")
    with finitely.record(tmp_path / "run"):
        torch.randn(3).tolist()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "run.2"]
    with pytest.raises(FileExistsError, match="is not a record"):
        finitely.record(notes)
    assert notes.read_text() == "notes"
