"""What travels between the batch and its workers."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import ray

from reelwright.catalogue.model import Model
from reelwright.catalogue.weight_sources import WeightSource, models_folder
from reelwright.job.options import ResolvedJob
from shared.errors import UserError
from shared.memo import recall
from shared.weights.hub import HubSource

Contents = bytes | dict[str, "Contents"]  # of a file, or of a folder
_PEFT_CONFIG = "adapter_config.json"  # beside a LoRA, it may set its scale
_SAMPLES, _SAMPLE_BYTES = 16, 2**14


@dataclass(frozen=True)
class SentInput:
    """A folder in Ray's object store, which holds an input of that name and whatever is read with it."""

    name: str
    contents: "ray.ObjectRef[Contents]"


@dataclass(frozen=True)
class RemoteJob:
    job: ResolvedJob  # to a worker its paths are only keys into the two tables, and text for the video's record
    inputs: Mapping[str, SentInput]
    hub_loras: Mapping[str, HubSource]  # a worker downloads these itself
    fingerprint: str
    accepts_quantised: bool
    mark: str | None


class JobPacker:
    """Keeps the last remote_job's inputs, so that a LoRA which many jobs share is stored and sent once."""

    def __init__(self) -> None:
        self._inputs: dict[str, SentInput] = {}

    def pack(self, job: ResolvedJob, model: Model, paths: Iterable[str], mark: str | None = None) -> RemoteJob:
        hub = {str(source.location(models_folder())): source for source in model.loras}
        self._inputs = {path: self._inputs.get(path) or _send(Path(path)) for path in paths if path not in hub}
        known_by = recall((fingerprint, model.id), lambda: fingerprint(model))
        return RemoteJob(job, self._inputs, hub, known_by, model.accepts_quantised, mark)


def inputs_of(job: ResolvedJob) -> set[str]:
    paths: set[str] = set()

    def note(path: str) -> str:
        paths.add(path)
        return path

    job.with_paths(note)
    return paths


def read(path: Path) -> Contents:
    if path.is_dir():
        return {file.name: file.read_bytes() for file in path.iterdir() if file.is_file()}
    return path.read_bytes()


def write(contents: Contents, path: Path) -> None:
    if isinstance(contents, bytes):
        path.write_bytes(contents)
        return
    path.mkdir(parents=True)
    for name, data in contents.items():
        write(data, path / name)


def fingerprint(model: Model) -> str:
    """Equal on two hosts if they mean the same model by its name, wherever each keeps the files."""
    definition = model.definition
    sources = {part: list(map(_described, candidates)) for part, candidates in sorted(definition.sources.items())}
    described = definition.model_dump_json(exclude={"sources", "defaults"}) + repr(sources)
    return hashlib.sha256(described.encode()).hexdigest()


def _described(candidate: WeightSource) -> object:
    if not candidate.is_local:
        return candidate.model_dump_json()
    path = Path(str(candidate.path))
    files = path.glob("[!.]*") if path.is_dir() else [path]
    return sorted(_sampled(file) for file in files if file.is_file())


def _sampled(path: Path) -> str:
    """Finetunes share their sizes and headers, and are too large to read whole."""
    if path.suffix == ".json":  # git may have changed its line ends
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for sample in range(_SAMPLES):
            file.seek(size * sample // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return f"{size} {digest.hexdigest()}"


def _send(path: Path) -> SentInput:
    try:
        files = [path, *path.parent.glob(_PEFT_CONFIG)]
        return SentInput(path.name, ray.put({file.name: read(file) for file in files}))
    except (OSError, ray.exceptions.RayError) as error:
        raise UserError(f'"{path}" cannot be sent to the workers: {error}. Mend that, and run again.') from error
