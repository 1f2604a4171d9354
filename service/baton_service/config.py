"""Reads `baton.yaml`, and the other documents that operators write."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError

from baton_client.errors import describe
from baton_service.demo import policy_fields
from baton_service.errors import SetupError
from baton_service.settings import PolicySettings, ServiceSettings
from baton_service.validation import validated


class _Constructor(SafeConstructor):
    def construct_scalar(self, node: Any) -> Any:
        """JSON escapes an emoji as a surrogate pair, which YAML would read as two invalid characters."""
        return super().construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16")


def read_document(path: Path) -> dict[str, Any]:
    """YAML 1.2, of which JSON is a part. A repeated key is an error."""
    parser = YAML(typ="safe", pure=True)
    parser.Constructor = _Constructor
    try:
        document = parser.load(path)
    except (OSError, YAMLError, ValueError, TypeError, RecursionError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    if not isinstance(document, dict):
        raise SetupError(f"{path}: expected a map of settings, got {describe(document)}")
    return document


def _resolve_checkpoint(section: dict[str, Any], base_directory: Path) -> None:
    """Make `checkpoint` absolute if it names a directory relative to `base_directory`."""
    checkpoint = section.get("checkpoint")
    if isinstance(checkpoint, str) and checkpoint != "demo" and (base_directory / checkpoint).is_dir():
        section["checkpoint"] = str(base_directory.resolve() / checkpoint)


def read_config(path: Path, **overrides: Any) -> ServiceSettings:
    """Paths are relative to the file, and its first policy is the default."""
    fields = {str(name): value for name, value in read_document(path).items()}
    policies = fields.pop("policies", None)
    if not isinstance(policies, dict) or not policies or not all(isinstance(each, dict) for each in policies.values()):
        raise SetupError(f"policies: expected a map from each name to its settings, got {describe(policies)}")
    if unknown := [name for name in fields if name in ("policy", "other_policies") or name.startswith("_")]:
        raise SetupError(f"{unknown[0]}: there is no such setting")
    for name, policy in policies.items():
        if "name" in policy:
            raise SetupError(f"policies.{name}.name: there is no such setting, as its key names it")
        _resolve_checkpoint(policy, path.parent)
        if isinstance(upstream := policy.get("upstream"), dict):
            _resolve_checkpoint(upstream, path.parent)
    if isinstance(fields.get("data_dir"), str):
        fields["data_dir"] = path.parent / Path(fields["data_dir"]).expanduser()
    if isinstance(bridges := fields.get("bridges"), dict):
        fields["bridges"] = {name: {} if bridge is None else bridge for name, bridge in bridges.items()}  # `groot:`
        if isinstance(lerobot := bridges.get("lerobot"), dict) and isinstance(lerobot.get("zenoh_config"), str):
            lerobot["zenoh_config"] = path.parent.resolve() / Path(lerobot["zenoh_config"]).expanduser()
    first, *others = (
        validated(PolicySettings, policy_fields(policy) | {"name": name}, "policies", str(name))
        for name, policy in policies.items()
    )
    return ServiceSettings(policy=first, other_policies=others, **fields | overrides)
