"""The page in Chromium, against the real program and the demo model."""

import re
from pathlib import Path

import psutil
import pytest
from browsing import HTML, LAPTOP, PHONE, choose, drop, field, fits, plays, press, tab
from playwright.sync_api import expect
from processes import until

from reelwright.output import read_job


@pytest.fixture
def queue(app_queue):
    return app_queue


def make_small(page):
    page.locator("#group-seed summary").click()
    page.locator("#group-sampling summary").click()
    for label, value in {"Size": "64x64", "Frames": "5", "Steps": "2"}.items():
        field(page, label).fill(value)


def generate(page, queue, prompt):
    field(page, "Prompt").fill(prompt)
    press(page, "Generate")
    return until(lambda: [e.id for e in queue.entries("waiting", "running", "done") if e.job["prompt"] == prompt])[0]


def from_the_gallery(page, action):
    tab(page, "Gallery")
    expect(page.locator(".rwg-picture")).to_have_count(1)
    if not page.get_by_role("button", name=action, exact=True).is_visible():
        page.locator(".rwg-picture").click()
    press(page, action)


def test_a_video_is_made_played_reused_and_continued_and_its_prompt_stays_text(visit, queue, app):
    page = visit()
    make_small(page)
    field(page, "Seed").fill(str(2**64 - 1))
    id = generate(page, queue, HTML)
    plays(page, "player")
    video = Path(queue.get(id).output)
    assert (read_job(video).prompt, read_job(video).seed) == (HTML, 2**64 - 1)
    expect(page.locator("#status .rw-prompt")).to_have_text(HTML)
    expect(page.locator("#status")).to_contain_text("attention sdpa")
    maps = psutil.Process(app.program.process.pid).memory_maps() if psutil.LINUX else []
    assert not any("libtorch" in region.path for region in maps)

    field(page, "Size").fill(HTML)
    expect(page.locator("#plan")).to_contain_text("Size: '<img src=x")
    press(page, "Reset")
    expect(field(page, "Prompt")).to_have_value("")
    drop(page, video)
    expect(field(page, "Prompt")).to_have_value(HTML)
    expect(field(page, "Seed")).to_have_value(str(2**64 - 1))

    from_the_gallery(page, "Extend")
    expect(page.locator("#continue_from video")).to_be_visible()
    from_the_gallery(page, "Last frame")
    expect(page.locator("#image img")).to_be_visible()
    queue.pause(True)
    job = queue.get(generate(page, queue, "a blue square")).job
    assert (Path(job["image"]).name, job.get("continue_from"), job["size"]) == ("last-frame.png", None, "64x64")

    from_the_gallery(page, "Reuse settings")
    expect(field(page, "Prompt")).to_have_value(HTML)
    assert page.evaluate("window.hacked") is None


@pytest.mark.slow
def test_three_jobs_are_reordered_edited_and_made_with_the_page_closed(visit, queue, app):
    page = visit()
    make_small(page)
    tab(page, "Queue")
    press(page, "Pause")
    until(queue.is_paused)
    tab(page, "Generate")
    first, _, third = (generate(page, queue, f"a {colour} circle") for colour in ("red", "green", "blue"))
    tab(page, "Queue")
    page.set_viewport_size(PHONE)
    press(page.locator(f'.rw-jobs [data-job="{third}"]'), "Run next")
    assert fits(page, ".rw-jobs .rw-button, #opener button")
    assert page.locator(".rw-jobs .rw-prompt").first.bounding_box()["width"] > 200
    page.set_viewport_size(LAPTOP)
    expect(page.locator(".rw-jobs .rw-prompt").first).to_have_text("a blue circle")
    press(page.locator(f'.rw-jobs [data-job="{first}"]'), "Edit")
    expect(field(page, "Prompt")).to_have_value("a red circle")
    field(page, "Prompt").fill("a yellow circle")
    press(page, f"Save job {first}")
    until(lambda: queue.get(first).job["prompt"] == "a yellow circle")
    page.close()
    queue.pause(False)
    until(lambda: queue.counts() == {"done": 3})

    page, last_first = visit(), ["a green circle", "a yellow circle", "a blue circle"]
    tab(page, "Queue")
    expect(page.locator(".rw-jobs .rw-job:has(.rw-done) .rw-prompt")).to_have_text(last_first)
    tab(page, "Gallery")
    expect(page.locator(".rwg-title")).to_have_text(last_first)


@pytest.mark.slow
def test_a_running_job_shows_its_progress_and_is_cancelled_then_modes_are_compared(visit, queue, app):
    page = visit()
    make_small(page)
    field(page, "Steps").fill("1000")
    field(page, "Frames").fill("17")
    id = generate(page, queue, "a red circle")
    expect(page.locator("#status")).to_contain_text(re.compile(r"Denoise: \d+ of 1,000, .* left"))
    expect(page.get_by_alt_text("Live preview")).to_be_visible()
    press(page.locator("#status"), "Cancel")
    expect(page.locator("#status .rw-badge")).to_have_text("cancelled")
    assert (queue.get(id).status, list(app.outputs.iterdir())) == ("cancelled", [])

    field(page, "Steps").fill("2")
    tab(page, "Compare")
    page.get_by_role("checkbox", name="int8").check()
    press(page, "Run the comparison")
    rows = page.locator("#comparison tr")
    expect(rows).to_contain_text(["PSNR", re.compile(r"sdpa[\d.]+ s.*B.*exact"), re.compile(r"int8[\d.]+ s.*\d dB")])
    plays(page, "sheet")


@pytest.mark.slow
def test_the_attention_mode_is_kept_over_a_restart(visit, app):
    page = visit()
    tab(page, "Settings")
    expect(page.locator("#doctor")).to_contain_text("not installed")
    choose(page, "Attention mode", "sage3")
    expect(page.locator("#warning")).to_contain_text('"sage3" cannot run')
    choose(page, "Attention mode", "int8")
    expect(page.get_by_text("Attention mode: int8")).to_be_visible()
    expect(page.locator("#warning")).to_be_hidden()
    page.close()
    app.program.stop()
    app.start()
    page = visit()
    expect(page.locator("#notices")).to_contain_text("attention int8")
    tab(page, "Settings")
    expect(page.get_by_label("Attention mode", exact=True)).to_have_value("int8")
