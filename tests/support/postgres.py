"""A private PostgreSQL, and a pooler in front of it, on loopback."""

import contextlib
import itertools
import os
import pwd
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg

_FOLDERS = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
    "home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
)
_PATIENCE = 60


class Absent(Exception):
    """A program is not installed."""


def program(name):
    """The one on PATH, or else the newest where a package manager hides it."""
    folders = [folder for pattern in _FOLDERS for folder in Path("/").glob(pattern)]
    folders.sort(key=lambda folder: [*map(int, re.findall(r"\d+", str(folder)))], reverse=True)
    path = os.pathsep.join([os.environ.get("PATH", ""), *map(str, folders), "/usr/sbin"])
    if (found := shutil.which(name, path=path)) is None:
        raise Absent(f"{name} is not installed")
    return Path(found).resolve()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class _Daemon:
    """Neither server runs as root, so root lends it to `nobody`, with a folder of its own."""

    def __init__(self, password):
        self.password = password
        self.port = _free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="spectre-postgres-", dir="/tmp"))
        self.process = None
        self._as = {"cwd": self.folder, "env": {"LC_ALL": "C"}}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._as |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def url(self, database="postgres", *, port=None):
        return f"postgresql://tester:{self.password}@127.0.0.1:{port or self.port}/{database}"

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def _launch(self, *command):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **self._as)
        give_up = time.monotonic() + _PATIENCE
        while self.process.poll() is None and time.monotonic() < give_up:
            with contextlib.suppress(psycopg.OperationalError):
                return query(self.url(), "SELECT 1")
            time.sleep(0.03)
        raise RuntimeError(f"{command[0]} did not start:\n{self.log}")

    def stop(self):
        """At once and with no checkpoint, which to PostgreSQL is a crash."""
        if self.process is not None:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait(_PATIENCE)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_exception):
        self.stop()
        shutil.rmtree(self.folder)


class Server(_Daemon):
    def __init__(self, *, fsync=False, connections=100):
        self.programs = program("postgres").parent
        super().__init__(secrets.token_hex(12))
        self._settings = f"--fsync={fsync} --max_connections={connections}"
        self._names = (f"test_{number}" for number in itertools.count())
        self._spare = []

    def start(self):
        if not (self.folder / "data").exists():
            (self.folder / "password").write_text(self.password)
            (self.folder / "password").chmod(0o644)
            options = "-D data -U tester -A scram-sha-256 --pwfile password -E UTF8 --no-sync"
            command = [self.programs / "initdb", *options.split()]
            made = subprocess.run(command, capture_output=True, text=True, **self._as)
            assert made.returncode == 0, made.stderr
        options = f"-D data -h 127.0.0.1 -p {self.port} {self._settings}"
        self._launch(self.programs / "postgres", *options.split(), "--unix_socket_directories=")

    def new_database(self):
        query(self.url(), f"CREATE DATABASE {(name := next(self._names))}")
        return name

    @contextlib.contextmanager
    def empty(self):
        """The URL of an empty database. Emptying a used one is quicker than making another."""
        name = self._spare.pop() if self._spare else self.new_database()
        yield self.url(name)
        query(
            self.url(name),
            """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE datname = current_database() AND pid <> pg_backend_pid();
            DROP SCHEMA IF EXISTS spectre CASCADE""",
        )
        self._spare.append(name)


class Pooler(_Daemon):
    """PgBouncer in transaction mode, handing out its two connections in turn."""

    def __init__(self, server):
        self._program = program("pgbouncer")
        super().__init__(server.password)
        self._server = server

    def start(self):
        files = {
            "users": f'"tester" "{self.password}"\n',
            "pooler.ini": f"""[databases]
* = host=127.0.0.1 port={self._server.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {self.port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users
pool_mode = transaction
default_pool_size = 2
server_round_robin = 1
""",
        }
        for name, text in files.items():
            (self.folder / name).write_text(text)
            (self.folder / name).chmod(0o644)
        self._launch(self._program, "pooler.ini")

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()


def query(url, sql, *parameters):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql, parameters or None)
        return cursor.fetchall() if cursor.description else None
