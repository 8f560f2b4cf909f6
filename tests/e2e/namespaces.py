"""Hosts made of network namespaces, each with a real sshd. Nothing touches the machine's own network."""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess

from harness import PROGRAM, wait_for

CLONE_NEWNET = 0x40000000
SSHD = "/usr/sbin/sshd"
_libc = ctypes.CDLL(None, use_errno=True)


def why_unavailable():
    if not all(map(shutil.which, ["ip", "ssh", SSHD])):
        return "needs iproute2, ssh and sshd"
    probe = "ip link add hub type bridge && ip link add type veth && mount -t tmpfs none /run"
    if subprocess.run(["unshare", "--net", "--mount", "sh", "-c", probe], capture_output=True).returncode:
        return "needs the right to make network and mount namespaces"
    return None


def ip(command, inside=None):
    enter = ["nsenter", f"--net=/proc/{inside}/ns/net"] if inside else []
    subprocess.run([*enter, "ip", *command.split()], check=True)


@contextlib.contextmanager
def own_network():
    """Moves this thread, and what it starts, into a new network with one bridge."""
    with open("/proc/thread-self/ns/net") as original:
        assert _libc.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            for command in ["link add hub type bridge", "address add 10.77.0.254/24 dev hub"]:
                ip(command)
            for link in ["lo", "hub"]:
                ip(f"link set {link} up")
            yield
        finally:
            assert _libc.setns(original.fileno(), CLONE_NEWNET) == 0


def make_ssh_config(folder):
    """Keys and settings for both ends. Returns the client's options."""
    for key in ["host_key", "user_key"]:
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known_hosts").write_text("10.77.0.* " + (folder / "host_key.pub").read_text())
    (folder / "sshd_config").write_text(
        f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\n"
        "StrictModes no\nPidFile none\nPasswordAuthentication no\n"
    )
    (folder / "ssh_config").write_text(
        f"IdentityFile {folder}/user_key\nIdentitiesOnly yes\nUserKnownHostsFile {folder}/known_hosts\n"
        "KexAlgorithms curve25519-sha256\nCiphers aes128-gcm@openssh.com\n"  # quicker than the defaults
    )
    return ["-F", str(folder / "ssh_config")]


@contextlib.contextmanager
def ssh_host(folder, number):
    """A host on the link hostNUMBER, which can't see the program that the test runs. Yields its address."""
    address = f"10.77.0.{number}"
    script = 'mount -t tmpfs none /run && mkdir /run/sshd && mount -t tmpfs none "$1" && exec "$2" -D -f "$3"'
    arguments = [PROGRAM.parent, SSHD, folder / "sshd_config"]
    with subprocess.Popen(["unshare", "--net", "--mount", "sh", "-c", script, "sh", *arguments]) as sshd:
        try:
            wait_for(
                lambda: os.readlink(f"/proc/{sshd.pid}/ns/net") != os.readlink("/proc/thread-self/ns/net")
            )
            ip(f"link add host{number} type veth peer name eth0 netns {sshd.pid}")
            ip(f"link set host{number} master hub up")
            for command in [f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"]:
                ip(command, inside=sshd.pid)
            wait_for(lambda: _accepts(address), "sshd")
            yield address
        finally:
            sshd.terminate()


def _accepts(address):
    with socket.socket() as probe:
        return probe.connect_ex((address, 22)) == 0
