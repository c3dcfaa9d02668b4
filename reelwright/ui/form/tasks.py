"""The tasks from which the form starts, and the models and inputs that suit each."""

from collections.abc import Collection
from dataclasses import dataclass

from models.family import Traits
from reelwright.ui.form.state import TaskName


@dataclass(frozen=True)
class FormTask:
    """One kind of video that a user may set out to make."""

    title: str
    description: str
    needs: tuple[str, ...]  # it takes at least one of these inputs
    optional: tuple[str, ...]
    favourites: tuple[str, ...]  # the presets and models to recommend, the best first

    @property
    def inputs(self) -> tuple[str, ...]:
        return *self.needs, *self.optional

    def suits(self, traits: Traits) -> bool:
        """Whether a model with these traits can do it."""
        if "driving_video" in traits.inputs:
            return "driving_video" in self.needs
        if not self.needs:
            return not traits.needs_first_frame
        return any(key in traits.inputs for key in self.needs)


_FROM_AN_IMAGE = ("lightning-i2v", "fastwan", "wan2.1-vace-1.3b")
TASKS: dict[TaskName, FormTask] = {
    "text": FormTask(
        "From text",
        "A video of what the prompt describes.",
        needs=(),
        optional=(),
        favourites=("lightning-t2v", "fastwan", "wan2.1-t2v-1.3b"),
    ),
    "photo": FormTask(
        "From a photo",
        "A photo starts to move. The prompt says how.",
        needs=("image", "end_image", "reference_images"),
        optional=(),
        favourites=_FROM_AN_IMAGE,
    ),
    "restyle": FormTask(
        "Restyle",
        "A video keeps its movement, and takes the look that the prompt describes.",
        needs=("video",),
        optional=(),
        favourites=("lightning-t2v", "wan2.1-t2v-1.3b"),
    ),
    "extend": FormTask(
        "Extend",
        "A video goes on from its last frames. The prompt says what happens next.",
        needs=("continue_from",),
        optional=("end_image",),
        favourites=_FROM_AN_IMAGE,
    ),
    "follow": FormTask(
        "Follow a video",
        "A new video follows the poses, depth or edges of yours, or a character moves as the person in it does.",
        needs=("control_video", "driving_video"),
        optional=("image", "control_mask", "reference_images"),
        favourites=("lightx2v-2.1-vace", "wan2.1-vace-1.3b"),
    ),
}


def task_for(inputs: Collection[str], traits: Traits | None, current: TaskName = "text") -> TaskName:
    """The task that these inputs imply, among those that suit the model. Without inputs, `current` stays if it can."""
    suited = [name for name, task in TASKS.items() if traits is None or task.suits(traits)]
    for name in reversed(suited):
        if any(key in inputs for key in TASKS[name].needs):
            return name
    return current if current in suited or not suited else suited[0]
