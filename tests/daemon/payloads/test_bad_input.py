import time
import tracemalloc

import numpy as np
import pytest

from midwatch.daemon.payloads import decoder as decoder_module
from midwatch.daemon.payloads.rejects import REJECT_REASONS
from midwatch.engine.telemetry.samples import INVALID, STALE
from midwatch.engine.times import EARLIEST, HOUR, LATEST
from support.payload_decoding import (
    EPOCH_SECONDS,
    RECEIVED_AT,
    decode_message,
    get_reject_reasons,
    get_rows,
    get_values,
    make_decoder,
    make_message,
    make_sparkplug_message,
)
from support.payload_fuzzing import DATABASE, SUBSCRIPTIONS, generate_fuzzed_messages

VALID_MESSAGE = make_message("telemetry/K7/volts", {"time": EPOCH_SECONDS, "value": 19})


@pytest.mark.parametrize(
    ("topic", "payload", "reason"),
    [
        ("telemetry/K7/v", b"\xff\xfe\x00", "not_utf8"),
        ("telemetry/K7", b'{"values": {"a": "\xff"}}', "not_utf8"),
        ("telemetry/K7/v", "oops", "malformed"),
        ("telemetry/K7/v", "27,9", "malformed"),
        ("telemetry/K7", '{"values": {"\\ud800": 1}}', "malformed"),
        ("telemetry/K7/v", {"value": 1, "valid": "perhaps"}, "malformed"),
        ("telemetry/K7/v", "{}", "no_values"),
        ("telemetry/K7/v", "", "no_values"),
        ("telemetry/K7/v", "null", "null"),
        ("telemetry/K7/v", {"time": "soon", "value": 1}, "bad_time"),
        ("telemetry/K7", "27.9", "bad_name"),
        ("telemetry//v", "27.9", "bad_name"),
        ("telemetry/" + "s" * 257 + "/v", "27.9", "bad_name"),
        ("telemetry/K7/v", b"1" + b" " * 2**20, "too_large"),
        ("telemetry/K7/v", b"[" * 500_000, "too_deep"),
        ("telemetry/K7", b'{"values":' * 50_000, "too_deep"),
        ("alerts/episodes", {"value": 19}, "own_alert"),
        ("alerts/active/K7", "[]", "own_alert"),
        ("alerts/status/another", {"time": EPOCH_SECONDS}, "own_alert"),
    ],
    ids=lambda part: ascii(part)[:30],
)
def test_invalid_message_is_rejected_once_and_the_next_is_decoded(topic, payload, reason):
    result = make_decoder("#").decode([make_message(topic, payload), VALID_MESSAGE])
    assert (get_reject_reasons(result), get_values(result)) == ([reason], {"volts": 19})
    assert result.samples["K7"].names == ["volts"]
    assert len(result.rejects[0].payload) <= 200


def test_unsubscribed_topic_is_rejected():
    assert get_reject_reasons(decode_message("elsewhere/K7/v", "1")) == ["unsubscribed"]


@pytest.mark.parametrize(
    ("field", "reason"),
    [
        ('"x": null, "y": null', "null"),
        ('"x": ""', "null"),
        (f'"x": "{"w" * 257}"', "bad_value"),
        (f'"{"n" * 257}": 1', "bad_name"),
        ('"": 1', "bad_name"),
        ('"x": [[[[[[[[[1]]]]]]]]]', "too_deep"),
    ],
    ids=lambda part: part[:20],
)
def test_invalid_field_does_not_discard_other_fields(field, reason):
    result = decode_message(
        "telemetry/K7", f'{{"time": {EPOCH_SECONDS}, "values": {{"a": 1, {field}, "b": 2}}}}'
    )
    assert (get_reject_reasons(result), get_values(result)) == ([reason], {"a": 1, "b": 2})


@pytest.mark.parametrize(
    ("topic", "payload", "expected"),
    [
        ("telemetry/K7/v", "nan", np.nan),
        ("telemetry/K7/v", "+Inf", np.inf),
        ("telemetry/K7", '{"values": {"v": NaN}}', np.nan),
        ("telemetry/K7", '{"values": {"v": "NaN"}}', np.nan),
        ("telemetry/K7", '{"values": {"v": -Infinity}}', -np.inf),
        ("telemetry/K7", '{"values": {"v": 1e999}}', np.inf),
        ("telemetry/K7", f'{{"values": {{"v": {10**400}}}}}', np.inf),
        ("telemetry/K7", f'{{"values": {{"v": -{10**400}}}}}', -np.inf),
        ("influx/K7", "m v=-inf", -np.inf),
        ("influx/K7", r"m a\=b=NaN", np.nan),
        ("senml/K7", '[{"n": "v", "v": Infinity}]', np.inf),
    ],
    ids=lambda part: str(part)[:30],
)
def test_non_finite_value_is_listed_and_still_reaches_the_engine(topic, payload, expected):
    result = make_decoder(*SUBSCRIPTIONS, database=DATABASE).decode([make_message(topic, payload)])
    assert get_reject_reasons(result) == ["not_finite"]
    np.testing.assert_equal(result.samples["K7"].value, [expected])


def test_bare_text_on_a_channel_with_limits_reaches_the_engine():
    channels = {"volts": {"limits": {"low": 24}}}
    result = decode_message("telemetry/K7/volts", "OVERRANGE", channels=channels)
    assert get_values(result) == {"volts": "OVERRANGE"}


def test_bare_text_follows_the_settings_of_its_own_source():
    decoder = make_decoder(sources={"K8": {"channels": {"mode": {"kind": "state"}}}})
    result = decoder.decode(
        [make_message(f"telemetry/{name}/mode", "SAFE") for name in ("K7", "K8")]
    )
    assert (list(result.samples), get_reject_reasons(result)) == (["K8"], ["malformed"])


def test_retained_message_needs_a_recent_timestamp():
    topic, payload = VALID_MESSAGE.topic, VALID_MESSAGE.payload
    messages = [
        make_message(topic, payload, RECEIVED_AT + HOUR, retained=True),
        make_message(topic, "1", retained=True),
        make_message(topic, payload, retained=True),
        make_message(topic, payload, RECEIVED_AT + HOUR),
    ]
    result = make_decoder().decode(messages)
    assert (get_reject_reasons(result), len(get_rows(result))) == (["stale_retained"] * 2, 2)


LONG_TEXT = "x" * 400_000
EXPENSIVE_MESSAGES = {
    "values": make_message("telemetry/K7/v", b"[" + b"1," * 500_000 + b"1]"),
    "records": make_message("telemetry/K7", b"[" + b"{}," * 300_000 + b"{}]"),
    "key": make_message("telemetry/K7", {"values": {LONG_TEXT: [1] * 90_000}}),
    "topic": make_message(
        f"telemetry/K7/{LONG_TEXT[:60_000]}", {"values": dict.fromkeys(range(20_000), 1)}
    ),
    "digits": make_message("telemetry/K7/v", "9" * 900_000),
    "base name": make_message("senml/K7", [{"bn": LONG_TEXT}] + [{"n": "a", "v": 1}] * 20_000),
    "tag": make_message(
        "influx/K7", f"m,t={LONG_TEXT} " + ",".join(f"f{index}=1" for index in range(20_000))
    ),
    "bad fields": make_message(
        "influx/K7", f"m,t={LONG_TEXT} " + ",".join(f"f{index}=x" for index in range(20_000))
    ),
    "quotes": make_message("influx/K7", "m " + 'a="\\' * 200_000),
    "template": make_sparkplug_message(
        "NBIRTH", {"name": LONG_TEXT, "template_value": {"metrics": [{"name": "a"}] * 20_000}}
    ),
}


@pytest.mark.parametrize("name", EXPENSIVE_MESSAGES)
def test_expensive_message_is_rejected_in_bounded_time_and_memory(name):
    payload_decoder = make_decoder(*SUBSCRIPTIONS, database=DATABASE)
    tracemalloc.start()
    start_time = time.process_time()
    result = payload_decoder.decode([EXPENSIVE_MESSAGES[name], VALID_MESSAGE])
    seconds, (_, peak_bytes) = time.process_time() - start_time, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result.rejects
    assert "internal" not in get_reject_reasons(result)
    assert get_values(result)["volts"] == 19
    assert peak_bytes < 100e6
    assert seconds < 10


def test_flood_of_names_retains_little_memory(monkeypatch):
    monkeypatch.setattr(decoder_module, "_MAX_CACHED_ROUTES", 500)
    payload_decoder = make_decoder()
    tracemalloc.start()
    for start in range(0, 10_000, 1000):
        payload_decoder.decode(
            [
                make_message(f"telemetry/K7/c{start + index}", {"values": {f"f{start + index}": 1}})
                for index in range(1000)
            ]
        )
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained_bytes < 1e6
    assert get_values(payload_decoder.decode([VALID_MESSAGE])) == {"volts": 19}


def test_fuzzed_messages_give_valid_samples_for_any_batch_size():
    messages = list(generate_fuzzed_messages(12_000, seed=1))
    single_batch = make_decoder(*SUBSCRIPTIONS, database=DATABASE).decode(messages)
    assert set(get_reject_reasons(single_batch)) >= set(REJECT_REASONS) - {
        "internal",
        "own_alert",
        "too_large",
    }
    assert [reject for reject in single_batch.rejects if reject.reason == "internal"] == []
    not_finite_receipt_times = {
        reject.received_at for reject in single_batch.rejects if reject.reason == "not_finite"
    }
    for source, samples in single_batch.samples.items():
        for text in (source, *samples.names, *samples.categories, *samples.units.values()):
            assert 0 < len(text.encode().decode()) <= 256
        assert ((samples.time >= EARLIEST) & (samples.time <= LATEST)).all()
        unusable = ~np.isfinite(samples.value) & (samples.flags & (INVALID | STALE) == 0)
        assert set(samples.received[unusable].tolist()) <= not_finite_receipt_times

    snapshot, batched_rows, rejects = None, [], []
    for start in range(0, len(messages), 97):
        restarted = make_decoder(*SUBSCRIPTIONS, database=DATABASE)
        if snapshot:
            restarted.restore_snapshot(snapshot)
        part = restarted.decode(messages[start : start + 97])
        snapshot = restarted.create_snapshot()
        batched_rows += get_rows(part)
        rejects += part.rejects
    assert sorted(batched_rows, key=lambda row: row.source) == sorted(
        get_rows(single_batch), key=lambda row: row.source
    )
    assert rejects == single_batch.rejects
