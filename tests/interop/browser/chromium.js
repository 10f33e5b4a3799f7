import { execFileSync } from "node:child_process";
import { chromium } from "playwright-core";

/** How long anything may take on a slow and busy machine, in milliseconds. */
export const PATIENCE = 120_000;

/** The system's Chromium, headless. CHROMIUM names another. */
export function launch() {
  return chromium.launch({
    executablePath: process.env.CHROMIUM ?? execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
    args: ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"],
    timeout: PATIENCE,
  });
}
