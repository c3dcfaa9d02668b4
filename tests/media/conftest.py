import pytest


@pytest.fixture(autouse=True)
def within_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
