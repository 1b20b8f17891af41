"""Finds JSON in a model's answer among prose, code fences, tags and reasoning. Invalid JSON is never repaired."""

import re

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_REASONING = "think|thinking|thought|reasoning|analysis|reflection|scratchpad"
_IN_PROSE = re.compile(
    rf"(?P<reasoning><(?:{_REASONING})>|\[THINK\])"
    rf"|(?P<reasoning_end></(?:{_REASONING})>)"
    # `[1]` or `[ ]` is a footnote or a checkbox and is skipped, unless it starts a line or follows a fence or a tag.
    r"|(?<=[^\n`>])\[\d* ?\]"
    r"|(?P<bracket>[{\[])"
    # A number or a word in a sentence is not an answer, so a scalar has to stand alone.
    rf"|(?:^|(?<=[`>]))[ \t]*+(?P<scalar>{_STRING}|-?\d[\d.eE+-]*+|true|false|null)(?=[ \t\r]*+(?:$|`|</))",
    re.MULTILINE | re.IGNORECASE,
)
_IN_BRACKETS = re.compile(rf"{_STRING}?|(?P<open>[{{\[])|(?P<close>[}}\]])")
_REASONING_END = re.compile(rf"</(?:{_REASONING})>|\[/THINK\]", re.IGNORECASE)


def pieces(text: str) -> list[str]:
    """Return the outermost pieces of the text that may be JSON values, ignoring the model's reasoning."""
    found: list[str] = []
    at = 0
    while match := _IN_PROSE.search(text, at):
        at = match.end()
        if match["reasoning"]:
            end = _REASONING_END.search(text, at)
            at = end.end() if end else len(text)
        elif match["reasoning_end"]:  # Some chat templates put the opening tag in the prompt.
            found.clear()
        elif match["bracket"]:
            at = _end_of_brackets(text, match.start())
            found.append(text[match.start() : at])
        elif match["scalar"]:
            found.append(match["scalar"])
    return found


def _end_of_brackets(text: str, start: int) -> int:
    """Return the index just after the bracket that closes the bracket at `start`.

    If the bracket is never closed, return the end of the text, so that a value inside truncated JSON is not mistaken
    for the whole answer.
    """
    depth = 0
    for token in _IN_BRACKETS.finditer(text, start):
        depth += bool(token["open"]) - bool(token["close"])
        if not depth:
            return token.end()
    return len(text)
