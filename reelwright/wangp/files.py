"""The files in which WanGP keeps settings: JSON, queue.zip, .lset, and the metadata of its videos and images."""

import hashlib
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any
from zipfile import BadZipFile, ZipFile

from reelwright.job.documents import MAX_BYTES, decode, parse, read_document, read_text
from reelwright.job.options import Job
from reelwright.wangp.places import Places
from shared.errors import UserError
from shared.files import atomic
from shared.folders import data_folder
from shared.media.names import safe_name

MAX_ARCHIVE_BYTES = 2 * 2**30  # unpacked
VIDEOS = (".mp4", ".mov", ".mkv")
IMAGES = (".png", ".jpg", ".jpeg", ".webp")

_ONLY_WANGP = {"settings_version", "model_type", "base_model_type", "model_filename", "params"}
_LIKE_WANGP = {"num_inference_steps", "video_length", "activated_loras", "loras_mult", "guidance_scale", "flow_shift"}
_ONLY_OURS = {*Job.model_fields, "jobs", "sweep"} - {"prompt", "negative_prompt", "seed", "loras"}
_EXIF_FOLDER = 0x8769
_USER_COMMENT = 0x9286


@dataclass(frozen=True)
class Contents:
    """What a file holds: the settings of each task, and a way to get the images and videos that they name."""

    tasks: list[Any]
    attachment: Callable[[str], Path]  # the file that a setting names; raises UserError if it is not there


def is_wangp(document: Any) -> bool:
    """Whether a JSON document is WanGP's, not ours."""
    first = document[0] if isinstance(document, list) and document else document
    if not isinstance(first, dict):
        return False
    keys = first.keys()
    is_finetune = isinstance(first.get("model"), dict)
    if is_finetune or keys & _ONLY_WANGP:
        return True
    return bool(keys & _LIKE_WANGP and not keys & _ONLY_OURS)


@contextmanager
def opened(path: Path, places: Places) -> Iterator[Contents]:
    """Opens any kind of file by its suffix. An archive's attachments can be read only while it is open."""
    suffix = path.suffix.lower()
    if suffix in (".json", ".lset"):
        yield Contents(_listed(read_document(path)), places.attachment)
    elif suffix == ".txt":
        yield Contents([{"prompt": read_text(path), "multi_prompts_gen_type": "G"}], places.attachment)
    elif suffix in VIDEOS + IMAGES:
        yield Contents([_metadata(path)], places.attachment)
    else:
        with _reading_archive():
            archive = ZipFile(path)
        with archive:
            yield _queue(archive)


def _listed(document: Any) -> list[Any]:
    return document if isinstance(document, list) else [document]


@contextmanager
def _reading_archive() -> Iterator[None]:
    """Turns the errors of `zipfile` into `UserError`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"The archive cannot be unpacked ({error.strerror}). Check its path and the disk.") from error
    except (BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # RuntimeError: a password, or a rare method
        raise UserError(f"The file is not a readable queue.zip ({error}). Save the queue again.") from error


def _queue(archive: ZipFile) -> Contents:
    """The contents of a queue.zip. An attachment is unpacked when it is first asked for."""
    if sum(member.file_size for member in archive.infolist()) > MAX_ARCHIVE_BYTES:
        raise UserError(f"The archive unpacks to more than the limit of {MAX_ARCHIVE_BYTES // 2**30} GiB. Split it.")
    names = set(archive.namelist())
    # Zipping an unpacked queue again tends to put it in a folder.
    index = min((name for name in names if PurePosixPath(name).name == "queue.json"), key=len, default="")
    if not index:
        raise UserError("The archive holds no queue.json. Give a queue that WanGP saved.")
    with _reading_archive(), archive.open(index) as file:
        data = file.read(MAX_BYTES + 1)

    @cache
    def attachment(name: str) -> Path:
        member = index.removesuffix("queue.json") + name
        if member not in names:
            raise UserError(f'"{name}" is not in the archive.')
        with _reading_archive():
            return _unpacked(archive, member)

    return Contents(_listed(parse(decode(data))), attachment)


def _unpacked(archive: ZipFile, member: str) -> Path:
    """Unpacks one member into a folder named by its hash, so that reading a queue again gives the same jobs."""
    with archive.open(member) as source:
        digest = hashlib.file_digest(source, "sha256").hexdigest()[:24]  # type: ignore[call-overload]
        path = data_folder() / "imported" / digest / safe_name(PurePosixPath(member).name)
        if not path.exists():
            source.seek(0)
            with atomic(path) as partial, partial.open("wb") as target:
                shutil.copyfileobj(source, target)
    return path


def _metadata(path: Path) -> Any:
    """The settings in a video's or an image's metadata, or else in the JSON file of the same name."""
    import av  # slow to import, and only media need it

    from shared.media.video import read_comment

    try:
        text = read_comment(path) if path.suffix.lower() in VIDEOS else _image_comment(path)
        settings = parse(text)
    except OSError as error:
        raise UserError(f"The file cannot be read ({error.strerror or 'it is damaged'}). Check its path.") from error
    except (ValueError, av.FFmpegError):
        settings = None
    if isinstance(settings, dict) and is_wangp(settings) and "_wangp_metadata_reserved" not in settings:
        return settings
    sidecar = path.with_suffix(".json")
    if sidecar.is_file():
        settings = read_document(sidecar)
        if is_wangp(settings):
            return settings
    raise UserError("It holds no settings of Reelwright, WanGP or ComfyUI. Give it as it was saved: editors drop them.")


def _image_comment(path: Path) -> str:
    """The text that WanGP embeds in an image: a PNG's comment, or else the EXIF user comment."""
    from PIL import Image

    try:
        with Image.open(path) as image:
            comment = image.info.get("comment") if image.format == "PNG" else None
            comment = comment or image.getexif().get_ifd(_EXIF_FOLDER).get(_USER_COMMENT, "")
    except Image.DecompressionBombError:
        return ""
    if isinstance(comment, bytes):  # EXIF's first eight bytes name the encoding
        return comment[8:].decode("utf-16-le" if comment.startswith(b"UNICODE") else "utf-8").rstrip("\0")
    return str(comment)
