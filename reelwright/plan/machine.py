"""The card and the memory that jobs may use, read without importing torch."""

import os
import platform
import re
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import pynvml

from reelwright.job.settings import SYSTEMS, CardSettings, RankSettings, Settings
from reelwright.plan.cards import find_card
from shared.errors import UserError
from shared.kernels.target import target_capability
from shared.memory import system
from shared.memory.plan import CUDA_CONTEXT, GIB, MIB, Budget

DESKTOP_VRAM = 256 * MIB  # left free for whatever else draws on the card
NCCL_BUFFERS = 512 * MIB  # an allowance, outside PyTorch's allocator
SYSTEM_NAMES = {"linux": "Linux", "windows": "Windows", "wsl": "WSL", "macos": "macOS"}
# The computer around a card that is only described:
TYPICAL_RAM, TYPICAL_FREE_RAM = 32 * GIB, 26 * GIB
TYPICAL_USED_VRAM = 768 * MIB  # by the driver and the desktop


@dataclass(frozen=True)
class Card:
    name: str
    free: int
    capability: tuple[int, int] | None  # NVIDIA's compute capability


@dataclass(frozen=True)
class Machine:
    device: str  # cuda:N, mps or cpu
    name: str
    budget: Budget
    capability: tuple[int, int] | None = None
    offload: str = "auto"
    profile: int = 4
    graphs: str = "auto"
    # Under torchrun: each rank's own machine. The budget and the capability are then those of the weakest.
    ranks: tuple["Machine", ...] = ()
    parallel: str = "auto"
    system: str = "linux"  # or windows, wsl, macos
    described: bool = False  # named by --card and not present, so nothing measured or installed here applies to it

    @property
    def own_cards(self) -> bool:
        """No two ranks share a device."""
        return len({rank.device for rank in self.ranks}) == len(self.ranks)

    @property
    def title(self) -> str:
        return f"{self.name} under {SYSTEM_NAMES[self.system]}" if self.described else self.name

    def at_least(self, major: int, minor: int) -> bool:
        return self.capability is not None and self.capability >= (major, minor)


def read_machine(settings: Settings) -> Machine:
    if isinstance(settings, CardSettings):
        return _described(settings)
    if isinstance(settings, RankSettings):
        return in_common([_read(settings, rank) for rank in range(settings.ranks)], settings.parallel)
    return _read(settings, 0)


def in_common(ranks: list[Machine], parallel: str) -> Machine:
    """What every rank can count on, so that one plan serves them all."""
    first, devices = replace(ranks[0], ranks=tuple(ranks), parallel=parallel), [rank.device for rank in ranks]
    vram = min(rank.budget.vram // devices.count(rank.device) for rank in ranks)
    context = first.budget.context + NCCL_BUFFERS * first.own_cards
    pinnable = first.budget.pinnable and first.budget.pinnable // len(ranks)
    budget = replace(first.budget, vram=vram, ram=first.budget.ram // len(ranks), context=context, pinnable=pinnable)
    capability = min((rank.capability for rank in ranks), key=lambda capability: capability or (0, 0))
    return replace(first, budget=budget, capability=capability)


def _described(settings: CardSettings) -> Machine:
    """The named card in a typical PC. Of this computer it takes only the system, and only if none is named."""
    card, here = find_card(settings.card), system.read_host().system
    name = settings.system or (here if here in SYSTEMS else "windows")
    total, free = (int(settings.ram * GIB),) * 2 if settings.ram else (TYPICAL_RAM, TYPICAL_FREE_RAM)
    vram = int(settings.vram * GIB) if settings.vram else card.vram_gb * GIB - TYPICAL_USED_VRAM - DESKTOP_VRAM
    budget = Budget(vram, free, CUDA_CONTEXT, pinnable=system.Host(name, total, free).pinnable)
    choices = settings.offload, settings.profile, settings.graphs
    return Machine("cuda:0", card.full_name, budget, card.capability, *choices, system=name, described=True)


def _read(settings: Settings, rank: int) -> Machine:
    wanted = settings.device
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]{1,3})?", wanted):
        raise UserError(f'device "{wanted}" is unknown. Use auto, cpu, mps, cuda or cuda:N.')
    host = system.read_host()
    ram = int(settings.ram * GIB) if settings.ram else host.free_ram
    vram = int(settings.vram * GIB) if settings.vram else None
    choices = settings.offload, settings.profile, settings.graphs
    cards = [] if wanted in ("cpu", "mps") else _cards()
    if wanted.startswith("cuda") or cards:
        index = int(wanted.partition(":")[2] or rank % max(len(cards), 1))
        if index >= len(cards):
            raise UserError(
                f'device "{wanted}" is not there: this installation of torch can use {len(cards)} cards. '
                "Check the driver, or use --device cpu."
            )
        configure_cuda()
        card = cards[index]
        budget = Budget(vram or card.free - DESKTOP_VRAM, ram, CUDA_CONTEXT, pinnable=host.pinnable)
        return Machine(f"cuda:{index}", card.name, budget, card.capability, *choices, system=host.system)
    apple = host.system == "macos" and platform.machine() == "arm64"
    if wanted == "mps" and not apple:
        raise UserError('device "mps" needs a Mac with Apple silicon. Use --device auto.')
    # macOS compresses and frees memory on demand, so what is "available" there says little.
    shared = vram or (host.total_ram * 2 // 3 if apple and not settings.ram else ram)
    device, name = ("mps", "Apple GPU") if apple and wanted != "cpu" else ("cpu", "CPU")
    return Machine(device, name, Budget(shared, ram, unified=True), None, *choices, system=host.system)


def configure_cuda() -> None:
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # so that torch numbers the cards as NVML does
    # With expandable segments, freed memory leaves no islands. Windows ignores them, and under WSL they fail.
    if system.read_host().system == "linux" and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")


def _cards() -> list[Card]:
    """Those that torch can use, in its order."""
    build = metadata.version("torch").partition("+")[2]
    if build == "cpu" or (platform.system() == "Windows" and not build):  # PyPI's build for Windows has no CUDA
        return []
    return _amd_cards() if build.startswith("rocm") else _nvidia_cards()


def _visible_names(count: int) -> list[str]:
    """The entries of CUDA_VISIBLE_DEVICES: indices, or the UUIDs of cards or of their MIG parts."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(index) for index in range(count)]
    return [name.strip() for name in visible.split(",") if name.strip()]


def _nvidia_cards() -> list[Card]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # no driver
        return []
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        cards = []
        for name in _visible_names(len(handles)):
            if name.startswith("MIG-"):
                part = pynvml.nvmlDeviceGetHandleByUUID(name)
                cards.append(_nvidia_card(part, pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(part)))
            for index, handle in enumerate(handles):
                is_its_uuid = name.startswith("GPU-") and pynvml.nvmlDeviceGetUUID(handle).startswith(name)
                if name == str(index) or is_its_uuid:
                    cards.append(_nvidia_card(handle, handle))
        return cards
    except pynvml.NVMLError as error:
        raise UserError(
            f"The NVIDIA driver cannot describe a card: {error}. "
            "Check CUDA_VISIBLE_DEVICES if it is set, update the driver, or use --device cpu."
        ) from error


def _nvidia_card(handle: object, whole_card: object) -> Card:
    """The two handles differ for a MIG part, which has its own name and memory but states no capability."""
    name, own = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetCudaComputeCapability(whole_card)
    capability = target_capability(own)
    if capability != own:  # trials and timings are stored by name
        name += " (standing in for an RTX 30)"
    return Card(name, pynvml.nvmlDeviceGetMemoryInfo(handle).free, capability)


def _amd_cards() -> list[Card]:
    def free(total: Path) -> int:
        return int(total.read_text()) - int(total.with_name("mem_info_vram_used").read_text())

    totals = sorted(Path("/sys/class/drm").glob("card?/device/mem_info_vram_total"))
    cards = {str(index): Card("AMD GPU", free(total), None) for index, total in enumerate(totals)}
    return [cards[name] for name in _visible_names(len(cards)) if name in cards]
