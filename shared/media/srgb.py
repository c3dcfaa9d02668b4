"""Brings a picture of any mode, depth and colour space to 8-bit sRGB, over white where it is transparent."""

import io
import struct
from contextlib import suppress

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc, VideoReformatter
from PIL import Image, ImageCms

from shared.media.ffmpeg_options import EXACT_ROUNDING

BACKGROUND = "white"
_UNSPECIFIED = 2  # H.273's code for an untagged matrix, primaries or transfer curve
_HDR = (ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084)  # HLG and PQ
# The red, green and blue of each wide gamut, as XYZ under D50.
_WIDE_GAMUTS: dict[int, list[tuple[float, float, float]]] = {
    ColorPrimaries.SMPTE432: [(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)],  # P3
    ColorPrimaries.BT2020: [(0.6735, 0.2790, -0.0019), (0.1657, 0.6753, 0.0300), (0.1250, 0.0456, 0.7969)],
}


def flattened(image: Image.Image, profile: bytes | None = None) -> Image.Image:
    """The image as plain sRGB over the background, with no metadata left that could rotate or recolour it again."""
    image = _to_eight_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    flat = Image.new("RGB", image.size, BACKGROUND)
    flat.paste(_by_profile(image, profile), mask=alpha)
    return flat


def from_frame(frame: av.VideoFrame, converter: VideoReformatter) -> Image.Image:
    """A decoded frame as RGBA, by its matrix and range. HDR is mapped to BT.709.

    Use one `converter` for all frames of a video: its table for HDR takes seconds to make.
    """
    # Players take untagged HD for BT.709, and FFmpeg would take it for BT.601.
    is_untagged_hd = frame.colorspace == _UNSPECIFIED and (frame.width >= 1280 or frame.height > 576)
    is_hdr = frame.color_trc in _HDR
    converted = converter.reformat(
        frame,
        format="rgba",
        src_colorspace=Colorspace.ITU709 if is_untagged_hd else None,
        interpolation=EXACT_ROUNDING,
        dst_color_trc=ColorTrc.BT709 if is_hdr else None,
        dst_color_primaries=ColorPrimaries.BT709 if is_hdr else None,
    )
    return Image.fromarray(converted.to_ndarray())


def flattened_by_tags(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """`flattened` for a photo that states its colours as a video does, by H.273's codes."""
    if transfer in _HDR:
        frame = av.VideoFrame.from_ndarray(np.asarray(_to_eight_bits(image).convert("RGBA")), format="rgba")
        frame.color_primaries = primaries
        frame.color_trc = transfer
        image = from_frame(frame, VideoReformatter())
    return flattened(image, gamut_profile(primaries, transfer))


def gamut_profile(primaries: int, transfer: int) -> bytes | None:
    """An ICC profile for a wide gamut that is not HDR. FFmpeg could convert it too, but takes seconds to prepare."""
    if primaries not in _WIDE_GAMUTS or transfer in _HDR:
        return None
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, colour in zip((b"rXYZ", b"gXYZ", b"bXYZ"), _WIDE_GAMUTS[primaries], strict=True):
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in colour))
    return bytes(profile)


def _by_profile(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA")
    image = image.convert({"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB"))
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers too ignore a profile that is damaged or for another mode
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit and floating-point greyscale to 8 bits. Pillow's own conversion would clip it."""
    if image.mode[0] not in "IF":
        return image
    values = np.asarray(image, np.float32)
    levels = values * (255 if image.mode == "F" else 255 / 65535)
    grey = Image.fromarray(np.nan_to_num(levels).round().clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:  # the one value that a PNG declares transparent
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey
