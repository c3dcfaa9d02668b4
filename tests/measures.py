import gzip
import json
from pathlib import Path

import numpy as np
from PIL import Image

DATA = Path(__file__).parent / "data"


def manifest(name):
    return json.loads(gzip.decompress((DATA / "manifests" / f"{name}.json.gz").read_bytes()))


def relative_error(actual, expected):
    actual, expected = actual.double().cpu(), expected.double().cpu()
    return ((actual - expected).norm() / expected.norm()).item()


def psnr(a, b):
    """Of two clips on the 0 to 255 scale."""
    error = np.mean((np.asarray(a, np.float64) - np.asarray(b, np.float64)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-12))


def read_pngs(folder):
    return np.stack([np.asarray(Image.open(file)) for file in sorted(Path(folder).glob("*.png"))])
