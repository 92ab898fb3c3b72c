// Usage: node node_postgres.js HABIT K WORD..., with the PG* variables set.
// Prints "word|neighbour" for each row, and the server's notices on stderr.
import pg from "pg";

const [habit, k, ...words] = process.argv.slice(2);
const ONE = "SELECT $1::text AS q, term FROM knn($1, $2)";
const ALL = "SELECT q, term FROM unnest($1::text[]) q, knn(q, $2)";

async function* eachWord(client, name) {
  for (const word of words) {
    yield* (await client.query({ name, text: ONE, values: [word, k] })).rows;
  }
}

const habits = {
  unnamed: (client) => eachWord(client),
  named: (client) => eachWord(client, "neighbours"),
  // With `rows`, each page is an Execute and a Flush, and no Sync comes before the last.
  async *paged(client) {
    yield* (await client.query({ text: ALL, values: [words, k], rows: 3 })).rows;
  },
};

const client = new pg.Client();
client.on("notice", (notice) => console.error(notice.message));
await client.connect();
for await (const row of habits[habit](client)) {
  console.log(`${row.q}|${row.term}`);
}
await client.end();
