"""Lists the differences between the environments of two runs."""

import re
import shlex

from stallscope.reports.schema.report import Environment


def list_environment_changes(old: Environment, new: Environment) -> list[str]:
    old_values, new_values = _flatten_environment(old), _flatten_environment(new)
    names = list(old_values | new_values)
    if old.server and new.server:
        # A setting that one run could not read is unknown, not changed.
        old_details, new_details = _flatten_server_details(old), _flatten_server_details(new)
        for section, old_section in old_details.items():
            if old_section and (new_section := new_details[section]):
                names += [name for name in old_section | new_section if name not in names]
                old_values, new_values = old_section | old_values, new_section | new_values
    return [
        f"{name}: {_format_value(old_values.get(name))} to {_format_value(new_values.get(name))}"
        for name in names
        if old_values.get(name) != new_values.get(name)
    ]


def _format_value(value: object) -> str:
    return "none" if value is None else str(value)[:200]


def _flatten_environment(environment: Environment) -> dict[str, object]:
    server = environment.server
    return {
        "target": environment.target,
        "device": environment.device_name,
        "served model": server and server.served_model,
        "platform": environment.platform,
        "cores": environment.cpu_cores,
        **environment.versions,
        **environment.variables,
    }


def _flatten_server_details(environment: Environment) -> dict[str, dict[str, object]]:
    server = environment.server
    assert server
    return {
        "flags": dict(_parse_flags(server.command or "")),
        "versions": dict(server.versions),
        "variables": dict(server.variables),
        "settings": dict(server.settings),
    }


def _parse_flags(command: str) -> dict[str, str]:
    """Maps each flag to its values, or to `set`. The words before the first are the program."""
    try:
        arguments = shlex.split(command)
    except ValueError:
        arguments = command.split()
    values: dict[str, list[str]] = {}
    flag = "server command"
    for argument in arguments:
        if re.match(r"--?[A-Za-z]", argument):
            flag, _, inline_value = argument.partition("=")
            values.setdefault(flag, []).extend(filter(None, [inline_value]))
        else:
            values.setdefault(flag, []).append(argument)
    return {name: " ".join(words) or "set" for name, words in values.items()}
