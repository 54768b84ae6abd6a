"""The group that every command joins. Each imports what it needs when it runs, so that --help is quick."""

import click

from netrun import __version__

SECTIONS = {
    "Main commands": ("train", "test", "finetune", "convert"),
    "Use a net": ("demo", "predict", "features", "python"),
    "Look inside": ("summary", "draw", "plot", "visualize", "time", "compare", "gradcheck"),
    "Data": ("dataset", "mean"),
}


class Sectioned(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        shown = {name: command for name, command in sorted(self.commands.items()) if not command.hidden}
        width, listed = max(map(len, shown)), set[str]().union(*SECTIONS.values())
        for title, names in (SECTIONS | {"Other commands": [name for name in shown if name not in listed]}).items():
            with formatter.section(title):
                formatter.write_dl([(n.ljust(width), shown[n].get_short_help_str(200)) for n in names if n in shown])

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_commands(ctx, formatter)
        click.Command.format_options(self, ctx, formatter)


@click.group(cls=Sectioned, context_settings={"help_option_names": ["--help", "-help", "-h"], "max_content_width": 120})
@click.version_option(__version__, "--version", "-version")
def netrun() -> None:
    """Train, test and convert networks written in Caffe's prototxt."""
