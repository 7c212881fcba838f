"""The one way to claim, write and replace a file or a folder. Every failure is one message that names the path.

A command first calls `check_file` or `check_folder` from `destinations`, which change nothing. It then holds
`claim_file` or `claim_folder` while it works, and writes through `replacing`, `replacing_folder` or `appending`.
"""

import itertools
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

from engine.errors import WidebeamError
from engine.io.paths import OURS, descriptor, is_empty, is_stream, real


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Report a system error in the block, such as a full disk, as a failure to write `path`."""
    try:
        yield
    except BrokenPipeError:  # the reader has left, which is not a failure
        raise
    except OSError as error:
        raise WidebeamError(f"cannot write {path}: {error.strerror or error}") from None


def claim_file(path: Path) -> AbstractContextManager[None]:
    """Refuse every other claim on this file until the block ends or the process dies. The file is not touched."""
    target = real(path)
    return _claim(path, target.with_name(f"{OURS}{sha256(os.fsencode(target.name)).hexdigest()[:12]}.lock"))


def claim_folder(path: Path) -> AbstractContextManager[None]:
    """Like `claim_file`. A missing folder is made, and is removed again if nothing was written into it."""
    return _claim(path, real(path) / f"{OURS}folder.lock")


@contextmanager
def _claim(path: Path, lock_file: Path) -> Iterator[None]:
    import filelock

    lock = filelock.FileLock(lock_file, thread_local=False)
    with writing(path):
        made = [folder for folder in lock_file.parents if not folder.exists()]
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise WidebeamError(f"another process is writing {path}: wait for it, or choose another output=") from None
    try:
        yield
    finally:
        with suppress(OSError):  # removed while it is still held, so that it is never another process's lock
            lock_file.unlink()
        lock.release()
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


def new_folder(path: Path) -> Path:
    """Make `path`, or else the first free one of `path_2`, `path_3` and so on. No two callers get the same folder."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            folder = path if number == 1 else path.with_name(f"{path.name}_{number}")
            with suppress(FileExistsError):
                folder.mkdir()
                break
    return folder


def _copy_permissions(original: Path, path: Path, owner_bits: int = 0) -> None:
    """Give `path` the owner, group and mode of `original`, if that exists and as far as the system allows."""
    if not original.exists():
        return
    status = original.stat()
    if hasattr(os, "chown"):
        for owner in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(path, *owner)
    with suppress(PermissionError):  # some file systems have no modes
        path.chmod(status.st_mode & 0o7777 | owner_bits)


@contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[Path]:
    """Yield an empty scratch file that takes the place of `path` once the block has succeeded.

    An existing file keeps its permissions, or takes those of `like` if that exists. A symbolic link stays, and the
    file that it points to is replaced.
    """
    target = real(path)
    scratch = _scratch_beside(target)
    with writing(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        original = like if like and like.exists() else target
        scratch.touch(0o600 if original.exists() else 0o666, exist_ok=False)
        try:
            _copy_permissions(original, scratch, owner_bits=0o600)
            yield scratch
            with scratch.open("ab") as file:  # some disks report that they are full only here
                os.fsync(file.fileno())
            _copy_permissions(original, scratch)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` once the block has succeeded. `path` must be missing or empty."""
    target = real(path)
    scratch = _scratch_beside(target)
    with writing(path):
        if not is_empty(target):
            raise WidebeamError(f"{path} is not an empty folder: choose another")
        scratch.mkdir(parents=True)
        try:
            _copy_permissions(target, scratch)
            yield scratch
            scratch.replace(target)  # the system refuses if another process has filled the folder meanwhile
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _scratch_beside(path: Path) -> Path:
    return path.parent / f"{OURS}{uuid.uuid4().hex[:12]}.tmp"


@contextmanager
def appending(path: Path | None) -> Iterator[BinaryIO]:
    """Open a file, a stream or standard output to add to its end."""
    with writing(path or "standard output"):
        number = descriptor(path) if path else 1
        # Sharing the descriptor keeps our output in order with whatever the shell writes to it before and after.
        with open(str(path) if number is None else number, "ab", closefd=number is None) as stream:
            yield stream


def write_text(path: Path, text: str) -> None:
    """Replace a file all at once, or add to a stream."""
    if is_stream(path):
        with appending(path) as stream:
            stream.write(text.encode())
    else:
        with replacing(path) as scratch:
            scratch.write_bytes(text.encode())


def write_lines(path: Path, lines: Iterable[str]) -> None:
    write_text(path, "".join(f"{line}\n" for line in lines))
