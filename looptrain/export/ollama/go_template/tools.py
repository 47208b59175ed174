"""Go that prints tool schemas and calls as training printed them.

Ollama gives a template only compact JSON, with sorted keys and HTML escapes, and drops the keys of a schema
that it does not know. This code undoes as much of that as it can.
"""

import json
import re
from typing import Any

from looptrain.export.ollama.go_template.notation import (
    COMPACT,
    DESCRIPTION,
    KEY,
    NAME,
    SPACED,
    VALUE,
    JsonCall,
    JsonSchema,
    JsonStyle,
    Listing,
    Notation,
)
from looptrain.export.ollama.go_template.syntax import if_else, lines, literal, quoted, switch

_ESCAPED = "<>&\u2028\u2029"  # Go's JSON writes these as \uXXXX
_PROPERTY_KEYS = ("anyOf", "type", "items", "description", "enum", "properties", "required")  # Ollama's order
_ADD_MEMBER = '{{ $text = print $text $comma (json $key) ":" (json $value) }}{{ $comma = "," }}'


def definitions(notation: Notation) -> str:
    """The named templates that the rest calls."""
    forms = notation.listing.other, notation.call
    styles = {SPACED, *(form.style for form in forms if not isinstance(form, str))}
    return lines(*map(_json_printer, sorted(styles, key=_name)), _listing(notation.listing))


def print_json(text: str, style: JsonStyle = SPACED) -> str:
    """Go that prints an expression's compact JSON text in this style."""
    return f"{{{{ template {_name(style)} {text} }}}}"


def call(notation: Notation) -> str:
    """Go that prints `$call`, from its name to its last argument."""
    form = notation.call
    start = lines(
        literal(NAME + form.after_name, {NAME: "{{ $call.Function.Name }}"}),
        '{{ $required := slice $.Messages 0 0 }}{{ $text := "" }}{{ $comma := "" }}',
        "{{ range $.Tools }}{{ if eq .Function.Name $call.Function.Name }}",
        "{{ $required = .Function.Parameters.Required }}",
        "{{ end }}{{ end }}",
    )
    if isinstance(form, JsonCall):
        members = _required_first("$call.Function.Arguments", _ADD_MEMBER)
        return lines(start, members, print_json('(print "{" $text "}")', form.style))
    other = print_json("(json $value)", form.style)
    if form.is_pythonic:
        constants = {json.dumps(value): literal(repr(value)) for value in (True, False, None)}
        other = switch("(json $value)", constants | {"": other})
    argument = if_else(
        'eq (printf "%T" $value) "string"',
        literal(form.string, {KEY: "{{ $key }}", VALUE: "{{ $value }}"}),
        literal(form.other, {KEY: "{{ $key }}", VALUE: other}),
    )
    separated = f"{{{{ $comma }}}}{argument}{{{{ $comma = {quoted(form.separator)} }}}}"
    if form.is_sorted:
        return lines(start, "{{ range $key, $value := $call.Function.Arguments }}" + separated + "{{ end }}")
    return lines(start, _required_first("$call.Function.Arguments", separated))


def _required_first(mapping: str, body: str) -> str:
    """Go that runs `body` for each `$key` and `$value`. Their order is lost; `$required` hints at it."""
    each = f"{{{{ range $key, $value := {mapping} }}}}"
    return lines(
        "{{ range $first := $required }}" + each + if_else("eq $key $first", body) + "{{ end }}{{ end }}",
        each + "{{ $optional := true }}",
        "{{ range $required }}{{ if eq . $key }}{{ $optional = false }}{{ end }}{{ end }}",
        if_else("$optional", body) + "{{ end }}",
    )


def _listing(listing: Listing) -> str:
    """Define "schemas", which prints a list of tools. A trained tool gets the very text that was trained."""
    known = {_as_ollama_reads(tool["function"]): text for tool, text in reversed(listing.trained)}
    return lines(
        '{{ define "schemas" }}{{ range $index, $tool := . }}',
        if_else("$index", literal(listing.separator)) + '{{ $read := json .Function }}{{ $known := "" }}',
        *(
            if_else(f"eq $read {quoted(read)}", f"{{{{ $known = {quoted(text)} }}}}")
            for read, text in known.items()
        ),
        "{{ if $known }}{{ $known }}{{ else }}",
        "{{ $schema := .Function.Parameters }}{{ $required := $schema.Required }}",
        '{{ $text := "" }}{{ $comma := "" }}',
        _required_first("$schema.Properties", _ADD_MEMBER),
        r'{{ $text = print "\"properties\":{" $text "}" }}',
        r'{{ with $schema.Type }}{{ $text = print "\"type\":" (json .) "," $text }}{{ end }}',
        '{{ if ne (json $required) "null" }}',
        r'{{ $text = print $text ",\"required\":" (json $required) }}{{ end }}',
        r'{{ with $schema.Defs }}{{ $text = print $text ",\"$defs\":" (json .) }}{{ end }}',
        '{{ $text = print "{" $text "}" }}',
        _other_tool(listing.other),
        "{{ end }}{{ end }}{{ end }}",
    )


def _other_tool(form: JsonSchema | str) -> str:
    """Go that prints a tool that was not trained, whose parameters are in `$text`."""
    if isinstance(form, str):
        # Go cannot be given this notation's rules for parameters, so they follow the description as JSON.
        description = '{{ .Function.Description }}{{ " Parameters: " }}' + print_json("$text")
        return literal(form, {NAME: "{{ .Function.Name }}", DESCRIPTION: description})
    wrapped = r'(print "{\"type\":\"function\",\"function\":" $text "}")'
    return lines(
        r'{{ $text = print ",\"parameters\":" $text }}',
        '{{ if not (or $schema.Type $schema.Properties) }}{{ $text = "" }}{{ end }}',
        r'{{ with .Function.Description }}{{ $text = print ",\"description\":" (json .) $text }}{{ end }}',
        r'{{ $text = print "{\"name\":" (json .Function.Name) $text "}" }}',
        print_json(wrapped if form.is_wrapped else "$text", form.style),
    )


def _as_ollama_reads(function: dict[str, Any]) -> str:
    """What `json .Function` gives for a tool, by which a trained tool is recognized in a request."""

    def as_map(value: Any) -> Any:
        return json.loads(json.dumps(value, sort_keys=True), parse_float=whole_if_possible)

    def whole_if_possible(number: str) -> float:
        return int(float(number)) if float(number).is_integer() else float(number)

    def properties(value: Any) -> dict[str, Any]:
        return {key: as_property(item) for key, item in value.items()} if isinstance(value, dict) else {}

    def as_property(schema: Any) -> dict[str, Any]:
        schema = schema if isinstance(schema, dict) else {}
        kept = {key: as_map(schema[key]) for key in _PROPERTY_KEYS if schema.get(key) not in (None, "", [])}
        if isinstance(kept.get("anyOf"), list):
            kept["anyOf"] = [*map(as_property, schema["anyOf"])]
        return kept | ({"properties": properties(schema["properties"])} if "properties" in kept else {})

    schema = function["parameters"] if isinstance(function.get("parameters"), dict) else {}
    parameters = {"type": schema.get("type", "")}
    parameters |= {key: as_map(schema[key]) for key in ("$defs", "items", "required") if schema.get(key)}
    named = dict(sorted(properties(schema.get("properties")).items()))
    parameters["properties"] = named if "properties" in schema else None
    read = {
        "name": function["name"],
        "description": function.get("description", ""),
        "parameters": parameters,
    }
    return re.sub(f"[{_ESCAPED}]", lambda found: _escape(found[0]), COMPACT.dumps(read))


def _json_printer(style: JsonStyle) -> str:
    """Define a template that prints compact JSON in this style, a byte at a time.

    Go templates have no arithmetic, so the bytes to skip and the indentation are counted in strings.
    """
    escapes = {_escape(character): literal(character) + '{{ $skip = "....." }}' for character in _ESCAPED}
    pair = '{{ slice $rest 0 2 }}{{ $skip = "." }}'
    punctuation = {",": literal(style.comma), ":": literal(style.colon)}
    if style.indent:
        deeper = f"{{{{ $byte }}}}{{{{ $line = print $line {quoted(' ' * style.indent)} }}}}{{{{ $line }}}}"
        punctuation[","] += "{{ $line }}"
        punctuation |= dict.fromkeys("{[", if_else('eq (slice $rest 0 2) "{}" "[]"', pair, deeper))
        outdent = f"{{{{ $line = slice (slice $line {style.indent}) 1 | print {quoted(chr(10))} }}}}"
        punctuation |= dict.fromkeys("}]", outdent + "{{ $line }}{{ $byte }}")
    return lines(
        f"{{{{ define {_name(style)} }}}}",
        r'{{ $text := . }}{{ $in_string := false }}{{ $skip := "" }}{{ $line := "\n" }}',
        "{{ range $at := len $text }}{{ $rest := slice $text $at }}{{ $byte := slice $rest 0 1 }}",
        "{{ if $skip }}{{ $skip = slice $skip 1 }}",
        r'{{ else if eq $byte "\\" }}{{ $six := printf "%.6s" $rest }}'
        + switch("$six", escapes | {"": pair}),
        r'{{ else if eq $byte "\"" }}{{ $byte }}{{ $in_string = not $in_string }}',
        "{{ else if $in_string }}{{ $byte }}",
        "{{ else }}" + switch("$byte", punctuation | {"": "{{ $byte }}"}),
        "{{ end }}{{ end }}{{ end }}",
    )


def _escape(character: str) -> str:
    return f"\\u{ord(character):04x}"


def _name(style: JsonStyle) -> str:
    return quoted(f"json{style.comma}{style.colon}{style.indent or ''}")
