"""CSV and TSV files, as spreadsheets save them."""

import csv
import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reelwright import Job, UserError
from reelwright.batch.read import read_source

HEADER = ["prompt", "guidance", "shift", "steps", "riflex"]
ROWS = [
    [f'a red circle, "take {number}"; café', f"{1 + number % 7}.5", "" if number % 3 else "2.25", 1 + number % 9, flag]
    for number, flag in enumerate(["true", "false"] * 100)
]


def as_text(rows, delimiter=",", **form):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **form).writerows(rows)
    return text.getvalue()


def read(text, name="jobs.csv", encoding="utf-8"):
    """Each row's options, or its error."""
    Path(name).write_bytes(text.encode(encoding))
    jobs = [entry.job for entry in read_source(Path(name), Job())]
    return [job.given() if isinstance(job, Job) else str(job) for job in jobs]


def test_200_rows_with_three_seeds_plan_600_jobs(cli):
    Path("jobs.csv").write_text(as_text([HEADER, *ROWS]), encoding="utf-8", newline="")
    status, lines = cli("batch", "jobs.csv", "--sweep", "seed=1,2,3", "--dry-run")
    assert (status, {line["status"] for line in lines}) == (0, {"planned"})
    planned = [[line["job"][key] for key in ("prompt", "guidance", "steps", "seed")] for line in lines]
    assert planned == [[row[0], float(row[1]), row[3], seed] for row in ROWS for seed in (1, 2, 3)]


def in_german(rows):
    words = {"true": "WAHR", "false": "FALSCH"}
    return [[row[0], *(words.get(cell, str(cell).replace(".", ",")) for cell in row[1:])] for row in rows]


PLAIN = as_text([HEADER, *ROWS])
VARIANTS = {
    "Excel's UTF-8": (PLAIN, "jobs.csv", "utf-8-sig"),
    "Excel's Unicode text": (as_text([HEADER, *ROWS], "\t"), "JOBS.TSV", "utf-16"),
    "tabs in a .csv": (as_text([HEADER, *ROWS], "\t"),),
    "an old Mac": (as_text([HEADER, *ROWS], lineterminator="\r"),),
    "all quoted": (as_text([HEADER, *ROWS], quoting=csv.QUOTE_ALL),),
    "semicolons and decimal commas": (as_text([HEADER, *in_german(ROWS)], ";"),),
    "sep=": ("sep=;\r\n" + as_text([HEADER, *ROWS], ";"),),
    "title rows": (as_text([["Prompt", "", ""], ["Tuesday; steps, seeds"], [], HEADER, *ROWS]),),
    "blank rows and columns": (as_text([["", *row, "", ""] for row in (HEADER, [], *ROWS, [""] * 5)]),),
    "headings as typed": (as_text([[" Prompt", "GUIDANCE ", "Shift", "steps", "RIFLEx"], *ROWS]),),
    "whole numbers as floats": (as_text([HEADER, *([*row[:3], f"{row[3]}.0", row[4].upper()] for row in ROWS)]),),
    "pasted from a chat": (f"```csv\n{PLAIN}```\n",),
    "two files joined": (as_text([HEADER, *ROWS[:90], HEADER, *ROWS[90:]]),),
    "remarks": (as_text([[*HEADER, "Notes", "# seed"], ["# cats"], *([*row, "good", "x"] for row in ROWS)]),),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_same_jobs(variant):
    plain = read(PLAIN)
    assert plain[0] == {"prompt": ROWS[0][0], "guidance": 1.5, "shift": 2.25, "steps": 1, "riflex": True}
    assert read(*VARIANTS[variant]) == plain


@given(
    st.lists(st.text('ab ,;"|\t\n', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_any_prompt_comes_back_as_it_was_saved(prompts, delimiter, is_only_column):
    rows = [["prompt", "steps"], *([prompt, 3] for prompt in prompts)]
    text = as_text([row[:1] for row in rows] if is_only_column else rows, delimiter)
    assert [job["prompt"] for job in read(text)] == prompts


@pytest.mark.parametrize(
    ("delimiter", "heading", "cell", "key", "value"),
    [
        (",", "Negative Prompt", "1,5", "negative_prompt", "1,5"),
        (",", "shift", "3,5", "shift", 3.5),
        (",", "strength", "70%", "strength", 0.7),
        (",", "seed", "1,234,567", "seed", 1234567),
        (",", "seed", '="18446744073709551615"', "seed", 2**64 - 1),
        (",", "guidance", "3.5,1,1", "guidance", [3.5, 1, 1]),
        (",", "skip-layers", "9,10", "skip_layers", [9, 10]),
        (",", "Window prompts", "a, b\nc|d", "window_prompts", ["a, b", "c|d"]),
        (";", "seed", "1.234.567", "seed", 1234567),
        (";", "seconds", "2,5", "seconds", 2.5),
        (";", "guidance", "3,5 1 1", "guidance", [3.5, 1, 1]),
        (";", "skip span", "0,1 0,9", "skip_span", [0.1, 0.9]),
        (";", "skip span", "0 0,9", "skip_span", [0, 0.9]),
    ],
)
def test_a_cell_gives_its_value(delimiter, heading, cell, key, value):
    assert read(as_text([["prompt", heading], ["a", cell]], delimiter)) == [{"prompt": "a", key: value}]


def test_loras_come_from_several_columns_and_take_decimal_commas():
    [job] = read('prompt;LoRA 1;LoRA 2;lora 3\na;ink:0,8 | C:\\x\\wink;;"pair:1;0,5"')
    loras = [(lora["path"], lora["strength"], lora.get("expert")) for lora in job["loras"]]
    assert loras == [("ink", 0.8, None), ("C:\\x\\wink", 1, None), ("pair", 1, "high"), ("pair", 0.5, "low")]


@pytest.mark.parametrize(
    ("heading", "cell", "words"),
    [
        ("seed", "1.23E+09", ["1.23E+09", "Format the column as text"]),
        ("seed", '"1,23457E+14"', ["1,23457E+14", "Format the column as text"]),
        ("guidance", '"3,5"', ["3,5 could be one number or two", "Write 3.5"]),
        ("loras", '"ink:0,8"', ["0,8 could be one number or two", "Write 0.8"]),
        ("steps", "20.000", ["could be 20 or 20000"]),
        ("boundary", '"1,000"', ["could be 1 or 1000"]),
        ("guidance", "n/a", ["'n/a' is not a number", "leave the cell empty"]),
        ("steps", "2.5", ["steps", "2.5"]),
        ("negative_prompt", "#NAME?", ["#NAME?", "Correct the cell"]),
        ("negative_prompt", "blurry, dark", ["'dark'", "column 3", "double quotes"]),
    ],
)
def test_a_doubtful_cell_fails_its_row_with_the_value_and_the_fix(cli, heading, cell, words):
    Path("jobs.csv").write_text(f'Title\nprompt,{heading}\n"two\nlines",\n\nb,{cell}\n')
    status, [good, bad] = cli("batch", "jobs.csv", "--dry-run")
    assert (status, good["status"]) == (1, "planned")
    assert [word for word in ['"jobs.csv", row 5', *words] if word not in bad["error"]] == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a cat,4\na dog,5", "no header"),
        ("prompt,stesp\na,4", 'Did you mean "steps"'),
        ("prompt,Seed,seed\na,1,2", "two columns for seed"),
        ("prompt,seed\n,\n", "0 jobs"),
        ('prompt,seed\na,1\n"b,2\nc,3', "Row 3 cannot be read"),
        ("prompt\n" + "a\n" * 10_001, "10,000"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_cause(text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_a_row_of_totals_is_not_rendered():
    assert "row of totals" in read("prompt,steps\na,4\nb,8\nTotal,12")[2]


def test_a_legacy_code_page_and_a_workbook_say_how_to_save():
    with pytest.raises(UserError, match="Save it as UTF-8"):
        read(PLAIN, encoding="cp1252")
    with pytest.raises(UserError, match="CSV UTF-8"):
        read("PK", "jobs.xlsx")


def test_a_seed_that_lost_its_last_digits_gets_a_notice(cli):
    Path("jobs.csv").write_text("prompt,seed\na,123456789012345000\na,123456789012345678")
    _, lines = cli("batch", "jobs.csv", "--dry-run")
    assert ["may have been rounded" in " ".join(line["notices"]) for line in lines] == [True, False]
