"""The rows of a report's environment table."""

import json

from stallscope.reports.schema.report import Environment
from stallscope.reports.schema.server import ServerEnvironment

_MODEL_KEYS = (
    "model_type",
    "architectures",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "sliding_window",
    "max_position_embeddings",
)


def list_environment_rows(environment: Environment) -> list[tuple[str, object]]:
    server, is_server_run = environment.server, environment.target == "server"
    rows: list[tuple[str, object]] = [
        ("target", environment.target),
        ("server" if is_server_run else "device", environment.device_name),
    ]
    if server:
        rows += [("served model", server.served_model), *_list_model_rows(server)]
        rows += [*server.versions.items(), *server.variables.items()]
    prefix = "client " if is_server_run else ""
    rows.append((f"{prefix}platform", f"{environment.platform}, {environment.cpu_cores} cores"))
    for name, version in environment.versions.items():
        if name == "python" or not (server and name.lower() in map(str.lower, server.versions)):
            rows.append((prefix + name if name == "python" else name, version))
    rows += [(prefix + name, value) for name, value in environment.variables.items()]
    return [(name, value) for name, value in rows if value is not None]


def _list_model_rows(server: ServerEnvironment) -> list[tuple[str, object]]:
    text_config = server.model.get("text_config")
    config = (text_config if isinstance(text_config, dict) else {}) | server.model
    values = ((key, config.get(key)) for key in _MODEL_KEYS)
    return [
        (key, ", ".join(map(str, value)) if isinstance(value, list) else value)
        for key, value in values
    ]


def format_server_settings(server: ServerEnvironment) -> str:
    settings = ((name, value) for name, value in server.settings.items() if value is not None)
    return "\n".join(f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in settings)
