"""Quotes a remedy's own code, so that what is printed is what runs under the key."""

import ast
from importlib.resources import files


def source_of(remedy: str, *names: str) -> str:
    """These definitions of a module in `remedies`, after the imports that they use."""
    text = (files("autotune.remedies") / f"{remedy}.py").read_text(encoding="utf-8")
    body = ast.parse(text).body
    definitions = [node for node in body if getattr(node, "name", None) in names]
    used = {
        node.id for each in definitions for node in ast.walk(each) if isinstance(node, ast.Name)
    }
    imports = [
        ast.unparse(node)
        for node in body
        if isinstance(node, ast.Import | ast.ImportFrom)
        and any((alias.asname or alias.name) in used for alias in node.names)
    ]
    sources = (ast.get_source_segment(text, node) or "" for node in definitions)
    return "\n\n\n".join(["\n".join(imports), *sources])
