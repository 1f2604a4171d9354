"""The tilings that `loadtests/gpu_kernels.py` has verified and timed on a Hopper GPU, by call site.

A call site that is not in the table uses cuBLAS, or its kernel's built-in tiling.
"""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from baton_service.kernels.launching import chip

TABLE_PATH = Path(__file__).with_name("hopper_tilings.json")
MIN_ROW_BUCKET, MAX_ROW_BUCKET = 64, 16384

type CallSite = tuple[Any, ...]


def get_row_bucket(row_count: int) -> int:
    """Round up to 64, 96, 128, 192, 256, ... All counts above MAX_ROW_BUCKET share that bucket."""
    power_of_two = 1 << (min(max(row_count, MIN_ROW_BUCKET), MAX_ROW_BUCKET) - 1).bit_length()
    return power_of_two * 3 // 4 if MIN_ROW_BUCKET < row_count <= power_of_two * 3 // 4 else power_of_two


class TilingTable:
    def __init__(self, path: Path) -> None:
        entries = json.loads(path.read_bytes())
        self.tilings: dict[CallSite, tuple[int, ...]] = {tuple(site): tuple(tiling) for site, tiling in entries}
        self.requested_sites: dict[CallSite, None] = {}
        """The ordered set of call sites that have been looked up, for the tuner."""

    def get_tiling(self, site: CallSite, x: Tensor) -> tuple[Any, ...] | None:
        """`x` is the operation's input. No fp32 tiling is tuned."""
        if x.element_size() > 2 or not chip(x.device).is_hopper:
            return None
        self.requested_sites[site] = None
        return self.tilings.get(site)

    def save(self, path: Path) -> None:
        lines = [json.dumps(entry) for entry in sorted(self.tilings.items())]
        path.write_text("[\n" + ",\n".join(lines) + "\n]\n")


TILING_TABLE = TilingTable(TABLE_PATH)
