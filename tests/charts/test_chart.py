"""The chart component in Chromium, inlined under a strict policy as the report inlines it."""

import base64
import hashlib

import pytest
from playwright.sync_api import expect

from midwatch import charts

START = 1_893_456_000_000  # 2030-01-01 00:00 UTC
MINUTE = 60_000
MARKUP = "<a href='x'>A&amp;</a>"
TIMES = [START + minute * MINUTE for minute in (0, 10, 20, 20, 40, 40, 50, 60)]
SPECIFICATION = {
    "range": [START, START + 60 * MINUTE],
    "spans": [{"start": TIMES[1], "end": TIMES[2], "label": "episode", "color": "CRITICAL"}],
    "strips": [
        {
            "title": MARKUP,
            "lines": [{"x": TIMES, "y": [28, 29, 27, None, 30, None, 26, 28]}],
            "rules": [{"y": 24, "label": "low limit"}, {"y": 900, "label": "high limit"}],
        },
        {
            "title": "mode",
            "categories": [[0, MARKUP], [1, "SAFE"]],
            "lines": [{"x": TIMES[:3], "y": [0, 1, 1], "isStepped": True}],
        },
        {"title": "spare", "lines": [{"x": [], "y": []}]},
    ],
}


@pytest.fixture(scope="module")
def chart_page(browser):
    scripts = [
        charts.read_library_script(),
        charts.read_component_file("chart.js") + "globalThis.StripChart = StripChart;",
    ]
    style = charts.read_component_file("chart.css")
    library_hash, script_hash, style_hash = (
        f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
        for text in (*scripts, style)
    )
    policy = (
        f"default-src 'none'; script-src {library_hash} {script_hash};"
        f" style-src {style_hash} {charts.LIBRARY_STYLE_SOURCE}"
    )
    with browser.new_context(timezone_id="Asia/Tokyo") as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.set_content(
            f'<!doctype html><meta http-equiv="Content-Security-Policy" content="{policy}">'
            f"<style>{style}</style><div id=chart></div><script>{scripts[0]}</script>"
            f"<script type=module>{scripts[1]}</script>"
        )
        page.evaluate(
            """specification => {
              globalThis.chart = new StripChart(document.getElementById("chart"));
              chart.render(specification);
            }""",
            SPECIFICATION,
        )
        yield page
    assert not errors


def test_gaps_limits_and_labels_are_drawn_literally_in_utc(chart_page):
    volts, mode, spare = chart_page.locator("figure").all()
    expect(volts.locator(".xtick").first).to_contain_text("00:00")
    segments = volts.locator(".js-line").evaluate_all("paths => paths.map(p => p.getBBox().width)")
    assert len([width for width in segments if width]) == 2
    expect(volts.locator("figcaption")).to_contain_text("high limit at 900 is off the scale")
    expect(volts.locator("figcaption")).not_to_contain_text("low limit")
    expect(volts.locator("b")).to_have_text(MARKUP)
    expect(mode.locator(".ytick")).to_have_text([MARKUP, "SAFE"])
    expect(spare).to_contain_text("No samples in this interval")
    assert chart_page.locator("a").count() == 0


def test_the_cursor_reads_every_strip_and_dragging_zooms_them_together(chart_page):
    area = chart_page.locator(".nsewdrag").first.bounding_box()

    def move_to(minute):
        chart_page.mouse.move(area["x"] + area["width"] * minute / 60, area["y"] + 20, steps=2)

    move_to(30)
    expect(chart_page.locator("output")).to_have_text(["", "", ""])
    move_to(15)
    expect(chart_page.locator("output")).to_have_text(["29", "SAFE", ""])
    chart_page.mouse.down()
    move_to(45)
    chart_page.mouse.up()
    expect(chart_page.locator("#chart")).not_to_have_attribute("data-range", f"{START} {TIMES[-1]}")
    expected = [START + 15 * MINUTE, START + 45 * MINUTE]
    assert chart_page.evaluate("chart.range") == pytest.approx(expected, abs=MINUTE / 4)
    expect(chart_page.locator("figure").last.locator(".xtick").first).to_contain_text("00:15")
    chart_page.mouse.dblclick(area["x"] + 50, area["y"] + 20)
    expect(chart_page.locator("#chart")).to_have_attribute("data-range", f"{START} {TIMES[-1]}")
