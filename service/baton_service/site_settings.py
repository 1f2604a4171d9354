"""Where a service keeps its data and tokens. Apart from the other settings, so that commands start quickly."""

from pathlib import Path

import platformdirs
from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

TOKEN_FILE, READ_TOKEN_FILE = "admin-token", "read-token"


class SiteSettings(BaseSettings):
    """What the service and the commands that steer it share. A field that is not given is read from `BATON_<FIELD>`."""

    model_config = SettingsConfigDict(
        env_prefix="BATON_", env_nested_delimiter="__", env_ignore_empty=True, frozen=True
    )

    data_dir: Path = platformdirs.user_data_path("baton")
    admin_token: str | None = Field(default=None, pattern="^[!-~]+$", repr=False)
    """None uses the one in the data folder, which is generated on first use."""
    read_token: str | None = Field(default=None, pattern="^[!-~]+$", repr=False)
    """The same, for a token that can only read."""
