"""How robots' messages differ from clean observations, as operators declare it, and for openpi's three examples."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, JsonValue

from baton_client.messages import ANY_CASE, Message
from baton_service.errors import SetupError

MAX_KEY_LENGTH = 200

Key = Annotated[str, Field(min_length=1, max_length=MAX_KEY_LENGTH)]
PresetName = Literal["libero", "droid", "aloha"]


def short_for(field: str) -> BeforeValidator:
    """Lets text stand for a map that has this field alone."""
    return BeforeValidator(lambda value: {field: value} if isinstance(value, str) else value)


class CameraMapping(Message):
    key: Key | None = None
    """Where robots put it. With one, the rest applies only to images that come under it."""
    colour_order: Annotated[Literal["rgb", "bgr", "rgba", "bgra"], ANY_CASE] = "rgb"
    """Of arrays. A JPEG or PNG says its own."""
    rotate: Literal[0, 90, 180, 270] = 0
    """Degrees clockwise."""
    mirror: bool = False
    """Whether to swap left and right, after rotating."""


class KeyMapping(Message):
    like: Annotated[PresetName | None, ANY_CASE] = None
    """Gives what the fields below leave out."""
    cameras: dict[str, Annotated[CameraMapping, short_for("key")]] = Field(default={})
    state: Annotated[list[Key], BeforeValidator(lambda keys: [keys] if isinstance(keys, str) else keys)] = Field(
        default=[]
    )
    """The keys of the parts to join, in order."""
    prompt: Key | None = None
    default_prompt: str | None = Field(default=None, pattern=r"\S")
    reply_steps: int | None = Field(default=None, ge=1)
    """Cuts each chunk to so many actions, for a client that insists on a length."""
    greeting: dict[str, JsonValue] = Field(default={})
    """More fields for a socket's first message, which openpi calls metadata."""

    def resolved(self, cameras: Collection[str], optional: Collection[str]) -> "KeyMapping":
        """With its preset written out for a policy's cameras. Raises SetupError if it does not fit them."""
        if unknown := sorted(self.cameras.keys() - set(cameras)):
            raise SetupError(f"mapping.cameras: expected the policy's cameras, of {list(cameras)}, got {unknown}")
        if self.like is None:
            return self
        preset, declared = PRESETS[self.like], {}
        for camera in cameras:
            own = self.cameras.get(camera, CameraMapping())
            declared[camera] = own.model_copy(update={"key": own.key or preset.key_of(camera)})
            if declared[camera].key is None and camera not in optional:
                raise SetupError(
                    f"mapping.cameras.{camera}: expected one of {list(preset.cameras)}, got nothing, and "
                    f"{self.like} has no camera of that name"
                )
        return self.model_copy(update={"cameras": declared, "state": self.state or list(preset.state)})


class Preset(NamedTuple):
    """What an example of openpi's sends. In a key, a dot means nesting and a slash does not."""

    cameras: dict[str, tuple[str, ...]]
    """Each key, and the names that datasets and checkpoints have for that camera."""
    state: dict[str, str]
    """Each key, and its slice of the state."""
    channels_first: bool = False

    def key_of(self, camera: str) -> str | None:
        return next((key for key, names in self.cameras.items() if camera in names), None)

    def template(self, cameras: Collection[str]) -> dict[str, Any]:
        """The message that such a client would send, for an upstream server."""
        message: dict[str, Any] = {key: f"$state{part}" for key, part in self.state.items()} | {"prompt": "$prompt"}
        for camera in cameras:
            if (key := self.key_of(camera)) is None:
                raise SetupError(f"upstream.cameras: expected {[n[0] for n in self.cameras.values()]}, got {camera!r}")
            outer, _, inner = key.rpartition(".")
            (message.setdefault(outer, {}) if outer else message)[inner] = f"$images.{camera}"
        return message


PRESETS: dict[str, Preset] = {
    "libero": Preset(
        {
            "observation/image": ("image", "agentview_image", "base_0_rgb"),
            "observation/wrist_image": ("wrist_image", "image2", "robot0_eye_in_hand_image", "left_wrist_0_rgb"),
        },
        {"observation/state": ""},
    ),
    "droid": Preset(
        {
            "observation/exterior_image_1_left": ("exterior_image_1_left", "exterior_1_left", "base_0_rgb"),
            "observation/wrist_image_left": ("wrist_image_left", "wrist_left", "left_wrist_0_rgb"),
        },
        {"observation/joint_position": "[:7]", "observation/gripper_position": "[7:]"},
    ),
    "aloha": Preset(
        {
            "images.cam_high": ("cam_high", "top", "base_0_rgb"),
            "images.cam_low": ("cam_low",),
            "images.cam_left_wrist": ("cam_left_wrist", "left_wrist_0_rgb"),
            "images.cam_right_wrist": ("cam_right_wrist", "right_wrist_0_rgb"),
        },
        {"state": ""},
        channels_first=True,
    ),
}
