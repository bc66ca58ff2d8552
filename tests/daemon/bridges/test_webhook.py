import base64
import logging
import socket
import ssl
import subprocess

import msgspec
import pytest
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent

from midwatch.daemon.bridges.protocol import RejectedError, UnreachableError
from support.harness import find_free_port
from support.http_receivers import Receiver, make_bridge, make_message


def test_a_webhook_receives_the_unmodified_message(receiver):
    webhook = make_bridge("webhook", f"{receiver.url}/in?key=1", min_severity="WARNING")
    webhook.send(make_message(severity="WATCH"))
    webhook.send(make_message())
    (request,) = receiver.requests
    assert (request.path, request.decode_json()) == (
        "/in?key=1",
        msgspec.to_builtins(make_message()),
    )
    assert request.headers["Idempotency-Key"] == make_message().message_id


def test_the_cloudevents_sdk_reads_the_envelope(receiver):
    make_bridge("webhook", receiver.url, cloudevents=True).send(make_message())
    (request,) = receiver.requests
    event = JSONFormat().read(CloudEvent, request.body)
    assert request.headers["Content-Type"] == "application/cloudevents+json"
    assert (event.get_id(), event.get_type()) == ("e1-opened", "midwatch.episode.opened")
    assert event.get_data() == msgspec.to_builtins(make_message())


@pytest.mark.parametrize(
    ("status", "error"),
    [(400, RejectedError), *((status, UnreachableError) for status in (302, 401, 404, 429, 503))],
)
def test_only_a_rejection_status_drops_the_message(receiver, status, error):
    receiver.status = status
    with pytest.raises(error, match=str(status)):
        make_bridge("webhook", receiver.url).send(make_message())


def test_a_refused_connection_or_a_timeout_is_retryable():
    with pytest.raises(UnreachableError, match="refused"):
        make_bridge("webhook", f"http://127.0.0.1:{find_free_port()}").send(make_message())
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        webhook = make_bridge(
            "webhook", f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}", timeout="50ms"
        )
        with pytest.raises(UnreachableError, match="timed out"):
            webhook.send(make_message())


def test_secrets_are_read_for_each_request_and_never_logged(receiver, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    file = tmp_path / "secret"
    webhook = make_bridge("webhook", f"{receiver.url}/hunter2", token_file=file)
    with pytest.raises(UnreachableError, match="cannot read the secret"):
        webhook.send(make_message())
    file.write_text("hunter2\nsecond line")
    with pytest.raises(UnreachableError) as caught:
        webhook.send(make_message())
    file.write_text("hunter2\r\n")
    webhook.send(make_message())
    make_bridge("webhook", receiver.url, username="me", password_file=file).send(make_message())
    basic = base64.b64encode(b"me:hunter2").decode()
    authorization_headers = [request.headers["Authorization"] for request in receiver.requests]
    assert authorization_headers == ["Bearer hunter2", f"Basic {basic}"]
    assert "hunter2" not in caplog.text + str(caught.value)


def test_https_needs_a_certificate_from_a_trusted_authority(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = ["openssl", "req", "-x509", "-nodes", "-newkey", "ed25519", "-subj", "/CN=hook"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)
    https_receiver = Receiver()
    https_receiver.socket = context.wrap_socket(https_receiver.socket, server_side=True)
    url = https_receiver.url.replace("http", "https")
    with https_receiver:
        with pytest.raises(UnreachableError, match="CERTIFICATE_VERIFY_FAILED"):
            make_bridge("webhook", url).send(make_message())
        make_bridge("webhook", url, tls={"ca": cert}).send(make_message())
    assert len(https_receiver.requests) == 1
