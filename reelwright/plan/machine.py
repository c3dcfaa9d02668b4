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
from shared.kernels.target import target_capability, target_name
from shared.memory import system
from shared.memory.plan import CUDA_CONTEXT, GIB, MIB, Budget

DESKTOP_VRAM = 256 * MIB  # left free for the desktop and other programs
NCCL_BUFFERS = 512 * MIB  # VRAM set aside for NCCL, which allocates outside PyTorch's allocator
SYSTEM_NAMES = {"linux": "Linux", "windows": "Windows", "wsl": "WSL", "macos": "macOS"}
# What a dry run with --card assumes about that card's computer:
TYPICAL_RAM = 32 * GIB
TYPICAL_FREE_RAM = 26 * GIB
TYPICAL_USED_VRAM = 768 * MIB  # by the driver and the desktop


@dataclass(frozen=True)
class Card:
    """A GPU as its driver reports it."""

    name: str
    free: int  # bytes of VRAM
    capability: tuple[int, int] | None  # NVIDIA's compute capability


@dataclass(frozen=True)
class Machine:
    """The device that a job is planned for, its memory, and the settings for using them."""

    device: str  # cuda:N, mps or cpu
    name: str
    budget: Budget
    capability: tuple[int, int] | None = None
    offload: str = "auto"
    profile: int = 4  # mmgp's
    graphs: str = "auto"
    # Under torchrun: each rank's own machine. The budget and the capability are then those of the weakest.
    ranks: tuple["Machine", ...] = ()
    parallel: str = "auto"
    system: str = "linux"  # or windows, wsl, macos
    described: bool = False  # named by --card and not present, so nothing measured or installed here applies to it

    @property
    def own_cards(self) -> bool:
        """Whether every rank has a device to itself."""
        return len({rank.device for rank in self.ranks}) == len(self.ranks)

    @property
    def title(self) -> str:
        return f"{self.name} under {SYSTEM_NAMES[self.system]}" if self.described else self.name

    def at_least(self, major: int, minor: int) -> bool:
        """Whether it is an NVIDIA card of that compute capability or a later one."""
        return self.capability is not None and self.capability >= (major, minor)


def read_machine(settings: Settings) -> Machine:
    """This computer, its ranks under torchrun, or the card that --card describes."""
    if isinstance(settings, CardSettings):
        return _described(settings)
    if isinstance(settings, RankSettings):
        return in_common([_read(settings, rank) for rank in range(settings.ranks)], settings.parallel)
    return _read(settings, 0)


def in_common(ranks: list[Machine], parallel: str) -> Machine:
    """One `Machine` with the smallest memory and the oldest GPU of all ranks, so that one plan serves them all."""
    machine = replace(ranks[0], ranks=tuple(ranks), parallel=parallel)
    devices = [rank.device for rank in ranks]
    first = machine.budget
    budget = replace(
        first,
        vram=min(rank.budget.vram // devices.count(rank.device) for rank in ranks),
        ram=first.ram // len(ranks),
        context=first.context + (NCCL_BUFFERS if machine.own_cards else 0),
        pinnable=None if first.pinnable is None else first.pinnable // len(ranks),
    )
    oldest = min((rank.capability for rank in ranks), key=lambda capability: capability or (0, 0))
    return replace(machine, budget=budget, capability=oldest)


def _described(settings: CardSettings) -> Machine:
    """The machine for --card: that card in a typical PC, with this computer's OS unless --system names one."""
    card = find_card(settings.card)
    this_system = system.read_host().system
    system_name = settings.system or (this_system if this_system in SYSTEMS else "windows")
    host = system.Host(system_name, _bytes(settings.ram, TYPICAL_RAM), _bytes(settings.ram, TYPICAL_FREE_RAM))
    vram = _bytes(settings.vram, card.vram_gb * GIB - TYPICAL_USED_VRAM - DESKTOP_VRAM)
    budget = Budget(vram, host.free_ram, CUDA_CONTEXT, pinnable=host.pinnable)
    machine = Machine("cuda:0", card.full_name, budget, card.capability, system=system_name, described=True)
    return _with_settings(machine, settings)


def _read(settings: Settings, rank: int) -> Machine:
    """The device of this computer that one rank would use."""
    wanted = settings.device
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]{1,3})?", wanted):
        raise UserError(f'device "{wanted}" is unknown. Use auto, cpu, mps, cuda or cuda:N.')
    cards = [] if wanted in ("cpu", "mps") else _cards()
    if wanted.startswith("cuda") or cards:
        return _with_settings(_on_a_card(settings, cards, rank), settings)
    return _with_settings(_with_unified_memory(settings), settings)


def _on_a_card(settings: Settings, cards: list[Card], rank: int) -> Machine:
    """The card that the settings name. Without an index, ranks take the cards in turn."""
    named_index = settings.device.partition(":")[2]
    index = int(named_index) if named_index else rank % max(len(cards), 1)
    if index >= len(cards):
        raise UserError(
            f'device "{settings.device}" is not there: this installation of torch can use {len(cards)} cards. '
            "Check the driver, or use --device cpu."
        )
    configure_cuda()
    card = cards[index]
    host = system.read_host()
    vram = _bytes(settings.vram, card.free - DESKTOP_VRAM)
    ram = _bytes(settings.ram, host.free_ram)
    budget = Budget(vram, ram, CUDA_CONTEXT, pinnable=host.pinnable)
    return Machine(f"cuda:{index}", card.name, budget, card.capability, system=host.system)


def _with_unified_memory(settings: Settings) -> Machine:
    """The CPU or an Apple GPU, whose memory is the RAM."""
    host = system.read_host()
    is_apple_silicon = host.system == "macos" and platform.machine() == "arm64"
    if settings.device == "mps" and not is_apple_silicon:
        raise UserError('device "mps" needs a Mac with Apple silicon. Use --device auto.')
    ram = _bytes(settings.ram, host.free_ram)
    usable = ram
    if is_apple_silicon and not settings.ram:
        usable = host.total_ram * 2 // 3  # macOS compresses and frees memory on demand, so "available" says little
    budget = Budget(_bytes(settings.vram, usable), ram, unified=True)
    if is_apple_silicon and settings.device != "cpu":
        return Machine("mps", "Apple GPU", budget, system=host.system)
    return Machine("cpu", "CPU", budget, system=host.system)


def _with_settings(machine: Machine, settings: Settings) -> Machine:
    return replace(machine, offload=settings.offload, profile=settings.profile, graphs=settings.graphs)


def _bytes(gib: float | None, default: int) -> int:
    """A setting in GiB as bytes, or the default if it is not set."""
    return int(gib * GIB) if gib else default


def configure_cuda() -> None:
    """Sets CUDA's environment variables. Call it before torch first uses a card."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # so that torch numbers the cards as NVML does
    # Expandable segments prevent fragmentation. Windows ignores them, and under WSL they fail.
    if system.read_host().system == "linux" and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")


def _cards() -> list[Card]:
    """The cards that torch can use, in its order."""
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
    """The visible NVIDIA cards and MIG parts, from NVML."""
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
    """One card. For a MIG part the two handles differ: it has its own name and memory, but states no capability."""
    capability = pynvml.nvmlDeviceGetCudaComputeCapability(whole_card)
    name = target_name(pynvml.nvmlDeviceGetName(handle), capability)
    return Card(name, pynvml.nvmlDeviceGetMemoryInfo(handle).free, target_capability(capability))


def _amd_cards() -> list[Card]:
    """The visible AMD cards, from the files of Linux's driver."""

    def free(total_file: Path) -> int:
        return int(total_file.read_text()) - int(total_file.with_name("mem_info_vram_used").read_text())

    total_files = sorted(Path("/sys/class/drm").glob("card?/device/mem_info_vram_total"))
    cards = {str(index): Card("AMD GPU", free(file), None) for index, file in enumerate(total_files)}
    return [cards[name] for name in _visible_names(len(cards)) if name in cards]
