"""A real Ollama on a free loopback port, apart from any that the user runs."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time

import httpx
from huggingface_hub import snapshot_download

import spectre

PATHS = {"ollama": "", "openai-chat": "/v1", "openai-responses": "/v1", "anthropic": ""}
"""The dialects that Ollama speaks, and what each adds to its address."""

_START_SECONDS = 60
_CREATE_SECONDS = 300
_STOP_SECONDS = 10


class Ollama:
    def __init__(self, program, folder, port):
        self.url = f"http://127.0.0.1:{port}"
        self._program = program
        self._folder = folder
        self._environment = {
            "PATH": os.environ.get("PATH", os.defpath),
            "HOME": str(folder),
            "OLLAMA_HOST": self.url,
            "OLLAMA_MODELS": str(folder / "models"),
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_NUM_PARALLEL": "1",
            "OLLAMA_CONTEXT_LENGTH": "4096",
        }

    def provider(self, api="ollama", **settings):
        """This server as the provider `live`."""
        return spectre.Provider("live", api=api, base_url=self.url + PATHS[api], **settings)

    def create(self, name, repository, **parameters):
        """Import a safetensors model from the Hugging Face Hub."""
        snapshot = snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"])
        # Ollama refuses the symbolic links that a snapshot is made of.
        weights = shutil.copytree(snapshot, self._folder / name)
        lines = ["FROM .", *(f"PARAMETER {key} {value}" for key, value in parameters.items())]
        (weights / "Modelfile").write_text("\n".join(lines))
        done = subprocess.run(
            [self._program, "create", name],
            cwd=weights,
            env=self._environment,
            capture_output=True,
            timeout=_CREATE_SECONDS,
        )
        assert done.returncode == 0, done.stderr[-2000:].decode(errors="replace")

    def _is_up(self):
        try:
            return httpx.get(f"{self.url}/api/version", trust_env=False).is_success
        except httpx.TransportError:
            return False


@contextlib.contextmanager
def run_ollama(program, folder):
    """Serve from `folder` until the block ends."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = Ollama(program, folder, probe.getsockname()[1])
    log = folder / "server.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [program, "serve"],
            env=server._environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not server._is_up():
            starting = process.poll() is None and time.monotonic() < deadline
            assert starting, f"Ollama did not start:\n{log.read_text(errors='replace')[-2000:]}"
            time.sleep(0.1)
        yield server
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        # Each loaded model has a process of its own, in the server's group.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
