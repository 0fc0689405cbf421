import pytest


@pytest.fixture
def url(tmp_path):
    return tmp_path / "store"
