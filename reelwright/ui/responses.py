"""The answers of the page's own routes."""

import hashlib
import json
from pathlib import Path
from typing import Any

from fastapi.responses import FileResponse, Response

from reelwright.ui.files import playable, served
from shared.errors import UserError
from shared.files import exists


def as_json(value: Any) -> Response:
    """JSON in ASCII, which can also carry a file name that is not valid Unicode."""
    return Response(json.dumps(value), media_type="application/json")


def if_changed(value: dict[str, Any], known: str) -> Response:
    """A polled value with its `digest`, or null if the browser knows that digest."""
    digest = hashlib.blake2b(json.dumps(value).encode(), digest_size=8).hexdigest()
    return as_json(None if digest == known else value | {"digest": digest})


def as_video(path: Path) -> Response:
    """A result for a player. The browser may ask for any range of it."""
    return FileResponse(playable(_existing(path)), media_type="video/mp4", headers={"Cache-Control": "private"})


def as_download(path: Path) -> Response:
    """A result to save. A folder of frames becomes a zip."""
    file = Path(served(path)) if _existing(path).is_dir() else path
    return FileResponse(file, filename=file.name.encode(errors="replace").decode())


def _existing(path: Path) -> Path:
    if not exists(path):
        raise UserError(f'"{path.name}" is no longer there. Was it moved or deleted?')
    return path
