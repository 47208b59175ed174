"""OpenAssistant's messages, flat or nested, rebuilt into threads in which each answer is trained once."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from looptrain.data.formats.messages import read_messages
from looptrain.data.records import MAX_MESSAGES, Message, Record, RowError, as_switch, as_text, is_blank


class Node(NamedTuple):
    id: str
    parent: str | None
    message: Message
    withdrawn: bool


def flat_node(parts: dict[str, Any], record: Record) -> None:
    parent = None if is_blank(parts.get("parent_id")) else as_text(parts["parent_id"])
    record.link = [_node(parts, as_text(parts["message_id"]), parent, record)]


def nested_nodes(parts: dict[str, Any], record: Record) -> None:
    nodes: list[Node] = []
    waiting = [(parts["prompt"], None)]
    while waiting:
        item, parent = waiting.pop()
        if not isinstance(item, dict) or not isinstance(replies := item.get("replies") or [], list):
            raise RowError("the tree is malformed. Give each message a role, a text and a list of replies")
        nodes.append(_node(item, f"{record.number}.{len(nodes)}", parent, record))
        waiting += [(reply, nodes[-1].id) for reply in reversed(replies)]  # type: ignore[misc]
    record.link = nodes


def _node(item: dict[str, Any], identity: str, parent: str | None, record: Record) -> Node:
    [message] = read_messages([{"role": item.get("role"), "content": item.get("text")}], record.changes)
    withdrawn = as_switch(item.get("deleted")) is True or as_switch(item.get("review_result")) is False
    return Node(identity, parent, message, withdrawn)


def threads(records: Iterator[Record]) -> Iterator[Record]:
    """One record for each path from a first prompt to a last answer."""
    replies: dict[str | None, list[tuple[Node, Record]]] = defaultdict(list)
    for record in records:
        if record.link is None:
            yield record
        for node in record.link or ():
            replies[node.parent].append((node, record))
    waiting: list[tuple[Node, Record, list[Node]]] = [(*root, []) for root in reversed(replies.pop(None, []))]
    trained: set[str] = set()
    while waiting:
        node, record, path = waiting.pop()
        if node.withdrawn or len(path) >= MAX_MESSAGES:
            yield replace(record, dropped="deleted or rejected in review" if node.withdrawn else "too deep")
            continue
        path = [*path, node]
        below = replies.pop(node.id, [])
        waiting += [(*reply, path) for reply in reversed(below)]
        if node.message["role"] != "assistant":
            if not below:
                yield replace(record, dropped="a prompt that nobody answered")
        elif not any(_is_answered(reply, replies) for reply, _ in below):
            messages = [step.message | {"train": step.id not in trained} for step in path]
            trained.update(step.id for step in path)
            # Trees that open with the same prompt stay together too.
            yield replace(
                record, messages=messages, group=path[0].message["content"], changes=set(record.changes)
            )
    for orphans in replies.values():
        yield from (
            replace(record, dropped="its parent message is absent or dropped") for _, record in orphans
        )


def _is_answered(node: Node, replies: dict[str | None, list[tuple[Node, Record]]]) -> bool:
    below = [node, *(reply for reply, _ in replies.get(node.id, ()))]
    return not node.withdrawn and any(n.message["role"] == "assistant" and not n.withdrawn for n in below)
