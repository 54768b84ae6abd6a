"""The group that every command joins. Each imports what it needs when it runs, so that --help is quick."""

import click

from netrun import __version__


@click.group(context_settings={"help_option_names": ["--help", "-help", "-h"], "max_content_width": 120})
@click.version_option(__version__, "--version", "-version")
def netrun() -> None:
    """Train and test networks written in Caffe's prototxt."""
