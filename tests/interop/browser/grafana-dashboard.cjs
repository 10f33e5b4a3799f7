// Bundled for the browser: opens a dashboard as a scene of @grafana/scenes, and reports what it would show.

const { dateTime, getFieldDisplayName, rangeUtil } = require("@grafana/data");
const { checkFields } = require("@grafana/flamegraph");
const scenes = require("@grafana/scenes");
const { installServices } = require("./grafana-services.cjs");

let scene;
const installed = installServices(() => scene);

function toVariable({ type, name, query, datasource, current, multi, includeAll, allValue, sort, refresh }) {
  const common = { name, isMulti: multi, includeAll, allValue, defaultToAll: includeAll, value: current?.value ?? "" };
  return type === "datasource"
    ? new scenes.DataSourceVariable({ ...common, pluginId: query })
    : type === "custom"
      ? new scenes.CustomVariable({ ...common, query })
      : new scenes.QueryVariable({ ...common, query, datasource, sort, refresh });
}

function toPanel({ type, title, fieldConfig, datasource, targets, interval, maxDataPoints }, width) {
  return new scenes.VizPanel({
    pluginId: type,
    title,
    fieldConfig: fieldConfig ?? { defaults: {}, overrides: [] },
    $data: new scenes.SceneQueryRunner({ datasource, queries: targets, minInterval: interval, maxDataPoints: maxDataPoints ?? width }),
  });
}

/** The data of a query runner or an annotation layer, once it has all of it. */
function loaded(provider) {
  return new Promise((resolve) => {
    provider.subscribeToState(({ data }) => ["Done", "Error"].includes(data?.state) && resolve(data));
  });
}

function describePanel(panel, raw) {
  const { series, annotations = [], errors, request } = panel.applyFieldConfig(raw);
  const linksOf = (field) => field.values.flatMap((_, valueRowIndex) => field.getLinks({ valueRowIndex }).map((link) => link.href));
  return {
    type: panel.state.pluginId,
    title: panel.interpolate(panel.state.title),
    error: errors?.[0]?.message,
    step: request?.intervalMs,
    queries: panel.state.$data.state.queries.map((query) => query.refId),
    flameGraphFaults: panel.state.pluginId === "flamegraph" && series[0] ? checkFields(series[0]) : undefined,
    fields: series.flatMap((frame) =>
      frame.fields
        .filter((field) => field.type !== "time")
        .map((field) => ({
          query: frame.refId,
          name: field.name,
          legend: getFieldDisplayName(field, frame, series),
          labels: field.labels ?? {},
          values: field.values,
          links: linksOf(field),
        })),
    ),
    exemplars: annotations.reduce((count, frame) => count + frame.length, 0),
    exemplarLinks: annotations.flatMap((frame) => frame.fields.flatMap(linksOf)),
  };
}

function describeLink({ tags, keepTime, includeVars }) {
  const parts = [keepTime && "${__url_time_range}", includeVars && "${__all_variables}"];
  return { tags, search: scenes.sceneGraph.interpolate(scene, parts.filter(Boolean).join("&")) };
}

/** `search` is the query string of the dashboard's URL, and `width` that of each panel in pixels. */
globalThis.openDashboard = async ({ board, search, width }) => {
  await installed;
  const variables = board.templating.list.map(toVariable);
  const panels = board.panels.map((panel) => toPanel(panel, width));
  const layers = board.annotations.list.map((query) => new scenes.dataLayers.AnnotationsDataLayer({ name: query.name, query }));
  scene = new scenes.EmbeddedScene({
    $timeRange: new scenes.SceneTimeRange(board.time),
    $variables: new scenes.SceneVariableSet({ variables }),
    controls: layers,
    body: new scenes.SceneFlexLayout({ children: panels.map((body) => new scenes.SceneFlexItem({ body })) }),
  });
  scenes.sceneUtils.syncStateFromSearchParams(scene, new URLSearchParams(search));

  const answers = [panels.map((panel) => panel.state.$data), layers].map((providers) => Promise.all(providers.map(loaded)));
  const { body } = scene.state;
  const closers = [scene, body, ...body.state.children, ...panels, ...layers].map((part) => part.activate());
  const [panelData, layerData] = await Promise.all(answers);
  const describeVariable = (variable) => {
    const { name, value, options, error } = variable.state;
    return [name, { chosen: [value].flat(), options: options.map((option) => option.value), error }];
  };
  const shown = {
    from: scene.state.$timeRange.state.from,
    variables: Object.fromEntries(variables.map(describeVariable)),
    panels: panels.map((panel, index) => describePanel(panel, panelData[index])),
    annotations: layerData.map(({ state, series }) => ({ state, texts: series[0]?.fields.find((field) => field.name === "text")?.values ?? [] })),
    links: board.links.map(describeLink),
  };
  closers.reverse().forEach((close) => close());
  return shown;
};

/** Every interval that Grafana asks for, in milliseconds, from a minute to a year and from 100 to 4,000 pixels. */
globalThis.intervals = (least) => {
  const found = new Set();
  for (let span = 60e3; span < 366 * 86400e3; span *= 1.05) {
    for (let width = 100; width <= 4000; width += 50) {
      found.add(rangeUtil.calculateInterval({ from: dateTime(0), to: dateTime(span) }, width, least).intervalMs);
    }
  }
  return [...found];
};
