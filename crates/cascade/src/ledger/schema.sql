-- Format 5. Times are milliseconds since the Unix epoch, and days are UTC dates like 2026-01-31.
-- A key is an API key's name, and empty where keys are not checked.
-- An older file also has a table `trajectories`, whose rows move to the store of runs.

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
    cost_usd REAL, -- NULL if a tier without prices worked on it
    upstream_only_usd REAL,
    key TEXT NOT NULL
) STRICT;

CREATE INDEX decisions_by_key ON decisions (key);

-- Sums of those rows, which the dashboard can read in no time. The head is empty unless the question has recurred.
-- Sampled are the answers that were compared with the teacher's, and lost those of them that were kept and differed.
CREATE TABLE minutes (
    minute INTEGER NOT NULL,
    key TEXT NOT NULL,
    head TEXT NOT NULL,
    answers INTEGER NOT NULL,
    kept INTEGER NOT NULL,
    sampled INTEGER NOT NULL,
    lost INTEGER NOT NULL,
    max_loss REAL,
    upstream_only_usd REAL NOT NULL,
    PRIMARY KEY (minute, key, head)
) STRICT, WITHOUT ROWID;

-- What each loss budget would have done under the policy shadow. A block sums up a few
-- answers in a row.
CREATE TABLE forecasts (
    key TEXT NOT NULL,
    head TEXT NOT NULL, -- 'chat' for all turns that are not decisions
    max_loss REAL NOT NULL,
    block INTEGER NOT NULL,
    day TEXT NOT NULL,
    question TEXT, -- the name that it had in a request
    answers INTEGER NOT NULL,
    kept INTEGER NOT NULL,
    compared INTEGER NOT NULL, -- of those kept, with the teacher's answer
    lost INTEGER NOT NULL,
    priced INTEGER NOT NULL, -- the answers whose cost is in the sums
    spent_usd REAL NOT NULL,
    saved_usd REAL NOT NULL,
    PRIMARY KEY (key, head, max_loss, block)
) STRICT, WITHOUT ROWID;

-- The local answers that were sampled or given, or that differ from the teacher's. An option is only
-- its number.
CREATE TABLE comparisons (
    id TEXT NOT NULL UNIQUE,
    time INTEGER NOT NULL,
    head TEXT NOT NULL,
    sampled INTEGER NOT NULL,
    kept INTEGER NOT NULL,
    probability REAL NOT NULL,
    answer INTEGER NOT NULL,
    label INTEGER NOT NULL, -- the teacher's, or that of feedback
    corrected INTEGER NOT NULL
) STRICT;

CREATE INDEX comparisons_by_head ON comparisons (head);

-- Every attempt, also for clients that left. Reserved is what calls may cost that are under way, or that
-- timed out.
CREATE TABLE spending (
    day TEXT NOT NULL,
    tier TEXT NOT NULL,
    calls INTEGER NOT NULL,
    spent_nano_usd INTEGER NOT NULL,
    reserved_nano_usd INTEGER NOT NULL,
    key TEXT NOT NULL,
    unpriced_calls INTEGER NOT NULL, -- those whose cost is not in the sum
    PRIMARY KEY (day, tier, key)
) STRICT;

-- What the prefix cache saved the replies of the local models.
CREATE TABLE cache_savings (
    day TEXT NOT NULL,
    key TEXT NOT NULL,
    prompt_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    timed_tokens INTEGER NOT NULL, -- the cached tokens that are in the seconds
    seconds REAL NOT NULL,
    priced_tokens INTEGER NOT NULL, -- the cached tokens that are in the dollars
    usd REAL NOT NULL,
    PRIMARY KEY (day, key)
) STRICT, WITHOUT ROWID;

-- What the cascade saved and failed to give. Its dollars are in minutes and spending.
CREATE TABLE cascade_savings (
    day TEXT NOT NULL,
    key TEXT NOT NULL,
    kind TEXT NOT NULL, -- 'chat' or 'decision'
    kept INTEGER NOT NULL, -- the requests that needed no upstream
    tokens INTEGER NOT NULL, -- what an upstream would have counted for them, less audits
    local_seconds REAL NOT NULL, -- of all answered requests, outside their calls
    called INTEGER NOT NULL, -- the requests and audits that an upstream answered
    call_seconds REAL NOT NULL,
    degraded INTEGER NOT NULL, -- answers
    lost INTEGER NOT NULL, -- answers that failed for want of an upstream
    PRIMARY KEY (day, key, kind)
) STRICT, WITHOUT ROWID;
