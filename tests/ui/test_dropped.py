"""What a dropped file does to the form, without a browser."""

import json
from pathlib import Path

import pytest
from processes import ROOT

from reelwright import Job
from reelwright.queue.entry import first_prompt
from tests.comfyui.test_comfyui import PLAIN, png
from tests.finishing.finishing_files import music
from tests.ui.form_user import User, lora, photo, video

WANGP = ROOT / "tests/data/wangp"


@pytest.fixture
def user(tmp_path):
    return User(model_folders=[str(tmp_path / "Wan2GP")])


def written(name, text):
    Path(name).write_text(text if isinstance(text, str) else json.dumps(text), encoding="utf-8")
    return name


def test_a_set_of_loras_changes_only_the_loras(user):
    names = [lora(f"{name}.safetensors") for name in ("harbour_look", "camera/slow_push", "film_soft")]
    user.drop(photo())
    user.type(size="64x64", seed=5)
    user.drop(WANGP / "harbour.lset")
    (job,) = user.generate()
    assert (job.prompt, job.size, job.seed) == ("a red circle moving left", "64x64", 5)
    assert Path(job.image).name == "photo.png"
    assert [Path(each.path).name for each in job.loras] == [Path(name).name for name in names]


def test_a_comfyui_image_changes_only_its_plain_values(user, tmp_path):
    png(tmp_path / "ComfyUI_00001_.png")
    user.type(steps=3)
    user.drop(tmp_path / "ComfyUI_00001_.png")
    assert user.state["values"] == {"model": "demo", "steps": "3"} | {key: str(value) for key, value in PLAIN.items()}
    assert "This is a ComfyUI workflow" in user.text("report")


def test_wangps_settings_bring_their_finetune_from_a_model_folder(user, tmp_path):
    (tmp_path / "Wan2GP/finetunes").mkdir(parents=True)
    model = {"architecture": "t2v_2_2", "URLs": ["one.safetensors"], "URLs2": ["two.safetensors"]}
    written(tmp_path / "Wan2GP/finetunes/mine.json", {"model": model})
    user.drop(written("mine_settings.json", {"settings_version": 2.74, "prompt": "a harbour"}))
    assert (user.text("f-model"), user.value("model_low")) == ("one.safetensors", "two.safetensors")


@pytest.mark.slow
def test_a_photo_a_video_and_a_track_become_inputs(user):
    user.drop(music())
    user.drop(photo("IMG 0042.JPG"))
    assert (user.task(), user.files()) == ("From a photo", {"image": ["IMG 0042.JPG"], "audio": [music()]})
    user.drop(video("holiday.MP4"))
    assert user.task() == "Restyle"
    user.press("Extend")
    user.drop(video("harbour.mp4"))
    assert Path(user.generate()[0].continue_from).name == "harbour.mp4"


def test_one_of_our_videos_gives_its_whole_job_and_that_can_be_undone(user):
    made = user.app.prepare(Job(model="demo", prompt="a blue square", seed=2**64 - 1, steps=3, name="boat")).job
    user.type(shift=2)
    user.drop(video(job=made))
    assert {key for key, text in user.state["values"].items() if text} == {"model", "prompt", "seed", "steps", "name"}
    user.press("Undo")
    assert user.value("shift") == "2"
    user.drop("clip.mp4")
    assert user.generate()[0].given() == made.given()


def test_a_list_of_prompts_makes_a_video_for_each(user):
    user.drop(written("night.txt", "\ufeffa red circle\r\n# later\r\n\r\na blue square\r\n"))
    assert [job.prompt for job in user.generate()] == ["a red circle", "a blue square"]


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_batch_file_is_queued_whole_and_a_job_without_a_model_takes_the_form(is_remote):
    user = User(is_remote)
    user.type(steps=3, frames=5)
    user.drop(written("night.json", [{"prompt": "a blue square", "seconds": 1}, {"model": "demo", "prompt": "a"}]))
    assert user.value("prompt") == "a red circle moving left"
    user.press("Queue 2 jobs")
    assert [(job.prompt, job.steps, job.frames) for job in user.waiting()] == [("a blue square", 3, 17), ("a", 20, 17)]
    assert user.find("batch") is None


@pytest.mark.parametrize("story", ["window_prompts", "shots"])
def test_a_batch_keeps_its_own_prompts_and_its_number_of_videos(user, story):
    user.receive(user.form.fill(Job.parse({"model": "demo", "repeat": 3, story: ["a red circle", "a red square"]})))
    user.drop(written("night.json", [{"prompt": "a blue square"}, {"prompt": "a green square"}]))
    user.press("Queue 2 jobs")
    assert [first_prompt(job.given()) for job in user.waiting()] == ["a blue square", "a green square"]


@pytest.mark.slow
def test_a_sheet_is_a_batch_and_each_bad_row_is_named(user):
    user.drop(written("night.csv", "prompt,seed,image\na red circle,1,\na blue square,x,\na,3,gone.png\na,4,\n"))
    assert "Row 3: Seed: Give a whole number" in user.text("batch")
    user.press("Queue 3 jobs")
    assert [job.seed for job in user.waiting()] == [1, 4]
    assert 'Row 4 is left out. Start image: "gone.png"' in user.text("report")


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.slow
def test_wangps_queue_is_queued_with_its_pictures(is_remote):
    owner = User(is_remote, card="rtx4090")
    owner.drop(WANGP / "queue.zip")
    owner.press(owner.text("f-queue-batch"))
    assert "Task 7 is left out" in owner.text("report")
    assert any(job.image for job in owner.waiting())


def test_a_shared_page_learns_nothing_of_the_folders_that_a_batch_names():
    shared = User(is_remote=True)
    Path("private").mkdir()
    photo("private/secret.png")
    shared.drop(written("night.json", [{"prompt": "a", "image": str(Path("private").absolute())}, {"prompt": "a"}]))
    shared.press("Queue 2 jobs")
    assert "Job 1 is left out. It names a file, and a shared page takes no paths" in shared.text("report")
    assert [job.image for job in shared.waiting()] == [None]


@pytest.mark.parametrize("name", ["notes.pdf", "cut.json", "empty.zip"])
def test_a_file_that_says_nothing_is_named_and_changes_nothing(user, name):
    before = user.state
    user.drop(written(name, "{"))
    assert f'"{name}"' in user.text("said")
    assert user.state == before
