"""Sound that a model has made, as the bytes of a WAV file."""

import io
import wave

import numpy as np

_PEAK = 2**15 - 1


def wav_bytes(samples: np.ndarray, rate: int) -> bytes:
    """Takes samples [channels, length] in -1 to 1, and stores them in 16 bits. Louder ones are clipped."""
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setnchannels(len(samples))
        file.setsampwidth(2)
        file.setframerate(rate)
        file.writeframes((samples.T.clip(-1, 1) * _PEAK).round().astype(np.int16).tobytes())
    return buffer.getvalue()
