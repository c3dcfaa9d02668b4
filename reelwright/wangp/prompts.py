"""Reads the text of WanGP's prompt box: macros, comments, window commands, and the split into prompts.

A macro is a line like `! {boat}="ferry","canoe"`. The lines after it are repeated once for each value.
"""

import re
import reprlib

from reelwright.job.documents import MAX_BYTES, MAX_JOBS, lines_of
from reelwright.wangp.report import ImportReport
from shared.errors import UserError

# G: a video for each line. W: a window for each line. With P, paragraphs take the place of lines. FG: one prompt.
MODES = ("G", "PG", "W", "PW", "FG")
_DECLARATION = re.compile(r'\{([^{}]+)\}\s*=\s*("[^"]*"(?:\s*,\s*"[^"]*")*)')
_VARIABLE = re.compile(r"\{([^{}]*)\}")
_WINDOW_COMMAND = re.compile(r"\[/[^\[\]]*\]")


def has_macros(text: str) -> bool:
    """Whether the text declares a macro."""
    return any(re.match(r"!\s*\{", line) for line in lines_of(text))


def split_prompts(text: str, mode: str, report: ImportReport) -> list[str]:
    """The prompts in the text, with macros expanded and comments removed."""
    if mode not in MODES:
        raise UserError(f"multi_prompts_gen_type {reprlib.repr(mode)} is unknown. Choose from: {', '.join(MODES)}.")
    text = "\n".join(_expanded(text))
    if commands := _WINDOW_COMMAND.findall(text):
        report.unsupported("prompt", f"window commands are left out: {' '.join(commands[:10])}")
        text = "\n".join(lines_of(_WINDOW_COMMAND.sub("", text)))
    separator = r"\n{2,}" if mode.startswith("P") else r"\n"
    prompts = [text] if mode == "FG" else re.split(separator, text)
    return [prompt.strip() for prompt in prompts if prompt.strip()]


def _expanded(text: str) -> list[str]:
    """The lines of the text, with macros expanded and comments removed."""
    # Each block is a macro's variables and the lines that follow it.
    blocks: list[tuple[dict[str, list[str]], list[str]]] = [({}, [])]
    for line in lines_of(text):
        if line.startswith("!") and line != "!enhanced!":
            blocks.append((_declared(line), []))
        elif not line.startswith(("#", "!")):
            blocks[-1][1].append(line)

    lines = []
    size = 0
    for variables, block in blocks:
        repeats = max(map(len, variables.values()), default=1)
        for repeat in range(repeats):
            for line in block:
                # A variable with fewer values than the others starts again from its first.
                current = {name: values[repeat % len(values)] for name, values in variables.items()}
                lines.append(_filled(line, current))
                size += len(lines[-1])
                if size > MAX_BYTES or len(lines) > 5 * MAX_JOBS:
                    raise UserError(
                        f"The macros pass the limit of {MAX_JOBS:,} jobs or {MAX_BYTES // 2**20} MiB. Split them."
                    )
    return lines


def _declared(line: str) -> dict[str, list[str]]:
    """The variables that a macro line declares, each with its values."""
    variables = {}
    for part in filter(None, (part.strip() for part in line[1:].split(":"))):
        if not (match := _DECLARATION.fullmatch(part)):
            raise UserError(f'The macro {reprlib.repr(line)} cannot be read. Write it like ! {{boat}}="ferry","canoe".')
        variables[match[1].strip()] = re.findall(r'"([^"]*)"', match[2])
    return variables


def _filled(line: str, values: dict[str, str]) -> str:
    """The line with each {variable} replaced by its value."""
    names = [name.strip() for name in _VARIABLE.findall(line)]
    if unknown := [name for name in names if name not in values]:
        raise UserError(
            f'The prompt uses {{{unknown[0][:40]}}}, which no macro declares. Add a line like ! {{name}}="a".'
        )
    if sum(len(values[name]) for name in names) > MAX_BYTES:
        raise UserError(f"The macros pass the limit of {MAX_BYTES // 2**20} MiB. Split them.")
    return _VARIABLE.sub(lambda match: values[match[1].strip()], line)
