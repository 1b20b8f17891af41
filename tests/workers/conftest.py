from tests.runs.fixtures import _quick_polls, direct, make_direct  # noqa: F401
