// Bundled for the browser: Grafana's flame graph component, fed as its panel feeds it.

import { FieldType, createDataFrame, createTheme } from "@grafana/data";
import { FlameGraph } from "@grafana/flamegraph";
import { createElement } from "react";
import { createRoot } from "react-dom/client";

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
