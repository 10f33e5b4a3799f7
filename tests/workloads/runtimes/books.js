// Usage: books.js SCENE SECONDS. The scenes are those of tests/tests/host_runtimes.
"use strict";
const { readSync, writeSync } = require("node:fs");
const { Worker, isMainThread, workerData } = require("node:worker_threads");

const [scene, seconds] = isMainThread ? [process.argv[2], Number(process.argv[3])] : [];
let finish = workerData;
let sink = 0;

class Books {
  tally(count) { // in tally
    let total = 0; // in tally
    for (let entry = 0; entry < count; entry++) { // in tally
      total = (Math.imul(total, 31) + entry) & 0xffffff; // in tally
    }
    return total;
  }

  audit(count) {
    let total = 0;
    for (let entry = 0; entry < count; entry++) {
      total = (Math.imul(total, 31) + entry) & 0xffffff;
    }
    return total;
  }

  post() {
    sink ^= this.tally(3000); // calls tally
    sink ^= this.audit(1000);
  }

  rest() {
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, scene === "naps" ? 20 : 1000 * seconds);
  }
}

const cpuSeconds = () => process.cpuUsage().user / 1e6;
const books = new Books();

function serve() {
  while (cpuSeconds() < finish) {
    for (let round = 0; round < 1000; round++) {
      books.post(); // calls post
    }
  }
}

function rank(_key, value) {
  // The loop gets it to TurboFan. Maglev does not always note what it has inlined.
  for (let round = 0; round < 100; round++) sink ^= books.tally(3000);
  return value;
}

function callback() {
  while (cpuSeconds() < finish) JSON.parse("[1, 2, 3, 4]", rank);
}

function* pages() {
  while (cpuSeconds() < finish) yield books.tally(1000000);
}

async function fetch() {
  for (const page of pages()) sink ^= await page;
}

function threads() {
  const workers = [0, 1].map(() => new Worker(__filename, { workerData: finish }));
  return Promise.all(workers.map((worker) => new Promise((ended) => worker.on("exit", ended))));
}

function even(job) {
  return job(0) + job(0.5);
}

function odd(job) {
  return job(0) + job(0.5);
}

// Each job is optimised, deoptimised by its second argument, moved and collected. It needs --expose-gc.
function churn() {
  for (let number = 0; cpuSeconds() < finish; number++) {
    const isOdd = number.toString(2).replaceAll("0", "").length % 2;
    const name = isOdd ? "job_of_odd_" : "job_of_even";
    const source = `(function ${name}(t) { for (let n = 0; n < 1e7; n++) t = (t + n) % ${1000 + number}; return t; })`;
    sink ^= (isOdd ? odd : even)((0, eval)(source));
    globalThis.gc();
  }
}

function waits() {
  for (let left = scene === "naps" ? seconds / 0.02 : 1; left > 0; left--) books.rest();
}

function pause(word) {
  writeSync(1, `${word}\n`);
  readSync(0, Buffer.alloc(1));
}

if (isMainThread) {
  finish = cpuSeconds() + 0.3;
  (scene === "callback" ? callback : serve)();
  pause("ready");
  finish = cpuSeconds() + seconds;
  const scenes = { chain: serve, callback, coroutines: fetch, threads, churn, naps: waits, sleep: waits };
  Promise.resolve(scenes[scene]()).then(() => pause(`done ${sink}`));
} else {
  serve();
}
