"""The operator page in Chromium. Most tests share one page, because loading its charts is slow."""

import csv
import io
import re
import signal

import pytest
from playwright.sync_api import expect
from pypdf import PdfReader

from midwatch.engine.advisories.message import AdvisoryMessage
from support.console_harness import SECRETS, START_SECONDS, ConsoleHarness, submit_form
from support.harness import DaemonHarness, wait_until


@pytest.fixture(scope="module")
def shared_page(console, browser):
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page, errors, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(f"{console.url}/#token={SECRETS['flight']}&view=shelves")
        expect(page.locator("#user")).to_have_text("flight")
        assert "token" not in page.url
        yield page
    assert not errors
    assert all(url.removeprefix("blob:").startswith(console.url) for url in urls)


@pytest.fixture
def open_view(console, shared_page):
    def open_fragment(fragment):
        shared_page.goto(f"{console.url}/#{fragment}")
        return shared_page

    yield open_fragment
    shared_page.unroute_all(behavior="ignoreErrors")
    shared_page.keyboard.press("Escape")


@pytest.fixture(scope="module")
def flood(console):
    """The source of 208 episodes in one incident, which `volts_aocs_first` began."""
    source = console.open_episodes({"volts_aocs_first": 20})[0]["source"]
    values = {f"volts_eps_{index}": 20 for index in range(200)}
    values |= {f"volts_aocs_{index}": 20 for index in range(6)}
    console.harness.send(source, START_SECONDS + 5, temp=99, **values)
    wait_until(lambda: console.get(f"episodes?source={source}&limit=0")["active_count"] == 208)
    return source


def locate_row(page, episode):
    return page.locator(f'[id="episode:{episode["episode_id"]}"]')


def fill_dialog(page, button_name, **fields):
    page.get_by_role("button", name=button_name, exact=True).click()
    for label, text in fields.items():
        page.locator("dialog").get_by_label(label).fill(text)
    page.locator("dialog .primary").click()
    expect(page.locator("dialog form")).to_be_hidden()


def test_a_flood_is_grouped_and_every_episode_is_reachable(open_view, flood):
    page = open_view(f"source={flood}")
    heading = page.locator(".group .heading")
    for text in ("207 CRITICAL", "1 WATCH", "208 unanswered", "First to alarm: volts_aocs_first,"):
        expect(heading).to_contain_text(text)
    page.get_by_label("Group by").select_option("subsystem")
    expect(heading.locator("b")).to_have_count(2)
    expect(page.get_by_role("group", name=f"{flood} · AOCS")).to_contain_text("7 CRITICAL")
    page.get_by_label("Group by").select_option("")
    page.get_by_role("link", name="list all 208").click()
    channels = []
    for expected in ("1 to 100 of 208", "101 to 200 of 208", "201 to 208 of 208"):
        if channels:
            page.get_by_role("link", name="Next").click()
        expect(page.locator("#toolbar .pager")).to_contain_text(expected)
        channels += page.locator("#active .episode b").all_inner_texts()
    assert len(set(channels)) == 208

    page.get_by_label("Subsystem").fill("AOCS")
    expect(page.locator("#toolbar")).to_contain_text("7 active")
    page.locator(".tile", has_text="● WATCH").click()
    expect(page.get_by_label("Severity")).to_have_value("WATCH")
    expect(page.locator("#active .badge", has_text="WATCH").first).to_be_visible()
    expect(page.locator("#active .badge", has_text="CRITICAL")).to_have_count(0)


def test_a_bulk_acknowledgement_covers_only_what_was_selected(console, open_view, flood):
    page = open_view(f"source={flood}")
    page.get_by_label(f"Select all of {flood} incident").check()
    page.reload()
    expect(page.locator("#toolbar")).to_contain_text("208 selected")
    console.harness.send(flood, START_SECONDS + 10, volts_eps_0=0, volts_new=0, temp=20)
    expect(page.locator("#toolbar")).to_contain_text("209 active")
    expect(page.get_by_text("notified again since you selected it")).to_have_count(1)
    fill_dialog(page, "Acknowledge selected", Why="=bus fault")
    expect(page.locator("dialog")).to_contain_text("1 episode left unchanged")
    page.get_by_role("button", name="Close").click()
    unanswered = console.get(f"episodes?source={flood}&status=unanswered")["active"]
    assert {episode["channel"] for episode in unanswered} == {"volts_eps_0", "volts_new"}
    expect(page.locator(".heading")).to_contain_text("2 unanswered · 208 in alarm")
    expect(page.locator("#active .episode", has_text="acknowledged").first).to_contain_text(
        "in alarm"
    )
    page.get_by_label("State").select_option("normal")
    expect(page.locator("#active .episode")).to_have_text([re.compile("temp.*back to normal")])

    page.get_by_label("State").select_option("unanswered")
    expect(page.locator("#toolbar")).to_contain_text("2 active")
    page.get_by_label("Select every matching episode").check()
    fill_dialog(page, "Shelve selected", **{"For how long": "2h"})
    expect(page.locator("#active")).to_have_text("No active episode matches the filters.")

    page = open_view(f"view=log&source={flood}&text=bus+fault")
    expect(page.locator(".pager").first).to_contain_text("1 to 100 of 207 actions")
    with page.expect_download() as download:
        page.get_by_role("button", name="Export CSV").click()
    rows = list(csv.DictReader(io.StringIO(download.value.path().read_text("utf-8-sig"))))
    assert [(row["who"], row["why"]) for row in rows] == [("flight", "'=bus fault")] * 207
    page.get_by_label("Channel").fill("volts_aocs_first")
    expect(page.locator("tbody tr")).to_have_text([re.compile("flight.*volts_aocs_first.*24")])


def test_ten_thousand_episodes_render_one_page_and_are_all_selected(open_view, flood):
    def multiply_rows(route):
        active = route.fetch().json()
        if active.get("rows"):
            active["rows"] = [[f"{index:016x}", *active["rows"][0][1:]] for index in range(10_000)]
        route.fulfill(json=active)

    page = open_view("view=shelves")
    page.route("**/api/active?source=*", multiply_rows)
    open_view(f"source={flood}&group=none")
    page.get_by_label("Select every matching episode").check()
    page.get_by_role("link", name="Last").click()
    expect(page.locator(".pager")).to_contain_text("9,901 to 10,000 of 10,000")
    expect(page.locator("#active .row :checked")).to_have_count(100)
    page.get_by_role("button", name="Acknowledge selected").click()
    expect(page.locator("dialog")).to_contain_text("10,000 episodes")


def test_history_is_searched_paged_and_kept_in_the_url(open_view, flood):
    page = open_view("view=history")
    page.get_by_label("Source").select_option(flood)
    page.get_by_label("Subsystem").fill("EPS")
    expect(page.locator("main h2")).to_have_text("200 matching episodes")
    page.get_by_role("link", name="Next").first.click()
    expect(page.locator(".pager").first).to_contain_text("101 to 200 of 200")
    assert f"source={flood}&subsystem=EPS&offset=100" in page.url
    page.get_by_label("Subsystem").fill("")
    page.get_by_label("To, UTC").fill("2020-09-13 12:26:42")
    page.keyboard.press("Enter")
    expect(page.locator("tbody a")).to_have_text(["volts_aocs_first"])
    page.get_by_label("To, UTC").fill("noon")
    page.keyboard.press("Enter")
    expect(page.locator("section")).to_have_text(re.compile("^▲ Could not load.*is not a time"))


def test_the_selection_stays_when_a_worse_episode_arrives(console, open_view):
    episode = console.open_episode("temp", 95)
    page = open_view(f"source={episode['source']}")
    expect(page.locator("#detail")).to_contain_text(episode["summary"])
    expect(page.locator("#clock")).to_contain_text("Live")
    assert f"episode={episode['episode_id']}" in page.url
    locate_row(page, episode).focus()
    console.harness.send(episode["source"], START_SECONDS + 1860, volts=0)
    expect(page.locator("#active .episode").first).to_contain_text("CRITICAL")
    expect(locate_row(page, episode)).to_be_focused()
    expect(page.locator("#detail h2")).to_contain_text("temp")

    page.keyboard.press("s")
    console.harness.send(episode["source"], START_SECONDS + 1920, temp=900)
    console.wait_until_published(episode, notification=2)
    page.locator("dialog .primary").click()
    expect(page.locator("dialog")).to_contain_text("at notification 2, not 1")
    page.keyboard.press("Escape")
    page.keyboard.press("k")
    expect(page.locator("#detail h2")).to_contain_text("volts")


def test_any_channel_is_plotted_with_limits_episodes_gaps_and_states(console, open_view):
    source = console.open_episode()["source"]
    for minute, mode in [(120, "SAFE"), (121, "SCIENCE")]:
        console.harness.send(source, START_SECONDS + 60 * minute, volts=28, mode=mode)
    wait_until(lambda: console.get(f"status?source={source}")["sources"][0]["channel_count"] == 3)
    page = open_view(f"view=plot&source={source}")
    for channel in ("volts", "mode"):
        page.locator(f'[id="channel:{channel}"]').click()
        expect(page.locator("figure b").last).to_have_text(channel)
    volts, mode = page.locator("figure").all()
    expect(page.locator(".chart-key")).to_have_text(["CRITICAL episode", "CRITICAL limit"])
    expect(volts.locator(".js-line")).to_have_count(2)
    expect(mode.locator(".ytick")).to_have_text(["SAFE", "SCIENCE"])
    page.get_by_role("link", name="All", exact=True).click()
    expect(page.locator("#chart")).to_have_attribute(
        "data-range", re.compile(f"^{START_SECONDS}000 ")
    )
    area = volts.locator(".nsewdrag").bounding_box()
    page.mouse.move(area["x"] + 5, area["y"] + 20)
    page.mouse.down()
    page.mouse.move(area["x"] + area["width"] / 8, area["y"] + 20, steps=2)
    page.mouse.up()
    expect(page.get_by_label("To, UTC")).to_have_value(re.compile("2020-09-13T12:4"))
    expect(mode).to_contain_text("No samples in this interval")


def test_similar_events_and_the_shift_report_are_one_click_away(console, open_view):
    episode = console.open_episode()
    page = open_view(f"episode={episode['episode_id']}")
    page.get_by_role("link", name="Similar events").click()
    expect(page.locator("#similar h2")).to_have_text(f"Similar to {episode['source']} · volts")
    expect(page.locator("#similar figure").first).to_contain_text("Query")
    with page.expect_download() as download:
        page.get_by_role("button", name="Shift report").click()
    assert download.value.suggested_filename.endswith(".html")
    assert episode["source"] in download.value.path().read_text()


def test_an_advisory_is_charted_and_answered_as_it_was_seen(open_view):
    """The daemon needs weeks of telemetry to raise one, so its responses are supplied here."""
    days = [f"2030-01-0{day}T00:00:00Z" for day in (1, 2, 3)]
    advisory = dict.fromkeys(AdvisoryMessage.__struct_fields__) | {
        "advisory_id": "a1",
        "source": "K7",
        "channel": "tank",
        "channels": ["tank"],
        "kind": "level",
        "summary": "tank is falling.",
        "start": days[0],
        "detected_at": days[1],
        "updated_at": days[2],
        "notification": 3,
    }
    series = {
        "time": days,
        "value": [20, 19, 18],
        "expected": [20, -90, 20],
        "value_range": [18, 20],
    }
    response = {"open": [advisory], "recent": [], "advisory": advisory, "series": series}
    page = open_view("view=shelves")
    page.route(re.compile("/api/advisories"), lambda route: route.fulfill(json=response))
    page.get_by_role("link", name="Advisories").click()
    expect(page.locator(".summary")).to_have_text("tank is falling.")
    expect(page.locator(".js-line")).to_have_count(2)
    assert page.evaluate("document.querySelector('.chart-canvas').layout.yaxis.range[0]") > 17
    with page.expect_request("**/api/advisories/a1/accept") as request:
        fill_dialog(page, "Accept as normal", Why="venting")
    assert request.value.post_data_json == {"notification": 3, "why": "venting"}


def test_print_has_the_whole_list_and_a_light_chart_that_fits(open_view, flood):
    page = open_view(f"source={flood}&group=none")
    expect(page.locator("#detail .chart-legend")).to_contain_text("quoted reading")
    channels = page.locator("#active .episode b").all_inner_texts()
    page.evaluate(
        """addEventListener("beforeprint", () => {
          const { width, plot_bgcolor } = document.querySelector(".chart-canvas").layout;
          globalThis.printedLayout = [width, plot_bgcolor];
        })"""
    )
    pages = PdfReader(io.BytesIO(page.pdf(format="A4"))).pages
    text = " ".join(" ".join(sheet.extract_text() for sheet in pages).split())
    assert len(channels) == 100
    for expected in (*channels, "1 to 100 of", "CRITICAL limit", "Sep 13, 2020"):
        assert expected in text
    assert "Acknowledge selected" not in text
    assert page.evaluate("printedLayout") == [660, "#f7f9fb"]


def test_a_window_has_no_default_scope_and_shows_in_the_header(console, open_view):
    episode = console.open_episode()
    page = open_view("view=sources")
    page.get_by_role("link", name=episode["source"]).wait_for()
    open_view("view=shelves")
    page.get_by_role("button", name="Plan a window").click()
    expect(page.locator("dialog :is(select, textarea):invalid")).to_have_count(2)
    page.get_by_label("Source").select_option(episode["source"])
    page.get_by_label("Channels or patterns").fill("volt*")
    page.get_by_label("Why").fill("battery test")
    page.keyboard.press("Enter")
    console.wait_until_published(episode, shelved=True)
    expect(page.locator("#windows")).to_contain_text(f"{episode['source']} shelves volt* until")
    page.get_by_role("row", name=episode["source"]).get_by_role("button").click()
    page.locator("dialog .primary").click()
    expect(page.locator("#windows")).not_to_contain_text(episode["source"])

    open_view(f"source={episode['source']}")
    fill_dialog(page, "Shelve")
    console.wait_until_published(episode, shelved=True)
    fill_dialog(page, "Unshelve")
    console.wait_until_published(episode, shelved=False)


def test_limits_count_as_watching_and_the_warm_up_is_estimated(console, open_view):
    source = console.open_episode()["source"]
    row = open_view("view=sources").get_by_role("row", name=source).last
    expect(row.locator("[data-label=Watched]")).to_contain_text("1 by limits only")
    expect(row.locator("[data-label='Not watched']")).to_have_text("1 excluded")
    expect(row).to_contain_text(re.compile(r"about 1\.\d h of telemetry left"))


@pytest.mark.parametrize(
    ("view", "path"),
    [
        ("episodes", "active"),
        ("history", "episodes"),
        ("log", "audit"),
        ("shelves", "shelves"),
        ("plot&source=K7&plot=volts", "telemetry"),
    ],
)
def test_a_failed_load_is_not_shown_as_an_empty_list(open_view, view, path):
    page = open_view("view=sources")
    page.route(f"**/api/{path}?*", lambda route: route.fulfill(status=500, json={"error": "EIO"}))
    open_view(f"view={view}")
    expect(page.locator(".failure", has_text="EIO")).to_be_visible()
    expect(page.locator("main")).not_to_contain_text(
        re.compile("No \\w+ (matches|is active)|Nothing is shelved")
    )
    if path == "active":
        expect(page.locator(".tile b").first).to_have_text("?")


@pytest.mark.parametrize(
    ("kind", "changes", "clock", "label"),
    [
        ("intake", {}, "No telemetry", "Telemetry intake"),
        ("disk", {"healthy": False}, "Not monitoring", "Disk"),
        ("delivery", {"behind": 60}, "Catching up", "Alarm delivery"),
        ("coverage", {"now": "2100-01-01T00:00:00Z"}, "Waiting", "Not monitored"),
    ],
)
def test_the_header_names_problems_and_is_not_live(open_view, flood, kind, changes, clock, label):
    def add_problem(route):
        status = route.fetch().json()
        problems = [{"kind": kind, "text": "stopped", "since": status["now"]}]
        route.fulfill(json=status | changes | {"problems": problems})

    page = open_view("view=shelves")
    page.route("**/api/status?*", add_problem)
    expect(page.locator("#banner")).to_contain_text(f"{label}: stopped")
    expect(page.locator("#clock")).to_have_text(re.compile(f"^{clock}"))


def test_names_stay_text_in_every_view(console, open_view):
    markup = "<img src=x onerror=alert(1)>\"'&"
    episode = console.open_episode(f"volts{markup}", source=markup)
    console.post_action(
        f"episodes/{episode['episode_id']}/shelve", who=markup, why=markup, duration="1h"
    )
    console.harness.peer.publish("telemetry/bad", "<img src=y>{")
    page = open_view(f"episode={episode['episode_id']}")
    for link, selector, expected_text in [
        (None, "figure", f"volts{markup}"),
        ("Plot with other channels", "#plots figure", f"volts{markup}"),
        ("Log", ".search", markup),
        ("Shelves", "#shelves", markup),
        ("Sources", "#sources", "<img src=y>"),
        (markup, "#source", "stated-limits"),
    ]:
        if link:
            page.get_by_role("link", name=link, exact=True).click()
        expect(page.locator(selector).first).to_contain_text(expected_text)
        assert page.locator("main img").count() == 0
    page.get_by_label("Find a channel").press_sequentially("spa")
    expect(page.locator("main")).not_to_contain_text("stated-limits")
    expect(page.get_by_label("Find a channel")).to_have_value("spa")


def test_signing_in_as_a_viewer_and_with_the_shared_token_by_keyboard(console, page):
    (episode,) = console.open_episodes({"volts": 1})
    page.goto(f"http://rebound.test:{console.port}/#source={episode['source']}")
    expect(page.locator("#banner")).to_contain_text("SIGNED OUT")
    expect(page.locator("main")).to_be_empty()
    page.get_by_role("button", name="Sign in").click()
    submit_form(page, SECRETS["guest"])
    expect(page.locator("#user")).to_have_text("guest (viewer)")
    expect(page.locator("#detail")).to_contain_text(episode["summary"])
    expect(page.locator("main :is(button, [type=checkbox])")).to_have_count(0)
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("main")).to_be_empty()

    page.goto(f"{console.url}/#source={episode['source']}")
    page.get_by_role("button", name="Acknowledge", exact=True).wait_for()
    page.keyboard.press("a")
    submit_form(page, "not-the-token", "Flight", "seen")
    expect(page.locator("dialog")).to_contain_text("not this daemon's token")
    page.get_by_label("Token").fill(console.token)
    page.keyboard.press("Enter")
    expect(page.locator("#episode-actions")).to_contain_text("Flight (as typed)")


def test_banner_shows_a_suspended_disconnected_or_killed_daemon(tmp_path, page):
    banner = page.locator("#banner")
    with DaemonHarness(tmp_path, detector="limits") as harness:
        page.goto(ConsoleHarness(harness).url)
        expect(page.locator("main")).to_contain_text("No telemetry has arrived yet")
        expect(page.locator("#clock")).not_to_contain_text("Live")
        harness.send("K7", START_SECONDS, volts=28)
        expect(page.locator("main")).to_contain_text("No episode is active")

        harness.daemon.process.send_signal(signal.SIGSTOP)
        expect(banner).to_contain_text("NO CONTACT")
        assert page.title().startswith("NO CONTACT")
        harness.daemon.process.send_signal(signal.SIGCONT)
        expect(banner).to_be_empty()

        harness.broker.kill_process()
        expect(banner).to_contain_text("IS NOT MONITORING")
        assert ConsoleHarness(harness).run_command("status").exit_code == 1
        harness.daemon.kill_process()
        expect(banner).to_contain_text("NO CONTACT")
