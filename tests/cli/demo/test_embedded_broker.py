import sys

import psutil

from support.harness import Process, find_free_port, is_listening


def test_embedded_broker_listens_on_loopback_only(tmp_path):
    port = find_free_port()
    command = [sys.executable, "-m", "midwatch.cli.demo.embedded_broker", str(port)]
    broker = Process(command, tmp_path / "broker.log")
    broker.is_ready = lambda: is_listening(port)
    with broker:
        sockets = psutil.Process(broker.process.pid).net_connections()
    assert [socket.laddr for socket in sockets if socket.status == "LISTEN"] == [
        ("127.0.0.1", port)
    ]
