"""Real Docker engines, each in a network namespace of its own so that it touches nothing else."""

import contextlib
import io
import os
import secrets
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import docker

from tests.support.tools import environment, missing, program, run, until


def busybox_archive():
    """A root file system, made from the static busybox since no registry may be reachable."""
    busybox = program("busybox")
    if run("ldd", busybox, status=None).returncode == 0:
        missing("a static busybox (Debian: busybox-static)")
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        for folder in ("bin", "etc", "tmp"):
            entry = tarfile.TarInfo(folder)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o1777 if folder == "tmp" else 0o755
            archive.addfile(entry)
        archive.add(busybox, "bin/busybox")
        for applet in sorted(set(run(busybox, "--list").stdout.split()) - {"busybox"}):
            entry = tarfile.TarInfo(f"bin/{applet}")
            entry.type, entry.linkname = tarfile.SYMTYPE, "busybox"
            archive.addfile(entry)
    return buffer.getvalue()


class Engine:
    def __init__(self):
        if os.geteuid() != 0:
            missing("root, to start a Docker engine")
        for name in ("dockerd", "docker", "ip", "nsenter"):
            program(name)
        self._rootfs = busybox_archive()
        self.namespace = f"stower-{secrets.token_hex(4)}"
        if run("ip", "netns", "add", self.namespace, status=None).returncode:
            missing("leave to make a network namespace")
        self.folder = Path(tempfile.mkdtemp(prefix="engine-"))
        self.address = f"unix://{self.folder}/docker.sock"
        self.inside = ["nsenter", f"--net=/run/netns/{self.namespace}"]
        self._process = None

    def __enter__(self):
        try:
            run(*self.inside, "ip", "link", "set", "lo", "up")
            self.start()
            self.docker(
                "import", "-c", 'CMD ["sh"]', "-", "busybox", input=self._rootfs, text=False
            )
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        run("ip", "netns", "delete", self.namespace)
        run("umount", self.folder / "exec/netns/default", status=None)
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        folder = self.folder
        (folder / "daemon.json").write_text("{}")
        options = [
            f"--data-root={folder}/data",
            f"--exec-root={folder}/exec",
            f"--pidfile={folder}/pid",
        ]
        options += [f"--config-file={folder}/daemon.json", "--shutdown-timeout=1"]
        with (folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [*self.inside, "dockerd", "-H", self.address, *options],
                env=environment(),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

        def answers():
            assert self._process.poll() is None, (folder / "log").read_text()[-2000:]
            return self.docker("version", status=None).returncode == 0

        until(answers)

    def stop(self):
        if self._process is not None:
            self._process.terminate()
            self._process.wait(60)

    def docker(self, *arguments, **options):
        return run("docker", "-H", self.address, *arguments, **options)

    def ids(self, *options):
        return self.docker("ps", "-q", *options).stdout.split()

    def clear(self):
        clear(self.address)


def clear(address):
    """Take away all but the busybox image, from an engine or from Stower."""
    with contextlib.closing(docker.APIClient(address, version="1.41")) as client:

        def remove(how, *arguments, **options):
            with contextlib.suppress(docker.errors.APIError):  # It may be on its way out.
                how(*arguments, **options)

        def nothing_is_left():
            for container in (containers := client.containers(all=True)):
                remove(client.remove_container, container, force=True, v=True)
            return not containers

        until(nothing_is_left)
        for network in client.networks(filters={"type": "custom"}):
            remove(client.remove_network, network["Id"])
        for volume in client.volumes()["Volumes"] or ():
            remove(client.remove_volume, volume["Name"])
        for image in client.images():
            names = [name for name in image["RepoTags"] or () if not name.startswith("<none>")]
            for name in {*(names or [image["Id"]])} - {"busybox:latest"}:
                remove(client.remove_image, name, force=True)
