import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from netrun.layer_types import LayerType
from netrun.workflows.demo import write_project
from tests.helpers import build, layer, run, source

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_layer_table_is_current():
    subprocess.run([sys.executable, ROOT / "tools/build-layer-table", "fresh"], check=True)
    assert Path("fresh").read_text() == (ROOT / "docs/layers.md").read_text()


def test_the_python_examples(monkeypatch):
    training, serving, gain, *_ = examples("python.md")
    monkeypatch.chdir(write_project(Path("demo")))
    exec(training, {})
    exec(serving, {})
    Path("documented.py").write_text(gain)
    monkeypatch.syspath_prepend(Path.cwd())
    text = layer("Python", "x", "y", 'python_param { module: "documented" layer: "Gain" param_str: "3" }')
    results = run(build("force_backward: true\n" + source("x", 4) + text))
    np.testing.assert_allclose(results["x.diff"], 3 * results["y.diff"])


def test_the_examples_without_a_prototxt(monkeypatch):
    monkeypatch.setattr("netrun.randomness._seed", None)  # an example sets it
    *_, three_lines, mlp, own_layer = examples("python.md")
    exec(three_lines, results := {})
    assert (results["y"].shape, results["dx"].shape) == ((2, 8, 7, 7), (2, 3, 9, 9))
    exec(mlp, {})
    exec(own_layer, {})


def test_the_example_of_a_new_layer(monkeypatch):
    monkeypatch.setattr(LayerType, "types", dict(LayerType.types))
    exec(examples("architecture.md")[0], {})
    assert build(source("x", 3) + layer("HardTanH", "x", "y")).forward(x=[-2, 0.5, 7])["y"].tolist() == [-1, 0.5, 1]
