// URL and PID are those of an exporter with windows of 5 s, a misspelt event, a refused reload and a sink that is
// down. A while ago, a socket on PORT lost LOST packets; the shop's own loses some all the time.

import assert from "node:assert/strict";
import { test } from "node:test";
import { box, open, screenshot, showing } from "./pages.js";

const { URL: url, PID, PORT, LOST } = process.env;
const lost = Number(LOST).toLocaleString("en");
const tab = (page, name) => page.locator("#types").getByText(name, { exact: true }).click();
const { history } = await (await fetch(`${url}/status`)).json();

/** Has the page load its data again, and waits until it has drawn them. */
async function refresh(page) {
  const isData = (response) => response.url().includes("page/api/dropped");
  const { until } = (await (await fetch(`${url}/status`)).json()).history;
  while ((await (await fetch(`${url}/status`)).json()).history.until === until) await page.waitForTimeout(200);
  const loaded = page.waitForResponse(isData);
  await page.evaluate(() => {
    window.isShown = true;
    document.dispatchEvent(new Event("visibilitychange"));
    window.isShown = false;
  });
  await (await loaded).finished();
  await page.waitForTimeout(500);
}

test("a loss that is over is shown with its time, and its row leads to its own stacks", async (context) => {
  const page = await open(context, `${url}/`);
  const card = page.locator("#incidents article").filter({ hasText: `:${PORT}` });
  await card.filter({ hasText: `lost ${lost} packets` }).filter({ hasText: /\d\d:\d\d:\d\d.*ended .* ago/ }).waitFor();
  const row = page.locator("#drops tr").filter({ hasText: `:${PORT}` });
  assert.match(await row.textContent(), new RegExp(`SOCKET_RCVBUFF.*\\d\\d:\\d\\d:\\d\\d.*${lost}$`));
  await card.getByText("Evidence").click();
  await screenshot(page, "incident");
  await row.getByRole("link").click();
  await showing(page, "#heading", "Drops");
  await box(page, "total").hover();
  await showing(page, "#tip", `${lost} packets, 100% of all`);

  const later = await open(context, `${url}/#range=${history.until - 4.9}-${history.until - 0.1}`);
  await showing(later, "#drops", "shop udp");
  assert.equal(await later.locator("#drops tr").filter({ hasText: `:${PORT}` }).count(), 0);
});

test("a probe's filter does not come along to the drops", async (context) => {
  const page = await open(context, `${url}/`);
  await page.locator("#latencies").getByRole("link", { name: "wait_for_disk" }).click();
  await box(page, "save_order").waitFor();
  await tab(page, "Drops");
  await page.locator('#flame [aria-label*="NO_SOCKET"]').first().waitFor();
});

test("what is wrong with pilotlight is at the top, and explains an empty graph", async (context) => {
  const page = await open(context, `${url}/`);
  for (const cause of [/Event misspelt: .*sys_enter_clock_nanoslep/, /reload was refused.*windoww/, /Sink pyroscope: .*refused/]) {
    await showing(page, "#problems li", cause);
  }
  assert.match(await page.title(), /^⚠ /);
  await showing(page, "#omissions", "delays.enabled is false");
  await tab(page, "Events");
  await showing(page, "#flame", "misspelt is down");
});

test("a range within windows says what is shown", async (context) => {
  const page = await open(context, `${url}/#range=${history.until - 7}-${history.until - 3}`);
  await showing(page, "#gone", "whole windows, so this range shows the 10 s of");
});

test("at 390 px the errors and the counts are on the screen", async (context) => {
  const page = await open(context, `${url}/`, "dark", 390);
  await showing(page, "#sinks .bad", "refused");
  await showing(page, "#drops", lost);
  const edges = await page.locator("#problems li, #sinks td, #drops td, #probes td, #top td, article").evaluateAll((all) => all.map((own) => own.getBoundingClientRect().right));
  assert.ok(Math.max(...edges, await page.evaluate(() => document.documentElement.scrollWidth)) <= 390, `${edges}`);
  await screenshot(page, "narrow");
});

test("a slow cell of the heat map leads to its calls, and no cell is black", async (context) => {
  const page = await open(context, `${url}/`);
  const cell = page.getByLabel("Latency of wait_for_disk").locator(".cell.to-stacks").first();
  await cell.waitFor();
  assert.ok(!(await page.locator(".cell").evaluateAll((all) => all.map((own) => getComputedStyle(own).fill))).includes("rgb(0, 0, 0)"));
  await cell.click();
  await showing(page, "#heading", "Slow calls");
  await box(page, "save_order").waitFor();
  assert.match(await page.getByLabel("Label selector").inputValue(), /probe="wait_for_disk", duration_le="0\.0/);
});

test("a refresh leaves the focus, the tooltip and a drag as they are", async (context) => {
  const page = await open(context, `${url}/`);
  await box(page, "main").focus();
  await box(page, "shop").hover();
  await refresh(page);
  assert.equal(await page.evaluate(() => document.activeElement.ariaLabel), "main");
  assert.match(await page.locator("#tip:visible").textContent(), /^shop/);

  await page.locator("#timeline").scrollIntoViewIfNeeded();
  const { x, y, width } = await page.locator("#timeline").boundingBox();
  await page.mouse.move(x + width * 0.2, y + 20);
  await page.mouse.down();
  await page.mouse.move(x + width * 0.7, y + 20);
  await refresh(page);
  assert.ok(Math.abs((await page.locator("#timeline .chosen").boundingBox()).width - width / 2) < 3);
  await page.mouse.up();
  await page.waitForFunction(() => location.hash.includes("range="));
});

test("what the pointer is on stays there when incidents come and go above it", async (context) => {
  const page = await open(context, `${url}/`);
  const { incidents: [first] } = await (await fetch(`${url}/incidents`)).json();
  let shown = ["a"];
  await page.route("**/incidents", (route) => route.fulfill({ json: { incidents: shown.map((id) => ({ ...first, id })) } }));
  await page.reload();
  const staysThrough = async (target, lists) => {
    await target.hover();
    const { y } = await target.boundingBox();
    for (shown of lists) {
      await refresh(page);
      assert.equal(await page.locator("#incidents article").count(), shown.length);
      assert.ok(Math.abs((await target.boundingBox()).y - y) < 2, `with ${shown}`);
    }
  };
  await staysThrough(box(page, "shop"), [["c", "b", "a"], [], ["a"]]);
  assert.match(await page.locator("#tip:visible").textContent(), /^shop/);
  await staysThrough(page.locator('a[href="incidents/a.tar.gz"]'), [["b", "a"]]);
  assert.equal(await page.locator("#incidents article").first().getAttribute("data-key"), "a");
});

test("the tabs stay where they are while another one loads", async (context) => {
  const page = await open(context, `${url}/`);
  await page.setViewportSize({ width: 1280, height: 1400 });
  await box(page, "main").waitFor();
  await page.locator("#stacks").evaluate((controls) => controls.scrollIntoView());
  const scrolled = await page.evaluate(() => window.scrollY);
  await page.route("**/status", () => {});
  await page.locator("#types").getByText("Drops", { exact: true }).dispatchEvent("click");
  await showing(page, "#flame", "Loading");
  assert.ok(scrolled > 0);
  assert.equal(await page.evaluate(() => window.scrollY), scrolled);
});

test("when the exporter hangs, another tab is loading, and then has an error that stays", async (context) => {
  const page = await open(context, `${url}/`);
  await box(page, "main").waitFor();
  process.kill(Number(PID), "SIGSTOP");
  context.after(() => process.kill(Number(PID), "SIGCONT"));
  await tab(page, "Drops");
  await showing(page, "#flame", "Loading");
  await showing(page, "#error", "has not answered");
  await page.getByLabel("Search functions").fill("udp");
  await showing(page, "#flame", "Not loaded");
  assert.ok(await page.locator("#error").isVisible());
});
