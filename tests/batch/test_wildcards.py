"""Wildcards in prompts."""

from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reelwright import Job, UserError
from reelwright.job.settings import Settings
from reelwright.job.wildcards import with_wildcards_drawn
from reelwright.ui.path_policy import PathPolicy
from tests.batch.test_batch import SMALL, column, write


def drawn(prompt, seed=1):
    return with_wildcards_drawn(Job(prompt=prompt, wildcards=True, wildcard_folder="words"), seed).prompt


def test_every_choice_is_drawn_about_equally_often():
    write("words/Sea/Colours.TXT", "\ufeff# cold\r\nblue\r\n\r\n{dark|light} green\r\n")
    counts = Counter(drawn("a {red |__sea/colours__ }boat", seed) for seed in range(400))
    shares = {"a red boat": 200, "a blue boat": 100, "a dark green boat": 50, "a light green boat": 50}
    assert counts == pytest.approx(shares, abs=25)


def test_a_draw_stays_the_same_in_every_release_and_beside_other_words():
    letters = "{" + "|".join("abcdefghijklmnopqrstuvwxyz") + "}"
    assert drawn(letters * 6, seed=7) == "ssneik"
    assert drawn("{x|y} and " + letters, seed=7)[-1] == "s"


def test_text_that_is_no_wildcard_stays():
    assert drawn(r"{sign} a|b \{c\|d\} \__e__ snake_case C:\new") == r"{sign} a|b {c|d} __e__ snake_case C:\new"


def test_without_the_key_a_prompt_stays_and_gets_a_notice(cli):
    _, [line] = cli("generate", "a {red|blue} circle", "--dry-run")
    assert line["job"]["prompt"] == "a {red|blue} circle"
    assert any("turn wildcards on" in notice for notice in line["notices"])


def test_shots_windows_and_presets_draw_alike_from_the_settings_folder(cli, home):
    write(home / "wildcards/colours.txt", "\n".join(f"c{number}" for number in range(1000)))
    write("look.json", {"wildcards": True, "negative_prompt": "not __colours__"})
    shots = ["__colours__ left", {"window_prompts": ["__colours__ up"]}]
    _, [line] = cli("batch", write("a.json", {"preset": "look.json", "shots": shots}), "--dry-run")
    colour = line["job"]["prompt"].split()[0]
    assert (colour[1:].isdecimal(), line["job"]["negative_prompt"]) == (True, f"not {colour}")
    assert line["job"]["shots"][1]["window_prompts"] == [f"{colour} up"]


def test_the_draw_is_recorded_and_follows_the_seed_through_sweeps_and_reruns(cli, grey_renderer):
    words = write("work/words/n.txt", "\n".join(map(str, range(1000))))
    keys = {"prompt": "take __n__", "wildcards": True, "wildcard_folder": "words", "sweep": {"steps": [2, 3]}}
    jobs = write("work/a.json", SMALL | keys)
    _, [first, second] = cli("batch", jobs)
    assert grey_renderer.prompts == [first["job"]["prompt"]] * 2
    Path(second["output"]).unlink()
    _, lines = cli("batch", jobs)
    assert (column(lines, "status"), column(lines, "prompt")) == (["skipped", "done"], grey_renderer.prompts[:2])
    words.unlink()
    assert cli("batch", first["output"])[1][0]["job"] == first["job"]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("{a|b", "unmatched brace"),
        ("a|b}", "unmatched brace"),
        ("{" + "a|" * 99 + "__absent__}", "Put absent.txt in"),
        ("{0.7::a|b}", "weight or a count"),
        ("{2$$a|b|c}", "weight or a count"),
        ("__empty__", "no choices"),
        ("__itself__", "names itself"),
        ("{" * 4000 + "}" * 4000, "nested deeper"),
        ("__many__" * 40, "1,000 draws"),
        ("__long__" * 3, "10,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_or_a_limit_is_refused(prompt, message):
    for name, text in {"empty": "#", "itself": "__itself__", "many": "{|}" * 40, "long": "a" * 4000}.items():
        write(f"words/{name}.txt", text)
    with pytest.raises(UserError, match=message):
        drawn(prompt)


@given(st.lists(st.sampled_from(["__", "..", "/", "\\", "{", "}", "|", "private", "words", "a", "~", "*"]), max_size=9))
def test_no_prompt_reads_a_file_outside_the_folder(parts):
    write("private.txt", "SECRET")
    write("words/a.txt", "fine")
    for name in ("".join(parts), "../private", "a/../../private", Path("private").absolute()):
        try:
            assert "SECRET" not in drawn(f"__{name}__")
        except UserError as error:
            assert "SECRET" not in str(error)


def test_a_shared_page_names_no_folder():
    policy = PathPolicy(is_remote=True)
    policy.check(Job(prompt="__a__", wildcards=True), Settings())
    with pytest.raises(UserError, match="no paths on the server"):
        policy.check(Job(prompt="__a__", wildcards=True, wildcard_folder=str(Path.cwd())), Settings())
