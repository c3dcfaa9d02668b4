"""Turns a spreadsheet's cell into a job's value. A cell that could mean two things is refused."""

import json
import re
import reprlib
from contextlib import suppress
from typing import Any, get_args

from reelwright.job.documents import lines_of
from reelwright.job.lora import lora_entry
from reelwright.job.options import GUIDANCES, Job
from shared.errors import UserError

_LISTS_OF_FILES = ("loras", "reference_images", "preset")
LISTS = (*_LISTS_OF_FILES, "window_prompts", "shots")
_SHARES = ("strength", "density", "colour_match")
_KEPT_DIGITS = 15  # of a number in a spreadsheet
# TRUE and FALSE, as spreadsheets in other languages save them.
_TRUE = ("wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar", "prawda", "истина")
_FALSE = ("falsch", "faux", "falso", "onwaar", "fałsz", "ложь")
_FORMULA_ERROR = re.compile(r"#(N/A|[A-Z/0]{3,12}[!?])|#{3,}|Err:\d{3}")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\u2019\s])\d{3}(\1\d{3})*")  # like 1,234,567
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")


def check_formula(key: str, cell: str) -> None:
    """Refuses what a spreadsheet saves for a formula that failed. As a prompt, it would be rendered."""
    if _FORMULA_ERROR.fullmatch(cell):
        raise UserError(f"{key} is {reprlib.repr(cell)}, a spreadsheet's error. Correct the cell, and save it again.")


def read_cell(key: str, cell: str, has_decimal_comma: bool) -> Any:
    """The value of a cell that is not empty, in a form that `Job` reads."""
    if key in LISTS:
        items = _items(key, cell)
        return [_lora(item, has_decimal_comma) for item in items] if key == "loras" else items
    if key == "skip_layers":
        return cell.strip("[]")
    if key == "skip_span":
        return _with_points(cell.strip("[]")) if re.fullmatch(r"\d(,\d+)?[ ;]+\d(,\d+)?", cell) else cell.strip("[]")
    if key in GUIDANCES:
        return _per_step(key, cell.strip("[]"), has_decimal_comma)
    kinds = get_args(Job.model_fields[key].annotation)
    if bool in kinds:
        return True if cell.lower() in _TRUE else False if cell.lower() in _FALSE else cell
    if int in kinds:
        return _whole_number(key, cell)
    if float in kinds or key == "seconds":
        return _number(key, cell, has_decimal_comma)
    return cell


def seed_notices(seed: str) -> list[str]:
    """Warns of a long seed that ends in zeros just where a spreadsheet would have put them."""
    if not re.fullmatch(rf"\d{{{_KEPT_DIGITS}}}0+", seed):
        return []
    return [f"seed {seed} may have been rounded: spreadsheets keep {_KEPT_DIGITS} digits. Format the column as text."]


def _items(key: str, cell: str) -> list[Any]:
    """A list's items: a JSON list, or one on each line. Files may also be separated by |."""
    with suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(cell), list):
            return items
    return [line for line in lines_of(cell.replace("|", "\n") if key in _LISTS_OF_FILES else cell) if line]


def _lora(item: Any, has_decimal_comma: bool) -> Any:
    if not isinstance(item, str) or "strength" not in (entry := lora_entry(item)):
        return item
    by_expert = [_per_step("loras", part.strip(), has_decimal_comma) for part in entry["strength"].split(";")]
    return entry | {"strength": ";".join(by_expert)}


def _per_step(key: str, text: str, has_decimal_comma: bool) -> str:
    """One number or a list of them. A comma may be the decimal mark, or stand between the numbers."""
    if re.search(r"[^-+.,0-9eE\s]", text):
        raise UserError(f"{key}: {reprlib.repr(text)} is not a number. Write it like 3.5, or leave the cell empty.")
    words = text.split()
    if not all(word.isdecimal() or _DECIMAL_COMMA.fullmatch(word) for word in words):
        return text
    if not has_decimal_comma and (word := next((word for word in words if "," in word), None)):
        first, second = word[:40].partition(",")[::2]
        raise UserError(
            f"{key}: {first},{second} could be one number or two. Write {first}.{second}, or {first}.0,{second}.0."
        )
    return _with_points(text)


def _with_points(text: str) -> str:
    return text.replace(",", ".").replace(";", " ")


def _whole_number(key: str, cell: str) -> str:
    cell = re.sub(r"""^'|^="(.*)"$""", r"\1", cell)  # two ways to keep a spreadsheet from changing the digits
    if re.fullmatch(r"\d([.,]\d+)?E\+?\d+", cell, re.IGNORECASE):
        raise UserError(
            f"{key} is {reprlib.repr(cell)}: the spreadsheet has rounded its digits away. Format the column as text, "
            "type the number again, and save."
        )
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", cell):
        raise UserError(f"{key}: {cell} could be {cell[:-4]} or {cell[:-4]}000. Write one of those.")
    if grouped := _GROUPED.fullmatch(cell):
        return cell.replace(grouped[1], "")
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)


def _number(key: str, cell: str, has_decimal_comma: bool) -> str:
    if key in _SHARES and (percent := re.fullmatch(r"(\d{1,3}([.,]\d+)?)\s?%", cell)):
        return f"{_with_points(percent[1])}e-2"
    # Of the keys with fractions, only boundary is ever near a thousand.
    if key == "boundary" and cell in ("1,000", "1.000") and ("," in cell) != has_decimal_comma:
        raise UserError(f"{key}: {cell} could be 1 or 1000. Write one of those.")
    return _with_points(cell) if _DECIMAL_COMMA.fullmatch(cell) else cell
