"""The forms of limit that a mission database states."""

import numpy as np
import pytest

from support.source_driver import SourceDriver, to_iso_time

LEVELS = [{"low": 26, "high": 30, "severity": "WARNING"}, {"low": 24, "high": 32}]


def run_values(values, interval=1, **entry):
    driver = SourceDriver(detector="limits", channels={"x": entry})
    driver.send(*((index * interval, "x", value) for index, value in enumerate(values)))
    return driver


def test_levels_escalate_within_one_episode_and_an_improvement_does_not_notify():
    driver = run_values([28, 25.9, 23.9, 24.1, 25, 28], limits=LEVELS, subsystem="EPS")
    assert [
        (message.severity, message.value, message.expected_low, message.notification)
        for message in driver.messages
    ] == [("WARNING", 25.9, 26, 1), ("CRITICAL", 23.9, 24, 2), ("CRITICAL", 23.9, 24, 2)]
    assert [(episode.subsystem, episode.in_alarm) for episode in driver.episodes] == [
        ("EPS", False)
    ]


def test_an_exclusive_bound_is_violated_by_an_equal_value():
    driver = run_values([24, 32], limits={"low": 24, "high": 32, "high_inclusive": False})
    assert [message.summary for message in driver.messages] == ["x read 32, at its limit of 32."]


def test_min_violations_counts_consecutive_samples():
    driver = run_values([9, 9, 1, 9, 9, 9], limits={"high": 5, "min_violations": 3})
    assert [(message.start, message.detected_at) for message in driver.messages] == [
        (to_iso_time(3), to_iso_time(5))
    ]


def test_hysteresis_delays_the_return_to_normal_but_not_the_alarm():
    driver = run_values([4.5, 5.1, 4.5, 5.1, 4.1], limits={"high": 5, "hysteresis": 1})
    assert [message.detected_at for message in driver.messages] == [to_iso_time(1)]
    assert [message.in_alarm for message in driver.send((5, "x", 4))] == [False]


@pytest.mark.parametrize(
    ("key", "summary"),
    [
        ("delta_limits", "x changed by -5 V, below its limit of -0.4 V."),
        ("rate_limits", "x changed at -0.5 V/s, below its limit of -0.4 V/s."),
    ],
)
def test_change_limits_apply_between_samples_but_not_across_a_gap(key, summary):
    driver = run_values([28] * 9, 10, unit="V", **{key: {"low": -0.4}})
    assert not driver.send(*((second, "x", -900) for second in range(1000, 1050, 10)))
    assert [message.summary for message in driver.send((1050, "x", -905))] == [summary]


def test_a_change_violation_ends_on_a_channel_that_is_sent_on_change():
    driver = run_values([0, 9], on_change=True, delta_limits={"high": 5})
    assert [message.in_alarm for message in driver.advance_wall_clock(1)] == [False]


@pytest.mark.parametrize("values", [["nominal", "DEGRADED", "SAFE"], [1, 2, 0]])
def test_states_have_their_own_severities_by_name_or_by_code(values):
    driver = run_values(
        values,
        enumeration={0: "SAFE", 1: "NOMINAL", 2: "DEGRADED", 3: "SCIENCE"},
        expected_states=["NOMINAL", "SCIENCE"],
        limits={"alarm_states": ["DEGRADED", "NOMINAL"], "severity": "WARNING"},
    )
    assert [(message.severity, message.summary) for message in driver.messages] == [
        ("WARNING", "x read DEGRADED, which is an alarm state."),
        ("CRITICAL", "x read SAFE, where NOMINAL or SCIENCE was expected."),
    ]


def test_another_unexpected_state_notifies_again():
    driver = run_values(["SAFE", "SAFE", "OFF"], expected_states=["NOMINAL"])
    assert [(item.text, item.notification) for item in driver.messages] == [("SAFE", 1), ("OFF", 2)]


def test_the_first_matching_context_applies_as_in_a_naive_reference():
    contexts = [
        {
            "when": [
                {"channel": "mode", "value": "SAFE"},
                {"channel": "sun", "operator": ">=", "value": 1},
            ],
            "limits": {"high": 1},
        },
        {"when": [{"channel": "mode", "operator": "!=", "value": "SAFE"}], "limits": []},
        {"when": [{"channel": "sun", "operator": "<", "value": 3}], "limits": {"high": 3}},
    ]

    def get_high_limit(mode, sun):
        if mode == "SAFE" and sun is not None and sun >= 1:
            return 1
        if mode not in (None, "SAFE"):
            return np.inf
        return 3 if sun is not None and sun < 3 else 5

    for mode in (None, "SAFE", "SCIENCE"):
        for sun in (None, 0, 1, 3):
            entry = {"limits": {"high": 5}, "contexts": contexts}
            driver = SourceDriver(detector="limits", channels={"x*": entry})
            inputs = [(0, "mode", mode), (0, "sun", sun)]
            rows = [(0, f"x{value}", value) for value in (0, 2, 4, 6)]
            messages = driver.send(*rows, *(row for row in inputs if row[2] is not None))
            high = get_high_limit(mode, sun)
            assert [(message.value, message.expected_high) for message in messages] == [
                (value, high) for value in (0, 2, 4, 6) if value > high
            ]


def test_a_source_uses_its_own_overrides_of_imported_limits():
    driver = SourceDriver(
        imported_channels={"x": {"limits": LEVELS, "description": "Main bus"}},
        sources={"cra*": {"channels": {"x": {"limits": {"high": 31}}}}},
    )
    assert [message.severity for message in driver.send((0, "x", 31.5))] == ["CRITICAL"]
    assert driver.get_channel_status("x").description == "Main bus"


@pytest.mark.parametrize("value", [1, 2, "ON"])
def test_a_state_name_stands_for_every_one_of_its_codes(value):
    enumeration = {0: "OFF", 1: "ON", 2: "ON"}
    assert run_values([value], enumeration=enumeration, limits={"alarm_states": ["on"]}).messages
    driver = run_values([value, 0], enumeration=enumeration, expected_states=["ON"])
    assert [message.summary for message in driver.messages] == [
        "x read OFF, where ON was expected."
    ]
    for operator, expected_count in (("==", 1), ("!=", 0)):
        when = [{"channel": "mode", "operator": operator, "value": "ON"}]
        channels = {
            "mode": {"enumeration": enumeration},
            "x": {"contexts": [{"when": when, "limits": {"high": 5}}]},
        }
        driver = SourceDriver(detector="limits", channels=channels)
        driver.send((0, "mode", value), (1, "x", 9))
        assert len(driver.messages) == expected_count
