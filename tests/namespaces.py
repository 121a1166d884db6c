"""Linux namespaces that end with the test: hosts with networks of their own, and small disks."""

import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest


def _can_be_made():
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        return False
    return (
        subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode == 0
    )


needs_namespaces = pytest.mark.skipif(
    not _can_be_made(), reason="namespaces need Linux, root and iproute2"
)


class Host:
    def __init__(self, pid):
        self.pid = pid

    def command(self, *words):
        """`words`, to be run inside. The process keeps its id."""
        return ["nsenter", f"--target={self.pid}", "--net", "--mount", "--wd=.", *map(str, words)]

    def run(self, *words):
        return subprocess.run(self.command(*words), check=True, stdout=subprocess.PIPE).stdout

    def path(self, inside):
        return Path(f"/proc/{self.pid}/root{inside}")


@contextmanager
def host():
    command = ["unshare", "--net", "--mount", "sh", "-c", "echo ready; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        made = Host(holder.pid)
        made.run("ip", "link", "set", "lo", "up")
        yield made


@contextmanager
def two_hosts():
    """With a cable between them, called link0 at each end, and no other network."""
    with host() as first, host() as second:
        peer = ["peer", "name", "link0", "netns", second.pid]
        first.run("ip", "link", "add", "name", "link0", "type", "veth", *peer)
        for number, each in enumerate([first, second], 1):
            each.address = f"10.77.0.{number}"
            each.run("ip", "address", "add", f"{each.address}/24", "dev", "link0")
            each.run("ip", "link", "set", "link0", "up")
        yield first, second
