"""From a TOML file and overrides to a checked Config, and back to TOML."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import tomli_w
from pydantic import ValidationError

from looptrain.config.fields import Section
from looptrain.config.schema import Config, MethodConfig, SourceConfig, SystemByColumn, method_config_class
from looptrain.config.trainer_names import TRAINER_NAMES, UNSUPPORTED
from looptrain.errors import InputError
from looptrain.methods import METHODS
from looptrain.terminal import printable


def sections() -> dict[str, type[Section]]:
    """The class of each table of the file, by the table's name."""
    return {
        name: (get_args(field.annotation) or (field.annotation,))[0]
        for name, field in Config.model_fields.items()
    }


def read_tables(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a TOML file, without checking its settings."""
    try:
        tables = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(
            f"{path}: {error.strerror}. Name a TOML file; `looptrain init DATA` writes one."
        ) from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        if Path(path).suffix.lower() in (".yaml", ".yml"):
            raise InputError(
                f"{path} is YAML, and looptrain reads TOML: `looptrain init DATA` writes a config. "
                "Accelerate's own YAML goes before `-m looptrain`, as --config_file."
            ) from None
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}. Correct it there.") from None
    if isinstance(tables.setdefault("train", {}), dict):
        tables["train"].setdefault("output_dir", f"runs/{Path(path).stem}")
    return tables


def build_config(
    tables: Mapping[str, Any], overrides: Mapping[str, Any] | None = None, origin: str = ""
) -> Config:
    """Check a dict that has the shape of the TOML file. A message about it begins with `origin`."""
    tables = _overridden(dict(tables), overrides or {})
    try:
        return Config.model_validate({"model": {}, "data": {}} | tables)
    except ValidationError as error:
        raise InputError(origin + _explain(error, tables)) from None


def with_settings(config: Config, overrides: Mapping[str, Any]) -> Config:
    """A checked copy with these settings changed, by dotted key. Those that were unset stay unset."""
    tables = config.model_dump(exclude_unset=True)
    if not any(key.startswith("method.") for key in overrides):
        tables["method"] = config.method  # a user's method keeps the class that checked it
    return build_config(tables, overrides)


def with_method_settings(config: Config, settings: type[MethodConfig]) -> Config:
    """The config with its `[method]` table checked by the `Settings` class of a user's own method."""
    table = config.method.model_dump(exclude_unset=True)
    if unknown := table.keys() - settings.model_fields.keys():
        raise InputError(
            f"method.{min(unknown)} is not a setting of this method. "
            f"Its keys are: {', '.join(settings.model_fields)}."
        )
    try:
        checked = settings.model_validate(table)
    except ValidationError as error:
        raise InputError(_explain(error, {"method": table}, within=("method",))) from None
    return build_config(config.model_dump(exclude_unset=True) | {"method": checked})


def parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    """Read `--train.epochs 2` and `--train.epochs=2`."""
    overrides = {}
    remaining = iter(words)
    for word in remaining:
        if not word.startswith("--"):
            raise InputError(f"Unexpected argument {word!r}. Write settings as --train.epochs 2.")
        key, equals, text = word[2:].partition("=")
        value = text if equals else next(remaining, None)
        if value is None or (not equals and value.startswith("--")):
            raise InputError(_unknown_key(key) if "." not in key else f"{word} needs a value after it.")
        overrides[key] = _typed(key, value)
    return overrides


def as_tables(config: Config) -> dict[str, Any]:
    """Every setting that has a value, as plain data."""
    tables = config.model_dump(mode="json", exclude_none=True)
    tables["train"]["learning_rate"] = config.learning_rate
    if config.data.sources:
        sources = config.data.all_sources()
        tables["data"]["sources"] = [each.model_dump(mode="json", exclude_none=True) for each in sources]
    return tables


def as_toml(config: Config) -> str:
    return tomli_w.dumps(as_tables(config))


def toml_value(value: Any) -> str:
    """A value as TOML on one line, which a terminal shows as it is."""
    if isinstance(value, dict):
        keys = (key if re.fullmatch(r"[\w-]+", key, re.ASCII) else toml_value(key) for key in value)
        items = ", ".join(
            f"{key} = {toml_value(item)}" for key, item in zip(keys, value.values(), strict=True)
        )
        return f"{{ {items} }}" if value else "{}"
    return "".join(
        c if printable(c) == c else f"\\u{ord(c):04x}" for c in json.dumps(value, ensure_ascii=False)
    )


def dotted(config: Config) -> dict[str, Any]:
    """Every setting that has a value, by keys such as `train.epochs`."""
    return {
        f"{name}.{key}": value for name, table in as_tables(config).items() for key, value in table.items()
    }


def _typed(key: str, text: str) -> Any:
    """Read a command-line value as TOML, or keep it as text."""
    section, _, name = key.partition(".")
    field = sections().get(section, Section).model_fields.get(name)
    # A folder named 2024 or a revision 1234567 is text, though it reads as a number.
    if field and name != "system" and _is_text(field.annotation):
        return text
    try:
        # Sweeps and SageMaker spell booleans as Python does.
        return tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
    except tomllib.TOMLDecodeError:
        pass
    try:
        return float(text) if text.startswith(".") else text
    except ValueError:
        return text


def _is_text(annotation: Any) -> bool:
    kinds = [kind for kind in get_args(annotation) if kind is not type(None)]
    optional = len(kinds) == 1 and type(None) in get_args(annotation)
    return annotation is str or (optional and str in (kinds[0], *get_args(kinds[0])))


def _overridden(tables: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in overrides.items():
        *parents, name = key.split(".")
        table = tables
        for parent in parents:
            if not isinstance(table.get(parent, {}), dict):
                raise InputError(
                    f"{key} cannot be set, since {parent} is not a table. Set {parent} as a whole."
                )
            table[parent] = dict(table.get(parent, {}))
            table = table[parent]
        table[name] = value
    return tables


def _explain(error: ValidationError, tables: dict[str, Any], within: tuple[str, ...] = ()) -> str:
    """Describe the first error. Unknown keys come first, since a misspelt key also causes a missing one."""
    faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    first = faults[0]
    key = _key_of(within + first["loc"], tables)
    if first["type"] == "extra_forbidden":
        return _unknown_key(key)
    if first["type"] == "missing":
        return f"{key}.{first['loc'][-1]} is missing. Add it.".lstrip(".")
    wanted = dict.fromkeys(
        fault["msg"].removeprefix("Value error, ").replace("Input should be", "it should be")
        for fault in faults
        if _key_of(within + fault["loc"], tables) == key
    )
    if first["type"] == "value_error" and isinstance(first["input"], dict):
        return f"{next(iter(wanted))}."
    value = (
        "" if key in ("judge.url", "judge.key_variable") else f" = {first['input']!r}"
    )  # it may hold a key
    return f"{key}{value} is not valid: {', or '.join(wanted)}."


def _key_of(location: tuple[int | str, ...], value: Any) -> str:
    """The dotted key for one of Pydantic's locations, without the names of union members."""
    parts = []
    part: Any
    for part in location:
        if (isinstance(value, dict) and part in value) or (isinstance(value, list) and isinstance(part, int)):
            parts.append(str(part))
            value = value[part]
        elif not parts:
            return str(part)
    return ".".join(parts)


def _unknown_key(key: str) -> str:
    """Name the right key if it is known, or if this one is misspelt. Anything else gets no guess."""
    table, _, name = key.rpartition(".")
    of_methods = (
        {each: method_config_class(each).model_fields for each in METHODS} if table == "method" else {}
    )
    if owners := [method for method, keys in of_methods.items() if name in keys]:
        return f"{key} belongs to {', '.join(owners)}. Remove it, or set method.name to such a method."
    if name in TRAINER_NAMES:
        return f"{key} is another tool's name. Here, write {TRAINER_NAMES[name]}."
    if name in UNSUPPORTED:
        return f"{key} is not a setting: looptrain {UNSUPPORTED[name]}."
    tables = sections()
    nested: dict[str, type[Section]] = {"data.sources": SourceConfig, "data.system": SystemByColumn}
    tables |= {each: schema for each, schema in nested.items() if key.startswith(each)}
    keys = {each: list(schema.model_fields) for each, schema in tables.items()}
    keys["method"] = list(dict.fromkeys(["name", *(each for names in of_methods.values() for each in names)]))
    known = [*(f"{each}.{field}" for each, names in keys.items() for field in names), *tables]
    names = difflib.get_close_matches(name, [each.rpartition(".")[2] for each in known], n=1, cutoff=0.75)
    if nearest := difflib.get_close_matches(
        key, [each for each in known if each.rpartition(".")[2] in names], 1, 0
    ):
        return f"{key} is not a setting. Did you mean {nearest[0]}?"
    if table not in tables:
        return f"{key} is not a setting. The tables are: {', '.join(sections())}."
    return f"{key} is not a setting. The keys of [{table}] are: {', '.join(keys[table])}."
