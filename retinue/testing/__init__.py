"""Tools for testing agents without a model provider or an API key."""

from retinue.testing._kit import TestKit, outline
from retinue.testing._script import Call, Prompt, Script, call
from retinue.testing._scripted_model import ScriptedModel

__all__ = ["Call", "Prompt", "Script", "ScriptedModel", "TestKit", "call", "outline"]
