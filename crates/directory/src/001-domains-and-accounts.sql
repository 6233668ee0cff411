-- Names are in key form: lower case, composed, and domains as punycode.
-- Homes are relative to the installation's root unless they start with a slash.
CREATE TABLE domains (
    name TEXT PRIMARY KEY,
    uid  INTEGER NOT NULL,
    gid  INTEGER NOT NULL,
    home TEXT NOT NULL
) STRICT, WITHOUT ROWID;

-- A null hash allows no login. A zero quota is no limit.
CREATE TABLE accounts (
    domain         TEXT NOT NULL REFERENCES domains (name) ON DELETE CASCADE,
    name           TEXT NOT NULL,
    password_hash  TEXT,
    home           TEXT NOT NULL,
    quota_bytes    INTEGER NOT NULL,
    quota_messages INTEGER NOT NULL,
    PRIMARY KEY (domain, name)
) STRICT, WITHOUT ROWID;
