"""Which names are a high-noise and a low-noise file of one pair."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reelwright.catalogue.expert_files import are_pair, is_clear, named_expert, partners
from tests.measures import DATA


def rows(kind):
    lines = (DATA / "expert_names.txt").read_text(encoding="utf-8").splitlines()
    return [[Path(name) for name in line.split(" | ")[1:]] for line in lines if line.startswith(kind)]


def touch(*names):
    files = [Path(name).absolute() for name in names]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    return files


def test_each_file_of_a_pair_finds_the_other_among_all_the_names():
    touch(*(name for row in rows("pair") + rows("neither") for name in row))
    for row in rows("pair"):
        high, low = touch(*row)
        assert (named_expert(high), named_expert(low)) == ("high", "low"), row
        assert (partners(high), partners(low)) == ([low], [high])


def test_other_versions_tasks_and_subjects_are_no_partners():
    for high, low in rows("apart"):
        assert (named_expert(high), named_expert(low)) == ("high", "low"), high
        assert not are_pair(high, low), high


def test_look_alikes_name_no_expert():
    assert [name for (name,) in rows("neither") if named_expert(name)] == []


def test_only_some_names_are_clear_without_a_partner():
    clear = ["a_high_noise", "spin_HN", "wink_high_e50", "harbourHighV7", "wan22_wink_LOW", "wan22_V2FP8H"]
    unclear = ["sky_high", "aim_low", "wan22_high_seas", "Walk-H", "size_L_v2"]
    assert [name for name in clear + unclear if is_clear(Path(f"{name}.safetensors"))] == clear


def test_the_closest_name_wins_and_a_tie_is_kept():
    high, same, *others = touch(*(f"a_{end}.sft" for end in ("high_e50", "low_e50", "low_e60", "low_e70")))
    touch("a_low_e50.json", "a_low_e50.preview.png", "a_low_e50.safetensors.part")
    assert partners(high) == [same]
    same.unlink()
    assert partners(high) == others


@pytest.mark.parametrize(
    "names",
    [("harbourhigh", "harbourlow"), ("GLOWHIGH_v2", "GLOWLOW_v2"), ("wan22_v2CAMH", "wan22_v2CAML")],
)
def test_a_label_inside_a_word_counts_only_beside_its_twin(names):
    [high] = touch(f"{names[0]}.safetensors")
    assert named_expert(high) is None
    [low] = touch(f"{names[1]}.safetensors")
    assert (named_expert(high), named_expert(low)) == ("high", "low")
    assert (partners(high), partners(low)) == ([low], [high])


def test_a_partner_is_not_taken_from_an_unrelated_folder():
    high, _ = touch("Seko-V1/high_noise_model.safetensors", "Seko-V2/low_noise_model.safetensors")
    assert partners(high) == []


SEPARATORS = st.sampled_from(["_", "-", " ", ".", " - "])
SPELLINGS = st.sampled_from([("high", "low"), ("HIGH", "LOW"), ("HighNoise", "low_noise"), ("HN", "LN"), ("H", "L")])


@given(
    subject=st.sampled_from(["wink", "slow_glow", "highway", "high_heels", "Wan2.2-I2V"]),
    separators=st.tuples(SEPARATORS, SEPARATORS),
    spellings=st.tuples(SPELLINGS, SPELLINGS),
    epochs=st.tuples(st.integers(1, 999), st.integers(1, 999)),
)
def test_any_two_spellings_pair_across_epochs_and_never_across_versions(subject, separators, spellings, epochs):
    def name(side, version):
        words = [subject, version, spellings[side][side], f"e{epochs[side]}"]
        return Path(separators[side].join(words) + ".safetensors")

    assert are_pair(name(0, "v1"), name(1, "v1"))
    assert not are_pair(name(0, "v1"), name(1, "v2"))
    assert not are_pair(name(0, "v1"), name(0, "v1"))


@pytest.mark.parametrize("name", ["", ".", "high", "H", "_" * 250, "high_" * 50])
def test_odd_names_have_no_partner(name):
    assert partners(Path(name)) == []
