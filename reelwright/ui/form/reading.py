"""What a form's state amounts to: which controls apply, what the blank ones stand for, and the jobs to queue."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, reduce
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from models.family import Traits
from reelwright.catalogue.model import Model, default_model, find_model
from reelwright.job.files import read_preset
from reelwright.job.options import INPUTS, Job, ResolvedJob, Shot, layered
from reelwright.job.paths import unquoted
from reelwright.job.values import DRAWN_SEED, MAX_REPEAT, SOURCE, sides_of
from reelwright.resolve.extension import with_source_record
from reelwright.resolve.media import SETS_SIZE
from reelwright.resolve.options import COMMON_DEFAULTS, DEFAULT_STRENGTH
from reelwright.ui.app_state import AppState
from reelwright.ui.fields import FILE_KEYS, OPTIONS_OF_INPUT, as_text, as_value, label
from reelwright.ui.files import is_within, served_folder
from reelwright.ui.form.shapes import RESOLUTIONS, size_for
from reelwright.ui.form.state import FormState, LoraRow, Part
from reelwright.ui.form.tasks import TASKS
from reelwright.ui.lora_list import listed_loras
from shared.errors import UserError
from shared.files import exists
from shared.folders import user_path
from shared.media.inputs import media_size
from shared.media.sound_check import has_sound

_WITH_SOUND = ("video", "continue_from", "control_video", "driving_video")
_FOR_TWO_EXPERTS = ("guidance_low", "boundary")
_INPUT_OF_OPTION = {option: key for key, options in OPTIONS_OF_INPUT.items() for option in options}
_RANDOM = ("random", str(DRAWN_SEED))


class Inherited(NamedTuple):
    """The value that a blank control stands for."""

    value: Any
    preset: str | None = None  # the preset that sets it; None for a default


class Reading:
    """One state, read under today's settings, presets and models. It does not follow later changes of the state."""

    def __init__(self, app: AppState, state: FormState) -> None:
        self.app = app
        self.state = state
        self.task = TASKS[state.task]
        self.presets = {name: find_preset(app, name) or Job() for name in state.presets}  # the plan explains a bad one
        self.from_presets: dict[str, Any] = reduce(layered, (job.given() for job in self.presets.values()), {})
        named = unquoted(state.text("model")) or self.from_presets.get("model")
        self.model_name: str = named or default_model(app.runner.machine.device)

    @cached_property
    def model(self) -> Model | None:
        """None for a bad name, which the plan explains."""
        is_presets_model = self.model_name == self.from_presets.get("model")
        low = self.state.text("model_low") or (self.from_presets.get("model_low") if is_presets_model else None)
        policy = self.app.path_policy
        with suppress(UserError):
            if is_presets_model or policy.allows_model(self.model_name):
                low = unquoted(low) if low and policy.allows_model(low) else None
                return find_model(self.model_name, self.app.settings, low)
        return None

    @property
    def traits(self) -> Traits | None:
        return self.model.spec.traits if self.model else None

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The images and videos that are in view. Any other is set aside, and no part of the job."""
        wanted = [*self.task.inputs, *self.state.added]
        if self.traits and self.traits.needs_first_frame and self.state.task != "extend":
            wanted.append("image")
        if self.traits and self.traits.needs_last_frame:
            wanted.append("end_image")
        taken = [key for key in wanted if key in (self.traits.inputs if self.traits else INPUTS)]
        return tuple(dict.fromkeys([*taken, *(key for key in INPUTS if key in self.from_presets)]))

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The values that hold where neither the user nor a preset sets one."""
        fields = ResolvedJob.model_fields.items()
        defaults = {key: field.default for key, field in fields if not field.is_required()}
        defaults = {key: list(value) if isinstance(value, tuple) else value for key, value in defaults.items()}
        defaults |= COMMON_DEFAULTS | {"strength": DEFAULT_STRENGTH}
        if self.model:
            own = self.model.definition.defaults
            defaults |= {"fps": self.model.fps, "window": own.frames} | own.given()
        return {key: value for key, value in (defaults | self.app.settings.job_defaults()).items() if value is not None}

    def inherited(self, key: str) -> Inherited:
        if key == "guidance_low" and self.state.has("guidance"):
            return Inherited(self.state.text("guidance"))
        if key in self.from_presets:
            name = next(name for name, job in reversed(self.presets.items()) if getattr(job, key) is not None)
            return Inherited(self.from_presets[key], name)
        if key == "guidance_low" and ("guidance" in self.from_presets or key not in self.defaults):
            return self.inherited("guidance")
        return Inherited(self._from_kept_video.get(key, self.defaults.get(key)))

    def is_given(self, key: str) -> bool:
        """Whether the job or one of its shots has this input."""
        is_own = key in self.inputs and (self.state.has(key) or key in self.from_presets)
        return is_own or any(shot.has(key) for shot in self.state.shots)

    def applies(self, key: str) -> bool:
        """Whether the key has a control now. One that has none is no part of the job."""
        if key in INPUTS:
            return key in self.inputs
        if key in _INPUT_OF_OPTION:
            is_steered = key == "control_scale" and self.is_given("reference_images")
            return is_steered or self.is_given(_INPUT_OF_OPTION[key])
        if key in ("repeat", "each_line") and self.state.editing:
            return False
        if key == "each_line":
            return not self.state.shots and not self.state.has("window_prompts")
        if key in _FOR_TWO_EXPERTS and self.model:
            return self.model.definition.has_two_experts
        limits = self.traits.limits if self.traits else ()
        return not any(limit.key == key and len(limit.allowed) == 1 for limit in limits)

    @property
    def follows_an_input(self) -> bool:
        """Whether the video takes the shape of an input, unless a size is set."""
        return any(key in self.inputs for key in SETS_SIZE)

    def usual_seconds(self) -> str:
        """The length that holds while Seconds is blank."""
        if not self.state.has("frames") and (seconds := self.inherited("seconds").value):
            return as_text("seconds", seconds)
        with suppress(ValueError, TypeError, ArithmeticError):  # its own control explains a bad number
            frames, fps = (int(self.state.text(key) or self.inherited(key).value) for key in ("frames", "fps"))
            return f"{frames / fps:.1f}"
        return ""

    def missing_input(self) -> str | None:
        """Asks for the input without which the task cannot be done, if it is missing."""
        needed = [key for key in self.task.needs if key in self.inputs]
        if needed and not any(map(self.is_given, needed)):
            return f"Add the {label(needed[0])}."
        if self.traits and self.traits.needs_first_frame and not any(map(self.is_given, ("image", "continue_from"))):
            return f"Add the {label('image')}."
        for part in (self.state, *self.state.shots):
            for key, paths in part.files.items():
                is_used = part is not self.state or self.applies(key)
                if is_used and (gone := [path for path in paths if self.is_gone(path)]):
                    return f'{label(key)}: "{Path(gone[0]).name}" is no longer there. Add it again, or remove it.'
        return None

    def is_gone(self, path: str) -> bool:
        return self._may_open(path) and not exists(user_path(path))

    def problem(self, part: Part, key: str) -> str | None:
        """What is wrong with the text in one control."""
        try:
            if key == "seed" and part is self.state:
                self.seeds()
            elif key in Job.model_fields and not (key == "prompt" and self._is_one_for_each_line):
                Job.parse({key: as_value(key, part.text(key))})
        except UserError as error:
            return str(error)
        return None

    def seeds(self) -> list[int | None]:
        """The seeds that are typed. None leaves the seed to the preset, or to chance."""
        words = [word for word in re.split(r"[,;\s]+", self.state.text("seed").lower()) if word]
        if re.fullmatch(r"\d{1,3}(,\d{3})+", self.state.text("seed")):
            raise UserError("seed: That could be one seed or several. Remove the commas, or put a space after each.")
        _check_count(len(words))
        return [DRAWN_SEED if word in _RANDOM else Job.parse({"seed": word}).seed for word in words] or [None]

    def jobs(self) -> list[Job]:
        """The jobs to queue: one for each start image, prompt and seed. Each may ask to be repeated."""
        return list(self._each_job())

    def first_job(self) -> Job:
        return next(self._each_job())

    def count(self) -> int:
        """How many videos the jobs make."""
        typed = self.state.text("repeat") if self.applies("repeat") else None
        repeats = Job.parse({"repeat": typed or self.from_presets.get("repeat")}).repeat or 1
        seeds = len(self.seeds())
        if seeds > 1 and repeats > 1:
            raise UserError("Seed and Number of videos both choose the seeds. Give one seed, or ask for one video.")
        count = len(self._start_images()) * len(self._prompts()) * seeds * repeats
        _check_count(count)
        return count

    def as_preset(self) -> Job:
        """What a preset would hold: the first job, without a choice of sound that only followed from its inputs."""
        options = self._options() | self._size_and_image(self._start_images()[0])
        return Job.parse(options | {"prompt": self._prompts()[0], "seed": self.seeds()[0]})

    def loras(self, part: Part) -> list[dict[str, Any]]:
        rows = [row for row in part.loras if row.name.strip()]
        listed = listed_loras(self.app.settings) if rows else {}

        def entry(row: LoraRow) -> dict[str, Any]:
            name = row.name.strip()
            source = listed[name].model_dump() if name in listed else {"path": name}
            if row.repo:
                source = {"path": name, "repo": row.repo, "bytes": row.bytes}
            return source | {"strength": row.strength.strip() or 1, "expert": row.expert or None}

        return [entry(row) for row in rows]

    def _each_job(self) -> Iterator[Job]:
        self.count()  # it refuses too many
        common = self._options() | self._sound()
        for image in self._start_images():
            options = common | self._size_and_image(image)
            for prompt, seed in product(self._prompts(), self.seeds()):
                yield Job.parse(options | {"prompt": prompt, "seed": seed})

    def _options(self) -> dict[str, Any]:
        """The keys that all the jobs share."""
        state = self.state
        options = {key: value for key, value in self._set_in(state).items() if self.applies(key)}
        is_presets_model = self.model_name == self.from_presets.get("model")
        options |= {"model": None if is_presets_model else self.model_name, "preset": state.presets or None}
        # An empty list stands where one from beneath would act unseen.
        if state.shots or "shots" in self.from_presets:
            options["shots"] = [self._shot(shot) for shot in state.shots]
        if state.has("prompt") and "window_prompts" in self.from_presets:
            options.setdefault("window_prompts", [])
        if self.keeps_video and "loras" not in self.from_presets:
            options.setdefault("loras", [])
        return options

    def _set_in(self, part: Part) -> dict[str, Any]:
        options = {key: as_value(key, text) for key, text in part.values.items() if key in Shot.model_fields}
        for key in FILE_KEYS:
            if paths := part.files.get(key):
                options[key] = paths if key == "reference_images" else paths[0]
        options["loras"] = self.loras(part) or None
        return {key: value for key, value in options.items() if value is not None}

    def _shot(self, shot: Part) -> dict[str, Any]:
        options = self._set_in(shot)
        if shot is self.state.shots[0] or shot.has("image"):  # it has no such control
            options.pop("cut", None)
        return options

    def _prompts(self) -> list[str | None]:
        text = self.state.text("prompt")
        lines = [line.strip() for line in text.splitlines()] if self._is_one_for_each_line else [text]
        return [line for line in lines if line] or [None]

    @property
    def _is_one_for_each_line(self) -> bool:
        return self.state.has("each_line") and self.applies("each_line")

    @property
    def keeps_video(self) -> bool:
        is_set = self.state.has("keep_source")
        is_kept = self.state.text("keep_source") == "on" if is_set else self.from_presets.get("keep_source")
        return bool(is_kept) and self.applies("keep_source")

    @cached_property
    def _from_kept_video(self) -> dict[str, Any]:
        """What the record of the video that is extended supplies, such as its prompt."""
        paths = self.state.files.get("continue_from")
        with suppress(UserError):
            if self.keeps_video and paths and self._may_open(paths[0]):
                job = Job(model=self.model_name, continue_from=paths[0], keep_source=True, loras=())
                return with_source_record(job)[0].given()
        return {}

    def _start_images(self) -> list[str | None]:
        paths = self.state.files.get("image") if self.applies("image") else None
        return [*paths] if paths else [None]

    def _size_and_image(self, image: str | None) -> dict[str, str]:
        options = {"image": image, "size": self._chosen_size(image)}
        return {key: value for key, value in options.items() if value}

    def _chosen_size(self, image: str | None) -> str | None:
        """The size that Shape and Resolution ask for, in a job with this start image."""
        shape, resolution = self.state.text("shape"), self.state.text("resolution")
        if not self.model or not (shape or resolution):
            return None
        inherited = sides_of(self.inherited("size").value)
        usual = RESOLUTIONS.get(resolution, inherited)
        if inherited[0] < inherited[1]:
            usual = min(usual), max(usual)
        others = set(self._start_images()) - {image}
        paths = [path for path in self._paths(SETS_SIZE) if path not in others]
        picture = None
        with suppress(UserError):  # the plan explains a bad file
            picture = media_size(user_path(paths[0])) if paths else None
        multiple = self.model.definition.size_multiple
        return size_for(shape, usual, picture, multiple, self.model.spec.traits.keeps_short_side)

    def _sound(self) -> dict[str, str]:
        """Unless the user or a preset says otherwise, the clip keeps the sound of its input videos."""
        if self.state.has("audio") or "audio" in self.from_presets:
            return {}
        with suppress(UserError):  # the plan explains a bad file
            if any(has_sound(user_path(path)) for path in self._paths(_WITH_SOUND)):
                return {"audio": SOURCE}
        return {}

    def _paths(self, keys: tuple[str, ...]) -> list[str]:
        """The files in view for these inputs, the shots' too, that this user may have opened."""
        own = [path for key in keys if key in self.inputs for path in self.state.files.get(key, [])]
        of_shots = [path for shot in self.state.shots for key in keys for path in shot.files.get(key, [])]
        return list(filter(self._may_open, [*own, *of_shots]))

    def _may_open(self, path: str) -> bool:
        return "\0" not in path and (not self.app.path_policy.is_remote or is_within(path, served_folder()))


def find_preset(app: AppState, name: str) -> Job | None:
    """A preset's options, or None if it cannot be read, or this user may not name it."""
    with suppress(UserError):
        if app.path_policy.allows_preset(name):
            return read_preset(name)[0]
    return None


def _check_count(count: int) -> None:
    if count > MAX_REPEAT:
        raise UserError(f"That is {count:,} videos, and {MAX_REPEAT:,} can be queued at once. Ask for fewer.")
