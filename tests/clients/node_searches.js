// Usage: node node_searches.js URL SQL
// Each line of input is a JSON list of vectors as text. It answers with the seconds for each, and the keys found.
import readline from "node:readline";
import pg from "pg";

const [connectionString, text] = process.argv.slice(2);
const client = new pg.Client({ connectionString });
await client.connect();
for await (const line of readline.createInterface({ input: process.stdin })) {
  const [vectors, found] = [JSON.parse(line), []];
  const start = performance.now();
  for (const vector of vectors) {
    found.push((await client.query(text, [vector])).rows.map((row) => Number(row.id)));
  }
  console.log(JSON.stringify([(performance.now() - start) / 1000 / vectors.length, found]));
}
await client.end();
