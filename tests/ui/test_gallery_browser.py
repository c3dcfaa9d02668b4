"""The Gallery and Queue tabs in Chromium, against the real program with a fake renderer."""

import wave
from pathlib import Path

import av
import pytest
import stand_in
from browsing import HTML, PHONE, fits, plays, press, tab
from playwright.sync_api import expect
from processes import until
from served import App
from videos import SMALL, add_many, add_video

from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.runner import Runner
from shared.media.inputs import load_video

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def app(browser, tmp_path_factory):
    app = App(tmp_path_factory.mktemp("app"), script=stand_in.__file__)
    yield app
    app.program.stop()


@pytest.fixture
def gallery(visit, app):
    """Opens the gallery on so many videos."""

    def gallery(count):
        add_many(app.outputs, count)
        page = visit()
        tab(page, "Gallery")
        expect(titles(page).first).to_have_text(f"clip {count - 1:03}")
        return page

    return gallery


@pytest.fixture
def add_job(app_queue):
    runner = Runner(Settings(device="cpu"))
    return lambda prompt, **options: app_queue.add(runner.prepare(Job.parse(SMALL | {"prompt": prompt} | options)).job)


def titles(page, state=""):
    return page.locator(f".rwg-tile{state and f'[data-state={state}]'} .rwg-title")


def tile(page, number):
    return page.locator(".rwg-tile", has_text=f"clip {number:03}")


def row(page, id):
    return page.locator(f'#queue-tab [data-job="{id}"]')


def keys(page, *names):
    for name in names:
        page.keyboard.press(name)


def tab_to(page, selector):
    """Presses Tab until that element has the focus."""
    for _ in range(40):
        if page.evaluate("(selector) => document.activeElement.matches(selector)", selector):
            return
        keys(page, "Tab")
    pytest.fail(f"Tab does not reach {selector}")


def saved(app):
    return sorted(path.stem for path in app.outputs.glob("*.mp4"))


def test_a_night_is_sorted_by_keyboard_and_each_step_is_undone(gallery, app):
    page = gallery(5)
    tab_to(page, ".rwg-picture")
    plays(page, "grid")
    keys(page, "Enter")
    plays(page, "clip")
    keys(page, "k", "x", "Delete")
    expect(page.locator("#about .rwg-prompt")).to_have_text("clip 001")
    until(lambda: saved(app) == list("0134"))
    keys(page, "Escape")
    expect(tile(page, 1).locator(".rwg-picture")).to_be_focused()
    expect(titles(page, "kept")).to_have_text(["clip 004"])
    expect(titles(page, "rejected")).to_have_text(["clip 003"])

    keys(page, "Space", "ArrowRight")
    expect(tile(page, 0).locator(".rwg-picture")).to_be_focused()
    keys(page, "Space", "Delete")
    until(lambda: saved(app) == list("34"))
    keys(page, "z", "z", "z")
    expect(titles(page, "unsorted")).to_have_text([f"clip 00{number}" for number in (3, 2, 1, 0)])
    assert saved(app) == list("01234")
    page.reload()
    tab(page, "Gallery")
    expect(titles(page, "kept")).to_have_text(["clip 004"])


def test_a_range_is_deleted_once_by_a_double_click_then_restored_or_destroyed(gallery, app):
    page = gallery(6)
    tile(page, 4).get_by_role("checkbox").click()
    tile(page, 2).locator(".rwg-picture").click(modifiers=["Shift"])
    press(page.get_by_role("toolbar"), "Delete")
    expect(page.locator(".rwg-message")).to_contain_text("3 videos moved to the trash")
    tile(page, 5).locator(".rwg-picture").click()
    page.locator("#clip").get_by_role("button", name="Delete", exact=True).dblclick()
    press(page, "Close")
    press(page, "Trash 4")
    expect(titles(page)).to_have_count(4)
    assert saved(app) == list("01")

    tile(page, 3).get_by_role("checkbox").click()
    press(page, "Restore")
    until(lambda: saved(app) == list("013"))
    press(page, "Select all")
    page.once("dialog", lambda question: question.accept())
    press(page, "Delete for good")
    expect(page.get_by_text("The trash is empty")).to_be_visible()
    until(lambda: len(list(app.outputs.rglob("*.mp4"))) == 3)


def test_a_reject_that_is_kept_after_all_is_not_deleted_with_the_others(gallery, app):
    page = gallery(3)
    press(page, "Select all")
    keys(page, "x")
    press(page, "Rejected 3")
    tile(page, 1).hover()
    press(tile(page, 1), "Keep")
    press(page, "Select all")
    press(page.get_by_role("toolbar"), "Delete")
    expect(page.locator(".rwg-message")).to_contain_text("moved to the trash")
    assert saved(app) == ["1"]


def test_arrivals_move_nothing_under_the_pointer_and_the_page_is_kept(gallery, app):
    page = gallery(60)
    tile(page, 58).hover()
    place = tile(page, 58).bounding_box()
    add_video(app.outputs / "new.mp4", HTML, seed=1234567)
    expect(page.get_by_role("button", name="1 new")).to_be_visible()
    assert tile(page, 58).bounding_box() == place
    page.mouse.click(place["x"] + 100, place["y"] + 100)
    expect(page.locator("#about .rwg-prompt")).to_have_text("clip 058")
    press(page, "Close")
    page.mouse.move(0, 0)
    expect(titles(page).first).to_have_text(HTML)

    for number in (2, 3):
        press(page, "Older")
        expect(page.get_by_text(f"Page {number} of 3")).to_be_visible()
    tab(page, "Queue")
    tab(page, "Gallery")
    expect(titles(page).first).to_have_text("clip 012")
    page.reload()
    tab(page, "Gallery")
    expect(titles(page).first).to_have_text("clip 012")
    for search, found in [('"clip 007"', "clip 007"), ("1234567", HTML)]:
        page.get_by_role("searchbox").fill(search)
        expect(titles(page)).to_have_text([found])
    assert page.evaluate("window.hacked") is None

    app.outputs.rename(app.outputs.with_name("unplugged"))
    expect(page.locator("#gallery-tab")).to_contain_text("Plug its disk in")
    expect(page.get_by_text("No videos yet")).to_be_hidden()


def test_a_video_is_finished_with_an_uploaded_track(gallery, app_queue):
    with wave.open("my song.wav", "wb") as track:
        track.setparams((1, 2, 16000, 0, "NONE", ""))
        track.writeframes(bytes(range(256)) * 100)
    page = gallery(1)
    tile(page, 0).locator(".rwg-picture").click()
    press(page, "Finish…")
    form = page.locator(".rwg-finisher")
    form.get_by_label("Delivered size").fill("wide")
    press(form, "Add to the queue")
    expect(form.get_by_role("alert")).to_contain_text("Delivered size")
    form.get_by_label("Delivered size").fill("64x48")
    form.locator("[name=audio]").select_option("track")
    form.locator("[type=file]").set_input_files("my song.wav")
    form.get_by_role("button", name="Add to the queue").dblclick()
    [entry] = until(lambda: app_queue.entries("done", "failed"))
    with av.open(entry.saved_video()) as video:
        assert (video.streams.video[0].width, len(video.streams.audio)) == (64, 1)
    assert app_queue.counts() == {"done": 1}


def test_extend_gives_the_whole_video(gallery, app, app_queue):
    app_queue.pause(True)
    page = gallery(1)
    tile(page, 0).locator(".rwg-picture").click()
    press(page.locator("#clip"), "Extend")
    expect(page.locator("#continue_from video")).to_be_visible()
    press(page, "Generate")
    [entry] = until(lambda: app_queue.entries("waiting"))
    result = Runner(Settings(device="cpu")).generate(Job.parse(entry.job))
    source, whole = (load_video(path, 16).astype(float) for path in (app.outputs / "0.mp4", result.output))
    assert len(whole) > len(source) and abs(whole[: len(source)] - source).mean() < 3


def test_a_repeated_press_acts_on_the_row_that_was_meant(visit, app_queue, add_job):
    app_queue.pause(True)
    a, b, c, d = map(add_job, "abcd")
    page = visit()
    tab(page, "Queue")
    row(page, a).get_by_role("button", name="Cancel").dblclick(delay=150)
    expect(row(page, a)).to_contain_text("cancelled")
    row(page, d).get_by_role("button", name="Move up").focus()
    for order in ("bdca", "dbca"):
        keys(page, "Enter")
        expect(page.locator("#queue-tab .rw-job .rw-prompt")).to_have_text(list(order))
    row(page, d).get_by_role("button", name="Cancel").focus()
    keys(page, "Enter")
    expect(row(page, d)).to_contain_text("cancelled")
    keys(page, "Enter")
    press(row(page, b), "Edit")
    until(lambda: app_queue.get(b).is_held)
    app_queue.pause(False)
    until(lambda: app_queue.get(c).status == "done")
    assert [app_queue.get(id).status for id in (a, b, d)] == ["cancelled", "waiting", "cancelled"]


def test_both_tabs_fit_a_phone_and_a_folder_of_frames_plays(visit, app_queue, add_job):
    done = add_job("frames", format="png")
    until(lambda: app_queue.get(done).output)
    app_queue.pause(True)
    add_job("waiting")
    page = visit()
    tab(page, "Queue")
    page.set_viewport_size(PHONE)

    def is_usable(scope):
        buttons = f"{scope} :is(button, a, select):visible"
        return fits(page, buttons) and min(each.bounding_box()["height"] for each in page.locator(buttons).all()) >= 44

    expect(row(page, done)).to_be_visible()
    assert is_usable("#queue-tab")
    with page.expect_download() as download:
        row(page, done).get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == f"{Path(app_queue.get(done).output).name}.zip"
    press(row(page, done), "Play")
    plays(page, "queue-tab")
    press(page, "Close")

    tab(page, "Gallery")
    expect(titles(page)).to_have_text(["frames"])
    assert is_usable("#gallery-tab")
    page.locator(".rwg-picture").click()
    plays(page, "clip")
    video = page.locator("#clip video").bounding_box()
    assert is_usable("#clip") and video["y"] + video["height"] < PHONE["height"]
