import { build } from "esbuild";

/** A script for the browser, with all that it requires. `alias` maps a package's name to another path. */
export async function bundle(script, alias = {}) {
  const { outputFiles } = await build({
    entryPoints: [script],
    bundle: true,
    write: false,
    alias,
    loader: { ".css": "empty" },
    define: { "process.env.NODE_ENV": '"production"', global: "globalThis" },
  });
  return outputFiles[0].text;
}
