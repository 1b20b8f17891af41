from tests.model.direct import direct, make_direct

__all__ = ["direct", "make_direct"]
