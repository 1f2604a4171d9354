"""Words what pydantic finds as users should see it: the field, what was expected and what came."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from baton_client.errors import Refusal, describe

_SECRET_FIELDS = {"redis", "redis_password", "admin_token", "read_token", "api_key"}


def explain(errors: Iterable[Mapping[str, Any]], *within: str) -> str:
    """Words pydantic's errors."""
    sentences = []
    for error in list(errors)[:5]:
        field = ".".join(str(part)[:64] for part in (*within, *error["loc"]))
        if error["type"] == "value_error" and isinstance(error["input"], dict):  # ours, about several fields
            sentences.append(str(error["ctx"]["error"]))
        elif error["type"] == "extra_forbidden":
            sentences.append(f"{field}: there is no such field")
        elif error["type"] == "missing":
            sentences.append(f"{field}: expected a value, got nothing")
        else:
            is_secret = not _SECRET_FIELDS.isdisjoint(error["loc"][-1:])
            received = "a value that is not shown, as it may be secret" if is_secret else describe(error["input"])
            sentences.append(f"{field}: {error['msg']}, got {received}")
    return "; ".join(sentences)


def validated[Model: BaseModel](model: type[Model], value: object, *within: str) -> Model:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise Refusal("invalid", explain(error.errors(), *within)) from error
