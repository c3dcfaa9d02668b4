"""The helper networks, which can be downloaded and removed by name like a model."""

from dataclasses import dataclass

from reelwright.catalogue.control_weights import BACKGROUND, BY_CONTROL
from reelwright.catalogue.finishing_weights import ESRGAN, RIFE
from reelwright.job.options import Job
from shared.weights.hub import HubSource


@dataclass(frozen=True)
class HelperNetwork:
    """A network that prepares a job's input, or finishes its video."""

    title: str
    job: Job  # options that ask for it
    sources: tuple[HubSource, ...]


def _extractor(control: str, title: str) -> HelperNetwork:
    return HelperNetwork(title, Job(control=control), tuple(each.source for each in BY_CONTROL[control]))


NETWORKS = {
    "rife": HelperNetwork("RIFE, for a higher frame rate", Job(output_fps=32, interpolator="rife"), (RIFE,)),
    "esrgan": HelperNetwork("Real-ESRGAN, for a larger picture", Job(output_size="2x2", upscaler="esrgan"), (ESRGAN,)),
    "pose": _extractor("pose", "DWPose, to follow a video's poses"),
    "depth": _extractor("depth", "Depth Anything V2, to follow a video's depth"),
    "edges": _extractor("edges", "A line drawer, to follow a video's edges"),
    "background": HelperNetwork(
        "BiRefNet, to remove a reference image's background", Job(remove_background="all"), (BACKGROUND.source,)
    ),
}
