"""Reads the text of WanGP's prompt box: macros, comments, window commands, and the split into prompts.

A macro is a line like `! {boat}="ferry","canoe"`. The lines after it are repeated once for each value.
"""

import re
import reprlib
from collections import Counter
from collections.abc import Iterator
from itertools import cycle, islice, repeat

from reelwright.job.documents import MAX_BYTES, MAX_JOBS, lines_of
from reelwright.wangp.report import ImportReport
from shared.errors import UserError

# G: a video for each line. W: a window for each line. With P, paragraphs take the place of lines. FG: one prompt.
MODES = ("G", "PG", "W", "PW", "FG")
_DECLARATION = re.compile(r'\{([^{}]+)\}\s*=\s*("[^"]*"(?:\s*,\s*"[^"]*")*)')
_VARIABLE = re.compile(r"\{([^{}]*)\}")
_WINDOW_COMMAND = re.compile(r"\[/[^\[\]]*\]")

Variables = dict[str, list[str]]  # a macro's values, by the variable's name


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
    blocks: list[tuple[Variables, list[str]]] = [({}, [])]
    for line in lines_of(text):
        if line.startswith("!") and line != "!enhanced!":
            blocks.append((_declared(line), []))
        elif not line.startswith(("#", "!")):
            blocks[-1][1].append(line)

    # Before expanding, since a small macro can describe gigabytes.
    count = sum(_repeats(variables) * len(block) for variables, block in blocks)
    if count > 5 * MAX_JOBS or sum(_expanded_size(*block) for block in blocks) > MAX_BYTES:
        raise UserError(f"The macros pass the limit of {MAX_JOBS:,} jobs or {MAX_BYTES // 2**20} MiB. Split them.")
    return [line for block in blocks for line in _repeated(*block)]


def _repeats(variables: Variables) -> int:
    """How often a macro repeats its lines: once for each value of its longest list."""
    return max(map(len, variables.values()), default=1)


def _expanded_size(variables: Variables, lines: list[str]) -> int:
    """The length of the lines and of the values put into them, over all repeats. Refuses undeclared variables."""
    repeats = _repeats(variables)
    size = repeats * sum(map(len, lines))
    uses = Counter(name.strip() for line in lines for name in _VARIABLE.findall(line))
    for name, count in uses.items():
        if name not in variables:
            raise UserError(
                f'The prompt uses {{{name[:40]}}}, which no macro declares. Add a line like ! {{name}}="a".'
            )
        lengths = [len(value) for value in variables[name]]
        rounds, rest = divmod(repeats, len(lengths))
        size += count * (rounds * sum(lengths) + sum(lengths[:rest]))
    return size


def _repeated(variables: Variables, lines: list[str]) -> list[str]:
    """The lines once for each repeat, with each {variable} replaced by its value."""
    repeats = _repeats(variables)
    versions = [islice(_versions(line, variables), repeats) for line in lines]
    return [line for block in zip(*versions, strict=True) for line in block]


def _versions(line: str, variables: Variables) -> Iterator[str]:
    """The line with each variable's first value, then its second, and so on. A list that ends starts again."""
    pieces = _VARIABLE.split(line)  # text and the variables' names, in turn
    if len(pieces) == 1:
        return repeat(line)
    choices = [variables[piece.strip()] if index % 2 else [piece] for index, piece in enumerate(pieces)]
    return map("".join, zip(*map(cycle, choices), strict=False))


def _declared(line: str) -> Variables:
    """The variables that a macro line declares, each with its values."""
    variables = {}
    for part in filter(None, (part.strip() for part in line[1:].split(":"))):
        if not (match := _DECLARATION.fullmatch(part)):
            raise UserError(f'The macro {reprlib.repr(line)} cannot be read. Write it like ! {{boat}}="ferry","canoe".')
        variables[match[1].strip()] = re.findall(r'"([^"]*)"', match[2])
    return variables
