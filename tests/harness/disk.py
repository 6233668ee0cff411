"""A file system of its own on a loop device, which can fill up or lose its power. Needs root."""

import errno
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Self

from harness.system import wait_for

FORMAT = {
    # Nothing is left for the kernel to initialise in the background, and no blocks are kept for root.
    "ext4": ["mkfs.ext4", "-q", "-m0", "-b4096", "-i8192", "-Elazy_itable_init=0,lazy_journal_init=0"],
    "xfs": ["mkfs.xfs", "-q"],
}


class LoopDisk:
    def __init__(self, kind: str = "ext4", megabytes: int = 1024) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="disk-"))
        self.scratch.chmod(0o755)
        self.image, self.path = self.scratch / "image", self.scratch / "mounted"
        self.path.mkdir()
        with self.image.open("wb") as image:
            image.truncate(megabytes << 20)
        subprocess.run([*FORMAT[kind], self.image], check=True)
        self.mount()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        subprocess.run(["umount", "--lazy", self.path], check=False)
        shutil.rmtree(self.scratch)

    def mount(self) -> None:
        subprocess.run(["mount", "-o", "loop", self.image, self.path], check=True)

    def unmount(self) -> None:
        # Killed processes take a moment to let go of their files.
        command = ["umount", str(self.path)]
        wait_for(lambda: subprocess.run(command, capture_output=True).returncode == 0, "the disk to be free")
        # A mount namespace made meanwhile keeps a copy of the mount until its directory goes, and the
        # next mount would join that dead file system instead of recovering it.
        self.path.rmdir()
        self.path.mkdir()
        wait_for(lambda: not subprocess.check_output(["losetup", "-j", self.image]), "the loop device to go")

    def sync(self) -> None:
        subprocess.run(["sync", "--file-system", self.path], check=True)

    def fill(self, leave: int = 0) -> None:
        """Takes all the room but `leave` bytes."""
        with (self.path / "filler").open("ab", buffering=0) as filler:
            size = filler.tell()
            for step in (16 << 20, 1 << 20, 64 << 10, 4 << 10):
                # Syncing gives back the blocks that were only set aside.
                self.sync()
                try:
                    while True:
                        os.posix_fallocate(filler.fileno(), size, step)
                        size += step
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
            if leave:
                filler.truncate(size - leave)

    def make_room(self) -> None:
        os.truncate(self.path / "filler", 0)
        self.sync()

    def cut_power(self) -> None:
        """Whatever has not reached the disk is lost, and all I/O fails until it is mounted again."""
        subprocess.run(["xfs_io", "-x", "-c", "shutdown", self.path], check=True)
