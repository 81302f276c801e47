-- From format 2 to 3, in which a cost can be unknown. Rows keep their numbers, which clients page by.

ALTER TABLE decisions RENAME TO old_decisions;
CREATE TABLE decisions (
    id TEXT NOT NULL,
    request TEXT NOT NULL,
    time INTEGER NOT NULL,
    kind TEXT NOT NULL,
    question TEXT,
    conversation TEXT,
    outcome TEXT NOT NULL,
    tier TEXT NOT NULL,
    reason TEXT NOT NULL,
    probability REAL,
    threshold REAL,
    certified INTEGER NOT NULL,
    label_mass REAL,
    cause TEXT,
    latency_ms REAL NOT NULL,
    local_input_tokens INTEGER NOT NULL,
    local_cached_tokens INTEGER NOT NULL,
    local_output_tokens INTEGER NOT NULL,
    upstream_input_tokens INTEGER NOT NULL,
    upstream_cached_tokens INTEGER NOT NULL,
    upstream_cache_write_tokens INTEGER NOT NULL,
    upstream_output_tokens INTEGER NOT NULL,
    cost_usd REAL,
    upstream_only_usd REAL,
    key TEXT NOT NULL
) STRICT;
INSERT INTO decisions (
    rowid, id, request, time, kind, question, conversation, outcome, tier, reason, probability, threshold,
    certified, label_mass, cause, latency_ms, local_input_tokens, local_cached_tokens, local_output_tokens,
    upstream_input_tokens, upstream_cached_tokens, upstream_cache_write_tokens, upstream_output_tokens, cost_usd,
    upstream_only_usd, key
) SELECT rowid, * FROM old_decisions;
DROP TABLE old_decisions;
CREATE INDEX decisions_by_key ON decisions (key);

ALTER TABLE spending ADD COLUMN unpriced_calls INTEGER NOT NULL DEFAULT 0;
