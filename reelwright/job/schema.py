"""The base class of the pydantic models that users fill in, and helpers for errors that users can act on."""

import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from shared.errors import UserError


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or lists them all if none is close."""
    names = list(known)
    close = get_close_matches(word[:100].lower(), names, n=1)
    return f'Did you mean "{close[0]}"?' if close else f"Choose from: {', '.join(names)}."


def one_of(value: str, choices: list[str]) -> str:
    """Validates a choice in any letter case, and returns it in lower case."""
    if (choice := value.lower()) not in choices:
        raise ValueError(f"{reprlib.repr(value)} is unknown. {suggest(value, choices)}")
    return choice


def listed(value: Any) -> Any:
    """Wraps a single item in a list, so that users may leave out the brackets."""
    return [value] if isinstance(value, str | dict | os.PathLike) else value


def check_hub_file(repo: str, path: str, size: int) -> None:
    """Validates a file on the hub. `repo` and `path` become a path that must stay in our models folder."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo):
        raise ValueError(f"repo {reprlib.repr(repo)} is not a hub id. Write it like owner/name.")
    if any(part in ("", ".", "..") or re.search(r"[\\:\0]", part) for part in path.split("/")):
        raise ValueError(f"path {reprlib.repr(path)} is not within the repo. Write it like folder/file.safetensors.")
    if not size:
        raise ValueError('A file on the hub needs "bytes", its rough size, so that a download can be announced.')


class Schema(BaseModel):
    """A frozen model that refuses unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, str_strip_whitespace=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            raise ValueError(f"Expected keys and values, not {reprlib.repr(values)}.")
        for key, value in values.items():
            if key not in cls.model_fields:
                raise ValueError(f"Unknown key {reprlib.repr(key)}. {suggest(key, cls.model_fields)}")
            # pydantic would read `true` as the number 1.
            if isinstance(value, bool) and cls.model_fields[key].annotation not in (bool, bool | None):
                raise ValueError(f"{key} cannot be true or false. Give it a value, or leave it out.")
        return values

    @classmethod
    def parse(cls, values: Any) -> Self:
        """Validates the values, and raises a `UserError` that explains each bad key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError(" ".join(_explain(fault) for fault in _first_for_each_key(error))) from error


def _first_for_each_key(error: ValidationError) -> Iterable[Mapping[str, Any]]:
    """One validation error for each key. A long list of bad items would otherwise fill the screen."""
    faults: dict[object, Mapping[str, Any]] = {}
    for fault in error.errors():
        faults.setdefault(fault["loc"][:1], fault)
    return faults.values()


def _explain(fault: Mapping[str, Any]) -> str:
    """One of pydantic's errors as a sentence."""
    match fault["loc"]:
        case ("shots", int(index), *within):
            return f"shot {index + 1}: {_explain({**fault, 'loc': within})}"
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "value_error":
        return f"{key}: {fault['ctx']['error']}" if key else str(fault["ctx"]["error"])
    if fault["type"] == "missing":
        return f"{key} is missing."
    return f"{key}: {fault['msg']}, not {reprlib.repr(fault['input'])}."
