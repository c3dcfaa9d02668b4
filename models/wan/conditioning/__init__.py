"""How each Wan variant is conditioned on images and video. The denoising loop treats all kinds alike."""

from models.wan.animate.files import BASE, DISTILLED
from models.wan.conditioning.animate import Animated, AnimatedDistilled
from models.wan.conditioning.base import Conditioning
from models.wan.conditioning.first_frame import FirstFrame
from models.wan.conditioning.image import MaskedImages
from models.wan.conditioning.svi import Anchored
from models.wan.conditioning.vace import Vace

KINDS: dict[str, type[Conditioning]] = {
    "text": Conditioning,
    "image": MaskedImages,
    "first_frame": FirstFrame,
    "vace": Vace,
    "svi": Anchored,
    BASE: Animated,
    DISTILLED: AnimatedDistilled,
}
