"""GR00T N1.7's serving pass for one embodiment, over the weights of LeRobot's module."""

import copy
from typing import Any

import torch
from lerobot.policies.groot.groot_n1_7 import GR00TN17, GR00TN17Config
from lerobot.policies.groot.modeling_groot import GrootPolicy
from torch import Tensor, nn
from torch.nn import functional

from baton_service.engine.sampler import Prefix
from baton_service.errors import SetupError, Untuned
from baton_service.kernels.plain import Own, Shared, Stream
from baton_service.policies.blocks import Block, Parts
from baton_service.policies.expert import ActionEmbedding, Branches
from baton_service.policies.family import Family, Weights
from baton_service.policies.groot_processing import GrootProcessing
from baton_service.policies.layers import Affine, Compute, Norm, Projection, apply
from baton_service.policies.qwen3_vl import Qwen3VL


def _parts(block: Any, *, cross: bool = False) -> Parts:
    attention = block.attn1
    if block.pos_embed is not None:
        raise Untuned("its transformer blocks add positional embeddings")
    return Parts(
        norms=(getattr(block.norm1, "norm", block.norm1), block.norm3),
        qkv=[attention.to_q] if cross else [attention.to_q, attention.to_k, attention.to_v],
        out=attention.to_out[0],
        up=[block.ff.net[0].proj],
        down=block.ff.net[2],
        activation=block.activation_fn,
        head_dim=block.attention_head_dim,
    )


def _modulation(scale: Tensor, shift: Tensor) -> Tensor:
    return torch.stack([1 + scale, shift], 1)


class Groot(nn.Module):
    """Implements `FlowModel`. Odd blocks attend among the state and the actions; even ones to text or to images."""

    refiners: Any
    embed_state: Any
    expert: Any
    text_slots: Tensor
    positions: Tensor
    step_inputs: Tensor  # (steps, blocks + 1, 2 norms, scale and shift, width)

    def __init__(self, policy: Any, processing: GrootProcessing, compute: Compute) -> None:
        super().__init__()
        config, head = policy._groot_model.config, policy._groot_model.action_head
        dit = head.model
        self._state_count, self._padded_state_dim = len(processing.state_offsets), config.max_state_dim
        if config.state_history_length != self._state_count:
            raise SetupError(
                f"config.json: state_history_length: expected {self._state_count}, for the state offsets "
                f"{processing.state_offsets}, got {config.state_history_length}"
            )
        if not (config.use_alternate_vl_dit and config.use_vlln and config.add_pos_embed):
            raise Untuned("it turns off use_alternate_vl_dit, use_vlln or add_pos_embed")
        if dit.config.norm_type != "ada_norm" or dit.config.norm_elementwise_affine or not dit.config.attention_bias:
            raise Untuned("its action head has other norms or biases than N1.7's")

        def own(layer: Any) -> Affine:
            return Affine(layer.W[processing.embodiment].T, layer.b[processing.embodiment])

        self._fit, self.first_resize = processing.fit_images, processing.first_resize
        self.image_size = processing.image_size
        template, grids = (part.to(torch.get_default_device()) for part in processing.layout())
        qwen = policy._groot_model.backbone.model.model
        self.backbone = Qwen3VL(compute, qwen, processing.image_processor, template, grids, processing.max_tokens)
        self.register_buffer("text_slots", (template != qwen.config.image_token_id).nonzero()[:, 0])
        self.backbone_norm = Norm(compute, head.vlln)
        refiners = getattr(head.vl_self_attention, "transformer_blocks", [])
        self.refiners = nn.ModuleList(Block(compute, _parts(block)) for block in refiners)
        self.encode_angles = copy.deepcopy(processing.angle_encoding)
        self.embed_state = nn.Sequential(
            Projection(compute.exact(), own(head.state_encoder.layer1)),
            nn.ReLU(),
            Projection(compute.exact(), own(head.state_encoder.layer2)),
        )

        compute, blocks = compute.unquantised(), dit.transformer_blocks
        self.depth, self.dtype = len(blocks), compute.dtype
        self.expert = nn.ModuleList(Block(compute, _parts(b, cross=i % 2 == 0)) for i, b in enumerate(blocks))
        # Cross keys and values never change between steps: one product makes all of text's, and one all of images'.
        self.text_blocks = list(range(0, self.depth, 2 * dit.attend_text_every_n_blocks))
        self.image_blocks = [index for index in range(0, self.depth, 2) if index not in self.text_blocks]
        if not self.image_blocks:
            raise Untuned("its action head never attends to images")
        self.read_text, self.read_images = (
            Projection(compute, *(part for i in group for part in (blocks[i].attn1.to_k, blocks[i].attn1.to_v)))
            for group in (self.text_blocks, self.image_blocks)
        )
        self.guidable_layers = tuple(range(1, self.depth, 2))
        # The ACG authors perturb blocks 7, 9 and 11 of N1's 16: here 15, 19 and 23 of 32.
        self.default_layers = tuple(sorted({(end * self.depth // 16 - 1) | 1 for end in (8, 10, 12)}))

        # Masked steps are left out, and masked columns get no weight, so that neither can affect an action.
        horizon, read_columns = processing.unpadded_shape or (config.action_horizon, config.max_action_dim)
        steps = config.num_inference_timesteps
        self.noise_shape, self.step_size = (horizon, config.max_action_dim), 1 / steps
        self.branches = Branches(torch.ones(1 + horizon, 1 + horizon).bool(), torch.eye(1 + horizon).bool())
        self.register_buffer("positions", head.position_embedding.weight[:horizon].float())
        times = torch.tensor([int(step / steps * config.num_timestep_buckets) for step in range(steps)])
        encoder = head.action_encoder
        weight, bias = own(encoder.W1)
        weight = functional.pad(weight[:, :read_columns], (0, config.max_action_dim - read_columns))
        mlp = (Affine(weight, bias), own(encoder.W2), own(encoder.W3))
        self.embed_action = ActionEmbedding(compute, *mlp, encoder.pos_encoding(times))

        time = functional.silu(copy.deepcopy(dit.timestep_encoder).float()(times))
        unchanged = _modulation(*torch.zeros(2, *time.shape))
        table = [torch.stack([_modulation(*apply(b.norm1.linear, time).chunk(2, 1)), unchanged], 1) for b in blocks]
        # The last entry holds the output norm's modulation, and the action embedding's constant.
        closing = _modulation(*apply(dit.proj_out_1, time).chunk(2, 1)[::-1])
        table.append(torch.stack([closing, self.embed_action.constants[:, None].expand_as(closing)], 1))
        self.register_buffer("step_inputs", torch.stack(table, 1))

        self.norm, first = Norm(compute, dit.norm_out), own(head.action_decoder.layer1)
        folded = Affine(first.weight.float() @ dit.proj_out_2.weight.float(), apply(first, dit.proj_out_2.bias))
        self.read_out = nn.Sequential(
            Projection(compute, folded), nn.ReLU(), Projection(compute.exact(), own(head.action_decoder.layer2))
        )

    def fit_images(self, frames: Tensor) -> Tensor:
        return self._fit(frames, self.positions.device)

    def encode_prefix(self, images: Tensor, tokens: Tensor, token_counts: Tensor, state: Tensor) -> Prefix:
        start = self.backbone.head.shape[1]
        # LeRobot gives these blocks no mask, so that in a batch each request would see its padding.
        counts = start + token_counts
        stream = Stream(self.backbone_norm(self.backbone(images, tokens), torch.float32)[1])
        for block in self.refiners:
            stream = block(stream, None, counts)
        states, block = stream.total().to(self.dtype), self.expert[0]

        text = self.read_text(torch.cat([states[:, self.text_slots], states[:, start:]], 1))
        seen = self.read_images(states[:, self.backbone.image_slots])
        parts = [part for x in (text, seen) for part in x.unflatten(2, (-1, block.heads, block.head_dim)).unbind(2)]
        state = self.encode_angles(state.unflatten(1, (self._state_count, -1)))
        state = functional.pad(state, (0, self._padded_state_dim - state.shape[2])).flatten(1)
        return Prefix(parts[::2], parts[1::2], len(self.text_slots) + token_counts, (self.embed_state(state)[:, None],))

    def embed_actions(self, actions: Tensor, step: Tensor, prefix: Prefix) -> Tensor:
        return torch.cat([*prefix.lead, self.embed_action(actions, step[-1, 1, 0]) + self.positions], 1)

    def run_layer(self, index: int, stream: Stream, step: Tensor, prefix: Prefix, incoherent: bool) -> Stream:
        block = self.expert[index]
        x, query, key, value = block.project(stream, None, step[index])
        if index % 2:
            attended = block.attend(query, None, Own(key, value, self.branches.visible(x.shape[1], incoherent)))
        else:
            place = (self.text_blocks + self.image_blocks).index(index)
            counts = prefix.counts if index in self.text_blocks else None
            attended = block.attend(query, Shared(prefix.keys[place], prefix.values[place], counts))
        after: Stream = block.finish(x, attended, step[index])
        return after

    def read_velocity(self, stream: Stream, step: Tensor) -> Tensor:
        velocity: Tensor = self.read_out(self.norm(stream, self.dtype, step[-1, 0])[1])
        return velocity


def _build_model(policy: Any, processing: GrootProcessing, compute: Compute) -> Groot:
    try:
        return Groot(policy, processing, compute)
    except Untuned as reason:
        if processing.unpadded_shape:
            raise SetupError(
                f"config.json: strict_action_padding_mask: expected false, got true. This model needs LeRobot's code "
                f"because {reason}, and that code has no such mask"
            ) from reason
        raise


class _Unloaded(GrootPolicy):  # type: ignore[misc]
    """LeRobot's constructor downloads and loads the whole base model, all of which a checkpoint then replaces."""

    def _create_groot_model(self) -> Any:
        native = GR00TN17Config.from_pretrained(self.config.base_model_path, use_flash_attention=False)
        native.num_inference_timesteps = self.config.num_inference_timesteps or native.num_inference_timesteps
        return GR00TN17(native, load_backbone_weights=False)


def _from_nvidia(policy: Any, weights: Weights) -> Weights:
    return {f"_groot_model.{name.removeprefix('_groot_model.')}": tensor for name, tensor in weights.items()}


# On a scale model with 4 steps, every λ tried raised the action variation (docs/evaluation.md#default-guidance).
FAMILY = Family(_build_model, guidance=0.0, processing=GrootProcessing, policy_class=_Unloaded, rename=_from_nvidia)
