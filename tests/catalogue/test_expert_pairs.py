"""A job's two experts: found by their names, or stated with `model_low`."""

import json
import shutil
from math import prod
from pathlib import Path

import pytest
from PIL import Image

from reelwright import Job, UserError
from reelwright.catalogue.model import find_model
from reelwright.job.settings import Settings
from reelwright.plan.schedule import phases_of
from reelwright.resolve.options import resolve
from tests.measures import manifest

A14B, I2V_A14B = "wan2.2-t2v-a14b", "wan2.2-i2v-a14b"


@pytest.fixture(autouse=True)
def without_leftovers(tmp_path):
    yield
    for file in tmp_path.rglob("*.safetensors"):
        file.unlink()


def checkpoint(name, model=A14B, **metadata):
    """A file with a published model's shapes. Its zeros take no room on disk."""
    header, end = {"__metadata__": metadata}, 0
    for key, shape in manifest(f"{model}.original")["tensors"].items():
        header[key] = {"dtype": "F16", "shape": shape, "data_offsets": [end, end := end + 2 * prod(shape)]}
    path, text = Path(f"{name}.safetensors").absolute(), json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return path


def resolved(model, low=None, **options):
    job = Job(prompt="a", model=str(model), model_low=low and str(low), **options)
    job, model, notices = resolve(job, Settings(), "cpu", find_model)
    return job, (model.locations["transformer"], model.locations.get("transformer_low")), " ".join(notices)


def rerun(job):
    """The job and its experts, when its record is run again."""
    again, model, _ = resolve(Job.parse(json.loads(job.model_dump_json())), Settings(), "cpu", find_model)
    return again, (model.locations["transformer"], model.locations.get("transformer_low"))


@pytest.mark.parametrize(
    "names",
    [
        ("Wan2_2-T2V-A14B_HIGH_fp8_e4m3fn_scaled_KJ", "Wan2_2-T2V-A14B-LOW_fp8_e4m3fn_scaled_KJ"),
        ("harbourHighV7", "harbourLowV7"),
    ],
)
def test_each_expert_runs_its_own_steps(names):
    files = tuple(map(checkpoint, names))
    for file in files:
        job, experts, _ = resolved(file)
        assert experts == files
        assert [(phase.expert, len(phase.steps)) for phase in phases_of(job)] == [(0, 26), (1, 14)]


def test_the_experts_folders_of_the_original_repos_pair():
    files = [checkpoint(f"{expert}_noise_model/diffusion_pytorch_model") for expert in ("high", "low")]
    assert resolved("high_noise_model")[1] == tuple(file.parent for file in files)


def test_a_record_keeps_its_partner_when_a_closer_one_arrives():
    files = checkpoint("mix_high_e50"), checkpoint("mix_low_e70")
    job, experts, _ = resolved(files[1])
    closer = checkpoint("mix_low_e50")
    assert rerun(job) == (job, files) == (job, experts)
    # An exact pair needs no `model_low`, so the videos that a batch has finished keep their marks.
    job, experts, _ = resolved(files[0])
    assert (job.model_low, experts) == (None, (files[0], closer))


def test_two_possible_partners_are_refused_until_one_is_named():
    high, low, _ = (checkpoint(f"mix_{end}") for end in ("high_e50", "low_e60", "low_e70"))
    with pytest.raises(UserError, match=r"could be.*low_e60.*low_e70.*--model-low"):
        resolved(high)
    assert resolved(high, low.name)[1] == (high, low)


@pytest.mark.parametrize(
    ("name", "metadata"),
    [("mix_high_noise", {}), ("harbourHighV7", {}), ("renamed", {"model_type": "Wan2_2-T2V-A14B-high"})],
)
def test_a_high_noise_file_without_its_partner_is_refused(name, metadata):
    with pytest.raises(UserError, match=f"high-noise expert.*--model-low {A14B}.*--model-low none"):
        resolved(checkpoint(name, **metadata))


def test_model_low_names_a_file_a_model_or_none():
    high, low = checkpoint("mix_high_noise"), checkpoint("elsewhere/other")
    official = resolved(A14B)[1]
    cases = [
        (high, "elsewhere/other.safetensors", (high, low)),
        (high, A14B, (high, official[1])),
        (high, "None", (high, None)),
        (A14B, low, (official[0], low)),
        (A14B, "none", (official[0], None)),
    ]
    for model, model_low, expected in cases:
        job, experts, _ = resolved(model, model_low)
        assert (experts, job.shift, job.boundary) == (expected, 12, 875 if expected[1] else None)
        assert rerun(job) == (job, expected)


@pytest.mark.parametrize(
    ("name", "shapes", "taken_for"),
    [
        ("Wan2_2_Fun_VACE_A14B_{}_mbf16", "wan2.1-vace-14b", "wan2.2-fun-vace-a14b"),
        ("Wan2.2-VACE-Fun-A14B-{}-noise", "wan2.1-vace-14b", "wan2.2-fun-vace-a14b"),
        ("wan2.2_fun_inpaint_{}_noise_14B_bf16", I2V_A14B, "wan2.2-fun-inp-a14b"),
        ("funfair_{}_noise", I2V_A14B, I2V_A14B),
    ],
)
def test_the_experts_of_a_fun_model_are_paired_and_get_its_defaults(name, shapes, taken_for):
    files = tuple(checkpoint(name.format(level), shapes) for level in ("HIGH", "LOW"))
    job, experts, _ = resolved(files[0], **({"image": picture()} if shapes == I2V_A14B else {}))
    defaults = find_model(taken_for).definition.defaults
    assert experts == files
    assert (job.steps, job.guidance, job.boundary) == (defaults.steps, defaults.guidance, defaults.boundary)


def picture():
    Image.new("RGB", (64, 64)).save("start.png")
    return "start.png"


def test_none_wins_over_a_partner():
    high, low = checkpoint("mix_high_noise"), checkpoint("mix_low_noise")
    assert [resolved(file, "none")[1] for file in (high, low)] == [(high, None), (low, None)]


@pytest.mark.parametrize(
    ("model", "low", "message"),
    [
        (("a_low", A14B), ("a_high", A14B), "swapped"),
        (("a_high_noise", A14B), ("b_high_noise", A14B), "b_high_noise.* is a high-noise expert"),
        (("a_low_noise", A14B), A14B, "a_low_noise.* is a low-noise expert"),
        (("a", A14B), "a.safetensors", "are both.*none"),
        (("a_high", A14B), ("a_low", I2V_A14B), "other shapes"),
        (("a_high", A14B), I2V_A14B, "other shapes"),
        (A14B, "wan2.1-t2v-14b", "has no low-noise expert"),
        (A14B, "non", 'not a file.*Did you mean "none"'),
        ("wan2.1-t2v-14b", ("a_low", A14B), "one expert"),
        (("a", "wan2.1-t2v-1.3b"), ("b", "wan2.1-t2v-1.3b"), "one expert"),
        (("a", "wan2.1-vace-1.3b"), A14B, "one expert"),
        (("a_high_noise", "wan2.1-i2v-14b-480p"), None, "cannot be paired.*none"),
    ],
)
def test_a_pair_that_cannot_run_is_refused(model, low, message):
    with pytest.raises(UserError, match=message):
        resolved(*(checkpoint(*given) if isinstance(given, tuple) else given for given in (model, low)))


@pytest.mark.parametrize(
    ("name", "model", "low"),
    [
        ("Wan2.1_harbour_high_fp8", "wan2.1-t2v-14b", None),
        ("harbour_HighRes", "wan2.1-t2v-14b", None),
        ("harbour_high", "wan2.1-t2v-1.3b", None),
        ("sky_high", "wan2.1-t2v-14b", "none"),
    ],
)
def test_a_wan_2_1_checkpoint_with_high_in_its_name_stays_usable(name, model, low):
    file = checkpoint(name, model)
    job, experts, notices = resolved(file, low)
    assert (experts, job.steps, job.boundary) == ((file, None), 50, None)
    assert f"a version of {model}" in notices


@pytest.mark.parametrize(
    ("name", "options", "advice"),
    [
        ("wan2.2_t2v_lightx2v_4step_{}_noise", {}, "runs 40 steps at guidance 4. Try --steps 4 --guidance 1 --shift 5"),
        ("harbourLightspeed_{}V7", {"steps": 4}, "runs 4 steps at guidance 4. Try --steps 4 --guidance 1"),
        ("harbour_8steps_{}", {}, "Try --steps 8"),
        ("harbour_lightx2v_{}", {"preset": "lightning-t2v"}, "is distilled already"),
        ("harbour_lightx2v_{}", {"steps": 4, "guidance": 1}, None),
        ("harbour_lightx2v_{}", {"steps": 6, "guidance": 3.5, "guidance_low": 1}, None),
        ("harbour_lightx2v_{}", {"steps": 4, "guidance": [3.5, 1, 1, 1]}, None),
        ("harbour_nolightning_{}", {}, None),
        ("harbour_2004steps_{}", {}, None),
    ],
)
def test_a_distilled_checkpoint_gets_a_notice_unless_the_settings_suit_it(name, options, advice):
    high, _ = (checkpoint(name.format(expert)) for expert in ("High", "Low"))
    notices = resolved(high, **options)[2]
    assert advice in notices if advice else "By its name" not in notices


def test_none_on_a_model_with_one_expert_gets_a_notice():
    assert "model_low has no effect" in resolved("wan2.1-t2v-14b", "none")[2]


def test_model_low_adds_an_expert_to_a_folder_from_the_command_line(cli, root):
    folder = root / "defaults/demo"
    low = shutil.copytree(folder / "transformer", "second")
    status, [line] = cli("generate", "a", "--model", folder, "--model-low", low, "--dry-run")
    assert (status, line["error"]) == (0, None)
    assert (line["job"]["model_low"], line["job"]["boundary"]) == (str(Path(low).absolute()), 875)
