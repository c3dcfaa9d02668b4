"""How long the gallery takes with 3,000 videos: python -m benchmarks.gallery [--browser]

The page's real routes answer over loopback. A first page is the list, 24 tiles and their thumbnails. It is timed at
the first start, after a restart and while the app runs. With --browser, Chromium also shows the real page, and is
timed from the click or the keystroke until the pictures are there. The benchmark fails if any takes a second or more.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
from PIL import Image

from benchmarks.timing import report
from reelwright.job.options import Job
from reelwright.job.settings import Settings
from reelwright.runner import Runner
from reelwright.ui import routes
from reelwright.ui.app_state import AppState
from reelwright.ui.files import served_folder
from reelwright.ui.page import build_page
from reelwright.ui.style import css, theme
from shared.media.video import write_mp4

VIDEOS = 3000
SIZE = 832, 480
PAGE = 24
CONNECTIONS = 6  # as in a browser
REPEATS = 5
SETTLING_MS = 3000  # for the rest of the page to load
LIMIT = 1.0  # seconds
PROMPT_LENGTH = 400
WORDS = ["a", "red", "circle", "boat", "harbour", "fox", "drifts", "slowly", "at", "dusk", "camera", "pans", "left"]
SEARCHES = ['"red circle"', "1000001234", "demo -fox steps:4"]
_PICTURES_ARE_THERE = """(title) => document.querySelector('.rwg-title')?.textContent.startsWith(title)
    && [...document.querySelectorAll('.rwg-tile img')].every((picture) => picture.naturalWidth)"""


def fill(folder: Path) -> None:
    """Videos at 480p with whole records, each with its own prompt and seed."""
    dice = random.Random(0)
    blank_prompt, blank_seed = "#" * PROMPT_LENGTH, 1999999999
    job = Runner(Settings(device="cpu")).prepare(Job(model="demo", prompt=blank_prompt, seed=blank_seed, steps=4)).job
    record = json.dumps({"generator": "reelwright", "version": 1, "job": job.given()})
    texture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 104, 3), np.uint8))
    write_mp4(folder / "0.mp4", [np.asarray(texture.resize(SIZE))] * 5, SIZE, 16, record)
    template = (folder / "0.mp4").read_bytes()
    for number in range(VIDEOS):
        prompt = " ".join([f"clip {number}", *dice.choices(WORDS, k=PROMPT_LENGTH // 2)])[:PROMPT_LENGTH]
        video = template.replace(blank_prompt.encode(), prompt.encode())
        (folder / f"{number}.mp4").write_bytes(video.replace(b"%d" % blank_seed, b"%d" % (10**9 + number)))
        os.utime(folder / f"{number}.mp4", (number, number))


def start(outputs: Path) -> Any:
    """Serves the page from this process, with no worker."""
    app = AppState(Settings(device="cpu", output_dir=str(outputs)), is_remote=False)
    page = build_page(app)
    page.launch(prevent_thread_lock=True, quiet=True, theme=theme(), css=css(), ssr_mode=False)
    page.app.include_router(routes.router(app))
    return page


def ask(http: httpx.Client, search: str = "") -> Any:
    return http.post("gallery/view", json={"query": {"search": search}}).raise_for_status().json()


def show(http: httpx.Client, search: str = "") -> None:
    """Asks for all that the grid needs."""
    if not (ids := ask(http, search)["ids"][:PAGE]):
        sys.exit(f"Nothing was found for {search!r}.")
    http.post("gallery/tiles", json={"ids": ids}).raise_for_status()
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list(pool.map(lambda id: http.get(f"gallery/thumbnail/{id}").raise_for_status(), ids))


def read_all(http: httpx.Client) -> None:
    while ask(http)["unread"]:
        pass


def processor_time() -> float:
    """Of this process, which is the server and the client, and of the browser that it may have started."""
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def measure(what: str, work: Callable[..., None], *arguments: Any, repeats: int = 1) -> float:
    """Reports the median wall time and processor time, and returns the wall time."""
    walls = []
    processor_times = []
    for _ in range(repeats):
        wall_start, processor_start = time.perf_counter(), processor_time()
        work(*arguments)
        walls.append(time.perf_counter() - wall_start)
        processor_times.append(processor_time() - processor_start)
    report(what, seconds=statistics.median(walls), processor_seconds=statistics.median(processor_times))
    return statistics.median(walls)


def in_chromium(url: str) -> list[float]:
    """The times of opening the tab and of a search."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(url)
        page.wait_for_selector("#plan p", state="attached")
        page.wait_for_timeout(SETTLING_MS)

        def open_tab() -> None:
            page.get_by_role("tab", name="Gallery").click()
            page.wait_for_function(_PICTURES_ARE_THERE, arg=f"clip {VIDEOS - 1} ")

        def search() -> None:
            page.get_by_role("searchbox").fill("1000002345")
            page.wait_for_function(_PICTURES_ARE_THERE, arg="clip 2345 ")

        return [measure("first page, in Chromium", open_tab), measure("search, in Chromium", search)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--browser", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["REELWRIGHT_HOME"] = str(Path(folder, "home"))
        os.environ["GRADIO_TEMP_DIR"] = str(served_folder())
        outputs = Path(folder, "outputs")
        fill(outputs)

        page = start(outputs)
        with httpx.Client(base_url=page.local_url, timeout=60, trust_env=False) as http:
            times = [measure("first page, at the first start", show, http)]
            measure("reading the older videos, once", read_all, http)
        page.close(verbose=False)

        page = start(outputs)
        with httpx.Client(base_url=page.local_url, timeout=60, trust_env=False) as http:
            times.append(measure("first page, after a restart", show, http))
            times += [measure(f"first search for {search}", show, http, search) for search in SEARCHES]
            times.append(measure("first page, again", show, http, repeats=REPEATS))
        if arguments.browser:
            times += in_chromium(page.local_url)
        page.close(verbose=False)
    if max(times) >= LIMIT:
        sys.exit(f"The slowest took {max(times):.2f} s. The limit is {LIMIT:g} s.")


if __name__ == "__main__":
    main()
