from urllib.parse import urlencode

from playwright.sync_api import expect

from support.console_harness import PROJECT_ROOT, START_SECONDS


def open_faults(page, origin, console):
    assert (PROJECT_ROOT / ".tools/node_modules/openmct").is_dir(), "`make test` installs Open MCT"
    query = urlencode({"url": console.url, "token": console.token})
    view = "#/browse/faults.taxonomy:faultManagement.view"
    page.goto(f"{origin}/support/openmct.html?{query}{view}")


def choose_fault_action(page, fault, action):
    fault.get_by_label("Disposition Actions").click()
    page.get_by_role("menuitem", name=action, exact=True).click()


def test_an_episode_is_seen_acknowledged_and_shelved_in_open_mct(console, page):
    open_faults(page, console.trusted_origin, console)
    page.locator(".c-faults-list-view").wait_for()
    episode = console.open_episode()
    fault = page.get_by_role("listitem").filter(has_text=episode["source"])
    expect(fault.get_by_label("Trip Value")).to_have_text("19 V")
    expect(fault.get_by_label("Severity: CRITICAL")).to_be_visible()

    choose_fault_action(page, fault, "Acknowledge")
    page.locator(".c-form textarea").fill("seen in Open MCT")
    page.get_by_label("Save").click()
    console.wait_until_published(episode, acknowledged=True)
    expect(fault).to_contain_class("is-acknowledged")
    assert console.get_actions(episode)[0]["why"] == "seen in Open MCT"

    choose_fault_action(page, fault, "Shelve")
    page.get_by_label("Save").click()
    console.wait_until_published(episode, shelved=True)
    expect(fault).to_have_count(0)
    page.locator(".c-faults-list-view select").first.select_option(label="Shelved")
    choose_fault_action(page, fault, "Unshelve")
    console.wait_until_published(episode, shelved=False)

    page.locator(".c-faults-list-view select").first.select_option(label="Standard View")
    expect(fault).to_have_count(1)
    console.harness.peer.publish_all(
        (
            f"telemetry/{episode['source']}",
            {"time": START_SECONDS + 60 * index, "values": {"volts": 28}},
        )
        for index in range(31, 420)
    )
    expect(fault).to_have_count(0)


def test_unreachable_daemon_is_shown_as_a_fault(console, page):
    open_faults(page, console.untrusted_origin, console)
    expect(page.get_by_label("Fault name", exact=True)).to_have_text("No contact with Midwatch")
