"""Alembic's entry point. `schema.upgrade` passes it a connection with an open transaction."""

from alembic import context

from retinue_registry.store.sql.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
