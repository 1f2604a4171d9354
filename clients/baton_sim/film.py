"""A GIF of episodes side by side, marking which decisions were local."""

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from baton_sim.fleet import Rollout
from baton_sim.world import World

_TILE, _CAPTION, _LEGEND, _COLUMNS = 176, 34, 24, 4
_TICKS_PER_FRAME, _FRAME_MS, _HOLD_MS = 4, 110, 1500
_INK, _PAPER = (235, 235, 235), (24, 24, 28)
_COLOURS = {"remote": (255, 150, 30), "local": (40, 170, 255)}
_LABELS = {"remote": "VLA call", "local": "local decision (ULAP)"}


def save_film(rollouts: Sequence[Rollout], path: Path) -> None:
    reels = [_replay(rollout) for rollout in rollouts]
    width, height = reels[0][0].size
    columns = min(_COLUMNS, len(reels))
    sheet = Image.new("RGB", (max(columns, 2) * width, math.ceil(len(reels) / columns) * height + _LEGEND), _PAPER)
    legend = ImageDraw.Draw(sheet)
    for index, (source, colour) in enumerate(_COLOURS.items()):
        legend.rectangle((8 + 100 * index, 7, 18 + 100 * index, 17), colour)
        legend.text((24 + 100 * index, 5), _LABELS[source], _INK, font_size=12)
    frames = []
    for moment in range(max(map(len, reels))):
        for index, reel in enumerate(reels):
            sheet.paste(
                reel[min(moment, len(reel) - 1)], (index % columns * width, _LEGEND + index // columns * height)
            )
        frames.append(sheet.copy())
    # One palette for all frames, so that only what moves is stored.
    palette = frames[-1].quantize(255, Image.Quantize.MAXCOVERAGE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(path, "GIF", save_all=True, append_images=rest, duration=[_FRAME_MS] * len(rest) + [_HOLD_MS], loop=0)


def _replay(rollout: Rollout) -> list[Image.Image]:
    """The simulator is deterministic, so the recorded actions bring back the episode, at a size worth watching."""
    tiles = []
    with contextlib.closing(World(rollout.task, _TILE)) as world:
        world.reset(rollout.seed)
        for tick, action in enumerate(rollout.actions):
            if tick % _TICKS_PER_FRAME == 0:
                tiles.append(_tile(world, rollout, tick, ""))
            world.step(action)
        tiles.append(_tile(world, rollout, len(rollout.actions), "done" if rollout.success else "failed"))
    return tiles


def _tile(world: World, rollout: Rollout, tick: int, outcome: str) -> Image.Image:
    tile = Image.new("RGB", (_TILE + 4, _TILE + _CAPTION), _PAPER)
    tile.paste(Image.fromarray(world.render("scene")), (2, 0))
    draw = ImageDraw.Draw(tile)
    sources = [decision.source for start, decision in rollout.decisions.items() if start <= tick]
    if outcome:
        draw.text((8, 5), outcome, _INK, font_size=16, stroke_width=2, stroke_fill=_PAPER)
    else:
        draw.rectangle((2, 0, _TILE + 1, _TILE - 1), outline=_COLOURS[sources[-1]], width=3)
    cell = min(14, _TILE // len(rollout.decisions))
    for index, source in enumerate(sources):
        draw.rectangle((2 + index * cell, _TILE + 3, index * cell + cell, _TILE + 10), _COLOURS[source])
    draw.text((3, _TILE + 13), world.prompt, _INK, font_size=12)
    return tile
