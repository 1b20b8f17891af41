"""Run as a script: Temporal's server, with the port that it picks for its worker service taken before it binds it."""

import re
import socket
import subprocess
import sys
import time
from contextlib import suppress


def output_after_losing_the_port(command):
    """What the server prints until it dies, or None if it bound the port first."""
    with subprocess.Popen([*command, "--log-config"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as server:
        config = b""
        while not (picked := re.search(rb"worker:\s+rpc:\s+grpcPort: (\d+)\n", config)):
            config += next(server.stdout)
        with suppress(OSError), socket.create_server(("127.0.0.1", int(picked[1]))):
            return server.stdout.read().decode()
        server.kill()
        return None


if __name__ == "__main__":
    while (output := output_after_losing_the_port(sys.argv[1:])) is None:
        pass
    # Its banner and its death come within milliseconds, in either order. This is the worse order, drawn out.
    print(output, "Temporal Metrics:", flush=True)
    time.sleep(1)
    sys.exit(2)
