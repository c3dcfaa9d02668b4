"""The page in Chromium, against the real program and the demo model."""

import json
import os
import re
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from browsing import HTML, LAPTOP, PHONE, box, choose, drop, fits, plays, press, tab
from PIL import Image
from playwright.sync_api import expect
from processes import ROOT, until
from safetensors.numpy import save_file

from reelwright import Job
from reelwright.catalogue.local_files import loras_folder
from reelwright.catalogue.model import find_model
from reelwright.job.settings import Settings
from reelwright.output import read_job
from reelwright.runner import Runner
from shared.media.video import write_mp4


@pytest.fixture
def queue(app_queue):
    return app_queue


def make_small(page):
    page.get_by_text("Size, length and sampling").click()
    for label, value in {"Size": "64x64", "Frames": "5", "Steps": "2"}.items():
        box(page, label).fill(value)


def generate(page, queue, prompt):
    box(page, "Prompt").fill(prompt)
    press(page, "Generate")
    return until(lambda: [e.id for e in queue.entries("waiting", "running", "done") if e.job["prompt"] == prompt])[0]


def test_a_video_is_made_played_reused_and_continued_and_its_prompt_stays_text(visit, queue, app):
    page = visit()
    make_small(page)
    box(page, "Seed").fill(str(2**64 - 1))
    id = generate(page, queue, HTML)
    plays(page, "player")
    video = Path(queue.get(id).output)
    assert (read_job(video).prompt, read_job(video).seed) == (HTML, 2**64 - 1)
    expect(page.locator("#status .rw-prompt")).to_have_text(HTML)
    expect(page.locator("#status")).to_contain_text("attention sdpa")
    maps = psutil.Process(app.program.process.pid).memory_maps() if psutil.LINUX else []
    assert not any("libtorch" in region.path for region in maps)

    box(page, "Size").fill(HTML)
    press(page, "Generate")
    expect(page.locator(".toast-body", has_text="is not a width")).to_contain_text("<img src=x")
    press(page, "Reset")
    expect(box(page, "Prompt")).to_have_value("")
    drop(page, video)
    expect(box(page, "Prompt")).to_have_value(HTML)
    expect(box(page, "Seed")).to_have_value(str(2**64 - 1))

    tab(page, "Gallery")
    expect(page.locator(".rw-tile")).to_have_text(HTML)
    plays(page, "clip")
    press(page, "Continue")
    expect(page.locator("#continue_from video")).to_be_visible()
    tab(page, "Gallery")
    press(page, "Last frame")
    expect(page.locator("#image img")).to_be_visible()
    queue.pause(True)
    job = queue.get(generate(page, queue, "a blue square")).job
    assert (Path(job["image"]).name, job.get("continue_from"), job["size"]) == ("last-frame.png", None, "64x64")

    tab(page, "Gallery")
    expect(page.locator(".rw-tile")).to_have_count(1)
    press(page, "Reuse settings")
    expect(box(page, "Prompt")).to_have_value(HTML)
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
    expect(box(page, "Prompt")).to_have_value("a red circle")
    box(page, "Prompt").fill("a yellow circle")
    press(page, f"Save job {first}")
    until(lambda: queue.get(first).job["prompt"] == "a yellow circle")
    page.close()
    queue.pause(False)
    until(lambda: queue.counts() == {"done": 3})

    page, last_first = visit(), ["a green circle", "a yellow circle", "a blue circle"]
    tab(page, "Queue")
    expect(page.locator(".rw-jobs .rw-job:has(.rw-done) .rw-prompt")).to_have_text(last_first)
    tab(page, "Gallery")
    expect(page.locator(".rw-tile")).to_have_text(last_first)


@pytest.mark.slow
def test_a_running_job_shows_its_progress_and_is_cancelled_then_modes_are_compared(visit, queue, app):
    page = visit()
    make_small(page)
    box(page, "Steps").fill("1000")
    box(page, "Frames").fill("17")
    id = generate(page, queue, "a red circle")
    expect(page.locator("#status")).to_contain_text(re.compile(r"Denoise: \d+ of 1,000, .* left"))
    expect(page.get_by_alt_text("Live preview")).to_be_visible()
    press(page.locator("#status"), "Cancel")
    expect(page.locator("#status .rw-badge")).to_have_text("cancelled")
    assert (queue.get(id).status, list(app.outputs.iterdir())) == ("cancelled", [])

    box(page, "Steps").fill("2")
    tab(page, "Compare")
    page.get_by_role("checkbox", name="int8").check()
    press(page, "Run the comparison")
    rows = page.locator("#comparison tr")
    expect(rows).to_contain_text(["PSNR", re.compile(r"sdpa[\d.]+ s.*B.*exact"), re.compile(r"int8[\d.]+ s.*\d dB")])
    plays(page, "sheet")


@pytest.mark.slow
def test_the_form_follows_the_model_reads_wangp_and_saves_a_preset(visit, queue):
    width, layer = find_model("demo").spec.config.dim, "diffusion_model.blocks.0.self_attn.q"
    loras_folder().mkdir()
    pair = {f"{layer}.lora_A.weight": np.zeros((2, width), "f4"), f"{layer}.lora_B.weight": np.zeros((width, 2), "f4")}
    save_file(pair, loras_folder() / "harbour.safetensors")
    page = visit()
    expect(page.locator("#image")).to_be_visible()
    expect(page.locator("#control_video")).to_be_hidden()
    page.locator("#image input[type=file]").set_input_files(
        {"name": "cut.png", "mimeType": "image/png", "buffer": b"x"}
    )
    expect(page.locator("#plan .rw-error")).to_contain_text('"cut.png"')
    page.locator("#image").get_by_role("button", name="Remove Image").click()
    make_small(page)
    page.get_by_role("button", name="LoRAs").click()
    choose(page, "LoRA 1", "harbour.safetensors")
    box(page, "Strength").first.fill("1,0.5")
    expect(page.get_by_label("LoRA 2", exact=True)).to_be_visible()
    page.get_by_text("Save as a preset").click()
    page.get_by_placeholder("Name", exact=True).fill("So Tiny")
    press(page, "Save preset")
    expect(page.locator("#report")).to_contain_text('"so-tiny"')
    job = Runner(Settings(device="cpu")).prepare(Job(preset="so-tiny")).job
    assert (job.model, job.prompt, job.size, job.steps) == ("demo", "a red circle moving left", "64x64", 2)
    assert [(Path(lora.path).stem, lora.strength) for lora in job.loras] == [("harbour", (1, 0.5))]
    choose(page, "Preset", "so-tiny")
    expect(box(page, "Steps")).to_have_value("")
    expect(box(page, "Steps")).to_have_attribute("placeholder", "2")
    choose(page, "Preset", "lightning-t2v")
    expect(page.locator("#plan")).to_contain_text(re.compile("wan2.2-t2v-a14b|does not fit"))

    sample = ROOT / "tests/data/wangp/t2v_1.3B.json"
    drop(page, sample)
    expect(box(page, "Prompt")).to_have_value(re.compile("^A paper boat drifts"))
    expect(page.locator("#report")).to_contain_text("WanGP settings applied")
    expect(page.locator("#image")).to_be_hidden()
    expect(page.locator("#plan")).to_contain_text(re.compile("needs a download|does not fit"))
    drop(page, sample.with_name("start.png"))
    expect(page.locator(".toast-body", has_text="holds no settings")).to_contain_text('"start.png"')
    drop(page, sample.with_name("harbour.lset"))
    expect(page.locator("#plan")).to_contain_text("harbour_look.safetensors")
    expect(box(page, "Prompt")).to_have_value(re.compile("^A paper boat drifts"))


@pytest.mark.slow
def test_the_gallery_is_quick_with_a_thousand_videos_and_survives_deletions(visit, app):
    app.outputs.mkdir(exist_ok=True)
    record = json.dumps({"generator": "reelwright", "job": {"prompt": "clip ####", "model": "demo"}})
    write_mp4(Path("one.mp4"), [np.zeros((480, 832, 3), np.uint8)] * 5, (832, 480), 16, record)
    for number in range(1000):
        (file := app.outputs / f"{number}.mp4").write_bytes(
            Path("one.mp4").read_bytes().replace(b"####", b"%04d" % number)
        )
        os.utime(file, (number, number))
    (app.outputs / "damaged.mp4").write_text("no video")
    page = visit()
    tiles = page.locator(".rw-tile")

    def seconds(action, first_tile):
        start = time.monotonic()
        action()
        expect(tiles.first).to_have_text(first_tile)
        return round(time.monotonic() - start, 2)

    times = [
        seconds(lambda: tab(page, "Gallery"), "clip 0999"),
        seconds(lambda: press(page, "Older"), "clip 0987"),
        seconds(lambda: page.get_by_placeholder("Search prompts").fill("0001"), "clip 0001"),
    ]
    print(f"opening, paging and searching took {times} s")
    assert max(times[:2]) < 10
    (app.outputs / "1.mp4").unlink()
    press(page, "Reuse settings")
    expect(page.get_by_text("no longer in the output folder")).to_be_visible()
    tab(page, "Queue")
    tab(page, "Gallery")
    expect(page.locator("#grid")).to_contain_text("No videos match")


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
    expect(page.locator("#plan")).to_contain_text("attention int8")
    tab(page, "Settings")
    expect(page.get_by_label("Attention mode", exact=True)).to_have_value("int8")


@pytest.mark.slow
def test_a_phone_photo_and_an_animation_can_be_uploaded(visit, queue):
    page = visit()
    photo = (ROOT / "tests/media/data/tiled.heic").read_bytes()  # six tiles of 512 x 512
    unknown_to_windows = {"name": "IMG_0042.HEIC", "mimeType": "application/octet-stream", "buffer": photo}
    with page.expect_file_chooser() as chooser:
        page.locator("#image").click()
    assert ".heic" in chooser.value.element.get_attribute("accept")
    chooser.value.set_files(unknown_to_windows)
    expect(page.locator("#plan")).to_contain_text("image (1536x1024)")
    expect(page.locator("#image img")).to_have_js_property("naturalWidth", 1536)

    first, *rest = (Image.new("L", (64, 64), 20 * number) for number in range(9))
    first.save("ComfyUI_00001_.webp", save_all=True, append_images=rest, duration=62)
    page.locator("#video input[type=file]").set_input_files("ComfyUI_00001_.webp")
    expect(page.locator("#plan")).to_contain_text("video has 9")
