"""Formats an eval as JUnit XML, which CI systems show as test results."""

from xml.etree.ElementTree import Element, SubElement, tostring

from retinue_registry.common.names import escape_controls
from retinue_registry.records.trials import Eval

_NOT_IN_XML = dict.fromkeys([0xFFFE, 0xFFFF], "\ufffd")


def as_junit(result: Eval) -> bytes:
    failures = sum(case.outcome != "passed" for case in result.cases)
    suites = Element("testsuites")
    suite = SubElement(suites, "testsuite", name=result.id, tests=str(len(result.cases)), failures=str(failures))
    for case in result.cases:
        test = SubElement(suite, "testcase", classname=_text(result.name), name=_text(case.name))
        if case.outcome != "passed":
            reason = _text(case.reason or "It has not ended.")
            SubElement(test, "failure", type=case.outcome or "open", message=reason).text = reason
    document: bytes = tostring(suites, "utf-8", xml_declaration=True)
    return document


def _text(text: str) -> str:
    return escape_controls(text).translate(_NOT_IN_XML)
