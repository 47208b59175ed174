"""A run's signature: the settings, base weights and tokens that decide what it learns.

summary.json and every checkpoint store one, and training/resume_checks.py compares two.
"""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from looptrain.config.fields import OnResume
from looptrain.config.load import sections
from looptrain.config.schema import RowKind, method_config_class
from looptrain.runs import migrations


class StoredJson(BaseModel):
    """Something that a run stores as JSON. An alias is a field's name in the file."""

    model_config = ConfigDict(extra="allow", frozen=True, populate_by_name=True)

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_unset=True)


class BaseIdentity(StoredJson):
    """The config, hashes and commit that identify a base model."""

    config: str  # config.json as text, since it may hold Infinity, which the run's JSON files may not
    files: dict[str, str]  # each weight file's SHA-256; empty if they are not downloaded
    commit: str | None = None  # the commit of a model on the Hub


class ContentHashes(StoredJson):
    weights: str | None = Field(default=None, alias="the base model's weights")  # a hash of file samples
    tokens: str | None = Field(default=None, alias="the data's tokens")


class Signature(StoredJson):
    format: int  # the format version that the run began in
    settings: dict[str, Any]  # by dotted key
    content: ContentHashes = ContentHashes()
    base: BaseIdentity | None = None  # the first release stored none
    data_commits: dict[str, str] = {}  # the commits of data sets on the Hub
    data_reader: str | None = None  # a hash of the code that made the tokens
    start: str | None = None  # a hash of the adapter or checkpoint that is the method's reference
    teacher: str | None = None  # a hash of its weights
    scores: dict[str, str] = {}  # a hash of the code of each user's score
    rewards: dict[str, str] = {}  # the same for the code in the loss: rewards, or a user's method
    has_auto_rate: bool = False  # `train.learning_rate` was "auto", and `settings` has what that became
    row_kind: RowKind = "answers"  # read only for a user's method, whose code may be gone
    image_settings: dict[str, Any] | None = None  # see `Prompting.image_settings`
    tools: str | None = None  # the schemas of an agent's tools, as JSON
    token_rows: list[int] = []  # the tokens whose embedding rows an adapter trains in full

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        return migrations.signature(stored) if isinstance(stored, dict) else stored

    def base_commit(self, name: str, revision: str | None) -> str | None:
        """The commit of the run's base on the Hub, unless this name or revision asks for another."""
        is_same = name == self.settings.get("model.name") and revision in (
            None,
            self.settings.get("model.revision"),
        )
        return self.base.commit if is_same and self.base else None

    def changed_settings(self, now: dict[str, Any], rule: OnResume) -> dict[str, tuple[Any, Any]]:
        """The old and the new value of each setting under this rule that differs in `now`."""
        old, method = self.settings, self.settings["method.name"]
        keys = [key for key in old | now if old.get(key) != now.get(key) and rule_for(key, method) is rule]
        return {key: (old.get(key, "unset"), now.get(key, "unset")) for key in keys}


def rule_for(key: str, method: str) -> OnResume:
    """Whether a setting may change on a resume of this method. By default it may not."""
    table, _, name = key.partition(".")
    schema = method_config_class(method) if table == "method" else sections().get(table)
    field = schema.model_fields.get(name) if schema else None
    marks = [mark for mark in (field.metadata if field else ()) if isinstance(mark, OnResume)]
    return marks[0] if marks else OnResume.FIXED
