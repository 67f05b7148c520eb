"""A chat with tools, whose answers outlive the page and the server. Any worker can serve it."""

import hashlib
import logging
import os
import secrets
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import Body, Cookie, Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import Field

import spectre
import spectre.aio
from spectre.web import EventStream

STATIC = Path(__file__).with_name("static")
MODEL = os.environ.get("CHAT_MODEL", "llama3.2")
PROVIDER = spectre.Provider(
    "chat",
    api="openai-chat",
    base_url=os.environ.get("CHAT_BASE_URL", "http://127.0.0.1:11434/v1"),
    api_key=os.environ.get("CHAT_API_KEY"),
    models=[spectre.Model(MODEL, prices=spectre.Prices(input="2.50", output="10"))],
    rate=spectre.Rate(concurrent=int(os.environ.get("CHAT_CONCURRENT", "16"))),  # all workers
)
ORDERS = {7: "A teapot, $24, reported broken", 8: "Two cups, $12, on their way"}


@spectre.tool(idempotent=True)
def look_up_order(order: int) -> str:
    """Look an order up by its number."""
    if order not in ORDERS:
        raise spectre.ToolError("There is no such order.")
    return ORDERS[order]


@spectre.tool(approval=True)
def refund_order(order: int) -> str:
    """Pay the customer back for an order."""
    look_up_order(order)
    print(f"Refunding order {order}")  # Call your payment provider here.
    return "Refunded"


TOOLS = [] if os.environ.get("CHAT_TOOLS") == "off" else [look_up_order, refund_order]


@asynccontextmanager
async def lifespan(app: FastAPI):
    retry = spectre.Retry(interrupted=True)  # Pay for another call to finish an answer that is cut.
    async with spectre.aio.open_runtime(
        providers=[PROVIDER], store="chat.db", tools=TOOLS, retry=retry
    ) as runtime:
        await runtime.set_default_allowance(spectre.Allowance(cost="0.50", per="day"))  # each key
        await runtime.set_allowance(spectre.Allowance(cost="5", per="day"))  # all keys together
        yield {"runtime": runtime}
        await runtime.drain(timeout=5)


app = FastAPI(lifespan=lifespan, openapi_url=None)
app.mount("/static", StaticFiles(directory=STATIC))


async def visitor(request: Request, session: Annotated[str, Cookie(min_length=32)]):
    # The key decides whose Runs a request can reach. Put your own login here.
    return request.state.runtime.instance(hashlib.sha256(session.encode()).hexdigest())


User = Annotated[spectre.aio.Instance, Depends(visitor)]
Text = Annotated[str, Field(pattern=r"\S", max_length=10_000), Body()]
Earlier = Annotated[list[tuple[str, Text]], Body(max_length=20)]


@app.get("/")
async def page(session: Annotated[str, Cookie()] = ""):
    response = FileResponse(STATIC / "index.html")
    response.headers["cache-control"] = "no-store"
    if len(session) < 32:
        response.set_cookie("session", secrets.token_urlsafe(32), httponly=True, samesite="lax")
    return response


@app.get("/spending")
async def spending(user: User):
    today = await user.spending()
    return {"spent": today.spent.cost, "held": today.held.cost}


# The page repeats a request until it gets a reply, so each of these acts once however often it
# comes: the page names the Run, a steer names its epoch, and the first decision on a call stands.


@app.post("/answers/{run_id}", status_code=204)
async def ask(user: User, run_id: str, text: Text, earlier: Earlier):
    messages = []
    for earlier_id, question in earlier:
        messages += [spectre.Message("user", question), *await answer_of(user.run(earlier_id))]
    messages.append(spectre.Message("user", text))
    await user.start(
        messages, model=f"chat/{MODEL}", run_id=run_id, tools=TOOLS, max_output_tokens=1000
    )


async def answer_of(run: spectre.aio.Run):
    """Every step, call and result. Even after a failure, the model must know of a refund."""
    try:
        return (await run.result(timeout=0)).messages
    except spectre.SpectreError as error:
        if error.kind is None and error.code != "run_not_found":
            raise  # This is not how the Run ended, but a failure to read it.
        last_words = error.partial_text.strip() or "(No answer.)"
        return [*error.messages, spectre.Message("assistant", last_words)]


@app.post("/answers/{run_id}/steer", status_code=204)
async def steer(user: User, run_id: str, text: Text, epoch: Annotated[int, Body()]):
    run = user.run(run_id)
    try:
        await run.steer(text, epoch=epoch)
    except spectre.SpectreError:
        now = await run.status()
        if any(one.cause for one in now.attempts if one.epoch == epoch + 1):
            return JSONResponse({"refusal": "The answer began again. Send that once more."}, 409)
        if now.epoch <= epoch:  # Otherwise an earlier copy of this request began the next epoch.
            raise


@app.post("/answers/{run_id}/decide", status_code=204)
async def decide(
    user: User, run_id: str, call: Annotated[str, Body()], approved: Annotated[bool, Body()]
):
    run = user.run(run_id)
    await (run.approve(call) if approved else run.deny(call))


@app.post("/answers/{run_id}/stop", status_code=204)
async def stop(user: User, run_id: str):
    await user.run(run_id).cancel("the user pressed Stop")


@app.get("/answers/{run_id}")
async def follow(user: User, run_id: str, after: str = "") -> EventStream:
    shown = {"show_usage": True, "show_tool_results": True, "error_message": explain}
    return EventStream(user.run(run_id), after=after or None, **shown)


@app.get("/answers/{run_id}/status", status_code=204)
async def status(user: User, run_id: str):
    """An EventSource does not say why it was refused, so the page asks here first."""
    await user.run(run_id).status()


# An error's own message is for you. These are for the person at the page.
EXPLANATIONS = {
    "invalid_request": (400, "That message cannot be sent."),
    "context_length_exceeded": (400, "This chat is too long for the model. Start a new chat."),
    "run_not_found": (404, "This answer is gone."),
    "run_finished": (409, "Too late: the answer has ended."),
    "already_decided": (409, "Too late: that was already decided the other way."),
    "incomplete_output": (500, "The answer was cut short."),
    "queue_full": (429, "Too many answers are waiting for their turn. Retry in a minute."),
    "queue_timeout": (429, "This answer waited too long for its turn. Retry in a minute."),
    "key_forgotten": (409, "Your chats are being deleted. Retry in a minute."),
    "cancelled": (409, "The answer was stopped."),
    "budget_exhausted": (429, "Too little is left of today's allowance. Held money counts too."),
    "provider_rate_limited": (429, "The model is busy. Retry in a minute."),
    "interrupted": (500, "The server stopped before the answer was complete."),
    "tool_in_doubt": (500, "An action was cut off, and may have taken effect. Check it first."),
    # The page repeats a request that gets a 503.
    "runtime_closed": (503, "The server is restarting."),
    "store_unavailable": (503, "The server is unavailable."),
    "stale_epoch": (503, "Another steer is under way."),
}


def explanation(error: spectre.SpectreError) -> tuple[int, str]:
    if known := EXPLANATIONS.get(error.reason) or EXPLANATIONS.get(error.code):
        return known
    logging.getLogger("chat").warning("%s: %r", error.code, error.message)
    return 500, "The answer could not be completed."


def explain(error: spectre.SpectreError) -> str:
    return explanation(error)[1]


@app.exception_handler(spectre.SpectreError)
async def refuse(request: Request, error: spectre.SpectreError):
    status, message = explanation(error)
    return JSONResponse({"refusal": message}, status)


@app.exception_handler(RequestValidationError)
async def refuse_input(request: Request, error: RequestValidationError):
    # FastAPI's own reply quotes the input, and fails on one that is not valid Unicode.
    return JSONResponse({"refusal": "That message cannot be sent."}, 400)
