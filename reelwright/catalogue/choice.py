"""Chooses among the files that could serve as a model's part: a suitable one on disk, else the smallest download."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from models.family import Spec
from reelwright.catalogue.definition import bundled_files, read_definition
from reelwright.catalogue.library import Copy, Library, model_path
from reelwright.catalogue.weight_sources import WeightSource
from shared.weights.hub import HubSource

# For each 8-bit precision, the file formats that suit it, the best first. Every other precision wants "full".
# An fp8 file converts to int8, and is half the download. Plain int8 runs unrotated, so outliers hurt it most.
_PREFERRED_ON_DISK: dict[str | None, list[str]] = {
    "fp8": ["fp8", "full", "gguf q8"],
    "int8": ["rotated int8", "full", "fp8", "int8", "gguf q8"],
}
_PREFERRED_DOWNLOADS: dict[str | None, list[str]] = {
    "fp8": ["fp8", "gguf q8", "full"],
    "int8": ["rotated int8", "int8", "fp8", "gguf q8", "full"],
}


@dataclass(frozen=True)
class Chosen:
    """The file or folder that a part will be loaded from."""

    path: Path
    stored: str
    source: HubSource | None = None  # the download that provides it, finished or not; None for the user's own file
    notices: tuple[str, ...] = ()
    is_stated: bool = False  # the definition gives this very path


@dataclass(frozen=True)
class Chooser:
    """Picks the files of one model for one job."""

    spec: Spec
    library: Library
    downloads: Path
    precision: str | None
    accepts_quantised: bool  # use a quantised file on disk, rather than download a more precise one

    def choose(self, part: str, sources: Sequence[WeightSource]) -> Chosen:
        """A file on disk that is known to be the part, else one that may stand in for it, else a download."""
        is_transformer = part.startswith("transformer")
        # Only the transformers follow the job's precision, so that one download of an encoder serves every job.
        precision = self.precision if is_transformer else None
        suitable = _PREFERRED_ON_DISK.get(precision, ["full"])
        known = [chosen for source in sources for chosen in self._on_disk(part, source)]
        with_path = [source.stored for source in sources if source.path]
        if not is_transformer and "full" not in with_path:  # no download would be finer than a copy on disk
            suitable = [*suitable, *with_path, *(chosen.stored for chosen in known)]
        if not any(chosen.stored in suitable for chosen in known):
            # An unreadable file may well be the best one, so neither a coarser one nor a download replaces it.
            self.library.require_readable(self._named_as(sources))
        if chosen := self._best(known, suitable):
            return chosen

        download = self._download(sources, _PREFERRED_DOWNLOADS.get(precision, ["full"]))
        if not any(source.words for source in sources):  # a definition that names its own files wants no others
            return download
        if is_transformer:
            return replace(download, notices=self._finetune_notices(part))
        return self._best(list(self._stand_ins(part, sources)), suitable) or download

    def _named_as(self, sources: Iterable[WeightSource]) -> list[Path]:
        return [path for source in sources for path in self.library.named_as(source)]

    def _named_otherwise(self, part: str, sources: Iterable[WeightSource]) -> list[Copy]:
        """The files that fit as that part, but have the name of none of the sources."""
        named = set(self._named_as(sources))
        copies = self.library.copies(self.spec, part, self.library.outside_lora_folders)
        return [copy for copy in copies if copy.entry.path not in named]

    def _on_disk(self, part: str, source: WeightSource) -> Iterator[Chosen]:
        """The source's own path, an earlier download of it, and then the user's copies."""
        if source.is_local and Path(str(source.path)).exists():
            yield Chosen(Path(str(source.path)), source.stored, is_stated=True)
        on_hub = source.source
        if on_hub and on_hub.is_on_disk(self.downloads):
            yield Chosen(on_hub.location(self.downloads), source.stored, on_hub)
        for copy in self.library.copies(self.spec, part, self.library.named_as(source)):
            yield Chosen(copy.path, copy.contents.storage.format)

    def _best(self, on_disk: Sequence[Chosen], suitable: Sequence[str]) -> Chosen | None:
        """The first file in the most suitable format. Failing that, the first of any format, if the job accepts it."""
        for stored in suitable:
            if chosen := next((chosen for chosen in on_disk if chosen.stored == stored), None):
                return chosen
        if not on_disk or not self.accepts_quantised:
            return None
        chosen = on_disk[0]
        notice = (
            f'"{chosen.path}" is on disk, so it is used, although it is quantised ({chosen.stored}). '
            "To download finer weights, use precision bf16 or quality exact."
        )
        return chosen if chosen.is_stated else replace(chosen, notices=(*chosen.notices, notice))

    def _download(self, sources: Sequence[WeightSource], preferred: Sequence[str]) -> Chosen:
        """The source that suits best among those that have a path. A local one is missing, which is reported later."""
        with_path = [source for source in sources if source.path]
        best = next((source for stored in preferred for source in with_path if source.stored == stored), with_path[0])
        on_hub = best.source
        return Chosen(on_hub.location(self.downloads) if on_hub else Path(str(best.path)), best.stored, on_hub)

    def _stand_ins(self, part: str, sources: Sequence[WeightSource]) -> Iterator[Chosen]:
        """Encoders and VAEs under other names. Few finetunes of them exist, so they are used, but not in silence."""
        for copy in self._named_otherwise(part, sources):
            notice = (
                f'"{copy.path}" is used as the {part.replace("_", " ")}, since its header fits, although its name is '
                "not a published one. If it is a finetune that you do not want, move it out of the model folders."
            )
            yield Chosen(copy.path, copy.contents.storage.format, notices=(notice,))

    def _finetune_notices(self, part: str) -> tuple[str, ...]:
        """Says why a transformer is downloaded although one of the same shapes is on disk."""
        copies = self._named_otherwise(part, _bundled_sources())
        if not copies:
            return ()
        more = f" (and {len(copies) - 1} more)" if len(copies) > 1 else ""
        return (
            f'"{model_path(copies[0].path).name}"{more} has this model\'s shapes but not its name, so it may be a '
            "finetune, and is not used. To use it, give its name as the model.",
        )


@cache
def _bundled_sources() -> frozenset[WeightSource]:
    definitions = map(read_definition, bundled_files().values())
    return frozenset(source for definition in definitions for part in definition.sources.values() for source in part)
