"""Follows what the operator publishes: fetches bundles at any time, and swaps predictors between episodes."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import logging
import os
import random
import tempfile
from pathlib import Path

import httpx

from baton_client import predictor as runtime
from baton_client.bundle import MAX_BUNDLE_BYTES, file_hash
from baton_client.errors import PredictorError
from baton_client.messages import PredictorStatus, Report
from baton_client.predictor import Predictor, Provider
from baton_client.remote import Remote

logger = logging.getLogger(__name__)

_KEPT_BUNDLES = 8
_RETRY_S = (5.0, 15.0)
_BYTES_PER_S_WHILE_MOVING = 2e6  # a download must not crowd out the replies


class Updates:
    """`fetch` and `run` belong to the link's event loop, and `swap` to the control thread."""

    def __init__(self, remote: Remote, own: Predictor | None, provider: Provider | None) -> None:
        link = self._link = remote.link
        self._background, self._reporter, self._own, self._provider = remote.background, remote.reporter, own, provider
        self._cache = runtime.cache_folder() / "predictors"
        self._http = httpx.AsyncClient(
            base_url=link.address.http_url,
            headers=link.address.headers,
            verify=link.address.tls or False,  # without TLS there is nothing to verify, and loading roots is slow
            trust_env=False,
        )
        self.acting = own
        self.shadow: Predictor | None = None
        self.is_moving = False
        self._unusable: set[str] = set()
        self._problems: dict[str, str] = {}
        self._reported = PredictorStatus()

    @classmethod
    def started(cls, remote: Remote, own: Predictor | None, provider: Provider | None) -> Updates:
        """Waits for what is assigned now, and follows it from then on."""
        updates = cls(remote, own, provider)
        remote.background.wait(updates.fetch())
        updates.swap()
        remote.background.soon(lambda: remote.link.spawn(updates.run()))
        return updates

    def swap(self) -> None:
        """Loading holds the GIL, so it is done here and not behind a running control loop."""
        assigned = self._link.connection.assignment
        self.acting = (self._load(assigned.acting) or self.acting) if assigned.acting else self._own
        self.shadow = self._load(assigned.shadow) if assigned.shadow else None
        self._report()

    async def run(self) -> None:
        async with contextlib.aclosing(self._http):
            while True:
                assigned = self._link.connection.assignment
                if not await self.fetch():
                    with contextlib.suppress(asyncio.TimeoutError):
                        await asyncio.wait_for(self._link.changed(), random.SystemRandom().uniform(*_RETRY_S))
                elif self._link.connection.assignment == assigned:
                    await self._link.changed()

    async def fetch(self) -> bool:
        """Returns whether the cache now holds all that is assigned."""
        missing = [digest for digest in self._assigned() if not self._path(digest).exists()]
        for digest in missing:
            try:
                await self._download(digest)
                self._problems.pop(digest, None)
            except (httpx.HTTPError, OSError, PredictorError) as error:
                self._refuse(digest, error)
                self._report()
        return not any(digest in self._problems for digest in missing)

    def _assigned(self) -> list[str]:
        assigned = self._link.connection.assignment
        return [digest for digest in (assigned.acting, assigned.shadow) if digest]

    def _path(self, digest: str) -> Path:
        return self._cache / f"{digest}.ulap"

    async def _download(self, digest: str) -> None:
        self._cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._cache) as scratch:
            partial, found = Path(scratch) / "bundle", hashlib.sha256()
            with partial.open("wb") as file:
                async with self._http.stream("GET", f"/v1/predictors/{digest}") as reply:
                    async for piece in reply.raise_for_status().aiter_bytes():
                        found.update(piece)
                        file.write(piece)
                        if file.tell() > MAX_BUNDLE_BYTES:
                            break
                        await asyncio.sleep(self.is_moving * len(piece) / _BYTES_PER_S_WHILE_MOVING)
            if found.hexdigest() != digest:
                raise PredictorError(f"the download is damaged: its hash is {found.hexdigest()[:12]}")
            partial.replace(self._path(digest))
        for unused in sorted(self._cache.glob("*.ulap"), key=os.path.getmtime)[:-_KEPT_BUNDLES]:
            unused.unlink(missing_ok=True)

    def _load(self, digest: str) -> Predictor | None:
        for loaded in (self.acting, self.shadow, self._own):
            if loaded and loaded.hash == digest:
                return loaded
        path = self._path(digest)
        if digest in self._unusable or not path.exists():
            return None
        try:
            if file_hash(path) != digest:
                path.unlink()
                self._background.soon(self._link.notify)
                raise OSError("the cached copy was damaged, and is being fetched again")
            os.utime(path)
            predictor = Predictor(path, self._provider)
            predictor.manifest.require(self._link.policy)
        except (OSError, PredictorError) as error:
            if isinstance(error, PredictorError):
                self._unusable.add(digest)
            self._refuse(digest, error)
            return None
        return predictor

    def _refuse(self, digest: str, error: Exception) -> None:
        self._problems[digest] = f"{digest[:12]}: {str(error) or type(error).__name__}"[:500]
        logger.warning("Refused the published predictor %s", self._problems[digest])

    def _report(self) -> None:
        acting, shadow = self.acting, self.shadow
        status = PredictorStatus(
            acting=acting and acting.hash,
            shadow=shadow and shadow.hash,
            provider=acting and acting.provider,
            problem=next(filter(None, map(self._problems.get, self._assigned())), None),
        )
        if status != self._reported:
            self._reported = status
            self._reporter.send(Report(predictors=status))
