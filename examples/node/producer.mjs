// A producer with nothing but a Redis client.
//
//     jitney worker embed
//     npm install && node producer.mjs embed "first text" "second text"

import { randomUUID } from "node:crypto";
import { createClient } from "redis";

const [queue, ...texts] = process.argv.slice(2);
const redis = await createClient({ url: process.env.JITNEY_REDIS_URL }).connect();

// A reply stream of our own, so that we read only our own results.
const me = randomUUID();
const results = `jitney:{${queue}}:results:${me}`;

const waiting = new Map();
for (const text of texts) {
  const fields = { input: JSON.stringify(text), reply_to: me };
  waiting.set(await redis.xAdd(`jitney:{${queue}}:tasks`, "*", fields), text);
}

let after = "0";
while (waiting.size > 0) {
  const streams = await redis.xRead({ key: results, id: after }, { BLOCK: 1000 });
  for (const { id, message } of streams?.[0].messages ?? []) {
    after = id;
    const { status, error, output } = message;
    const input = waiting.get(message.id);
    console.log(JSON.stringify({ input, status, error, output: output && JSON.parse(output) }));
    waiting.delete(message.id);
  }
}
await redis.close();
