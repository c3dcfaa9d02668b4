"""The Generate tab in Chromium, against the real program and the demo model."""

import re
from pathlib import Path

import pytest
from browsing import HTML, PHONE, drop, field, fits, plays, press, tab
from PIL import Image
from playwright.sync_api import expect
from processes import ROOT, until

from reelwright.output import read_job
from tests.finishing.finishing_files import music, probe
from tests.ui.form_user import lora, photo, video


@pytest.fixture
def queue(app_queue):
    app_queue.pause(True)
    return app_queue


def settled(page):
    expect(page.locator("#form")).to_have_attribute("aria-busy", "false")


def waiting(queue):
    return [entry.job for entry in queue.entries("waiting")]


def tab_to(page, name, backwards=False):
    """Presses Tab until the control of that name has the focus."""
    name_of_focused = """() => {
        const control = document.activeElement;
        const title = control.matches('summary') ? control.querySelector('b') : control.labels?.[0] ?? control;
        return control.ariaLabel ?? title?.textContent.trim();
    }"""
    for _ in range(80):
        page.keyboard.press("Shift+Tab" if backwards else "Tab")
        if page.evaluate(name_of_focused) == name:
            return
    pytest.fail(f"the keyboard does not reach {name}")


@pytest.mark.slow
def test_the_form_survives_a_reload_and_the_network_and_a_double_click_acts_once(visit, queue):
    page = visit()
    drop(page, photo())
    expect(page.locator("#image img")).to_have_js_property("naturalWidth", 96)
    field(page, "Prompt").fill(HTML)
    page.reload()  # before the prompt has been sent
    expect(field(page, "Prompt")).to_have_value(HTML)

    page.context.set_offline(True)
    field(page, "Seconds").fill("2")
    press(page, "Generate")
    expect(page.locator("#said")).to_contain_text("no answer")
    page.context.set_offline(False)
    expect(page.locator("#plan")).to_contain_text("33 frames")
    assert waiting(queue) == []

    page.locator("#generate").dblclick(delay=150)
    expect(page.locator("#said")).to_contain_text("Queued as job")
    settled(page)
    (job,) = waiting(queue)
    assert (job["prompt"], job["frames"], Path(job["image"]).name) == (HTML, 33, "photo.png")
    expect(page.locator("#status .rw-prompt")).to_have_text(HTML)

    tab(page, "Queue")
    press(page, "Edit")
    expect(page.locator("#editing")).to_be_visible()
    field(page, "Prompt").fill("a blue square")
    page.locator("#generate").dblclick(delay=300)
    expect(field(page, "Prompt")).to_have_value(HTML)
    settled(page)
    assert [job["prompt"] for job in waiting(queue)] == ["a blue square"]
    assert page.evaluate("window.hacked") is None


@pytest.mark.slow
def test_a_clip_of_shots_with_sound_a_rate_and_a_size_is_made_by_keyboard_alone(visit, queue):
    page = visit()
    keys = page.keyboard
    page.on("filechooser", lambda chooser: chooser.set_files(music()))  # the system's own dialog

    def enter(name, text=None):
        tab_to(page, name)
        if text is None:
            keys.press("Enter")
        else:
            keys.type(text)

    enter("Preset")
    keys.type("draft")
    keys.press("Enter")
    expect(page.locator("#f-preset")).to_have_text("draft")
    enter("Add a shot")
    expect(page.get_by_role("group", name="Shot 2").get_by_label("Prompt")).to_be_focused()
    keys.type("a blue square moving up")
    enter("Add a shot")
    expect(page.get_by_role("group", name="Shot 3").get_by_label("Prompt")).to_be_focused()
    keys.type("a green triangle moving down")
    tab_to(page, "Start with a cut", backwards=True)
    keys.press("Space")
    enter("Move up")
    expect(page.get_by_role("group", name="Shot 2").get_by_label("Move up")).to_be_focused()
    tab_to(page, "Add a shot")
    enter("Seconds", "0.5")
    enter("Finishing")
    enter("Choose: Sound track")
    expect(page.locator("#audio figcaption")).to_contain_text("My song")
    enter("Delivered frame rate", "32")
    enter("Interpolator", "ff")
    enter("Delivered size", "96x72")
    enter("Seed, size and frames")
    enter("Size", "64x64")
    enter("Sampling")
    enter("Steps", "2")
    enter("Generate")
    queue.pause(False)
    plays(page, "player")

    (entry,) = queue.entries("done")
    made, job = probe(Path(entry.output)), read_job(Path(entry.output))
    assert made.shape == (96, 72, 32, 48)
    assert made.sound_seconds
    assert [(shot.prompt, shot.cut) for shot in job.shots[1:]] == [
        ("a green triangle moving down", True),
        ("a blue square moving up", None),
    ]


@pytest.mark.slow
def test_a_model_is_found_by_a_part_of_its_name_and_a_preset_is_saved_and_deleted(visit, queue):
    lora("harbour.safetensors")
    page = visit()
    press(page, "From a photo")
    field(page, "Model").click()
    page.keyboard.type("A14B")
    offers = page.locator(".rwf-offer:visible")
    expect(offers.filter(has_text="wan2.2-i2v-a14b")).to_contain_text("GB to download")
    expect(offers.filter(has_text=re.compile("t2v|5b"))).to_have_count(0)
    offers.filter(has_text="wan2.2-i2v-a14b").click()
    expect(page.locator("#plan")).to_have_text(re.compile(r"Add the Start image\. [\d.]+ GB to download"))
    press(page, "From text")
    expect(field(page, "Model")).to_contain_text("Demo")

    page.locator("#group-loras summary").click()
    press(page, "Add a LoRA")
    field(page, "LoRA 1").fill("harbour.safetensors")
    page.get_by_text("Save as a preset").click()
    field(page, "Preset name").fill("So Tiny")
    page.keyboard.press("Enter")
    expect(page.locator("#said")).to_contain_text('"so-tiny"')
    press(page, "Reset")
    field(page, "Preset").click()
    offers.filter(has_text="so-tiny").click()
    expect(page.locator(".rwf-preset")).to_contain_text("LoRA: harbour")
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Delete…")
    expect(page.locator("#said")).to_contain_text("is deleted")


@pytest.mark.slow
def test_a_phone_photo_an_animation_and_a_control_preview(visit, queue):
    page = visit()
    press(page, "From a photo")
    heic = (ROOT / "tests/media/data/tiled.heic").read_bytes()  # six tiles of 512 x 512
    with page.expect_file_chooser() as chooser:
        press(page, "Choose: Start image")
    assert ".heic" in chooser.value.element.get_attribute("accept")
    chooser.value.set_files({"name": "IMG_0042.HEIC", "mimeType": "application/octet-stream", "buffer": heic})
    expect(page.locator("#notices")).to_contain_text("Start image (1536x1024)")
    expect(page.locator("#image img")).to_have_js_property("naturalWidth", 480)
    page.locator("#image input").set_input_files({"name": "cut.png", "mimeType": "image/png", "buffer": b"x"})
    expect(page.locator("#plan .rw-error")).to_contain_text('Start image: "cut.png"')
    press(page, "Remove: Start image")

    press(page, "Restyle")
    first, *rest = (Image.new("L", (64, 64), 20 * number) for number in range(9))
    first.save("ComfyUI_00001_.webp", save_all=True, append_images=rest, duration=62)
    page.locator("#video input").set_input_files("ComfyUI_00001_.webp")
    expect(page.locator("#notices")).to_contain_text("Video to restyle has 9")

    press(page, "Follow a video")
    page.locator("#control_video input").set_input_files(video())
    field(page, "Follow its").select_option("grey")
    page.locator("#group-seed summary").click()
    field(page, "Size").fill("64x64")
    press(page, "Preview what the model is given")
    plays(page, "f-previewing")
    field(page, "Follow its").select_option("none")
    expect(page.locator("#f-previewing video")).to_have_count(0)


@pytest.mark.slow
def test_on_a_phone_all_fits_and_the_button_and_the_video_are_in_view(visit, queue):
    page = visit()
    page.set_viewport_size(PHONE)
    press(page, "From a photo")
    page.locator("#image input").set_input_files(photo())
    press(page, "Add a shot")
    page.locator("#group-sampling summary").click()
    field(page, "Steps").fill("2")
    page.evaluate("scrollTo(0, 0)")
    expect(page.locator("#generate")).to_be_in_viewport(ratio=1)
    targets = "#form :is(button:not(.rwf-link), select, input[type=text], .rwf-group > summary):visible"
    assert fits(page, targets)
    assert min(page.locator(targets).evaluate_all("(all) => all.map((each) => each.offsetHeight)")) >= 44
    field(page, "Steps").scroll_into_view_if_needed()
    press(page, "Generate")
    until(lambda: waiting(queue))
    queue.pause(False)
    plays(page, "player")
    expect(page.locator("#player")).to_be_in_viewport()
    page.reload()
    plays(page, "player")
    assert field(page, "Prompt").first.bounding_box()["y"] < page.locator("#player").bounding_box()["y"]
