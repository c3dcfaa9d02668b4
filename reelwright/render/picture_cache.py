"""Keeps the encodings of the last few input pictures, since a batch often gives one photo to many seeds and prompts."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence

from PIL.Image import Image
from torch import Tensor

ENTRIES = 4  # each is 8 MB for a clip of 832x480x81
MOST_PICTURES = 2  # a first and a last frame


class PictureCache:
    """Encodings in RAM. The least recently used is dropped."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Tensor] = OrderedDict()

    def get(self, key: Hashable, encode: Callable[[], Tensor]) -> Tensor:
        """A copy of the encoding under this key, which `encode` makes if there is none."""
        if key not in self._entries:
            self._entries[key] = encode()
        self._entries.move_to_end(key)
        if len(self._entries) > ENTRIES:
            self._entries.popitem(last=False)
        return self._entries[key].clone()


def clip_contents(video: Iterable[Tensor]) -> Hashable | None:
    """A key for the pixels of a clip that holds only a picture or two, and perhaps one blank frame many times over.

    None for any other clip: its frames rarely come again, and are slow to hash.
    """
    if not isinstance(video, Sequence):
        return None
    distinct = {id(frame): frame for frame in video}
    if len(distinct) > MOST_PICTURES + 1:
        return None
    digests = {
        address: (frame.shape, hashlib.sha256(frame.contiguous().numpy()).digest())
        for address, frame in distinct.items()
    }
    return tuple(digests[id(frame)] for frame in video)


def image_contents(images: Sequence[Image]) -> Hashable:
    """A key for the images' pixels."""
    return tuple((image.mode, image.size, hashlib.sha256(image.tobytes()).digest()) for image in images)
