"""Finds the optional parameters of PyTorch's functions that the op table never passes."""

import ast
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn


class Parameter(NamedTuple):
    name: str
    is_optional: bool
    is_positional: bool


def signatures(owner: str, name: str) -> Iterator[list[Parameter]]:
    """Each overload of `F.name`, of `nn.name`, or of the ATen op that a function or a method stands for."""
    function = getattr({"F": nn.functional, "nn": nn}.get(owner), name, None)
    if inspect.isclass(function) or inspect.isfunction(function):
        parameters = inspect.signature(function).parameters.values()
        # A function that picks one of two by a flag shows no parameters of its own.
        if all(own.kind != own.VAR_POSITIONAL for own in parameters):
            yield [
                Parameter(own.name, own.default is not own.empty, own.kind != own.KEYWORD_ONLY) for own in parameters
            ]
            return
    for schema in torch._C._jit_get_schemas_for_operator(f"aten::{'linalg_' * (owner == 'linalg')}{name}"):
        is_for_tensors = torch._C._dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."))
        if is_for_tensors and not any(own.is_out for own in schema.arguments):
            yield [
                Parameter(own.name, own.has_default_value() or own.kwarg_only, not own.kwarg_only)
                for own in schema.arguments
            ]


def unused_options(sources: list[str]) -> dict[str, list[str]]:
    """By op. Those that differ only in their number of axes count as one, such as `convNd`."""
    optional: defaultdict[str, set[str]] = defaultdict(set)
    passed: defaultdict[str, set[str]] = defaultdict(set)
    for call in (node for source in set(sources) for node in ast.walk(ast.parse(source))):
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)):
            continue
        owner = ast.unparse(call.func.value).removeprefix("torch.")
        op = re.sub(r"[123]d", "Nd", call.func.attr).removesuffix("_")
        is_method = owner not in ("torch", "F", "nn", "aten", "linalg")
        for parameters in signatures(owner, call.func.attr):
            optional[op] |= {own.name for own in parameters if own.is_optional}
            positional = [own.name for own in parameters if own.is_positional]
            passed[op] |= {*positional[: len(call.args) + is_method], *(own.arg or "" for own in call.keywords)}
    return {op: sorted(names - passed[op]) for op, names in sorted(optional.items()) if names - passed[op]}
