"""The published figures of the cards that `--card` can plan for, from `defaults/cards.json`."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache

from reelwright.job.documents import read_document, without_version
from shared.errors import UserError
from shared.folders import DEFAULTS

VERSION = 1
LANE_BYTES_PER_SECOND = {3: 0.985e9, 4: 1.969e9, 5: 3.938e9}  # by PCIe generation


@dataclass(frozen=True)
class CardSpec:
    """A card's published figures."""

    name: str
    vram_gb: int  # the advertised "GB", which are GiB
    capability: tuple[int, int]
    bandwidth: float  # of its own memory, in bytes a second
    pcie_bandwidth: float
    rates: Mapping[str, float]  # operations a second that a good kernel reaches, by kind of work

    @property
    def full_name(self) -> str:
        return f"{self.name} {self.vram_gb} GB"


@cache
def known_cards() -> tuple[CardSpec, ...]:
    """Every card in the file, with its rates worked out from its clock."""
    document = without_version(read_document(DEFAULTS / "cards.json"), VERSION)
    cards = []
    for card in document["cards"]:
        major, minor = map(int, card["capability"].split("."))
        clocks = card["sms"] * card["boost_mhz"] * 1e6  # cycles a second, summed over all SMs
        rates = document["rates"][card["capability"]]
        spec = CardSpec(
            name=card["name"],
            vram_gb=card["vram_gb"],
            capability=(major, minor),
            bandwidth=card["memory_gb_per_s"] * 1e9,
            pcie_bandwidth=card["lanes"] * LANE_BYTES_PER_SECOND[card["pcie"]],
            rates={work: clocks * rate["peak"] * rate["reached"] for work, rate in rates.items()},
        )
        cards.append(spec)
    return tuple(cards)


def find_card(name: str) -> CardSpec:
    """Finds a card by any usual spelling, with or without its memory: "RTX 4070", "rtx-4060-ti-16gb", "4090"."""
    cards: dict[str, CardSpec] = {}
    for card in known_cards():
        cards.setdefault(_key(card.name), card)
        cards[_key(card.full_name)] = card
    wanted = _key(name[:100])
    if wanted in cards:
        return cards[wanted]
    same_number = [key for key in cards if key[:4] == wanted[:4]]
    near = same_number or get_close_matches(wanted, cards, n=6) or list(cards)
    names = dict.fromkeys(cards[key].full_name for key in near)
    raise UserError(
        f"card {reprlib.repr(name)} is unknown. Choose the nearest, and set its memory with --vram: {', '.join(names)}."
    )


def _key(name: str) -> str:
    """A card's name without the parts that people leave out."""
    return re.sub(r"nvidia|geforce|rtx|[^a-z0-9]", "", name.lower()).removesuffix("b")  # "16G" is "16 GB"
