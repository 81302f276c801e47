-- Format 1. Times are milliseconds since the Unix epoch, and days are UTC dates like 2026-01-31.

-- One row for each question, and for each chat turn that the cascade routed. An audit adds one with the same id.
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
    cost_usd REAL NOT NULL,
    upstream_only_usd REAL
) STRICT;

-- Every attempt, also for clients that left. Reserved is what calls may cost that are under way, or that
-- timed out.
CREATE TABLE spending (
    day TEXT NOT NULL,
    tier TEXT NOT NULL,
    calls INTEGER NOT NULL,
    spent_nano_usd INTEGER NOT NULL,
    reserved_nano_usd INTEGER NOT NULL,
    PRIMARY KEY (day, tier)
) STRICT;

CREATE TABLE trajectories (
    request TEXT NOT NULL,
    conversation TEXT NOT NULL,
    time INTEGER NOT NULL,
    path TEXT NOT NULL,
    body TEXT NOT NULL,
    reply TEXT NOT NULL
) STRICT;

CREATE INDEX trajectories_by_conversation ON trajectories (conversation);
