"""How long a job would take on a card that is not here, calculated from its published figures."""

from models.wan.config import TEXT_ROWS
from models.wan.footprint import Footprint
from reelwright.plan.backends import Backends
from reelwright.plan.cards import CardSpec
from reelwright.plan.workload import BYTES, Workload
from shared.attention.modes import modes
from shared.memory.plan import MemoryPlan

# Work that the memory's speed limits. Each is the time that it took on an H100, times that card's bandwidth.
ROW_TRAFFIC = 90  # bytes for each token and channel of a block: norms, quantisation and activations
LORA_TRAFFIC = 65  # likewise, for the LoRAs' branches
DECODE_TRAFFIC = 750  # bytes for each of `Footprint.decode_operations`

DECODE_OPERATIONS = 250_000  # for each of the same. Counted: 236,000 in Wan 2.1's VAE, and 288,000 in 2.2's
PCIE_REACHED = 0.65  # an H100 took 41 GB/s of its link's 63
RAM_COPY_RATE = 5e9  # bytes a second into the ring; assumed
DISK_RATE = 2e9  # assumed: an NVMe SSD


def calculated_seconds(
    card: CardSpec, workload: Workload, backends: Backends, needs: Footprint, memory: MemoryPlan
) -> float:
    """For denoising and decoding, as if attention were dense and no step were skipped."""
    computing = needs.blocks / needs.experts * _block_seconds(card, needs, backends)
    streaming = _streaming_seconds(card, needs, memory) / (needs.passes if memory.together else 1)
    one_pass = max(computing, streaming)  # blocks arrive while earlier ones compute
    return workload.windows * (workload.passes * one_pass + _decode_seconds(card, needs, backends, memory.strips))


def _block_seconds(card: CardSpec, needs: Footprint, backends: Backends) -> float:
    config = needs.transformer
    numbers = needs.tokens * config.dim
    exact_attention = card.rates["fp32" if backends.compute == "fp32" else "16-bit attention"]
    is_quantised = modes()[backends.attention].bits <= 8
    attention = card.rates.get("8-bit attention", exact_attention) if is_quantised else exact_attention

    self_attention = 4 * numbers * needs.tokens / attention
    cross_attention = 4 * numbers * TEXT_ROWS / exact_attention
    linears = numbers * (12 * config.dim + 4 * config.ffn_dim) / _matmul_rate(card, backends.precision)
    traffic = numbers * (ROW_TRAFFIC + (LORA_TRAFFIC if needs.lora_bytes else 0))
    return self_attention + cross_attention + linears + traffic / card.bandwidth


def _streaming_seconds(card: CardSpec, needs: Footprint, memory: MemoryPlan) -> float:
    """To bring in one expert's blocks once. The ring fills while the link copies, so the slower of them counts."""
    link = (needs.blocks - memory.resident) / (PCIE_REACHED * card.pcie_bandwidth)
    ring = memory.pageable / RAM_COPY_RATE + memory.mapped / DISK_RATE
    return max(link, ring) * needs.block_bytes / needs.experts


def _decode_seconds(card: CardSpec, needs: Footprint, backends: Backends, strips: int) -> float:
    rows = needs.latent[2]
    overlap = sum(len(computed) for _, computed in needs.vae.strips(rows, strips)) / rows
    each = DECODE_OPERATIONS / _matmul_rate(card, backends.vae) + DECODE_TRAFFIC / card.bandwidth
    return needs.decode_operations * overlap * each


def _matmul_rate(card: CardSpec, precision: str) -> float:
    return card.rates["16-bit" if BYTES[precision] == 2 else precision]
