"""The report's content and its two forms, from records that are written by hand."""

import re
from dataclasses import replace
from html import unescape

import msgspec
import pytest
from markdown_it import MarkdownIt

from midwatch.daemon.handover.html import render_html
from midwatch.daemon.handover.markdown import render_markdown
from midwatch.daemon.handover.plot import find_value_range
from midwatch.daemon.handover.records import ConditionPeriod, read_episodes
from midwatch.daemon.handover.report import build_report
from midwatch.daemon.store.condition_log import ConditionLog
from midwatch.daemon.store.store import Store
from midwatch.engine.times import DAY, HOUR, MINUTE
from support.handover import END, START, make_action, make_advisory, make_episode, make_records

MARKUP_TEXTS = [
    "<script>document.title = 1</script><img src=x> &amp; &#65;",
    "a | b \\| c \\",
    "*a* _b_ __c__ `d` ~~e~~ [f](g) ![h](i) <j> x_y",
    "# heading #",
    "- item",
    "12. item",
    "---",
    "    indented",
    "{{ 7 * 7 }} {% raw %}",
]


def get_rows(records, title):
    (section,) = [item for item in build_report(records).sections if item.title == title]
    return section.table.rows if section.table else []


def get_ids(records, title):
    return [row[3].split("\n")[-1] for row in get_rows(records, title)]


def test_a_past_interval_shows_episodes_as_they_were_at_its_end():
    records = make_records(
        now=END + DAY,
        episodes=[
            make_episode("before", START - 3 * HOUR, closed_at=START - HOUR),
            make_episode("inherited", START - HOUR, closed_at=START + HOUR),
            make_episode("closed-later", START + HOUR, closed_at=END + HOUR),
            make_episode("after", END + HOUR),
            make_episode("dump", START - DAY, delay=DAY + HOUR, closed_at=START - DAY + MINUTE),
        ],
        actions=[make_action("acknowledge", END + MINUTE, episode_id="closed-later")],
    )
    assert get_ids(records, "Open episodes") == ["closed-later"]
    assert get_rows(records, "Open episodes")[0][4] == "In alarm; UNANSWERED."
    assert get_ids(records, "Other episodes") == ["dump", "inherited"]
    assert (
        get_rows(records, "Other episodes")[0][0] == "2030-03-16 06:00\nreported 2030-03-17 07:00"
    )
    assert get_rows(records, "Actions") == []
    assert build_report(records).overview[:2] == [
        "1 episode open at the end, 1 unanswered.",
        "2 new episodes.",
    ]


def test_a_flood_is_truncated_with_the_most_urgent_first():
    episodes = [make_episode(f"e{index}", START + index * MINUTE) for index in range(300)]
    episodes.append(make_episode("critical", END, severity="CRITICAL"))
    actions = [make_action("acknowledge", END, episode_id=f"e{index}") for index in range(300)]
    records = make_records(episodes=episodes, actions=actions)
    assert get_ids(records, "Open episodes")[:2] == ["critical", "e0"]
    assert "101 more are not listed" in render_markdown(build_report(records))
    (row,) = get_rows(records, "Actions")
    assert "299 more in the same request" in row[3]


def test_overlapping_outages_count_once_and_are_clipped_to_the_interval():
    records = make_records(
        conditions=[
            ConditionPeriod("", "downtime", "down", START - DAY, START + HOUR),
            ConditionPeriod("", "broker", "refused", START + 2 * HOUR, START + 4 * HOUR),
            ConditionPeriod("", "disk", "full", START + 3 * HOUR, START + 5 * HOUR),
            ConditionPeriod("", "bridge", "rejected", START, END),
            ConditionPeriod("", "broker", "refused", END - HOUR, None),
        ]
    )
    assert "The daemon was down or impaired for 5h." in build_report(records).overview
    assert [row[1:3] for row in get_rows(records, "Not monitored")] == [
        ["2030-03-17 07:00", "1h"],
        ["the end", "3h in 2 periods"],
        ["2030-03-17 11:00", "2h"],
    ]
    assert [row[4] for row in get_rows(records, "Other problems")] == ["rejected"]


def test_windows_are_listed_with_their_state_at_the_end():
    def plan_window(name, start, until):
        details = {"shelf_id": name, "start": start, "until": until, "channels": (name,)}
        return make_action("shelve", START - DAY, episode_id=None, **details)

    actions = [
        plan_window("old", START - 2 * HOUR, START - HOUR),
        plan_window("ended", START, START + HOUR),
        plan_window("removed", START + 1, END + HOUR),
        plan_window("current", END - HOUR, END + HOUR),
        plan_window("next", END + HOUR, END + DAY),
        make_action("unshelve", START + HOUR, shelf_id="removed"),
    ]
    assert [row[3:5] for row in get_rows(make_records(actions=actions), "Planned windows")] == [
        ["ended", "Ended"],
        ["removed", "Removed by FD at 2030-03-17 07:00"],
        ["current", "In force"],
        ["next", "Upcoming"],
    ]


def make_report_with_text(text):
    episode = make_episode("e", START, source=text, summary=text)
    action = msgspec.structs.replace(make_action("acknowledge", END), who=text, why=text)
    advisory = make_advisory(source=text, channel=text, summary=text, unit=text)
    return build_report(make_records(episodes=[episode], actions=[action], advisories=[advisory]))


@pytest.mark.parametrize("text", MARKUP_TEXTS)
def test_text_stays_text_in_both_forms(text):
    def render_both(text):
        report = make_report_with_text(text)
        return render_html(report), MarkdownIt("js-default", {"html": True}).render(
            render_markdown(report)
        )

    for page, plain_page in zip(render_both(text), render_both("PLAIN"), strict=True):
        assert re.findall(r"</?\w+", page) == re.findall(r"</?\w+", plain_page)
        assert unescape(page).count(text.strip()) >= plain_page.count("PLAIN") > 5


def test_control_characters_are_made_visible():
    report = make_report_with_text("a\x1b[2J\u202eb\r\n\n# c")
    for output in (render_html(report), render_markdown(report)):
        assert "x1b" in output
        assert not re.search("[\x1b\u202e\r]", output)
    assert "\n# c" not in render_markdown(report)


def test_the_html_file_is_self_contained_and_fits_a_page(page, tmp_path):
    report = make_report_with_text("x" * 300)
    path, requests = tmp_path / "report.html", []
    path.write_text(render_html(report), encoding="utf-8")
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size({"width": 680, "height": 900})
    page.emulate_media(media="print")
    page.goto(path.as_uri())
    assert requests == [path.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= 680
    assert page.locator("path.values").bounding_box()["width"] > 400


def test_an_advisory_that_closed_before_the_interval_is_left_out():
    closed = make_advisory(state="closed", close_reason="recovered", updated_at="2030-03-01")
    records = make_records(advisories=[closed, make_advisory()])
    assert "1 advisory." in build_report(records).overview
    earlier = replace(records, start=START - 20 * DAY)
    assert "2 advisories." in build_report(earlier).overview


def test_outliers_of_the_baseline_do_not_flatten_a_plot():
    values = [10.0, None, 12.0]
    assert find_value_range(values, [11.0] * 19 + [-500.0]) == (10, 12)
    assert find_value_range(values, [float(day) for day in range(21)]) == (0, 20)
    assert find_value_range([None], [None]) is None


def test_only_episodes_that_ended_before_the_interval_are_left_unread(tmp_path):
    episodes = {
        "ended": make_episode("ended", START - DAY, closed_at=START - HOUR),
        "open": make_episode("open", START - DAY),
        "inherited": make_episode("inherited", START - DAY, closed_at=START + HOUR),
        "dump": make_episode("dump", START - DAY, closed_at=START - HOUR),
    }
    with Store(tmp_path) as store:
        for name, messages in episodes.items():
            for index, (_, message) in enumerate(messages):
                message_id = f"{name}-{index}"
                store.event_log.add_message(msgspec.structs.replace(message, message_id=message_id))
            ConditionLog(store.database).date_new_messages(START if name == "dump" else START - 1)
        store.database.commit()
        loaded = read_episodes(store.database.query_rows, START, END)
    assert [(messages[0].message.episode_id, len(messages)) for messages in loaded] == [
        (name, len(messages)) for name, messages in episodes.items() if name != "ended"
    ]
