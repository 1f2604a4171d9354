"""The fleet page, in headless Chromium, on the real service."""

import pytest
from playwright.sync_api import expect, sync_playwright

from baton_client import Robot
from tests.samples import eventually, observation, plain_client, program

MARKUP = '<img src=x onerror="alert(1)"><b>&amp;'
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
expect.set_options(timeout=15_000)


@pytest.fixture(scope="module")
def browser():
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program("chromium"), args=QUIET) as chromium,
    ):
        yield chromium


@pytest.fixture
def page(browser, service):
    with browser.new_context(base_url=service.settings.url) as context:
        opened, faults = context.new_page(), []
        opened.on("pageerror", faults.append)
        opened.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        opened.on("request", lambda asked: asked.url.startswith(service.settings.url) or faults.append(asked.url))
        yield opened
    assert not faults


def choose(page, service, robot, token=None):
    page.goto(f"/ui#token={token or service.settings.admin_token}")
    page.get_by_label("Find robots").fill(robot)
    page.get_by_role("button", name=robot, exact=True).click()
    expect(page.locator("#robot-id")).to_have_text(robot)


def test_it_shows_nothing_without_a_token_and_a_reader_changes_nothing(page, service, enrol):
    robot, _ = enrol()
    page.goto("/ui")
    page.get_by_label("token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("That token was refused.")).to_be_visible()
    assert robot not in page.content()
    page.get_by_label("token").fill(f" {service.settings.read_token} ")
    page.keyboard.press("Enter")
    expect(page.get_by_text("of capacity in use")).to_be_visible()
    page.get_by_label("Find robots").fill(robot)
    page.get_by_role("button", name=robot, exact=True).click()
    page.get_by_role("button", name="Pause", exact=True).click()
    expect(page.locator("#saved")).to_contain_text("expected the admin token, got the read-only one")


def test_an_edit_and_a_pause_reach_the_robot(page, service, admin, enrol):
    name, key = enrol(priority=3)
    with Robot(service.settings.url, key) as robot:
        choose(page, service, name)
        assert "token" not in page.url
        page.get_by_label("Local fraction").fill("0.5")
        page.get_by_label("Calls a minute").fill("90")
        page.wait_for_timeout(1500)  # a refresh must not undo the typing
        page.get_by_role("button", name="Save").click()
        eventually(lambda: (robot.schedule.local_fraction, robot.schedule.calls_per_minute) == (0.5, 90))
        assert admin.get(f"/robots/{name}").json()["schedule_from"].keys() == {
            "priority",
            "local_fraction",
            "calls_per_minute",
        }
        expect(page.locator("#facts")).to_contain_text("10 of 10")

        page.get_by_label("Ceiling in overload").fill("0.25")
        page.get_by_role("button", name="Save").click()
        expect(page.locator("#saved")).to_contain_text("expected at most max_local_fraction")
        admin.patch(f"/robots/{name}/schedule", json={"priority": 9}).raise_for_status()
        page.get_by_label("Ceiling in overload").fill("0.75")
        page.get_by_role("button", name="Save").click()
        expect(page.locator("#saved")).to_contain_text("has changed since")
        page.get_by_role("button", name="Discard").click()
        expect(page.get_by_label("Priority")).to_have_value("9")

        for button, paused in (("Pause", True), ("Resume", False)):
            page.get_by_role("button", name=button, exact=True).click()
            eventually(lambda paused=paused: robot.schedule.paused == paused)
        expect(page.locator("#saved")).to_contain_text("Resumed")


def test_it_follows_a_robot_live_and_markup_stays_text(page, service, admin, enrol):
    name, key = enrol()
    admin.patch(f"/robots/{name}", json={"label": MARKUP}).raise_for_status()
    choose(page, service, name)
    row = page.locator("#rows tr.chosen")
    expect(row).to_contain_text("Offline")
    with plain_client(service.settings.url, key) as robot:
        robot.infer(
            observation(prompt=MARKUP, baton={"local_risks": [0.25, 0.5], "risk": 1, "ticks": 9, "starved_ticks": 9})
        )
        expect(row).to_contain_text("Starving")
        expect(page.locator("#timeline rect")).to_have_class(["local", "local", "remote"])
        assert [bar.get_attribute("height") for bar in page.locator("#timeline rect").all()] == ["21", "42", "84"]
        robot.infer(observation(prompt=MARKUP, baton={"local_risks": [1] * 60, "ticks": 500}))
        expect(row).to_contain_text("High risk")
    assert row.inner_text().count(MARKUP) == page.locator("#robot-about").inner_text().count(MARKUP) == 2
    assert page.locator("main img, main b").count() == 0


def test_among_a_thousand_robots_the_starving_one_comes_first(page, service, admin):
    names = [f"many-{number:03}" for number in range(1000)]
    keys = admin.post("/site", json={"robots": dict.fromkeys(names)}, timeout=60).json()["keys"]
    try:
        with plain_client(service.settings.url, keys["many-777"]) as robot:
            robot.infer(observation(baton={"starved_ticks": 300}))
            page.goto(f"/ui#token={service.settings.admin_token}")
            page.get_by_label("Find robots").fill("many-")
            expect(page.locator("#rows tr").first).to_contain_text("many-777")
            assert (page.locator("#tiles i").count(), page.locator("#rows tr").count()) == (1000, 100)
            page.locator("#tiles .starving").click()
            expect(page.locator("#robot-id")).to_have_text("many-777")
    finally:
        admin.post("/site", json={"remove": names}, timeout=60).raise_for_status()
    expect(page.locator("#robot")).to_be_hidden()
