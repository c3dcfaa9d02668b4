"""The part of the `models` command that shows the files in the model folders."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from models.family import LORA
from reelwright.catalogue.findings import Finding
from reelwright.catalogue.index import FOREIGN, Entry
from shared.weights.hub import readable_size

_MOST_FOREIGN_FILES = 5  # a folder with more files of other models than this takes one line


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
            stored = f"{readable_size(entry.bytes):>8}  {_describe_storage(finding):<12}"
            lines_by_folder[entry.path.parent].append(f"  {stored}  {entry.path.name}: {_describe(finding)}")
    return "\n".join(line for folder, lines in lines_by_folder.items() for line in (str(folder), *lines))


def describe_passed_over(entries: Sequence[Entry]) -> list[str]:
    """A line for each file that cannot be used, with the reason."""
    lines = []
    foreign = defaultdict[Path, list[Path]](list)  # by folder
    for entry in entries:
        if entry.problem == FOREIGN:
            foreign[entry.path.parent].append(entry.path)
        elif entry.problem:
            lines.append(entry.problem if str(entry.path) in entry.problem else f'"{entry.path}": {entry.problem}')
    for folder, files in foreign.items():
        if len(files) > _MOST_FOREIGN_FILES:
            lines.append(f'{len(files)} files in "{folder}", such as "{files[0].name}": {FOREIGN}')
        else:
            lines += [f'"{file}": {FOREIGN}' for file in files]
    return lines


def _describe_storage(finding: Finding) -> str:
    format, type = finding.contents.storage
    return {"full": type.lower(), "gguf": f"gguf {type}"}.get(format, format)


def _describe(finding: Finding) -> str:
    contents = finding.contents
    text = " with its ".join(part.title for part in finding.entry.contents)
    if finding.expert:
        text += f", {finding.expert} noise"
    if contents.part == LORA:
        if finding.presets:
            return f"{text}. Used by preset {', '.join(finding.presets)}"
        return f"{text}. Suits {', '.join(finding.fits) or 'no known model'}"
    if contents.part != "transformer":
        return text if finding.fits else f"{text}. Fits no known model"
    if finding.published_for:
        return f"{text}. Used by {', '.join(finding.published_for)}"
    return f"{text}. A finetune or a renamed file, used only if a job names it"
