-- A gallery as edgeface 0.2.0 wrote it, in format 2. The people are made up, and words stand for the pictures.
PRAGMA application_id = 1162102598;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE audit (id INTEGER PRIMARY KEY, at TEXT NOT NULL, actor TEXT NOT NULL, via TEXT NOT NULL,
        action TEXT NOT NULL, person TEXT, details TEXT NOT NULL, hash TEXT NOT NULL);
INSERT INTO "audit" VALUES(1,'2027-01-04T16:49:39Z','root','command','enrol','09c0caba769c1012','{"photos": 1}','99b08f30399d2085c87a1e6dfdfb49ff6778ab612d3dee9b8e76a75f2a0d51bd');
INSERT INTO "audit" VALUES(2,'2027-01-04T16:49:39Z','root','command','enrol','336bbc3cf74731b9','{"photos": 1}','5126113867c8f0eef1cf4875a709024c61e4ed55a07acbddd66c453d817498eb');
INSERT INTO "audit" VALUES(3,'2027-01-04T16:49:39Z','root','command','enrol','21546696fb1942cb','{"photos": 1}','fc4cb60efff96a32c438351a2c0604f9d1a2b1339cddb4ba4a92bc150dfeb26f');
INSERT INTO "audit" VALUES(4,'2027-01-04T16:49:39Z','root','command','operator',NULL,'{"change": "added", "operator": "ada", "role": "administrator"}','391ee28cea7ae662833b0cb3c5a1cd60b3cf10f14e1c583cea8daa6a84a1df58');
INSERT INTO "audit" VALUES(5,'2027-01-04T16:49:39Z','root','command','operator',NULL,'{"change": "added", "operator": "ben", "role": "reviewer"}','d54da6c1c4744cc64c8d9b975c61a0412613f352ea74e8cb4351414c8ff0e3c2');
INSERT INTO "audit" VALUES(6,'2027-01-04T16:49:39Z','ada','console','review','09c0caba769c1012','{"entry": 1, "state": "second", "seal": "8ad173bf1ebf6bdd75ffd0e1462fdec376bbf74829b169b1738884bcba3f90a8", "note_seal": "23639f0d7112d90de48ed272521e6ce29cf7a735ab12937a3627cbbf62f59caf"}','7177b6169e647f8ff82dcbb8feb654cc270d03e5b93b6782b6d457e84ffb2cc1');
INSERT INTO "audit" VALUES(7,'2027-01-04T16:49:39Z','ada','console','review','21546696fb1942cb','{"entry": 3, "state": "second", "seal": "572cfe38d1db114912be9be40ca5580ef797f814b7ad2afcfbf42a2db367faa6", "note_seal": "89f2ab0bd7c2820f738afcdec002fe96c8e22434b03672aabb013cc9911324bd"}','6ebe4342d91019e4862a5e64f4e73ec165782cfc9189a1c2c45c0e1c99b84995');
INSERT INTO "audit" VALUES(8,'2027-01-04T16:49:39Z','ben','console','review','09c0caba769c1012','{"entry": 1, "state": "confirmed", "seal": "24684f22ebb48f4e66e1a2e3d1d41f2a8a89676ac434397327ea0fd00b79e8b2", "note_seal": "37d7bf0262ef587f50b519f7dc1f676cadc36d9d7b1db51943c523b619e410ec"}','95f1555206c514f332853793c800ea0e8bc44e815cf52d1b040ee28ca9f6c7b7');
INSERT INTO "audit" VALUES(9,'2027-01-04T16:49:39Z','ben','console','review','21546696fb1942cb','{"entry": 3, "state": "rejected", "seal": "2128cfa693f34b1c6da9180379364466c7ae6f7f4389a0e96d099e74965d0d62", "note_seal": "1dceee6e6ebc6a4a0e8d1c012978547295fb34d6952ccbe0ca94435156514bc8"}','1521f483c4ddd1d439c706861f03ce53b0ac6a9bc723c423faca194e7a122088');
INSERT INTO "audit" VALUES(10,'2027-01-04T16:49:39Z','ben','console','review','336bbc3cf74731b9','{"entry": 2, "state": "second", "seal": "281dd26f92c5ac5fe9545582816925aa666d6b472a54d59ccf97635f24b96839", "note_seal": "ee600b56c3ef49853272fe168dd3bed9ed26d775e0537f8adab521eefede6b6d"}','4feff35ed44e9140ade7ed92872b913403ff4349d53fb93d6d6ae9a803bdbf59');
INSERT INTO "audit" VALUES(11,'2027-01-04T16:49:39Z','root','command','hold',NULL,'{"entry": 2}','49dc430069f3ef15db4c0941b800187a1af5ebe8f13b525200a468d596adafc4');
INSERT INTO "audit" VALUES(12,'2027-01-04T16:49:39Z','root','command','retention',NULL,'{"days": 3650, "was": 30}','94d703bab7cf825c89bee80f32cb5dd0a780a4e6fe4e53f42d4b800d3cd246af');
INSERT INTO "audit" VALUES(13,'2027-01-04T16:49:39Z','root','command','rename','97c9e55dff8e9f18','{"was": "09c0caba769c1012"}','2fd3d73a40345390bf664f1419560c4affe7c3419dd2e934a7e1a714e2af5a0e');
INSERT INTO "audit" VALUES(14,'2027-01-04T16:49:39Z','root','command','remove','21546696fb1942cb','{"entries": [3]}','229eddb8d08d7d587144fb1c206cdea565f88e3c937eb17c74cf4bd3acfdd84f');
INSERT INTO "audit" VALUES(15,'2027-01-04T16:49:39Z','root','command','enrol','21546696fb1942cb','{"photos": 1}','9fed5d2f71ff39cfd7c11787a68f5f296d2a479e4a915f5b8dee677c7eba52d4');
CREATE TABLE entries (id INTEGER PRIMARY KEY, track TEXT NOT NULL, began REAL, ended REAL,
        leader INTEGER REFERENCES people ON DELETE SET NULL, person INTEGER REFERENCES people ON DELETE SET NULL,
        stream TEXT NOT NULL, seq INTEGER NOT NULL, source TEXT, mode TEXT, seen TEXT NOT NULL, standing TEXT NOT NULL,
        state TEXT NOT NULL, pictures INTEGER NOT NULL, kept_since TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ')), hold TEXT,
        FOREIGN KEY (stream, seq) REFERENCES sightings);
INSERT INTO "entries" VALUES(1,'1',0.0,2.0,1,1,'ae38fedf263a49f6ab41829a914f472d',1,'door','live','2027-01-04T16:49:39Z','final','confirmed',2,'2027-01-04T16:49:39Z',NULL);
INSERT INTO "entries" VALUES(2,'2',0.0,2.0,2,2,'ae38fedf263a49f6ab41829a914f472d',2,'door','live','2027-01-04T16:49:39Z','final','second',2,'2027-01-04T16:49:39Z','case 7');
INSERT INTO "entries" VALUES(3,'3',0.0,2.0,NULL,NULL,'ae38fedf263a49f6ab41829a914f472d',3,'door','live','2027-01-04T16:49:39Z','final','rejected',0,'2027-01-04T16:49:39Z',NULL);
INSERT INTO "entries" VALUES(4,'4',0.0,2.0,3,3,'ae38fedf263a49f6ab41829a914f472d',4,'door','live','2027-01-04T16:49:39Z','final','new',2,'2027-01-04T16:49:39Z',NULL);
CREATE TABLE finished_clips (clip TEXT NOT NULL, search TEXT NOT NULL, at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ')),
        stream TEXT NOT NULL, events BLOB NOT NULL, PRIMARY KEY (clip, search));
CREATE TABLE former_names (name TEXT NOT NULL, person INTEGER NOT NULL REFERENCES people ON DELETE CASCADE,
        since INTEGER NOT NULL, until INTEGER NOT NULL);
INSERT INTO "former_names" VALUES('Ann',1,0,4);
CREATE TABLE gallery (pack TEXT NOT NULL, manifest TEXT NOT NULL, fingerprint TEXT NOT NULL,
        revision INTEGER NOT NULL, live_stream TEXT NOT NULL, erasing INTEGER NOT NULL DEFAULT 0, retention_days INTEGER NOT NULL DEFAULT 30, audit_count INTEGER NOT NULL DEFAULT 0, audit_head TEXT);
INSERT INTO "gallery" VALUES('sface','sface','6639f82f3712ca5a498bfad344dc2e982476269caa9ae37e51de24042e17bb17',6,'ae38fedf263a49f6ab41829a914f472d',0,3650,15,'9fed5d2f71ff39cfd7c11787a68f5f296d2a479e4a915f5b8dee677c7eba52d4');
CREATE TABLE intake (photo INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE, file TEXT, held TEXT,
        rival INTEGER REFERENCES people ON DELETE SET NULL, accepted TEXT);
INSERT INTO "intake" VALUES(1,'Ann.jpg',NULL,NULL,NULL);
INSERT INTO "intake" VALUES(2,'Bob.jpg',NULL,NULL,NULL);
INSERT INTO "intake" VALUES(3,'Cy.jpg',NULL,NULL,NULL);
CREATE TABLE looks (stream TEXT NOT NULL, seq INTEGER NOT NULL, number INTEGER NOT NULL, spacer BLOB,
        picture BLOB NOT NULL, PRIMARY KEY (stream, seq, number), FOREIGN KEY (stream, seq) REFERENCES sightings);
INSERT INTO "looks" VALUES('ae38fedf263a49f6ab41829a914f472d',1,1,zeroblob(4096),X'7365636F6E64');
INSERT INTO "looks" VALUES('ae38fedf263a49f6ab41829a914f472d',2,1,zeroblob(4096),X'7365636F6E64');
INSERT INTO "looks" VALUES('ae38fedf263a49f6ab41829a914f472d',4,1,zeroblob(4096),X'7365636F6E64');
CREATE TABLE operators (name TEXT PRIMARY KEY, role TEXT NOT NULL, password_hash TEXT NOT NULL);
INSERT INTO "operators" VALUES('ada','administrator','$argon2id$v=19$m=8,t=1,p=1$RmNAxW6vgZv0PX8+UUUGTA$bNdAGiU0nL7pIkjUJpX74SxQC4guuKBRSfI/ZqinZqw');
INSERT INTO "operators" VALUES('ben','reviewer','$argon2id$v=19$m=8,t=1,p=1$5F4OGdyYW+8uZ5W4Kv8A2Q$9SL1A2dI3gHAsD+4qqVNcIfN8XC7GFgv/lxOFfEwujo');
CREATE TABLE people (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, reason TEXT, source TEXT, expires TEXT, since INTEGER NOT NULL DEFAULT 0);
INSERT INTO "people" VALUES(1,'Ann Married','missing',NULL,NULL,4);
INSERT INTO "people" VALUES(2,'Bob','missing',NULL,NULL,0);
INSERT INTO "people" VALUES(3,'Cy','missing',NULL,NULL,5);
CREATE TABLE photos (id INTEGER PRIMARY KEY, person INTEGER NOT NULL REFERENCES people ON DELETE CASCADE,
        sha256 TEXT NOT NULL UNIQUE, enrolled TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ')), box TEXT NOT NULL, region BLOB NOT NULL);
INSERT INTO "photos" VALUES(1,1,'17239b6e250110330eda64a29c610bf146f89883371fab093feda03bec61b646','2027-01-04T16:49:39Z','[1, 1, 2, 2]',X'70686F746F');
INSERT INTO "photos" VALUES(2,2,'cd9fb1e148ccd8442e5aa74904cc73bf6fb54d1d54d333bd596aa9bb4bb4e961','2027-01-04T16:49:39Z','[1, 1, 2, 2]',X'70686F746F');
INSERT INTO "photos" VALUES(3,3,'8a60dd0db280286012ac8d41e994d4768af60d23e08a5ad73738f20e92d5c8cf','2027-01-04T16:49:39Z','[1, 1, 2, 2]',X'70686F746F');
CREATE TABLE reviews (entry INTEGER NOT NULL REFERENCES entries, reviewer TEXT NOT NULL, at TEXT NOT NULL,
        verdict TEXT NOT NULL, rank INTEGER, note TEXT, salt TEXT NOT NULL, record INTEGER NOT NULL UNIQUE,
        PRIMARY KEY (entry, reviewer));
INSERT INTO "reviews" VALUES(1,'ada','2027-01-04T16:49:39Z','same',1,'the scar','677af2479fb9ba0fb8816a21a809796e',6);
INSERT INTO "reviews" VALUES(3,'ada','2027-01-04T16:49:39Z','different',NULL,NULL,'bba4a4475939ca3b1853f6c48171ce09',7);
INSERT INTO "reviews" VALUES(1,'ben','2027-01-04T16:49:39Z','same',1,'the scar','209d8010370e9379f380b238186fe673',8);
INSERT INTO "reviews" VALUES(3,'ben','2027-01-04T16:49:39Z','different',NULL,NULL,'264c0783b439fd5dbc8bd7f4b10d0d8b',9);
INSERT INTO "reviews" VALUES(2,'ben','2027-01-04T16:49:39Z','same',2,'the chin','4cb729c8da05691df90891649cc29b4f',10);
CREATE TABLE sightings (stream TEXT NOT NULL, seq INTEGER NOT NULL, track TEXT NOT NULL,
        stored TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ')), event TEXT NOT NULL, clip_sha256 TEXT, version TEXT NOT NULL,
        checksums TEXT NOT NULL, threshold REAL NOT NULL, spacer BLOB, picture BLOB, PRIMARY KEY (stream, seq));
INSERT INTO "sightings" VALUES('ae38fedf263a49f6ab41829a914f472d',1,'1','2027-01-04T16:49:39Z','{"schema": 1, "id": "1", "stream": "ae38fedf263a49f6ab41829a914f472d", "seq": 1, "mode": "live", "final": true, "source": "door", "start": 0, "end": 2, "time": 1, "frame": 30, "utc": null, "box": [0, 0, 90, 90], "decision": "candidate", "quality": 0.7, "reasons": [], "looks": 2, "candidates": [{"rank": 1, "person": "Ann Married", "score": 0.6, "fpir": 0.0002}], "pack": "sface", "gallery": {"people": 1, "revision": 3}}',NULL,'0.2.0','{"face_detection_yunet_2023mar.onnx": "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4", "face_recognition_sface_2021dec_int8bq.onnx": "fb143eea07838aa532d1c95df5f69899974ea0140e1fba05e94204be13ed74ee", "sface.tuning.npz": "f007ba85000f49c789a6b70ee23e132b8d9dd95e6508d7209f4e84ea491d273d"}',0.001,zeroblob(4096),X'6669727374');
INSERT INTO "sightings" VALUES('ae38fedf263a49f6ab41829a914f472d',2,'2','2027-01-04T16:49:39Z','{"schema": 1, "id": "2", "stream": "ae38fedf263a49f6ab41829a914f472d", "seq": 2, "mode": "live", "final": true, "source": "door", "start": 0, "end": 2, "time": 1, "frame": 30, "utc": null, "box": [0, 0, 90, 90], "decision": "candidate", "quality": 0.7, "reasons": [], "looks": 2, "candidates": [{"rank": 1, "person": "Bob", "score": 0.6, "fpir": 0.0002}, {"rank": 2, "person": "Ann Married", "score": 0.6, "fpir": 0.0002}], "pack": "sface", "gallery": {"people": 2, "revision": 3}}',NULL,'0.2.0','{"face_detection_yunet_2023mar.onnx": "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4", "face_recognition_sface_2021dec_int8bq.onnx": "fb143eea07838aa532d1c95df5f69899974ea0140e1fba05e94204be13ed74ee", "sface.tuning.npz": "f007ba85000f49c789a6b70ee23e132b8d9dd95e6508d7209f4e84ea491d273d"}',0.001,zeroblob(4096),X'6669727374');
INSERT INTO "sightings" VALUES('ae38fedf263a49f6ab41829a914f472d',3,'3','2027-01-04T16:49:39Z','{"schema": 1, "id": "3", "stream": "ae38fedf263a49f6ab41829a914f472d", "seq": 3, "mode": "live", "final": true, "source": "door", "start": 0, "end": 2, "time": 1, "frame": 30, "utc": null, "box": [0, 0, 90, 90], "decision": "withdrawn", "quality": 0.7, "reasons": [], "looks": 2, "candidates": [], "pack": "sface", "gallery": {"people": 1, "revision": 3}}',NULL,'0.2.0','{"face_detection_yunet_2023mar.onnx": "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4", "face_recognition_sface_2021dec_int8bq.onnx": "fb143eea07838aa532d1c95df5f69899974ea0140e1fba05e94204be13ed74ee", "sface.tuning.npz": "f007ba85000f49c789a6b70ee23e132b8d9dd95e6508d7209f4e84ea491d273d"}',0.001,NULL,NULL);
INSERT INTO "sightings" VALUES('ae38fedf263a49f6ab41829a914f472d',4,'4','2027-01-04T16:49:39Z','{"schema": 1, "id": "4", "stream": "ae38fedf263a49f6ab41829a914f472d", "seq": 4, "mode": "live", "final": true, "source": "door", "start": 0, "end": 2, "time": 1, "frame": 30, "utc": null, "box": [0, 0, 90, 90], "decision": "candidate", "quality": 0.7, "reasons": [], "looks": 2, "candidates": [{"rank": 1, "person": "Cy", "score": 0.6, "fpir": 0.0002}], "pack": "sface", "gallery": {"people": 1, "revision": 6}}',NULL,'0.2.0','{"face_detection_yunet_2023mar.onnx": "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4", "face_recognition_sface_2021dec_int8bq.onnx": "fb143eea07838aa532d1c95df5f69899974ea0140e1fba05e94204be13ed74ee", "sface.tuning.npz": "f007ba85000f49c789a6b70ee23e132b8d9dd95e6508d7209f4e84ea491d273d"}',0.001,zeroblob(4096),X'6669727374');
CREATE TABLE templates (photo INTEGER NOT NULL REFERENCES photos ON DELETE CASCADE,
        person INTEGER NOT NULL REFERENCES people ON DELETE CASCADE, quality REAL NOT NULL, embedding BLOB NOT NULL, disguised BLOB);
INSERT INTO "templates" VALUES(1,1,0.8,X'0000803F00000000',NULL);
INSERT INTO "templates" VALUES(2,2,0.8,X'0000803F00000000',NULL);
INSERT INTO "templates" VALUES(3,3,0.8,X'0000803F00000000',NULL);
CREATE INDEX people_by_expiry ON people (expires);
CREATE INDEX photos_by_person ON photos (person);
CREATE INDEX templates_by_photo ON templates (photo);
CREATE INDEX templates_by_person ON templates (person);
CREATE INDEX intake_by_rival ON intake (rival);
CREATE INDEX former_names_by_name ON former_names (name);
CREATE INDEX former_names_by_person ON former_names (person);
CREATE INDEX sightings_by_track ON sightings (track);
CREATE INDEX entries_by_track ON entries (track);
CREATE INDEX entries_by_state ON entries (state);
CREATE INDEX entries_by_leader ON entries (leader);
CREATE INDEX entries_by_person ON entries (person);
CREATE INDEX entries_to_erase ON entries (kept_since) WHERE pictures > 0 AND state != 'confirmed' AND hold IS NULL;
CREATE INDEX entries_on_hold ON entries (id) WHERE hold IS NOT NULL;
CREATE INDEX audit_by_action ON audit (action);
CREATE INDEX audit_by_actor ON audit (actor);
CREATE INDEX audit_by_person ON audit (person);
COMMIT;
