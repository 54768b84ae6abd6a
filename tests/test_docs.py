import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest

from netrun import cli
from netrun.layer_types import LayerType
from netrun.workflows.demo import write_project
from tests.helpers import build, layer, run, source

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "prototxts/README.md", *sorted((ROOT / "docs").rglob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def links(page):
    """The file and the anchor of each link."""
    targets = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / file).resolve() if file else page.resolve(), anchor) for file, anchor in targets]


def anchors(page):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    assert [file for file, _ in links(page) if not file.exists()] == []
    assert [(file, anchor) for file, anchor in links(page) if anchor and anchor not in anchors(file)] == []


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {file for file, _ in links(ROOT / "README.md")}


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("netrun/**/*.py"), *ROOT.glob("proto/*.proto"), *filter(Path.is_file, ROOT.glob("tools/*"))]
    named = [(file, page) for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))]
    assert [(file, page) for file, page in named if not (ROOT / page).exists()] == []


def test_every_command_is_listed():
    shown = {name for name, command in cli.netrun.commands.items() if not command.hidden}
    assert set(re.findall(r"\[`([\w-]+)`\]", prose(ROOT / "docs/reference/commands.md"))) == shown


@every_page
def test_the_commands_shown_have_their_flags(page):
    text = "".join(examples(page, "(?:sh|console)")).replace("\\\n", "")
    for name, arguments in re.findall(r"^(?:\$ )?netrun (\w\S*)(.*)", text, re.MULTILINE):
        command, words = cli.netrun.commands[name], shlex.split(arguments, comments=True)
        if isinstance(command, click.Group):
            command = command.commands[words[0]]
        known = {flag for option in command.params for flag in option.opts + option.secondary_opts}
        assert {word for word in words if word.startswith("-")} <= known, name


def test_the_layer_table_is_current():
    subprocess.run([sys.executable, ROOT / "tools/build-layer-table", "fresh"], check=True)
    assert Path("fresh").read_text("utf-8") == (ROOT / "docs/layers.md").read_text("utf-8")


def test_the_python_examples(monkeypatch):
    training, serving, gain, *_ = examples("reference/python.md")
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
    *_, three_lines, mlp, own_layer, _ = examples("reference/python.md")
    exec(three_lines, results := {})
    assert (results["y"].shape, results["dx"].shape) == ((2, 8, 7, 7), (2, 3, 9, 9))
    exec(mlp, {})
    exec(own_layer, {})


def test_the_example_of_a_net_spec():
    pytest.importorskip("pydot")
    exec(examples("reference/python.md")[-1], {})
    assert "conv" in Path("net.dot").read_text("utf-8")


def test_the_guides_images_and_changes_for_fine_tuning(monkeypatch):
    monkeypatch.chdir(write_project(Path("demo")))
    exec(examples("guides/run-a-model.md")[0], {})
    shoes = [file.parts[1] for name in ("boot", "sandal", "sneaker") for file in Path().glob(f"images/*/{name}/*.png")]
    assert (shoes.count("train"), shoes.count("val")) == (54, 223)
    replaced = re.findall(r"^-(.*)", examples("guides/fine-tune.md", "diff")[0], re.MULTILINE)
    assert set(replaced) <= set(Path("net.prototxt").read_text("utf-8").splitlines())


def test_the_example_of_a_new_layer(monkeypatch):
    monkeypatch.setattr(LayerType, "types", dict(LayerType.types))
    exec(examples("architecture.md")[0], {})
    net = build(source("x", 1, 4) + layer("MaxFeatureMap", "x", "y"))
    assert net.forward(x=[[-2, 5, 7, 1]])["y"].tolist() == [[7, 5]]
