-- Format 1. Times are milliseconds since the Unix epoch. A key is an API key's name, and empty
-- where keys are not checked. Ids are never used twice, since a request under way may still hold
-- that of a deleted row.

-- Whatever else belongs to a run refers to it with ON DELETE CASCADE, since another process may
-- delete it.
CREATE TABLE runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    key TEXT NOT NULL,
    name TEXT NOT NULL,
    is_named INTEGER NOT NULL, -- by its client
    task TEXT,
    opening TEXT NOT NULL, -- the start of its first user message
    started INTEGER NOT NULL,
    updated INTEGER NOT NULL, -- by a step or a reward
    reward REAL,
    note TEXT,
    UNIQUE (name, key)
) STRICT;

CREATE INDEX runs_by_key ON runs (key);
CREATE INDEX runs_by_update ON runs (updated);

-- A row is added when its request arrives, and is completed when that ends.
CREATE TABLE steps (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    request TEXT NOT NULL,
    conversation TEXT NOT NULL, -- as in the ledger
    time INTEGER NOT NULL,
    path TEXT NOT NULL,
    prompt INTEGER, -- the hash of a chat's messages
    parent INTEGER, -- the step of this run whose reply it carries on
    parent_choice INTEGER,
    is_superseded INTEGER NOT NULL DEFAULT 0, -- its client has sent the request again
    outcome TEXT NOT NULL DEFAULT 'unfinished', -- or answered, failed or cancelled
    tier TEXT,
    reason TEXT,
    may_learn INTEGER, -- NULL for an upstream's reply that came from an older ledger
    calls INTEGER NOT NULL DEFAULT 0,
    input_tokens INTEGER NOT NULL DEFAULT 0,
    cached_tokens INTEGER NOT NULL DEFAULT 0,
    output_tokens INTEGER NOT NULL DEFAULT 0,
    cost_usd REAL DEFAULT 0 -- NULL if a tier without prices worked on it
) STRICT;

CREATE INDEX steps_by_run ON steps (run);
CREATE INDEX steps_by_prompt ON steps (prompt);
CREATE INDEX steps_by_conversation ON steps (conversation, time);

-- The hashes by which a later request's history is known to end in a step's reply.
CREATE TABLE replies (
    hash INTEGER NOT NULL,
    step INTEGER NOT NULL REFERENCES steps ON DELETE CASCADE,
    choice INTEGER NOT NULL,
    PRIMARY KEY (hash, step)
) STRICT, WITHOUT ROWID;

CREATE INDEX replies_by_step ON replies (step);

-- What a finished step sent and got. With a base, the data is its difference from the record of
-- that step, which is in the same run. Without one, it lists the record's chunks.
CREATE TABLE records (
    step INTEGER PRIMARY KEY REFERENCES steps ON DELETE CASCADE,
    base INTEGER,
    data BLOB NOT NULL
) STRICT;

CREATE TABLE chunks (
    id INTEGER PRIMARY KEY,
    hash BLOB NOT NULL UNIQUE, -- of the key and the content
    uses INTEGER NOT NULL,
    data BLOB NOT NULL
) STRICT;
