"""Fetches and loads what draws each kind of control. Torch and onnxruntime are imported only if they run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from reelwright.catalogue.control_weights import Extractor, download_extractors
from reelwright.job.settings import Settings
from shared.control import pixels
from shared.control.dwpose import find_keypoints
from shared.control.onnx_network import OnnxNetwork, runs_on_card
from shared.control.skeleton import draw_skeletons
from shared.errors import UserError
from shared.monitor import Monitor
from shared.weights.hub import readable_size

Draw = Callable[[np.ndarray], np.ndarray]  # turns a frame of footage into a frame of the control video

_WITHOUT_NETWORK: dict[str, Draw] = {"grey": pixels.grey, "inpaint": pixels.blank}


def fetched(extractors: Sequence[Extractor], settings: Settings, monitor: Monitor) -> list[Path]:
    """The networks' files, which are downloaded if need be."""
    root = settings.downloads
    sources = [source for each in extractors if (source := each.download(settings)) and not source.is_on_disk(root)]
    if sources:
        size = readable_size(sum(source.bytes_to_fetch(root) for source in sources))
        monitor.notice(f'{sources[0].repo} needs a download of about {size} into "{root}".')
        with monitor.timed("download"):
            download_extractors(sources, root, monitor)
    return [each.file(settings) for each in extractors]


@contextmanager
def drawing(control: str, files: Sequence[Path], device: str, make_room: Callable[[], None]) -> Iterator[Draw]:
    """Yields the function that draws this kind of control. `make_room` is called before a network goes on a card."""
    if control in _WITHOUT_NETWORK:
        yield _WITHOUT_NETWORK[control]
    elif control == "pose":
        if runs_on_card(device):
            make_room()
        detector, estimator = (OnnxNetwork(file, device) for file in files)
        yield partial(_draw_pose, detector, estimator)
    else:
        if device != "cpu":
            make_room()
        with _torch_network(control, files[0], device) as draw:
            yield draw


def _draw_pose(detector: OnnxNetwork, estimator: OnnxNetwork, frame: np.ndarray) -> np.ndarray:
    height, width, _ = frame.shape
    return draw_skeletons(find_keypoints(frame, detector, estimator), (width, height))


@contextmanager
def _torch_network(control: str, file: Path, device: str) -> Iterator[Draw]:
    """Loads the network for depth or for edges, and frees its memory at the end."""
    import torch

    from shared.control.depth import DepthMaps
    from shared.control.edges import LineDrawings
    from shared.memory.device import recognising_oom, release

    try:
        with recognising_oom():
            network = DepthMaps(file.parent, device) if control == "depth" else LineDrawings(file, device)
            try:
                yield network
            finally:
                vars(network).clear()  # the caller still refers to it
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"The card ran out of memory while extracting {control}. Close other programs that use it, or choose a "
            "smaller size."
        ) from error
    finally:
        release(torch.device(device))
