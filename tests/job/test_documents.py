import json
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reelwright.job.documents import BACKSLASHES, decode, lines_of, parse, read_document
from shared.errors import UserError
from shared.folders import config_folder

PROMPT = "un café, 小船 ⛵"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.json", f'{{"prompt": "{PROMPT}"}}\r\n'), ("a.TOML", f'prompt = "{PROMPT}"\r\n')]
)
def test_a_file_with_a_byte_order_mark_is_read_in_its_encoding(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(f"\ufeff{text}".encode(encoding))
    assert read_document(tmp_path / name) == {"prompt": PROMPT}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_joined_files_read_as_one(encoding):
    joined = "\ufeff小船\r\n" + "\ufeff# my comment\r\na blue square\r\n" + "\x1a"
    assert lines_of(decode(joined.encode(encoding))) == ["小船", "# my comment", "a blue square", ""]


@pytest.mark.parametrize(
    "data", ["café".encode("cp1252"), b"a cat\r\n" + "a dog".encode("utf-16-le"), "a cat".encode("utf-16")[:-1]]
)
def test_other_bytes_are_refused(data):
    with pytest.raises(UserError, match="Save it as UTF-8"):
        decode(data)


@pytest.mark.parametrize("path", [r"C:\Users\me\a.png", r"c:\users", r"photos\a.png", "D:\\takes\\", r"\\nas\share"])
@pytest.mark.parametrize(
    ("form", "is_toml"),
    [
        ('{"image": "%s"}', False),
        ('{\r\n "image": "%s",\r\n "seed": 1\r\n}', False),
        ('seed = 1\nimage = "%s"', True),
        ('image = "%s"\r\nseed = 1\r\n', True),
    ],
)
def test_a_windows_path_that_cannot_be_parsed_gets_advice_on_backslashes(path, form, is_toml):
    with pytest.raises(UserError) as error:
        parse(form % path, is_toml)
    assert str(error.value).endswith(BACKSLASHES)


@pytest.mark.parametrize(
    ("text", "is_toml"), [(r'{"image": "C:\\Users\\a.png", "prompt": "a \"b\"" 1}', False), ("a = 'C:\\x'\nb =", True)]
)
def test_other_mistakes_are_not_blamed_on_backslashes(text, is_toml):
    with pytest.raises(UserError, match=r"Correct it\.$"):
        parse(text, is_toml)


@pytest.mark.parametrize(
    ("text", "is_toml", "cause"),
    [
        ("\r\n", False, "It is empty"),
        ('```json\n{"seed": 1}\n```', False, "Remove the ```"),
        ("```toml\nseed = 1\n```", True, "Remove the ```"),
        ('{\n  // mine\n  "seed": 1\n}', False, "no comments"),
        ('[\n  {"seed": 1},\n]', False, "comma"),
        ("seed\xa0= 1", True, "no-break spaces"),
        ('{"prompt": \u201ca cat\u201d}', False, "curly quotes"),
    ],
)
def test_the_usual_mistakes_are_named(text, is_toml, cause):
    with pytest.raises(UserError, match=cause):
        parse(text, is_toml)


@pytest.mark.parametrize("part", ["a.", '"a" . ', "'#'."])
@pytest.mark.parametrize("form", ["%sa = 1", "[%sa]", "[[%sa]]", 'x = {y = "\\"", %sa = 1}', 'x = """a""""\n%sa = 1'])
def test_a_long_dotted_key_never_reaches_the_parser(monkeypatch, part, form):
    monkeypatch.delattr(tomllib, "loads")
    with pytest.raises(UserError, match="nested deeper than the limit of 8"):
        parse(form % (part * 20_000), is_toml=True)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["a.b.c.d.e.f.g.h.i.j", '"', "'", "\\", "#", "\n", '"""'])).map("".join))
def test_dots_in_values_and_comments_are_no_key(prompt):
    dots = "a." * 20 + "a"
    text = f"a.b.c.d.e.f.g.h = 1 # {dots}\np = {json.dumps(prompt)}\nq = '''\n{dots}'''\nr = {[0.5] * 20}\ns = '{dots}'"
    document = parse(text, is_toml=True)
    assert (document["p"], document["q"], document["s"]) == (prompt, dots, dots)


def test_quotes_around_the_home_folder_are_no_part_of_it(tmp_path, monkeypatch):
    monkeypatch.setenv("REELWRIGHT_HOME", f'"{tmp_path / "my videos"}"')
    assert config_folder() == tmp_path / "my videos"
