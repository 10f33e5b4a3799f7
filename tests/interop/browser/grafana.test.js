// ROWS names a file with the data frame that Grafana's data source would make of our answer.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { bundle } from "./bundle.js";
import { PATIENCE, launch } from "./chromium.js";

const ROW_PIXELS = 22;

test("each wide box is drawn where its values put it", async (context) => {
  const rows = JSON.parse(readFileSync(process.env.ROWS, "utf8"));
  const browser = await launch();
  context.after(() => browser.close());
  const page = await browser.newPage({ viewport: { width: 1600, height: 1200 } });
  page.setDefaultTimeout(PATIENCE);
  page.on("pageerror", (error) => console.error(error));
  // An origin of its own, for the component's localStorage; nothing leaves the browser.
  await page.route("**/*", (route) => route.fulfill({ contentType: "text/html", body: "<main></main>" }));
  await page.goto("http://localhost/");
  await page.addScriptTag({ content: await bundle("grafana-panel.cjs") });
  await page.evaluate((rows) => globalThis.drawRows(rows), rows);

  const canvas = page.getByTestId("flameGraph");
  await page.waitForFunction(() => {
    const own = document.querySelector("canvas");
    return own?.width && own.height && own.getContext("2d").getImageData(0, 0, own.width, own.height).data.some((byte) => byte > 0);
  });
  // Children start where their parent does, and follow each other.
  const starts = [0];
  const boxes = rows.map((row) => {
    const start = starts[row.level];
    starts.splice(row.level, Infinity, start + row.value, start);
    return { ...row, middle: (start + row.value / 2) / rows[0].value };
  });
  const wide = boxes.filter((box) => box.value > rows[0].value / 25);
  assert.ok(wide.some((box) => box.label === "handle_order"));
  for (const box of wide) {
    const { width } = await canvas.boundingBox();
    await canvas.hover({ position: { x: box.middle * width, y: (box.level + 0.5) * ROW_PIXELS } });
    await page.locator("p").getByText(box.label).first().waitFor();
  }
});
