"""Drives Firefox through its own protocol, Marionette. Playwright cannot drive an ESR release."""

import contextlib
import itertools
import json
import socket
import subprocess
import time

_PREFERENCES = {
    "marionette.port": 0,  # Any free one, which Firefox then writes to a file in the profile.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
}


@contextlib.contextmanager
def started(program, profile):
    """Yields a function that takes a WebDriver command's name and parameters, and runs it."""
    profile.mkdir()
    lines = [f'user_pref("{name}", {json.dumps(x)});\n' for name, x in _PREFERENCES.items()]
    (profile / "user.js").write_text("".join(lines))
    port = profile / "MarionetteActivePort"
    arguments = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(arguments) as process:
        try:
            deadline = time.monotonic() + 120
            while not (port.exists() and port.read_text()):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            address = "127.0.0.1", int(port.read_text())
            with socket.create_connection(address, 300) as line, line.makefile("rb") as replies:

                def receive():
                    """A message is its length, a colon, and JSON."""
                    digits = itertools.takewhile(bytes.isdigit, iter(lambda: replies.read(1), b""))
                    return json.loads(replies.read(int(b"".join(digits))))

                def command(name, **parameters):
                    message = json.dumps([0, 0, f"WebDriver:{name}", parameters]).encode()
                    line.sendall(b"%d:%s" % (len(message), message))
                    *_, error, result = receive()
                    assert error is None, error
                    return result.get("value")

                receive()  # The greeting.
                command("NewSession")
                command("SetTimeouts", implicit=60_000, script=60_000)
                yield command
        finally:
            process.terminate()
