-- A store that Spectre 0.2.0 wrote, with answers that it cut and called successes. Never edit it.
CREATE TABLE spectre_schema (version BIGINT NOT NULL);
INSERT INTO spectre_schema VALUES (2);
CREATE TABLE runs (
        uid TEXT PRIMARY KEY,
        instance TEXT NOT NULL,
        run_id TEXT NOT NULL,
        digest TEXT NOT NULL,
        provider TEXT NOT NULL,
        model TEXT NOT NULL,
        profile TEXT,
        operation TEXT NOT NULL,
        reuse_for DOUBLE PRECISION,
        phase TEXT NOT NULL,
        epoch BIGINT NOT NULL,
        attempt BIGINT NOT NULL,
        owner TEXT,
        fence BIGINT NOT NULL,
        detached BIGINT NOT NULL,
        sanitized BIGINT NOT NULL,
        joined BIGINT NOT NULL DEFAULT 0,
        resolved BIGINT NOT NULL DEFAULT 0,
        receipts BLOB,
        receipt_count BIGINT NOT NULL DEFAULT 0,
        receipt_id TEXT,
        deadline DOUBLE PRECISION NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        updated_at DOUBLE PRECISION NOT NULL, version BIGINT NOT NULL DEFAULT 0, state TEXT NOT NULL DEFAULT 'completed', prompt TEXT, adoptions BIGINT NOT NULL DEFAULT 0, step BIGINT NOT NULL DEFAULT 1, wanted BIGINT NOT NULL DEFAULT 0, tools TEXT, due_at DOUBLE PRECISION, paused_at DOUBLE PRECISION,
        UNIQUE (instance, run_id)
    );
INSERT INTO runs VALUES ('663ff0417e88fcb56fa217f202d99', 'user', 'cut', '68ca6ba5fb7d567ea45cad23399c32272a4d33f3154741500a586471daab61ce', 'spectre.testing._Script.adapter', 'test/m', NULL, 'generate', NULL, 'completed', 1, 1, NULL, 1, 0, 1, 0, 0, NULL, 0, NULL, 1798765200.0, 1798761600.0, 1798761600.0, 3, 'completed', 'eebd3b7b3cd22645a0141b1e912865ce0cae6dc6', 0, 1, 1, NULL, NULL, NULL);
INSERT INTO runs VALUES ('663ff04188b37c4076d2fc1df211b', 'default', 'job_3772c9fbf7d944c7b328c132ff0b29cb47ef536637654420d8511fa307f01d92', '0828395b741b65c5f39006cc8582e8dd47f740e7f664494eb3a542ea0958ce0d', 'spectre.testing._Script.adapter', 'test/m', NULL, 'generate', 86400.0, 'completed', 1, 1, NULL, 1, 1, 1, 0, 0, NULL, 0, NULL, 1798765200.0, 1798761600.0, 1798761600.0, 3, 'completed', 'dc8b1fe8a0f3d3a41721bbb0292ebbfe07aebd0d', 0, 1, 1, NULL, NULL, NULL);
INSERT INTO runs VALUES ('663ff0419500057226b8359f6c595', 'default', 'job_5e6fcba8552a4b7180ca5ec3e9dc73fd0e7fdec363fd767fcf961ff6b58e8159', '0828395b741b65c5f39006cc8582e8dd47f740e7f664494eb3a542ea0958ce0d', 'spectre.testing._Script.adapter', 'test/m', NULL, 'generate', 86400.0, 'completed', 1, 1, NULL, 1, 1, 1, 0, 0, NULL, 0, NULL, 1798765200.0, 1798761600.0, 1798761600.0, 3, 'completed', 'dc8b1fe8a0f3d3a41721bbb0292ebbfe07aebd0d', 0, 1, 1, NULL, NULL, NULL);
INSERT INTO runs VALUES ('663ff0419d665c2126e465ed33ad2', 'default', 'job_a8a9ede846802a7fbcf4cd54ad6a6dafde38132c86361079f81e48b2a11f8e5a', '0828395b741b65c5f39006cc8582e8dd47f740e7f664494eb3a542ea0958ce0d', 'spectre.testing._Script.adapter', 'test/m', NULL, 'generate', 86400.0, 'completed', 1, 1, NULL, 1, 1, 1, 0, 0, NULL, 0, NULL, 1798765200.0, 1798761600.0, 1798761600.0, 3, 'completed', 'dc8b1fe8a0f3d3a41721bbb0292ebbfe07aebd0d', 0, 1, 1, NULL, NULL, NULL);
CREATE INDEX runs_by_owner ON runs (owner) WHERE owner IS NOT NULL;
CREATE TABLE chunks (
        uid TEXT NOT NULL,
        lane TEXT NOT NULL,
        stop BIGINT NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (uid, lane, stop)
    );
CREATE TABLE "run_commands" (
        uid TEXT NOT NULL,
        id TEXT NOT NULL,
        pending BIGINT NOT NULL,
        command BLOB NOT NULL,
        verdict BLOB,
        PRIMARY KEY (uid, id)
    );
CREATE INDEX commands_pending ON "run_commands" (uid) WHERE pending = 1;
CREATE TABLE attempts (
        uid TEXT NOT NULL,
        number BIGINT NOT NULL,
        instance TEXT NOT NULL,
        run_id TEXT NOT NULL,
        epoch BIGINT NOT NULL,
        model TEXT NOT NULL,
        profile TEXT,
        day TEXT NOT NULL,
        started BIGINT NOT NULL DEFAULT 0,
        standing TEXT NOT NULL,
        input_tokens BIGINT NOT NULL,
        output_tokens BIGINT NOT NULL,
        cost BIGINT NOT NULL,
        dispatch TEXT NOT NULL,
        error TEXT,
        usage BLOB NOT NULL,
        reservation BLOB,
        mark BLOB, saved BIGINT NOT NULL DEFAULT 0, step BIGINT NOT NULL DEFAULT 1, cause TEXT, response_id TEXT, served_model TEXT, estimated BIGINT NOT NULL DEFAULT 0, unpriced BIGINT NOT NULL DEFAULT 0, run_created_at DOUBLE PRECISION NOT NULL DEFAULT 0,
        PRIMARY KEY (uid, number)
    );
INSERT INTO attempts VALUES ('663ff0417e88fcb56fa217f202d99', 1, 'user', 'cut', 1, 'test/m', NULL, '2027-01-01', 0, 'settled', 10, 4096, 0, 'answered', NULL, CAST('{"input_tokens":10,"output_tokens":4096,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"provider"}' AS BLOB), CAST('{"quote":{"model":"test/m","provider":"spectre.testing._Script.adapter","input_tokens":6,"max_output_tokens":null,"model_max_output_tokens":null,"prices":null,"reports_cost":false,"profile":null,"operation":"generate","audio_seconds":0,"self_hosted":false},"cap":4096,"cost":0,"limited":true,"ceilings":[],"most_audio":null}' AS BLOB), NULL, 0, 1, NULL, NULL, NULL, 0, 1, 1798761600.0);
INSERT INTO attempts VALUES ('663ff04188b37c4076d2fc1df211b', 1, 'default', 'job_3772c9fbf7d944c7b328c132ff0b29cb47ef536637654420d8511fa307f01d92', 1, 'test/m', NULL, '2027-01-01', 0, 'settled', 10, 4096, 0, 'answered', NULL, CAST('{"input_tokens":10,"output_tokens":4096,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"provider"}' AS BLOB), CAST('{"quote":{"model":"test/m","provider":"spectre.testing._Script.adapter","input_tokens":6,"max_output_tokens":null,"model_max_output_tokens":null,"prices":null,"reports_cost":false,"profile":null,"operation":"generate","audio_seconds":0,"self_hosted":false},"cap":4096,"cost":0,"limited":true,"ceilings":[],"most_audio":null}' AS BLOB), NULL, 0, 1, NULL, NULL, NULL, 0, 1, 1798761600.0);
INSERT INTO attempts VALUES ('663ff0419500057226b8359f6c595', 1, 'default', 'job_5e6fcba8552a4b7180ca5ec3e9dc73fd0e7fdec363fd767fcf961ff6b58e8159', 1, 'test/m', NULL, '2027-01-01', 0, 'settled', 6, 3, 0, 'answered', NULL, CAST('{"input_tokens":6,"output_tokens":3,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"estimated"}' AS BLOB), CAST('{"quote":{"model":"test/m","provider":"spectre.testing._Script.adapter","input_tokens":6,"max_output_tokens":null,"model_max_output_tokens":null,"prices":null,"reports_cost":false,"profile":null,"operation":"generate","audio_seconds":0,"self_hosted":false},"cap":4096,"cost":0,"limited":true,"ceilings":[],"most_audio":null}' AS BLOB), NULL, 0, 1, NULL, NULL, NULL, 1, 1, 1798761600.0);
INSERT INTO attempts VALUES ('663ff0419d665c2126e465ed33ad2', 1, 'default', 'job_a8a9ede846802a7fbcf4cd54ad6a6dafde38132c86361079f81e48b2a11f8e5a', 1, 'test/m', NULL, '2027-01-01', 0, 'settled', 6, 6, 0, 'answered', NULL, CAST('{"input_tokens":6,"output_tokens":6,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"estimated"}' AS BLOB), CAST('{"quote":{"model":"test/m","provider":"spectre.testing._Script.adapter","input_tokens":6,"max_output_tokens":null,"model_max_output_tokens":null,"prices":null,"reports_cost":false,"profile":null,"operation":"generate","audio_seconds":0,"self_hosted":false},"cap":4096,"cost":0,"limited":true,"ceilings":[],"most_audio":null}' AS BLOB), NULL, 0, 1, NULL, NULL, NULL, 1, 1, 1798761600.0);
CREATE INDEX attempts_held ON attempts (instance, run_id) WHERE standing = 'held';
CREATE TABLE balances (
        scope TEXT NOT NULL,
        period TEXT NOT NULL,
        spent_cost BIGINT NOT NULL,
        spent_tokens BIGINT NOT NULL,
        held_cost BIGINT NOT NULL,
        held_tokens BIGINT NOT NULL,
        unpriced BIGINT NOT NULL,
        PRIMARY KEY (scope, period)
    );
INSERT INTO balances VALUES ('key:user', '', 0, 4106, 0, 0, 1);
INSERT INTO balances VALUES ('key:user', '2027-01', 0, 4106, 0, 0, 1);
INSERT INTO balances VALUES ('key:user', '2027-01-01', 0, 4106, 0, 0, 1);
INSERT INTO balances VALUES ('store:0', '', 0, 8233, 0, 0, 4);
INSERT INTO balances VALUES ('store:0', '2027-01', 0, 8233, 0, 0, 4);
INSERT INTO balances VALUES ('store:0', '2027-01-01', 0, 8233, 0, 0, 4);
INSERT INTO balances VALUES ('key:default', '', 0, 4127, 0, 0, 3);
INSERT INTO balances VALUES ('key:default', '2027-01', 0, 4127, 0, 0, 3);
INSERT INTO balances VALUES ('key:default', '2027-01-01', 0, 4127, 0, 0, 3);
CREATE TABLE outbox (
        uid TEXT NOT NULL,
        position BIGINT NOT NULL,
        instance TEXT NOT NULL,
        owner TEXT NOT NULL,
        required BIGINT NOT NULL,
        retry_at DOUBLE PRECISION NOT NULL,
        receipt BLOB NOT NULL,
        payload BLOB,
        PRIMARY KEY (uid, position)
    );
CREATE INDEX outbox_by_key ON outbox (instance);
CREATE TABLE "spending_limits" (
        scope TEXT NOT NULL,
        per TEXT NOT NULL,
        cost BIGINT,
        tokens BIGINT, stamp BIGINT NOT NULL DEFAULT 1,
        PRIMARY KEY (scope, per)
    );
INSERT INTO spending_limits VALUES ('default', 'day', NULL, NULL, 54566865704694);
INSERT INTO spending_limits VALUES ('default', 'month', NULL, NULL, 80539401225516);
INSERT INTO spending_limits VALUES ('default', 'forever', NULL, 1000000, 101352442670568);
CREATE TABLE leases (id TEXT PRIMARY KEY, expires_at DOUBLE PRECISION NOT NULL);
INSERT INTO leases VALUES ('2780f163b199cfc5c849c4a8', 1798761610.0);
CREATE TABLE pieces (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
INSERT INTO pieces VALUES ('d2126e76b26cc60ea48a3667f7405d7d8be13ff3', CAST('{"content":[{"kind":"text","text":"Go on."}],"role":"user"}
' AS BLOB));
INSERT INTO pieces VALUES ('bb47ac4925a4185dd039dd20a3e5ebc52f16a18a', CAST('64 {"request":{"model":"test/m","operation":"generate","messages":[],"system":null,"max_output_tokens":null,"temperature":null,"top_p":null,"top_k":null,"seed":null,"stop":[],"tools":[],"tool_choice":null,"output_schema":null,"reasoning_effort":null,"cache_prefix":false,"context_tokens":null,"metadata":null,"json_set":null,"dimensions":null,"language":null,"sample_rate":null},"route":null,"profile":null,"input_tokens":null,"markup":{"comments":false,"control_prefixes":[],"hidden":["think","thinking","intent","al"],"starts_hidden":false,"unwrap":["reply"]},"extensions":[],"guards":[],"include_reasoning":false,"budget":{"input_tokens":null,"output_tokens":null,"total_tokens":null,"cost":null,"attempts":null,"duration":null},"limits":{"attach_timeout":30,"idle_timeout":120,"open_timeout":300,"stall_timeout":300,"max_duration":3600,"commit_timeout":60,"retention":60,"max_transport_chunk_bytes":256000,"max_parser_residual_bytes":8000000,"max_delta_bytes":64000,"max_events_per_item":1024,"max_buffer_events":64,"max_buffer_bytes":256000,"max_reply_bytes":4000000,"max_waiters":64,"max_streams_per_instance":256,"max_streams":16384,"checkpoint_interval":0.5,"progress_interval":5,"lease":10,"shutdown_grace":1},"retry":{"max_attempts":3,"max_total_attempts":null,"initial_delay":0.5,"max_delay":8,"multiplier":2,"jitter":"equal","retryable":["rate_limit","timeout","unavailable"],"fallback_on_retry_exhausted":true,"unknown":false}}
' AS BLOB));
INSERT INTO pieces VALUES ('9482cad9aab48f5642b09da5437f29365d26ee2e', CAST('{"content":[{"kind":"text","text":"Go on."}],"role":"user"}
' AS BLOB));
INSERT INTO pieces VALUES ('45d765e6bad9acd8d61e68adf23215389218ee39', CAST('64 {"request":{"model":"test/m","operation":"generate","messages":[],"system":null,"max_output_tokens":null,"temperature":null,"top_p":null,"top_k":null,"seed":null,"stop":[],"tools":[],"tool_choice":null,"output_schema":null,"reasoning_effort":null,"cache_prefix":false,"context_tokens":4102,"metadata":null,"json_set":null,"dimensions":null,"language":null,"sample_rate":null},"route":null,"profile":null,"input_tokens":6,"markup":{"comments":false,"control_prefixes":[],"hidden":["think","thinking","intent","al"],"starts_hidden":false,"unwrap":["reply"]},"extensions":[],"guards":[],"include_reasoning":false,"budget":{"input_tokens":null,"output_tokens":null,"total_tokens":null,"cost":null,"attempts":null,"duration":null},"limits":{"attach_timeout":30,"idle_timeout":120,"open_timeout":300,"stall_timeout":300,"max_duration":3600,"commit_timeout":60,"retention":86400,"max_transport_chunk_bytes":256000,"max_parser_residual_bytes":8000000,"max_delta_bytes":64000,"max_events_per_item":1024,"max_buffer_events":64,"max_buffer_bytes":256000,"max_reply_bytes":4000000,"max_waiters":64,"max_streams_per_instance":256,"max_streams":16384,"checkpoint_interval":0.5,"progress_interval":5,"lease":10,"shutdown_grace":1},"retry":{"max_attempts":3,"max_total_attempts":null,"initial_delay":0.5,"max_delay":8,"multiplier":2,"jitter":"equal","retryable":["rate_limit","timeout","unavailable"],"fallback_on_retry_exhausted":true,"unknown":false}}
' AS BLOB));
CREATE TABLE links (id TEXT PRIMARY KEY, parent TEXT, piece TEXT NOT NULL);
INSERT INTO links VALUES ('22247df20e32e5bdc8ef1075f4d650a329180259', NULL, 'd2126e76b26cc60ea48a3667f7405d7d8be13ff3');
INSERT INTO links VALUES ('eebd3b7b3cd22645a0141b1e912865ce0cae6dc6', '22247df20e32e5bdc8ef1075f4d650a329180259', 'bb47ac4925a4185dd039dd20a3e5ebc52f16a18a');
INSERT INTO links VALUES ('fc8945485d7caefc65e6c9ecec058c425fc168c0', NULL, '9482cad9aab48f5642b09da5437f29365d26ee2e');
INSERT INTO links VALUES ('dc8b1fe8a0f3d3a41721bbb0292ebbfe07aebd0d', 'fc8945485d7caefc65e6c9ecec058c425fc168c0', '45d765e6bad9acd8d61e68adf23215389218ee39');
CREATE INDEX runs_by_due_time ON runs (due_at) WHERE due_at IS NOT NULL;
CREATE TABLE epochs (
        uid TEXT NOT NULL,
        epoch BIGINT NOT NULL,
        steered BIGINT NOT NULL,
        token_digest TEXT,
        answered BLOB,
        ending BLOB,
        text BLOB,
        reasoning BLOB,
        answer BLOB,
        PRIMARY KEY (uid, epoch)
    );
INSERT INTO epochs VALUES ('663ff0417e88fcb56fa217f202d99', 1, 0, 'd815c740d382d801917544419bf3da263792782cbaa4621772ebb29a45ae6c35', CAST('{"input_tokens":10,"output_tokens":4096,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"provider"}' AS BLOB), CAST('{"kind":"result","error":null,"remote_status":"confirmed","result":{"text":"Once upon","finish":"length","usage":{"input_tokens":10,"output_tokens":4096,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"provider"},"model":"test/m","run_id":"cut","tool_calls":[],"reasoning":"","timings":{"first_token":0.0,"total":0.0,"last_token":0.0},"attempts":[{"number":1,"epoch":1,"model":"test/m","profile":null,"dispatch":"answered","usage":{"input_tokens":10,"output_tokens":4096,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"provider"},"error":null,"held":false}],"report":[{"field":"messages","disposition":"native","reason":null,"components":[]}],"traces":[],"vectors":[],"speech":null,"details":{}},"usage":{"input_tokens":10,"output_tokens":4096,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"provider"},"attempts":[{"number":1,"epoch":1,"model":"test/m","profile":null,"dispatch":"answered","usage":{"input_tokens":10,"output_tokens":4096,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"provider"},"error":null,"held":false}],"partial_text":""}' AS BLOB), CAST('Once upon' AS BLOB), NULL, NULL);
INSERT INTO epochs VALUES ('663ff04188b37c4076d2fc1df211b', 1, 0, NULL, CAST('{"input_tokens":10,"output_tokens":4096,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"provider"}' AS BLOB), CAST('{"kind":"result","error":null,"remote_status":"confirmed","result":{"text":"Once upon","finish":"length","usage":{"input_tokens":10,"output_tokens":4096,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"provider"},"model":"test/m","run_id":"job_3772c9fbf7d944c7b328c132ff0b29cb47ef536637654420d8511fa307f01d92","tool_calls":[],"reasoning":"","timings":{"first_token":0.0,"total":0.0,"last_token":0.0},"attempts":[{"number":1,"epoch":1,"model":"test/m","profile":null,"dispatch":"answered","usage":{"input_tokens":10,"output_tokens":4096,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"provider"},"error":null,"held":false}],"report":[{"field":"messages","disposition":"native","reason":null,"components":[]},{"field":"context_tokens","disposition":"native","reason":null,"components":[]}],"traces":[],"vectors":[],"speech":null,"details":{}},"usage":{"input_tokens":10,"output_tokens":4096,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"provider"},"attempts":[{"number":1,"epoch":1,"model":"test/m","profile":null,"dispatch":"answered","usage":{"input_tokens":10,"output_tokens":4096,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"provider"},"error":null,"held":false}],"partial_text":""}' AS BLOB), CAST('Once upon' AS BLOB), NULL, NULL);
INSERT INTO epochs VALUES ('663ff0419500057226b8359f6c595', 1, 0, NULL, CAST('{"input_tokens":6,"output_tokens":3,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"estimated"}' AS BLOB), CAST('{"kind":"result","error":null,"remote_status":"confirmed","result":{"text":"Once upon","finish":"content_filter","usage":{"input_tokens":6,"output_tokens":3,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"estimated"},"model":"test/m","run_id":"job_5e6fcba8552a4b7180ca5ec3e9dc73fd0e7fdec363fd767fcf961ff6b58e8159","tool_calls":[],"reasoning":"","timings":{"first_token":0.0,"total":0.0,"last_token":0.0},"attempts":[{"number":1,"epoch":1,"model":"test/m","profile":null,"dispatch":"answered","usage":{"input_tokens":6,"output_tokens":3,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"estimated"},"error":null,"held":false}],"report":[{"field":"messages","disposition":"native","reason":null,"components":[]},{"field":"context_tokens","disposition":"native","reason":null,"components":[]}],"traces":[],"vectors":[],"speech":null,"details":{}},"usage":{"input_tokens":6,"output_tokens":3,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"estimated"},"attempts":[{"number":1,"epoch":1,"model":"test/m","profile":null,"dispatch":"answered","usage":{"input_tokens":6,"output_tokens":3,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"estimated"},"error":null,"held":false}],"partial_text":""}' AS BLOB), CAST('Once upon' AS BLOB), NULL, NULL);
INSERT INTO epochs VALUES ('663ff0419d665c2126e465ed33ad2', 1, 0, NULL, CAST('{"input_tokens":6,"output_tokens":6,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"estimated"}' AS BLOB), CAST('{"kind":"result","error":null,"remote_status":"confirmed","result":{"text":"Whole.","finish":"stop","usage":{"input_tokens":6,"output_tokens":6,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"estimated"},"model":"test/m","run_id":"job_a8a9ede846802a7fbcf4cd54ad6a6dafde38132c86361079f81e48b2a11f8e5a","tool_calls":[],"reasoning":"","timings":{"first_token":0.0,"total":0.0,"last_token":0.0},"attempts":[{"number":1,"epoch":1,"model":"test/m","profile":null,"dispatch":"answered","usage":{"input_tokens":6,"output_tokens":6,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"estimated"},"error":null,"held":false}],"report":[{"field":"messages","disposition":"native","reason":null,"components":[]},{"field":"context_tokens","disposition":"native","reason":null,"components":[]}],"traces":[],"vectors":[],"speech":null,"details":{}},"usage":{"input_tokens":6,"output_tokens":6,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"estimated"},"attempts":[{"number":1,"epoch":1,"model":"test/m","profile":null,"dispatch":"answered","usage":{"input_tokens":6,"output_tokens":6,"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"audio_seconds":null,"cost":null,"quality":"estimated"},"error":null,"held":false}],"partial_text":""}' AS BLOB), CAST('Whole.' AS BLOB), NULL, NULL);
CREATE INDEX runs_by_prompt ON runs (prompt);
CREATE INDEX links_by_parent ON links (parent) WHERE parent IS NOT NULL;
CREATE INDEX links_by_piece ON links (piece);
CREATE INDEX runs_by_age ON runs (created_at, uid);
CREATE INDEX runs_by_key ON runs (instance, created_at, uid);
CREATE INDEX runs_by_state ON runs (state, created_at, uid);
CREATE INDEX runs_by_key_and_state ON runs (instance, state, created_at, uid);
CREATE INDEX attempts_by_day ON attempts (day);
CREATE INDEX attempts_held_by_age ON attempts (run_created_at, uid) WHERE standing = 'held';
CREATE TABLE entries (
        uid TEXT NOT NULL,
        position BIGINT NOT NULL,
        epoch BIGINT NOT NULL,
        step BIGINT NOT NULL,
        kind TEXT NOT NULL,
        body BLOB NOT NULL,
        PRIMARY KEY (uid, position)
    );
