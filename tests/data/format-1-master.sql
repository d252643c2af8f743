PRAGMA application_id = 1400139639;
PRAGMA user_version = 1;
CREATE TABLE records (
    kind TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL, UNIQUE (kind, key)
);
INSERT INTO records VALUES ('master', 'epoch', CAST('{"epoch":1798185094288}' AS BLOB));
INSERT INTO records VALUES ('nodes', 'n1', CAST('{"node":{"name":"n1","capacity":{"milli_cpus":1000,"memory":1073741824},"instance":"348c06d74ba6f50f","runtimes":["host"],"address":"10.0.0.1","labels":{"disk":"ssd"}},"epoch":1798185094305}' AS BLOB));
INSERT INTO records VALUES ('frameworks', 'stower', CAST('{"epoch":1798185094353}' AS BLOB));
