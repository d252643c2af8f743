PRAGMA application_id = 1400139639;
PRAGMA user_version = 1;
CREATE TABLE records (
    kind TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL, UNIQUE (kind, key)
);
INSERT INTO records VALUES ('executor', 'identity', CAST('{"disk":"348c06d74ba6f50f","epoch":1798185094305}' AS BLOB));
INSERT INTO records VALUES ('containers', 'ended.8247d522bb1c', CAST('{"name":"ended.8247d522bb1c","framework":"stower","runtime":"host","claim":{"resources":{"milli_cpus":100,"memory":33554432}},"kept":true,"started_at":1798185094.5569024}' AS BLOB));
INSERT INTO records VALUES ('tasks', 'be3b5c19070a5646-1', CAST('{"type":"update","task":"be3b5c19070a5646-1","node":"n1","state":"running","framework":"stower","container":"runs.be3b5c19070a","claim":{"resources":{"milli_cpus":1000,"memory":33554432}},"pid":12182,"started_at":1798185094.7055454,"finished_at":0.0}' AS BLOB));
INSERT INTO records VALUES ('containers', 'runs.be3b5c19070a', CAST('{"name":"runs.be3b5c19070a","framework":"stower","runtime":"host","claim":{"resources":{"milli_cpus":1000,"memory":33554432}},"kept":true,"started_at":1798185094.7055454}' AS BLOB));
