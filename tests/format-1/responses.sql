CREATE TABLE responses (id TEXT NOT NULL UNIQUE, created REAL NOT NULL, body BLOB, input BLOB);
CREATE INDEX responses_by_age ON responses (created);
PRAGMA user_version = 1;
INSERT INTO responses VALUES ('resp_1', 1798230000.0, CAST('{"id":"resp_1","object":"response",
"created_at":1798230000,"completed_at":1798230000,"model":"llama","status":"completed",
"output":[{"type":"message","id":"msg_1_0","status":"completed","role":"assistant","content":
[{"type":"output_text","text":"Hello","logprobs":[],"annotations":[]}]}],"usage":{"input_tokens":11,
"output_tokens":2,"total_tokens":13,"input_tokens_details":{"cached_tokens":0,
"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}},"error":null,
"incomplete_details":null,"instructions":null,"previous_response_id":null,"store":true,
"max_output_tokens":null,"temperature":null,"top_p":null,"tools":[],"tool_choice":"auto",
"parallel_tool_calls":true,"text":{"format":{"type":"text"}},"reasoning":{"effort":null,
"summary":null},"metadata":{},"truncation":"disabled"}' AS BLOB),
CAST('[{"role":"user","content":"Hi"}]' AS BLOB));
