-- From format 4 to 5, which has the savings in tokens and time.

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
