"""The files in the model folders in words, for the `models` command and the Models tab."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from models.family import LORA
from reelwright.catalogue.findings import Finding
from reelwright.catalogue.index import FOREIGN, Entry

_MOST_FOREIGN_FILES = 5  # a folder with more files of other models than this takes one line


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


def describe_storage(finding: Finding) -> str:
    """The format of a file's weights, like "fp8"."""
    format, type = finding.contents.storage
    return {"full": type.lower(), "gguf": f"gguf {type}"}.get(format, format)


def describe(finding: Finding) -> str:
    """What a file is, and what uses it."""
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
