import pytest


@pytest.mark.parametrize(
    ("arguments", "stdin", "cure"),
    [
        (["--base-url", "http://127.0.0.1:1", "Hi"], b"", "add --model"),
        (["--api-key-env", "sk-secret", "Hi"], b"", "not the key itself"),
        (["--store", "~no-such-user/runs.db", "Hi"], b"", "home folder"),
        (["--store", "dbname=db password=sk-secret", "Hi"], b"", "postgresql://"),
        ([], b" \n", "no prompt"),
        ([], b"\xff", "not UTF-8"),
        (["--model", "gpt", "Hi"], b"", "provider/name"),
        (["--temperature", "warm", "Hi"], b"", "--temperature"),
        pytest.param([], b"x" * 8_000_001, "send less", id="endless"),
    ],
)
def test_bad_usage_is_one_sentence_and_exit_code_2(arguments, stdin, cure, cli):
    ended = cli("ask", *arguments, stdin=stdin)
    [sentence] = ended.err
    assert (ended.code, ended.out) == (2, "")
    assert cure in sentence
    assert "sk-secret" not in sentence
