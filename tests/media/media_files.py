"""Writes images and videos from known pixels."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange

from shared.media.ffmpeg_options import EXACT_ROUNDING

RED, TEAL, WHITE = (220, 30, 40), (20, 160, 150), (255, 255, 255)
X265 = "log-level=none:cutree=0"  # on pictures this small, cutree writes past its buffers
_BEST = {
    "libx264": {"crf": "4"},
    "libx264rgb": {"crf": "4"},
    "libx265": {"crf": "4", "preset": "ultrafast", "x265-params": X265},
    "libvpx": {"crf": "4", "b": "4M", "auto-alt-ref": "0"},
    "libvpx-vp9": {"crf": "4", "b": "0"},
    "libsvtav1": {"crf": "4", "preset": "12"},
}


def saved(image, name, **options):
    image.save(name, **options)
    return name


def close(pixel, colour, within=3):
    return np.abs(np.asarray(pixel, int) - colour).max() <= within


def marked(width=96, height=64):
    """Teal, with the top left quarter red."""
    pixels = np.full((height, width, 3), TEAL, np.uint8)
    pixels[: height // 2, : width // 2] = RED
    return pixels


def red_corner(pixels):
    corners = {"top left": (4, 4), "top right": (4, -4), "bottom left": (-4, 4), "bottom right": (-4, -4)}
    return [name for name, place in corners.items() if close(np.asarray(pixels)[place], RED, 12)]


def numbered(count):
    return [np.full((32, 48, 3), 6 * index, np.uint8) for index in range(count)]


def numbers(frames):
    return [round(frame.mean() / 6) for frame in frames]


def add_stream(container, frames, codec="libx264", pix_fmt="yuv420p", rate=25, full=False, options=None, **settings):
    """Adds a stream to a container, and returns a function that encodes the RGB or RGBA frames into its packets."""
    stream = container.add_stream(codec, rate=rate, options=_BEST.get(codec, {}) | (options or {}))
    context = stream.codec_context
    context.height, context.width = frames[0].shape[:2]
    context.pix_fmt = pix_fmt
    context.qmin, context.qmax = (context.qmin, context.qmax) if codec in _BEST else (1, 2)
    levels = ColorRange.JPEG if full else ColorRange.MPEG
    if pix_fmt.startswith("yuv"):
        context.color_range = levels
    for key, value in settings.items():
        setattr(context, key, value)

    def encode():
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgba" if pixels.shape[2] == 4 else "rgb24")
            frame = frame.reformat(format=pix_fmt, dst_color_range=levels, interpolation=EXACT_ROUNDING)
            frame.pts, frame.time_base = number, Fraction(1, rate)
            yield from stream.encode(frame)
        yield from stream.encode()

    return stream, encode


def encoded(name, frames, *arguments, edit=iter, **settings):
    """Writes a video with one stream. `edit` may change or drop its packets."""
    with av.open(name, "w") as container:
        _, encode = add_stream(container, frames, *arguments, **settings)
        for packet in edit(list(encode())):
            container.mux(packet)
    return name


def box(kind, *parts):
    """A box of an MP4 or a HEIF file."""
    body = b"".join(parts)
    return struct.pack(">I4s", 8 + len(body), kind) + body


def _full_box(kind, *parts, version=0):
    return box(kind, bytes([version, 0, 0, 0]), *parts)


def _hevc(pixels, pix_fmt):
    """One picture's decoder configuration and data."""
    encoded("tile.mp4", [pixels], "libx265", pix_fmt, full=True, max_b_frames=0)
    with av.open("tile.mp4") as container:
        return bytes(container.streams.video[0].codec_context.extradata), bytes(next(container.demux()))


def heic(name, pixels, turns=0, mirror=None, exif=None, pix_fmt="yuv420p", primaries=1, transfer=13, profile=None):
    """Writes a photo as phones do: a grid of tiles that overhangs the picture, and a rotation to apply to it."""
    side = 64
    height, width = pixels.shape[:2]
    rows, columns = -(-height // side), -(-width // side)
    padded = np.pad(pixels, ((0, rows * side - height), (0, columns * side - width), (0, 0)), mode="edge")
    tiles = [_hevc(tile.copy(), pix_fmt) for row in np.vsplit(padded, rows) for tile in np.hsplit(row, columns)]

    # Item 1 is the grid, and the tiles follow.
    items = [(b"grid", struct.pack(">4B2H", 0, 0, rows - 1, columns - 1, width, height))]
    items += [(b"hvc1", data) for _, data in tiles]
    references = box(b"dimg", struct.pack(f">{len(tiles) + 2}H", 1, len(tiles), *range(2, len(tiles) + 2)))
    if exif:
        items.append((b"Exif", struct.pack(">I", 6) + exif.tobytes()))
        references += box(b"cdsc", struct.pack(">3H", len(items), 1, 1))

    tags = box(b"colr", b"nclx", struct.pack(">3HB", primaries, transfer, 6, 0x80))
    of_tiles = [box(b"hvcC", tiles[0][0]), _full_box(b"ispe", struct.pack(">2I", side, side)), tags]
    of_grid = [_full_box(b"ispe", struct.pack(">2I", width, height))]
    of_grid.append(box(b"colr", b"prof", profile) if profile else tags)
    of_grid.append(box(b"irot", bytes([turns])))
    if mirror is not None:
        of_grid.append(box(b"imir", bytes([mirror])))
    essential = 0x80
    links = [struct.pack(">HB", 1, len(of_grid)) + bytes(essential + 4 + index for index in range(len(of_grid)))]
    links += [struct.pack(">H4B", number, 3, essential + 1, 2, 3) for number in range(2, len(tiles) + 2)]

    def header(offset):
        entries, places = [], []
        for number, (kind, data) in enumerate(items, start=1):
            entries.append(_full_box(b"infe", struct.pack(">2H4sx", number, 0, kind), version=2))
            places.append(struct.pack(">3H2I", number, 0, 1, offset, len(data)))
            offset += len(data)
        associations = _full_box(b"ipma", struct.pack(">I", len(links)), *links)
        return box(b"ftyp", b"heic\0\0\0\0mif1heic") + _full_box(
            b"meta",
            _full_box(b"hdlr", bytes(4), b"pict", bytes(13)),
            _full_box(b"pitm", struct.pack(">H", 1)),
            _full_box(b"iloc", struct.pack(">2BH", 0x44, 0, len(items)), *places),
            _full_box(b"iinf", struct.pack(">H", len(items)), *entries),
            _full_box(b"iref", references),
            box(b"iprp", box(b"ipco", *of_tiles, *of_grid), associations),
        )

    Path(name).write_bytes(header(len(header(0)) + 8) + box(b"mdat", *(data for _, data in items)))
    return name
