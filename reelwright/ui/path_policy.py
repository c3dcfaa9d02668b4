"""Keeps the users of a shared page from naming paths on the server."""

from dataclasses import dataclass

from reelwright.bench.privacy import anonymous
from reelwright.catalogue.definition import definition_files
from reelwright.job.files import preset_files
from reelwright.job.options import Job
from reelwright.job.settings import Settings
from reelwright.resolve.extension import with_source_record
from reelwright.ui.files import is_within, served_folder
from reelwright.ui.finishing_list import METHOD_KEYS, is_listed
from reelwright.ui.lora_list import listed_loras, listed_name
from shared.errors import UserError


@dataclass(frozen=True)
class PathPolicy:
    """What a job may name: on a local page anything, on a shared page only listed names and uploads."""

    is_remote: bool

    def check(self, job: Job, settings: Settings) -> None:
        """Refuses a job that names a path it may not, without revealing whether the path exists.

        The job's `name` needs no check: it never leaves the output folder.
        """
        job.with_media(self._check_upload)
        self._check_names(job, settings)
        if self.is_remote:
            # An upload's record may name any path. Looking whether one is there would reveal that.
            completed, _ = with_source_record(job, is_there=lambda path: True)
            self._check_names(completed, settings)
            if completed.image != job.image:
                raise _refusal("image in the video's record", "Upload it as the start image")

    def _check_names(self, job: Job, settings: Settings) -> None:
        if job.model and not self.allows_model(job.model):
            raise _refusal("model", "Choose a listed model")
        if job.model_low and job.model_low.lower() != "none" and not self.allows_model(job.model_low):
            raise _refusal("low-noise model", "Choose a listed model")
        if not all(map(self.allows_preset, job.presets)):
            raise _refusal("preset", "Choose a listed preset")
        if job.all_loras and self.is_remote:
            listed = listed_loras(settings)
            if not all(listed_name(lora, listed, settings.downloads) for lora in job.all_loras):
                raise _refusal("LoRA", "Choose one from the LoRA folders")
        for key in METHOD_KEYS:
            if self.is_remote and (value := getattr(job, key)) and not is_listed(key, value, settings):
                raise _refusal(key, "Choose a listed one")

    def _check_upload(self, path: str) -> str:
        if self.is_remote and not is_within(path, served_folder()):
            raise _refusal("input", "Upload the file")
        return path

    def worded(self, message: str) -> str:
        """A message about the machine. On a shared page, it is without the server's folders and user name."""
        return anonymous(message) if self.is_remote else message

    def allows_model(self, name: str) -> bool:
        return not self.is_remote or name.lower() in definition_files()

    def allows_preset(self, name: str) -> bool:
        return not self.is_remote or name.lower() in preset_files()


def _refusal(thing: str, way_out: str) -> UserError:
    return UserError(f"The {thing} is refused: a shared page takes no paths on the server. {way_out}.")
