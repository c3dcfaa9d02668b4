"""Reads a CSV or TSV file as spreadsheets save it: a row for each job, under a header of job keys."""

import csv
import io
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from reelwright.batch.cells import LISTS, check_formula, read_cell, seed_notices
from reelwright.job.documents import check_count, read_text
from reelwright.job.options import Job
from reelwright.job.schema import suggest
from shared.errors import UserError

SUFFIXES = (".csv", ".tsv")
MAX_TITLE_ROWS = 20
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # for a sheet of one column, whose commas are text. `read_text` refuses files that hold it
_REMARKS = ("description", "note", "notes", "comment", "comments", "remark", "remarks")
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|ergebnis):?", re.IGNORECASE)


def _letters(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.lower())


_KEYS = {_letters(key): key for key in Job.model_fields}
_LIST_KEYS = {_letters(key).removesuffix("s"): key for key in LISTS}


class Row(NamedTuple):
    """One job of a sheet."""

    number: int  # as the spreadsheet shows it
    values: dict[str, Any] | UserError
    notices: list[str]


def read_sheet(path: Path) -> list[Row]:
    """The rows beneath the header. A bad cell fails its row, and a bad header the file."""
    text = read_text(path)
    delimiters = _DELIMITERS
    if stated := re.match(r'"?sep=([^"\r\n])[^\r\n]*(\r\n|\r|\n)', text, re.IGNORECASE):
        delimiters, text = stated[1], text[stated.end() :]
    delimiter, header_number, header = _find_header(text, delimiters)
    if len(header) == 1:
        delimiter = _NO_DELIMITER
    keys = _keys_of(header, header_number)
    filled = []
    for number, cells in islice(_rows(text, delimiter), header_number, None):
        if cells != header and not _is_blank(cells, keys):  # joined files repeat their header
            filled.append((number, cells))
    check_count(len(filled))
    return [_read_row(number, cells, keys, delimiter) for number, cells in filled]


def _rows(text: str, delimiter: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Each row's number, counted from 1, and its trimmed cells."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=strict)
    number = 0
    try:
        for number, cells in enumerate(reader, start=1):
            yield number, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise UserError(
            f"Row {number + 1} cannot be read ({error}). A cell that starts with a quote must end with one, and a "
            'quote inside it is doubled, like "a sign that says ""open""".'
        ) from error


def _find_header(text: str, delimiters: str) -> tuple[str, int, list[str]]:
    """The delimiter, and the header's number and cells. The header is the first row that names the most keys."""
    candidates = []
    for delimiter in delimiters:
        with suppress(UserError):  # a row beneath the header is reported when it is read
            for number, cells in islice(_rows(text, delimiter, strict=False), MAX_TITLE_ROWS + 1):
                if known := sum(_key_of(cell) is not None for cell in cells):
                    candidates.append(((known, -number, len(cells)), (delimiter, number, cells)))
    if not candidates:
        raise UserError("It has no header. Start it with a row that names each column's job key, like prompt,seed.")
    return max(candidates)[1]


def _key_of(heading: str) -> str | None:
    """The job key that a heading names. A list may take several columns, like "LoRA 1" and "LoRA 2"."""
    if heading.startswith("#"):
        return None
    letters = _letters(heading)
    return _KEYS.get(letters) or _LIST_KEYS.get(letters.rstrip("0123456789").removesuffix("s"))


def _keys_of(header: list[str], number: int) -> list[str | None]:
    """Each column's key. It is "" for a column without a heading, and None for one of remarks."""
    keys: list[str | None] = []
    for heading in header:
        key = _key_of(heading)
        if key and key in keys and key not in LISTS:
            raise UserError(f"Row {number} has two columns for {key}. Remove one.")
        if heading and not (key or heading.startswith("#") or _letters(heading) in _REMARKS):
            raise UserError(
                f"Row {number}: The column {reprlib.repr(heading)} is not a job key. "
                f"{suggest(heading, Job.model_fields)} A column whose heading starts with # is left out."
            )
        keys.append(key if heading else "")
    return keys


def _is_blank(cells: list[str], keys: list[str | None]) -> bool:
    """Whether a row holds nothing but remarks, a comment that starts with "# ", or the fence of a pasted block."""
    filled = [cell for key, cell in zip_longest(keys, cells, fillvalue="") if cell and key is not None]
    return not filled or (len(filled) == 1 and cells[0].startswith(("# ", "```")))


def _read_row(number: int, cells: list[str], keys: list[str | None], delimiter: str) -> Row:
    values: dict[str, Any] = {}
    try:
        if _TOTAL.fullmatch(first := next(filter(None, cells))):
            raise UserError(f'It starts with "{first}", so it looks like a row of totals. Remove it.')
        for column, (key, cell) in enumerate(zip_longest(keys, cells, fillvalue=""), start=1):
            if not cell or key is None:
                continue
            if not key:
                raise UserError(
                    f"{reprlib.repr(cell)} stands in column {column}, which has no heading. Give the column a job "
                    f"key, or put a cell that holds {delimiter!r} in double quotes."
                )
            check_formula(key, cell)
            # Spreadsheets separate with semicolons exactly where the comma is the decimal mark.
            value = read_cell(key, cell, has_decimal_comma=delimiter == ";")
            values[key] = values.get(key, []) + value if key in LISTS else value
    except UserError as error:
        return Row(number, error, [])
    return Row(number, values, seed_notices(values.get("seed", "")))
