"""A batch's index: one HTML page with each video, its settings, and the failures. It needs no server and no script.

People pass the page on with the videos, so it tells no more of a job than the key `metadata` lets its record tell.
"""

import base64
import io
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from markupsafe import Markup
from PIL import Image

from reelwright.batch.read import BatchItem
from reelwright.batch.totals import clock_time
from reelwright.job.options import Job, ResolvedJob
from reelwright.job.sweeps import in_words, labels_of
from reelwright.output.drafts import new_draft
from reelwright.output.record import record_text
from reelwright.result import Result
from shared.errors import UserError
from shared.files import atomic
from shared.media.inputs import load_video

MOST_POSTERS = 1000  # the later videos are listed without a picture
_POSTER_SIZE = (320, 320)
_PAGE = Markup("""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="script-src 'none'">
<title>{title}</title>
<style>
:root {{ color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif; }}
body {{ margin: 1.5rem; overflow-wrap: anywhere; }}
h1 {{ margin: 0; font-size: 1.5rem; }}
h2 {{ margin: 1.5rem 0 0.5rem; font-size: 1.1rem; }}
main {{ display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(min(320px, 100%), 1fr)); }}
main {{ margin-top: 0.75rem; }}
article {{ padding: 0.6rem; border: 1px solid #8884; border-radius: 10px; background: #8881; }}
video, img {{ display: block; width: 100%; height: 240px; object-fit: contain; background: #000; border-radius: 6px; }}
p {{ margin: 0.3rem 0; white-space: pre-wrap; }}
a {{ display: block; overflow: hidden; color: inherit; text-overflow: ellipsis; white-space: nowrap; }}
.note, details {{ font-size: 0.85rem; opacity: 0.8; }}
.varies {{ font-weight: 600; }}
.prompt {{ max-height: 7em; overflow-y: auto; }}
summary {{ cursor: pointer; }}
ul {{ max-height: 40vh; margin: 0; padding: 0; overflow-y: auto; list-style: none; }}
li {{ margin-bottom: 0.4rem; padding: 0.1rem 0.7rem; border-left: 3px solid #d44; background: #dd44441a; }}
table {{ display: block; max-height: 16em; overflow-y: auto; }}
th {{ padding-right: 0.7rem; text-align: left; vertical-align: top; white-space: nowrap; }}
</style>
</head>
<body>
<h1>{title}</h1>
<p>{counts}</p>
{failures}
<main>
{cards}
</main>
</body>
</html>
""")


def write_index(path: Path, title: str, outcomes: Sequence[tuple[BatchItem, Result | None]]) -> None:
    """Writes the page. A job without a result has not run. Raises OSError if the page cannot be written."""
    counts = Counter(result.status if result else "not run" for _, result in outcomes)
    # An invalid job's own `metadata` is unknown, so the strictest job decides whether errors, with their paths, show.
    jobs = [job for entry, result in outcomes for job in (entry.job, result and result.job) if isinstance(job, Job)]
    shows_errors = all(job.metadata in (None, "full") for job in jobs)
    failures = [_failure(entry, result, shows_errors) for entry, result in outcomes if result and result.error]
    videos = [(entry, result) for entry, result in outcomes if result and not result.error]
    page = _PAGE.format(
        title=title,
        counts=", ".join(f"{count:,} {status}" for status, count in sorted(counts.items())),
        failures=Markup("<h2>Failures</h2>\n<ul>{}</ul>\n<h2>Videos</h2>").format(_join(failures)) if failures else "",
        cards=_join([_card(*video, path.parent, number < MOST_POSTERS) for number, video in enumerate(videos)]),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with new_draft() as draft:  # so that the next run clears what a kill leaves
        with atomic(hidden := draft.hidden_folder_in(path.parent) / "index") as partial:
            partial.write_text(page, encoding="utf-8", errors="replace")
        hidden.replace(path)


def _failure(entry: BatchItem, result: Result, shows_error: bool) -> Markup:
    place = entry.label.rpartition('", ')[2] if '", ' in entry.label else "a job"
    if not shows_error:
        return Markup("<li>{} failed. The reason is left out, as metadata asks.</li>").format(place.capitalize())
    job = result.job or entry.job
    error = f"{entry.label}: {result.error}" if result.job else result.error
    prompt = job.prompt if isinstance(job, Job) else None
    which = ": ".join(filter(None, [in_words(labels_of(entry.varies)), prompt]))
    lines = [_line(error), _line(which, "note prompt")]
    return Markup("<li>{}</li>").format(_join(lines))


def _card(entry: BatchItem, result: Result, folder: Path, has_poster: bool) -> Markup:
    assert isinstance(result.job, ResolvedJob)
    parts = [_player(result.output, result.job, folder, has_poster) if result.output else _line("The video is gone.")]
    if record := record_text(result.job, {}):
        settings = json.loads(record)["job"]
        facts = "{model}, {size}, {steps} steps, seed {seed}".format_map(settings)
        if "total" in result.seconds:
            facts += f", took {clock_time(result.seconds['total'])}"
        notices = result.notices if result.job.metadata != "no-paths" else []
        parts += [_line(in_words(labels_of(entry.varies)), "varies"), _line(settings["prompt"], "prompt")]
        parts += [_line(facts, "note"), _details(settings, notices)]
    return Markup("<article>{}</article>").format(_join(parts))


def _player(video: Path, job: ResolvedJob, folder: Path, has_poster: bool) -> Markup:
    """The video with its name, or the first of a folder's frames. One that lies elsewhere is only named."""
    if video.parent != folder:
        return _line(f"{video.name} is in another folder.")
    link = quote(video.name, errors="surrogateescape")
    poster = _poster(video, job) if has_poster else ""
    if job.format == "png":
        picture = Markup('<img src="{}" alt="The first frame">').format(poster)
    else:
        picture = Markup('<video src="{}" poster="{}" controls loop preload="none"></video>').format(link, poster)
    return picture + Markup('<p class="note"><a href="{0}" title="{1}">{1}</a></p>').format(link, video.name)


def _poster(video: Path, job: ResolvedJob) -> str:
    """The first frame as a data URL, or "" if it cannot be read."""
    try:
        picture = Image.fromarray(load_video(video, job.fps, limit=1)[0])
    except UserError:
        return ""
    picture.thumbnail(_POSTER_SIZE)
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=70)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


def _details(settings: dict[str, Any], notices: Sequence[str]) -> Markup:
    texts = [
        (key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for key, value in settings.items()
        if key != "prompt" and value not in (None, "", [])
    ]
    texts += [("notice", notice) for notice in notices]
    rows = [Markup("<tr><th>{}</th><td>{}</td></tr>").format(*pair) for pair in texts]
    return Markup("<details><summary>Settings</summary><table>{}</table></details>").format(_join(rows))


def _line(text: str | None, style: str = "") -> Markup:
    return Markup('<p class="{}" dir="auto">{}</p>').format(style, text) if text else Markup()


def _join(parts: Sequence[Markup]) -> Markup:
    return Markup("\n").join(part for part in parts if part)
