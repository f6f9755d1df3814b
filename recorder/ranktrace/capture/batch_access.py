"""Works out whether a failing line asked the delivered batch for something that it does not have.

The line's syntax tree is matched with the frame's variables. Nothing is evaluated.
"""

import ast
import linecache
from types import FrameType
from typing import Any

from ranktrace.format.events import Misuse
from ranktrace.tensors.containers import attributes_of, entries_of, mapping_of

Outline = tuple[str, frozenset[str]]


def outline_of(containers: dict[str, str], fields: Any) -> Outline:
    """The kind of the outermost container, and the names in it."""
    names = frozenset(path.partition(".")[0] for path in (*containers, *fields) if path)
    return containers.get("", "field").replace("namedtuple", "list").replace("tuple", "list"), names


def _resolve(node: ast.AST, frame: FrameType) -> Any:
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id))
    if isinstance(node, ast.Attribute):
        owner = _resolve(node.value, frame)
        return attributes_of(owner).get(node.attr, dict.get(mapping_of(owner) or {}, node.attr))
    return None


def _is_batch(value: Any, outline: Outline) -> bool:
    found = entries_of(value)
    if found is None:
        return False
    kind, names = outline_of({"": found[0]}, [str(key) for key, _ in found[1] if isinstance(key, (str, int))])
    # A step may have popped fields, or added some.
    return kind == outline[0] and (
        names == outline[1] or (kind == "dict" and 2 * len(names & outline[1]) >= len(names) > 0)
    )


def _lookup(node: ast.AST) -> tuple[ast.AST, str] | None:
    """The container and the literal key of `x["key"]` or `x.pop("key")`."""
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        owner, key = node.value, node.slice
    elif (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and node.func.attr == "pop"
        and len(node.args) == 1
    ):
        owner, key = node.func.value, node.args[0]
    else:
        return None
    return (owner, key.value) if isinstance(key, ast.Constant) and isinstance(key.value, str) else None


def _misuse_in(
    nodes: list[Any], error: BaseException, signs: list[str], frame: FrameType, line: int, outline: Outline
) -> Misuse | None:
    def is_batch(node: ast.AST) -> bool:
        return _is_batch(_resolve(node, frame), outline)

    lookups = sorted(
        (node.lineno, node.col_offset, found[1]) for node in nodes if (found := _lookup(node)) and is_batch(found[0])
    )
    for at, _, key in lookups:
        missing = isinstance(error, KeyError) and error.args[:1] == (key,)
        if at == line and (missing or (isinstance(error, TypeError) and outline[0] != "dict")):
            return Misuse("key", key, wanted=list(dict.fromkeys(key for *_, key in lookups)))
    for node in (node for node in nodes if node.lineno <= line <= node.end_lineno):
        if (
            isinstance(node, ast.Attribute)
            and isinstance(error, AttributeError)
            and error.name == node.attr
            and is_batch(node.value)
        ):
            return Misuse("attribute", node.attr)
        if (
            isinstance(node, ast.Call)
            and "keywords" in signs
            and any(k.arg is None and is_batch(k.value) for k in node.keywords)
        ):
            return Misuse("keywords")
        if "unpack" in signs and node.lineno == line:
            target = (
                node.targets[0]
                if isinstance(node, ast.Assign) and is_batch(node.value)
                else getattr(node, "target", None)
            )
            if isinstance(node, ast.For) and isinstance(target, ast.Tuple) and isinstance(target.elts[-1], ast.Tuple):
                target = target.elts[-1]  # for i, (x, y) in enumerate(loader)
            if isinstance(target, ast.Tuple) and len(target.elts) != len(outline[1]):
                return Misuse("unpack", count=len(target.elts))
    return None


def find_misuse(
    error: BaseException, signs: list[str], stack: list[tuple[FrameType, int]], outline: Outline
) -> Misuse | None:
    if "no-loss" in signs:
        return Misuse("key", "labels", wanted=["labels"]) if "labels" not in outline[1] else None
    if not isinstance(error, (KeyError, TypeError, AttributeError, ValueError)):
        return None
    # A call's bad keywords surface a few frames below the line that passed them.
    for frame, line in reversed(stack[-8:]):
        try:
            tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
        except SyntaxError:  # the file has changed since it was imported
            continue
        scopes = [
            n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.lineno <= line <= (n.end_lineno or 0)
        ]
        nodes = [node for node in ast.walk(scopes[-1] if scopes else tree) if hasattr(node, "lineno")]
        if misuse := _misuse_in(nodes, error, signs, frame, line, outline):
            return misuse
    return None
