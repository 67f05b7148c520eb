"""docs/examples/chat in headless Chromium. SCREENSHOT=path also takes its picture."""

import json
import os
import re
import shutil

import httpx
import pytest
from httpx_sse import connect_sse
from selenium import webdriver

from tests.web.clients.deployment import balancer, eventually, model_server, uvicorn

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
        assert page.texts(".answer") == [f"{first} the sky."]
        assert len(model.prompts) == 1

        # Steer and Stop reach the worker that does not own the Run.
        page.submit("And sunsets?")
        model.say(2, "The optical path")
        page.shows(".answer", "The optical path")
        front.target = b.port()
        page.submit("Tell it to a five-year-old")
        page.shows(".answer", "")
        simple = "In the evening, sunlight takes a long walk through the air. The blue gets lost"
        model.say(3, f"{simple} on the way, and the red")
        page.shows(".answer", f"{simple} on the way, and the red")
        assert model.prompts[2] == [
            *["Why is the sky blue?", f"{first} the sky."],
            *["And sunsets?", "The optical path", "Tell it to a five-year-old"],
        ]
        if path := os.environ.get("SCREENSHOT"):
            page.driver.save_screenshot(path)
        page.driver.find_element("id", "stop").click()
        page.shows("#send", "Send")
        assert re.fullmatch(r"The answer was stopped\. .*\(estimated\)", page.texts(".cost")[-1])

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

        page.submit("Fail")
        model.say(5, "Well")
        model.send(5, b'data: {"error": {"message": "org-SECRET"}}\n\n', last=True)
        page.shows("#send", "Send")
        assert page.texts(".cost")[-1].startswith("The answer could not be completed.")
        assert "SECRET" not in page.driver.page_source
        assert "org-SECRET" in b.log

        # An EventSource that nobody closes stops by itself, and another visitor reaches nothing.
        run_id = page.js("return document.querySelector('article').id")
        page.js(f"window.forgotten = new EventSource('answers/{run_id}')")
        eventually(lambda: page.js("return forgotten.readyState === EventSource.CLOSED"))
        page.submit("Mine")
        model.say(6, "Private")
        page.shows(".answer", "Private")
        page.driver.delete_all_cookies()
        page.driver.refresh()
        page.shows(".cost", "The answer is gone.")
        assert page.texts(".answer")[-1] == ""
        model.say(6, ".", usage=(1, 1))

        def statuses(worker, request):
            return re.findall(rf'"{request} HTTP/1.1" (\d+)', worker.log)

        assert statuses(a, f"GET /answers/{run_id}") == ["200", "200"]
        assert statuses(b, f"GET /answers/{run_id}") == ["200", "200", "204"]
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
            assert client.post("/answers/q", json={"text": "Hi", "history": []}).status_code == 204
        model.say(1, "Hello")

        def both_have_followed():
            with connect_sse(client, "GET", "/answers/q") as source:
                delta = next(event for event in source.iter_sse() if event.data)
            assert delta.json()["text"] == "Hello"
            return len(set(re.findall(r'(?m)^(\d+) .*"GET /answers/q', server.log))) == 2

        eventually(both_have_followed)
        model.say(1, "!", usage=(1, 2))
        assert '"text":"Hello!","finish":"stop"' in client.get("/answers/q").text
        assert client.post("/answers/q/steer", json={"text": "Late"}).status_code == 409
        assert len(model.prompts) == 1
    assert "Traceback" not in server.log
