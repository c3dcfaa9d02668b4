"""Every option either changes the job that runs, or gets a notice or an error."""

import json
from pathlib import Path

import pytest

from reelwright import Job
from reelwright.catalogue.definition import bundled_files
from reelwright.catalogue.model import find_model
from reelwright.job.options import INPUTS, PREPARES
from reelwright.job.settings import CardSettings
from reelwright.plan.approximations import approximations_of
from reelwright.plan.backends import choose
from reelwright.plan.machine import read_machine
from reelwright.plan.schedule import levels_of, phases_of, windows_of
from reelwright.plan.unused import RULES
from reelwright.runner import checked
from shared.measurements import read_measurements
from shared.memo import remembering
from tests.option_cases import TRIED, keys_that_act, needed_inputs, write_inputs

A14B, FIVE_B, VACE, FASTWAN = "wan2.2-t2v-a14b", "wan2.2-ti2v-5b", "wan2.1-vace-1.3b", "wan2.2-fastwan-5b"
# One model for each kind of conditioning, number of experts and sampler.
KINDS = ["wan2.1-t2v-1.3b", "wan2.1-flf2v-14b", A14B, "wan2.2-i2v-a14b", FASTWAN, VACE]
SITUATIONS = {
    "the model's defaults": {},
    "four unguided steps": {"steps": 4, "guidance": 1, "sampler": "euler"},
    "the last steps of a restyle": {"video": "first.mp4", "strength": 0.25, "steps": 8, "attention": "radial"},
    "a long video": {"frames": 201, "steps": 10, "skip_layers": [1], "attention": "sol", "cache": "magcache"},
    "a finished clip": {"output_fps": 48, "output_size": "128x64", "interpolator": "rife", "upscaler": "esrgan"},
    "choices": {"prompt": "a {cat|bird}"},
}
CARD = CardSettings(card="h100")


def work_of(job, model, backends, approximations):
    """All that the model is given to do, and all that is saved. It leaves out what the renderer never reads."""
    traits = model.spec.traits
    windows, phases = windows_of(job), phases_of(job)
    steps = [(phase, step) for phase in phases for step in phase.steps]
    is_guided = any(step.passes == 2 for _, step in steps)
    parts = [("transformer", "transformer_low")[phase.expert] for phase, _ in steps]
    return [
        [model.definition.sources[part] for part in parts],
        (job.size, job.seed, job.nag_scale, job.fps, job.format, job.name, windows, levels_of(job)),
        [(phase.loras, step.index, step.guidance, step.zero) for phase, step in steps],
        [step.skip_layers for _, step in steps if step.passes == 2],
        [getattr(job, key) for key in (*INPUTS, *PREPARES)],
        (backends.attention, backends.precision, approximations.describe()),
        (is_guided or job.nag_scale != 1) and job.negative_prompt,
        is_guided and job.cfg_zero_star,
        traits.has_control and job.control_scale,
        job.driving_video and job.driving_prompt,
        windows[-1].lead and job.colour_match,
        model.spec,
        (job.output_rate, job.delivered_size, job.audio, job.metadata, job.shots, job.keep_source),
        job.output_rate != job.fps and job.interpolator,
        job.delivered_size != (job.width, job.height) and job.upscaler,
        windows[0].frames >= traits.riflex_from and job.riflex,
    ]


def acting_in(model):
    """The keys that change a job of this model in at least one situation."""
    machine, measurements = read_machine(CARD), read_measurements()
    traits = find_model(model).spec.traits
    write_inputs(traits.heads * traits.head_width)

    def outcome(options):
        job, model, notices = checked(Job.parse(options), CARD, machine.device)
        backends = choose(job, machine, measurements)
        approximations = approximations_of(job, model, backends)
        return work_of(job, model, backends, approximations), [*notices, *approximations.notices]

    base = {"model": model, "prompt": "a cat", "seed": 7, "size": "64x32"} | needed_inputs(traits)
    situations = list(SITUATIONS.values())
    if traits.has_control:
        situations.append(
            {"control_video": "first.mp4", "control_mask": "first.png", "reference_images": ["first.png"]}
        )
    if find_model(model).spec.anchored():
        situations.append({"loras": ["style.safetensors"]})  # svi is refused in a job with no LoRA at all
    if "driving_video" in traits.inputs:  # it refuses sparse modes and a restyle
        situations = [one | {"attention": "auto"} for one in situations if "video" not in one]
    if traits.can_continue and not traits.needs_first_frame:
        situations.append({"continue_from": "first.mp4"})
    if not find_model(model).definition.caches:
        situations = [situation | {"cache": "auto"} for situation in situations]
    if traits.trained_attention:  # it refuses other modes and a dense warm-up, and its sampler has four levels
        refused = {"attention", "dense_steps", "dense_layers"}
        situations = [{key: value for key, value in one.items() if key not in refused} for one in situations]
        situations = [one if one.get("steps", 4) <= 4 else one | {"sampler": "euler"} for one in situations]
    with remembering():
        return {key for situation in situations for key in keys_that_act(base | situation, outcome)}


def unused(**options):
    """The notices that begin with a job key, by that key."""
    _, _, notices = checked(Job.parse({"prompt": "a", "size": "64x32"} | options), CARD, "cuda:0")
    return {key: notice for notice in notices if (key := notice.split()[0]) in RULES}


def test_every_key_has_its_rules_and_a_value_to_try():
    assert set(RULES) == set(TRIED) == set(Job.model_fields)


def test_no_key_is_unused_in_silence_by_any_kind_of_model():
    acting = {key for model in KINDS for key in acting_in(model)}
    # Or a value that is always refused would pass. Those of repeat and wildcard_folder act in tests/batch.
    assert acting == set(TRIED) - {"repeat", "wildcard_folder", "driving_video", "driving_prompt"}


OF_WAN = [id for id in bundled_files() if not id.startswith("minimax")]  # tests/h3 has the others


@pytest.mark.slow
@pytest.mark.parametrize("model", sorted(set(OF_WAN) - {*KINDS, "demo"}))
def test_no_key_is_unused_in_silence_by_the_other_models(model):
    assert acting_in(model) >= {"prompt", "steps", "loras"}


@pytest.mark.parametrize("model", OF_WAN)
def test_a_record_with_every_key_filled_in_gets_no_notices(model):
    write_inputs(8)
    base = {"model": model, "prompt": "a", "size": "64x32"} | needed_inputs(find_model(model).spec.traits)
    for options in ({}, SITUATIONS["four unguided steps"], {"frames": 5, "format": "png"}, {"frames": 201}):
        record = checked(Job.parse(base | options), CARD, "cuda:0")[0].given()
        assert len(record) > 25
        assert unused(**record) == {}


@pytest.mark.parametrize(
    ("options", "key", "words"),
    [
        ({"guidance": 1, "negative_prompt": "blurry"}, "negative_prompt", "nag_scale"),
        ({"frames": 201, "window_prompts": ["b", "c"]}, "prompt", "only names the file"),
        ({"frames": 201, "window_prompts": ["a", "b", "c"]}, "window_prompts", "only the first 2"),
        ({"steps": 2, "guidance": [4, 3, 2, 1]}, "guidance", "in part"),
        ({"steps": 1, "sampler": "euler", "shift": 9}, "shift", "fixed noise levels"),
        ({"steps": 4, "skip_layers": [9], "skip_span": [0, 0.2]}, "skip_layers", "holds no step"),
        ({"format": "png", "fps": 30}, "fps", "no rate"),
        ({"video": "first.mp4", "fps": 16, "frames": 5, "strength": 1}, "video", "shape and length"),
        ({"video": "first.mp4", "frames": 5, "steps": 4, "strength": 0.49}, "strength", "acts as 0.25: it runs 1 of"),
        ({"video": "first.mp4", "frames": 5, "steps": 4}, "strength", "0.7 acts as 0.5"),
        ({"quality": "turbo", "attention": "sdpa", "cache": "none"}, "quality", "names its cache"),
        ({"preset": ["portrait", "draft"]}, "preset", 'all of "portrait"'),
        ({"model": VACE, "control_video": "first.mp4", "frames": 5, "control_scale": 0}, "control_video", "is 0"),
        ({"model": A14B, "boundary": 0}, "boundary", "leaves out the low-noise expert"),
        ({"model": A14B, "steps": 1, "guidance_low": 2}, "guidance_low", "no step lies below boundary 875"),
        ({"model": A14B, "steps": 1, "loras": "style.safetensors:0;0.8"}, "loras", '"style.safetensors" at 0.8'),
        ({"model": A14B, "steps": 2, "loras": "style.safetensors:1,0.5,1,1"}, "loras", '"style.safetensors" at 0.5'),
    ],
)
def test_a_notice_names_the_one_option_and_the_cause(options, key, words):
    write_inputs(5120)
    notices = unused(**{"model": FIVE_B} | options)
    assert list(notices) == [key]
    assert words in notices[key]


def test_an_unused_option_of_a_preset_reaches_the_result(cli):
    Path("look.json").write_text(json.dumps({"overlap": 5}))
    _, [line] = cli("generate", "a", "--preset", "look.json", "--dry-run")
    assert "overlap has no effect: 17 frames make one window." in line["notices"]
