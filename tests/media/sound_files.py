"""Writes sound files and videos with clicks at known times, and finds the clicks again."""

from fractions import Fraction

import av
import numpy as np

from shared.media.sound import read_track

RATE = 48_000
_CLICK_WIDTH = 0.001  # seconds; wide enough for a telephone's rate and for lossy codecs
_ENCODER_OPTIONS = {
    "aac": {"aac_coder": "fast"},
    "libopus": {"compression_level": "0"},
    "vorbis": {"strict": "experimental"},
}


def clicks(times, seconds, rate=RATE, channels=1):
    """Samples as [channels, samples], with a short burst of 1 kHz that peaks at each time."""
    away = np.arange(round(seconds * rate)) / rate - np.array(times)[:, None]
    bursts = 0.8 * np.exp(-((away / _CLICK_WIDTH) ** 2)) * np.cos(2 * np.pi * 1000 * away)
    return np.tile(bursts.sum(0), (channels, 1)).astype(np.float32)


def click_times(samples):
    """The time of each click's peak, in samples of 48 kHz."""
    loud = np.flatnonzero(samples[0] > 0.1)
    bursts = np.split(loud, np.flatnonzero(np.diff(loud) > RATE // 100) + 1) if loud.size else []
    return [burst[samples[0, burst].argmax()] / RATE for burst in bursts]


def heard(*track):
    return np.concatenate(list(read_track(track)), axis=1)


def played(path):
    """The samples of an mp4 that the writer made, and its streams' lengths, read without the project's own reader."""
    with av.open(str(path)) as container:
        streams = container.streams.video[0], container.streams.audio[0]
        assert [stream.start_time for stream in streams] == [0, 0]
        picture_seconds, sound_seconds = (float(stream.duration * stream.time_base) for stream in streams)
        frames = list(container.decode(audio=0))
    assert frames[0].pts == 0
    return np.concatenate([frame.to_ndarray() for frame in frames], axis=1), picture_seconds, sound_seconds


def add_sound(container, samples, codec, rate=RATE, layout="mono", start=0):
    """Adds a stream to a container, and returns a function that encodes the samples into its packets."""
    stream = container.add_stream(codec, rate=rate, layout=layout, options=_ENCODER_OPTIONS.get(codec, {}))

    def encode():
        for first in range(0, samples.shape[1], 1024):
            frame = av.AudioFrame.from_ndarray(samples[:, first : first + 1024].copy(), "fltp", layout)
            frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), round(start * rate) + first
            yield from stream.encode(frame)
        yield from stream.encode()

    return stream, encode


def sound_file(name, samples, codec, rate=RATE, layout="mono", options=None, cover=False):
    with av.open(name, "w", options=options) as container:
        _, encode = add_sound(container, samples, codec, rate, layout)
        if cover:
            picture = container.add_stream("png", width=16, height=16, pix_fmt="rgb24")
            picture.disposition = av.stream.Disposition.attached_pic
            container.mux(picture.encode(av.VideoFrame(16, 16, "rgb24")) + picture.encode())
        container.mux(list(encode()))
    return name


def video_with_sound(name, frames, rate, samples, codec="aac", first=0, sound_start=0, edit=iter):
    """Writes a video whose picture starts at frame `first` of its clock. `edit` may change or drop sound packets."""
    height, width = frames[0].shape[:2]
    with av.open(name, "w") as container:
        stream = container.add_stream("libx264", rate=rate, width=width, height=height)
        _, encode = add_sound(container, samples, codec, start=sound_start)
        packets = list(edit(list(encode())))
        for number, pixels in enumerate(frames, first):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = number, 1 / Fraction(rate)
            packets += stream.encode(frame)
        container.mux(sorted(packets + stream.encode(), key=lambda packet: packet.dts * packet.time_base))
    return name


def click_video(
    name, changes, count, rate=25, codec="aac", picture_start=0, sound_start=0, sound_seconds=None, edit=iter
):
    """A video that turns from black to white, or back, at each of the frames `changes`, with a click.

    Such a change survives any frame rate, where a flash of one frame could be dropped.
    The streams start at the given seconds.
    """
    first = round(picture_start * rate)
    times = [float((first + frame) / rate - sound_start) for frame in changes]
    samples = clicks(times, sound_seconds or float((first + count) / rate - sound_start))
    levels = [255 * (sum(change <= number for change in changes) % 2) for number in range(count)]
    frames = [np.full((32, 48, 3), level, np.uint8) for level in levels]
    return video_with_sound(name, frames, rate, samples, codec, first, sound_start, edit)


def change_times(frames, fps):
    """When the picture turns from dark to light, or back."""
    levels = np.array([frame.mean() for frame in frames])
    is_light = levels > (levels.min() + levels.max()) / 2
    return [float((frame + 1) / fps) for frame in np.flatnonzero(np.diff(is_light))]
