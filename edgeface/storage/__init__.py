"""The gallery's SQLite file: connections, the schema, migrations and the audit log."""
