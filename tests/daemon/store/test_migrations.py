"""State directories that released versions wrote open whole.

Each archive in `fixtures/` was written by the release whose format it names, from synthetic data.

`basic` has one source with `novelty`, an acknowledged episode and an unreplayed journal.

`complete` has every detector in fitted groups, both kinds of mark and of shelf, a pin, open limit,
stale and learned episodes, a playback dump in progress, a blocked scoring queue, a model that is
delivered but not yet active, Sparkplug and Yamcs aliases, unreplayed journal entries, and a
non-empty outbox. From format 2, it also has advisories, a fleet, derived channels, limit levels,
contexts and packets with their XTCE file. `support.state_fixture_writer` writes it.
"""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from operator import itemgetter
from pathlib import Path

import msgspec
import numpy as np
import pytest

from midwatch.daemon.payloads.messages import RawMessage
from midwatch.engine.errors import InputError
from midwatch.engine.models.bundle import FitFailure
from midwatch.engine.storage.envelope import FORMAT_VERSION, pack
from support.harness import DaemonHarness, wait_until
from support.state_fixture import continue_state, describe_state, open_fixture
from support.synthetic_telemetry import FAST_TRAINING_SETTINGS, SyntheticTelemetry

FIXTURES = Path(__file__).with_name("fixtures")
BASIC_PACKET_COUNT = 271
CRASH_INJECTION = Path(__file__).parents[3] / "support" / "crash_injection.py"


@pytest.fixture
def complete(tmp_path):
    shutil.unpack_archive(FIXTURES / "format-1-complete.tar.xz", tmp_path)
    return tmp_path


def read_json(path):
    return json.loads(path.read_text())


def assert_same_description(description, expected):
    """Compare the keys that the release wrote. Later formats may add keys."""
    for name in description.keys() & expected.keys():
        if name not in ("active", "advisories", "outbox", "messages"):
            assert description[name] == expected[name], name
            continue
        lists = description[name], expected[name]
        if name == "active":  # The order of sources is not stored.
            lists = [sorted(messages, key=itemgetter("source")) for messages in lists]
        for message, expected_message in zip(*lists, strict=True):
            # The last digits of a score depend on the processor.
            assert {key: message[key] for key in expected_message} == {
                key: pytest.approx(value, rel=1e-4) if isinstance(value, float) else value
                for key, value in expected_message.items()
            }


def assert_state_is_whole(editor, expected):
    assert_same_description(describe_state(editor.store, editor.sources), expected)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_opens_whole_and_continues_as_its_release_did(tmp_path, version):
    shutil.unpack_archive(FIXTURES / f"format-{version}-complete.tar.xz", tmp_path)
    expected = read_json(tmp_path / "expected.json")
    messages = msgspec.json.decode(
        (tmp_path / "continuation.json").read_bytes(), type=list[RawMessage]
    )
    with open_fixture(tmp_path) as editor:
        assert_state_is_whole(editor, expected)
    with open_fixture(tmp_path) as editor:  # The first opening rewrote it in the current format.
        assert_state_is_whole(editor, expected)
        assert next(editor.store.database.query_rows("PRAGMA user_version")) == (FORMAT_VERSION,)
        results, traces = continue_state(editor.store, editor.sources, messages)

    assert_same_description(results, expected)
    assert {trace.detector for trace in traces} == expected["scores"].keys()
    for trace in traces:
        expected_scores = np.array(expected["scores"][trace.detector], float)
        if (version, trace.detector) == (1, "novelty"):  # Rebuilt, and alarming from the start.
            assert (trace.score > trace.threshold).all()
            assert (expected_scores > trace.threshold).all()
        else:
            np.testing.assert_allclose(trace.score, expected_scores, rtol=1e-4)


def test_a_crash_between_the_upgrades_of_two_sources_loses_nothing(complete):
    crash = ["midwatch.daemon.store.journal:Journal.save_checkpoint", "after", "3"]
    command = ["state", "forget", "absent", "--config", complete / "midwatch.yaml"]
    result = subprocess.run([sys.executable, CRASH_INJECTION, *crash, *command], check=False)
    assert result.returncode == -9
    with open_fixture(complete) as editor:
        assert_state_is_whole(editor, read_json(complete / "expected.json"))


def test_a_checkpoint_with_other_fields_is_refused_and_kept(complete):
    snapshot = pack("source snapshot", FitFailure("", ""))
    with closing(sqlite3.connect(complete / "state" / "midwatch.sqlite")) as connection:
        with connection:
            connection.execute("UPDATE checkpoints SET snapshot = ?", (snapshot,))
        with pytest.raises(InputError, match="field `name`"), open_fixture(complete):
            pass
        assert set(connection.execute("SELECT snapshot FROM checkpoints")) == {(snapshot,)}


def test_a_daemon_resumes_from_format_1_without_warming_up(tmp_path):
    shutil.unpack_archive(FIXTURES / "format-1-basic.tar.xz", tmp_path / "state")
    telemetry = SyntheticTelemetry(330)
    # The fixture is days old. Its source is reported as silent after a sixth of `keepalive`.
    with DaemonHarness(tmp_path, mqtt={"keepalive": "1h"}, **FAST_TRAINING_SETTINGS) as harness:
        daemon = harness.daemon
        assert daemon.get("/healthz") == (200, "ok\n")
        assert daemon.call_api("status")["sources"][0]["model"]
        (active,) = daemon.call_api("episodes")["active"]
        assert active["acknowledged"]
        harness.peer.publish_all(telemetry.generate_packets(BASIC_PACKET_COUNT))
        wait_until(
            lambda: any(message["model"] for message in harness.get_episodes()), "a learned episode"
        )
        assert daemon.get_metric("midwatch_retrainings_total") == 0
        daemon.wait_for_metric("midwatch_telemetry_timestamp_seconds", telemetry.timestamps[-1])
        daemon.stop()
    assert telemetry.audit_history(tmp_path / "state") == (0, 0)
