"""The folder that `netrun python` puts on PYTHONPATH. Everything in it can be imported by its bare name."""
