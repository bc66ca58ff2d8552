"""Named operators, by personal token or through a proxy, and TLS."""

import re
import shutil
import socket

import httpx
import pytest
from playwright.sync_api import expect

from midwatch.cli.client import find_daemon
from midwatch.daemon.settings.schema import load_settings
from midwatch.daemon.web.server import start_server
from midwatch.engine.errors import InputError
from support.console_harness import (
    PROJECT_ROOT,
    SECRETS,
    create_certificate,
    run_command,
    send_request,
)
from support.harness import Process, find_free_port, is_listening

JSON = {"Content_Type": "application/json"}
PROXY = {"X_Midwatch_Proxy_Secret": SECRETS["proxy"]}


def test_the_audit_log_records_the_identified_operator_whatever_was_typed(console):
    (episode,) = console.open_episodes({"volts": 1})
    path = f"/api/episodes/{episode['episode_id']}/acknowledge"
    for headers, status in [
        ({"Authorization": f"Bearer {SECRETS['guest']}"}, 403),
        ({"Authorization": f"Bearer {SECRETS['proxy']}"}, 401),
        ({"X_Forwarded_User": "power", **JSON}, 401),
        ({"X_Forwarded_User": "power", "X_Midwatch_Proxy_Secret": "wrong", **JSON}, 401),
        ({**PROXY, **JSON}, 401),
        ({"X_Forwarded_User": "unlisted", **PROXY, **JSON}, 403),
        ({"X_Forwarded_User": "power", **PROXY, "Content_Type": "text/plain"}, 400),
        ({"Authorization": f"Bearer {SECRETS['flight']}"}, 200),
        ({"X_Forwarded_User": "power", **PROXY, **JSON}, 200),
        ({"Authorization": f"Bearer {console.token}"}, 200),
    ]:
        assert send_request(console.port, path, {"who": "typed"}, **headers).status == status
    headers = {"X-Forwarded-User": "guest", "X_Forwarded_User": "power"}
    headers["X-Midwatch-Proxy-Secret"] = SECRETS["proxy"]
    assert (
        httpx.get(f"{console.url}/api/token", headers=headers, trust_env=False).json()["name"]
        == "guest"
    )
    actions = console.get_actions(episode)
    assert [(record["who"], record.get("identified_by")) for record in actions] == [
        ("typed", None),
        ("power", "proxy"),
        ("flight", "personal_token"),
    ]
    assert not any(secret in console.harness.daemon.read_output() for secret in SECRETS.values())


class Nginx(Process):
    """A TLS proxy with the `location` block of the manual, and the user `power`."""

    def __init__(self, directory, daemon_url):
        self.port = find_free_port()
        cert, key = create_certificate(directory)
        manual = (PROJECT_ROOT / "docs" / "deployment.md").read_text()
        location = re.search(r"```nginx\n(.*?)```", manual, re.DOTALL)[1]
        location = location.replace("http://127.0.0.1:9464", daemon_url)
        location = location.replace("/etc/nginx", str(directory))
        (directory / "midwatch.htpasswd").write_text("power:{PLAIN}password\n")
        temporary_paths = "".join(
            f"{name}_temp_path {directory}/{name};"
            for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        (directory / "nginx.conf").write_text(
            f"daemon off; master_process off; pid {directory}/pid; events {{}}"
            f"http {{ access_log off; {temporary_paths} server {{"
            f"listen 127.0.0.1:{self.port} ssl; ssl_certificate {cert}; ssl_certificate_key {key};"
            f"{location.replace('SECRET', SECRETS['proxy'])} }} }}"
        )
        program = shutil.which("nginx") or "/usr/sbin/nginx"
        command = [program, "-e", "stderr", "-c", directory / "nginx.conf"]
        super().__init__(command, directory / "nginx.log")

    def is_ready(self):
        return is_listening(self.port)


def test_page_behind_a_tls_proxy_acts_as_the_user_that_it_authenticated(console, browser, tmp_path):
    (episode,) = console.open_episodes({"volts": 1})
    credentials = {"username": "power", "password": "password"}
    with (
        Nginx(tmp_path, console.url) as proxy,
        browser.new_context(ignore_https_errors=True, http_credentials=credentials) as context,
    ):
        page = context.new_page()
        page.set_extra_http_headers({"X-Forwarded-User": "flight"})
        page.goto(f"https://127.0.0.1:{proxy.port}/#source={episode['source']}")
        expect(page.locator("#user")).to_have_text("power")
        expect(page.locator("#detail .js-line").first).to_be_attached()
        page.get_by_role("button", name="Acknowledge", exact=True).click()
        expect(page.locator("dialog label")).to_have_text(["Why"])
        page.keyboard.press("Enter")
        expect(page.locator("#episode-actions")).to_contain_text("power")
    assert console.get_actions(episode)[0]["identified_by"] == "proxy"


def write_settings(directory, http):
    (directory / "midwatch.yaml").write_text(f"state_dir: .\nhttp: {{port: 0, {http}}}")
    return directory / "midwatch.yaml"


def test_tls_is_served_directly_and_local_commands_trust_only_its_certificate(tmp_path):
    create_certificate(tmp_path)
    config = write_settings(tmp_path, "tls: {cert: cert.pem, key: key.pem}")
    server = start_server(None, load_settings(config))
    server.timeout = 3600  # If the idle connection below blocked the others, the test would fail.
    try:
        with socket.create_connection(("127.0.0.1", server.port)):
            client = find_daemon(config, None, None)
            assert client.url == f"https://127.0.0.1:{server.port}"
            assert client.get("token")["role"] == "operator"
        with pytest.raises(OSError):  # noqa: PT011 - A reset or an empty response.
            send_request(server.port, "/api/token")
        shutil.copy(create_certificate(tmp_path)[0], tmp_path / "certificate.pem")
        with pytest.raises(InputError, match="verify failed"):
            client.get("token")
    finally:
        server.stop()


@pytest.mark.parametrize(
    ("http", "cause"),
    [
        ("tls: {cert: token}", "http.tls needs a PEM certificate"),
        ("users: {a: {role: viewer}}", "needs a token_file"),
        ("users: {a: {role: viewer, token_file: short}}", "(http.users.a) must be 16"),
        (
            "users: {a: {role: viewer, token_file: token}}, proxy: {secret_file: token}",
            "same secret",
        ),
        ("proxy: {user_header: X-User}", "secret_file"),
    ],
)
def test_check_names_the_fault_in_the_access_settings(tmp_path, http, cause):
    (tmp_path / "token").write_text("0123456789abcdef")
    (tmp_path / "short").write_text("0123")
    result = run_command("check", "--config", write_settings(tmp_path, http))
    assert result.exit_code != 0
    assert cause in result.output
