"""A small MCP server over stdio that records its effects. It needs only the standard library.

Run it as `python effects_server.py FOLDER [MODE]`. It appends a JSON line to `FOLDER/log` when it
starts, for each call, for each cancel and for each `pay`. `pay` has its effect first, and with
`hold` does not answer until `FOLDER/release` exists. `FOLDER/tools.json` adds tools to its listing.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

PAY = {"type": "object", "properties": {"amount": {"type": "integer"}, "hold": {"type": "boolean"}}}
OTHERS = ("environment", "answer", "huge", "noisy", "ask", "progress", "changed", "spawn")
TOOLS = [
    {"name": "pay", "description": "Pay.", "inputSchema": PAY},
    {"name": "look", "inputSchema": PAY, "annotations": {"readOnlyHint": True}},
    *({"name": name, "inputSchema": {"type": "object"}} for name in OTHERS),
]


def command(folder, *mode):
    return [sys.executable, __file__, str(folder), *mode]


def records(folder, kind):
    """Those of one kind: "start", "call", "effect", "cancel" or "child"."""
    log = Path(folder, "log")
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [one for one in map(json.loads, lines) if one["kind"] == kind]


def text(words):
    return {"result": {"content": [{"type": "text", "text": words}]}}


class Effects:
    def __init__(self, folder, mode=""):
        self.folder, self.mode = Path(folder), mode
        self.writing = threading.Lock()
        self.replies = {}

    def record(self, kind, **more):
        with open(self.folder / "log", "a") as log:
            log.write(json.dumps({"kind": kind, "pid": os.getpid(), **more}) + "\n")

    def send(self, **message):
        with self.writing:
            print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)

    def serve(self):
        self.record("start")
        if (self.folder / "broken").exists():
            sys.exit(f"no database at {os.environ.get('TOKEN')}")
        if self.mode == "stubborn":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print("A banner, which is not a message.", flush=True)
        for message in map(json.loads, sys.stdin):
            if self.mode == "mute":
                continue
            if "method" not in message:
                self.replies[message["id"]] = message
            elif message["method"] == "notifications/cancelled":
                self.record("cancel")
            elif "id" in message:
                threading.Thread(target=self.answer, args=[message], daemon=True).start()
        if self.mode == "stubborn":
            time.sleep(60)

    def answer(self, request):
        params = request.get("params", {})
        match request["method"]:
            case "initialize":
                about = {"name": "effects", "version": "1"}
                hello = {"capabilities": {"tools": {"listChanged": True}}, "serverInfo": about}
                reply = {"result": {"protocolVersion": "2025-06-18", **hello}}
            case "tools/list":
                reply = {"result": self.page(params.get("cursor"))}
            case "tools/call":
                self.record("call", name=params["name"])
                reply = self.call(params["name"], params.get("arguments", {}), params["_meta"])
            case _:
                reply = {"error": {"code": -32601, "message": "Method not found"}}
        self.send(id=request["id"], **reply)

    def page(self, cursor):
        if self.mode == "endless":
            return {"tools": [], "nextCursor": "more"}
        if cursor is None:
            return {"tools": TOOLS, "nextCursor": "more"}
        more = self.folder / "tools.json"
        return {"tools": json.loads(more.read_text()) if more.exists() else []}

    def call(self, name, arguments, meta):
        match name:
            case "pay" | "look":
                if name == "pay":
                    key = meta.get("spectre/idempotencyKey")
                    self.record("effect", amount=arguments.get("amount"), key=key)
                while arguments.get("hold") and not (self.folder / "release").exists():
                    time.sleep(0.01)
                return text("paid" if name == "pay" else "seen")
            case "environment":
                return text(json.dumps({"cwd": os.getcwd(), **os.environ}))
            case "answer":
                return arguments
            case "huge":
                return text("x" * arguments["size"])
            case "noisy":
                sys.stderr.write("noise " * 2_000_000)
            case "ask":
                self.send(id="q", **arguments)
                while "q" not in self.replies:
                    time.sleep(0.01)
                return text(self.replies.pop("q")["error"]["message"])
            case "progress":
                told = {"progressToken": meta["progressToken"], "progress": 1, "total": 2}
                self.send(method="notifications/progress", params=told | {"message": "Half"})
                return self.call("look", {"hold": True}, meta)
            case "changed":
                self.send(method="notifications/tools/list_changed")
            case "spawn":
                self.record("child", child=subprocess.Popen(["sleep", "60"]).pid)
        return text(f"ran {name}")


if __name__ == "__main__":
    Effects(*sys.argv[1:]).serve()
