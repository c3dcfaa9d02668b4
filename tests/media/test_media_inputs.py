import struct
import time
import zlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from av.video.reformatter import ColorRange
from media_files import RED, TEAL, close, marked, numbered, numbers, red_corner, saved
from PIL import Image, ImageCms

from shared.errors import UserError
from shared.media.inputs import count_frames, load_image, load_video, media_size
from shared.media.video import read_comment


def video(name, frames, times=None, rate=16, codec="libx264", matrix="ITU709", full=False, tag=1, prepare=None):
    """`times` are the frames' starts and the end, in seconds."""
    times = times or [Fraction(index, rate) for index in range(len(frames) + 1)]
    ticks, levels = [round(time * 4800) for time in times], ColorRange.JPEG if full else ColorRange.MPEG
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, rate=rate, options={"crf": "4"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.time_base = Fraction(1, 4800)
        stream.codec_context.colorspace, stream.codec_context.color_range = tag, levels
        if prepare:
            prepare(stream)
        packets = []
        for pixels, tick in zip(frames, ticks, strict=False):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            exact = av.video.reformatter.Interpolation.BICUBIC | av.video.reformatter.Interpolation.ACCURATE_RND
            frame = frame.reformat(format="yuv420p", dst_colorspace=matrix, dst_color_range=levels, interpolation=exact)
            frame.pts, frame.time_base, frame.colorspace = tick, Fraction(1, 4800), tag
            packets += stream.encode(frame)
        for packet in [*packets, *stream.encode()]:
            packet.duration = ticks[ticks.index(packet.pts) + 1] - packet.pts
            container.mux(packet)
    return name


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tiff"])
def test_transparency_lies_over_white(name):
    pixels = np.full((64, 64, 4), (200, 0, 0, 128), np.uint8)
    pixels[32:, :, 3] = 0
    image = load_image(saved(Image.fromarray(pixels), name, lossless=True))
    assert (image.mode, image.getpixel((0, 0)), image.getpixel((0, 63))) == ("RGB", (227, 127, 127), (255, 255, 255))


def test_other_modes_keep_their_colours():
    palette = Image.fromarray(marked()).quantize(2)
    cases = {
        saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "cyan.jpg"): (0, 255, 255),
        saved(palette, "palette.png"): RED,
        saved(palette, "keyed.png", transparency=palette.getpixel((0, 0))): (255, 255, 255),
        saved(palette, "palette.GIF"): RED,
        saved(Image.new("I;16", (8, 8), 0x4040), "deep.png"): (64, 64, 64),
        saved(Image.new("F", (8, 8), 0.5), "float.tiff"): (128, 128, 128),
        saved(Image.new("LA", (8, 8), (0, 51)), "grey.png"): (204, 204, 204),
        saved(Image.new("1", (8, 8), 1), "bits.bmp"): (255, 255, 255),
        saved(Image.new("RGB", (8, 8), RED), "misnamed.jpg", format="PNG", icc_profile=b"damaged"): RED,
    }
    assert {name: load_image(name).getpixel((0, 0)) for name in cases} == cases


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    image = load_image(saved(Image.new("RGB", (8, 8), RED), "a.png", icc_profile=swapped))
    assert close(image.getpixel((0, 0)), RED[::-1], 1)
    assert "icc_profile" not in image.info


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff", "a.avif"])
@pytest.mark.parametrize(
    ("orientation", "size", "corner"),
    [
        (6, (64, 96), "top right"),
        (8, (64, 96), "bottom left"),
        (3, (96, 64), "bottom right"),
        (2, (96, 64), "top right"),
    ],
)
def test_a_photo_is_turned_upright_exactly_once(name, orientation, size, corner):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = load_image(saved(Image.fromarray(marked()), name, exif=exif))
    assert (image.size, media_size(name), red_corner(image)) == (size, size, [corner])
    assert red_corner(load_image(saved(image, "again.png"))) == [corner]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_variable_rate_video_is_sampled_by_timestamp(name):
    times = [Fraction(index, 30) for index in range(30)] + [1 + Fraction(index, 10) for index in range(11)]
    picked = numbers(load_video(video(name, numbered(40), times), 16))
    assert picked == [tick * 30 // 16 for tick in range(16)] + [30 + tick * 10 // 16 for tick in range(16)]
    assert count_frames(name, 16) == 32


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.webm", "libvpx-vp9"), ("a.ts", "libx264")])
@pytest.mark.parametrize("rate", [16, 24])
def test_a_video_at_the_same_rate_is_taken_frame_for_frame(name, codec, rate):
    video(name, numbered(21), rate=rate, codec=codec)
    assert numbers(load_video(name, rate)) == list(range(21))
    assert numbers(load_video(name, rate, limit=3)) == [0, 1, 2]
    assert numbers(load_video(name, rate, limit=3, from_end=True)) == [18, 19, 20]


@pytest.mark.parametrize(
    ("matrix", "tag", "full", "width"),
    [
        *((matrix, tag, full, 96) for matrix, tag in [("ITU709", 1), ("ITU601", 6)] for full in (False, True)),
        ("BT2020", 9, False, 96),
        ("ITU601", 2, False, 96),
        ("ITU709", 2, False, 1280),
    ],
)
def test_colours_follow_the_matrix_and_range(matrix, tag, full, width):
    [frame] = load_video(video("a.mp4", [marked(width)], matrix=matrix, tag=tag, full=full), 16)
    assert close(frame[4, 4], RED)
    assert close(frame[-4, -4], TEAL)


@pytest.mark.parametrize(
    ("turn", "mirror", "size", "corner"),
    [
        (-90, False, (64, 96), "top right"),
        (90, False, (64, 96), "bottom left"),
        (180, False, (96, 64), "bottom right"),
        (0, True, (96, 64), "top right"),
        (-90, True, (64, 96), "top left"),
    ],
)
def test_a_phone_video_is_upright(turn, mirror, size, corner):
    video("a.mov", [marked()], prepare=lambda stream: stream.set_display_rotation(turn, hflip=mirror))
    [frame] = load_video("a.mov", 16)
    assert (media_size("a.mov"), frame.shape[1::-1], red_corner(frame)) == (size, size, [corner])


@pytest.mark.slow
def test_hdr_is_mapped_to_ordinary_video():
    def as_hlg(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries = 18, 9

    reference_white = np.full((32, 32, 3), 191, np.uint8)  # 75 % of the signal
    frames = load_video(video("a.mov", [reference_white] * 3, matrix="BT2020", tag=9, prepare=as_hlg), 16)
    assert close(frames, (255, 255, 255), 5)


def test_wide_pixels_are_made_square():
    video("a.mp4", [marked()], prepare=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", Fraction(2)))
    assert media_size("a.mp4") == (192, 64)


def test_frames_are_cropped_to_the_size_and_not_squashed():
    pixels = np.full((32, 96, 3), TEAL, np.uint8)
    pixels[:, 24:72] = RED
    [frame] = load_video(saved(Image.fromarray(pixels), "still.png"), 16, (16, 16))
    assert frame.shape == (16, 16, 3)
    assert close(frame, RED)


def test_a_folder_of_frames_and_an_animation_are_videos(tmp_path):
    images = [Image.fromarray(pixels) for pixels in numbered(12)]
    for index, image in enumerate(images):
        image.save(f"{index}.PNG")
    assert numbers(load_video(tmp_path, 16)) == list(range(12))
    assert numbers(load_video(tmp_path, 16, limit=2, from_end=True)) == [10, 11]
    for name in ("a.gif", "a.png", "a.webp", "a.avif"):
        saved(images[0], name, save_all=True, append_images=images[1:], duration=100, lossless=True)
        assert numbers(load_video(name, 5)) == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize("side", [9000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    data = (tmp_path / saved(Image.new("RGB", (8, 8)), "a.png")).read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    (tmp_path / "a.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    start = time.process_time()
    for load in (load_image, media_size, lambda path: load_video(path, 16)):
        with pytest.raises(UserError, match="67,108,864 pixels"):
            load("a.png")
    assert time.process_time() - start < 0.5


def test_a_video_too_long_for_memory_is_refused_undecoded():
    video("a.mp4", numbered(2), [0, 3600, 7200])
    with pytest.raises(UserError, match="8 GiB"):
        load_video("a.mp4", 16, (832, 480))
    assert numbers(load_video("a.mp4", 16, limit=2, from_end=True)) == [1, 1]


def test_tags_need_not_be_utf8():
    path = Path(video("a.mp4", numbered(3), prepare=lambda stream: stream.metadata.update(handler_name="cafe")))
    path.write_bytes(path.read_bytes().replace(b"cafe", "café".encode("latin-1")))
    assert (numbers(load_video(path, 16)), read_comment(path)) == ([0, 1, 2], "")


def test_bad_files_are_named(tmp_path):
    saved(Image.effect_noise((64, 64), 64), "cut.png")
    video("cut.mp4", numbered(9))
    video("whole.mp4", numbered(9))
    for file in tmp_path.glob("cut.*"):
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    (tmp_path / "empty.png").touch()
    (tmp_path / "list.txt").write_text("ffconcat version 1.0\nfile whole.mp4\n")
    (tmp_path / "codec.mp4").write_bytes((tmp_path / "whole.mp4").read_bytes().replace(b"avc1", b"none"))
    for name in ("cut.png", "cut.mp4", "codec.mp4", "empty.png", "list.txt", "absent.mp4", "x" * 300):
        for load in (load_image, lambda path: load_video(path, 16)):
            with pytest.raises(UserError, match=name):
                load(name)
