-- From format 1 to 2. Format 1 knew models only by name, so no fingerprint can be given to its lessons.

ALTER TABLE lessons ADD COLUMN models TEXT NOT NULL DEFAULT '';

ALTER TABLE heads ADD COLUMN centres BLOB NOT NULL DEFAULT x'';
ALTER TABLE heads ADD COLUMN owners BLOB NOT NULL DEFAULT x'';
ALTER TABLE heads ADD COLUMN slope REAL NOT NULL DEFAULT 0.0;

CREATE TABLE familiarity (
    lesson TEXT PRIMARY KEY,
    inputs TEXT NOT NULL,
    count INTEGER NOT NULL,
    centres BLOB NOT NULL,
    reach REAL NOT NULL,
    knows_cut_states INTEGER NOT NULL
) STRICT;

ALTER TABLE examples ADD COLUMN is_cut INTEGER NOT NULL DEFAULT 0;
