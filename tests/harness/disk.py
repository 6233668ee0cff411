"""A file system of its own on a loop device, which can fill up or lose its power. Needs root."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Self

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
        subprocess.run(["umount", self.path], check=True)

    def cut_power(self) -> None:
        """Whatever has not reached the disk is lost, and all I/O fails until it is mounted again."""
        subprocess.run(["xfs_io", "-x", "-c", "shutdown", self.path], check=True)
