"""Runs a command, and kills it when standard input closes.

This file is run as a script. Its standard input closes however the parent process ends, so a killed parent leaves no
server behind.
"""

import os
import subprocess
import sys
import threading


def _stop_when_parent_ends(child: "subprocess.Popen[bytes]") -> None:
    os.read(0, 1)
    child.kill()  # Every change is in SQLite's log already, and a graceful stop takes seconds.


if __name__ == "__main__":
    server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    threading.Thread(target=_stop_when_parent_ends, args=[server], daemon=True).start()
    sys.exit(server.wait())
