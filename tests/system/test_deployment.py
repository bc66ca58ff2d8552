"""Follows docs/deployment.md under a real systemd. Run it with `make test-system`.

The commands are read from that page. The tests are its steps: they share one guest, and each
begins in the state that the previous one left.
"""

import json
import re
import shlex
from pathlib import Path

import yaml

from support.harness import wait_until
from support.synthetic_telemetry import FAST_TRAINING_SETTINGS, SyntheticTelemetry
from support.virtual_machine import GUEST_TIMEOUT_SECONDS

MANUAL = Path(__file__).parents[2] / "docs" / "deployment.md"
SETTINGS_PATH = "/etc/midwatch/midwatch.yaml"
STATE_SECTION = "Seeding, backup and restore"
MAIN_PORT, INSTANCE_PORT = 9464, 9465
WATCHDOG_SECONDS = 60
# After the fault at packet 300, and before `group_within` closes its episode.
FAULT_END_INDEX = 310
NO_TELEMETRY_PATTERN = r"intake:|coverage: '\w+': no live telemetry"
TLS_CLIENT = (
    "-h localhost -p 8883 --cafile /etc/midwatch/ca.pem"
    ' -u midwatch -P "$(</etc/midwatch/mqtt-password)"'
)
# Uses only builtins, since starting a program takes most of a second.
PRINT_RESPONSE = 'mapfile -u 4 lines; printf %s "${lines[@]}"'
# So that commands that root runs compile nothing either.
USE_ROOT_CACHE = "export NUMBA_CPU_NAME=generic NUMBA_CACHE_DIR=/root/numba-cache\n"


def read_code_block(heading, language="sh", index=0):
    section = MANUAL.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)[index]


def run_documented(guest, heading, index=0):
    return guest.run_script(USE_ROOT_CACHE + read_code_block(heading, index=index))


def write_settings(guest, path=SETTINGS_PATH, **settings):
    """Write the documented TLS settings, with `settings`."""
    tls_settings = yaml.safe_load(read_code_block("Mosquitto with TLS and a password", "yaml"))
    defaults = {"subscriptions": ["telemetry/K8", "telemetry/K9"]}
    guest.write_file(
        path, yaml.safe_dump(FAST_TRAINING_SETTINGS | tls_settings | defaults | settings)
    )


def install_numba_cache(guest, name="midwatch"):
    """systemd changes the owner at the next start, since that of the directory is wrong."""
    directory = f"/var/cache/private/{name}"
    guest.run_script(f"rm -rf {directory}; cp -r /mnt/numba-cache {directory}")


def wait_for(condition, description):
    return wait_until(condition, description, GUEST_TIMEOUT_SECONDS, interval=4)


def get_property(guest, name):
    return guest.run_script(f"systemctl show --value --property={name} midwatch")


def get_page(guest, path, port=MAIN_PORT):
    """Return the body, or "" if there is no answer. `midwatch status` takes too long to poll."""
    request = rf"printf 'GET {path} HTTP/1.0\r\nHost: localhost:{port}\r\n\r\n' >&4"
    script = f"exec 4<>/dev/tcp/127.0.0.1/{port}; {request}; {PRINT_RESPONSE}"
    response = guest.run_script(script, check=False)
    return response.partition("\r\n\r\n")[2]


def get_list(guest, path, key, port=MAIN_PORT):
    """Return the list `key` of an API document. Retry while the daemon is too busy to answer."""

    def get_document():
        document = json.loads(get_page(guest, f"/api/{path}", port) or "{}")
        return document if key in document else None

    return wait_for(get_document, f"/api/{path} to answer")[key]


def get_sources(guest, port=MAIN_PORT):
    return {source["name"]: source for source in get_list(guest, "status", "sources", port)}


def is_healthy(guest, port=MAIN_PORT):
    """Return True if there is no problem, other than that no telemetry is arriving."""
    lines = get_page(guest, "/healthz", port).splitlines()
    return [line for line in lines if not re.match(NO_TELEMETRY_PATTERN, line)] == ["ok"]


def wait_until_healthy(guest, port=MAIN_PORT):
    wait_for(lambda: is_healthy(guest, port), "/healthz to report no problem")


def publish_packets(guest, source, start_index, end_index, client=TLS_CLIENT):
    packets = SyntheticTelemetry(330, source=source).generate_packets(start_index, end_index)
    lines = shlex.quote("\n".join(payload for _, payload in packets))
    guest.run_script(f"mosquitto_pub {client} -q 1 -t telemetry/{source} -l <<< {lines}")


def wait_for_episode(guest, source, detector_type, port=MAIN_PORT):
    """Wait for an episode that is "learned", or that is of a "limit"."""

    def has_episode():
        return any(
            bool(episode["model"]) == (detector_type == "learned")
            for episode in get_list(guest, f"episodes?source={source}", "active", port)
        )

    wait_for(has_episode, f"a {detector_type} episode of {source}")


def assert_owner_is_uniform(guest, name="midwatch"):
    owners = guest.run_script(f"find /var/lib/{name}/ -printf '%U:%G\\n' | sort -u").split()
    assert len(owners) == 1
    assert owners != ["0:0"]


def stop_cleanly(guest):
    guest.run_script("systemctl stop midwatch")
    assert get_property(guest, "Result") == "success"
    assert get_property(guest, "ExecMainStatus") == "0"


def test_the_guest_has_no_network_device(guest):
    assert guest.run_script("ls /sys/class/net") == "lo"


def test_a_first_start_outlasts_the_watchdog_and_stops_cleanly_while_compiling(guest):
    lines = read_code_block("Install").splitlines()
    guest.run_script("\n".join(line for line in lines if not re.search(r"\b(pip|venv)\b", line)))
    guest.run_script("systemctl start mosquitto")
    # `status` fails if it runs before the daemon has connected.
    *commands, status_command = read_code_block("systemd").splitlines()
    guest.run_script("\n".join(commands))
    # The compilation is a listed problem, and under emulation it outlasts this test.
    wait_for(lambda: "no telemetry" in get_page(guest, "/healthz"), "the daemon to subscribe")
    assert "compiling for this machine" in guest.run_script(status_command, check=False)

    publish_packets(guest, "K9", 0, 10, client="")
    guest.run_script(f"sleep {WATCHDOG_SECONDS}")
    assert "compiling for this machine" in get_page(guest, "/healthz")
    assert get_property(guest, "NRestarts") == "0"
    stop_cleanly(guest)
    guest.run_script("journalctl --sync; journalctl -u midwatch -g 'stopped during compilation'")


def test_tls_and_a_password_credential(guest):
    install_numba_cache(guest)
    guest.run_script("cp -r /mnt/numba-cache /root; systemctl stop mosquitto")
    run_documented(guest, "Mosquitto with TLS and a password")
    guest.run_script(
        r"sed -i -E '/^(listener|allow_anonymous) /d; s/^#(\w)/\1/' /etc/mosquitto/mosquitto.conf"
    )
    write_settings(guest)
    guest.run_script("systemctl start mosquitto; systemctl start midwatch")
    wait_until_healthy(guest)
    publish_packets(guest, "K9", 0, 125)
    wait_for_episode(guest, "K9", "limit")


def test_a_reload_applies_valid_settings_and_reports_invalid_ones(guest):
    process_id = get_property(guest, "MainPID")
    write_settings(guest, chanels={})
    guest.run_script("systemctl reload midwatch")
    wait_for(lambda: "old settings" in get_page(guest, "/healthz"), "the settings to be refused")
    assert "chanels" in guest.run_script("midwatch status")

    write_settings(guest, subscriptions=["telemetry/K6", "telemetry/K8", "telemetry/K9"])
    guest.run_script("systemctl reload midwatch")
    wait_until_healthy(guest)
    publish_packets(guest, "K6", 0, 10)
    wait_for(lambda: "K6" in get_sources(guest), "the new subscription's source")
    assert get_property(guest, "MainPID") == process_id


def test_the_watchdog_restarts_a_daemon_whose_main_loop_hangs(guest):
    # Opening a FIFO blocks the main thread, and no other.
    guest.run_script(f"mv {SETTINGS_PATH} saved.yaml; mkfifo {SETTINGS_PATH}")
    guest.run_script("systemctl reload --no-block midwatch")
    wait_for(lambda: "no progress" in get_page(guest, "/healthz"), "the main loop to block")
    guest.run_script(f"mv saved.yaml {SETTINGS_PATH}")
    wait_for(lambda: get_property(guest, "NRestarts") == "1", "a restart")
    guest.run_script("journalctl -u midwatch -g 'Watchdog timeout'")
    wait_until_healthy(guest)
    wait_for_episode(guest, "K9", "limit")


def test_a_backup_while_the_daemon_runs(guest):
    run_documented(guest, STATE_SECTION, 1)
    assert_owner_is_uniform(guest)
    assert is_healthy(guest)


def test_seeding_as_root_after_the_unit_has_run(guest):
    assert "trained on data up to" in run_documented(guest, STATE_SECTION, 0)
    assert_owner_is_uniform(guest)
    wait_until_healthy(guest)
    publish_packets(guest, "K8", 280, FAULT_END_INDEX)
    wait_for_episode(guest, "K8", "learned")
    stop_cleanly(guest)  # Its checkpoint writes to the directories that `seed` created.


def test_a_restore_returns_to_the_backup(guest):
    assert "previous state is in" in run_documented(guest, STATE_SECTION, 2)
    assert_owner_is_uniform(guest)
    wait_until_healthy(guest)
    assert get_sources(guest).keys() == {"K6", "K9"}
    wait_for_episode(guest, "K9", "limit")


def test_an_instance_runs_beside_the_main_unit_and_trains_a_model(guest):
    instance_settings = yaml.safe_load(read_code_block("systemd", "yaml"))
    write_settings(guest, "/etc/midwatch/k7.yaml", **instance_settings)
    install_numba_cache(guest, "midwatch-k7")
    guest.run_script("cp -p /etc/midwatch/{,k7.}mqtt-password; systemctl start midwatch@k7")
    wait_until_healthy(guest, INSTANCE_PORT)
    publish_packets(guest, "K7", 0, 280)
    wait_for(lambda: get_sources(guest, INSTANCE_PORT).get("K7", {}).get("model"), "a model")
    assert is_healthy(guest)


def test_a_source_moves_from_the_instance_with_its_model(guest):
    model = get_sources(guest, INSTANCE_PORT)["K7"]["model"]
    write_settings(guest, subscriptions=["telemetry/K7"])
    run_documented(guest, STATE_SECTION, 3)
    assert_owner_is_uniform(guest)
    assert_owner_is_uniform(guest, "midwatch-k7")
    wait_until_healthy(guest)
    assert get_sources(guest)["K7"]["model"] == model
    publish_packets(guest, "K7", 280, FAULT_END_INDEX)
    wait_for_episode(guest, "K7", "learned")


def test_an_upgrade_from_format_1(guest):
    """The state is release 0.1.0's. That release's code is not run."""

    def read_format_version(directory):
        return int(guest.run_script(f"od -An -j63 -N1 -tu1 {directory}/midwatch.sqlite"))

    stop_cleanly(guest)
    guest.run_script(
        """
        rm -r /var/lib/midwatch/*
        cp -r /mnt/format-1/* /var/lib/midwatch/
        chown -R --reference=/var/lib/midwatch/ /var/lib/midwatch/
        """
    )
    before_pip, after_pip = re.split(r".*pip install.*", read_code_block("Upgrading"))
    guest.run_script(before_pip)
    install_numba_cache(guest)
    guest.run_script(after_pip)
    wait_until_healthy(guest)
    assert get_sources(guest)["K7"]["model"]
    # The fixture's last sample is days old, so its source is reported as silent.
    wait_for(lambda: "no live telemetry" in get_page(guest, "/healthz"), "K7 to be silent")
    episodes = get_list(guest, "episodes", "active")
    (limit_episode,) = (episode for episode in episodes if "volts" in episode["summary"])
    assert limit_episode["acknowledged"]
    publish_packets(guest, "K7", 271, FAULT_END_INDEX)
    wait_for_episode(guest, "K7", "learned")
    stop_cleanly(guest)
    assert read_format_version("/var/lib/midwatch") == 2
    assert read_format_version("/var/backups/midwatch-before-upgrade") == 1
