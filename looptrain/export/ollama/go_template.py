"""Write Ollama's Go template: a loop over the parts of a chat, which prints each after its gap.

Ollama gives a template tools and calls only as compact JSON, with sorted keys and HTML escapes, and drops the
keys of a schema that it does not know. The template undoes as much of that as it can.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from looptrain.export.ollama.gaps import (
    COMPACT,
    DESCRIPTION,
    KEY,
    LISTING,
    NAME,
    SPACED,
    SYSTEM,
    VALUE,
    Gaps,
    JsonCall,
    JsonStyle,
    JsonTool,
    Listing,
    Notation,
    Place,
)

_PLACEHOLDERS = {SYSTEM: "{{ $.System }}", LISTING: '{{ template "schemas" $.Tools }}', NAME: "{{ $name }}"}
_PHASES = ("earlier", "current", "last")
_ESCAPED = "<>&\u2028\u2029"  # Go's JSON writes these as \uXXXX
_PROPERTY_KEYS = ("anyOf", "type", "items", "description", "enum", "properties", "required")  # Ollama's order
_ADD_MEMBER = '{{ $text = print $text $comma (json $key) ":" (json $value) }}{{ $comma = "," }}'


def last_message_template(gaps: Gaps, question: str) -> str:
    """For a model that was not trained on conversations: it gets only the last message."""
    message = _gap(gaps, "start", "user", "last") + question + _gap(gaps, "user", "end", "last")
    is_last = "eq (len (slice $.Messages $i)) 1"
    return _lines("{{ range $i, $_ := .Messages }}" + _if_else(is_last, message) + "{{ end }}")


def chat_template(gaps: Gaps, question: str, think_tags: tuple[str, str] | None) -> str:
    """For a chat model. `question` is the Go that prints a user's message."""
    notation = gaps.notation

    def part(name: str, content: str) -> str:
        return _gaps_before(gaps, name) + content + f"{{{{ $before = {_quoted(name)} }}}}"

    answer = part("answer", "{{ .Content }}")
    thought = ""
    if phases := sorted({place.phase for place in gaps.texts if place.after == "thought"}):
        is_shown = f"and $message.Thinking (eq $phase {' '.join(map(_quoted, phases))})"
        thought = _if_else(is_shown, part("thought", "{{ $message.Thinking }}"))
    calls_and_results = []
    if notation:
        if any(place[:2] == ("answer", "call") for place in gaps.texts):
            answer = _if_else("or .Content (not $message.ToolCalls)", answer)
        else:  # the template has no place for text before a call
            answer = _if_else("not $message.ToolCalls", answer)
        result = _print_json("(json .Content)") if notation.quotes_results else "{{ .Content }}"
        calls_and_results = [
            "{{ range $call := $message.ToolCalls }}{{ $name = .Function.Name }}",
            part("call", _call(notation)) + "{{ end }}",
            '{{ else if eq .Role "tool" }}{{ $name = or .ToolName $name }}',
            part("result", result),
        ]
    return _lines(
        _definitions(notation) + '{{ $name := "" }}' if notation else "",
        _parser_hints(notation.call_tag if notation else None, think_tags),
        '{{ $question := -1 }}{{ $answer := -1 }}{{ $before := "start" }}{{ $phase := "earlier" }}',
        "{{ range $i, $_ := .Messages }}",
        '{{ if eq .Role "user" }}{{ $question = $i }}',
        '{{ else if eq .Role "assistant" }}{{ $answer = $i }}{{ end }}',
        "{{ end }}",
        "{{ range $i, $message := .Messages }}",
        '{{ if gt $i $answer }}{{ $phase = "last" }}',
        '{{ else if ge $i $question }}{{ $phase = "current" }}{{ end }}',
        '{{ if eq .Role "assistant" }}' + thought,
        answer,
        *calls_and_results,
        '{{ else if ne .Role "system" }}' + part("user", question),
        "{{ end }}",
        "{{ end }}",
        # A last message from the assistant stays open, for the model to continue.
        _if_else('eq $before "user" "result"', _gaps_before(gaps, "end")),
    )


def _parser_hints(call_tag: str | None, think_tags: tuple[str, str] | None) -> str:
    """Template branches that never run, from which Ollama learns the tags of calls and reasoning."""
    hints = []
    if call_tag is not None:
        # Ollama reads only bare text here. Without a tag, it looks for a JSON object.
        is_plain = re.fullmatch(r'[^"\\{}]*', call_tag) and call_tag.replace("\n", "").isprintable()
        hints.append("{{ if and false .ToolCalls }}" + (call_tag if is_plain else "") + "{{ end }}")
    if think_tags:
        hints.append(
            "{{ range .Messages }}" + _if_else("false", "{{ .Thinking }}".join(think_tags)) + "{{ end }}"
        )
    return _lines(*hints)


def _gaps_before(gaps: Gaps, part: str) -> str:
    """Go that prints the gap between the part in `$before` and this one."""
    places = [place for place in gaps.texts if place.after == part]
    phases = [phase for phase in _PHASES if any(place.phase == phase for place in places)]
    return _switch(
        "$before",
        {
            before: _switch("$phase", {phase: _gap(gaps, before, part, phase) for phase in phases})
            for before in sorted({place.before for place in places})
        },
    )


def _gap(gaps: Gaps, before: str, after: str, phase: str) -> str:
    def by_system(has_tools: bool) -> str:
        texts = (gaps.between(Place(before, after, phase, has, has_tools)) for has in (True, False))
        return _if_else("$.System", *(literal(text, _PLACEHOLDERS) for text in texts))

    return _if_else("$.Tools", by_system(True), by_system(False)) if gaps.notation else by_system(False)


def _definitions(notation: Notation) -> str:
    """The named templates that the rest calls."""
    forms = notation.listing.other, notation.call
    styles = {SPACED, *(form.style for form in forms if not isinstance(form, str))}
    return _lines(*map(_json_printer, sorted(styles, key=_name)), _listing(notation.listing))


def _print_json(text: str, style: JsonStyle = SPACED) -> str:
    """Go that prints an expression's compact JSON text in this style."""
    return f"{{{{ template {_name(style)} {text} }}}}"


def _call(notation: Notation) -> str:
    """Go that prints `$call`, from its name to its last argument."""
    form = notation.call
    start = _lines(
        literal(NAME + form.after_name, {NAME: "{{ $call.Function.Name }}"}),
        '{{ $required := slice $.Messages 0 0 }}{{ $text := "" }}{{ $comma := "" }}',
        "{{ range $.Tools }}{{ if eq .Function.Name $call.Function.Name }}",
        "{{ $required = .Function.Parameters.Required }}",
        "{{ end }}{{ end }}",
    )
    if isinstance(form, JsonCall):
        members = _required_first("$call.Function.Arguments", _ADD_MEMBER)
        return _lines(start, members, _print_json('(print "{" $text "}")', form.style))
    other = _print_json("(json $value)", form.style)
    if form.is_pythonic:
        constants = {json.dumps(value): literal(repr(value)) for value in (True, False, None)}
        other = _switch("(json $value)", constants | {"": other})
    argument = _if_else(
        'eq (printf "%T" $value) "string"',
        literal(form.string, {KEY: "{{ $key }}", VALUE: "{{ $value }}"}),
        literal(form.other, {KEY: "{{ $key }}", VALUE: other}),
    )
    separated = f"{{{{ $comma }}}}{argument}{{{{ $comma = {_quoted(form.separator)} }}}}"
    if form.is_sorted:
        return _lines(start, "{{ range $key, $value := $call.Function.Arguments }}" + separated + "{{ end }}")
    return _lines(start, _required_first("$call.Function.Arguments", separated))


def _required_first(mapping: str, body: str) -> str:
    """Go that runs `body` for each `$key` and `$value`. Their order is lost; `$required` hints at it."""
    each = f"{{{{ range $key, $value := {mapping} }}}}"
    return _lines(
        "{{ range $first := $required }}" + each + _if_else("eq $key $first", body) + "{{ end }}{{ end }}",
        each + "{{ $optional := true }}",
        "{{ range $required }}{{ if eq . $key }}{{ $optional = false }}{{ end }}{{ end }}",
        _if_else("$optional", body) + "{{ end }}",
    )


def _listing(listing: Listing) -> str:
    """Define "schemas", which prints a list of tools. A trained tool gets exactly its trained text."""
    known = {_as_ollama_reads(tool["function"]): text for tool, text in reversed(listing.trained)}
    return _lines(
        '{{ define "schemas" }}{{ range $index, $tool := . }}',
        _if_else("$index", literal(listing.separator)) + '{{ $read := json .Function }}{{ $known := "" }}',
        *(
            _if_else(f"eq $read {_quoted(read)}", f"{{{{ $known = {_quoted(text)} }}}}")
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


def _other_tool(form: JsonTool | str) -> str:
    """Go that prints a tool that was not trained, whose parameters are in `$text`."""
    if isinstance(form, str):
        # Go cannot be given this notation's rules for parameters, so they follow the description as JSON.
        description = '{{ .Function.Description }}{{ " Parameters: " }}' + _print_json("$text")
        return literal(form, {NAME: "{{ .Function.Name }}", DESCRIPTION: description})
    wrapped = r'(print "{\"type\":\"function\",\"function\":" $text "}")'
    return _lines(
        r'{{ $text = print ",\"parameters\":" $text }}',
        '{{ if not (or $schema.Type $schema.Properties) }}{{ $text = "" }}{{ end }}',
        r'{{ with .Function.Description }}{{ $text = print ",\"description\":" (json .) $text }}{{ end }}',
        r'{{ $text = print "{\"name\":" (json .Function.Name) $text "}" }}',
        _print_json(wrapped if form.is_wrapped else "$text", form.style),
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
        deeper = f"{{{{ $byte }}}}{{{{ $line = print $line {_quoted(' ' * style.indent)} }}}}{{{{ $line }}}}"
        punctuation[","] += "{{ $line }}"
        punctuation |= dict.fromkeys("{[", _if_else('eq (slice $rest 0 2) "{}" "[]"', pair, deeper))
        outdent = f"{{{{ $line = slice (slice $line {style.indent}) 1 | print {_quoted(chr(10))} }}}}"
        punctuation |= dict.fromkeys("}]", outdent + "{{ $line }}{{ $byte }}")
    return _lines(
        f"{{{{ define {_name(style)} }}}}",
        r'{{ $text := . }}{{ $in_string := false }}{{ $skip := "" }}{{ $line := "\n" }}',
        "{{ range $at := len $text }}{{ $rest := slice $text $at }}{{ $byte := slice $rest 0 1 }}",
        "{{ if $skip }}{{ $skip = slice $skip 1 }}",
        r'{{ else if eq $byte "\\" }}{{ $six := printf "%.6s" $rest }}'
        + _switch("$six", escapes | {"": pair}),
        r'{{ else if eq $byte "\"" }}{{ $byte }}{{ $in_string = not $in_string }}',
        "{{ else if $in_string }}{{ $byte }}",
        "{{ else }}" + _switch("$byte", punctuation | {"": "{{ $byte }}"}),
        "{{ end }}{{ end }}{{ end }}",
    )


def _escape(character: str) -> str:
    return f"\\u{ord(character):04x}"


def _name(style: JsonStyle) -> str:
    return _quoted(f"json{style.comma}{style.colon}{style.indent or ''}")


def _quoted(text: str) -> str:
    """A Go string, in which nothing is read as template or Modelfile syntax."""
    escaped = re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", "\\n")
    return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped) + '"'


def literal(text: str, placeholders: Mapping[str, str] | None = None) -> str:
    """Go that prints the text, with the given Go in the place of each placeholder."""
    pieces = re.split(f"({'|'.join(placeholders)})", text) if placeholders else [text]
    return "".join(
        placeholders[piece] if placeholders and index % 2 else f"{{{{ {_quoted(piece)} }}}}"
        for index, piece in enumerate(pieces)
        if piece
    )


def _if_else(condition: str, then: str, otherwise: str = "") -> str:
    if then == otherwise:
        return then
    branches = "{{ else }}".join([then, otherwise]) if otherwise else then
    return f"{{{{ if {condition} }}}}{branches}{{{{ end }}}}"


def _switch(variable: str, cases: Mapping[str, str]) -> str:
    """Go that chooses by a variable's text. Equal cases are joined, and the last one is the default."""
    values: dict[str, list[str]] = {}
    for value, code in cases.items():
        values.setdefault(code, []).append(value)
    *others, chosen = values
    for code in reversed(others):
        chosen = _if_else(f"eq {variable} {' '.join(map(_quoted, values[code]))}", code, chosen)
    return chosen


def _lines(*actions: str) -> str:
    """Join actions, each on a line of its own. The line ends are not printed."""
    return "\n".join(re.sub(r"^( *)\{\{ ", r"\1{{- ", action, flags=re.M) for action in actions if action)
