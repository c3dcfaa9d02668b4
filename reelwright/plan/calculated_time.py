"""How long a job would take on a card that is not here, calculated from its published figures."""

from models.footprint import Footprint
from reelwright.plan.backends import Backends
from reelwright.plan.cards import CardSpec
from reelwright.plan.workload import BYTES, Workload
from shared.attention.modes import modes
from shared.memory.plan import MemoryPlan

PCIE_REACHED = 0.65  # the fraction of PCIe's peak bandwidth that copies reach: 41 of 63 GB/s on an H100
RAM_COPY_RATE = 5e9  # bytes a second from pageable RAM into the pinned staging buffers; assumed
DISK_RATE = 2e9  # bytes a second; assumed for an NVMe SSD


def calculated_seconds(
    card: CardSpec, workload: Workload, backends: Backends, needs: Footprint, memory: MemoryPlan
) -> float:
    """The time to denoise and decode, as if attention were dense and no step were skipped."""
    computing = needs.blocks / needs.experts * _block_seconds(card, needs, backends)
    streaming = _streaming_seconds(card, needs, memory)
    if memory.together:  # the guidance passes share each transfer
        streaming /= needs.passes
    one_pass = max(computing, streaming)  # blocks arrive while earlier ones compute
    decoding = _decode_seconds(card, needs, backends, memory.strips)
    return workload.windows * (workload.passes * one_pass + decoding)


def _block_seconds(card: CardSpec, needs: Footprint, backends: Backends) -> float:
    """The time of one pass through one block. Cross-attention is never quantised."""
    exact_rate = card.rates["fp32" if backends.compute == "fp32" else "16-bit attention"]
    is_quantised = modes()[backends.attention].bits <= 8
    attention_rate = card.rates.get("8-bit attention", exact_rate) if is_quantised else exact_rate
    work = needs.block_work()
    return (
        work.self_attention / attention_rate
        + work.cross_attention / exact_rate
        + work.linears / _matmul_rate(card, backends.precision)
        + work.traffic / card.bandwidth
    )


def _streaming_seconds(card: CardSpec, needs: Footprint, memory: MemoryPlan) -> float:
    """The time to copy one expert's offloaded blocks to the GPU once.

    Filling the pinned staging buffers overlaps with the PCIe transfer, so the slower of the two counts.
    """
    link = (needs.blocks - memory.resident) / (PCIE_REACHED * card.pcie_bandwidth)
    ring = memory.pageable / RAM_COPY_RATE + memory.mapped / DISK_RATE
    return max(link, ring) * needs.block_bytes / needs.experts


def _decode_seconds(card: CardSpec, needs: Footprint, backends: Backends, strips: int) -> float:
    work = needs.decode_work(strips)
    return work.operations / _matmul_rate(card, backends.vae) + work.traffic / card.bandwidth


def _matmul_rate(card: CardSpec, precision: str) -> float:
    return card.rates["16-bit" if BYTES[precision] == 2 else precision]
