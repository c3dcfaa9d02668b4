"""The networks that extract a control video or remove a background, and where their files are."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from reelwright.job.options import Job
from reelwright.job.settings import Settings
from reelwright.job.values import NONE
from shared.errors import UserError
from shared.folders import user_path
from shared.memo import remembered
from shared.monitor import Monitor
from shared.weights.hub import HubError, HubSource, download

# Where a copy can lie within a model folder. ComfyUI's add-ons keep theirs under the name of the repo.
_PLACES = ("", "*/", "*/*/", "*/*/*/", "custom_nodes/*/ckpts/*/*/", "*/custom_nodes/*/ckpts/*/*/")


@dataclass(frozen=True)
class Extractor:
    """One network: its download, and how the path of a user's own copy ends."""

    source: HubSource
    endings: tuple[str, ...]

    @property
    def needs_onnxruntime(self) -> bool:
        return self.source.path.endswith(".onnx")

    def file(self, settings: Settings) -> Path:
        """Where it is, or will be once downloaded."""
        return _own_copy(self, settings.model_folders) or self.source.location(settings.downloads)

    def download(self, settings: Settings) -> HubSource | None:
        """The download that provides it, finished or not. None if the user has a copy."""
        return None if _own_copy(self, settings.model_folders) else self.source


def _on_hub(repo: str, path: str, size: int, *beside: str) -> HubSource:
    return HubSource(repo, path, (path, *beside), size)


PERSON_DETECTOR = Extractor(_on_hub("yzd-v/DWPose", "yolox_l.onnx", 216_746_733), ("yolox_l.onnx",))
POSE_ESTIMATOR = Extractor(_on_hub("yzd-v/DWPose", "dw-ll_ucoco_384.onnx", 134_399_116), ("dw-ll_ucoco_384.onnx",))
DEPTH = Extractor(
    _on_hub("depth-anything/Depth-Anything-V2-Small-hf", "model.safetensors", 99_000_000, "config.json"),
    ("Depth-Anything-V2-Small-hf/model.safetensors",),
)
EDGES = Extractor(
    _on_hub("ali-vilab/VACE-Annotators", "scribble/anime_style/netG_A_latest.pth", 17_000_000),
    ("anime_style/netG_A_latest.pth", "scribble/netG_A_latest.pth"),  # other styles of drawing have the same name
)
BACKGROUND = Extractor(
    _on_hub("onnx-community/BiRefNet_lite-ONNX", "onnx/model.onnx", 224_005_088),
    ("BiRefNet_lite-ONNX/onnx/model.onnx",),
)
BY_CONTROL = {"pose": (PERSON_DETECTOR, POSE_ESTIMATOR), "depth": (DEPTH,), "edges": (EDGES,)}
_ALL = (PERSON_DETECTOR, POSE_ESTIMATOR, DEPTH, EDGES, BACKGROUND)


def extractors_of(job: Job) -> dict[str, tuple[Extractor, ...]]:
    """The networks that the job's keys ask for, by key."""
    return {
        "control": BY_CONTROL.get(job.control or NONE, ()),
        "remove_background": () if job.remove_background in (None, NONE) else (BACKGROUND,),
    }


def extractor_downloads(job: Job, settings: Settings) -> list[HubSource]:
    """The downloads that the job's keys ask for, fetched or not. The user's own copies spare them."""
    extractors = [extractor for needed in extractors_of(job).values() for extractor in needed]
    return [source for extractor in extractors if (source := extractor.download(settings))]


def download_extractors(sources: Collection[HubSource], root: Path, monitor: Monitor) -> None:
    """Downloads extractors into the download folder. If that fails, the error says how to do without."""
    try:
        download(list(sources), root, monitor)
    except HubError as error:
        names = " and ".join(f'"{each.endings[0]}"' for each in _ALL if each.source in sources)
        raise UserError(f"{error} Try again, or put {names} in a model folder.") from error


@remembered
def _own_copy(extractor: Extractor, model_folders: tuple[str, ...]) -> Path | None:
    patterns = [place + ending for place in _PLACES for ending in extractor.endings]
    copies = (
        file for folder in model_folders for pattern in patterns for file in sorted(user_path(folder).glob(pattern))
    )
    return next(filter(Path.is_file, copies), None)
