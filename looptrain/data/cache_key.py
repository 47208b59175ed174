"""The key under which a source's rows are cached: a hash of everything that decides their tokens."""

import hashlib
import json
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
import transformers

from looptrain.data.read.sources import Source, SourceFiles
from looptrain.data.render.renderer import RenderSettings
from looptrain.errors import InputError
from looptrain.storage.files import sha256

_MOST_BYTES_HASHED = 64 << 20  # of a source of which only the start is wanted


def code_digest() -> str:
    """A hash of all code in this folder and its subfolders, and of the libraries that it tokenizes with."""
    versions = [library.__version__ for library in (tokenizers, transformers, jinja2)]
    return _digest(
        [versions, [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))]]
    )


def rendering_digest(settings: RenderSettings) -> str:
    """The part of the key that all sources of a run share."""
    tokenizer = settings.tokenizer
    return _digest(
        [
            [settings.max_length, settings.block_length, settings.too_long],
            [settings.pairs_are_chats, settings.added_tokens],
            [tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, tokenizer.chat_template],
            [settings.template.variables, code_digest()],
        ]
    )


def cache_key(source: Source, files: SourceFiles, *others: Any) -> str:
    settings = source.config.model_dump(exclude={"path", "name", "weight", "workers"})
    content = [source.config.path, files.commit] if files.commit else _file_digests(source, files)
    reading = [sorted(source.inherited), source.sampled, source.kind, source.stored_format == 1]
    return _digest([content, files.notices, settings, reading, others])[:32]


def _file_digests(source: Source, files: SourceFiles) -> list[Any]:
    """Each file's hash. Where that would take longer than reading the rows, what any edit changes serves."""
    try:
        stats = [path.stat() for path in files.paths]
        if source.is_read_in_part and sum(stat.st_size for stat in stats) > _MOST_BYTES_HASHED:
            pairs = zip(files.paths, stats, strict=True)
            return [
                (str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
                for path, stat in pairs
            ]
        return [(path.name, sha256(path)) for path in files.paths]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None


def _digest(parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
