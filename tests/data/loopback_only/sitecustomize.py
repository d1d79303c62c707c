"""Python runs this at start-up where its folder is on PYTHONPATH. It lets nothing leave the machine.

Each process writes its command line to the file that HFPAD_TEST_NETWORK_LOG names, and each host it was refused.
"""

import ipaddress
import os
import socket
import sys


def note(line):
    with open(os.environ["HFPAD_TEST_NETWORK_LOG"], "a") as log:
        log.write(f"{line}\n")


def is_local(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in (None, "", "localhost", socket.gethostname())


def refuse_other_hosts(event, args):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if not is_local(host):
        note(f"refused {host}")
        raise ConnectionRefusedError(f"This test may not reach {host}.")


note(f"started {' '.join(sys.orig_argv)!r}")
sys.addaudithook(refuse_other_hosts)
