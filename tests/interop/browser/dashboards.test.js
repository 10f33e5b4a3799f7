// GRAFANA is the URL of the server's stand-in. FLEET has the names of three nodes and of their probe.
// Only the first node is busy, and it alone is the source of profiles.
// To use the real @grafana/prometheus, install it with `npm install --no-save` and set GRAFANA_PROMETHEUS=real.

import assert from "node:assert/strict";
import { readFileSync, readdirSync } from "node:fs";
import { after, before, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { bundle } from "./bundle.js";
import { PATIENCE, launch } from "./chromium.js";

const { nodes, instances, probe } = JSON.parse(process.env.FLEET);
const DIRECTORY = "../../../dashboards";
const boards = Object.fromEntries(
  readdirSync(DIRECTORY)
    .filter((file) => file.endsWith(".json"))
    .map((file) => [file.replace(".json", ""), JSON.parse(readFileSync(`${DIRECTORY}/${file}`, "utf8"))]),
);
const having = (variable) => Object.values(boards).filter((board) => board.templating.list.some(({ name }) => name === variable));

let browser, page;
before(async () => {
  const alias = process.env.GRAFANA_PROMETHEUS === "real" ? {} : { "@grafana/prometheus": "./grafana-sources.cjs" };
  const content = await bundle("grafana-dashboard.cjs", alias);
  browser = await launch();
  page = await browser.newPage();
  page.setDefaultTimeout(PATIENCE);
  page.on("pageerror", (error) => console.error(error));
  await page.goto(process.env.GRAFANA);
  await page.addScriptTag({ content });
});
after(() => browser?.close());

/** A URL's query string that chooses these variables' values. */
function choosing(values) {
  const pairs = Object.entries({ probe, ...values }).flatMap(([name, chosen]) => [chosen].flat().map((value) => [`var-${name}`, value]));
  return new URLSearchParams(pairs).toString();
}

async function open(board, search, width = 600) {
  const timeout = sleep(PATIENCE, undefined, { ref: false }).then(() => assert.fail(`${board.title} did not load`));
  const shown = await Promise.race([page.evaluate((what) => globalThis.openDashboard(what), { board, search, width }), timeout]);
  for (const [name, { error }] of Object.entries(shown.variables)) assert.ok(!error, `${name}: ${error}`);
  for (const { title, error } of shown.panels) assert.ok(!error, `${title}: ${error}`);
  return shown;
}

let patience = PATIENCE;

/** Repeats `check` until it passes. Once one has failed, the rest are tried only once, so that the report comes soon. */
async function eventually(check) {
  for (const deadline = Date.now() + patience; ; await sleep(1000)) {
    try {
      return await check();
    } catch (error) {
      if (Date.now() < deadline) continue;
      patience = 0;
      throw error;
    }
  }
}

const sorted = (values) => [...new Set(values)].sort();
const field = (panel, name) => panel.fields.find((field) => field.name === name);
const hasData = (panel, query) => panel.fields.some((field) => field.query === query && field.values.some(Number.isFinite));
const ofType = (shown, type) => shown.panels.filter((panel) => panel.type === type);

function assertFull(shown) {
  for (const panel of shown.panels) {
    for (const query of panel.queries) assert.ok(hasData(panel, query), `${panel.title} has no data for ${query}`);
    assert.equal(panel.flameGraphFaults, undefined);
  }
}

for (const metrics of ["classic", "native"]) {
  for (const board of Object.values(boards)) {
    test(`${board.title} has data in every panel, with ${metrics} histograms`, async () => {
      const shown = await eventually(async () => {
        const shown = await open(board, choosing({ metrics }));
        assertFull(shown);
        const { instance, node, probe: probes } = shown.variables;
        if (instance) assert.deepEqual(sorted(instance.options), sorted(instances));
        if (node) assert.deepEqual(sorted(node.options), instance ? nodes : [nodes[0]]);
        if (probes) assert.ok(probes.options.includes(probe));
        return shown;
      });
      for (const panel of ofType(shown, "timeseries")) {
        const legends = panel.fields.map((field) => field.legend);
        assert.deepEqual(legends.toSorted(), sorted(legends), `${panel.title} has two lines of one name`);
      }
    });
  }

  test(`the heat map has the calls in buckets of their duration, with ${metrics} histograms`, async () => {
    await eventually(async () => {
      const [map] = ofType(await open(boards.probes, choosing({ metrics })), "heatmap");
      const bounds =
        metrics === "native"
          ? field(map, "yMax").values
          : map.fields.filter(({ values }) => values.some((calls) => calls > 1e-9)).map(({ legend }) => Number(legend));
      // The shop waits for at least 3 ms. Cumulative buckets would have calls up to +Inf.
      assert.ok(bounds.length > 0 && bounds.every((bound) => bound >= 0.003 && bound < Infinity), String(bounds));
    });
  });

  // The receive dashboard shows net_rx_action, which is never slow on demand, so it gets the shop's probe.
  const receive = JSON.parse(JSON.stringify(boards.receive).replaceAll("net_rx_action", probe));
  for (const board of [boards.probes, receive]) {
    test(`an exemplar in ${board.title} leads to the slow call's stack, with ${metrics} histograms`, async () => {
      const panel = await eventually(async () => {
        const panel = (await open(board, choosing({ metrics }))).panels.find(({ title }) => /quantiles/i.test(title));
        assert.ok(panel.exemplars > 0, "no exemplars");
        return panel;
      });
      assert.equal(panel.exemplarLinks.length, panel.exemplars, "each exemplar has one link");
      assert.deepEqual(panel.fields.flatMap((field) => field.links), [], "a quantile is no call, and has no stack");
      const link = new URL(panel.exemplarLinks[0]);
      assert.equal(link.host, instances[0]);
      assert.equal(link.searchParams.get("probe"), probe);
      assert.equal(link.searchParams.get("until") - link.searchParams.get("from"), 2);
      await eventually(async () => {
        const response = await fetch(link);
        assert.match(await response.text(), /<svg.*save_order/s);
      });
    });
  }
}

for (const board of having("instance")) {
  test(`${board.title} shows the chosen instances alone`, async () => {
    for (const chosen of [[0], [1], [0, 2], [1, 2]]) {
      const instance = chosen.map((index) => instances[index]);
      const shown = await open(board, choosing({ instance }));
      const seen = shown.panels.flatMap((panel) => panel.fields.flatMap((field) => field.labels.instance ?? []));
      assert.deepEqual(seen.filter((one) => !instance.includes(one)), []);
      if (chosen.includes(0)) assertFull(shown);
      if (shown.variables.node) assert.deepEqual(sorted(shown.variables.node.options), chosen.map((index) => nodes[index]));
      for (const panel of ofType(shown, "flamegraph")) assert.equal(hasData(panel, "A"), chosen.includes(0), `${panel.title} of ${chosen}`);
    }
  });
}

for (const board of having("node")) {
  test(`${board.title} takes a node's name literally`, async () => {
    for (const node of [[nodes[0]], [nodes[1]], [nodes[0], nodes[2]], [nodes[1], nodes[2]]]) {
      const shown = await open(board, choosing({ node }));
      assert.deepEqual(shown.variables.node.chosen, node);
      assert.ok(shown.variables.node.options.includes(nodes[0]));
      for (const [index, panel] of shown.panels.entries()) {
        const [{ labelSelector }] = board.panels[index].targets;
        if (labelSelector) assert.equal(hasData(panel, "A"), node.includes(nodes[0]), `${panel.title} of ${node}`);
      }
    }
  });
}

test("the CPU dashboard takes the names of namespaces, pods and containers literally", async () => {
  for (const name of ["namespace", "pod", "container"]) {
    // As a regular expression, this would match the shop whether or not it is in a pod.
    const shown = await open(boards.cpu, choosing({ [name]: "(.*)" }));
    assert.deepEqual(shown.panels.filter((panel) => hasData(panel, "A")).map((panel) => panel.title), [], name);
  }
});

for (const board of Object.values(boards).filter((board) => board.annotations.list.length > 0)) {
  test(`${board.title} marks estimates and names their source, however long its range`, async () => {
    assert.deepEqual((await open(board, choosing({}))).annotations, [{ state: "Done", texts: [] }]);
    // Nothing is an estimate in this run, so this marks the series that would say so.
    const always = structuredClone(board);
    for (const annotation of always.annotations.list) annotation.expr = annotation.expr.replace("> 0", ">= 0");
    // In a month's graph, the whole run falls between two points.
    const to = Date.now() + 600e3;
    const month = `${choosing({})}&from=${to - 30 * 86400e3}&to=${to}`;
    for (const search of [choosing({ metrics: "classic" }), choosing({ metrics: "native" }), month]) {
      const [{ texts }] = (await open(always, search)).annotations;
      assert.ok(texts.some((text) => text.includes(instances[0]) && text.includes(probe)), `${search}: ${texts}`);
    }
  });
}

for (const board of Object.values(boards)) {
  test(`${board.title} links to the other dashboards, and passes on its choices`, async () => {
    const choices = { metrics: "native", instance: instances.slice(0, 2), node: nodes[0] };
    const here = await open(board, `${choosing(choices)}&from=now-5m&to=now`);
    const [{ tags, search }] = here.links;
    for (const other of Object.values(boards).filter((other) => other !== board)) {
      assert.ok(tags.every((tag) => other.tags.includes(tag)), other.title);
      const there = await open(other, search);
      assert.equal(there.from, "now-5m");
      for (const name of Object.keys(choices).filter((name) => here.variables[name] && there.variables[name])) {
        assert.deepEqual(there.variables[name].chosen, [choices[name]].flat(), `${name} in ${other.title}`);
      }
    }
  });
}

// A Pyroscope server puts each window into one step, so any other step draws a sawtooth.
test("graphs of profiles ask for steps of whole windows", async () => {
  const WINDOW = 10e3;
  const DEFAULT_MIN_STEP = 15e3;
  const intervals = (least) => page.evaluate((least) => globalThis.intervals(least), least);
  const uneven = (steps) => sorted(steps.filter((step) => step % WINDOW !== 0));

  const graphs = Object.values(boards).flatMap((board) => board.panels.filter(({ targets }) => targets[0].queryType === "metrics"));
  assert.ok(graphs.length > 0);
  for (const { title, interval } of graphs) {
    assert.deepEqual(uneven((await intervals(interval)).map((step) => Math.max(step, DEFAULT_MIN_STEP))), [], title);
  }
  // An hour in 240 pixels is 15 s a pixel.
  assert.deepEqual(sorted(ofType(await open(boards.cpu, "", 240), "timeseries").map((panel) => panel.step)), [20e3]);

  // Explore has only the data source's limit.
  const sources = await (await fetch(`${process.env.GRAFANA}/api/datasources`)).json();
  const minStep = sources.find(({ type }) => type !== "prometheus").jsonData?.minStep;
  assert.deepEqual(uneven(await intervals(minStep ?? "15s")), [], "Explore");
});
