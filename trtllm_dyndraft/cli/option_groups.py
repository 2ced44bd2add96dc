"""Lets commands share groups of options, each declared once as a pydantic model."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_origin

import typer
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter whose type is a pydantic model by an option for each of its fields.

    A name that several parameters share goes to the first of them.
    """
    declared = inspect.signature(command).parameters
    parameters: dict[str, inspect.Parameter] = {}
    groups: dict[str, list[str]] = {}
    for name, parameter in declared.items():
        group = parameter.annotation
        if get_origin(group) is None and issubclass(group, BaseModel):
            groups[name] = [field for field in group.model_fields if field not in parameters]
            for field in groups[name]:
                parameters[field] = _create_parameter(
                    field, group.model_fields[field], group.__name__
                )
        else:
            parameters[name] = parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)

    @functools.wraps(command)
    def run_command(**values: Any) -> None:
        instances = {
            name: _build_group(declared[name].annotation, {key: values.pop(key) for key in fields})
            for name, fields in groups.items()
        }
        command(**values, **instances)

    run_command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    run_command.__annotations__ = {
        name: parameter.annotation for name, parameter in parameters.items()
    }
    return run_command


def _create_parameter(name: str, field: FieldInfo, panel: str) -> inspect.Parameter:
    """Return the option for `field`. A list is one string, which the field's validator splits."""
    is_list = get_origin(field.annotation) is list
    option_type, default = (str | None, None) if is_list else (field.annotation, field.default)
    option = typer.Option(help=field.description, rich_help_panel=panel)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[option_type, option],
    )


def _build_group(group: type[BaseModel], values: dict[str, Any]) -> BaseModel:
    try:
        return group(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        if first["loc"]:
            message = f"--{str(first['loc'][0]).replace('_', '-')}: {message}"
        raise ValueError(message) from None
