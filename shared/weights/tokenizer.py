"""Reads a text encoder's tokenizer.json."""

from pathlib import Path

from tokenizers import Tokenizer

from shared.errors import UserError
from shared.weights.containers import UnreadableFile


def read_tokenizer_json(file: Path) -> Tokenizer:
    """The tokenizer as the file describes it, but without padding or truncation."""
    try:
        tokenizer = Tokenizer.from_buffer(file.read_bytes())
    except Exception as error:  # the library raises no narrower kind
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            raise UnreadableFile.of(file, error) from error
        raise UserError(f'"{file}" cannot be read: {error}. Download it again.') from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
