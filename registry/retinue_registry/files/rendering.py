"""Writing definitions as YAML that `apply` reads back, and showing the difference between two definitions."""

import difflib
import re
import sys

import yaml

from retinue_registry.definitions.flows import Definition
from retinue_registry.files.documents import plain_scalar
from retinue_registry.sources import AgentVersion

_BLANKS = str.maketrans(" \t", "__")
# Unless they are escaped, a YAML parser reads a leading tab as indentation, and the other characters as line breaks.
_NEEDS_ESCAPES = re.compile("^\n*\t|[\x85\u2028\u2029]")


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that writes each line of a string on its own line, so that a diff shows only the changed lines."""

    def analyze_scalar(self, scalar: str) -> yaml.emitter.ScalarAnalysis:
        analysis = super().analyze_scalar(scalar)
        # PyYAML avoids block style for text with tabs or trailing spaces, although block style preserves both.
        analysis.allow_block = super().analyze_scalar(scalar.translate(_BLANKS)).allow_block
        return analysis

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        for at, line in enumerate(re.findall(".*\n|.+", text) if split and "\n" in text else [text]):
            quoted = yaml.safe_dump(line, default_style='"', allow_unicode=True, width=sys.maxsize).rstrip()[1:-1]
            if at:  # One backslash escapes the file's line break, and a second one preserves a leading space.
                self.write_indicator("\\", False)
                self.write_indent()
            self.write_indicator(('"' if not at else "\\" if line[0] == " " else "") + quoted, not at)
        self.write_indicator('"', False)

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None
        if _NEEDS_ESCAPES.search(text):
            style = '"'
        elif "\n" in text:
            style = "|"
        elif plain_scalar(text) != text:
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(definition: Definition) -> str:
    return document_as_yaml(definition.to_document())


def document_as_yaml(document: object) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize)


def unified_diff(before: AgentVersion | None, after: AgentVersion | None) -> str:
    """Return a unified diff of two definitions as YAML. `None` stands for a definition that does not exist."""
    old, new = (one.definition.to_document() if one else None for one in (before, after))
    return diff_of_documents(old, new, str(before), str(after))


def diff_of_documents(before: object, after: object, old_title: str, new_title: str) -> str:
    """Return a unified diff of two plain values as YAML. An empty value is shown as "(none)"."""
    old, new = (document_as_yaml(one).splitlines(keepends=True) if one else [] for one in (before, after))
    return "".join(difflib.unified_diff(old, new, old_title if old else "(none)", new_title if new else "(none)"))
