"""What upstream's reviewers must be told about a bundle: PyTorch compute ops in host code, and refused forms."""

import ast
import re
from pathlib import Path
from typing import NamedTuple

import torch

from .bundle import Bundle
from .package import Import, Module, Package

ALLOCATION = re.compile(r"(new_)?(empty|zeros|ones|full)(_like|_strided)?|(scalar_)?tensor|resize_|set_")
ON_THE_HOST = "op_export.plain.planner"  # it reads only values that are there already


class ComputeOp(NamedTuple):
    name: str
    function: str
    path: Path
    line: int


def compute_ops(package: Package, bundle: Bundle) -> list[ComputeOp]:
    """Goes by the names of functions and methods, so it misses operators such as `+` between tensors."""
    found = []
    for module, statement in bundle.statements():
        is_kernel = any("triton.jit" in ast.unparse(line) for line in getattr(statement, "decorator_list", []))
        uses_torch = any(_library(package, module, name) == "torch" for name in module.imports)
        if is_kernel or module.name == ON_THE_HOST or not uses_torch:
            continue
        called = {node.func for node in ast.walk(statement) if isinstance(node, ast.Call)}
        for node in ast.walk(statement):
            if isinstance(node, ast.Attribute | ast.Name) and _is_compute_op(package, module, node, node in called):
                name = node.attr if isinstance(node, ast.Attribute) else node.id
                found.append(ComputeOp(name, getattr(statement, "name", "the top level"), module.path, node.lineno))
    return sorted(set(found), key=lambda op: (op.path, op.line, op.name))


def refused_forms(bundle: Bundle) -> list[str]:
    """The forms that this repository hands to native."""
    forms = []
    for _, statement in bundle.statements():
        for node in ast.walk(statement):
            raised = ast.unparse(node.exc) if isinstance(node, ast.Raise) and node.exc else ""
            if reason := re.fullmatch(r"(Unsupported|NotImplemented)Error\(f?['\"](.*\(\): )?(.*)['\"]\)", raised):
                forms.append(_in_words(reason[3].removesuffix(" is not supported")))
            elif raised.startswith("DecomposeError"):
                forms.append("a gradient that must itself be differentiated, and tensor subclasses")
    return list(dict.fromkeys(forms))


def _in_words(reason: str) -> str:
    return re.sub(r"^\{.*dtype\} data$", "data of a dtype that it does not cover, such as complex", reason)


def _library(package: Package, module: Module, name: str) -> str | None:
    """Where an imported name comes from; None for anything that may be a tensor."""
    found = package.resolve(module, name)
    return found.library if isinstance(found, Import) else found.name if isinstance(found, Module) else None


def _is_compute_op(package: Package, module: Module, node: ast.Attribute | ast.Name, is_called: bool) -> bool:
    if isinstance(node, ast.Name):
        return is_called and _library(package, module, node.id) == "torch" and _computes(node.id)
    path = re.fullmatch(r"(\w+)[.\w]*", ast.unparse(node))
    library = _library(package, module, path[1]) if path else None
    if library is None:
        is_tensor_method = hasattr(torch.Tensor, node.attr) and node.attr != "index"  # which is a tuple's too
        return is_called and is_tensor_method and _computes(node.attr)
    return library == "torch" and _computes(node.attr)


def _computes(name: str) -> bool:
    """Whether aten has an operator of this name that is no allocation, view or question about a layout."""
    operator = getattr(torch.ops.aten, name, None)
    if not hasattr(operator, "overloads") or ALLOCATION.fullmatch(name):
        return False
    overloads = [getattr(operator, overload) for overload in operator.overloads()]  # type: ignore[union-attr]
    gives_tensor = any("Tensor" in str(result.type) for overload in overloads for result in overload._schema.returns)
    return name in ("item", "equal") or (gives_tensor and not any(overload.is_view for overload in overloads))
