"""The part of the `models` command that shows the files in the model folders."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reelwright.catalogue.finding_words import describe, describe_storage
from reelwright.catalogue.findings import Finding
from shared.weights.hub import readable_size


def as_json(finding: Finding, id: str) -> dict[str, Any]:
    """A file that fits the model with this id."""
    contents = finding.contents
    return {
        "path": str(finding.entry.path),
        "name": finding.name,
        "part": contents.part,
        "expert": finding.expert,
        "bytes": finding.entry.bytes,
        "stored": contents.storage.format,
        "published": id in finding.published_for,
    }


def describe_findings(findings: Sequence[Finding]) -> str:
    """The files under their folders: each with its size, its format and what it is."""
    lines_by_folder = defaultdict[Path, list[str]](list)
    for finding in findings:
        entry = finding.entry
        if finding.contents is entry.contents[0]:
            stored = f"{readable_size(entry.bytes):>8}  {describe_storage(finding):<12}"
            lines_by_folder[entry.path.parent].append(f"  {stored}  {entry.path.name}: {describe(finding)}")
    return "\n".join(line for folder, lines in lines_by_folder.items() for line in (str(folder), *lines))
