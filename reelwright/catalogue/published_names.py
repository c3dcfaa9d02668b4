"""Tells a base model's files from its finetunes' by name, since their tensors' shapes are equal.

Each publisher spells a name in their own way, and adds the file's format: `Wan2_1-T2V-14B_fp8_e4m3fn` and
`wan2.1_text2video_14B_mbf16` are one model. A finetune's name says something more, such as `FusionX`. So a name is a
published one if it has the words that identify the model, and otherwise only words that change nothing.
"""

import re
from functools import lru_cache

# The patterns apply to a name in lower case, with nothing but its letters and digits. The first that matches wins.
_NEUTRAL_WORDS = (
    # The version, task and size. Where the header does not settle one of these, it is among the identifying words.
    r"wan(video)?(2[12])?",
    r"ti2v|t2v|i2v|flf2v|vace|text2video|image2video|480p|720p",
    r"a?14b|13b|5b",
    # The stored format.
    r"m?(bf16|fp16)|f16|fp?32|fp8|e4m3(fn)?|e5m2|scaled|int8|convrot|quanto|nvfp4|mxfp8|mixed",
    r"gguf|q[2-8](k([ml]|s(?!caled))?|[01])",
    # Publishers, and their words for a part.
    r"kj|comfy(ui|org)?|diffusers",
    r"noise|models?|transformer|t5|xxl|enc(oder)?|clip|visual",
)
# What a browser adds to a second download of a file.
_COPY_NUMBER = re.compile(r" ?\(\d+\)$")


def is_weights(name: str) -> bool:
    """Whether the name is that of a weights file, by its suffix."""
    return name.lower().endswith((".safetensors", ".sft", ".gguf", ".pth"))


def without_suffix(name: str) -> str:
    """A weights file's name without its suffix. Any other name stays whole, since the dot in Wan2.1 starts none."""
    return name.rpartition(".")[0] if is_weights(name) else name


def says_only(name: str, words: tuple[str, ...]) -> bool:
    """Whether a file's or folder's name has all these words and no other that could mark a finetune."""
    letters = plain_name(name)
    return all(plain_name(word) in letters for word in words) and not _known_words(words).sub("", letters)


@lru_cache(maxsize=2**14)  # each name is compared with the words of every model
def plain_name(name: str) -> str:
    """A name without the case, the punctuation, the copy number and the suffix in which its spellings differ."""
    return re.sub(r"[\W_]", "", _COPY_NUMBER.sub("", without_suffix(name)).lower())


@lru_cache
def _known_words(words: tuple[str, ...]) -> re.Pattern[str]:
    # An identifying word may be the start of a neutral one, as "wan" is of "wan21", and must not cut it short.
    own = [word for word in map(plain_name, words) if not any(re.fullmatch(known, word) for known in _NEUTRAL_WORDS)]
    return re.compile("|".join([*own, *_NEUTRAL_WORDS]))
