"""The chat example, with a refund that takes until the test makes a file named `pay`."""

from pathlib import Path

import app as example

from tests.web.clients.deployment import eventually


def pay_slowly(line):
    print("Asking the bank")
    eventually(Path("pay").exists)
    print(line)


example.print = pay_slowly  # The example prints in place of paying.
app = example.app
