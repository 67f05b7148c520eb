import pytest


@pytest.fixture
def store_url(tmp_path):
    """An empty durable store that several processes can open."""
    return str(tmp_path / "jobs.db")
