import gc

import psutil
import pytest
import torch

from models.wan.config import TransformerConfig
from models.wan.loading import LoadedTransformer
from reelwright import Job
from reelwright.job.settings import Settings
from reelwright.render.disk_caches import block_cache
from reelwright.runner import Runner
from shared.attention.router import Attention
from shared.execution import Execution
from shared.kernels.select import load_kernels
from shared.memory.graphs import Eager, Graphs
from shared.memory.link import CudaLink
from shared.memory.pinning import PinningRefused, pinned_memory
from shared.monitor import Monitor
from shared.weights.precision import DTYPES, Precision
from tests.measures import psnr, read_pngs

pytestmark = pytest.mark.gpu


def load(folder, precision):
    path, types = folder / "transformer", Precision(DTYPES[precision], torch.bfloat16)
    return LoadedTransformer(path, TransformerConfig.from_path(path), types, torch.device("cuda:0"), block_cache())


def three_steps(loaded, attention, resident, pinned, graphs=Eager, together=False, slow=False, keep=False, pageable=0):
    """Each on new inputs, so that a stale replay shows."""
    loaded.store.arrange(resident, pinned, Monitor(), pageable)
    torch.manual_seed(1)
    run = Execution(
        load_kernels(fused=True), Attention(attention), graphs(), 128, together, contexts={} if keep else None
    )
    with loaded.running() as model:
        if slow:
            blocks = model.blocks
            model.blocks = type(
                "Slow", (), {"__iter__": lambda self: (torch.cuda._sleep(10**7) or b for b in blocks)}
            )()
        texts = [model.embed_text(torch.randn(2, 5, 32)) for _ in range(3)]
        return torch.stack([
            model.predict(torch.randn(1, 16, 3, 40, 38), model.embed_time(torch.rand(1, 1) * 1000),
                          texts[0 if keep else step], run)
            for step in range(3)
        ])  # fmt: skip


@pytest.mark.parametrize(("precision", "attention"), [("bf16", "sdpa"), ("fp8", "int8"), ("int8", "int8")])
def test_streaming_and_graphs_change_no_bit(tiny_wan, precision, attention):
    loaded = load(tiny_wan, precision)
    expected = three_steps(loaded, attention, 4, 0)
    assert expected.isfinite().all()
    for resident, pinned in [(0, 4), (1, 1), (0, 0), (4, 0)]:
        for options in [{"slow": True}, {"graphs": Graphs}, {"graphs": Graphs, "together": True, "slow": True}]:
            assert torch.equal(three_steps(loaded, attention, resident, pinned, **options), expected), options
    assert torch.equal(three_steps(loaded, attention, 0, 1, slow=True, pageable=2), expected)


def test_graphs_read_each_prompts_kept_keys(tiny_wan):
    loaded = load(tiny_wan, "fp8")
    expected = three_steps(loaded, "int8", 4, 0, keep=True)
    assert torch.equal(expected[0], three_steps(loaded, "int8", 4, 0)[0])
    for together in (False, True):
        assert torch.equal(three_steps(loaded, "int8", 4, 0, Graphs, together, keep=True), expected)


def test_a_side_stream_gives_the_same_result(tiny_wan):
    loaded = load(tiny_wan, "fp8")
    expected = three_steps(loaded, "int8", 1, 3)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(three_steps(loaded, "int8", 1, 3, slow=True), expected)


def test_a_refusal_to_pin_leaves_no_pending_error(tiny_wan, monkeypatch):
    expected = three_steps(load(tiny_wan, "bf16"), "sdpa", 4, 0)
    runtime, calls = torch.cuda.cudart(), []

    class Stingy:
        def __getattr__(self, name):
            return getattr(runtime, name)

        def cudaHostRegister(self, address, size, flags):
            calls.append(address)
            return runtime.cudaHostRegister(calls[0] if len(calls) > 2 else address, size, flags)  # twice: a real error

    monkeypatch.setattr(torch.cuda, "cudart", Stingy)
    monkeypatch.setattr(pinned_memory, "learned_limit", None)  # and back again afterwards
    loaded = load(tiny_wan, "bf16")
    with pytest.raises(PinningRefused):
        loaded.store.arrange(0, 4, Monitor())
    pinned_memory.learned_limit = 0  # whatever earlier tests have left pinned
    assert torch.equal(three_steps(loaded, "sdpa", 0, 4), expected)
    assert len(calls) == 3


def test_host_buffers_are_pinned_and_counted_until_dropped():
    gc.collect()
    before = pinned_memory.bytes
    buffer = CudaLink(torch.device("cuda")).host_buffer(2**20)
    assert buffer.is_pinned()
    assert pinned_memory.bytes == before + 2**20
    del buffer
    assert pinned_memory.bytes == before


def test_memory_levels_off_over_200_jobs(tiny_wan, tmp_path):
    runner, seen = Runner(Settings(output_dir=str(tmp_path), graphs="on")), []
    for seed in range(200):
        result = runner.generate(
            Job(model=str(tiny_wan), prompt=f"a cat {seed}", size="64x64", frames=5, steps=2, seed=seed)
        )
        seen.append((result.peak_vram, torch.cuda.memory_allocated(), psutil.Process().memory_info().rss))
    peaks, held, ram = zip(*seen, strict=True)
    print("after 50 and 200 jobs:", seen[49], seen[-1])
    assert max(peaks[50:]) <= max(peaks[:50])
    assert max(held[50:]) <= max(held[:50])
    assert ram[-1] - ram[49] < 48 * 2**20


def test_mmgp_gives_the_frames_of_our_own_bf16_path(tiny_wan, tmp_path):
    pytest.importorskip("mmgp")
    job = Job(
        model=str(tiny_wan), prompt="a cat", size="64x64", frames=5, steps=3, seed=1, precision="bf16", format="png"
    )
    clips = [
        read_pngs(Runner(Settings(output_dir=str(tmp_path), graphs="off", **choice)).generate(job).output)
        for choice in [{}, *({"offload": "mmgp", "profile": profile} for profile in (1, 4, 5))]
    ]
    assert all(psnr(clip, clips[0]) > 60 for clip in clips[1:])
    assert torch.get_default_device().type == "cpu"
