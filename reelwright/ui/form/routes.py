"""The routes that the form's script calls. They are no part of the API, and may change."""

from io import BytesIO
from typing import Literal

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse
from PIL import Image

from reelwright.ui.app_state import AppState
from reelwright.ui.files import uploaded
from reelwright.ui.form.actions import Presses
from reelwright.ui.form.reading import Reading
from reelwright.ui.form.session import Session
from reelwright.ui.form.view.inputs import control_preview
from reelwright.ui.form.view.pickers import offers_list
from reelwright.ui.form.view.whole import form_view
from reelwright.ui.responses import as_json
from shared.media.inputs import load_video
from shared.memo import remembering

_THUMBNAIL = (480, 480)
_CACHED = {"Cache-Control": "private, max-age=3600"}  # an upload's folder is named after its contents


def router(app: AppState) -> APIRouter:
    routes = APIRouter(prefix="/form")
    presses = Presses()

    @routes.post("/act")
    def act(session: Session) -> Response:
        editor = session.replayed(app, presses)
        with remembering():
            html = form_view(Reading(app, editor.state), editor.said, editor.refusal)
        return as_json({"state": editor.state.model_dump(), "html": html, "focus": editor.focus})

    @routes.post("/offers/{kind}")
    def offers(kind: Literal["model", "preset"], session: Session) -> Response:
        with remembering():
            return as_json(offers_list(Reading(app, session.replayed(app).state), kind))

    @routes.post("/preview")
    def preview(session: Session) -> Response:
        return as_json(control_preview(Reading(app, session.replayed(app).state)))

    @routes.get("/picture")
    def picture(path: str) -> Response:
        """The first picture of an upload, as our loader reads it. A browser cannot show every format itself."""
        image = Image.fromarray(load_video(uploaded(path), fps=1, limit=1)[0])
        image.thumbnail(_THUMBNAIL)
        image.save(jpeg := BytesIO(), "JPEG", quality=85)
        return Response(jpeg.getvalue(), media_type="image/jpeg", headers=_CACHED)

    @routes.get("/video")
    def video(path: str) -> Response:
        return FileResponse(uploaded(path), media_type="video/mp4", headers=_CACHED)

    return routes
