"""Write the Go template: a loop over the parts of a chat, which prints each after its gap."""

import re

from looptrain.export.ollama.go_template import tools
from looptrain.export.ollama.go_template.gaps import LISTING, SYSTEM, Gaps, Place
from looptrain.export.ollama.go_template.notation import NAME
from looptrain.export.ollama.go_template.syntax import if_else, lines, literal, quoted, switch

_PLACEHOLDERS = {SYSTEM: "{{ $.System }}", LISTING: '{{ template "schemas" $.Tools }}', NAME: "{{ $name }}"}
_PHASES = ("earlier", "current", "last")


def last_message_template(gaps: Gaps, question: str) -> str:
    """For a model that was not trained on conversations: it gets only the last message."""
    message = _gap(gaps, "start", "user", "last") + question + _gap(gaps, "user", "end", "last")
    is_last = "eq (len (slice $.Messages $i)) 1"
    return lines("{{ range $i, $_ := .Messages }}" + if_else(is_last, message) + "{{ end }}")


def chat_template(gaps: Gaps, question: str, think_tags: tuple[str, str] | None) -> str:
    """For a chat model. `question` is the Go that prints a user's message."""
    notation = gaps.notation

    def part(name: str, content: str) -> str:
        return _gaps_before(gaps, name) + content + f"{{{{ $before = {quoted(name)} }}}}"

    answer = part("answer", "{{ .Content }}")
    thought = ""
    if phases := sorted({place.phase for place in gaps.texts if place.after == "thought"}):
        is_shown = f"and $message.Thinking (eq $phase {' '.join(map(quoted, phases))})"
        thought = if_else(is_shown, part("thought", "{{ $message.Thinking }}"))
    calls_and_results = []
    if notation:
        if any(place[:2] == ("answer", "call") for place in gaps.texts):
            answer = if_else("or .Content (not $message.ToolCalls)", answer)
        else:  # the template has no place for text before a call
            answer = if_else("not $message.ToolCalls", answer)
        result = tools.print_json("(json .Content)") if notation.quotes_results else "{{ .Content }}"
        calls_and_results = [
            "{{ range $call := $message.ToolCalls }}{{ $name = .Function.Name }}",
            part("call", tools.call(notation)) + "{{ end }}",
            '{{ else if eq .Role "tool" }}{{ $name = or .ToolName $name }}',
            part("result", result),
        ]
    return lines(
        tools.definitions(notation) + '{{ $name := "" }}' if notation else "",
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
        if_else('eq $before "user" "result"', _gaps_before(gaps, "end")),
    )


def _parser_hints(call_tag: str | None, think_tags: tuple[str, str] | None) -> str:
    """Branches that never run. Ollama reads from them the tags by which it finds calls and reasoning."""
    hints = []
    if call_tag is not None:
        # Ollama reads only bare text here. Without a tag, it looks for a JSON object.
        is_plain = re.fullmatch(r'[^"\\{}]*', call_tag) and call_tag.replace("\n", "").isprintable()
        hints.append("{{ if and false .ToolCalls }}" + (call_tag if is_plain else "") + "{{ end }}")
    if think_tags:
        hints.append(
            "{{ range .Messages }}" + if_else("false", "{{ .Thinking }}".join(think_tags)) + "{{ end }}"
        )
    return lines(*hints)


def _gaps_before(gaps: Gaps, part: str) -> str:
    """Go that prints the gap between the part in `$before` and this one."""
    places = [place for place in gaps.texts if place.after == part]
    phases = [phase for phase in _PHASES if any(place.phase == phase for place in places)]
    return switch(
        "$before",
        {
            before: switch("$phase", {phase: _gap(gaps, before, part, phase) for phase in phases})
            for before in sorted({place.before for place in places})
        },
    )


def _gap(gaps: Gaps, before: str, after: str, phase: str) -> str:
    def by_system(has_tools: bool) -> str:
        texts = (gaps.between(Place(before, after, phase, has, has_tools)) for has in (True, False))
        return if_else("$.System", *(literal(text, _PLACEHOLDERS) for text in texts))

    return if_else("$.Tools", by_system(True), by_system(False)) if gaps.notation else by_system(False)
