"""Finds or downloads a checkpoint's directory, and checks that its files can be parsed."""

import json
import re
from pathlib import Path, PurePosixPath

from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download
from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from lerobot.utils.hub import split_hub_reference
from safetensors import safe_open

from baton_service.errors import SetupError
from baton_service.policies.load_errors import explained

_CONFIG = "config.json"
_TRAINING_FILES = ("checkpoints/*", "checkpoint-*/*", "*.pt", "*.pth", "*.bin")
_HUB_REFERENCE = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*/?(@.+)?")
_JSON_FILES = (
    *(_CONFIG, "adapter_config.json", "policy_p*processor.json", "model.safetensors.index.json"),
    *("processor_config.json", "statistics.json", "embodiment_id.json", "tokenizer/*.json", "backbone/*.json"),
)
_TENSOR_FILES = ("model.safetensors", "model-*.safetensors", "adapter_model.safetensors", "policy_p*.safetensors")
_MAX_LISTED = 5
_OPENPI_ADVICE = (
    "is an openpi checkpoint, which Baton does not load. Run it with openpi's `scripts/serve_policy.py`, and name "
    "that server as the policy's `upstream` (see docs/backends.md), or fine-tune `lerobot/pi05_base` with LeRobot"
)


def find_checkpoint(name: str, revision: str | None = None) -> Path:
    """Return the directory of `name`: a path, or `owner/repository[/subdirectory][@revision]` on the hub."""
    if name.startswith("gs://openpi-assets"):
        raise SetupError(f"{name} {_OPENPI_ADVICE}")
    with explained(f"cannot read {name}"):
        directory = Path(name)
        if directory.is_file():
            raise SetupError(f"expected a checkpoint's directory, got the file {name}; try {directory.parent}")
        if not directory.is_dir():
            directory = _download(name, revision)
        if not (directory / _CONFIG).is_file():
            paths = [path for depth in range(1, 7) for path in directory.glob("/".join("*" * depth))]
            raise _explain_layout(name, [path.relative_to(directory).as_posix() for path in paths])
        _check_files(directory)
        config = json.loads((directory / _CONFIG).read_bytes())
    if "type" not in config and "paligemma_variant" in config:  # openpi's conversion to PyTorch
        raise SetupError(f"{name} {_OPENPI_ADVICE}")
    return directory.resolve()


def _download(name: str, revision: str | None) -> Path:
    if not _HUB_REFERENCE.fullmatch(name):
        raise SetupError(f"expected a directory or a hub id, but {name!r} does not exist on this machine")
    with explained(f"{name!r} is neither a directory nor a model that the hub will give"):
        reference, revision = split_hub_reference(name, revision)
        parts = PurePosixPath(reference).parts
        repository, prefix = "/".join(parts[:2]), "".join(f"{part}/" for part in parts[2:])
        try:
            validate_repo_id(repository)
        except HFValidationError as error:
            raise SetupError(f"{name!r} is neither a directory nor a valid hub id: {error}") from error
        try:  # before the snapshot, which for a repository of checkpoints would download all of them
            hf_hub_download(repository, prefix + _CONFIG, revision=revision)
        except RemoteEntryNotFoundError:
            paths = [path for path in list_repo_files(repository, revision=revision) if path.startswith(prefix)]
            raise _explain_layout(str(reference), [path.removeprefix(prefix) for path in paths], revision) from None
        ignored = [prefix + pattern for pattern in _TRAINING_FILES]
        snapshot = snapshot_download(
            repository, revision=revision, allow_patterns=f"{prefix}*", ignore_patterns=ignored
        )
    return Path(snapshot, prefix)


def _explain_layout(name: str, paths: list[str], revision: str | None = None) -> SetupError:
    """Say what `name` holds instead of a config.json. `paths` are those of its files, relative to it."""
    files = set(map(PurePosixPath, paths))
    with_weights = {path.parent for path in files if path.suffix == ".safetensors"}
    checkpoints = sorted(str(path.parent) for path in files if path.name == _CONFIG and path.parent in with_weights)
    if checkpoints:
        suffix = f"@{revision}" if revision else ""
        listed = ", ".join(f"{name.rstrip('/')}/{path}{suffix}" for path in checkpoints[-_MAX_LISTED:])
        count = f" (the last {_MAX_LISTED} of {len(checkpoints)})" if len(checkpoints) > _MAX_LISTED else ""
        return SetupError(
            f"{name} has no {_CONFIG}, as its checkpoints are in subdirectories. Give one of{count}: {listed}"
        )
    if any(path.name in ("norm_stats.json", "_CHECKPOINT_METADATA", "manifest.ocdbt") for path in files):
        return SetupError(f"{name} {_OPENPI_ADVICE}")
    return SetupError(f"{name} has no {_CONFIG}; give the `pretrained_model` directory of a LeRobot checkpoint")


def _check_files(directory: Path) -> None:
    """LeRobot reports a damaged file as a missing one, or continues without it."""
    for patterns, parse in ((_JSON_FILES, _parse_json), (_TENSOR_FILES, _parse_tensor_header)):
        for path in (path for pattern in patterns for path in directory.glob(pattern)):
            with explained(f"cannot read {path}"):
                with path.open("rb") as file:
                    if file.read(64).startswith(b"version https://git-lfs"):
                        raise ValueError("it is a Git LFS pointer; run `git lfs pull` in that repository")
                parse(path)


def _parse_json(path: Path) -> None:
    data = path.read_bytes()
    if (encoding := json.detect_encoding(data)) != "utf-8":
        found = "UTF-8 with a byte order mark" if encoding == "utf-8-sig" else encoding.upper()
        raise ValueError(f"expected UTF-8, got {found}; save it as UTF-8 without a byte order mark")
    try:
        document = json.loads(data)
    except ValueError as error:
        raise ValueError(f"it is not valid UTF-8 JSON ({error}); correct it, or copy it again") from error
    if not isinstance(document, dict):
        raise ValueError(f"expected a JSON object, got {type(document).__name__}; copy it again")


def _parse_tensor_header(path: Path) -> None:
    with explained(f"{path} is truncated or damaged; download or copy it again"), safe_open(path, "pt"):
        pass
