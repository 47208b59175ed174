"""OpenAssistant's message trees, flat or nested, turned into chats in which each answer is trained once."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from looptrain.data.formats.records import ChatRecord, DroppedRecord, Message, Record
from looptrain.data.formats.turns import read_messages
from looptrain.data.read.cells import as_bool, as_text, is_blank
from looptrain.data.read.row import MAX_MESSAGES, RowError


class Node(NamedTuple):
    """One message of a tree. If the file gives it no id, a new `object()` serves as a unique one."""

    id: object
    parent: object | None
    message: Message
    withdrawn: bool  # deleted, or rejected in review


@dataclass(frozen=True)
class TreeRecord(Record):
    """The messages of one row. `trees_to_chats` replaces these, so later stages never see one."""

    nodes: list[Node]
    system: str | None = None


_Replies = dict[object, list[tuple[Node, TreeRecord]]]  # by the id of the message that they reply to


def flat_message(fields: dict[str, Any]) -> Record:
    """Read a row that is one message, with the id of its parent."""
    changes: set[str] = set()
    parent = None if is_blank(fields.get("parent_id")) else as_text(fields["parent_id"])
    return TreeRecord([_node(fields, as_text(fields["message_id"]), parent, changes)], changes=changes)


def nested_tree(fields: dict[str, Any]) -> Record:
    """Read a row that is a whole tree, in which each message lists its replies."""
    changes: set[str] = set()
    nodes: list[Node] = []
    pending: list[tuple[Any, object | None]] = [(fields["prompt"], None)]
    while pending:
        item, parent = pending.pop()
        if not isinstance(item, dict) or not isinstance(replies := item.get("replies") or [], list):
            raise RowError("the tree is malformed. Give each message a role, a text and a list of replies")
        nodes.append(_node(item, object(), parent, changes))
        pending += [(reply, nodes[-1].id) for reply in reversed(replies)]
    return TreeRecord(nodes, changes=changes)


def _node(item: dict[str, Any], node_id: object, parent: object | None, changes: set[str]) -> Node:
    *results, message = read_messages(
        [{"role": item.get("role") or "", "content": item.get("text")}], changes
    )
    if results:
        raise RowError("a message of the tree holds a tool's result. Write its text as a string")
    withdrawn = as_bool(item.get("deleted")) is True or as_bool(item.get("review_result")) is False
    return Node(node_id, parent, message, withdrawn)


def trees_to_chats(records: Iterator[Record]) -> Iterator[Record]:
    """Yield one chat for each path from a first prompt to a last answer."""
    replies: _Replies = defaultdict(list)
    for record in records:
        if isinstance(record, TreeRecord):
            for node in record.nodes:
                replies[node.parent].append((node, record))
        else:
            yield record
    yield from _paths(replies)
    for orphans in replies.values():
        yield from (_dropped(row, "its parent message is absent or dropped") for _, row in orphans)


def _paths(replies: _Replies) -> Iterator[Record]:
    """Walk each tree depth first, and remove every message that is reached from `replies`."""
    roots = reversed(replies.pop(None, []))
    pending: list[tuple[Node, TreeRecord, list[Node]]] = [(*root, []) for root in roots]
    trained: set[object] = set()
    while pending:
        node, row, path = pending.pop()
        if node.withdrawn or len(path) >= MAX_MESSAGES:
            yield _dropped(row, "deleted or rejected in review" if node.withdrawn else "too deep")
            continue
        if row.weight != 1 and node.message["role"] == "assistant":  # each answer takes its own row's weight
            node = node._replace(message=node.message | {"weight": row.weight})
        path = [*path, node]
        children = replies.pop(node.id, [])
        pending += [(*child, path) for child in reversed(children)]
        if node.message["role"] != "assistant":
            if not children:
                yield _dropped(row, "a prompt that nobody answered")
        elif not any(_leads_to_answer(child, replies) for child, _ in children):
            # An answer that several paths share is a target only in the first of them.
            messages = [step.message | {"train": step.id not in trained} for step in path]
            trained.update(step.id for step in path)
            yield ChatRecord(
                messages,
                system=row.system,
                # Trees with the same first prompt are all trained on, or all held out.
                split_group=row.split_group or path[0].message["content"],
                number=row.number,
                place=row.place,
                changes=row.changes,
            )


def _leads_to_answer(node: Node, replies: _Replies) -> bool:
    """Whether this message, or a direct reply to it, is an answer that can be trained."""
    nodes = [node, *(reply for reply, _ in replies.get(node.id, ()))]
    return not node.withdrawn and any(n.message["role"] == "assistant" and not n.withdrawn for n in nodes)


def _dropped(row: Record, reason: str) -> DroppedRecord:
    return DroppedRecord(reason, number=row.number, place=row.place)
