"""Blocks that load on a thread, while the libraries import and while the first expert denoises."""

import json
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from reelwright.job.settings import Settings
from reelwright.render import pipeline, transformers
from reelwright.runner import Runner
from shared.memory.link import CudaLink, Link
from shared.memory.pinning import PinningRefused
from shared.memory.store import BlockStore, Place
from shared.monitor import Monitor
from tests.measures import read_pngs
from tests.weights.writers import CONFIG
from tools.random_weights import random_rotated_int8

BLOCKS = 4  # of each expert: one resident, two pinned and one pageable
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def start(job_for, tiny_wan, tmp_path):
    """A new runner, and its task on two experts in INT8 files."""
    sources = {part: str(tiny_wan / part) for part in ("text_encoder", "tokenizer", "vae")}
    for part in ("transformer", "transformer_low"):
        sources[part] = str(tmp_path / f"{part}.safetensors")
        save_file(random_rotated_int8(replace(CONFIG, layers=BLOCKS).shapes(), "cpu"), sources[part])
    model = tmp_path / "model.json"
    model.write_text(json.dumps({"base": "wan2.2-t2v-a14b", "name": "Tiny", "sources": sources}))

    def start(device="cpu", precision="int8", graphs="off"):
        runner = Runner(Settings(device=device, graphs=graphs, output_dir=str(tmp_path / "out")))
        job = job_for("t2v", frames=5, guidance=1, guidance_low=1, attention="sdpa", precision=precision)
        task = runner.prepare(job.model_copy(update={"model": str(model)}))
        memory = replace(task.plan.memory, resident=2, pinned=4, pageable=2)
        return runner, replace(task, plan=replace(task.plan, memory=memory))

    return start


@pytest.fixture
def loads(monkeypatch):
    """The place of each block that is loaded, in order, and whether a thread loaded it."""
    move, loads = BlockStore._move, []

    def noting(store, index, place):
        stored = move(store, index, place)
        loads.append((place, threading.current_thread() is not threading.main_thread()))
        return stored

    monkeypatch.setattr(BlockStore, "_move", noting)
    return loads


@pytest.fixture
def wait_for_loader(monkeypatch):
    """Waits until the thread that was last started has loaded all that it will."""
    meanwhile, ended = transformers._meanwhile, threading.Event()

    def noting(load):
        def load_and_tell(monitor):
            try:
                load(monitor)
            finally:
                ended.set()

        ended.clear()
        return meanwhile(load_and_tell)

    monkeypatch.setattr(transformers, "_meanwhile", noting)
    return lambda *_: ended.wait(20) or pytest.fail("The thread did not end.")


def waiting_monitor(wait_for_loader):
    """A monitor that holds up the denoising until the thread is done."""

    def on_progress(stage, done, total):
        if stage == "denoise" and done:
            wait_for_loader()

    return Monitor(on_progress)


def frames_of(runner, task, monitor=None):
    return read_pngs(runner.run(task, monitor or Monitor()).output)


def test_both_experts_load_while_the_libraries_import_the_resident_blocks_first(
    start, loads, wait_for_loader, monkeypatch
):
    expected = frames_of(*start())
    loads.clear()
    monkeypatch.setattr(pipeline, "has_libraries", lambda: False)
    monkeypatch.setattr(pipeline, "import_libraries", wait_for_loader)
    assert np.array_equal(frames_of(*start()), expected)
    assert [place == Place.DEVICE for place, _ in loads] == [True] * 2 + [False] * 6
    assert all(on_thread for _, on_thread in loads)


@pytest.mark.parametrize("device", DEVICES)
def test_the_second_expert_is_copied_to_ram_while_the_first_denoises(start, loads, wait_for_loader, device):
    frames_of(*start(device, graphs="on"))  # on a card, the first job's trials replace its plan
    loads.clear()
    runner, task = start(device, graphs="on")
    frames = frames_of(runner, task, waiting_monitor(wait_for_loader))
    assert sorted(place for place, on_thread in loads if on_thread) == [Place.PAGEABLE, Place.PINNED, Place.PINNED]
    assert loads[-1] == (Place.DEVICE, False)
    assert np.array_equal(frames_of(runner, task), frames)
    assert len(loads) == 2 * BLOCKS


def test_blocks_that_need_converting_wait_for_their_turn_and_their_file_is_read_ahead(
    start, loads, wait_for_loader, spy
):
    ahead = spy(transformers, "reading_ahead")
    frames_of(*start(precision="fp8"), waiting_monitor(wait_for_loader))
    assert [on_thread for _, on_thread in loads] == [False] * 2 * BLOCKS
    assert [[file.stem for file in files] for files, _ in ahead] == [["transformer_low"], []]


def test_blocks_that_were_evicted_load_after_the_encoders_and_start_no_reading_ahead(start, loads, spy):
    runner, task = start()
    frames = frames_of(runner, task)
    runner.evict_blocks()
    loads.clear()
    ahead = spy(transformers, "reading_ahead")
    assert np.array_equal(frames_of(runner, task), frames)
    assert loads == [(Place.DEVICE, False)] * 2
    assert not any(files for files, _ in ahead)


@pytest.mark.parametrize("device", DEVICES)
def test_a_refusal_to_pin_on_the_thread_loses_no_step(start, wait_for_loader, monkeypatch, device):
    expected = frames_of(*start(device))
    link_class = CudaLink if device == "cuda" else Link
    host_buffer = link_class.host_buffer

    def refusing(link, size):
        if threading.current_thread().name.startswith("loader"):
            monkeypatch.setattr(link_class, "host_buffer", host_buffer)
            raise PinningRefused
        return host_buffer(link, size)

    monkeypatch.setattr(link_class, "host_buffer", refusing)
    monitor = waiting_monitor(wait_for_loader)
    assert np.array_equal(frames_of(*start(device), monitor), expected)
    assert sum("refused to pin" in notice for notice in monitor.notices) == 1


@pytest.mark.gpu
def test_the_gpu_libraries_start_while_the_others_import(start, wait_for_loader, monkeypatch, spy):
    expected = frames_of(*start("cuda"))
    warmed = spy(transformers, "warm_up")
    monkeypatch.setattr(pipeline, "has_libraries", lambda: False)
    monkeypatch.setattr(pipeline, "import_libraries", wait_for_loader)
    assert np.array_equal(frames_of(*start("cuda")), expected)
    assert [device for device, _ in warmed] == [torch.device("cuda:0")]
