import subprocess
import sys

from click.testing import CliRunner

from midwatch.cli.main import main
from support.harness import MIDWATCH_COMMAND, TIMEOUT_SECONDS, Broker, Peer, find_free_port


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_init_writes_files_that_check_accepts_and_keeps_edits(tmp_path):
    assert run_command("init", tmp_path / "site").exit_code == 0
    written = {str(path.relative_to(tmp_path / "site")) for path in tmp_path.glob("site/**/*.*")}
    assert written >= {
        "systemd/midwatch.service",
        "mosquitto/mosquitto.conf",
        "prometheus/prometheus.yml",
    }
    settings = tmp_path / "site/midwatch.yaml"
    assert "is valid" in run_command("check", "--config", settings).output
    settings.write_text("detector: limits\n")
    assert "differs" in run_command("init", tmp_path / "site").output
    assert settings.read_text() == "detector: limits\n"
    run_command("init", tmp_path / "site", "--force")
    assert "subscriptions" in settings.read_text()


def test_check_finds_what_would_stop_the_daemon(tmp_path):
    settings = tmp_path / "m.yaml"
    for text, problem in [
        ("mqtt: {username: a, password_file: absent}", "mqtt: cannot read the secret"),
        ("http: {token_file: absent}", "cannot read the secret"),
        ("mqtt: {tls: {ca: m.yaml}}", "mqtt: cannot load the CA certificates"),
        (
            "bridges: {webhook: {url: 'http://a', token_file: absent}}",
            "bridges.webhook: cannot read",
        ),
        (f"mqtt: {{port: {find_free_port()}}}", "cannot reach the broker"),
    ]:
        settings.write_text(text)
        result = run_command("check", "--config", settings, "--listen")
        assert (result.exit_code, problem in result.output) == (1, True), result.output


def test_check_accepts_files_that_only_systemd_provides(tmp_path):
    (tmp_path / "m.yaml").write_text("mqtt: {tls: {cert: /run/credentials/absent.service/key}}")
    result = run_command("check", "--config", tmp_path / "m.yaml")
    assert (result.exit_code, "cannot be checked from here" in result.output) == (0, True)


def test_check_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "midwatch.cli", "check"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert [name for name in ("numpy", "paho", "httpx", "yaml") if f" {name}" in imports] == [
        "yaml"
    ]


def test_listening_shows_samples_and_reasons_and_changes_nothing(tmp_path):
    with Broker(tmp_path) as broker, Peer(broker.port, "alerts/#") as peer:
        settings = tmp_path / "m.yaml"
        settings.write_text(
            f"mqtt: {{port: {broker.port}}}\nstate_dir: state\nchannels: {{vlots: {{unit: V}}}}"
        )
        command = [*MIDWATCH_COMMAND, "check", "--config", settings, "--listen", "--count", "2"]
        command += ["--seconds", str(TIMEOUT_SECONDS)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as listener:
            assert any(line.startswith("Listening") for line in listener.stdout)
            peer.publish(
                "telemetry/K7", {"time": 1_900_000_000, "values": {"volts": 27.9, "\x1b[2J": "A"}}
            )
            peer.publish("telemetry/K7/amps", {"time": 1_900_000_000_000, "value": 1})
            output = listener.stdout.read()
    assert listener.returncode == 0
    assert "2030-03-17T17:46:40Z  K7  volts = 27.9\n" in output
    assert '\\x1b[2J = "A"' in output
    assert "rejected (bad_time)" in output
    assert "{unit: ms}" in output
    assert "matches the settings for 'vlots'" in output
    assert not (tmp_path / "state").exists()
    assert not peer.messages
