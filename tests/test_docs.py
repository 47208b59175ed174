"""The docs against the code. `python -m tests.test_docs` writes the config reference."""

import json
import re
from collections import defaultdict

from looptrain.config.fields import OnResume
from looptrain.config.load import sections
from looptrain.config.schema import MethodConfig, SourceConfig, SourceSettings, method_config_class
from looptrain.config.trainer_names import TRAINER_NAMES, UNSUPPORTED
from looptrain.methods import DEFAULT_METHOD, METHODS
from looptrain.runs.signature import rule_for
from tests.runs import ROOT

REFERENCE = ROOT / "docs/config.md"
MARK = "<!-- The rest is generated from the schema: python -m tests.test_docs -->\n"
ON_A_RESUME = {
    OnResume.FIXED: "must stay the same",
    OnResume.FREE: "may change",
    OnResume.SAME_WEIGHTS: "may change if the weights stay the same",
    OnResume.SAME_TOKENS: "may change if the tokens stay the same",
}


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def choices(schema):
    members = schema.get("anyOf", [schema.get("items", schema)])
    return [value for member in members for value in member.get("enum", [])]


def settings_of(section, without=None):
    """The key, default and meaning of each setting that `section` does not inherit from `without`."""
    schemas = section.model_json_schema()["properties"]
    for key, field in section.model_fields.items():
        if without and key in without.model_fields:
            continue
        if field.is_required():
            default = "required"
        else:
            default = "unset" if field.default in (None, "") else f"`{json.dumps(field.default)}`"
        values = listed(choices(schemas[key]))
        yield key, default, field.description + (values and f" Values: {values}.")


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def resume_rules(rules):
    """One sentence from each key's rule. The keys with the most common rule are not listed."""
    keys = defaultdict(list)
    for key, rule in rules.items():
        keys[rule].append(key)
    *exceptions, usual = sorted(keys, key=lambda rule: len(keys[rule]))
    parts = [f"{listed(keys[rule])} {ON_A_RESUME[rule]}" for rule in exceptions]
    parts.append(f"{'the others' if exceptions else 'these'} {ON_A_RESUME[usual]}")
    return f"On a resume, {'; '.join(parts)}."


def plain_section(name, settings):
    rows = [(f"`{key}`", default, meaning) for key, default, meaning in settings]
    return [f"## `{name}`", table(["Key", "Default", "Meaning"], rows)]


def method_section():
    """Methods that have the same setting share its row."""
    owners, rules = {setting: [] for setting in settings_of(MethodConfig)}, {}
    for method in METHODS:
        for setting in settings_of(method_config_class(method), without=MethodConfig):
            owners.setdefault(setting, []).append(method)
        rules |= {key: rule_for(f"method.{key}", method) for key in method_config_class(method).model_fields}
    keys = list(rules)
    rows = [
        (f"`{key}`", listed(methods) or "all", default, meaning)
        for (key, default, meaning), methods in sorted(
            owners.items(), key=lambda each: keys.index(each[0][0])
        )
    ]
    return ["## `[method]`", table(["Key", "Methods", "Default", "Meaning"], rows), resume_rules(rules)]


def reference():
    parts = []
    for name, section in sections().items():
        if name == "method":
            parts += method_section()
            continue
        parts += plain_section(f"[{name}]", settings_of(section))
        parts.append(
            resume_rules({key: rule_for(f"{name}.{key}", DEFAULT_METHOD) for key in section.model_fields})
        )
        if name == "data":
            parts += plain_section("[[data.sources]]", settings_of(SourceConfig, without=SourceSettings))
            first, *_, last = SourceSettings.model_fields
            parts.append(f"A source may also set the keys of `[data]` from `{first}` to `{last}`.")
    return "\n" + "\n\n".join(parts) + "\n"


def test_the_config_reference_is_the_schemas():
    assert REFERENCE.read_text(encoding="utf-8").partition(MARK)[2] == reference()


def test_every_name_that_we_translate_is_on_the_page_for_trainers_users():
    page = (ROOT / "docs/from-trainer.md").read_text(encoding="utf-8")
    assert [name for name in TRAINER_NAMES if f"`{name}`" not in page] == []


def test_every_setting_that_we_refuse_is_on_the_page_of_limits():
    page = (ROOT / "docs/limits.md").read_text(encoding="utf-8")
    assert [name for name in UNSUPPORTED if f"`{name}`" not in page] == []


def test_the_files_that_the_architecture_page_names_exist():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    folders = [ROOT / name for name in ("looptrain", "tests", "configs")]
    paths = folders + [path for folder in folders for path in folder.rglob("*")]
    named = re.findall(r"`([\w/]+(?:\.py|/))`", page)
    assert [name for name in named if not any(path.match(name) for path in paths)] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_and_settings_in_the_docs_exist():
    known = {f"{name}.{key}" for name, section in sections().items() for key in section.model_fields}
    known |= {f"method.{key}" for method in METHODS for key in method_config_class(method).model_fields}
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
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
