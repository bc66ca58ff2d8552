"""A Debian guest under qemu's software emulation, with a real systemd and no network device."""

import shlex
import socket
import subprocess
from contextlib import contextmanager

# Emulation is up to 40 times slower than the host, which may itself be loaded.
GUEST_TIMEOUT_SECONDS = 900


class Guest:
    """A root shell in the guest: the host's end of `tests/system/guest-agent`."""

    def __init__(self, connection):
        self._connection = connection
        connection.settimeout(GUEST_TIMEOUT_SECONDS)
        self._read_response()  # The agent sends one when it starts.

    def run_script(self, script, check=True):
        """Run `script` in bash, stopping at the first error. Return its stdout and stderr."""
        self._connection.sendall(script.encode() + b"\0")
        status, _, output = self._read_response().partition(" ")
        assert status == "0" or not check, f"exit status {status} from:\n{script}\n{output}"
        return output

    def write_file(self, path, text):
        self.run_script(f"install -D -m 644 <(printf %s {shlex.quote(text)}) {path}")

    def _read_response(self):
        response = b""
        while not response.endswith(b"\0"):
            chunk = self._connection.recv(65536)
            assert chunk, "qemu has exited"
            response += chunk
        return response[:-1].decode(errors="replace")


@contextmanager
def boot_guest(image_directory, agent_directory, shared_directories, console_path):
    """Boot the output of `tests/system/build-image`. Writes to its disk are discarded.

    `agent_directory` contains `guest-agent`, and is mounted at /mnt. `shared_directories` maps
    further mount points to directories of the host. All are read-only. The guest's journal is
    written to `console_path`.
    """
    mount_commands, share_options = [], []
    for index, (mount_point, path) in enumerate(
        {"/mnt": agent_directory, **shared_directories}.items()
    ):
        options = "ro,X-mount.mkdir,cache=loose,msize=512000"
        mount_commands.append(f"mount -t 9p -o {options} share{index} {mount_point}")
        share = f"local,path={path},mount_tag=share{index},security_model=none,readonly=on"
        share_options += ["-virtfs", f"{share},multidevs=remap"]
    kernel_arguments = [
        "root=/dev/vda rw console=ttyS0 quiet mitigations=off fsck.mode=skip",
        "systemd.wants=multi-user.target systemd.journald.forward_to_console=1",
        "systemd.mask=systemd-udev-trigger.service systemd.mask=serial-getty@ttyS0.service",
        *(f'systemd.run="{command}"' for command in [*mount_commands, "/mnt/guest-agent"]),
    ]
    host_socket, guest_socket = socket.socketpair()
    command = [
        *("qemu-system-x86_64", "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
        # Nehalem has the instructions that NumPy requires, and no AVX, which is slow to emulate.
        *("-accel", "tcg", "-cpu", "Nehalem", "-m", "3G", "-serial", f"file:{console_path}"),
        *("-kernel", image_directory / "vmlinuz", "-initrd", image_directory / "initrd.img"),
        *("-append", " ".join(kernel_arguments)),
        *("-drive", f"file={image_directory / 'root.img'},format=raw,if=virtio,snapshot=on"),
        *("-chardev", f"socket,id=agent,fd={guest_socket.fileno()}"),
        *("-device", "virtio-serial", "-device", "virtserialport,chardev=agent"),
        *share_options,
    ]
    with host_socket, subprocess.Popen(command, pass_fds=[guest_socket.fileno()]) as process:
        guest_socket.close()
        try:
            yield Guest(host_socket)
        finally:
            process.kill()
