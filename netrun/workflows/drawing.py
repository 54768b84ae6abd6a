"""Draws a net: a box for each layer, with the in-place layers that follow it inside, and shapes on the arrows."""

import html
from collections.abc import Iterator, Sequence

from netrun.errors import NetrunError, shape_text
from netrun.formats.files import PathLike
from netrun.formats.outputs import write_output
from netrun.formats.schema import Message
from netrun.layer_types import role_of, type_of
from netrun.logs import log
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.input_shapes import InputShapes, by_name
from netrun.plan.graph import Shape
from netrun.pycaffe import graphviz
from netrun.workflows.presentation.text import printable
from netrun.workflows.summary.choose_net import inspected

LONGEST = 80  # characters of a name
STYLE = """\
  graph [fontname=Helvetica, labelloc=t, ranksep=0.2, nodesep=0.3, pad=0.15];
  node [fontname=Helvetica, fontsize=11, shape=plain];
  edge [fontname=Helvetica, fontsize=9, color="#666666", fontcolor="#444444", arrowsize=0.6];"""


def draw(
    path: PathLike,
    output: PathLike,
    rankdir: str = "TB",
    phase: int | None = None,
    level: int | None = None,
    stages: Sequence[str] = (),
    input_shapes: InputShapes | None = None,
) -> None:
    """A net that cannot be built is drawn too, with warnings: its picture may show why."""
    graphviz.check_direction(rankdir)
    ext, net = graphviz.format_of(output), inspected(path, phase, level, stages, input_shapes).shown
    specs = net.specs()
    given = by_name(input_shapes, specs)
    shapes: list[list[Shape | None]] = [[None] * len(spec.top) for spec in specs]
    try:
        graph = NetGraph.of(net, dict(given.items()))
        shapes = [layer.tops for layer in graph.layers]
        graph.check()
    except NetrunError as error:
        if not specs:
            raise
        log.warning("%s", error)
    title = f"  label=<{_text(net.definition.message.name)}>;" * bool(net.definition.message.name)
    lines = ["digraph net {", f"  rankdir={rankdir};{title}", STYLE, *_statements(specs, shapes), "}\n"]
    write_output(output, graphviz.render("\n".join(lines), ext), [path, net.definition.path])


def _statements(specs: Sequence[Message], shapes: Sequence[Sequence[Shape | None]]) -> Iterator[str]:
    """Nodes are numbered: what the net calls things appears only in labels."""
    boxes: dict[int, list[Message]] = {}
    makers: dict[str, tuple[int, Shape | None]] = {}  # each blob's box so far, and its shape
    unread: set[str] = set()
    arrows: list[tuple[str, int, str, Shape | None]] = []  # (from a node, to a box, blob, shape)
    last = {
        top: index for index, spec in reversed(list(enumerate(specs))) for top in spec.top if top not in spec.bottom
    }
    for index, spec in enumerate(specs):
        box = index
        in_place = len(spec.top) == 1 and spec.top == spec.bottom and spec.top[0] in unread
        if in_place and len(specs[makers[spec.top[0]][0]].top) == 1:
            box = makers[spec.top[0]][0]
        else:
            for name in spec.bottom:
                if name in makers or name in last:
                    maker, shape = makers.get(name) or (last[name], None)
                    arrows.append((f"layer{maker}", index, name, shape))
                else:
                    yield f"  missing{len(arrows)} [label=<{_text(name)}>, fontcolor=red];"
                    arrows.append((f"missing{len(arrows)}", index, "", None))
        boxes.setdefault(box, []).append(spec)
        unread.difference_update(spec.bottom)
        unread.update(spec.top)
        makers.update((name, (box, shape)) for name, shape in zip(spec.top, shapes[index], strict=False))

    for box, layers in boxes.items():
        yield f'  layer{box} [label=<<table border="0" cellborder="1" cellspacing="0" cellpadding="4" color="#666666">'
        yield from (
            f'    <tr><td bgcolor="{graphviz.fill_color(x)}">{_cell(x, x is layers[0])}</td></tr>' for x in layers
        )
        yield "  </table>>];"
    labelled: set[tuple[str, str]] = set()  # a blob with several readers has its shape on one arrow
    for node, box, name, shape in arrows:
        several = node.startswith("layer") and len(specs[int(node.removeprefix("layer"))].top) > 1
        words = [name] * several + [_sides(shape)] * (shape is not None) if (node, name) not in labelled else []
        labelled.add((node, name))
        label = f" [label=<&nbsp;{_text(' '.join(words))}&nbsp;>]" if words else ""
        yield f"  {node} -> layer{box}{label};"
    for number, name in enumerate(sorted(unread)):
        box, shape = makers[name]
        if shape != () and not role_of(specs[box]).judges:
            yield f"  output{number} [label=<<b>{_text(name)}</b><br/>{_sides(shape)}>];"
            yield f"  layer{box} -> output{number};"


def _cell(spec: Message, heading: bool) -> str:
    kind, sizes = graphviz.described(spec)
    details = [kind]
    if kernel := sizes.pop("kernel_size", None):
        details[0] += " " + _sides(kernel * 2 if len(kernel) == 1 else kernel)
    for name, sides in sizes.items():
        if max(sides) > (name != "pad"):
            details.append(f"{name} {_sides(sides[:1] if len(set(sides)) == 1 else sides)}")
    if spec.convolution_param.group > 1:
        details.append(f"{spec.convolution_param.group} groups")
    if type_of(spec).runs_user_code:
        details.append(f"{spec.python_param.module}.{spec.python_param.layer}")
    name, small = f"<b>{_text(spec.name)}</b>", _text(", ".join(details))
    return (
        f'{name}<br/><font point-size="9">{small}</font>'
        if heading
        else f'<font point-size="9">{name}&nbsp; {small}</font>'
    )


def _sides(shape: Shape | None) -> str:
    return "?" if shape is None else shape_text(shape).replace(" x ", "\N{MULTIPLICATION SIGN}")


def _text(name: str) -> str:
    """Graphviz reads no markup, entity or escape in it. It refuses an element that is empty."""
    shown = printable(name if len(name) <= LONGEST else name[:LONGEST] + "...")
    return html.escape(shown.replace("\\", "\\\\"), quote=False) or " "
