"""Work that a pass leaves out, or shares, without changing its result."""

import pytest
import torch
from diffusers import WanTransformer3DModel, WanVACETransformer3DModel
from torch.nn import functional as F

from models.wan.attention import CrossAttention
from models.wan.state import Adjustments
from models.wan.transformer import WanTransformer
from shared.attention.router import Attention
from shared.execution import Execution
from tests.measures import relative_error
from tests.wan.test_transformer import TINY, randomised

KINDS = {
    "text": lambda: WanTransformer3DModel(**TINY),
    "image": lambda: WanTransformer3DModel(**TINY, image_dim=8, added_kv_proj_dim=2 * TINY["attention_head_dim"]),
    "control": lambda: WanVACETransformer3DModel(**TINY, vace_layers=[0, 3]),
}


@pytest.fixture(params=KINDS)
def predict(request):
    """A guided step with NAG, whose prompts stay the same from call to call."""
    layers = [0, 3] if request.param == "control" else None
    model = WanTransformer.from_state_dict(randomised(KINDS[request.param]()).state_dict(), 2, layers)
    text = model.embed_text(torch.randn(2, 9, 16))
    image = model.embed_image(torch.randn(1, 257, 8)) if request.param == "image" else None
    control = torch.randn(1, 96, 2, 4, 6) if layers else None

    def step(latents, run, skip_layers=()):
        adjustments = Adjustments(unwanted=text[1], nag_scale=3, skip_layers=skip_layers)
        return model.predict(
            latents, model.embed_time(torch.tensor([[700.0]])), text, run, image, control, 1, adjustments
        )

    step.blocks = len(model.blocks)
    return step


@pytest.mark.parametrize("rows", [1, 9, 510, 511, 512])
def test_one_row_stands_for_all_the_padding(rows):
    peer = randomised(WanTransformer3DModel(**TINY))
    model = WanTransformer.from_state_dict(peer.state_dict(), heads=2)
    latents, timestep, text = torch.randn(1, 16, 1, 4, 4), torch.tensor([700.0]), torch.randn(1, rows, 16)
    assert model.embed_text(text).shape[1] == min(rows + 1, 512)
    expected = peer(latents, timestep, F.pad(text, (0, 0, 0, 512 - rows))).sample
    assert relative_error(model(latents, timestep, text), expected) < 2e-5


@pytest.mark.parametrize("together", [False, True])
def test_kept_text_keys_are_computed_once_a_prompt(predict, spy, together):
    steps = torch.randn(3, 1, 16, 2, 4, 6)
    expected = [predict(latents, Execution()) for latents in steps]
    calls, run = spy(CrossAttention, "project"), Execution(together=together, contexts={})
    assert all(map(torch.equal, [predict(latents, run) for latents in steps], expected))
    assert len(calls) == 2 * predict.blocks


@pytest.mark.parametrize(("chunk", "skip_layers", "saved"), [(None, (), 1), (5, (), 1), (None, (0,), 0)])
def test_the_guidance_passes_share_the_first_self_attention(predict, spy, chunk, skip_layers, saved):
    latents, calls = torch.randn(1, 16, 2, 4, 6), spy(Attention, "prepare")
    expected, apart = predict(latents, Execution(chunk=chunk), skip_layers), len(calls)
    assert torch.equal(predict(latents, Execution(chunk=chunk, together=True), skip_layers), expected)
    assert len(calls) - apart == apart - saved
    assert not torch.equal(expected[0], expected[1])
