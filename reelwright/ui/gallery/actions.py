"""What a user can do in the gallery. Videos are named only by their ids, so no path comes from the browser."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from reelwright.finishing.files import checked_options, prepare_file
from reelwright.job.options import Job
from reelwright.ui.app_state import AppState
from reelwright.ui.files import naming_uploads
from reelwright.ui.gallery import trash
from reelwright.ui.gallery.clip import Clip
from reelwright.ui.gallery.folder import File
from reelwright.ui.gallery.index import ClipIndex
from reelwright.ui.gallery.search import Query, State
from reelwright.ui.gallery.verdicts import Verdict, Verdicts, give_verdicts, read_verdicts
from shared.errors import UserError
from shared.memo import remembering

_GONE = "That video is no longer in the output folder. Choose another."


@dataclass
class View:
    """The answer to a query."""

    ids: list[str] = field(default_factory=list)  # of the clips to show, newest first
    states: dict[str, State] = field(default_factory=dict)  # of every clip, shown or not
    counts: dict[str, int] = field(default_factory=dict)  # of the clips that match, by state
    models: list[str] = field(default_factory=list)  # to filter by
    loras: list[str] = field(default_factory=list)
    unread: int = 0  # files that are not searched yet
    problem: str | None = None


@dataclass
class Moved:
    """What came of moving or deleting several clips. One that fails does not stop the others."""

    ids: list[str] = field(default_factory=list)  # the ids that they have now
    problem: str | None = None


class Gallery:
    """The gallery of the output folder that the settings name."""

    def __init__(self, app: AppState) -> None:
        self._app = app
        self._index = ClipIndex(app.outputs)

    @property
    def index(self) -> ClipIndex:
        if self._index.folder != self._app.outputs:
            self._index = ClipIndex(self._app.outputs)
        return self._index

    def view(self, query: Query) -> View:
        try:
            clips, unread = self.index.listing()
        except OSError as error:
            return View(problem=self._unreadable_folder(error))
        clips = list(filter(self._is_listed, clips))
        problem = None
        try:
            verdicts = read_verdicts(self._app.outputs)
        except UserError as error:
            verdicts, problem = Verdicts(), str(error)
        states: dict[str, State] = {clip.id: "trash" if clip.file.is_trashed else verdicts.of(clip) for clip in clips}
        found = query.matches(clips)
        return View(
            ids=[clip.id for clip in found if query.shows(states[clip.id])],
            states=states,
            counts=dict(Counter(states[clip.id] for clip in found)),
            models=sorted({clip.model for clip in clips} - {""}, key=str.casefold),
            loras=sorted({lora for clip in clips for lora in clip.loras}, key=str.casefold),
            unread=unread,
            problem=problem,
        )

    def clips(self, ids: Collection[str]) -> list[Clip]:
        """Those of the clips that are still there."""
        return list(filter(self._is_listed, self.index.find(ids)))

    def clip(self, id: str) -> Clip:
        return self._all_of([id])[0]

    def judge(self, verdicts: Mapping[str, Verdict]) -> dict[str, Verdict]:
        """Gives verdicts by id. Returns the earlier ones, which undo this."""
        return give_verdicts(self._app.outputs, [(clip, verdicts[clip.id]) for clip in self._all_of(verdicts)])

    def delete(self, ids: Collection[str]) -> Moved:
        """Moves clips to the trash. Restoring the ids that it returns undoes this."""
        clips = [clip for clip in self._all_of(ids) if not clip.file.is_trashed]
        try:
            deletion = trash.new_deletion(self._app.outputs)
        except OSError as error:
            raise UserError(f"The trash cannot be made in the output folder ({error.strerror}).") from error
        moved = _each(clips, "deleted", lambda clip: trash.move_to_trash(clip.file, deletion))
        trash.tidy(deletion)
        return moved

    def restore(self, ids: Collection[str]) -> Moved:
        return _each(self._in_trash(ids), "restored", self._restore)

    def destroy(self, ids: Collection[str]) -> Moved:
        """Deletes clips of the trash for good."""
        if self._app.path_policy.is_remote:
            raise UserError("A shared page deletes nothing for good. Empty the trash on a page without a password.")

        def destroy(clip: Clip) -> File:
            trash.destroy(clip.file)
            return clip.file

        return _each(self._in_trash(ids), "deleted", destroy)

    def finish(self, ids: Collection[str], options: dict[str, Any]) -> list[int]:
        """Checks the finishing of each clip, and queues all or none. Returns the ids of the jobs."""
        app = self._app
        app.path_policy.check(Job.parse(options), app.settings)
        job = checked_options(options)
        videos: list[tuple[Path, list[str]]] = []
        with remembering(), naming_uploads():
            for clip in self._all_of(ids):
                try:
                    task = prepare_file(clip.file.path, job, app.settings, app.runner.machine)
                except UserError as error:
                    cause = str(error).replace(f"{clip.file.path.parent}{os.sep}", "")
                    raise UserError(f'"{clip.name}" cannot be finished. {cause}') from error
                videos.append((task.video, task.planned().notices))
        return app.queue.add_finishing(job, videos)

    def _is_listed(self, clip: Clip) -> bool:
        """A shared page shows only videos with our record, since the folder may hold private ones too."""
        return bool(clip.record) or not self._app.path_policy.is_remote

    def _all_of(self, ids: Collection[str]) -> list[Clip]:
        """The clips to act on. Some may have gone since they were selected, but not all."""
        if not (clips := self.clips(ids)):
            raise UserError(_GONE)
        return clips

    def _in_trash(self, ids: Collection[str]) -> list[Clip]:
        if not (clips := [clip for clip in self.clips(ids) if clip.file.is_trashed]):
            raise UserError("That video is not in the trash.")
        return clips

    def _restore(self, clip: Clip) -> File:
        folder = self._app.outputs
        file = trash.restore(clip.file, folder)
        if file.path.name != clip.name:
            with suppress(UserError):  # the gallery shows why verdicts cannot be read
                give_verdicts(folder, [(replace(clip, file=file), read_verdicts(folder).of(clip))])
        return file

    def _unreadable_folder(self, error: OSError) -> str:
        folder = "The output folder" if self._app.path_policy.is_remote else f'The output folder "{self._app.outputs}"'
        if isinstance(error, FileNotFoundError):
            return f"{folder} is not there. Plug its disk in, or choose another folder in Settings."
        return f"{folder} cannot be read ({error.strerror}). Check its disk, or choose another folder in Settings."


def _each(clips: Sequence[Clip], done: str, move: Callable[[Clip], File]) -> Moved:
    moved = Moved()
    failures = []
    for clip in clips:
        try:
            moved.ids.append(move(clip).id)
        except OSError as error:
            failures.append((clip.name, error.strerror))
    if failures:
        name, cause = failures[0]
        others = f" and {len(failures) - 1:,} more" if len(failures) > 1 else ""
        moved.problem = f'"{name}"{others} cannot be {done} ({cause}). Close any program that has it open.'
    return moved
