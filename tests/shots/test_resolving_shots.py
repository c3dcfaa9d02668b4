"""What `shots` and `seconds` resolve to, with no rendering."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from reelwright import Job, UserError
from reelwright.job.name_template import output_name
from reelwright.job.options import COMMON_TO_SHOTS
from reelwright.job.settings import Settings
from reelwright.job.shots import SHOT_BEFORE
from reelwright.resolve.shots import storyboard_of
from reelwright.runner import checked
from tests.option_cases import TRIED, write_inputs

I2V, T2V, VACE = "wan2.2-i2v-a14b", "wan2.1-t2v-1.3b", "wan2.1-vace-1.3b"


@pytest.fixture(autouse=True)
def inputs(isolated):
    write_inputs(5120)


def resolved(**options):
    return checked(Job.parse({"model": I2V, "prompt": "a cat", "seed": 7} | options), Settings(), "cpu")


def board(**options):
    job, model, _ = resolved(**options)
    return storyboard_of(job, model)


@pytest.mark.parametrize(
    ("options", "frames", "notice"),
    [
        ({"seconds": 5}, 81, None),
        ({"seconds": "5"}, 81, None),
        ({"seconds": 5, "model": "wan2.2-ti2v-5b"}, 121, None),
        ({"seconds": 5, "fps": 30}, 149, None),
        ({"seconds": 2.2}, 37, "seconds 2.2 became 2.31: the model needs 4n + 1 frames."),
        ({"seconds": 0.01}, 1, None),
        ({"seconds": " Source", "video": "first.mp4"}, 25, None),
        ({"seconds": "source", "video": "first.mp4", "fps": 64}, 97, "97 of the 100 frames of video are used"),
    ],
)
def test_seconds_become_the_nearest_frames_that_the_model_makes(options, frames, notice):
    job, _, notices = resolved(image="first.png", **options)
    assert (job.frames, job.seconds) == (frames, None)
    about_length = [text for text in notices if "frames" in text]
    assert len(about_length) == bool(notice)
    assert all(notice in text for text in about_length)


def test_the_later_layer_gives_the_length(cli):
    Path("long.json").write_text('{"seconds": 2}')
    jobs = [{}, {"frames": 9}, {"sweep": {"frames": [13]}}]
    Path("jobs.json").write_text(json.dumps({"model": "demo", "prompt": "a", "seconds": 3, "jobs": jobs}))

    def frames(*arguments):
        return [line["job"]["frames"] for line in cli(*arguments, "--dry-run")[1]]

    assert frames("batch", "jobs.json") == [49, 9, 13]
    assert frames("batch", "jobs.json", "--seconds", 1) == [17, 17, 17]
    assert frames("generate", "a", "--model", "demo", "--preset", "long.json") == [33]
    assert frames("generate", "a", "--model", "demo", "--preset", "long.json", "--frames", 5) == [5]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"seconds": 5, "frames": 81}, "frames and seconds both"),
        ({"seconds": "five"}, "seconds: Give a number"),
        ({"seconds": float("nan")}, "seconds: Give a number"),
        ({"seconds": 700}, "625 seconds at most"),
        ({"seconds": "source"}, "no video or control_video"),
        ({"shots": ["a", {"promt": "b"}]}, "shot 2: Unknown key 'promt'. Did you mean \"prompt\""),
        ({"shots": ["a", {"steps": 0}]}, "shot 2: steps: "),
        ({"shots": ["a", '{"prompt": b}']}, "is not JSON"),
        ({"shots": ["a", {"seed": -1}]}, "shot 2: Only the whole clip"),
        ({"shots": ["a", {"image": "other.png", "cut": False}]}, "shot 2: A shot with an image starts afresh"),
        ({"shots": ["a", "b", {"image": "gone.png"}]}, "shot 3: image: .*gone.png"),
        ({"shots": ["a", {"loras": "gone"}]}, 'shot 2: lora "gone"'),
        ({"shots": ["a", {"frames": 1}]}, "shot 2: All 1 frames would repeat"),
        ({"shots": ["a", {}], "prompt": None}, "Shot 2 has no prompt"),
        ({"shots": ["a", "b"], "model": T2V, "image": None}, "shot 2: .* cannot continue .* cut: true"),
        ({"shots": ["a", "b"], "video": "first.mp4"}, "video would start again in each shot"),
        ({"shots": [{"cut": True}], "image": None, "continue_from": "first.mp4"}, "shot 1: cut starts afresh"),
        ({"shots": ["a", "b"], "seconds": 400}, "12,800 frames in all"),
        ({"shots": ["a"] * 101}, "at most 100"),
        ({"cut": True}, "Unknown key 'cut'"),
    ],
)
def test_a_fault_is_refused_and_names_its_shot(options, words):
    with pytest.raises(UserError, match=words):
        resolved(**{"image": "first.png"} | options)


@pytest.mark.parametrize("key", COMMON_TO_SHOTS)
def test_a_key_of_the_whole_clip_is_refused_in_a_shot(key):
    with pytest.raises(UserError, match=f"shot 1: {key} holds for the whole clip"):
        Job.parse({"shots": [{key: TRIED[key]}]})


def test_each_shot_is_laid_over_the_job():
    shots = [{}, {"prompt": "a dog", "steps": 4, "seed": 3}, {"cut": True}, {"image": "other.png", "frames": 9}]
    jobs = [shot.job for shot in board(image="first.png", end_image="other.png", steps=8, shots=shots).shots]
    assert [(job.prompt, job.steps, job.frames) for job in jobs] == [
        ("a cat", 8, 81),
        ("a dog", 4, 81),
        ("a cat", 8, 81),
        ("a cat", 8, 9),
    ]
    assert [job.image and Path(job.image).name for job in jobs] == ["first.png", None, "first.png", "other.png"]
    assert [job.continue_from for job in jobs] == [None, SHOT_BEFORE, None, None]
    assert [bool(job.end_image) for job in jobs] == [False, False, False, True]
    assert [job.seed for job in jobs] == [7, 3, 200_007, 300_007]


def test_the_loras_of_a_shot_add_to_those_of_the_job_and_its_preset():
    shots = [{}, {"loras": "style.safetensors:0.5"}]
    job, model, _ = resolved(image="first.png", preset="lightning-i2v", shots=shots)
    first, second = (shot.job.loras for shot in storyboard_of(job, model).shots)
    assert (len(first), second[:2], second[2].strength, len(model.loras)) == (2, first, 0.5, 2)
    strengths = [
        [lora.strength for lora in shot.job.loras]
        for shot in board(image="first.png", loras="style.safetensors", shots=shots).shots
    ]
    assert strengths == [[1], [0.5]]


@pytest.mark.parametrize(
    "later",
    [{}, {"cut": True}, {"overlap": 5}, {"end_image": "other.png"}],
    ids=["continued", "cuts", "a longer overlap", "end images"],
)
def test_three_shots_of_five_seconds_are_fifteen_in_three_windows(later):
    clip = board(image="first.png", seconds=5, shots=[{}, later, later])
    assert clip.frames == 240
    assert clip.cuts == ({80, 160} if "cut" in later else set())
    assert clip.describe()[0] == "Length: 15 s, 240 frames at 16 fps, 3 windows"
    assert clip.describe()[1] == "Shot 1: 5 s, 1 window, starts from its image"
    assert sum(segment.seconds for segment in clip.own_sound()) == 15


def test_notices_name_their_shot_unless_all_have_them():
    shots = [{"prompt": "a", "frames": 10}, {"prompt": "b", "image": "other.png", "strength": 0.5}]
    _, _, notices = resolved(image="first.png", size="64x64", control_scale=2, overlap=5, shots=shots)
    starts = ["shot 1: frames 10 became 9", "shot 2: strength has no effect", "control_scale has no effect"]
    starts += ["prompt has no effect: each shot gives its own", "overlap has no effect", "shot 2: image is 64x32"]
    assert [sum(notice.startswith(start) for notice in notices) for start in starts] == [1] * len(starts)
    _, _, notices = resolved(image="first.png", overlap=5, seconds=15, shots=[{"seed": 1}, {}, {}])
    assert "seconds is the length of each shot, so the clip lasts 45." in notices
    assert not any("no effect" in notice for notice in notices)


OWN_KEYS = {
    "prompt": st.just("a dog"),
    "cut": st.just(True),
    "image": st.just("other.png"),
    "end_image": st.just("other.png"),
    "seed": st.integers(6, 8),
    "guidance": st.sampled_from([1, 2]),
    "guidance_low": st.just(2),
    "overlap": st.sampled_from([1, 5]),
    "window_prompts": st.just(["b", "c"]),
    "cache_threshold": st.just(1),
    "loras": st.sampled_from(["style.safetensors:0.5", "style.safetensors:1;0"]),
}
LENGTH = st.fixed_dictionaries({"seconds": st.floats(0.5, 12)})
SHOT = st.builds(lambda keys, length: keys | length, st.fixed_dictionaries({}, optional=OWN_KEYS), LENGTH)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(SHOT, min_size=1, max_size=4), st.sampled_from([{}, {"loras": "style.safetensors"}, {"guidance": 2}]))
def test_the_record_gives_the_same_shots_and_the_clip_lasts_their_sum(shots, options):
    job, model, _ = resolved(image="first.png", shots=shots, **options)
    again, _, _ = checked(Job.parse(json.loads(job.model_dump_json())), Settings(), "cpu")
    clip = storyboard_of(job, model)
    assert again.model_dump() == job.model_dump()
    assert abs(clip.frames - 16 * sum(shot["seconds"] for shot in shots)) <= (2.5 if "end_image" in shots[-1] else 0.5)

    for shot, asked in zip(clip.shots, shots, strict=True):
        own = {key: value for key, value in asked.items() if key not in ("cut", "seconds")}
        alone = resolved(**{"image": "first.png", "frames": shot.job.frames} | options | own)[0]
        differs = {"seed", "window", "loras", *(("image", "continue_from") if shot.continues else ())}
        differs |= {"prompt"} if "window_prompts" in own else set()
        assert shot.job.model_dump(exclude=differs) == alone.model_dump(exclude=differs)


def test_shots_come_from_flags_files_and_python_alike(cli):
    Path("work").mkdir()
    Path("other.png").rename("work/other.png")
    Path("work/job.toml").write_text('[[shots]]\nprompt = "a"\n[[shots]]\nprompt = "a red"\nimage = "other.png"\n')
    flags = ["--model", "demo", "--seed", 1, "--dry-run"]
    second = {"prompt": "a red", "image": "work/other.png"}
    _, [from_a_file] = cli("batch", "work/job.toml", *flags)
    _, [from_flags] = cli("generate", "--shot", "a", "--shot", json.dumps(second), *flags)
    job, _, _ = checked(Job(model="demo", seed=1, shots=["a", second]), Settings(), "cpu")
    assert from_a_file["job"] == from_flags["job"] == job.model_dump(mode="json")
    assert job.shots[1].image == str(Path("work/other.png").absolute())


def test_a_name_may_give_the_seconds_and_the_number_of_shots():
    job = {"image": "first.png", "seconds": 5, "name": "{shots}_in_{seconds}s"}
    assert [output_name(resolved(**job, shots=shots)[0]) for shots in (["a"] * 3, None)] == ["3_in_15s", "1_in_5.06s"]


def test_a_job_without_the_new_keys_dumps_none_of_them():
    new = {"seconds", "shots", "keep_source", "output_fps", "interpolator", "output_size", "upscaler", "audio"}
    job, _, _ = resolved(image="first.png", keep_source=False, shots=[])
    assert not {*new, "metadata"} & set(job.model_dump())


def test_a_subclass_of_job_works_in_a_process_that_has_made_no_job_yet(root):
    code = "from reelwright import Job\nclass Mine(Job): pass\nprint(Mine(shots=['a']).shots[0].prompt)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip() == "a"
