import io
import logging
import os
import pty
import sys

import attrs
import pytest

from spectre._cli import main


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch, tmp_path):
    monkeypatch.delenv("SPECTRE_CONFIG", raising=False)
    monkeypatch.delenv("SPECTRE_MODEL", raising=False)
    monkeypatch.delenv("SPECTRE_STORE", raising=False)
    monkeypatch.setenv("SPECTRE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONUTF8", "1")


@attrs.frozen
class Ended:
    code: int
    out: str
    err: list[str]

    @property
    def rows(self):
        return [line.split("\t") for line in self.out.splitlines()]


@pytest.fixture
def cli(capfd):
    """Runs the command in this process."""

    def run(*arguments, stdin=b"", stdout=None):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit:  # noqa: PT012
            patch.setattr(sys, "argv", ["spectre", *map(str, arguments)])
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
            patch.setattr(sys, "stdout", stdout or sys.stdout)
            patch.setattr(logging, "lastResort", logging.lastResort)
            main()
        out, err = capfd.readouterr()
        return Ended(exit.value.code, out, err.splitlines())

    return run


@pytest.fixture
def on_terminal(cli, monkeypatch):
    """Like `cli`, with a terminal as stdout. What is shown must fit in the terminal's buffer."""
    monkeypatch.setenv("COLUMNS", "100")

    def run(*arguments):
        screen, terminal = pty.openpty()
        with open(screen, "rb"), open(terminal, "w", encoding="utf-8") as stdout:
            ended = cli(*arguments, stdout=stdout)
            os.write(terminal, b"<end>")
            shown = b""
            while not shown.endswith(b"<end>"):
                shown += os.read(screen, 4096)
        return attrs.evolve(ended, out=shown.decode().removesuffix("<end>").replace("\r\n", "\n"))

    return run


@pytest.fixture
def store(tmp_path, monkeypatch):
    path = tmp_path / "runs.db"
    monkeypatch.setenv("SPECTRE_STORE", str(path))
    return path
