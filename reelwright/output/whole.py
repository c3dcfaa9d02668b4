"""Tells a whole clip from one that was cut short, by a copy that failed for instance. Nothing is decoded."""

import os
from pathlib import Path

_PNG_END = b"IEND\xaeB`\x82"


def is_whole(path: Path, frames: int) -> bool:
    """Whether an mp4, or a folder that should hold so many frames, is all there."""
    try:
        if path.is_dir():
            return sum(map(_is_whole_png, path.glob("*.png"))) >= frames
        return _is_whole_mp4(path)
    except OSError:
        return False


def _is_whole_png(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(_PNG_END), 0))
        return file.read() == _PNG_END


def _is_whole_mp4(path: Path) -> bool:
    """An mp4 is a row of boxes, each headed by its size and type. The pictures are in "mdat", after the record."""
    with path.open("rb") as file:
        end = file.seek(0, os.SEEK_END)
        start = 0
        while start < end:
            file.seek(start)
            head = file.read(16)
            size = int.from_bytes(head[:4])
            if size == 1:  # it needs 64 bits, and follows the type
                size = int.from_bytes(head[8:])
            if head[4:8] == b"mdat":
                return len(head) == 16 and start + size <= end
            if size < 8:
                break
            start += size
    return False
