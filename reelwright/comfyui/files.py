"""Finds the workflow in a JSON file, or in the metadata of an image or a video that ComfyUI saved."""

import json
from pathlib import Path
from typing import Any

from reelwright.job.documents import MAX_BYTES, read_text
from shared.files import is_dir

_IMAGES = (".png", ".webp", ".jpg", ".jpeg")
_VIDEOS = (".mp4", ".mov", ".mkv", ".webm")
# What outputs call the two forms of a workflow. "prompt", the API's form, comes first: it has the values that ran.
_FORMS = ("prompt", "workflow")


def find_workflow(path: Path) -> dict[str, Any] | None:
    """The workflow in a file, in the editor's form or the API's. None if the file is not ComfyUI's."""
    suffix = path.suffix.lower()
    if suffix == ".json" and not is_dir(path):
        return _workflow_in(read_text(path))
    if suffix in _IMAGES:
        return _workflow_in(_image_texts(path))
    if suffix in _VIDEOS:
        tags = _video_tags(path)
        return _workflow_in(tags) or _workflow_in(tags.get("comment"))  # Video Helper Suite wraps both in a comment
    return None


def is_editor_form(document: dict[str, Any]) -> bool:
    """Whether a document is a workflow as the editor saves it: lists of nodes and of links."""
    return isinstance(document.get("nodes"), list) and bool(document.keys() & {"links", "last_node_id", "state"})


def _is_api_form(document: dict[str, Any]) -> bool:
    """Whether a document is a workflow as it is sent to the server: the nodes by their ids."""
    return any(isinstance(node, dict) and "class_type" in node for node in document.values())


def _workflow_in(value: Any) -> dict[str, Any] | None:
    """The workflow that a value is, or that it holds under the name of one of the forms."""
    document = _as_object(value)
    for candidate in (document, *(_as_object(document.get(form)) for form in _FORMS)):
        if is_editor_form(candidate) or _is_api_form(candidate):
            return candidate
    return None


def _as_object(value: Any) -> dict[str, Any]:
    """An object, or JSON text of one, as a dict. Anything else gives an empty one."""
    if isinstance(value, str) and len(value) <= MAX_BYTES:
        try:
            value = json.loads(value)  # `documents.parse` would refuse it: a workflow nests deeper than a job may
        except (ValueError, RecursionError):
            return {}
    return value if isinstance(value, dict) else {}


def _image_texts(path: Path) -> dict[Any, Any]:
    """A PNG's text chunks, or the EXIF entries that ComfyUI writes as "prompt:..." and "workflow:..."."""
    from PIL import Image  # slow to import, and only media need it

    try:
        with Image.open(path) as image:
            if image.format == "PNG":
                return dict(image.info)
            entries = [entry.partition(":") for entry in image.getexif().values() if isinstance(entry, str)]
    except (OSError, ValueError, Image.DecompressionBombError):
        return {}  # the next reader that is tried says what is wrong with the file
    return {name.lower(): text for name, _, text in entries}


def _video_tags(path: Path) -> dict[str, str]:
    import av  # slow to import, and only media need it

    from shared.media.video import read_tags

    try:
        return read_tags(path)
    except (OSError, ValueError, av.FFmpegError):
        return {}
