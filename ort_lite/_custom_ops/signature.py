"""Reads a schema from a function's annotations."""

import collections.abc
import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import numpy as np
from numpy.typing import NDArray

from ort_lite._base import element_types
from ort_lite._base.schema import Attribute, Schema, Slot

_EMPTY = inspect.Parameter.empty
_LISTS = (list, collections.abc.Sequence)


def read_schema(
    function: Callable[..., Any],
    domain: str,
    op_type: str,
    scope: Mapping[str, Any],
    aliases: Mapping[str, str],
    outputs_vary: bool = False,
) -> Schema:
    """``scope`` holds the names beside the function, for annotations that are strings.

    A session reads the nodes of an operator whose outputs vary, so that one may also take ``**attributes``,
    and variadic inputs that are None.
    """
    signature = inspect.signature(function)
    inputs, attributes, takes_any_attribute = [], [], False
    for parameter in signature.parameters.values():
        with _blaming(function, f"parameter '{parameter.name}'"):
            if parameter.kind is parameter.VAR_KEYWORD:
                if not outputs_vary:
                    raise TypeError("attributes cannot be listed at run time, so name each one after a *")
                takes_any_attribute = True
                continue
            annotation = _evaluate(parameter.annotation, function, scope)
            if parameter.kind is parameter.KEYWORD_ONLY:
                attributes.append(
                    dataclasses.replace(_read_attribute(parameter, annotation), alias=aliases.get(parameter.name))
                )
            else:
                inputs.append(_read_input(parameter, annotation, outputs_vary))
    if unknown := aliases.keys() - {attribute.name for attribute in attributes}:
        raise TypeError(f"attribute_names has {unknown.pop()!r}, which is no attribute of {function.__name__}()")
    with _blaming(function, "the return annotation"):
        returned = _evaluate(signature.return_annotation, function, scope)
        outputs = _read_outputs(returned)
        if outputs_vary:
            outputs = tuple(dataclasses.replace(slot, variable=None) for slot in outputs)
        else:
            _check_types_are_known(outputs, inputs)
    returns_sequence = get_origin(returned) in (tuple, *_LISTS)
    return Schema(
        domain, op_type, tuple(inputs), outputs, tuple(attributes), returns_sequence, outputs_vary, takes_any_attribute
    )


@contextmanager
def _blaming(function: Callable[..., Any], part: str) -> Iterator[None]:
    try:
        yield
    except (NameError, TypeError, ValueError) as error:
        raise TypeError(f"{function.__name__}(), {part}: {error}") from None


def _evaluate(annotation: Any, function: Callable[..., Any], scope: Mapping[str, Any]) -> Any:
    if annotation is _EMPTY:
        raise TypeError("it needs an annotation, such as NDArray[np.float32] for a tensor")
    function = inspect.unwrap(function)
    variables = {variable.__name__: variable for variable in getattr(function, "__type_params__", ())}
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    return typing.get_type_hints(holder, getattr(function, "__globals__", {}), {**scope, **variables})["value"]


def _alternatives(annotation: Any) -> list[Any]:
    origin = get_origin(annotation)
    if origin in (typing.Union, types.UnionType):
        return [inner for member in get_args(annotation) for inner in _alternatives(member)]
    if origin is Annotated:
        return _alternatives(get_args(annotation)[0])
    if annotation is not NDArray and type(annotation).__name__ == "TypeAliasType":
        return _alternatives(annotation.__value__)
    return [annotation]


def _without_none(annotation: Any) -> tuple[list[Any], bool]:
    alternatives = _alternatives(annotation)
    others = [member for member in alternatives if member is not type(None)]
    return others, len(others) < len(alternatives)


def _is_array(annotation: Any) -> bool:
    return any(form is np.ndarray or form is NDArray for form in (annotation, get_origin(annotation)))


def _element(array: Any) -> Any:
    if array is NDArray or array is np.ndarray:
        return Any
    last = get_args(array)[-1]
    return get_args(last)[0] if get_origin(last) is np.dtype else last


def _scalar_types(element: Any) -> list[Any]:
    if isinstance(element, TypeVar):
        members = element.__constraints__ or (element.__bound__ or Any,)
        return [scalar for member in members for scalar in _scalar_types(member)]
    return [get_origin(member) or member for member in _alternatives(element)]


def _codes_of(scalar: Any) -> list[int]:
    if scalar is Any or scalar is np.generic:
        return list(element_types.ALL_CODES)
    if not (isinstance(scalar, type) and issubclass(scalar, np.generic)):
        raise TypeError(f"{scalar!r} is not a numpy scalar type; write np.float32, np.int64, np.str_ or the like")
    if issubclass(scalar, np.character):
        return [element_types.code_of(element_types.STRING)]
    if found := [code for dtype, code in element_types.NUMPY_CODES.items() if issubclass(dtype.type, scalar)]:
        return found
    if found := [code for code in element_types.ALL_CODES if element_types.from_code(code).type is scalar]:
        return found
    raise TypeError(f"ONNX Runtime has no tensors of {scalar.__name__}")


def _read_tensor(name: str, alternatives: list[Any]) -> Slot:
    if not alternatives or not all(map(_is_array, alternatives)):
        raise TypeError(
            "it must be a tensor, such as NDArray[np.float32]; an attribute goes after a * in the signature"
        )
    elements = [_element(array) for array in alternatives]
    scalars = [scalar for element in elements for scalar in _scalar_types(element)]
    codes = tuple(dict.fromkeys(code for scalar in scalars for code in _codes_of(scalar)))
    variable = elements[0].__name__ if len(elements) == 1 and isinstance(elements[0], TypeVar) else None
    return Slot(name, codes, variable, wants_unicode=np.str_ in scalars)


def _read_input(parameter: inspect.Parameter, annotation: Any, may_skip_variadic: bool) -> Slot:
    alternatives, optional = _without_none(annotation)
    slot = _read_tensor(parameter.name, alternatives)
    variadic = parameter.kind is parameter.VAR_POSITIONAL
    if parameter.default is not _EMPTY and parameter.default is not None:
        raise TypeError("an input's only possible default is None")
    if optional and variadic and not may_skip_variadic:
        raise TypeError("variadic inputs cannot be None")
    return dataclasses.replace(slot, optional=optional or parameter.default is None, variadic=variadic)


def _read_outputs(annotation: Any) -> tuple[Slot, ...]:
    origin, members = get_origin(annotation), get_args(annotation)
    variadic = origin in _LISTS or (origin is tuple and members[-1:] == (...,))
    members = members[:1] if variadic else members if origin is tuple else (annotation,)
    choices = [_without_none(member) for member in members]
    if not members or not all(arrays and all(map(_is_array, arrays)) for arrays, _ in choices):
        raise TypeError("it must be a tensor such as NDArray[np.float32], or a tuple or a list of tensors")
    optional = [may_be_none for _, may_be_none in choices]
    if optional[0] or optional != sorted(optional):
        raise TypeError("only the last outputs of a tuple, after the first, can be optional")
    return tuple(
        dataclasses.replace(_read_tensor(f"output {index}", arrays), optional=may_be_none, variadic=variadic)
        for index, (arrays, may_be_none) in enumerate(choices)
    )


def _check_types_are_known(outputs: tuple[Slot, ...], inputs: list[Slot]) -> None:
    bound = {slot.variable for slot in inputs if slot.variable and not slot.optional}
    for slot in outputs:
        if slot.variable not in bound and (slot.variable or len(slot.codes) > 1):
            raise TypeError(
                f"the type of {slot.name} must be known when the model loads: "
                "give one type, or a TypeVar that a required input has too, or pass output_types to onnx_op"
            )


def _read_attribute(parameter: inspect.Parameter, annotation: Any) -> Attribute:
    alternatives, optional = _without_none(annotation)
    if alternatives and all(map(_is_array, alternatives)):
        dtypes = _read_tensor(parameter.name, alternatives).dtypes
        attribute = Attribute(parameter.name, np.ndarray, choices=dtypes)
    else:
        only = alternatives[0] if len(alternatives) == 1 else None
        origin, members = get_origin(only), get_args(only)
        is_list = origin in _LISTS or (origin is tuple and members[1:] == (...,))
        kind, choices = _read_kind(members[0] if is_list else only)
        attribute = Attribute(parameter.name, kind, is_list, choices, container=tuple if origin is tuple else list)
    if parameter.default is _EMPTY:
        return dataclasses.replace(attribute, required=not optional)
    default = None if parameter.default is None else attribute.convert(parameter.default)
    return dataclasses.replace(attribute, required=False, default=default)


def _read_kind(annotation: Any) -> tuple[type, tuple[Any, ...]]:
    choices = get_args(annotation) if get_origin(annotation) is Literal else ()
    kinds = {type(choice) for choice in choices} or {annotation}
    if len(kinds) == 1 and (kind := kinds.pop()) in ((int, str) if choices else (bool, int, float, str)):
        return kind, choices
    raise TypeError("an attribute is an int, float, bool, str, Literal of ints or strings, list of one, or NDArray")
