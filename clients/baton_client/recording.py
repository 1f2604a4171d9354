"""Episodes on the robot's disk, one file each.

A file is a run of msgpack maps: a header, one map for each tick, and an ending.
"""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgpack

from baton_client.body import Sensed
from baton_client.errors import BatonError, Refusal
from baton_client.frames import JPEG_QUALITY, encode
from baton_client.messages import Message, PolicySpec, Source
from baton_client.planner import Decision
from baton_client.wire import Floats, pack

logger = logging.getLogger(__name__)

FORMAT = 1
SUFFIX = ".episode"
_BACKLOG_TICKS = 64


class Header(Message):
    prompt: str
    policy: PolicySpec
    robot: str | None
    control_hz: float | None


class Tick(Message):
    """In RGB and the policy's order. The observation came before the action."""

    images: dict[str, bytes]
    state: list[float]
    action: list[float]
    source: Source
    risk: float | None = None
    """That of the decision which chose the action."""


@dataclass(frozen=True)
class Recording:
    header: Header
    ticks: list[Tick]
    success: bool | None

    def save(self, path: Path) -> None:
        path.write_bytes(b"".join(_packed(self.header, self.ticks, lambda: self.success)))

    @classmethod
    def load(cls, path: Path) -> Recording:
        try:
            with path.open("rb") as file:
                header, *ticks, ending = msgpack.Unpacker(file)
            if (found := header.pop("format")) != FORMAT:
                raise BatonError(f"{path}: expected recording format {FORMAT}, got {found}; upgrade Baton")
            if ending["ticks"] != len(ticks):
                raise ValueError("ticks are missing")
            return cls(Header.model_validate(header, extra="ignore"), [Tick(**t) for t in ticks], ending["success"])
        except (OSError, ValueError, KeyError, TypeError, AttributeError, msgpack.UnpackException) as error:
            raise BatonError(f"{path} is not a whole recording: {error!r:.200}") from error


class Recorder:
    """Never deletes a recording: once the folder holds `max_gb`, new episodes are left out, with a warning."""

    def __init__(self, folder: str | os.PathLike[str], max_gb: float = 10.0) -> None:
        self.folder, self._max_bytes = Path(folder).expanduser(), max_gb * 1e9
        if not max_gb > 0:
            raise Refusal.invalid("max_gb", "a positive number", repr(max_gb))
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Refusal.invalid("folder", "one that can be written to", f"{folder}: {error.strerror}") from error

    def begin(self, header: Header, *, patient: bool) -> Take:
        """A `patient` take makes the caller wait for the disk. Any other is given up if the disk falls behind."""
        used = 0
        for path in self.folder.glob(f"*{SUFFIX}*"):
            with contextlib.suppress(FileNotFoundError):  # someone is collecting them
                used += path.stat().st_size
        name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(4)}{SUFFIX}"
        return Take(self.folder / name, header, self._max_bytes - used, patient)


class Take:
    """One episode being written by a thread of its own. It is kept whole or not at all."""

    def __init__(self, path: Path, header: Header, room: float, patient: bool) -> None:
        self._path, self._room, self._patient = path, room, patient
        self._queue: queue.Queue[tuple[Sensed, Floats, Decision] | None] = queue.Queue(_BACKLOG_TICKS)
        self._latest: tuple[Sensed, Floats, Decision] | None = None  # held back, as its action may be amended
        self._success: bool | None = None
        self._problem: str | None = None
        self._writer = threading.Thread(target=self._write, args=[header], name="baton-record", daemon=True)
        self._writer.start()

    def add(self, sensed: Sensed, action: Floats, decision: Decision) -> None:
        if self._latest:
            try:
                self._queue.put(self._latest, block=self._patient)
            except queue.Full:
                self._problem = "the disk or the processor fell behind"
        self._latest = (sensed, action, decision)

    def amend(self, action: Floats) -> None:
        if self._latest:
            self._latest = (self._latest[0], action, self._latest[2])

    def end(self, success: bool | None) -> Path | None:
        """Returns once the file is on disk."""
        self._success = success
        if self._latest:
            self._queue.put(self._latest)
        self._queue.put(None)
        self._writer.join()
        if self._problem:
            logger.warning("This episode was not recorded: %s.", self._problem)
        return self._path if self._path.exists() else None

    def _write(self, header: Header) -> None:
        partial, ticks = self._path.with_name(self._path.name + ".partial"), iter(self._queue.get, None)
        try:
            with partial.open("xb") as file:
                for data in _packed(header, self._encoded(ticks), lambda: self._success):
                    if self._problem or file.tell() + len(data) > self._room:
                        raise OSError(self._problem or f"{self._path.parent} has reached its cap")
                    file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if self._latest:
                partial.rename(self._path)
        except OSError as error:
            self._problem = str(error)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
            for _ in ticks:  # so that the control thread never waits for a writer that has gone
                pass

    def _encoded(self, ticks: Iterator[tuple[Sensed, Floats, Decision]]) -> Iterator[Tick]:
        for sensed, action, decision in ticks:
            images = {camera: encode(frame, None, JPEG_QUALITY) for camera, frame in sensed.images.items()}
            state, sent = sensed.state.tolist(), action.tolist()
            yield Tick(images=images, state=state, action=sent, source=decision.source, risk=decision.risk)


def _packed(header: Header, ticks: Iterable[Tick], success: Callable[[], bool | None]) -> Iterator[bytes]:
    """The outcome is asked for last."""
    yield pack({"format": FORMAT, **header.model_dump()})
    count = 0
    for tick in ticks:
        count += 1
        yield pack(tick.model_dump())
    yield pack({"ticks": count, "success": success()})
