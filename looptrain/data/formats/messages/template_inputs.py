"""What a row gives to the chat template beside its messages and tools: documents and variables."""

import json
from typing import Any

from looptrain.config.schema import TEMPLATE_INPUTS
from looptrain.data.read.cells import as_structure, as_text, excerpt, is_blank, is_missing, parsed_if_json
from looptrain.data.read.row import RowError

Document = dict[str, Any]


def read_documents(value: Any) -> list[Document]:
    """Convert a list of documents, each a text or an object such as {"title": ..., "text": ...}."""
    items = parsed_if_json(value)
    items, documents = items if isinstance(items, list) else [items], []
    for item in items if any(map(_has_text, items)) else ():  # else they are counts or ids
        if is_blank(item):
            continue
        if isinstance(item, dict) and isinstance(item.get("data"), dict):  # as Cohere wraps them
            item = item["data"]
        if isinstance(item, list) or not document_text(
            item if isinstance(item, dict) else {"": as_text(item)}
        ):
            raise RowError(
                f'the document {excerpt(item)} has no text. Write it as {{"title": ..., "text": ...}}, '
                'or leave the column out with documents = "" in data.columns'
            )
        fields = item if isinstance(item, dict) else {"text": as_text(item)}
        documents.append({key: part for key, part in fields.items() if not is_missing(part)})
    return documents


def _has_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and not value.strip().isdigit()


def document_text(document: Document) -> str:
    """A document for a template that takes none: each of its texts, such as its title, on a line."""
    return "\n".join(part for part in document.values() if isinstance(part, str) and part)


def read_template_kwargs(value: Any) -> dict[str, Any]:
    """Convert a row's `chat_template_kwargs`. Its tools and documents are the caller's to take out."""
    variables = as_structure(value, "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise RowError(f"chat_template_kwargs is {excerpt(variables)}. Write it as an object")
    variables = {name: item for name, item in variables.items() if not is_missing(item)}
    if refused := variables.keys() & set(TEMPLATE_INPUTS) - {"tools", "documents", "add_generation_prompt"}:
        raise RowError(f"chat_template_kwargs cannot set {refused.pop()}. Remove it")
    variables.pop("add_generation_prompt", None)  # training renders each answer both with and without it
    return dict(json.loads(as_text(variables)))  # a Parquet date, for one, becomes its text
