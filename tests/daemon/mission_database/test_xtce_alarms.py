"""XTCE alarms, tested by the severities that the engine raises with them."""

import pytest

from support.source_driver import SourceDriver
from support.xtce import format_integer_encoding, format_system, load_xtce

STATES = (
    '<EnumerationList><Enumeration value="0" label="OFF"/><Enumeration value="1" label="ON"/>'
    '<Enumeration value="2" maxValue="4" label="FAULT"/></EnumerationList>'
)
LINEAR = (
    '<DefaultCalibrator><PolynomialCalibrator><Term coefficient="2" exponent="1"/>'
    "</PolynomialCalibrator></DefaultCalibrator>"
)
OTHER_TYPES = {
    "mode": ("Enumerated", STATES),
    "heater": ("Boolean", "", 'oneStringValue="HOT"'),
    "angle": ("Float", format_integer_encoding(8, "", LINEAR)),
}
HIGH_10 = '<StaticAlarmRanges><WarningRange maxInclusive="10"/></StaticAlarmRanges>'


def format_default(content, attributes=""):
    return f"<DefaultAlarm {attributes}>{content}</DefaultAlarm>"


def format_ranges(content, tag="StaticAlarmRanges", attributes=""):
    return format_default(f"<{tag} {attributes}>{content}</{tag}>")


def format_context(match):
    ranges = '<StaticAlarmRanges><CriticalRange maxInclusive="20"/></StaticAlarmRanges>'
    return format_default(HIGH_10) + (
        f"<ContextAlarmList><ContextAlarm>{ranges}<ContextMatch>{match}</ContextMatch>"
        "</ContextAlarm></ContextAlarmList>"
    )


def format_condition(name, operator, value):
    return (
        f'<Condition><ParameterInstanceRef parameterRef="{name}"/>'
        f"<ComparisonOperator>{operator}</ComparisonOperator><Value>{value}</Value></Condition>"
    )


def import_alarm(directory, content, kind="Float"):
    return load_xtce(directory, format_system({"x": (kind, content)} | OTHER_TYPES))


def get_severity(settings, *values, prefix="", **others):
    """Return the last severity raised for `values` of `x`, one a second, or None."""
    driver = SourceDriver(detector="limits", imported_channels=settings.imported_channels)
    for second, value in enumerate(values):
        rows = (others | {"x": value}).items()
        driver.send(*((second, prefix + name, item) for name, item in rows))
    messages = [message for message in driver.messages if message.channel == prefix + "x"]
    return messages[-1].severity if messages else None


def list_limit_omissions(settings):
    omissions = settings.database.load_database().omissions
    return [omission for omission in omissions if omission.affects_limits]


@pytest.mark.parametrize(
    ("alarm", "expected"),
    [
        (
            format_ranges(
                '<WatchRange maxInclusive="1"/><WarningRange maxInclusive="2"/>'
                '<DistressRange minInclusive="-3"/><CriticalRange maxExclusive="4"/>'
                '<SevereRange minExclusive="-5" maxInclusive="INF"/>'
            ),
            {1: None, 2: "WATCH", 3: "WARNING", 4: "CRITICAL", -3: None, -4: "WARNING"}
            | {-5: "CRITICAL"},
        ),
        (
            format_ranges(
                '<WarningRange minInclusive="2" maxExclusive="8"/>'
                '<CriticalRange minExclusive="4" maxInclusive="6"/>',
                attributes='rangeForm="inside"',
            ),
            {1: None, 2: "WARNING", 4: "WARNING", 6: "CRITICAL", 7: "WARNING", 8: None},
        ),
        (
            format_ranges(
                '<Range level="watch" rangeForm="inside" minInclusive="1" maxInclusive="2"/>'
                '<Range level="warning" rangeForm="inside" maxInclusive="-5"/>'
                '<Range level="critical" minInclusive="-9" maxInclusive="0x10"/>',
                "AlarmMultiRanges",
            ),
            {0: None, 1.5: "WATCH", 16: None, 17: "CRITICAL", -5: "WARNING", -10: "CRITICAL"},
        ),
        (
            format_ranges(
                '<WarningAlarm><Comparison parameterRef="x" value="7"/></WarningAlarm>'
                '<CriticalAlarm><Comparison parameterRef="x" comparisonOperator="&gt;" value="9"/>'
                "</CriticalAlarm>",
                "AlarmConditions",
            ),
            {6: None, 7: "WARNING", 9: None, 10: "CRITICAL"},
        ),
    ],
    ids=["outside", "inside", "multi-range", "conditions"],
)
def test_numeric_ranges_give_their_severities(tmp_path, alarm, expected):
    settings = import_alarm(tmp_path, alarm)
    assert {value: get_severity(settings, value) for value in expected} == expected
    assert list_limit_omissions(settings) == []


def test_min_violations_counts_consecutive_samples(tmp_path):
    settings = import_alarm(tmp_path, format_default(HIGH_10, 'minViolations="3"'))
    assert get_severity(settings, 11, 11, 0, 11, 11) is None
    assert get_severity(settings, 11, 11, 11) == "WARNING"


@pytest.mark.parametrize("change_type", ["changePerSample", "changePerSecond"])
def test_change_alarm_limits_the_magnitude(tmp_path, change_type):
    attributes = f'changeType="{change_type}"'
    alarm = format_ranges('<WarningRange maxInclusive="5"/>', "ChangeAlarmRanges", attributes)
    settings = import_alarm(tmp_path, alarm)
    severities = [get_severity(settings, 50, 50, 50, value) for value in (55, 56, 45, 44)]
    assert severities == [None, "WARNING", None, "WARNING"]


@pytest.mark.parametrize(
    ("match", "matching", "other"),
    [
        ('<Comparison parameterRef="mode" value="ON"/>', {"mode": 1}, {"mode": "OFF"}),
        (
            '<Comparison parameterRef="/Sat/mode" value="1" useCalibratedValue="false"/>',
            {"mode": "ON"},
            {"mode": 0},
        ),
        ('<Comparison parameterRef="mode" value="FAULT"/>', {"mode": 2}, {"mode": 1}),
        ('<Comparison parameterRef="heater" value="true"/>', {"heater": "HOT"}, {"heater": 0}),
        (
            f"<BooleanExpression><ORedConditions>{format_condition('mode', '==', 'OFF')}"
            f"<ANDedConditions>{format_condition('angle', '&gt;', 5)}"
            f"{format_condition('angle', '&lt;=', 9)}</ANDedConditions></ORedConditions>"
            "</BooleanExpression>",
            {"mode": "ON", "angle": 9},
            {"mode": "ON", "angle": 10},
        ),
    ],
)
@pytest.mark.parametrize("prefix", ["", "Sat/", "/Sat/"])
def test_context_replaces_the_default_under_every_name(tmp_path, match, matching, other, prefix):
    settings = import_alarm(tmp_path, format_context(match))
    assert get_severity(settings, 15, prefix=prefix, **matching) is None
    assert get_severity(settings, 21, prefix=prefix, **matching) == "CRITICAL"
    assert get_severity(settings, 15, prefix=prefix, **other) == "WARNING"


def test_limits_do_not_apply_while_the_validity_condition_is_false(tmp_path):
    document = format_system({"x": ("Float", format_default(HIGH_10))} | OTHER_TYPES).replace(
        'parameterTypeRef="x_t"/>',
        'parameterTypeRef="x_t"><ParameterProperties><ValidityCondition><Comparison '
        'parameterRef="mode" value="ON"/></ValidityCondition></ParameterProperties></Parameter>',
    )
    settings = load_xtce(tmp_path, document)
    assert [get_severity(settings, 11, mode=mode) for mode in ("OFF", "ON")] == [None, "WARNING"]


def test_enumeration_alarm_accepts_labels_and_codes(tmp_path):
    alarm = format_default(
        '<EnumerationAlarmList><EnumerationAlarm enumerationLabel="ON" alarmLevel="normal"/>'
        '<EnumerationAlarm enumerationValue="FAULT" alarmLevel="watch"/></EnumerationAlarmList>',
        'defaultAlarmLevel="warning"',
    )
    settings = import_alarm(tmp_path, STATES + alarm, "Enumerated")
    expected = {"ON": None, 1: None, "FAULT": "WATCH", 2: "WATCH", 4: "WATCH", "OFF": "WARNING"}
    assert {value: get_severity(settings, value) for value in expected} == expected


def test_string_alarm_with_literal_patterns(tmp_path):
    alarm = '<StringAlarm alarmLevel="critical" matchPattern="^(ERROR|HALT)$"/>'
    settings = import_alarm(tmp_path, format_ranges(alarm, "StringAlarmList"), "String")
    assert [get_severity(settings, text) for text in ("OK", "HALT")] == [None, "CRITICAL"]


@pytest.mark.parametrize(
    ("alarm", "reason"),
    [
        (format_ranges('<WarningRange minInclusive="5" maxInclusive="1"/>'), "above the maximum"),
        (format_ranges('<WarningRange maxInclusive="1,5"/>'), "'1,5' is not a number"),
        (format_ranges('<WarningRange maxinclusive="1"/>'), "maxinclusive is unknown"),
        (format_ranges('<YellowRange maxInclusive="1"/>'), "YellowRange: is not supported"),
        (format_default("<CustomAlarm/>"), "CustomAlarm: is not supported"),
        (format_default(HIGH_10, 'minConformance="4"'), "minConformance is ignored"),
        (
            format_context('<Comparison parameterRef="absent" value="1"/>'),
            "'absent' is not defined",
        ),
        (format_context('<Comparison parameterRef="mode" value="BAD"/>'), "'BAD' is not a value"),
        (
            format_context('<Comparison parameterRef="angle" value="1" useCalibratedValue="0"/>'),
            "the raw value",
        ),
        (
            format_ranges(
                '<WarningRange maxInclusive="1"/>',
                "ChangeAlarmRanges",
                'changeBasis="percentageChange"',
            ),
            "percentageChange",
        ),
        (format_ranges('<WarningRange minInclusive="1"/>', "ChangeAlarmRanges"), "minimum change"),
        (f"<VendorAlarm>{HIGH_10}</VendorAlarm>", "VendorAlarm: not used"),
    ],
)
def test_limit_that_is_not_imported_is_reported(tmp_path, alarm, reason):
    (omission,) = list_limit_omissions(import_alarm(tmp_path, alarm))
    assert reason in omission.reason
    assert omission.line == 2


@pytest.mark.parametrize(
    ("conditions", "is_imported"),
    [
        ([("==", 2)], False),
        ([("==", 4)], False),
        ([("&gt;", "FAULT")], False),
        ([("&gt;=", 1000)], False),
        ([("==", 2), ("==", 3), ("==", 4)], True),
        ([("==", "FAULT"), ("==", "SPARE")], True),
    ],
)
def test_a_context_that_depends_on_the_code_within_a_label_is_reported(
    tmp_path, conditions, is_imported
):
    terms = "".join(format_condition("mode", *condition) for condition in conditions)
    match = f"<BooleanExpression><ORedConditions>{terms}</ORedConditions></BooleanExpression>"
    spare = '<Enumeration value="1000" maxValue="9999" label="SPARE"/></EnumerationList>'
    mode = ("Enumerated", STATES.replace("</EnumerationList>", spare))
    document = format_system({"x": ("Float", format_context(match)), "mode": mode})
    settings = load_xtce(tmp_path, document)
    assert len(list_limit_omissions(settings)) == (not is_imported)
    assert get_severity(settings, 15, mode="FAULT") == (None if is_imported else "WARNING")


def test_an_alarm_on_one_code_of_a_label_covers_the_label_and_is_reported(tmp_path):
    alarm = '<EnumerationAlarm enumerationValue="3" alarmLevel="watch"/>'
    content = STATES + format_ranges(alarm, "EnumerationAlarmList")
    settings = import_alarm(tmp_path, content, "Enumerated")
    assert get_severity(settings, "FAULT") == "WATCH"
    [omission] = list_limit_omissions(settings)
    assert "every code of 'FAULT'" in omission.reason
