"""The page, in real Chromium. Set SCREENSHOTS to a folder to keep a picture of each view."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from support.models import DISTIL
from support.servers import eventually, serving

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
MARKUP = "<img src=x onerror=\"document.title='owned'\">"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # It may resolve no name, so its own background services reach nothing.
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def visit(browser, request):
    pages, problems = [], []

    def open_page(server, **options):
        pages.append(page := browser.new_page(**{"viewport": {"width": 1100, "height": 640}} | options))
        page.on("pageerror", problems.append)
        page.on("request", lambda each: each.url.startswith((server.url, "data:")) or problems.append(each.url))
        page.goto(server.url)
        return page

    yield open_page
    for page in pages:
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{request.node.name[5:25]}.png", full_page=True)
        page.close()
    assert not problems


def send(page, text):
    expect(page.locator("#model option").first).to_be_attached()
    page.get_by_label("Prompt").fill(text)
    page.keyboard.press("Enter")


def test_a_chat_with_colours_and_copied_code(visit, smol):
    page = visit(smol)
    page.get_by_label("Seed").fill("1")
    page.get_by_label("Top-k").fill("3")
    page.get_by_label("Colour tokens").check()
    for question in ("What is the capital of France?", "What's a finch?"):
        send(page, question)
        expect(page.locator(".reply").last).not_to_be_empty()
        expect(page.locator("#send")).to_be_enabled()
    expect(page.locator(".reply").first).to_contain_text("Paris")
    expect(page.locator("#stats")).to_contain_text("tok/s")
    reply = page.locator(".reply").last.text_content()

    page.get_by_text("Copy as curl").click()
    answer = json.loads(subprocess.check_output(page.locator("#code").text_content(), shell=True))
    assert answer["choices"][0]["message"]["content"] == reply
    page.get_by_text("Copy as Python").click()
    assert (
        subprocess.check_output([sys.executable, "-c", page.locator("#code").text_content()], text=True) == reply + "\n"
    )
    page.locator(".reply").last.locator(".token").nth(4).hover()
    assert page.get_by_role("tooltip").text_content().count("%") >= 5


def test_stop_on_a_phone_aborts_the_work(visit, gpt2):
    page = visit(gpt2, viewport={"width": 375, "height": 667}, color_scheme="dark")
    page.get_by_label("Completion").check()
    page.get_by_label("Most tokens").fill("1000")
    page.get_by_label("Temperature").fill("2")
    page.get_by_label("Seed").fill("1")
    left = gpt2.stderr().count("client_left")
    send(page, "Once upon a time")
    expect(page.locator(".reply")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#send")).to_be_enabled()
    eventually(lambda: gpt2.stderr().count("client_left") > left)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_the_heat_map(visit, gpt2):
    page = visit(gpt2)
    page.get_by_label("Inspect", exact=True).check()
    page.get_by_label("Layer").fill("9")
    page.get_by_label("Head").fill("9")
    page.keyboard.press("Enter")
    expect(page.locator("#cell")).to_contain_text("“ to” looks at “ Mary”")
    expect(page.locator("#lens tr").last).to_contain_text("Mary")
    page.locator("#map").press("ArrowRight")
    expect(page.locator("#cell")).to_contain_text("“ to” looks at “ and”")
    page.locator("#map").press("ArrowLeft")


@pytest.mark.parametrize("coloured", [False, True])
def test_markup_in_a_reply_stays_text(visit, gpt2, coloured):
    page = visit(gpt2)
    page.get_by_label("Completion").check()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill("50")
    page.get_by_label("Colour tokens").set_checked(coloured)
    send(page, f"{MARKUP}\n" * 6)
    expect(page.locator(".reply")).to_contain_text(MARKUP)
    assert (page.locator("img").count(), page.title()) == (0, "Redpoll")


def test_the_key_field(visit):
    with serving(DISTIL, "--api-key", "secret") as server:
        page = visit(server)
        expect(page.get_by_role("alert")).to_contain_text("key")
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Tab")
        send(page, "Hello")
        expect(page.locator("#stats")).to_contain_text("first token")
        page.get_by_text("Copy as curl").click()
        assert "secret" not in page.locator("#code").text_content()
