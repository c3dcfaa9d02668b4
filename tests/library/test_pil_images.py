"""PIL images in place of a job's image files."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from reelwright import Job, UserError
from shared.files import stamp
from shared.media import stills
from shared.media.inputs import load_image


@pytest.fixture
def picture():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8))


def test_every_image_key_takes_one_and_the_job_holds_only_paths(picture, home):
    job = Job(
        image=picture,
        end_image=picture,
        control_mask=picture,
        reference_images=[picture, "other.png"],
        shots=[{"reference_images": picture}],
    )
    assert Path(job.image).parent == home / "images"
    assert job.image == job.end_image == job.control_mask
    assert job.reference_images == (job.image, "other.png") and job.shots[0].reference_images == (job.image,)
    assert np.array_equal(load_image(job.image), picture)
    assert Job.model_validate_json(job.model_dump_json()) == job


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGB", "jpg"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "png"), ("1", "png"), ("I;16", "png")]
)
def test_an_opened_file_gives_the_same_picture_as_its_path(picture, tmp_path, mode, suffix):
    grey = picture.getchannel("R")
    source = Image.fromarray(np.asarray(grey, np.uint16) * 257) if mode == "I;16" else picture.convert(mode)
    if mode == "RGBA":
        source.putalpha(grey)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / f"IMG_0001.{suffix}"
    source.save(path, exif=exif)
    with Image.open(path) as opened:
        given = load_image(Job(image=opened).image)
        assert opened.size == (40, 24)
    assert given.size == (24, 40) and np.array_equal(given, load_image(path))


def test_a_picture_is_saved_once_and_a_changed_one_anew(picture):
    first = Path(Job(image=picture).image)
    before = stamp(first)
    assert stamp(Path(Job(image=picture.copy()).image)) == before
    reshaped = Image.frombytes("RGB", (24, 40), picture.tobytes())
    picture.putpixel((0, 0), (1, 2, 3))
    assert len({str(first), Job(image=picture).image, Job(image=reshaped).image}) == 3
    assert stamp(first) == before


def test_what_cannot_be_used_is_refused(picture, tmp_path, home, monkeypatch):
    picture.save(tmp_path / "whole.png")
    with Image.open(tmp_path / "whole.png") as closed:
        pass
    cut_short = Image.open(io.BytesIO((tmp_path / "whole.png").read_bytes()[:200]))
    monkeypatch.setattr(stills, "MAX_PIXELS", 1000)
    for value, words in [
        (closed, "Load it before its file closes"),
        (cut_short, "truncated"),
        (Image.new("RGB", (0, 0)), "is 0x0"),
        (Image.new("RGB", (40, 40)), "1 to 1,000 pixels"),
        (np.asarray(picture), "PIL.Image.fromarray"),
    ]:
        with pytest.raises(UserError, match=f"^image: .*{words}"):
            Job.parse({"image": value})
    assert not home.exists()


def test_a_data_folder_that_cannot_be_written_is_named(picture, home):
    home.write_text("")
    with pytest.raises(ValueError, match=r"cannot be saved in .*REELWRIGHT_HOME"):
        Job(image=picture)
