"""The chat template that is saved with a result: the model's own, with the adaptations of its rows."""

from collections.abc import Mapping, Sequence
from typing import Any

from looptrain.data.render import adaptations
from looptrain.data.render.preamble import preamble_steps, with_preamble
from looptrain.data.render.template import Template


def saved_template(
    tokenizer: Any,
    changed: Mapping[str, int],
    rows: int,
    variables: Mapping[str, Any] | None = None,
    form: Sequence[str] = (),
) -> str | dict[str, str] | None:
    """The tokenizer's template, made to build the prompts of a run that kept `rows` rows.

    `changed` counts the rows for each change, as the run's report does. `variables` become the template's
    defaults, and each user's message is put into `form`. Adaptations from an earlier run's preamble stay,
    since the model was trained with those too. Its form does not, since this run's rows did not get it.
    """
    own: str | dict[str, str] | None = tokenizer.chat_template
    if not own:
        return own
    template = Template(tokenizer, variables)
    has_tools = adaptations.TOOLS_LISTED in changed or adaptations.CALLS_TAGGED in changed
    steps = _chosen(
        reasoning=adaptations.REASONING_TAGGED in changed,
        tool_list=has_tools and not template.lists_tools,
        tool_calls=has_tools and not template.has_calls,
        system=adaptations.SYSTEM_FOLDED in changed,
        documents=adaptations.DOCUMENTS_LISTED in changed,
        same_role=adaptations.REPEATS_JOINED in changed,
        single_calls=adaptations.CALLS_SPLIT in changed,
        content_parts=template.needs_content_parts,
    )
    if steps:
        steps |= _chosen(
            system=not template.has_system,
            first_system=not template.has_system or adaptations.FIRST_SYSTEM_FOLDED in changed,
            json_arguments=template.has_calls and template.needs_arguments_as_json,
        )
    # One default must serve all requests, so it is the one that most of this run's rows had.
    thinking_rows = changed.get(adaptations.THINKING_FLAG, 0)
    steps |= _chosen(
        thinking_on=thinking_rows > rows / 2, thinking_off=template.has_thinking_prompt and not thinking_rows
    )

    def adapted(source: str) -> str:
        earlier = preamble_steps(source) - {"thinking_on", "thinking_off"}
        return with_preamble(source, steps | earlier, template.variables, form)

    return adapted(own) if isinstance(own, str) else {name: adapted(source) for name, source in own.items()}


def _chosen(**steps: bool) -> set[str]:
    return {name for name, is_needed in steps.items() if is_needed}
