"""`baton robots`: the admin API from a shell."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from baton_cli.admin import LOCAL_URL, Admin, DataDir, Url
from baton_cli.options import Json, given, pairs, plain_errors

app = typer.Typer(help="Robots, their keys and their schedules.", no_args_is_help=True)

Id = Annotated[str, typer.Argument(help="A robot's id.")]
Target = Annotated[str, typer.Argument(help="A robot's id, `group:NAME`, or `fleet:` for every robot.")]
Fields = Annotated[
    list[str] | None, typer.Argument(metavar="[FIELD=VALUE]...", help="Of the schedule, such as local_fraction=0.75.")
]
Label = Annotated[str | None, typer.Option(help="Any text, for the fleet page.")]
_PAGE = 2000


def _path(target: str, rest: str = "") -> str:
    level, is_shared, name = target.partition(":")
    if target in ("", ".", "..") or (is_shared and (level, bool(name)) not in (("group", True), ("fleet", False))):
        raise typer.BadParameter(f"expected a robot's id, `group:NAME` or `fleet:`, got {target!r}")
    if not is_shared:
        return f"/robots/{quote(target, safe='')}{rest}"
    return f"/groups/{quote(name, safe='')}{rest}" if name else f"/fleet{rest}"


def _values(fields: list[str] | None) -> dict[str, str | None]:
    """The service reads each as its field's type."""
    return {field: None if value == "null" else value for field, value in pairs("FIELD=VALUE", fields).items()}


def _say(result: Any, as_json: bool, text: str) -> None:
    print(json.dumps(result, indent=2) if as_json else text)


@app.command()
def add(
    target: Annotated[str, typer.Argument(help="A new robot's id, or `group:NAME`.")],
    fields: Fields = None,
    group: Annotated[str | None, typer.Option(help="The robot's group.")] = None,
    label: Label = None,
    url: Url = LOCAL_URL,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Add a robot and print its key, which is shown this once. Or add a group."""
    with plain_errors():
        admin = Admin(url, data_dir)
        if target.startswith("group:"):
            if target.removeprefix("group:") in [known["name"] for known in admin.request("GET", "/groups")["groups"]]:
                sys.exit(f"error: {target} already exists")
            _say(admin.request("PUT", _path(target, "/schedule"), json=_values(fields)), as_json, f"Added {target}.")
        else:
            robot = {"id": target, "schedule": _values(fields), **given(group=group, label=label)}
            added = admin.request("POST", "/robots", json=robot)
            _say(added, as_json, added["key"])


@app.command("list")
def list_robots(
    group: Annotated[str | None, typer.Option(help="Only this group's.")] = None,
    url: Url = LOCAL_URL,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """List the robots, and each replica's load."""
    with plain_errors():
        from baton_cli import display_fleet

        admin, robots, after = Admin(url, data_dir), [], None
        while True:
            page = admin.request("GET", "/robots", params=given(group=group, after=after, limit=_PAGE, risks=False))
            robots += page["robots"]
            if not (after := page["next"]):
                break
        result = {"robots": robots, "replicas": admin.request("GET", "/fleet")["replicas"]}
    print(json.dumps(result)) if as_json else display_fleet.show_robots(result)


@app.command()
def show(target: Target, url: Url = LOCAL_URL, data_dir: DataDir = None, as_json: Json = False) -> None:
    """Show a robot's statistics and schedule, with the level that set each field. Or a shared schedule."""
    with plain_errors():
        from baton_cli import display_fleet

        result = Admin(url, data_dir).request("GET", _path(target, "/schedule" * (":" in target)))
    print(json.dumps(result, indent=2)) if as_json else display_fleet.show_robot(result)


@app.command("set")
def set_fields(
    target: Target,
    fields: Fields = None,
    inherit: Annotated[list[str] | None, typer.Option(help="A field for this level to stop setting.")] = None,
    group: Annotated[str | None, typer.Option(help="Move the robot to this group, or with '' out of its own.")] = None,
    label: Label = None,
    url: Url = LOCAL_URL,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Change fields of a schedule, and leave the rest."""
    with plain_errors():
        from baton_cli import display_fleet

        admin, values = Admin(url, data_dir), _values(fields)
        if described := given(group=group, label=label):
            admin.request("PATCH", _path(target), json={field: text or None for field, text in described.items()})
        result = admin.request("PATCH", _path(target, "/schedule"), json=values, params=given(inherit=inherit))
    print(json.dumps(result, indent=2)) if as_json else display_fleet.show_robot(result)


@app.command()
def pause(target: Target, url: Url = LOCAL_URL, data_dir: DataDir = None) -> None:
    """Stop robots at their next tick."""
    with plain_errors():
        Admin(url, data_dir).request("PATCH", _path(target, "/schedule"), json={"paused": True})
    print(f"Paused {target}.")


@app.command()
def resume(target: Target, url: Url = LOCAL_URL, data_dir: DataDir = None) -> None:
    """Lift a pause that was set at this level."""
    with plain_errors():
        left = Admin(url, data_dir).request("PATCH", _path(target, "/schedule"), json={}, params={"inherit": "paused"})
    print(f"{target} is still paused, by its group or the fleet." if left["paused"] else f"Resumed {target}.")


@app.command()
def rotate(id: Id, url: Url = LOCAL_URL, data_dir: DataDir = None, as_json: Json = False) -> None:
    """Print a new key for a robot. The old one ends at once."""
    with plain_errors():
        result = Admin(url, data_dir).request("POST", _path(id, "/key"))
    _say(result, as_json, result["key"])


@app.command()
def revoke(id: Id, url: Url = LOCAL_URL, data_dir: DataDir = None) -> None:
    """End a robot's key and close its sockets. Its schedule and history stay."""
    with plain_errors():
        Admin(url, data_dir).request("DELETE", _path(id, "/key"))
    print(f"Revoked the key of {id}.")


@app.command()
def remove(
    target: Annotated[str, typer.Argument(help="A robot's id, or `group:NAME`.")],
    url: Url = LOCAL_URL,
    data_dir: DataDir = None,
) -> None:
    """Forget a robot, with its key and history. Or remove an empty group."""
    with plain_errors():
        Admin(url, data_dir).request("DELETE", _path(target))
    print(f"Removed {target}.")


@app.command()
def export(url: Url = LOCAL_URL, data_dir: DataDir = None, as_json: Json = False) -> None:
    """Print every group, robot and schedule as YAML, with no key."""
    with plain_errors():
        from ruamel.yaml import YAML

        site, yaml = Admin(url, data_dir).request("GET", "/site"), YAML(typ="safe")
    yaml.default_flow_style = yaml.representer.sort_base_mapping_type_on_output = False
    print(json.dumps(site, indent=2)) if as_json else yaml.dump(site, sys.stdout)


@app.command()
def apply(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="YAML or JSON, as `export` prints.")],
    prune: Annotated[bool, typer.Option(help="Remove the robots and groups that it does not list.")] = False,
    dry_run: Annotated[bool, typer.Option(help="Only say what would change.")] = False,
    url: Url = LOCAL_URL,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Apply a whole file, or none of it. Prints the keys of new robots."""
    with plain_errors():
        from baton_fleet.site import Site
        from baton_service.config import read_document

        site = Site.model_validate(read_document(file)).model_dump(exclude_unset=True)
        result = Admin(url, data_dir).request("POST", "/site", json=site, params={"prune": prune, "dry_run": dry_run})
    lines = [f"added robot {robot} {key}".strip() for robot, key in result["keys"].items()]
    lines += [f"{action} {target}" for action in ("changed", "removed") for target in result[action]]
    _say(result, as_json, "\n".join([*(lines or ["Nothing to change."]), *["That was a dry run."] * dry_run]))


@app.command()
def audit(
    limit: Annotated[int, typer.Option(min=1, max=1000)] = 20,
    url: Url = LOCAL_URL,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Show the latest admin writes, newest last."""
    with plain_errors():
        from baton_cli import display_fleet

        result = Admin(url, data_dir).request("GET", "/audit", params={"limit": limit})
    _say(result, as_json, "\n".join(map(display_fleet.audit_entry, reversed(result["entries"]))))
