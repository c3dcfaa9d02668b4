"""Finds people's keypoints with DWPose: YOLOX finds each person's box, and a second network the points within it."""

import numpy as np
from PIL import Image

from shared.control.onnx_network import OnnxNetwork
from shared.control.pixels import standardised

_STRIDES = (8, 16, 32)  # of YOLOX's three grids, in pixels
_LETTERBOX = (114, 114, 114)
_LEAST_SCORE = 0.3
_MOST_OVERLAP = 0.45  # of two boxes that count as two people
_MARGIN = 1.25  # a crop is this much larger than its box
_BINS_PER_PIXEL = 2


def find_keypoints(frame: np.ndarray, detector: OnnxNetwork, estimator: OnnxNetwork) -> np.ndarray:
    """[people, 133, 3]: the x and y in the frame's pixels, and the score, of each COCO-WholeBody point.

    If the detector sees nobody, as with some drawn characters, the whole frame is taken for one person.
    """
    picture = Image.fromarray(frame[..., ::-1])  # both networks get BGR, as in VACE's preprocessor
    letterboxed, scale = _letterboxed(picture, detector.size)
    [predictions] = detector(letterboxed)
    boxes = decode_boxes(predictions, detector.size, scale)
    people = []
    for box in boxes if len(boxes) else [np.array([0, 0, *picture.size])]:
        corner, step = crop_around(box, estimator.size)
        x_scores, y_scores = estimator(standardised(_cropped(picture, corner, step, estimator.size)))
        people.append(decode_keypoints(x_scores, y_scores, corner, step))
    return np.stack(people)


def decode_boxes(predictions: np.ndarray, input_size: tuple[int, int], scale: float) -> np.ndarray:
    """The people's boxes as [left, top, right, bottom], the surest first, in a picture that was scaled by `scale`.

    YOLOX predicts a row for each cell of its grids: the centre's offset and the logarithm of the size, both in cells,
    then the score of there being an object, and that of each class. The first class is "person".
    """
    width, height = input_size
    grids = [np.mgrid[: height // stride, : width // stride][::-1].reshape(2, -1).T for stride in _STRIDES]
    strides = np.repeat(_STRIDES, [len(grid) for grid in grids])[:, None]
    scores = predictions[:, 4] * predictions[:, 5]
    likely = [row for row in np.argsort(-scores) if scores[row] > _LEAST_SCORE]
    centres = (predictions[likely, :2] + np.concatenate(grids)[likely]) * strides[likely]
    sizes = np.exp(predictions[likely, 2:4]) * strides[likely]
    boxes = np.hstack([centres - sizes / 2, centres + sizes / 2]) / scale

    kept: list[np.ndarray] = []
    for box in boxes:
        if all(_overlap(box, surer) <= _MOST_OVERLAP for surer in kept):
            kept.append(box)
    return np.array(kept).reshape(-1, 4)


def crop_around(box: np.ndarray, input_size: tuple[int, int]) -> tuple[np.ndarray, float]:
    """The crop that shows a box to the pose network: its top left corner, and the picture's pixels to one of its."""
    step = float(max(_MARGIN * (box[2:] - box[:2]) / input_size))
    return (box[:2] + box[2:] - step * np.array(input_size)) / 2, step


def decode_keypoints(x_scores: np.ndarray, y_scores: np.ndarray, corner: np.ndarray, step: float) -> np.ndarray:
    """[points, 3]: each point's x and y in the picture, and its score.

    The network scores each point's column and its row apart, in bins of half a pixel of the crop (SimCC).
    """
    bins = np.column_stack([x_scores.argmax(1), y_scores.argmax(1)])
    scores = np.minimum(x_scores.max(1), y_scores.max(1))
    return np.column_stack([corner + step * bins / _BINS_PER_PIXEL, scores])


def _overlap(box: np.ndarray, other: np.ndarray) -> float:
    """The intersection of two boxes over their union. Both edges of a box count as inside it."""
    shared = np.prod((np.minimum(box[2:], other[2:]) - np.maximum(box[:2], other[:2]) + 1).clip(min=0))
    areas = np.prod(box[2:] - box[:2] + 1) + np.prod(other[2:] - other[:2] + 1)
    return float(shared / (areas - shared))


def _letterboxed(picture: Image.Image, size: tuple[int, int]) -> tuple[np.ndarray, float]:
    """The picture scaled into the top left of a grey canvas, and the scale."""
    scale = min(size[0] / picture.width, size[1] / picture.height)
    scaled = max(int(picture.width * scale), 1), max(int(picture.height * scale), 1)
    canvas = Image.new("RGB", size, _LETTERBOX)
    canvas.paste(picture.resize(scaled, Image.Resampling.BILINEAR))
    return np.asarray(canvas), scale


def _cropped(picture: Image.Image, corner: np.ndarray, step: float, size: tuple[int, int]) -> np.ndarray:
    """The crop's pixels, black outside the picture."""
    left, top = corner + (1 - step) / 2  # Pillow counts from a pixel's edge, and keypoints from its centre
    matrix = (step, 0, left, 0, step, top)
    return np.asarray(picture.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR))
