"""Columns that may be null, and nothing else: a scheduler of the last version may still be writing its rows."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("pools", sa.Column("wanted_until", sa.Double(), nullable=True))
    op.add_column("workers", sa.Column("used_at", sa.Double(), nullable=True))
