"""The one store of what has been measured on this computer: `cache/measurements.json` in the data folder.

It holds the verdicts of the trials, the durations of finished jobs and the errors that the accuracy check found.
Two rules cover all three:

- A measurement is stale, and so ignored, once the software that it was taken with has changed.
- A file that is damaged, or of another version, counts as empty. That only costs new measurements.
"""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Generic, Literal, TypeVar

from pydantic import Field, PositiveInt, TypeAdapter

from shared.attention.modes import is_importable, modes, version_of
from shared.errors import UserError
from shared.files import atomic
from shared.folders import data_folder

VERSION = 1  # raise it when the format changes, or when the accuracy check measures something else
MEASURED_CODE = "attention", "kernels", "trial", "weights"  # the folders of `shared` that a measurement depends on
OPTIONAL_PACKAGES = "triton", "mmgp"  # those that a plan asks about, besides the attention modes' own

Value = TypeVar("Value")


@dataclass(frozen=True)
class Timing:
    """How long one kernel took in a trial."""

    milliseconds: float
    shape: tuple[int, ...] | None = None  # the launch shape that gave this time, where there is a choice


@dataclass(frozen=True)
class Verdict:
    """The result of one trial."""

    fault: str | None = None  # why the subject is not usable
    error: float | None = None  # the worst relative L2 error
    milliseconds: float | None = None
    backend: str | None = None
    masked: str | None = None  # the backend that serves a masked call
    bits: int = 16
    timings: dict[str, Timing] = field(default_factory=dict)  # of the trials that compare precisions or shapes


@dataclass(frozen=True)
class Duration:
    """How long a piece of work took in a finished job."""

    work: str  # what it was, and on which card and backends
    operations: PositiveInt
    seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class Measurements:
    """A snapshot of the store without its stale entries, and of what is installed. It never looks at the disk again."""

    verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    durations: tuple[Duration, ...] = ()
    errors: Mapping[str, float] = field(default_factory=dict)
    installed: frozenset[str] = frozenset()  # attention modes and OPTIONAL_PACKAGES


@dataclass(frozen=True)
class _Stored(Generic[Value]):
    """One measurement in the file, with what tells whether it is stale."""

    value: Value
    attention: str | None  # the attention mode that it ran with; that mode's packages are part of `software`
    software: str


@dataclass
class _Document:
    """The file's contents."""

    version: int = VERSION
    verdicts: dict[str, _Stored[Verdict]] = field(default_factory=dict)
    durations: dict[str, _Stored[Duration]] = field(default_factory=dict)
    errors: dict[str, _Stored[float]] = field(default_factory=dict)


def measurements_file() -> Path:
    return data_folder() / "cache" / "measurements.json"


def read_measurements() -> Measurements:
    """Takes a snapshot. Reading needs no lock, because a writer replaces the file in one step."""
    document = _read_document()
    software_for = cache(_software)

    def current(entries: dict[str, _Stored[Value]]) -> dict[str, Value]:
        return {key: entry.value for key, entry in entries.items() if entry.software == software_for(entry.attention)}

    installed = [name for name, mode in modes().items() if mode.installed()]
    installed += [name for name in OPTIONAL_PACKAGES if is_importable(name)]
    return Measurements(
        verdicts=current(document.verdicts),
        durations=tuple(current(document.durations).values()),
        errors=current(document.errors),
        installed=frozenset(installed),
    )


def fresh_installation() -> Measurements:
    """The measurements to assume for a hypothetical computer: none, and no third-party attention package."""
    bundled = [name for name, mode in modes().items() if mode.bundled]
    return Measurements(installed=frozenset([*bundled, *OPTIONAL_PACKAGES]))


def save_verdict(key: str, verdict: Verdict, attention: str | None) -> None:
    with _editing() as document:
        document.verdicts[key] = _Stored(verdict, attention, _software(attention))


def save_error(key: str, error: float, attention: str | None) -> None:
    with _editing() as document:
        document.errors[key] = _Stored(error, attention, _software(attention))


def save_duration(duration: Duration, attention: str | None) -> None:
    """Keeps the best time for each kind and size of work, since a first run also compiles."""
    key = f"{duration.work}: {duration.operations}"
    software = _software(attention)
    with _editing() as document:
        earlier = document.durations.get(key)
        if earlier is None or earlier.software != software or duration.seconds < earlier.value.seconds:
            document.durations[key] = _Stored(duration, attention, software)


def forget(kind: Literal["verdicts", "durations", "errors"]) -> None:
    """Drops every measurement of one kind."""
    with _editing() as document:
        getattr(document, kind).clear()


def _read_document() -> _Document:
    with suppress(OSError, ValueError, RecursionError):  # pydantic's ValidationError is a ValueError
        contents = json.loads(measurements_file().read_bytes())
        document = _document_adapter().validate_python(contents)
        if document.version == VERSION:
            return document
    return _Document()


@cache
def _document_adapter() -> TypeAdapter[_Document]:
    return TypeAdapter(_Document)


@contextmanager
def _editing() -> Iterator[_Document]:
    """Yields the file's contents and then writes them back, under a lock: another process may be measuring too."""
    from filelock import FileLock  # it would slow a dry run

    file = measurements_file()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock")), atomic(file) as partial:
            document = _read_document()
            yield document
            partial.write_text(json.dumps(asdict(document), indent=1), encoding="utf-8")
    except OSError as error:
        raise UserError(f'"{file}" cannot be written: {error}. Set REELWRIGHT_HOME to a writable folder.') from error


def _software(attention: str | None) -> str:
    """A description of the software that changes whenever a measurement with this attention mode might."""
    packages = modes()[attention].found() if attention and attention in modes() else []
    builds = [f"{package} {version_of(package)} {_modified(package)}" for package in packages]
    return ", ".join([_common_software(), *builds])


@cache
def _common_software() -> str:
    """The versions of torch and Triton, and a checksum of our own kernels."""
    root = Path(__file__).parent
    sources = sorted(file for folder in MEASURED_CODE for file in (root / folder).rglob("*.py"))
    checksum = zlib.crc32(b"".join(file.read_bytes() for file in sources))
    triton = version_of("triton") or version_of("triton-windows")
    return f"torch {version_of('torch')}, triton {triton}, ours {checksum}"


def _modified(package: str) -> int | None:
    """When a package was written. A rebuild from source keeps its version, and a package on PYTHONPATH has none."""
    with suppress(OSError, ValueError, StopIteration):
        if spec := find_spec(package):
            location = spec.origin or next(iter(spec.submodule_search_locations or ()))
            return Path(location).stat().st_mtime_ns
    return None
