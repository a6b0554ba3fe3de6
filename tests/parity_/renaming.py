"""Mechanical renames of a source's variables, which the planted bugs should survive."""

import ast
import re

from gradgate.gpu.edits import tokenize

# A name after a type, or after a comma with an initialiser, and before what can end a declarator.
DECLARED = re.compile(
    r"(?:\b(?!return|else|struct|using|typename|class)\w+>?[*&]? "
    r"(?=\w+ ?[=;,){\[])"
    r"|, (?=\w+ = ))([a-z]\w*)"
)
KEYWORDS = {"const", "self", "true", "false", "nullptr", "void", "int", "bool", "continue", "break"}


def local_names(source, python):
    """The names of its variables and parameters."""
    if not python:
        return set(DECLARED.findall(re.sub(r"//.*", "", source))) - KEYWORDS
    nodes = list(ast.walk(ast.parse(source)))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    names = stored | {n.arg for n in nodes if isinstance(n, ast.arg)}
    return {name for name in names if not name.isupper()} - KEYWORDS


def renamed(source, names, python):
    """With a new name for each of `names`, wherever it is not a member."""
    for token in reversed(tokenize(source, python)):
        if token.text in names:
            source = f"{source[: token.start]}new_{source[token.start :]}"
    return source
