"""The files that UMT5's tokenizer comes in: a folder's tokenizer.json, or a text encoder that holds the vocabulary."""

from pathlib import Path

from shared.errors import UserError
from shared.weights.containers import container, read_container, reading

# In Comfy-Org's text encoders, this tensor is the bytes of a SentencePiece model.
_SENTENCEPIECE = "spiece_model"
# Of the tokenizers that lie in users' folders, only UMT5's has 300 sentinel tokens. T5's has 100.
_LAST_SENTINEL = b"<extra_id_299>"


def is_umt5_tokenizer(file: Path) -> bool:
    """Whether a tokenizer.json is UMT5's. Raises `UserError` if it is, but is cut short."""
    with reading(file):
        text = file.read_bytes()
    if _LAST_SENTINEL not in text:
        return False
    if not text.rstrip().endswith(b"}") or b'"vocab"' not in text:
        raise UserError(f'"{file}" is cut short. Download it again.')
    return True


def holds_vocabulary(encoder: Path) -> bool:
    """Whether a text encoder's file can serve as the tokenizer too."""
    if not encoder.is_file():
        return False
    with reading(encoder):
        is_gguf = container(encoder) == "GGUF"
    return bool(read_vocabulary(encoder)) if is_gguf else _SENTENCEPIECE in read_container(encoder).entries


def read_vocabulary(encoder: Path) -> list[tuple[str, float]]:
    """Each token's text and score, in the order of their ids, from a text encoder's file."""
    # Both libraries are slow to import, and a dry run seldom needs either.
    with reading(encoder):
        if container(encoder) == "GGUF":
            from shared.weights.gguf_file import read_gguf_vocabulary

            return read_gguf_vocabulary(encoder)
        extent = read_container(encoder).extents[_SENTENCEPIECE]
        with encoder.open("rb") as stream:
            stream.seek(extent.start)
            stored = stream.read(extent.stop - extent.start)
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor()
    try:
        model.LoadFromSerializedProto(stored)
    except RuntimeError as error:
        raise UserError(f'The vocabulary in "{encoder}" is damaged. Download the file again.') from error
    return [(model.IdToPiece(id), model.GetScore(id)) for id in range(model.GetPieceSize())]
