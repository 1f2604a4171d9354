"""What an evaluation varies, and what it keeps of an episode."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from baton_client import PolicySpec, Refusal, Schedule
from baton_client.messages import ANY_CASE, Guidance, Message, Share

Method = Annotated[Literal["fixed", "risk", "longer", "extrapolate"], ANY_CASE]
WITH_PREDICTOR = ("fixed", "risk")
_RISK_FIELDS = ("risk_threshold", "gap_factor")


class Condition(Message):
    method: Method | Literal["vla"] = "vla"
    local_fraction: Share = 0
    guidance: Guidance
    delay: int = 0
    """Ticks that pass during a call."""
    continuity: bool = True
    risk: tuple[tuple[str, float], ...] = ()
    """The fields of the schedule that differ from its defaults."""

    @property
    def schedule(self) -> Schedule:
        shared: dict[str, Any] = {"guidance": self.guidance, "priority": -100}  # so that working robots go first
        if self.method not in WITH_PREDICTOR:
            return Schedule(mode="remote", **shared)
        return Schedule.model_validate(dict(self.risk, mode=self.method, local_fraction=self.local_fraction, **shared))

    @property
    def alone(self) -> "Condition":
        """The VLA alone, under the same circumstances."""
        return Condition(guidance=self.guidance, delay=self.delay, continuity=self.continuity)

    @property
    def series(self) -> str:
        """Its name, but for the local fraction and the guidance."""
        parts = ["VLA only" if self.method == "vla" else self.method, *(f"{k} {v:g}" for k, v in self.risk)]
        return ", ".join(parts + [f"delay {self.delay}"] * bool(self.delay) + ["no continuity"] * (not self.continuity))

    def __str__(self) -> str:
        return f"{self.series}{f', local {self.local_fraction:g}' * (self.method != 'vla')}, λ {self.guidance:g}"

    def steps_per_call(self, policy: PolicySpec) -> float:
        """Of a baseline."""
        return round(policy.executed_steps / (1 - self.local_fraction)) if self.local_fraction < 1 else math.inf


class Plan(Message):
    """As a user asks for it."""

    methods: list[Method] | None = None
    """None is all that can run."""
    local_fractions: list[Share] = Field(default=[0.5, 0.8, 1], max_length=100)
    guidance_scales: list[Guidance] = Field(default=[], max_length=100)
    delay: int = Field(default=0, ge=0)
    continuity: bool = True
    risk: dict[str, float] = Field(default={})

    def conditions(self, policy: PolicySpec, has_predictor: bool) -> list[Condition]:
        """Raises Refusal for what this policy cannot do."""
        if unknown := self.risk.keys() - _RISK_FIELDS:
            raise Refusal.invalid("risk", f"some of {list(_RISK_FIELDS)}", str(sorted(unknown)))
        if max(self.guidance_scales, default=0) > policy.max_guidance:
            raise Refusal.invalid("guidance_scales", f"at most {policy.max_guidance:g}", str(self.guidance_scales))
        if self.delay > (longest := policy.horizon // 2 - 1):
            raise Refusal.invalid("delay", f"at most {longest} ticks, for chunks of {policy.horizon}", str(self.delay))
        possible = [*WITH_PREDICTOR] * has_predictor + ["longer", "extrapolate"] * (not self.delay)
        if impossible := set(self.methods or []) - set(possible):
            why = "fixed and risk need a predictor, and the baselines no delay"
            raise Refusal.invalid("methods", f"some of {possible} ({why})", str(sorted(impossible)))
        alone = Condition(guidance=policy.guidance, delay=self.delay, continuity=self.continuity or not self.delay)
        guided = [alone.model_copy(update={"guidance": scale}) for scale in self.guidance_scales]
        methods = self.methods or possible * (not guided or "local_fractions" in self.model_fields_set)
        return list(dict.fromkeys([alone, *guided, *self._sparing(alone, methods, policy)]))

    def _sparing(self, alone: Condition, methods: Any, policy: PolicySpec) -> Iterator[Condition]:
        usual, tuned = Schedule(), Schedule.model_validate(self.risk)
        risk = tuple(
            (name, getattr(tuned, name)) for name in _RISK_FIELDS if getattr(tuned, name) != getattr(usual, name)
        )
        for method in methods:
            for fraction in filter(None, self.local_fractions):
                chosen = "fixed" if method == "risk" and fraction == 1 else method  # they are the same there
                fields = {"method": chosen, "local_fraction": fraction, "risk": risk * (chosen == "risk")}
                condition = alone.model_copy(update=fields)
                longest = policy.horizon if method == "longer" else 1000 * policy.horizon
                if method in WITH_PREDICTOR or condition.steps_per_call(policy) <= longest:
                    yield condition


class Result(Message):
    """One episode. Those of one `index` start alike and share the VLA's noise, whatever the condition."""

    condition: Condition
    index: int
    task: str
    success: bool
    ticks: int
    calls: int
    predictions: int
    """Runs of the predictor, with those whose risk then made it call."""
    atv: float
    jerk: float
