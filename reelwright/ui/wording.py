"""Rewords a message for the page: flags and job keys become the names of its controls."""

import re

from reelwright.job.options import Job
from reelwright.plan.fitting import PLANNED_FOR_A_CPU
from reelwright.ui.fields import label

_ACCEPT = "Accept it on the Generate tab or the Models tab."
_OWN_FILES = "Or add a folder of files that you have on the Models tab, or choose the demo, which needs no download."
_SENTENCES = {
    r"To accept, add --accept-licence .*accept_licences=\S+": _ACCEPT,
    r"Or use files that you have, with --model-folder .* needs no download\.": _OWN_FILES,
    re.escape(PLANNED_FOR_A_CPU): "No GPU is in use.",
    r'as with "models --remove ID"': "as with Remove on the Models tab",
    r"with --download-dir, or as Download folder": "as Download folder",
    # On the page, Sound may be "source" without the user having chosen it.
    r"audio is source, but no input video has sound\. The clip": "No input video has sound, so the clip",
    r"`reelwright finish`": "Finish in the gallery",
    r"Input should be a valid integer[^,]*(, (unable|got) [^,]*)?": "Give a whole number",
    r"Input should be a (valid|finite) number(, unable [^,]*)?": "Give a number",
    r"Input should be greater than or equal to": "Give at least",
    r"Input should be less than or equal to": "Give at most",
    r"Input should be greater than": "Give more than",
    r"Input should be a valid boolean, unable to interpret input": "Choose on or off",
    r"Input should be a valid string, unable [^,]*": "Give text without a broken character",
    r"Unable to parse input string as an integer, exceeded maximum size": "Give a smaller number",
    r"(String|Tuple|Value) should have at most": "Give at most",
    r" after validation": "",
    r"^shot (?=\d+:)": "Shot ",
}
_FLAGS = {
    "lora": "LoRAs",
    "lora-high": "Expert: high noise",
    "lora-low": "Expert: low noise",
    "model-folder": "the Models tab",
    "download-dir": "Download folder in Settings",
    "output-dir": "Output folder in Settings",
    "vram": "the VRAM limit in Settings",
    "ram": "the RAM limit in Settings",
    "offload": "the setting Offload:",
    "graphs": "the setting CUDA graphs:",
}
_SETTINGS = {"model_folders": "Model folders"}

# A quoted name, a path and a template's field are the user's own text, which stays as it is.
_USERS_TEXT = re.compile(r"""("[^"]*"|(?<!\w)'[^']*'(?!\w)|\S*[/\\{]\S*)""")
_ITEM = re.compile(r"(?:^|(?<= ))([a-z_]+)\.(\d+)(?:\.(\w+))?(?=:| is missing)")  # a list's item, like loras.0.path
_FLAG = re.compile(r"(?<![\w-])--([a-z]+(?:-[a-z]+)*)")
_COMPOUND_KEY = re.compile(r"(?<![\w.-])[a-z]+(?:_[a-z]+)+(?![\w-]|\.\w)")
# A key of one word, like image, is also plain English. It is a key only in these places.
_PLAIN_KEY = re.compile(
    r"(?:^|(?<=[.:] ))[a-z]+(?=:| is | has | and | \d| would )"
    r"|(?:(?<=Give )|(?<=takes no )|(?<=shape of )|(?<=because )|(?<=Leave )|(?<=Set ))[a-z]+\b"
)


def on_page(message: str) -> str:
    """The message with the names that the page shows, in place of flags, keys and the validator's own words."""
    for pattern, replacement in _SENTENCES.items():
        message = re.sub(pattern, replacement, message)
    if message.startswith("WanGP "):  # a report on WanGP's own settings, some of which are named like our keys
        return _FLAG.sub(_control_of_flag, message)
    parts = _USERS_TEXT.split(message)
    parts[::2] = map(_reworded, parts[::2])
    return "".join(parts)


def _reworded(text: str) -> str:
    text = _ITEM.sub(_place_of_item, text)
    text = _COMPOUND_KEY.sub(_control_of_key, text)
    text = _PLAIN_KEY.sub(_control_of_key, text)
    return _FLAG.sub(_control_of_flag, text)


def _place_of_item(match: re.Match[str]) -> str:
    key, index, within = match.groups()
    place = f"LoRA {int(index) + 1}" if key == "loras" else f"{label(key)}, value {int(index) + 1}"
    return f"{place}, {within}" if within else place


def _control_of_key(match: re.Match[str]) -> str:
    key = match[0]
    return label(key) if key in Job.model_fields else _SETTINGS.get(key, key)


def _control_of_flag(match: re.Match[str]) -> str:
    """The flag's control. One that the page does not have, like --device, stays a flag for starting the app."""
    key = match[1].replace("-", "_")
    return _FLAGS.get(match[1]) or (label(key) if key in Job.model_fields else match[0])
