"""A lock that lets only one job at a time own an output folder.

Arrow's file systems cannot create a file on condition that it is absent. So a job writes a claim under a name of its
own and lists the folder: of two that do so at once, at least one sees the other, withdraws and tries again. The job
that sees no other claim owns the folder, and shows that with a heartbeat.

The owner may change the folder only while its claim exists, and it never writes the claim again. So if a paused owner
is mistaken for a dead one, that job fails, but the two jobs' files never mix.
"""

import fcntl
import logging
import os
import random
import re
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec

from ...params.errors import InputError, RunError
from .directory import DRAFT, Store

logger = logging.getLogger("rayform")

HEARTBEAT_SECONDS = 5.0
LEASE_SECONDS = 30.0
"""An owner on another machine counts as dead once it has been silent for this long."""

_TRACE = re.compile(r"\.rayform-([0-9a-f]{32})\.(?:claim|heartbeat)")


class Claim(msgspec.Struct, frozen=True):
    token: str

    @property
    def file(self) -> str:
        return f".rayform-{self.token}.claim"

    @property
    def heartbeat(self) -> str:
        return f".rayform-{self.token}.heartbeat"

    @property
    def lock(self) -> Path:
        """A local file that the claiming process keeps locked, so that others on its machine know at once if it
        lives.
        """
        return Path(tempfile.gettempdir(), f"rayform-{self.token}.lock")

    def require(self, store: Store) -> None:
        if not store.has(self.file):
            raise RunError(
                f"this job no longer owns the output {store.name}: another has taken it over, or it was deleted"
            )


@contextmanager
def ownership(store: Store) -> Iterator[Claim]:
    """Own the folder for the duration of the context. Raise InputError if another job owns it or it is unwritable."""
    claim, released = Claim(uuid.uuid4().hex), threading.Event()
    heart = threading.Thread(target=_beat, args=(store, claim, released), name="rayform-heartbeat", daemon=True)
    with claim.lock.open("xb", buffering=0) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        lock.write(os.fsencode(store.name))
        try:
            try:
                _acquire(store, claim)
            except OSError as error:
                raise InputError(f"cannot use the output {store.name}: {error}") from None
            heart.start()
            yield claim
        finally:
            released.set()
            if heart.is_alive():
                heart.join()
            with suppress(OSError):  # Leftover files will be treated as a dead owner's.
                store.delete(claim.heartbeat)
                store.delete(claim.file)
                claim.lock.unlink()


def _acquire(store: Store, claim: Claim) -> None:
    store.create()
    rivals = _Rivals(store)
    while True:
        store.write(claim.file, f"process {os.getpid()} on {socket.gethostname()}".encode())
        listing = store.listing()
        written = {name: (info.mtime_ns or 0) / 1e9 for name, info in listing.items() if _TRACE.fullmatch(name)}
        others = [Claim(match[1]) for match in map(_TRACE.fullmatch, listing) if match and match[1] != claim.token]
        if claim.file in written and all(rivals.is_gone(other, written, written[claim.file]) for other in others):
            break
        store.delete(claim.file)
        time.sleep(random.uniform(0, HEARTBEAT_SECONDS / 5))
    for other in others:
        store.delete(other.file)
        store.delete(other.heartbeat)
        if rivals.process_of(other) == "dead":
            with suppress(OSError):  # It may be another user's.
                other.lock.unlink()
    store.write(claim.heartbeat, b"")
    for name in filter(DRAFT.fullmatch, store.listing()):  # Listed anew, now that their writers have no claim.
        store.delete(name)


def _beat(store: Store, claim: Claim, released: threading.Event) -> None:
    while not released.wait(HEARTBEAT_SECONDS):
        with suppress(OSError):  # The store may be back before the lease ends.
            if store.has(claim.file):
                store.write(claim.heartbeat, b"")


class _Rivals:
    """Watches the claims of other jobs. Times are those of the store's clock, since machines need not agree."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._first_heard: dict[Claim, float] = {}
        self._first_seen: dict[tuple[Claim, float], float] = {}

    def is_gone(self, rival: Claim, written: dict[str, float], now: float) -> bool:
        """Return whether a rival job is dead, or False if it is too early to tell. Raise InputError if it is the
        owner.
        """
        if rival.file not in written or (process := self.process_of(rival)) == "dead":
            return True
        is_owner = rival.heartbeat in written
        heard = written[rival.heartbeat if is_owner else rival.file]
        if is_owner and (process == "alive" or self._first_heard.get(rival, heard) != heard):
            raise InputError(
                f"the output {self._store.name} is in use by another job{self._description(rival)}; "
                "wait for it or stop it, or choose another folder"
            )
        # A folder that was copied here may bring times from the future.
        silence = now - min(heard, self._first_seen.setdefault((rival, heard), now))
        if silence >= LEASE_SECONDS:
            return True
        if is_owner and rival not in self._first_heard:
            self._first_heard[rival] = heard
            logger.info("waiting up to %.0f s to see whether the output's last job still runs", LEASE_SECONDS - silence)
        return False

    def process_of(self, rival: Claim) -> Literal["alive", "dead", "unknown"]:
        with suppress(OSError), rival.lock.open("rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return "dead"
            except BlockingIOError:
                if lock.read() == os.fsencode(self._store.name):  # Otherwise this may be a copy of its folder.
                    return "alive"
        return "unknown"

    def _description(self, rival: Claim) -> str:
        try:
            return f" ({self._store.read(rival.file).decode(errors='replace'):.100})"
        except OSError:
            return ""
