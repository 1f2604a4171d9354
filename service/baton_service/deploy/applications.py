"""The Ray Serve applications: one for each policy, whose replicas own the robots' sockets; admin; and the bridges."""

import math
import re
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy

from baton_service.api.admin_app import PREFIX
from baton_service.deploy.autoscaling import replicas_for_load
from baton_service.deploy.replicas import AdminReplica, BridgeReplica, PolicyReplica
from baton_service.errors import SetupError
from baton_service.settings import PolicySettings, ServiceSettings

# To Serve, a socket is one request for its whole life.
MAX_SOCKETS = 4096
# A replica that is being replaced keeps serving its sockets this long: a stock openpi client cannot reconnect.
DRAIN_S = 3600
_COMMON: dict[str, Any] = {
    "max_constructor_retry_count": 1,
    "logging_config": {"enable_access_log": False},
    "health_check_period_s": 2,
    "health_check_timeout_s": 10,
    "ray_actor_options": {"num_cpus": 0},
}


def policy_deployment() -> serve.Deployment:
    lasting: dict[str, Any] = {"max_ongoing_requests": MAX_SOCKETS, "graceful_shutdown_timeout_s": DRAIN_S}
    return serve.deployment(PolicyReplica).options(**_COMMON | lasting)


def admin_deployment() -> serve.Deployment:
    return serve.deployment(AdminReplica).options(max_ongoing_requests=256, **_COMMON)


def bridge_deployment() -> serve.Deployment:
    return serve.deployment(BridgeReplica).options(**_COMMON)


def deploy(settings: ServiceSettings) -> None:
    """Deploys to the Ray cluster that this process has joined, and returns when every replica is warm."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    wanted = sum(settings.replicas_of(p)[1] * p.gpu_share for p in settings.policies if p.may_use_gpu)
    if 0 < gpus < round(wanted, 6):
        raise SetupError(f"replicas: expected them to fit {gpus} GPU(s), got {math.ceil(wanted)}; see also gpu_share")
    targets = [_policy_target(settings, policy, has_gpus=gpus > 0) for policy in settings.policies]
    targets.append(serve.RunTarget(admin_deployment().bind(settings.model_copy), name="admin", route_prefix=PREFIX))
    for name in settings.bridges.enabled():
        bridge = bridge_deployment().bind(settings.model_copy, name)
        targets.append(serve.RunTarget(bridge, name=f"bridge-{name}", route_prefix=None))
    try:
        serve.run_many(targets)
    except RuntimeError as error:
        # A replica's exception reaches us only as the text of its traceback.
        for name, application in serve.status().applications.items():
            tracebacks = "\n".join(part.message for part in application.deployments.values())
            if ours := re.findall(r"SetupError: (.+)", tracebacks):
                raise SetupError(f"{name}: " * bool(settings.other_policies) + ours[-1]) from error
        raise


def _policy_target(settings: ServiceSettings, policy: PolicySettings, *, has_gpus: bool) -> serve.RunTarget:
    least, most = settings.replicas_of(policy)
    scaling: dict[str, Any] = {"num_replicas": least}
    if most > least:
        scaling = {
            "autoscaling_config": AutoscalingConfig(
                min_replicas=least,
                max_replicas=most,
                metrics_interval_s=2,
                look_back_period_s=6,
                upscale_delay_s=settings.scale_up_after_s,
                downscale_delay_s=settings.scale_down_after_s,
                policy=AutoscalingPolicy(policy_function=replicas_for_load),  # type: ignore[no-untyped-call]
            )
        }
    resources = {"num_cpus": 0, "num_gpus": policy.gpu_share * (has_gpus and policy.may_use_gpu)}
    deployment, is_default = (
        policy_deployment().options(ray_actor_options=resources, **scaling),
        policy is settings.policy,
    )
    prefix = "/" if is_default else f"/v1/policies/{policy.name}"
    application = deployment.bind(settings.model_copy, policy, is_default)
    return serve.RunTarget(application, name=f"policy-{policy.name}", route_prefix=prefix)
