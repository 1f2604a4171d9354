"""`baton eval`: what sparing calls and guidance do to a policy's success."""

import contextlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from baton_cli.admin import Admin, DataDir
from baton_cli.options import (
    Json,
    declared_options,
    engine_options,
    given,
    model_options,
    pairs,
    panel_option,
    split,
    takes_policy,
    typed_options,
)

if TYPE_CHECKING:
    from baton_service.settings import PolicySettings

_where, _what, _served = map(panel_option, ("Environment", "Conditions", "Service"))
_SAMPLING = {"guidance_layers", "steps", "precision", "statistics", "embodiment", "cameras"}


@takes_policy(model_options, engine_options, declared_options)
def evaluate(
    settings: "PolicySettings",
    context: typer.Context,
    episodes: Annotated[int, typer.Option(min=1, max=100_000, help="For each condition, over all tasks.")] = 64,
    out: Annotated[Path, typer.Option(file_okay=False, help="Run again, it goes on from there.")] = Path("baton-eval"),
    keep_success: Annotated[float, typer.Option(min=0, max=1, help="The share that a recommendation keeps.")] = 0.95,
    predictor: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A bundle.", show_default="the published one")
    ] = None,
    record: Annotated[Path | None, typer.Option(help="Run the VLA alone, and record it there for training.")] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, max=256, help="Simulators at once.", show_default="4 a core, at most 16")
    ] = None,
    env: Annotated[str, _where("demo, hard, middle, moving, lerobot:TYPE or gym:ID.", True)] = "demo",
    task: Annotated[str | None, _where("Tasks or suites, with commas between.", "the environment's")] = None,
    env_option: Annotated[list[str] | None, _where("For making it. Repeatable.", metavar="NAME=JSON")] = None,
    prompt: Annotated[str | None, _where("The instruction.", "each task's")] = None,
    max_steps: Annotated[int | None, _where("Of an episode.", "the environment's")] = None,
    seed: Annotated[int, _where("Picks the initial states and the noise.", True, min=0, max=2000)] = 0,
    methods: Annotated[str | None, _what("Some of fixed, risk, longer and extrapolate.", "all")] = None,
    local_fractions: Annotated[str | None, _what("With commas between.", "0.5,0.8,1")] = None,
    risk: Annotated[list[str] | None, _what("A field of the risk schedule. Repeatable.", metavar="FIELD=VALUE")] = None,
    guidance_scales: Annotated[str | None, _what("Values of λ for the VLA alone, with commas between.")] = None,
    delay: Annotated[int, _what("Ticks that pass during a call.", True)] = 0,
    continuity: Annotated[bool, _what("Whether a delayed call says what the arm does meanwhile.", True)] = True,
    url: Annotated[str | None, _served("Use a running service, and not CHECKPOINT.")] = None,
    policy: Annotated[str | None, _served("Which of its policies.", "the default")] = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Run matched episodes in closed loop, and report success, calls and smoothness. Recommends a local fraction."""
    from baton_cli import display
    from baton_client.address import Address
    from baton_service.demo import POLICY, PREDICTOR
    from baton_sim.demo import seed_block, shown_service
    from baton_sim.evaluation.conditions import Plan
    from baton_sim.evaluation.environments import Source
    from baton_sim.evaluation.folder import Folder
    from baton_sim.evaluation.study import Study
    from baton_sim.evaluation.worker import Setup

    typed = typed_options(context)
    if url and (misplaced := sorted(typed - evaluate.__wrapped__.__annotations__.keys())):  # type: ignore[attr-defined]
        raise typer.BadParameter(f"expected no {misplaced[0]} beside it: the service has its own", param_hint="--url")
    if record and (misplaced := sorted(typed & {"methods", "local_fractions", "guidance_scales", "delay"})):
        raise typer.BadParameter(f"expected no {misplaced[0]} beside it", param_hint="--record")
    lists = given(
        methods=split(methods), local_fractions=split(local_fractions), guidance_scales=split(guidance_scales)
    )
    plan = Plan(
        **{"local_fractions": []} if record else lists, delay=delay, continuity=continuity, risk=pairs("--risk", risk)
    )
    options = {name: _value(text) for name, text in pairs("--env-option", env_option).items()}
    source = Source.named(env, task, options, prompt=prompt, max_steps=max_steps)

    with contextlib.ExitStack() as running:
        folder, progress = running.enter_context(Folder.opened(out)), running.enter_context(display.progress())
        about = {} if url else {field: getattr(settings, field) for field in sorted(_SAMPLING)}
        if not url:
            if not predictor and settings.checkpoint == str(POLICY) and settings.executed_steps is None:
                predictor = PREDICTOR  # it is trained for the demo policy's own executed_steps
            site = running.enter_context(shown_service(settings, progress)).settings
            url, data_dir = site.url, site.data_dir
        admin = Admin(url, data_dir)
        spec = admin.policy(policy)
        setup = Setup(Address(url).of_policy(spec.name).socket_url, source, seed_block(seed).start, predictor, record)
        count = workers or min(16, 4 * (os.cpu_count() or 1))
        about = Study(admin.request, spec, setup, folder).run(plan, episodes, count, about, progress)

        from baton_sim.evaluation.report import save_report
        from baton_sim.evaluation.summary import summarise

        summary = summarise(folder.unbroken(), about, keep_success)
        save_report(summary, out)
    print(json.dumps(summary, indent=2)) if as_json else display.show_evaluation(summary, out / "report.html")


def _value(text: str) -> Any:
    """JSON, or else the text itself."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
