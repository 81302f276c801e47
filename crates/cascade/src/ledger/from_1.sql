-- From format 1 to 2. Older rows belong to no key.

ALTER TABLE decisions ADD COLUMN key TEXT NOT NULL DEFAULT '';
ALTER TABLE trajectories ADD COLUMN key TEXT NOT NULL DEFAULT '';
CREATE INDEX decisions_by_key ON decisions (key);

ALTER TABLE spending RENAME TO old_spending;
CREATE TABLE spending (
    day TEXT NOT NULL,
    tier TEXT NOT NULL,
    calls INTEGER NOT NULL,
    spent_nano_usd INTEGER NOT NULL,
    reserved_nano_usd INTEGER NOT NULL,
    key TEXT NOT NULL,
    PRIMARY KEY (day, tier, key)
) STRICT;
INSERT INTO spending SELECT *, '' FROM old_spending;
DROP TABLE old_spending;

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
INSERT INTO minutes
SELECT time / 60000, '', '', count(*), sum(tier = 'local' AND cause ISNULL), 0, 0, NULL,
    total(iif(cause ISNULL, upstream_only_usd, 0))
FROM decisions WHERE outcome = 'answered' AND reason != 'audit' GROUP BY 1;
