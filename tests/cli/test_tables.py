import pytest

from reelwright.cli.tables import format_table


@pytest.mark.parametrize(
    "text",
    ["[bold]boat[/bold] [/]", "take :smile: 2", r"C:\Videos\[draft]\a.mp4", "/home/Zoë/" + "my videos/" * 60 + "a.mp4"],
)
def test_a_cell_stays_as_it_was_on_a_narrow_colour_terminal(monkeypatch, text):
    for key, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(key, value)
    assert format_table([("Attention", "Video"), ("sdpa", text)]) == f"Attention  Video\nsdpa       {text}"


def test_columns_align_after_wide_characters_and_blank_cells():
    assert format_table([("港口", "", "a"), ("b", "cc", "")]) == "港口      a\nb     cc"
