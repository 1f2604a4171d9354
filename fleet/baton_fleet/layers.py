"""A robot's schedule is the fleet's fields, under its group's, under its own."""

import functools
import hashlib
import json
from typing import Any, Literal, NamedTuple

from baton_client.errors import Refusal
from baton_client.schedule import Schedule

Level = Literal["fleet", "group", "robot"]
_LEVELS: tuple[Level, ...] = ("fleet", "group", "robot")


def to_layer(fields: Schedule | dict[str, Any]) -> str:
    """Only the fields that were given."""
    return json.dumps(fields if isinstance(fields, dict) else fields.model_dump(exclude_unset=True), sort_keys=True)


def replace_fields(old_fields: dict[str, Any], schedule: Schedule | None) -> dict[str, Any]:
    """Return the fields that `schedule` sets, and any pause in `old_fields`: only `paused: false` lifts one."""
    pause = {"paused": True} if old_fields.get("paused") else {}
    return pause | (schedule.model_dump(exclude_unset=True) if schedule else {})


class Layers(NamedTuple):
    """Each as it is stored."""

    fleet: str = "{}"
    group: str = "{}"
    robot: str = "{}"

    @property
    def schedule(self) -> Schedule:
        return _resolve(self)[0]

    @property
    def sources(self) -> dict[str, Level]:
        """The level of each field that is not at the built-in default."""
        return _resolve(self)[1]

    @property
    def etag(self) -> str:
        return make_etag(self)

    def check_local_fraction(self, level: Level, about: str, previous_layer: str | None) -> None:
        """Raise Refusal if the write to `level` introduces a `local_fraction` above `max_local_fraction`.

        A stored value that a higher level has since capped is accepted, so that it cannot block a pause.
        """
        fields, maximum = json.loads(getattr(self, level)), self.schedule.max_local_fraction
        requested = fields.get("local_fraction", 0)
        is_new = requested != json.loads(previous_layer or "{}").get("local_fraction", 0)
        if maximum is not None and requested > maximum and (is_new or "max_local_fraction" in fields):
            expected = f"at most max_local_fraction, {maximum}"
            raise Refusal.invalid(f"local_fraction of {about}", expected, str(requested))


def make_etag(value: object) -> str:
    return f'"{hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]}"'


def require_match(etag: str, if_match: str | None) -> None:
    if if_match and not {"*", etag.strip('"')} & {
        tag.strip().removeprefix("W/").strip('"') for tag in if_match.split(",")
    }:
        raise Refusal("stale", "If-Match: it has changed since you read it; read it again")


@functools.lru_cache(maxsize=4096)
def _resolve(layers: Layers) -> tuple[Schedule, dict[str, Level]]:
    fields: dict[str, Any] = {}
    sources: dict[str, Level] = {}
    for level, layer in zip(_LEVELS, layers, strict=True):
        for field, value in json.loads(layer).items():
            if not (field == "paused" and fields.get("paused")):  # no level can lift another's pause
                fields[field], sources[field] = value, level
    if (ceiling := fields.get("max_local_fraction")) is not None and fields.get("local_fraction", 0) > ceiling:
        fields["local_fraction"], sources["local_fraction"] = ceiling, sources["max_local_fraction"]
    return Schedule.model_validate(fields), sources
