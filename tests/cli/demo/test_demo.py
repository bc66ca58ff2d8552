"""One run of the demo, scraped by a real Prometheus, is shared by all tests that need a model."""

import json
import re
import runpy
import signal
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml
from playwright.sync_api import expect

from midwatch.cli.demo import scenario
from support.console_harness import PROJECT_ROOT, run_command, send_request, submit_form
from support.harness import MIDWATCH_COMMAND, Process, find_free_port, is_listening, wait_until

CONFIG = PROJECT_ROOT / "config"


class Demo(Process):
    def __init__(self, directory):
        self.port = find_free_port()
        options = ["--no-browser", "--port", str(self.port)]
        super().__init__([*MIDWATCH_COMMAND, "demo", *options], directory / "demo.log")

    def is_ready(self):
        return "Also try" in self.read_output()

    def kill_process(self):
        if self.process:
            self.stop()  # SIGKILL would orphan the demo's broker and daemon.

    def search_output(self, pattern):
        return re.search(pattern, self.read_output())[1]

    def run_subcommand(self, *arguments):
        result = run_command(*arguments, "--config", self.search_output(r"--config (\S+)"))
        assert result.exit_code == 0, result.output
        return result.output

    def get_fault_episode(self):
        listing = send_request(self.port, "/api/episodes").json
        episodes = listing["active"] + listing["recent"]
        return next(episode for episode in episodes if episode["channel"] == "battery_temp")


class Prometheus(Process):
    def __init__(self, directory, target_port):
        self.port = find_free_port()
        settings = yaml.safe_load((CONFIG / "prometheus.yml").read_text())
        del settings["alerting"]
        settings["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        settings["rule_files"] = [str(CONFIG / name) for name in settings["rule_files"]]
        settings["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{target_port}"]
        (directory / "prometheus.yml").write_text(yaml.safe_dump(settings))
        options = [
            f"--config.file={directory}/prometheus.yml",
            f"--storage.tsdb.path={directory}/prometheus",
            f"--web.listen-address=127.0.0.1:{self.port}",
        ]
        super().__init__(["prometheus", *options], directory / "prometheus.log")

    def is_ready(self):
        return is_listening(self.port) and send_request(self.port, "/-/ready").status == 200

    def query_values(self, query):
        response = send_request(self.port, f"/api/v1/query?{urlencode({'query': query})}")
        assert response.status == 200, response.text
        values = [series["value"][1] for series in response.json["data"]["result"]]
        return [value for value in values if value != "NaN"]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    with Demo(directory) as demo, Prometheus(directory, demo.port) as demo.prometheus:
        wait_until(
            lambda: "Ctrl-C" in demo.read_output() or demo.process.poll() is not None,
            "the scenario",
            280,
        )
        assert demo.process.poll() is None, demo.read_output()
        yield demo


def test_scenario_events_are_printed_in_order(demo):
    order = r"LEARNED.*TRAINED.*SIMULATOR[^\n]*battery_temp.*ALARM[^\n]*battery_temp.*SWAPPED"
    order += r".*ADVISORY[^\n]*tank_pressure[^\n]*reaches the limit"
    assert re.search(order, demo.read_output(), re.DOTALL), demo.read_output()


def test_every_dashboard_query_returns_data(demo):
    dashboard = json.loads((CONFIG / "grafana-dashboard.json").read_text())
    queries = [
        target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])
    ]
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        queries.append(series.replace("}", f',{label}!=""}}'))
    assert len(queries) > 20
    for query in queries:
        expanded_query = re.sub(r"\$(instance|source)", ".*", query).replace(
            "$__rate_interval", "1m"
        )
        wait_until(
            lambda expanded_query=expanded_query: demo.prometheus.query_values(expanded_query),
            expanded_query,
            timeout=20,
        )


def test_the_rules_use_metrics_that_exist_and_none_is_raised_by_a_healthy_daemon(demo):
    for name in set(re.findall(r"midwatch_\w+", (CONFIG / "prometheus-rules.yml").read_text())):
        wait_until(lambda name=name: demo.prometheus.query_values(name), name, timeout=20)
    assert demo.prometheus.query_values('ALERTS{alertstate="firing"}') == []
    metrics = send_request(demo.port, "/metrics").text
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)


def test_the_page_shows_the_fault_against_its_threshold_and_marks_it(demo, page):
    page.goto(
        demo.search_output(r"Operator page: (\S+)")
        + f"&episode={demo.get_fault_episode()['episode_id']}"
    )
    expect(page.locator("figure").first).to_contain_text("battery_temp")
    expect(page.locator(".chart-legend")).to_contain_text("expected at the trigger")
    lines = page.locator("figure", has_text="score").first.locator(".js-line")
    score, threshold = lines.first, lines.last
    assert score.bounding_box()["y"] < threshold.bounding_box()["y"]
    page.keyboard.press("m")
    submit_form(page, "heater stuck on", "Flight")
    expect(page.locator("#episode-actions")).to_contain_text("mark anomaly heater stuck on")
    page.get_by_role("button", name="Undo").click()
    page.locator("dialog .primary").click()
    expect(page.get_by_role("button", name="Mark nominal")).to_be_visible()


def test_marks_are_made_and_undone_from_the_command_line(demo):
    def get_verdicts():
        marks = send_request(demo.port, "/api/status").json["sources"][0]["marks"]
        return [mark["verdict"] for mark in marks]

    demo.run_subcommand(
        "mark", demo.get_fault_episode()["episode_id"], "nominal", "--why", "a planned test"
    )
    assert get_verdicts() == ["nominal"]
    demo.run_subcommand("mark", demo.get_fault_episode()["episode_id"], "--undo")
    assert get_verdicts() == []


def test_models_are_listed_rolled_back_and_pinned(demo, page):
    def find_model_id(output, state):
        return re.search(rf"(\S+) +{state} ", output)[1]

    newest = find_model_id(demo.run_subcommand("models"), "in use")
    assert (
        find_model_id(demo.run_subcommand("models", "rollback", scenario.SOURCE), "pinned")
        != newest
    )
    assert (
        find_model_id(demo.run_subcommand("models", "pin", scenario.SOURCE, newest), "pinned")
        == newest
    )
    page.goto(
        demo.search_output(r"Operator page: (\S+)") + f"&view=sources&source={scenario.SOURCE}"
    )
    page.get_by_role("button", name="Unpin").click()
    submit_form(page, "Flight")
    expect(page.get_by_role("button", name="Unpin")).to_have_count(0)
    assert find_model_id(demo.run_subcommand("models"), "in use") == newest


def test_sigterm_stops_all_processes_and_removes_the_directory(demo):
    demo.process.send_signal(signal.SIGTERM)
    assert demo.process.wait(30) == 0
    assert not Path(demo.search_output(r"--config (\S+)")).parent.exists()
    assert not is_listening(demo.port)
    assert not is_listening(int(demo.search_output(r"on 127.0.0.1:(\d+)")))


def test_embedded_broker_works_and_a_missed_deadline_fails(monkeypatch):
    monkeypatch.setattr(scenario, "_DEADLINE", scenario._START + 12 * scenario.HOUR)
    monkeypatch.setattr(signal, "signal", lambda *handler: None)
    result = run_command("demo", "--exit", "--embedded")
    assert result.exit_code == 1
    assert "amqtt" in result.output
    assert "the fault raised no alarm" in result.output


def test_the_dashboard_file_is_what_the_sdk_builds():
    build_dashboard = runpy.run_path(CONFIG / "grafana_dashboard.py")["build_dashboard"]
    assert (CONFIG / "grafana-dashboard.json").read_text() == build_dashboard()


def test_promtool_accepts_the_settings_and_passes_the_rule_tests():
    cases = Path(__file__).with_name("prometheus-rules.test.yml")
    subprocess.run(["promtool", "check", "config", CONFIG / "prometheus.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", cases], check=True)
    for alert in re.findall(r"alert: (\w+)", (CONFIG / "prometheus-rules.yml").read_text()):
        assert f"alertname: {alert}\n" in cases.read_text()
