-- Format 2, together with playbooks.sql. Times are milliseconds since the Unix epoch. A key is an
-- API key's name, and empty where keys are not checked. Ids are never used twice, since a request
-- under way may still hold that of a deleted row.

-- Whatever else belongs to a run refers to it with ON DELETE CASCADE, since another process may
-- delete it.
CREATE TABLE runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    key TEXT NOT NULL,
    name TEXT NOT NULL,
    is_named INTEGER NOT NULL, -- by its client
    task TEXT,
    salt TEXT NOT NULL, -- the cache_salt of its first request
    has_other_salts INTEGER NOT NULL DEFAULT 0,
    -- The highest of its requests and its briefing: 0 if an upstream could have answered, 1 if only
    -- a local model could, and 2 under the policy local.
    privacy INTEGER NOT NULL DEFAULT 0,
    opening TEXT NOT NULL, -- the start of its first user message
    started INTEGER NOT NULL,
    updated INTEGER NOT NULL, -- by a step or a reward
    reward REAL,
    note TEXT,
    scored_steps INTEGER, -- how many steps it had when it got its reward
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
    cost_usd REAL DEFAULT 0, -- NULL if a tier without prices worked on it
    -- What its tier charged for one token of the prompt, if that is known.
    fresh_token_usd REAL,
    cached_token_usd REAL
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

-- What a run is found by: the user's request in its first answered turn.
CREATE TABLE cues (
    run INTEGER PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
    text TEXT NOT NULL
) STRICT;

CREATE TABLE vectors (
    run INTEGER NOT NULL REFERENCES cues ON DELETE CASCADE,
    encoder TEXT NOT NULL, -- its fingerprint
    data BLOB NOT NULL, -- a signed byte for each dimension
    PRIMARY KEY (run, encoder)
) STRICT;

-- Each run with a cue has one row, which gets a new id whenever the run changes. By these a server
-- keeps its index in memory up to date, whichever process has written.
CREATE TABLE revisions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    run INTEGER NOT NULL UNIQUE REFERENCES cues ON DELETE CASCADE
) STRICT;

CREATE TRIGGER cue_added AFTER INSERT ON cues BEGIN
    REPLACE INTO revisions (run) VALUES (new.run);
END;

CREATE TRIGGER vector_added AFTER INSERT ON vectors BEGIN
    REPLACE INTO revisions (run) VALUES (new.run);
END;

CREATE TRIGGER run_changed AFTER UPDATE ON runs BEGIN
    REPLACE INTO revisions (run) SELECT run FROM cues WHERE run = new.id;
END;

CREATE TRIGGER upstream_answered AFTER UPDATE OF tier ON steps WHEN new.tier != 'local' BEGIN
    REPLACE INTO revisions (run) SELECT run FROM cues WHERE run = new.run;
END;

-- What recall came to for a run, also if that was nothing.
CREATE TABLE briefings (
    run INTEGER PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
    status TEXT NOT NULL, -- briefed, nothing_similar or failed
    curator TEXT,
    cost_usd REAL, -- NULL for an upstream without prices
    cause TEXT,
    notes TEXT, -- as they stand in the prompt
    anchor INTEGER NOT NULL, -- the hash of the user's message that they follow
    salt TEXT NOT NULL,
    privacy INTEGER NOT NULL -- the highest of its request and its sources
) STRICT;

CREATE TABLE sources (
    briefing INTEGER NOT NULL REFERENCES briefings ON DELETE CASCADE,
    rank INTEGER NOT NULL,
    run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    PRIMARY KEY (briefing, rank)
) STRICT, WITHOUT ROWID;

CREATE INDEX sources_by_run ON sources (run);
