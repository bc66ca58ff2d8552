"""Drives the system's Firefox by WebDriver BiDi. Playwright drives only its own build."""

import json
import shutil
from itertools import count

from websockets.sync.client import connect

from support.harness import TIMEOUT_SECONDS, Process, find_free_port, is_listening, wait_until

_PREFERENCES = {
    "network.dns.disabled": True,  # It must reach nothing but loopback addresses.
    "network.proxy.type": 0,
    "dom.ipc.processPrelaunch.enabled": False,
    "fission.autostart": False,
}


class Firefox(Process):
    def __init__(self, directory):
        self._port, self._command_ids = find_free_port(), count()
        self.errors = []  # Uncaught exceptions in pages.
        (directory / "user.js").write_text(
            "".join(
                f"user_pref({json.dumps(name)}, {json.dumps(value)});\n"
                for name, value in _PREFERENCES.items()
            )
        )
        program = shutil.which("firefox-esr") or shutil.which("firefox")
        assert program, "Firefox is not installed"
        options = ["--headless", "--profile", directory, f"--remote-debugging-port={self._port}"]
        super().__init__([program, *options, "about:blank"], directory / "firefox.log")
        self.environment["HOME"] = str(directory)

    def is_ready(self):
        return is_listening(self._port) and "BiDi listening" in self.read_output()

    def start(self):
        super().start()
        url = f"ws://127.0.0.1:{self._port}/session"
        self._connection = connect(url, proxy=None, open_timeout=TIMEOUT_SECONDS)
        self.send_command("session.new", capabilities={})
        self.send_command("session.subscribe", events=["log.entryAdded"])
        self.context = self.send_command("browsingContext.getTree")["contexts"][0]["context"]

    def __exit__(self, *exception_details):
        self._connection.close()
        super().__exit__(*exception_details)

    def send_command(self, method, **parameters):
        command_id = next(self._command_ids)
        self._connection.send(
            json.dumps({"id": command_id, "method": method, "params": parameters})
        )
        while (message := json.loads(self._connection.recv(TIMEOUT_SECONDS))).get(
            "id"
        ) != command_id:
            if message["params"].get("type") == "javascript":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def open_url(self, url):
        self.send_command(
            "browsingContext.navigate", context=self.context, url=url, wait="complete"
        )

    def wait_for_element(self, selector):
        locator = {"type": "css", "value": selector}
        return wait_until(
            lambda: self.send_command(
                "browsingContext.locateNodes", context=self.context, locator=locator
            )["nodes"],
            selector,
            interval=0.2,
        )[0]

    def click_element(self, selector):
        element = {"sharedId": self.wait_for_element(selector)["sharedId"]}
        steps = [
            {
                "type": "pointerMove",
                "x": 0,
                "y": 0,
                "origin": {"type": "element", "element": element},
            },
            {"type": "pointerDown", "button": 0},
            {"type": "pointerUp", "button": 0},
        ]
        actions = [{"type": "pointer", "id": "mouse", "actions": steps}]
        self.send_command("input.performActions", context=self.context, actions=actions)
