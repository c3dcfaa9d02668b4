"""Each container and pixel format, written from known pixels, gives what a player shows."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from av.stream import Disposition
from media_files import (
    RED,
    TEAL,
    WHITE,
    add_stream,
    box,
    close,
    encoded,
    heic,
    marked,
    numbered,
    numbers,
    red_corner,
    saved,
)
from PIL import Image, ImageCms

from shared.errors import UserError
from shared.media.inputs import count_frames, load_image, load_video, media_size

HALF_RED = (237, 142, 147)  # over white


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def quarters():
    """RGBA: red and teal above; half transparent red, and wholly transparent teal, below."""
    corners = np.array([[(*RED, 255), (*TEAL, 255)], [(*RED, 128), (*TEAL, 0)]], np.uint8)
    return corners.repeat(32, 0).repeat(48, 1)


def centres(pixels):
    """The colour in the middle of each quarter."""
    return np.asarray(pixels)[16::32, 24::48].reshape(4, 3)


def swapping_profile():
    """An ICC profile in which red and blue change places."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


@pytest.mark.parametrize(
    ("suffix", "codec", "pix_fmt", "full"),
    [
        ("mp4", "libx264", "yuv420p10le", True),
        ("avi", "mjpeg", "yuvj422p", True),
        ("mkv", "ffv1", "gbrp16le", True),
        *(
            slow("mp4", codec, f"yuv{chroma}p{depth}", full)
            for codec, depths in {"libx264": ("", "10le"), "libx265": ("", "10le", "12le")}.items()
            for depth in depths
            for chroma in (420, 422, 444)
            for full in (False, True)
        ),
        *(slow(suffix, "libx264", "yuv420p", False) for suffix in ("mov", "mkv", "avi", "ts", "mpg", "flv", "3gp")),
        *(slow("webm", "libvpx-vp9", name, full) for name in ("yuv420p", "yuv444p") for full in (False, True)),
        *(slow(suffix, "libsvtav1", "yuv420p10le", full) for suffix in ("mp4", "webm") for full in (False, True)),
        *(slow("mkv", "ffv1", name, full) for name in ("yuv410p", "yuv411p", "yuv444p16le") for full in (False, True)),
        *(slow("avi", "rawvideo", name, False) for name in ("bgr24", "yuyv422", "uyvy422", "nv12")),
        *(slow(suffix, "mpeg2video", "yuv420p", False) for suffix in ("mpg", "ts", "vob")),
        slow("webm", "libvpx", "yuv420p", False),
        slow("webm", "libvpx-vp9", "gbrp", True),
        slow("ogv", "libvpx", "yuv420p", False),
        slow("mp4", "libx264rgb", "rgb24", True),
        slow("mov", "prores_ks", "yuv422p10le", False),
        slow("mov", "v210", "yuv422p10le", False),
        slow("mov", "png", "rgb48be", True),
        slow("mov", "qtrle", "rgb24", True),
        slow("avi", "mpeg4", "yuv420p", False),
        slow("avi", "huffyuv", "yuv422p", False),
        slow("avi", "utvideo", "gbrp", True),
        slow("wmv", "wmv2", "yuv420p", False),
        slow("flv", "flv", "yuv420p", False),
    ],
)
def test_an_opaque_video_keeps_its_colours_and_frames(suffix, codec, pix_fmt, full):
    pixels = quarters()[..., :3].copy()
    pixels[32:] = np.where(np.arange(96)[:, None] < 48, 16, 235)  # these show a wrong range
    frames = load_video(encoded(f"a.{suffix}", [pixels] * 5, codec, pix_fmt, full=full), 25)
    assert frames.shape == (5, 64, 96, 3)
    assert all(close(centres(frame), [RED, TEAL, [16] * 3, [235] * 3], 4) for frame in frames)


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [
        ("a.webm", "libvpx-vp9", "yuva420p"),
        ("a.webm", "libvpx", "yuva420p"),
        ("a.mov", "prores_ks", "yuva444p10le"),
        slow("a.mkv", "libvpx-vp9", "yuva420p"),
        slow("a.mov", "qtrle", "argb"),
        slow("a.mov", "png", "rgba"),
        slow("a.mov", "png", "rgba64be"),
        slow("a.mkv", "ffv1", "bgra"),
        slow("a.mkv", "ffv1", "yuva420p"),
        slow("a.mkv", "ffv1", "yuva444p16le"),
        slow("a.avi", "utvideo", "gbrap"),
        slow("a.avi", "huffyuv", "bgra"),
        slow("a.avi", "rawvideo", "bgra"),
        slow("a.apng", "apng", "rgba"),
    ],
)
def test_a_transparent_video_lies_over_white(name, codec, pix_fmt):
    frames = load_video(encoded(name, [quarters()] * 3, codec, pix_fmt), 25)
    assert len(frames) == 3
    assert all(close(centres(frame), [RED, TEAL, HALF_RED, WHITE], 4) for frame in frames)


@pytest.mark.parametrize("full", [False, True])
def test_a_transparent_webm_follows_its_colour_tags(full):
    with av.open("a.webm", "w") as container:
        stream, _ = add_stream(container, [quarters()], "libvpx-vp9", "yuva420p", full=full, colorspace=1)
        frame = av.VideoFrame.from_ndarray(quarters(), format="rgba")
        frame = frame.reformat(format="yuva420p", dst_colorspace="ITU709", dst_color_range=2 if full else 1)
        container.mux([*stream.encode(frame), *stream.encode()])
    assert close(centres(load_video("a.webm", 25)[0]), [RED, TEAL, HALF_RED, WHITE], 4)


def test_an_unused_fourth_byte_is_not_transparency():
    pixels = quarters()
    pixels[..., 3] = 0
    [frame] = load_video(encoded("a.avi", [pixels], "rawvideo", "bgra"), 25)
    assert close(centres(frame), [RED, TEAL, RED, TEAL], 0)


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [
        ("a.mkv", "ffv1", "gray16le"),
        slow("a.mkv", "ffv1", "gray"),
        slow("a.mp4", "libx264", "gray"),
        slow("a.mp4", "libx265", "gray10le"),
        slow("a.mov", "png", "ya8"),
    ],
)
def test_a_grey_video_keeps_its_levels(name, codec, pix_fmt):
    greys = [np.full((64, 64, 3), level, np.uint8) for level in (0, 16, 128, 235, 255)]
    assert close(load_video(encoded(name, greys, codec, pix_fmt, full=True, color_range=2), 25), np.stack(greys), 2)


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.avif", "a.gif"])
def test_a_transparent_animation_leaves_no_trail(name):
    first, second = Image.fromarray(quarters()), Image.fromarray(quarters()[::-1, ::-1])
    options = {"a.gif": {"disposal": 2}, "a.avif": {"quality": 100}}.get(name, {"lossless": True})
    frames = load_video(saved(first, name, save_all=True, append_images=[second], duration=100, **options), 10)
    expected = [RED, TEAL, RED if name == "a.gif" else HALF_RED, WHITE]  # a GIF's pixel is opaque or not
    assert len(frames) == 2
    assert close([centres(frames[0]), centres(frames[1])[::-1], centres(load_image(name))], expected)


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.avif"])
def test_an_animation_follows_its_colour_profile(name):
    images = [Image.new("RGB", (16, 16), colour) for colour in (RED, TEAL)]
    options = {"duration": 100, "lossless": True, "quality": 100, "icc_profile": swapping_profile()}
    frames = load_video(saved(images[0], name, save_all=True, append_images=images[1:], **options), 10)
    assert close(frames[:, 8, 8], [RED[::-1], TEAL[::-1]])


def test_the_fallback_picture_of_an_apng_is_not_a_frame():
    fallback, *images = (Image.new("RGB", (8, 8), colour) for colour in ("black", RED, TEAL))
    saved(fallback, "a.png", save_all=True, append_images=images, default_image=True, duration=100)
    assert close(load_video("a.png", 10)[:, 4, 4], [RED, TEAL], 0)
    assert load_image("a.png").getpixel((4, 4)) == RED


@pytest.mark.parametrize(
    ("mode", "suffixes", "colour", "expected"),
    [
        ("RGB", "png jpg jfif webp avif tif bmp gif", RED, RED),
        ("RGBA", "png webp avif tif", (*RED, 128), HALF_RED),
        ("L", "png jpg webp avif tif bmp gif", 77, (77, 77, 77)),
        ("LA", "png tif", (0, 51), (204, 204, 204)),
        ("I;16", "png tif", 0x4D4D, (77, 77, 77)),
        ("I;16B", "tif", 0x4D4D, (77, 77, 77)),
        ("CMYK", "jpg tif", (35, 225, 215, 0), RED),
        ("YCbCr", "jpg", (88, 101, 222), RED),
        ("LAB", "tif", (137, 128, 128), (128, 128, 128)),
    ],
)
def test_an_image_of_any_mode_keeps_its_colour(mode, suffixes, colour, expected):
    for suffix in suffixes.split():
        name = saved(Image.new(mode, (16, 16), colour), f"a.{suffix}", lossless=True)
        assert close(load_image(name), expected), suffix
        assert close(load_video(name, 16), expected), suffix


@pytest.mark.parametrize(("pix_fmt", "below"), [("rgb48be", [RED, TEAL]), ("rgba64be", [HALF_RED, WHITE])])
def test_a_16_bit_colour_png_is_scaled(pix_fmt, below):
    encoded("a.apng", [quarters()], "apng", pix_fmt)
    assert close(centres(load_image("a.apng")), [RED, TEAL, *below], 1)


@pytest.mark.parametrize(("mode", "colour"), [("RGB", RED), ("L", 77), ("I;16", 0x4D4D)])
def test_a_png_may_declare_one_colour_transparent(mode, colour):
    image = Image.new(mode, (2, 1))
    image.putpixel((0, 0), colour)
    assert np.asarray(load_image(saved(image, "a.png", transparency=colour))).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize(
    ("turns", "mirror", "orientation", "size", "corner"),
    [
        (0, None, 1, (96, 80), "top left"),
        (3, None, 6, (80, 96), "top right"),  # a phone that is held upright states its rotation twice
        slow(1, None, 8, (80, 96), "bottom left"),
        slow(2, None, 3, (96, 80), "bottom right"),
        slow(0, 1, 2, (96, 80), "top right"),
    ],
)
def test_a_tiled_heic_is_whole_and_upright(turns, mirror, orientation, size, corner):
    exif = Image.Exif()
    exif[0x0112] = orientation
    name = heic("IMG_0042.HEIC", marked(96, 80), turns, mirror, exif)
    image = load_image(name)
    assert (image.size, media_size(name), red_corner(image)) == (size, size, [corner])
    assert np.array_equal(load_video(name, 16), [image])
    assert np.array_equal(load_video(".", 16), [image])


def test_a_heic_follows_its_colour_profile():
    assert close(load_image(heic("a.heic", marked(64, 64), profile=swapping_profile())).getpixel((4, 4)), RED[::-1])


@pytest.mark.slow
def test_a_10_bit_heic_keeps_its_colours():
    assert close(load_image(heic("a.hif", marked(64, 64), pix_fmt="yuv422p10le")).getpixel((4, 4)), RED)


@pytest.mark.parametrize(
    ("primaries", "from_srgb"),
    [
        (12, [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]),  # Display P3
        (9, [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]),  # BT.2020
    ],
)
def test_a_wide_gamut_is_converted(primaries, from_srgb):
    orange = np.array([200, 100, 50])
    light = from_srgb @ ((orange / 255 + 0.055) / 1.055) ** 2.4
    stored = np.full((64, 64, 3), (255 * (1.055 * light ** (1 / 2.4) - 0.055)).round(), np.uint8)
    assert close(load_image(heic("a.heic", stored, primaries=primaries)), orange, 4)
    assert close(load_video(encoded("a.mp4", [stored], color_primaries=primaries, color_trc=13), 25), orange, 4)


@pytest.mark.slow
def test_an_hdr_photo_is_mapped_to_an_ordinary_one():
    reference_white = np.full((64, 64, 3), 191, np.uint8)  # 75 % of HLG's signal
    assert close(load_image(heic("a.hif", reference_white, primaries=9, transfer=18)), WHITE, 5)


def test_a_damaged_heic_is_never_taken_for_its_first_tile():
    data = Path(heic("a.heic", marked(128, 64))).read_bytes()
    Path("cut.heic").write_bytes(data[:-20])
    Path("unlinked.heic").write_bytes(data.replace(b"dimg", b"none"))
    for name in ("cut.heic", "unlinked.heic"):
        for load in (load_image, lambda path: load_video(path, 16)):
            with pytest.raises(UserError, match=name):
                load(name)


def test_a_crop_in_the_codec_is_applied():
    [frame] = load_video(encoded("a.mp4", [marked()], options={"x264-params": "crop-rect=48,0,0,32"}), 25)
    assert frame.shape == (32, 48, 3)
    assert close(frame[:, 4:], TEAL)


def test_a_crop_in_the_container_is_applied():
    """QuickTime's clean aperture: here the top left 40 x 24, whose centre lies 28 left of and 20 above the frame's."""
    data = bytearray(Path(encoded("a.mov", [marked()])).read_bytes())
    aperture = box(b"clap", struct.pack(">8i", 40, 1, 24, 1, -28, 1, -20, 1))
    place = data.rindex(b"avcC") - 4
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        start = data.rindex(parent, 0, place) - 4
        struct.pack_into(">I", data, start, struct.unpack_from(">I", data, start)[0] + len(aperture))
    Path("a.mov").write_bytes(data[:place] + aperture + data[place:])
    with av.open("a.mov") as source, av.open("a.mkv", "w") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        packet = next(source.demux())
        packet.stream = stream
        copy.mux(packet)

    for name in ("a.mov", "a.mkv"):
        [frame] = load_video(name, 25)
        assert (media_size(name), frame.shape) == ((40, 24), (24, 40, 3))
        assert close(frame, RED)
    assert av.logging.get_level() is None


def test_a_rotated_video_is_stretched_along_its_own_width():
    with av.open("a.mp4", "w") as container:
        stream, encode = add_stream(container, [marked()], sample_aspect_ratio=Fraction(1, 2))
        stream.set_display_rotation(-90)
        container.mux(list(encode()))
    [frame] = load_video("a.mp4", 25)
    assert (frame.shape, red_corner(frame)) == ((48, 64, 3), ["top right"])


def test_interlaced_video_has_no_combs():
    frames = [np.zeros((64, 192, 3), np.uint8) for _ in range(5)]
    for number, pixels in enumerate(frames):  # a bar moves on between the bottom field and the top one
        pixels[1::2, 32 * number : 32 * number + 16] = 200
        pixels[0::2, 32 * number + 16 : 32 * number + 32] = 200
    loaded = load_video(encoded("a.ts", frames, options={"x264-params": "bff=1"}), 25)
    assert len(loaded) == 5
    for number in (1, 2, 3):
        assert close(loaded[number, 8:-8, 32 * number + 8], 200, 12)
        assert close(loaded[number, 8:-8, 32 * number + 24], 0, 12)


@pytest.mark.parametrize("disposition", [Disposition.attached_pic, Disposition(0)])
@pytest.mark.parametrize("name", ["a.mp4", slow("a.mkv")])
def test_a_cover_is_not_the_video(name, disposition):
    with av.open(name, "w") as container:
        cover, encode_cover = add_stream(container, [marked()], "mjpeg", "yuvj420p", full=True)
        cover.disposition = disposition
        video, encode_video = add_stream(container, numbered(5))
        video.disposition = Disposition.default
        container.mux([*encode_cover(), *encode_video()])
    assert (media_size(name), numbers(load_video(name, 25))) == ((48, 32), [0, 1, 2, 3, 4])


def test_a_song_with_a_cover_is_no_video():
    with av.open("song.mp4", "w") as container:
        sound = container.add_stream("aac", rate=8000, layout="mono")
        cover, encode_cover = add_stream(container, [marked()], "mjpeg", "yuvj420p", full=True)
        cover.disposition = Disposition.attached_pic
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux([*encode_cover(), *sound.encode(silence), *sound.encode()])
    with pytest.raises(UserError, match="no moving picture"):
        count_frames("song.mp4", 16)
