import pytest

from midwatch.daemon.settings.schema import Settings, load_settings
from midwatch.engine.errors import InputError
from midwatch.engine.times import DAY, MINUTE


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "m.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(path)

    return load


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("mqtt:\n  host: a\n  prot: 1", "line 3: mqtt.prot: unknown key; did you mean port?"),
        ("\ndetecter: auto", "line 2: detecter: unknown key; did you mean detector?"),
        ("port: 1", "line 1: port: unknown key here; does it belong under mqtt?"),
        (
            "channels:\n  v: {low: 1}",
            "channels.v.low: unknown key here; does it belong under limits?",
        ),
        ("channels:\n  v: {limits: {low:1}}", "a colon needs a space after it"),
        ("channels:\n  v: {limits: {low: 24,5}}", "decimal point"),
        (
            "channels:\n  v:\n    limits: {low: 9, high: 1}",
            "line 3: channels.v.limits: low (9) is above",
        ),
        ("channels:\n  v: {limits: {low: .nan}}", "channels.v.limits.low: should be"),
        ("channels:\n  v:\n    limits:\n      low:", "line 4: channels.v.limits.low: has no value"),
        (
            "channels:\n  *_temp: {unit: K}",
            "line 2: text that starts with [, { or * needs quotes",
        ),
        ("channels:\n  v: {}\n  v: {}", "line 3: 'v' is already set on line 2"),
        ("detector: lstm-autoencodr", "did you mean lstm-autoencoder?"),
        (
            "detectors:\n  zscore:\n    windw: 5",
            "line 3: detectors.zscore.windw: unknown key; did you mean window?",
        ),
        ("channels:\n  volts\xa0: {}", "line 2: no-break space in"),
        ("mqtt:\n  host:\xa0a\n  port: 1", "line 2: no-break space in"),
        ("channels:\n  \u201c*_temp\u201d: {}", "line 2: left double quotation mark in"),
        ("```yaml\ndetector: auto\n```", "line 1: remove the Markdown fence"),
        ("training: {every: 1M}", "'1M' could be minutes or months"),
        ("group_within: 6", "group_within: '6' is not a duration"),
        ("mqtt:\n\thost: a", "line 2: a tab indents this line"),
        ("mqtt: {host: 'mqtt://a:1883'}", "with no scheme or port"),
        ("mqtt: {port: 70000}", "mqtt.port: must be from 1 to 65535"),
        ("mqtt: {password_file: p}", "a password needs a username"),
        ("subscriptions:\n  - topic: a/#\n  - topic: a/#/b", "line 3: subscriptions[1].topic:"),
        ("subscriptions:\n  - {topic: a, source: '{sat}'}", "{sat} in '{sat}' is none of"),
        (
            "subscriptions:\n  - paths: {value: a-b}",
            "subscriptions[0].paths.value: 'a-b' is not JMESPath",
        ),
        ("subscriptions:\n  - paths: {time: t}", "give value"),
        ("alerts: {topics: {active: all}}", "must contain {source}"),
        (
            "bridges:\n  yamcs: {url: 'http://y'}",
            "line 2: bridges.yamcs: type yamcs needs instance",
        ),
        ("bridges:\n  pager: {url: 'http://y'}", "bridges.pager.type: is required"),
        ("history: {retention: 1d}", "retention is shorter than training.window"),
        ("detector: auto\n---\ndetector: limits", "line 3: a second YAML document"),
        ("detector: !!python/name:os.getcwd", "has no meaning here"),
        (b"# ok\n# 20 \xb0C\n", "line 2: invalid leading UTF-8 octet; save it as UTF-8"),
        ("a: " + "[" * 100, "nested more than 20 deep"),
        (
            "a0: &a0 [1]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
            "more than 500,000 values",
        ),
    ],
    ids=lambda part: ascii(part)[:30],
)
def test_errors_name_the_cause_and_the_location(load, text, problem):
    with pytest.raises(InputError) as caught:
        load(text)
    assert problem in str(caught.value)
    assert "m.yaml, line" in str(caught.value)


def test_all_problems_are_listed_in_order(load):
    with pytest.raises(InputError) as caught:
        load("http: {port: x}\ndetector: y")
    assert [line.split(": ")[1] for line in str(caught.value).splitlines()] == [
        "http.port",
        "detector",
    ]


@pytest.mark.parametrize("key", ["password: hunter2", "username: a\n  password: hunter2"])
def test_a_password_in_the_file_is_rejected_without_being_shown(load, key):
    with pytest.raises(InputError, match="password_file") as caught:
        load(f"mqtt:\n  {key}\nbridges:\n  webhook: {{url: 'http://a:hunter2@b'}}")
    assert "hunter2" not in str(caught.value)


def test_names_stay_as_typed_and_numbers_are_read(load):
    settings = load(
        "group_within: 1h 30m\n"
        "channels:\n"
        "  007: &shared\n"
        "    limits: {high: 1e3, mode_channel: no, modes: {OFF: {high: 010}, 12:30: {low: -1}}}\n"
        "  other: {<<: *shared, unit: 1}\n"
    )
    limits = settings.get_channel_settings("007").limits
    assert (limits.high, limits.mode_channel, list(limits.modes)) == (1000, "no", ["OFF", "12:30"])
    assert limits.modes["OFF"].high == 10
    assert (
        settings.get_channel_settings("other").limits,
        settings.get_channel_settings("other").unit,
    ) == (limits, "1")
    assert settings.group_within == 90 * MINUTE


@pytest.mark.parametrize("path", ["@", "$", "$.a.b", "a.b", '"bus-a"', "$.items[0].value"])
def test_valid_json_paths_are_accepted(load, path):
    settings = load(f"subscriptions:\n  - paths: {{values: '{path}'}}")
    assert settings.subscriptions[0].paths.values == path


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_accepted(load, encoding):
    text = "channels:\r\n  temp:\r\n    unit: °C\r\n"
    assert load(text.encode(encoding)).get_channel_settings("temp").unit == "°C"


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "mqtt:\nchannels:\n"])
def test_an_empty_file_or_section_takes_the_defaults(load, text):
    assert load(text).model_dump() == Settings().model_dump()


def test_paths_are_relative_to_the_file_and_tls_changes_the_default_port(load, tmp_path):
    settings = load("state_dir: state\nmqtt: {tls: true}")
    assert (settings.state_dir, settings.mqtt.port) == (tmp_path / "state", 8883)


@pytest.mark.parametrize(
    "entry", ["URL", "{url:URL}", "{url: URL\xa0}", "{url: URL, timeout: URL}", "[URL]"]
)
def test_an_error_does_not_quote_the_secret_in_a_url(tmp_path, entry):
    text = f"bridges:\n  webhook: {entry}".replace("URL", "https://me:s3cret@pager.example/s3cret")
    (tmp_path / "midwatch.yaml").write_text(text)
    with pytest.raises(InputError, match="line 2") as raised:
        load_settings(tmp_path / "midwatch.yaml")
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize("history", ["", "history: {max_size: 1GB}"])
@pytest.mark.parametrize(("window_days", "expected_days"), [(30, 400), (500, 500)])
def test_default_retention_covers_the_training_window(load, history, window_days, expected_days):
    settings = load(f"training: {{window: {window_days}d}}\n{history}")
    assert settings.history.retention == expected_days * DAY
