"""Keypoints, skeletons, depth, edges, grey and masks, against their authors' recorded outputs and plain formulas."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from shared.control import pixels
from shared.control.depth import DepthMaps
from shared.control.dwpose import find_keypoints
from shared.control.edges import LineDrawings
from shared.control.skeleton import draw_skeletons
from shared.errors import UserError
from tests.control import stand_ins
from tests.control.stand_ins import Recorded, waves
from tests.measures import DATA

THEIRS = np.load(DATA / "golden" / "control.npz")
CANVAS = (1024, 1024)  # at this size nothing is scaled
# OpenPose's joints as COCO-WholeBody points, its limbs, and its colours in RGB.
POINTS = [0, None, 6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15, 2, 1, 4, 3]
LIMBS = "1-2 1-5 2-3 3-4 5-6 6-7 1-8 8-9 9-10 1-11 11-12 12-13 1-0 0-14 14-16 0-15 15-17"
COLOURS = [
    *((255, 0, 0), (255, 85, 0), (255, 170, 0), (255, 255, 0), (170, 255, 0), (85, 255, 0)),
    *((0, 255, 0), (0, 255, 85), (0, 255, 170), (0, 255, 255), (0, 170, 255), (0, 85, 255)),
    *((0, 0, 255), (85, 0, 255), (170, 0, 255), (255, 0, 255), (255, 0, 170), (255, 0, 85)),
]
JOINTS = np.array([
    (500, 150), (500, 300), (400, 300), (300, 400), (200, 400), (600, 300), (700, 400), (800, 300), (440, 600),
    (400, 760), (400, 900), (560, 600), (600, 760), (640, 900), (460, 100), (540, 100), (400, 120), (600, 120),
])  # fmt: skip


def standing(score=1.0):
    person = np.zeros((133, 3))
    for point, place in zip(POINTS, JOINTS, strict=True):
        if point is not None:
            person[point] = (*place, score)
    return person


@pytest.mark.parametrize("seed", range(4))
def test_keypoints_are_those_of_dwposes_own_code_on_the_same_network_outputs(seed):
    rows = stand_ins.predictions(seed) * (seed != 3)  # in the last frame nobody is found
    detector = Recorded(stand_ins.DETECTOR_SIZE, [[rows]])
    estimator = Recorded(stand_ins.ESTIMATOR_SIZE, stand_ins.point_scores(seed))
    people = find_keypoints(waves(stand_ins.FRAME_SIZES[seed]), detector, estimator)
    np.testing.assert_allclose(people[:, ::4], THEIRS[f"keypoints{seed}"], atol=1e-3)
    # The networks are also shown the same pixels, but for the rounding of another library's scaling.
    np.testing.assert_allclose(detector.shown[0][7::32, 7::32].astype(int), THEIRS[f"letterbox{seed}"], atol=2)
    assert np.abs(estimator.shown[0][7::24, 7::24] - THEIRS[f"crop{seed}"]).mean() < 0.02


def test_each_joint_and_limb_has_its_colour_with_red_and_blue_swapped():
    frame = draw_skeletons(standing()[None], CANVAS)
    for (x, y), colour in zip(JOINTS, COLOURS, strict=True):
        assert tuple(frame[y, x]) == colour[::-1]
    for limb, colour in zip(LIMBS.split(), COLOURS, strict=False):
        x, y = JOINTS[list(map(int, limb.split("-")))].sum(0) // 2
        assert tuple(frame[y, x]) == tuple(round(0.6 * value) for value in colour[::-1])
    assert len(np.unique(frame @ [1, 256, 65536])) == 1 + 18 + 17  # nothing is antialiased


def test_a_limb_is_an_ellipse_and_a_joint_a_disc_of_radius_4():
    frame = draw_skeletons(standing()[None], CANVAS)
    forearm = frame[390:411].any(-1)  # it is level, from 200 to 300
    assert [forearm[:, x].sum() for x in (250, 285)] == [9, 7]
    y, x = np.mgrid[-6:7, -6:7]
    assert np.array_equal((frame[394:407, 194:207] == COLOURS[4][::-1]).all(-1), x**2 + y**2 <= 16)


def test_the_face_is_white_dots_and_hands_feet_and_doubtful_points_are_not_drawn():
    person = standing(score=0.3)
    person[17:] = (700, 700, 1)
    person[23:91] = (100, 100, 1)
    frame = draw_skeletons(person[None], CANVAS)
    y, x = np.mgrid[:1024, :1024] - 100
    assert np.array_equal(frame, pixels.as_rgb(255 * (x**2 + y**2 <= 9)))


def test_skeletons_are_those_of_vaces_own_code_but_for_the_outline_of_limbs():
    ours, theirs = draw_skeletons(stand_ins.figures(0, CANVAS), CANVAS), THEIRS["skeletons"]
    drawn = ours.any(-1) | theirs.any(-1)
    assert (ours != theirs).any(-1).sum() / drawn.sum() < 0.035


@pytest.mark.parametrize("size", [(832, 480), (480, 832), (1920, 1088)])
def test_a_skeleton_stays_in_place_at_any_size(size):
    scale = np.array(size) / 1024
    frame = draw_skeletons(standing()[None] * (*scale, 1), size)
    x, y = (JOINTS[10] * scale).astype(int)
    assert frame.shape == (size[1], size[0], 3)
    np.testing.assert_allclose(frame[y, x].astype(int), COLOURS[10][::-1], atol=60)


def test_edges_and_grey_are_those_of_vaces_own_code():
    torch.save(stand_ins.line_drawing_weights(), "lines.pth")
    frame = waves((48, 32))
    for ours, name in ((LineDrawings(Path("lines.pth"), "cpu")(frame), "edges"), (pixels.grey(frame), "grey")):
        np.testing.assert_allclose(ours.astype(int), pixels.as_rgb(THEIRS[name]), atol=1)


def test_depth_is_that_of_transformers_pipeline_stretched_so_that_near_is_white(tmp_path):
    from transformers import DPTImageProcessorPil

    network, frame = stand_ins.write_depth_network(tmp_path), waves((48, 32))
    imagenet = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    processor = DPTImageProcessorPil(size={"height": 518, "width": 784}, **imagenet)
    with torch.no_grad():
        nearness = network(**processor(frame, return_tensors="pt")).predicted_depth
    nearness = torch.nn.functional.interpolate(nearness[None], (32, 48), mode="bilinear", align_corners=True)[0, 0]
    expected = 255 * (nearness - nearness.min()) / (nearness.max() - nearness.min())
    ours = DepthMaps(tmp_path / "Depth-Anything-V2-Small-hf", "cpu")(frame)
    np.testing.assert_allclose(ours[..., 0], expected, atol=1.5)
    assert (ours.min(), ours.max()) == (0, 255)


def test_another_network_under_the_same_name_is_refused():
    torch.save({"conv.weight": torch.zeros(1)}, "lines.pth")
    with pytest.raises(UserError, match="not the line-drawing network"):
        LineDrawings(Path("lines.pth"), "cpu")


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12)), st.integers(0, 14))
def test_a_mask_grows_and_shrinks_by_a_circle(mask, radius):
    places = np.argwhere(np.ones_like(mask))
    is_near = ((places[:, None] - places) ** 2).sum(-1) <= radius**2
    assert np.array_equal(pixels.grown(mask, radius).ravel(), (is_near & mask.ravel()).any(1))
    assert np.array_equal(pixels.grown(mask, -radius).ravel(), (~is_near | mask.ravel()).all(1))
