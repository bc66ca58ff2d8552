"""The report in a real browser. A page loads slowly, so each report serves several tests."""

import csv
import re
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect
from pypdf import PdfReader

from support.harness import TIMEOUT_SECONDS
from support.labelled_archive import (
    EXCURSIONS,
    START,
    get_day_start,
    run_command,
    run_evaluate,
    write_labelled_archive,
)

MARKUP_SOURCE = "=1+1</script><b id=stray>"
MARKUP_CHANNEL = '<!--<script>{{ "volts", °C }}'
LONG_STATE = "PAYLOAD_SCIENCE_HIGH_RATE_DOWNLINK_ENABLED"
EXTRA_CHANNELS = [f"aux{number:02}" for number in range(13)]


def open_report(browser, directory, *arguments):
    page, errors = browser.new_page(offline=True), []
    page.set_default_timeout(TIMEOUT_SECONDS * 1000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: request.url.startswith("file:") or errors.append(request))
    run_command("evaluate", *arguments, "--report", directory / "report.html")
    page.goto((directory / "report.html").as_uri())
    yield page
    page.close()
    assert errors == []


@pytest.fixture(scope="module")
def labelled_page(browser, tmp_path_factory):
    """Adds the source K9, with two events that change `aux11` most and `aux04` next."""
    directory = tmp_path_factory.mktemp("labelled")
    archive, _, labels = write_labelled_archive(directory)
    time = pd.date_range(START, periods=72, freq="h")
    values = pd.DataFrame(dict.fromkeys(EXTRA_CHANNELS, np.arange(72.0) % 2), index=time)
    values.iloc[[10, 11, 20, 21], [11, 4]] += [0.2, 0.1]
    table = values.melt(var_name="channel", ignore_index=False).reset_index(names="time")
    pd.concat([pd.read_parquet(archive), table.assign(source="K9")]).to_parquet(
        archive, index=False
    )
    events = [{"id": "wide", "channel": ",".join(EXTRA_CHANNELS[1:])}, {"id": "unnamed"}]
    events = pd.DataFrame(events).assign(source="K9", start=time[[10, 20]], end=time[[11, 21]])
    pd.concat([pd.read_csv(labels), events]).to_csv(labels, index=False)
    detectors = ("--detector", "limits", "--detector", "limits:margin=2")
    yield from open_report(browser, directory, archive, "--labels", labels, *detectors)


@pytest.fixture(scope="module")
def unlabelled_archive(tmp_path_factory):
    """The source 007 is heard for an hour each day, and has a state with a long name."""
    directory = tmp_path_factory.mktemp("unlabelled")
    names = {"K7": MARKUP_SOURCE, "K8": "007", "volts": MARKUP_CHANNEL}
    archive, *_ = write_labelled_archive(directory, [*EXCURSIONS[:5], EXCURSIONS[7]], names)
    table = pd.read_parquet(archive)
    table = table[(table.source != "007") | (table.time.dt.hour == 0)]
    states = table[table.source == "007"].drop_duplicates("time").assign(channel="mode")
    states["value"] = np.where(states.time.dt.minute < 30, "SAFE", LONG_STATE)
    pd.concat([table, states]).to_csv(directory / "fleet.csv", index=False)
    return directory / "fleet.csv"


@pytest.fixture(scope="module")
def unlabelled_page(browser, unlabelled_archive):
    arguments = (unlabelled_archive, "--detector", "limits")
    yield from open_report(browser, unlabelled_archive.parent, *arguments)


def select_cases(page, row="limits", source="All", kind=""):
    page.select_option("#row", label=row)
    page.select_option("#source", label=source)
    page.select_option("#kind", kind)


def get_case_range(page):
    return [float(time) for time in page.get_attribute("#case-plots", "data-range").split()]


def test_report_states_its_inputs_and_agrees_with_its_list(labelled_page):
    page = labelled_page
    assert re.fullmatch(
        r"Midwatch backtest of K7, K8, K9 in labelled\d+/fleet.parquet, 20[\d :-]+ UTC",
        page.title(),
    )
    for text in ("/labels.csv", "margin: '2'", "K9: 936 samples"):
        expect(page.locator("#about")).to_contain_text(text)
    expect(page.locator("#verdict")).to_contain_text("Best by F0.5: limits:margin=2")
    baseline = page.locator("#comparison tbody tr").first
    assert baseline.inner_text().split()[:5] == ["limits", "(baseline)", "4", "3", "2"]
    select_cases(page)
    expected_options = {"Caught anomaly (4)", "Missed anomaly (3)", "False alarm (2)"}
    assert expected_options <= set(page.locator("#kind option").all_inner_texts())
    recommended = page.locator("#recommendation tbody tr").first.inner_text().split()
    assert recommended[2:4] == ["4", "0"]
    for section in ("#sweep", "#cumulative", "#thresholds"):
        expect(page.locator(f"{section} .js-line").first).to_be_attached()


def test_dragging_zooms_to_the_samples(labelled_page):
    page = labelled_page
    select_cases(page, source="K7", kind="missed")
    expect(page.locator("#case-title")).to_contain_text("Missed anomaly: K7, 2030-01-10 00:00:00")
    start, end = get_case_range(page)
    plot = page.locator("#case-plots .nsewdrag").first
    plot.scroll_into_view_if_needed()
    area = plot.bounding_box()
    centre, y = area["x"] + area["width"] / 2, area["y"] + 30
    page.mouse.move(centre - 20, y)
    page.mouse.down()
    page.mouse.move(centre + 20, y, steps=2)
    page.mouse.up()
    expect(page.locator("#case-plots")).not_to_have_attribute(
        "data-range", f"{start:.0f} {end:.0f}"
    )
    zoomed_start, zoomed_end = get_case_range(page)
    assert zoomed_end - zoomed_start < (end - start) / 10
    page.mouse.move(centre, y)
    expect(page.locator("#case-plots output").first).to_have_text("3.5")
    page.click("#zoom-reset")
    assert get_case_range(page) == [start, end]


@pytest.mark.parametrize(
    ("index", "remark", "count"), [(0, "3 of 12 channels", 12), (1, "names no channel", 13)]
)
def test_event_shows_most_changed_channels_first_and_reaches_all(
    labelled_page, index, remark, count
):
    page = labelled_page
    select_cases(page, source="K9")
    page.locator("#cases button").nth(index).click()
    expect(page.locator("#channel-status")).to_contain_text(remark)
    titles = page.locator("#case-plots figcaption b")
    assert titles.all_inner_texts()[:2] == ["aux11", "aux04"]
    expect(page.locator("#add-channel option")).to_have_count(1 + len(EXTRA_CHANNELS) - 3)
    if index == 0:
        page.click("#more-channels")
        expect(titles.filter(has_text="aux")).to_have_count(count)


def test_print_has_every_case_with_a_plot_and_coloured_legends(labelled_page):
    page = labelled_page
    select_cases(page)
    expect(page.locator("#case-title")).to_contain_text("2030-01-01 10:00:00")
    case_count = page.locator("#cases button").count()
    page.evaluate(
        """addEventListener("beforeprint", () => {
          const plots = [...document.querySelectorAll("#printed-cases .nsewdrag")];
          const swatch = document.querySelector("#sweep .chart-key i");
          globalThis.printed = {
            widths: plots.map((plot) => plot.getBBox().width),
            colorAdjust: getComputedStyle(swatch).printColorAdjust,
          };
        })"""
    )
    pages = PdfReader(BytesIO(page.pdf(format="A4"))).pages
    text = "".join(printed_page.extract_text() for printed_page in pages)
    assert len(re.findall(r": K\d, 2030-", text)) == case_count == 14
    assert "Zoom out" not in text
    printed = page.evaluate("printed")
    assert [width > 550 for width in printed["widths"]] == [True] * case_count
    assert printed["colorAdjust"] == "exact"


def test_names_are_shown_literally(unlabelled_page):
    page = unlabelled_page
    select_cases(page)
    expect(page.locator("#cases button")).to_have_count(5)
    expect(page.locator("#case-title")).to_contain_text(MARKUP_SOURCE)
    expect(page.locator("#case-plots figcaption b").first).to_have_text(MARKUP_CHANNEL)
    expect(page.locator("#stray, #cumulative")).to_have_count(0)
    page.fill("#search", "no such channel")
    expect(page.locator("#case")).to_be_hidden()
    page.fill("#search", "")


def test_a_pass_shows_every_sample_and_no_line_crosses_a_gap(unlabelled_page):
    page = unlabelled_page
    select_cases(page, source="007")
    expect(page.locator("#case-title")).to_contain_text("007, 2030-01-17")
    for _ in range(2):
        page.click("#zoom-in")
    line = page.locator("#case-plots .chart-canvas").first.evaluate("plot => plot.data[0]")
    normal_pass = [3, 3.5, 3.866025, 4, 3.866025, 3.5]
    middle = line["x"].index(f"{get_day_start(16):%F %T}.000")
    expected = [*normal_pass, None, *[9] * 6, None, *normal_pass]
    assert line["y"][middle - 7 : middle + 13] == pytest.approx(expected)
    page.select_option("#add-channel", "mode")
    expect(page.locator("#case-plots figcaption").nth(1)).to_contain_text(LONG_STATE)


def test_marks_are_kept_and_saved_as_labels(unlabelled_page, unlabelled_archive, tmp_path):
    page = unlabelled_page
    select_cases(page)
    for index, mark in enumerate(["real", "not_real", "real", "real"]):
        (button := page.locator("#cases button").nth(index)).click()
        expect(button).to_have_attribute("aria-current", "true")
        page.click(f"#marks [value={mark}]")
    page.reload()
    expect(page.locator("#mark-status")).to_contain_text("3 real, 1 not real, 1 not marked")
    with page.expect_download() as download:
        page.click("#save-labels")
    download.value.save_as(labels := tmp_path / "marked.csv")

    with labels.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["source"] for row in rows} == {f"'{MARKUP_SOURCE}", "'007"}
    assert {row["channel"] for row in rows} == {f"'{MARKUP_CHANNEL}", "amps"}
    summary = run_evaluate(tmp_path, unlabelled_archive, "--labels", labels, "--detector=limits")
    row = summary["rows"]["limits"]
    assert [row["figures"][key] for key in ("caught", "missed", "false")] == [3, 0, 2]
    assert row["esa_adb"]["anomalies"]["channel"]["recall"] == 1
