import pytest

from .support import SMOL, save_tiny, start


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), extra_tokens=["<think>", "</think>"])


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return start(tiny_folder)


@pytest.fixture(scope="session")
def smol():
    return start(SMOL)
