"""The tokenizer that is built from the vocabulary in a text encoder's file."""

import io
import json

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file

from models.wan.contents import read_contents
from models.wan.text import TextEncoder, clean, read_tokenizer
from reelwright import UserError
from shared.weights.header import weight_files
from tests.weights.writers import ggufs, named

PROMPTS = ["A heron lifts off, slowly.", "色调艳丽，过曝 heron", "a 🦩 in   the rain </s> falls"]  # noqa: RUF001


@pytest.fixture(scope="module")
def trained():
    """A small SentencePiece model with UMT5's settings and special tokens."""
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(map(clean, [*PROMPTS[:2], "the rain falls in a pond"] * 5)),
        model_writer=written,
        vocab_size=300,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3},
    )
    return written.getvalue()


def write_encoder(path, tiny_wan, stored):
    weights = load_file(weight_files(tiny_wan / "text_encoder")[0])
    weights.pop("encoder.embed_tokens.weight", None)
    weights["shared.weight"] = torch.randn(300, weights["shared.weight"].shape[1])
    save_file(weights | {"spiece_model": torch.tensor(list(stored), dtype=torch.uint8)}, path)
    return weights


def write_tokenizer_json(folder, model):
    """A tokenizer.json with this vocabulary, and with the other settings of the published one."""
    vocabulary = [[model.id_to_piece(id), model.get_score(id)] for id in range(len(model))]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    stated = {
        "added_tokens": [{"id": id, "content": vocabulary[id][0], **flags} for id in range(4)],
        "normalizer": {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True},
        "model": {"type": "Unigram", "unk_id": 3, "vocab": vocabulary},
    }
    (folder / "tokenizer.json").write_text(json.dumps(stated))


def test_comfyuis_encoder_alone_gives_the_rows_that_it_gives_with_tokenizer_json(trained, tiny_wan, tmp_path):
    file = tmp_path / "umt5.safetensors"
    write_encoder(file, tiny_wan, trained)
    model = sentencepiece.SentencePieceProcessor(model_proto=trained)
    write_tokenizer_json(tmp_path, model)
    alone, usual = (TextEncoder(file, tokenizer, torch.device("cpu"), torch.float32) for tokenizer in (file, tmp_path))
    for prompt in PROMPTS:
        assert torch.equal(alone.encode(prompt, lambda *_: None)[0], usual.encode(prompt, lambda *_: None)[0])
    assert read_tokenizer(file).encode(PROMPTS[0]).ids == model.encode(PROMPTS[0])


@pytest.mark.parametrize(("pieces", "parts"), [(300, ["text_encoder", "tokenizer"]), (0, ["text_encoder"])])
def test_a_gguf_encoder_is_a_tokenizer_if_it_holds_the_vocabulary(pieces, parts, trained, tiny_wan, tmp_path):
    weights = write_encoder(tmp_path / "umt5.safetensors", tiny_wan, trained)
    file = tmp_path / "umt5.gguf"
    ggufs(file, {named(name, 2): tensor for name, tensor in weights.items()}, ["F16"], vocabulary=pieces)
    assert [contents.part for contents in read_contents(file)] == parts
    if pieces:
        assert read_tokenizer(file).token_to_id("piece299") == 299


def test_a_damaged_vocabulary_is_named(tiny_wan, tmp_path):
    write_encoder(tmp_path / "umt5.safetensors", tiny_wan, b"not a model")
    with pytest.raises(UserError, match=r"vocabulary in .*umt5.* is damaged"):
        read_tokenizer(tmp_path / "umt5.safetensors")
