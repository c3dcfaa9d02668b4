"""Where the application's own files live."""

from pathlib import Path

from shared.folders import config_folder, data_folder, user_path

__all__ = ["DEFAULTS", "config_folder", "data_folder", "user_path"]

DEFAULTS = Path(__file__).resolve().parents[1] / "defaults"
