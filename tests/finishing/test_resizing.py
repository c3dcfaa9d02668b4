from itertools import repeat

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from shared.finishing.resizing import enlarges, kept_share, needed_region, resize
from shared.finishing.tiles import SMALLEST_CORE, Tiling

sizes = st.tuples(st.integers(1, 200), st.integers(1, 200))


def noise(size):
    return np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)


@given(sizes, sizes)
def test_the_size_is_exact_and_depends_only_on_the_needed_region(source, size):
    frame = noise(source)
    region = needed_region(source, size).slices
    masked = np.zeros_like(frame)
    masked[region] = frame[region]
    whole, part = resize([frame, masked], size)
    assert whole.shape == (size[1], size[0], 3) and whole.dtype == np.uint8
    assert np.array_equal(whole, part)


@pytest.mark.parametrize("size", [(108, 192), (192, 108), (300, 100), (50, 50)])
def test_a_centred_disc_stays_round_and_centred(size):
    y, x = np.mgrid[:60, :104]
    disc = (np.hypot(x - 51.5, y - 29.5) < 12).astype(np.uint8) * 255
    (result,) = resize([np.dstack([disc] * 3)], size)
    rows, columns = np.nonzero(result[..., 0] > 127)
    assert (columns.mean(), rows.mean()) == pytest.approx(((size[0] - 1) / 2, (size[1] - 1) / 2), abs=0.05)
    assert columns.std() == pytest.approx(rows.std(), rel=0.02)
    assert columns.std() == pytest.approx(6 * max(size[0] / 104, size[1] / 60), rel=0.03)


@pytest.mark.parametrize("size", [(150, 385), (900, 300)])
def test_the_bands_leave_no_seam(size, monkeypatch):
    frame = noise((333, 517))
    soft = frame // 2 + 64  # never clips, so the order of the axes changes only the two roundings
    banded, soft_banded = (result.astype(int) for result in resize([frame, soft], size))
    assert np.abs(soft_banded - ImageOps.fit(Image.fromarray(soft), size, Image.Resampling.LANCZOS)).max() <= 2
    monkeypatch.setattr("shared.finishing.resizing._BAND_ROWS", size[1])
    assert np.abs(banded - next(resize([frame], size))).max() <= 1


def test_frames_stream_and_one_of_the_right_size_is_untouched():
    frame = noise((8, 6))
    assert next(resize(repeat(frame), (8, 6))) is frame


def test_what_a_size_does_to_the_picture():
    assert enlarges((832, 480), (480, 832)) and enlarges((832, 480), (834, 100))
    assert not enlarges((832, 480), (832, 480)) and not enlarges((832, 480), (480, 480))
    assert kept_share((832, 480), (1080, 1920)) == pytest.approx(270 / 832)
    assert kept_share((832, 480), (1664, 960)) == 1


@given(sizes, sizes, st.integers(0, 40), st.sampled_from([1, 2, 16]), st.integers(-5, 30_000))
def test_tiles_cover_the_region_once_with_their_context(source, size, context, multiple, most_pixels):
    region = needed_region(source, size)
    covered = np.zeros(source[::-1], int)
    for tile in Tiling(context, multiple).split(source, region, most_pixels):
        core, window = tile
        covered[core.slices] += 1
        assert tile.pixels <= most_pixels or max(core.size) <= SMALLEST_CORE
        assert window.left % multiple == window.top % multiple == 0
        assert 0 <= window.left <= max(core.left - context, 0) and 0 <= window.top <= max(core.top - context, 0)
        assert min(core.right + context, source[0]) <= window.right <= source[0]
        assert min(core.bottom + context, source[1]) <= window.bottom <= source[1]
    covered[region.slices] -= 1
    assert not covered.any()
