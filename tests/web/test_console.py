"""The console in headless Chromium."""

import csv
import re
from contextlib import ExitStack, contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import until
from tests.web.support import MARKUP, READ, WRITE, running_site

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser(program):
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.fixture(scope="module")
def site(new_settings, models, orders):
    with running_site(new_settings(), models) as site:
        site.send_events("orders", orders)
        yield site


@contextmanager
def visiting(browser, site, width=1280):
    """Fails if a page throws, breaks its security policy, runs injected markup or asks another server for anything."""
    with browser.new_context(base_url=site.url, viewport={"width": width, "height": 900}) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on(
            "request", lambda request: request.url.startswith((f"{site.url}/", "data:")) or faults.append(request.url)
        )
        page.on("request", lambda request: request.url.endswith("/x") and faults.append("markup was run"))
        yield page
        assert faults == []


def test_an_incident_opens_is_acknowledged_by_keyboard_and_resolves(browser, site, crash):
    with visiting(browser, site) as page:
        page.goto("/traffic")
        expect(page.get_by_role("heading", name="No readings yet")).to_be_visible()

        site.send_events("traffic", crash.onset)
        card = page.get_by_role("article")
        expect(card).to_contain_text("New incident")
        expect(card.get_by_role("heading")).to_contain_text(f"M1{MARKUP}")
        expect(card).to_contain_text(f"{crash.sensor_id} (M1{MARKUP}")
        expect(page).to_have_title(re.compile(r"^\(1\)"))
        expect(page.locator(".chart .hm image")).to_be_attached()

        card.get_by_role("button", name="Acknowledge").press("Enter")
        expect(card).to_contain_text("Incident, acknowledged")
        expect(card.get_by_role("button", name="Acknowledged")).to_be_focused()
        page.keyboard.press("Tab")
        page.keyboard.press("Space")
        expect(card.get_by_role("button", name="Real")).to_have_attribute("aria-pressed", "true")

        site.send_events("traffic", crash.recovery)
        expect(page.get_by_role("heading", name="No open incidents")).to_be_visible()
        expect(page.locator("#ended")).to_contain_text("is over after")
        with page.expect_download() as download:
            page.get_by_role("link", name="Export those marked real").click()
        assert [row["sensor_id"] for row in rows_of(download)] == [crash.sensor_id]

        page.locator("#ended").get_by_role("link", name=crash.sensor_id).click()
        expect(page.get_by_role("heading", level=1)).to_have_text(f"Sensor {crash.sensor_id}")
        page.locator(".chart .point").first.hover(force=True)
        expect(page.locator(".hovertext").first).to_contain_text(MARKUP)
        page.get_by_role("button", name="Mute for an hour").click()
        expect(page.locator("#figures")).to_contain_text("Muted")


def test_a_customer_from_the_list_to_the_export_to_erasure(browser, site):
    until(lambda: site.read("/v1/customers")["next"])
    with visiting(browser, site) as page:
        page.goto("/customers")
        page.get_by_label("Customer id").fill("half typed")
        expect(page.locator("#forecast .chart .scatterlayer")).to_be_attached()  # it came with a live update
        expect(page.get_by_label("Customer id")).to_have_value("half typed")

        first = site.read("/v1/customers")["customers"][0]
        row = page.locator("#list tbody tr").first
        expect(row.get_by_role("link")).to_have_text(first["customer_id"])
        expect(row).to_contain_text(first["reasons"])
        with page.expect_download() as download:
            page.get_by_role("link", name="Export CSV").click()
        exported = rows_of(download)[0]
        assert (exported["customer_id"], exported["reasons"]) == (f"'{first['customer_id']}", first["reasons"])

        row.get_by_role("link").click()
        expect(page.get_by_role("heading", level=1)).to_have_text(f"Customer {first['customer_id']}")
        expect(page.locator("#figures")).to_contain_text(f"{first['net_spend']:,.2f}")
        page.once("dialog", lambda question: question.accept())
        page.get_by_role("button", name="Erase").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("Customers")
        expect(page.locator("#list")).not_to_contain_text(first["customer_id"])


def test_every_page_fits_a_phone_and_shows_reasons_as_text(browser, site, crash):
    site.post("/v1/events/orders", json={"timestamp": 1.7e9, "amount": 1, "type": MARKUP})
    until(lambda: "neither purchase nor refund" in site.get("/system").text)
    ids = {
        "sensor": crash.sensor_id,
        "road": f"M1{MARKUP}",
        "customer": site.read("/v1/customers")["customers"][0]["customer_id"],
    }
    pages = {
        **{path: {} for path in ("/traffic", "/traffic/roads", "/traffic/sensors", "/customers", "/customers/list")},
        **{"/traffic/road": {"name": ids["road"]}, "/traffic/sensor": {"id": ids["sensor"]}},
        **{"/customers/one": {"id": ids["customer"]}, "/alerts": {"entity": MARKUP}, "/docs": {}, "/system": {}},
    }
    with visiting(browser, site, width=360) as page:
        for path, query in pages.items():
            assert page.goto(str(site.build_request("GET", path, params=query).url)).ok
            assert page.evaluate("() => document.documentElement.scrollWidth") <= 360, path
        expect(page.locator("#rejects")).to_contain_text("<img src=x onerror=alert(1)>")


def test_signing_in_and_a_server_that_goes_away(browser, new_settings):
    with ExitStack() as server:
        locked = server.enter_context(running_site(new_settings(read_token=READ, write_token=WRITE)))
        with visiting(browser, locked) as page:
            page.goto("/system")
            page.get_by_label("Read token").fill(WRITE)
            page.keyboard.press("Enter")
            expect(page.get_by_role("alert").filter(has_text="not the read token")).to_be_visible()
            page.get_by_label("Read token").fill(READ)
            page.keyboard.press("Enter")
            expect(page.get_by_role("heading", level=1)).to_have_text("System")
            expect(page.locator("#pulse")).to_have_text("Live")

            server.close()
            expect(page.locator("#offline")).to_contain_text("Out of date")
            expect(page.locator("#pulse")).to_have_text("Stale")


def rows_of(download):
    with open(download.value.path(), newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
