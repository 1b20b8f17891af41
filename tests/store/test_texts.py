import pytest

from retinue_registry.store.content import texts


@pytest.mark.parametrize("text", ["not JSON", f"[{'9' * 5000}]"], ids=["marked wrongly", "huge integer"])
async def test_a_text_that_is_marked_as_json_but_cannot_be_parsed_is_read_as_text(app, text):
    database = app._engine.database

    assert await database.read(texts.value, await database.write(texts.put, "root", text)) == text
