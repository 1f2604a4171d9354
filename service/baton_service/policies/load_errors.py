"""Turns the errors of LeRobot, transformers and the hub into a SetupError that says what to do."""

import contextlib
import re
from collections.abc import Iterator

from huggingface_hub.errors import GatedRepoError, HFValidationError

from baton_service.errors import SetupError

_REJECTED_NAME = re.compile(r": '(.+)'\.")  # the end of the hub's message about an invalid repository id
_CACHED_MODEL = re.compile(r"models--([^/\\]+)--([^/\\]+)")  # a directory of the hub's cache


@contextlib.contextmanager
def explained(failure: str, *, nested: bool = False) -> Iterator[None]:
    """Raise any error as a SetupError that starts with `failure`. A SetupError is prefixed only if `nested`.

    An error that the hub caused replaces `failure`, whose advice would be wrong for it.
    """
    try:
        yield
    except SetupError as error:
        if not nested:
            raise
        raise SetupError(f"{failure}: {error}") from error
    except Exception as error:
        causes = _list_causes(error)
        for cause in causes:
            if message := _explain_hub_error(cause):
                raise SetupError(message) from error
        # draccus reports only that a config is invalid, and its direct cause says why.
        reason = str(error.__cause__ or "").partition("\n")[0]
        raise SetupError(f"{failure}: {error}" + ("" if reason in str(error) else f" ({reason})")) from error


def _list_causes(error: BaseException | None) -> list[BaseException]:
    causes = []
    while error is not None and error not in causes:
        causes.append(error)
        error = error.__cause__
    return causes


def _explain_hub_error(error: BaseException) -> str | None:
    if isinstance(error, GatedRepoError):
        return (
            f"{error.repo_id} is gated on the hub. Accept its licence at https://huggingface.co/{error.repo_id}, "
            "then run `hf auth login`, or set HF_TOKEN to a token of that account"
        )
    if isinstance(error, HFValidationError) and (rejected := _REJECTED_NAME.search(str(error))):
        cached = _CACHED_MODEL.search(rejected[1])
        hub_id = f", {cached[1]}/{cached[2]}" if cached else ""
        return (
            f"the checkpoint takes its backbone or tokenizer from {rejected[1]}, which is neither a directory on this "
            "machine nor a hub id. Copy that directory from the training machine, or replace the path in config.json "
            f"and policy_preprocessor.json with the model's hub id{hub_id}"
        )
    return None
