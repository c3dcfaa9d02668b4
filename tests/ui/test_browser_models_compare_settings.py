"""The Models, Compare and Settings tabs in Chromium, against the real program and a stand-in hub on loopback."""

import json
import re
from pathlib import Path

import pytest
from browsing import HTML, PHONE, box, choose, field, fits, plays, press, tab
from model_files import FINETUNE, ID, TRANSFORMER, publish_tiny, write_comfyui
from playwright.sync_api import expect
from processes import until
from served import App

from reelwright.job.settings import load_settings
from reelwright.output import read_job
from tests.catalogue.stand_in_hub import StandInHub

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hub():
    hub = StandInHub()
    yield hub
    hub.close()


@pytest.fixture(scope="module")
def comfyui(tmp_path_factory):
    return write_comfyui(tmp_path_factory.mktemp("user") / "ComfyUI")


@pytest.fixture(scope="module")
def app(browser, hub, comfyui, tmp_path_factory):
    user = dict.fromkeys(("HOME", "USERPROFILE"), str(comfyui.parent))
    app = App(tmp_path_factory.mktemp("app"), env=user | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"})
    yield app
    app.program.stop()


def tab_to(page, name):
    """Presses Tab until the control with this name has the focus."""
    focused = "() => document.activeElement.ariaLabel || document.activeElement.innerText"
    for _ in range(150):
        page.keyboard.press("Tab")
        if (page.evaluate(focused) or "").strip() == name:
            return
    pytest.fail(f"the keyboard does not reach {name}")


def enter(page, name):
    tab_to(page, name)
    page.keyboard.press("Enter")


def test_a_first_start_offers_comfyui_whose_checkpoints_are_listed_and_chosen(visit, comfyui, app_queue):
    page = visit()
    press(page, f"Use {comfyui}")
    expect(page.locator("#folders")).to_contain_text("Found 3 checkpoints, 1 LoRA.")
    expect(page.locator("#banner")).to_be_hidden()
    box(page, "Model folder").fill(f"{comfyui}x")
    page.keyboard.press("Enter")
    expect(page.locator(".toast-body", has_text="is not a folder")).to_be_visible()
    assert load_settings().model_folders == (str(comfyui),)

    press(page, f"Use: {FINETUNE}")
    expect(page.locator("#generate-tab")).to_be_visible()
    app_queue.pause(True)
    field(page, "Prompt").fill("a harbour")
    press(page, "Generate")
    [entry] = until(lambda: app_queue.entries("waiting"))
    assert Path(entry.job["model"]).name == FINETUNE

    tab(page, "Models")
    press(page, f"Stop using {comfyui}")
    expect(page.locator("#files")).not_to_contain_text(FINETUNE)
    page = visit()
    tab(page, "Models")
    expect(page.locator("#catalogue")).to_contain_text("ready")
    expect(page.locator("#banner")).to_be_hidden()


def test_a_model_is_downloaded_cancelled_downloaded_again_used_and_removed(visit, app, app_queue, hub, tiny_wan):
    """The Models tab is worked by keyboard alone."""
    publish_tiny(hub, tiny_wan)
    hub.faults[TRANSFORMER] = ["stall"]
    page = visit()
    row = page.locator(f'[data-item="{ID}"]')
    enter(page, "Models")
    expect(row).to_contain_text("to fetch")
    enter(page, f"Download: {ID}")
    until(hub.is_stalling.is_set)
    expect(page.locator("#tray progress")).to_have_attribute("aria-label", re.compile(r"\d of \d"))
    enter(page, f"Cancel: Downloading {ID}")
    expect(row.get_by_role("button", name="Download")).to_be_visible()
    enter(page, f"Download: {ID}")
    expect(row.locator(".rw-badge")).to_have_text("ready")

    hub.requests.clear()
    enter(page, f"Use: {ID}")
    expect(page.locator("#generate-tab")).to_be_visible()
    field(page, "Prompt").fill("a cat")
    press(page, "Generate")
    [entry] = until(lambda: app_queue.entries("done", "failed"))
    assert (entry.error, read_job(Path(entry.output)).model, hub.requests) == (None, ID, [])

    enter(page, "Models")
    question = page.get_by_role("dialog")
    for answer in ("Escape", "Enter"):  # neither deletes
        enter(page, f"Remove: {ID}")
        expect(question).to_contain_text("This frees")
        page.keyboard.press(answer)
        expect(page.locator(".rw-question dialog")).to_have_count(0)
    assert list(app.home.glob("models/**/*.safetensors"))
    enter(page, f"Remove: {ID}")
    expect(question).to_be_visible()
    enter(page, "Delete")
    expect(row).to_contain_text("to fetch")
    assert not list(app.home.glob("models/**/*.safetensors"))


def test_a_licence_is_shown_and_accepted_before_a_download_is_offered(visit):
    page = visit()
    row = page.locator('[data-item="minimax-h3"]')
    tab(page, "Models")
    expect(row.get_by_role("button")).to_have_text(["Licence"])
    press(row, "Licence: minimax-h3")
    expect(page.get_by_role("dialog")).to_contain_text("grants you no rights")
    assert load_settings().accept_licences == ()
    press(page.get_by_role("dialog"), "I have read it, and accept")
    expect(row.get_by_role("button")).to_have_text(["Download"])


def test_a_double_click_queues_one_comparison_and_a_second_keeps_the_first(visit, app_queue):
    page = visit()
    field(page, "Prompt").fill(HTML)
    tab(page, "Compare")
    expect(page.locator("#comparison")).to_contain_text("No comparison yet")
    choose(page, "Vary", "Steps")
    box(page, "Values").fill("2, 1")
    app_queue.pause(True)
    page.get_by_role("button", name="Run the comparison").dblclick()
    expect(page.get_by_text("in the queue already")).to_be_visible()
    assert app_queue.counts() == {"waiting": 1}
    app_queue.pause(False)
    rows = page.locator("#comparison tr")
    expect(rows).to_contain_text(["Speed", re.compile(r"1\.00x.*reference"), re.compile(r"\dx.*\d dB")])
    expect(page.locator("#comparison")).to_contain_text("above 40 dB")
    plays(page, "sheet")

    box(page, "Values").fill("1")
    choose(page, "Also vary", "Attention")
    page.get_by_role("checkbox", name="int8").check()
    enter(page, "Run the comparison")
    expect(rows).to_contain_text(["Steps and attention", "sdpa", "int8"])
    history = page.locator("#history .rw-job")
    expect(history).to_contain_text(["attention: sdpa, int8", HTML])
    press(history.last, "Show")
    expect(rows.first).not_to_contain_text("attention")
    press(history.last, "Forget")
    press(page.get_by_role("dialog"), "Forget")
    expect(history).to_contain_text(["attention: sdpa, int8"])
    expect(history).to_have_count(1)
    assert page.evaluate("window.hacked") is None


def test_the_attention_modes_to_compare_follow_the_forms_model(visit):
    page = visit()
    tab(page, "Compare")
    expect(page.locator("#compare-tab")).to_contain_text("The job on the Generate tab")
    page.get_by_role("checkbox", name="int8").check()
    expect(page.get_by_role("checkbox", name="veda")).to_have_count(0)
    tab(page, "Generate")
    field(page, "Model").click()
    page.locator('.rwf-offer[data-value="minimax-h3"]').click()
    tab(page, "Compare")
    expect(page.get_by_role("checkbox", name="veda")).to_be_visible()
    expect(page.get_by_role("checkbox", name="int8")).to_be_checked()


def test_a_stale_second_tab_saves_only_what_is_edited_in_it(visit, app):
    fresh, stale = visit(), visit()
    for page in (fresh, stale):
        tab(page, "Settings")
        expect(box(page, "Output folder")).to_have_value("outputs")
    box(fresh, "RAM limit").fill("12")
    fresh.keyboard.press("Enter")
    expect(fresh.get_by_text("RAM limit in GiB: 12")).to_be_visible()
    choose(fresh, "CUDA graphs", "off")
    expect(fresh.get_by_text("CUDA graphs: off")).to_be_visible()

    stale.get_by_label("CUDA graphs", exact=True).click()
    stale.keyboard.press("Escape")
    box(stale, "RAM limit").focus()
    box(stale, "Output folder").focus()
    expect(box(stale, "RAM limit")).to_have_value("12")
    saved = json.loads((app.home / "settings.json").read_text())
    assert (saved["ram"], saved["graphs"], "output_dir" in saved) == (12, "off", False)


def test_settings_runs_the_benchmark(visit):
    page = visit()
    enter(page, "Settings")
    expect(page.locator("#doctor")).to_contain_text("not measured")
    enter(page, "Run the benchmark")
    expect(page.locator("#measuring")).to_contain_text("Running the benchmark")
    expect(page.locator("#bench table").first).to_contain_text(re.compile(r"sdpa.*\d", re.DOTALL))
    expect(page.locator("#doctor")).to_contain_text("usable")


def test_on_a_phone_every_tab_is_in_view_and_buttons_are_large(visit):
    page = visit()
    page.set_viewport_size(PHONE)
    for name, content in {"Compare": "#comparison p", "Models": "#catalogue .rw-job", "Settings": "#doctor p"}.items():
        tab(page, name)
        expect(page.locator(content).first).to_be_visible()
        expect(page.get_by_role("tab")).to_have_count(6)
        targets = f"[role=tab], #{name.lower()}-tab :is(.rw-button, button.md, button.lg):visible"
        assert fits(page, targets)
        assert min(target.bounding_box()["height"] for target in page.locator(targets).all()) >= 44
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
