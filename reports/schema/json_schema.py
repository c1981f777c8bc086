"""Prints docs/report.schema.json."""

import json

from pydantic.json_schema import GenerateJsonSchema

from stallscope.reports.schema.report import Report


class _WithoutFieldTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def render_json_schema() -> str:
    schema = Report.model_json_schema(schema_generator=_WithoutFieldTitles)
    return json.dumps({"$schema": GenerateJsonSchema.schema_dialect} | schema, indent=1)


if __name__ == "__main__":
    print(render_json_schema())
