"""The stored format. Times are whole seconds since 1970, in UTC."""

import sqlalchemy as sa

FORMAT_VERSION = 1
# The key of every caller of an oracle that has no keys.
ANYONE = ""

metadata = sa.MetaData()

# One row. Writing to it is also how charges against the oracle's own budget take turns.
FORMAT = sa.Table("zoracle_format", metadata, sa.Column("version", sa.Integer, primary_key=True, autoincrement=False))

KEYS = sa.Table(
    "zoracle_keys",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("created", sa.BigInteger, nullable=False),
)

# A key has one secret, or two while it is rotated, or none once it is revoked.
SECRETS = sa.Table(
    "zoracle_secrets",
    metadata,
    sa.Column("digest", sa.LargeBinary, primary_key=True),
    sa.Column("key", sa.Text, nullable=False),
    sa.Column("expires", sa.BigInteger),
)

ACCOUNTS = sa.Table(
    "zoracle_accounts",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("model", sa.Text, primary_key=True),
    sa.Column("permissions", sa.Text, nullable=False),  # separated by spaces; none bars the model
    sa.Column("spent", sa.BigInteger, nullable=False),  # ever
    sa.Column("remaining", sa.BigInteger),  # null: no limit
    sa.Column("budget", sa.BigInteger),  # what `remaining` returns to when a period ends
    sa.Column("period", sa.Text),
    sa.Column("renews", sa.BigInteger),
)

CHARGES = sa.Table(
    "zoracle_charges",
    metadata,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("time", sa.BigInteger, nullable=False, index=True),
    sa.Column("key", sa.Text, nullable=False),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("request_id", sa.Text, nullable=False),
    sa.Column("evaluations", sa.BigInteger, nullable=False),  # after any refund
    sa.Column("receipt", sa.LargeBinary, unique=True),  # null once a repeat would no longer be free
    sa.Column("repeats", sa.Integer, nullable=False),
)

# Privacy budgets. Their tables are made with the first data set, so a ledger without one is as it always was.
# Costs are those of `core.privacy`.
PRIVACY_FORMAT_VERSION = 1
privacy_metadata = sa.MetaData()

DATA_SETS = sa.Table(
    "zoracle_data_sets",
    privacy_metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, nullable=False, unique=True),
    sa.Column("format", sa.Integer, nullable=False),
    sa.Column("epsilon", sa.Double, nullable=False),
    sa.Column("delta", sa.Double, nullable=False),
    sa.Column("most", sa.BigInteger, nullable=False),
    sa.Column("spent", sa.BigInteger, nullable=False),
    sa.Column("shard_key", sa.LargeBinary, nullable=False),
    sa.CheckConstraint("0 <= spent AND spent <= most"),
)

SHARES = sa.Table(
    "zoracle_shares",
    privacy_metadata,
    sa.Column("data_set", sa.Text, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("most", sa.BigInteger, nullable=False),
    sa.Column("spent", sa.BigInteger, nullable=False),
)

# All that was ever released about a data set.
RELEASES = sa.Table(
    "zoracle_releases",
    privacy_metadata,
    sa.Column("data_set", sa.Text, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("request_id", sa.Text, primary_key=True),  # of a training, its teacher's version
    sa.Column("time", sa.BigInteger, nullable=False),
    sa.Column("cost", sa.BigInteger, nullable=False),
    sa.Column("digest", sa.LargeBinary, nullable=False),  # of the query
    sa.Column("reply", sa.LargeBinary, nullable=False),
)
