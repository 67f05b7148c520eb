"""A real Ollama on a free loopback port, apart from any that the user runs."""

import contextlib
import hashlib
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download

import spectre

PATHS = {"ollama": "", "openai-chat": "/v1", "openai-responses": "/v1", "anthropic": ""}
"""The dialects that Ollama speaks, and what each adds to its address."""

_START_SECONDS = 60
_CREATE_SECONDS = 300
_STOP_SECONDS = 10


class Ollama:
    def __init__(self, folder, port):
        self.url = f"http://127.0.0.1:{port}"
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
        # `ollama create` would leave out subfolders, where an embedding model keeps its pooling.
        files = {}
        for path in filter(Path.is_file, Path(snapshot).rglob("*")):
            with path.open("rb") as file:
                digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
                file.seek(0)
                self._post(f"/api/blobs/{digest}", content=file)
            files[path.relative_to(snapshot).as_posix()] = digest
        self.define(name, files=files, parameters=parameters)

    def define(self, name, **fields):
        self._post("/api/create", json={"model": name, "stream": False, **fields})

    def _post(self, path, **body):
        reply = httpx.post(self.url + path, trust_env=False, timeout=_CREATE_SECONDS, **body)
        assert reply.is_success, reply.text

    def _is_up(self):
        try:
            return httpx.get(f"{self.url}/api/version", trust_env=False).is_success
        except httpx.TransportError:
            return False


@contextlib.contextmanager
def run_ollama(program, folder):
    """Serve from `folder` until the block ends."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = Ollama(folder, probe.getsockname()[1])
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
