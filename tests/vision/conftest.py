import pytest
from image_samples import write_photos


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"
