"""The builders that a RayService's `serveConfigV2` names. Secrets come from each pod's environment."""

import functools
from typing import Any

from pydantic import Field
from ray.serve import Application

from baton_client.messages import Name
from baton_service.bridges.settings import Bridges
from baton_service.demo import policy_fields
from baton_service.deploy import applications
from baton_service.settings import FrontSettings, PolicySettings
from baton_service.validation import validated

# Redis, or a backbone's server, may still be starting.
_PATIENT: dict[str, Any] = {"max_constructor_retry_count": 100}


class ClusterSettings(FrontSettings):
    policy_names: list[Name] = Field(default=[])
    """Serve gives these to running replicas, so that a new policy restarts no other."""
    lerobot_key: str | None = Field(default=None, repr=False)

    @property
    def names(self) -> list[str]:
        return self.policy_names

    @property
    def shared_key(self) -> str | None:
        return self.lerobot_key


def policy(args: dict[str, Any]) -> Application:
    """Takes `name`, `settings` and `is_default`."""
    fields = policy_fields(args["settings"]) | {"name": args["name"]}
    settings = validated(PolicySettings, fields, "policies", args["name"])
    deployment = applications.policy_deployment().options(**_PATIENT)
    return deployment.bind(ClusterSettings, settings, args["is_default"])


def admin(args: dict[str, Any]) -> Application:
    return applications.admin_deployment().options(**_PATIENT).bind(ClusterSettings)


def bridge(args: dict[str, Any]) -> Application:
    """Takes `name` and `settings`, which must name its policy."""
    bridges = validated(Bridges, {args["name"]: args["settings"]}, "bridges")
    deployment = applications.bridge_deployment().options(**_PATIENT)
    return deployment.bind(functools.partial(ClusterSettings, bridges=bridges), args["name"], enrols=True)
