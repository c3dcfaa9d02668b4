"""Tells the high-noise expert's files from the low-noise expert's by name, since their tensors' shapes are equal."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shared.files import is_file
from shared.memo import remembered

OTHER_EXPERT = {"high": "low", "low": "high"}

_SEPARATOR = r"[-_ .]*"
_WORD_START = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?<=2[vV])|(?<=\d[bB]))"  # as in a_high, aHigh, i2vhigh, 14BHIGH
_WORD_END = r"(?:(?![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?=[vV]\d))"  # as in high_a, HighA, HIGHV2

# The ways to spell an expert, the surest first.
_WITH_NOISE = re.compile(
    rf"{_WORD_START}(?i:(?:high|hi|low|lo){_SEPARATOR}noise)|(?i:(?:high|low)noise)|[高低]噪声?"
    rf"|{_WORD_START}[HL]N(?![A-Za-z\d])|(?<![A-Za-z\d])[hl]n(?![A-Za-z\d])"
)
_AS_WORD = re.compile(rf"{_WORD_START}(?i:high|low){_WORD_END}")
# A letter that stands alone or ends a number format, as in Walk-H, FP8H and Q4KMH. The L of Q3_K_L is a size.
_AS_LETTER = re.compile(
    r"(?i:(?<!q\d_k_)(?<![a-z\d])[hl](?![a-z\d]))|(?i:(?<=fp8)|(?<=[fp]16)|(?<=q\d)|(?<=q[26]k)|(?<=q\dk[sm]))[HL]\b"
)
# Joined to other letters, as in harbourhigh and CAMH. So are "thigh" and "glow", so only a twin file confirms it.
_JOINED = re.compile(rf"(?<=[A-Za-z])(?:high|low|HIGH|LOW){_WORD_END}|(?<=[A-Za-z\d])[HL]$")
_TWIN_SPELLING = {"high": "low", "low": "high", "HIGH": "LOW", "LOW": "HIGH", "H": "L", "L": "H"}

# After "high" or "low", one of these makes an ordinary phrase, as in high_heels.
_ORDINARY_NOUN = re.compile(
    _SEPARATOR + r"(?i:angle|boot|camera|contrast|def|definition|detail|end|energy|exposure|fantasy|fashion|fi|fidelity"
    r"|five|fps|freq|frequency|gravity|heel|jump|key|kick|light|mem|memory|motion|poly|precision|quality|ram|res"
    r"|resolution|rise|saturation|school|shot|sock|speed|stocking|strength|tech|tide|vram|waist)(?:s|ed)?" + _WORD_END
)
# After "high" or "low", one of these shows that it labels the file, as in HighV7.
_TECHNICAL_TERM = re.compile(
    _SEPARATOR + r"(?:(?:v|e|ep|epoch|q|fp|m?bf|int|rank_?)?\d|lora|model|wan|[it]2v|quanto|light(?:x2v|n?ing))", re.I
)
_BOTH_EXPERTS = re.compile(rf"high{_SEPARATOR}(?:and|[&+])?{_SEPARATOR}low{_SEPARATOR}(?:noise|(?![a-z]))", re.I)
_WAN_2_1 = re.compile(r"wan[-_ ]?2[._]?1", re.I)
_WAN_2_2 = re.compile(r"w(?:an)?[-_ ]?2[._]?2|a14b", re.I)
_EXPERTS_FOLDER = re.compile(rf"(?:{_SEPARATOR}(?:models?|loras?))?", re.I)  # what follows "high_noise" in its name

# What may differ between the two files of a pair.
_SUFFIX = re.compile(r"\.(?:safetensors|sft|gguf|pth)$", re.I)
_EPOCH = re.compile(
    r"(?<![a-z\d])(?:(?:e|ep|epoch|step)[-_ ]?\d+|\d+[-_ ]?epoch?s?|\d{3,}[-_ ]?steps?|00\d{3,})(?![a-z\d])|\(\d\)$"
)
_NUMBER_FORMAT = re.compile(
    r"m?[bf][fp](?:16|32)|fp8|e4m3(?:fn)?|e5m2|int8|nvfp4|scaled|quanto|convrot|q\d(?:_?[01]|_?k(?:_?[sml])?)?"
)
_VERSION = re.compile(r"(?<![a-z\d])v?\d+(?![a-z\d])")


class _Label(NamedTuple):
    """The part of a name that says which expert it is for."""

    expert: str
    says_noise: bool
    is_clear: bool  # it means an expert even if there is no partner to confirm that
    before: str
    after: str


def named_expert(file: Path) -> str | None:
    """The expert that a file's name, or else a folder like high_noise_model/, suggests: "high", "low" or None."""
    label = _label_of(file)
    return label.expert if label else None


def is_clear(file: Path) -> bool:
    """Whether the name alone shows that the file is for one expert: wink_high_e50 does, and sky_high does not."""
    label = _label_of(file)
    return bool(label and label.is_clear)


def mentions_noise(file: Path) -> bool:
    """Whether the name says "high noise" or "low noise", in any spelling."""
    label = _label_of(file)
    return bool(label and label.says_noise)


def mentions_high_or_low(file: Path) -> bool:
    """Whether the name has the word "high" or "low" in any sense, as low_light has."""
    return bool(_AS_WORD.search(file.name))


def are_pair(one: Path, other: Path) -> bool:
    """Whether the names are those of one model's two experts. Their epochs, number formats and suffixes may differ."""
    return _distance(one, other) is not None


def are_exact_pair(one: Path, other: Path) -> bool:
    """Whether the names differ only in "high" and "low", so that no other file can be a closer partner."""
    return _distance(one, other) == 0


def are_versions_of_a_pair(one: Path, other: Path) -> bool:
    """Whether the names would be a pair, if their version numbers were left out too."""
    first, second = _label_of(one), _label_of(other)
    if not first or not second or first.expert == second.expert:
        return False
    return _letters(_VERSION.sub("", _essence(first))) == _letters(_VERSION.sub("", _essence(second)))


@remembered
def partners(file: Path) -> list[Path]:
    """The other expert's files whose names are closest to this one's. There are several only if they tie.

    They lie beside the file, or in a folder that is named for the other expert.
    """
    if not named_expert(file):
        return []
    folders = [file.parent]
    if _label(file.parent.name):
        folders += [folder for folder in _listing(file.parent.parent) if _are_paired_folders(file.parent, folder)]
    distances = {}
    for folder in folders:
        for other in _listing(folder):
            distance = _distance(file, other)
            if distance is not None and (other.is_dir() if file.is_dir() else _is_weights_file(other)):
                distances[other] = distance
    least = min(distances.values(), default=None)
    closest = [other for other, distance in distances.items() if distance == least]
    return sorted({other.resolve(): other for other in closest}.values())  # links to one file count once


def _listing(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.glob("[!.]*"))
    return []


def _is_weights_file(path: Path) -> bool:
    return bool(_SUFFIX.search(path.name)) and path.is_file()


def _are_paired_folders(one: Path, other: Path) -> bool:
    return are_pair(Path(one.name), Path(other.name))


def _distance(one: Path, other: Path) -> int | None:
    """How much has to be ignored for two names to be a pair, from 0 for nothing. None if they are no pair."""
    first, second = _label_of(one), _label_of(other)
    if not first or not second or first.expert == second.expert:
        return None
    if (first.before + first.after).lower() == (second.before + second.after).lower():
        return 0 if one.suffix.lower() == other.suffix.lower() or one.is_dir() else 1
    for distance, simplified in enumerate((_without_label, _without_epoch, _essence), start=2):
        if _letters(simplified(first)) == _letters(simplified(second)):
            return distance
    return None


def _without_label(label: _Label) -> str:
    return f"{label.before} {label.after}".lower().strip()


def _without_epoch(label: _Label) -> str:
    return _EPOCH.sub("", _without_label(label))


def _essence(label: _Label) -> str:
    """The name without its expert, its epoch and its number format."""
    return _NUMBER_FORMAT.sub("", _without_epoch(label))


def _letters(text: str) -> str:
    """The text's letters and digits, without separators."""
    return re.sub(r"[\W_]", "", text)


def _label_of(file: Path) -> _Label | None:
    """The label in a file's name. If there is none, that of a folder that is named for nothing but an expert."""
    stem = _SUFFIX.sub("", file.name)
    if label := _label(stem):
        return label
    label = _label(file.parent.name)
    if label and not label.before and len(file.parent.name) > 1 and _EXPERTS_FOLDER.fullmatch(label.after):
        return label._replace(before=stem, after="")
    return _joined_label(file, stem)


def _joined_label(file: Path, stem: str) -> _Label | None:
    """A label inside a word. It counts only if a file beside this one differs in nothing else."""
    if _WAN_2_1.search(stem):
        return None
    for match in _JOINED.finditer(stem):
        twin = file.name[: match.start()] + _TWIN_SPELLING[match[0]] + file.name[match.end() :]
        if not _ORDINARY_NOUN.match(stem, match.end()) and is_file(file.with_name(twin)):
            return _labelled(match, says_noise=False, is_clear=False)
    return None


def _label(name: str) -> _Label | None:
    """The surest label in a name. Of two that are as sure, the later."""
    if _BOTH_EXPERTS.search(name):
        return None
    if matches := list(_WITH_NOISE.finditer(name)):
        return _labelled(matches[-1], says_noise=True, is_clear=True)
    says_wan_2_2 = bool(_WAN_2_2.search(name))
    if _WAN_2_1.search(name) and not says_wan_2_2:  # Wan 2.1 has no experts
        return None
    if matches := [word for word in _AS_WORD.finditer(name) if not _ORDINARY_NOUN.match(name, word.end())]:
        after = name[matches[-1].end() :]
        is_clear = bool(_TECHNICAL_TERM.match(after)) or (says_wan_2_2 and not after)
        return _labelled(matches[-1], says_noise=False, is_clear=is_clear)
    if matches := list(_AS_LETTER.finditer(name)):
        return _labelled(matches[-1], says_noise=False, is_clear=says_wan_2_2)
    return None


def _labelled(match: re.Match[str], says_noise: bool, is_clear: bool) -> _Label:
    expert = "high" if match[0][0] in "hH高" else "low"
    return _Label(expert, says_noise, is_clear, match.string[: match.start()], match.string[match.end() :])
