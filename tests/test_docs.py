"""The docs against the code. `python -m tests.test_docs` writes the config reference."""

import json
import re

from looptrain.config.load import sections
from looptrain.config.schema import SourceConfig, SourceSettings
from looptrain.config.trainer_names import TRAINER_NAMES
from looptrain.runs.signature import rule_for
from tests.runs import ROOT

REFERENCE = ROOT / "docs/config.md"
MARK = "<!-- The rest is generated from the schema: python -m tests.test_docs -->\n"


def choices(schema):
    members = schema.get("anyOf", [schema.get("items", schema)])
    return [value for member in members for value in member.get("enum", [])]


def reference():
    tables = {f"[{name}]": (section, []) for name, section in sections().items()}
    tables["[[data.sources]]"] = SourceConfig, list(SourceSettings.model_fields)
    lines = []
    for title, (section, inherited) in tables.items():
        lines += ["", f"## `{title}`", "", "| Key | Default | Meaning | On a resume |", "|" + " --- |" * 4]
        schemas = section.model_json_schema()["properties"]
        for key, field in section.model_fields.items():
            default = (
                "required"
                if field.is_required()
                else "unset"
                if field.default is None
                else f"`{json.dumps(field.default)}`"
            )
            values = ", ".join(f"`{value}`" for value in choices(schemas[key]))
            if key not in inherited:
                meaning = field.description + (values and f" Values: {values}.")
                rule = rule_for("data.sources" if inherited else f"{title.strip('[]')}.{key}")
                lines.append(f"| `{key}` | {default} | {meaning} | {rule.value} |")
        if inherited:
            lines += ["", f"A source may also set {', '.join(f'`{key}`' for key in inherited)}."]
    return "\n".join(lines) + "\n"


def test_the_config_reference_is_the_schemas():
    assert REFERENCE.read_text(encoding="utf-8").partition(MARK)[2] == reference()


def test_every_name_that_we_translate_is_on_the_page_for_trainers_users():
    page = (ROOT / "docs/from-trainer.md").read_text(encoding="utf-8")
    assert [name for name in TRAINER_NAMES if f"`{name}`" not in page] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_and_settings_in_the_docs_exist():
    known = {f"{name}.{key}" for name, section in sections().items() for key in section.model_fields}
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text(encoding="utf-8")
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            linked = page.parent / target if target else page
            assert linked.exists() and (not anchor or anchor in anchors(linked)), (page.name, target, anchor)
        for key in re.findall(rf"(?:`|--)((?:{'|'.join(sections())})\.\w+)", text):
            assert key in known or re.search(r"\.(jsonl?|py|toml|csv|safetensors|gguf|md)$", key), (
                page.name,
                key,
            )


if __name__ == "__main__":
    REFERENCE.write_text(
        REFERENCE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + reference(), encoding="utf-8"
    )
