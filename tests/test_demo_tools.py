import tarfile

import numpy as np
import pytest
import torch
from diffusers import WanPipeline
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoTokenizer

from tools.demo import folder, text, train, transformer, vae
from tools.demo.clips import ClipPainter, to_frames
from tools.demo.recipe import TOY
from tools.demo.score import PROMPTS, score

CPU, META = torch.device("cpu"), torch.device("meta")
PROMPT = "a red circle moving left"


def true_clip(prompt):
    torch.manual_seed(PROMPTS.index(prompt))
    return to_frames(ClipPainter(CPU).draw(torch.tensor([PROMPTS.index(prompt)])))[0]


def test_every_true_clip_passes():
    assert len(set(PROMPTS)) == 48
    assert [prompt for prompt in PROMPTS if not score(true_clip(prompt), prompt).passed] == []


@pytest.mark.parametrize("colour", ["green", "blue", "yellow"])
def test_wrong_colour_fails(colour):
    result = score(true_clip(PROMPT.replace("red", colour)), PROMPT)
    assert (result.colour, result.direction) == (False, True)


def test_one_wrong_frame_fails():
    frames = true_clip(PROMPT)
    frames[11, ..., 1] = frames[11, ..., 0]
    result = score(frames, PROMPT)
    assert (result.colour, result.direction) == (False, True)


@pytest.mark.parametrize("direction", ["right", "up", "down"])
def test_wrong_direction_fails(direction):
    result = score(true_clip(PROMPT.replace("left", direction)), PROMPT)
    assert (result.colour, result.direction) == (True, False)


@pytest.mark.parametrize("order", [[0] * 17, [0] * 16 + [16], [0]], ids=["still", "jump", "one frame"])
def test_lack_of_motion_fails(order):
    result = score(true_clip(PROMPT)[order], PROMPT)
    assert (result.colour, result.direction) == (True, False)


def test_black_and_noise_fail():
    noise = np.random.default_rng(0).integers(256, size=(17, 128, 128, 3), dtype=np.uint8)
    for frames in (np.zeros_like(noise), noise):
        result = score(frames, PROMPT)
        assert (result.colour, result.direction) == (False, False)


def test_scorer_refuses_what_it_cannot_judge():
    with pytest.raises(ValueError, match="red, green, blue, yellow"):
        score(true_clip(PROMPT), "a cat moving left")
    with pytest.raises(ValueError, match="uint8"):
        score(true_clip(PROMPT) / 255, PROMPT)


@torch.no_grad()
def test_two_chunk_vae_equals_diffusers():
    model = vae.build_vae().eval()
    for weight in model.parameters():
        weight += 0.02 * torch.randn_like(weight)  # residual branches start at zero
    clips = torch.rand(1, 3, 21, 16, 16) * 2 - 1
    latents = model.encode(clips).latent_dist.mode()
    torch.testing.assert_close(vae.encode(model, clips)[0], latents, atol=1e-4, rtol=0)
    torch.testing.assert_close(vae.decode(model, latents).clamp(-1, 1), model.decode(latents).sample, atol=1e-4, rtol=0)


def test_saved_text_parts(tmp_path):
    train.prepare_text(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    assert tokenizer("A RED circle, moving-left!").input_ids == tokenizer(PROMPT).input_ids
    assert tokenizer("").input_ids == [1]
    assert tokenizer("cat", padding="max_length", max_length=4).input_ids == [2, 1, 0, 0]
    assert "shared.weight" in load_file(tmp_path / "text_encoder" / "model.safetensors")
    for weight in text.build_text_encoder().parameters():
        assert torch.equal(weight, weight.half().float()) and torch.equal(weight, weight.bfloat16().float())


class ForbidHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), func
        return result


def test_losses_never_touch_the_host(monkeypatch):
    """What a CUDA graph needs. Meta tensors have no values, so a host sync raises."""
    for module in (vae, transformer):
        monkeypatch.setattr(module, "mixed_precision", lambda device: torch.enable_grad())
    latents, prompts = torch.empty(4, 16, 5, 16, 16, device=META), torch.empty(49, 512, 64, device=META)
    for loss in (
        vae.reconstruction_loss(vae.build_vae().to(META), ClipPainter(META, 64, 21), 2),
        transformer.flow_loss(transformer.build_transformer().to(META), latents, latents, prompts, TOY),
    ):
        with ForbidHostTensors():
            loss().backward()


@pytest.mark.slow
def test_toy_run_gives_a_folder_that_diffusers_loads(tmp_path):
    first, out = tmp_path / "first", tmp_path / "demo"
    train.main([str(first), "--toy"])
    train.main([str(out), "--toy", "--tar", "--vae", str(first / "vae")])

    assert folder.total_bytes(out) <= folder.MAX_BYTES
    assert (out / "vae" / folder.WEIGHTS_NAME).read_bytes() == (first / "vae" / folder.WEIGHTS_NAME).read_bytes()
    assert not any(str(tmp_path) in path.read_text() for path in out.rglob("*.json"))
    assert (tmp_path / "demo.png").is_file()
    with tarfile.open(tmp_path / "demo.tar") as tar:
        assert "demo/model_index.json" in tar.getnames()

    pipeline = WanPipeline.from_pretrained(out, dtype=torch.float32)
    torch.manual_seed(0)
    trained_on = train.prepare_text(tmp_path / "text")
    with torch.no_grad():
        loaded = torch.cat(pipeline.encode_prompt(PROMPTS[0], "", max_sequence_length=512))
    torch.testing.assert_close(loaded, trained_on[[0, transformer.EMPTY_PROMPT]], atol=1e-4, rtol=0)
    frames = pipeline(PROMPT, height=32, width=32, num_frames=5, num_inference_steps=2).frames
    assert frames.shape == (1, 5, 32, 32, 3) and np.isfinite(frames).all()
