"""Which robot runs which published predictor."""

from collections.abc import Sequence
from datetime import datetime

from baton_client.bundle import Manifest
from baton_client.messages import Assignment, Digest, Message, Name


class StoredPredictor(Message):
    hash: Digest
    name: str
    bytes: int
    uploaded_at: datetime
    manifest: Manifest
    shadowed_calls: int = 0
    disagreement: float | None = None
    """The mean over those calls of the RMS difference from the VLA, as a share of the actions' training range."""


class Publication(Message):
    number: int
    hash: Digest
    policy_fingerprint: str
    robots: list[Name] | None
    """None is every robot of that policy."""
    shadow: bool
    published_at: datetime
    rolled_back: bool = False


def assign(publications: Sequence[Publication], fingerprint: str, robot_id: str | None) -> Assignment:
    """The newest publication that reaches the robot acts. A shadow runs until a newer one, of either kind."""
    acting = shadow = None
    for publication in publications:
        reaches = publication.robots is None or robot_id in publication.robots
        if reaches and publication.policy_fingerprint == fingerprint and not publication.rolled_back:
            acting, shadow = (acting, publication.hash) if publication.shadow else (publication.hash, None)
    return Assignment(acting=acting, shadow=shadow)


def in_use(publications: Sequence[Publication]) -> dict[str, set[str | None]]:
    """By hash, the robots that are assigned it, where None stands for all that no publication names."""
    robots: set[str | None] = {None, *(robot for p in publications for robot in p.robots or ())}
    users: dict[str, set[str | None]] = {}
    for fingerprint in {publication.policy_fingerprint for publication in publications}:
        for robot in robots:
            assigned = assign(publications, fingerprint, robot)
            for digest in filter(None, (assigned.acting, assigned.shadow)):
                users.setdefault(digest, set()).add(robot)
    return users
