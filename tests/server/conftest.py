import re

import pytest
from pages import ELSEWHERE, PHONE, chromium, serving_script
from playwright.sync_api import expect
from serving import serving
from support import eager

from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.prediction import PredictionDrafter


@pytest.fixture(scope="module")
def served(smol):
    with serving(eager(smol, PredictionDrafter(), LookupDrafter(), rows=16)) as running:
        yield running


@pytest.fixture(scope="module")
def plain(smol):
    return smol.with_draft("none")


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def context(browser):
    """Fails a test whose pages raise, break their policy, or load anything from elsewhere."""
    faults, own = [], re.compile(rf"http://(127\.0\.0\.1|{ELSEWHERE}):\d+/")
    with browser.new_context(viewport=PHONE) as context:
        context.on("request", lambda sent: own.match(sent.url) or faults.append(sent.url))
        context.on("weberror", lambda raised: faults.append(raised.error))
        context.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        yield context
    assert not faults


@pytest.fixture
def scripted():
    with serving_script() as served:
        yield served


@pytest.fixture
def model(scripted):
    return scripted.model


@pytest.fixture
def page(context, scripted):
    page = context.new_page()
    page.goto(scripted.url)
    expect(page.locator("#model")).to_have_text("the/model")
    return page
