import gc
import warnings

import pytest


@pytest.fixture(scope="module")
def leaks():
    """For adapters on raw httpx, which leave generators, and with a bug sockets, to the collector.

    They are collected here, so that their warnings do not fail some later test.
    """
    yield
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        gc.collect()
