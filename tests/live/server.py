"""Real model servers on free loopback ports, apart from any that the user runs."""

import contextlib
import hashlib
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download

import spectre

PATHS = {"ollama": "", "openai-chat": "/v1", "openai-responses": "/v1", "anthropic": ""}
"""What each dialect adds to a server's address. Ollama speaks all, and llama.cpp all but one."""

_START_SECONDS = 60
_CREATE_SECONDS = 300
_STOP_SECONDS = 10


class Server:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def provider(self, api, **settings):
        """This server as the provider `live`."""
        return spectre.Provider("live", api=api, base_url=self.url + PATHS[api], **settings)


class Ollama(Server):
    def provider(self, api="ollama", **settings):
        return super().provider(api, **settings)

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

    def gguf(self, name):
        """The file into which Ollama converted a model. llama.cpp reads no other format."""
        modelfile = self._post("/api/show", json={"model": name}).json()["modelfile"]
        return re.search(r"^FROM (.+)$", modelfile, re.MULTILINE)[1]

    def _post(self, path, **body):
        reply = httpx.post(self.url + path, trust_env=False, timeout=_CREATE_SECONDS, **body)
        assert reply.is_success, reply.text
        return reply


@contextlib.contextmanager
def run_ollama(program):
    server = Ollama()
    environment = {
        "OLLAMA_HOST": server.url,
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NUM_PARALLEL": "1",
        "OLLAMA_CONTEXT_LENGTH": "4096",
    }
    with _serve([program, "serve"], environment, f"{server.url}/api/version"):
        yield server


@contextlib.contextmanager
def run_llamacpp(program, name, gguf, *options):
    """Serve one model, on one thread and with one slot, as `run_ollama` does."""
    server = Server()
    command = [program, "--model", gguf, "--alias", name, "--offline", *options]
    command += ["--host", "127.0.0.1", "--port", str(server.port)]
    command += ["--threads", "1", "--parallel", "1"]
    with _serve(command, {}, f"{server.url}/health"):
        yield server


@contextlib.contextmanager
def _serve(command, environment, health_url):
    """Run a server until the block ends, in a home folder of its own that holds its models."""
    with tempfile.TemporaryDirectory(prefix="spectre-live-") as home:
        log = Path(home) / "server.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                env={"PATH": os.environ.get("PATH", os.defpath), "HOME": home, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_up(health_url):
                starting = process.poll() is None and time.monotonic() < deadline
                assert starting, (
                    f"{command[0]} did not start:\n{log.read_text(errors='replace')[-2000:]}"
                )
                time.sleep(0.1)
            yield
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            # Ollama gives each loaded model a process of its own, in the server's group.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _is_up(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False
