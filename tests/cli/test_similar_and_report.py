"""Both commands against a real daemon, and `similar` against an archive."""

import json

import pytest

from midwatch.engine.times import SECOND, format_time
from support.console_harness import START_SECONDS, run_command, send_request
from support.harness import wait_until

DIP_ROWS = (100, 700)  # Ten hours apart, so that each has its own episode.


def make_readings(dip_rows):
    for row in range(740):
        is_dip = any(0 <= row - dip_row < 5 for dip_row in dip_rows)
        ripple = row * 7 % 5 / 50
        yield START_SECONDS + 60 * row, 28 + ripple - 9 * is_dip, 3 + ripple + 4 * is_dip


def format_row_time(row):
    return format_time((START_SECONDS + 60 * row) * SECOND)


@pytest.fixture(scope="module")
def episodes(console):
    """Two dips of one source, of which the first is marked as seen, and one of its sibling."""
    for source, dip_rows in (("sibling", [300]), ("dipping", DIP_ROWS)):
        console.harness.peer.publish_all(
            (f"telemetry/{source}", {"time": time, "values": {"volts_dip": volts, "amps": amps}})
            for time, volts, amps in make_readings(dip_rows)
        )

    def get_episodes():
        sources = console.get("status")["sources"]
        if any(
            item["name"] == "dipping" and item["time"] == format_row_time(739) for item in sources
        ):
            document = console.get("episodes?source=dipping")
            return document["recent"] + document["active"]
        return []

    by_start = {
        episode["start"]: episode
        for episode in wait_until(get_episodes)
        if episode["detector"] == "stated-limits"
    }
    return [by_start[format_row_time(row)] for row in DIP_ROWS]


def test_similar_finds_the_earlier_episode_and_the_sibling(console, episodes):
    earlier, latest = episodes
    result = console.run_command("similar", latest["episode_id"], "--json")
    matches = {match["source"]: match for match in json.loads(result.output)["matches"]}
    assert matches["sibling"]["start"] == format_row_time(300)
    assert matches["dipping"]["episodes"][0]["episode_id"] == earlier["episode_id"]
    output = console.run_command("similar", latest["episode_id"], "--no-fleet").output
    assert (
        f"1. Similarity 1.00, 1.00 times the size: dipping volts_dip, {earlier['start']}" in output
    )
    assert "also changed in the query" in output
    assert "sibling" not in output


def test_similar_takes_an_interval_and_rejects_bad_requests(console, episodes):
    interval = ["--source", "dipping", "--from", format_row_time(100), "--to", format_row_time(104)]
    output = console.run_command("similar", *interval, "--channel", "amps").output
    assert "Nothing similar was found." in output
    output = console.run_command("similar", *interval, "--channel", "amps", "--later").output
    assert f"dipping amps, {format_row_time(700)}" in output
    for arguments, message in [
        (["unknown"], "there is no episode 'unknown'"),
        ([*interval, "--channel", "amp"], "nearest: 'amps'"),
        ([*interval, "--channel", "amps", "--to", "noon"], "'noon' is not a time"),
        ([*interval], "give either EPISODE, or"),
    ]:
        result = console.run_command("similar", *arguments)
        assert (result.exit_code > 0, message in result.output) == (True, True), result.output


def test_similar_searches_an_archive_with_its_episodes_and_labels(episodes, tmp_path):
    archive, labels, lines = (tmp_path / name for name in ("dipping.csv", "labels.csv", "e.jsonl"))
    rows = [",".join(map(str, reading)) for reading in make_readings(DIP_ROWS)]
    archive.write_text("\n".join(["time,volts_dip,amps", *rows]))
    labels.write_text(f"id,start,end\nlatch-up,{format_row_time(101)},{format_row_time(103)}\n")
    lines.write_text("\r\n".join(map(json.dumps, episodes)), encoding="utf-8-sig")
    options = ["--archive", archive, "--episodes", lines, "--labels", labels]
    output = run_command("similar", episodes[1]["episode_id"], *options).output
    assert f"   Labelled latch-up\n   Episode {episodes[0]['episode_id']}" in output
    assert "amps averaged" in output or "amps rose" in output


def test_report_has_episodes_actions_windows_and_coverage(console, episodes, tmp_path):
    earlier, latest = episodes
    console.post_action(f"episodes/{latest['episode_id']}/acknowledge", why="<b>heater</b> | on")
    console.post_action("shelves", source="dipping", duration="1h", why="burn", channels=["amps"])
    html, markdown = tmp_path / "shift.html", tmp_path / "shift.md"
    result = console.run_command("report", "--source", "dipping", "-o", html, "-o", markdown)
    assert result.exit_code == 0, result.output
    sections = {item.split("\n")[0]: item for item in markdown.read_text().split("\n## ")}
    assert latest["episode_id"] in sections["Open episodes"]
    assert r"tester acknowledged: \<b\>heater\</b\> \| on" in sections["Open episodes"]
    assert earlier["episode_id"] in sections["Other episodes"]
    assert "| amps | In force | tester | burn |" in sections["Planned windows"]
    assert "no record of monitoring before" in sections["Not monitored"]
    assert "sibling |" not in markdown.read_text()
    assert "&lt;b&gt;heater" in html.read_text()
    response = send_request(console.port, "/api/report?last=8h&source=dipping")
    assert response.headers["Content-Disposition"].endswith('.html"')
    assert latest["episode_id"] in response.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--last", "shift"], "not a duration"),
        (["--from", "2149-01-01"], "in the future"),
        (["--from", "2020-01-01", "--last", "1h"], "either from or last"),
        (["--source", "unknown"], "no source 'unknown'"),
        (["-o", "report.pdf"], "must end in .html or .md"),
    ],
)
def test_report_rejects_bad_requests(console, arguments, message):
    result = console.run_command("report", *arguments)
    assert result.exit_code > 0
    assert message in result.output
