"""Small networks with the inputs and outputs of the real ones, and seeded outputs for the recorded comparisons."""

import numpy as np
import onnx
import torch
from onnx import numpy_helper, parser

DETECTOR_SIZE = (640, 640)
ESTIMATOR_SIZE = (288, 384)
FRAME_SIZES = [(832, 480), (480, 832), (1280, 720), (333, 517)]


class Recorded:
    """Gives these outputs in turn, in place of an `OnnxNetwork`, and keeps the pixels that it is shown."""

    def __init__(self, size, outputs):
        self.size = size
        self.shown = []
        self._outputs = iter(outputs)

    def __call__(self, pixels):
        self.shown.append(pixels)
        return next(self._outputs)


def predictions(seed):
    """YOLOX's 8400 rows. Three clusters of neighbouring cells claim objects, some of them of another class."""
    random = np.random.RandomState(seed)
    rows = np.zeros((8400, 85), np.float32)
    rows[:, :2] = random.rand(8400, 2)
    rows[:, 2:4] = random.uniform(1.5, 2.5, (8400, 2))
    rows[:, 4:7] = random.uniform(0, 0.5, (8400, 3))
    for first, last in ((0, 3000), (6400, 7200), (8000, 8200)):  # one on each grid
        cell = random.randint(first, last)
        rows[cell : cell + 4, 4:7] = random.uniform(0.45, 1, (4, 3))
    return rows


def point_scores(seed):
    """DWPose's scores of each point's column and row, for one person after another."""
    random = np.random.RandomState(seed)
    while True:
        heights = random.uniform(0.05, 1, (2, 133, 1))
        yield [
            (random.rand(133, 2 * side) * height).astype(np.float32)
            for side, height in zip(ESTIMATOR_SIZE, heights, strict=True)
        ]


def waves(size):
    """A smooth frame whose three channels differ, so that a shift or a swap of channels shows."""
    y, x = np.mgrid[: size[1], : size[0]]
    channels = np.sin(x / 23), np.cos(y / 17), np.sin((x + y) / 41)
    return (127 + 120 * np.stack(channels, -1)).astype(np.uint8)


def figures(seed, size):
    """Keypoints of two people, anywhere in the frame and a little outside it. About a fifth are not seen."""
    random = np.random.RandomState(seed)
    centres = random.uniform(0.25, 0.75, (2, 1, 2))
    places = (centres + random.uniform(-0.3, 0.3, (2, 133, 2))) * size
    return np.concatenate([places, random.uniform(0.15, 1, (2, 133, 1))], -1)


def line_drawing_weights():
    """Random tensors under the names and at the shapes of Informative Drawings' generator."""
    shapes = {"model0.1": (64, 3, 7, 7), "model1.0": (128, 64, 3, 3), "model1.3": (256, 128, 3, 3)}
    shapes |= {f"model2.{block}.conv_block.{layer}": (256, 256, 3, 3) for block in range(3) for layer in (1, 5)}
    shapes |= {"model3.0": (256, 128, 3, 3), "model3.3": (128, 64, 3, 3), "model4.1": (1, 64, 7, 7)}
    random = np.random.RandomState(0)
    tensors = {}
    for name, shape in shapes.items():
        outputs = shape[1] if name.startswith("model3") else shape[0]  # those are transposed convolutions
        tensors[f"{name}.weight"] = torch.tensor(random.uniform(-0.04, 0.04, shape), dtype=torch.float32)
        tensors[f"{name}.bias"] = torch.tensor(random.uniform(-0.1, 0.1, outputs), dtype=torch.float32)
    return tensors


def write_pose_networks(folder):
    """A detector that finds nobody, and an estimator that finds the same figure in any frame that is not dark."""
    _write_onnx(
        folder / "yolox_l.onnx",
        "(float[1, 3, 64, 64] x) => (float[1, 84, 85] y) { y = Identity(rows) }",
        rows=np.zeros((1, 84, 85)),
    )
    bins = np.random.RandomState(0).randint(16, 48, (2, 1, 133))
    _write_onnx(
        folder / "dw-ll_ucoco_384.onnx",
        """(float[1, 3, 32, 32] x) => (float[1, 133, 64] across, float[1, 133, 64] down) {
            brightest = ReduceMax<keepdims = 0>(x)
            across = Mul(columns, brightest)
            down = Mul(rows, brightest)
        }""",
        columns=np.eye(64)[bins[0]],
        rows=np.eye(64)[bins[1]],
    )


def write_background_network(folder):
    """It takes what is red for the subject."""
    _write_onnx(
        folder / "BiRefNet_lite-ONNX" / "onnx" / "model.onnx",
        "(float[1, 3, H, W] x) => (float[1, 1, H, W] y) { y = Conv(x, redness) }",
        redness=np.reshape([100, 0, 0], (1, 3, 1, 1)),
    )


def write_depth_network(folder):
    from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation, Dinov2Config

    backbone = Dinov2Config(
        hidden_size=8,
        num_hidden_layers=4,
        num_attention_heads=1,
        image_size=518,
        out_indices=[1, 2, 3, 4],
        reshape_hidden_states=False,
    )
    config = DepthAnythingConfig(
        backbone_config=backbone,
        reassemble_hidden_size=8,
        neck_hidden_sizes=[4, 4, 4, 4],
        fusion_hidden_size=4,
        head_hidden_size=4,
        initializer_range=0.3,
    )
    network = DepthAnythingForDepthEstimation(config).eval()
    network.head.conv3.bias.data.fill_(10)  # or the last ReLU may leave nothing
    network.save_pretrained(folder / "Depth-Anything-V2-Small-hf")
    return network


def _write_onnx(file, graph, **constants):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> network {graph}')
    for name, values in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values, np.float32), name))
    file.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, file)
