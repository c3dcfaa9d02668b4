"""The gallery, without a browser."""

import io
import json
import os
import shutil
import sys
import time
import zipfile
from pathlib import Path

import av
import numpy as np
import pytest
from browsing import HTML
from markupsafe import Markup
from own_routes import Refused, Routes
from PIL import Image
from videos import add_many, add_video

from reelwright.ui.gallery import index, verdicts
from reelwright.ui.gallery.cache import ClipCache
from shared.media.video import write_mp4

STORED = Path(__file__).parents[1] / "data" / "stored"


@pytest.fixture
def page(home):
    return Routes()


@pytest.fixture
def three(page):
    """The ids of the videos c, b and a."""
    for number, name in enumerate("abc"):
        add_video(page.outputs / f"{name}.mp4", name, written=number)
    return page.ids()


def names(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


def test_a_search_finds_any_setting(page):
    wink = {"path": "C:\\Users\\fred\\loras\\Wink_v2.safetensors", "strength": 0.8}
    add_video(page.outputs / "one.mp4", "A Red circle", seed=42, loras=[wink], guidance=5.0, riflex=True)
    add_video(page.outputs / "two.mp4", "a circle, red, 16:9", seed=1428571428, model="wan2.2-i2v-a14b", riflex=False)
    add_video(page.outputs / "Straße.MP4", "cafe\u0301", negative_prompt="red", shots=[{}, {"prompt": "a boat"}])
    one, two, three = "A Red circle", "a circle, red, 16:9", "cafe\u0301"
    expected = {
        "": {one, two, three},
        '"red circle"': {one},
        "\u201cred  circle\u201d": {one},
        '"red circ': {one},
        "circle RED": {one, two},
        "red": {one, two, three},
        "prompt:red": {one, two},
        'red -"a circle"': {one, three},
        "42": {one},
        "seed:1428571428": {two},
        "14285": {two},
        "A14B": {two},
        "model:demo -boat": {one},
        "prompt:boat": {three},
        "lora:wink 0.8": {one},
        "fred": set(),
        "guidance:5.0": {one},
        "riflex": {one},
        "riflex:false": {two},
        "16:9": {two},
        "caf\u00e9 strasse": {three},
        "(.*": set(),
    }
    assert {search: set(page.titles(search=search)) for search in expected} == expected
    view = page.view()
    assert (view["models"], view["loras"]) == (["demo", "wan2.2-i2v-a14b"], ["Wink_v2.safetensors"])
    assert (page.titles(model="wan2.2-i2v-a14b"), page.titles(lora="Wink_v2.safetensors")) == ([two], [one])
    os.utime(page.outputs / "one.mp4", (0, time.time() - 13 * 3600))
    assert (len(page.ids(hours=12)), len(page.ids(hours=24))) == (2, 3)
    with pytest.raises(Refused, match="422"):
        page.view(search="a" * 1001)


def test_every_setting_and_the_file_are_shown_as_text(page):
    prompt = HTML + " and so on" * 100
    loras = [{"path": "/loras/wink.safetensors", "strength": [1, 0.5], "expert": "high"}]
    video = add_video(page.outputs / "it's & more.mp4", prompt, loras=loras, seed=2**64 - 1, shots=[{"prompt": HTML}])
    [id] = page.ids()
    details = page.get(f"/gallery/details/{id}").json()
    for text in (
        prompt,
        str(video),
        "/loras/wink.safetensors",
        "· Strength: 1, 0.5",
        "high",
        str(2**64 - 1),
        f"1. {HTML}",
    ):
        assert text in Markup(details).unescape()
    assert "<img src=x" not in details + page.post("/gallery/tiles", ids=[id])[id]
    assert page.get(f"/gallery/file/{id}").content == video.read_bytes()
    assert page.get(f"/gallery/video/{id}", headers={"range": "bytes=4-7"}).content == b"ftyp"
    assert Image.open(io.BytesIO(page.get(f"/gallery/thumbnail/{id}").content)).size == (32, 32)


def test_odd_files_and_edited_records_do_not_stop_the_gallery(page):
    odd = {"loras": [1, {"path": None}], "shots": "x", "model": [], "seed": {"a": [None]}, "new_key": "\ud800"}
    add_video(page.outputs / "edited.mp4", 7, **odd)
    add_video(page.outputs / "no record.mp4", None)
    shutil.copy(STORED / "video-1.mp4", page.outputs)
    shutil.copytree(STORED / "frames-1", page.outputs / "frames-1")
    if sys.platform == "linux":
        shutil.copy(STORED / "video-1.mp4", page.outputs / os.fsdecode(b"caf\xe9.mp4"))
    listed = len(names(page.outputs))
    (page.outputs / "damaged.mp4").write_text("no video")
    (page.outputs / "empty.mp4").touch()
    (page.outputs / "Best of May").mkdir()
    ids = page.ids(search="-nothing -seed:99")
    assert len(ids) == len(page.post("/gallery/tiles", ids=ids)) == listed
    for id in ids:
        assert all(page.get(f"/gallery/{route}/{id}").content for route in ("details", "thumbnail", "file"))
    page.post("/gallery/judge", verdicts=dict.fromkeys(ids, "kept"))
    assert page.view()["counts"] == {"kept": listed}


@pytest.mark.parametrize(("rotation", "trimmed"), [(0, 0), (90, 0), (0, 2)])
def test_a_thumbnail_is_the_first_frame_as_a_player_shows_it(page, rotation, trimmed):
    pictures = [np.full((480, 832, 3), (200, 40 * number, 30), np.uint8) for number in range(5)]
    for picture in pictures:
        picture[:240, :416] = 0
    write_mp4(Path("plain.mp4"), pictures, (832, 480), 16, "")
    page.outputs.mkdir()
    with av.open("plain.mp4") as plain, av.open(str(page.outputs / "a.mp4"), "w") as edited:
        stream = edited.add_stream_from_template(plain.streams.video[0])
        stream.set_display_rotation(rotation)
        for packet in filter(lambda packet: packet.size, plain.demux()):
            packet.pts, packet.dts = (time - trimmed * packet.duration for time in (packet.pts, packet.dts))
            packet.stream = stream
            edited.mux(packet)
    thumbnail = Image.open(io.BytesIO(page.get(f"/gallery/thumbnail/{page.ids()[0]}").content))
    expected = Image.fromarray(pictures[trimmed]).resize((400, 231)).rotate(rotation, expand=True)
    assert np.abs(np.asarray(thumbnail, float) - np.asarray(expected)).mean() < 3


def test_a_folder_of_frames_plays_at_its_rate_and_downloads_as_a_zip(page):
    add_video(page.outputs / "frames", "a", fps=24)
    [id] = page.ids()
    with av.open(io.BytesIO(page.get(f"/gallery/video/{id}").content)) as video:
        assert (video.streams.video[0].average_rate, len(list(video.decode(video=0)))) == (24, 5)
    assert "00004.png" in zipfile.ZipFile(io.BytesIO(page.get(f"/gallery/file/{id}").content)).namelist()
    trashed = page.post("/gallery/delete", ids=[id])["ids"]
    assert names(page.outputs) == []
    trashed = page.post("/gallery/delete", ids=page.post("/gallery/restore", ids=trashed)["ids"])["ids"]
    page.post("/gallery/destroy", ids=trashed)
    assert list(page.outputs.rglob("*.png")) == []


def test_verdicts_are_undone_and_move_with_the_folder_but_pass_to_no_namesake(page, three):
    c, b, a = three
    files = {path: path.read_bytes() for path in page.outputs.iterdir()}
    page.post("/gallery/judge", verdicts={a: "kept", b: "rejected"})
    before = page.post("/gallery/judge", verdicts=dict.fromkeys(three, "rejected"))
    page.post("/gallery/judge", verdicts=before)
    assert [page.ids(show=show) for show in ("kept", "rejected", "unsorted")] == [[a], [b], [c]]
    assert all(path.read_bytes() == content for path, content in files.items())

    shutil.copytree(page.outputs, "other disk", copy_function=shutil.copyfile)
    moved = Routes(output_dir="other disk")
    assert (moved.titles(show="kept"), moved.titles(show="rejected")) == (["a"], ["b"])
    add_video(page.outputs / "b.mp4", "another")
    assert page.titles(show="unsorted") == ["another", "c"]
    with pytest.raises(Refused, match="no longer in the output folder"):
        page.post("/gallery/delete", ids=[b])


def test_stored_verdicts_and_a_stored_trash_open(page):
    shutil.copytree(STORED / f"gallery-{verdicts.VERSION}", page.outputs / ".gallery")
    shutil.copy(STORED / "video-1.mp4", page.outputs)
    (deletion := page.outputs / ".gallery" / "trash-1" / "any").mkdir(parents=True)
    shutil.copy(STORED / "video-1.mp4", deletion)
    assert page.view()["counts"] == {"kept": 1, "trash": 1}


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "damaged"), ('{"videos": []}', "damaged"), ("{}", "damaged"), ('{"version": 2}', "Update Reelwright")],
)
def test_verdicts_that_cannot_be_read_are_reported_and_never_replaced(page, three, text, cause):
    file = page.outputs / verdicts.FILE
    file.parent.mkdir()
    file.write_text(text)
    assert page.ids() == three and cause in page.view()["problem"]
    with pytest.raises(Refused, match=cause):
        page.post("/gallery/judge", verdicts={three[0]: "kept"})
    assert file.read_text() == text


def test_deleting_is_undone_and_only_the_trash_is_deleted_for_good(page, three):
    c, b, a = three
    page.post("/gallery/judge", verdicts={b: "kept"})
    trashed = page.post("/gallery/delete", ids=[a, b])["ids"]
    assert (names(page.outputs), Routes().titles(show="trash")) == (["c.mp4"], ["b", "a"])
    assert page.post("/gallery/restore", ids=trashed) == {"ids": [a, b], "problem": None}
    assert (page.ids(), page.ids(show="kept"), page.ids(show="trash")) == (three, [b], [])

    trashed = page.post("/gallery/delete", ids=[a, b])["ids"]
    add_video(page.outputs / "b.mp4", "a new b")
    page.post("/gallery/restore", ids=trashed[1:])
    assert (names(page.outputs), page.titles(show="kept")) == (["b(2).mp4", "b.mp4", "c.mp4"], ["b"])
    with pytest.raises(Refused, match="not in the trash"):
        page.post("/gallery/destroy", ids=[c])
    page.post("/gallery/destroy", ids=[*trashed, c])
    assert (page.titles(), len(list(page.outputs.rglob("*.mp4")))) == (["a new b", "c", "b"], 3)


def test_a_video_that_is_open_elsewhere_is_named_and_the_others_are_deleted(page, three, monkeypatch):
    def rename(path, target, rename=Path.rename):
        if path.name == "b.mp4":
            raise PermissionError(13, "The process cannot access the file")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", rename)
    moved = page.post("/gallery/delete", ids=three)
    assert (len(moved["ids"]), names(page.outputs)) == (2, ["b.mp4"])
    assert moved["problem"].startswith('"b.mp4" cannot be deleted (The process cannot access the file).')


def test_an_unplugged_disk_is_named_as_the_cause(page):
    assert page.view()["problem"] is None  # the folder has just not been made yet
    assert "Plug its disk in" in Routes(output_dir="drive/outputs").view()["problem"]
    add_video(page.outputs / "a.mp4", "a")
    ids = page.ids()
    page.outputs.rename("unplugged")
    for visit in (page, Routes()):
        assert f'"{page.outputs}" is not there. Plug its disk in' in visit.view()["problem"]
    page.outputs.touch()
    assert "cannot be read" in page.view()["problem"]
    page.outputs.unlink()
    Path("unplugged").rename(page.outputs)
    assert (page.ids(), page.view()["problem"]) == (ids, None)


def test_a_poll_sends_only_a_change(page, three):
    digest = page.view()["digest"]
    assert page.post("/gallery/view", query={}, known=digest) is None
    add_video(page.outputs / "d.mp4", "d")
    assert page.post("/gallery/view", query={}, known=digest)["ids"][1:] == three


def test_videos_are_read_newest_first_a_few_at_a_time_and_only_once(page, monkeypatch):
    add_many(page.outputs, 5)
    read, clock = [], iter(range(1000))
    monkeypatch.setattr(index, "record_of", lambda file, real=index.record_of: read.append(file) or real(file))
    monkeypatch.setattr(index, "time", type("Clock", (), {"monotonic": clock.__next__}))
    monkeypatch.setattr(index, "READING_SECONDS", 3)
    assert [page.view()["unread"] for _ in range(3)] == [3, 1, 0]
    assert [file.path.stem for file in read] == list("43210")
    assert len(Routes().ids()) == len(read) == 5  # after a restart

    (page.outputs / "0.mp4").unlink()
    assert len(page.ids()) == len(list(ClipCache().records(page.outputs))) == 4
    ClipCache().path.write_bytes(b"junk" * 100)
    assert Routes().titles() == ["clip 004", "clip 003"]


def test_a_shared_page_shows_no_path_and_no_other_video_and_destroys_nothing(page):
    add_video(page.outputs / "ours.mp4", "a", written=1, image="/home/fred/start.png")
    add_video(page.outputs / "holiday.mp4", None, written=0)
    ours, private = page.ids()
    shared = Routes(is_remote=True)
    assert list(shared.view()["states"]) == list(shared.post("/gallery/tiles", ids=[ours, private])) == [ours]
    details = shared.get(f"/gallery/details/{ours}").json()
    assert "start.png" in details and "fred" not in details and str(page.outputs) not in details
    for route in ("details", "thumbnail", "video", "file"):
        for id in (private, "holiday.mp4"):
            with pytest.raises(Refused, match="no longer in the output folder"):
                shared.get(f"/gallery/{route}/{id}")
    for route in ("delete", "finish"):
        for id in (private, "../outputs/ours.mp4", str(page.outputs / "ours.mp4")):
            with pytest.raises(Refused, match="no longer in the output folder"):
                shared.post(f"/gallery/{route}", ids=[id], options={"output_fps": 8})
    for key in ("audio", "interpolator", "upscaler"):
        with pytest.raises(Refused, match="no paths on the server"):
            shared.post("/gallery/finish", ids=[ours], options={key: str(page.outputs / "holiday.mp4")})
    with pytest.raises(Refused, match="deletes nothing for good"):
        shared.post("/gallery/destroy", ids=shared.post("/gallery/delete", ids=[ours])["ids"])
    page.outputs.rename("unplugged")
    assert str(page.outputs) not in shared.view()["problem"]


def test_another_site_cannot_use_the_routes(page, three):
    with pytest.raises(Refused, match="403"):
        page.get(f"/gallery/video/{three[0]}", headers={"sec-fetch-site": "cross-site"})
    as_a_form = page.http.post(
        "/gallery/delete", content=json.dumps({"ids": three}), headers={"content-type": "text/plain"}
    )
    assert (as_a_form.status_code, page.ids()) == (422, three)
