from tests.surface.describe import describe, pinned


def test_the_public_surface_is_as_it_was_last_looked_at():
    """If the change is meant, run `python -m tests.surface.describe`, and read its diff."""
    assert sorted(describe() ^ pinned()) == []
