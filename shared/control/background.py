"""Cuts the subject out of a picture with BiRefNet, and puts it on white, as VACE takes its reference images."""

import numpy as np
from PIL import Image

from shared.control.onnx_network import OnnxNetwork
from shared.control.pixels import standardised

INPUT_SIZE = (1024, 1024)  # at which the network was trained


def without_background(picture: Image.Image, network: OnnxNetwork) -> Image.Image | None:
    """The picture with white in place of its background. None if the network takes all of it for background."""
    squashed = np.asarray(picture.resize(network.size, Image.Resampling.LANCZOS))
    logits = network(standardised(squashed))[0][0]
    if logits.max() <= 0:
        return None
    opacity = (1 + np.tanh(logits / 2)) / 2  # the sigmoid, in a form that cannot overflow
    matte = Image.fromarray(np.rint(255 * opacity).astype(np.uint8)).resize(picture.size, Image.Resampling.BILINEAR)
    return Image.composite(picture, Image.new("RGB", picture.size, "white"), matte)
