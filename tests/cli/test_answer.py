import pytest

from spectre import Finish, Result, Usage
from spectre._cli.answer import Answer


@pytest.mark.parametrize(
    ("approved", "shown", "warned"), [("One two", "One two\n", False), ("Two", "One\n", True)]
)
def test_the_result_completes_the_deltas_or_is_said_to_differ(approved, shown, warned, capfd):
    answer = Answer(as_json=False, on_unwritable=pytest.fail)
    answer.add("One")
    answer.approve(Result(text=approved, finish=Finish.STOP, usage=Usage(), model="", run_id=""))
    assert answer.conclude() == 0
    out, err = capfd.readouterr()
    assert (out, "differs" in err) == (shown, warned)
    assert "tokens unknown" in err


def test_a_paused_answer_is_printed_as_one_text(capfd):
    answer = Answer(as_json=False, on_unwritable=pytest.fail)
    answer.add("  One. ", 1)
    answer.start_over(Usage(), 2)
    answer.add("Two", 2)
    result = Result(text="  One. Two more.", finish=Finish.STOP, usage=Usage(), model="", run_id="")
    answer.approve(result, 2)
    assert answer.conclude() == 0
    out, err = capfd.readouterr()
    assert (out, "differs" in err) == ("  One. Two more.\n", False)
