"""Retiming, cuts, and FFmpeg's interpolator."""

import gc
import os
import weakref
from fractions import Fraction
from itertools import count, islice
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.interpolation import STRIDES, Blend, moving_shapes, psnr_of_new_frames
from shared.finishing.cuts import is_cut
from shared.finishing.interpolation_filter import Minterpolate, has_minterpolate
from shared.finishing.retiming import retime, retimed_count
from shared.finishing.rife import Rife
from tools.random_rife import write_rife

NTSC = Fraction(30000, 1001)
RATES = st.sampled_from([8, 16, 24, 25, 32, 60, NTSC, Fraction(24000, 1001), 29.97]).map(Fraction)


def grey(level, shape=(32, 32)):
    return np.full((*shape, 3), level, np.uint8)


def scenery(seed, grain=16):
    coarse = np.random.default_rng(seed).integers(0, 256, (96 // grain, 256 // grain, 1), np.uint8)
    return np.asarray(Image.fromarray(coarse.repeat(3, 2)).resize((256, 96)))


def pan(picture, frames, speed=2):
    return [picture[:, speed * number : speed * number + 128] for number in range(frames)]


@pytest.fixture(scope="module")
def rife_file(tmp_path_factory):
    return write_rife(tmp_path_factory.mktemp("rife") / "rife.safetensors")


@pytest.fixture(params=["ffmpeg", "rife"])
def interpolator(request, rife_file):
    if request.param == "ffmpeg":
        assert has_minterpolate()
        return Minterpolate()
    return Rife(rife_file, torch.device("cpu"))


@pytest.mark.parametrize(
    ("frames", "source_fps", "output_fps", "expected"),
    [(81, 16, 32, 162), (80, 16, 24, 120), (81, 16, 24, 122), (80, 16, 60, 300), (300, NTSC, 2 * NTSC, 600)],
)
def test_the_number_of_frames(frames, source_fps, output_fps, expected):
    assert retimed_count(frames, source_fps, output_fps) == expected


@given(st.integers(0, 9), RATES, RATES, st.sets(st.integers(0, 9), max_size=3), st.sampled_from([Blend, Minterpolate]))
def test_each_frame_shows_its_own_moment(frames, source_fps, output_fps, cuts, kind):
    check_moments(frames, source_fps, output_fps, cuts, kind())


@pytest.mark.parametrize(
    ("source_fps", "output_fps"), [(16, 24), (16, 32), (16, 60), (NTSC, 60), (NTSC, 30), (60, 24), (24, 16), (60, 8)]
)
def test_ffmpeg_keeps_time_across_cuts(source_fps, output_fps):
    check_moments(10, Fraction(source_fps), Fraction(output_fps), {3, 4, 8}, Minterpolate())


def check_moments(frames, source_fps, output_fps, cuts, interpolator):
    """The clip brightens steadily, so a frame's level tells its moment."""
    source = [grey(60 + 20 * number) for number in range(frames)]
    output = list(retime(source, source_fps, output_fps, interpolator, cuts))
    assert len(output) == retimed_count(frames, source_fps, output_fps)
    assert 0 <= len(output) / output_fps - frames / source_fps < 1 / output_fps
    for number, frame in enumerate(output):
        whole, part = divmod(number * source_fps / output_fps, 1)
        if part == 0 or whole + 1 in cuts or whole + 1 == frames:
            assert frame is source[whole]
        else:
            assert np.abs(frame - float(60 + 20 * (whole + part))).max() <= 1


def test_one_filter_serves_clips_of_other_sizes_and_rates():
    interpolator = Minterpolate()
    for output_fps in (24, 24, 60):
        check_moments(4, Fraction(16), Fraction(output_fps), (), interpolator)
        assert len(list(retime([grey(9, (40, 50))] * 3, 16, 32, interpolator))) == 6


def test_cuts_are_never_blended(interpolator):
    # The first cut is plain to see. The second joins two views of one scene, so it has to be stated.
    source = [*pan(scenery(1), 2), *pan(scenery(2), 4)]
    output = list(retime(source, 16, 32, interpolator, cuts={4}))
    is_held = [output[2 * number + 1] is frame for number, frame in enumerate(source)]
    assert is_held == [False, True, False, True, False, True]
    assert all(frame is original for frame, original in zip(output[::2], source, strict=True))


@pytest.mark.parametrize("shape", [(1, 1), (9, 35), (66, 40)])
def test_any_size_works_and_the_source_is_not_written_to(interpolator, shape):
    source = [grey(100, shape), grey(110, shape)]
    for frame in source:
        frame.setflags(write=False)
    _, new, *_ = retime(source, 16, 32, interpolator)
    assert (new.shape, new.dtype, new.flags.c_contiguous) == ((*shape, 3), np.uint8, True)


def test_an_endless_source_is_read_as_needed_and_let_go(interpolator):
    references = []

    def endless():
        for number in count():
            frame = grey(100 + number)
            references.append(weakref.ref(frame))
            yield frame

    for number, _ in enumerate(islice(retime(endless(), 16, 32, interpolator), 16)):
        assert len(references) <= number // 2 + 3
        assert sum(reference() is not None for reference in references) <= 4


def test_a_clip_with_many_cuts_starts_one_filter():
    """A filter's memory is large, and is not freed until the garbage collector runs."""

    def graphs():
        return sum(type(thing) is av.filter.Graph for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = graphs()
        list(retime([grey(100 + number) for number in range(12)], 16, 24, Minterpolate(), cuts={3, 6, 9}))
        assert graphs() == before + 1
    finally:
        gc.enable()


@pytest.mark.parametrize("colour", [(200, 30, 90), (0, 0, 0), (255, 255, 255), (18, 18, 24), (0, 255, 0)])
def test_ffmpeg_keeps_colours(colour):
    frame = grey(colour)
    _, new, *_ = retime([frame, frame], 16, 32, Minterpolate())
    assert np.abs(new.astype(int) - frame).max() <= 1


def test_what_counts_as_a_cut():
    assert is_cut(scenery(1), scenery(2))
    assert is_cut(grey(0), grey(200))
    assert not is_cut(grey(0), grey(0))
    assert not is_cut(*pan(scenery(1), 2, speed=6))
    assert not is_cut(*pan(scenery(1, grain=1), 2))  # gravel
    assert not is_cut(scenery(1), (scenery(1) * 0.7).astype(np.uint8))  # a fade


@pytest.mark.parametrize("output_fps", STRIDES)
@pytest.mark.parametrize("name", ["ffmpeg", "rife"])
def test_moving_shapes_are_nearer_the_truth_than_blended_ones(name, output_fps):
    if name == "ffmpeg":
        interpolator = Minterpolate()
    elif file := os.environ.get("REELWRIGHT_TEST_RIFE"):
        interpolator = Rife(Path(file), torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    else:
        pytest.skip("needs trained weights: set REELWRIGHT_TEST_RIFE to a RIFE file")
    clips = moving_shapes(range(0, 48, 13))  # every colour, shape and direction
    assert psnr_of_new_frames(interpolator, clips, output_fps) > psnr_of_new_frames(Blend(), clips, output_fps) + 3
