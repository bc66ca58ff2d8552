import json
import re
import subprocess
import sys

from support.console_harness import run_command
from support.harness import find_free_port


def test_status_shows_the_coverage_of_each_channel(console):
    episode = console.open_episode()
    result = console.run_command("status", episode["source"])
    assert result.exit_code == 0
    assert re.search(rf"{episode['episode_id']} +CRITICAL +1 +unanswered", result.output)
    assert re.search(r"\nvolts +warming up +stated-limits +19 V .*\nspare +excluded", result.output)
    status = json.loads(console.run_command("status", episode["source"], "--json").output)
    assert [active["episode_id"] for active in status["active"]] == [episode["episode_id"]]
    assert console.run_command("status", "--link").output == console.sign_in_url + "\n"


def test_control_characters_in_names_are_escaped(console):
    source = console.open_episode("volts\x1b[2J\n[red]")["source"]
    output = console.run_command("status", source).output
    assert r"volts\x1b[2J\n[red]" in output
    assert "\x1b" not in output


def test_acknowledge_shelve_and_unshelve(console):
    episode = console.open_episode()
    episode_id = episode["episode_id"]
    for command in (["ack"], ["shelve", "--for", "1h"]):
        refusal = console.run_command(*command, episode_id, "--notification", "0")
        assert (refusal.exit_code, "at notification 1, not 0" in refusal.output) == (1, True)
    assert console.run_command("ack", episode_id, "--who", "FD", "--why", "seen").exit_code == 0
    console.wait_until_published(episode, acknowledged=True)
    assert "--for" in console.run_command("shelve", episode_id).output
    assert console.run_command("shelve", episode_id, "--for", "2 hours").exit_code == 0
    console.wait_until_published(episode, shelved=True)
    assert episode_id in console.run_command("shelve").output
    assert console.run_command("shelve", "--undo", episode_id).exit_code == 0
    console.wait_until_published(episode, shelved=False)

    window = console.run_command(
        "shelve", "--source", episode["source"], "--channel", "v*", "--for", "1h"
    )
    console.wait_until_published(episode, shelved=True)
    assert (
        console.run_command("shelve", "--undo", re.search(r"shelf-\w+", window.output)[0]).exit_code
        == 0
    )
    console.wait_until_published(episode, shelved=False)
    assert {"who": "FD", "why": "seen"}.items() <= console.get_actions(episode)[-1].items()


def test_a_daemon_named_by_url_gets_only_a_token_that_was_given_for_it(console):
    episode_id = console.open_episode()["episode_id"]
    environment = {"STATE_DIRECTORY": str(console.harness.daemon.state_directory)}
    assert (
        "MIDWATCH_TOKEN"
        in run_command("ack", episode_id, "--url", console.url, **environment).output
    )
    wrong = run_command("ack", episode_id, "--url", console.url, MIDWATCH_TOKEN="x" * 20)
    assert "not this daemon's token" in wrong.output
    assert (
        run_command("ack", episode_id, "--url", console.url, MIDWATCH_TOKEN=console.token).exit_code
        == 0
    )


def test_invalid_settings_do_not_block_operator_commands(console):
    edited = console.harness.daemon.directory / "edited.yaml"
    edited.write_text("state_dir: state\nfalse_alarms_per_moth: 2\n")
    assert (
        run_command("ack", console.open_episode()["episode_id"], "--config", edited).exit_code == 0
    )
    edited.write_text("state_dir: [state\n")
    assert "line" in run_command("status", "--config", edited).output


def test_failures_name_their_cause(console):
    for result, cause in [
        (
            run_command("status", "--url", f"http://127.0.0.1:{find_free_port()}"),
            "no daemon responds",
        ),
        (run_command("status", "--url", console.untrusted_origin), "without a Midwatch response"),
        (run_command("status", "--url", "localhost:9464"), "like http://"),
        (console.run_command("status", "nobody"), "nobody"),
        (console.run_command("ack", "no such"), "no episode 'no such'"),
        (console.run_command("mark", "x"), "nominal, anomaly"),
        (console.run_command("models", "rollback"), "needs a SOURCE"),
    ]:
        assert result.exit_code != 0
        assert cause in result.output


def test_status_imports_no_heavy_library(console):
    arguments = [
        "-X",
        "importtime",
        "-m",
        "midwatch.cli",
        "status",
        "--config",
        console.harness.daemon.config_path,
    ]
    imports = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, check=True
    )
    assert " click\n" in imports.stderr
    assert not re.findall(r" (numpy|pydantic|pyarrow|flask|rich|paho)\n", imports.stderr)
