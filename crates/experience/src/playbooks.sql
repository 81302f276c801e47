-- The tables that format 2 has added.

-- A task has a row once it has a playbook.
CREATE TABLE tasks (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    key TEXT NOT NULL,
    name TEXT NOT NULL,
    is_pinned INTEGER NOT NULL DEFAULT 0,
    -- How many of each it has ever had.
    entries INTEGER NOT NULL DEFAULT 0,
    rewards INTEGER NOT NULL DEFAULT 0,
    candidates INTEGER NOT NULL DEFAULT 0,
    proposals INTEGER NOT NULL DEFAULT 0,
    unreviewed INTEGER NOT NULL DEFAULT 0, -- the entries and rewards since its last review
    UNIQUE (key, name)
) STRICT;

CREATE TABLE playbooks (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    task INTEGER NOT NULL REFERENCES tasks ON DELETE CASCADE,
    name TEXT NOT NULL,
    version INTEGER NOT NULL,
    -- proposed, candidate, promoted, replaced, rolled_back, lost or superseded
    status TEXT NOT NULL,
    reason TEXT, -- for that status
    created INTEGER NOT NULL,
    updated INTEGER NOT NULL,
    privacy INTEGER NOT NULL, -- the highest of what a model has read to write it
    base INTEGER, -- the playbook that a proposal changes, or 0 for the plain harness
    candidate_number INTEGER,
    first_entry INTEGER,
    fallback INTEGER NOT NULL DEFAULT 0, -- the playbook that it has replaced, or 0
    was_promoted_for_cost INTEGER NOT NULL DEFAULT 0,
    changes TEXT NOT NULL, -- a proposal's, as JSON
    content TEXT NOT NULL, -- as JSON; it never changes
    UNIQUE (task, name, version)
) STRICT;

CREATE INDEX playbooks_by_status ON playbooks (task, status);

-- The chances with which the entries from a number on were drawn.
CREATE TABLE shares (
    task INTEGER NOT NULL REFERENCES tasks ON DELETE CASCADE,
    first_entry INTEGER NOT NULL,
    shares TEXT NOT NULL, -- pairs of a playbook and its chance, as JSON
    PRIMARY KEY (task, first_entry)
) STRICT, WITHOUT ROWID;

-- A task's latest runs as its test sees them. These hold no text, and outlive their runs, since
-- deleting the failures would otherwise promote a playbook.
CREATE TABLE entries (
    task INTEGER NOT NULL REFERENCES tasks ON DELETE CASCADE,
    number INTEGER NOT NULL,
    playbook INTEGER NOT NULL, -- 0 for the plain harness
    reward REAL,
    reward_order INTEGER,
    delay INTEGER, -- how many more runs had begun when the first reward came
    cost_usd REAL,
    tokens INTEGER,
    PRIMARY KEY (task, number)
) STRICT, WITHOUT ROWID;

CREATE TABLE assignments (
    run INTEGER PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
    task INTEGER NOT NULL REFERENCES tasks ON DELETE CASCADE,
    playbook INTEGER NOT NULL, -- 0 for the plain harness
    entry INTEGER, -- NULL if its client has chosen the playbook
    anchor INTEGER NOT NULL, -- the hash of the user's message that takes the instructions
    has_tools INTEGER NOT NULL -- in any request so far
) STRICT;

CREATE INDEX assignments_by_task ON assignments (task);

-- The instructions that were written just in time for one run.
CREATE TABLE own_playbooks (
    run INTEGER PRIMARY KEY REFERENCES assignments ON DELETE CASCADE,
    instructions TEXT,
    cause TEXT, -- why they could not be written; if both are NULL, they are to be written anew
    salt TEXT NOT NULL,
    privacy INTEGER NOT NULL,
    cost_usd REAL, -- NULL for an upstream without prices
    tokens INTEGER NOT NULL,
    has_won INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE INDEX runs_by_task ON runs (key, task);
