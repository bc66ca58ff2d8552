import stat

import pytest
from flask import Request
from werkzeug.test import EnvironBuilder

from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.web.access import AccessPolicy, is_loopback
from midwatch.daemon.web.discovery import ensure_token, format_url
from midwatch.daemon.web.server import start_server
from midwatch.engine.errors import InputError
from support.console_harness import send_request

READ_PATHS = [
    "/",
    "/metrics",
    "/api/status",
    "/api/episodes",
    "/api/audit",
    "/api/active",
    "/api/audit.csv",
    "/api/rejects",
]
WRITE_PATHS = [
    "episodes/e/acknowledge",
    "episodes/e/mark",
    "episodes/acknowledge",
    "shelves",
    "models/pin",
    "models/rollback",
]


@pytest.mark.parametrize("path", READ_PATHS)
def test_only_local_requests_read_without_the_token(console, path):
    assert send_request(console.port, path).status == 200
    assert send_request(console.port, path, Host=f"localhost:{console.port}").status == 200
    for headers in [
        {"Host": f"rebound.test:{console.port}"},
        {"Host": "127.0.0.1.rebound.test"},
        {"Host": "[broken"},
        {"Origin": console.untrusted_origin},
        {"Origin": console.trusted_origin},
        {"Origin": "null"},
        {"X_Forwarded_For": "192.0.2.7"},
    ]:
        assert send_request(console.port, path, **headers).status == 401, headers
        assert (
            send_request(
                console.port, path, Authorization=f"Bearer {console.token}", **headers
            ).status
            == 200
        )


@pytest.mark.parametrize("path", WRITE_PATHS)
def test_no_change_is_made_without_the_token(console, path):
    for authorization in (
        "",
        "Bearer ",
        "Bearer é",
        f"Bearer {console.token[:-1]}",
        f"Basic {console.token}",
    ):
        assert (
            send_request(
                console.port, f"/api/{path}", {"who": "x"}, Authorization=authorization
            ).status
            == 401
        )


def test_health_needs_no_token(console):
    status, text = send_request(console.port, "/healthz", Host="midwatch.example")[::2]
    # Further lines name the configured channels that no earlier test has sent.
    assert (status, text.splitlines()[0]) == (200, "ok")


def test_non_loopback_listener_needs_the_token_for_any_host():
    def make_request(**headers):
        return Request(EnvironBuilder(headers={"Host": "127.0.0.1"} | headers).get_environ())

    access = AccessPolicy("t" * 16, is_loopback("0.0.0.0"), frozenset())
    assert not access.can_read(make_request())
    assert access.can_read(make_request(Authorization="Bearer " + "t" * 16))
    assert format_url("0.0.0.0", 1) == "http://127.0.0.1:1"
    assert format_url("::", 1) == "http://[::1]:1"


def test_token_is_private_persistent_and_never_logged(console, tmp_path):
    assert stat.S_IMODE((console.harness.daemon.state_directory / "token").stat().st_mode) == 0o600
    assert console.token not in console.harness.daemon.read_output()
    settings = Settings(state_dir=tmp_path)
    assert ensure_token(settings) == ensure_token(settings) != console.token


def test_configured_token_may_have_bom_and_crlf_but_not_be_short(tmp_path):
    settings = Settings(state_dir=tmp_path, http={"token_file": tmp_path / "secret"})
    (tmp_path / "secret").write_text("\ufeff0123456789abcdef \r\n")
    assert ensure_token(settings) == "0123456789abcdef"
    (tmp_path / "secret").write_text("\n")
    with pytest.raises(InputError, match="16 to 512"):
        ensure_token(settings)


def test_error_names_the_port_in_use(console, tmp_path):
    with pytest.raises(InputError, match=f"port {console.port} .*http.port"):
        start_server(None, Settings(state_dir=tmp_path, http={"port": console.port}))


FETCH_SCRIPT = """async ([url, options]) => {
  try { const response = await fetch(url, options);
        return [response.status, await response.text()]; }
  catch { return "blocked"; }
}"""


def test_another_site_in_a_signed_in_browser_can_neither_read_nor_change(console, page):
    episode = console.open_episode()
    page.goto(console.sign_in_url)
    page.get_by_role("button", name="Sign out").wait_for()
    acknowledge_path = f"/api/episodes/{episode['episode_id']}/acknowledge"
    post_options = {"method": "POST", "body": '{"who": "other site"}', "credentials": "include"}

    page.goto(f"{console.untrusted_origin}/config/")
    for path in ("/api/episodes", "/metrics"):
        assert page.evaluate(FETCH_SCRIPT, [console.url + path, {}]) == "blocked"
    page.evaluate(
        FETCH_SCRIPT, [console.url + acknowledge_path, post_options | {"mode": "no-cors"}]
    )
    with page.expect_event("console", lambda message: "frame-ancestors" in message.text):
        page.set_content(f'<iframe src="{console.url}/"></iframe>')

    page.goto(f"http://rebound.test:{console.port}/healthz")
    for path, options in (
        ("/api/episodes", {}),
        ("/metrics", {}),
        (acknowledge_path, post_options),
    ):
        status, text = page.evaluate(FETCH_SCRIPT, [path, options])
        assert status == 401
        assert episode["source"] not in text
    assert console.get_actions(episode) == []

    with page.expect_response("**/api/episodes?*"):
        page.goto(f"{console.url}/#token=a-token-planted-by-a-link")
    assert page.evaluate("localStorage.token") == console.token
