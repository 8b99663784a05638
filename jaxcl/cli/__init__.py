"""The `jaxcl` command. Nothing heavy is imported until a command runs, so that help is quick."""

from jaxcl.cli._app import main

__all__ = ["main"]
