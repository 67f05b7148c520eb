const $ = (selector, within = document) => within.querySelector(selector);
const sleep = () => new Promise((wake) => setTimeout(wake, 1000));
const dollars = (cost) => `$${Number(cost).toFixed(4)}`;

// The tab keeps the conversation. A turn is a question and the parts of its answer: text, tool
// calls, steers and notes. Its cursor is saved with them, so a reload goes on from the same place.
const turns = JSON.parse(sessionStorage.turns ?? "[]");
const live = () => turns.find((turn) => !turn.ended);
let offline = false;

// Talking to the server

/** Repeats the request until the server replies, which app.py makes safe. */
async function request(path, body) {
  const headers = { "content-type": "application/json" };
  const options = body && { method: "POST", headers, body: JSON.stringify(body) };
  for (;; await sleep()) {
    const response = await fetch(path, options).catch(() => null);
    offline = !response || response.status > 500;
    update();
    if (offline) continue;
    if (response.status === 204) return {};
    return response.json().catch(() => ({ refusal: "That did not work." }));
  }
}

function ask(question) {
  turns.push({ id: `q${Date.now()}${Math.random()}`, question, parts: [], epoch: 1, cursor: "" });
  follow(live());
}

async function follow(turn) {
  update(); // The question is saved before it is sent, so a reload cannot lose it.
  if (!turn.sent) {
    const earlier = turns.slice(-21, -1).map(({ id, question }) => [id, question]);
    const { refusal } = await request(`answers/${turn.id}`, { text: turn.question, earlier });
    if (refusal) return end(turn, { failure: refusal });
    turn.sent = true;
  }
  for (const part of turn.parts) if (part.unsent) steer(turn, part);
  for (let source; !turn.ended; await sleep()) {
    if (source && source.readyState !== EventSource.CLOSED) continue;
    const { refusal } = await request(`answers/${turn.id}/status`);
    if (refusal) return end(turn, { failure: refusal });
    source = listen(turn);
    update();
  }
}

const CAUSES = {
  provider_cut: "The model was cut off, so the answer began again.",
  runtime_closed: "The server restarted, so the answer began again.",
  owner_lost: "The server crashed, so the answer began again.",
};

function listen(turn) {
  const source = new EventSource(`answers/${turn.id}?after=${turn.cursor}`);
  turn.waitsFor = null; // Each connection is told again, if the answer is still queued.
  const on = (name, handle) => source.addEventListener(name, (event) => {
    const data = JSON.parse(event.data);
    Object.assign(turn, { cursor: event.lastEventId, epoch: data.epoch });
    turn.waitsFor = data.waits_for; // Only `queued` has this, and any other event ends the wait.
    handle(data);
    name === "delta" ? show(turn) : update();
  });
  const part = (key, kind) => turn.parts.find((one) => one.key === key)
    ?? turn.parts[turn.parts.push({ key, kind, text: "" }) - 1];
  const tool = (id) => part(id, "tool");

  on("queued", () => {});
  on("delta", ({ step, text }) => part(step, "answer").text += text);
  on("reset", ({ step, cause }) => {
    turn.parts = turn.parts.filter((one) => one.key !== step);
    if (cause) turn.parts.push({ kind: "note", text: CAUSES[cause] });
  });
  on("tool_called", ({ call }) => Object.assign(tool(call.id), { call }));
  on("approval_needed", ({ call }) => Object.assign(tool(call.id), { call, asking: true }));
  on("tool_returned", ({ call_id, text, is_error }) =>
    Object.assign(tool(call_id), { text, is_error, asking: false }));
  on("result", ({ step, text, usage, finish }) => {
    source.close();
    // A paused answer takes several steps, and this text is that of them all.
    const lastCall = turn.parts.findLastIndex((one) => one.kind === "tool");
    turn.parts = turn.parts.filter(
      (one, index) => index < lastCall || one.kind !== "answer" || one.key === step);
    part(step, "answer").text = text;
    if (finish !== "stop") turn.parts.push({ kind: "note", text: "The answer was cut short." });
    end(turn, { usage });
  });
  for (const name of ["cancelled", "failed", "interrupted", "ambiguous"])
    on(name, ({ error, usage, calls_in_doubt = [] }) => {
      source.close();
      for (const { id } of calls_in_doubt)
        Object.assign(tool(id), { text: "Cut off. It may have taken effect.", is_error: true });
      if (name === "cancelled") turn.parts.push({ kind: "note", text: error.message });
      end(turn, { usage, failure: name !== "cancelled" && error.message });
    });
  // A lost connection says nothing about the answer. `follow` opens another, from the cursor.
  source.onerror = () => {
    source.close();
    offline = true;
    update();
  };
  return source;
}

function end(turn, outcome) {
  Object.assign(turn, { ended: true }, outcome);
  update();
  showSpending();
}

async function steer(turn, part) {
  const { text, epoch } = part;
  const { refusal } = await request(`answers/${turn.id}/steer`, { text, epoch });
  part.unsent = false;
  if (refusal) {
    turn.parts = turn.parts.filter((one) => one !== part);
    $("#text").value = [text, $("#text").value].filter(Boolean).join("\n");
    $("#notice").textContent = refusal;
  }
  update();
}

async function decide(turn, part, approved) {
  const { refusal } = await request(`answers/${turn.id}/decide`, { call: part.key, approved });
  if (!refusal) part.asking = false;
  $("#notice").textContent = refusal ?? "";
  update();
}

// Drawing the page. Text reaches it only through textContent, so markup in it stays text.

const views = new WeakMap();
const viewOf = (thing, selector) => views.get(thing)
  ?? views.set(thing, $(selector, $("template").content).cloneNode(true)).get(thing);
const isWriting = (turn) => turn.parts.at(-1)?.kind === "answer";
const isSilent = (turn) => !isWriting(turn) && !turn.parts.some((part) => part.asking);

// These two leave alone what has not changed, which keeps the reader's selection and focus.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function setChildren(element, children) {
  for (const child of [...element.children]) if (!children.includes(child)) child.remove();
  element.append(...children.slice(element.children.length));
}

function show(turn) {
  const view = viewOf(turn, "article");
  view.classList.toggle("writing", !turn.ended && !offline);
  setText($(".question", view), turn.question);
  setChildren($(".parts", view), turn.parts.map((part) => showPart(turn, part)));
  setText($(".status", view), statusOf(turn));
  $(".failure", view).hidden = !turn.failure;
  setText($(".failure span", view), turn.failure || "");
  setText($(".cost", view), bill(turn.usage));
  return view;
}

function showPart(turn, part) {
  const view = viewOf(part, `.${part.kind}`);
  if (part.kind !== "tool") {
    setText(view, part.text);
    return view;
  }
  const asking = Boolean(part.asking && !turn.ended);
  view.classList.toggle("asking", asking);
  view.classList.toggle("error", Boolean(part.is_error));
  setText($("code", view), `${part.call.name} ${JSON.stringify(part.call.arguments)}`);
  setText($("span", view), part.text || (turn.ended ? "No result" : asking ? "Allow this?" : "…"));
  $(".approve", view).hidden = $(".deny", view).hidden = !asking;
  $(".approve", view).onclick = () => decide(turn, part, true);
  $(".deny", view).onclick = () => decide(turn, part, false);
  return view;
}

const WAITS = {
  rate: "Queued: the model is busy…",
  allowance: "Queued: other answers are using the allowance…",
};

function statusOf(turn) {
  if (turn.ended) return "";
  if (offline) return "Reconnecting…";
  if (turn.waitsFor) return WAITS[turn.waitsFor] ?? "Queued…";
  return isSilent(turn) ? "Working…" : "";
}

function bill(usage) {
  if (!Number(usage?.cost)) return "";
  const line = `${usage.input_tokens} tokens in, ${usage.output_tokens} out · ${dollars(usage.cost)}`;
  return usage.quality === "provider" ? line : `${line} (estimated)`;
}

async function showSpending() {
  const { refusal, spent, held } = await request("spending");
  if (refusal) return;
  const unsettled = Number(held) ? ` · ${dollars(held)} held for unsettled calls` : "";
  setText($("#total"), `${dollars(spent)} today${unsettled}`);
}

function update() {
  sessionStorage.turns = JSON.stringify(turns);
  setChildren($("#turns"), turns.map(show));
  const turn = live();
  $("#stop").hidden = !turn;
  $("#stop").disabled = Boolean(turn && !turn.sent);
  // An epoch takes one steer, so the next must wait for the epoch that it begins.
  $("#send").disabled = $("#stop").disabled || turn?.parts.some(({ epoch }) => epoch === turn.epoch);
  $("header .new").disabled = Boolean(turn);
  setText($("#send"), turn ? "Steer" : "Send");
  $("#text").placeholder = turn ? "Change its course…" : "Ask anything…";
}

// What the reader does

$("form").onsubmit = (event) => {
  event.preventDefault();
  const turn = live(), text = $("#text").value.toWellFormed().trim();
  if (!text) return;
  $("#text").value = $("#notice").textContent = "";
  $("main").scrollTop = 0; // The column is reversed, so this is its end.
  if (!turn) return ask(text);
  turn.parts.push({ kind: "steer", text, epoch: turn.epoch, unsent: true });
  steer(turn, turn.parts.at(-1));
  update();
};

$("#text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#send").click();
};

function retry(turn) {
  if (turn.sent) return ask(turn.question);
  // The id stays, so if the server did start this answer, it does not start a second one.
  follow(Object.assign(turn, { ended: false, failure: "" }));
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (!button) return;
  $("#text").focus();
  // By the second half of a double click, another button may be under the pointer.
  if (event.detail > 1) {
    event.preventDefault();
    return event.stopPropagation();
  }
  if (button.matches("#stop")) request(`answers/${live().id}/stop`, {});
  if (button.matches(".retry")) retry(turns.at(-1));
  if (button.matches(".new")) turns.length = 0;
  update();
}, { capture: true });

update();
showSpending();
if (live()) follow(live());
