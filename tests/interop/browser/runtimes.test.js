// PYTHON is the URL of an exporter that watches a Python program.

import assert from "node:assert/strict";
import { test } from "node:test";
import { box, open, screenshot, showing } from "./pages.js";

test("a runtime's functions are green, and native ones red to orange", async (context) => {
  const page = await open(context, `${process.env.PYTHON}/`);
  const strongest = async (name) => {
    const colour = await box(page, name).evaluate((node) => getComputedStyle(node).backgroundColor);
    const parts = colour.match(/\d+/g).slice(0, 3).map(Number);
    return ["red", "green", "blue"][parts.indexOf(Math.max(...parts))];
  };
  assert.deepEqual([await strongest("Books.tally"), await strongest("Py_RunMain")], ["green", "red"]);
  await showing(page, "#legend", "interpreted or JIT");
  await screenshot(page, "runtimes");
});
