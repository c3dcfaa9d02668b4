"""The form: what is in view is what is queued. No browser is needed."""

import json
import re
import shutil
from pathlib import Path

import pytest
from model_files import write_comfyui
from processes import ROOT

from reelwright import Job, UserError
from reelwright.catalogue.model import find_model
from reelwright.job.files import preset_files
from reelwright.job.settings import load_settings
from reelwright.queue.lease import Lease
from reelwright.ui.form.reading import Reading
from reelwright.ui.form.shapes import size_for
from reelwright.ui.form.state import FormState
from reelwright.ui.presets import save_preset
from shared.attention.modes import modes
from shared.folders import DEFAULTS
from tests.ui.form_user import User, lora, parsed, photo, text_of, uploaded, video

I2V, T2V, VACE, H3 = "wan2.2-i2v-a14b", "wan2.2-t2v-a14b", "wan2.1-vace-1.3b", "minimax-h3"


@pytest.fixture
def user():
    return User()


@pytest.fixture
def owner():
    """Someone with a card, on which the real models can be planned."""
    return User(card="rtx4090")


def resolved(user, **options):
    return user.app.prepare(Job.parse({"model": "demo", "prompt": "a red circle"} | options)).job


# Tasks, models and presets


def test_a_task_offers_only_what_suits_it_described_and_with_its_download(owner):
    owner.press("From a photo")
    models, presets = owner.offers("model"), owner.offers("preset")
    assert re.fullmatch(
        rf"Wan 2.2 image to video.* {I2V} Recommended [\d.]+ GB to download", next(iter(models.values()))
    )
    assert T2V not in models
    assert "in 4 steps, with the Lightning LoRAs Recommended" in presets["lightning-i2v"]
    assert "portrait" in presets
    assert not {"lightning-t2v", "720p"} & presets.keys()
    owner.press("From text")
    assert I2V not in owner.offers("model")
    assert owner.text("f-model") == "Wan 2.1 text to video, 1.3B"


def test_the_download_is_shown_before_the_photo_and_a_presets_loras_are_listed(owner):
    owner.press("From a photo")
    assert re.fullmatch(r"Add the Start image\. [\d.]+ GB to download", owner.text("plan"))
    assert text_of(owner.page).count("LoRA: ") == 2
    assert owner.blank("steps") == "4 (lightning-i2v)"
    assert "lightning-i2v sets Steps 4, Guidance 1" in owner.heading("sampling")
    assert owner.generate() == []


@pytest.mark.slow
def test_the_recommendation_fits_the_machine():
    small = User(card="rtx4060", ram=8)
    small.press("From a photo")
    assert small.text("f-preset") == "fastwan"
    without_a_card = User()
    without_a_card.press("From a photo")
    assert without_a_card.text("f-model").startswith("Demo")


def test_a_preset_changes_only_what_it_states_and_never_the_typed_prompt(owner):
    save_preset("mine", Job(prompt="a harbour", steps=7))
    owner.press("From a photo")
    owner.upload("image", photo())
    owner.type(prompt="a boat", steps=9, seed=3)
    owner.do("preset", "mine")
    (job,) = owner.generate()
    assert (job.prompt, job.steps, job.seed, job.model, Path(job.image).name) == ("a boat", 7, 3, I2V, "photo.png")


def test_a_model_that_takes_no_photo_says_so_and_the_photo_comes_back(owner):
    owner.press("From a photo")
    owner.upload("image", photo())
    owner.type(prompt="a boat")
    owner.receive(owner.form.choose("preset", "720p"))
    assert "The Start image is set aside" in owner.text("report")
    assert (owner.task(), owner.generate()[0].image) == ("From text", None)
    owner.press("From a photo")
    assert owner.files() == {"image": ["photo.png"]}


@pytest.mark.slow
def test_another_model_takes_no_preset_along_unless_it_is_the_users_own_file(owner):
    owner.do("preset", "lightning-t2v")
    owner.do("preset", "portrait")
    owner.do("model", DEFAULTS / "demo")
    assert owner.text("f-preset") == "lightning-t2v + portrait"
    owner.do("model", "wan2.1-t2v-1.3b")
    assert (owner.text("f-preset"), owner.blank("steps")) == ("portrait", "50")


def test_a_saved_preset_is_the_same_job_and_can_be_deleted(owner):
    owner.do("preset", "lightning-t2v")
    owner.add_lora(lora("harbour.safetensors", T2V), strength="1,0.5", expert="low")
    owner.type(prompt="a boat", seed=5, shape="portrait", resolution="480p")
    (job,) = owner.generate()
    owner.do("save-preset", "So Mine")
    owner.press("Reset")
    owner.do("preset", "so-mine")
    assert owner.generate() == [job]
    assert (len(job.loras), job.steps, job.size) == (3, 4, "480x832")

    owner.press("Delete…")
    assert "so-mine" not in preset_files()
    owner.do("delete-preset", "draft")
    assert "not a preset that you saved" in owner.text("said")


def test_a_preset_is_not_saved_where_a_toml_file_would_hide_it(home):
    (home / "presets").mkdir(parents=True)
    (home / "presets/mine.toml").write_text("steps = 3")
    with pytest.raises(UserError, match="is a TOML file"):
        save_preset("mine", Job(preset="mine", steps=7))


@pytest.mark.parametrize("is_remote", [False, True])
def test_only_a_local_page_offers_the_checkpoints_in_model_folders(is_remote):
    checkpoint = Path("Comfy/models/diffusion_models/harbour.safetensors").absolute()
    checkpoint.parent.mkdir(parents=True)
    shutil.copy(DEFAULTS / "demo/transformer/diffusion_pytorch_model.safetensors", checkpoint)
    assert (str(checkpoint) in User(is_remote, model_folders=["Comfy"]).offers("model")) != is_remote


@pytest.mark.slow
def test_the_loras_of_a_folder_that_is_added_later_are_offered_at_once(user):
    user.press("Add a LoRA")
    user.app.change_settings(model_folders=[str(write_comfyui(Path("Comfy").absolute()))])
    user.send()
    assert "wink.safetensors" in [option.get("value") for option in user.find("f-lora-names")]


@pytest.mark.slow
def test_stacked_presets_a_quoted_path_and_a_drawn_seed(user):
    user.do("model", f'"{DEFAULTS / "demo"}"')
    user.do("preset", "draft")
    user.do("preset", "portrait")
    user.type(seed=-1)
    (job,) = user.generate()
    assert (job.frames, job.size, job.model) == (33, "480x832", str(DEFAULTS / "demo"))
    assert job.seed >= 0


def test_a_licence_is_shown_and_must_be_accepted_and_its_model_is_never_recommended(owner):
    licence = find_model(H3).spec.traits.licence
    shared = User(is_remote=True)
    shared.do("model", H3)
    shared.do("accept-licence", licence.id)
    assert (shared.generate(), load_settings().accept_licences) == ([], ())

    owner.do("model", H3)
    owner.type(prompt="a boat")
    assert owner.generate() == []
    assert "--" not in text_of(owner.page)
    assert licence.warning in owner.text("licence")
    assert owner.find("licence").find(".//a").get("href") == licence.url
    owner.press("I have read the licence and accept it")
    assert (len(owner.generate()), load_settings().accept_licences) == (1, (licence.id,))
    assert "Recommended" not in owner.offers("model")[H3]
    assert owner.find("f-0-guidance") is None


@pytest.mark.slow
def test_a_character_needs_its_picture_and_a_driving_video(owner):
    owner.press("Follow a video")
    owner.do("preset", "animate")
    owner.upload("driving_video", video())
    assert owner.text("plan").startswith("Add the Start image.")
    owner.upload("image", photo())
    owner.type(prompt="a sailor", driving_prompt="a dancer")
    (job,) = owner.generate()
    assert (job.driving_prompt, Path(job.driving_video).name) == ("a dancer", "clip.mp4")


# Options


def test_every_job_key_has_a_control(owner):
    keys = {"model", "preset", "shots", "loras"}
    for task, model in ("Extend", I2V), ("Follow a video", VACE), ("Follow a video", "wan2.2-animate2-14b"):
        owner.press(task)
        owner.do("model", model)
        for key in [option.get("value") for option in owner.page.iterfind(".//select[@id='f-0-adder']/option")]:
            owner.do("add-option", key)
        for box in list(owner.page.iterfind(".//*[@id='f-inputs']/div")):
            owner.upload(box.get("data-key"), photo())
        keys |= {control.get("data-key") for control in owner.page.iterfind(".//*[@data-key]")}
    assert Job.model_fields.keys() - keys == set()


def test_window_prompts_are_in_view_and_give_way_to_a_new_prompt(user):
    user.drop(video(job=resolved(user, prompt=None, window_prompts=["a red circle", "a blue square"], frames=33)))
    assert user.value("window_prompts") == "a red circle\na blue square"
    assert user.find("f-groups").find(".//*[@id='f-0-window_prompts']") is None
    user.type(prompt="a green triangle")
    (job,) = user.generate()
    assert (job.prompt, job.window_prompts) == ("a green triangle", ())


def test_a_prompt_that_gave_way_to_window_prompts_can_be_had_back(user):
    user.type(window_prompts="a")
    user.press("Undo")
    assert (user.value("prompt"), user.value("window_prompts")) == ("a red circle moving left", "")


@pytest.mark.slow
def test_a_presets_window_prompts_and_shots_do_not_act_unseen(user):
    save_preset("story", Job(window_prompts=["a blue square"]))
    save_preset("film", Job(shots=["a blue square", "a green square"]))
    user.do("preset", "story")
    user.do("preset", "film")
    assert [user.value("prompt", shot) for shot in user.shots()] == ["a blue square", "a green square"]
    user.press("Remove the shot")
    user.press("Remove the shot")
    (job,) = user.generate()
    assert (job.prompt, job.window_prompts, job.shots) == ("a red circle moving left", (), None)


@pytest.mark.slow
def test_the_last_of_two_controls_for_one_thing_wins(user):
    user.type(frames=9, size="64x64")
    assert user.heading("seed") == "Seed, size and frames Size 64x64 · Frames 9"
    user.type(seconds=2, shape="square")
    assert (user.value("frames"), user.value("size"), user.generate()[0].frames) == ("", "", 33)


@pytest.mark.parametrize(
    ("shape", "usual", "picture", "multiple", "size"),
    [
        ("portrait", (1280, 720), None, 16, "720x1280"),
        ("landscape", (1280, 720), (300, 400), 32, "1280x704"),
        ("square", (832, 480), None, 16, "624x624"),
        ("", (832, 480), (3024, 4032), 16, "544x720"),
        ("landscape", (128, 128), None, 16, "160x96"),
    ],
)
def test_shape_and_resolution_give_a_size(shape, usual, picture, multiple, size):
    assert size_for(shape, usual, picture, multiple) == size


def test_a_model_that_keeps_its_short_side_does_so_in_every_shape(user):
    user.do("model", H3)
    user.type(shape="square")
    assert Reading(user.app, FormState(**user.state)).first_job().size == "768x768"
    sizes = [size_for("", (1344, 768), picture, 32, True) for picture in [(3000, 2000), (3024, 4032), (3000, 1000)]]
    assert sizes == ["1152x768", "768x1024", "1728x576"]


@pytest.mark.slow
def test_shots_are_added_reordered_and_given_their_own_options(user):
    user.press("Add a shot")
    user.press("Add a shot")
    _, second, third = user.shots()
    user.type(second, prompt="a blue square", seconds=0.5, cut="on")
    user.type(third, prompt="a green triangle")
    for key in ("image", "steps"):
        user.do("add-option", key, part=third)
    user.upload("image", photo(), part=third)
    user.type(third, steps=3)
    user.press("Move up", within=f"shot-{third}")
    (job,) = user.generate()
    shots = [(shot.prompt, shot.steps, bool(shot.image), shot.cut) for shot in job.shots]
    assert shots == [
        (None, None, False, None),
        ("a green triangle", 3, True, True),
        ("a blue square", None, False, True),
    ]
    user.press("Remove the shot", within=f"shot-{second}")
    user.press("Undo")
    assert len(user.shots()) == 3


def test_several_prompts_and_seeds_are_queued_at_once(user):
    user.type(prompt="a red circle\n\na blue square\n", each_line="on", seed="7, 9")
    assert user.text("generate") == "Generate 4 videos"
    assert [(job.prompt[2], job.seed) for job in user.generate()] == [("r", 7), ("r", 9), ("b", 7), ("b", 9)]
    user.type(seed=7, repeat=2, each_line="")
    assert [job.seed for job in user.generate()] == [7, 8]
    for seed, repeat, why in ("7 9", 2, "both choose"), ("1,234,567", 1, "one seed or several"), ("", 1001, "at most"):
        user.type(seed=seed, repeat=repeat)
        assert user.generate() == []
        assert why in user.text("plan")


@pytest.mark.slow
def test_several_photos_make_a_video_each_in_its_own_shape(owner):
    owner.press("From a photo")
    owner.upload("image", photo())
    owner.do("upload-more", uploaded(photo("wide.png", (160, 90))), key="image")
    owner.type(prompt="a boat", resolution="480p")
    assert owner.text("generate") == "Generate 2 videos"
    jobs = [(Path(job.image).name, job.size) for job in owner.generate()]
    assert jobs == [("photo.png", "480x800"), ("wide.png", "832x464")]


def test_a_press_whose_answer_was_lost_queues_nothing_twice(user):
    for ticket in ("first", "first", "second"):
        user.do("generate", ticket)
    assert len(user.waiting()) == 2


@pytest.mark.slow
def test_a_control_video_has_its_options_its_length_and_a_preview(owner):
    owner.press("Follow a video")
    owner.upload("control_video", video())
    owner.type(prompt="a dancer", control="grey", size="64x64")
    owner.press("Make it as long as the video")
    preview = parsed(owner.post("preview")).find(".//video")
    assert owner.http.get(preview.get("src")).content[4:8] == b"ftyp"
    (job,) = owner.generate()
    assert (job.control, job.frames) == ("grey", 9)


# Jobs from the queue and the gallery


def test_editing_holds_the_job_and_leaves_the_form_as_it_was(user):
    user.generate()
    user.type(prompt="a blue square", steps=3)
    entry = user.app.queue.get(1)
    user.receive(user.form.fill(Job.parse(entry.job), editing=1))
    assert Lease(user.app.queue).claim() is None
    user.type(prompt="a green circle")
    user.press("Save job 1")
    assert (user.value("prompt"), user.value("steps"), user.value("seed")) == ("a blue square", "3", "")
    user.generate()
    user.generate()
    edited, *others = user.waiting()
    assert (edited.prompt, edited.seed) == ("a green circle", entry.job["seed"])
    assert len({job.seed for job in (edited, *others)}) == 3

    user.receive(user.form.fill(edited, editing=1))
    user.press("Stop editing")
    assert (user.value("prompt"), Lease(user.app.queue).claim().id) == ("a blue square", 1)


def test_undo_brings_back_an_edit_that_another_job_replaced(user):
    (job,) = user.generate()
    user.receive(user.form.fill(job, editing=1))
    user.type(prompt="a green circle")
    user.receive(user.form.fill(resolved(user)))
    assert not user.app.queue.get(1).is_held
    user.press("Undo")
    assert user.app.queue.get(1).is_held
    user.press("Save job 1")
    assert (user.waiting()[0].prompt, user.value("prompt")) == ("a green circle", job.prompt)


def test_a_form_that_is_only_left_open_renews_no_hold(user):
    user.receive(user.form.fill(user.generate()[0], editing=1))
    user.app.queue.release(1)
    user.send()
    assert not user.app.queue.get(1).is_held


@pytest.mark.slow
def test_an_edit_outlives_its_job(user):
    (job,) = user.generate()
    user.receive(user.form.fill(job, editing=1))
    user.type(prompt="a green circle")
    user.app.queue.remove(1)
    user.press("Save job 1")
    assert "Your changes are kept" in user.text("report")
    assert [job.prompt for job in user.generate()] == ["a green circle"]


def test_what_was_not_set_follows_the_model_of_an_edited_job(owner):
    owner.do("preset", "lightning-t2v")
    owner.type(prompt="a boat", seconds=2)
    (job,) = owner.generate()
    owner.receive(owner.form.fill(job, editing=1))
    assert owner.text("f-preset") == "lightning-t2v"
    owner.do("model", "demo")
    owner.press("Save job 1")
    (edited,) = owner.waiting()
    assert edited == Job.parse(resolved(owner, prompt="a boat", frames=33, seed=job.seed).given())


def test_extending_a_clip_of_a_text_model_offers_one_that_can(owner):
    clip = video(job=resolved(owner, model=T2V, preset="lightning-t2v"))
    owner.receive(owner.form.follow(clip, "extend"))
    assert "so the model is now" in owner.text("report")
    (job,) = owner.generate()
    assert (job.model, Path(job.continue_from).name, job.keep_source) == (I2V, "clip.mp4", True)
    assert ["I2V" in each.path for each in job.loras] == [True, True]


@pytest.mark.parametrize("how", ["extend", "last-frame"])
def test_a_job_that_follows_a_clip_takes_its_last_shot_and_todays_settings(user, how):
    shots = ["a red circle", {"prompt": "a blue square", "steps": 3, "image": photo()}]
    made = resolved(user, shots=shots, attention="sdpa", name="old", seed=1, size="64x64")
    user.app.change_settings(attention="int8")
    user.receive(user.form.follow(video(job=made), how))
    (job,) = user.generate()
    assert (job.prompt, job.steps, job.size, job.shots) == ("a blue square", 3, "64x64", None)
    assert (job.attention, job.name, job.seed != 1) == ("int8", None, True)
    assert Path(job.image or job.continue_from).name == {"extend": "clip.mp4", "last-frame": "last-frame.png"}[how]


@pytest.mark.parametrize("how", ["extend", "last-frame"])
def test_a_video_without_a_record_can_be_followed_too(user, how):
    user.receive(user.form.follow(video(), how))
    user.type(prompt="a blue square")
    (job,) = user.generate()
    assert Path(job.image or job.continue_from).name == {"extend": "clip.mp4", "last-frame": "last-frame.png"}[how]


@pytest.mark.slow
def test_a_kept_videos_loras_do_not_come_back_once_they_are_removed(user):
    clip = video(job=resolved(user, loras=[lora("harbour.safetensors")], steps=3))
    user.receive(user.form.follow(clip, "extend"))
    user.press("Remove LoRA 1")
    user.type(steps="")
    (job,) = user.generate()
    assert (job.loras, str(job.steps)) == ((), user.blank("steps"))


# Messages


def test_a_bad_value_is_named_by_its_control_and_marks_its_group(user):
    user.type(seed="random", cfg_zero_steps="two")
    assert user.text("plan") == "CFG-Zero* steps: Give a whole number, not 'two'."
    assert user.find("group-sampling").find("summary/span").get("class") == "rw-error"
    user.type(cfg_zero_steps="")
    assert len(user.generate()) == 1


def test_a_photo_without_a_size_gets_one_true_notice(user):
    user.drop(photo())
    (job,) = user.generate()
    notices = [text_of(line) for line in user.find("notices").findall("p") if "96x160" in text_of(line)]
    assert notices == [f"Size is {job.size}, after the shape of Start image (96x160)."]
    assert "Size" not in user.text("notices").replace(notices[0], "")


@pytest.mark.parametrize(("model", "own"), [("demo", set()), (H3, {"veda", "vdn"}), ("wan2.1-turbowan-1.3b", {"sla"})])
def test_an_attention_mode_with_weights_is_offered_only_for_a_model_that_has_them(user, model, own):
    user.do("model", model)
    offered = {option.get("value") for option in user.find("f-0-attention")}
    assert offered & {"sdpa", "veda", "vdn", "vsa", "sla"} == {"sdpa", *own}


@pytest.mark.skipif(modes()["sage2"].installed(), reason="needs a mode that is not installed")
def test_a_missing_attention_package_is_refused_at_once(owner):
    owner.type(prompt="a boat", attention="sage2")
    assert owner.text("plan").startswith('Attention "sage2" cannot run')
    assert owner.generate() == []


# What the browser stored


def test_an_upload_that_is_gone_is_named(user):
    user.drop(photo())
    Path(user.state["files"]["image"][0]).unlink()
    assert user.generate() == []
    assert '"photo.png" is no longer there' in user.text("plan")


@pytest.mark.parametrize("state", [{"version": 2}, {"task": "paint"}, {"values": []}, "text"])
def test_a_stored_form_that_cannot_be_read_is_reset_with_a_word(user, state):
    user.state = state
    user.send()
    assert "so it is reset" in user.text("report")


def test_the_first_stored_version_opens(user):
    user.state = json.loads((ROOT / "tests/data/stored/form-1.json").read_text())
    lora("harbour.safetensors")
    user.send()
    (job,) = user.generate()
    assert (job.seed, job.steps, job.size, job.shots[1].prompt) == (7, 20, "96x160", "a blue square")
    assert [each.strength for each in job.loras] == [0.5]


def test_a_shared_page_opens_no_path_that_a_stored_form_names():
    shared, secret = User(is_remote=True), photo("secret.png", (320, 48))

    def pages():
        state = {"task": "photo", "values": {"resolution": "480p"}, "files": {"image": [str(secret)]}}
        states = [state, {"batch": str(secret)}, {"presets": [str(secret)]}, {"values": {"model": str(secret)}}]
        return [shared.http.post("/form/act", json={"state": state}).json()["html"] for state in states]

    with_file = pages()
    assert "a shared page takes no paths" in with_file[0]
    assert shared.http.get("/form/picture", params={"path": secret}).status_code == 400
    assert shared.http.get("/form/picture", params={"path": uploaded(secret)}).is_success
    shared.do("drop", secret)
    assert "was not uploaded" in shared.text("said")
    secret.unlink()
    assert pages() == with_file


def test_a_shared_page_checks_every_preset_of_a_stack_and_deletes_none():
    shared = User(is_remote=True)
    Path("mine.json").write_text("{}")
    with pytest.raises(UserError, match="preset is refused"):
        shared.app.prepare(Job(prompt="a", preset=["draft", "mine.json"]))
    shared.do("save-preset", "ours")
    shared.do("delete-preset", "ours")
    assert "ours" in preset_files()
