"""Keeps the users of a shared page from naming paths on the server."""

from dataclasses import dataclass

from reelwright.definition import read_definitions
from reelwright.job import Job, Lora
from reelwright.job_files import preset_files
from reelwright.ui.files import is_within, served_folder
from reelwright.ui.lora_list import listed_loras, lora_name
from shared.errors import UserError


@dataclass(frozen=True)
class Guard:
    is_remote: bool

    def check(self, job: Job) -> None:
        """No message says whether the path exists. A `name` needs no check: it never leaves the output folder."""
        if job.model and not self.allows_model(job.model):
            raise _refusal("model", "Choose a listed model")
        if job.preset and not self.allows_preset(job.preset):
            raise _refusal("preset", "Choose a listed preset")
        if not all(map(self.allows_lora, job.loras or ())):
            raise _refusal("LoRA", "Choose one from the LoRA folders")
        job.model_copy(update={"loras": None}).with_paths(self.upload)

    def upload(self, path: str) -> str:
        if self.is_remote and not is_within(path, served_folder()):
            raise _refusal("input", "Upload the file")
        return path

    def allows_model(self, name: str) -> bool:
        return not self.is_remote or name.lower() in read_definitions()

    def allows_preset(self, name: str) -> bool:
        return not self.is_remote or name.lower() in preset_files()

    def allows_lora(self, lora: Lora) -> bool:
        if not self.is_remote:
            return True
        listed = listed_loras()
        known = listed.get(lora_name(lora, listed))
        return known is not None and known.repo == lora.repo


def _refusal(thing: str, way_out: str) -> UserError:
    return UserError(f"The {thing} is refused: a shared page takes no paths on the server. {way_out}.")
