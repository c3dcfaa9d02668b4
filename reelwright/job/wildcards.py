"""Wildcards in prompts: `{red|blue}` stands for one of its choices, and `__colours__` for a line of colours.txt.

A draw depends only on the seed, the wildcard, and how often the prompt has used it before. So editing the rest of a
prompt changes no draw, and a wildcard gives the same words in every window and shot of a clip.
"""

import hashlib
import re
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from reelwright.job.documents import blaming, lines_of, read_text
from reelwright.job.files import asked_for
from reelwright.job.options import PROMPTS, Job
from reelwright.job.values import MAX_TEXT
from shared.errors import UserError
from shared.folders import config_folder, user_path
from shared.memo import remembered

AnyJob = TypeVar("AnyJob", bound=Job)

MAX_DEPTH = 10
MAX_DRAWS = 1000  # in one prompt

# A name has no dot and no backslash, so it cannot leave the folder.
_FILE = r"__(?P<name>[^\W_][\w/ -]{0,199}?)__"
_TOKEN = re.compile(rf"\\[{{}}|_]|[{{}}|]|{_FILE}")
_ANY_WILDCARD = re.compile(rf"\{{[^{{}}|]*\|[^{{}}]*\}}|{_FILE}")
_FOREIGN = re.compile(r"\s*[\d.-]+(::|\$\$)")  # the weights and counts of Dynamic Prompts
_TOO_DEEP = f"Wildcards are nested deeper than the limit of {MAX_DEPTH}. Check for a file that names itself."


def with_wildcards_drawn(job: Job, seed: int) -> Job:
    """The job with its wildcards drawn, those of its presets and shots too. Without `wildcards`, it stays as it is."""
    asked = asked_for(job)
    if not asked.get("wildcards"):
        return job
    folder = user_path(asked.get("wildcard_folder") or config_folder() / "wildcards")
    drawn = Job.parse(_drawn(asked, seed, folder))
    return job.model_copy(update={key: value for key, value in drawn if value is not None})


def first_wildcard(options: Mapping[str, Any]) -> str | None:
    """The first thing in a job's prompts that looks like a wildcard."""
    return next((match[0] for text in prompts_in(options) if (match := _ANY_WILDCARD.search(text))), None)


def prompts_in(options: Mapping[str, Any]) -> list[str]:
    """Every prompt of a job and of its shots."""
    values = [part.get(key, "") for part in (options, *options.get("shots", ())) for key in PROMPTS]
    return [text for value in values for text in ([value] if isinstance(value, str) else value)]


def without_prompts(job: AnyJob) -> AnyJob:
    """The job without what wildcards can change."""
    shots = job.shots and tuple(map(without_prompts, job.shots))
    return job.model_copy(update=dict.fromkeys(PROMPTS) | {"shots": shots})


def _drawn(options: Mapping[str, Any], seed: int, folder: Path) -> dict[str, Any]:
    """The prompts and the shots among these options, with their wildcards drawn."""
    drawn: dict[str, Any] = {}
    for key in PROMPTS:
        try:
            if isinstance(value := options.get(key), str):
                drawn[key] = _Drawing(seed, folder).expand(value)
            elif value:
                drawn[key] = [_Drawing(seed, folder).expand(text) for text in value]
        except UserError as error:
            raise UserError(f"{key}: {error}") from error
    if shots := options.get("shots"):
        drawn["shots"] = [shot | _drawn(shot, seed, folder) for shot in shots]
    return drawn


class _Drawing:
    """The draws for one prompt."""

    def __init__(self, seed: int, folder: Path) -> None:
        self._seed = seed
        self._folder = folder
        self._uses: Counter[str] = Counter()

    def expand(self, text: str, depth: int = 0) -> str:
        """The text with its wildcards drawn, and those inside what was drawn."""
        if depth > MAX_DEPTH:
            raise UserError(_TOO_DEEP)
        result = ""
        position = 0
        while token := _TOKEN.search(text, position):
            result += text[position : token.start()]
            position = token.end()
            if token["name"]:
                line = self._draw(token["name"].lower(), _lines(self._folder, token["name"]))
                result += self.expand(line, depth + 1)
            elif token[0] == "{":
                choices, position = _choices(text, position)
                result += self._choose(choices, depth + 1)
            elif token[0] == "}":
                raise _unmatched(text)
            else:
                result += token[0][-1]  # an escaped character, or a | outside braces
            _check_length(result)
        return _check_length(result + text[position:])

    def _choose(self, choices: list[str], depth: int) -> str:
        for choice in choices:  # a mistake must show with every seed, not only with those that draw it
            if _FOREIGN.match(choice):
                raise UserError(
                    f"{reprlib.repr(choice)} has a weight or a count, and those are not read. To make a choice "
                    "likelier, list it twice."
                )
            for token in _TOKEN.finditer(choice):
                if token["name"]:
                    _lines(self._folder, token["name"])
        choice = self.expand(self._draw("|".join(choices), choices), depth)
        return choice if len(choices) > 1 else f"{{{choice}}}"

    def _draw(self, wildcard: str, choices: Sequence[str]) -> str:
        self._uses[wildcard] += 1
        if self._uses.total() > MAX_DRAWS:
            raise UserError(f"Its wildcards need more than the limit of {MAX_DRAWS:,} draws. Use fewer.")
        digest = hashlib.sha256(ascii((self._seed, self._uses[wildcard], wildcard)).encode()).digest()
        return choices[int.from_bytes(digest) % len(choices)]


def _choices(text: str, start: int) -> tuple[list[str], int]:
    """The choices of the brace that opens just before `start`, and the position after its end."""
    choices = []
    depth = 1
    for token in _TOKEN.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth > MAX_DEPTH:
            raise UserError(_TOO_DEEP)
        if depth == 0 or (depth == 1 and token[0] == "|"):
            choices.append(text[start : token.start()])
            start = token.end()
        if depth == 0:
            return choices, start
    raise _unmatched(text)


def _unmatched(text: str) -> UserError:
    return UserError(
        rf"{reprlib.repr(text)} has an unmatched brace. Write choices like {{red|blue}}, and a plain brace as \{{."
    )


def _check_length(text: str) -> str:
    if len(text) > MAX_TEXT:
        raise UserError(f"Its wildcards make it longer than the limit of {MAX_TEXT:,} characters. Shorten them.")
    return text


@remembered
def _lines(folder: Path, name: str) -> list[str]:
    """The choices in a wildcard file: its lines, without blank ones and comments."""
    path: Path | None = folder
    for part in f"{name}.txt".lower().split("/"):  # only what the folder lists is opened, in any letter case
        path = path and next((child for child in sorted(path.glob("*")) if child.name.lower() == part), None)
    if not path:
        raise UserError(f'__{name}__ has no file. Put {name}.txt in "{folder}", or name another wildcard_folder.')
    with blaming(Path(path.name)):
        lines = [line for line in lines_of(read_text(path)) if line and not line.startswith("#")]
        if not lines:
            raise UserError("It holds no choices. Write one on each line.")
        _check_length(max(lines, key=len))
    return lines
