"""stallscope list"""


def list_scenarios() -> None:
    """Show the built-in scenarios, reproductions and models."""
    from stallscope.scenarios.catalog import SUITES, list_built_in, list_reproductions
    from stallscope.scenarios.models.geometry import load_presets
    from stallscope.scenarios.schema import MODES
    from stallscope.scenarios.yaml_file import read_yaml

    descriptions = {name: read_yaml(path)["description"] for name, path in list_built_in().items()}
    faults = {name: descriptions.pop(name) for name in list_reproductions()}
    sections = {
        "Suites": SUITES,
        "Scenarios": descriptions,
        "Reproductions (each is a scenario and a --fault name)": faults,
        "Models": {name: preset["description"] for name, preset in load_presets().items()},
    }
    for title, entries in sections.items():
        print(title, *(f"  {name:19}{text}" for name, text in entries.items()), "", sep="\n")
    print("Modes:", ", ".join(MODES))
