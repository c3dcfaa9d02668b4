"""Shows the user how denoising is going: the count of steps, and previews."""

from torch import Tensor

from reelwright.plan.schedule import Window
from reelwright.render.encoders import Encoders
from shared.media.preview import picture
from shared.monitor import Monitor


class Progress:
    """One job's progress through the steps of all its windows."""

    def __init__(self, windows: int, steps: range, monitor: Monitor) -> None:
        """`steps` are those that each window takes."""
        self._windows = windows
        self._steps = steps
        self._monitor = monitor
        self._colour_map: Tensor | None = None

    def prepare_previews(self, encoders: Encoders) -> None:
        """Gets the colour map, if anyone wants previews. That may run the VAE, so it cannot wait for a step."""
        if self._monitor.on_preview and self._colour_map is None:
            self._colour_map = encoders.colour_map()

    def preview(self, estimate: Tensor) -> None:
        if self._monitor.on_preview and self._colour_map is not None:
            self._monitor.on_preview(picture(estimate, self._colour_map))

    def report(self, window: Window, next_step: int) -> None:
        done = window.index * len(self._steps) + next_step - self._steps.start
        self._monitor.progress("denoise", done, self._windows * len(self._steps))
