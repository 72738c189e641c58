"""The JSON report."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

FORMAT = 1


def write(path: Path, findings: Sequence[Any], notes: Sequence[str], **sections: Any) -> None:
    report = {
        "format": FORMAT,
        "notes": list(notes),
        "findings": [dataclasses.asdict(finding) for finding in findings],
        **sections,
    }
    path.write_text(json.dumps(report, indent=2, allow_nan=False) + "\n", encoding="utf-8")
