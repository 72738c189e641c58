"""`stored/` holds a report of each kind in each released format. Never edit or remove one.

The first release wrote them all, except `checked`, `shown`, `sources` and `spike`, with later
fields.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from finitely._report import schema, stored
from finitely._report.json_types import TEXT, in_attribute, record
from tests.shell import ROOT

STORED = Path(__file__).with_name("stored")
FILES = sorted(STORED.iterdir())


def run_with(**origin):
    """The text of a stored report, with these keys changed in its origin."""
    report = json.loads((STORED / "1-run.json").read_text())
    report["findings"][0]["origin"].update(origin)
    return json.dumps(report)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_stored_report_is_written_back_byte_for_byte(path, tmp_path):
    stored.save(tmp_path / "again.json", stored.load(path))
    assert (tmp_path / "again.json").read_bytes() == path.read_bytes()


def test_a_finding_alone_has_the_same_form_as_in_a_report():
    path = STORED / "1-ranks.json"
    (finding,), (written,) = stored.load(path).findings, json.loads(path.read_text())["findings"]
    assert schema.finding_to_json(finding) == written
    assert schema.finding_from_json(written) == finding


def test_unknown_keys_and_windows_encodings_are_accepted(tmp_path):
    path = tmp_path / "report.json"
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(run_with(weather="fine"), encoding=encoding)
        assert stored.load(path) == stored.load(STORED / "1-run.json")


def test_a_key_that_an_earlier_release_lacked_gets_its_default():
    assert schema.FIX.read({"advice": "Clip."}, "fix").new == ""


def test_renaming_an_attribute_cannot_change_a_key():
    @dataclass
    class Renamed:
        path: str

    with pytest.raises(TypeError, match=r"differ in \['file', 'path'\]"):
        record(Renamed, file=TEXT)
    kind = record(Renamed, file=in_attribute("path", TEXT))
    assert kind.write(Renamed("a.py")) == {"file": "a.py"}
    assert kind.read({"file": "a.py"}, "") == Renamed("a.py")


def test_every_key_is_in_a_stored_report_and_in_the_docs():
    source = Path(schema.__file__).read_text()
    keys = set(re.findall(r"\b(\w+)=", source[source.index("FORMAT =") :]))
    in_files = {key for path in FILES for key in re.findall(r'"(\w+)":', path.read_text())}
    assert keys | {"format"} == in_files - {"linalg_qr"}  # an op, in `unshadowed`
    assert keys <= set(re.findall(r"`(\w+)`", (ROOT / "docs/reports.md").read_text()))
