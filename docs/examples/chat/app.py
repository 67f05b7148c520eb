"""A chat whose answers outlive the page, and that any worker can serve."""

import hashlib
import logging
import os
import secrets
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import Body, Cookie, Depends, FastAPI, Request
from fastapi.responses import FileResponse, JSONResponse

import spectre
import spectre.aio
from spectre.web import EventStream

MODEL = os.environ.get("CHAT_MODEL", "llama3.2")
PROVIDER = spectre.Provider(
    "chat",
    api="openai-chat",
    base_url=os.environ.get("CHAT_BASE_URL", "http://127.0.0.1:11434/v1"),
    api_key=os.environ.get("CHAT_API_KEY"),
    models=[spectre.Model(MODEL, prices=spectre.Prices(input="2.50", output="10"))],
)

# An error's own message is for you. These are for the person at the page.
REFUSALS = {
    "invalid_request": (400, "That message cannot be sent."),
    "run_not_found": (404, "There is no such answer."),
    "run_exists": (409, "That message was sent already."),
    "run_finished": (409, "Too late to steer: the answer has ended."),
    "budget_exhausted": (429, "Today's allowance is spent."),
}


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with spectre.aio.open_runtime(providers=[PROVIDER], store="chat.db") as runtime:
        await runtime.set_default_allowance(spectre.Allowance(cost="0.50", per="day"))  # each key
        await runtime.set_allowance(spectre.Allowance(cost="5", per="day"))  # all keys together
        yield {"runtime": runtime}
        await runtime.drain(timeout=10)


app = FastAPI(lifespan=lifespan, openapi_url=None)


async def visitor(request: Request, session: Annotated[str, Cookie(min_length=32)]):
    # The key decides whose Runs a request can reach. Put your own login here.
    return request.state.runtime.instance(hashlib.sha256(session.encode()).hexdigest())


User = Annotated[spectre.aio.Instance, Depends(visitor)]
Text = Annotated[str, Body(embed=True, min_length=1, max_length=10_000)]
History = Annotated[list[tuple[str, str]], Body(max_length=20)]


@app.get("/")
async def page(session: Annotated[str, Cookie()] = ""):
    response = FileResponse(Path(__file__).with_name("index.html"))
    response.headers["cache-control"] = "no-store"
    if len(session) < 32:
        response.set_cookie("session", secrets.token_urlsafe(32), httponly=True, samesite="lax")
    return response


@app.post("/answers/{run_id}", status_code=204)
async def ask(user: User, run_id: str, text: Text, history: History):
    messages = []
    for question, answer in history:
        messages += [spectre.Message("user", question), spectre.Message("assistant", answer)]
    messages.append(spectre.Message("user", text))
    # The page names the Run, so a request that is sent twice is answered, and paid for, once.
    await user.start(messages, model=f"chat/{MODEL}", run_id=run_id, max_output_tokens=1000)


@app.get("/answers/{run_id}")
async def follow(user: User, run_id: str) -> EventStream:
    return EventStream(user.run(run_id), show_usage=True, error_message=apology)


def apology(error: spectre.SpectreError) -> str:
    if error.code == "cancelled":
        return "The answer was stopped."
    logging.getLogger("chat").warning("%s: %r", error.code, error.message)
    return "The answer could not be completed."


@app.post("/answers/{run_id}/stop", status_code=204)
async def stop(user: User, run_id: str):
    await user.run(run_id).cancel("the user pressed Stop")


@app.post("/answers/{run_id}/steer", status_code=204)
async def steer(user: User, run_id: str, text: Text):
    await user.run(run_id).steer(text)


@app.exception_handler(spectre.SpectreError)
async def refuse(request: Request, error: spectre.SpectreError):
    if error.code not in REFUSALS:
        raise error  # a 500, with the details in the server's log
    status, message = REFUSALS[error.code]
    return JSONResponse({"message": message}, status)
