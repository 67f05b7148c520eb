"""docs/examples/chat in headless Chromium. SCREENSHOTS=folder also takes its pictures."""

import contextlib
import hashlib
import itertools
import json
import os
import re
import shutil

import httpx
import pytest
from httpx_sse import connect_sse
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

import spectre
import spectre.sync
from tests.web.clients.deployment import EXAMPLE, balancer, eventually, model_server, uvicorn

MARKUP = '<img src=x onerror="window.hacked=1"><script>window.hacked=1</script><b>&amp;</b>'


def program(variable, name):
    found = shutil.which(os.environ.get(variable, name))
    return found or pytest.fail(f"there is no {name}: install it, or name it with {variable}=")


class Page:
    def __init__(self, driver):
        self.driver = driver
        self.js = driver.execute_script

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.js(script, selector)

    def shows(self, selector, text):
        """Wait until the last such element has exactly this text."""
        try:
            eventually(lambda: self.texts(selector)[-1:] == [text])
        except AssertionError:
            assert self.texts(selector)[-1:] == [text]

    def submit(self, text):
        self.driver.find_element("id", "text").send_keys(f"{text}\n")
        eventually(lambda: self.js("return document.querySelector('#text').value") == "")

    def button(self, label):
        """Wait for the first such button that a reader could press."""

        def look():
            found = self.driver.find_elements("xpath", f"//button[.='{label}']")
            return [one for one in found if one.is_displayed() and one.is_enabled()]

        return eventually(look)[0]

    def double_click(self, label, between=lambda: None):
        """Two clicks on one spot that the browser counts as a pair, whatever comes `between`."""
        box = self.js("return arguments[0].getBoundingClientRect()", self.button(label))
        spot = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for count in (1, 2):
            for kind in ("mousePressed", "mouseReleased"):
                event = {"type": kind, "button": "left", "clickCount": count, **spot}
                self.driver.execute_cdp_cmd("Input.dispatchMouseEvent", event)
            if count == 1:
                between()

    def parts(self):
        """What a reader sees of the last answer, in order."""
        script = "return [...document.querySelectorAll('article:last-child .parts > *')]"
        return [" ".join(text.split()) for text in self.js(f"{script}.map((e) => e.innerText)")]

    def has_parts(self, *parts):
        with contextlib.suppress(AssertionError):
            eventually(lambda: self.parts() == list(parts))
        assert self.parts() == list(parts)

    def picture(self, name):
        if folder := os.environ.get("SCREENSHOTS"):
            self.driver.save_screenshot(f"{folder}/{name}.png")


@pytest.fixture
def page():
    options = webdriver.ChromeOptions()
    options.binary_location = program("CHROMIUM", "chromium")
    for flag in [
        *["headless", "disable-gpu", "disable-dev-shm-usage", "disable-quic", "no-proxy-server"],
        *["disable-background-networking", "disable-component-update", "disable-sync"],
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *(["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]:
        options.add_argument(f"--{flag}")
    service = webdriver.ChromeService(program("CHROMEDRIVER", "chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        size = {"width": 760, "height": 560, "deviceScaleFactor": 1.5, "mobile": False}
        driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        yield Page(driver)


class Site:
    """One worker at a time, behind a proxy."""

    def __init__(self, folder, stack):
        self.store = folder / "chat.db"
        self._logs = (folder / f"{number}.log" for number in itertools.count())
        self._stack = stack
        self._workers = []
        self.model = stack.enter_context(model_server())
        self.front = stack.enter_context(balancer(None))
        self.url = f"http://127.0.0.1:{self.front.port}/"
        self.start()

    def start(self, **variables):
        worker = uvicorn(next(self._logs), self.model, "--header", "connection:close", **variables)
        self._workers.append(self._stack.enter_context(worker))
        self.front.target = self._workers[-1].port()

    def stop(self, how="terminate"):
        getattr(self._workers[-1].process, how)()
        self._workers[-1].process.wait()

    @property
    def log(self):
        return "".join(worker.log for worker in self._workers)

    def statuses(self, action):
        return re.findall(rf'"POST /answers/[^/ ]+{action} HTTP/1.1" (\d+)', self.log)


@pytest.fixture
def site(page, tmp_path):
    with contextlib.ExitStack() as stack:
        site = Site(tmp_path, stack)
        page.driver.get(site.url)
        yield site


LOOKED_UP = 'look_up_order {"order":7} A teapot, $24, reported broken'
ASKING = 'refund_order {"order":7} Allow this? Approve Deny'
QUEUED = "Queued: the model is busy…"
REFUNDED = 'refund_order {"order":7} Refunded'


def test_each_step_survives_a_reload_and_a_restart_and_the_refund_is_paid_once(page, site):
    model, steps = (
        site.model,
        ["Let me check.", LOOKED_UP, "It arrived broken, so I can refund it."],
    )
    page.submit("Refund order 7 if it is broken.")
    model.say(1, steps[0])
    model.use(1, ("look_up_order", 7))
    model.say(2, steps[2])
    model.use(2, ("refund_order", 7))
    page.has_parts(*steps, ASKING)
    page.driver.refresh()
    page.has_parts(*steps, ASKING)
    eventually(lambda: page.texts("#total") == ["$0.0007 today"])
    page.picture("screenshot")

    site.stop("kill")
    page.shows(".status", "Reconnecting…")
    site.start()
    page.shows(".status", "")
    assert "Refunding" not in site.log
    page.double_click("Approve")
    model.say(3, "Done: $24")
    page.has_parts(*steps, REFUNDED, "Done: $24")

    # A cut takes back the text of its own step alone.
    model.send(3, lambda reply: reply.cut(), last=True)
    model.say(4, "Refunded.", usage=(1, 1))
    page.shows("#send", "Send")
    page.driver.refresh()
    page.has_parts(
        *steps, REFUNDED, "The model was cut off, so the answer began again.", "Refunded."
    )
    assert (site.log.count("Refunding order 7"), site.statuses("/decide")) == (1, ["204"])

    page.submit("Thanks")
    model.say(5, "Welcome", usage=(1, 1))
    assert model.prompts[4] == [*model.prompts[3], "Refunded.", "Thanks"]
    assert model.prompts[4][2:5] == ["A teapot, $24, reported broken", steps[2], "Refunded"]


def test_a_double_click_does_not_approve_the_call_that_takes_its_place(page, site):
    page.submit("Refund both")
    site.model.use(1, ("refund_order", 7), ("refund_order", 8))
    page.has_parts(ASKING, ASKING.replace("7", "8"))

    def put_the_next_under_the_pointer():
        eventually(lambda: page.parts()[0] == 'refund_order {"order":7} …')
        page.js("document.querySelector('.tool').hidden = true")

    page.double_click("Approve", put_the_next_under_the_pointer)
    page.driver.refresh()
    page.button("Deny").click()
    site.model.say(2, "One of two.", usage=(1, 1))
    denied = 'refund_order {"order":8} This call was denied, and was not run.'
    page.has_parts(REFUNDED, denied, "One of two.")
    assert re.findall(r"Refunding order (\d)", site.log) == ["7"]


def test_a_call_that_waits_can_be_steered_or_stopped(page, site):
    page.submit("Refund it")
    site.model.say(1, "Very well.")
    site.model.use(1, ("refund_order", 7))
    page.has_parts("Very well.", ASKING)
    page.submit("No, order 8")
    site.model.use(2, ("refund_order", 8))
    eventually(lambda: page.parts()[-1] == ASKING.replace("7", "8"))
    page.button("Stop").click()
    page.shows("#send", "Send")
    said, denied, *rest = page.parts()
    assert (said, "was denied" in denied) == ("Very well.", True)
    assert rest == ["No, order 8", 'refund_order {"order":8} No result', "The answer was stopped."]
    assert "Refunding" not in site.log
    page.submit("Why not?")
    site.model.say(3, "You stopped me.", usage=(1, 1))
    assert site.model.prompts[2][:4] == site.model.prompts[1]
    assert site.model.prompts[2][-2:] == ["(No answer.)", "Why not?"]


def test_a_refund_that_stop_cuts_off_is_shown_as_perhaps_paid(page, site):
    site.stop()
    site.start(module="tests.web.clients.slow_bank", PYTHONPATH=str(EXAMPLE.parents[2]))
    page.submit("Refund it")
    site.model.use(1, ("refund_order", 7))
    page.button("Approve").click()
    eventually(lambda: "Asking the bank" in site.log)
    page.button("Stop").click()
    parts = 'refund_order {"order":7} Cut off. It may have taken effect.', "The answer was stopped."
    page.has_parts(*parts)
    assert "Refunding" not in site.log
    site.store.with_name("pay").touch()
    eventually(lambda: "Refunding order 7" in site.log)
    page.driver.refresh()
    page.has_parts(*parts)


@pytest.mark.parametrize(("how", "cause"), [("terminate", "restarted"), ("kill", "crashed")])
def test_an_answer_is_finished_after_the_server_stops(page, site, how, cause):
    page.submit("Tell a story")
    site.model.say(1, "Once upon")
    page.has_parts("Once upon")
    site.stop(how)
    refused = site.front.bad_gateways
    eventually(lambda: site.front.bad_gateways >= refused + 2)
    assert (page.texts(".status"), page.parts()) == (["Reconnecting…"], ["Once upon"])
    assert page.texts(".writing") == []
    page.picture("reconnecting")
    site.start()
    site.model.say(2, "Long ago.", usage=(1, 1))
    page.has_parts(f"The server {cause}, so the answer began again.", "Long ago.")
    page.shows("#send", "Send")
    assert page.texts(".status, .failure span") == ["", ""]


def test_a_failure_offers_a_next_step_and_stays_in_the_history(page, site):
    model = site.model
    page.submit("First")
    model.refuse(1, 400, "org-SECRET")
    page.shows(".failure span", "The answer could not be completed.")
    assert page.texts(".cost") == [""]
    assert ("SECRET" in page.driver.page_source, "org-SECRET" in site.log) == (False, True)
    page.double_click("Retry")
    model.say(2, "Better", usage=(1, 1))
    page.shows("#send", "Send")
    assert model.prompts[1:] == [["First", "(No answer.)", "First"]]

    page.submit("Second")
    model.refuse(3, 400, "This model's maximum context length is 8 tokens.")
    page.shows(".failure span", "This chat is too long for the model. Start a new chat.")
    page.picture("failures")
    page.driver.find_element("css selector", "article:last-child .new").click()
    page.driver.refresh()
    page.submit("Afresh")
    model.say(4, "Hello", usage=(1, 1))
    assert (page.texts(".question"), model.prompts[3]) == (["Afresh"], ["Afresh"])


def test_a_wait_for_a_rate_limit_is_shown(page, site):
    page.submit("Hi")
    page.shows(".status", "Working…")
    site.model.refuse(1, 429, "Slow down", {"retry-after": "2"})
    page.shows(".status", QUEUED)
    site.model.say(2, "Hello")
    page.has_parts("Hello")
    assert page.texts(".status") == [""]
    site.model.say(2, ".", usage=(1, 1))


def test_a_queued_answer_says_so_on_any_worker_and_again_for_a_later_step(page, site):
    site.stop()
    site.start(CHAT_CONCURRENT="1")
    with httpx.Client(base_url=site.url) as other:

        def ask(text):
            other.post(f"/answers/{text}", json={"text": text, "earlier": []}).raise_for_status()

        other.get("/")
        ask("first")
        site.model.say(1, "Busy")
        page.submit("Where is order 7?")
        page.shows(".status", QUEUED)
        site.start(CHAT_CONCURRENT="1")  # The page moves to a worker that does not own its Run.
        page.driver.refresh()
        page.shows(".status", QUEUED)
        site.model.say(1, ".", usage=(1, 1))
        site.model.say(2, "Looking.")
        page.has_parts("Looking.")
        assert page.texts(".status") == [""]

        site.model.use(2, ("refund_order", 7))
        page.has_parts("Looking.", ASKING)
        ask("second")
        site.model.say(3, "Busy")
        page.button("Approve").click()
        page.shows(".status", QUEUED)
        site.model.say(3, ".", usage=(1, 1))
    site.model.say(4, "Done")
    page.has_parts("Looking.", REFUNDED, "Done")
    assert page.texts(".status") == [""]
    site.model.say(4, ".", usage=(1, 1))


def test_held_money_is_shown_beside_the_refusal_that_it_causes(page, site):
    key = hashlib.sha256(page.driver.get_cookie("session")["value"].encode()).hexdigest()

    def allow(cost):
        with spectre.sync.open_runtime(store=site.store) as runtime:
            runtime.instance(key).set_allowance(spectre.Allowance(cost=cost, per="day"))

    allow("0.015")
    page.submit("Hi")
    site.model.send(1, lambda reply: reply.cut(), last=True)
    page.button("Retry").click()
    refusal = "Too little is left of today's allowance. Held money counts too."
    page.shows(".failure span", refusal)
    held = r"\$0\.0000 today · \$0\.01\d\d held for unsettled calls"
    eventually(lambda: re.fullmatch(held, page.texts("#total")[0]))
    page.picture("held")
    allow("1")
    page.button("Retry").click()
    site.model.say(2, "Hello", usage=(1, 1))
    page.has_parts("Hello")
    assert page.texts(".question") == ["Hi", "Hi"]


def test_send_acts_once_keeps_the_focus_and_shows_the_question(page, site):
    page.submit("Count")
    site.model.say(1, "\n".join(map(str, range(100))), usage=(1, 1))
    page.shows("#send", "Send")
    page.js("document.querySelector('.question').scrollIntoView()")
    assert page.js("return document.querySelector('main').scrollTop") < -1000
    page.driver.find_element("id", "text").send_keys("Again")
    place = page.button("Send").rect
    page.double_click("Send", between=lambda: page.button("Stop"))
    assert page.button("Steer").rect == place
    assert page.js("return document.activeElement.id") == "text"
    box = page.js("return document.querySelector('article:last-child p').getBoundingClientRect()")
    assert 0 < box["top"] < box["bottom"] < place["y"]
    site.model.say(2, "One", usage=(1, 1))
    page.shows("#send", "Send")
    assert (page.parts(), site.statuses("(?:/stop|/steer)?")) == (["One"], ["204", "204"])


def test_a_reload_while_send_is_pending_keeps_the_question_and_its_answer(page, site):
    site.front.hold_reply = "POST "
    page.submit("Hi")
    site.model.say(1, "Paid for", usage=(1, 1))
    assert page.parts() == []
    page.driver.refresh()
    page.has_parts("Paid for")
    assert (page.texts(".question"), site.model.prompts) == (["Hi"], [["Hi"]])


@pytest.mark.parametrize("reload", [False, True])
def test_a_steer_whose_reply_is_lost_acts_once(page, site, reload):
    page.submit("Hi")
    site.model.say(1, "Hello")
    page.has_parts("Hello")
    setattr(site.front, "hold_reply" if reload else "lose_reply", r"POST \S+/steer")
    page.submit("In French")
    site.model.say(2, "Bonjour")
    page.has_parts("In French", "Bonjour")
    if reload:
        page.driver.refresh()
    eventually(lambda: '"unsent":true' not in page.js("return sessionStorage.turns"))
    assert site.statuses("/steer") == ["204", "204"]
    site.model.say(2, "!", usage=(1, 1))
    page.has_parts("In French", "Bonjour!")
    assert site.model.prompts == [["Hi"], ["Hi", "Hello", "In French"]]


def test_a_steer_that_a_restart_overtakes_goes_back_to_the_box(page, site):
    page.submit("Hi")
    site.model.say(1, "Hello")
    page.has_parts("Hello")
    site.stop()
    page.submit("In French")
    with uvicorn(site.store.with_name("next.log"), site.model) as successor:
        site.model.say(2, "Hey")
        site.front.target = successor.port()
        page.shows("#notice", "The answer began again. Send that once more.")
        page.has_parts("The server restarted, so the answer began again.", "Hey")
        page.button("Steer").click()
        site.model.say(3, "Salut", usage=(1, 1))
        assert site.model.prompts[2] == ["Hi", "Hey", "In French"]


def test_line_breaks_are_kept_and_what_is_not_a_question_is_not_paid_for(page, site):
    box = page.driver.find_element("id", "text")
    box.send_keys("   \n")
    assert page.texts(".question") == []
    box.clear()
    box.click()
    page.driver.execute_cdp_cmd("Input.insertText", {"text": "one\ntwo"})
    keys = ActionChains(page.driver).key_down(Keys.SHIFT).send_keys(Keys.ENTER).key_up(Keys.SHIFT)
    keys.perform()
    page.js("document.querySelector('#text').value += 'half \\ud83d'")
    page.submit("")
    site.model.say(1, "Yes", usage=(1, 1))
    page.has_parts("Yes")
    question = "one\ntwo\nhalf \ufffd"
    assert page.js("return document.querySelector('.question').innerText") == question

    with httpx.Client(base_url=site.url, headers={"content-type": "application/json"}) as client:
        client.get("/")
        for bad in (" \n", "\ud83d"):
            for path, body in [
                ("q", {"text": bad, "earlier": []}),
                ("q", {"text": "Hi", "earlier": [["p", bad]]}),
                ("q/steer", {"text": bad, "epoch": 1}),
            ]:
                assert client.post(f"/answers/{path}", content=json.dumps(body)).status_code == 400
    assert (site.model.prompts, "Traceback" in site.log) == ([[question]], False)


def test_an_empty_answer_does_not_spoil_the_next_question(page, site):
    page.submit("Hi")
    site.model.say(1, "", usage=(1, 1))
    page.shows("#send", "Send")
    page.submit("Anyone there?")
    site.model.say(2, "Yes", usage=(1, 1))
    page.has_parts("Yes")


def test_a_model_that_cannot_call_tools_is_offered_none(page, site):
    site.stop()
    site.start(CHAT_TOOLS="off")
    page.submit("Hi")
    site.model.say(1, "Hello", usage=(1, 1))
    page.has_parts("Hello")
    assert "tools" not in site.model.requests[0]


def test_a_conversation_that_moves_between_two_workers(page, tmp_path):
    no_reuse = ("--header", "connection:close")
    with (
        model_server() as model,
        uvicorn(tmp_path / "a.log", model, *no_reuse) as a,
        uvicorn(tmp_path / "b.log", model, *no_reuse) as b,
        balancer(a.port()) as front,
    ):
        page.driver.get(f"http://127.0.0.1:{front.port}/")

        # A reload, and then a dropped connection, each go on at the other worker.
        page.submit("Why is the sky blue?")
        model.say(1, "<think>Rayleigh.</think>Air scatters")
        page.shows(".answer", "Air scatters")
        front.target = b.port()
        page.driver.refresh()
        page.shows(".answer", "Air scatters")
        model.say(1, " short wavelengths")
        page.shows(".answer", "Air scatters short wavelengths")
        front.target = a.port()
        front.drop_connections()
        model.say(1, " most,")
        page.shows(".answer", "Air scatters short wavelengths most,")
        model.say(1, " so blue light reaches you from every part of the sky.\n", usage=(14, 26))
        page.shows(".cost", "14 tokens in, 26 out · $0.0003")
        first = "Air scatters short wavelengths most, so blue light reaches you from every part of"
        assert page.texts(".answer") == [f"{first} the sky.\n"]
        assert len(model.prompts) == 1

        # Steer and Stop reach the worker that does not own the Run.
        page.submit("And sunsets?")
        model.say(2, "The optical path")
        page.shows(".answer", "The optical path")
        front.target = b.port()
        page.submit("Tell it to a five-year-old")
        page.has_parts("Tell it to a five-year-old")
        simple = "In the evening, sunlight takes a long walk through the air. The blue gets lost"
        model.say(3, f"{simple} on the way, and the red")
        page.shows(".answer", f"{simple} on the way, and the red")
        assert model.prompts[2] == [
            *["Why is the sky blue?", f"{first} the sky.\n"],
            *["And sunsets?", "The optical path", "Tell it to a five-year-old"],
        ]
        page.driver.find_element("id", "stop").click()
        page.shows("#send", "Send")
        assert page.parts()[-1] == "The answer was stopped."
        assert page.texts(".cost")[-1].endswith("(estimated)")

        # Markup is text while it streams, once it is committed, and after a reload.
        page.submit(MARKUP)
        model.say(4, MARKUP)
        page.shows(".answer", MARKUP)
        assert page.texts("article p *") == []
        model.say(4, " and <think> too", usage=(1000, 100))
        page.shows(".answer", f"{MARKUP} and <think> too")
        assert (page.texts("article p *"), page.js("return window.hacked")) == ([], None)
        page.driver.refresh()
        page.shows(".question", MARKUP)
        assert (page.texts("article p *"), page.js("return window.hacked")) == ([], None)
        assert len(page.texts(".answer")) == 3
        assert model.prompts[3] == [*model.prompts[2], f"{simple} on the way, and the red", MARKUP]

        # An EventSource that nobody closes stops by itself, and another visitor reaches nothing.
        run_id = page.js("return JSON.parse(sessionStorage.turns)[0].id")
        page.js(f"window.forgotten = new EventSource('answers/{run_id}')")
        eventually(lambda: page.js("return forgotten.readyState === EventSource.CLOSED"))
        page.submit("Mine")
        model.say(5, "Private")
        page.shows(".answer", "Private")
        page.driver.delete_all_cookies()
        page.driver.refresh()
        page.shows(".failure span", "This answer is gone.")
        model.say(5, ".", usage=(1, 1))

        def statuses(worker, request):
            return re.findall(rf'"{request} HTTP/1.1" (\d+)', worker.log)

        following = rf"GET /answers/{run_id}(?:\?\S*)?"
        assert statuses(a, following) == ["200", "200"]
        assert statuses(b, following) == ["200", "200", "204"]
        assert statuses(a, r"POST /answers/[^/ ]+") == ["204", "204"]
        assert statuses(b, r"POST /answers/[^/ ]+/(?:steer|stop)") == ["204", "204"]
    assert "Traceback" not in a.log + b.log


def test_both_processes_of_one_uvicorn_serve_one_answer(tmp_path):
    logging = {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"pid": {"format": "%(process)d %(message)s"}},
        "handlers": {"all": {"class": "logging.StreamHandler", "formatter": "pid"}},
        "root": {"handlers": ["all"], "level": "INFO"},
    }
    (tmp_path / "log.json").write_text(json.dumps(logging))
    with (
        model_server() as model,
        uvicorn(tmp_path / "log", model, "--workers", "2", "--log-config", "log.json") as server,
        httpx.Client(base_url=f"http://127.0.0.1:{server.port(workers=2)}", timeout=30) as client,
    ):
        client.get("/")
        for _ in range(2):
            assert client.post("/answers/q", json={"text": "Hi", "earlier": []}).status_code == 204
        model.say(1, "Hello")

        def both_have_followed():
            with connect_sse(client, "GET", "/answers/q") as source:
                delta = next(event for event in source.iter_sse() if event.data)
            assert delta.json()["text"] == "Hello"
            return len(set(re.findall(r'(?m)^(\d+) .*"GET /answers/q', server.log))) == 2

        eventually(both_have_followed)
        model.say(1, "!", usage=(1, 2))
        assert '"text":"Hello!","finish":"stop"' in client.get("/answers/q").text
        assert client.post("/answers/q/steer", json={"text": "Late", "epoch": 1}).status_code == 409
        assert len(model.prompts) == 1
    assert "Traceback" not in server.log
