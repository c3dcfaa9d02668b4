from math import pi

import numpy as np
import pytest
import torch
from diffusers import WanTransformer3DModel
from torch.nn import functional as F

from models.wan.attention import CrossAttention
from models.wan.rope import rope_table
from models.wan.state import Adjustments
from models.wan.transformer import WanTransformer
from shared.execution import Execution
from shared.monitor import Monitor
from shared.sampling.guidance import guide, guide_attention
from shared.sampling.solver import Solver
from tests.measures import psnr, relative_error


@pytest.fixture
def pair(tiny_wan):
    theirs = WanTransformer3DModel.from_pretrained(tiny_wan / "transformer").requires_grad_(False)
    return WanTransformer.from_state_dict(theirs.state_dict(), heads=2), theirs


def predict(model, latents, text, run, **adjustments):
    time = model.embed_time(torch.tensor([[700.0]]))
    return model.predict(latents, time, model.embed_text(text), run, adjustments=Adjustments(**adjustments))


def test_guidance_1_runs_one_pass_and_ignores_the_negative_prompt_until_nag(make, spy):
    calls = spy(WanTransformer, "predict")
    plain = make("t2v", guidance=1)
    assert np.array_equal(make("t2v", guidance=1, negative_prompt="red dog"), plain)
    steered = make("t2v", guidance=1, nag_scale=11)
    assert psnr(steered, plain) < 55
    assert psnr(make("t2v", guidance=1, nag_scale=11, negative_prompt="red dog runs"), steered) < 55
    assert [len(call[3]) for call in calls] == [1] * 16


@pytest.mark.parametrize("scale", [1.5, 11])
def test_nag_is_the_papers_formula_in_every_cross_attention(pair, scale):
    (ours, theirs), latents = pair, torch.randn(1, 16, 2, 4, 6)
    wanted, unwanted = torch.randn(2, 1, 512, 32) * torch.tensor([1, 8]).view(2, 1, 1, 1)
    context, limited = ours.embed_text(unwanted), []

    def with_nag(attention, x, text, *unused):
        def attend(text):
            q, k = attention.norm_q(attention.to_q(x)), attention.norm_k(attention.to_k(text))
            heads = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in (q, k, attention.to_v(text)))
            return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)

        positive = attend(text)
        guided = scale * positive - (scale - 1) * attend(context)
        ratio = guided.abs().sum(-1, keepdim=True) / positive.abs().sum(-1, keepdim=True)
        limited.append(bool((ratio > 2.5).any()))
        return attention.to_out[0](0.25 * guided * ratio.clamp(max=2.5) / ratio + 0.75 * positive)

    for block in theirs.blocks:
        block.attn2.processor = with_nag
    expected = theirs(latents, torch.tensor([700.0]), wanted).sample
    steered = predict(ours, latents, wanted, Execution(chunk=5), unwanted=context[0], nag_scale=scale)
    assert relative_error(steered, expected) < 1e-5
    assert any(limited) or scale < 2


def test_nag_leaves_zeros_and_the_negative_prompts_own_pass_alone():
    x = torch.cat((torch.randn(3, 2, 8), torch.zeros(1, 2, 8)))
    assert torch.equal(guide_attention(x.clone(), x.clone(), torch.tensor(11.0)), x)


def test_cfg_zero_star_guides_along_what_the_negative_pass_cannot_explain(make):
    wanted, unwanted = torch.tensor([2.0, 1.0]), torch.tensor([4.0, 0.0])
    assert guide(wanted, unwanted, 3).tolist() == [-2, 3]
    assert guide(wanted, unwanted, 3, rescale=True).tolist() == [2, 3]
    assert not np.array_equal(make("t2v", cfg_zero_star=True), make("t2v"))


def test_fastwan_runs_its_own_timesteps_whatever_the_shift(make, spy):
    calls = spy(WanTransformer, "embed_time")
    assert np.array_equal(*(make("t2v", sampler="fastwan", steps=3, frames=1, shift=shift) for shift in (3, 8)))
    assert calls[0][1].tolist() == [1000, 757, 522, 0]


def test_zero_steps_predict_nothing_and_cost_no_pass(make, spy):
    passes, steps = spy(WanTransformer, "predict"), spy(Solver, "step")
    make("t2v", cfg_zero_steps=2, steps=5)
    assert [bool(velocity.any()) for _, _, _, velocity, _ in steps] == [False, False, True, True, True]
    assert len(passes) == 3


@pytest.mark.parametrize("together", [False, True])
def test_only_the_negative_pass_skips_layers(pair, together):
    (ours, theirs), latents, text = pair, torch.randn(1, 16, 2, 4, 6), torch.randn(2, 512, 32)
    whole = theirs(latents, torch.tensor([700.0]), text[:1]).sample
    del theirs.blocks[3], theirs.blocks[1]
    expected = torch.cat((whole, theirs(latents, torch.tensor([700.0]), text[1:]).sample))
    assert (
        relative_error(predict(ours, latents, text, Execution(together=together), skip_layers=(1, 3)), expected) < 1e-5
    )


def adjustments_of(call):
    return next(argument for argument in call if isinstance(argument, Adjustments))


def test_layers_are_skipped_within_their_span(make, spy):
    calls = spy(WanTransformer, "predict")
    make("t2v", steps=5, frames=1, skip_layers=[2], skip_span=(0.2, 0.8))
    assert [adjustments_of(call).skip_layers for call in calls] == [(), (2,), (2,), (2,), ()]


def test_riflex_slows_the_sixth_frequency_of_time_to_less_than_a_turn():
    plain, slowed = (rope_table((61, 2, 2), 128, torch.device("cpu"), riflex) for riflex in (False, True))
    assert (plain != slowed).any(0).any(-1).nonzero().tolist() == [[5]]
    torch.testing.assert_close(slowed[::4, 5, 1], torch.sin(torch.arange(61) * 0.9 * 2 * pi / 61))


@pytest.mark.parametrize(("frames", "acts"), [(177, False), (181, True)])
def test_riflex_says_when_the_window_is_too_short_for_it(make, spy, frames, acts):
    grid, monitor, calls = ((frames + 3) // 4, 1, 1), Monitor(), spy(WanTransformer, "predict")
    assert torch.equal(*(rope_table(grid, 128, torch.device("cpu"), riflex) for riflex in (False, True))) != acts
    make("t2v", monitor, riflex=True, frames=frames, size="16x16", steps=1, guidance=1)
    assert adjustments_of(calls[0]).riflex
    assert any("riflex has no effect" in notice for notice in monitor.notices) != acts


def test_a_job_with_room_computes_text_keys_once_for_each_block_and_prompt(make, spy):
    calls = spy(CrossAttention, "project")
    make("t2v", guidance=5)
    assert len(calls) == 4 * 2
