import pytest

from spectre.adapter import Endpoint
from spectre_adapters.openai_responses import OpenAIResponsesAdapter
from tests.support.recordings import recordings

ADAPTER = OpenAIResponsesAdapter(Endpoint(name="p", base_url="http://127.0.0.1/v1"))


@pytest.mark.parametrize("recording", recordings("openai-responses"))
def test_stream_gives_its_expected_outcome(recording):
    recording.check(ADAPTER)
