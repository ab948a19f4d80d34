BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE attempts (
	id TEXT NOT NULL, 
	job BIGINT NOT NULL, 
	number INTEGER NOT NULL, 
	task INTEGER NOT NULL, 
	pool TEXT NOT NULL, 
	worker TEXT NOT NULL, 
	incarnation BIGINT NOT NULL, 
	worker_job_id INTEGER NOT NULL, 
	booking JSON NOT NULL, 
	share DOUBLE NOT NULL, 
	ranks INTEGER NOT NULL, 
	started_at DOUBLE NOT NULL, 
	running BOOLEAN NOT NULL, 
	stop TEXT, 
	ended_at DOUBLE, 
	outcome TEXT, 
	exit_code INTEGER, 
	PRIMARY KEY (id)
);
INSERT INTO "attempts" VALUES('c68880533062',1,1,0,'dev','dev-0',1,1,'[[0], 2000, 1073741824, [[0, 1]], 1000, true]',1.0,1,1.79821303240746784208e+09,1,NULL,1.79821303245048379898e+09,'succeeded',0);
INSERT INTO "attempts" VALUES('39769e47a61a',2,1,0,'dev','dev-0',1,2,'[[0], 1000, 0, [[0]], 1000, false]',0.5,1,1.79821303246050667769e+09,1,NULL,1.79821303248776125909e+09,'failed',3);
INSERT INTO "attempts" VALUES('c33bd6eae973',2,2,0,'dev','dev-0',1,3,'[[0], 1000, 0, [[0]], 1000, false]',0.5,1,1.79821303249221920968e+09,1,NULL,1.79821303251168537144e+09,'failed',3);
INSERT INTO "attempts" VALUES('81ea40b27c63',3,1,0,'dev','dev-0',1,4,'[[0], 2000, 1073741824, [[0, 1]], 1000, true]',1.0,1,1.79821303254972720145e+09,1,NULL,NULL,NULL,NULL);
CREATE TABLE events (
	id INTEGER NOT NULL, 
	job BIGINT NOT NULL, 
	task INTEGER NOT NULL, 
	at DOUBLE NOT NULL, 
	status TEXT NOT NULL, 
	detail TEXT, 
	hook_due INTEGER, 
	PRIMARY KEY (id)
);
INSERT INTO "events" VALUES(1,1,0,1.79821303096464562417e+09,'PENDING',NULL,NULL);
INSERT INTO "events" VALUES(2,2,0,1.7982130309812076092e+09,'PENDING',NULL,NULL);
INSERT INTO "events" VALUES(3,1,0,1.79821303240746784208e+09,'STARTING','on dev-0',NULL);
INSERT INTO "events" VALUES(4,1,0,1.79821303242412400247e+09,'RUNNING',NULL,NULL);
INSERT INTO "events" VALUES(5,1,0,1.79821303245048379898e+09,'SUCCEEDED',NULL,NULL);
INSERT INTO "events" VALUES(6,2,0,1.79821303246050667769e+09,'STARTING','on dev-0',NULL);
INSERT INTO "events" VALUES(7,2,0,1.79821303247207927699e+09,'RUNNING',NULL,NULL);
INSERT INTO "events" VALUES(8,2,0,1.79821303248776125909e+09,'RECOVERING','exited with 3',NULL);
INSERT INTO "events" VALUES(9,2,0,1.79821303249221920968e+09,'STARTING','on dev-0',NULL);
INSERT INTO "events" VALUES(10,2,0,1.79821303250996088977e+09,'RUNNING',NULL,NULL);
INSERT INTO "events" VALUES(11,2,0,1.79821303251168537144e+09,'FAILED','exited with 3, after 1 restart(s)',NULL);
INSERT INTO "events" VALUES(12,3,0,1.79821303254775452613e+09,'PENDING',NULL,NULL);
INSERT INTO "events" VALUES(13,3,0,1.79821303254972720145e+09,'STARTING','on dev-0',NULL);
INSERT INTO "events" VALUES(14,3,0,1.79821303255962109562e+09,'RUNNING',NULL,NULL);
INSERT INTO "events" VALUES(15,4,0,1.79821303287290310858e+09,'PENDING',NULL,NULL);
INSERT INTO "events" VALUES(16,5,0,1.79821303287705850596e+09,'PENDING',NULL,NULL);
CREATE TABLE jobs (
	id BIGINT NOT NULL, 
	name TEXT, 
	user TEXT NOT NULL, 
	status TEXT NOT NULL, 
	priority INTEGER NOT NULL, 
	rank INTEGER NOT NULL, 
	num_jobs INTEGER NOT NULL, 
	"after" JSON, 
	tasks JSON NOT NULL, 
	has_hook BOOLEAN NOT NULL, 
	task INTEGER NOT NULL, 
	pool TEXT NOT NULL, 
	need TEXT NOT NULL, 
	attempts INTEGER NOT NULL, 
	worker TEXT, 
	worker_job_id INTEGER, 
	infra TEXT, 
	recoveries INTEGER NOT NULL, 
	restarts INTEGER NOT NULL, 
	exit_code INTEGER, 
	reason TEXT, 
	submitted_at DOUBLE NOT NULL, 
	started_at DOUBLE, 
	ended_at DOUBLE, 
	run_seconds DOUBLE NOT NULL, 
	retried_as BIGINT, 
	changed INTEGER, 
	PRIMARY KEY (id)
);
INSERT INTO "jobs" VALUES(1,'first','user','SUCCEEDED',0,0,1,'[]','[{"name": "first", "pool": "dev", "need": "[[[0,0,null,0]],1,0]", "setup": "", "run": "cat data.txt", "envs": {}, "secrets": null, "files": {}, "max_restarts": 0, "recover_on": [], "on_event": "", "cwd": "/FOLDER/project", "own_pool": null, "settings": {}, "buckets": {}}]',0,0,'dev','[[[0,0,null,0]],1,0]',1,'dev-0',1,'local',0,0,0,NULL,1.79821303096464562417e+09,1.79821303240746784208e+09,1.79821303245048379898e+09,4.3015956878662109375e-02,NULL,NULL);
INSERT INTO "jobs" VALUES(2,NULL,'user','FAILED',0,0,1,'[]','[{"name": null, "pool": "dev", "need": "[[[0,0,null,1000]],1,0]", "setup": "", "run": "exit 3", "envs": {}, "secrets": null, "files": {}, "max_restarts": 1, "recover_on": [], "on_event": "", "cwd": "/FOLDER/project", "own_pool": null, "settings": {}, "buckets": {}}]',0,0,'dev','[[[0,0,null,1000]],1,0]',2,'dev-0',3,'local',0,1,3,'exited with 3, after 1 restart(s)',1.7982130309812076092e+09,1.79821303246050667769e+09,1.79821303251168537144e+09,4.67207431793212890625e-02,NULL,NULL);
INSERT INTO "jobs" VALUES(3,NULL,'user','RUNNING',0,0,1,'[]','[{"name": null, "pool": "dev", "need": "[[[0,0,null,0]],1,0]", "setup": "", "run": "echo before; until [ -e ~/go ]; do sleep 0.1; done; echo after", "envs": {}, "secrets": null, "files": {}, "max_restarts": 0, "recover_on": [], "on_event": "", "cwd": "/FOLDER/project", "own_pool": null, "settings": {}, "buckets": {}}]',0,0,'dev','[[[0,0,null,0]],1,0]',1,'dev-0',4,'local',0,0,NULL,NULL,1.79821303254775452613e+09,1.79821303254972720145e+09,NULL,0.0,NULL,NULL);
INSERT INTO "jobs" VALUES(4,NULL,'user','PENDING',0,0,1,'[3]','[{"name": null, "pool": "dev", "need": "[[[0,0,null,0]],1,3600.0]", "setup": "", "run": "cat note.txt", "envs": {}, "secrets": "c6XHT8iRPHHOL45tWQJ/fuazdhPvh4WFwrVbQLeBP3oHdWspfaqjmrxKkOWe9mVaT2bcdyk7kq786YDgoVh/dTgU1uL1F7NxaLKk", "files": {"~/sky_workdir": "73130cf34b7ca53eef03d8de5743f7804f3dab04929b8ecdb11aa2916e72b4ca"}, "max_restarts": 0, "recover_on": [], "on_event": "", "cwd": "/FOLDER/project", "own_pool": null, "settings": {}, "buckets": {}}]',0,0,'dev','[[[0,0,null,0]],1,3600.0]',0,NULL,NULL,NULL,0,0,NULL,NULL,1.79821303287290310858e+09,NULL,NULL,0.0,NULL,NULL);
INSERT INTO "jobs" VALUES(5,NULL,'user','PENDING',-5,0,1,'[]','[{"name": null, "pool": "dev", "need": "[[[0,0,null,0]],1,0]", "setup": "", "run": "exec sleep 600", "envs": {}, "secrets": null, "files": {}, "max_restarts": 0, "recover_on": [], "on_event": "", "cwd": "/FOLDER/project", "own_pool": null, "settings": {}, "buckets": {}}]',0,0,'dev','[[[0,0,null,0]],1,0]',0,NULL,NULL,NULL,0,0,NULL,NULL,1.79821303287705850596e+09,NULL,NULL,0.0,NULL,NULL);
CREATE TABLE pools (
	name TEXT NOT NULL, 
	infra TEXT NOT NULL, 
	state TEXT NOT NULL, 
	reason TEXT, 
	halted BOOLEAN NOT NULL, 
	min_workers INTEGER NOT NULL, 
	max_workers INTEGER NOT NULL, 
	shapes JSON NOT NULL, 
	template JSON NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "pools" VALUES('dev','local','READY',NULL,0,1,1,'[{"cpus": 2.0, "memory": 1073741824, "accelerator": "L4", "devices": 2}]','{"infra": ["local"], "resources": {"accelerators": "L4:2", "cpus": "2", "memory": "1Gi"}, "volumes": {"~/scratch": "scratch"}, "setup": "", "envs": ["BATCH_SIZE"], "secrets": ["POOL_TOKEN"], "options": {"local": {"simulate_accelerators": true}}}');
CREATE TABLE rentals (
	id INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	pool TEXT NOT NULL, 
	incarnation BIGINT NOT NULL, 
	price DOUBLE, 
	started_at DOUBLE NOT NULL, 
	ended_at DOUBLE, 
	PRIMARY KEY (id)
);
INSERT INTO "rentals" VALUES(1,'dev-0','dev',1,0.0,1.79821302352674293519e+09,NULL);
CREATE TABLE stack (
	id TEXT NOT NULL, 
	last_job BIGINT NOT NULL, 
	epoch BIGINT NOT NULL, 
	asked BIGINT NOT NULL, 
	answered BIGINT NOT NULL, 
	errors JSON, 
	problem TEXT, 
	settled BOOLEAN NOT NULL, 
	public_key TEXT, 
	PRIMARY KEY (id)
);
INSERT INTO "stack" VALUES('de595b4046844e75b0dd5ecec695d6cd',5,1798213031,1,1,'{"generation": 1, "held": [], "errors": {}}',NULL,1,'65944aec961d0319f3b6f94645ff25ec4a9c8d1554294788937739ebac04f44f');
CREATE TABLE workers (
	name TEXT NOT NULL, 
	pool TEXT NOT NULL, 
	incarnation BIGINT NOT NULL, 
	status TEXT NOT NULL, 
	reason TEXT, 
	closed BOOLEAN NOT NULL, 
	held_until DOUBLE NOT NULL, 
	capacity JSON, 
	expires_at DOUBLE, 
	billed BOOLEAN NOT NULL, 
	price DOUBLE, 
	PRIMARY KEY (name)
);
INSERT INTO "workers" VALUES('dev-0','dev',1,'READY',NULL,0,0.0,'{"cpus": 2.0, "memory": 1073741824, "accelerator": "L4", "devices": 2}',NULL,1,0.0);
CREATE UNIQUE INDEX attempts_by_job ON attempts (job, number);
CREATE INDEX attempts_by_worker ON attempts (worker, incarnation, worker_job_id);
CREATE UNIQUE INDEX attempts_live ON attempts (job) WHERE ended_at IS NULL;
CREATE INDEX events_by_job ON events (job);
CREATE INDEX events_due ON events (hook_due) WHERE hook_due IS NOT NULL;
CREATE INDEX jobs_by_name ON jobs (name);
CREATE INDEX jobs_by_status ON jobs (status, pool);
CREATE INDEX jobs_changed ON jobs (changed) WHERE changed IS NOT NULL;
CREATE INDEX rentals_open ON rentals (name) WHERE ended_at IS NULL;
COMMIT;
