// Opens the exporter's page. If SCREENSHOTS names a directory, pictures of it are left there.

import assert from "node:assert/strict";
import { after } from "node:test";
import { PATIENCE, launch } from "./chromium.js";

const { SCREENSHOTS } = process.env;
const browser = await launch();
after(() => browser.close());

/** Opens a page that must neither throw nor load anything from elsewhere. */
export async function open(context, url, colorScheme = "light", width = 1280) {
  const page = await browser.newPage({ viewport: { width, height: 900 }, colorScheme });
  page.setDefaultTimeout(PATIENCE);
  // A hidden page does not refresh itself, so its figures stand still while a test reads them.
  await page.addInitScript(() => Object.defineProperty(document, "hidden", { get: () => !window.isShown }));
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => message.text().includes("Content Security Policy") && faults.push(message.text()));
  page.on("request", (request) => request.url().startsWith(new URL(url).origin) || faults.push(request.url()));
  context.after(async () => {
    await page.close();
    assert.deepEqual(faults, []);
  });
  await page.goto(url);
  return page;
}

export const box = (page, name) => page.locator(`#flame [aria-label="${name}"]`).first();
export const showing = (page, id, text) => page.locator(id).filter({ hasText: text }).waitFor();
export const screenshot = (page, name) => SCREENSHOTS && page.screenshot({ path: `${SCREENSHOTS}/${name}.png`, fullPage: true });
