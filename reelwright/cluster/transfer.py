"""The jobs and files that travel between a batch and its workers, which need no shared disk."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import ray

from reelwright.catalogue.model import Model
from reelwright.catalogue.weight_sources import WeightSource
from reelwright.job.options import ResolvedJob, paths_in
from shared.errors import UserError
from shared.memo import recall
from shared.weights.hub import HubSource

Contents = bytes | dict[str, "Contents"]  # of a file, or of a folder
_PEFT_CONFIG = "adapter_config.json"  # beside a LoRA, it may set its scale
_SAMPLES = 16
_SAMPLE_BYTES = 2**14


@dataclass(frozen=True)
class SentInput:
    """An input file in Ray's object store. `contents` is a folder with that file and any config beside it."""

    name: str
    contents: "ray.ObjectRef[Contents]"


@dataclass(frozen=True)
class RemoteJob:
    """All that a worker needs to run a job, except the model."""

    job: ResolvedJob  # its paths are the sender's: keys into the two mappings below, and text for the video's record
    inputs: Mapping[str, SentInput]
    hub_loras: Mapping[str, HubSource]  # a worker downloads these itself
    fingerprint: str  # of the sender's model; the worker's copy must have the same
    accepts_quantised: bool
    mark: str | None = None  # this and `weights` are the sender's, for the video's record
    weights: dict[str, str] = field(default_factory=dict)


class JobPacker:
    """Makes `RemoteJob`s. It keeps the last one's inputs, so a LoRA that many jobs share is sent once."""

    def __init__(self) -> None:
        self._inputs: dict[str, SentInput] = {}

    def pack(self, job: ResolvedJob, model: Model, paths: Iterable[str]) -> RemoteJob:
        """Sends the files in `paths`, except hub LoRAs, and returns the job for a worker."""
        hub = {str(source.location(model.downloads)): source for source in model.loras}
        self._inputs = {path: self._inputs.get(path) or _send(Path(path)) for path in paths if path not in hub}
        model_fingerprint = recall((fingerprint, model.identity), lambda: fingerprint(model))
        return RemoteJob(job, self._inputs, hub, model_fingerprint, model.accepts_quantised)


def inputs_of(job: ResolvedJob) -> set[str]:
    """The paths of the job's images, videos, sound and weights, but for its model."""
    return paths_in(job.with_paths)


def planning_inputs_of(job: ResolvedJob) -> set[str]:
    """The paths that a plan is made from: weights, and a source whose frames are kept and so are counted."""
    kept = {job.continue_from} if job.keep_source and job.continue_from else set()
    return paths_in(job.with_weights) | kept


def read(path: Path) -> Contents:
    """The contents of a file, or of the files directly in a folder."""
    if path.is_dir():
        return {file.name: file.read_bytes() for file in path.iterdir() if file.is_file()}
    return path.read_bytes()


def write(contents: Contents, path: Path) -> None:
    """Writes what `read` returned."""
    if isinstance(contents, bytes):
        path.write_bytes(contents)
        return
    path.mkdir(parents=True)
    for name, data in contents.items():
        write(data, path / name)


def fingerprint(model: Model) -> str:
    """A hash that is equal on two hosts if they have the same model, wherever each keeps the files."""
    definition = model.definition
    sources = {part: list(map(_described, candidates)) for part, candidates in sorted(definition.sources.items())}
    described = definition.model_dump_json(exclude={"sources", "defaults"}) + repr(sources)
    return hashlib.sha256(described.encode()).hexdigest()


def _described(candidate: WeightSource) -> object:
    """What identifies a source of weights: its place on the hub, or samples of its local files."""
    if not candidate.is_local:
        return candidate.model_dump_json()
    path = Path(str(candidate.path))
    files = path.glob("[!.]*") if path.is_dir() else [path]
    return sorted(_sampled(file) for file in files if file.is_file())


def _sampled(path: Path) -> str:
    """A hash of samples from all over a file. Finetunes share sizes and headers, and are too large to read whole."""
    if path.suffix == ".json":  # git may have changed its line ends
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    size = path.stat().st_size
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for sample in range(_SAMPLES):
            file.seek(size * sample // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return f"{size} {digest.hexdigest()}"


def _send(path: Path) -> SentInput:
    """Puts an input in Ray's object store."""
    try:
        files = [path, *path.parent.glob(_PEFT_CONFIG)]
        return SentInput(path.name, ray.put({file.name: read(file) for file in files}))
    except (OSError, ray.exceptions.RayError) as error:
        raise UserError(f'"{path}" cannot be sent to the workers: {error}. Fix that, and run again.') from error
