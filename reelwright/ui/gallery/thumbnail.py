"""Makes a tile's picture. A page needs 24 at once, so a video is not indexed, and only its first frame is decoded."""

import io
from contextlib import closing
from pathlib import Path

import av
from PIL import Image

from shared.errors import UserError
from shared.media.clips import MAX_PIXELS, video_streams
from shared.media.ffmpeg_options import ANY_TAGS
from shared.media.sources import open_source

SIDE = 400
_NO_PROBING = {"codec_whitelist": "none"}  # or FFmpeg would decode a frame just to open the file
_QUICK_DECODING = {"skip_loop_filter": "all", "max_pixels": str(MAX_PIXELS)}


def make_thumbnail(path: Path) -> bytes:
    """The first frame of an mp4 or of a folder of frames, as a small JPEG."""
    try:
        picture = _first_picture(path) if path.is_dir() else _first_frame(path)
    except (av.FFmpegError, OSError, StopIteration) as error:
        raise UserError(f'"{path.name}" has no picture that can be shown.') from error
    jpeg = io.BytesIO()
    picture.save(jpeg, "JPEG", quality=80)
    return jpeg.getvalue()


def _first_picture(path: Path) -> Image.Image:
    """By the reader of inputs, which takes any source, and several times as long."""
    with closing(open_source(path).pictures([0])) as pictures:
        picture = next(pictures)
    picture.thumbnail((SIDE, SIDE))
    return picture


def _first_frame(video: Path) -> Image.Image:
    with av.open(str(video), "r", "mp4", container_options=_NO_PROBING, **ANY_TAGS) as container:
        stream = next(stream for stream in video_streams(container) if stream.codec_context)
        stream.codec_context.options = _QUICK_DECODING
        stream.codec_context.thread_count = 1
        # The decoder holds frames back to reorder them. Flushing it gives the first without the next ones.
        frames = [*stream.decode(next(container.demux(stream))), *stream.decode(None)]
    if not frames:  # the video was trimmed without being encoded again, so it starts later
        return _first_picture(video)
    frame = frames[0]
    scale = min(SIDE / max(frame.width, frame.height), 1)
    picture = frame.to_image(width=max(round(frame.width * scale), 1), height=max(round(frame.height * scale), 1))
    return picture.rotate(frame.rotation, expand=True)
