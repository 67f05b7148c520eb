import io
import sys

import pytest

from spectre._cli import main


@pytest.mark.parametrize(
    ("arguments", "stdin", "cure"),
    [
        (["--base-url", "http://127.0.0.1:1", "Hi"], b"", "add --model"),
        (["--api-key-env", "sk-secret", "Hi"], b"", "not the key itself"),
        ([], b" \n", "no prompt"),
        ([], b"\xff", "not UTF-8"),
        (["--model", "gpt", "Hi"], b"", "provider/name"),
        (["--temperature", "warm", "Hi"], b"", "--temperature"),
        pytest.param([], b"x" * 8_000_001, "send less", id="endless"),
    ],
)
def test_bad_usage_is_one_sentence_and_exit_code_2(arguments, stdin, cure, monkeypatch, capfd):
    monkeypatch.delenv("SPECTRE_MODEL", raising=False)
    monkeypatch.setattr(sys, "argv", ["spectre", "ask", *arguments])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
    with pytest.raises(SystemExit) as exit:
        main()
    out, err = capfd.readouterr()
    [sentence] = err.splitlines()
    assert (exit.value.code, out) == (2, "")
    assert cure in sentence
    assert "sk-secret" not in sentence
