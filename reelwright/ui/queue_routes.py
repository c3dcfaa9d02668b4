"""The routes that the Queue tab's script calls. They are no part of the API, and may change."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Body, Response

from reelwright.ui.app_state import AppState
from reelwright.ui.queue_view import queue_view
from reelwright.ui.responses import as_download, as_json, as_video, if_changed
from shared.errors import UserError


def router(app: AppState) -> APIRouter:
    routes = APIRouter(prefix="/queue")
    queue = app.queue
    actions: dict[str, Callable[[int], None]] = {
        "pause": lambda _: queue.pause(True),
        "resume": lambda _: queue.pause(False),
        "retry-failed": lambda _: queue.retry_failed(),
        "clear": lambda _: queue.clear(),
        "first": lambda id: queue.move(id, -(2**31)),
        "up": lambda id: queue.move(id, -1),
        "down": lambda id: queue.move(id, 1),
        "release": queue.release,
        "cancel": queue.cancel,
        "retry": queue.retry,
        "remove": queue.remove,
    }

    @routes.get("/view")
    def view(known: str = "") -> Response:
        return if_changed(queue_view(queue), known)

    @routes.post("/act")
    def act(action: Annotated[str, Body()], id: Annotated[int, Body(ge=0, lt=2**63)]) -> Response:
        if action not in actions:
            raise UserError("The queue has no such action. Reload the page.")
        actions[action](id)
        return as_json(None)

    @routes.get("/video/{id}")
    def video(id: int) -> Response:
        return as_video(Path(queue.get(id).saved_video()))

    @routes.get("/file/{id}")
    def file(id: int) -> Response:
        return as_download(Path(queue.get(id).saved_video()))

    return routes
