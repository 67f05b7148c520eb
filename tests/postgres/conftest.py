import functools

import pytest

from tests.postgres.arena import open_arena


@pytest.fixture(params=[1, -1], ids=["as listed", "the other way"])
def order(request):
    return request.param


@pytest.fixture
def arena(postgres_url):
    return functools.partial(open_arena, postgres_url)
