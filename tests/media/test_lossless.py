"""Frames on disk come back exactly, or the file says that it is damaged."""

import numpy as np
import pytest

from shared.media.lossless import DamagedFramesError, LosslessFrames, lossless_writer


def noise(count, width, height):
    return np.random.default_rng(0).integers(0, 256, (count, height, width, 3), np.uint8)


def store(path, frames):
    with lossless_writer(path, (frames.shape[2], frames.shape[1])) as write:
        for frame in frames:
            write(frame)


@pytest.mark.parametrize("size", [(64, 48), (33, 17), (2, 2), (1080, 130)])
def test_frames_come_back_exactly(tmp_path, size):
    frames = noise(5, *size)
    frames[1] = 0
    frames[2] = 255
    store(tmp_path / "shot 1 (é).mov", frames)
    stored = LosslessFrames(tmp_path / "shot 1 (é).mov")
    assert (stored.size, stored.count) == (size, 5)
    assert np.array_equal(list(stored.frames()), frames)
    assert np.array_equal(list(stored.frames(3)), frames[3:])
    assert list(stored.frames(5)) == []


def test_a_view_of_another_layout_is_stored_as_it_reads(tmp_path):
    frames = noise(2, 3, 16).repeat(8, axis=3).transpose(0, 1, 3, 2)[:, ::-1]
    store(tmp_path / "frames.mov", frames)
    assert np.array_equal(list(LosslessFrames(tmp_path / "frames.mov").frames()), frames)


def test_a_frame_of_another_size_is_refused_and_leaves_no_file(tmp_path):
    with pytest.raises(ValueError, match="16x16"), lossless_writer(tmp_path / "frames.mov", (16, 16)) as write:
        write(noise(1, 32, 16)[0])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("kept", [None, 0, 0.5, 0.99])
def test_a_file_that_is_missing_or_cut_short_is_reported(tmp_path, kept):
    path = tmp_path / "frames.mov"
    if kept is not None:
        store(path, noise(5, 64, 48))
        path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(DamagedFramesError, match=r"frames\.mov"):
        list(LosslessFrames(path).frames())
