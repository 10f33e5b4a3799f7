// BUSY is the URL of an exporter that watches the shop; FRESH of one whose first window is still open.

import assert from "node:assert/strict";
import { test } from "node:test";
import { box, open, screenshot, showing } from "./pages.js";

const { BUSY, FRESH } = process.env;

/** Waits until a box has that share of the graph's width. */
function hasWidth(page, name, share) {
  return page.waitForFunction(([name, share]) => {
    const width = (selector) => document.querySelector(selector)?.getBoundingClientRect().width;
    return Math.abs(width(`#flame [aria-label="${name}"]`) / width("#flame") - share) < 0.005;
  }, [name, share]);
}

// A fixed range, and the share of its samples that have a function, from the folded stacks.
const { history } = await (await fetch(`${BUSY}/status`)).json();
const [from, until] = [history.from + 0.01, history.until - 0.01].map((time) => time.toFixed(3));
const fixed = `${BUSY}/#range=${from}-${until}`;
const folded = await (await fetch(`${BUSY}/debug/pprof/profile?format=folded&from=${from}&until=${until}`)).text();
const samples = (name) =>
  folded.trim().split("\n").filter((line) => line.includes(name)).reduce((sum, line) => sum + Number(line.split(" ").at(-1)), 0);

test("boxes are as wide as their samples, and a zoomed, searched view has a link", async (context) => {
  const page = await open(context, fixed);
  await hasWidth(page, "price_basket", samples(";price_basket") / samples(""));
  await box(page, "price_basket").click();
  await hasWidth(page, "price_basket", 1);
  await page.getByLabel("Search functions").fill("DISCOUNT");
  await showing(page, "#matched", "of price_basket matches");
  const share = parseFloat(await page.locator("#matched").textContent()) / 100;
  assert.ok(Math.abs(share - samples(";apply_discounts") / samples(";price_basket")) < 0.002, `${share}`);

  const other = await open(context, page.url());
  await hasWidth(other, "apply_discounts", samples(";apply_discounts") / samples(";price_basket"));
  assert.equal(await box(other, "parse_order").count(), 0);
  assert.equal(await other.getByLabel("Search functions").inputValue(), "DISCOUNT");
});

test("the top functions have the shares of the folded stacks, by self and by total", async (context) => {
  const page = await open(context, fixed);
  const shares = async (name) => (await page.locator(`#top tr[data-key="${name}"] .share`).allTextContents()).map(parseFloat);
  await showing(page, "#top tr:nth-child(2)", /^spin/);
  await page.locator("#top").getByRole("link", { name: "Total" }).click();
  await showing(page, "#top", "price_basket");
  const [self, total] = await shares("price_basket");
  assert.ok(self < 1 && Math.abs(total / 100 - samples(";price_basket") / samples("")) < 0.002, `${self} ${total}`);
});

test("heat maps, the ledger, probes, snapshots and sinks are shown, and lead to stacks", async (context) => {
  const page = await open(context, `${BUSY}/`);
  for (const probe of ["wait_for_disk", "net_rx_action"]) await page.getByLabel(`Latency of ${probe}`).locator(".cell").first().waitFor();
  await showing(page, "#probes", /wait_for_disk\s*attached\s*uprobe/);
  await showing(page, "#probes .bad", "no such");
  await showing(page, "#snapshots", "first_nap");
  await showing(page, "#sinks", "pyroscope");
  await showing(page, "#node", "<img src=x>");
  await screenshot(page, "light");
  await page.locator("#drops").getByText("NO_SOCKET").first().click();
  await page.locator('#flame [aria-label*="udp"]').first().waitFor();
  await page.locator("#latencies").getByRole("link", { name: "wait_for_disk" }).click();
  await showing(page, "#heading", "Slow calls");
  await box(page, "save_order").waitFor();
});

test("waits have a tab of their own", async (context) => {
  const page = await open(context, fixed);
  await page.getByText("Waiting", { exact: true }).click();
  await showing(page, "#heading", "Waiting");
  await box(page, "save_order").waitFor();
});

test("a drag chooses a range, which can be compared with another", async (context) => {
  const page = await open(context, fixed, "dark");
  await box(page, "main").waitFor();
  const { x, y, width } = await page.locator("#timeline").boundingBox();
  await page.mouse.move(x + width * 0.5, y + 20);
  await page.mouse.down();
  await page.mouse.move(x + width * 0.9, y + 20);
  await page.mouse.up();
  await page.waitForFunction((from) => Number(/range=([\d.]+)/.exec(location.hash)[1]) > Number(from) + 1, from);
  await page.getByRole("button", { name: "Compare" }).click();
  await showing(page, "#legend", "more than the baseline");
  await page.getByLabel("Search functions").fill("main");
  await showing(page, "#matched", /^(100|9\d)[.\d]*% matches, and (100|9\d)[.\d]*% in the baseline$/);
  await box(page, "handle_order").hover();
  await showing(page, "#tip", /CPUs \([+-]?[\d.,]+%\).*CPUs in the baseline/);
  await screenshot(page, "dark");
});

test("a range that is not all kept says so", async (context) => {
  await showing(await open(context, `${BUSY}/#last=3600`), "#gone", /min of this range is no longer kept/);
  const page = await open(context, `${BUSY}/#range=1000-2000`);
  await showing(page, "#gone", "This range is no longer kept");
  await showing(page, "#flame", "Nothing is kept");
});

test("filters narrow the graph, and a bad one is explained", async (context) => {
  await showing(await open(context, `${fixed}&pod=shop/absent`), "#flame", "filters match nothing");
  const page = await open(context, `${fixed}&selector=${encodeURIComponent("{comm=<b>}")}`);
  await showing(page, "#error", "bad selector at character 7");
  await page.getByLabel("Label selector").fill('comm="shop"');
  await page.keyboard.press("Enter");
  await hasWidth(page, "shop", 1);
  await page.locator("#error").waitFor({ state: "hidden" });
});

test("before there is data, each part says why it is empty", async (context) => {
  const page = await open(context, `${FRESH}/`);
  await showing(page, "#flame", "No stacks yet");
  await showing(page, "#latencies", "No timed calls");
  await showing(page, "#probes", "No probe is configured");
  assert.equal(await page.locator(".notice:visible").count(), 0);
  await screenshot(page, "empty");
});
