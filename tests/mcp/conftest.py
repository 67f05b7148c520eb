from tests.cli.conftest import cli, no_ambient_settings

__all__ = ["cli", "no_ambient_settings"]
