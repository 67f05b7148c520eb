from spectre import Usage
from spectre._cli import figures


def test_a_tiny_cost_is_shown_exactly_and_an_unknown_count_is_not_zero():
    usage = Usage(input_tokens=1200, cost="0.00000025")
    assert figures.summary(usage, 1.26) == "1,200 tokens in, ? out, $0.00000025, 1.3 s"
    assert figures.as_json(usage)["cost"] == "0.00000025"
