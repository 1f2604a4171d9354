"""Every field of the JSON files that NVIDIA's Isaac-GR00T saves with an N1.7 checkpoint.

A field is declared with the values that Baton implements, or listed as ignored because it does not affect actions in
NVIDIA's code. Any other field or value is rejected. Defaults are those of NVIDIA's code.
"""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator
from transformers import PretrainedConfig


class _Schema(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())
    ignored_fields: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if name not in cls.ignored_fields}


class ActionConfig(_Schema):
    rep: Literal["ABSOLUTE", "RELATIVE", "DELTA"] = "ABSOLUTE"
    """Only RELATIVE is converted. DELTA actions are served as the dataset stores them."""
    type: Literal["NON_EEF", "EEF"] = "NON_EEF"
    format: Literal["DEFAULT", "XYZ_ROT6D", "XYZ_ROTVEC"] = "DEFAULT"
    state_key: str | None = None


class Modality(_Schema):
    delta_indices: list[int] = Field(min_length=1)
    modality_keys: list[str] = Field(min_length=1)
    sin_cos_embedding_keys: list[str] | None = None
    mean_std_embedding_keys: list[str] | None = None
    action_configs: list[ActionConfig] | None = None
    exclude_state: bool = False


class Modalities(_Schema):
    """One embodiment's entry in `modality_configs`."""

    ignored_fields = frozenset({"mask", "rl_info"})  # training inputs

    video: Modality
    state: Modality
    action: Modality
    language: Modality | None = None


class ProcessorOptions(_Schema):
    """`processor_kwargs` in processor_config.json."""

    ignored_fields = frozenset(
        {
            *("random_rotation_angle", "color_jitter_params", "extra_augmentation_config", "state_dropout_prob"),
            *("max_state_dim", "max_action_dim", "max_action_horizon"),  # padding, which the model's sizes determine
            "use_mean_std",  # saved but never read: only `mean_std_embedding_keys` selects that normalization
        }
    )

    modality_configs: dict[str, Any]
    """By embodiment tag. Only the served embodiment is validated, as `Modalities`."""
    model_name: str | None = None
    model_type: Literal["qwen"] = "qwen"
    formalize_language: bool = True
    use_albumentations: bool = False
    letter_box_transform: bool = False
    image_target_size: tuple[PositiveInt, PositiveInt] | None = None
    image_crop_size: tuple[PositiveInt, PositiveInt] | None = None
    shortest_image_edge: PositiveInt | None = 256
    crop_fraction: float | None = Field(default=0.95, gt=0, le=1)
    use_percentiles: bool = False
    clip_outliers: bool = True
    apply_sincos_state_encoding: bool = False
    use_relative_action: bool = False
    exclude_state: bool = False
    strict_action_padding_mask: bool | None = False


class ProcessorFile(_Schema):
    """processor_config.json."""

    processor_class: Literal["Gr00tN1d7Processor"] = "Gr00tN1d7Processor"
    processor_kwargs: ProcessorOptions


class ModelConfig(_Schema):
    """config.json."""

    ignored_fields = frozenset(
        {
            # Written by transformers.
            *PretrainedConfig().to_dict().keys() - {"model_type"},
            *("torch_dtype", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id"),
            # Read in training only.
            *("tune_llm", "tune_top_llm_layers", "tune_visual", "tune_projector", "tune_diffusion_model"),
            *("tune_vlln", "tune_linear", "backbone_trainable_params_fp32", "model_revision", "attn_dropout"),
            *("noise_beta_alpha", "noise_beta_beta", "noise_s", "state_gaussian_noise_std", "random_history_crop"),
            # Copied to processor_config.json in training, and read from there.
            *ProcessorOptions.model_fields.keys() - {"model_name", "model_type", "strict_action_padding_mask"},
            *ProcessorOptions.ignored_fields - {"max_state_dim", "max_action_dim"},
            "use_albumentations_transforms",
            # Replaced by `--precision`, and by Baton's own attention and continuity.
            *("model_dtype", "load_bf16", "use_flash_attention", "rtc_ramp_rate"),
            # Never read.
            *("reproject_vision", "use_vl_self_attention"),
            # Baton never lets a request attend to the padding of a batch.
            "strict_vl_padding_mask",
            # LeRobot builds the model from these, with NVIDIA's defaults.
            *("backbone_embedding_dim", "hidden_size", "input_embedding_dim", "max_seq_len", "add_pos_embed"),
            *("use_vlln", "attend_text_every_n_blocks", "num_inference_timesteps", "num_timestep_buckets"),
        }
    )

    model_type: Literal["Gr00tN1d7"]
    model_name: str = "nvidia/Cosmos-Reason2-2B"
    backbone_model_type: Literal["qwen"] = "qwen"
    max_state_dim: PositiveInt = 132
    max_action_dim: PositiveInt = 132
    action_horizon: PositiveInt = 40
    max_num_embodiments: PositiveInt = 32
    state_history_length: PositiveInt = 1
    use_future_tokens: Literal[False] = False
    use_alternate_vl_dit: bool = True
    strict_action_padding_mask: bool | None = False
    # These are required, because LeRobot's defaults for them differ from NVIDIA's.
    select_layer: PositiveInt
    diffusion_model_cfg: dict[str, Any]
    vl_self_attention_cfg: dict[str, Any] | None


_Values = list[float] | list[list[float]]


class GroupStatistics(BaseModel):
    """One joint group's entry in statistics.json. Relative actions have one row for each step of a chunk."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    min: _Values
    max: _Values
    mean: _Values | None = None
    std: _Values | None = None
    q01: _Values | None = None
    q99: _Values | None = None
