"""Sphinx's settings. The reference has the names that interface.md lists, with their docstrings."""

import re
from pathlib import Path
from typing import Any

project = html_title = "jaxcl"
html_theme, html_show_copyright = "furo", False
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors, default_role = 3, "literal"
autodoc_member_order, autodoc_typehints = "bysource", "none"
autodoc_default_options = {"members": True, "inherited-members": "int"}
napoleon_use_ivar = True  # Else a named tuple's fields are described twice.

PUBLIC = set(re.findall(r"`(\w+)`", Path(__file__).with_name("interface.md").read_text()))


def _is_private(_app: Any, _what: str, name: str, *_: Any) -> bool | None:
    return name not in PUBLIC or None  # False would overrule Sphinx's own reasons.


def setup(app: Any) -> None:
    """Leave out all other names."""
    app.connect("autodoc-skip-member", _is_private)
