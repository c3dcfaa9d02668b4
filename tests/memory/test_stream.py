"""The order of copies and compute, on a model of two CUDA streams in which either may lag as far as its waits allow."""

import threading
from contextlib import closing
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shared.memory.disk_cache import DiskCache
from shared.memory.link import Link
from shared.memory.store import BlockStore, Place, places
from shared.memory.stream import BlockStream
from shared.monitor import Monitor


class Queue:
    def __init__(self, lock):
        self.work, self.done, self.lock = [], 0, lock

    def mark(self):
        return self, len(self.work)

    def reach(self, position):
        with self.lock:
            while self.done < position:
                self.done += 1
                self.work[self.done - 1]()


class LaggingLink(Link):
    def __init__(self, prompt):
        super().__init__(torch.device("cpu"))
        lock = threading.RLock()
        self.queues, self.prompt, self.uploads = {"copy": Queue(lock), "compute": Queue(lock)}, prompt, 0

    def enqueue(self, name, work):
        queue = self.queues[name]
        queue.work.append(work)
        if name == self.prompt:
            self.host_waits(queue.mark())
        return queue.mark()

    def upload(self, slot, source, after):
        self.uploads += 1
        return self.enqueue("copy", lambda: (self.host_waits(after), slot.copy_(source)))

    def compute_mark(self):
        return self.queues["compute"].mark()

    def compute_waits(self, mark):
        self.enqueue("compute", lambda: self.host_waits(mark))

    def host_waits(self, mark):
        if mark:
            mark[0].reach(mark[1])

    def finish(self):
        for queue in self.queues.values():
            self.host_waits(queue.mark())


class Numbered:
    def __init__(self, number):
        self.tensors, self.loads = {"weight": torch.full((3 + number % 2,), float(number))}, 0

    def load(self, device):
        self.loads += device.type != "meta"
        return self.tensors

    def mapped(self, device):
        return self.tensors


def stream_of(link, count, resident, pinned, pageable=0):
    store = BlockStore([Numbered(number) for number in range(count)], link)
    store.arrange(resident, pinned, Monitor(), pageable)
    return closing(BlockStream(store.blocks, link, lambda tensors: tensors["weight"]))


@pytest.mark.parametrize("prompt", ["copy", "compute", None])
@given(st.integers(1, 7), st.tuples(*[st.integers(0, 4)] * 3), st.lists(st.integers(0, 9), min_size=2, max_size=4))
def test_each_block_computes_on_its_own_weights_whichever_stream_lags(prompt, count, share, pass_lengths):
    link, seen = LaggingLink(prompt), []
    with stream_of(link, count, *share) as blocks:
        for length in pass_lengths:  # a short one is an abandoned pass
            for weight in islice(blocks, length):
                link.enqueue("compute", lambda weight=weight: seen.append(set(weight.tolist())))
    assert seen == [{number} for length in pass_lengths for number in range(min(length, count))]


def test_a_copy_never_waits_for_the_block_just_before_it():
    link = LaggingLink("copy")
    with stream_of(link, 6, 0, 3) as blocks:
        computed, addresses = [], set()
        for number, weight in enumerate(blocks):
            assert link.uploads == number + 1
            assert len(computed) == max(number - 1, 0)
            link.enqueue("compute", lambda: computed.append(None))
            addresses.add(weight.data_ptr())
    assert len(addresses) == 2


def test_resident_blocks_are_spread_and_a_new_plan_reloads_none():
    assert places(8, 2, 2) == [Place.DEVICE, Place.FILE, Place.PINNED, Place.FILE] * 2
    sources = [Numbered(number) for number in range(8)]
    store = BlockStore(sources, Link(torch.device("cpu")))
    for resident in (8, 3, 5):
        store.arrange(resident, 8, Monitor())
        assert [block.place for block in store.blocks].count(Place.DEVICE) == resident
    assert [source.loads for source in sources] == [1] * 8


def test_the_disk_cache_keeps_to_its_cap_and_ignores_damaged_or_older_entries(tmp_path):
    cache = DiskCache(tmp_path, version=1, cap=10_000)
    for key in range(4):
        cache.put(key, {"x": torch.full((1000,), float(key))})
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 10_000
    assert cache.get(3)["x"][0] == 3
    assert DiskCache(tmp_path, version=2, cap=10_000).get(3) is None
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[:2000])
    assert cache.get(3) is None


def test_the_disk_cache_bears_another_process_renaming_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(type(tmp_path), "iterdir", lambda folder: [folder / ".listed-but-gone.partial"])
    assert DiskCache(tmp_path, 1, 1000).put("key", {"x": torch.ones(1)})["x"] == 1
