"""Runs the command line, for `python -m netrun`."""

from netrun.cli import main

main()
