// Times the engines that web.py names, in turns, and prints each one's least time and its output.
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

import * as ort from "onnxruntime-web";

const [ROUNDS, TURN_MS] = [8, 400];
const { engines, shape, input } = JSON.parse(readFileSync(0, "utf8"));
const x = Float32Array.from(input);
ort.env.wasm.numThreads = 1;

async function open(file) {
  if (file.endsWith(".mjs")) {
    const model = await (await import(pathToFileURL(file))).load();
    return async () => model.run(x)[0];
  }
  const session = await ort.InferenceSession.create(readFileSync(file));
  const feeds = { [session.inputNames[0]]: new ort.Tensor(x, shape) };
  return async () => (await session.run(feeds))[session.outputNames[0]].data;
}

const [runs, results] = [{}, {}];
for (const [name, file] of Object.entries(engines)) {
  runs[name] = await open(file);
  results[name] = { ms: Infinity, output: [...(await runs[name]())] };
}
for (let round = 0; round < ROUNDS; round++) {
  for (const [name, run] of Object.entries(runs)) {
    for (const end = performance.now() + TURN_MS; performance.now() < end; ) {
      const start = performance.now();
      await run();
      results[name].ms = Math.min(results[name].ms, performance.now() - start);
    }
  }
}
console.log(JSON.stringify(results));
