"""Encodes a track as AAC into a video that is being written."""

from fractions import Fraction

import av
import numpy as np
from av.container import OutputContainer

from shared.media.sound import read_track
from shared.media.sound_resampling import RATE
from shared.media.sound_track import Track

_BIT_RATE = 256_000


class SoundEncoder:
    """A video's sound stream. It follows the pictures as they are written, so it ends exactly where they do.

    The encoder's delay gives its first packet a negative time, which the mp4's edit list tells players to skip.
    """

    def __init__(self, container: OutputContainer, track: Track) -> None:
        self._container = container
        self._stream = container.add_stream("aac", rate=RATE, layout="stereo", bit_rate=_BIT_RATE)
        self._chunks = read_track(track)
        self._waiting = np.zeros((2, 0), np.float32)  # read, but not encoded yet
        self._position = 0

    def encode_until(self, seconds: Fraction) -> None:
        """Encodes the track up to this time. Past its end there is silence."""
        while (missing := round(seconds * RATE) - self._position) > 0:
            if not self._waiting.size:
                self._waiting = next(self._chunks, np.zeros((2, missing), np.float32))
            samples, self._waiting = self._waiting[:, :missing], self._waiting[:, missing:]
            frame = av.AudioFrame.from_ndarray(samples.copy(order="C"), format="fltp", layout="stereo")
            frame.sample_rate = RATE
            frame.time_base = Fraction(1, RATE)
            frame.pts = self._position
            self._container.mux(self._stream.encode(frame))
            self._position += frame.samples

    def flush(self) -> None:
        self._container.mux(self._stream.encode())

    def close(self) -> None:
        """Closes the file that is being read."""
        self._chunks.close()
