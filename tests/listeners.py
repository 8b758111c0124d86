"""`listeners.py REPORT COMMAND...` runs a command in the test's own namespaces, and notes where it listens.

It also asks each Ray cluster that the command starts for its nodes, as a user who has no token.
"""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tuneproof.runtime import locks

WITHOUT_A_TOKEN = """
import sys, ray
try:
    ray._raylet.GcsClient(address=sys.argv[1]).get_all_node_info(timeout=60)
    print("let in")
except Exception as error:
    print(type(error).__name__, error)
"""


def watched(report):
    """The words to put between a namespace's prefix and a command."""
    return [sys.executable, __file__, report]


def assert_private(report):
    ports, answers, open_sockets = json.loads(report.read_text()).values()
    assert {address for address, *_ in ports} == {"127.0.0.1"}, ports
    assert answers and all(answer.startswith("AuthenticationError") for answer in answers), answers
    assert open_sockets == []
    # Each of Ray's processes has one port, behind the token. A second would be a library's, with no password.
    actors = [pid for _, name, pid in ports if re.search("TransferQueue|SimpleStorage|vLLMHttpServer", name)]
    assert len(actors) == len(set(actors)), ports


def listening():
    for connection in psutil.net_connections("inet"):
        if connection.status == psutil.CONN_LISTEN and connection.pid:
            with suppress(psutil.Error):
                yield connection.laddr, psutil.Process(connection.pid).name(), connection.pid


def sockets_open_to_others():
    paths = {Path(socket.laddr) for socket in psutil.net_connections("unix") if socket.laddr.startswith("/")}
    for path in paths:
        with suppress(FileNotFoundError):
            if all(folder.stat().st_mode & 0o011 for folder in path.parents):
                yield str(path)


def main(report, *command):
    assert psutil.net_if_addrs().keys() == {"lo"}, "Start this with harness.LOOPBACK_ONLY."
    run, ports, callers = subprocess.Popen(command), {}, []
    open_sockets = set()
    while run.poll() is None:
        open_sockets.update(sockets_open_to_others())
        for address, name, pid in listening():
            if name == "gcs_server" and address not in ports:
                call = [locks.python_of("verl"), "-c", WITHOUT_A_TOKEN, f"127.0.0.1:{address.port}"]
                variables = os.environ | {"RAY_AUTH_MODE": "disabled"}
                callers.append(subprocess.Popen(call, env=variables, stdout=subprocess.PIPE, text=True))
            ports[address] = name, pid
        time.sleep(1)
    found = sorted([address.ip.removeprefix("::ffff:"), *owner] for address, owner in ports.items())
    answers = [caller.communicate()[0] for caller in callers]
    Path(report).write_text(json.dumps({"ports": found, "answers": answers, "open sockets": sorted(open_sockets)}))
    return run.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
