// Bundles libraries.js for the console, and gathers the licence of each package that went into it.
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const folder = "../src/weproxy/console/static/libraries";
const { metafile } = await build({
  entryPoints: ["libraries.js"],
  outfile: `${folder}/bundle.js`,
  banner: { js: "// Generated. The licences are in licences.txt." },
  bundle: true,
  minify: true,
  format: "esm",
  metafile: true,
});

const [{ inputs }] = Object.values(metafile.outputs);
const homeOf = (path) => path.match(/^.*node_modules\/(@[^/]+\/)?[^/]+/)?.[0];
const used = Object.keys(inputs).filter((path) => inputs[path].bytesInOutput > 0);
const notices = [...new Set(used.map(homeOf).filter(Boolean))].sort().map((home) => {
  const { name, version } = JSON.parse(readFileSync(`${home}/package.json`, "utf8"));
  const file = readdirSync(home).find((entry) => /^licen[cs]e/i.test(entry));
  return `${name} ${version}\n\n${readFileSync(`${home}/${file}`, "utf8").trim()}\n`;
});
writeFileSync(`${folder}/licences.txt`, notices.join(`\n${"-".repeat(80)}\n\n`));
