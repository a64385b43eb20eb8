-- A SQLite ledger as release 0.1.0 made it, with one key and one charge.
BEGIN TRANSACTION;
CREATE TABLE zoracle_accounts (
	"key" TEXT NOT NULL,
	model TEXT NOT NULL,
	permissions TEXT NOT NULL,
	spent BIGINT NOT NULL,
	remaining BIGINT,
	budget BIGINT,
	period TEXT,
	renews BIGINT,
	PRIMARY KEY ("key", model)
);
INSERT INTO "zoracle_accounts" VALUES('lab','net','labels losses',40,60,100,NULL,NULL);
CREATE TABLE zoracle_charges (
	id INTEGER NOT NULL,
	time BIGINT NOT NULL,
	"key" TEXT NOT NULL,
	model TEXT NOT NULL,
	request_id TEXT NOT NULL,
	evaluations BIGINT NOT NULL,
	receipt BLOB,
	repeats INTEGER NOT NULL,
	PRIMARY KEY (id),
	UNIQUE (receipt)
);
INSERT INTO "zoracle_charges" VALUES(1,1798884739,'lab','net','r1',40,X'72656365697074',0);
CREATE TABLE zoracle_format (
	version INTEGER NOT NULL,
	PRIMARY KEY (version)
);
INSERT INTO "zoracle_format" VALUES(1);
CREATE TABLE zoracle_keys (
	name TEXT NOT NULL,
	created BIGINT NOT NULL,
	PRIMARY KEY (name)
);
INSERT INTO "zoracle_keys" VALUES('lab',1798884739);
CREATE TABLE zoracle_secrets (
	digest BLOB NOT NULL,
	"key" TEXT NOT NULL,
	expires BIGINT,
	PRIMARY KEY (digest)
);
INSERT INTO "zoracle_secrets" VALUES(X'5AE2B495E91BDB011BA62D195CD9C68DFFBA59D068B12CF86B57BF7F619C6A82','lab',NULL);
CREATE INDEX ix_zoracle_charges_time ON zoracle_charges (time);
COMMIT;
