// Bundled for the browser: Grafana's flame graph component, fed as its panel feeds it.
// Grafana's ES modules count on webpack's way with default imports, so this takes its CommonJS ones.

const { FieldType, createDataFrame, createTheme } = require("@grafana/data");
const { FlameGraph } = require("@grafana/flamegraph");
const { createElement } = require("react");
const { createRoot } = require("react-dom/client");

globalThis.drawRows = (rows) => {
  const field = (name, type, config = {}) => ({ name, type, config, values: rows.map((row) => row[name]) });
  const fields = [
    field("level", FieldType.number),
    field("value", FieldType.number, { unit: "ns" }),
    field("self", FieldType.number, { unit: "ns" }),
    field("label", FieldType.string),
  ];
  const theme = createTheme();
  const properties = { data: createDataFrame({ fields }), getTheme: () => theme, disableCollapsing: true };
  createRoot(document.querySelector("main")).render(createElement(FlameGraph, properties));
};
