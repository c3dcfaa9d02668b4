"""SVI 2 Pro: its condition tensors through whole jobs, its LoRAs under their published names, and its refusals."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan
from safetensors.torch import save_file

from models.svi_names import is_svi, is_svi_pro
from models.wan.transformer import WanTransformer
from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.render import resume
from reelwright.render.encoders import Encoders
from reelwright.runner import Runner, checked
from shared.errors import Cancelled, UserError
from shared.monitor import Monitor
from tests.measures import read_pngs
from tools.wangp_survey import shapes_of, write_header, write_lora

A14B = "wan2.2-i2v-a14b"
OFFICIAL = [f"SVI_Wan2.2-I2V-A14B_{expert}_noise_lora_v2.0_pro.safetensors" for expert in ("high", "low")]
KIJAI = [f"SVI_v2_PRO_Wan2.2-I2V-A14B_{expert}_lora_rank_128_fp16.safetensors" for expert in ("HIGH", "LOW")]
BEFORE_PRO = "SVI_Wan2.2-I2V-A14B_high_noise_lora_v2.0.safetensors"


def write_tiny_lora(path, layers=("blocks.0.self_attn.v",)):
    """A LoRA for the tiny models, with keys as PEFT saves them."""
    shapes = {"A": (2, 64), "B": (64, 2)}
    keys = {f"{layer}.lora_{side}.default.weight": shape for layer in layers for side, shape in shapes.items()}
    save_file({key: torch.randn(shape) / 2 for key, shape in keys.items()}, path)
    return str(path)


@pytest.fixture
def take(job_for, saved, clip, tmp_path):
    """A job of three windows, whose last is shorter."""
    options = {"svi": True, "loras": [write_tiny_lora(tmp_path / name) for name in OFFICIAL], "image": saved(clip[0])}
    options |= {"frames": 25, "window": 13, "steps": 2, "guidance": 1, "sampler": "euler"}
    return lambda **changes: job_for("i2v-experts", **options | changes)


@pytest.fixture
def encode(variant):
    """Frames to normalised latents [16, F, H, W], by diffusers' VAE."""
    vae = AutoencoderKLWan.from_pretrained(variant("i2v-experts") / "vae")
    mean, std = (torch.tensor(values).view(-1, 1, 1, 1) for values in (vae.config.latents_mean, vae.config.latents_std))

    @torch.no_grad()
    def encode(frames):
        video = torch.from_numpy(frames).permute(3, 0, 1, 2)[None] / 127.5 - 1
        return (vae.encode(video).latent_dist.mode()[0] - mean) / std

    return encode


def assert_conditioned(model_input, anchor, motion):
    """Channels 16 to 19 are the mask, and 20 to 35 the anchor, the motion latents and zeros."""
    mask, latents = model_input[0, 16:20], model_input[0, 20:]
    known = 1 + motion.shape[1]
    assert mask[:, 0].eq(1).all() and mask[:, 1:].eq(0).all()
    torch.testing.assert_close(latents[:, :known], torch.cat((anchor, motion), 1), atol=1e-4, rtol=1e-4)
    assert latents[:, known:].eq(0).all() and latents.shape[1] > known


@pytest.mark.parametrize(
    ("overlap", "motion_latents", "frames"), [(None, 1, 25), pytest.param(9, 2, 21, marks=pytest.mark.slow)]
)
def test_every_window_gets_the_anchor_the_last_latents_and_zeros(
    runner, take, clip, encode, spy, overlap, motion_latents, frames
):
    passes, decoded = spy(WanTransformer, "predict"), spy(Encoders, "decode")
    video = read_pngs(runner.generate(take(overlap=overlap, frames=frames)).output)
    denoised = [latents for _, latents in decoded]
    anchor = encode(clip[:1])
    assert (len(passes), len(denoised)) == (6, 3)

    for number, (_, model_input, *_) in enumerate(passes):
        window = number // 2
        motion = denoised[window - 1][:, -motion_latents:] if window else anchor[:, :0]
        assert_conditioned(model_input, anchor, motion)
        assert model_input[0, 20:, 1 : 1 + motion.shape[1]].equal(motion)  # never decoded and encoded again
        if number % 2 == 0:  # no frame is pinned, and each window has noise of its own
            noise = torch.randn(1, 16, *model_input.shape[2:], generator=torch.Generator().manual_seed(7 + window))
            assert model_input[:, :16].equal(noise)

    encoders = decoded[0][0]
    first, *later = (np.stack(list(encoders.decode(latents))) for latents in denoised)
    assert np.array_equal(video, np.concatenate([first, *(window[1 + 4 * motion_latents :] for window in later)]))
    assert len(video) == frames


@pytest.mark.parametrize("has_image", [True, False])
def test_a_file_is_continued_from_the_last_latent_of_its_ending(runner, take, saved, clip, encode, spy, has_image):
    passes = spy(WanTransformer, "predict")
    result = runner.generate(take(continue_from=saved(clip[3:]), image=saved(clip[0]) if has_image else None, frames=9))
    assert passes[0][1].shape[2] == 3
    anchor = encode(clip[:1] if has_image else clip[3:4])
    torch.testing.assert_close(
        passes[0][1][0, 20:, :2], torch.cat((anchor, encode(clip[-5:])[:, -1:]), 1), atol=1e-4, rtol=1e-4
    )
    assert np.array_equal(read_pngs(result.output)[:5], clip[-5:])
    assert any("first frame of continue_from" in notice for notice in result.notices) != has_image


@pytest.mark.parametrize("start", ["image", pytest.param("continue_from", marks=pytest.mark.slow)])
def test_a_shot_that_continues_keeps_the_anchor(runner, take, saved, clip, encode, spy, start):
    passes = spy(WanTransformer, "predict")
    inputs = {} if start == "image" else {"image": None, "continue_from": saved(clip)}
    shots = [{"prompt": "a cat"}, {"prompt": "a red dog"}]
    video = read_pngs(runner.generate(take(frames=9, steps=1, shots=shots, **inputs)).output)
    first, second = (call[1] for call in passes)
    assert second[0, 20:, 0].equal(first[0, 20:, 0]) and not second[0, :16].equal(first[0, :16])
    assert_conditioned(second, encode(clip[:1]), encode(video[4:9])[:, -1:])


@pytest.mark.parametrize("after", [3, pytest.param(5, marks=pytest.mark.slow)])
def test_a_take_resumes_to_the_same_bits(runner, take, spy, monkeypatch, after):
    def on_progress(stage, done, total):
        if (stage, done) == ("denoise", after):
            raise Cancelled

    monkeypatch.setattr(resume, "SAVE_EVERY", 0)
    job = take(window_prompts=["a cat", "a red dog"])
    expected = read_pngs(runner.generate(job).output)
    with pytest.raises(Cancelled):
        runner.generate(job, Monitor(on_progress))
    passes = spy(WanTransformer, "predict")
    assert np.array_equal(read_pngs(Runner(runner.settings).generate(job).output), expected)
    assert len(passes) == 6 - after


def test_an_svi_lora_must_load_whole(runner, take, tmp_path):
    job = take()
    write_tiny_lora(tmp_path / OFFICIAL[1], ["blocks.0.self_attn.v", "blocks.1.attention.v"])
    with pytest.raises(UserError, match=r"low_noise.* does not fit this model whole: 2 that match nothing"):
        runner.prepare(job)


@pytest.fixture
def resolved(saved, clip, tmp_path):
    """Resolves a job on the real model's shapes. Gives the job, its model, and the notices as one text."""
    (tmp_path / "ComfyUI/models/loras").mkdir(parents=True)

    def resolved(**options):
        job = Job.parse({"prompt": "a fox", "image": saved(clip[0]), "frames": 157} | options)
        job, model, notices = checked(job, Settings(device="cpu", model_folders=(str(tmp_path / "ComfyUI"),)), "cpu")
        return job, model, " ".join(notices)

    return resolved


@pytest.fixture
def own(tmp_path):
    """Puts LoRAs of these names into the user's ComfyUI, and gives their paths."""

    def own(*names):
        paths = [tmp_path / "ComfyUI/models/loras" / name for name in names]
        for path in paths:
            write_lora(path, A14B)
        return [str(path) for path in paths]

    return own


def test_the_preset_downloads_only_its_loras_beside_the_model(resolved):
    job, model, notices = resolved(preset="svi")
    assert (job.model, job.size, job.window, job.overlap, job.colour_match) == (A14B, "880x432", 81, 5, 0)
    assert [(Path(lora.path).name, lora.expert, lora.strength) for lora in job.loras] == [
        (OFFICIAL[0], "high", 1),
        (OFFICIAL[1], "low", 1),
    ]
    plain = resolved(model=A14B)[1]
    assert set(model.missing_sources()) - set(plain.missing_sources()) == set(model.loras)
    assert "SVI" not in notices and "no effect" not in notices


def test_the_plan_counts_its_loras_and_does_not_grow_with_the_take(saved, clip):
    runner = Runner(Settings(device="cpu", ram=200))
    common = {"prompt": "a fox", "image": saved(clip[0]), "size": "832x480"}
    plain, short, long = (
        runner.prepare(Job(**common, **options)).plan.needs
        for options in ({"model": A14B}, {"preset": "svi", "frames": 157}, {"preset": "svi", "frames": 801})
    )
    assert short == long
    assert short.block_bytes - plain.block_bytes >= 1_230_000_000 // 40
    assert short.footage_bytes >= 5 * 832 * 480 * 3 + 16 * 104 * 60 * 4  # the overlap, and one latent frame in fp32


@pytest.mark.parametrize("names", [OFFICIAL, KIJAI, [f"svi/{name.lower()}" for name in KIJAI]])
def test_the_loras_are_found_under_each_publishers_names(resolved, own, names):
    paths = own(*names)
    job, model, _ = resolved(preset="svi")
    assert ([lora.path for lora in job.loras], model.loras) == (paths, ())
    assert resolved(preset="svi", loras=paths)[0].loras == job.loras
    assert resolved(model=A14B, svi=True, loras=paths[:1])[0].loras == job.loras


def test_a_file_from_before_pro_is_not_taken_for_the_pro_one(resolved, own):
    own(BEFORE_PRO)
    assert len(resolved(preset="svi")[1].loras) == 2


@pytest.mark.parametrize("presets", [["svi", "lightning-i2v"], ["lightning-i2v", "svi"]])
def test_it_stacks_with_a_few_step_preset_in_either_order(resolved, presets):
    job, model, notices = resolved(preset=presets)
    assert (job.steps, job.guidance, job.overlap, len(job.loras), model.spec.conditioning) == (4, 1, 5, 4, "svi")
    assert "suggest 0.5 to 0.6" in notices and "different models" not in notices
    assert "SVI" not in resolved(preset="svi-lightx2v")[2]


@pytest.mark.parametrize(
    ("name", "options", "loras", "notice"),
    [
        ("smoothMix", {"preset": "svi"}, 2, None),
        ("smoothMix_SVI", {"svi": True}, 0, None),
        ("smoothMix", {"svi": True}, 0, "No file of the low-noise expert has SVI in its name"),
        ("smoothMix_SVI", {"preset": "svi"}, 2, "has SVI merged in"),
    ],
)
def test_a_finetune_pair_takes_it(resolved, tmp_path, name, options, loras, notice):
    for expert in ("high", "low"):
        write_header(tmp_path / f"{name}_{expert}.safetensors", shapes_of(A14B))
    job, model, notices = resolved(model=str(tmp_path / f"{name}_high.safetensors"), **options)
    assert (model.spec.conditioning, len(job.loras), job.overlap) == ("svi", loras, 5)
    assert model.locations["transformer_low"].name == f"{name}_low.safetensors"
    assert notice in notices if notice else "SVI " not in notices


def test_a_definition_can_ask_for_it_and_keeps_its_own_defaults(resolved, own, tmp_path):
    defaults = {"svi": True, "size": "1280x720", "loras": own(*KIJAI)}
    (tmp_path / "mine.json").write_text(json.dumps({"base": A14B, "defaults": defaults}))
    job, model, _ = resolved(model=str(tmp_path / "mine.json"))
    assert (model.spec.conditioning, job.size, job.overlap) == ("svi", "1344x672", 5)
    assert resolved(model=str(tmp_path / "mine.json"), svi=False)[1].spec.conditioning == "image"


def test_its_record_resolves_to_the_same_job(resolved, own):
    own(*KIJAI)
    job, _, _ = resolved(preset="svi")
    assert resolved(**job.given())[0] == job


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "svi", "model": "wan2.1-i2v-14b-480p"}, "made for wan2.2-i2v-a14b and its finetunes"),
        ({"preset": "svi", "model": "wan2.2-t2v-a14b"}, "made for wan2.2-i2v-a14b and its finetunes"),
        ({"preset": "svi", "overlap": 1}, "no motion to continue"),
        ({"preset": "svi", "image": None}, "needs an image"),
        ({"preset": "lightning-i2v", "svi": True}, "high-noise expert has no SVI LoRA"),
        ({"model": A14B, "svi": True, "loras": [BEFORE_PRO]}, "from before 2 Pro"),
    ],
)
def test_what_would_waste_a_render_is_refused(resolved, own, options, message):
    own(BEFORE_PRO)
    with pytest.raises(UserError, match=message):
        resolved(**options)


def test_an_end_image_and_a_second_copy_of_a_lora_are_refused(resolved, own, saved, clip, tmp_path):
    with pytest.raises(UserError, match="not trained to end on an image"):
        resolved(preset="svi", end_image=saved(clip[1]))
    copy = shutil.move(own(KIJAI[0])[0], tmp_path / KIJAI[0])
    with pytest.raises(UserError, match="would both apply SVI to the high-noise expert"):
        resolved(preset="svi", loras=[str(copy)])


@pytest.mark.parametrize(("name", "advice"), [(KIJAI[0], "Add --svi."), (BEFORE_PRO, "use --preset svi")])
def test_an_svi_lora_on_plain_conditioning_gets_a_notice(resolved, own, name, advice):
    _, model, notices = resolved(model=A14B, loras=own(name))
    assert model.spec.conditioning == "image" and advice in notices


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, (True, True)) for name in (*OFFICIAL, *KIJAI, "svi2pro_high.sft", "SVIPro-LOW.safetensors")),
        *((name, (True, False)) for name in (BEFORE_PRO, "svi-film-opt.safetensors", "SVI_improved.safetensors")),
        *((name, (False, False)) for name in ("Wan21_CausVid_14B.safetensors", "svieta_pro.safetensors")),
    ],
)
def test_names(name, kind):
    assert (is_svi(Path(name)), is_svi_pro(Path(name))) == kind
