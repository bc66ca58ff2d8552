import pickle
from fnmatch import fnmatchcase

import numpy as np
import pytest

from midwatch.engine.errors import InputError
from midwatch.engine.models.groups import plan_configured_groups
from midwatch.engine.pipeline.model_activation import compute_settings_digest
from midwatch.engine.settings import patterns
from midwatch.engine.settings.expressions import parse_expression
from midwatch.engine.settings.patterns import PatternIndex, matches_pattern
from midwatch.engine.settings.resolver import find_nearest_name
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.settings.yaml_loader import parse_settings
from midwatch.engine.telemetry.channels import Channels, ChannelTable, Column

DATABASE = """
imported_channels:
  volts:
    unit: V
    limits: [{low: 26, high: 30, severity: WARNING}, {low: 24, high: 32}]
"""


def load_text(text):
    return parse_settings(EngineSettings, text.encode(), "m.yaml")


def list_bounds(settings, name):
    levels = settings.get_channel_settings(name).get_levels()
    return [(level.severity, level.low, level.high) for level in levels]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("temp[1]", ["temp[1]"]),
        ("temp[*]", ["temp[1]", "temp[12]"]),
        ("temp[?]", ["temp[1]"]),
        ("*[1]", ["temp[1]", "wheel[1]"]),
        ("temp[1-3]", ["temp1"]),
        ("temp*", ["temp1", "temp[1]", "temp[12]"]),
    ],
)
def test_an_index_is_literal_and_other_brackets_are_character_classes(pattern, expected):
    names = ["temp1", "temp[1]", "temp[12]", "wheel[1]"]
    assert [name for name in names if matches_pattern(name, pattern)] == expected


def test_the_pattern_index_equals_a_linear_search():
    random = np.random.default_rng(0)
    parts = ["a", "b", "1", "[1]", "*", "?", "[*]", "[ab]", "[", "]", "[!a]"]
    keys = list(dict.fromkeys("".join(random.choice(parts, size)) for size in [1, 2, 3, 4] * 80))
    index = PatternIndex(keys)
    for name in {"".join(random.choice(parts[:4], size)) for size in [1, 2, 3, 4] * 30}:
        expected = [key for key in keys if key != name and matches_pattern(name, key)]
        assert index.find_matches(name) == expected + [name] * (name in keys)


def test_resolution_tests_few_patterns_for_each_of_many_indexed_entries(monkeypatch):
    keys = [key for index in range(1000) for key in (f"temp[{index}]", f"wheel{index}[*]")]
    resolver = EngineSettings(
        channels={key: {"unit": key} for key in keys}
    ).build_channel_resolver()
    calls = []
    monkeypatch.setattr(
        patterns, "fnmatchcase", lambda *arguments: calls.append(1) or fnmatchcase(*arguments)
    )
    assert [resolver(key.replace("*", "0")).unit for key in keys] == keys
    assert len(calls) < 2 * len(keys)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("{high: 34}", [("WARNING", 26, 30), ("CRITICAL", 24, 34)]),
        ("{high: 31, severity: WARNING}", [("WARNING", 26, 31), ("CRITICAL", 24, 32)]),
        ("{low: null}", [("WARNING", 26, 30), ("CRITICAL", None, 32)]),
        ("{high: 10}", [("WARNING", 26, 30), ("CRITICAL", None, 10)]),
        (
            "{high: 29, severity: WATCH}",
            [("WARNING", 26, 30), ("CRITICAL", 24, 32), ("WATCH", None, 29)],
        ),
        ("[{high: 40}]", [("CRITICAL", None, 40)]),
        ("null", []),
    ],
)
def test_settings_override_imported_levels_key_by_key(override, expected):
    settings = load_text(f"{DATABASE}channels:\n  volts: {{limits: {override}}}")
    assert list_bounds(settings, "volts") == expected
    assert settings.get_channel_settings("volts").unit == "V"
    restored = EngineSettings.model_validate_json(settings.model_dump_json(exclude_unset=True))
    assert list_bounds(restored, "volts") == expected


def test_modes_merge_by_name_unless_the_mode_channel_changes():
    settings = load_text(
        "channels:\n"
        "  '*': {limits: {mode_channel: mode, modes: {SAFE: {low: 0, high: 1}}}}\n"
        "  a: {limits: {modes: {safe: {high: 2}}, severity: WATCH}}\n"
        "  b: {limits: {mode_channel: other, modes: {X: {high: 3}}}}\n"
    )
    safe = settings.get_channel_settings("a").limits.modes["SAFE"]
    assert (safe.low, safe.high) == (0, 2)
    assert list(settings.get_channel_settings("b").limits.modes) == ["X"]


def test_sources_override_channels_and_detection_keys():
    settings = load_text(
        "time: {step: 1m}\n"
        "channels: {volts: {limits: {low: 24, high: 32}}}\n"
        "sources:\n"
        "  K8: {channels: {volts: {limits: {high: 34}}}, time: {silent_after: 1h}}\n"
        "  K*: {channels: {'*': {limits: {low: 20, high: 33}}}}\n"
    )
    selected = pickle.loads(pickle.dumps(settings.select_source("K8").select_source("K8")))
    assert list_bounds(selected, "volts") == [("CRITICAL", 20, 34)]
    assert (selected.time.step, selected.time.silent_after) == (60 * 10**9, 3600 * 10**9)
    assert list_bounds(settings.select_source("K7"), "volts") == [("CRITICAL", 20, 33)]
    assert list_bounds(settings.select_source("L1"), "volts") == [("CRITICAL", 24, 32)]


def test_only_keys_that_affect_models_change_the_digest():
    def compute_digest(text):
        return compute_settings_digest(load_text(text).select_source("K8"))

    assert compute_digest(DATABASE) == compute_digest("")
    assert compute_digest("sources: {K7: {channels: {a: {role: input}}}}") == compute_digest("")
    assert compute_digest("sources: {K8: {channels: {a: {role: input}}}}") != compute_digest("")
    assert compute_digest("imported_channels: {a: {kind: state}}") != compute_digest("")


def test_unmatched_entries_and_inputs_are_found_with_the_nearest_name():
    settings = load_text(
        f"{DATABASE}channels:\n"
        "  temp: {limits: {high: 1}}\n"
        "  'amp*': {limits: {mode_channel: mod, modes: {SAFE: {high: 1}}}}\n"
    )
    names = ["Temp", "amps", "mode"]
    unmatched = settings.build_channel_resolver().find_unmatched_names(names)
    assert unmatched == ["temp", "mod"]
    assert [find_nearest_name(key, names) for key in ("temp", "mod", "x")] == ["Temp", "mode", None]


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ("{limits: {severity: WATCH}}", "channels.v.limits: give low, high or both"),
        ("{limits: [{high: 1}, {hihg: 2}]}", "channels.v.limits[1].hihg: unknown key; did you"),
        ("{limits: {high: 1, mode_channel: m}}", "modes and mode_channel go together"),
        ("{limits: {low: 0, high: 1, hysteresis: 2}}", "hysteresis (2) exceeds"),
        ("{contexts: [{when: [{channel: m, operator: <, value: A}]}]}", "needs a number"),
        ("{derived: v + 1}", "channels.v.derived: depends on itself: v -> v"),
        ("{derived: 'open(a)'}", "'open(a)' is not allowed"),
        ("{derived: 'a.b()'}", "'a.b()' is not allowed"),
        ("{derived: '[a for a in b]'}", "is not allowed"),
        ("{derived: 'min(a)'}", "min takes 2"),
        ("{derived: 'bus volts'}", "backticks"),
        ("{derived: '1 + 2'}", "names no channel"),
        (f"{{derived: '{'-' * 500}a'}}", "nested"),
    ],
    ids=lambda text: text[:30],
)
def test_an_invalid_entry_is_rejected_with_its_location(entry, problem):
    with pytest.raises(InputError, match=r"m\.yaml, line 2") as caught:
        load_text(f"channels:\n  v: {entry}")
    assert problem in str(caught.value)


def test_an_expression_names_any_channel_and_cannot_overflow_an_integer():
    expression = parse_expression("max(`EPS/bus volts`, t[1]) * a.b - µ + min(9**9**9, 0)")
    assert expression.inputs == ("EPS/bus volts", "t[1]", "a.b", "µ")
    values = dict(zip(expression.inputs, np.array([[1.0, 5], [2, 2], [3, 3], [1, 1]]), strict=True))
    assert expression.evaluate_arrays(values).tolist() == [5, 14]


def test_default_model_groups_do_not_span_subsystems():
    settings = load_text(
        "channels: {'e*': {subsystem: EPS}, 't*': {subsystem: TCS}}\n"
        "groups: {mixed: {channels: [e3, t3]}}"
    )
    names = ["e1", "t1", "e2", "t2", "e3", "t3", "a", "b"]
    channels = Channels(settings, ChannelTable([Column(name, None) for name in names]))
    plans = plan_configured_groups(settings, channels, len(names))
    assert [plan.columns.tolist() for plan in plans] == [[4, 5], [6, 7], [0, 2], [1, 3]]
