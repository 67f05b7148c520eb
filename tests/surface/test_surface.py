from tests.surface.describe import describe, pinned


def test_nothing_that_was_released_is_gone_or_changed():
    assert sorted(pinned() - describe()) == []


def test_whatever_is_public_is_pinned():
    """Make it private, or keep it for good: `python -m tests.surface.describe`."""
    assert sorted(describe() - pinned()) == []
