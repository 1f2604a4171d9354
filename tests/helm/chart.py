"""Renders the chart."""

import json
import subprocess
from pathlib import Path

import yaml

from tests.samples import program

CHART = Path(__file__).parents[2] / "helm" / "baton"
DEMO = yaml.safe_load((CHART / "values-demo.yaml").read_text())


def helm(*arguments, values=None):
    command = [program("helm"), *map(str, arguments), *(["--values", "-"] if values is not None else [])]
    result = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, timeout=120)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return result.stdout


def render(values, kind=None):
    documents = filter(None, yaml.safe_load_all(helm("template", "site", CHART, "-n", "default", values=values)))
    return [document for document in documents if kind in (None, document["kind"])]


def ray_service(values):
    return render(values, "RayService")[0]["spec"]


def serve_config(values):
    return yaml.safe_load(ray_service(values)["serveConfigV2"])
