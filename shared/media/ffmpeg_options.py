"""Options that PyAV needs wherever it converts a picture or opens a file."""

from typing import Any

import av
from av.video.reformatter import Interpolation

# Without these flags FFmpeg truncates, and colours darken with every conversion.
EXACT_ROUNDING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
# Old cameras and editors write tags that are not UTF-8. PyAV 18 needs this option to accept them, and 19 does not.
ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
