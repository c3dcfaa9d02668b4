"""Finds the weights of RIFE and of upscalers: by their path, in the user's folders, or on the hub."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from reelwright.catalogue.control_weights import extractor_downloads
from reelwright.catalogue.local_files import scan
from reelwright.job.options import Job
from reelwright.job.schema import suggest
from reelwright.job.settings import Settings
from reelwright.job.values import INTERPOLATORS, UPSCALERS
from shared.errors import UserError
from shared.files import ends_in, exists
from shared.finishing.rife_layout import RIFE_4_26, RifeLayout, read_rife_layout
from shared.finishing.upscaler_layout import X4PLUS, UpscalerLayout, read_upscaler_layout
from shared.folders import user_path
from shared.memo import remembered
from shared.weights.hub import HubSource

Layout = TypeVar("Layout")

_RIFE_FILE = "frame_interpolation/rife_v4.26.safetensors"
_ESRGAN_FILE = "RealESRGAN_x4plus.safetensors"
RIFE = HubSource("Comfy-Org/frame_interpolation", _RIFE_FILE, (_RIFE_FILE,), 23_000_000)
ESRGAN = HubSource("Comfy-Org/Real-ESRGAN_repackaged", _ESRGAN_FILE, (_ESRGAN_FILE,), 66_857_836)
# Words in a file's name or its folder's. Only such files are opened, since a model folder may hold thousands.
_RIFE_WORDS = ("rife", "flownet", "interpolation")
_UPSCALER_WORDS = ("esrgan", "upscal")


@dataclass(frozen=True)
class Network(Generic[Layout]):
    """A file of weights, and the shape of the network in it."""

    file: Path  # where it is, or will be once downloaded
    layout: Layout
    source: HubSource | None = None  # set if it is one of our downloads


@remembered
def find_rife(name: str, settings: Settings) -> Network[RifeLayout]:
    """The file that `interpolator` names. For a name like "rife": the user's own, best 4.26, or else the download."""
    if name not in INTERPOLATORS:
        return _named("interpolator", name, INTERPOLATORS, read_rife_layout, settings)
    owned = list(_readable(_RIFE_WORDS, read_rife_layout, settings))
    newest = [network for network in owned if network.layout == RIFE_4_26]
    download = Network(RIFE.location(settings.downloads), RIFE_4_26, RIFE)
    downloaded = [download] if RIFE.is_on_disk(settings.downloads) else []
    return [*newest, *downloaded, *owned, download][0]


@remembered
def find_upscaler(name: str, settings: Settings) -> Network[UpscalerLayout]:
    """The file that `upscaler` names. Finetunes share the shape of "esrgan", so its copies are known by name too."""
    if name not in UPSCALERS:
        return _named("upscaler", name, UPSCALERS, read_upscaler_layout, settings)
    for network in _readable((Path(_ESRGAN_FILE).stem.lower(),), read_upscaler_layout, settings):
        if network.file.stem.lower() == Path(_ESRGAN_FILE).stem.lower() and network.layout == X4PLUS:
            return network
    return Network(ESRGAN.location(settings.downloads), X4PLUS, ESRGAN)


def downloads_for(job: Job, settings: Settings) -> list[HubSource]:
    """The downloads that the job's extraction and finishing may use, fetched or not, less the user's own files."""
    sources = []
    if job.output_fps and job.interpolator != "ffmpeg":
        sources.append(find_rife(job.interpolator or "auto", settings).source)
    if job.output_size and job.upscaler and job.upscaler != "lanczos":
        sources.append(find_upscaler(job.upscaler, settings).source)
    return [*extractor_downloads(job, settings), *filter(None, sources)]


def listed_interpolators(settings: Settings) -> list[Path]:
    """The files in the model folders whose names or folders suggest RIFE. They are not opened."""
    return _suggesting(_RIFE_WORDS, settings)


def listed_upscalers(settings: Settings) -> list[Path]:
    """The files in the model folders whose names or folders suggest an upscaler. They are not opened."""
    return _suggesting(_UPSCALER_WORDS, settings)


def _named(
    key: str, name: str, names: list[str], read: Callable[[Path], Layout], settings: Settings
) -> Network[Layout]:
    """The file at a path, or the one in the model folders whose path ends in the name. The suffix may be left out."""
    path = user_path(name)
    files = [path] if exists(path) else [file for file in _files(settings) if ends_in(file, name)]
    if not files:
        raise UserError(
            f'{key} "{name}" is not a known name or a file, nor in a model folder. {suggest(name[:100], names)}'
        )
    if len({file.stat().st_size for file in files}) > 1:  # two installs often hold copies of one file
        raise UserError(f'{key} "{name}" could be "{files[0]}" or "{files[1]}". Give more of its path.')
    try:
        return Network(files[0], read(files[0]))
    except UserError as error:
        raise UserError(f"{key}: {error}") from error


def _readable(words: tuple[str, ...], read: Callable[[Path], Layout], settings: Settings) -> Iterator[Network[Layout]]:
    for file in _suggesting(words, settings):
        with suppress(UserError):  # another network, or a version that does not run here
            yield Network(file, read(file))


def _suggesting(words: tuple[str, ...], settings: Settings) -> list[Path]:
    return [
        file for file in _files(settings) if any(word in f"{file.parent.name}/{file.name}".lower() for word in words)
    ]


def _files(settings: Settings) -> list[Path]:
    scanned = scan(settings.model_folders)
    return [*scanned.weights, *scanned.finishing]
