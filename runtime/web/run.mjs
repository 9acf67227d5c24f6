// A WebAssembly build's `run` program: node run.mjs runs the model on files, or times it.
import { openSync, readFileSync, writeFileSync, writeSync } from "node:fs";
import { parseArgs } from "node:util";

import { load } from "./model.mjs";

const USAGE = `usage: node run.mjs [--trace FILE] [--overwrite] INPUT... OUTPUT...
       node run.mjs --time SECONDS
Files hold raw float32 samples in PyTorch's axis order, one file for each tensor.`;
const LEAST_RUNS = 5;

function time(model, seconds) {
  const sizes = model.inputShapes.map((shape) => shape.reduce((a, b) => a * b, 1));
  const inputs = sizes.map((length) => Float32Array.from({ length }, () => 2 * Math.random() - 1));
  const [times, deadline] = [[], performance.now() + 1000 * seconds];
  while (times.length < LEAST_RUNS || performance.now() < deadline) {
    const start = performance.now();
    model.run(...inputs);
    times.push(performance.now() - start);
  }
  times.sort((a, b) => a - b);
  console.log(JSON.stringify({ min_ms: times[0], median_ms: times[times.length >> 1], runs: times.length }));
}

async function main() {
  const options = { trace: { type: "string" }, time: { type: "string" }, overwrite: { type: "boolean" } };
  const { values, positionals: paths } = parseArgs({ options, allowPositionals: true });
  const flag = values.overwrite ? "w" : "wx";
  const trace = values.trace && openSync(values.trace, flag);
  const model = await load(undefined, trace && ((bytes) => writeSync(trace, bytes)));
  if (values.time > 0) return time(model, values.time);

  const count = model.inputShapes.length;
  if (paths.length !== count + model.outputShapes.length) throw new Error(USAGE);
  const inputs = paths.slice(0, count).map((path) => new Float32Array(new Uint8Array(readFileSync(path)).buffer));
  model.run(...inputs).forEach((output, i) => writeFileSync(paths[count + i], output, { flag }));
}

main().catch((error) => {
  console.error(`error: ${error.message}${error.code === "EEXIST" ? "; pass --overwrite to replace it" : ""}`);
  process.exitCode = 1;
});
